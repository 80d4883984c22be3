"""Naming what stopped a generation, with who holds the GPU's memory and what conda's old libraries need."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ... import shells
from ...cache import noexec_mount
from ...facts import Machine, NvidiaCard
from ...findings import Finding, finding
from ...machine.observing import live_host
from ...machine.system import probe_shell
from ...wording import shown
from ..logs.known import BINDING, KnownRun
from .generation import Observation, ProofJob

if TYPE_CHECKING:
    from ..logs.failure_cause import LoggedFailure

# glibc's elf/dl-version.c. Its quotes differ with the language.
_LACKS_VERSION = re.compile(
    r"(?m)(?:^|: |['\"])(/(?:(?!: ).)*?/(lib(?:stdc\+\+|gomp)\.so\.\d)): version .([A-Z]+_[\d.]+). not found"
)
_PACKAGES = {"libstdc++.so.6": "libstdcxx", "libgomp.so.1": "libgomp"}


class _CondaPackage(msgspec.Struct):
    name: str
    version: str
    channel: str = ""
    files: list[str] = []


def condas_outdated_runtime(error: str) -> Finding | None:
    """The finding, if the loader's message names such a copy. No other engine would fare better."""
    found = _LACKS_VERSION.search(error)
    if found is None:
        return None
    file, name = Path(os.path.realpath(found[1])), found[2]
    prefix = file.parent.parent
    record = _record_of(file, _PACKAGES.get(name, name))
    if record is None:
        return None
    words = [_manager(prefix), "install", "--prefix", str(prefix)]
    if "conda-forge" in record.channel:
        words += ["--channel", "conda-forge"]
    # `update` would keep to the limit under which the old one was installed.
    words.append(f"{record.name}>{record.version}")
    return finding(
        "gcc-runtime-conflict",
        f"conda's {name}, from {record.name} {record.version}, was loaded first, and it lacks {found[3]}.",
        remedy=f"Update {record.name} in that environment.",
        commands=[shells.command(words, probe_shell(live_host()))],
    )


def _record_of(file: Path, package: str) -> _CondaPackage | None:
    """The package that owns the file itself. libstdcxx and libstdcxx-ng both claim the link to it."""
    for path in file.parent.parent.glob(f"conda-meta/{package}*.json"):
        with suppress(OSError, msgspec.MsgspecError):
            record = msgspec.json.decode(path.read_bytes(), type=_CondaPackage)
            if f"lib/{file.name}" in record.files:
                return record
    return None


def _manager(prefix: Path) -> str:
    """The tool that last changed the environment, by the name that a shell knows it by."""
    with suppress(OSError):
        history = (prefix / "conda-meta/history").read_text(errors="replace")
        if tools := re.findall(
            r"(?m)^# cmd: .*?\b(micromamba|mamba|conda)(?:\.exe|/__main__\.py)? ", history
        ):
            return str(tools[-1])
    return "conda"


# A desktop and a browser stay under one of these.
_MUCH_BYTES, _MUCH_SHARE = 1 << 30, 0.25
_MOST_NAMED = 5


@dataclass(frozen=True)
class _Process:
    pid: int
    name: str | None
    memory_bytes: int | None  # Windows and WSL do not tell


def memory_taken(machine: Machine) -> list[Finding]:
    """A finding for each card of this machine, as it was just probed, of which much is in use."""
    cards = machine.nvidia.cards
    crowded = [index for index, card in enumerate(cards) if _is_crowded(card)]
    if not crowded:
        return []
    reply = live_host().query("nvml_processes")
    if reply.data is None:
        return [_taken(cards[index], [f"The query for its processes {reply.failure}."]) for index in crowded]
    processes = dict(enumerate(msgspec.convert(reply.data.get("cards", []), list[list[_Process]])))
    return [_taken(cards[index], _holders(processes.get(index, []))) for index in crowded]


def with_memory_taken(findings: Sequence[Finding], machine: Machine) -> list[Finding]:
    """Adds who holds the memory. This is for the test model, which fails to fit only on a full card."""
    result: list[Finding] = []
    for found in findings:
        if not found.has("out-of-device-memory") or found.fix is None:
            result.append(found)
            continue
        result += [cause.at(found.severity) for cause in memory_taken(machine)]
        remedy = "The test model takes 3 MB, so the GPU was full before. Close what uses it, and try again."
        result.append(replace(found, fix=replace(found.fix, text=remedy)))
    return result


def _used_bytes(card: NvidiaCard) -> int:
    if card.vram_total_bytes is None or card.vram_free_bytes is None:
        return 0
    return card.vram_total_bytes - card.vram_free_bytes


def _is_crowded(card: NvidiaCard) -> bool:
    much = max(_MUCH_BYTES, _MUCH_SHARE * (card.vram_total_bytes or 0))
    return not card.hidden and _used_bytes(card) > much


def _taken(card: NvidiaCard, evidence: list[str]) -> Finding:
    total_mib = (card.vram_total_bytes or 0) >> 20
    message = f"{_used_bytes(card) >> 20:,} of the {total_mib:,} MiB of the {card.name} are already in use."
    return finding("gpu-memory-taken", message, evidence=evidence)


def _holders(processes: list[_Process]) -> list[str]:
    largest = sorted(processes, key=lambda process: -(process.memory_bytes or 0))[:_MOST_NAMED]
    return [_described(process) for process in largest] or ["The driver names no process."]


