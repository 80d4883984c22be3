"""What the maintainers' workflows say about the wheels of one index, as entries of wheels/catalogue.toml.

A workflow that no longer reads as expected raises ValueError, so that nothing is guessed.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml
from llama_doctor.planning import cuda_rules
from llama_doctor.versions import at_least, in_force, major, major_minor, numbers

WORKFLOWS = ".github/workflows/"
# ubuntu-latest was 22.04 until January 2025, and the workflows have named a version since.
_GLIBC = {"ubuntu-20.04": "2.31", "ubuntu-22.04": "2.35", "ubuntu-latest": "2.35", "ubuntu-24.04": "2.39"}
# Third parties' downloads of the Linux wheels: 551 MB for 0.3.16, and for 0.3.36 1,780 MB with CUDA 12.4
# and 780 MB with 13.0. The others are estimated from these by the number of cubins.
_CUDA_MB_PER_CUBIN = {"0": {"12": 55}, "0.3.17": {"11": 222, "12": 222, "13": 156}}
# From this release a Linux wheel holds each library under three names, and a Windows wheel under one.
_THREE_NAMES_SINCE = "0.3.17"
_X86_FEATURES = ["sse4_2", "bmi2", "avx", "f16c", "fma", "avx2"]  # ggml's defaults, in the order of cpu.toml

Entry = dict[str, Any]
Reader = Callable[[str], str]  # gives the text of a file of the repository


def described(index: str, version: str, read: Reader) -> list[Entry]:
    kind = _first("^[a-z]*", index)
    readers = {"cu": _cuda, "metal": _metal, "vulkan": _vulkan, "rocm": _rocm, "hip": _hip, "cpu": _cpu}
    try:
        entries = readers[kind](index, version, read)
    except LookupError as error:
        raise ValueError(f"The workflow for {index} of {version} is not understood: {error!r}.") from None
    for_any_python = 'py-api = "py3"' in read("pyproject.toml")
    for entry in entries:
        if for_any_python:
            entry.pop("pythons", None)
    return [{"name": index} | {key: value for key, value in entry.items() if value} for entry in entries]


def _workflow(name: str, read: Reader) -> str:
    """Its text without the comments, in which earlier matrices are kept."""
    return re.sub(r"(?m)(^|\s)#.*", "", read(f"{WORKFLOWS}{name}.yaml"))


def _first(pattern: str, text: str) -> str:
    return str(re.findall(pattern, text)[0])


def _matrix(key: str, workflow: str) -> list[str]:
    """One list of a matrix that is written in PowerShell."""
    return re.findall(r"[\w.-]+", _first(rf"'{key}' = @\((.*?)\)", workflow))


def _platforms(runners: list[str]) -> list[str]:
    systems = {"ubuntu": "linux-x86_64", "windows": "windows-x86_64"}
    return sorted({systems[runner.partition("-")[0]] for runner in runners})


def _glibc(runners: list[str]) -> str | None:
    return next((_GLIBC[runner] for runner in runners if runner.startswith("ubuntu")), None)


def _cuda(index: str, version: str, read: Reader) -> list[Entry]:
    workflow = _workflow("build-wheels-cuda", read)
    toolkits = {f"cu{major_minor(name).replace('.', '')}": name for name in _matrix("cuda", workflow)}
    excluded = re.findall(rf"'os' = '([\w.-]+)'; 'cuda' = '{toolkits[index]}'", workflow)
    runners = [runner for runner in _matrix("os", workflow) if runner not in excluded]
    toolkit = major_minor(toolkits[index])
    cubins, ptx = _kernels(_architectures(toolkit, workflow), toolkit)
    entry = {
        "backend": "cuda",
        "platforms": _platforms(runners),
        "pythons": _matrix("pyver", workflow),
        "cuda": toolkit,
        "cuda_cubins": cubins,
        "cuda_ptx": ptx,
        "oldest_glibc": _glibc(runners),
    }
    size_mb = (in_force(_CUDA_MB_PER_CUBIN, version) or {}).get(major(toolkit), 0) * len(cubins)
    sizes = {"download_mb": round(size_mb, -1)}
    if "windows-x86_64" in _platforms(runners) and at_least(version, _THREE_NAMES_SINCE):
        sizes["windows_download_mb"] = round(size_mb // 3, -1)
    return [entry | sizes]


def _architectures(toolkit: str, workflow: str) -> str:
    """The value of CMAKE_CUDA_ARCHITECTURES, which the workflow may choose by the toolkit's version."""
    value = _first(r"CMAKE_CUDA_ARCHITECTURES=([\w;$-]+)", workflow)
    if not value.startswith("$"):
        return value
    assignment = rf'{re.escape(value)} = "([^"]+)"'
    for operator, limit, chosen in re.findall(
        rf'-(lt|ge) \[version\]"([\d.]+)"\) {{\s*{assignment}', workflow
    ):
        if at_least(toolkit, limit) == (operator == "ge"):
            return str(chosen)
    return _first(assignment, workflow)


