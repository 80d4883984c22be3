"""From the records of a watched application to a diagnosis of each of its processes."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...engine_facts import Engine
from ...engines.bundles import engine_of_bundle
from ...engines.inspection import inspect_installation, with_libraries
from ...engines.target_choice import target_python
from ...errors import DoctorError
from ...evidence.logs.explanation import explain_text
from ...evidence.logs.known import KnownRun
from ...evidence.logs.standing import WORST_FIRST
from ...evidence.setup_fixes import with_fix
from ...facts import Machine, Target
from ...findings import OFFLOADED, Finding, GpuPolicy, Verdict, about, finding
from ...machine.observing import live_host, probe_machine
from ...machine.seam import Host
from ...planning.subject import Subject
from ...progress import Progress
from ..chain import Chain, Link
from ..checks import differing_neighbours
from ..diagnose import DiagnoseOptions, Diagnosis, conclude, diagnose
from ..static_checks import WATCHED_PYTHON, check_driver, check_gpu, check_package, check_python
from .advice import Advisor, Launch
from .application_failures import engine_failure, own_failure
from .model_verdicts import (
    ModelUse,
    judge_model,
    unused_speed,
    with_arguments_that_fit,
    without_line_numbers,
)
from .records import ProgramLog, Record, WatchedRun
from .setting_checks import no_layers_asked_for, setting_findings

_ABORT_ON_WINDOWS = 3  # the exit status that the C runtime's abort() gives


@dataclass(frozen=True, kw_only=True)
class WatchedProcess:
    """The diagnosis of one process of the application."""

    diagnosis: Diagnosis
    record: Record | None = None  # None for a program that is known only by its log
    models: tuple[ModelUse, ...] = ()
    alive: bool = True
    # It has not loaded a model yet, so its `unknown` casts no doubt on the other processes.
    idle: bool = False


@dataclass(frozen=True)
class WatchResult:
    """The diagnosis of one run of an application, process by process."""

    processes: tuple[WatchedProcess, ...]  # never empty
    notes: tuple[Finding, ...] = ()  # about the run as a whole

    @property
    def worst(self) -> WatchedProcess:
        busy = [process for process in self.processes if not process.idle] or self.processes
        return min(busy, key=lambda process: WORST_FIRST.index(process.diagnosis.verdict))

    @property
    def findings(self) -> list[Finding]:
        """The findings of all processes, starting with those of the worst."""
        worst = self.worst
        processes = [worst, *(process for process in self.processes if process is not worst)]
        return [*(found for process in processes for found in process.diagnosis.findings), *self.notes]


def interpret(run: WatchedRun, policy: GpuPolicy, launch: Launch) -> WatchResult:
    """Judges a run, whether it has ended or not."""
    host, records = live_host(), _worth_reporting(run)
    machines = {
        python: probe_machine(host, _target(host, python), build_tools=False)
        for python in {record.python for record in records}
    }
    processes = []
    for record in records:
        machine = replace(machines[record.python], variables=record.variables)
        subject = Subject(machine, _engine_of(record, machine), policy)
        processes.append(_python_process(Advisor(record, subject, launch), run, host))
    if run.program_logs or not processes:
        subject = Subject(probe_machine(host, None, build_tools=False), None, policy)
        processes += [_program(log, run, subject) for log in run.program_logs]
    unseen = "No process was seen to use llama_cpp, or to write llama.cpp's log."
    if processes and run.ending.status is None:
        # While a launcher runs on, a server that has died is no longer on the GPU.
        processes = [each for each in processes if each.alive or each.diagnosis.verdict not in OFFLOADED]
        unseen = "The process that had a model on the GPU has ended."
    if not processes:
        diagnosis = _without_traces(unseen, run, subject, launch)
        processes.append(WatchedProcess(diagnosis=diagnosis))
    return WatchResult(tuple(processes))


def _worth_reporting(run: WatchedRun) -> list[Record]:
    """The processes that loaded a model or failed to. Without any, the last one that got furthest."""
    # A helper may die of its own exception in a run that goes well.
    records = [record for record in run.records if record.package or record.error or run.ending.status]
    chosen = [record for record in records if record.models or (record.package and record.error)]
    if chosen or run.program_logs or not records:
        return chosen
    return [max(reversed(records), key=lambda record: (bool(record.library), bool(record.error)))]


def _python_process(advisor: Advisor, run: WatchedRun, host: Host) -> WatchedProcess:
    record, subject = advisor.record, advisor.subject
    loaded = [model for model in record.models if model.loaded]
    judged = [judge_model(model, advisor) for model in loaded]
    uses = tuple(use for use, _ in judged)
    failure = with_arguments_that_fit(engine_failure(advisor, run.ending), advisor)
    # An application may try for an optional engine or model, and go on without it.
    went_on = not run.ending.status and not any(model.failure for model in record.models)
    handled = went_on and (bool(judged) or not record.package)
    clash = _check_clash(record, run, subject)

    verdicts: set[Verdict] = {use.verdict for use in uses}
    if clash or (failure and not handled):
        verdicts.add("failed")
    gap = None if "failed" in verdicts else _gap_in(record, subject)
    if gap:
        verdicts.add("unknown")
    verdict: Verdict = min(verdicts, key=WORST_FIRST.index, default="unknown")

    findings = _at_most_warnings(failure) if handled else list(failure)
    may_have_crashed = len(run.records) == 1 and not (failure or clash)
    own_error = own_failure(advisor, run.ending, may_have_crashed=may_have_crashed)
    # The log alone says less about a failure than the exception that followed it.
    told = {found.code for found in (*failure, *own_error)}
    if any(found.fix for found in (*failure, *own_error)):
        told.add("cause-not-shown")
    findings += [found for _, of_model in judged for found in of_model if found.code not in told]
    findings += no_layers_asked_for(advisor)
    findings += [found for found in own_error if not any(found.code == other.code for other in failure)]
    findings += _advice_on_settings(advisor)
    for model, use in zip(loaded, uses, strict=True):
        if use.verdict in OFFLOADED and verdict != "failed":
            findings += unused_speed(model, advisor)
    if gap:
        findings.append(gap)
    elif not verdicts and not own_error:
        findings.append(_unseen("The application loaded no model.", run, subject))

    chain = Chain(verdict=verdict, offloaded=not verdicts.isdisjoint(OFFLOADED))
    chain.add(clash)
    engine_is_optional = not record.package and not subject.policy.required and (handled or not failure)
    for link in _check_environment(record, subject, host):
        if engine_is_optional:
            link = replace(link, findings=_at_most_warnings(link.findings))
        chain.add(link)
    chain.add(Link("Application", [without_line_numbers(found) for found in findings]))
    proof = next((use.proof for use in uses if use.verdict == verdict), None)
    diagnosis = conclude(chain, subject, host, proof=proof, log=record.log)
    return WatchedProcess(
        diagnosis=diagnosis, record=record, models=uses, alive=record.alive, idle=not verdicts
    )


def _check_environment(record: Record, subject: Subject, host: Host) -> list[Link]:
    """The checks of the machine and of the Python that the process ran under, in causal order."""
    return [
        check_gpu(subject),
        check_driver(subject),
        _check_other_environment(record, subject, host),
        check_python(subject),
        check_package(subject),
    ]


def _advice_on_settings(advisor: Advisor) -> list[Finding]:
    """Among several files, each finding names its own, since each has its own edit."""
    models = advisor.record.models
    several = len({model.path for model in models}) > 1
    findings = []
    for model in models:
        for found in setting_findings(model, advisor):
            if several:
                found = about(Path(model.path).name, found)
            findings.append(found)
    return findings


def _check_clash(record: Record, run: WatchedRun, subject: Subject) -> Link | None:
    """Did another package's runtime abort the process?

    Such a runtime writes only to the application's standard error, so the two are tried together again.
    """
    aborted = run.ending.crash or (os.name == "nt" and run.ending.status == _ABORT_ON_WINDOWS)
    if not (aborted and record.library and differing_neighbours(subject)):
        return None
    policy = subject.policy.not_required()
    options = DiagnoseOptions(python=record.python, policy=policy, beside_neighbours=True)
    for link in diagnose(options, Progress()).links:
        if link.name == "Neighbours" and link.severity == "error":
            return link
    return None


def _gap_in(record: Record, subject: Subject) -> Finding | None:
    """The finding for a record that may lack some of the process's models."""
    if record.out_of_date:
        message = f"Process {record.pid} could not write down what it did last."
        return _not_shown(message, subject, remedy="Check that the temporary folder has room.")
    if not record.alive and any(model.loaded is None for model in record.models):
        message = f"Process {record.pid} ended while it was loading a model."
        return _not_shown(message, subject, remedy="Run it until it has generated something.")
    return None


