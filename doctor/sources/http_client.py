"""The one HTTP client, which treats proxies and certificates as pip does, and resumes a broken transfer."""

import os
import re
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import httpx2
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import PyPIClient

from ..errors import DoctorError, NotPublished
from ..findings import finding
from ..machine.index_settings import IndexSettings
from ..machine.redaction import without_credentials
from ..progress import Advance, Progress
from .downloads import RemoteFile
from .workspace import Workspace

ATTEMPTS = 3
LONGEST_WAIT_S = 120
_LONGEST_SILENCE_S = 5
# pip's list (pip/_internal/network/session.py), with the two more that a rate limit or a gateway gives.
_WORTH_REPEATING = (429, 500, 502, 503, 504, 520, 527)


def open_client(
    workspace: Workspace,
    timeout_s: float,
    indexes: Sequence[str],
    *,
    only_from: Sequence[str] = (),
    attempts: int = ATTEMPTS,
) -> PyPIClient:
    """An HTTP client with the user's settings. A password in one of `indexes` is sent to that host only.

    With `only_from`, no request goes anywhere but to those domains, over HTTPS and with the certificate
    checked even for a trusted host.
    """
    if workspace.settings.one("cert"):  # pip would stop at it later, when it fetches the dependencies
        _certificates(workspace.settings)
    transport = _Transport(workspace, only_from, attempts)
    trusted = workspace.settings.many("trusted-host")
    return PyPIClient(
        trusted_hosts=trusted,
        transport=transport,
        # unearth's own transport for a trusted host would go around the proxy.
        mounts={f"all://{host}": transport for host in trusted},
        trust_env=False,
        timeout=timeout_s,
        follow_redirects=True,
        auth=MultiDomainBasicAuth(prompting=False, index_urls=indexes),
        event_hooks={"response": [_refuse_redirect_to_a_file]},
    )


def _refuse_redirect_to_a_file(response: httpx2.Response) -> None:
    if response.is_redirect and response.headers.get("Location", "").lower().startswith("file:"):
        raise DoctorError(finding("download-failed", f"{response.url.host} redirects to a local file."))


