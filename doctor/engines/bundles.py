"""The binding inside a frozen application. Its files are read, and nothing of it is run."""

import mmap
import os
import re
import struct
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..engine_facts import Engine
from .engine import libraries_of_package
from .places import children
from .site_packages import PACKAGE

# CArchiveReader in PyInstaller's archive/readers.py: the mark, the archive's length, and where its table is.
_ARCHIVE_MARK, _ARCHIVE_END = b"MEI\014\013\012\013\016", struct.Struct("!8sIIII64s")
_LIBRARY_IN_TABLE = re.compile(rb"llama_cpp[\\/](?:lib[\\/])?(?:lib)?llama\.(?:so|dll|dylib)")
# PyInstaller and Nuitka both keep the names of the modules as plain text.
_MODULE = b"llama_cpp.llama_cpp"
_NUITKA_MARK = b"__nuitka"
# Where PyInstaller puts the files: from its release 6 on, before that, and in a macOS application.
_PYINSTALLER_FOLDERS = ("_internal", ".", "../Frameworks")
_MOST_FILES = 300  # of a folder, that are looked at


def engine_of_bundle(path: Path) -> Engine | None:
    """The engine of a frozen program, or of the one in a folder. None unless it has the binding."""
    programs = [path]
    if os.path.isdir(path):
        files = [*children(path / "Contents/MacOS"), *children(path)]
        programs = list(filter(_may_be_a_program, files))[:_MOST_FILES]
    for program in programs:
        # mmap refuses an empty file, and the others are a damaged archive's errors.
        with suppress(OSError, ValueError, struct.error, zipfile.BadZipFile, NotImplementedError):
            if engine := _engine_in(program):
                return engine
    return None


def _may_be_a_program(path: Path) -> bool:
    is_library = bool({".so", ".dll", ".dylib", ".pyd"} & set(path.suffixes))
    return os.path.isfile(path) and not is_library and (path.suffix == ".exe" or os.access(path, os.X_OK))


def _engine_in(program: Path) -> Engine | None:
    if not os.path.isfile(program):
        return None
    folder = program.parent
    with program.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:2] == b"#!" or data[:4] == b"GGUF":
            return None
        if _cx_freeze_has_binding(folder / "lib"):
            return _engine(program, "cx-freeze", [folder / "lib"])
        if data.find(_MODULE) < 0:
            return None
        if table := _pyinstaller_table(data):
            if _LIBRARY_IN_TABLE.search(table):  # a single file, which unpacks them when it starts
                return Engine(
                    kind="libraries", name=_name(program), application="pyinstaller", package=str(program)
                )
            return _engine(program, "pyinstaller", [folder / name for name in _PYINSTALLER_FOLDERS])
        if data.find(_NUITKA_MARK) >= 0:
            return _engine(program, "nuitka", [folder])
    return None


def _pyinstaller_table(data: mmap.mmap) -> bytes:
    """The list of the files that PyInstaller has appended to a program, or nothing."""
    start = data.rfind(_ARCHIVE_MARK)
    if start < 0:
        return b""
    _, length, table_offset, table_length, _, _ = _ARCHIVE_END.unpack_from(data, start)
    table_start = start + _ARCHIVE_END.size - length + table_offset
    return data[max(table_start, 0) : table_start + table_length]


def _cx_freeze_has_binding(lib: Path) -> bool:
    if not os.path.isfile(lib / "library.zip"):
        return False
    if os.path.isdir(lib / PACKAGE):
        return True
    with zipfile.ZipFile(lib / "library.zip") as archive:
        return f"{PACKAGE}/__init__.pyc" in archive.namelist()


def _name(program: Path) -> str:
    return f"{program.name}'s engine"


def _engine(program: Path, freezer: str, roots: list[Path]) -> Engine:
    """`freezer` is a key of applications.toml, and `roots` are the folders that may hold the package."""
    found = Engine(kind="libraries", name=_name(program), application=freezer, package=str(program))
    for root in roots:
        if libraries := libraries_of_package(root / PACKAGE):
            return replace(found, library_dir=os.path.normpath(libraries))
    damage = f"{program} was frozen with llama_cpp, but without its libraries: llama_cpp/lib is missing."
    return replace(found, damage=damage)
