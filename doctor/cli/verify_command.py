"""`llama-doctor verify`: its flags, and its report."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..documents import with_home
from ..errors import usage_error
from ..evidence.proof.generation import ProofJob
from ..evidence.proof.judgement import Proof
from ..findings import GpuPolicy, Verdict
from ..machine.processes import DEFAULT_TIMEOUT_S
from ..text_report import optional_row, row, rows, size, wrapped
from . import options
from .running import StderrProgress, reporting
from .targets import chosen_target, may_ask

if TYPE_CHECKING:
    from ..evidence.proof.thorough import Bench, CaseResult

_EVIDENCE = {
    "matmul-buffers": "the buffer of each matrix product",
    "weight-buffers": "the buffer of each weight",
    "scheduler-assignments": "the scheduler's printed backend for each matrix product of the last token",
    "device-list": "the engine's device list",
    "cpu-comparison": "logits against a CPU run",
    "process-memory": "this process's device memory",
}


def headline(verdict: Verdict, proof: Proof) -> str:
    """What happened, for someone who has never heard of a layer."""
    model = _model_name(proof)
    device = str(proof.device)
    if proof.software_device:
        device += ", a software device"
    return {
        "gpu": f"{model} ran entirely on {device}",
        "partial": f"{model} ran partly on the CPU, and partly on {device}",
        "cpu": f"{model} ran on the CPU",
        "failed": "the engine could not run the model correctly",
        "unknown": "it was not seen whether models run on the GPU or on the CPU",
    }[verdict]


def _model_name(proof: Proof) -> str:
    return "a small test model" if proof.test_model else "the model"


def layer_count(proof: Proof) -> str:
    """Whose layers they are, how many ran where, and in which buffers."""
    count = f"{proof.layers_on_device} of {proof.layers_total} layers on the GPU"
    if proof.software_device:
        count = f"{proof.layers_on_device} of {proof.layers_total} layers on the software device"
    if not proof.layers_on_device:
        count = f"all {proof.layers_total} layers on the CPU"
    return f"{_model_name(proof)} has {count} ({placement(proof)})"


def placement(proof: Proof) -> str:
    spans = []
    for buffers, group in groupby(proof.layers, key=lambda layer: layer.buffers):
        names = [layer.name for layer in group]
        blocks = [name for name in names if name != "output"]
        parts = blocks
        if len(blocks) > 1:
            parts = [f"{blocks[0]}-{blocks[-1]}"]
        spans.append(f"{' and '.join(parts + names[len(blocks) :])} in {'+'.join(buffers)}")
    return "; ".join(spans)


def verdict_lines(verdict: Verdict, proof: Proof) -> list[str]:
    return wrapped(f"Verdict: {verdict} - {headline(verdict, proof)}.")


def proof_lines(verdict: Verdict, proof: Proof) -> list[str]:
    lines = verdict_lines(verdict, proof)
    if not proof.matmuls_total:
        return lines
    compared = "not compared with the CPU"
    if proof.logit_error is not None:
        compared = f"logit error against the CPU {proof.logit_error:.2g}"
    engine = f"llama-cpp-python {proof.engine_version}" if proof.engine_version else "llama.cpp"
    lines += ["", *row("Engine", engine), *row("Layers", layer_count(proof))]
    if proof.matmuls_on_device:
        products = f"{proof.matmuls_on_device} of {proof.matmuls_total} matrix products on the device"
        lines += row("Products", products)
    lines += row("Output", f"{proof.tokens} tokens, {compared}")
    if proof.device_memory_bytes:
        lines += row("Memory", f"{size(proof.device_memory_bytes)} on the device")
    return lines + row("Evidence", ", ".join(_EVIDENCE[kind] for kind in proof.evidence))


def case_lines(results: "Sequence[CaseResult]") -> list[str]:
    if not results:
        return row("Thorough", "not run, since no layer is on a device")
    counts = Counter[str](result.status for result in results)
    on_host = dict.fromkeys(result.case.weights for result in results if result.status == "host")
    words = {
        "passed": "passed",
        "warning": "with a warning",
        "failed": "failed",
        "skipped": "not run",
        "host": f"not tested, since {', '.join(on_host)} weights stay on the CPU",
    }
    summary = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if status in counts)
    worst = max(results, key=lambda result: result.logit_error or 0)
    largest = f"largest logit error {worst.logit_error or 0:.2g}, with {', '.join(worst.case.traits())}"
    return rows("Thorough", [f"{len(results)} combinations: {summary}", largest])


def bench_lines(bench: "Bench") -> list[str]:
    lines = []
    for label, key in (
        ("Prompt", "prompt_tokens_per_second"),
        ("Generation", "generation_tokens_per_second"),
    ):
        device, cpu = (getattr(speed, key, None) for speed in (bench.device, bench.cpu))
        parts = [
            f"{rate:.1f} tokens/s on the {name}" for name, rate in (("device", device), ("CPU", cpu)) if rate
        ]
        rates = ", ".join(parts)
        if device and cpu:
            rates += f" ({device / cpu:.2g}x)"
        lines += optional_row(label, rates)
    return lines + row("Timed with", f"{bench.model or 'a made-up Q8_0 model'}, {bench.threads} thread(s)")


def verify(
    *,
    path: options.EnginePath = None,
    model: Annotated[
        Path | None, Option(metavar="FILE", help="A GGUF file. Default: a tiny made-up model.")
    ] = None,
    gpu_layers: Annotated[int, Option(metavar="N", min=-1, help="Layers to offload; -1 is all.")] = -1,
    compare: Annotated[
        bool | None,
        Option("--compare/--no-compare", help="Compare with a CPU run. Default: for models up to 1 GiB."),
    ] = None,
    thorough: Annotated[
        bool, Option("--thorough", help="Also compare many settings and weight types with the CPU.")
    ] = False,
    bench: Annotated[bool, Option("--bench", help="Also time the device against the CPU.")] = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    python: options.Python = None,
    require_gpu: options.RequireGpu = False,
    allow_software_gpu: options.AllowSoftwareGpu = False,
    json: options.Json = False,
    junit: options.Junit = None,
) -> None:
    policy = GpuPolicy(required=require_gpu, allow_software=allow_software_gpu)
    with reporting("verify", json=json, junit=junit) as outcome:
        from ..diagnosis.verify import VerifyOptions
        from ..diagnosis.verify import verify as run_verify
        from ..engines.target_choice import Purpose

        outcome.data |= {"verdict": "unknown", "proof": Proof(), "cases": [], "bench": None}
        if path and python:
            raise usage_error("Give only one of --python and a path.")
        purpose: Purpose = "use" if thorough or bench or compare else "run"
        python, engine = chosen_target(path, python, outcome, purpose, ask=may_ask(json=json), policy=policy)
        if engine and purpose == "use":
            raise usage_error(f"--thorough, --bench and --compare do not apply to {engine.title}.")
        job = ProofJob(
            model=model and with_home(model),
            gpu_layers=gpu_layers,
            compare=compare,
            timeout_s=timeout,
        )
        how = VerifyOptions(python=python, engine=engine, policy=policy, thorough=thorough, bench=bench)
        result = run_verify(job, how, StderrProgress())
        outcome.data |= {
            "verdict": result.verdict,
            "proof": result.proof,
            "cases": result.cases,
            "bench": result.bench,
        }
        outcome.findings += result.findings
        outcome.lines = proof_lines(result.verdict, result.proof)
        if thorough and result.proof.tokens:
            outcome.lines += case_lines(result.cases)
        if result.bench:
            outcome.lines += bench_lines(result.bench)
