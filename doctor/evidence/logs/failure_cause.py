"""The rules' answer for a failure that watch, run, diagnose or verify saw for itself."""

from dataclasses import dataclass, replace

from ...findings import DEFAULT_POLICY, Finding
from .causes import Cause, candidates_in
from .explanation import finding_of, severity_of, standing_in
from .known import KnownRun
from .runs import LoggedRun


@dataclass(frozen=True, kw_only=True)
class LoggedFailure:
    finding: Finding
    is_decided: bool  # otherwise it only names candidates, or a next step
    arguments: dict[str, int | bool]  # those of Llama() that would cure it


def cause_of_failure(text: str, known: KnownRun, *, only_fatal: bool = False) -> LoggedFailure | None:
    """`text` is what the user would have seen with verbose output: the engine's log, and then the error."""
    judgements = standing_in(text, known).judgements
    for judgement in judgements:
        for cause in judgement.causes:
            if severity_of(cause, judgement, DEFAULT_POLICY) != "error":
                continue
            failure = _failure(cause, judgement.run, is_decided=not cause.last_resort)
            # A message that only says where the layers lie is not what stopped the engine.
            if cause.effect == "fatal" or not (only_fatal or failure.finding.has("placement")):
                return failure
    if candidates := candidates_in(judgements[0].run, "fatal"):
        return _failure(
            replace(candidates, fix=candidates.fix or "more-output"), judgements[0].run, is_decided=False
        )
    return None


def _failure(cause: Cause, run: LoggedRun, *, is_decided: bool) -> LoggedFailure:
    arguments: dict[str, int | bool] = {}
    if context := cause.values.get("needed_context"):
        arguments["n_ctx"] = int(context)
    if name := cause.values.get("turn_on"):
        arguments[name] = True
    return LoggedFailure(finding=finding_of(cause, run, "error"), is_decided=is_decided, arguments=arguments)