class _Transport(httpx2.BaseTransport):
    """Reads a setting only once a request needs it, so that a broken one stops nothing else."""

    def __init__(self, workspace: Workspace, only_from: Sequence[str], attempts: int) -> None:
        self._workspace, self._only_from, self._attempts = workspace, only_from, attempts
        self._routes: dict[tuple[str | None, bool], httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        self._require_allowed(request.url)
        for attempt in range(1, self._attempts):
            response = self._ask(request)
            if response.status_code not in _WORTH_REPEATING:
                return response
            response.close()
            self._wait(request.url.host, _retry_after_s(response) or attempt)
        return self._ask(request)

    def close(self) -> None:
        for route in self._routes.values():
            route.close()

    def _require_allowed(self, url: httpx2.URL) -> None:
        is_listed = any(f".{url.host}".endswith(f".{domain}") for domain in self._only_from)
        if self._only_from and not (is_listed and url.scheme == "https"):
            message = (
                f"With no hash to check, only HTTPS from {' or '.join(self._only_from)} will do, "
                f"and the download leads to {url.scheme}://{url.host}."
            )
            raise DoctorError(finding("download-unverifiable", message))

    def _ask(self, request: httpx2.Request) -> httpx2.Response:
        route, say = self._route(request.url), self._workspace.progress.say
        notice = threading.Timer(_LONGEST_SILENCE_S, say, [f"Waiting for {request.url.host} to answer..."])
        notice.start()
        try:
            return route.handle_request(request)
        finally:
            notice.cancel()

    def _wait(self, host: str, seconds: float) -> None:
        if seconds > LONGEST_WAIT_S:
            message = f"{host} asks us to wait {round(seconds / 60)} minutes."
            raise DoctorError(finding("download-failed", message, remedy="Run the command again after that."))
        self._workspace.progress.say(f"{host} is busy; asking again in {seconds:.0f} s.")
        time.sleep(seconds)

    def _route(self, url: httpx2.URL) -> httpx2.HTTPTransport:
        settings = self._workspace.settings
        proxy = _proxy_for(url, settings)
        trusted = not {url.host, url.netloc.decode()}.isdisjoint(settings.many("trusted-host"))
        verified = url.scheme == "https" and (bool(self._only_from) or not trusted)
        if (proxy, verified) not in self._routes:
            verify = _certificates(settings) if verified else False
            try:
                self._routes[proxy, verified] = httpx2.HTTPTransport(verify, proxy=proxy, trust_env=False)
            except (ValueError, httpx2.InvalidURL):
                message = f"The proxy {without_credentials(proxy or '')} cannot be used."
                remedy = "Correct pip's proxy setting, or the variable https_proxy, http_proxy or all_proxy."
                raise DoctorError(finding("download-failed", message, remedy=remedy)) from None
        return self._routes[proxy, verified]


def _retry_after_s(response: httpx2.Response) -> float | None:
    """The header holds seconds or a date (RFC 9110, section 10.2.3)."""
    value = response.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def _proxy_for(url: httpx2.URL, settings: IndexSettings) -> str | None:
    proxy = settings.proxy
    if proxy is None and not proxy_bypass(url.netloc.decode()):
        proxies = getproxies()
        proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy:
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    # GNOME exports its SOCKS proxy with no version in the scheme.
    return proxy.replace("socks://", "socks5://", 1)


def _certificates(settings: IndexSettings) -> ssl.SSLContext:
    variables = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
    bundles = {"pip's cert setting": settings.one("cert")} | {name: os.getenv(name) for name in variables}
    setting, path = next(((name, path) for name, path in bundles.items() if path), ("", None))
    try:
        if path is None:
            context = httpx2.create_ssl_context(trust_env=False)
        elif os.path.isdir(path):
            context = ssl.create_default_context(capath=path)
        else:
            context = ssl.create_default_context(cafile=path)
        setting, path = "pip's client-cert setting", settings.one("client-cert")
        if path:
            context.load_cert_chain(path)
    except OSError as error:
        message = f"The certificates in {path} cannot be used; {setting} names them."
        remedy = f"Correct or remove {setting}."
        raise DoctorError(finding("download-failed", message, evidence=[str(error)], remedy=remedy)) from None
    return context


_NOT_MODIFIED, _PARTIAL, _BAD_RANGE = 304, 206, 416
_NO_SUCH_FILE = (404, 410)


def download_range(
    client: httpx2.Client,
    url: str,
    start: int,
    size: int,
    task: Callable[[], AbstractContextManager[Advance]],
) -> bytes:
    """Those bytes of the file, unchecked. Empty if the host does not send just them, or breaks off."""
    span = f"{start}-{start + size - 1}"
    headers = {"Accept-Encoding": "identity", "Range": f"bytes={span}"}
    with (
        suppress(httpx2.RequestError, httpx2.InvalidURL),
        client.stream("GET", url, headers=headers) as response,
    ):
        sent = response.headers.get("Content-Range", "")
        if response.status_code == _PARTIAL and sent.startswith(f"bytes {span}/"):
            data = bytearray()
            with task() as advance:
                for block in response.iter_raw():
                    data += block
                    if len(data) > size:
                        break
                    advance(len(data), size)
            return bytes(data)
    return b""


class Transfer:
    """One download into `draft`, which may hold the start of the file from an earlier run.

    A note beside the draft says which version of the file that start belongs to.
    """

    def __init__(self, remote: RemoteFile, draft: Path, progress: Progress) -> None:
        self._remote, self._draft, self._progress = remote, draft, progress
        self._note = draft.with_name(f"{draft.name}.validator")

    @property
    def validator(self) -> str:
        """The ETag or date that tells this version of the file from another; empty if the host gave none."""
        return self._note.read_text("ascii", "replace") if self._note.exists() else ""

    def discard(self) -> None:
        self._draft.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)

    def run(self, client: httpx2.Client, unless: str = "") -> bool:
        """Downloads the file, with retries.

        Returns False, without a download, if its validator is `unless`.
        """
        failures, furthest = 0, self._received()
        while True:
            try:
                return self._request(client, unless)
            except (httpx2.RequestError, httpx2.InvalidURL) as error:
                # A try that got further is not counted, so a large file survives any number of cuts.
                failures += self._received() <= furthest
                furthest = max(furthest, self._received())
                reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
                if failures == ATTEMPTS:
                    remedy = "Check the network and pip's proxy and certificate settings."
                    raise self._failure(reason, remedy) from None
                self._progress.say(f"{self._remote.name}: {reason}; trying again in {failures} s.")
                time.sleep(failures)

    def _received(self) -> int:
        return self._draft.stat().st_size if self._draft.exists() else 0

    def _request(self, client: httpx2.Client, unless: str) -> bool:
        headers = {"Accept-Encoding": "identity"}
        offset = self._received() if self.validator or self._remote.sha256 else 0
        if offset:
            headers["Range"] = f"bytes={offset}-"
        if offset and self.validator:
            headers["If-Range"] = self.validator
        if unless.startswith('"'):
            headers["If-None-Match"] = unless
        # Always from the first URL: the signed one that it redirects to soon expires.
        with client.stream("GET", self._remote.url, headers=headers) as response:
            if not response.is_error:  # A missing file is the better explanation.
                self._require_https(response)
            if unless and (response.status_code == _NOT_MODIFIED or _validator_of(response) == unless):
                return False
            if response.status_code in (_PARTIAL, _BAD_RANGE) and not self._continues(response, offset):
                self.discard()
                raise httpx2.ReadError("the host cannot continue the file")
            if not response.is_success:
                answer = f"{response.url.host} answered {response.status_code} {response.reason_phrase}"
                failure = self._failure(answer.strip(), _remedy_for(response.status_code))
                raise NotPublished(*failure.findings) if response.status_code in _NO_SUCH_FILE else failure
            if response.status_code != _PARTIAL:  # the host sends the whole file
                offset = 0
            self._write(response, offset)
        return True

    def _continues(self, response: httpx2.Response, offset: int) -> bool:
        # Some hosts honour Range and ignore If-Range.
        same_version = _validator_of(response) == self.validator or not self.validator
        return same_version and response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")

    def _require_https(self, response: httpx2.Response) -> None:
        hops = [hop.url for hop in (*response.history, response) if hop.url.scheme == "http"]
        downgraded = self._remote.url.lower().startswith("https:") and not self._remote.sha256
        if hops and (self._remote.https_only or downgraded):
            message = f"No hash is known for {self._remote.name}, and {hops[0].host} serves it without HTTPS."
            remedy = "Serve it over HTTPS."
            if self._remote.https_only:
                remedy = f"Serve it over HTTPS, or put its hash beside it in {self._remote.name}.sha256."
            raise DoctorError(finding("download-unverifiable", message, remedy=remedy))

    def _write(self, response: httpx2.Response, offset: int) -> None:
        remote, length = self._remote, response.headers.get("Content-Length", "")
        total = offset + int(length) if length.isdecimal() else 0
        # Some hosts call a .tar.gz "gzip-encoded", and decoding it would change its hash.
        blocks = response.iter_raw() if remote.name.endswith(".gz") else response.iter_bytes()
        mode = "ab" if offset else "wb"
        with (
            self._draft.open(mode) as stream,
            self._progress.task(f"Downloading {remote.name}", in_bytes=True) as advance,
        ):
            self._note.write_text(_validator_of(response), "ascii", "replace")
            for block in blocks:
                stream.write(block)
                advance(stream.tell(), total)
                if remote.size is not None and stream.tell() > remote.size:
                    message = f"{remote.name} is over {remote.size} bytes, the most that it should be."
                    code = "hash-mismatch" if remote.sha256 else "download-failed"
                    raise DoctorError(finding(code, message))

    def _failure(self, reason: str, remedy: str | None = None) -> DoctorError:
        evidence = [without_credentials(self._remote.url), without_credentials(reason)]
        message = f"Could not download {self._remote.name}."
        return DoctorError(finding("download-failed", message, evidence=evidence, remedy=remedy))


def _remedy_for(status: int) -> str:
    if status in (401, 403):
        return "The host refuses the request. Check the URL's user name, password or signature."
    if status == 429:
        return "The host has had too many requests from this address. Try again later."
    if status in _NO_SUCH_FILE:
        return "The host has no such file. Check the URL."
    return "The host reports a fault of its own. Try again later."


def _validator_of(response: httpx2.Response) -> str:
    """The response's ETag or date, if it is a strong validator (RFC 9110, section 8.8). Otherwise empty."""
    headers = response.headers
    if re.fullmatch(r'"[!#-~]*"', headers.get("ETag", "")):
        return str(headers["ETag"])
    with suppress(KeyError, ValueError, TypeError):
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
        # A file that changed within the last second can change again under the same date.
        if age.total_seconds() > 1:
            return str(headers["Last-Modified"])
    return ""