def _at_most_warnings(findings: Iterable[Finding]) -> list[Finding]:
    lowered = []
    for found in findings:
        if found.severity == "error":
            found = found.at("warning")
        lowered.append(found)
    return lowered


def _target(host: Host, python: str | None) -> Target | None:
    with suppress(DoctorError):  # a temporary environment may be gone by now
        return replace(target_python(host, python), origin=WATCHED_PYTHON)
    return None


def _engine_of(record: Record, machine: Machine) -> Engine:
    found = replace(inspect_installation(machine, record.package), shadow=None)
    if not record.library:
        return found
    return with_libraries(found, Path(record.library).parent, machine.target)


def _unseen(message: str, run: WatchedRun, subject: Subject) -> Finding:
    evidence = [f"It ended with {run.ending.failure}."] if run.ending.failure else []
    remedy = "Run it until it has generated something, or let llama-doctor explain read its output."
    if run.unreachable:
        evidence.append(f"The embedded Python in {run.unreachable[0]} cannot be watched through a script.")
        remedy = "Give watch the script's own line that starts python, in place of the script."
    return _not_shown(message, subject, evidence=evidence, remedy=remedy)


def _not_shown(message: str, subject: Subject, *, evidence: Iterable[str] = (), remedy: str) -> Finding:
    found = finding("cause-not-shown", message, evidence=evidence, remedy=remedy)
    if subject.policy.required:
        return found.at("error")
    return found


