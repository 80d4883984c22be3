"""The cache folder: its sections and its locks, and helpers for the files in it."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import platformdirs

from .documents import with_home
from .errors import DoctorError
from .findings import Finding, finding
from .progress import Progress

Section = Literal[
    "wheels", "builds", "toolchains", "downloads", "unpacked", "logs", "scratch", "tunings", "proofs"
]
SECTIONS: tuple[Section, ...] = get_args(Section)

# Backup tools skip folders with this file (bford.info/cachedir); it also marks a section as ours.
_TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# A cache of llama-doctor.\n"


@dataclass(frozen=True)
class CacheEntry:
    section: Section
    path: Path
    size_bytes: int


@dataclass(frozen=True)
class Cache:
    """llama-doctor's cache folder. Installed engines do not depend on it."""

    root: Path

    @classmethod
    def default(cls) -> "Cache":
        if moved := os.environ.get("LLAMA_DOCTOR_CACHE_DIR"):
            return cls(with_home(moved).absolute())
        usual = user_cache("llama-doctor")
        # Services and containers often run as a user whose home is missing or is not theirs.
        if usual and exists_or_can_be_made(usual):
            return cls(usual)
        return cls(_private_temporary_folder())

    @classmethod
    def empty(cls) -> "Cache":
        """A cache that holds nothing, for a machine that we know only from its profile."""
        return cls(Path(os.devnull))

    def path(self, section: Section, name: str) -> Path:
        return self.root / section / name

    def writable(self, section: Section, name: str) -> Path:
        """Like `path`, but its section exists afterwards."""
        folder = self.root / section
        if not self._is_ours(section):
            folder.mkdir(parents=True, exist_ok=True)
            if set(os.listdir(folder)) - {_TAG} and not (folder / _TAG).exists():
                message = f"{folder} holds files that llama-doctor did not put there."
                remedy = "Set LLAMA_DOCTOR_CACHE_DIR to a folder of its own."
                raise DoctorError(finding("system-error", message, remedy=remedy))
            if not (folder / _TAG).exists():
                (folder / _TAG).write_text(_TAG_TEXT)
        return folder / name

    @contextmanager
    def locked(self, section: Section, name: str, progress: Progress) -> Iterator[Path]:
        entry = self.writable(section, name)
        with hold_lock(lock_of(entry), progress):
            yield entry

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(prefix="", dir=self.writable("scratch", "")))
        lock = lock_of(folder)
        try:
            with hold_lock(lock, Progress()):
                yield folder
        finally:
            remove_tree(folder)
            # Windows keeps a link to a DLL that another environment has loaded. The lock marks it as ours.
            if folder.exists():
                lock.touch()
            else:
                lock.unlink(missing_ok=True)

    def paths(self) -> list[tuple[Section, Path]]:
        """What lies in the sections that llama-doctor created, whoever put it there."""
        return [
            (section, path)
            for section in SECTIONS
            if self._is_ours(section)
            for path in sorted((self.root / section).iterdir())
            if path.name != _TAG and path.suffix != ".lock"
        ]

    def _is_ours(self, section: Section) -> bool:
        try:
            return (self.root / section / _TAG).read_text() == _TAG_TEXT
        except (OSError, UnicodeDecodeError):
            return False


def lock_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.lock")


def user_cache(name: str) -> Path | None:
    """The usual cache folder of the program `name`, or None for a user with no home folder."""
    with suppress(RuntimeError):  # no home folder
        folder = Path(platformdirs.user_cache_dir(name, appauthor=False, opinion=False))
        return folder if folder.is_absolute() else None
    return None


def exists_or_can_be_made(folder: Path) -> bool:
    for path in (folder, *folder.parents):
        if os.path.exists(path):
            return path == folder or os.access(path, os.W_OK)
    return False


