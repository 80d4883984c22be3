"""A mirror of the environment with all that is about to be installed, and the renames that swap it in."""

import base64
import csv
import hashlib
import os
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from installer import install
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.records import Hash, RecordEntry
from installer.sources import WheelFile
from installer.utils import Scheme, get_launcher_kind

from ..cache import link_or_copy
from ..documents import file_sha256
from ..engines.forks import fork_of
from ..engines.loader import add_loader
from ..engines.receipt import INSTALLER, receipt_path
from ..engines.site_packages import (
    PACKAGE,
    Layout,
    library_dir_of,
    name_and_version,
    record_rows,
    recorded_files,
)
from ..errors import DoctorError, InputError
from ..facts import ENGINE
from ..findings import finding
from ..sources.sharing import Unpacked, libraries_of
from ..sources.wheel_cache import Wheel
from ..sources.workspace import Workspace
from .journal import Change


@dataclass(frozen=True)
class Stage:
    root: Path
    layout: Layout

    def mirror(self, path: Path | str) -> Path:
        return self.root / self.layout.relative(Path(path))

    @property
    def site_packages(self) -> Path:
        return self.mirror(self.layout.site_packages)

    @property
    def library_dir(self) -> Path:
        return library_dir_of(self.site_packages / PACKAGE)

    def metadata_folders(self) -> list[Path]:
        return sorted(self.site_packages.glob("*.dist-info"))


