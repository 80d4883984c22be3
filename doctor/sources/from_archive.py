"""Sources made of llama.cpp's libraries: its own release archive, or the user's with --libraries."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .. import recipes
from ..documents import file_sha256, with_home
from ..engine_facts import LibraryOrigin
from ..engines.library_archives import library_folder, unpack_files
from ..engines.receipt import Receipt
from ..errors import InputError, unreadable
from ..facts import ENGINE
from ..findings import Finding
from ..machine.redaction import without_credentials
from ..planning.plan import ReadyMade
from ..recipe_schema import ArchiveBuild
from ..versions import major
from .assembling import LibraryFolder, wheel_from_libraries
from .binding import bytes_to_fetch, fetch_binding
from .downloads import entry_for, kept_file, named_url
from .release_assets import Asset, Fetched, fetch_archive
from .sharing import unpacked_once
from .side_by_side import Job, side_by_side
from .source import Download, Source, Wanted
from .source_archive import SourceArchive
from .wheel_cache import Wheel
from .workspace import Workspace


@dataclass(frozen=True)
class ArchiveSource(Source):
    engine: ReadyMade
    build: ArchiveBuild

    @property
    def title(self) -> str:
        return f"llama.cpp's release archive {self._asset(self.build.file_name).name}"

    def _asset(self, name: str) -> Asset:
        release = self.engine.archives
        assert release is not None
        return Asset(release, name.format(tag=release.tag), self.wanted.workspace)

    def missing_files(self) -> list[Download]:
        downloads = _binding_download(self.wanted)
        if not self._asset(self.build.file_name).kept():
            downloads.insert(0, Download("llama.cpp's libraries", self.build.download_mb))
        if self._downloads_runtime and not self._asset(self.build.cuda_runtime or "").kept():
            # The same libraries as in NVIDIA's wheels, and so of about the same size.
            cuda = major(self.build.cuda or "")
            size_mb = self.build.cuda_runtime_mb or recipes.toolchains()[f"cuda-runtime-{cuda}"].download_mb
            downloads.append(Download(f"the CUDA {cuda} runtime and cuBLAS", size_mb))
        return downloads

    def produce(self, folder: Path) -> Wheel:
        workspace = self.wanted.workspace
        binding = _binding(self.wanted, folder)
        runtime = Job(partial(self._fetch, self.build.cuda_runtime or ""), workspace)
        jobs = (binding, runtime) if self._downloads_runtime else (binding,)
        with side_by_side(workspace, *jobs) as first:
            fetched = self._fetch(self.build.file_name, first)
            libraries = _downloaded(fetched, folder / "libraries", workspace)
            wheel = wheel_from_libraries(
                libraries, binding, self.wanted, folder, ptx_will_do=self.engine.ptx_only
            )
            runtime.wait()
        wheel = replace(wheel, notes=(*wheel.notes, *fetched.notes))
        if self.build.cuda_runtime:
            return replace(wheel, fetch_cuda_runtime=partial(self._cuda_runtime, runtime, folder / "runtime"))
        return wheel

    @property
    def _downloads_runtime(self) -> bool:
        return bool(self.build.cuda_runtime) and self.engine.fetches_cuda_runtime

    def _fetch(self, name: str, workspace: Workspace) -> Fetched:
        return replace(self._asset(name), workspace=workspace).fetch()

    def _cuda_runtime(self, download: Job[Fetched], folder: Path) -> Path:
        return _downloaded(download.result(), folder, self.wanted.workspace).folder

    def made(self, receipt: Receipt) -> bool:
        return receipt.origin == self._asset(self.build.file_name).name


def _binding(wanted: Wanted, folder: Path) -> Job[SourceArchive]:
    return Job(partial(fetch_binding, wanted.plan.release.version, folder), wanted.workspace)


def _binding_download(wanted: Wanted) -> list[Download]:
    size_bytes = bytes_to_fetch(wanted.plan.release.version, wanted.workspace.cache)
    if size_bytes == 0:
        return []
    size_mb = max(1, round(size_bytes / 10**6)) if size_bytes else None
    return [Download(f"the source of {ENGINE}", size_mb)]


def _downloaded(fetched: Fetched, folder: Path, workspace: Workspace) -> LibraryFolder:
    """The archive's libraries. A damaged archive is dropped from the cache."""
    try:
        return _unpacked(fetched.file.path, fetched.file.sha256, fetched.origin, folder, workspace)
    except InputError:
        fetched.file.drop()
        raise


def _unpacked(
    archive: Path, sha256: str, origin: LibraryOrigin, folder: Path, workspace: Workspace
) -> LibraryFolder:
    """Links the archive's files into `folder`, where cleaning the cache cannot take them away."""

    def unpack(entry: Path) -> dict[str, str]:
        with workspace.progress.task("Unpacking the libraries"):
            sha256s = unpack_files(archive, entry)
        library_folder(entry, archive.name)  # an archive without libraries is not worth keeping
        return sha256s

    with unpacked_once(sha256, unpack, workspace) as files:
        files.share_with(folder)
    sha256s = {folder / name: digest for name, digest in files.sha256s.items()}
    return LibraryFolder(library_folder(folder, archive.name), origin, sha256s)


def _local(path: Path, folder: Path, workspace: Workspace) -> LibraryFolder:
    if path.is_dir():
        return LibraryFolder(library_folder(path), LibraryOrigin(path.name, str(path), None, "local"))
    sha256 = file_sha256(path)
    return _unpacked(path, sha256, LibraryOrigin(path.name, str(path), sha256, "local"), folder, workspace)


@dataclass(frozen=True)
class NamedLibraries(Source):
    text: str

    def __post_init__(self) -> None:
        if not named_url(self.text) and not with_home(self.text).exists():
            raise unreadable(
                f"--libraries {without_credentials(self.text)} is not a file, a folder or a URL."
            )

    @property
    def title(self) -> str:
        return "the libraries that you named"

    def missing_files(self) -> list[Download]:
        remote = named_url(self.text)
        if remote is None or kept_file(entry_for(remote), self.wanted.workspace.cache):
            return _binding_download(self.wanted)
        return [Download("the libraries", None), *_binding_download(self.wanted)]

    def produce(self, folder: Path) -> Wheel:
        notes: tuple[Finding, ...] = ()
        workspace, binding = self.wanted.workspace, _binding(self.wanted, folder)
        with side_by_side(workspace, binding) as first:
            if remote := named_url(self.text):
                fetched = fetch_archive(remote, first)
                libraries, notes = _downloaded(fetched, folder / "libraries", workspace), fetched.notes
            else:
                libraries = _local(with_home(self.text).absolute(), folder / "libraries", workspace)
            wheel = wheel_from_libraries(libraries, binding, self.wanted, folder, ptx_will_do=True)
        return replace(wheel, notes=(*wheel.notes, *notes))

    def made(self, receipt: Receipt) -> bool:
        """For a folder, or a URL without a hash, only producing the wheel can tell."""
        if remote := named_url(self.text):
            sha256 = remote.sha256
        elif (path := with_home(self.text)).is_file():
            sha256 = file_sha256(path)
        else:
            return False
        return sha256 is not None and receipt.libraries is not None and receipt.libraries.sha256 == sha256
