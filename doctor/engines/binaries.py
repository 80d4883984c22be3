"""What a wheel, a folder or a single library was built for, read without loading it."""

import errno
import lzma
import mmap
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from .. import recipes
from ..engine_facts import Binary
from ..errors import unreadable
from ..versions import numbers
from .library import (
    DamagedLibraryError,
    Library,
    cpu_features,
    cuda_code,
    gfx_targets,
    has_hip_code,
    other_backends,
)

_MACHO_MAGICS = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
MAGIC_BYTES = 4


def is_binary(start: bytes) -> bool:
    return start.startswith((b"\x7fELF", b"MZ", *_MACHO_MAGICS))


def is_binary_file(path: Path) -> bool:
    """Whether it starts as an ELF, PE or Mach-O file does, whatever its name."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return is_binary(stream.read(MAGIC_BYTES))


@contextmanager
def open_library(path: Path) -> Iterator[tuple[Library, mmap.mmap]]:
    """The library's parsed headers, and its bytes, which stay mapped until the block ends."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            # Each parser is imported on demand: together they take a tenth of a second.
            if data[:4] == b"\x7fELF":
                from .elf import read_elf

                library = read_elf(stream)
            elif data[:2] == b"MZ":
                from .dlls import read_pe

                library = read_pe(data)
            else:
                from .macho import read_macho

                library = read_macho(path, data)
            if any(offset > len(data) for offset, _ in library.sections.values()):
                raise ValueError("a section lies beyond the end of the file")
            yield library, data
        except DamagedLibraryError:
            raise
        except Exception as error:  # the three parsers raise all manner of things at damaged input
            raise DamagedLibraryError(f"{path.name} is damaged or cut short ({error})") from error


MAX_UNPACKED_BYTES = 16 << 30
# What zipfile raises at damaged data, an unknown method or a password.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


