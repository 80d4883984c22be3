"""Questions to GitHub's REST API, the one place to which GITHUB_TOKEN is sent.

The rules are from docs.github.com/rest, under "Rate limits for the REST API" and "Authenticating".
"""

import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass

import httpx2
import msgspec

from .. import recipes
from ..documents import MAX_DOCUMENT_BYTES
from ..errors import DoctorError
from ..findings import finding
from .http_client import open_client
from .release_assets import API_VARIABLE
from .workspace import Workspace

_TIMEOUT_S = 15
_FIRST_CONTACT_TIMEOUT_S = 4
_UNAUTHORIZED, _FORBIDDEN, _NOT_FOUND, _TOO_MANY = 401, 403, 404, 429


@dataclass(frozen=True)
class Answer:
    body: bytes
    next_page: str | None
    last_page: str | None = None


class _Allowance(msgspec.Struct):
    remaining: int
    reset: int


class _RateLimits(msgspec.Struct):
    resources: dict[str, _Allowance]


def api_root() -> str:
    """The API's address, with no final slash. The user may name a stand-in, which never gets the token."""
    return (os.environ.get(API_VARIABLE, "").strip() or recipes.archives().api_url).rstrip("/")


def require_requests_left(count: int, workspace: Workspace) -> None:
    """Raises at once if the API is out of reach, or would refuse so many. The question itself is free."""
    answer = ask(f"{api_root()}/rate_limit", workspace, _FIRST_CONTACT_TIMEOUT_S)
    if answer is None:  # a stand-in for the API need not have a limit
        return
    with suppress(msgspec.DecodeError, KeyError):
        core = msgspec.json.decode(answer.body, type=_RateLimits).resources["core"]
        if core.remaining < count:
            raise _limit_reached(core.reset - time.time(), api_root())


def ask(url: str, workspace: Workspace, timeout_s: float = _TIMEOUT_S) -> Answer | None:
    """The API's answer, or None if it has no such thing. Any other refusal raises, without a retry."""
    is_the_api = _is_github(url)
    token = _token() if is_the_api else None
    only_from = [httpx2.URL(url).host] if is_the_api else []
    try:
        with open_client(workspace, timeout_s, (), only_from=only_from, attempts=1) as client:
            response, body = _get(client, url, token)
            refused = response.status_code in (_UNAUTHORIZED, _FORBIDDEN) and not _is_limited(response, body)
            if token and refused:
                workspace.progress.say("GitHub's API refuses GITHUB_TOKEN; asking without it.")
                response, body = _get(client, url, None)
            elif response.next_request:
                response, body = _get(client, str(response.next_request.url), None)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise _failure(f"GitHub's API could not be reached: {reason}.") from None
    if response.is_success:
        next_page, last_page = (response.links.get(name, {}).get("url") for name in ("next", "last"))
        return Answer(body, next_page, last_page)
    if response.status_code == _NOT_FOUND:
        return None
    if _is_limited(response, body):
        raise _limit_reached(_wait_s(response), url)
    raise _failure(f"GitHub's API answered {response.status_code}.")


def _is_github(url: str) -> bool:
    try:
        parsed, github = httpx2.URL(url), httpx2.URL(recipes.archives().api_url)
    except httpx2.InvalidURL:
        return False
    return (parsed.scheme, parsed.netloc) == (github.scheme, github.netloc)


def _token() -> str | None:
    """GITHUB_TOKEN, unless it is the token of GitHub Enterprise Server or of another forge."""
    if not _is_github(os.environ.get("GITHUB_API_URL") or recipes.archives().api_url):
        return None
    token = os.environ.get("GITHUB_TOKEN", "").strip()
    # The HTTP library would quote a header that it cannot send.
    return token if re.fullmatch("[!-~]+", token) else None


def _get(client: httpx2.Client, url: str, token: str | None) -> tuple[httpx2.Response, bytes]:
    """The response and its body. A request that carries the token follows no redirect."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    body = bytearray()
    with client.stream("GET", url, headers=headers, auth=None, follow_redirects=not token) as response:
        for block in response.iter_bytes():
            body += block
            if len(body) > MAX_DOCUMENT_BYTES:
                raise _failure(f"The answer of GitHub's API is over {MAX_DOCUMENT_BYTES >> 20} MiB.")
    return response, bytes(body)


def _is_limited(response: httpx2.Response, body: bytes) -> bool:
    """Whether the response reports a rate limit. A secondary limit may show only in the body."""
    if response.status_code != _FORBIDDEN:
        return response.status_code == _TOO_MANY
    headers = response.headers
    return headers.get("x-ratelimit-remaining") == "0" or "retry-after" in headers or b"rate limit" in body


def _wait_s(response: httpx2.Response) -> float | None:
    retry_after, reset = (response.headers.get(name, "") for name in ("retry-after", "x-ratelimit-reset"))
    if re.fullmatch("[0-9]{1,12}", retry_after):
        return float(retry_after)
    if re.fullmatch("[0-9]{1,12}", reset) and response.headers.get("x-ratelimit-remaining") == "0":
        return int(reset) - time.time()
    return None


def _limit_reached(wait_s: float | None, url: str) -> DoctorError:
    message = "GitHub's rate limit is reached"
    if wait_s is not None:
        message += f", for {max(1, math.ceil(wait_s / 60))} min more"
    if _is_github(url) and not _token():
        return _failure(f"{message}.", "Set GITHUB_TOKEN, which raises the limit.")
    return _failure(f"{message}.")


def _failure(message: str, remedy: str | None = None) -> DoctorError:
    return DoctorError(finding("download-failed", message, remedy=remedy))
