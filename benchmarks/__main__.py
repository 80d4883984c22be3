"""python -m benchmarks [PART...] [--model FILE] [--work DIR]"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import (
    binding_waste,
    building,
    commands,
    cuda_kernels,
    explain_logs,
    finding,
    inference,
    installing,
    large_model,
    later_launch,
    later_load,
    many_profiles,
    packing_memory,
    ready_made,
    single_file,
    tuning,
    watching,
)
from .bench import Bench

PARTS: dict[str, Callable[[Bench], dict[str, float]]] = {
    "ready-made": ready_made.measure,
    "install-cpu": installing.measure_cpu,
    "install-cuda": installing.measure_cuda,
    "build": building.measure,
    "inference": inference.measure,
    "tune": tuning.measure,
    "tune-lavapipe": tuning.measure_on_lavapipe,
    "commands": commands.measure,
    "backend": building.measure_change_of_backend,
    "cuda": cuda_kernels.measure,
    "watch": watching.measure,
    "run": watching.measure_launch,
    "binding": binding_waste.measure,
    "load": later_load.measure,
    "launch": later_launch.measure,
    "single-file": single_file.measure,
    "explain": lambda _: explain_logs.measure(),
    "find": lambda _: finding.measure(),
    "fit": lambda _: large_model.measure(),
    "packing": packing_memory.measure,
    "fleet": lambda _: many_profiles.measure(),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; default: all")
    parser.add_argument("--model", type=Path, help="a real GGUF model, for inference and tune")
    parser.add_argument("--engine", type=Path, help="a Python with a Vulkan engine, for tune, watch and run")
    parser.add_argument("--work", type=Path, help="keep the two builds here, for parts that are run later")
    arguments = parser.parse_args()
    parts = arguments.parts or list(PARTS)
    needs_model = {"inference", "tune", "tune-lavapipe"} & set(parts)
    if set(parts) - set(PARTS) or (needs_model and not arguments.model):
        parser.error(f"the parts are {', '.join(PARTS)}, and inference and tune need --model")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench((arguments.work or Path(folder)).absolute(), arguments.model, arguments.engine)
        bench.work.mkdir(exist_ok=True)
        for part in parts:
            figures = {name: float(f"{value:.4g}") for name, value in PARTS[part](bench).items()}
            print(json.dumps({part: figures}), flush=True)


main()
