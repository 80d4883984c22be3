"""`llama-doctor fit`: its flags, and its report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .. import shells
from ..documents import to_plain, with_home
from ..errors import InputError, usage_error
from ..facts import Machine
from ..findings import GpuPolicy, by_severity
from ..machine import invocation
from ..models.fit import (
    NOT_IN_THE_BINDINGS_SERVER,
    CacheType,
    Fit,
    MemoryLayout,
    Share,
    binding_server_arguments,
    llama_call,
    size_in_bytes,
    sizes_in_bytes,
)
from ..models.stores import StoredModel, locate_all, stored_models
from ..models.survey import FitOptions, FitResult, Survey, fit_model, fit_table, survey
from ..text_report import bar_width, row, size, wrapped
from ..wording import counted, shown
from . import options
from .outcome import Outcome
from .running import reporting
from .speed_rows import expected_rows
from .targets import chosen_python

_BASES = {"free": "free", "total": "in total", "estimate": "(estimated)", "given": "given"}


def fit_data(fit: Fit) -> dict[str, Any]:
    data = {key: value for key, value in to_plain(fit).items() if key != "findings"}
    return data | {
        "llama_kwargs": fit.llama_kwargs(),
        "server_arguments": fit.server_arguments(),
        "python_server_arguments": binding_server_arguments(fit.llama_kwargs()),
    }


def fit_lines(fit: Fit, name: str, *, engine_lacks_gpu: bool) -> list[str]:
    sizes = f"{_exact(fit.weights_bytes)} weights, {_exact(fit.kv_bytes)} cache"
    lines = [
        *wrapped(_headline(fit, engine_lacks_gpu=engine_lacks_gpu)),
        "",
        *row("Model", f"{name}: {shown(fit.architecture)}, {fit.layers_total - 1} layers and the output"),
        *row("Memory", f"{sizes}, {size(fit.compute_bytes)} compute"),
    ]
    if fit.devices:
        lines += row("Margin", f"{size(fit.margin_bytes)} is left free on each device")
    lines += _bars(fit)
    if better := fit.experts_on_host:
        advice = (
            f"llama_doctor.load() and llama-server can do better: {better.n_gpu_layers} layers on the GPU, "
            f"with the experts of the first {better.n_cpu_moe} in system memory. "
            "Llama() has no argument for that."
        )
        lines += ["", *wrapped(advice), *_bars(better)]
    return lines


def paste_lines(fit: Fit, path: Path, machine: Machine) -> list[str]:
    """The fitted settings for llama_cpp.server, Llama() and llama-server, after notes on the servers."""
    kwargs, shell = fit.llama_kwargs(), machine.system.shell
    server = ["llama-server", "-m", str(path.absolute()), *fit.server_arguments()]
    return [
        *server_notes(fit, kwargs),
        "",
        shells.command(binding_server_command(path, kwargs, machine), shell),
        llama_call(path, kwargs),
        shells.command(server, shell),
    ]


def binding_server_command(path: Path, kwargs: dict[str, Any], machine: Machine) -> list[str]:
    python = machine.target.python if machine.target else "python"
    start = [python, "-m", "llama_cpp.server", "--model", str(path.absolute())]
    return start + binding_server_arguments(kwargs)


def server_notes(fit: Fit, kwargs: dict[str, Any]) -> list[str]:
    notes = ["llama_cpp.server comes with setup's --extra server."]
    lacking = [name for name in NOT_IN_THE_BINDINGS_SERVER if name in kwargs]
    if lacking and fit.devices:
        notes.append(f"It has no {' or '.join(lacking)}, so it can need more memory.")
    notes.append("The last line is for llama.cpp's own llama-server, which setup does not install.")
    return wrapped(" ".join(notes))


def _headline(fit: Fit, *, engine_lacks_gpu: bool) -> str:
    for error in (found for found in fit.findings if found.severity == "error"):
        if error.has("damaged-model"):
            return "The file is a broken download. These figures are for a whole copy of it."
        if error.code == "projector-mismatch":
            return "The projector is not this model's. These figures are for one of the same size."
        if error.code in ("model-newer-than-runtime", "model-legacy-ggml", "release-has-bug"):
            return "The installed release cannot load it. These figures are for an engine that can."
    context = f"a context of {fit.n_ctx:,} tokens"
    if fit.n_ctx != fit.n_ctx_train:
        context += f" (trained for {fit.n_ctx_train:,})"
    if engine_lacks_gpu:
        return f"{_what_fits(fit, 'would fit')}, with {context}. The installed engine cannot use the GPU."
    return f"{_what_fits(fit, 'fit')}, with {context}."


def _what_fits(fit: Fit, verb: str) -> str:
    if not fit.devices:
        if fit.host.free_bytes is None or fit.host.total_bytes <= fit.host.free_bytes:
            return "The model would run on the CPU"
        return "The model does not fit in system memory"
    if fit.devices[0].software:
        where = "the software device"
    elif len(fit.devices) > 1:
        where = "the GPUs"
    else:
        where = "the GPU"
    if fit.n_gpu_layers == fit.layers_total:
        return f"All {fit.layers_total} layers {verb} on {where}"
    return f"{fit.n_gpu_layers} of {fit.layers_total} layers {verb} on {where}"


def _exact(size_bytes: int) -> str:
    """The size as the engine's log writes it."""
    return f"{size_bytes / (1 << 20):.2f} MiB"