def _private_temporary_folder() -> Path:
    """A temporary folder that only this user can write to, since what is cached gets installed and run."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"llama-doctor-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if sys.platform != "win32" and (status.st_uid != user or status.st_mode & 0o022):
        message = f"There is no home folder for the cache, and {folder} is not this user's alone."
        raise DoctorError(finding("system-error", message, remedy="Set LLAMA_DOCTOR_CACHE_DIR."))
    return folder


@contextmanager
def hold_lock(path: Path, progress: Progress) -> Iterator[None]:
    """Excludes other processes for the block. If one holds the lock, it says so and waits."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        with progress.task(f"Waiting for another llama-doctor that holds {path}"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def files_under(path: Path) -> list[Path]:
    """The files below a folder, or the path itself if it is a file. Symbolic links count as files."""
    if path.is_symlink() or not path.is_dir():
        return [path] if os.path.lexists(path) else []
    files = []
    for folder, subfolders, names in os.walk(path):
        links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
        files += [Path(folder, name) for name in sorted((*names, *links))]
    return files


def is_bytecode(path: Path) -> bool:
    return path.suffix == ".pyc" and path.parent.name == "__pycache__"


def size_of(path: Path) -> int:
    """The bytes in a file or folder. Hard links count once, and symbolic links are not followed."""
    files = [str(path)]
    if path.is_dir() and not path.is_symlink():  # strings, since a Path for each file would double the time
        files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    sizes = {}
    for file in files:
        with suppress(FileNotFoundError, NotADirectoryError):  # a running build may be deleting it
            status = os.lstat(file)
            sizes[status.st_ino or file] = status.st_size
    return sum(sizes.values())


def remove_tree(path: Path) -> None:
    """Deletes a file or folder, and ignores errors. On Windows, read-only files go too and open ones stay."""

    def retry(action: Callable[[str], object], name: str, _: object) -> None:
        with suppress(OSError):
            if sys.platform == "win32":
                os.chmod(name, stat.S_IWRITE)
                action(name)

    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, onerror=retry)
    else:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            retry(os.unlink, str(path), error)


def remove_files(files: Iterable[Path], top: Path) -> None:
    """Deletes the files in order, and ignores errors. Folders left empty go too, as far up as `top`."""
    folders: set[Path] = set()
    for file in files:
        remove_tree(file)
        folders.add(file.parent)
    above = {parent for folder in folders for parent in folder.parents}
    for folder in sorted(folders | above, reverse=True):
        if folder.is_relative_to(top):
            with suppress(OSError):
                folder.rmdir()


def link_or_copy(source: Path, destination: Path) -> None:
    """Makes a hard link where the file system allows one, and else a copy. Creates the folder."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), destination)
    except OSError:
        shutil.copy2(source, destination)


def place_atomically(
    source: Path, destination: Path, copy: Callable[[Path, Path], object] = link_or_copy
) -> None:
    """Copies a file so that whoever reads `destination` meanwhile sees the old file or the whole new one."""
    draft = destination.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        copy(source, draft)
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)


def require_space(folder: Path, needed_bytes: int, purpose: str) -> None:
    """Raises disk-full unless the folder, which need not exist yet, has that much free."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing).free
    if free_bytes < needed_bytes:
        message = f"{purpose} needs about {needed_bytes // 10**6} MB in {folder}"
        raise DoctorError(disk_full(f"{message}, which has {free_bytes // 10**6} MB free.", folder))


def disk_full(message: str, path: Path | None) -> Finding:
    """The finding for a full disk. It advises moving the cache only if `path` is in the cache."""
    with suppress(OSError, DoctorError):
        if path and path.is_relative_to(Cache.default().root):
            remedy = "Free some space, or move the cache with LLAMA_DOCTOR_CACHE_DIR."
            return finding("disk-full", message, remedy=remedy)
    return finding("disk-full", message)


def noexec_mount(path: Path) -> Finding | None:
    """A finding if nothing can be run from where `path` lies, or lay."""
    if sys.platform != "linux":
        return None
    folder = next(folder for folder in path.absolute().parents if os.path.isdir(folder))
    if not os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return None
    mount = next(candidate for candidate in (folder, *folder.parents) if os.path.ismount(candidate))
    message = f"{mount} is mounted noexec, so {path.name} cannot be run from there."
    if path.is_relative_to(Cache.default().root):
        remedy = "Set LLAMA_DOCTOR_CACHE_DIR to a folder on another file system."
        return finding("noexec-mount", message, remedy=remedy)
    return finding("noexec-mount", message)
