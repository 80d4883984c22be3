"""Sources that are a finished wheel: one from the maintainers' indexes, or the user's with --wheel."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from .. import recipes
from ..documents import file_sha256, with_home
from ..engines.receipt import Receipt
from ..errors import DoctorError, unreadable, usage_error
from ..facts import ENGINE, System
from ..findings import finding
from ..machine.redaction import without_credentials
from ..planning.plan import ReadyMade
from ..versions import major_minor
from .downloads import KeptFile, RemoteFile, entry_for, fetch_file, kept_file, named_url, project_files
from .source import Download, Source, cuda_runtime_downloads, suitable_wheel
from .wheel_cache import Wheel, prebuilt_key

_OS_IN_TAG = {"linux": "linux", "windows": "win", "macos": "macosx"}
_ARCH_IN_TAG = {"x86_64": ("x86_64", "amd64", "universal2"), "aarch64": ("aarch64", "arm64", "universal2")}


@dataclass(frozen=True)
class IndexSource(Source):
    engine: ReadyMade

    @property
    def title(self) -> str:
        return f"the maintainers' wheel index {self.engine.entry.name}"

    @property
    def _url(self) -> str:
        base = os.environ.get("LLAMA_DOCTOR_WHEEL_INDEX") or recipes.wheel_indexes().base_url
        return f"{base.rstrip('/')}/{self.engine.entry.name}"

    @property
    def _cache_entry(self) -> str:
        machine = self.wanted.machine
        python = major_minor(machine.target.version) if machine.target else ""
        platform = f"{machine.system.platform} {python}"
        return prebuilt_key(self.wanted.plan, without_credentials(self._url), platform)

    def _kept(self) -> KeptFile | None:
        return kept_file(self._cache_entry, self.wanted.workspace.cache)

    def missing_files(self) -> list[Download]:
        downloads = [] if self._kept() else [Download("the prebuilt wheel", self.engine.download_mb)]
        if self.engine.fetches_cuda_runtime:
            downloads += cuda_runtime_downloads(self.engine.entry.cuda, self.wanted.workspace.cache)
        return downloads

    def produce(self, folder: Path) -> Wheel:
        kept = self._kept() if self.wanted.workspace.offline else None
        kept = kept or self._fetch()
        return suitable_wheel(
            kept.path,
            kept.sha256,
            self.engine.entry.name,
            self.wanted,
            kept,
            ptx_will_do=self.engine.ptx_only,
        )

    def made(self, receipt: Receipt) -> bool:
        return receipt.origin == self.engine.entry.name

    def is_listed(self) -> bool:
        """Whether the index has a wheel of the release for the target. False if it cannot be asked."""
        return self._among(project_files(self.wanted.workspace, ENGINE, self._url)[0]) is not None

    def _among(self, files: list[RemoteFile]) -> RemoteFile | None:
        return next((file for file in files if not file.yanked and self._tags_fit(file.name)), None)

    def _fetch(self) -> KeptFile:
        workspace = self.wanted.workspace
        workspace.require_network("the wheel")
        files, complaints = project_files(workspace, ENGINE, self._url)
        if not files:
            message = f"The index {self._url} cannot be read, or lists no {ENGINE}."
            raise DoctorError(finding("download-failed", message, evidence=complaints))
        remote = self._among(files)
        if remote is None:
            message = f"There is no wheel of {self.wanted.plan.release.version} for this Python and platform."
            raise DoctorError(finding("wheel-platform-mismatch", message))
        return fetch_file(remote, self._cache_entry, workspace, self._url)

    def _tags_fit(self, filename: str) -> bool:
        """The C library's version is left to inspection: the maintainers' tags do not state it."""
        try:
            _, version, _, tags = parse_wheel_filename(filename)
        except InvalidWheelFilename:
            return False
        if Version(version.public) != Version(self.wanted.plan.release.version):
            return False
        system, target = self.wanted.machine.system, self.wanted.machine.target
        interpreters = {tag.interpreter for tag in tags if platform_tag_fits(tag.platform, system)}
        if target is None:
            return bool(interpreters)
        return "py3" in interpreters or "cp" + major_minor(target.version).replace(".", "") in interpreters


def platform_tag_fits(tag: str, system: System) -> bool:
    return (
        _OS_IN_TAG.get(system.os, system.os) in tag
        and tag.endswith(_ARCH_IN_TAG.get(system.arch, (system.arch,)))
        and (tag.startswith("linux") or ("musl" in tag) == (system.libc == "musl"))
    )


@dataclass(frozen=True)
class NamedWheel(Source):
    text: str

    @property
    def title(self) -> str:
        return "the wheel that you named"

    def missing_files(self) -> list[Download]:
        remote = named_url(self.text)
        if remote is None or kept_file(entry_for(remote), self.wanted.workspace.cache):
            return []
        return [Download("the wheel", None)]

    def produce(self, folder: Path) -> Wheel:
        remote = named_url(self.text)
        if remote is None:
            path = with_home(self.text)
            return suitable_wheel(path, file_sha256(path), path.name, self.wanted, None)
        kept = fetch_file(remote, entry_for(remote), self.wanted.workspace)
        return suitable_wheel(kept.path, kept.sha256, remote.name, self.wanted, kept)

    def made(self, receipt: Receipt) -> bool:
        """A URL without a hash may hold another file by now, which only its host can tell."""
        if remote := named_url(self.text):
            return receipt.wheel_sha256 == remote.sha256
        return receipt.wheel_sha256 == file_sha256(with_home(self.text))


def named_wheel(text: str) -> RemoteFile:
    """What --wheel names, with the release that its file name states."""
    remote = named_url(text)
    if remote is None and not with_home(text).is_file():
        raise unreadable(f"--wheel {without_credentials(text)} is neither a file nor a URL.")
    remote = remote or RemoteFile(with_home(text).absolute().as_uri())
    try:
        name, version, _, _ = parse_wheel_filename(remote.name)
        if name == ENGINE:
            return replace(remote, version=version.public)
    except InvalidWheelFilename:
        pass
    raise usage_error(f"{remote.name} is not named like a wheel of {ENGINE}.")
