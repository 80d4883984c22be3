"""Wheels for those of the engine's dependencies that the target lacks. Nothing that it has is changed."""

import json
import platform
import secrets
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from ..cache import Cache, place_atomically
from ..documents import file_sha256
from ..engines.binaries import wheel_damage
from ..engines.requirements import absent_requirements, requirements, wheel_requirements, within
from ..engines.site_packages import Layout
from ..errors import DoctorError, InputError
from ..facts import ENGINE, Target
from ..findings import Finding, finding
from ..machine.system import canonical_arch
from ..sources.downloads import hash_file_of
from ..sources.sharing import is_shared_member, libraries_of
from ..sources.source import WheelSupply
from ..sources.workspace import Workspace
from ..versions import numbers
from .target_pip import pip_for, run_pip

_OF_A_NEW_ENVIRONMENT = {"pip", "setuptools", "wheel"}


def candidates(requirement: Requirement, filenames: Iterable[str], target: Target) -> list[str]:
    """The wheels that the target can install and the requirement allows, newest first."""
    supported, found = _supported_tags(target), []
    for filename in filenames:
        try:
            name, version, _, wheel_tags = parse_wheel_filename(filename)
        except InvalidWheelFilename:
            continue
        if (
            name == canonicalize_name(requirement.name)
            and version in requirement.specifier
            and wheel_tags & supported
        ):
            found.append((version, filename))
    return [filename for _, filename in sorted(found, reverse=True)]


def choose_wheels(
    wanted: list[Requirement],
    filenames: list[str],
    installed: dict[str, str],
    target: Target,
    requirements_of: Callable[[str], list[Requirement] | None],
) -> list[str] | str:
    """The names of wheels that satisfy `wanted`, or a sentence on why that needs a resolver and an index.

    `requirements_of` gives None for a wheel that is damaged or not for this Python.
    """
    versions, chosen, pending = dict(installed), [], list(wanted)
    while pending:
        requirement = pending.pop(0)
        name = canonicalize_name(requirement.name)
        if name in versions:
            if not requirement.specifier.contains(versions[name], prereleases=True):
                return f"{name} {versions[name]} does not meet {requirement}"
            continue
        usable = (
            (candidate, requirements_of(candidate))
            for candidate in candidates(requirement, filenames, target)
        )
        filename, needs = next(
            ((candidate, needs) for candidate, needs in usable if needs is not None), (None, [])
        )
        if filename is None or requirement.extras:
            return f"there is no wheel of {requirement} for Python {target.version}"
        versions[name] = str(parse_wheel_filename(filename)[1])
        chosen.append(filename)
        pending += needs
    return chosen


def _supported_tags(target: Target) -> set[tags.Tag]:
    python = numbers(target.version)[:2]
    # Our own platform's tags are the target's too, unless one of the two runs under emulation.
    own = platform.machine() if sys.platform != "win32" else sysconfig.get_platform().partition("-")[2]
    native = target.abi and canonical_arch(own) == target.arch
    platforms = list(tags.platform_tags()) if native else ["any"]
    compiled = tags.cpython_tags(python, [target.abi or "none"], platforms)
    return {*compiled, *tags.compatible_tags(python, None, platforms)}


__all__ = ["WheelSupply", "absent_requirements", "missing_dependencies", "requirements", "wheel_requirements"]


@dataclass(frozen=True)
class _MissingPackages:
    absent: list[Requirement]
    installed: dict[str, str]  # versions by canonical name
    bounds: list[str]
    target: Target


def missing_dependencies(
    metadata: Path,
    layout: Layout,
    folder: Path,
    workspace: Workspace,
    supply: WheelSupply | None = None,
    extras: Sequence[str] = (),
    bounds: Sequence[str] = (),
) -> tuple[list[Path], list[Finding]]:
    """Gets the wheels that the engine needs and the target lacks.

    They come from `supply`, else from an earlier setup, else through pip. A failure stops setup.

    `metadata` and `extras` are the engine's. `bounds` are the project's, such as "numpy<2".
    """
    target = layout.target
    installed = {name: package.version for name, package in layout.installed().items()}
    installed = {name: version for name, version in installed.items() if name and _is_version(version)}
    wanted = wheel_requirements(metadata, target, extras=extras) or []
    notes = [*_too_old(wanted, installed), *unknown_extras(metadata, target, extras)]
    absent = absent_requirements(wanted, layout)
    if not absent:
        return [], notes
    bounds = [bound for bound in bounds if canonicalize_name(Requirement(bound).name) not in installed]
    need = _MissingPackages(absent, installed, bounds, target)
    kept = workspace.cache.path("downloads", "dependencies")
    earlier = WheelSupply([path.name for path in kept.glob("*.whl")], kept.joinpath)
    reasons = []
    for at_hand in filter(None, [supply, earlier]):
        chosen = _from_supply(need, at_hand, workspace)
        if not isinstance(chosen, str):
            return chosen, notes
        reasons.append(chosen)
    if supply and workspace.offline:
        message = f"The wheelhouse cannot supply the dependencies: {reasons[0]}."
        remedy = "Upgrade what is too old, or build the wheelhouse with this --python-version and --extra."
        raise DoctorError(finding("dependency-unavailable", message, remedy=remedy))
    with workspace.progress.task("Fetching the missing dependencies"):
        return _fetch(need, folder, workspace), notes


