"""Surveying this machine's engine and free memory, and fitting one model or several to them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..engine_facts import Engine, engine_title
from ..engines.site_packages import Layout
from ..errors import DoctorError, InputError, usage_error
from ..evidence.proof.caller import Caller
from ..facts import Machine, Target
from ..findings import (
    DEFAULT_POLICY,
    Finding,
    GpuPolicy,
    about,
    by_severity,
    cpu_only_build,
    finding,
    has_error,
)
from ..machine.system import probe_resources, probe_system
from ..planning.subject import Subject
from .devices import Capacity, EngineUse, capacity_of
from .expected_speed import ExpectedSpeed, expected_of_fit
from .fit import CacheType, Fit, FitRequest
from .fitting import fit_network
from .network import Network
from .projector import Projector, projector_beside, read_projector
from .soundness import Examination, examine, examine_for, recipient_of, with_fixes
from .stores import StoredModel, locate

MAX_DEVICES = 16  # llama_max_devices()


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """What the user asks of a fit. Sizes are in bytes."""

    ctx: int | None = None
    vram: Sequence[int] | None = None
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    flash_attn: bool | None = None
    swa_full: bool = True
    margin: int | None = None
    policy: GpuPolicy = DEFAULT_POLICY
    mmproj: Path | bool = True  # True: the model's own, if it has one
    ask_engine: bool = True  # False where arguments such as kv_overrides would change its answer

    def __post_init__(self) -> None:
        if min([self.margin or 0, *(self.vram or ())]) < 0 or len(self.vram or ()) > MAX_DEVICES:
            raise usage_error(
                f"Sizes cannot be negative, and the engine takes at most {MAX_DEVICES} devices."
            )

    def request(self, machine: Machine) -> FitRequest:
        version = machine.target.engine_version if machine.target else None
        return FitRequest(
            context=self.ctx or None,
            cache_type_k=self.cache_type_k,
            cache_type_v=self.cache_type_v,
            flash_attention=self.flash_attn,
            engine_version=version,
            full_windows=self.swa_full,
        )


@dataclass(frozen=True, kw_only=True)
class FitResult:
    model: StoredModel
    fit: Fit | None  # None when the model is unsound
    findings: tuple[Finding, ...]
    machine: Machine
    engine_lacks_gpu: bool = False
    expected_speed: ExpectedSpeed | None = None
    unchecked: str | None = None


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Everything that fitting needs, so that it looks at nothing more."""

    subject: Subject
    capacity: Capacity
    live: bool  # this machine, not a profile
    examinations: dict[StoredModel, Examination] = field(default_factory=dict)


def run_fit(
    name: str | Path,
    *,
    machine: Machine | None = None,
    installation: Engine | None = None,
    python: str | Caller | None = None,
    **choices: Any,
) -> FitResult:
    """One model; `choices` are FitOptions. A bad model is a finding, and bad options raise DoctorError."""
    model, options = locate(name), FitOptions(**choices)
    return fit_model(model, survey([model], options, machine, installation, python), options)


def survey(
    models: Sequence[StoredModel],
    options: FitOptions,
    machine: Machine | None = None,
    installation: Engine | None = None,
    python: str | Caller | None = None,
) -> Survey:
    """Looks at the models and at the machine. A given `machine` is a profile, whose Python is never run."""
    from ..engines.inspection import inspect_installation
    from ..engines.target_choice import users_python
    from ..machine.observing import live_host, probe_machine

    if machine and python:
        raise usage_error("--machine describes the target itself, so --python does not apply.")
    if machine:
        subject = Subject(machine, installation, policy=options.policy)
        by_header = _examined(models, lambda path: examine_for(path, subject, ask_engine=False))
        return survey_of(subject, by_header, options, live=False)
    host = live_host()
    system = probe_system(host)
    inspect: Callable[[Machine], Engine] = inspect_installation
    target: Target | None
    may_ask = options.ask_engine
    if isinstance(python, Caller):
        target, inspect = python.target, python.engine
        may_ask = may_ask and python.is_like_a_new_one
    else:
        target = users_python(host, python)
    asked = target if may_ask else None
    with ThreadPoolExecutor(max_workers=1) as pool:  # both mostly wait for child processes
        examining = pool.submit(_examined, models, lambda path: examine(path, system, asked))
        if options.vram is None:
            machine = probe_machine(host, target, build_tools=False)
        else:
            machine = Machine(system, resources=probe_resources(host), target=target)
        subject = Subject(machine, inspect(machine), policy=options.policy)
        examined = {model: with_fixes(one, subject) for model, one in examining.result().items()}
    return survey_of(subject, examined, options, live=True)


def survey_of(
    subject: Subject, examinations: dict[StoredModel, Examination], options: FitOptions, *, live: bool
) -> Survey:
    """The survey for a caller that has looked at the machine and the models already."""
    engine = engine_use(subject, live=live)
    capacity = capacity_of(subject.machine, engine, options.vram, options.margin, options.policy)
    return Survey(subject=subject, capacity=capacity, live=live, examinations=examinations)


def _examined(
    models: Sequence[StoredModel], check: Callable[[Path], Examination]
) -> dict[StoredModel, Examination]:
    with ThreadPoolExecutor(max_workers=4) as pool:
        return dict(zip(models, pool.map(check, (model.path for model in models)), strict=True))


def engine_use(subject: Subject, *, live: bool) -> EngineUse:
    """What the engine's files and setup's receipt say of how it uses GPUs."""
    from ..engines.receipt import read_receipt

    installation, target = subject.engine, subject.machine.target
    if installation is None or installation.binary is None:
        return EngineUse()
    backends, last = tuple(subject.built_backends), installation.last_setup
    if live and target and last and last.state == "intact" and (receipt := read_receipt(Layout(target))):
        return EngineUse(backends, receipt.proved_on, receipt.proof_memory_bytes)
    return EngineUse(backends)