def stage_wheel(wheel: Path, stage: Stage, workspace: Workspace, sha256: str | None = None) -> Path:
    """Unpacks a wheel into the stage, and returns its metadata folder.

    Its large libraries are links to those in the cache.
    It writes no direct_url.json, which would make uv replace the build.
    """
    target = stage.layout.target
    scheme = {name: str(stage.mirror(path)) for name, path in target.paths.items()}
    scheme["purelib"] = scheme["platlib"]
    scheme["headers"] = str(stage.mirror(target.paths["data"]) / "include")
    try:
        with (
            libraries_of(wheel, sha256 or file_sha256(wheel), workspace) as libraries,
            WheelFile.open(wheel) as source,
            warnings.catch_warnings(),
        ):
            # Some wheels, such as numpy 1.26.4's, hold a __pycache__, which is skipped with a warning.
            warnings.simplefilter("ignore", RuntimeWarning)
            destination = _LinkingDestination(scheme, target.python, get_launcher_kind(), libraries=libraries)
            install(source, destination, {"INSTALLER": INSTALLER})
            return stage.site_packages / source.dist_info_dir
    except (InstallerError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise DoctorError(finding("wheel-corrupt", f"{wheel.name} is not a sound wheel: {error}")) from None
    except InputError as error:  # no fault of the command line, as its exit status would say
        raise DoctorError(*error.findings) from None


@dataclass
class _LinkingDestination(SchemeDictionaryDestination):
    libraries: Unpacked = field(kw_only=True)

    def write_to_fs(self, scheme: Scheme, path: str, stream: BinaryIO, is_executable: bool) -> RecordEntry:  # noqa: FBT001
        name = getattr(stream, "name", "")  # a zip's member has its name in the wheel
        if name not in self.libraries.sha256s:
            return super().write_to_fs(scheme, path, stream, is_executable)
        link = Path(self.scheme_dict[scheme], path)
        if link.exists():
            raise ValueError(f"two of its files would be {path}")
        link_or_copy(self.libraries.folder / name, link)
        return RecordEntry(
            path, Hash("sha256", _as_in_record(self.libraries.sha256s[name])), link.stat().st_size
        )


def _as_in_record(sha256: str) -> str:
    return base64.urlsafe_b64encode(bytes.fromhex(sha256)).decode().rstrip("=")


def stage_engine(wheel: Wheel, stage: Stage, workspace: Workspace) -> Path:
    """Stages the engine, whether or not it was ever packed, and returns its metadata folder."""
    if wheel.unpacked:
        return _stage_files(wheel.unpacked, stage)
    return stage_wheel(wheel.path, stage, workspace, wheel.sha256)


def _stage_files(files: Unpacked, stage: Stage) -> Path:
    (metadata,) = (stage.site_packages / folder.name for folder in files.folder.glob("*.dist-info"))
    files.share_with(stage.site_packages)
    (metadata / "INSTALLER").write_bytes(INSTALLER)
    sha256s = files.sha256s | {f"{metadata.name}/INSTALLER": hashlib.sha256(INSTALLER).hexdigest()}
    rows = [_record_row(name, sha256, stage) for name, sha256 in sha256s.items()]
    _write_record(metadata, [*rows, [f"{metadata.name}/RECORD", "", ""]])
    return metadata


def _record_row(name: str, sha256: str, stage: Stage) -> list[str]:
    return [name, f"sha256={_as_in_record(sha256)}", str((stage.site_packages / name).stat().st_size)]


def _write_record(metadata: Path, rows: Iterable[list[str]]) -> None:
    with (metadata / "RECORD").open("w", encoding="utf-8", newline="") as record:
        csv.writer(record, lineterminator="\n").writerows(rows)


def staged_hashes(metadata: Path) -> dict[Path, str]:
    """The hashes in a RECORD that was just written, which spare reading the files again."""
    return {
        metadata.parent / name: base64.urlsafe_b64decode(digest.partition("=")[2] + "==").hex()
        for name, digest, _ in record_rows(metadata)
        if digest
    }


def stage_runtime(runtime: dict[str, Path], metadata: Path, stage: Stage) -> None:
    """Adds the runtime libraries, and lists them in RECORD so that any tool removes them with the engine."""
    with (metadata / "RECORD").open("a", encoding="utf-8", newline="") as record:
        for name, source in sorted(runtime.items()):
            copy = stage.library_dir / name
            if not copy.exists():
                link_or_copy(source, copy)
                relative = Path(os.path.relpath(copy, stage.site_packages)).as_posix()
                csv.writer(record, lineterminator="\n").writerow([relative, "", copy.stat().st_size])


def stage_loader(metadata: Path, stage: Stage) -> None:
    """Adds our loader to a staged engine whose libraries need one, unless it is a fork."""
    written = [] if fork_of(metadata) else add_loader(stage.site_packages / PACKAGE)
    if not written:
        return
    # A libmtmd that does not suit has been taken out by now.
    rows = {row[0]: row for row in record_rows(metadata) if os.path.lexists(metadata.parent / row[0])}
    for path in written:
        name = path.relative_to(stage.site_packages).as_posix()
        rows[name] = _record_row(name, file_sha256(path), stage)
    _write_record(metadata, rows.values())


def _top_level(path: Path, site_packages: Path) -> Path | None:
    # By parts, since Path.parents and relative_to() are slow over numpy's thousand files.
    depth = len(site_packages.parts)
    if len(path.parts) > depth and path.parts[:depth] == site_packages.parts:
        return site_packages / path.parts[depth]
    return None


def engine_paths(layout: Layout) -> list[Path]:
    """The installed engine's folders and receipt, and its single files in lib/, bin/ and include/."""
    metadata = layout.engine_metadata()
    folders = [layout.site_packages / PACKAGE, *metadata]
    strays = [
        path
        for folder in metadata
        for path in recorded_files(folder)
        if layout.root in path.parents
        and not path.is_dir()
        and not any(own in path.parents for own in (*folders, layout.state))
    ]
    return [
        path for path in dict.fromkeys([*folders, *strays, receipt_path(layout)]) if os.path.lexists(path)
    ]


def plan_changes(stage: Stage) -> tuple[Change, ...]:
    """The changes that install what is staged: dependencies first, and the engine last.

    A dependency that has been installed meanwhile is left alone.
    """
    layout = stage.layout
    installed, old_engine = layout.installed(), engine_paths(layout)
    files = {
        folder: [layout.root / path.relative_to(stage.root) for path in recorded_files(folder)]
        for folder in stage.metadata_folders()
    }
    owners = Counter(
        top for paths in files.values() for top in {_top_level(path, layout.site_packages) for path in paths}
    )

    def unit(path: Path) -> Path:
        top = _top_level(path, layout.site_packages)
        return top if top and owners[top] == 1 and (top in old_engine or not os.path.lexists(top)) else path

    def names(paths: list[Path]) -> tuple[str, ...]:
        return tuple(layout.relative(path).as_posix() for path in dict.fromkeys(paths))

    changes = []
    for folder, paths in files.items():
        name, version = name_and_version(folder)
        if name != ENGINE and name in installed:
            continue
        # The metadata goes in last, so that a package which seems to be installed is whole.
        added = sorted(map(unit, paths), key=lambda path: folder.name in path.parts)
        removed: list[Path] = []
        replaced_version = None
        if name == ENGINE:
            added.append(receipt_path(layout))
            removed += old_engine
            replaced_version = next((name_and_version(old)[1] for old in layout.engine_metadata()), None)
        removed += filter(os.path.lexists, added)
        changes.append(Change(name, version, names(added), names(removed), replaced_version))
    return tuple(sorted(changes, key=lambda change: change.name == ENGINE))
