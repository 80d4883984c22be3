"""A log's verdict and findings. The worst of the runs that still hold decides."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import BinaryIO

from ...findings import (
    DEFAULT_POLICY,
    ExactFix,
    Finding,
    Fix,
    GpuPolicy,
    Severity,
    Verdict,
    finding,
    has_error,
)
from ...machine.redaction import without_credentials
from .causes import Cause, candidates_in
from .fixes import Situation, fix_commands, fix_text
from .known import NOTHING_KNOWN, KnownRun
from .offload import devices_in_use
from .rules import UNDECIDED, Effect, Signature, about
from .runs import LoggedRun, split_runs
from .scanning import CHUNK, Hit, batches, decoded_chunks, scan
from .standing import Judgement, Standing, last_errors, situation_of, standing_of, system_of

_LONGEST = 300
_LEAD = 80


def quoted(hits: Iterable[Hit | None]) -> list[str]:
    """Quotes each line of the hits once, in the file's order."""
    quotes: dict[int, str] = {}
    for hit in filter(None, hits):
        column = hit.column
        for first, last, text in hit.lines:
            label = f"line {first}" if first == last else f"lines {first}-{last}"
            quotes.setdefault(first, f"{label}: {_shortened(text, column)}")
            column = 0  # the match goes on from the start of each further line
    return [quotes[number] for number in sorted(quotes)]


def _shortened(text: str, column: int) -> str:
    # Credentials go before the cut, which could leave one unrecognisable.
    safe = without_credentials(text)
    if len(safe) > _LONGEST:
        match_at = len(without_credentials(text[:column]))
        start = 0
        if match_at > _LONGEST // 2:
            start = min(match_at - _LEAD, len(safe) - _LONGEST)
        end = start + _LONGEST
        safe = f"{'...' * (start > 0)}{safe[start:end]}{'...' * (end < len(safe))}"
    return " ".join(safe.split())


_EFFECT_OF_VERDICT: dict[str, Effect] = {"failed": "fatal", "cpu": "fallback", "unknown": "warning"}
_MOST_QUOTES = 3


def cause_not_shown(last: Judgement) -> Finding:
    """The finding for a run that failed, used the CPU or shows no placement, with no known cause."""
    message, hits = _what_is_shown(last)
    fix = "more-output"
    if last.verdict == "failed" and last.run.mark("building"):
        fix = "more-build-output"
    values = {}
    if candidates := candidates_in(last.run, _EFFECT_OF_VERDICT[last.verdict]):
        message, hits = candidates.message, [*candidates.hits, *hits]
        fix, values = candidates.fix or fix, candidates.values
    situation = situation_of(last.run, values)
    commands = fix_commands(fix, situation)
    if fix == "more-output" and not situation.application.managed:
        commands = ["llama-doctor detect"]
    remedy = fix_text(fix, situation)
    return finding(
        UNDECIDED, without_credentials(message), evidence=quoted(hits), remedy=remedy, commands=commands
    )


def later_error(last: Judgement) -> Finding:
    """The finding for a run that loaded its model and then logged an error that no signature knows."""
    return finding(
        UNDECIDED,
        "The model loaded, and the log then has an error whose cause llama-doctor does not know.",
        evidence=quoted(last_errors(last.run, last.placement)),
        remedy=fix_text("more-output", situation_of(last.run, {})),
    )


def _what_is_shown(last: Judgement) -> tuple[str, Iterable[Hit | None]]:
    run = last.run
    if last.verdict == "failed":
        errors = run.errors or list(run.trouble["error"]) or run.failures
        return "The log shows a failure, but no cause that llama-doctor knows.", errors[:_MOST_QUOTES]
    if last.verdict == "cpu":
        return "The log does not show why no GPU was used.", last.placement.hits
    # A failure can be worded in any way, so the absence of one is never claimed.
    if trouble := run.trouble["error"] or run.trouble["complaint"]:
        return "The log has lines that may report a failure, but no cause that llama-doctor knows.", trouble
    message = "The log does not show where a model's layers went, and has no message that names a cause."
    return message, last.placement.hits


_MOST_CONSEQUENCES = 2
_TELLING_FACTS = (
    "process",
    "load",
    "device",
    "offloaded",
    "weights",
    "cache",
    "layer",
    "failure",
    "ready",
    "exit",
)


