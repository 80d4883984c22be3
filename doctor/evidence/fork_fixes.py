"""What setup can mend where a fork is installed. It only ever takes that same fork."""

from .. import recipes
from ..findings import Finding, Fix
from ..planning.plan import SetupRequest
from ..planning.subject import Subject


def _installed_name(subject: Subject) -> str | None:
    engine = subject.engine
    return engine.fork.name if engine and engine.fork else None


def fork_request(found: Finding, subject: Subject) -> SetupRequest | None:
    """What to ask of setup, if it knows the installed fork and that has wheels for such a machine."""
    name = _installed_name(subject)
    if name is None or fork_refusal(subject):
        return None
    return SetupRequest(fork=name, upgrade=found.code == "model-newer-than-runtime", policy=subject.policy)


def fork_refusal(subject: Subject) -> Finding | None:
    """Why no wheel of the installed fork would suit, as far as our table knows its builds."""
    name = _installed_name(subject)
    if name is None:
        return None
    from ..planning.fork_choice import ForkChoice, fork_plans

    assert subject.engine is not None
    fork, machine, request = recipes.forks()[name], subject.machine, SetupRequest(policy=subject.policy)
    plans = fork_plans(fork, machine, request)
    choice = ForkChoice(
        fork=fork, machine=machine, request=request, plans=plans, installed=subject.engine.version
    )
    return choice.refusal_by_table()


def as_fix(refusal: Finding) -> Fix:
    """The refusal with its reasons, as the fix of the finding that setup cannot mend."""
    assert refusal.fix is not None
    return Fix(" ".join([refusal.message, *refusal.evidence, refusal.fix.text]))
