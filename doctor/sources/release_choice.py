"""The release that a request starts from, which may need the package index's list."""

from collections.abc import Collection
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from packaging.version import Version

from ..errors import DoctorError
from ..facts import Machine
from ..planning.plan import Context, Release, SetupRequest
from ..planning.release import (
    INSTALLED,
    both_ranges,
    installed_release,
    is_allowed,
    kept_release,
    known_releases,
    newest_allowed,
)
from .from_fork import fleets_fork_release
from .from_wheel import named_wheel
from .source_archive import published_releases
from .workspace import Workspace

if TYPE_CHECKING:
    from ..planning.model_releases import Name


def release_for(
    machine: Machine, request: SetupRequest, workspace: Workspace, allowed_releases: str
) -> Release:
    """The release that is named, locked or installed, else the newest that the project allows."""
    if request.fork is not None:
        return fleets_fork_release(machine, request, workspace, allowed_releases)
    if request.wheel and request.engine_version is None:
        return Release(named_wheel(request.wheel).version, "the named wheel's")
    if kept := kept_release(machine, request, allowed_releases):
        return kept
    newest = newest_allowed(published_releases(workspace), allowed_releases)
    installed = installed_release(machine, allowed_releases)
    if installed and Version(installed) > Version(newest.version):  # The index is out of reach, or behind.
        return Release(installed, INSTALLED)
    return newest


def for_model(context: Context, names: "Collection[Name]", workspace: Workspace) -> Context:
    """The context with a release that knows the model's names. Raises if the user allows no such release.

    A release that is merely installed gives way. One that is named or locked does not.
    """
    if not names or context.request.names_engine or context.request.fork is not None:
        return context
    context = replace(context, model_releases=_range_knowing(names))
    release = context.release
    if is_allowed(release.version, context.model_releases):
        return context
    if release.reason == INSTALLED or not release.fixed:
        both = both_ranges(context.allowed_releases, context.model_releases)
        listed = [version for version in published_releases(workspace) if is_allowed(version, both)]
        if version := max(listed or known_releases(both), key=Version, default=None):
            reason = f"the newest that may load the model, which {release.version} cannot"
            return replace(context, release=Release(version, reason, fixed=False))
    raise _cannot_load(context, names)


def _range_knowing(names: "Collection[Name]") -> str:
    """Releases newer than the table are included, unless one of the names has been removed."""
    from ..planning.model_releases import newest_listed, releases_knowing, was_removed

    knowing, ranges = set(releases_knowing(names)), []
    for knows, stretch in groupby(known_releases(f"<={newest_listed()}"), key=knowing.__contains__):
        if knows:
            versions = list(stretch)
            ranges.append(f">={versions[-1]},<={versions[0]}")
    if not any(map(was_removed, names)):
        ranges.append(f">{newest_listed()}")
    return " || ".join(ranges) or "<0"


def _cannot_load(context: Context, names: "Collection[Name]") -> DoctorError:
    from ..planning.model_releases import release_advice, unknown_names
    from ..planning.shortcuts import setup_command

    release, allowed = context.release, context.allowed_releases
    advice = release_advice(names, release.version, allowed=allowed)
    lacking = (unknown_names(names, release.version) or list(names))[0]
    message = (
        f"Release {release.version} ({release.reason}) does not know {lacking.title}, which the model has."
    )
    found = advice.about_model(message)
    assert found.fix is not None
    fix = found.fix
    if advice.release:
        request = replace(context.request, engine_version=advice.release, upgrade=False)
        fix = replace(fix, commands=(setup_command(request, context.machine),))
        if not is_allowed(advice.release, allowed):
            fix = replace(fix, text=f"{fix.text} The project asks for {allowed}: widen that first.")
    return DoctorError(replace(found, fix=fix).at("error"))