def _kernels(architectures: str, toolkit: str) -> tuple[list[str], list[str]]:
    """The cubins and the PTX, by CMake's documentation of CUDA_ARCHITECTURES."""
    if architectures == "all":  # every cubin, and PTX for the highest major architecture
        cubins = [cuda_rules.number_of(name) for name in cuda_rules.all_architectures(toolkit)]
        return cubins, [f"{cubins[-1][:-1]}0"]
    names = architectures.split(";")
    if not all(map(numbers, names)):
        raise LookupError(architectures)  # such as native, which depends on the builder's card
    cubins = [name.partition("-")[0] for name in names if not name.endswith("-virtual")]
    return cubins, [name.partition("-")[0] for name in names if not name.endswith("-real")]


def _selected_pythons(selector: str) -> list[str]:
    return [f"3.{minor}" for minor in re.findall(r"cp3(\d+)-", selector)]


def _metal(index: str, version: str, read: Reader) -> list[Entry]:
    workflow = _workflow("build-wheels-metal", read)
    pythons = _selected_pythons(workflow) or _matrix("pyver", workflow)
    return [{"backend": "metal", "platforms": ["macos-aarch64"], "pythons": pythons}]


def _vulkan(index: str, version: str, read: Reader) -> list[Entry]:
    workflow = _workflow("build-wheels-vulkan", read)
    runners = re.findall(r"- os: ([\w.-]+)", workflow)
    glibc = None if "manylinux2014" in workflow else _glibc(runners)
    return [{"backend": "vulkan", "platforms": _platforms(runners), "oldest_glibc": glibc}]


def _gfx_targets(job: str) -> list[str]:
    targets = _first(r"amdgpu_targets: (gfx[\w;]+)", job).split(";")
    return sorted(targets, key=lambda name: (len(name), name))


def _rocm(index: str, version: str, read: Reader) -> list[Entry]:
    job = _workflow("build-wheels-rocm", read).split("build_wheels_windows_hip:")[0]
    entry = {
        "backend": "hip",
        "platforms": ["linux-x86_64"],
        "oldest_rocm": _first(r'rocm: "(\d+\.\d+)', job),
        "gfx_targets": _gfx_targets(job),
        "oldest_glibc": _GLIBC[_first(r"image: rocm/dev-(ubuntu-[\d.]+)", job)],
    }
    return [entry]


def _hip(index: str, version: str, read: Reader) -> list[Entry]:
    """It bundles hipBLAS and rocBLAS, and AMD's driver has the rest, so it needs no ROCm."""
    job = _workflow("build-wheels-rocm", read).split("build_wheels_windows_hip:")[1]
    return [{"backend": "hip", "platforms": ["windows-x86_64"], "gfx_targets": _gfx_targets(job)}]


def _cpu(index: str, version: str, read: Reader) -> list[Entry]:
    workflow = _workflow("build-and-release", read)
    if "cibuildwheel" not in workflow:
        return []
    jobs = yaml.safe_load(workflow)["jobs"]
    platforms = set()
    for runner in jobs["build_wheels"]["strategy"]["matrix"]["os"]:
        system, _, number = runner.lower().partition("-")
        if system == "macos":  # GitHub's runners are Apple's own chips from macOS 14
            arch = "aarch64" if at_least(number, "14") else "x86_64"
            platforms.add(f"macos-{arch}")
        else:
            platforms.update(_platforms([runner]))
    if "linux-x86_64" in platforms:
        platforms.add("linux-x86_64-musl")
    for name, job in jobs.items():
        if "arm64" in name:
            platforms.add("linux-aarch64")
        if "arm64" in name and "musllinux" not in str(job):  # which it would name to skip it
            platforms.add("linux-aarch64-musl")
    # Unless told otherwise, cibuildwheel builds for each CPython that it knows: 3.13 from its release 2.20.
    newest = 13 if at_least(_first(r"cibuildwheel(?:@v|==)([\d.]+)", workflow), "2.20") else 12
    entry = {
        "backend": "cpu",
        "platforms": sorted(platforms),
        "pythons": [f"3.{minor}" for minor in range(8, newest + 1)],
        "cpu_features": _X86_FEATURES,
        "expected_only": True,
    }
    return [entry]
