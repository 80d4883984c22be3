"""Sources made of llama.cpp's libraries: its own release archive, or the user's with --libraries."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .. import recipes
from ..documents import file_sha256, with_home
from ..engine_facts import LibraryOrigin
from ..engines.library_archives import library_folder, unpack_libraries
from ..engines.receipt import Receipt
from ..errors import InputError, unreadable
from ..findings import Finding
from ..machine.redaction import without_credentials
from ..planning.plan import ReadyMade
from ..recipe_schema import ArchiveBuild
from ..versions import major
from .assembling import wheel_from_libraries
from .downloads import KeptFile, entry_for, kept_file, named_url
from .from_compiler import source_download
from .release_assets import Asset, fetch_archive
from .source import Download, Source
from .wheel_cache import Wheel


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
        downloads = source_download(self.wanted)
        if not self._asset(self.build.file_name).kept():
            downloads.insert(0, Download("llama.cpp's libraries", self.build.download_mb))
        runtime = self._asset(self.build.cuda_runtime) if self.build.cuda_runtime else None
        if runtime and self.engine.fetches_cuda_runtime and not runtime.kept():
            # The same libraries as in NVIDIA's wheels, and so of about the same size.
            cuda = major(self.build.cuda or "")
            size_mb = self.build.cuda_runtime_mb or recipes.toolchains()[f"cuda-runtime-{cuda}"].download_mb
            downloads.append(Download(f"the CUDA {cuda} runtime and cuBLAS", size_mb))
        return downloads

    def produce(self, folder: Path) -> Wheel:
        fetched = self._asset(self.build.file_name).fetch()
        libraries = unpacked(fetched.file, folder / "libraries")
        wheel = wheel_from_libraries(
            libraries, fetched.origin, self.wanted, folder, ptx_will_do=self.engine.ptx_only
        )
        wheel = replace(wheel, notes=(*wheel.notes, *fetched.notes))
        if self.build.cuda_runtime:
            return replace(wheel, fetch_cuda_runtime=partial(self._cuda_runtime, folder / "runtime"))
        return wheel

    def _cuda_runtime(self, folder: Path) -> Path:
        return unpacked(self._asset(self.build.cuda_runtime or "").fetch().file, folder)

    def made(self, receipt: Receipt) -> bool:
        return receipt.origin == self._asset(self.build.file_name).name


def unpacked(kept: KeptFile, folder: Path) -> Path:
    """The folder of its libraries. A damaged archive is dropped from the cache."""
    try:
        return unpack_libraries(kept.path, folder)
    except InputError:
        kept.drop()
        raise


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
            return source_download(self.wanted)
        return [Download("the libraries", None), *source_download(self.wanted)]

    def produce(self, folder: Path) -> Wheel:
        notes: tuple[Finding, ...] = ()
        if remote := named_url(self.text):
            fetched = fetch_archive(remote, self.wanted.workspace)
            libraries = unpacked(fetched.file, folder / "libraries")
            origin, notes = fetched.origin, fetched.notes
        elif (path := with_home(self.text).absolute()).is_dir():
            libraries, origin = library_folder(path), LibraryOrigin(path.name, str(path), None, "local")
        else:
            libraries = unpack_libraries(path, folder / "libraries")
            origin = LibraryOrigin(path.name, str(path), file_sha256(path), "local")
        wheel = wheel_from_libraries(libraries, origin, self.wanted, folder, ptx_will_do=True)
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
