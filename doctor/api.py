"""The public API. Import it from the package: `from llama_doctor import require_gpu`."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from . import api_arguments
from .errors import DoctorError, usage_error
from .findings import OFFLOADED, Finding, Fix, GpuPolicy, Verdict, by_severity, finding, has_error
from .machine.frozen import is_frozen
from .models.fit import CacheType, Fit
from .planning.subject import Subject
from .progress import Progress
from .report import Report, lines_of

if TYPE_CHECKING:
    from llama_cpp import Llama

    from .evidence.proof.caller import Caller
    from .evidence.proof.judgement import Proof
    from .models.survey import FitOptions
    from .speed.remembered_proof import ReadyToLoad

__all__ = [
    "DoctorError",
    "Finding",
    "Fit",
    "Fix",
    "GpuNotUsedError",
    "Report",
    "diagnose",
    "fit",
    "load",
    "require_gpu",
    "verify",
]

StrPath = str | os.PathLike[str]
Size = int | str  # bytes, or as in "8G"


class GpuNotUsedError(DoctorError):
    """The engine does not run on a GPU. The error's text has the cause and the fix."""

    def __init__(self, report: Report) -> None:
        super().__init__(*report.findings)
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[Report]]:
        return type(self), (self.report,)

    def __str__(self) -> str:
        faults = [found for found in self.findings if found.severity != "info"]
        return "\n".join(
            [f"llama.cpp does not run on a GPU here (verdict: {self.report.verdict}).", *lines_of(faults)]
        )


def _failure(findings: Sequence[Finding]) -> DoctorError:
    """The error for an engine that does not run. Its text has the fix, since a traceback shows no more."""
    error = DoctorError(*findings)
    error.args = ("\n".join(lines_of(found for found in findings if found.severity != "info")),)
    return error


def _python(python: StrPath | None) -> "str | Caller":
    """This process, unless another interpreter is named."""
    from .evidence.proof.caller import this_process

    if python is not None and (named := api_arguments.file_name(python, "python")) != sys.executable:
        return named
    return this_process()


def _python_for_child(python: StrPath | None) -> "str | Caller":
    """As `_python`, for a function that generates in a child process."""
    if is_frozen() and (python is None or api_arguments.file_name(python, "python") == sys.executable):
        raise usage_error(
            "A frozen application has no Python in which to try its engine. "
            "load(model, require_gpu=True) checks where the layers went in this process."
        )
    return _python(python)


def _report(
    python: "str | Caller", verdict: Verdict, findings: Iterable[Finding], proof: "Proof | None"
) -> Report:
    if isinstance(python, str):
        return Report(verdict, tuple(by_severity(findings)), proof)
    # This process has no engine, so one that the child found is not its own.
    if python.package is None and (python.installed or verdict != "failed"):
        return Report("failed", (python.missing_engine(),))
    return Report(verdict, tuple(map(python.with_own_fix, by_severity(findings))), proof)


def _diagnosis(python: "str | Caller", **options: Any) -> "tuple[Report, Subject]":
    from .diagnosis import diagnose as workflow

    if isinstance(python, str):
        how = workflow.DiagnoseOptions(python=python, **options)
    else:
        how = workflow.DiagnoseOptions(caller=python, **options)
    diagnosis = workflow.diagnose(how, Progress())
    return _report(python, diagnosis.verdict, diagnosis.findings, diagnosis.proof), diagnosis.subject


def diagnose(
    *,
    model: StrPath | None = None,
    python: StrPath | None = None,
    require_gpu: bool = False,
    allow_software_gpu: bool = False,
    timeout: float | None = None,
) -> Report:
    """Why is the GPU not used? It is about this process unless `python` names another. Changes nothing."""
    report, _ = _diagnosis(
        model=api_arguments.optional_path(model, "model"),
        policy=api_arguments.policy(required=require_gpu, allow_software=allow_software_gpu),
        timeout_s=api_arguments.seconds(timeout),
        python=_python_for_child(python),
    )
    return report