def _bars(layout: MemoryLayout) -> list[str]:
    return [line for share in (*layout.devices, layout.host) for line in ("", *_bar(share))]


def _bar(share: Share) -> list[str]:
    backend = "backend (measured)" if share.backend_measured else "backend"
    parts = [
        ("#", "weights", share.weights_bytes),
        ("=", "KV cache", share.kv_bytes),
        ("+", "compute", share.compute_bytes),
        ("*", "projector", share.projector_bytes),
        ("~", backend, share.backend_bytes),
    ]
    taken, width = share.total_bytes + share.backend_bytes, bar_width(len("  []"))
    scale, bar, reached = max(share.free_bytes or 0, taken, 1), "", 0
    for mark, _, part in parts:
        reached += part
        bar = bar.ljust(round(width * reached / scale), mark)
    title = f"{_title(share)}: {counted(share.layers, 'layer')}, taking {size(taken)}"
    if share.free_bytes is not None:
        title += f" out of {size(share.free_bytes)} {_BASES[share.basis]}"
    # No-break spaces keep each part on one line.
    legend = ", ".join(
        f"{mark} {name} {size(part)}".replace(" ", "\xa0") for mark, name, part in parts if part
    )
    return [
        *wrapped(title, "  "),
        f"  [{bar.ljust(width, '.')}]",
        *(line.replace("\xa0", " ") for line in wrapped(legend, "   ")),
    ]


def _title(share: Share) -> str:
    if share.software:
        return f"{share.name} (software)"
    if share.unified:
        return f"{share.name} (shares system memory)"
    return share.name


def table_data(results: Sequence[FitResult]) -> list[dict[str, Any]]:
    return [_result_data(result) for result in results]


def _result_data(result: FitResult) -> dict[str, Any]:
    fit = fit_data(result.fit) if result.fit else None
    return {
        "name": result.model.name,
        "path": result.model.path,
        "fit": fit,
        "expected_speed": result.expected_speed,
        "unchecked": result.unchecked,
        "findings": by_severity(result.findings),
    }


def table_lines(results: Sequence[FitResult]) -> list[str]:
    """The name is last and whole, so that a long one neither breaks the columns nor is lost."""
    rows = [("On the GPU", "Context", "Weights", "Model"), *map(_row, results)]
    return [f"  {layers:<11}{context:>9}  {weights:>9}  {name}" for layers, context, weights, name in rows]


def _row(result: FitResult) -> tuple[str, str, str, str]:
    fit, name = result.fit, result.model.name
    if fit is None:
        return "unusable", "", "", name
    layers = f"{fit.n_gpu_layers} of {fit.layers_total}"
    if fit.n_gpu_layers == fit.layers_total:
        layers = f"all {fit.layers_total}"
    return layers, f"{fit.n_ctx:,}", size(fit.weights_bytes), name


