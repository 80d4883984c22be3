"""Pins: the project names a release and a folder, and each machine keeps its own build in that folder."""

import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Literal

from installer.exceptions import InstallerError
from installer.sources import WheelFile
from packaging.requirements import Requirement

from .. import shells
from ..cache import link_or_copy, place_atomically
from ..documents import MAX_DOCUMENT_BYTES, file_sha256, make_folder, take_permissions, write_atomically
from ..engines.binaries import ZIP_ERRORS, inspect_path
from ..engines.forks import fork_of
from ..engines.site_packages import Layout, record_rows
from ..errors import unreadable, usage_error
from ..facts import ENGINE, Machine
from ..findings import Finding, finding
from ..machine import processes
from ..machine.redaction import without_credentials
from ..markers import all_of, marker_environment, platform_marker
from ..planning.plan import Plan
from ..planning.project import PIN_FOLDER, Project
from ..planning.project_files import has_hashes, saved_like, unified_diff
from ..sources.packing import pack_wheel, wheel_name
from ..sources.workspace import Workspace
from ..text import decode_exactly, decode_text
from .dependencies import candidates
from .preconditions import require_writable
from .syncing import has_installed_libraries

_UNDATED = zipfile.ZipInfo().date_time
# A zip with no comment ends with this record (APPNOTE.TXT, 4.3.16).
_END_SIGNATURE, _END_BYTES = b"PK\5\6", 22


def is_users(wheel: Path) -> bool:
    """Whether the path holds a file of the user's, which is anything but a wheel as pack_wheel wrote it."""
    if not wheel.is_file() or wheel.is_symlink():
        return os.path.lexists(wheel)
    with suppress(InstallerError, KeyError, *ZIP_ERRORS), wheel.open("rb") as stream:
        archive = zipfile.ZipFile(stream)
        source = WheelFile(archive)
        stream.seek(-_END_BYTES, os.SEEK_END)
        if (
            stream.read().startswith(_END_SIGNATURE)
            and all(member.date_time == _UNDATED for member in archive.infolist())
            and "Generator: llama-doctor\n" in source.read_dist_info("WHEEL")
        ):
            source.validate_record()
            return False
    return True


def earlier_builds(wheel: Path) -> list[Path]:
    """The other wheels that setup packed here for the same platform.

    They have to be removed, because pip would choose between them by their labels.
    """
    others = wheel.parent.glob(f"llama_cpp_python-*-{wheel.name.rpartition('-')[2]}")
    return [other for other in sorted(others) if other != wheel and not is_users(other)]


def place_wheel(packed: Path, wheel: Path) -> None:
    def copy(source: Path, draft: Path) -> None:
        link_or_copy(source, draft)
        source.unlink()  # with a second link, it would be copied before it is given to another user
        take_permissions(draft, wheel)

    make_folder(wheel.parent)
    place_atomically(packed, wheel, copy)


Tool = Literal["uv", "poetry", "pip"]
_LOCK_TIMEOUT_S = 600


@dataclass(frozen=True, kw_only=True)
class Pin:
    """A change to a project's file that pins the engine, either proposed or made."""

    tool: Tool
    file: Path
    wheel: Path
    diff: tuple[str, ...] = ()  # of every file. One that is not for people to edit gets a single line.
    applied: bool = False
    wheel_only: bool = False  # the project is pinned already, and none of its tracked files is touched
    has_build: bool = True  # false if the installer would take a wheel of the user's instead


@dataclass
class _Changes:
    """All that pinning does in the project. The user is shown the same list that is carried out."""

    edited: dict[Path, str] = field(default_factory=dict)
    generated: dict[Path, str] = field(default_factory=dict)
    backups: dict[Path, Path] = field(default_factory=dict)  # of generated files that someone has edited
    new_wheel: Path | None = None
    old_wheels: list[Path] = field(default_factory=list)
    lock: Path | None = None

    def diff(self, project: Path) -> tuple[str, ...]:
        def name(path: Path) -> str:
            real = path.resolve()  # a link is written through
            return real.relative_to(project).as_posix() if real.is_relative_to(project) else str(real)

        lines = []
        for file, text in self.edited.items():
            lines += unified_diff(_text(file), text, name(file))
        lines += [f"Keeps your {name(file)} as {name(copy)}" for file, copy in self.backups.items()]
        lines += [f"Writes {name(file)}" for file in (*self.generated, self.new_wheel) if file]
        lines += [f"Removes {name(wheel)}, which setup packed earlier" for wheel in self.old_wheels]
        if self.lock:
            lines.append(f"Updates {name(self.lock)}")
        return tuple(map(without_credentials, lines))

    def save_texts(self) -> None:
        for file, copy in self.backups.items():
            write_atomically(copy, _data(file))
            take_permissions(copy, file)
        # The project's own file last: a project that names a missing file cannot be installed.
        for file, text in (*self.generated.items(), *reversed(self.edited.items())):
            make_folder(file.parent)
            write_atomically(file, saved_like(text, _data(file)))


