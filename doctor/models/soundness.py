"""Whether a model's path and files are sound, and whether the engine would load them.

A broken download can leave ranges of zeros behind a sound header. Only samples of the weights are read, so
the time does not grow with the model, and a small gap can go unnoticed.
"""

import os
import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..engine_facts import Engine
from ..errors import DoctorError
from ..facts import Machine, System, Target
from ..findings import Finding, Severity, finding, has_error
from ..planning.subject import Subject
from ..wording import listed
from .gguf import Header, read_metadata
from .gguf_model import Model, read_model
from .network import Network, describe

if TYPE_CHECKING:
    from .acceptance import Recipient

_DRIVE = re.compile(r"([A-Za-z]):[\\/]?(.*)", re.DOTALL)
_WSL_SHARE = re.compile(r"[\\/]{1,2}wsl(?:\$|\.localhost)[\\/][^\\/]+(.*)", re.DOTALL | re.IGNORECASE)


def wrong_path(path: Path, system: System | None) -> Finding:
    if os.path.isdir(path):
        models = sorted(file.name for file in path.glob("*.gguf"))
        if models:
            return finding("model-path-wrong", f"{path} is a folder.", evidence=listed(models))
        return finding("model-path-wrong", f"{path} is a folder without a GGUF or safetensors file.")
    if os.path.exists(path):
        return finding("model-path-wrong", f"{path} is not a regular file.")
    if os.path.islink(path):
        return finding("model-path-wrong", f"{path} is a link to {os.readlink(path)}, which does not exist.")
    text = str(path)
    if text.startswith("~"):
        remedy = "Give the full path, or pass it through os.path.expanduser."
        return finding(
            "model-path-wrong", f"{path} does not exist: the engine does not expand ~.", remedy=remedy
        )
    if os.name != "nt" and (native := _under_wsl(text)):
        if system and not system.wsl:
            return finding("model-path-wrong", f"{path} is a Windows path, and this is not Windows.")
        remedy = f"Under WSL, use {native}."
        if not re.search(r"[\\/]", text):
            remedy = f"The shell has removed its backslashes. Under WSL, the drive is {native[:6]}."
        return finding(
            "model-path-wrong", f"{path} is a Windows path, which Linux cannot open.", remedy=remedy
        )
    return finding("model-path-wrong", f"The model {path} does not exist.")


def _under_wsl(text: str) -> str | None:
    if drive := _DRIVE.fullmatch(text):
        return f"/mnt/{drive[1].lower()}/" + drive[2].replace("\\", "/")
    if share := _WSL_SHARE.fullmatch(text):
        return share[1].replace("\\", "/")
    return None


SAMPLES = 128  # over all shards
SAMPLE_BYTES = 16 << 10
# Unused tokens have rows of zeros, and some converters write biases that are all zeros.
_MAY_BE_ZERO = re.compile(r"embd|^output\.|\.bias$")


class _Sample(NamedTuple):
    header: Header
    offset: int
    tensor: str
    is_zero: bool

    @property
    def is_suspect(self) -> bool:
        return self.is_zero and not _MAY_BE_ZERO.search(self.tensor)