def verify(
    *,
    model: StrPath | None = None,
    gpu_layers: int = -1,
    thorough: bool = False,
    python: StrPath | None = None,
    require_gpu: bool = False,
    allow_software_gpu: bool = False,
    timeout: float | None = None,
) -> Report:
    """Generates a few tokens in a child process, and reports where the layers ran."""
    from .diagnosis import verify as workflow
    from .evidence.proof.generation import ProofJob

    job = ProofJob(
        model=api_arguments.optional_path(model, "model"),
        gpu_layers=api_arguments.layers(gpu_layers, "gpu_layers"),
        timeout_s=api_arguments.seconds(timeout),
    )
    policy = api_arguments.policy(required=require_gpu, allow_software=allow_software_gpu)
    thorough = api_arguments.flag(thorough, "thorough")
    target = _python_for_child(python)
    if isinstance(target, str):
        how = workflow.VerifyOptions(python=target, policy=policy, thorough=thorough)
    else:
        how = workflow.VerifyOptions(caller=target, policy=policy, thorough=thorough)
    result = workflow.verify(job, how, Progress())
    return _report(target, result.verdict, result.findings, result.proof)


def require_gpu(
    *, python: StrPath | None = None, allow_software_gpu: bool = False, timeout: float | None = None
) -> Report:
    """For an application's start-up. Raises GpuNotUsedError unless layers were seen to run on a GPU."""
    policy = api_arguments.policy(required=True, allow_software=allow_software_gpu)
    timeout_s, target = api_arguments.seconds(timeout), _python_for_child(python)
    report, _ = _proved(target, policy=policy, timeout_s=timeout_s)
    if not isinstance(target, str) and "llama_cpp" in sys.modules:
        _require_device_here()
    return report


def _proved(python: "str | Caller", **options: Any) -> "tuple[Report, Subject]":
    """Raises unless the engine runs as it should, and leaves this process able to do the same."""
    from .launch_record import this_launch
    from .speed.loading import show_software_device

    report, subject = _diagnosis(python, **options)
    if report.verdict in OFFLOADED:
        if subject.policy.allow_software:
            show_software_device(subject.machine)
    elif report.verdict == "cpu" and this_launch.accepts_cpu and not subject.policy.required:
        pass  # ensure_engine() has reported why the GPU is idle.
    elif subject.expects_gpu:
        raise GpuNotUsedError(report)
    elif report.verdict != "cpu":
        raise _failure(report.findings)
    return report, subject


def _checked_in_bundle(caller: "Caller", policy: GpuPolicy) -> tuple[Subject, bool]:
    """As `_proved`, as far as a frozen application can tell. Also returns whether the engine lists a GPU."""
    from .speed.bundled import examine_bundle

    bundled = examine_bundle(caller, policy)
    if bundled.outlook == "failed":
        raise _failure(bundled.findings)
    if bundled.outlook == "cpu" and bundled.subject.expects_gpu:
        raise GpuNotUsedError(Report("cpu", tuple(bundled.findings)))
    return bundled.subject, bundled.outlook == "gpu"


def _require_device_here() -> None:
    """Raises if this process's engine lacks the GPU that the child's had. It looks for devices only once."""
    from .speed.loading import unseen_gpu

    if unseen := unseen_gpu():
        raise GpuNotUsedError(Report("cpu", (unseen,)))


