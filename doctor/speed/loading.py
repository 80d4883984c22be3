"""Loading a model in this process, with the tuned settings or else those that fit."""

import os
import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import DoctorError
from ..evidence.proof.experts_child import can_place_experts, llama_class
from ..evidence.proof.graph_child import Ggml
from ..evidence.proof.placement import is_host_buffer
from ..facts import Machine
from ..findings import Finding, by_severity, finding, has_error
from ..models.gguf import name_of, type_named
from ..models.projector import Projector, read_projector
from ..models.survey import SurveyedModel
from ..planning.drivers import software_device_environment
from .settings import LlamaSettings, Space, TuningChoice, kept, tuning_name, untuned
from .steering_child import engine_devices


def show_software_device(machine: Machine) -> bool:
    """Sets in this process what the proof's child was given. Returns whether anything was missing."""
    missing = {
        name: value for name, value in software_device_environment(machine).items() if name not in os.environ
    }
    os.environ.update(missing)
    return bool(missing)


def lists_gpu() -> bool:
    """Whether the engine in this process may offload. It looks for devices only the first time."""
    import llama_cpp

    return may_have_gpu(engine_devices(llama_cpp))


def unseen_gpu() -> Finding | None:
    """A finding if the engine in this process has no GPU. Call it once a new process has used one."""
    if lists_gpu():
        return None
    message = "A new process uses the GPU, but the engine that this process has already started lists none."
    remedy = (
        "If the engine was installed since, start the process again. Otherwise call llama_doctor, and set "
        "any variable that chooses devices, before llama_cpp is imported."
    )
    return finding("gpu-not-used", message, remedy=remedy, severity="error")


def may_have_gpu(devices: list[str] | None) -> bool:
    """Whether an engine that lists these devices can offload. None stands for one that does not say."""
    return devices is None or not all(map(is_host_buffer, devices))


def _ggml() -> Ggml:
    import llama_cpp

    return Ggml(llama_cpp.llama_cpp._lib)


def asks_for_cpu(overrides: dict[str, Any], vram: Sequence[int] | None) -> str | None:
    """The arguments that leave no layer on a GPU, if some do."""
    if overrides.get("n_gpu_layers") == 0:
        return "n_gpu_layers=0"
    if overrides.get("vocab_only"):
        return "vocab_only=True"
    # LLAMA_SPLIT_MODE_NONE, with which src/llama.cpp then drops every device
    if overrides.get("split_mode") == 0 and overrides.get("main_gpu", 0) < 0:
        return "split_mode=0 and a negative main_gpu"
    if vram is not None and not any(vram) and "n_gpu_layers" not in overrides:
        return "vram=0"
    return None


def choose_settings(
    found: SurveyedModel, overrides: dict[str, Any], *, on_gpu: bool, keep_margin: bool
) -> LlamaSettings:
    """The settings for the binding in this process."""
    import llama_cpp

    places_experts = can_place_experts(llama_cpp)
    return fitted_settings(
        found, overrides, on_gpu=on_gpu, keep_margin=keep_margin, places_experts=places_experts
    )


def fitted_settings(
    found: SurveyedModel, overrides: dict[str, Any], *, on_gpu: bool, keep_margin: bool, places_experts: bool
) -> LlamaSettings:
    """Overrides that change the memory needed are fitted for. Raises DoctorError if nothing fits."""
    subject, capacity = found.seen.subject, found.seen.capacity
    context = overrides.get("n_ctx")
    if context == 0:  # Llama()'s way to ask for the trained context
        context = found.network.trained_context
    on_host = _context_on_host(overrides, len(found.network.layers))
    space = Space(
        network=found.network,
        capacity=capacity,
        machine=subject.machine,
        context=context,
        projector=_projector(found, overrides),
        context_on_host=on_host,
        full_windows=overrides.get("swa_full", True),
    )
    changes = _as_choice(overrides) | {"cpu_only": not on_gpu}
    if "n_gpu_layers" in overrides or not places_experts:
        changes["experts_on_host"] = False
    if keep_margin:
        changes["smallest_margin"] = False
    choice = untuned(subject.machine)
    tuning = kept(tuning_name(found.model.path, subject, capacity))
    if tuning:  # threads take no memory, and so hold in any case
        changes["threads"] = tuning.choice.threads or choice.threads
        changes["prompt_threads"] = tuning.choice.prompt_threads or choice.prompt_threads
    settings = space.settings(_changed(choice, changes))
    notes = [note for note in settings.fit.findings if note.code == "context-limited"]
    if tuning:
        tuned = replace(space, context=settings.fit.n_ctx).settings(_changed(tuning.choice, changes))
        fewest_layers = settings.layers
        if tuning.n_ctx == settings.fit.n_ctx:  # only there was it seen to win with the layers that it had
            fewest_layers = min(fewest_layers, tuning.n_gpu_layers)
        if tuned.layers >= fewest_layers and not has_error(tuned.fit.findings):
            fit = replace(tuned.fit, findings=(*tuned.fit.findings, *notes))
            settings = replace(tuned, fit=fit, is_tuned=True)
    if has_error(settings.fit.findings):
        raise DoctorError(*by_severity(settings.fit.findings))
    return settings


