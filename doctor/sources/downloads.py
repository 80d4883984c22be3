"""Finding and downloading single files, and the cache that keeps them.

pip cannot do this: `pip download` unpacks a source archive and runs its build backend, and the
engine's archive holds paths too long for Windows.
"""

import hashlib
import logging
import re
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..cache import Cache
from ..documents import digest_of, file_sha256, read_record, write_atomically, write_document
from ..errors import DoctorError, InputError
from ..findings import finding
from ..machine.fingerprint import stamp_of
from ..machine.redaction import without_credentials
from .workspace import Workspace


@dataclass(frozen=True)
class RemoteFile:
    url: str
    version: str = ""
    sha256: str | None = None
    _: KW_ONLY
    yanked: bool = False
    size: int | None = None  # the most that may arrive
    https_only: bool = False  # at every redirect too
    only_from: tuple[str, ...] = ()  # the domains that may serve it, if not just any

    @property
    def name(self) -> str:
        # Only the last part, so that an index cannot choose where the file lands.
        return unquote(urlsplit(self.url).path).replace("\\", "/").rpartition("/")[2]


def named_url(text: str) -> RemoteFile | None:
    """The file that the user named, or None if the text is no URL. As for pip, it may end in #sha256=HASH."""
    if not re.match(r"(?i)(https?|file)://", text):
        return None
    url, _, sha256 = text.partition("#sha256=")
    return RemoteFile(url, sha256=sha256.lower() or None)


_LISTING_TIMEOUT_S = 15
_DEFAULT_TIMEOUT_S = 60


@dataclass(frozen=True)
class Downloaded:
    sha256: str
    validator: str  # for asking the host later whether the file has changed


def _indexes(workspace: Workspace) -> list[str]:
    from unearth import PackageFinder

    if workspace.settings.no_index:
        return []
    main = workspace.settings.one("index-url") or PackageFinder().sources[0]["url"]
    return [main, *workspace.settings.many("extra-index-url")]


class _Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(without_credentials(record.getMessage()))


def project_files(
    workspace: Workspace, project: str, index: str | None = None
) -> tuple[list[RemoteFile], list[str]]:
    """A package's files on the user's indexes, or on `index`, and the errors met in listing them."""
    from unearth import PackageFinder

    from .http_client import open_client

    complaints = _Complaints()
    logging.getLogger("unearth").addHandler(complaints)
    indexes = [index] if index else _indexes(workspace)
    places = [("index_urls", url) for url in indexes]
    if index is None:
        places += [("find_links", url) for url in workspace.settings.many("find-links")]
    files = []
    with open_client(workspace, _LISTING_TIMEOUT_S, indexes) as client:
        # One at a time, so that a dead extra index does not hide the others.
        for kind, url in places:
            finder = PackageFinder(client, ignore_compatibility=True, **{kind: [url]})  # type: ignore[arg-type]
            try:
                for package in finder.find_all_packages(project, allow_yanked=True):
                    link, version = package.link, package.version or ""
                    hashes = {link.hash_name or "": link.hash} | (link.hashes or {})
                    url = link.url_without_fragment
                    files.append(RemoteFile(url, version, hashes.get("sha256"), yanked=link.is_yanked))
            except Exception as error:  # the HTTP library's own types, which unearth does not wrap
                complaints.lines.append(without_credentials(f"{url}: {error}"))
    logging.getLogger("unearth").removeHandler(complaints)
    return files, complaints.lines


def download(workspace: Workspace, remote: RemoteFile, destination: Path, index: str | None = None) -> str:
    """Returns the file's sha256. Nothing is left at `destination` unless it is whole and as expected."""
    downloaded = download_if_changed(workspace, remote, destination, index)
    assert downloaded is not None
    return downloaded.sha256


def download_if_changed(
    workspace: Workspace, remote: RemoteFile, destination: Path, index: str | None = None, validator: str = ""
) -> Downloaded | None:
    """Downloads the file. Returns None if it is still the version that `validator` describes.

    A transfer that breaks leaves its part beside `destination`, and the next call continues it.
    """
    from .http_client import Transfer, open_client

    draft = destination.with_name(f"{destination.name[:100]}.part")
    resumed = draft.exists()
    transfer = Transfer(remote, draft, workspace.progress)
    indexes = [*_indexes(workspace), *filter(None, [index])]
    with open_client(workspace, _timeout_s(workspace), indexes, only_from=remote.only_from) as client:
        if not transfer.run(client, unless=validator):
            return None
    downloaded = Downloaded(file_sha256(draft), transfer.validator)
    if remote.sha256 and downloaded.sha256 != remote.sha256.lower():
        transfer.discard()
        if resumed:  # the part from an earlier run may be what is wrong
            return download_if_changed(workspace, remote, destination, index)
        raise hash_mismatch(remote.name, remote.sha256, downloaded.sha256)
    draft.replace(destination)
    transfer.discard()
    return downloaded


