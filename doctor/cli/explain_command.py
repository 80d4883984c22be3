"""`llama-doctor explain`: its flags, and its report."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Annotated, Any, BinaryIO

from typer import Argument

from ..errors import unreadable, usage_error
from ..evidence.logs.explanation import Explanation, explain_stream
from ..evidence.logs.rules import applications
from ..findings import GpuPolicy
from ..text_report import row, rows, wrapped
from . import options
from .running import reporting

_HEADLINES = {
    "gpu": "the model's layers are on the device",
    "partial": "only part of the model is on the device",
    "cpu": "the model runs on the CPU",
    "failed": "the build or run in this log failed",
    "unknown": "the log does not show where the layers run",
}


def explanation_data(result: Explanation) -> dict[str, Any]:
    facts = asdict(result.facts) | {"weights_bytes": dict(result.facts.weights_bytes)}
    facts["models"] = [asdict(model) for model in result.models]
    return {"verdict": result.verdict, "log": facts}


def explanation_lines(result: Explanation) -> list[str]:
    facts, details = result.facts, []
    if facts.application:
        details += row("Program", applications()[facts.application].title)
    if len(result.models) > 1:
        models = [f"{model.verdict}: {model.title} (from line {model.first_line})" for model in result.models]
        details += rows("Models", models)
    elif facts.runs > 1:
        details += row("Runs", f"{facts.runs}; the verdict is that of the one from line {facts.first_line}")
    if result.verdict in ("gpu", "partial"):
        details += rows("Device", facts.devices)
    if result.verdict == "gpu":  # the other verdicts have a finding that quotes its lines
        details += rows("Evidence", facts.evidence)
    answer = _HEADLINES[result.verdict]
    if len(result.models) > 1 and result.verdict == "gpu":
        answer = "the layers of every model are on the device"
    elif len(result.models) > 1:
        answer = f"in {result.models[0].title}, {answer}"
    lines = wrapped(f"Verdict: {result.verdict} - {answer}.")
    if details:
        lines += ["", *details]
    return lines


def explain(
    log: Annotated[str, Argument(metavar="FILE", help="A log of a build or a run; - is standard input.")],
    *,
    require_gpu: options.RequireGpu = False,
    allow_software_gpu: options.AllowSoftwareGpu = False,
    json: options.Json = False,
    junit: options.Junit = None,
) -> None:
    policy = GpuPolicy(required=require_gpu, allow_software=allow_software_gpu)
    with reporting("explain", json=json, junit=junit) as outcome:
        outcome.data["verdict"] = "unknown"
        name = "Standard input" if log == "-" else log
        try:
            with _opened(log) as stream:
                result = explain_stream(stream, policy=policy, name=name)
        except OSError as error:
            reason = "it is a folder" if os.path.isdir(log) else error.strerror
            raise unreadable(f"Cannot read the log {log}: {reason}.") from None
        outcome.data |= explanation_data(result)
        outcome.findings += result.findings
        outcome.lines = explanation_lines(result)


def _opened(log: str) -> AbstractContextManager[BinaryIO]:
    if log != "-":
        return open(os.path.expanduser(log), "rb")
    if sys.stdin is None:
        raise usage_error("Standard input is closed.")
    if sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
    return nullcontext(sys.stdin.buffer)