def _context_on_host(overrides: dict[str, Any], layers_total: int) -> bool:
    """Whether the arguments put some of the cache, or the logits of every token, into system memory."""
    return (
        0 <= overrides.get("n_gpu_layers", -1) < layers_total
        or not overrides.get("offload_kqv", True)
        or overrides.get("logits_all", False)
        or "draft_model" in overrides
    )


def _projector(found: SurveyedModel, overrides: dict[str, Any]) -> Projector | None:
    """The projector whose file the chat handler names. Llama() loads one in no other way."""
    handler = overrides.get("chat_handler")
    path = getattr(handler, "clip_model_path", None) or getattr(handler, "mmproj_path", None)  # a fork's name
    projector = read_projector(Path(path)) if path else None
    if projector and (mismatch := projector.mismatch(found.model.path.name, found.network.width)):
        raise DoctorError(mismatch)
    return projector


def _as_choice(overrides: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name in ("type_k", "type_v"):
        if name in overrides:
            changes[f"cache_{name}"] = name_of(overrides[name]).lower()
    if "flash_attn" in overrides:
        changes["flash_attn"] = overrides["flash_attn"]
    if "n_ubatch" in overrides:
        changes["batch"] = overrides["n_ubatch"]
    return changes


def _changed(choice: TuningChoice, changes: dict[str, Any]) -> TuningChoice:
    # A quantized value cache needs flash attention, which tuning may have left off.
    if type_named(changes.get("cache_type_v", "f16")).block > 1:
        choice = replace(choice, flash_attn=choice.flash_attn or None)
    return replace(choice, **changes)


def no_layer_fits(settings: LlamaSettings, machine: Machine) -> list[Finding]:
    """Why no layer would go to the GPU."""
    from ..evidence.proof.failures import memory_taken

    message = "Not one layer of the model fits in the GPU's free memory, or that memory is unknown."
    remedy = "Free the memory or give it as vram=. To use the CPU, pass n_gpu_layers=0."
    taken = [found.at("error") for found in memory_taken(machine)]
    return [*taken, finding("vram-exhausted", message, remedy=remedy), *settings.fit.findings]


def construct(found: SurveyedModel, settings: LlamaSettings, overrides: dict[str, Any]) -> Any:
    """The Llama. What makes it slower than it could be is a Python warning."""
    import llama_cpp

    kwargs = {"verbose": False, **settings.kwargs, **overrides}
    n_cpu_moe = kwargs.pop("n_cpu_moe", settings.n_cpu_moe)
    placed_otherwise = n_cpu_moe or "n_gpu_layers" in overrides
    for note in (*found.seen.examinations[found.model].findings, *settings.fit.findings):
        if note.severity == "warning" and not (placed_otherwise and note.code == "partial-offload"):
            warnings.warn(" ".join([note.message, *note.evidence]), RuntimeWarning, stacklevel=4)
        elif note.code == "context-limited":
            advice = " ".join([note.message, *note.evidence, "Choose another with n_ctx=."])
            warnings.warn(advice, UserWarning, stacklevel=4)
    try:
        llama = llama_class(llama_cpp, _ggml(), min(n_cpu_moe, settings.fit.layers_total))
        return llama(str(found.model.path), **kwargs)
    except Exception as error:  # the binding checks few arguments, and fails wherever it meets a wrong one
        evidence = [", ".join(f"{name}={reprlib.repr(value)}" for name, value in kwargs.items())]
        remedy = "Pass verbose=True for the engine's own reason; llama-doctor explain reads that log."
        raise DoctorError(
            finding("model-load-failed", f"Llama() failed: {error}.", evidence=evidence, remedy=remedy)
        ) from error
