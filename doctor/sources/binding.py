"""The binding's Python files, from a small range of its source archive where that can be had.

The archive begins with git's packs, which do not compress. gzip stores them in blocks that start at whole
bytes, so inflating can begin at the last of those, shortly before the binding.
"""

import io
import re
import tarfile
import zlib
from pathlib import Path

from .. import recipes
from ..cache import Cache, remove_tree
from ..documents import file_sha256
from ..errors import DoctorError
from ..facts import ENGINE
from ..findings import finding
from ..recipe_schema import BindingRange
from .downloads import KeptFile, RemoteFile, entry_for, fetch_range, kept_file
from .source_archive import SourceArchive, cached_source, fetch_source, published_source, unpack_source
from .workspace import Workspace

COMMIT_FILE = ".git/modules/vendor/llama.cpp/HEAD"
METADATA_FOLDER = "llama_cpp_python.dist-info"
VERSION_MARK = "{version}"


def unpack_binding(source: SourceArchive, tree: Path) -> str | None:
    """Writes the package and its metadata as a wheel holds them. Returns the engine commit that it names."""
    unpack_source(source, tree, only=("llama_cpp/", "PKG-INFO", "LICENSE.md", COMMIT_FILE))
    if not (tree / "PKG-INFO").is_file() or not (tree / "llama_cpp/__init__.py").is_file():
        raise DoctorError(finding("download-failed", "The source archive lacks the binding or its PKG-INFO."))
    metadata = tree / METADATA_FOLDER
    metadata.mkdir()
    (tree / "PKG-INFO").rename(metadata / "METADATA")
    if (tree / "LICENSE.md").exists():
        (tree / "LICENSE.md").rename(metadata / "LICENSE.md")
    head = tree / COMMIT_FILE
    commit = re.match(rb"[0-9a-f]{40}", head.read_bytes()) if head.is_file() else None
    remove_tree(tree / ".git")
    return commit[0].decode() if commit else None


def fetch_binding(version: str, folder: Path, workspace: Workspace) -> SourceArchive:
    """An archive for `unpack_binding`: a small one that is written in `folder`, or else the whole source."""
    table = recipes.bindings()
    pinned = table.releases.get(version)
    kept = _fetch_range(version, pinned, workspace) if pinned else None
    if pinned is None or kept is None:
        return fetch_source(version, workspace)
    header = table.headers[pinned.header].replace(VERSION_MARK, version)
    return archive_of_range(kept.path.read_bytes(), pinned, header, folder / "binding.tar")


def bytes_to_fetch(version: str, cache: Cache) -> int | None:
    """What `fetch_binding` expects to download: 0 if the cache has it, and None if the size is unknown."""
    pinned = recipes.bindings().releases.get(version)
    if cached_source(version, cache) or (pinned and _kept_range(pinned, cache)):
        return 0
    known = pinned or recipes.releases().archives.get(version)
    return known.bytes if known else None


def _kept_range(pinned: BindingRange, cache: Cache) -> KeptFile | None:
    return kept_file(entry_for(RemoteFile("", sha256=pinned.sha256)), cache)


def _fetch_range(version: str, pinned: BindingRange, workspace: Workspace) -> KeptFile | None:
    if kept := _kept_range(pinned, workspace.cache):
        return kept
    if whole := cached_source(version, workspace.cache):
        url = whole.path.as_uri()
    else:
        url = published_source(version, workspace).url
    remote = RemoteFile(url, sha256=pinned.sha256, size=pinned.bytes)
    kept = fetch_range(remote, pinned.start, f"the Python files of {ENGINE} {version}", workspace)
    if kept is None:
        workspace.progress.say("The binding's files could not be had alone, so the whole source is needed.")
    return kept


def archive_of_range(data: bytes, pinned: BindingRange, header: str, path: Path) -> SourceArchive:
    """Writes the range's files as an archive, with the two files that lie outside the range.

    PKG-INFO is `header` followed by the README.
    """
    inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data)
    members = inflated[pinned.skip : pinned.skip + pinned.tar_bytes]
    with tarfile.open(fileobj=io.BytesIO(members), mode="r:") as tar:
        readme = next(member for member in tar if member.name.partition("/")[2] == "README.md")
    metadata = header.encode() + members[readme.offset_data : readme.offset_data + readme.size]
    with path.open("wb") as stream:
        stream.write(members)
        with tarfile.open(fileobj=stream, mode="w") as tar:
            for name, content in (("PKG-INFO", metadata), (COMMIT_FILE, pinned.commit.encode())):
                member = tarfile.TarInfo(f"source/{name}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return SourceArchive(path, file_sha256(path))
