"""The causes that depend on the binding's release or on the rest of the run, and not on one message alone."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ... import recipes
from ...findings import Fix
from ...versions import numbers
from .deciders import Decision
from .rules import Signature, applications
from .runs import LoggedRun

if TYPE_CHECKING:
    from ...planning.model_releases import Name, ReleaseAdvice

# The engine rounds a context up to a multiple of this (src/llama-context.cpp).
_CONTEXT_STEP = 256
_ROOM_FOR_A_REPLY = 256
_KINDS = {"pre-tokenizer type": "pre-tokenizer", "projector type": "projector", "type": "tensor-type"}


def _bug(signature: Signature, fields: dict[str, str], run: LoggedRun) -> Decision | None:
    """None if the release is known not to have the bug, since the message then has another cause."""
    from ...planning.release import known_releases, newest_known

    assert signature.releases is not None
    first, last = signature.releases
    known = run.known
    if known.release and not known.fork:
        installed = numbers(known.release)
        if not numbers(first) <= installed <= numbers(last or known.release):
            return None
    message = f"{signature.says.format_map(fields)} {_affected(first, last, newest_known())}"
    values = {}
    later = [version for version in recipes.releases().archives if last and numbers(version) > numbers(last)]
    if later and not known.fork:  # setup would not replace a fork, whose numbers are its own
        # The newest has the fixes that followed this one, and the most ready-made builds.
        allowed = [version for version in known_releases(known.allowed_releases) if version in later]
        values = {"fixed_in": min(later, key=numbers), "release": next(iter(allowed), newest_known())}
    return Decision(signature.code, message, values=values)


def _affected(first: str, last: str, newest: str) -> str:
    if first == last:
        return f"This is a bug of llama-cpp-python {first}."
    if not last:
        return f"This is a bug of llama-cpp-python from {first} on, and {newest} still has it."
    if not first:
        return f"This is a bug of llama-cpp-python up to {last}."
    return f"This is a bug of llama-cpp-python {first} to {last}."


def _context(signature: Signature, fields: dict[str, str], run: LoggedRun) -> Decision | None:
    message, tokens = signature.says.format_map(fields), int(fields["tokens"])
    needed = tokens + _ROOM_FOR_A_REPLY
    needed += -needed % _CONTEXT_STEP
    if trained := int(run.values.get("trained_context", 0)):
        if tokens >= trained:
            return Decision(signature.code, message, "beyond-training")
        needed = min(needed, trained)
    return Decision(signature.code, message, values={"needed_context": str(needed)})


def _advice(names: list["Name"], run: LoggedRun) -> "ReleaseAdvice":
    from ...planning.model_releases import release_advice

    known = run.known
    return release_advice(names, known.release, fork=known.fork, allowed=known.allowed_releases)


def _model_name(signature: Signature, fields: dict[str, str], run: LoggedRun) -> Decision | None:
    """The engine refused a name in the model's file, which is too new for it or too old."""
    from ...planning.model_releases import SPLIT_EXPERTS, Name, newest_listed

    name = SPLIT_EXPERTS
    if part := fields.get("part", "").lower():
        name = Name(_KINDS.get(part, part), fields["value"])  # type: ignore[arg-type]
    advice, message = _advice([name], run), signature.says.format_map(fields)
    is_too_old = advice.outcome == "earlier"
    if signature.code == "model-legacy-ggml" and not is_too_old:
        return Decision(signature.code, message)
    code = advice.about_model(message).code
    if _is_managed(run):
        return Decision(code, message, remedy=advice.fix)
    if is_too_old:
        return Decision(code, message, "newer-conversion")
    if advice.first:
        return Decision(code, message, values={"first_release": advice.first})
    return Decision(code, message, values={"newest_release": newest_listed()})


def _model_layout(signature: Signature, _: dict[str, str], run: LoggedRun) -> Decision | None:
    """The engine knows the model's names, and refused its tensors or keys."""
    from ...planning.release import newest_known

    if not _is_managed(run):
        return Decision(signature.code, signature.says)
    if run.known.release or run.known.fork:
        return Decision(signature.code, signature.says, remedy=_advice([], run).fix)
    return Decision(signature.code, signature.says, "newest-release", {"release": newest_known()})


def _binding_name(signature: Signature, fields: dict[str, str], run: LoggedRun) -> Decision | None:
    """The application asked the binding for a chat handler or a module that it lacks."""
    from ...planning.model_releases import Name

    name = Name("module", fields.get("module", ""))
    if handler := fields.get("handler"):
        name = Name("handler", handler)
    advice = _advice([name], run)
    message = f"The application uses {name.title}, which this llama_cpp lacks."
    if advice.outcome == "known":
        return Decision("shared-library-not-found", f"{message} Its release has it, so files are missing.")
    code = signature.code if advice.outcome == "fork" else "application-failed"
    if advice.outcome == "later" and advice.first and advice.release:
        return Decision(
            code, message, "later-release", {"first_release": advice.first, "release": advice.release}
        )
    if run.application and not _is_managed(run):  # a frozen application is out of setup's reach
        return Decision(code, message, remedy=Fix(f"{advice.fix.text} Then build the application again."))
    return Decision(code, message, remedy=advice.fix)


def _is_managed(run: LoggedRun) -> bool:
    return run.application is not None and applications()[run.application].managed


RUN_DECIDERS: dict[str, Callable[[Signature, dict[str, str], LoggedRun], Decision | None]] = {
    "bug": _bug,
    "context": _context,
    "model-name": _model_name,
    "model-layout": _model_layout,
    "binding-name": _binding_name,
}
