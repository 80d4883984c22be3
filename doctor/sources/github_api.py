"""Questions to GitHub's REST API, the one place to which GITHUB_TOKEN is sent.

The rules are from docs.github.com/rest, under "Rate limits for the REST API" and "Authenticating".
"""

import math
import os
import re
import time
from dataclasses import dataclass

import httpx2

from .. import recipes
from ..documents import MAX_DOCUMENT_BYTES
from ..errors import DoctorError
from ..findings import finding
from .http_client import open_client
from .workspace import Workspace

API_VARIABLE = "LLAMA_DOCTOR_GITHUB_API"
_TIMEOUT_S = 15
_UNAUTHORIZED, _FORBIDDEN, _NOT_FOUND, _TOO_MANY = 401, 403, 404, 429


@dataclass(frozen=True)
class Answer:
    body: bytes
    next_page: str | None


def api_root() -> str:
    """The API's address, with no final slash. The user may name a stand-in, which never gets the token."""
    return (os.environ.get(API_VARIABLE, "").strip() or recipes.archives().api_url).rstrip("/")


def ask(url: str, workspace: Workspace) -> Answer | None:
    """The API's answer, or None if it has no such thing. Any other refusal raises, without a retry."""
    is_the_api = _origin(url) == _origin(recipes.archives().api_url)
    token = _token() if is_the_api else None
    only_from = [httpx2.URL(url).host] if is_the_api else []
    try:
        with open_client(workspace, _TIMEOUT_S, (), only_from=only_from, attempts=1) as client:
            response, body = _get(client, url, token)
            refused = response.status_code in (_UNAUTHORIZED, _FORBIDDEN) and not _is_limited(response, body)
            if token and refused:
                workspace.progress.say("GitHub's API refuses GITHUB_TOKEN; asking without it.")
                response, body = _get(client, url, None)
            elif response.next_request:
                response, body = _get(client, str(response.next_request.url), None)
    except httpx2.HTTPError as error:
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise _failure(f"GitHub's API could not be reached: {reason}.") from None
    if response.is_success:
        return Answer(body, response.links.get("next", {}).get("url"))
    if response.status_code == _NOT_FOUND:
        return None
    if _is_limited(response, body):
        remedy = None if token else "Set GITHUB_TOKEN, which raises the limit."
        raise _failure(f"GitHub's rate limit is reached{_how_long(response)}.", remedy)
    raise _failure(f"GitHub's API answered {response.status_code}.")


def _origin(url: str) -> tuple[str, bytes]:
    parsed = httpx2.URL(url)
    return parsed.scheme, parsed.netloc


def _token() -> str | None:
    """GITHUB_TOKEN, unless it is the token of GitHub Enterprise Server or of another forge."""
    api = recipes.archives().api_url
    if _origin(os.environ.get("GITHUB_API_URL") or api) != _origin(api):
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


def _how_long(response: httpx2.Response) -> str:
    retry_after, reset = (response.headers.get(name, "") for name in ("retry-after", "x-ratelimit-reset"))
    if re.fullmatch("[0-9]{1,12}", retry_after):
        seconds = float(retry_after)
    elif re.fullmatch("[0-9]{1,12}", reset) and response.headers.get("x-ratelimit-remaining") == "0":
        seconds = int(reset) - time.time()
    else:
        return ""
    return f", for {max(1, math.ceil(seconds / 60))} min more"


def _failure(message: str, remedy: str | None = None) -> DoctorError:
    return DoctorError(finding("download-failed", message, remedy=remedy))