def load(
    model: StrPath,
    *,
    require_gpu: bool = False,
    allow_software_gpu: bool = False,
    vram: Size | Sequence[Size] | None = None,
    margin: Size | None = None,
    timeout: float | None = None,
    **overrides: Any,
) -> "Llama":
    """A Llama with the tuned settings if they still fit, else with fit's. `overrides` go to Llama().

    Raises GpuNotUsedError rather than leave a usable GPU idle, and DoctorError for an unsound model.
    """
    from .evidence.proof.caller import this_process
    from .models.survey import FitOptions
    from .speed import loading as workflow
    from .speed.remembered_proof import ProofMemory

    name, overrides = api_arguments.file_name(model, "model"), api_arguments.overrides(overrides)
    policy = api_arguments.policy(required=require_gpu, allow_software=allow_software_gpu)
    timeout_s = api_arguments.seconds(timeout)
    options = FitOptions(
        vram=api_arguments.vram(vram),
        margin=api_arguments.size(margin, "margin"),
        policy=policy.not_required(),
        ask_engine=not overrides.get("kv_overrides"),
    )
    cpu_arguments = workflow.asks_for_cpu(overrides, options.vram)
    if cpu_arguments and policy.required:
        message = f"With {cpu_arguments} no layer runs on a GPU, and require_gpu=True was passed too."
        remedy = "Leave out one or the other."
        raise GpuNotUsedError(Report("cpu", (finding("gpu-layers-zero", message, remedy=remedy),)))
    proof_policy = None if cpu_arguments else policy
    if is_frozen():  # Nothing is proven in a child, so there is nothing to remember.
        bundled = _examined_anew(name, options, this_process(), proof_policy, timeout_s)
        return _loaded(bundled, overrides, options, timeout_s)[0]
    memory = ProofMemory(name, policy, asks_for_cpu=bool(cpu_arguments))
    if ready := memory.recall(options):
        if ready.on_gpu and policy.allow_software:
            workflow.show_software_device(ready.machine)
        with suppress(DoctorError):  # A new proof then gives the whole diagnosis.
            llama, is_checked = _loaded(ready, overrides, options, timeout_s)
            if is_checked:
                return llama
            del llama
        memory.forget()
    caller = this_process()
    ready = _examined_anew(name, options, caller, proof_policy, timeout_s)
    llama, is_checked = _loaded(ready, overrides, options, timeout_s)
    has_probed = not cpu_arguments or options.vram is None
    if is_checked and has_probed:
        memory.remember(ready, may_ask_engine=caller.is_like_a_new_one)
    return llama


def _examined_anew(
    name: str, options: "FitOptions", caller: "Caller", policy: GpuPolicy | None, timeout_s: float
) -> "ReadyToLoad":
    """Examines the model and the machine, and proves the engine unless there is no `policy` to meet."""
    from .models.survey import survey_of, surveyed_model
    from .speed.remembered_proof import ReadyToLoad

    found = surveyed_model(name, options, caller)
    if policy is None:
        return ReadyToLoad(found=found, machine=found.seen.subject.machine, on_gpu=False)
    if is_frozen():
        subject, on_gpu = _checked_in_bundle(caller, policy)
    else:
        report, subject = _proved(caller, policy=policy, timeout_s=timeout_s)
        on_gpu = report.verdict != "cpu"
    if options.vram is not None:  # only the proof has looked at what kind of memory that is
        found = replace(found, seen=survey_of(subject, found.seen.examinations, options, live=True))
    return ReadyToLoad(found=found, machine=subject.machine, on_gpu=on_gpu)


