"""Which release of the engine to install, within the range that the project allows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.specifiers import Specifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from .. import recipes
from ..errors import DoctorError, usage_error
from ..facts import ENGINE, Machine
from ..findings import Finding, finding
from ..versions import at_least, numbers
from .plan import Context, Release, SetupRequest

INSTALLED = "the installed release"  # as the reason of a Release


@dataclass(frozen=True)
class VersionRange:
    """The versions that match any of the alternatives. By default, every version."""

    alternatives: tuple[SpecifierSet, ...] = (SpecifierSet(),)

    @classmethod
    def parse(cls, text: str) -> "VersionRange":
        """Reads what `str` writes: specifiers joined by ` || `. Raises ValueError for other text."""
        return cls(tuple(map(SpecifierSet, text.split(" || "))))

    def __str__(self) -> str:
        if not all(self.alternatives):  # an empty specifier allows everything
            return ""
        return " || ".join(map(str, self.alternatives))

    def __and__(self, other: "VersionRange") -> "VersionRange":
        pairs = (ours & theirs for ours in self.alternatives for theirs in other.alternatives)
        return VersionRange(tuple(dict.fromkeys(pairs)))

    def __contains__(self, version: str) -> bool:
        return any(specifier.contains(version, prereleases=True) for specifier in self.alternatives)

    def filter(self, versions: Iterable[str]) -> set[str]:
        """The versions that an installer would choose from. It passes over pre-releases as pip does."""
        offered = list(versions)
        return {version for specifier in self.alternatives for version in specifier.filter(offered)}

    def clauses(self) -> Iterator[Specifier]:
        """Each comparison, such as `>=0.3`, of each alternative."""
        for specifier in self.alternatives:
            yield from specifier

    @property
    def only_version(self) -> str | None:
        """The version that `==` names, unless an alternative allows others."""
        if len(self.alternatives) > 1:
            return None
        for clause in self.clauses():
            if clause.operator in ("==", "===") and not clause.version.endswith("*"):
                return clause.version
        return None

    def without_labels(self) -> "VersionRange":
        """The same range without the labels of builds, such as +cu121."""
        alternatives = []
        for specifier in self.alternatives:
            clauses = [str(clause).partition("+")[0] for clause in specifier]
            alternatives.append(SpecifierSet(",".join(clauses)))
        return VersionRange(tuple(alternatives))


def newest_known() -> str:
    """The newest release in the recipes. The package index may have a later one."""
    return max(recipes.releases().archives, key=numbers)


def public_version(version: str) -> str | None:
    """The version without a label such as +cu121, or None if it is no version."""
    try:
        return Version(version).public
    except InvalidVersion:
        return None


def _public(version: str) -> str | None:
    """The public version, in the index's spelling."""
    public = public_version(version)
    if public is None:
        return None
    return next((known for known in recipes.releases().archives if Version(known) == Version(public)), public)


def known_releases(allowed: str) -> list[str]:
    """The releases that our tables list within the project's range, newest first."""
    return _within({*recipes.releases().archives, *recipes.archive_releases().releases}, allowed)


def is_allowed(version: str, allowed: str) -> bool:
    """Whether the release is within the project's range."""
    return version in VersionRange.parse(allowed)


def _within(versions: Iterable[str], allowed: str) -> list[str]:
    return sorted(VersionRange.parse(allowed).filter(versions), key=Version, reverse=True)


def newest_allowed(published: list[str], allowed: str) -> Release:
    """`published` is what the package index has; it is empty if that was not reached."""
    versions = _within(published, allowed) or known_releases(allowed)
    if not versions:
        message = f"The project asks for {ENGINE}{allowed}, and there is no such release."
        remedy = "Correct the project's range, or overrule it with --engine-version."
        raise DoctorError(finding("engine-version-unsupported", message, remedy=remedy))
    within = f" within the project's {allowed}" if allowed else ""
    if published:
        return Release(versions[0], f"the newest{within}", fixed=False)
    return Release(versions[0], f"the newest known{within}, since the index was not reached", fixed=False)


def kept_release(machine: Machine, request: SetupRequest, allowed: str = "") -> Release | None:
    """The release that is asked for, locked or installed; None leaves the choice to the index.

    An installed release is kept only if it is within `allowed`, the project's range.
    """
    requested = request.engine_version
    if requested is not None:
        version = _public(requested)
        if version is None:
            raise usage_error(f"--engine-version {requested!r} is not a version such as {newest_known()}.")
        if _within_known_range(version) and version not in recipes.releases().archives:
            raise usage_error(f"{ENGINE} has no release {version}; the newest known is {newest_known()}.")
        return Release(version, "asked for")
    if request.upgrade:
        return None
    if machine.project_pin and (version := _public(machine.project_pin.version)):
        return Release(version, f"locked in {machine.project_pin.file}")
    if version := installed_release(machine, allowed):
        return Release(version, INSTALLED)
    return None


def installed_release(machine: Machine, allowed: str) -> str | None:
    """The target's release, if it has one within the range."""
    version = _public(machine.target.engine_version or "") if machine.target else None
    if version and _within([version], allowed):
        return version
    return None


def both_ranges(first: str, second: str) -> str:
    return str(VersionRange.parse(first) & VersionRange.parse(second))


def open_releases(context: Context) -> str:
    """The range that setup may choose from by itself."""
    return both_ranges(context.allowed_releases, context.model_releases)


def upgrade_floor(context: Context) -> str | None:
    """Under --upgrade, the installed release, below which setup does not go."""
    if not context.request.upgrade:
        return None
    return installed_release(context.machine, open_releases(context))


def later_release(context: Context) -> str | None:
    """The newest known release that --upgrade would try, if the installed one is kept in its place."""
    if context.release.reason != INSTALLED or context.request.names_engine:
        return None
    for version in known_releases(open_releases(context))[:1]:
        if Version(version) > Version(context.version):
            return version
    return None


def _within_known_range(version: str) -> bool:
    oldest = min(recipes.releases().archives, key=numbers)
    return at_least(version, oldest) and Version(version) <= Version(newest_known())


def release_notes(release: Release) -> list[Finding]:
    version = release.version
    if not at_least(version, recipes.engine().oldest_buildable):
        message = f"Release {version} ({release.reason}) predates the build system that llama-doctor drives."
        raise DoctorError(finding("engine-version-unsupported", message))
    if version in recipes.releases().archives:
        return []
    message = (
        f"The recipes do not list release {version}; its options are checked against its own CMake files."
    )
    return [finding("engine-version-unknown", message)]
