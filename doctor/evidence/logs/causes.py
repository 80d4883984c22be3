"""The causes that a run's messages name, with each consequence folded under its cause."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import get_args

from ...findings import Fix
from .binding_causes import RUN_DECIDERS
from .deciders import DECIDERS, Decision
from .known import BINDING
from .rules import UNDECIDED, Effect, Signature, about
from .runs import LoggedRun
from .scanning import Hit

_RANK = get_args(Effect)
_MOST_HITS = 3


@dataclass(frozen=True)
class Cause:
    code: str
    message: str
    effect: Effect
    hits: tuple[Hit | None, ...]
    _: KW_ONLY
    line: int = 0
    tentative: bool = False
    consequences: tuple[Hit | None, ...] = ()
    fix: str = ""  # an entry of fixes.toml other than the code's own
    values: dict[str, str] = field(default_factory=dict)  # what the message said, for the fix to quote
    despite_devices: bool = False
    independent: bool = False
    last_resort: bool = False
    remedy: Fix | None = None  # in place of any entry of fixes.toml


def causes_in(run: LoggedRun) -> list[Cause]:
    """One cause for each code. Those that stopped the run come first, and the rest in the log's order."""
    by_code: dict[str, Cause] = {}
    named = list(_named(run))
    if any(cause.effect == "fatal" and not cause.last_resort and not _is_vague(cause) for cause in named):
        named = [cause for cause in named if not cause.last_resort]
    decided = (cause for cause in named if cause.code != UNDECIDED)
    # Of two messages with one code, the one with a fix of its own is the more exact.
    for cause in sorted(
        decided, key=lambda cause: (cause.tentative, _rank(cause), not cause.fix, cause.line)
    ):
        first = by_code.setdefault(cause.code, cause)
        if first is not cause and len(first.hits) < _MOST_HITS:
            by_code[cause.code] = replace(
                first, hits=first.hits + cause.hits, line=min(first.line, cause.line)
            )
    return folded(sorted(by_code.values(), key=lambda cause: (_rank(cause), cause.line)))


def _is_vague(cause: Cause) -> bool:
    return cause.code == UNDECIDED and cause.tentative


def candidates_in(run: LoggedRun, effect: Effect) -> Cause | None:
    """The first message of that effect which narrows the cause down without deciding it."""
    undecided = [cause for cause in _named(run) if cause.code == UNDECIDED and cause.effect == effect]
    return min(undecided, key=lambda cause: (cause.tentative, cause.line), default=None)


def _rank(cause: Cause) -> int:
    return _RANK.index(cause.effect)


def _named(run: LoggedRun) -> Iterator[Cause]:
    for signature in filter(run.applies, run.suspects):
        for hit in run.suspects[signature].values():
            if decision := _decision(signature, hit, run):
                values = hit.fields | decision.values
                if signature.turn_on:
                    values["turn_on"] = signature.turn_on
                yield Cause(
                    decision.code,
                    decision.message,
                    signature.effect,
                    hits=(hit, *map(run.mark, _worth_quoting(signature))),
                    line=hit.number,
                    tentative=signature.tentative,
                    fix=decision.fix or signature.fix,
                    values=values,
                    despite_devices=signature.despite_devices,
                    independent=signature.independent,
                    last_resort=signature.last_resort,
                    remedy=decision.remedy,
                )


def _worth_quoting(signature: Signature) -> list[str]:
    """The marks that it needs, without those that only say whose output this is."""
    return [name for name in signature.needs if name not in (BINDING, "binding-frame")]


def _decision(signature: Signature, hit: Hit, run: LoggedRun) -> Decision | None:
    if signature.decide in RUN_DECIDERS:
        return RUN_DECIDERS[signature.decide](signature, hit.fields, run)
    if signature.decide:
        return DECIDERS[signature.decide](signature, hit.fields)
    return Decision(signature.code, signature.says.format_map(hit.fields))


def folded(causes: list[Cause]) -> list[Cause]:
    """Moves each cause that another one leads to into that one's consequences."""
    kept = {cause.code: cause for cause in causes}
    for cause in reversed(causes):
        root = next((other for other in kept.values() if _leads_to(other, cause)), None)
        if root:
            consequence = kept.pop(cause.code)
            kept[root.code] = replace(
                root,
                effect=min(root.effect, cause.effect, key=_RANK.index),
                consequences=(*root.consequences, consequence.hits[0], *consequence.consequences),
            )
    return sorted(kept.values(), key=_rank)


def _leads_to(root: Cause, other: Cause) -> bool:
    if root.code == other.code:
        return False
    if root.code in about(other.code).follows:
        return True
    if not other.tentative or root.tentative:
        return False
    if other.effect == "fatal":
        return root.effect == "fatal"
    return about(root.code).hides_gpu
