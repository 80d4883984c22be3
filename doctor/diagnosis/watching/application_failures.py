"""What stopped a watched process, by the same rules as `explain`, with the arguments that would cure it."""

from dataclasses import replace
from pathlib import Path

from ...evidence.logs.failure_cause import LoggedFailure, cause_of_failure
from ...evidence.proof.failures import failure_of
from ...evidence.proof.generation import Observation, ProofJob
from ...findings import ExactFix, Finding, finding
from ...machine.processes import Finished
from ...models.soundness import check_file
from .advice import Advisor
from .model_verdicts import fit_as_asked
from .projector_faults import projector_fault
from .records import LoadedModel, Raised

CRASHES = ("SIGILL", "SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE")


def engine_failure(advisor: Advisor, ending: Finished) -> list[Finding]:
    """What kept the engine from importing, loading a model or computing in this process."""
    record = advisor.record
    refused = [model for model in record.models[-1:] if model.loaded is False]
    crash = None
    if ending.crash in CRASHES and record.in_engine and record.package:
        crash = ending.crash
    broken = next((model for model in record.models if model.failure), None)
    if not (broken or record.error or refused or crash):
        return _killed_in_the_engine(advisor, ending)
    error = record.error
    if broken:
        stage, error, crash = "generate", broken.failure, None
    elif not record.library:
        stage = "import"
    elif refused or record.error or not record.models or record.models[-1].loaded is None:
        stage = "load"
    else:
        stage = "generate"
    log = f"{record.log}\n{record.traceback}" if record.error else record.log
    if refused and not error:
        error = "the engine could not load the model"
    in_header = [
        found for model in refused for found in check_file(Path(model.path)) if found.severity == "error"
    ]
    if in_header and not broken:
        return in_header
    seen = Observation(stage=stage, error=error, crash=crash, log=log, dependency=record.dependency)
    failure = failure_of(seen, ProofJob(python=record.python), advisor.known)
    return [failure] if failure else []


def _killed_in_the_engine(advisor: Advisor, ending: Finished) -> list[Finding]:
    """A model that takes all memory is killed while it loads. One that was at work may have been stopped."""
    loading = any(model.loaded is None for model in advisor.record.models)
    if ending.crash != "SIGKILL" or not loading:
        return []
    logged = cause_of_failure("Killed", advisor.known)  # as a shell says it
    return [logged.finding] if logged else []


def own_failure(advisor: Advisor, ending: Finished, *, may_have_crashed: bool) -> list[Finding]:
    """The exception or crash that ended the process outside the engine, or else a call that it got past."""
    record = advisor.record
    if record.uncaught and record.uncaught.text != record.error:
        message = f"{record.program or 'The application'} ended with {record.uncaught.text.strip()[:300]}"
        logged = _cause_of(record.uncaught, advisor)
        if _passes_on(record.uncaught, record.error) and not (logged and logged.is_decided):
            return []
        if logged is None:
            return [finding("application-failed", message)]
        if not logged.is_decided:
            return [replace(finding("application-failed", message), fix=logged.finding.fix)]
        return [_with_arguments(logged, advisor)]
    if ending.crash in CRASHES and may_have_crashed:
        logged = cause_of_failure(record.log, advisor.known, only_fatal=True)
        if logged and logged.is_decided:
            return [logged.finding]
        message = f"The application ended with {ending.crash}, outside any call of the engine."
        return [finding("application-failed", message, severity="info")]
    # A server answers such a call with an error, and goes on.
    if record.raised and (logged := _cause_of(record.raised, advisor)) and logged.is_decided:
        return [_with_arguments(logged, advisor).at("warning")]
    return []


def _passes_on(uncaught: Raised, error: str | None) -> bool:
    """Whether a framework only put the binding's error, which has its own finding, into one of its own."""
    message = (error or "").partition(": ")[2]
    return bool(message) and message in uncaught.text


def _cause_of(error: Raised, advisor: Advisor) -> LoggedFailure | None:
    """The engine's log bears only on an exception that came through the binding."""
    if fault := projector_fault(error, advisor):
        return LoggedFailure(finding=fault, is_decided=True, arguments={})
    log = advisor.record.log if error.through_binding else ""
    return cause_of_failure(f"{log}\n{error.traceback}", advisor.known, only_fatal=True)


def _with_arguments(logged: LoggedFailure, advisor: Advisor) -> Finding:
    """Adds where the application takes the arguments that cure it, and whether a larger context fits."""
    found = logged.finding
    loaded = [model for model in advisor.record.models if model.loaded]
    if not (logged.arguments and found.fix and loaded):
        return found
    model = loaded[-1]
    sentences = [found.fix.text]
    if context := logged.arguments.get("n_ctx"):
        sentences.append(_whether_it_fits(context, model, advisor))
    # With several models, the exception does not say which one it is about.
    if len({each.path for each in loaded}) > 1:
        return found
    edit = advisor.for_arguments(model, logged.arguments)
    return replace(found, fix=ExactFix(" ".join(filter(None, [*sentences, edit.text])), edit.commands))


def _whether_it_fits(context: int, model: LoadedModel, advisor: Advisor) -> str:
    fit = fit_as_asked(replace(model, requested=model.requested | {"n_ctx": context}), advisor.subject)
    if fit is None:
        return ""
    if fit.n_ctx < context or any(found.code == "host-ram-exhausted" for found in fit.findings):
        return "It does not fit in this machine's memory."
    if fit.devices and model.gpu_layers != 0:
        return f"With it, {fit.n_gpu_layers} of {fit.layers_total} layers fit on the GPU now."
    return "It fits in this machine's memory."
