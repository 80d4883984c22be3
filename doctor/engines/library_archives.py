"""Finding llama.cpp's libraries in an archive or a folder. Nothing in either is run."""

import errno
import hashlib
import re
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, cast

from ..cache import link_or_copy
from ..documents import stays_inside
from ..engine_facts import Binary
from ..errors import InputError, unreadable
from .binaries import MAX_FILES, MAX_UNPACKED_BYTES, ZIP_ERRORS, inspect_path

# libllama.so, libllama.so.0.0.1, libllama.0.dylib or llama.dll; not libllama-common.so.
_LLAMA = re.compile(r"(?i)(lib)?llama(\.[\w.]+)?\.(so[.\d]*|dylib|dll)")
_MOST_LINK_STEPS = 8
_BLOCK_BYTES = 1 << 18
_COMPRESSED_BYTES = 1 << 16
_GZIP_MAGIC, _GZIP_WINDOW = b"\x1f\x8b", zlib.MAX_WBITS | 16


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    data: IO[bytes] | None = None
    link_to: str | None = None  # relative to the archive's top


def unpack_libraries(archive: Path, folder: Path) -> Path:
    """Unpacks the archive, and returns the folder in it that has the libraries."""
    unpack_files(archive, folder)
    return library_folder(folder, archive.name)


def unpack_files(archive: Path, folder: Path) -> dict[str, str]:
    """Writes plain files only, never outside `folder`. Returns their hashes, by their paths in it."""
    links: dict[Path, Path] = {}
    sha256s: dict[Path, str] = {}
    total_bytes = 0
    folder.mkdir(parents=True)
    try:
        members = _zip_members(archive) if zipfile.is_zipfile(archive) else _tar_members(archive)
        for count, member in enumerate(members):
            total_bytes += member.size
            if total_bytes > MAX_UNPACKED_BYTES or count > MAX_FILES:
                limit = f"{MAX_UNPACKED_BYTES >> 30} GiB or {MAX_FILES} files"
                raise unreadable(f"{archive.name} unpacks to over {limit}, which is the limit.")
            if not stays_inside(member.name):
                raise unreadable(f"{archive.name} holds {member.name!r}, which is outside its own folder.")
            path = folder / member.name
            if member.data:
                sha256s[path] = write_hashed(member.data, path)
            elif member.link_to and stays_inside(member.link_to):
                links[path] = folder / member.link_to
    except (tarfile.TarError, OSError, *ZIP_ERRORS) as error:
        # A damaged zip leads to a seek before the file's start. A full disk is no fault of the archive.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        reason = str(error).partition("\n")[0].rstrip(":") or "it is cut short"
        raise unreadable(f"{archive.name} is not a whole zip or tar archive: {reason}.") from None
    for link, target in _files_behind(links).items():
        # A wheel cannot hold a symbolic link, and Windows makes one only with a privilege.
        if target in sha256s and not link.exists():
            link_or_copy(target, link)
            sha256s[link] = sha256s[target]
    return {path.relative_to(folder).as_posix(): sha256 for path, sha256 in sha256s.items()}


def write_hashed(data: IO[bytes], path: Path) -> str:
    """Writes the file, and returns its SHA-256. Creates the folder."""
    digest = hashlib.sha256()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        while block := data.read(_BLOCK_BYTES):
            digest.update(block)
            copy.write(block)
    return digest.hexdigest()


def inspect_any(path: Path) -> Binary:
    """Like `inspect_path`, and also for a tar archive, whose members can only be read in their order."""
    if not (re.search(r"(?i)\.(tar(\.\w+)?|tgz)$", path.name) and path.is_file()):
        return inspect_path(path)
    with tempfile.TemporaryDirectory() as folder:
        libraries = unpack_libraries(path, Path(folder, "unpacked"))
        try:
            return inspect_path(libraries)
        except InputError as error:
            raise unreadable(str(error).replace(str(libraries), str(path))) from None


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            name = member.filename.replace("\\", "/")  # as PowerShell 5's Compress-Archive writes them
            if name.endswith("/"):
                continue
            with opened.open(member) as data:
                if stat.S_ISLNK(member.external_attr >> 16):
                    yield _Member(name, 0, link_to=_beside(name, data.read(4096).decode()))
                else:
                    yield _Member(name, member.file_size, data)


