"""python -m scripts.machines_page: writes docs/machines.md, by asking the planner about common machines."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from llama_doctor import facts, recipes
from llama_doctor.cache import Cache
from llama_doctor.planning.plan import SetupRequest
from llama_doctor.planning.plan_order import is_ready_made
from llama_doctor.planning.release import known_releases, newest_known
from llama_doctor.progress import Progress
from llama_doctor.sources.from_archive import ArchiveSource
from llama_doctor.sources.from_wheel import IndexSource
from llama_doctor.sources.proposal import Proposal, propose_for_profile
from llama_doctor.sources.source import Source
from llama_doctor.sources.workspace import Workspace

PAGE = Path(__file__).parents[1] / "docs/machines.md"
_INTRODUCTION = """\
# What setup does on common machines

`setup` tries the engines in a row from left to right, and installs the first that passes its proof. An
**archive** is llama.cpp's own build, and a **wheel** is the binding's maintainers'. Neither needs a compiler.

The planner wrote these tables for a user who names no release, and so gets {release} unless another is shown.
Each machine has its GPU driver (version 580 for NVIDIA) and a CPU with AVX-512, but no compiler, CUDA
toolkit, ROCm, oneAPI or PyTorch. Run `llama-doctor plan` to see your own list. These are plans and not test
results: [Platforms](platforms.md#what-has-run-on-what) says what has run.

The last column is the backend of the first engine under `--no-compile`. Where it says Vulkan, installing
ROCm or oneAPI lets `setup` use the vendor's own backend.
"""
_KEPT = """\
## When your application keeps a release

Our tables know a ready-made engine for these releases, from {oldest} on. For another, `setup` first
[asks GitHub](setup.md#a-release-that-the-tables-lack), and on the CPU tries the maintainers' wheel. Failing
that, or if it must take Vulkan for the vendor's backend, it gives the command for the nearest listed one.
"""
OLDEST_KEPT = "0.3.0"

_SYSTEMS = {
    "Windows": facts.System("windows", "x86_64", "Windows 11", shell="powershell"),
    "Ubuntu 22.04": facts.System("linux", "x86_64", "Ubuntu", "ubuntu", (), "22.04", "glibc", "2.35"),
    "Ubuntu 24.04": facts.System("linux", "x86_64", "Ubuntu", "ubuntu", (), "24.04", "glibc", "2.39"),
}
# developer.nvidia.com/cuda-gpus
_CAPABILITIES = {
    "GTX 1080": "6.1",
    "T4": "7.5",
    "RTX 3060": "8.6",
    "RTX 4090": "8.9",
    "RTX 5090": "12.0",
    "H100": "9.0",
}
_CPU = facts.Cpu("x86-64-v4", ("sse4_2", "bmi2", "avx", "f16c", "fma", "avx2", "avx512"))
_RESOURCES = facts.Resources(8, 8, 32 << 30, 30 << 30)


def _with_gpu(machine: facts.Machine, adapter: facts.Adapter) -> facts.Machine:
    device = facts.VulkanDevice(0, adapter.name, "discrete", "1.3", adapter.vendor)
    graphics = facts.Graphics((adapter,), kfd=adapter.vendor == "amd", level_zero=adapter.vendor == "intel")
    return replace(machine, graphics=graphics, vulkan=facts.Vulkan("ok", (device,)))


def _pcs(system: facts.System) -> Iterator[tuple[str, facts.Machine]]:
    plain = facts.Machine(system, _CPU, _RESOURCES)
    for name, capability in _CAPABILITIES.items():
        nvidia = facts.Nvidia(
            "ok",
            "NVML",
            "580.95.05",
            "13.0",
            (facts.NvidiaCard(name, capability),),
            cuda_library=True,
            cuda_device_count=1,
        )
        yield (
            name,
            _with_gpu(
                replace(plain, nvidia=nvidia), facts.Adapter("nvidia", name, "discrete", driver="nvidia")
            ),
        )
    yield (
        "Radeon 7900",
        _with_gpu(plain, facts.Adapter("amd", "7900", "discrete", driver="amdgpu", gfx="gfx1100")),
    )
    yield "Arc", _with_gpu(plain, facts.Adapter("intel", "Arc A770", "discrete", driver="i915"))
    yield "No GPU", plain


def common_machines() -> dict[str, dict[str, facts.Machine]]:
    """By system, and then by GPU."""
    chip = facts.Graphics((facts.Adapter("apple", "Apple M2", "unified", driver="Metal"),))
    macs = {
        "Apple silicon": facts.Machine(facts.System("macos", "aarch64", "macOS 15"), graphics=chip),
        "No GPU (Intel)": facts.Machine(facts.System("macos", "x86_64", "macOS 15"), _CPU),
    }
    return {name: dict(_pcs(system)) for name, system in _SYSTEMS.items()} | {"macOS": macs}


def proposal_for(machine: facts.Machine, release: str | None = None, *, no_compile: bool = False) -> Proposal:
    request = SetupRequest(engine_version=release, no_compile=no_compile)
    return propose_for_profile(machine, request, Workspace(Cache.empty(), Progress(), offline=True))


def kept_releases() -> list[str]:
    return known_releases(f">={OLDEST_KEPT}")[::-1]


def _title(source: Source) -> str:
    return recipes.backends()[source.wanted.plan.backend].title


def _short(source: Source) -> str:
    if not isinstance(source, ArchiveSource | IndexSource):
        return f"compile for {_title(source)}"
    kind = "archive" if isinstance(source, ArchiveSource) else "wheel"
    remarks = ["PTX"] if source.engine.ptx_only else []
    if (version := source.wanted.plan.release.version) != newest_known():
        remarks.append(version)
    if remarks:
        return f"{kind} `{source.engine.entry.name}` ({', '.join(remarks)})"
    return f"{kind} `{source.engine.entry.name}`"


def _kept_summary(machine: facts.Machine) -> tuple[str, str]:
    """The releases that have a ready-made engine, by its backend, and the ways out of the others."""
    proposals = {release: proposal_for(machine, release, no_compile=True) for release in kept_releases()}

    def ready_backend(release: str) -> str | None:
        proposal = proposals[release]
        return _title(proposal.sources[0]) if is_ready_made(proposal.plan) else None

    spans: dict[str, list[str]] = {}
    for backend, (first, *rest) in groupby(proposals, key=ready_backend):
        if backend:
            spans.setdefault(backend, []).append(f"{first} to {rest[-1]}" if rest else first)
    ready = "; ".join(f"{backend}: {', '.join(releases)}" for backend, releases in spans.items())
    ways_out = [each.way_out.engine_version for each in proposals.values() if each.needs_way_out]
    return ready, ", ".join(dict.fromkeys(ways_out)) or "none needed"


def _kept_lines() -> list[str]:
    """Machines of one system share a row if they fare alike."""
    lines = [
        "",
        _KEPT.format(oldest=OLDEST_KEPT),
        "| Machine | Ready-made | Ways out of the others |",
        "|---|---|---|",
    ]
    for system, machines in common_machines().items():
        alike: dict[tuple[str, str], list[str]] = {}
        for gpu, machine in machines.items():
            alike.setdefault(_kept_summary(machine), []).append(gpu)
        lines += [
            f"| {system}: {', '.join(gpus)} | {ready} | {out} |" for (ready, out), gpus in alike.items()
        ]
    return lines


def page() -> str:
    lines = [_INTRODUCTION.format(release=newest_known()).rstrip()]
    for system, machines in common_machines().items():
        lines += ["", f"## {system}", "", "| GPU | Engines, in order | Without compiling |", "|---|---|---|"]
        for gpu, machine in machines.items():
            engines = ", ".join(map(_short, proposal_for(machine).sources))
            lines.append(
                f"| {gpu} | {engines} | {_title(proposal_for(machine, no_compile=True).sources[0])} |"
            )
    return "\n".join([*lines, *_kept_lines(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