def fit_model(model: StoredModel, seen: Survey, options: FitOptions) -> FitResult:
    """Fits one of the survey's models."""
    from ..evidence.proof.failures import memory_taken

    examined, machine = seen.examinations[model], seen.subject.machine
    request = options.request(machine)
    if examined.network is None:
        return FitResult(model=model, fit=None, findings=examined.findings, machine=machine)
    projector, faults = _judged_projector(model, examined.network.width, seen.subject, options)
    fit, notes = fit_network(examined.network, seen.capacity, request, machine.system.arch, projector)
    unusable = _unusable_gpu(seen, options)
    is_short = fit.n_gpu_layers < fit.layers_total or fit.n_ctx < (options.ctx or fit.n_ctx_train)
    taken = []
    if seen.live and fit.devices and is_short:
        taken = memory_taken(machine)
    if fit.n_gpu_layers == fit.layers_total:
        taken = [found.at("info") for found in taken]
    findings = (*examined.findings, *faults, *unusable, *taken, *notes)
    return FitResult(
        model=model,
        fit=replace(fit, embedding=examined.network.embeds, findings=tuple(by_severity(findings))),
        findings=findings,
        machine=machine,
        engine_lacks_gpu=bool(unusable),
        expected_speed=expected_of_fit(examined.network, fit, request, machine),
        unchecked=examined.unchecked,
    )


def _judged_projector(
    model: StoredModel, width: int, subject: Subject, options: FitOptions
) -> tuple[Projector | None, list[Finding]]:
    """The projector to count, and its faults. One that only lies beside the model is no reason to fail."""
    from ..evidence.setup_fixes import with_fix
    from .acceptance import projector_acceptance

    projector = _projector_of(model, width, choice=options.mmproj)
    if projector is None:
        return None, []
    mismatch = projector.mismatch(Path(model.name).name, width)
    if mismatch:
        faults = [mismatch]
    else:
        unknown = projector_acceptance(projector.path.name, projector.kinds, recipient_of(subject))
        faults = [with_fix(found, subject) for found in unknown]
    if isinstance(options.mmproj, Path):
        return projector, faults
    warnings = [found.at_most_warning() for found in faults]
    if mismatch:
        return None, warnings
    return projector, warnings


def _projector_of(model: StoredModel, width: int, *, choice: Path | bool) -> Projector | None:
    if isinstance(choice, Path):
        return read_projector(choice)
    if not choice:
        return None
    if model.projector:
        return read_projector(model.projector)
    return projector_beside(model.path, width)


def _unusable_gpu(seen: Survey, options: FitOptions) -> list[Finding]:
    """A GPU that is there, or that --vram stands for, and that the installed engine cannot use."""
    from ..evidence.setup_fixes import with_fix

    subject, target = seen.subject, seen.subject.machine.target
    if subject.engine is None or subject.engine.binary is None:
        return []
    version = target.engine_version if target else None
    engine = engine_title(version)
    if options.vram is not None:
        if subject.built_backends or not any(options.vram):
            return []
        return [cpu_only_build(engine, effect="these figures hold only for another build").at("warning")]
    for_any_engine = capacity_of(subject.machine, EngineUse(), None, None, options.policy).devices
    if seen.capacity.devices or not for_any_engine:
        return []
    gpu, effect = for_any_engine[0].name, "these figures are for the CPU"
    if subject.built_backends:
        idle = f"so the {gpu} is idle and {effect}"
        found = finding("backend-mismatch", f"{engine} is built for {subject.built_backends[0]}, {idle}.")
    else:
        found = cpu_only_build(engine, idle_gpu=gpu, effect=effect)
    if not subject.expects_gpu:
        found = found.at("info")
    return [with_fix(found, subject)]


def fit_table(seen: Survey, options: FitOptions, *, named: bool) -> tuple[list[FitResult], list[Finding]]:
    """A result for each model, and what the table does not show. Only a `named` model's fault is an error."""
    from ..evidence.proof.failures import memory_taken

    quiet = replace(seen, live=False)  # the driver is asked for its processes once, not for each model
    results = [_fit_or_refusal(model, quiet, options) for model in seen.examinations]
    findings = list(seen.capacity.findings)
    if seen.live:
        findings += memory_taken(seen.subject.machine)
    for result in results:
        for found in result.findings:
            if found.has("wrong-build"):
                findings.append(found)
            elif found.code == "context-limited":  # said once, without one model's figure
                findings.append(replace(found, evidence=()))
            elif found.severity != "info" and found.code != "partial-offload" and found not in findings:
                if not named:
                    found = found.at("warning")
                findings.append(about(result.model.name, found))
    return results, findings


def _fit_or_refusal(model: StoredModel, seen: Survey, options: FitOptions) -> FitResult:
    try:
        return fit_model(model, seen, options)
    except DoctorError as error:  # a cache type that this model cannot have, or a broken projector
        return FitResult(model=model, fit=None, findings=error.findings, machine=seen.subject.machine)


@dataclass(frozen=True)
class SurveyedModel:
    model: StoredModel
    network: Network
    seen: Survey


def surveyed_model(name: str | Path, options: FitOptions, python: str | Caller | None) -> SurveyedModel:
    """Raises DoctorError unless the model is sound."""
    model = locate(name)
    seen = survey([model], options, python=python)
    examined = seen.examinations[model]
    if examined.network is None or has_error(examined.findings):
        findings = by_severity(examined.findings)
        if examined.findings[0].has("missing-input"):
            raise InputError(*findings)
        raise DoctorError(*findings)
    return SurveyedModel(model, examined.network, seen)
