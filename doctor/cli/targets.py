"""Settling which environment or program a command works on, and telling the user why."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import shells
from ..errors import DoctorError, InputError
from ..findings import DEFAULT_POLICY, Finding, GpuPolicy, finding
from ..machine.seam import Host
from .outcome import Outcome
from .running import write

if TYPE_CHECKING:
    from ..engine_facts import Engine
    from ..engines.candidates import TargetCandidate
    from ..engines.target_choice import Purpose, TargetChoice
    from ..planning.model_releases import Name


def may_ask(*, json: bool, yes: bool = False) -> bool:
    """Whether the user can be asked a question: only at a terminal, and never with --json or --yes."""
    return not (json or yes) and all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))


def this_command(*more: str) -> str:
    """The command line that is running, with further arguments, for a fix to repeat."""
    from ..machine.observing import live_host
    from ..machine.system import probe_shell

    arguments = [argument for argument in sys.argv[1:] if argument != "--json"]
    return shells.command(["llama-doctor", *arguments, *more], probe_shell(live_host()))


def names_of(model: str | None) -> "tuple[Name, ...]":
    """What a release must know in order to load the model of --model."""
    if model is None:
        return ()
    from ..models.needs import model_names

    return tuple(model_names(model))


def chosen_python(
    python: str | None, outcome: Outcome, *, ask: bool = False, system_python: bool = False
) -> str | None:
    """The Python for a command that changes nothing. `python` is the value of --python."""
    chosen, _ = chosen_target(None, python, outcome, "use", ask=ask, system_python=system_python)
    return chosen


def python_to_change(
    python: str | None, outcome: Outcome, *, ask: bool, system_python: bool = False
) -> str | None:
    """The Python for a command that changes it. If nobody can confirm, the project must plainly own it."""
    purpose: Purpose = "change" if ask else "change-unasked"
    chosen, _ = chosen_target(None, python, outcome, purpose, ask=ask, system_python=system_python)
    return chosen


def chosen_target(
    path: Path | None,
    python: str | None,
    outcome: Outcome,
    purpose: "Purpose",
    *,
    ask: bool,
    policy: GpuPolicy = DEFAULT_POLICY,
    system_python: bool = False,
) -> tuple[str | None, "Engine | None"]:
    """A Python, or an engine other than the binding. With neither, the usual environment applies."""
    from ..engines.named_paths import python_named

    if python is not None:
        return python_named(python), None
    from ..engines import target_choice
    from ..engines.target_choice import FoundPython, choose
    from ..machine.observing import live_host
    from ..machine.system import probe_shell

    host = live_host()
    if path is None:
        pick = _ask if ask else None
        choice = choose(host, purpose, pick, system_python=system_python)
        outcome.closing_findings += target_choice.of_choice(choice, probe_shell(host), policy)
        if ask and purpose == "change" and choice.caution:  # before the plan is confirmed
            write(sys.stderr, [choice.caution, ""])
    else:
        choice = _choice_at(path, host, policy, ask=ask)
    chosen = choice.chosen
    if chosen is None:
        return None, None
    if choice.doubt and not (ask and _is_run(chosen) and _agrees_to_run(chosen, choice.doubt)):
        command = target_choice.naming(chosen, outcome.command or "diagnose", probe_shell(host), policy)
        if path is None and chosen.python and (chosen.has_binding or not chosen.engines):
            command = this_command("--python", str(chosen.python))
        return None, _withheld(chosen, target_choice.not_run(chosen, choice.doubt, command), outcome, purpose)
    if chosen.engines and not chosen.has_binding:
        return None, chosen.engines[0]
    python = str(chosen.python or chosen.path)
    if path is None:
        return FoundPython(python), None
    return python, None


def _choice_at(path: Path, host: Host, policy: GpuPolicy, *, ask: bool) -> "TargetChoice":
    """What a path on the command line stands for. If it holds several, the user has to pick one."""
    from ..engines import target_choice
    from ..engines.named_paths import candidates_named, names_itself
    from ..engines.target_choice import TargetChoice, doubt_about
    from ..machine.system import probe_shell

    named = candidates_named(path)
    if len(named) > 1:
        if not ask:
            raise InputError(target_choice.several_in(path, named, probe_shell(host), policy))
        return TargetChoice(_ask(named))
    if names_itself(path, named[0]):
        return TargetChoice(named[0])
    return TargetChoice(named[0], doubt=doubt_about(named[0]))


def _is_run(candidate: "TargetCandidate") -> bool:
    """Whether examining it means running it. Ollama and LM Studio are only ever read."""
    return candidate.python is not None or any(engine.can_run for engine in candidate.engines)


def _withheld(
    candidate: "TargetCandidate", note: Finding, outcome: Outcome, purpose: "Purpose"
) -> "Engine | None":
    """Goes on without running the candidate, and returns the engine whose files diagnose may still read.

    A command that only looks does without the candidate. For one that must run or change it, this raises.
    """
    if purpose not in ("diagnose", "use"):
        raise InputError(note.at("error"))
    engine = candidate.engines[0] if purpose == "diagnose" and candidate.engines else None
    if engine is None:
        outcome.closing_findings[:] = [
            found for found in outcome.closing_findings if found.code != "engine-chosen"
        ]
    if _is_run(candidate):
        outcome.closing_findings.append(note)
    return replace(engine, withheld=True) if engine else None


def _agrees_to_run(candidate: "TargetCandidate", doubt: str) -> bool:
    write(sys.stderr, [f"Found {candidate.description}.", f"Examining it means running it, and {doubt}."])
    print("Run it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _ask(found: Sequence["TargetCandidate"]) -> "TargetCandidate":
    listed = [f"  {number}  {candidate.description}" for number, candidate in enumerate(found, 1)]
    write(
        sys.stderr,
        ["There are several. Which one does your application use? It will be run.", "", *listed, ""],
    )
    numbers = [str(number) for number in range(1, len(found) + 1)]
    while True:
        print(f"Number [1-{len(found)}]: ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline()
        if answer.strip() in numbers:
            return found[int(answer) - 1]
        if not answer:
            raise DoctorError(
                finding("confirmation-needed", "None was chosen.", remedy="Name one with --python.")
            )
