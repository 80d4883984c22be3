"""A loopback server that answers as GitHub does, for any repository.

It follows docs.github.com/rest: "Releases", "Git references", "Commits", "Using pagination in the REST API"
and "Rate limits for the REST API". `api` is the value for LLAMA_DOCTOR_GITHUB_API, and `web` stands for
https://github.com, whose downloads redirect to another host.
"""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

LLAMA_CPP = "ggml-org/llama.cpp"
NOT_FOUND = (404, {"message": "Not Found"}, {})


@dataclass
class Repository:
    tags: dict = field(default_factory=dict)  # the commit of each
    releases: dict = field(default_factory=dict)  # by tag, oldest first
    history: dict = field(default_factory=dict)  # for a commit, the number of commits up to it

    def publish(self, tag, files=(), commit="0" * 40, digests=True, **fields):
        """A tag and its release. `files` are paths, or contents by name; `fields` go into the answer."""
        if not isinstance(files, dict):
            files = {Path(path).name: Path(path).read_bytes() for path in files}
        self.tags[tag] = commit
        self.releases[tag] = {"files": files, "digests": digests, "fields": fields}


@dataclass
class GitHub:
    api: str = ""
    web: str = ""
    storage: str = ""
    repositories: dict = field(default_factory=dict)
    moved: dict = field(default_factory=dict)  # the present name of a renamed repository
    remaining: int = 60  # requests to the API until its rate limit
    tells_limit: bool = True  # false if /rate_limit is refused or unknown, like any other path
    limited_status: int = 403  # or 429
    api_requests: list = field(default_factory=list)  # the path of each, with its query
    downloads: list = field(default_factory=list)  # the name of each file that was served
    logins: list = field(default_factory=list)  # every Authorization header that arrived

    def repository(self, name):
        return self.repositories.setdefault(name, Repository())

    def as_llama_cpps_host(self):
        """The variables that make it the host of llama.cpp's releases."""
        mirror = f"{self.web}/{LLAMA_CPP}/releases/download"
        return {"LLAMA_DOCTOR_GITHUB_API": self.api, "LLAMA_DOCTOR_ARCHIVE_MIRROR": mirror}

    def llama_cpp_build(self, tag, commit, files=(), **fields):
        """One of llama.cpp's releases, whose tag is b and the length of its commit's history."""
        self.repository(LLAMA_CPP).history[commit] = int(tag.removeprefix("b"))
        self.repository(LLAMA_CPP).publish(tag, files, commit, **fields)

    def ask(self, target):
        """The API's status, JSON body and headers."""
        reset = int(time.time()) + 3600
        if target == "/rate_limit" and self.tells_limit:  # which is not counted
            return (
                200,
                {"resources": {"core": {"limit": 60, "remaining": self.remaining, "reset": reset}}},
                {},
            )
        self.api_requests.append(target)
        if self.remaining == 0:
            status, body, headers = self.limited_status, {"message": "API rate limit exceeded"}, {}
        else:
            self.remaining -= 1
            status, body, headers = self._route(target)
        limit = {"limit": 60, "remaining": self.remaining, "reset": reset}
        return status, body, headers | {f"x-ratelimit-{name}": value for name, value in limit.items()}

    def _route(self, target):
        url = urlsplit(target)
        found = re.fullmatch(r"/repos/([^/]+/[^/]+)/(.+)", unquote(url.path))
        name, path = found.groups() if found else ("", "")
        if name in self.moved:
            location = self.api + target.replace(name, self.moved[name], 1)
            return 301, {"message": "Moved Permanently"}, {"Location": location}
        if name not in self.repositories:
            return NOT_FOUND
        repository = self.repositories[name]
        if path == "releases":
            return self._page(url, list(reversed(repository.releases)), lambda tag: self._release(name, tag))
        if (tag := path.removeprefix("releases/tags/")) in repository.releases:
            return 200, self._release(name, tag), {}
        if (tag := path.removeprefix("git/ref/tags/")) in repository.tags:
            return 200, _ref(tag, repository), {}
        if path.startswith("git/matching-refs/tags/"):
            start = path.removeprefix("git/matching-refs/tags/")
            return 200, [_ref(tag, repository) for tag in repository.tags if tag.startswith(start)], {}
        if path == "commits" and (head := dict(parse_qsl(url.query)).get("sha")) in repository.history:
            depths = range(repository.history[head])
            return self._page(url, depths, lambda depth: {"sha": f"{depth:040x}" if depth else head})
        return NOT_FOUND

    def _page(self, url, items, describe):
        query = dict(parse_qsl(url.query))
        size, page = min(100, int(query.get("per_page", 30))), int(query.get("page", 1))
        last = -(-len(items) // size)
        pages = {}
        if page > 1:
            pages |= {"prev": page - 1, "first": 1}
        if page < last:
            pages |= {"next": page + 1, "last": last}
        links = [
            f'<{self.api}{url.path}?{urlencode(query | {"page": number})}>; rel="{relation}"'
            for relation, number in pages.items()
        ]
        headers = {"Link": ", ".join(links)} if links else {}
        return 200, [describe(item) for item in items[(page - 1) * size : page * size]], headers

    def _release(self, name, tag):
        repository = self.repositories[name]
        release = repository.releases[tag]
        assets = [
            {
                "name": file,
                "state": "uploaded",
                "size": len(data),
                "updated_at": release["fields"].get("published_at", "2026-01-01T00:00:00Z"),
                "digest": f"sha256:{hashlib.sha256(data).hexdigest()}" if release["digests"] else None,
                "browser_download_url": f"{self.web}/{name}/releases/download/{tag}/{quote(file)}",
            }
            for file, data in release["files"].items()
        ]
        usual = {"name": tag, "draft": False, "prerelease": False, "target_commitish": repository.tags[tag]}
        return {"tag_name": tag, "assets": assets} | usual | release["fields"]

    def file(self, path):
        """The content of a download, or None."""
        found = re.fullmatch(r"/([^/]+/[^/]+)/releases/download/([^/]+)/([^/]+)", unquote(path))
        if not found or found[1] not in self.repositories:
            return None
        release = self.repositories[found[1]].releases.get(found[2])
        return release["files"].get(found[3]) if release else None


def _ref(tag, repository):
    return {"ref": f"refs/tags/{tag}", "object": {"type": "commit", "sha": repository.tags[tag]}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        github = self.server.github
        github.logins += self.headers.get_all("Authorization", [])
        status, body, headers = self.reply(github)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Api(_Handler):
    def reply(self, github):
        status, body, headers = github.ask(self.path)
        return status, json.dumps(body).encode(), headers | {"Content-Type": "application/json"}


class _Web(_Handler):
    def reply(self, github):
        if github.file(self.path) is None:
            return 404, b"Not Found", {}
        return 302, b"", {"Location": f"{github.storage}/blob?{urlencode({'signed': self.path})}"}


class _Storage(_Handler):
    def reply(self, github):
        path = dict(parse_qsl(urlsplit(self.path).query))["signed"]
        github.downloads.append(unquote(path.rpartition("/")[2]))
        return 200, github.file(path), {}


@contextmanager
def loopback_github():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for handler in (_Api, _Web, _Storage)]
    github = GitHub(*(f"http://127.0.0.1:{server.server_port}" for server in servers))
    for server in servers:
        server.github = github
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
    try:
        yield github
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()
