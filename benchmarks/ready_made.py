"""A cold setup from llama.cpp's release archive against pip's build, and the speed of what each installs."""

import shutil
from pathlib import Path

from tests.support import release_build

from . import inference
from .bench import RELEASE, Bench
from .building import pip_cpu_s
from .installing import cold_and_second, mirror_of


def measure(bench: Bench) -> dict[str, float]:
    folder = bench.work / "mirror" / release_build.TAG
    folder.mkdir(parents=True, exist_ok=True)
    archive = Path(shutil.copy(release_build.release_archives() / release_build.CPU_ARCHIVE, folder))
    with mirror_of([archive]) as mirror:
        figures = cold_and_second(bench, mirror, ("--backend", "cpu", "--engine-version", RELEASE))
    figures["pip_cpu_s"] = pip_cpu_s(bench)
    figures["cold_ratio"] = figures["cold_cpu_s"] / figures["pip_cpu_s"]
    if bench.model:
        figures |= inference.against_pip(bench, "ready")
    return figures