def _loaded(
    ready: "ReadyToLoad", overrides: dict[str, Any], options: "FitOptions", timeout_s: float
) -> "tuple[Llama, bool]":
    """The repaired Llama, and whether it was seen to lie where it should. Not every engine shows that."""
    from .evidence.proof.graph_child import Ggml
    from .evidence.proof.placement import WeightFinder
    from .speed import loading as workflow

    found, on_gpu = ready.found, ready.on_gpu
    overrides = api_arguments.as_declared(overrides, _llama_class(timeout_s))
    settings = workflow.choose_settings(
        found, overrides, on_gpu=on_gpu, keep_margin=options.margin is not None
    )
    layers = overrides.get("n_gpu_layers", settings.layers)
    if on_gpu and not layers:
        raise GpuNotUsedError(Report("cpu", tuple(workflow.no_layer_fits(settings, ready.machine))))
    import llama_cpp

    finder = WeightFinder(Ggml(llama_cpp.llama_cpp._lib))
    with finder.loading(), ThreadPoolExecutor() as pool:
        preparing = pool.submit(_prepared_repair, llama_cpp)  # The engine's work leaves Python idle.
        if on_gpu:
            _require_device_here()
        llama = workflow.construct(found, settings, overrides)
    if repair := preparing.result():
        repair(llama_cpp, llama)
    if not on_gpu:
        return llama, True
    # A single layer is the output layer, which may have no matrix of its own.
    on_device = finder.any_on_device(llama, found.network.weight_names(matrices_only=layers != 1))
    if not on_device:  # A fork loads its backends only with its first model.
        _require_device_here()
    if on_device is False:
        del llama  # The error's traceback would keep its memory taken.
        message = "The engine can use the GPU, but in this process the weights are all in system memory."
        remedy = "Pass verbose=True for the engine's own account; llama-doctor explain reads that log."
        unused = finding("gpu-not-used", message, remedy=remedy, severity="error")
        raise GpuNotUsedError(Report("cpu", (unused,)))
    return llama, bool(on_device)


def _prepared_repair(package: Any) -> Callable[[Any, Any], object] | None:
    """The function that repairs a Llama, with its slow part done. None for a release that gets no repairs."""
    try:
        from .speed import repairs_child
    except ImportError:  # They need numpy, as does every release that they are tested on.
        return None
    if not repairs_child.tested_release(package):
        return None
    repairs_child.edited_completion(package)
    return repairs_child.repair


def _llama_class(timeout_s: float) -> Any:
    try:
        from llama_cpp import Llama
    except Exception as error:  # the binding raises several kinds when a library does not load
        if is_frozen():
            from .speed.bundled import import_failure

            raise _failure([import_failure(error)]) from error
        report, _ = _diagnosis(_python(None), timeout_s=timeout_s)
        if report.verdict == "failed":
            raise _failure(report.findings) from error
        message = f"llama_cpp imports in a new process, but not in this one: {error}."
        remedy = "Import llama_cpp before other packages, whose libraries may be in its way."
        raise DoctorError(finding("shared-library-not-found", message, remedy=remedy)) from error
    return Llama


def fit(
    path: StrPath,
    *,
    ctx: int | None = None,
    vram: Size | Sequence[Size] | None = None,
    flash_attn: bool | None = None,
    swa_full: bool = True,
    cache_type_k: CacheType = "f16",
    cache_type_v: CacheType = "f16",
    margin: Size | None = None,
    mmproj: StrPath | bool = True,
    python: StrPath | None = None,
    allow_software_gpu: bool = False,
) -> Fit:
    """How much of the model fits now. Raises DoctorError if it is unsound or cannot run."""
    from .models.survey import run_fit

    if flash_attn is not None:
        flash_attn = api_arguments.flag(flash_attn, "flash_attn")
    result = run_fit(
        api_arguments.file_name(path, "path"),
        ctx=api_arguments.context(ctx, "ctx"),
        vram=api_arguments.vram(vram),
        cache_type_k=api_arguments.cache_type(cache_type_k, "cache_type_k"),
        cache_type_v=api_arguments.cache_type(cache_type_v, "cache_type_v"),
        flash_attn=flash_attn,
        swa_full=api_arguments.flag(swa_full, "swa_full"),
        margin=api_arguments.size(margin, "margin"),
        mmproj=api_arguments.projector(mmproj),
        policy=api_arguments.policy(required=False, allow_software=allow_software_gpu),
        python=_python(python),
    )
    # An engine that cannot use the GPU still runs the model, with the figures for the CPU.
    faults = [found for found in result.findings if not found.has("wrong-build")]
    if result.fit is None or has_error(faults):
        raise DoctorError(*by_severity(faults))
    return result.fit