def fit(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL]...",
            help="A file, a folder, org/repo[:quant] or Ollama's name:tag. Default: every stored model.",
        ),
    ] = None,
    *,
    ctx: options.Context = None,
    vram: Annotated[
        str | None, Option(metavar="SIZE[,SIZE...]", help="Each GPU's free memory, as in 24G,7500M.")
    ] = None,
    machine: Annotated[Path | None, Option(metavar="FILE", help="Fit for a saved profile.")] = None,
    cache_type_k: Annotated[CacheType, Option(help="The type of the key cache.")] = "f16",
    cache_type_v: Annotated[CacheType, Option(help="The type of the value cache.")] = "f16",
    flash_attn: Annotated[
        bool | None,
        Option("--flash-attn/--no-flash-attn", help="Default: on where GPUs have kernels for the model."),
    ] = None,
    swa_full: Annotated[
        bool,
        Option(
            help="Without it, a sliding window's cache is small, but Llama() may misread a reused prompt."
        ),
    ] = True,
    margin: Annotated[
        str | None,
        Option(metavar="SIZE", help="Memory to leave free on each device, besides the backend's own."),
    ] = None,
    mmproj: Annotated[
        Path | None,
        Option(metavar="FILE", readable=False, help="Count this projector. Default: the model's own."),
    ] = None,
    no_mmproj: Annotated[bool, Option("--no-mmproj", help="Count no projector.")] = False,
    python: options.Python = None,
    allow_software_gpu: options.AllowSoftwareGpu = False,
    json: options.Json = False,
    junit: options.Junit = None,
) -> None:
    policy = GpuPolicy(allow_software=allow_software_gpu)
    with reporting("fit", json=json, junit=junit) as outcome:
        from ..machine.profiles import load_profile

        outcome.data["fit"] = None
        if not machine:
            python = chosen_python(python, outcome)
        vram_bytes = margin_bytes = None
        if vram is not None:
            vram_bytes = sizes_in_bytes(vram, "--vram")
        if margin is not None:
            margin_bytes = size_in_bytes(margin, "--margin")
        projector = with_home(mmproj) if mmproj else not no_mmproj
        how = FitOptions(
            ctx=ctx,
            vram=vram_bytes,
            cache_type_k=cache_type_k,
            cache_type_v=cache_type_v,
            flash_attn=flash_attn,
            swa_full=swa_full,
            margin=margin_bytes,
            policy=policy,
            mmproj=projector,
        )
        models = _models_to_fit(names)
        if mmproj and (no_mmproj or len(models) > 1):
            raise usage_error("--mmproj goes with one model, and not with --no-mmproj.")
        if machine:
            profile = load_profile(machine)
            seen = survey(models, how, profile.machine, profile.installation, python)
        else:
            seen = survey(models, how, python=python)
        if names and len(models) == 1:
            _report_one(fit_model(models[0], seen, how), outcome)
        else:
            _report_table(seen, how, outcome, named=bool(names))


def _models_to_fit(names: list[str] | None) -> list[StoredModel]:
    """The models that are named, or else every stored one."""

    if names:
        return [model for name in names for model in locate_all(name)]
    if models := stored_models():
        return models
    message = "No model is named, and Hugging Face, Ollama and LM Studio have stored no GGUF model here."
    raise usage_error(message, "Name a GGUF file or a folder.")


def _report_one(result: FitResult, outcome: Outcome) -> None:
    if result.fit is None and result.findings[0].has("missing-input"):
        raise InputError(*result.findings)
    outcome.findings += result.findings
    outcome.data["model"] = result.model.path
    outcome.data["expected_speed"] = result.expected_speed
    outcome.data["unchecked"] = result.unchecked
    if result.fit:
        outcome.data["fit"] = fit_data(result.fit)
        name = Path(result.model.name).name
        outcome.lines = fit_lines(result.fit, name, engine_lacks_gpu=result.engine_lacks_gpu)
        outcome.lines += expected_rows(result.expected_speed)
        if result.unchecked:
            outcome.lines += ["", *wrapped(result.unchecked)]
        if not any(found.code == "context-too-large" for found in result.findings):
            outcome.closing = paste_lines(result.fit, result.model.path, result.machine)


def _report_table(seen: Survey, how: FitOptions, outcome: Outcome, *, named: bool) -> None:
    results, findings = fit_table(seen, how, named=named)
    outcome.findings += findings
    outcome.data["models"] = table_data(results)
    outcome.lines = table_lines(results)
    if any(result.unchecked for result in results):
        outcome.lines += [
            "",
            *wrapped("No engine has checked the names and shapes of these models' tensors."),
        ]
    outcome.closing = [f"For one model's arguments: {invocation.launcher()} fit MODEL"]
