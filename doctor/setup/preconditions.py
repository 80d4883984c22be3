"""Before setup changes an environment, it must exist and be writable, and its engine must be replaceable."""

import errno
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..cache import disk_full, remove_tree
from ..engines.inspection import _editable_checkout
from ..engines.site_packages import PACKAGE, Layout
from ..errors import DoctorError
from ..findings import Finding, finding
from ..machine import processes
from .staging import engine_paths


def refusal(error: OSError, place: Path) -> Finding:
    """The finding for a failed file operation. It names `place` if the error names no file."""
    path = Path(os.fsdecode(error.filename)) if error.filename else place
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(f"{error.strerror}: {place}.", place)
    if isinstance(error, PermissionError):
        if os.name == "nt":
            return finding("files-in-use", f"Windows refuses to move {path}.")
        if foreign := _not_ours_to_move(path):
            return foreign
    return finding("system-error", f"{error.strerror or error}: {path}.")


def require_movable(paths: Iterable[Path]) -> None:
    """Raises if one of the paths belongs to another user, as after `sudo pip install`."""
    for path in paths:
        if foreign := _not_ours_to_move(path):
            raise DoctorError(foreign)


def _not_ours_to_move(path: Path) -> Finding | None:
    if sys.platform == "win32":
        return None
    # Moving a folder also rewrites its own entry for "..".
    folders = [path.parent, path] if os.path.isdir(path) and not path.is_symlink() else [path.parent]
    for folder in folders:
        if os.path.isdir(folder) and not os.access(folder, os.W_OK):
            if folder.stat().st_uid == os.geteuid():
                return finding("system-error", f"{folder} is not writable.")
            remedy = "Have its owner give it to you with chown -R, or use an environment of your own."
            return finding("system-error", f"{folder} belongs to {_owner(folder)}.", remedy=remedy)
    return None


def _owner(path: Path) -> str:
    with suppress(KeyError):
        return f"the user {path.owner()}"
    return "another user"


def create_environment(base_python: str, prefix: Path) -> None:
    """Makes a virtual environment at `prefix`, which must be absent or an empty folder."""
    if os.path.lexists(prefix) and not (prefix.is_dir() and not os.listdir(prefix)):
        remedy = "Move it away, or name an environment with --python."
        raise DoctorError(
            finding("python-not-found", f"{prefix} exists, and is not an environment.", remedy=remedy)
        )
    # Debian's Python has no ensurepip until python3-venv is installed. We do not need pip there.
    for options in ((), ("--without-pip",)):
        done = processes.run([base_python, "-I", "-m", "venv", *options, prefix])
        if done.status == 0:
            return
        for made in prefix.glob("*"):
            remove_tree(made)
    raise DoctorError(finding("system-error", f"Could not create {prefix}.", evidence=done.last_lines()))


def require_writable(folder: Path, remedy: str = "Use an environment of your own, with --python.") -> None:
    """Raises unless this user can write in the folder, or create it."""
    existing = next(ancestor for ancestor in (folder, *folder.parents) if ancestor.exists())
    if not os.access(existing, os.W_OK):
        raise DoctorError(finding("system-error", f"{existing} is not writable.", remedy=remedy))


_GENERIC_WRITE, _SHARE_ALL, _OPEN_EXISTING, _SHARING_VIOLATION = 0x40000000, 7, 3, 32


def require_unlocked(layout: Layout) -> None:
    """Raises, naming the programs, if one has a DLL of the installed engine loaded."""
    dlls = list((layout.site_packages / PACKAGE).rglob("*.dll"))
    # A DLL with other links may be loaded by another environment, which does not keep this link from moving.
    own = [dll for dll in dlls if dll.lstat().st_nlink == 1]
    locked = next(filter(_is_loaded, own or dlls), None)
    if locked:
        holders = " and ".join(_holders(locked)) or "a running program"
        raise DoctorError(finding("files-in-use", f"{locked} is loaded by {holders}. Nothing was changed."))


def _is_loaded(dll: Path) -> bool:
    """Whether a process has loaded the DLL, in which case Windows refuses to open it for writing."""
    if sys.platform != "win32":
        return False
    import ctypes

    kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    kernel.CreateFileW.restype = ctypes.c_ssize_t
    # Python's open() gives the same error for this as for a lack of rights.
    handle = kernel.CreateFileW(str(dll), _GENERIC_WRITE, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
    if handle == -1:
        return ctypes.get_last_error() == _SHARING_VIOLATION
    kernel.CloseHandle(ctypes.c_void_p(handle))
    return False


def _holders(dll: Path) -> list[str]:
    import psutil

    holders = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if any(Path(mapped.path) == dll for mapped in process.memory_maps()):
                holders.append(f"{process.name()} (process {process.pid})")
    return holders


def check_replaceable(layout: Layout) -> list[Finding]:
    """Raises before any download or build if the engine cannot be moved. Returns notes on replacing it."""
    require_movable(engine_paths(layout))
    require_unlocked(layout)
    if any(Path(layout.target.prefix).glob("conda-meta/llama-cpp-python-*.json")):
        message = "conda installed this engine. It will go on listing it, and may put it back in an update."
        return [finding("conda-package-replaced", message)]
    checkout = _editable_checkout(layout)
    if checkout is None:
        return []
    message = f"The engine is an editable install of {checkout}, which setup replaces with a release."
    return [finding("editable-replaced", message)]