def _tar_members(archive: Path) -> Iterator[_Member]:
    with archive.open("rb") as stream, _open_tar(stream) as opened:
        for member in opened:
            if member.isfile():
                yield _Member(member.name, member.size, opened.extractfile(member))
            elif member.issym():
                yield _Member(member.name, 0, link_to=_beside(member.name, member.linkname))
            elif member.islnk():
                yield _Member(member.name, 0, link_to=member.linkname)
        # tarfile stops at the last member, before the checksum that ends the compressed stream.
        while opened.fileobj and opened.fileobj.read(1 << 20):
            pass


def _open_tar(stream: IO[bytes]) -> tarfile.TarFile:
    is_gzip = stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    stream.seek(0)
    if is_gzip:
        return tarfile.open(fileobj=cast(IO[bytes], _Inflating(stream)), mode="r:")
    return tarfile.open(fileobj=stream)


class _Inflating:
    """Reads a gzip file, forwards only. Python 3.11's own reader takes half as long again over cuBLAS."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0
        self._inflater = zlib.decompressobj(_GZIP_WINDOW)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a member lies before the one that it follows")
        while self.read(min(position - self._position, _BLOCK_BYTES)):
            pass

    def read(self, size: int) -> bytes:
        end, parts = self._position + size, []
        while self._position < end:
            if self._inflater.eof:  # padding or another gzip stream may follow
                compressed = self._after_padding()
                if not compressed:
                    break
                self._inflater = zlib.decompressobj(_GZIP_WINDOW)
            else:
                compressed = self._inflater.unconsumed_tail or self._stream.read(_COMPRESSED_BYTES)
            try:
                part = self._inflater.decompress(compressed, end - self._position)
            except zlib.error:
                raise tarfile.ReadError("its data is damaged, or does not match its CRC") from None
            if not (part or compressed or self._inflater.eof):
                raise EOFError("it is cut short")
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)

    def _after_padding(self) -> bytes:
        rest = self._inflater.unused_data.lstrip(b"\0")
        while not rest and (block := self._stream.read(_COMPRESSED_BYTES)):
            rest = block.lstrip(b"\0")
        return rest


def _beside(name: str, target: str) -> str:
    return str(PurePosixPath(name).parent / target)


def _files_behind(links: dict[Path, Path]) -> dict[Path, Path]:
    """Where each link leads in the end, through any others."""
    ends = {}
    for link, target in links.items():
        for _ in range(_MOST_LINK_STEPS):
            target = links.get(target, target)
        ends[link] = target
    return ends


def library_folder(root: Path, name: str | None = None) -> Path:
    """The folder at or under `root` that holds libllama or, in an archive of CUDA's runtime, cudart."""
    paths = list(islice(root.rglob("*"), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise unreadable(f"{root} holds over {MAX_FILES} files; name the folder with the libraries.")
    folders = {path.parent for path in paths if _LLAMA.fullmatch(path.name) and path.is_file()}
    folders = folders or {path.parent for path in paths if "cudart" in path.name and path.is_file()}
    if not folders:
        remedy = "Name a release archive of llama.cpp, or a build with BUILD_SHARED_LIBS=ON."
        raise unreadable(f"{name or root} holds no libllama.so, libllama.dylib or llama.dll.", remedy)
    depth = min(len(folder.parts) for folder in folders)
    nearest = sorted(folder for folder in folders if len(folder.parts) == depth)
    if len(nearest) > 1:
        listed = ", ".join(str(folder.relative_to(root)) for folder in nearest[:5])
        raise unreadable(f"{name or root} holds several builds ({listed}). Name the folder of one.")
    return nearest[0]
