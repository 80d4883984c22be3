"""What is wrong with the settings that an application gave its models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from ...evidence.proof.judgement import place_of
from ...findings import Finding, finding
from .advice import Advisor
from .records import LoadedModel

_THREADS = ("n_threads", "n_threads_batch")
# Names that other libraries and llama.cpp's flags give to the same settings.
_MEANT = {
    "ngl": "n_gpu_layers",
    "device": "n_gpu_layers",
    "device_map": "n_gpu_layers",
    "use_gpu": "n_gpu_layers",
}
_SETTINGS = ("n_gpu_layers", "n_ctx", "n_batch", "flash_attn", "main_gpu", "tensor_split", *_THREADS)
_USUAL_BATCH = 512  # the binding's default
_SMALLEST_USEFUL_BATCH = 32  # ggml's backends take no smaller batch from weights that are on the host


def no_layers_asked_for(advisor: Advisor) -> list[Finding]:
    """One finding for all of a process's models that were given no layers, if there is a GPU to use."""
    record, subject = advisor.record, advisor.subject
    models = [model for model in record.models if model.loaded and model.gpu_layers == 0]
    has_device = any(place_of(name, subject.machine) == "device" for name in record.devices or ())
    if not models or not (subject.expects_gpu or has_device):
        return []
    names = " and ".join(dict.fromkeys(Path(model.path).name for model in models))
    found = finding(
        "gpu-layers-zero",
        f"No layers of {names} were asked for on the GPU.",
        evidence=["The engine was given n_gpu_layers=0, which is the binding's default."],
    )
    if subject.engine and subject.engine.fork:  # whose default may be another
        found = replace(found, evidence=("The engine was given n_gpu_layers=0.",))
    if "n_gpu_layers" in advisor.launch.forced:
        found = replace(found, evidence=("The engine was given n_gpu_layers=0 by --set.",))
    if not subject.expects_gpu:
        found = found.at("info")
    return [replace(found, fix=advisor.for_no_layers(models))]


def setting_findings(model: LoadedModel, advisor: Advisor) -> Iterator[Finding]:
    yield from _ignored(model.ignored)
    yield from _changed(model)
    yield from _too_many_threads(model, advisor)
    yield from _tiny_batch(model, advisor)


def _ignored(names: Sequence[str]) -> Iterator[Finding]:
    for name in names:
        meant = _MEANT.get(name) or next(iter(get_close_matches(name, _SETTINGS, 1, 0.7)), None)
        message = f"Llama() has no argument {name}, and ignores it without a word."
        # Frameworks hand on sampling settings such as temperature as a matter of course.
        if meant:
            yield finding("setting-not-applied", message, remedy=f"The binding's name is {meant}.")


def _changed(model: LoadedModel) -> Iterator[Finding]:
    requested, effective = model.requested, model.effective
    for name in ("n_ctx", "n_batch", "n_ubatch", *_THREADS):
        # The engine pads the context, and no batch can be longer than the context or its outer batch.
        ceiling = {
            "n_batch": requested.get("n_ctx") or effective.get("n_ctx"),
            "n_ubatch": effective.get("n_batch"),
        }.get(name)
        wanted = min(requested.get(name, 0), ceiling or float("inf"))
        if model.loaded and name in effective and effective[name] < wanted:
            yield finding(
                "setting-not-applied", f"{name} was set to {requested[name]}, and is {effective[name]}."
            )
    if (
        "flash_attn" in requested
        and effective.get("flash_attn", requested["flash_attn"]) != requested["flash_attn"]
    ):
        message = f"flash_attn was set to {bool(requested['flash_attn'])}, and is {effective['flash_attn']}."
        yield finding("setting-not-applied", message)


def _too_many_threads(model: LoadedModel, advisor: Advisor) -> Iterator[Finding]:
    cores = min(filter(None, [advisor.record.cores, advisor.subject.machine.resources.cores_usable]))
    if over := [name for name in _THREADS if model.effective.get(name, 0) > cores]:
        counts = " and ".join(f"{name} is {model.effective[name]}" for name in over)
        found = finding(
            "threads-oversubscribed",
            f"{counts}, but the process may use only {cores} core(s).",
            evidence=["The binding's default counts the machine's cores, not a container's."],
        )
        yield replace(found, fix=advisor.for_settings(model, dict.fromkeys(over, cores)))


def _tiny_batch(model: LoadedModel, advisor: Advisor) -> Iterator[Finding]:
    effective = model.effective
    context = model.requested.get("n_ctx") or effective.get("n_ctx", 0)
    limit = min(_SMALLEST_USEFUL_BATCH, context)
    tiny = [name for name in ("n_batch", "n_ubatch") if 0 < effective.get(name, 0) < limit]
    if not (tiny and model.loaded):
        return
    name = tiny[0]  # the binding lowers n_ubatch to n_batch, so raising that raises both
    found = finding(
        "batch-too-small",
        f"{name} is {effective[name]}, so a prompt is read only that many tokens at a time.",
        evidence=[f"The binding's default is {_USUAL_BATCH}."],
    )
    yield replace(found, fix=advisor.for_settings(model, {name: _USUAL_BATCH}))