def download_findings(model: Model) -> list[Finding]:
    """Looks for surplus bytes and for ranges of zeros in the model's files. Raises OSError."""
    shards = [(header, _data_end(header, model)) for header in model.headers if header.tensors]
    findings = [_surplus(header, end) for header, end in shards]
    count = max(2, SAMPLES // max(1, len(shards)))
    samples = [sample for header, end in shards for sample in _samples(header, end, count)]
    return list(filter(None, [*findings, _unwritten(samples)]))


def _data_end(header: Header, model: Model) -> int:
    last = header.tensors[-1]
    return header.data_start + last.offset + model.weights[last.name].size_bytes


def _surplus(header: Header, end: int) -> Finding | None:
    padded_end = end + -end % header.alignment
    if header.file_bytes <= padded_end:
        return None
    sizes = (
        f"{header.path.name} is too long: it has {header.file_bytes:,} bytes, and its tensors end at {end:,}"
    )
    for length in (padded_end, end):
        restart = header.file_bytes - length
        if restart < end and _starts_again(header, restart):
            message = (
                f"{sizes}. It starts again at byte {restart:,}, as when a download is appended to another."
            )
            return finding("model-damaged", message, remedy="Delete it and download it again.")
    remedy = "Compare its checksum with the publisher's, and download it again if they differ."
    return finding("model-damaged", f"{sizes}.", remedy=remedy, severity="warning")


def _starts_again(header: Header, offset: int) -> bool:
    with header.path.open("rb") as stream:
        start = stream.read(64)
        stream.seek(offset)
        return stream.read(len(start)) == start


def _samples(header: Header, end: int, count: int) -> list[_Sample]:
    """Reads evenly spaced samples, from the first weights to the last."""
    span = end - header.data_start - SAMPLE_BYTES
    if span < SAMPLE_BYTES:
        return []
    count = min(count, span // SAMPLE_BYTES + 1)
    starts = [tensor.offset for tensor in header.tensors]
    samples = []
    with header.path.open("rb", buffering=0) as stream:
        for index in range(count):
            offset = span * index // (count - 1)
            stream.seek(header.data_start + offset)
            is_zero = stream.read(SAMPLE_BYTES) == bytes(SAMPLE_BYTES)
            tensor = header.tensors[bisect_right(starts, offset) - 1]
            samples.append(_Sample(header, header.data_start + offset, tensor.name, is_zero))
    return samples


def _unwritten(samples: list[_Sample]) -> Finding | None:
    suspects = [sample for sample in samples if sample.is_suspect]
    if not suspects:
        return None
    first = suspects[0]
    zeros = sum(sample.is_zero for sample in samples)
    if zeros == len(samples) and _takes_no_disk(first.header):
        return None  # made on purpose, to try sizes: a download writes weights right behind the header
    message = (
        f"{first.header.path.name} has zeros in place of weights, as an unfinished download does: "
        f"{zeros} of {len(samples)} samples, the first at byte {first.offset:,}."
    )
    # A model can have a few dead rows, but not two samples in a row.
    has_gap = any(sample.is_suspect and following.is_suspect for sample, following in pairwise(samples))
    severity: Severity = "error" if has_gap and zeros < len(samples) else "warning"
    remedy = "Let the download finish, or compare the file's checksum with the publisher's."
    return finding("model-incomplete", message, remedy=remedy).at(severity)


def _takes_no_disk(header: Header) -> bool:
    blocks = getattr(header.path.stat(), "st_blocks", None)  # Windows does not tell
    return blocks is not None and blocks * 512 < (header.data_start + header.file_bytes) // 2


@dataclass(frozen=True)
class Examination:
    findings: tuple[Finding, ...]
    network: Network | None = None  # None when the header is unsound, or the engine has refused the model
    unchecked: str | None = None  # a sentence on what could still stop a model that has passed


def check_file(path: Path) -> list[Finding]:
    """A model's faults, judged from its header and samples of its weights. No engine is asked."""
    return list(examine(path, None, None).findings)


def examine(path: Path, system: System | None, target: Target | None) -> Examination:
    """Checks a GGUF file or a checkpoint, and asks the target's engine. A fault is a finding."""
    from ..engines.forks import installed_fork
    from .acceptance import Recipient

    if not (system and target and target.exists):
        return _examine(path, system, Recipient())
    machine = Machine(system, target=target)
    engine = Recipient(version=target.engine_version, fork=installed_fork(machine), python=target.python)
    return with_fixes(_examine(path, system, engine), Subject(machine, None))


def examine_for(path: Path, subject: Subject, *, ask_engine: bool) -> Examination:
    """The same for an engine that has been inspected. If it may not be asked, its release decides."""
    engine = recipient_of(subject)
    if ask_engine and subject.machine.target:
        engine = replace(engine, python=subject.machine.target.python)
    return with_fixes(_examine(path, subject.machine.system, engine), subject)


def recipient_of(subject: Subject) -> "Recipient":
    from .acceptance import Recipient

    target, engine = subject.machine.target, subject.engine or Engine()
    if target is None or not target.exists:
        return Recipient()
    return Recipient(
        version=target.engine_version,
        fork=engine.fork,
        other_libraries=bool(engine.override or engine.foreign_libraries or engine.shadow),
        allowed=subject.project.allowed_releases,
    )


def with_fixes(examined: Examination, subject: Subject) -> Examination:
    """The same, with setup's commands aimed at the subject's environment."""
    if not any(found.fix and found.fix.commands for found in examined.findings):
        return examined
    from ..evidence.setup_fixes import with_fix

    return replace(examined, findings=tuple(with_fix(found, subject) for found in examined.findings))


def _examine(path: Path, system: System | None, engine: "Recipient") -> Examination:
    from .checkpoint import block_findings, identify, is_checkpoint, read_checkpoint

    try:
        if (os.path.isfile(path) or os.path.isdir(path)) and is_checkpoint(path):
            checkpoint = read_checkpoint(path)
            shell = system.shell if system else "bash"
            kind = identify(checkpoint, str(path), shell)
            return Examination((kind, *block_findings(checkpoint)))
        if not os.path.isfile(path):
            return Examination((wrong_path(path, system),))
        return _examine_model(_read(path), engine)
    except DoctorError as error:
        return Examination(error.findings)
    except OSError as error:
        message = f"Cannot read {error.filename or path}: {error.strerror}."
        return Examination((finding("input-unreadable", message),))


def _read(path: Path) -> Model:
    from .needs import other_kind

    try:
        return read_model(path)
    except DoctorError as error:
        # Other programs' files need not keep llama.cpp's limits, such as that on a tensor's name.
        if error.findings[0].code == "model-damaged" and (
            other := other_kind(path.name, read_metadata(path))
        ):
            raise DoctorError(other) from None
        raise


def _examine_model(model: Model, engine: "Recipient") -> Examination:
    from .acceptance import acceptance
    from .needs import not_a_model

    if companion := not_a_model(model):
        return Examination((companion,))
    findings, unchecked = acceptance(model, engine)
    if model.text("tokenizer.ggml.model") == "gpt2" and not model.text("tokenizer.ggml.pre"):
        findings.append(finding("model-tokenizer-outdated", f"{model.path.name} names no pre-tokenizer."))
    if not has_error(findings):
        network = describe(model)
        return Examination((*download_findings(model), *findings), network, unchecked)
    if engine.python is None and findings[0].code == "model-newer-than-runtime":
        with suppress(DoctorError):  # Whoever plans for another machine wants its figures too.
            return Examination(tuple(findings), describe(model), unchecked)
    return Examination(tuple(findings))
