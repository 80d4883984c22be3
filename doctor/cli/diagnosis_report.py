"""A diagnosis as text, for `diagnose` and `watch`, and as Markdown for a bug report."""

from dataclasses import replace
from typing import TypeVar

import msgspec

from .. import __version__
from ..diagnosis.chain import Link
from ..diagnosis.diagnose import Diagnosis
from ..documents import to_plain
from ..evidence.proof.judgement import Proof
from ..facts import ENGINE
from ..findings import by_severity
from ..machine import invocation
from ..machine.profiles import VOCABULARY
from ..machine.redaction import Redactor
from ..planning.subject import Subject
from ..text_report import fenced, finding_lines, wrapped
from .detect_command import describe_driver, describe_gpus, machine_lines
from .inspect_command import binary_lines
from .verify_command import headline, layer_count

_MARKS = {"error": "FAIL", "warning": "warn", "info": "ok"}


def verdict_line(diagnosis: Diagnosis) -> str:
    """The answer, for someone who has never heard of a layer."""
    verdict, proof = diagnosis.verdict, diagnosis.proof
    if verdict == "cpu":
        answer = f"models run on the CPU. {_why_no_gpu(diagnosis)}"
    elif verdict == "failed":
        answer = _failure(diagnosis)
    elif verdict == "unknown" or (proof and proof.matmuls_total):
        answer = headline(verdict, proof or Proof())
    else:
        place = "on the GPU" if verdict == "gpu" else "only partly on the GPU"
        answer = f"going by the program's log, the model ran {place}"
    return f"Verdict: {verdict} - {answer}."


def _why_no_gpu(diagnosis: Diagnosis) -> str:
    subject = diagnosis.subject
    if not subject.gpus:
        return "There is no usable GPU"
    if subject.expects_gpu:
        return f"The {subject.gpus[0].name} is idle"
    return "You chose that"


def _failure(diagnosis: Diagnosis) -> str:
    errors = [found for found in diagnosis.findings if found.severity == "error"]
    codes = {found.code for found in errors}
    if "python-not-found" in codes:
        return "there is no Python environment to examine"
    if "wrong-python-environment" in codes:
        return f"this Python does not have {ENGINE}, the engine that runs the models"
    if _clashes(diagnosis):
        return "the engine runs by itself, but fails beside another package of this environment"
    if any(found.has("stops-import") or found.has("not-loading") for found in errors):
        return "the engine that runs the models is installed, but does not start"
    if "wrong-output" in codes:
        return "the engine runs, but its results are wrong"
    if any(link.name == "Model" and link.severity == "error" for link in diagnosis.links):
        return "this model cannot be run"
    return "the engine failed while it loaded or ran a model"


def _clashes(diagnosis: Diagnosis) -> bool:
    return any(link.name == "Neighbours" and link.severity == "error" for link in diagnosis.links)


def link_lines(diagnosis: Diagnosis) -> list[str]:
    """A line for each link that has something to show, with its mark and what was examined."""
    lines = []
    for link in diagnosis.links:
        summary = link.summary or _summary(link, diagnosis)
        mark = _MARKS[link.severity]
        if link.name == "Proof" and mark == "ok" and not _proof_passed(diagnosis):
            mark = "--"  # its failure is folded under an earlier link
        if summary or mark in ("FAIL", "warn"):
            lines += wrapped(summary or "see below", f"  {mark:<6}{link.name:<12}")
    return lines


def _proof_passed(diagnosis: Diagnosis) -> bool:
    if _clashes(diagnosis) and diagnosis.proof:
        return diagnosis.proof.verdict == "gpu" or not diagnosis.subject.expects_gpu
    return diagnosis.verdict == "gpu" or (diagnosis.verdict == "cpu" and not diagnosis.subject.expects_gpu)


def _summary(link: Link, diagnosis: Diagnosis) -> str | None:
    subject, proof = diagnosis.subject, diagnosis.proof
    machine, target = subject.machine, subject.machine.target
    if link.name == "GPU":
        inferred = [gpu.name for gpu in subject.gpus]
        return "; ".join(describe_gpus(machine) or inferred) or "none"
    if link.name == "Driver":
        return next(iter(describe_driver(machine)), None)
    if link.name == "Python" and target and target.exists:
        return f"{target.python} ({target.version}, from {target.origin})"
    if link.name == "Package":
        return _package_summary(subject)
    if link.name == "Proof" and proof and proof.matmuls_total:
        return layer_count(proof)
    if link.name == "Model":
        if link.findings:
            return "see below"
        return "no fault was found"
    return None


def _package_summary(subject: Subject) -> str | None:
    engine = subject.engine
    if engine is None or (engine.managed_by_setup and not engine.library_dir):
        return None
    summary = subject.engine_title
    if not engine.managed_by_setup:
        summary += f" in {engine.library_dir or engine.path}"
    if engine.binary:
        summary += f", with backends: {', '.join(engine.binary.backends)}"
    return summary


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    return [*wrapped(verdict_line(diagnosis)), "", *link_lines(diagnosis)]


def advice_lines(diagnosis: Diagnosis) -> list[str]:
    """What to try if the engine works and an application is still slow. Empty for other verdicts."""
    machine = diagnosis.subject.machine
    if diagnosis.verdict != "gpu" or machine.target is None:
        return []
    engine = diagnosis.subject.engine
    default = "" if engine and engine.fork else ": the default is n_gpu_layers=0"
    advice = wrapped(
        f"If an application is still slow, it may not be asking for the GPU{default}. "
        "Put one of these in front of the command that starts it. "
        "run gives it the GPU with no edit, and watch only shows what it does:"
    )
    flags = diagnosis.subject.policy.software_flags()
    commands = [invocation.command([name, *flags, "--"], machine.system.shell) for name in ("run", "watch")]
    return [*advice, "", *(f"  {command}" for command in commands)]


T = TypeVar("T")
_LOG_LINES = 60


def bug_report(diagnosis: Diagnosis) -> str:
    """The text of the file that --report writes."""
    # Names are removed before any wrapping, which could split a name from the folder that gives it away.
    redactor = Redactor()

    def clean(value: T) -> T:
        return msgspec.convert(redactor.plain(to_plain(value), VOCABULARY), type(value))

    subject = clean(diagnosis.subject)
    links = tuple(
        replace(link, findings=tuple(map(clean, link.findings)), summary=clean(link.summary))
        for link in diagnosis.links
    )
    diagnosis = replace(diagnosis, subject=subject, links=links)
    findings = by_severity(diagnosis.findings)
    sections = {
        "Findings": [line for found in findings for line in finding_lines(found)],
        "Machine": machine_lines(subject.machine, build_tools=bool(subject.machine.compilers)),
    }
    if subject.binary:
        sections["Engine"] = binary_lines(subject.binary)
    if diagnosis.verdict != "gpu":
        last_lines = diagnosis.log.splitlines()[-_LOG_LINES:]
        sections["The end of the engine's log"] = [redactor.text(line)[:300] for line in last_lines]
    lines = [f"## llama-doctor {__version__}: {diagnosis.verdict}", "", *fenced(diagnosis_lines(diagnosis))]
    for title, body in sections.items():
        if body:
            lines += [f"### {title}", "", *fenced(body)]
    return "\n".join(lines)
