"""Trying a proposal's sources until one gives an engine, and saying why if none does."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import DoctorError, NotPublished
from ..findings import Finding, finding
from ..planning.plan import Plan
from ..planning.shortcuts import with_shortcuts
from .proposal import Proposal
from .source import Source

T = TypeVar("T")
_Refusal = tuple[Source, DoctorError]


def first_that_passes(
    proposal: Proposal, attempt: Callable[[Source], T], on_skip: Callable[[Finding], None]
) -> T:
    """What `attempt` returns for the first source that it does not refuse by raising DoctorError.

    `on_skip` gets a note for each source that is passed over. If none passes, this raises the refusal that
    the user should act on.
    """
    refusals: list[_Refusal] = []
    for source in proposal.sources:
        if source.kind == "build" and refusals:
            _announce_compile(source, proposal, refusals)
        try:
            return attempt(source)
        except DoctorError as error:
            cause = error.findings[0]
            if cause.has("stops-setup") or _had_no_alternative(source, proposal):
                raise
            refusals.append((source, error))
            if source.kind == "build" and source is proposal.sources[-1]:
                break
            on_skip(_skipped(source, cause))
    findings = list(_main_refusal(refusals, proposal.plan).findings)
    if _are_out_of_reach(refusals):
        raise DoctorError(*findings)
    if why_not_compiled := proposal.plan.build.problem:
        findings.append(why_not_compiled)
    raise DoctorError(*_with_untried_ways(findings, proposal))


def _are_out_of_reach(refusals: list[_Refusal]) -> bool:
    """Whether only the network or the hosts failed, so that the refusals say nothing about the engines."""
    return all(
        error.findings[0].code == "download-failed" and not isinstance(error, NotPublished)
        for _, error in refusals
    )


def _with_untried_ways(findings: Sequence[Finding], proposal: Proposal) -> list[Finding]:
    """Why no source passed. The first finding's fix leads to what setup was not free to try."""
    cause, *others = findings
    tried = {source.wanted.plan.backend for source in proposal.sources}
    ways = list(filter(None, [proposal.way_out]))
    if proposal.other_backend and proposal.other_backend.backend not in tried:
        ways.append(proposal.other_backend)
    return [*with_shortcuts(cause, ways), *others]


def _had_no_alternative(source: Source, proposal: Proposal) -> bool:
    """Whether it is a finished engine that was not chosen among others, such as a wheel that was named."""
    return len(proposal.sources) == 1 and not proposal.plan.ready_made and source.kind != "build"


def _announce_compile(source: Source, proposal: Proposal, refusals: list[_Refusal]) -> None:
    progress = source.wanted.workspace.progress
    progress.say(f"Compiling instead, which takes roughly {max(1, round(source.seconds() / 60))} min.")
    if _are_out_of_reach(refusals):
        return
    for shortcut in filter(None, [proposal.way_out, proposal.other_backend]):
        options = " ".join(shortcut.options)
        progress.say(f"To avoid that, press Ctrl-C and run setup again with {options}. {shortcut.sentence}")


def _skipped(source: Source, cause: Finding) -> Finding:
    """Says at once that the source was not taken, and gives the note for the report."""
    message = f"The engine from {source.title} was not taken. {cause.message}"
    source.wanted.workspace.progress.say(message)
    note = finding("prebuilt-skipped", message, evidence=cause.evidence)
    return note.at("warning") if cause.code == "hash-mismatch" else note


def _main_refusal(refusals: list[_Refusal], plan: Plan) -> DoctorError:
    """That of a failed build, or else one for the plan's own backend.

    Among those, a fault in a file tells the user more than a download that failed.
    """

    def rank(refusal: _Refusal) -> tuple[bool, bool, bool]:
        source, error = refusal
        is_fallback = source.wanted.plan.backend != plan.backend
        return source.kind != "build", is_fallback, error.findings[0].code == "download-failed"

    return min(refusals, key=rank)[1]
