"""What the latest log of another program, such as Ollama or llama-server, says about where a model ran."""

import io
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from .. import shells
from ..engine_facts import Engine
from ..engines.loaded import running_engines, with_processes
from ..engines.places import layouts
from ..errors import InputError
from ..evidence.logs.known import KnownRun
from ..findings import OFFLOADED, Verdict, finding, has_error
from ..machine import processes
from ..machine.gpus import integrated_gpus
from ..planning.subject import Subject
from .chain import Link

if TYPE_CHECKING:
    from ..evidence.logs.explanation import Explanation

_LOG_END_BYTES = 8 << 20
_JOURNAL_TIMEOUT_S = 5
_LOAD_A_MODEL = "Load a model in it, then run this again, or let llama-doctor explain read its output."


@dataclass(frozen=True)
class _ProgramOutput:
    title: str
    data: bytes
    path: Path | None = None  # None for a service's journal


def link_from_latest_log(engine: Engine, subject: Subject, *, has_fault_now: bool) -> Link:
    """The verdict of the engine's latest log, unless there is none or it no longer holds."""
    if engine.withheld and engine.is_startable:
        return _unproven(f"{engine.title} was judged by its files alone.", subject, remedy=None)
    not_run = f"{engine.title} was not run, and"
    log = _latest_log(engine)
    if log is None:
        return _unproven(f"{not_run} no log of it was found.", subject)
    explained = _explained(log, subject)
    if explained is None or (explained.verdict == "unknown" and not has_error(explained.findings)):
        return _unproven(f"{not_run} {log.title} shows no model being loaded.", subject)
    if reason := _why_outdated(log, explained.verdict, subject, has_fault_now=has_fault_now):
        return _unproven(f"{not_run} {log.title} says nothing of now: {reason}.", subject)
    findings = explained.findings
    if explained.verdict == "cpu" and not subject.expects_gpu:
        findings = ()
    return Link("Log", findings, summary=log.title, verdict=explained.verdict)


def _unproven(message: str, subject: Subject, *, remedy: str | None = _LOAD_A_MODEL) -> Link:
    note = finding("proof-skipped", message, remedy=remedy)
    if remedy is None:  # the usual one is for a profile
        note = replace(note, fix=None)
    if subject.policy.required:
        note = note.at("error")
    return Link("Log", [note])


def _why_outdated(
    log: _ProgramOutput, verdict: Verdict, subject: Subject, *, has_fault_now: bool
) -> str | None:
    if log.path and os.path.getmtime(log.path) < psutil.boot_time():
        return "the machine has been started again since"
    if verdict not in OFFLOADED:
        return None
    if has_fault_now:
        return "it shows a GPU, which the checks above find unusable"
    if not (subject.gpus or integrated_gpus(subject.machine) or subject.has_other_backends):
        return "it shows a GPU, and this machine has none"
    return None


def link_from_running_copy(engine: Engine, subject: Subject) -> Link | None:
    """Says so if the log of the copy that the user started shows a model that is not all on the GPU."""
    log = _latest_log(engine)
    if log is None:
        return None
    explained = _explained(log, subject)
    if explained is None or explained.verdict not in ("cpu", "partial"):
        return None
    code, place = "gpu-not-used", "on the CPU"
    if explained.verdict == "partial":
        code, place = "partial-offload", "only partly on the GPU"
    found = finding(
        code,
        f"{engine.title} can use the GPU, but the log of the copy that is running shows its model {place}.",
        severity="warning",
        remedy="Check the options and variables that it was started with. This says what the log shows:",
        commands=[shells.command(["llama-doctor", "explain", str(log.path)], subject.machine.system.shell)],
    )
    if subject.policy.required:
        found = found.at("error")
    return Link("Log", [found], summary=log.title)


def _explained(log: _ProgramOutput, subject: Subject) -> "Explanation | None":
    from ..evidence.logs.explanation import explain_stream

    assert subject.engine is not None
    known = KnownRun.of(subject, subject.engine.application)
    with suppress(InputError):
        return explain_stream(io.BytesIO(log.data), policy=subject.policy, known=known)
    return None


def _latest_log(engine: Engine) -> _ProgramOutput | None:
    logs = with_processes(engine, running_engines()).logs
    written = [(os.path.getmtime(path), Path(path)) for path in logs if os.path.isfile(path)]
    if written:
        time, path = max(written)
        with suppress(OSError):
            title = f"{path}, last written {datetime.fromtimestamp(time):%Y-%m-%d %H:%M}"
            return _ProgramOutput(title, _end_of(path), path)
    if engine.kind == "ollama" and os.path.exists(layouts().ollama.service):
        command = ["journalctl", "--boot", "--unit=ollama", "--no-pager", "--output=cat", "--lines=5000"]
        done = processes.run(command, timeout_s=_JOURNAL_TIMEOUT_S)
        if done.status == 0:
            return _ProgramOutput("the journal of its service", done.output.encode())
    return None


def _end_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - _LOG_END_BYTES))
        return stream.read(_LOG_END_BYTES)
