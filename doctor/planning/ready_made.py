"""Which ready-made engines are worth trying, best first: the maintainers' wheels and llama.cpp's archives."""

from collections.abc import Iterator

from .. import recipes
from ..facts import Backend, CudaToolkit, Machine
from ..machine import gpus
from ..recipe_schema import ArchiveBuild, PublishedBuild, WheelIndex
from ..versions import at_least, major
from . import cuda_rules
from .build_tools import glibc_suffices
from .cuda_solver import requested_architectures
from .plan import Context, ReadyMade, SourceBuild

# Each try may be a download of a gigabyte, and later builds of one publisher differ little from earlier ones.
_MOST_TRIES_EACH = 2


def ready_made_engines(backend: Backend, context: Context, build: SourceBuild) -> tuple[ReadyMade, ...]:
    """The published engines to try, best first. `build` is how the backend would be compiled instead."""
    request = context.request
    if request.from_source or request.toolchain != "auto" or request.cuda_arch == "all":
        return ()
    engines = []
    for published in (_indexes(context, build), _archives(context)):
        suitable = [
            entry for entry in published if entry.backend == backend and _suits(entry, context, build)
        ]
        described = [_described(entry, context) for entry in suitable]
        engines += sorted(described, key=_drawbacks)[:_MOST_TRIES_EACH]
    return tuple(sorted(engines, key=_drawbacks))


def _drawbacks(engine: ReadyMade) -> tuple[bool, bool, bool]:
    """A sort key, with the gravest drawback first. Two cost speed; the last only costs one download."""
    return engine.ptx_only, engine.generic_cpu, engine.fetches_cuda_runtime


def _indexes(context: Context, build: SourceBuild) -> Iterator[WheelIndex]:
    for index in recipes.wheel_indexes().indexes:
        # On the CPU, a wheel that leaves features unused is slower for good; a build takes minutes.
        too_slow = index.backend == "cpu" and not build.problem and _is_generic(index, context.machine)
        if at_least(context.version, index.since) and not too_slow:
            yield index


def _archives(context: Context) -> Iterator[ArchiveBuild]:
    release = recipes.archive_releases().releases.get(context.version)
    return (build for build in recipes.archives().builds if release and build.name in release.builds)


def _described(entry: PublishedBuild, context: Context) -> ReadyMade:
    return ReadyMade(
        entry=entry,
        ptx_only=bool(entry.cuda and _without_cubins(entry, context)),
        generic_cpu=_is_generic(entry, context.machine),
        fetches_cuda_runtime=bool(entry.cuda and not _has_cuda_runtime(context.machine, major(entry.cuda))),
        expected_only=isinstance(entry, WheelIndex) and context.version not in recipes.releases().archives,
        download_mb=getattr(entry, "download_mb", None),
    )


def _is_generic(entry: PublishedBuild, machine: Machine) -> bool:
    return not entry.all_cpu_variants and machine.cpu.features != entry.cpu_features


def _suits(entry: PublishedBuild, context: Context, build: SourceBuild) -> bool:
    machine, system = context.machine, context.machine.system
    if system.platform not in entry.platforms or not glibc_suffices(system, entry.oldest_glibc):
        return False
    if not at_least(system.macos_version or entry.oldest_macos, entry.oldest_macos):
        return False
    if entry.cuda:
        return _suits_cuda(entry, entry.cuda, context)
    if entry.gfx_targets:
        has_kernels = bool(build.gfx_targets) and set(build.gfx_targets) <= set(entry.gfx_targets)
        return has_kernels and _has_rocm(machine, entry.oldest_rocm)
    return not entry.needs_oneapi or bool(build.runtime_dirs)


def _suits_cuda(entry: PublishedBuild, toolkit: str, context: Context) -> bool:
    machine, limits = context.machine, recipes.cuda().limits(toolkit)
    if not requested_architectures(context) or (limits and limits.miscompiles):
        return False
    # What is published for ARM is built with the servers' toolkit.
    if cuda_rules.driver_shortfall(machine, toolkit) or cuda_rules.server_cuda_problem(machine, toolkit):
        return False
    without_cubins = _without_cubins(entry, context)
    if not without_cubins:
        return True
    # --cuda-arch asks for cubins. And a driver compiles no PTX from a toolkit newer than itself.
    if context.request.cuda_arch or not at_least(machine.nvidia.cuda_version or "0", toolkit):
        return False
    return all(any(cuda_rules.ptx_runs_on(ptx, card) for ptx in entry.cuda_ptx) for card in without_cubins)


def _without_cubins(entry: PublishedBuild, context: Context) -> list[str]:
    cards = map(cuda_rules.number_of, requested_architectures(context))
    return [
        card
        for card in cards
        if not any(cuda_rules.cubin_runs_on(cubin, card) for cubin in entry.cuda_cubins)
    ]


def _has_rocm(machine: Machine, oldest: str | None) -> bool:
    versions = [rocm.version for rocm in machine.toolkits.rocm if rocm.version and not rocm.missing]
    return not oldest or any(at_least(found, oldest) and major(found) == major(oldest) for found in versions)


def _has_cuda_runtime(machine: Machine, cuda_major: str) -> bool:
    packages = machine.target.packages if machine.target else {}
    # NVIDIA's wheels lost their suffix with CUDA 13. PyTorch for Windows holds the libraries itself.
    from_pytorch = (
        f"nvidia-cublas-cu{cuda_major}" in packages
        or major(packages.get("nvidia-cublas", "")) == cuda_major
        or f"+cu{cuda_major}" in packages.get("torch", "")
    )
    return from_pytorch or bool(toolkits_with_runtime(machine, cuda_major))


def toolkits_with_runtime(machine: Machine, cuda_major: str) -> list[CudaToolkit]:
    """The installed toolkits of this major version whose cuBLAS knows every card."""
    cards = cuda_rules.visible_cards(machine)
    return [
        toolkit
        for toolkit in machine.toolkits.cuda
        if toolkit.version
        and not toolkit.missing
        and not (toolkit.for_arm_servers and gpus.is_tegra(machine))
        and major(toolkit.version) == cuda_major
        and all(cuda_rules.toolkit_builds(toolkit.version, card) for card in cards)
    ]