@dataclass(frozen=True)
class ModelInLog:
    """One of the models, or of the services that failed, which the verdict is the worst of."""

    service: str | None
    path: str | None
    verdict: Verdict
    first_line: int

    @property
    def title(self) -> str:
        names = filter(None, (self.service, self.path and PureWindowsPath(self.path).name))
        return ", ".join(names) or f"the run from line {self.first_line}"


@dataclass(frozen=True, kw_only=True)
class LogFacts:
    """What the deciding run shows. A field is None where the log does not show it."""

    runs: int = 1
    first_line: int = 1
    devices: tuple[str, ...] = ()
    layers_requested: int | None = None
    layers_offloaded: int | None = None
    layers_total: int | None = None
    weights_bytes: tuple[tuple[str, int], ...] = ()
    evidence: tuple[str, ...] = ()  # the lines that show where the layers went
    application: str | None = None  # a key of applications.toml
    system: str | None = None


@dataclass(frozen=True)
class Explanation:
    """Where a log says that the model ran, why, and the facts that it states."""

    verdict: Verdict
    findings: tuple[Finding, ...]
    facts: LogFacts = LogFacts()
    models: tuple[ModelInLog, ...] = ()  # worst first; empty if the log comes to none


def explain_text(
    text: str, policy: GpuPolicy = DEFAULT_POLICY, known: KnownRun = NOTHING_KNOWN
) -> Explanation:
    """Explains a log that is already in memory."""
    return _explain(standing_in(text, known, policy), policy)


def standing_in(text: str, known: KnownRun, policy: GpuPolicy = DEFAULT_POLICY) -> Standing:
    chunks = (text[start : start + CHUNK] for start in range(0, len(text), CHUNK))
    return _standing(chunks, known, policy)


def _standing(chunks: Iterable[str], known: KnownRun, policy: GpuPolicy) -> Standing:
    return standing_of(split_runs(scan(batches(chunks)), known), policy)


def explain_stream(
    stream: BinaryIO,
    policy: GpuPolicy = DEFAULT_POLICY,
    name: str = "The input",
    known: KnownRun = NOTHING_KNOWN,
) -> Explanation:
    """Raises InputError if the stream is empty or not text."""
    return _explain(_standing(decoded_chunks(stream, name), known, policy), policy)


def bears_on_the_verdict(text: str) -> bool:
    """Whether a further piece of a log has more than a server's requests."""
    rules = (hit.rule for hit in scan(batches([text])))
    return any(isinstance(rule, Signature) or rule.kind in _TELLING_FACTS for rule in rules)


def _explain(standing: Standing, policy: GpuPolicy) -> Explanation:
    worst = standing.judgements[0]
    services = standing.services.values()
    facts = _facts(worst, sum(service.runs for service in services))
    models = []
    if any(service.counting for service in services):
        models = [_model(judgement) for judgement in standing.judgements]
    return Explanation(worst.verdict, tuple(_all_findings(standing, policy)), facts, tuple(models))


def _model(judgement: Judgement) -> ModelInLog:
    run = judgement.run
    service, path = without_credentials(run.service), without_credentials(run.model)
    return ModelInLog(service or None, path or None, judgement.verdict, run.first_line)


def _all_findings(standing: Standing, policy: GpuPolicy) -> list[Finding]:
    """The worst run's findings come first. A fault that several models of a service share is given once."""
    findings: list[Finding] = []
    shown: dict[tuple[str, str], set[Severity]] = defaultdict(set)  # by service and code
    for judgement in standing.judgements:
        service = judgement.run.service
        own = _findings(judgement, policy)
        own = [found for found in own if found.severity not in shown[service, found.code]]
        for found in own:
            shown[service, found.code].add(found.severity)
        if len(standing.judgements) > 1:
            own = [replace(found, message=f"In {_model(judgement).title}: {found.message}") for found in own]
        findings += own
    for name, history in standing.services.items():
        lead = f"In an earlier run of {name}: " if len(standing.services) > 1 else "In an earlier run: "
        findings += [_note(cause, lead) for cause in history.past.values() if not shown[name, cause.code]]
    return findings