def _is_version(text: str | None) -> bool:
    try:
        Version(text or "")
    except InvalidVersion:
        return False
    return True


def _too_old(wanted: list[Requirement], installed: dict[str, str]) -> list[Finding]:
    notes = []
    for requirement in wanted:
        version = installed.get(canonicalize_name(requirement.name))
        if version and not requirement.specifier.contains(version, prereleases=True):
            message = (
                f"{requirement.name} {version} is installed; the engine asks for {requirement.specifier}."
            )
            remedy = (
                f'If the engine misbehaves, install "{requirement.name}{requirement.specifier}" yourself.'
            )
            notes.append(finding("dependency-too-old", message, remedy=remedy))
    return notes


def unknown_extras(wheel: Path, target: Target, extras: Sequence[str]) -> list[Finding]:
    """A warning for each extra that adds nothing to the wheel's requirements."""
    return [
        finding("extra-unknown", f"This release of {ENGINE} lists no packages for the extra {extra!r}.")
        for extra in extras
        if wheel_requirements(wheel, target, extras=[extra]) == wheel_requirements(wheel, target)
    ]


def _from_supply(need: _MissingPackages, supply: WheelSupply, workspace: Workspace) -> list[Path] | str:
    fetch = cache(supply.fetch)

    def requirements_of(filename: str) -> list[Requirement] | None:
        needed = wheel_requirements(fetch(filename), need.target, check=True)
        if needed is None or not _is_sound(fetch(filename), workspace):
            return None
        return within(need.bounds, needed)

    wanted = within(need.bounds, need.absent)
    chosen = choose_wheels(wanted, supply.filenames, need.installed, need.target, requirements_of)
    return chosen if isinstance(chosen, str) else list(map(fetch, chosen))


def _is_sound(wheel: Path, workspace: Workspace) -> bool:
    """Its large libraries are checked by unpacking them, which an earlier setup may have done."""
    try:
        if wheel_damage(wheel, skip=is_shared_member):
            return False
        with libraries_of(wheel, file_sha256(wheel), workspace):
            return True
    except InputError:
        return False


def _fetch(need: _MissingPackages, folder: Path, workspace: Workspace) -> list[Path]:
    what = ", ".join(map(str, within(need.bounds, need.absent)))
    pip = pip_for(need.target, workspace)
    kept = workspace.cache.writable("downloads", "dependencies")
    kept.mkdir(exist_ok=True)
    sources = ["--no-index", "--find-links", kept.as_uri()] if workspace.offline else []
    constraints, report, wheels = folder / "constraints.txt", folder / "report.json", folder / "wheels"
    pins = [f"{name}=={version}" for name, version in need.installed.items()]
    constraints.write_text("\n".join([*pins, *need.bounds]), encoding="utf-8")
    wanted = ["--prefer-binary", "-c", str(constraints), *map(str, need.absent)]
    # `pip wheel` ignores what is installed, so where that may matter a dry run chooses the packages first.
    if not set(need.installed) <= _OF_A_NEW_ENVIRONMENT:
        resolve = ["install", "--dry-run", "--report", str(report)]
        run_pip([*resolve, *sources, *wanted], what, need.target, workspace, pip)
        chosen = [entry["metadata"] for entry in json.loads(report.read_text(encoding="utf-8"))["install"]]
        wanted = ["--no-deps"]
        for package in chosen:
            if canonicalize_name(package["name"]) not in need.installed:
                wanted.append(f"{package['name']}=={package['version']}")
    run_pip(["wheel", "--wheel-dir", wheels, *sources, *wanted], what, need.target, workspace, pip)
    fetched = [path for path in wheels.iterdir() if parse_wheel_filename(path.name)[0] not in need.installed]
    for wheel in fetched:
        keep_dependency(wheel, workspace.cache)
    return sorted(fetched)


def keep_dependency(wheel: Path, cache: Cache) -> None:
    """Puts a wheel in the cache for later runs. The hash beside it tells it from the user's own wheels."""
    kept = cache.writable("downloads", "dependencies") / wheel.name
    if kept.exists() and not wheel_damage(kept):
        return
    with suppress(FileNotFoundError):  # whose a damaged one is cannot be told
        kept.rename(kept.with_name(f"{kept.name}.{secrets.token_hex(3)}.damaged"))
    kept.parent.mkdir(exist_ok=True)
    hash_file_of(kept).write_text(file_sha256(wheel), encoding="ascii")
    place_atomically(wheel, kept)
