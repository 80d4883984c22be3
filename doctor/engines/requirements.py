"""What a wheel or an installed package needs, and which of that the target lacks."""

import re
import zipfile
import zlib
from collections.abc import Iterable
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ..facts import System, Target
from ..markers import applies, marker_environment, python_environment
from .site_packages import Layout


def requirements(
    lines: Iterable[str] | None, target: Target, extras: Iterable[str] = (), system: System | None = None
) -> list[Requirement]:
    """The requirements that apply to this Python with these extras, without their markers.

    Malformed lines are left out. `system` is the target's, if that is not this one.
    """
    variables = marker_environment(system, target) if system else python_environment(target)
    environments = [variables | {"extra": extra} for extra in ("", *extras)]
    applying = []
    for line in lines or ():
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if any(applies(requirement.marker, environment) for environment in environments):
            requirement.marker = None
            applying.append(requirement)
    return applying


def wheel_requirements(
    wheel: Path,
    target: Target,
    *,
    check: bool = False,
    extras: Iterable[str] = (),
    system: System | None = None,
) -> list[Requirement] | None:
    """The requirements of a wheel, or of the .dist-info folder that was installed from one.

    None if it cannot be read or, under `check`, is not for this Python.
    """
    try:
        fields = BytesHeaderParser().parsebytes(_metadata_of(wheel))
        if check and target.version not in SpecifierSet(fields["Requires-Python"] or ""):
            return None
    except (zipfile.BadZipFile, zlib.error, EOFError, StopIteration, ValueError, FileNotFoundError):
        return None
    own_name, wanted = canonicalize_name(str(fields["Name"])), set(extras)
    lines = list(map(str, fields.get_all("Requires-Dist", ())))
    while True:
        # An extra may name others of the same package, as the binding's "all" does.
        needed = requirements(lines, target, wanted, system)
        own = [requirement for requirement in needed if canonicalize_name(requirement.name) == own_name]
        further = {extra for requirement in own for extra in requirement.extras} - wanted
        if not further:
            return [requirement for requirement in needed if requirement not in own]
        wanted |= further


def _metadata_of(wheel: Path) -> bytes:
    if wheel.suffix == ".dist-info":
        return (wheel / "METADATA").read_bytes()
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return archive.read(name)


def absent_requirements(wanted: Iterable[Requirement], layout: Layout) -> list[Requirement]:
    """The requirements that are not installed at all, among `wanted` and what its installed packages need."""
    installed, pending, seen, absent = layout.installed(), list(wanted), set(), []
    while pending:
        requirement = pending.pop(0)
        name = canonicalize_name(requirement.name)
        if name not in installed:
            absent.append(requirement)
        elif (name, *sorted(requirement.extras)) not in seen:
            seen.add((name, *sorted(requirement.extras)))
            pending += requirements(installed[name].requires, layout.target, requirement.extras)
    return absent


def within(bounds: Iterable[str], wanted: Iterable[Requirement]) -> list[Requirement]:
    """The same requirements, each narrowed by the bounds on its package, such as "numpy<2"."""
    limits = list(map(Requirement, bounds))
    narrowed = [Requirement(str(requirement)) for requirement in wanted]
    for requirement in narrowed:
        for limit in limits:
            if canonicalize_name(limit.name) == canonicalize_name(requirement.name):
                requirement.specifier &= limit.specifier
    return narrowed