def _findings(last: Judgement, policy: GpuPolicy) -> list[Finding]:
    causes = list(last.causes)
    if last.explained and causes and last.verdict in ("failed", "cpu"):
        outcome = last.run.errors if last.verdict == "failed" else last.placement.hits
        causes[0] = replace(causes[0], consequences=(*causes[0].consequences, *outcome))
    findings = [finding_of(cause, last.run, severity_of(cause, last, policy)) for cause in causes]
    if not last.explained:
        findings.insert(0, cause_not_shown(last))
    elif last.verdict != "failed" and not causes and last_errors(last.run, last.placement):
        findings.append(later_error(last))
    if policy.required and last.verdict not in ("gpu", "partial") and not has_error(findings):
        findings.append(_gpu_required(last))
    elif last.run.known.expects_gpu and last.verdict == "cpu" and not has_error(findings):
        remedy = "Check the options and variables that the program was started with."
        findings.append(finding("gpu-not-used", "The log shows a model on the CPU.", remedy=remedy))
    return findings + [_note(cause, "") for cause in last.harmless]


def severity_of(cause: Cause, last: Judgement, policy: GpuPolicy) -> Severity:
    if cause.effect == "hazard":
        return "error" if last.verdict in ("failed", "cpu") else "warning"
    if cause.effect != "warning":
        return "error"
    if not last.explained:  # the first warning is read as the root cause, and this one is not it
        return "info"
    costs_gpu = last.verdict == "cpu" and about(cause.code).hides_gpu
    if costs_gpu and (policy.required or last.run.known.expects_gpu or cause.code != "cpu-only-build"):
        return "error"
    return "warning"


def finding_of(cause: Cause, run: LoggedRun, severity: Severity) -> Finding:
    named_at = min((hit.number for hit in cause.hits if hit), default=0)
    deciding = quoted((*cause.hits, *(hit for hit in cause.consequences if hit and hit.number < named_at)))
    labels = {line.partition(":")[0] for line in deciding}
    following = [line for line in quoted(cause.consequences) if line.partition(":")[0] not in labels]
    found = finding(
        cause.code,
        without_credentials(cause.message),
        evidence=[*deciding, *(f"as a result, {line}" for line in following[:_MOST_CONSEQUENCES])],
        severity=severity,
    )
    return replace(found, fix=_fix(cause, found.fix, situation_of(run, cause.values)))


def _fix(cause: Cause, usual: Fix | None, situation: Situation) -> Fix | None:
    """`usual` is the catalogue's."""
    name = cause.fix or cause.code
    text, commands = fix_text(name, situation), fix_commands(name, situation)
    if cause.remedy:
        text, commands = cause.remedy.text, list(cause.remedy.commands)
    text = text or (usual.text if usual else None)
    if text is None:
        return None
    application = situation.application
    # A command that has seen the machine words its own setup command.
    if not situation.known.observed:
        if about(cause.code).fixed_by_setup and application.managed and not cause.fix:
            commands.append("llama-doctor setup")
        if application.where_to_run_setup and any(line.startswith("llama-doctor") for line in commands):
            text += f" {application.where_to_run_setup}"
    if cause.fix and not cause.remedy:
        return ExactFix(text, tuple(commands))
    return Fix(text, tuple(commands))


def _note(cause: Cause, lead: str) -> Finding:
    message = without_credentials(lead + cause.message)
    return Finding(cause.code, "info", message, tuple(quoted(cause.hits)))


def _gpu_required(last: Judgement) -> Finding:
    remedy = "Run llama-doctor verify --require-gpu on that machine."
    if last.verdict == "cpu":
        return finding("gpu-not-used", "A GPU is required, and the run used the CPU.", remedy=remedy)
    return finding("proof-inconclusive", "A GPU is required, and the log shows no run on one.", remedy=remedy)


def _facts(last: Judgement, count: int) -> LogFacts:
    run = last.run
    devices = devices_in_use(run) if last.verdict in ("gpu", "partial") else run.devices
    return LogFacts(
        runs=count,
        first_line=run.first_line,
        devices=tuple(map(without_credentials, devices)),
        layers_requested=run.number("requested"),
        layers_offloaded=run.number("offloaded"),
        layers_total=run.number("offloaded", "total"),
        weights_bytes=tuple(run.weights.sizes.items()),
        evidence=tuple(quoted(last.placement.hits)),
        application=run.application,
        system=system_of(run),
    )
