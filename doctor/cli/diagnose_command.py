"""`llama-doctor diagnose`: its flags.

The checks and the report are imported only once the proof has started, to run side by side with it.
"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..documents import with_home, write_atomically
from ..errors import DoctorError, usage_error
from ..findings import Finding, Fix, GpuPolicy, has_error
from ..machine.observing import host_asking_drivers
from ..machine.processes import DEFAULT_TIMEOUT_S
from . import options
from .outcome import Outcome
from .running import StderrProgress, reporting, write
from .targets import chosen_target, may_ask

if TYPE_CHECKING:
    from ..diagnosis.diagnose import Diagnosis
    from ..engines.target_choice import Purpose
    from ..setup.installer import SetupState

# Notes of the setup under --fix that the diagnosis after it cannot repeat.
_ONLY_SETUP_KNOWS = ("sync-undoes-install", "backup-kept", "mtmd-missing", "mtmd-mismatch")


def diagnose(
    *,
    path: options.EnginePath = None,
    model: options.Model = None,
    machine: Annotated[Path | None, Option(metavar="FILE", help="Diagnose a saved profile instead.")] = None,
    fix: Annotated[bool, Option("--fix", help="Run setup if it can fix the cause, then look again.")] = False,
    report: Annotated[
        Path | None, Option(metavar="FILE.md", help="Write a redacted bug report in Markdown.")
    ] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    python: options.Python = None,
    yes: options.Yes = False,
    require_gpu: options.RequireGpu = False,
    allow_software_gpu: options.AllowSoftwareGpu = False,
    json: options.Json = False,
    junit: options.Junit = None,
) -> None:
    policy = GpuPolicy(required=require_gpu, allow_software=allow_software_gpu)
    with reporting("diagnose", json=json, junit=junit) as outcome, ExitStack() as stack:
        outcome.data |= {"verdict": "unknown", "proof": None, "fixed": False}
        if sum(given is not None for given in (path, machine, python)) > 1:
            raise usage_error("Give only one of --python, --machine and a path.")
        host = engine = started = None
        if not machine:
            host = stack.enter_context(host_asking_drivers())
            ask = may_ask(json=json, yes=yes)
            purpose: Purpose = "diagnose"
            if fix:
                purpose = "change" if ask else "change-unasked"
            python, engine = chosen_target(path, python, outcome, purpose, ask=ask, policy=policy)
        if fix and (machine or engine):
            raise usage_error(
                "--fix changes a Python environment on this machine, not a profile or programs."
            )
        outcome.for_another_machine = machine is not None
        if host and not engine:
            from ..diagnosis.head_start import head_start

            started = stack.enter_context(head_start(host, python, policy, timeout))
        from ..diagnosis import diagnose as workflow
        from ..machine.profiles import load_profile
        from .diagnosis_report import advice_lines, diagnosis_lines

        profile = load_profile(machine) if machine else None
        how = workflow.DiagnoseOptions(
            python=python,
            engine=engine,
            profile=profile,
            model=model and with_home(model),
            policy=policy,
            timeout_s=timeout,
            beside_neighbours=True,
        )
        diagnosis = workflow.diagnose(how, StderrProgress(), host, started)
        done = None
        try:
            if fix and diagnosis.setup_request and not _engine_is_elsewhere(diagnosis, outcome):
                done = _run_setup(diagnosis, timeout, outcome, yes=yes)
                outcome.data["fixed"] = True
                diagnosis = workflow.diagnose(how, StderrProgress())
        finally:
            _describe(diagnosis, outcome)
            outcome.lines, outcome.closing = diagnosis_lines(diagnosis), advice_lines(diagnosis)
        if done:
            from .setup_report import undo_lines

            outcome.closing[:0] = [*undo_lines(done), ""]
        has_fault = any(found.severity != "info" for found in diagnosis.findings)
        if fix and has_fault and diagnosis.setup_request is None:
            outcome.closing.append("setup cannot mend this; see the fix above.")
        if report:
            _write_report(diagnosis, report, outcome)


def _describe(diagnosis: "Diagnosis", outcome: Outcome) -> None:
    outcome.data |= {"verdict": diagnosis.verdict, "proof": diagnosis.proof}
    findings = diagnosis.findings
    if _engine_is_elsewhere(diagnosis, outcome):
        findings = tuple(map(_pointing_elsewhere, findings))
    outcome.findings += findings


def _engine_is_elsewhere(diagnosis: "Diagnosis", outcome: Outcome) -> bool:
    """Nobody chose this Python and it has no engine, so the application most likely has its own."""
    target = diagnosis.subject.machine.target
    if target is None or target.engine_version or (target.exists and target.origin != "PATH"):
        return False
    return any(note.code == "other-engines" for note in outcome.closing_findings)


def _pointing_elsewhere(found: Finding) -> Finding:
    if not found.has("no-engine"):
        return found
    text = (
        "Examine the copy below that your application uses. For a new project, run llama-doctor setup there."
    )
    return replace(found, fix=Fix(text))


def _run_setup(diagnosis: "Diagnosis", timeout_s: float, outcome: Outcome, *, yes: bool) -> "SetupState":
    """Runs the setup that the diagnosis asks for, and raises if that fails."""
    from ..evidence.setup_fixes import installs_in_place
    from ..setup.installer import SetupOptions, SetupState
    from ..setup.steps import run_setup
    from .diagnosis_report import diagnosis_lines
    from .setup_report import AtTerminal

    request, target = diagnosis.setup_request, diagnosis.subject.machine.target
    assert request is not None
    assert target is not None
    write(sys.stderr, [*diagnosis_lines(diagnosis), ""])
    state = SetupState()
    python = target.python if installs_in_place(diagnosis.subject.machine) else None
    how = SetupOptions(python=python, timeout_s=timeout_s)
    run_setup(request, how, state, AtTerminal(yes=yes), StderrProgress())
    if has_error(state.notes):
        raise DoctorError(*(note for note in state.notes if note.severity == "error"))
    outcome.findings += [note for note in state.notes if note.code in _ONLY_SETUP_KNOWS]
    return state


def _write_report(diagnosis: "Diagnosis", path: Path, outcome: Outcome) -> None:
    from .diagnosis_report import bug_report

    try:
        write_atomically(path, bug_report(diagnosis).encode(errors="backslashreplace"))
    except OSError as error:
        raise usage_error(f"Cannot write {path}: {error.strerror}.") from None
    outcome.closing.append(f"Wrote the report, without user or host names, to {path}")
