"""Asks GitHub which of llama.cpp's releases is an engine commit, and which files it has.

llama.cpp tags a build as b and the number of commits up to it (.github/actions/get-tag-name). With one
commit to a page, that number is the last page of the commit's history (docs.github.com/rest, "List commits"
and "Using pagination in the REST API"). So two small requests do, where the list of tags is megabytes.
"""

import re
from datetime import datetime
from typing import TypeVar
from urllib.parse import parse_qs, urlsplit

import msgspec

from .. import recipes
from ..errors import DoctorError
from ..findings import finding
from ..recipe_schema import ArchiveRelease, HostedFile
from . import github_api
from .binding import unpack_binding
from .source_archive import fetch_source
from .workspace import Workspace

T = TypeVar("T")
MOST_REQUESTS = 3


class _ListedAsset(msgspec.Struct):
    name: str
    size: int = 0
    state: str = "uploaded"
    digest: str | None = None
    updated_at: datetime | None = None


class _ListedRelease(msgspec.Struct):
    assets: list[_ListedAsset]
    target_commitish: str = ""


class _GitObject(msgspec.Struct):
    sha: str


class _GitReference(msgspec.Struct):
    object: _GitObject


def engine_commit(version: str, workspace: Workspace) -> str | None:
    """The commit that the binding was written for. Only a release that the tables lack costs a download."""
    table = recipes.archive_releases()
    if version in table.releases:
        return table.releases[version].commit
    if pinned := recipes.bindings().releases.get(version):
        return pinned.commit
    with workspace.cache.scratch() as folder:
        return unpack_binding(fetch_source(version, workspace), folder / "binding")


def release_of_commit(commit: str, workspace: Workspace) -> ArchiveRelease | None:
    """The release with its files, or None if the commit has none. Raises if GitHub does not answer."""
    history = github_api.ask(_url(f"commits?sha={commit}&per_page=1"), workspace)
    if history is None:
        return None
    count = parse_qs(urlsplit(history.last_page or "").query).get("page", [""])[0]
    if not re.fullmatch("[0-9]{1,9}", count):
        raise _unreadable_answer()
    tag = f"b{count}"
    listed = _asked(f"releases/tags/{tag}", _ListedRelease, workspace)
    if listed is None or not listed.assets:
        return None
    # A commit of another branch has the same count as one of the main branch.
    if listed.target_commitish != commit:
        reference = _asked(f"git/ref/tags/{tag}", _GitReference, workspace)
        if reference is None or reference.object.sha != commit:
            return None
    return ArchiveRelease(commit, tag, builds=(), hosted=_files(listed))


def files_of_tag(tag: str, workspace: Workspace) -> dict[str, HostedFile]:
    listed = _asked(f"releases/tags/{tag}", _ListedRelease, workspace)
    return _files(listed) if listed else {}


def _files(listed: _ListedRelease) -> dict[str, HostedFile]:
    files = {}
    for asset in listed.assets:
        digest = re.fullmatch("sha256:([0-9a-f]{64})", (asset.digest or "").lower())
        sha256 = digest[1] if digest else None
        uploaded_at = asset.updated_at.timestamp() if asset.updated_at else 0
        if asset.state == "uploaded":
            files[asset.name] = HostedFile(asset.size, sha256, uploaded_at)
    return files


def _url(path: str) -> str:
    return f"{github_api.api_root()}/repos/{recipes.archives().repository}/{path}"


def _asked(path: str, shape: type[T], workspace: Workspace) -> T | None:
    answer = github_api.ask(_url(path), workspace)
    try:
        return msgspec.json.decode(answer.body, type=shape) if answer else None
    except (msgspec.DecodeError, RecursionError):
        raise _unreadable_answer() from None


def _unreadable_answer() -> DoctorError:
    return DoctorError(finding("download-failed", "The answer of GitHub's API cannot be read."))
