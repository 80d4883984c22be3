"""Finished wheels with their runtime libraries, by the hash of everything that affects them."""

import shutil
import zipfile
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from .. import recipes
from ..cache import Cache, link_or_copy, remove_tree
from ..documents import digest_of, file_sha256, read_record, stays_inside, write_document
from ..engine_facts import LibraryOrigin
from ..errors import InputError
from ..findings import Finding
from ..planning.plan import Plan
from .sharing import FileState, Unpacked, are_unchanged, libraries_of
from .source_archive import cached_source
from .workspace import Workspace

_FORMAT = 1


@dataclass(frozen=True)
class _WheelRecord:
    wheel: str
    sha256: str
    origin: str
    runtime_bytes: dict[str, int]
    runtime_states: dict[str, FileState] = field(
        default_factory=dict
    )  # environments have links to those files


@dataclass(frozen=True)
class PendingPairing:
    """Says that the libraries have yet to be compared with the binding, because they could not be loaded."""

    commit: str | None  # of llama.cpp, for which the binding was written


@dataclass(frozen=True)
class Wheel:
    """An engine that a source has produced, with what must be installed beside it."""

    path: Path  # the wheel, or the folder of `unpacked`
    sha256: str  # of that file, or of the list of that folder's files
    origin: str  # "source", or the index or file that it came from
    runtime: dict[str, Path]  # libraries that go beside the engine, by name
    _: KW_ONLY
    notes: tuple[Finding, ...] = ()  # to report if it is installed
    libraries: LibraryOrigin | None = None
    pending_pairing: PendingPairing | None = None
    wheelhouse: str | None = None
    unpacked: Unpacked | None = None  # all the files of one that was put together here, and never packed
    # Gives a folder with the cudart and cuBLAS that it was built with, for a machine that has none.
    fetch_cuda_runtime: Callable[[], Path] | None = None

    def write_files(self, folder: Path, workspace: Workspace) -> None:
        """Puts its files in the folder as it holds them. The large libraries are links, not to be changed."""
        if self.unpacked:
            self.unpacked.share_with(folder)
            return
        with zipfile.ZipFile(self.path) as archive, libraries_of(self.path, self.sha256, workspace) as large:
            others = [member for member in archive.infolist() if member.filename not in large.sha256s]
            archive.extractall(folder, others)  # it drops leading slashes and every ".."
            large.share_with(folder)


def source_build_key(plan: Plan, cache: Cache) -> str | None:
    """The name of a build's cache entry. None for an unlisted release whose source is not cached yet."""
    if plan.release.version in recipes.releases().archives:
        return _key(plan, plan.fingerprint)
    source = cached_source(plan.release.version, cache)
    return _key(plan, digest_of([plan.fingerprint, source.sha256])) if source else None


def prebuilt_key(plan: Plan, origin: str, platform: str) -> str:
    """The name of the cache entry for the wheel that `origin` gave for this plan."""
    return _key(plan, digest_of([origin, platform]))


def _key(plan: Plan, digest: str) -> str:
    return f"{plan.release.version}-{plan.backend}-{digest[:16]}"


def cached_wheel(key: str | None, cache: Cache) -> Wheel | None:
    """The wheel in that cache entry. A damaged entry counts as absent, and the next build replaces it."""
    if key is None:
        return None
    folder = cache.path("wheels", key)
    try:
        record = read_record(folder / "entry.json", "wheel", _FORMAT, _WheelRecord)
        wheel = folder / Path(record.wheel).name
        runtime = {name: folder / "runtime" / name for name in record.runtime_bytes if stays_inside(name)}
        whole = {name: path.stat().st_size for name, path in runtime.items()} == record.runtime_bytes
        whole = whole and are_unchanged(record.runtime_states, folder / "runtime")
        if not whole or file_sha256(wheel) != record.sha256:
            return None
    except (InputError, OSError):
        return None
    return Wheel(wheel, record.sha256, record.origin, runtime)


def store_wheel(folder: Path, wheel: Path, origin: str, runtime: dict[str, Path]) -> Wheel:
    """Moves a wheel into a cache entry. The record is written last, so an entry that has one is complete."""
    remove_tree(folder)
    (folder / "runtime").mkdir(parents=True)
    stored = Path(shutil.move(wheel, folder / wheel.name))
    for name, path in runtime.items():
        link_or_copy(path, folder / "runtime" / name)
    record = _WheelRecord(
        wheel.name,
        file_sha256(stored),
        origin,
        {name: library.stat().st_size for name, library in runtime.items()},
        {name: FileState.of(folder / "runtime" / name) for name in runtime},
    )
    write_document(folder / "entry.json", "wheel", _FORMAT, record)
    return Wheel(stored, record.sha256, origin, {name: folder / "runtime" / name for name in runtime})