def check_unpacked_size(path: Path, size_bytes: int) -> None:
    """Raises InputError if what would be unpacked from an archive is over the limit."""
    if size_bytes > MAX_UNPACKED_BYTES:
        raise unreadable(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, which is the limit.")


def wheel_damage(path: Path, skip: Callable[[zipfile.ZipInfo], bool] | None = None) -> str | None:
    """Reads the files in a wheel, and says what is wrong with it. None if it is sound.

    `skip` chooses files that the caller will read anyway.
    """
    from packaging.metadata import parse_email

    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                if not (skip and skip(member)) and not _matches_checksum(archive, member):
                    return f"the data of {member.filename} does not match its checksum"
            names = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
            if len(names) != 1:
                return f"it has {len(names)} METADATA files"
            fields, unparsed = parse_email(archive.read(names[0]))
    except ZIP_ERRORS as error:
        return str(error) or "it is cut short"
    unreadable_fields = {"name", "version", "requires-dist", "requires-python"} & set(unparsed)
    if unreadable_fields or not fields.get("name") or not fields.get("version"):
        return "its METADATA cannot be read"
    return None


def _matches_checksum(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    try:
        with archive.open(member) as data:
            while data.read(1 << 20):
                pass
    except zipfile.BadZipFile:
        return False
    return True


MAX_FILES = 100_000
_ENGINE_FILE = re.compile(r"(lib)?(llama|ggml|mtmd|llava)", re.IGNORECASE)
_SHARED_FOLDER = re.compile(r"lib|lib64|\w+-linux-\w+")
_OF_PROGRAMS = re.compile(r"(lib)?llama-|ggml-rpc-server", re.IGNORECASE)
_ENGINE_SYMBOLS = ("ggml_backend_cpu_init", "ggml_graph_compute")


def inspect_path(
    path: Path, *, engine_only: bool = False, unpacked: Mapping[str, Path] | None = None
) -> Binary:
    """Reads what a wheel, a folder or a library was built for. Raises InputError if it cannot.

    `engine_only` leaves out a folder's programs, their own libraries and its subfolders.
    `unpacked` has those of a wheel's files that are on the disk already, by their names in it.
    """
    is_unpacking = False
    try:
        if path.is_dir():
            return _inspect_folder(path, engine_only=engine_only)
        if is_binary_file(path):
            return _inspect_files([path], {path.name})
        if not path.exists():
            raise unreadable(f"{path} does not exist.")
        if path.is_file() and zipfile.is_zipfile(path):
            is_unpacking = True
            return _inspect_archive(path, unpacked or {})
    except (DamagedLibraryError, *ZIP_ERRORS) as error:
        raise unreadable(f"Cannot read {path}: {error}.") from None
    except OSError as error:
        # A temporary folder that is full or refused says nothing against the archive.
        if is_unpacking and error.errno not in (None, errno.EINVAL):  # those come of damaged data
            raise
        raise unreadable(f"Cannot read {path}: {error.strerror}.") from None
    raise unreadable(f"{path} is not a complete wheel, a folder, or an ELF, PE or Mach-O library.")


def files_of_engine(folder: Path) -> Iterator[Path]:
    """Everything under a folder. In one such as /usr/lib, other programs' subfolders are left out."""
    paths: Iterable[Path] = folder.rglob("*")
    is_shared = _SHARED_FOLDER.fullmatch(folder.name) and not (folder.parent / "__init__.py").exists()
    if is_shared and any(folder.glob("*ggml*")):
        paths = chain(folder.glob("*"), folder.glob("ggml*/**/*"))
    for count, path in enumerate(paths):
        if count > MAX_FILES:
            raise unreadable(f"{folder} holds over {MAX_FILES} files; name the llama_cpp folder in it.")
        yield path


def _inspect_folder(folder: Path, *, engine_only: bool) -> Binary:
    names, libraries = set(), {}
    paths = folder.iterdir() if engine_only else files_of_engine(folder)
    for path in paths:
        names.add(path.name)
        if engine_only and _OF_PROGRAMS.match(path.name):
            continue
        if _ENGINE_FILE.match(path.name) and is_binary_file(path):
            libraries[path.resolve()] = path
    if not libraries:
        raise unreadable(f"{folder} holds no llama.cpp library.")
    return _inspect_files(libraries.values(), names)


def _inspect_archive(path: Path, unpacked: Mapping[str, Path]) -> Binary:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
        names = {
            member: member.filename.replace("\\", "/").rpartition("/")[2] for member in archive.infolist()
        }
        # pip's build holds each library up to six times, under versioned names and in two folders.
        engine = {
            (member.CRC, member.file_size): member
            for member, name in names.items()
            if _ENGINE_FILE.match(name)
        }
        check_unpacked_size(path, sum(size for _, size in engine))
        libraries: set[Path] = set()
        for member in engine.values():
            if on_disk := unpacked.get(member.filename):
                libraries.update(filter(is_binary_file, [on_disk]))
                continue
            with archive.open(member) as source:
                if is_binary(start := source.read(MAGIC_BYTES)):
                    libraries.add(library := Path(folder, re.sub(r"[^\w.+-]", "_", names[member])))
                    with library.open("wb") as copy:
                        copy.write(start)
                        shutil.copyfileobj(source, copy, 1 << 20)
        if not libraries:
            raise unreadable(f"{path} holds no llama.cpp library.")
        return _inspect_files(libraries, set(names.values()))


@dataclass(frozen=True, kw_only=True)
class _OneLibrary:
    headers: Library  # whose file is closed
    backends: set[str]
    cubins: set[str]
    ptx: set[str]
    gfx: set[str]
    cpu_features: set[str] | None


class Linkage(NamedTuple):
    needs: tuple[str, ...]
    is_plugin: bool  # it has the function by which the engine starts a backend

    @classmethod
    def of(cls, library: Library) -> "Linkage":
        return cls(library.needs, library.code_of("ggml_backend_init") is not None)


_FileState = tuple[Path, int, int, int]
_linkages: dict[_FileState, Linkage] = {}


def _state_of(path: Path) -> _FileState:
    status = path.stat()
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns


def linkage(path: Path) -> Linkage:
    """Parsing a library's headers is a good part of setup's time, so an inspection's are used again."""
    state = _state_of(path)
    if state not in _linkages:
        with open_library(path) as (library, _):
            _linkages[state] = Linkage.of(library)
    return _linkages[state]


def _read_library(path: Path) -> _OneLibrary:
    with open_library(path) as (library, _), path.open("rb") as stream:
        _linkages[_state_of(path)] = Linkage.of(library)
        backends, features = _backends_in(library, path.name), None
        if any(library.code_of(symbol) is not None for symbol in _ENGINE_SYMBOLS):
            backends.add("cpu")
            features = cpu_features(library)
        cubins, ptx = cuda_code(library, stream)
        return _OneLibrary(
            # Without the parser's functions, which hold all that it has read.
            headers=replace(library, code_of=lambda _: None, imports=set),
            backends=backends,
            cubins=cubins,
            ptx=ptx,
            gfx=gfx_targets(library, stream),
            cpu_features=features,
        )


_linked_libraries: dict[tuple[str, int, int, int, int], _OneLibrary] = {}


def _read_once_if_linked(path: Path) -> _OneLibrary:
    """setup meets a shared library in the cache, in the stage and in the environment."""
    status = path.stat()
    if status.st_nlink < 2 or not status.st_ino:
        return _read_library(path)
    key = (path.name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    if key not in _linked_libraries:
        _linked_libraries[key] = _read_library(path)
    return _linked_libraries[key]


def _inspect_files(paths: Iterable[Path], present: set[str]) -> Binary:
    backends, cubins, ptx, gfx, needs, versions, run_path = (set[str]() for _ in range(7))
    platforms, cpu_variants, names = set(), [], []
    macos_versions: list[str] = []
    for path in sorted(paths):
        names.append(path.name)
        found = _read_once_if_linked(path)
        library = found.headers
        platforms.add((library.os, library.arch))
        needs.update(library.needs)
        versions.update(library.symbol_versions)
        run_path.update(library.run_path)
        macos_versions += filter(None, [library.oldest_macos])
        backends |= found.backends
        cubins |= found.cubins
        ptx |= found.ptx
        gfx |= found.gfx
        cpu_variants.append(found.cpu_features)
    if len(platforms) > 1:
        mixed = " and ".join(sorted("-".join(platform) for platform in platforms))
        raise unreadable(f"The libraries are for different platforms ({mixed}); name one build.")
    ((system, arch),) = platforms
    known = [variant for variant in cpu_variants if variant is not None]
    # Of several CPU variants the engine loads the best that fits, so the plainest one decides.
    features = min(known, key=len, default=set())
    present = {name.lower() for name in present}
    return Binary(
        os=system,
        arch=arch,
        backends=tuple(sorted(backends)),
        cuda_cubins=tuple(sorted(cubins, key=lambda name: (numbers(name), name))),
        cuda_ptx=tuple(sorted(ptx, key=lambda name: (numbers(name), name))),
        gfx_targets=tuple(sorted(gfx)),
        cpu_features=tuple(name for name in recipes.cpu().of(arch) if name in features),
        cpu_features_known=bool(known),
        needs=tuple(sorted(name for name in needs if name.lower() not in present)),
        cuda_major=_cuda_major(needs),
        symbol_versions=newest_of_each_family(versions),
        run_path=tuple(sorted(run_path)),
        libraries=tuple(names),
        oldest_macos=max(macos_versions, key=numbers, default=None),
    )


def _backends_in(library: Library, file_name: str) -> set[str]:
    backends: set[str] = {
        backend
        for backend, recipe in recipes.backends().items()
        if any(library.code_of(symbol) is not None for symbol in recipe.symbols)
    }
    backends |= other_backends(file_name, library)
    # HIP and MUSA builds export CUDA's names.
    if has_hip_code(library):
        backends.add("hip")
        backends.discard("cuda")
    if "musa" in backends:
        backends.discard("cuda")
    return backends


def _cuda_major(needs: Iterable[str]) -> str | None:
    """The major version in the name of the CUDA runtime or cuBLAS library that is needed."""
    found = re.search(r"(?:libcu(?:dart|blas)\.so\.|cu(?:dart|blas)64_)(\d\d)", " ".join(needs))
    return found[1] if found else None


def newest_of_each_family(symbol_versions: set[str]) -> dict[str, str]:
    """Turns names such as GLIBC_2.17 and GLIBC_2.34 into {"GLIBC": "2.34"}."""
    parsed = filter(None, (re.fullmatch(r"([A-Z]+)_([\d.]+)", name) for name in symbol_versions))
    return {found[1]: found[2] for found in sorted(parsed, key=lambda match: (match[1], numbers(match[2])))}
