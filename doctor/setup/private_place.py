"""Installing for an application: beside an environment that may not be changed, and beside any engine."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..engines.site_packages import Layout
from ..facts import Target
from ..findings import Finding
from ..sources.workspace import Workspace
from . import transaction
from .dependencies import missing_dependencies
from .staging import Stage, stage_wheel


def may_change(target: Target) -> bool:
    """Whether this user can write to the environment, and no system's package manager owns it."""
    if target.externally_managed or target.ignores_site_packages:
        return False
    # os.access() ignores Windows' access control lists, and tempfile tries without end under them.
    trial = Layout(target).site_packages / f".llama-doctor-{os.urandom(4).hex()}"
    try:
        trial.mkdir()
        trial.rmdir()
    except OSError:
        return False
    return True


def with_packages_in(place: Path | None, target: Target) -> Target:
    """The target with `place` as its site-packages, ahead of the packages that it has."""
    if place is None:
        return target
    root = place.parent
    paths = {"purelib": place, "platlib": place, "scripts": root / "bin", "data": root}
    return replace(
        target,
        paths={name: str(path) for name, path in paths.items()},
        import_path=tuple(dict.fromkeys([str(place), *target.import_path])),
        externally_managed=False,
        ignores_site_packages=False,
    )


def add_packages(
    metadata: Path, extras: Sequence[str], layout: Layout, workspace: Workspace
) -> list[Finding]:
    """Installs what the engine with this metadata and these extras lacks, and leaves the engine alone."""
    with workspace.cache.scratch() as folder:
        stage = Stage(folder / "r", layout)
        wheels, notes = missing_dependencies(metadata, layout, folder, workspace, extras=extras)
        for wheel in wheels:
            stage_wheel(wheel, stage, workspace)
        if wheels:
            with transaction.exclusively(layout, workspace.progress), transaction.installing(stage):
                pass
    return notes
