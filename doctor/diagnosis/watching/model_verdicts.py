"""From one process's record to each model's verdict, with the arguments that would fit or run faster."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from ... import shells
from ...errors import DoctorError
from ...evidence.logs.explanation import explain_text
from ...evidence.proof.failures import memory_taken
from ...evidence.proof.generation import Observation, ProofJob
from ...evidence.proof.judgement import Expectation, Proof, judge
from ...findings import Finding, Fix, Verdict, finding
from ...models.fit import NOT_IN_THE_BINDINGS_SERVER, Fit, binding_server_arguments, llama_call
from ...models.soundness import examine
from ...models.stores import StoredModel
from ...models.survey import FitOptions, fit_model, survey_of
from ...planning.subject import Subject
from .advice import ALL_LAYERS, Advisor
from .frameworks import call_site
from .records import Frame, LoadedModel
from .setting_checks import setting_findings
from .throughput import Throughput, cache_types, judge_speed

_BY_THE_GRAPH = {"partial-offload", "gpu-idle"}
_LINE_NUMBER = re.compile(r"^(as a result, )?lines? \d+(?:-\d+)?: ")


@dataclass(frozen=True)
class ModelUse:
    """One model that an application loaded: what it asked for, what it got, and where it ran."""

    path: str
    requested: dict[str, bool | int | float]
    effective: dict[str, bool | int]
    verdict: Verdict
    proof: Proof | None  # None if no graph was seen, so that the verdict is the log's
    computed: bool = False
    framework: str | None = None  # its name in frameworks.toml
    caller: Frame | None = None  # the line that loaded it
    speed: Throughput | None = None  # None with too few tokens


def judge_model(model: LoadedModel, advisor: Advisor) -> tuple[ModelUse, list[Finding]]:
    """Where a loaded model ran: by its graph, or else by the engine's log."""
    record, subject, layers = advisor.record, advisor.subject, model.gpu_layers
    proof = None
    if model.products:
        seen = Observation(
            stage="done",
            version=record.version,
            package=record.package,
            library=record.library,
            devices=record.devices,
            products=model.products,
            log=model.log,
        )
        expectation = Expectation.of(subject)
        job = ProofJob(model=Path(model.path), gpu_layers=layers)
        result = judge(seen, job, subject.machine, expectation)
        verdict, proof, findings = result.verdict, result.proof, list(result.findings)
        findings += _warnings_in_log(model, advisor)
    else:
        verdict, findings = _judge_by_log(model, advisor)
    # That one is told once for the whole process.
    findings = [
        _with_the_call(found, model, proof, advisor) for found in findings if found.code != "gpu-layers-zero"
    ]
    effective = dict(model.effective)
    if proof:
        effective["n_gpu_layers"] = proof.layers_on_device
    site = call_site(model, record)
    speed, slowness = judge_speed(model, proof, record.pid, subject.machine)
    use = ModelUse(
        model.path,
        model.requested,
        effective,
        verdict,
        proof,
        computed=model.computed,
        framework=site.framework.name,
        caller=site.caller,
        speed=speed,
    )
    return use, findings + slowness


def _warnings_in_log(model: LoadedModel, advisor: Advisor) -> list[Finding]:
    """What only the engine's messages show, such as an adapter that did not load."""
    told = explain_text(model.log, known=replace(advisor.known, expects_gpu=False))
    seen_directly = {found.code for found in setting_findings(model, advisor)} | _BY_THE_GRAPH
    warnings = [found for found in told.findings if found.severity == "warning"]
    return [found for found in warnings if found.code not in seen_directly and not found.has("placement")]


def _judge_by_log(model: LoadedModel, advisor: Advisor) -> tuple[Verdict, list[Finding]]:
    """The log's verdict, without the guesses that the machine, the engine's files or the call settle."""
    subject = advisor.subject
    told = explain_text(model.log, subject.policy, advisor.known)
    verdict = told.verdict
    if model.gpu_layers == 0 and verdict == "unknown":
        verdict = "cpu"
    cpu_is_expected = verdict == "cpu" and not subject.expects_gpu
    findings = []
    for found in told.findings:
        # The log of a GPU build that has no device reads the same as that of a CPU build.
        if found.code == "cpu-only-build" and (subject.binary or cpu_is_expected):
            continue
        if found.code == "cause-not-shown":
            if cpu_is_expected or model.gpu_layers == 0:
                continue
            if verdict != "failed":
                found = replace(found, fix=_way_to_know(model))
        if cpu_is_expected:
            found = found.at_most_warning()
        findings.append(found)
    return verdict, findings


def _way_to_know(model: LoadedModel) -> Fix:
    if model.computed:
        return Fix("Run llama-doctor diagnose with this Python, which shows where the engine computes.")
    return Fix("Run it until it has generated something.")


def _with_the_call(found: Finding, model: LoadedModel, proof: Proof | None, advisor: Advisor) -> Finding:
    if found.code != "partial-offload":
        return found
    call = f"{Path(model.path).name} was loaded with n_gpu_layers={model.gpu_layers}."
    found = replace(found, evidence=(call, *found.evidence))
    if model.gpu_layers < 0 or (proof and proof.layers_on_device == proof.layers_total):
        return found  # more layers would not help
    return replace(found, fix=advisor.for_settings(model, ALL_LAYERS, condition="If the model fits"))


