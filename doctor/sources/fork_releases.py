"""The files of a fork's releases: from GitHub's API, else from its last answer, else from our table."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ..documents import digest_of, read_record, write_document
from ..errors import DoctorError, InputError
from ..findings import Finding, finding
from ..planning.fork_wheels import ForkFile, ForkWheel, known_files, wheels_among
from ..recipe_schema import ForkRecipe
from . import github_api
from .workspace import Workspace

_FORMAT = 1
# Without a token the API answers 60 requests an hour, so `setup` reuses what `plan` was just told.
_FRESH_S = 600
_MOST_PAGES = 20


@dataclass(frozen=True)
class _KeptAnswer:
    asked_at: float
    is_complete: bool  # it reaches back to the first release
    files: tuple[ForkFile, ...]


@dataclass(frozen=True)
class ForkListing:
    wheels: list[ForkWheel]
    problem: Finding | None = None  # why the API could not tell all that was needed


class _ApiAsset(msgspec.Struct):
    name: str
    state: str = "uploaded"
    size: int | None = None
    digest: str | None = None


class _ApiRelease(msgspec.Struct):
    tag_name: str
    assets: list[_ApiAsset] = []
    draft: bool = False
    prerelease: bool = False


def list_wheels(
    fork: ForkRecipe, workspace: Workspace, is_enough: Callable[[list[ForkWheel]], bool], *, anew: bool
) -> ForkListing:
    """The fork's wheels, from its newest release back until `is_enough`. `anew` distrusts a recent answer."""
    first_page = f"{github_api.api_root()}/repos/{fork.repository}/releases?per_page=100"
    entry = f"fork-{digest_of(first_page)[:16]}.json"
    earlier = _KeptAnswer(0, is_complete=False, files=())
    with suppress(InputError):
        earlier = read_record(workspace.cache.path("downloads", entry), "fork", _FORMAT, _KeptAnswer)
    if workspace.offline:
        return ForkListing(wheels_among(fork, _merged(earlier.files, known_files(fork))))
    if not anew and 0 <= time.time() - earlier.asked_at < _FRESH_S:
        wheels = wheels_among(fork, earlier.files)
        if earlier.is_complete or is_enough(wheels):
            return ForkListing(wheels)
    files: list[ForkFile] = []
    url: str | None = first_page
    try:
        for _ in range(_MOST_PAGES):
            if url is None or is_enough(wheels_among(fork, files)):
                break
            page, url = _page(url, fork, workspace)
            files += page
    except DoctorError as error:
        remembered = _merged(files, earlier.files)
        return ForkListing(wheels_among(fork, _merged(remembered, known_files(fork))), error.findings[0])
    # The older releases of an earlier answer stay, since --offline may need a wheel of theirs.
    kept = _merged(files, earlier.files) if url else files
    with suppress(OSError):  # A plan needs no cache that can be written.
        answer = _KeptAnswer(time.time(), is_complete=url is None, files=tuple(kept))
        write_document(workspace.cache.writable("downloads", entry), "fork", _FORMAT, answer)
    return ForkListing(wheels_among(fork, files))


def _merged(files: Iterable[ForkFile], older: Iterable[ForkFile]) -> list[ForkFile]:
    """`files`, and those of `older` whose release is not among them."""
    files = list(files)
    tags = {file.tag for file in files}
    return [*files, *(file for file in older if file.tag not in tags)]


def _page(url: str, fork: ForkRecipe, workspace: Workspace) -> tuple[list[ForkFile], str | None]:
    """The finished files of one page of releases (docs.github.com/rest/releases), and the next page."""
    answer = github_api.ask(url, workspace)
    if answer is None:
        raise DoctorError(finding("download-failed", f"GitHub's API does not know {fork.repository}."))
    try:
        releases = msgspec.json.decode(answer.body, type=list[_ApiRelease])
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise DoctorError(finding("download-failed", "The answer of GitHub's API cannot be read.")) from None
    files = [
        ForkFile(release.tag_name, asset.name, _sha256(asset.digest), asset.size)
        for release in releases
        if not (release.draft or release.prerelease)
        for asset in release.assets
        if asset.state == "uploaded"
    ]
    return files, answer.next_page


def _sha256(digest: str | None) -> str | None:
    found = re.fullmatch("sha256:([0-9a-f]{64})", (digest or "").lower())
    return found[1] if found else None
