"""The engine's published source archive: the newest release, the download, and unpacking it."""

import stat
import tarfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from shutil import copyfileobj

from packaging.version import InvalidVersion, Version

from .. import recipes
from ..cache import Cache, remove_tree
from ..documents import file_sha256
from ..errors import DoctorError
from ..facts import ENGINE
from ..findings import finding
from .downloads import RemoteFile, download, project_files
from .workspace import Workspace

MAX_UNPACKED_BYTES = 4 << 30
_READ_BY_CMAKE = ("CMakeLists.txt", ".cmake", ".in")


@dataclass(frozen=True)
class SourceArchive:
    path: Path
    sha256: str

    def is_whole(self) -> bool:
        return file_sha256(self.path) == self.sha256


def published_releases(workspace: Workspace) -> list[str]:
    """The engine's releases that have a source archive on the index. Empty if the index cannot be asked."""
    if workspace.offline:
        return []
    files, _ = project_files(workspace, ENGINE)
    versions = []
    for file in files:
        with suppress(InvalidVersion):
            if file.name.endswith(".tar.gz") and not file.yanked and not Version(file.version).is_prerelease:
                versions.append(Version(file.version))
    return list(map(str, versions))


def _entry_name(version: str) -> str:
    return f"source-{version}"


def cached_source(version: str, cache: Cache) -> SourceArchive | None:
    """The release's archive in the cache, if any. The file is named after its hash."""
    known = recipes.releases().archives.get(version)
    stem = known.sha256 if known else "*"
    for path in cache.path("downloads", _entry_name(version)).glob(f"{stem}.tar.gz"):
        return SourceArchive(path, path.name.partition(".")[0])
    return None


def fetch_source(version: str, workspace: Workspace) -> SourceArchive:
    """The release's source archive, from the cache if it is whole there, and else from the index."""
    with workspace.cache.locked("downloads", _entry_name(version), workspace.progress) as folder:
        cached = cached_source(version, workspace.cache)
        if cached and cached.is_whole():
            return cached
        remote = published_source(version, workspace)
        folder.mkdir(exist_ok=True)
        for damaged in folder.glob("*.tar.gz"):
            damaged.unlink()
        sha256 = download(workspace, remote, folder / "unnamed")
        return SourceArchive((folder / "unnamed").replace(folder / f"{sha256}.tar.gz"), sha256)


def published_source(version: str, workspace: Workspace) -> RemoteFile:
    """Where the index has the release's source archive, with our own hash for it if there is one."""
    workspace.require_network(f"the source of {ENGINE} {version}")
    files, complaints = project_files(workspace, ENGINE)
    archives = [file for file in files if file.version == version and file.name.endswith(".tar.gz")]
    if not archives:
        message = f"The package index offers no source archive of {ENGINE} {version}."
        evidence = [] if files else complaints
        raise DoctorError(finding("download-failed", message, evidence=evidence))
    known = recipes.releases().archives.get(version)
    return replace(archives[0], sha256=known.sha256) if known else archives[0]


def unpack_source(archive: SourceArchive, destination: Path, only: tuple[str, ...] = ("",)) -> dict[str, int]:
    """Writes plain files only, never outside `destination`, and all or nothing. Returns their sizes.

    `only` limits them to the paths that start so. A file that it names is written from any folder.
    """
    draft = destination.with_name(f"{destination.name}~")
    remove_tree(draft)
    draft.mkdir(parents=True)
    unused = tuple(f"{folder}/" for folder in recipes.engine().unused_source_dirs)
    total_bytes, sizes = 0, {}
    try:
        with tarfile.open(archive.path, "r|*") as tar:
            for member in tar:
                path = PurePosixPath(*PurePosixPath(member.name).parts[1:])
                total_bytes += member.size
                if member.name.startswith("/") or ".." in path.parts or set("\\:") & set(member.name):
                    raise tarfile.TarError(f"{member.name!r} would be written outside the folder")
                if total_bytes > MAX_UNPACKED_BYTES:
                    raise tarfile.TarError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB")
                needed = member.name.endswith(_READ_BY_CMAKE) or not f"{path}/".startswith(unused)
                needed = str(path) in only or (needed and str(path).startswith(only))
                if member.isfile() and path.parts and needed:
                    _write_member(tar, member, draft / path)
                    sizes[str(path)] = member.size
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise DoctorError(
            finding("download-failed", f"The source archive cannot be used: {error}.")
        ) from None
    draft.rename(destination)
    return sizes


def _write_member(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    source = tar.extractfile(member)
    assert source is not None
    with path.open("wb") as copy:
        copyfileobj(source, copy)
    mode = 0o755 if member.mode & stat.S_IXUSR else 0o644
    path.chmod(mode)


def cmake_text(source: Path) -> str:
    """All the CMake files of an unpacked source tree, joined for searching."""
    files = [*source.rglob("CMakeLists.txt"), *source.rglob("*.cmake")]
    return "\n".join(path.read_text(errors="replace") for path in files if path.is_file())