def without_line_numbers(found: Finding) -> Finding:
    """The log that watch reads is its own copy, whose line numbers mean nothing to the user."""
    return replace(found, evidence=tuple(_LINE_NUMBER.sub(r"\1logged: ", line) for line in found.evidence))


def with_arguments_that_fit(failure: list[Finding], advisor: Advisor) -> list[Finding]:
    """If memory ran out, gives the failure a fix with arguments that fit.

    They fit the memory that is free now, which includes what a stopped application has given back.
    """
    record, subject = advisor.record, advisor.subject
    if not record.models or not any(found.has("out-of-device-memory") for found in failure):
        return failure
    model = next((model for model in record.models if model.failure), record.models[-1])
    fit = fit_as_asked(model, subject)
    fix = None
    if fit is not None and fit.devices and not _is_refuted(fit, model):
        fix = _fix(fit, model, advisor)
    if fit is not None and (model.gpu_layers == 0 or not fit.devices):
        fix = _context_that_fits(model, advisor) or fix
    advised = []
    for found in failure:
        if fix and found.has("out-of-device-memory"):
            found = replace(found, fix=fix)
        advised.append(found)
    return [*advised, *memory_taken(subject.machine)]


def _context_that_fits(model: LoadedModel, advisor: Advisor) -> Fix | None:
    """For a model on the CPU: the context that `fit` would choose, if that is less than what failed."""
    fit = fit_as_asked(model, advisor.subject, free_context=True)
    if fit is None or any(found.severity == "error" for found in fit.findings):
        return None
    asked = int(model.requested.get("n_ctx", 0)) or fit.n_ctx_train
    if fit.n_ctx >= asked:
        return None
    edit = advisor.for_arguments(model, {"n_ctx": fit.n_ctx})
    text = f"Lower n_ctx. It is now {asked:,} tokens, and {fit.n_ctx:,} fit in system memory. {edit.text}"
    return Fix(text, edit.commands)


def _is_refuted(fit: Fit, model: LoadedModel) -> bool:
    """Whether the fit offers the layers that have just failed, with no reading of free memory to back it."""
    asked = model.gpu_layers
    failed_layers = fit.layers_total if asked < 0 else min(asked, fit.layers_total)
    return fit.n_gpu_layers >= failed_layers and any(device.basis != "free" for device in fit.devices)


def fit_as_asked(model: LoadedModel, subject: Subject, *, free_context: bool = False) -> Fit | None:
    """How much of the model fits with the context and the cache types that the application chose.

    With `free_context`, the fit chooses the context, for the CPU alone.
    """
    stored = StoredModel(model.path, Path(model.path))
    examined = examine(stored.path, subject.machine.system, None)
    if examined.network is None:
        return None
    asked = model.requested
    context = int(asked.get("n_ctx", 0)) or examined.network.trained_context
    try:
        options = FitOptions(ctx=context, policy=subject.policy.not_required(), mmproj=False)
        options = replace(options, **cache_types(model))
        if free_context:
            options = replace(options, ctx=None, vram=[0])
        seen = replace(survey_of(subject, {stored: examined}, options, live=True), live=False)
        return fit_model(stored, seen, options).fit
    except DoctorError:  # arguments that the engine would refuse in any case
        return None


def _fix(fit: Fit, model: LoadedModel, advisor: Advisor) -> Fix:
    text = f"With a context of {fit.n_ctx:,} tokens, {fit.n_gpu_layers} of {fit.layers_total} layers fit now"
    for remedy in fit.remedies:
        if remedy.kind == "context":
            text += f", and all of them with n_ctx={remedy.value}"
    record, kwargs = advisor.record, fit.llama_kwargs()
    site = call_site(model, record)
    if site.is_direct:
        return Fix(f"{text}. Use these arguments:", (llama_call(Path(model.path), kwargs),))
    if site.framework.notation == "flags":
        words = [record.python, "-m", "llama_cpp.server", "--model", model.path]
        call = shells.command(
            [*words, *binding_server_arguments(kwargs)], advisor.subject.machine.system.shell
        )
        return Fix(f"{text}. Use these arguments:", (call,))
    if site.framework.module == "llama_cpp.server":
        kwargs = {name: value for name, value in kwargs.items() if name not in NOT_IN_THE_BINDINGS_SERVER}
    fix = advisor.for_settings(model, kwargs)
    return replace(fix, text=f"{text}. {fix.text}")


def unused_speed(model: LoadedModel, advisor: Advisor) -> list[Finding]:
    """Suggests flash attention for a model that ran on the GPU without it. Nothing is measured here."""
    subject = advisor.subject
    if model.effective.get("flash_attn", True) or model.requested.get("flash_attn"):
        return []
    fit = fit_as_asked(model, subject)
    if fit is None or not fit.flash_attn:
        return []
    fix = advisor.for_settings(model, {"flash_attn": True})
    if not fix.commands:
        tune = ["llama-doctor", "tune", model.path, "--python", advisor.record.python]
        command = shells.command([*tune, *subject.policy.software_flags()], subject.machine.system.shell)
        fix = Fix(f"{fix.text} Or measure this and other settings:", (command,))
    message = f"{Path(model.path).name} ran without flash attention, which on a GPU is usually faster."
    return [replace(finding("speed-unused", message), fix=fix)]
