"""The record of what setup installed, and which files are unchanged since. Only those may be deleted."""

import base64
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..cache import files_under, is_bytecode
from ..documents import digest_of, file_sha256, read_record, write_document
from ..engine_facts import LibraryOrigin
from ..errors import InputError
from ..facts import ENGINE, Backend
from .site_packages import (
    PACKAGE,
    Layout,
    is_library,
    is_llamas_library,
    name_and_version,
    record_rows,
    recorded_files,
)

INSTALLER = b"llama-doctor\n"

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What setup installed in an environment, and where that came from."""

    installed_at: str
    engine_version: str
    backend: Backend
    gpu_declined: bool
    origin: str
    plan_fingerprint: str
    wheel_sha256: str
    record_sha256: str
    cmake_args: tuple[str, ...] = ()
    run_environment: dict[str, str] = field(default_factory=dict)
    libraries_sha256: str = ""
    wheelhouse: str | None = None
    proved_on: tuple[str, ...] = ()  # NVIDIA's cards, whose driver alone tells a process's memory
    proof_memory_bytes: int | None = None  # on each device: nearly all of it is the backend's own
    libraries: LibraryOrigin | None = None
    declined_gpus: tuple[str, ...] = ()  # by name; an older receipt has gpu_declined alone
    files: tuple[tuple[str, str, str], ...] = ()  # RECORD's rows, which another tool may overwrite


def receipt_path(layout: Layout) -> Path:
    return layout.state / "receipt.json"


def write_receipt(path: Path, receipt: Receipt) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_document(path, "receipt", FORMAT, receipt)


def add_proof_memory(path: Path, cards: tuple[str, ...], memory_bytes: int | None) -> None:
    """Notes in a staged receipt what the proof's process held on each device, where the driver told."""
    if memory_bytes:
        receipt = read_record(path, "receipt", FORMAT, Receipt)
        write_receipt(path, replace(receipt, proved_on=cards, proof_memory_bytes=memory_bytes))


def read_receipt(layout: Layout) -> Receipt | None:
    """The environment's receipt, or None if it is missing or damaged. One from a later release raises."""
    return receipt_at(receipt_path(layout))


def receipt_at(path: Path) -> Receipt | None:
    try:
        return read_record(path, "receipt", FORMAT, Receipt)
    except InputError as error:
        if error.findings[0].code == "format-too-new":
            raise
        return None


def engine_libraries(site_packages: Path) -> list[Path]:
    """The engine's own libraries, without the vendors' runtimes, which can be hundreds of megabytes."""
    paths = [path for pattern in ("*llama*", "*ggml*") for path in (site_packages / PACKAGE).rglob(pattern)]
    return [path for path in paths if is_library(path.name) and path.is_file()]


def libraries_digest(site_packages: Path, known: dict[Path, str] | None = None) -> str:
    """`known` has hashes that need not be taken again."""
    known = known or {}
    return digest_of(
        {path.name: known.get(path) or file_sha256(path) for path in engine_libraries(site_packages)}
    )


def describes_installed(receipt: Receipt, layout: Layout) -> bool:
    """Whether the installed engine is the receipt's, and not one that another tool has put there."""
    records = [folder / "RECORD" for folder in layout.engine_metadata()]
    if len(records) != 1 or not records[0].is_file():
        return False
    # Another installer that puts the same libraries back, from a pinned wheel, writes another RECORD.
    same_record = file_sha256(records[0]) == receipt.record_sha256
    return same_record or receipt.libraries_sha256 == libraries_digest(layout.site_packages)


def is_intact(receipt: Receipt, layout: Layout) -> bool:
    """Whether the receipt describes the installed engine, and each file has its recorded size and hash."""
    if not describes_installed(receipt, layout):
        return False
    (metadata,) = layout.engine_metadata()
    return all(
        is_as_recorded(metadata.parent / name, digest, size) for name, digest, size in record_rows(metadata)
    )


def is_as_recorded(path: Path, digest: str, size: str) -> bool:
    """Compares a file with its row of RECORD, which may leave out the digest and the size."""
    if not path.is_file() or (size and str(path.stat().st_size) != size):
        return False
    return not digest or base64.urlsafe_b64decode(digest.partition("=")[2] + "==").hex() == file_sha256(path)


def installed_by_setup(metadata: Path, receipt: Receipt | None = None) -> bool:
    """Whether setup installed this distribution.

    A tool that unpacks over our install may leave our INSTALLER file, but its RECORD does not list it.
    """
    marker = metadata / "INSTALLER"
    if marker not in recorded_files(metadata) or not marker.is_file() or marker.read_bytes() != INSTALLER:
        return False
    is_engine = name_and_version(metadata)[0] == ENGINE
    return not (is_engine and receipt) or receipt.record_sha256 == file_sha256(metadata / "RECORD")


def unchanged_files(metadata: Path, receipt: Receipt | None = None) -> set[Path]:
    """The files of one distribution that are still as setup wrote them."""
    if not installed_by_setup(metadata, receipt):
        return set()
    return _as_listed(record_rows(metadata), metadata.parent, metadata / "RECORD")


def _as_listed(rows: Iterable[Sequence[str]], site_packages: Path, listing: Path) -> set[Path]:
    """The files that still match their rows. Vendors' runtimes have no hash, and go by size and date."""
    listed_ns, found = listing.stat().st_mtime_ns, set()
    for name, digest, size in rows:
        path = Path(os.path.normpath(site_packages / name))
        with suppress(OSError, ValueError):
            if is_as_recorded(path, digest, size) and (digest or path.stat().st_mtime_ns <= listed_ns):
                found.add(path)
    return found


def others_files(mirror: Path, layout: Layout) -> list[Path]:
    """The files that setup did not write, or that were changed, in a folder laid out like the environment."""
    receipt_file, receipt = mirror / layout.relative(receipt_path(layout)), None
    with suppress(InputError):
        receipt = receipt_at(receipt_file)
    ours = {receipt_file}
    for metadata in (mirror / layout.relative(layout.site_packages)).glob("*.dist-info"):
        ours |= unchanged_files(metadata, receipt)
    return [path for path in files_under(mirror) if path not in ours and not is_bytecode(path)]


def leftovers(layout: Layout) -> list[Path]:
    """Our files that lie under another tool's engine, with libllama last. Empty without our libllama.

    conda removes only the files of its own package, which has no llama_cpp/lib, and its binding loads
    whatever it finds there.
    """
    receipt = read_receipt(layout)
    theirs = [folder for folder in layout.engine_metadata() if not installed_by_setup(folder, receipt)]
    claimed = {path for folder in theirs for path in recorded_files(folder)}
    libraries = [path for path in engine_libraries(layout.site_packages) if path not in claimed]
    if receipt is None or not libraries or layout.site_packages / PACKAGE / "__init__.py" not in claimed:
        return []
    # Our RECORD is gone if the other tool installed the same release, and an older receipt has no copy.
    ours = _as_listed(receipt.files, layout.site_packages, receipt_path(layout))
    for folder in layout.engine_metadata():
        ours |= unchanged_files(folder, receipt)
    if not ours and receipt.libraries_sha256 == libraries_digest(layout.site_packages):
        ours = set(libraries)
    # Not through a link, and nothing outside the environment, whatever a listing says.
    present = {
        path
        for top in (layout.site_packages / PACKAGE, *set(layout.engine_metadata()) - set(theirs))
        for path in files_under(top)
    }
    left = sorted(ours & present - claimed, key=lambda path: (is_llamas_library(path.name), path))
    return left if left and is_llamas_library(left[-1].name) else []
