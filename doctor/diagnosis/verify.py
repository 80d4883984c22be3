"""Running a proof, and on request the thorough cases and the timing."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..engine_facts import Engine
from ..engines.inspection import inspect_installation, own_vulkan_loader
from ..engines.target_choice import observe
from ..errors import DoctorError, InputError, unreadable, usage_error
from ..evidence.proof.caller import Caller
from ..evidence.proof.generation import ProofJob
from ..evidence.proof.judgement import Expectation, Proof, Verification, judge, place_of
from ..evidence.proof.proving import generating, job_for, observe_engine
from ..evidence.proof.thorough import Bench, CaseResult, all_cases, judge_cases, measure_speed, run_cases
from ..evidence.setup_fixes import with_fix
from ..facts import Machine
from ..findings import DEFAULT_POLICY, Finding, GpuPolicy, Verdict, finding, has_error
from ..machine.observing import live_host, observe_without_python, probe_machine
from ..planning.subject import Subject
from ..planning.windows import with_dll_causes
from ..progress import Progress
from .capability import inspect_engine


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """What to run. With no `python`, `engine` or `caller`, it is the active environment or ./.venv."""

    python: str | None = None
    engine: Engine | None = None  # another program's engine
    caller: Caller | None = None  # this process
    policy: GpuPolicy = DEFAULT_POLICY
    thorough: bool = False
    bench: bool = False


@dataclass(frozen=True)
class VerifyResult:
    verdict: Verdict
    proof: Proof
    findings: tuple[Finding, ...]
    cases: tuple[CaseResult, ...] = ()
    bench: Bench | None = None


def verify(job: ProofJob, options: VerifyOptions, progress: Progress) -> VerifyResult:
    """`job` says what to run; its interpreter, threads and environment are filled in here."""
    if job.model:
        job = replace(job, model=_checked_model(job.model))
    if options.engine and not options.engine.can_run:
        message = f"verify cannot run {options.engine.title}."
        raise usage_error(message, "llama-doctor diagnose reads its files and log.")
    machine, engine = _observe(options)
    subject = Subject(machine, engine, options.policy)
    if options.caller:
        job = options.caller.job(job)
    job = job_for(job, machine, options.policy)
    with progress.task(generating(on_gpu=subject.expects_gpu)):
        seen = observe_engine(engine, job)
    first = judge(seen, job, machine, Expectation.of(subject))
    findings = [*_model_causes(first, job), *first.findings]
    if has_error(findings):
        findings = with_dll_causes(findings, engine.dlls, machine)
        findings = _under_the_override(findings, engine, machine)
    findings = [with_fix(found, subject) for found in findings]
    if engine.interrupted and machine.target:
        message = f"A change to {machine.target.prefix} has not finished."
        findings.insert(0, finding("install-interrupted", message))
    result = VerifyResult(first.verdict, first.proof, tuple(findings))
    gpu_count = sum(place_of(name, machine) == "device" for name in seen.devices or ())
    on_device = first.proof.layers_on_device > 0
    # After wrong output the cases tell which setting is at fault.
    if options.thorough and on_device and seen.stage == "done":
        result = _with_cases(result, gpu_count, job, machine, progress)
    if options.bench and result.verdict != "failed":
        with progress.task("Timing prompts and generation"):
            bench, failure = measure_speed(job, with_device=on_device, cores=machine.resources.cores_usable)
        result = replace(result, bench=bench)
        if failure:
            result = replace(result, findings=(*result.findings, failure))
    return result


def _observe(options: VerifyOptions) -> tuple[Machine, Engine]:
    if options.engine:
        machine = observe_without_python(live_host(), own_vulkan_loader(options.engine))
        return machine, inspect_engine(options.engine, machine)
    if options.caller:
        machine = probe_machine(live_host(), options.caller.target, build_tools=False)
        return machine, options.caller.engine(machine)
    machine = observe(options.python, build_tools=False)
    if machine.target and not machine.target.exists:
        raise DoctorError(finding("python-not-found", "No environment is active, and there is no ./.venv."))
    return machine, inspect_installation(machine)


def _with_cases(
    result: VerifyResult, gpu_count: int, job: ProofJob, machine: Machine, progress: Progress
) -> VerifyResult:
    cases = all_cases(gpu_count)
    with progress.task(f"Comparing {len(cases)} combinations of settings with the CPU") as advance:
        judged, findings = judge_cases(cases, run_cases(cases, job, advance), job, machine)
    verdict = "failed" if has_error(findings) else result.verdict
    return replace(result, verdict=verdict, cases=judged, findings=(*findings, *result.findings))


def _under_the_override(findings: list[Finding], engine: Engine, machine: Machine) -> list[Finding]:
    """If a variable chose the libraries that failed, unsetting it is the fix, as it is in diagnose."""
    if not engine.override:
        return findings
    from .chain import Link, findings_of, folded
    from .static_checks import override_notes

    return findings_of(folded([Link("Package", [*override_notes(engine, machine), *findings])]))


def _checked_model(name: Path) -> Path:
    from ..models.soundness import check_file
    from ..models.stores import locate

    path = locate(name).path
    try:
        with path.open("rb") as stream:
            if stream.read(4) == b"GGUF":
                return path
    except PermissionError as error:
        raise unreadable(f"Cannot read the model {path}: {error.strerror}.") from None
    except OSError:
        pass
    named = [found for found in check_file(path) if found.severity == "error"]
    raise InputError(*named or [finding("model-path-wrong", f"The model {path} is not a file.")])


def _model_causes(result: Verification, job: ProofJob) -> list[Finding]:
    """The faults of the model's file. The engine only says that it failed, or computes with the damage."""
    from ..models.soundness import check_file

    if job.model is None:
        return []
    faults = [found for found in check_file(job.model) if found.severity == "error"]
    if any(found.has("may-be-the-model") for found in result.findings):
        return faults
    return [found for found in faults if found.has("damaged-model")]
