"""`llama-doctor setup`: its flags."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import DoctorError
from ..findings import Finding, GpuPolicy, has_error
from ..machine.processes import DEFAULT_TIMEOUT_S
from ..planning.plan import SetupRequest
from ..progress import EventProgress
from ..setup.installer import SetupOptions, SetupState
from . import options
from .outcome import Outcome
from .running import StderrProgress, reporting, write_event
from .targets import may_ask, names_of, python_to_change, this_command


def setup(
    *,
    backend: options.BackendChoice = "auto",
    engine_version: options.EngineVersion = None,
    upgrade: options.Upgrade = False,
    model: options.ModelToLoad = None,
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
        from .setup_report import AtTerminal

        chosen = None if backend == "auto" else backend
        request = SetupRequest(
            backend=chosen,
            engine_version=engine_version,
            upgrade=upgrade,
            model=model,
            cuda_arch=cuda_arch,
            toolchain=toolchain,
            from_source=from_source,
            offline=offline,
            policy=policy,
            wheel=wheel,
            wheelhouse=wheelhouse,
            variant=variant,
            fork=fork,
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
                model_names=names_of(model),
            )
            events = progress == "json"
            shown = EventProgress(write_event) if events else StderrProgress()
            run_setup(request, how, state, AtTerminal(yes=yes, quiet=events), shown)
            finished = not has_error(state.notes)
            if model and state.installed:
                state.notes += _engines_answer(model, state)
        except DoctorError as error:
            error.findings = tuple(map(_then_setup_again, error.findings))
            raise
        finally:
            _describe(state, outcome, finished=finished, dry_run=dry_run)


def _engines_answer(model: str, state: SetupState) -> list[Finding]:
    """What the engine that is now installed says of the model. Our table only knows its names."""
    from ..engines.target_choice import observe
    from ..models.soundness import examine
    from ..models.stores import locate

    assert state.proposal is not None
    assert state.proposal.machine.target is not None
    machine = observe(state.proposal.machine.target.python, build_tools=False)
    return list(examine(locate(model).path, machine.system, machine.target).findings)


def _then_setup_again(found: Finding) -> Finding:
    """Adds this command to the fix for conda's library, since the engine still has to be installed."""
    if found.code != "gcc-runtime-conflict" or found.fix is None or not found.fix.commands:
        return found
    return replace(found, fix=replace(found.fix, commands=(*found.fix.commands, this_command())))


def _describe(state: SetupState, outcome: Outcome, *, finished: bool, dry_run: bool) -> None:
    from .plan_command import plan_data, plan_lines
    from .setup_report import closing_lines, pin_lines
    from .verify_command import proof_lines, verdict_lines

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
    outcome.brief = True
    if finished:
        outcome.lines = verdict_lines(verdict, state.proof)
    elif state.proof.tokens:
        outcome.lines = proof_lines(verdict, state.proof)
    else:
        outcome.lines = ["Setup did not finish."]
    outcome.closing = closing_lines(state)