@dataclass(frozen=True)
class Pinning:
    """Pins one plan's engine in one project."""

    project: Project
    plan: Plan
    machine: Machine
    extras: tuple[str, ...]

    def planned(self, named_file: Path | None) -> Pin:
        """What `--pin` would do. Raises if the project's file cannot be edited."""
        file = named_file.absolute() if named_file else self._file_to_edit()
        require_writable(file, "Name another file with --pin-file.")
        pin = self._pin_in(file, file.parent / PIN_FOLDER)
        is_installed = self.plan.source == "installed"
        stays = (is_installed and has_installed_libraries(pin.wheel, self._layout)) or is_users(pin.wheel)
        sha256 = file_sha256(pin.wheel) if stays and pin.wheel.is_file() else "HASH"
        metadata = self._layout.engine_metadata()[0] if is_installed else None
        changes = self._changes(pin, sha256, metadata)
        if not stays:
            changes.new_wheel = pin.wheel
        return replace(pin, diff=changes.diff(pin.file.parent.resolve()))

    def followed(self) -> Pin | None:
        """The pin whose wheel setup renews without --pin, if the project is pinned to the plan's release."""
        recorded = self.project.pin
        if recorded is None or not recorded.applies or recorded.version != self.plan.release.version:
            return None
        return replace(self._pin_in(recorded.file, recorded.folder), wheel_only=True)

    def gpu_build_lost(self, pin: Pin) -> list[Finding]:
        """An error if the plan's CPU build would replace a GPU build in the pin's folder."""
        if self.plan.backend != "cpu":
            return []
        for wheel in (pin.wheel, *earlier_builds(pin.wheel)):
            if not wheel.exists() or (
                self._layout.target.exists and has_installed_libraries(wheel, self._layout)
            ):
                continue
            if not is_users(wheel) and inspect_path(wheel).gpu_backends:
                message = f"{wheel} is a GPU engine, which this CPU one would replace, so it stays."
                return [finding("replaces-gpu-build", message)]
        return []

    def apply(self, pin: Pin, workspace: Workspace, notes: list[Finding]) -> Pin:
        """Writes the pin.

        The wheel is packed from the installed files, so it is the build that was proven.
        """
        if pin.wheel_only and has_installed_libraries(pin.wheel, self._layout):  # packing is slow
            return replace(pin, applied=True)
        (metadata,) = self._layout.engine_metadata()
        with workspace.cache.scratch() as folder:
            wheel = self._wheel_to_keep(pin, metadata, folder, workspace)
            sha256 = file_sha256(wheel)
            if pin.wheel_only and has_hashes(_text(pin.file)) and sha256 not in _text(pin.file):
                message = (
                    f"{pin.file} lists hashes, and pip would refuse this build's wheel, so it was not kept."
                )
                notes.append(
                    finding("pin-incomplete", message, remedy="Add its hash by running this with --pin.")
                )
                return pin
            if pin.wheel_only:
                changes = _Changes(old_wheels=earlier_builds(pin.wheel))
            else:
                changes = self._changes(pin, sha256, metadata)
            if wheel != pin.wheel and not (pin.wheel.is_file() and file_sha256(pin.wheel) == sha256):
                changes.new_wheel = pin.wheel
            diff = () if pin.wheel_only else changes.diff(pin.file.parent.resolve())
            if changes.new_wheel:
                place_wheel(wheel, pin.wheel)
        for earlier in changes.old_wheels:
            earlier.unlink()
        changes.save_texts()
        for file, copy in changes.backups.items():
            message = f"{file} may have held your edits, and had to be written anew. It is kept as {copy}."
            notes.append(finding("backup-kept", message, remedy="The copy stays until you delete it."))
        rivals = self._rival_wheel(pin)
        notes += rivals
        if changes.lock:
            notes += self._updated_lock(pin, changes.lock, workspace)
        if not pin.wheel_only:
            notes += self._limits(pin, metadata)
        return replace(pin, diff=diff, applied=True, has_build=not rivals)

    @property
    def _layout(self) -> Layout:
        assert self.machine.target is not None
        return Layout(self.machine.target)

    def _wheel_to_keep(self, pin: Pin, metadata: Path, folder: Path, workspace: Workspace) -> Path:
        """Packs the installed engine in `folder`.

        If a wheel of the user's has its name, returns that instead.
        """
        if is_users(pin.wheel):
            return pin.wheel
        files = {name: metadata.parent / name for name, _, _ in record_rows(metadata)}
        with workspace.progress.task(f"Packing the build into {pin.wheel.parent}"):
            return pack_wheel(files, self._wheel_version(pin.tool), self.machine.system, folder)

    def _rival_wheel(self, pin: Pin) -> list[Finding]:
        """A warning if a wheel of the user's has the name of ours, or a label that pip ranks higher."""
        taken = pin.wheel
        if pin.tool == "pip":
            release = Requirement(f"{ENGINE}=={self.plan.release.version}")
            names = candidates(release, os.listdir(pin.wheel.parent), self._layout.target)
            taken = pin.wheel.with_name(names[0]) if names else pin.wheel
        if has_installed_libraries(taken, self._layout) or not is_users(taken):
            return []
        message = f"{taken} is not a wheel of setup's, so it stays, and {pin.tool} takes it over this build."
        return [finding("pin-incomplete", message, remedy="Move it out of that folder, and run setup again.")]

    def _changes(self, pin: Pin, sha256: str, metadata: Path | None) -> _Changes:
        """All changes except the new wheel. `metadata` is None while the engine is still to be installed."""
        from . import pin_files

        folder, version = pin.wheel.parent, self.plan.release.version
        gitignore, constraints = folder / ".gitignore", folder / "constraints.txt"
        texts = {pin.file: self._edited(pin, sha256)}
        texts[gitignore] = pin_files.with_wheels_ignored(_text(gitignore))
        changes = _Changes(old_wheels=earlier_builds(pin.wheel))
        if pin.tool == "pip":
            texts[constraints] = pin_files.with_release(
                _text(constraints), version, self._marker(), self._environment()
            )
        else:
            requires = PathDistribution(metadata).requires if metadata else None
            for name, text in pin_files.files_for_lock(version, requires or ()).items():
                file, old = folder / name, _text(folder / name)
                if old != text:
                    changes.generated[file] = text
                if old not in ("", text) and pin_files.may_be_edited(old, text):
                    changes.backups[file] = folder / f"{name}.{file_sha256(file)[:8]}.bak"
        changes.edited = {file: text for file, text in texts.items() if text != _text(file)}
        lock, locked = self.project.lock, self.project.locked
        is_current = locked and locked.version == version and locked.is_pin_folder
        if lock and lock.name == f"{pin.tool}.lock" and (pin.file in changes.edited or not is_current):
            changes.lock = lock
        return changes

    def _file_to_edit(self) -> Path:
        project = self.project
        if project.file and project.file.name == "pyproject.toml":
            return project.file
        listings = [demand for demand in project.engine if _is_for_pip(demand.file)]
        for demand in listings:
            # An included file that names one build would overrule a pin in the file that includes it.
            if demand.names_build or has_hashes(_text(demand.file)):
                return demand.file
        if project.file and _is_for_pip(project.file):
            return project.file
        if listings:
            return listings[0].file
        folder = project.file.parent if project.file else Path.cwd()
        return folder / "requirements.txt"

    def _pin_in(self, file: Path, folder: Path) -> Pin:
        tool: Tool = "pip"
        if file.suffix == ".toml":
            tool = "poetry" if self.project.tool == "poetry" else "uv"
        return Pin(tool=tool, file=file, wheel=folder / self.wheel_name(tool))

    def wheel_name(self, tool: Tool) -> str:
        return wheel_name(self._wheel_version(tool), self.machine.system)

    def _wheel_version(self, tool: Tool) -> str:
        # A label ranks the wheel above the index's files of the same release.
        label = f"+doctor.{self.plan.backend}" if tool == "pip" else ""
        return self.plan.release.version + label

    def _marker(self) -> str | None:
        """A marker that limits the pin to this platform, if the project asks for something else on others."""
        if not self.project.elsewhere:
            return None
        ours = [demand.marker for demand in self.project.engine]
        return all_of(*dict.fromkeys(ours)) or platform_marker(self._environment())

    def _environment(self) -> dict[str, str]:
        return marker_environment(self.machine.system, self.machine.target)

    def _edited(self, pin: Pin, sha256: str) -> str:
        from tomlkit.exceptions import TOMLKitError

        from . import pin_files

        text = _text(pin.file)
        if pin.tool != "pip" and not text.strip():
            raise usage_error(f"{pin.file} is missing or empty.")
        asking = [demand for demand in self.project.engine if demand.role != "constraint"]
        edit = pin_files.PinEdit(
            version=self.plan.release.version,
            environment=self._environment(),
            marker=self._marker(),
            extras=tuple(extra for extra in self.extras if extra not in self.project.extras),
            named=any(_is_for_pip(demand.file) for demand in asking),
            optional=bool(asking) and all(demand.role == "optional" for demand in asking),
            sha256=sha256,
        )
        editors = {"uv": pin_files.for_uv, "poetry": pin_files.for_poetry, "pip": pin_files.for_pip}
        try:
            return editors[pin.tool](text, edit)
        except TOMLKitError as error:
            raise unreadable(f"{pin.file} is not valid TOML: {error}.") from None
        except (AttributeError, TypeError, ValueError):
            raise unreadable(
                f"The dependencies in {pin.file} are not laid out as {pin.tool} has them."
            ) from None

    def _updated_lock(self, pin: Pin, lock: Path, workspace: Workspace) -> list[Finding]:
        """Updates the lock, which is all that `uv sync --frozen` and `poetry install` read.

        Warns if that fails.
        """
        if pin.tool == "uv":
            arguments = ["lock", "--upgrade-package", ENGINE]
        else:
            arguments = ["update", "--lock", ENGINE]
        program, evidence = processes.on_path(pin.tool), []
        if program and not workspace.offline:
            with workspace.progress.task(f"Updating {lock.name}"):
                done = processes.run(
                    [program, *arguments], timeout_s=_LOCK_TIMEOUT_S, env=os.environ, cwd=pin.file.parent
                )
            if done.status == 0:
                return []
            evidence = list(map(without_credentials, done.last_lines(4)))
        command = shells.command([pin.tool, *arguments], self.machine.system.shell)
        message = f"{lock} does not name the pin yet."
        return [finding("pin-incomplete", message, evidence=evidence, commands=[command])]

    def _limits(self, pin: Pin, metadata: Path) -> list[Finding]:
        notes, project = [], self.project
        is_included = any(demand.file == pin.file for demand in project.engine)
        if project.tool in ("pdm", "pipenv") or (project.tool == "conda" and not is_included):
            message = (
                f"The pin is for {pin.tool}, in {pin.file}. This project's {project.tool} does not read it."
            )
            remedy = f"Run setup again whenever {project.tool} has made the environment anew."
            notes.append(finding("pin-incomplete", message, remedy=remedy))
        if fork := fork_of(metadata):
            message = f"The pin names a release number, and not {fork.title}, which no index has."
            remedy = "On each other machine, run setup with --wheel and the fork's wheel before installing."
            if fork.name:
                remedy = f"On each other machine, run setup --fork {fork.name} before installing."
            notes.append(finding("pin-incomplete", message, remedy=remedy))
        return notes


def _is_for_pip(file: Path) -> bool:
    return file.suffix not in (".toml", ".yml", ".yaml", ".lock") and file.name != "Pipfile"


def _data(file: Path) -> bytes:
    if file.is_dir() or (file.exists() and file.stat().st_size > MAX_DOCUMENT_BYTES):
        raise unreadable(f"{file} is not a text file of up to {MAX_DOCUMENT_BYTES >> 20} MiB.")
    data = file.read_bytes() if file.exists() else b""
    if "\0" in decode_exactly(data):  # an edit would drop the NUL characters
        raise unreadable(
            f"{file} has NUL characters, as UTF-16 without a byte order mark has.", "Save it as UTF-8."
        )
    return data


def _text(file: Path) -> str:
    return decode_text(_data(file))