def _program(log: ProgramLog, run: WatchedRun, subject: Subject) -> WatchedProcess:
    told = explain_text(log.text + _last_words(run), subject.policy, KnownRun.of(subject))
    verdict, findings = told.verdict, [without_line_numbers(found) for found in told.findings]
    if log.overwritten and verdict not in ("failed", "cpu"):
        message = "Several of llama.cpp's programs started at once, and wrote over each other's log."
        verdict = "unknown"
        findings = [_not_shown(message, subject, remedy="Start each of them under a watch of its own.")]
    diagnosis = replace(_of_a_program(verdict, findings, subject), log=log.text)
    idle = diagnosis.verdict == "unknown" and not told.models and not log.overwritten
    return WatchedProcess(diagnosis=diagnosis, alive=log.alive, idle=idle)


def _last_words(run: WatchedRun) -> str:
    """What a shell adds to the output of a program that hit an illegal instruction."""
    return "\nIllegal instruction\n" if run.ending.crash == "SIGILL" else ""


def _without_traces(message: str, run: WatchedRun, subject: Subject, launch: Launch) -> Diagnosis:
    """For a command that left no record and no log. Its ending or its files may still show a cause."""
    causes = []
    if words := _last_words(run):
        causes = list(explain_text(words, known=KnownRun.of(subject)).findings)
    elif run.ending.status and launch.command:
        causes = _faults_of_bundle(launch.command[0], subject)
    if causes:
        return _of_a_program("failed", list(map(without_line_numbers, causes)), subject)
    return _of_a_program("unknown", [_unseen(message, run, subject)], subject)


def _faults_of_bundle(program: str, subject: Subject) -> list[Finding]:
    """A frozen application cannot be watched, but its files show whether it has the engine's libraries."""
    engine = engine_of_bundle(Path(shutil.which(program) or program).absolute())
    if engine is None or not engine.damage:
        return []
    subject = replace(subject, engine=engine)
    return [with_fix(found, subject) for found in check_package(subject).findings]


def _of_a_program(verdict: Verdict, findings: list[Finding], subject: Subject) -> Diagnosis:
    return Diagnosis(verdict, (Link("Application", tuple(findings)),), subject)


def _check_other_environment(record: Record, subject: Subject, host: Host) -> Link:
    """Did the application run under a Python without a GPU build, while setup's Python has one?"""
    if subject.built_backends:
        return Link("Python")
    expected = _target(host, None)
    if not (expected and expected.exists) or host.resolve(expected.prefix) == host.resolve(record.prefix):
        return Link("Python")
    theirs = inspect_installation(replace(subject.machine, target=expected)).binary
    if theirs is None or (record.library and not (theirs.gpu_backends and subject.expects_gpu)):
        return Link("Python")
    build = "the GPU build" if theirs.gpu_backends else "the engine"
    message = f"The application ran under {record.python}, but {build} is in {expected.prefix}."
    remedy = f"Start it with {expected.python}, or install there too."
    return Link("Python", [finding("wrong-python-environment", message, remedy=remedy)])
