"""What `setup` and `diagnose --fix` ask before they change anything, and what they say afterwards."""

import sys
from dataclasses import dataclass

from .. import recipes
from ..errors import DoctorError, InputError
from ..facts import ENGINE
from ..findings import GpuPolicy, finding
from ..machine import invocation
from ..machine.invocation import runnable
from ..planning.shortcuts import Shortcut
from ..setup.installer import SetupState
from ..setup.pinning import Pin
from ..setup.steps import Questions
from ..sources.proposal import Proposal
from ..text_report import finding_lines, size, wrapped
from ..wording import counted
from .plan_command import plan_lines
from .running import write


@dataclass(frozen=True, kw_only=True)
class AtTerminal(Questions):
    """Asks on standard error. With `yes`, it agrees to the plan, but not to another release."""

    yes: bool
    quiet: bool = False  # standard error is for progress events

    def confirm(self, proposal: Proposal, pin: Pin | None) -> None:
        if self.yes and self.quiet:
            return
        warnings = [runnable(found) for found in proposal.plan.findings if found.severity == "warning"]
        blocks = [plan_lines(proposal)]
        if pin:
            blocks.append(pin_lines(pin))
        blocks += map(finding_lines, warnings)
        write(sys.stderr, [line for block in blocks for line in (*block, "")])
        if self.yes:
            return
        if not _has_terminal():
            raise InputError(finding("confirmation-needed", "There is no terminal to ask on."))
        if _answer("Go ahead? [Y/n] ") not in ("", "y", "yes"):
            remedy = "Run again when you are ready."
            raise DoctorError(finding("confirmation-needed", "Declined.", remedy=remedy))

    def takes(self, way_out: Shortcut, reason: str) -> bool:
        if self.yes or not _has_terminal():
            return False
        write(sys.stderr, wrapped(f"{reason} {way_out.sentence}"))
        return _answer(f"Install {way_out.engine_version} instead? [y/N] ") in ("y", "yes")


def _has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _answer(question: str) -> str | None:
    """The line that the user types, or None if the input has ended."""
    print(question, end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.strip().lower() if line else None


def closing_lines(state: SetupState) -> list[str]:
    """What was changed, and what to do next. With the verdict, that is about ten lines."""
    assert state.proposal is not None
    plan, machine = state.proposal.plan, state.proposal.machine
    target, shell = machine.target, machine.system.shell
    assert target is not None
    if not state.installed:
        sentence = f"No package in {target.prefix} was changed."
        if state.proof.engine_version and plan.source != "installed":
            sentence += " The wheel stays in the cache."
        return wrapped(sentence)
    lines = undo_lines(state)
    if later := state.proposal.later_release:
        lines += wrapped(f"That release was kept for your application. --upgrade would try {later}.")
    if state.pin and state.pin.applied:
        lines += pin_lines(state.pin)
    on_software = any(note.code == "vulkan-software-device" for note in state.notes)
    run = ["run", *GpuPolicy(allow_software=on_software).software_flags(), "--", target.python]
    if "server" in state.extras:
        server = [*run, "-m", "llama_cpp.server", "--model", "model.gguf"]
        lines += ["To serve a model:", f"  {invocation.command(server, shell)}"]
    lines += _usage_lines(state)
    lines += wrapped("To give an application the settings that fit, with no edit, start it with run:")
    return [*lines, f"  {invocation.command([*run, 'app.py'], shell)}"]


def undo_lines(state: SetupState) -> list[str]:
    """What a setup that succeeded has changed, and the command that undoes it."""
    assert state.proposal is not None
    plan, machine = state.proposal.plan, state.proposal.machine
    target = machine.target
    assert target is not None
    engine = f"{ENGINE} {plan.release.version} for {recipes.backends()[plan.backend].title}"
    if plan.fork:
        engine += f" from the fork {plan.fork}"
    if not state.changed:
        return wrapped(f"{engine} is already installed in {target.prefix}; nothing was changed.")
    if plan.source == "installed":
        summary = f"Added {', '.join(state.added)} to {engine}."
    elif state.added:
        summary = f"Installed {engine}, with {counted(len(state.added), 'package')} that it needs."
    else:
        summary = f"Installed {engine}."
    rollback = invocation.command(["rollback", "--python", target.python], machine.system.shell)
    return [*wrapped(f"{summary} To undo that:"), f"  {rollback}"]


def _usage_lines(state: SetupState) -> list[str]:
    """The Python that loads a model with the installed engine."""
    assert state.proposal is not None
    plan, code = state.proposal.plan, []
    if environment := plan.build.run_environment:
        code += ["import os", *(f"os.environ[{name!r}] = {value!r}" for name, value in environment.items())]
    code.append("from llama_cpp import Llama")
    advice = "Use it with:"
    if plan.backend == "cpu":
        code.append('llm = Llama("model.gguf")')
    elif state.is_fork:  # whose other arguments may have other names
        code.append('llm = Llama("model.gguf", n_gpu_layers=-1)')
    else:
        advice = "The binding offloads 0 layers and uses no flash attention unless you ask:"
        code.append('llm = Llama("model.gguf", n_gpu_layers=-1, flash_attn=True)')
    return [*wrapped(advice), *(f"  {line}" for line in code)]


def pin_lines(pin: Pin) -> list[str]:
    folder = pin.wheel.parent
    if pin.applied:
        kept = (
            f"This machine's build ({size(pin.wheel.stat().st_size)}) is in {folder}, where git ignores it."
        )
        pinned = f"Pinned the release for {pin.tool} in {pin.file}."
        if not pin.has_build:  # a warning says why
            return [] if pin.wheel_only else wrapped(pinned)
        if pin.wheel_only:
            return wrapped(f"{kept} The project's pin makes {pin.tool} install it from there.")
        commit = (
            f"Commit {pin.file.name}, any lock, and {folder.name}. "
            "Each teammate then gets their own build by running setup in their clone."
        )
        return wrapped(f"{pinned} {kept} {commit}")
    if pin.wheel_only:
        return wrapped(f"The project is pinned, so this machine's build also goes into {folder}.")
    change = ". All that it changes:" if pin.diff else "."
    return [
        *wrapped(f"--pin records the release and keeps this machine's build in {folder}{change}"),
        *(f"  {line}" for line in pin.diff),
    ]