def _timeout_s(workspace: Workspace) -> float:
    settings = workspace.settings
    return float(settings.one("timeout") or settings.one("default-timeout") or _DEFAULT_TIMEOUT_S)


def hash_mismatch(name: str, expected: str, actual: str) -> DoctorError:
    evidence = [f"expected sha256 {expected}", f"received sha256 {actual}"]
    return DoctorError(finding("hash-mismatch", f"{name} is not the published file.", evidence=evidence))


_FORMAT = 1
_RECORD = "entry.json"


@dataclass(frozen=True)
class _DownloadRecord:
    name: str
    sha256: str
    validator: str
    stamp: str = ""  # while the file has this one, it need not be hashed again


@dataclass(frozen=True)
class KeptFile:
    """A finished download in the cache."""

    path: Path
    sha256: str
    validator: str = ""

    def drop(self) -> None:
        """Deletes a file that turned out to be damaged, so that the next run downloads it again."""
        self.path.with_name(_RECORD).unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


def entry_for(remote: RemoteFile) -> str:
    """An entry's name. It holds no part of the URL, which may carry a secret."""
    return f"file-{digest_of(remote.sha256 or remote.url)[:16]}"


def kept_file(entry: str, cache: Cache) -> KeptFile | None:
    """What the entry holds, if that is still whole."""
    folder = cache.path("downloads", entry)
    try:
        record = read_record(folder / _RECORD, "download", _FORMAT, _DownloadRecord)
        path = folder / Path(record.name).name
        is_whole = record.stamp == stamp_of([path]) or file_sha256(path) == record.sha256
    except (InputError, OSError):
        return None
    return KeptFile(path, record.sha256, record.validator) if is_whole else None


def fetch_file(remote: RemoteFile, entry: str, workspace: Workspace, index: str | None = None) -> KeptFile:
    """The current file at `remote`, from the cache where that can be trusted."""
    with workspace.cache.locked("downloads", entry, workspace.progress) as folder:
        kept = kept_file(entry, workspace.cache)
        if kept and (kept.path.name != remote.name or remote.sha256 not in (None, kept.sha256)):
            kept.drop()
            kept = None
        if kept and (remote.sha256 or workspace.offline):
            return kept
        if not remote.url.startswith("file:"):
            workspace.require_network(remote.name)
        folder.mkdir(exist_ok=True)
        path = folder / (remote.name.lstrip(".") or "download")
        validator = kept.validator if kept else ""
        downloaded = download_if_changed(workspace, remote, path, index, validator)
        if downloaded is None:
            assert kept is not None
            return kept
        return _keep(path, downloaded)


def _keep(path: Path, downloaded: Downloaded) -> KeptFile:
    record = _DownloadRecord(path.name, downloaded.sha256, downloaded.validator, stamp_of([path]))
    write_document(path.with_name(_RECORD), "download", _FORMAT, record)
    return KeptFile(path, record.sha256, record.validator)


def fetch_range(remote: RemoteFile, start: int, what: str, workspace: Workspace) -> KeptFile | None:
    """Puts a part of a file in the cache. The hash and the size in `remote` are that part's.

    Returns None if it is not to be had. Downloading the whole file then shows any fault of the host's.
    """
    assert remote.size is not None
    if remote.url.startswith("file:"):
        data = _read_range(remote.url, start, remote.size)
    else:
        from .http_client import download_range, open_client

        with open_client(workspace, _timeout_s(workspace), _indexes(workspace)) as client:
            task = partial(workspace.progress.task, f"Downloading {what}", in_bytes=True)
            data = download_range(client, remote.url, start, remote.size, task)
    sha256 = hashlib.sha256(data).hexdigest()
    if sha256 != remote.sha256:
        return None
    with workspace.cache.locked("downloads", entry_for(remote), workspace.progress) as folder:
        folder.mkdir(exist_ok=True)
        write_atomically(folder / "range", data)
        return _keep(folder / "range", Downloaded(sha256, validator=""))


def _read_range(url: str, start: int, size: int) -> bytes:
    from urllib.request import url2pathname

    with suppress(OSError), open(url2pathname(urlsplit(url).path), "rb") as stream:
        stream.seek(start)
        return stream.read(size)
    return b""


def hash_file_of(dependency: Path) -> Path:
    return dependency.with_name(f"{dependency.name}.sha256")