def _described(process: _Process) -> str:
    who = f"Process {process.pid}"
    if process.pid == os.getpid():
        who = "This process"
    elif process.name:
        who = f"{' '.join(map(shown, process.name.split()))} (process {process.pid})"
    if process.memory_bytes is None:
        return f"{who} uses the card; the driver does not say how much."
    return f"{who} holds {process.memory_bytes >> 20:,} MiB."


_STAGES = {
    "import": "while importing llama_cpp",
    "start": "while starting its backends",
    "load": "while loading the model",
    "generate": "while generating",
    "compare": "during the CPU run",
    "neighbour": "while the other package ran",
}
_COMPLAINT = re.compile(
    r"(?i)what\(\):|error|failed|unable|cannot|assert|invalid|unknown model|no devices|not supported"
)
# glibc's words when mmap refuses a library.
_UNMAPPED = re.compile(r": (/[^:]+): failed to map segment from shared object")


def complaints(log: str) -> list[str]:
    """The engine's lines that speak of trouble, without its dump of the model's metadata."""
    lines = [line.strip()[:300] for line in log.splitlines() if _COMPLAINT.search(line)]
    noise = re.compile(r"- kv +\d+:|cannot be used with preferred buffer|print_info|print_meta")
    return list(dict.fromkeys(line for line in lines if not noise.search(line)))[:5]


def failure_of(seen: Observation, job: ProofJob, known: KnownRun | None = None) -> Finding | None:
    """What stopped the generation, or None if it ran to its end. Only `watch` gives `known`."""
    if seen.stage == "done":
        return None
    if outside := _not_the_engines(seen, job):
        return outside
    when = f" {_STAGES[seen.stage]}" if seen.stage in _STAGES else ""  # a program reports no stage
    evidence = complaints(seen.log.partition("Traceback (most recent call last)")[0])
    if seen.timed_out:
        return finding(
            "engine-hung", f"The engine did not finish in {job.timeout_s:g} s{when}.", evidence=evidence
        )
    what = f"crashed ({seen.crash or 'no report'}){when}"
    if seen.error:
        what = f"failed{when}: {seen.error}"
    code = "model-load-failed" if seen.stage == "load" and seen.error else "engine-crashed"
    found = finding(code, f"The engine {what.rstrip('.')}.", evidence=evidence)
    logged = _cause_in_log(seen, known or _known_of_proof(seen, job))
    if logged is None:
        return found
    cause = logged.finding
    if cause.code == "wrong-python-environment":
        return finding(cause.code, f"{job.python} has no llama_cpp.", evidence=evidence)
    if logged.is_decided:
        return replace(cause, message=f"{found.message} {cause.message}", evidence=found.evidence)
    # The next steps are about the user's own model and settings, and a proof has chosen its own.
    if known:
        return replace(found, fix=cause.fix)
    return found


def _known_of_proof(seen: Observation, job: ProofJob) -> KnownRun:
    if seen.stage not in _STAGES:
        return KnownRun(observed=True, application="llama-server")
    python = job.python or None
    return KnownRun(observed=True, application=BINDING, python=python, release=seen.version)


def _not_the_engines(seen: Observation, job: ProofJob) -> Finding | None:
    """A failure that any other build of the engine would meet too."""
    how = seen.error or seen.crash or "no report"
    if seen.timed_out:
        how = f"no answer in {job.timeout_s:g} s"
    if (unmapped := _UNMAPPED.search(how)) and (mount := noexec_mount(Path(unmapped[1]))):
        return mount
    if outdated := condas_outdated_runtime(f"{how}\n{seen.log}"):
        return outdated
    if seen.crash == "SIGKILL" and not seen.timed_out:
        when = _STAGES.get(seen.stage, "as it started")
        return finding("engine-killed", f"Something outside the engine killed it {when}.")
    if seen.stage == "launch":
        last_lines = [line.strip()[:300] for line in seen.log.splitlines() if line.strip()][-4:]
        message = f"llama-doctor's test did not start under {job.python} ({how})."
        return finding("proof-not-started", message, evidence=last_lines)
    if seen.stage != "import" or not seen.dependency:
        return None
    if how == f"ModuleNotFoundError: No module named '{seen.dependency}'":
        message = f"llama_cpp needs {seen.dependency}, which {job.python} does not have."
        return finding("dependency-missing", message)
    lines = [line.strip()[:300] for line in how.splitlines() if line.strip()]
    message = f"llama_cpp needs {seen.dependency}, which fails to import under {job.python}."
    from ..logs.fixes import Situation, fix_text
    from ..logs.rules import applications

    situation = Situation(applications()[BINDING], values={"module": seen.dependency})
    remedy = fix_text("dependency-broken", situation)
    evidence = [*lines[:1], *lines[1:][-2:]]  # numpy's message is a page long, and ends with the cause
    return finding("dependency-broken", message, evidence=evidence, remedy=remedy)


def _cause_in_log(seen: Observation, known: KnownRun) -> "LoggedFailure | None":
    from ..logs.failure_cause import cause_of_failure

    lines = [seen.log, seen.error or ""]
    if seen.crash and not seen.error:
        lines.append(f"{seen.crash}: the process ended")
    return cause_of_failure("\n".join(lines), known)
