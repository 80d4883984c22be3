"""`llama-doctor setup`: its flags, and its report."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import DoctorError, InputError
from ..facts import ENGINE, Target
from ..findings import Finding, GpuPolicy, finding, has_error
from ..machine import invocation
from ..machine.invocation import runnable
from ..machine.processes import DEFAULT_TIMEOUT_S
from ..planning.plan import Plan, SetupRequest
from ..progress import EventProgress
from ..setup.installer import SetupOptions, SetupState
from ..setup.pinning import Pin
from ..sources.proposal import Proposal
from ..text_report import finding_lines, size, wrapped
from . import options
from .outcome import Outcome
from .running import StderrProgress, reporting, write, write_event
from .targets import may_ask, python_to_change, this_command


def closing_lines(state: SetupState) -> list[str]:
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
    if state.pin and state.pin.applied:
        lines += pin_lines(state.pin)
    on_software = any(note.code == "vulkan-software-device" for note in state.notes)
    flags = GpuPolicy(allow_software=on_software).software_flags()
    tune = ["tune", "model.gguf", "--python", target.python, *flags]
    lines += ["To measure a model's fastest settings on this machine:", ""]
    lines += [f"  {invocation.command(tune, shell)}", ""]
    lines += _usage_lines(state, plan)
    run = ["run", *flags, "--", target.python]
    lines += ["", *wrapped("To give an application the settings that fit, with no edit, start it with run:")]
    lines += ["", f"  {invocation.command([*run, 'app.py'], shell)}"]
    if "server" in state.extras:
        server = [*run, "-m", "llama_cpp.server", "--model", "model.gguf"]
        lines += ["", "To serve a model:", "", f"  {invocation.command(server, shell)}"]
    return lines


def undo_lines(state: SetupState) -> list[str]:
    """What a setup that succeeded has changed, and the command that undoes it."""
    assert state.proposal is not None
    machine = state.proposal.machine
    assert machine.target is not None
    lines = wrapped(_summary(state, state.proposal.plan, machine.target))
    if state.changed:
        rollback = invocation.command(["rollback", "--python", machine.target.python], machine.system.shell)
        lines += ["", f"  {rollback}", ""]
    return lines


def _summary(state: SetupState, plan: Plan, target: Target) -> str:
    engine, added = f"{ENGINE} {plan.release.version}", ", ".join(state.added)
    if plan.fork:
        engine += f" from the fork {plan.fork}"
    if not state.changed:
        return f"{engine} is already installed in {target.prefix}; nothing was changed."
    if plan.source == "installed":
        return f"Added {added} to {engine} in {target.prefix}. To undo that:"
    if added:
        return f"Installed {engine} in {target.prefix}, with {added}. To undo that:"
    return f"Installed {engine} in {target.prefix}. To undo that:"


def _usage_lines(state: SetupState, plan: Plan) -> list[str]:
    """The Python that loads a model with the installed engine."""
    code = []
    if environment := plan.build.run_environment:
        code += ["import os", *(f"os.environ[{name!r}] = {value!r}" for name, value in environment.items())]
    code.append("from llama_cpp import Llama")
    advice = "Use it with:"
    if plan.backend == "cpu":
        code.append('llm = Llama("model.gguf")')
    elif state.is_fork:  # whose other arguments may have other names
        code.append('llm = Llama("model.gguf", n_gpu_layers=-1)')
    else:
        advice = "The binding offloads 0 layers and leaves flash attention off unless you ask. The fast way:"
        code.append('llm = Llama("model.gguf", n_gpu_layers=-1, flash_attn=True)')
    return [*wrapped(advice), "", *(f"  {line}" for line in code)]


def pin_lines(pin: Pin) -> list[str]:
    folder = pin.wheel.parent
    if pin.applied:
        kept = (
            f"This machine's build ({size(pin.wheel.stat().st_size)}) is in {folder}, where git ignores it."
        )
        pinned = f"Pinned the release for {pin.tool} in {pin.file}."
        if not pin.has_build:  # a warning says why
            return [] if pin.wheel_only else [*wrapped(pinned), ""]
        if pin.wheel_only:
            return [*wrapped(f"{kept} The project's pin makes {pin.tool} install it from there."), ""]
        commit = (
            f"Commit {pin.file.name}, any lock, and {folder.name}. "
            "Each teammate then gets their own build by running setup in their clone."
        )
        return [*wrapped(f"{pinned} {kept} {commit}"), ""]
    if pin.wheel_only:
        return wrapped(f"The project is pinned, so this machine's build also goes into {folder}.")
    change = ". All that it changes:" if pin.diff else "."
    return [
        *wrapped(f"--pin records the release and keeps this machine's build in {folder}{change}"),
        *(f"  {line}" for line in pin.diff),
    ]


def confirm_plan(proposal: Proposal, pin: Pin | None, *, yes: bool, quiet: bool = False) -> None:
    from .plan_command import plan_lines

    if yes and quiet:
        return
    warnings = [runnable(found) for found in proposal.plan.findings if found.severity == "warning"]
    blocks = [plan_lines(proposal)]
    if pin:
        blocks.append(pin_lines(pin))
    blocks += map(finding_lines, warnings)
    write(sys.stderr, [line for block in blocks for line in (*block, "")])
    if yes:
        return
    if sys.stdin is None or not sys.stdin.isatty():
        raise InputError(finding("confirmation-needed", "There is no terminal to ask on."))
    print("Go ahead? [Y/n] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer or answer.strip().lower() not in ("", "y", "yes"):
        raise DoctorError(finding("confirmation-needed", "Declined.", remedy="Run again when you are ready."))


def setup(
    *,
    backend: options.BackendChoice = "auto",
    engine_version: options.EngineVersion = None,
    cuda_arch: options.CudaArch = None,
    toolchain: options.Toolchain = "auto",
    from_source: options.FromSource = False,
    wheel: options.Wheel = None,
    libraries: options.Libraries = None,
    no_compile: options.NoCompile = False,
    cpu_fallback: options.CpuFallback = False,
    extras: options.Extras = None,
    wheelhouse: options.WheelhouseOption = None,
    variant: options.Variant = None,
    fork: options.ForkName = None,
    upgrade: options.Upgrade = False,
    replace_fork: options.ReplaceFork = False,
    break_system_packages: options.BreakSystemPackages = False,
    offline: options.Offline = False,
    for_profile: options.For = None,
    no_proof: options.NoProof = False,
    pin: Annotated[
        bool,
        Option("--pin", help="Pin the release, so that uv, Poetry or pip keeps each machine's own build."),
    ] = False,
    pin_file: Annotated[
        Path | None, Option(metavar="FILE", help="Pin in this pyproject.toml or requirements file.")
    ] = None,
    dry_run: options.DryRun = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    python: options.Python = None,
    yes: options.Yes = False,
    require_gpu: options.RequireGpu = False,
    allow_software_gpu: options.AllowSoftwareGpu = False,
    progress: options.ProgressFormat = "text",
    json: options.Json = False,
    junit: options.Junit = None,
) -> None:
    policy = GpuPolicy(required=require_gpu, allow_software=allow_software_gpu)
    with reporting("setup", json=json, junit=junit) as outcome:
        from ..machine.profiles import load_profile
        from ..setup.steps import run_setup

        chosen = None if backend == "auto" else backend
        request = SetupRequest(
            backend=chosen,
            engine_version=engine_version,
            cuda_arch=cuda_arch,
            toolchain=toolchain,
            from_source=from_source,
            offline=offline,
            policy=policy,
            wheel=wheel,
            wheelhouse=wheelhouse,
            variant=variant,
            fork=fork,
            upgrade=upgrade,
            replace_fork=replace_fork,
            break_system_packages=break_system_packages,
            libraries=libraries,
            no_compile=no_compile,
            cpu_fallback=cpu_fallback,
            extras=tuple(extras or ()),
        )
        state, finished = SetupState(), False
        try:
            python = python_to_change(
                python, outcome, ask=may_ask(json=json, yes=yes), system_python=break_system_packages
            )
            hardware = load_profile(for_profile).machine if for_profile else None
            how = SetupOptions(
                python=python,
                hardware=hardware,
                proof=not no_proof,
                dry_run=dry_run,
                timeout_s=timeout,
                pin=pin or bool(pin_file),
                pin_file=pin_file,
            )
            events = progress == "json"
            shown = EventProgress(write_event) if events else StderrProgress()
            run_setup(request, how, state, partial(confirm_plan, yes=yes, quiet=events), shown)
            finished = not has_error(state.notes)
        except DoctorError as error:
            error.findings = tuple(map(_then_setup_again, error.findings))
            raise
        finally:
            _describe(state, outcome, finished=finished, dry_run=dry_run)


def _then_setup_again(found: Finding) -> Finding:
    """Adds this command to the fix for conda's library, since the engine still has to be installed."""
    if found.code != "gcc-runtime-conflict" or found.fix is None or not found.fix.commands:
        return found
    return replace(found, fix=replace(found.fix, commands=(*found.fix.commands, this_command())))


def _describe(state: SetupState, outcome: Outcome, *, finished: bool, dry_run: bool) -> None:
    from .plan_command import plan_data, plan_lines
    from .verify_command import proof_lines

    proposal = state.proposal
    # A GPU build that ran on the CPU has failed; "cpu" would read as the state of the environment.
    verdict = state.verdict if finished else "failed"
    outcome.findings += state.notes
    outcome.data |= {
        "verdict": verdict,
        "changed": state.changed,
        "pin": state.pin,
        "proof": state.proof,
        "plan": None,
    }
    if proposal is None:
        return
    outcome.data["plan"] = plan_data(proposal)
    if dry_run or has_error(proposal.plan.findings):
        outcome.lines = plan_lines(proposal)
        if state.pin:
            outcome.lines += ["", *pin_lines(state.pin)]
        return
    if finished or state.proof.tokens:
        outcome.lines = proof_lines(verdict, state.proof)
    else:
        outcome.lines = ["Setup did not finish."]
    outcome.closing = closing_lines(state)
