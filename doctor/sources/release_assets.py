"""A file of one of llama.cpp's releases, and the best hash that can be had for it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from urllib.parse import urlsplit

from .. import recipes
from ..documents import MAX_DOCUMENT_BYTES, with_home
from ..engine_facts import LibraryOrigin
from ..errors import DoctorError
from ..findings import Finding, finding
from ..machine.redaction import without_credentials
from ..recipe_schema import ArchiveRelease, HostedFile
from ..text import decode_text
from .downloads import KeptFile, RemoteFile, download, entry_for, fetch_file, kept_file, named_url
from .workspace import Workspace

API_VARIABLE = "LLAMA_DOCTOR_GITHUB_API"
MIRROR_VARIABLE = "LLAMA_DOCTOR_ARCHIVE_MIRROR"
# Where a release's download is redirected to (docs.github.com, "Communicating with self-hosted runners").
GITHUBS_STORAGE = "githubusercontent.com"
_OFFLINE = "None was asked for, since the network was not to be used."


@dataclass(frozen=True)
class Asset:
    """One file of a llama.cpp release, at its usual host or the user's mirror."""

    release: ArchiveRelease
    name: str
    workspace: Workspace

    @property
    def _remote(self) -> RemoteFile:
        base = archive_mirror() or recipes.archives().base_url
        return RemoteFile(f"{base}/{self.release.tag}/{self.name}", sha256=self.release.pins.get(self.name))

    def kept(self) -> KeptFile | None:
        return kept_file(entry_for(self._remote), self.workspace.cache)

    def fetch(self) -> "Fetched":
        """Fetches it, checked against our hash or else its host's. With neither, only HTTPS is accepted."""
        if mirror := archive_mirror():
            return _fetch(self._remote, self._mirrors_digest, self.workspace, mirror=mirror)
        github = (urlsplit(self._remote.url).hostname or "", GITHUBS_STORAGE)
        return _fetch(self._remote, self._digest, self.workspace, only_from=github)

    def _mirrors_digest(self) -> str:
        listed = self.release.hosted.get(self.name)
        return (listed and listed.sha256) or hash_beside(self._remote, self.workspace)

    def _digest(self) -> str:
        files = self.release.hosted or _published_files(self.release.tag, self.workspace)
        if isinstance(files, Finding):
            raise DoctorError(files)
        if (listed := files.get(self.name)) and listed.sha256:
            return listed.sha256
        raise _no_digest("GitHub's API lists none.")


@dataclass(frozen=True)
class Fetched:
    file: KeptFile
    origin: LibraryOrigin
    notes: tuple[Finding, ...]  # why there was no digest


def fetch_archive(remote: RemoteFile, workspace: Workspace) -> Fetched:
    """Fetches an archive from a host of the user's, which may publish the hash beside the file."""
    return _fetch(remote, lambda: hash_beside(remote, workspace), workspace)


def _fetch(
    remote: RemoteFile,
    find_digest: Callable[[], str],
    workspace: Workspace,
    *,
    mirror: str | None = None,
    only_from: tuple[str, ...] = (),
) -> Fetched:
    """Fetches the file, and checks it against its known hash or else the one from `find_digest`.

    `find_digest` raises if there is no hash. The file may then come only from the domains in `only_from`.
    """
    published, notes = None, []
    try:
        published = None if remote.sha256 else find_digest()
    except DoctorError as error:
        if not remote.url.startswith("file:"):
            cause = error.findings[0]
            message = f"There is no digest for {remote.name}. {cause.message}"
            workspace.progress.say(message)
            notes.append(replace(finding("digest-unavailable", message), fix=cause.fix))
    if expected := remote.sha256 or published:
        checked = replace(remote, sha256=expected)
    else:
        checked = replace(remote, https_only=True, only_from=only_from)
    kept = fetch_file(checked, entry_for(remote), workspace, mirror)
    url = without_credentials(remote.url)
    origin = LibraryOrigin.of_download(remote.name, url, kept.sha256, remote.sha256, published)
    return Fetched(kept, origin, tuple(notes))


def _no_digest(reason: str) -> DoctorError:
    return DoctorError(finding("digest-unavailable", reason))


@lru_cache(maxsize=8)
def _published_files(tag: str, workspace: Workspace) -> dict[str, HostedFile] | Finding:
    """A release's files with their hashes, or a finding that says why there are none. A run asks once."""
    from .archive_lookup import files_of_tag

    if workspace.offline:
        return finding("digest-unavailable", _OFFLINE)
    try:
        return files_of_tag(tag, workspace)
    except DoctorError as error:
        return error.findings[0]


def hash_beside(remote: RemoteFile, workspace: Workspace) -> str:
    """The hash in NAME.sha256, as sha256sum or PowerShell's Get-FileHash writes it."""
    if "?" in remote.url:
        raise _no_digest("A URL with a query is good for one file only.")
    if workspace.offline and not remote.url.startswith("file:"):
        raise _no_digest(_OFFLINE)
    beside = RemoteFile(f"{remote.url}.sha256", size=MAX_DOCUMENT_BYTES)
    with workspace.cache.scratch() as folder:
        try:
            download(workspace, beside, folder / "answer", beside.url)
        except DoctorError as error:
            cause = error.findings[0]
            raise _no_digest(
                " ".join([cause.message, *(f"{line}." for line in cause.evidence[-1:])])
            ) from None
        data = (folder / "answer").read_bytes()
    # Some servers answer a missing file with a page of their own, which may well hold 64 hex digits.
    if b"<" not in data and (digest := _first_sha256(decode_text(data))):
        return digest
    raise _no_digest(f"{beside.name} holds no SHA-256.")


def _first_sha256(text: str) -> str | None:
    found = re.search(r"\b[0-9a-fA-F]{64}\b", text)
    return found[0].lower() if found else None


def archive_mirror() -> str | None:
    """The URL of the user's mirror, which may be given as a folder, or None if there is no mirror."""
    mirror = os.environ.get(MIRROR_VARIABLE, "").strip()
    if not mirror:
        return None
    return mirror.rstrip("/") if named_url(mirror) else with_home(mirror).absolute().as_uri()
