"""Which ready-made engines are worth trying, best first: the maintainers' wheels and llama.cpp's archives."""

from collections.abc import Iterator
from dataclasses import replace

from .. import recipes
from ..facts import Backend, CudaToolkit, Machine
from ..machine import gpus
from ..recipe_schema import ArchiveBuild, PublishedBuild, WheelIndex
from ..versions import at_least, at_most, major, major_minor
from . import cuda_rules
from .archive_builds import archive_release, builds_of
from .build_tools import glibc_suffices
from .cuda_solver import requested_architectures
from .plan import Context, ReadyMade, SetupRequest, SourceBuild

# Each try may be a download of a gigabyte, and later builds of one publisher differ little from earlier ones.
_MOST_TRIES_EACH = 2


def takes_ready_made(request: SetupRequest) -> bool:
    """Whether the request leaves room for an engine that someone else has compiled."""
    return not request.from_source and request.toolchain == "auto" and request.cuda_arch != "all"


def ready_made_engines(backend: Backend, context: Context, build: SourceBuild) -> tuple[ReadyMade, ...]:
    """The published engines to try, best first. `build` is how the backend would be compiled instead."""
    if not takes_ready_made(context.request):
        return ()
    engines = []
    for published in (_wheels(backend, context, build), _archives(backend, context, build)):
        engines += sorted(published, key=_drawbacks)[:_MOST_TRIES_EACH]
    return tuple(sorted(engines, key=_drawbacks))


def _drawbacks(engine: ReadyMade) -> tuple[bool, bool, bool, bool]:
    """A sort key, with the gravest drawback first. Two cost speed; the last only costs one download."""
    return engine.expected_only, engine.ptx_only, engine.generic_cpu, engine.fetches_cuda_runtime


def _wheels(backend: Backend, context: Context, build: SourceBuild) -> Iterator[ReadyMade]:
    catalogue, machine = recipes.wheel_indexes(), context.machine
    is_later = not at_most(context.version, catalogue.newest_release)
    version = catalogue.newest_release if is_later else context.version
    for index in catalogue.indexes:
        if index.backend != backend or not index.covers(version) or not _has_python(index, machine):
            continue
        # On the CPU, a wheel that leaves features unused is slower for good; a build takes minutes.
        too_slow = backend == "cpu" and not build.problem and _is_generic(index, machine)
        if _suits(index, context, build) and not too_slow:
            is_listed = index.name in context.listed_wheels.get(context.version, ())
            engine = _described(
                index, context, expected_only=(is_later or index.expected_only) and not is_listed
            )
            if machine.system.os == "windows" and index.windows_download_mb:
                engine = replace(engine, download_mb=index.windows_download_mb)
            yield engine


def _has_python(index: WheelIndex, machine: Machine) -> bool:
    return not index.pythons or machine.target is None or major_minor(machine.target.version) in index.pythons


def _archives(backend: Backend, context: Context, build: SourceBuild) -> Iterator[ReadyMade]:
    release = archive_release(context)
    if release is None:
        return
    for archive in builds_of(release, context.version):
        if archive.backend == backend and _suits(archive, context, build):
            yield replace(_described(archive, context, expected_only=release.expected_only), archives=release)


def _described(entry: PublishedBuild, context: Context, *, expected_only: bool) -> ReadyMade:
    return ReadyMade(
        entry=entry,
        ptx_only=bool(entry.cuda and _without_cubins(entry, context)),
        generic_cpu=_is_generic(entry, context.machine),
        fetches_cuda_runtime=bool(entry.cuda and not _has_cuda_runtime(context.machine, major(entry.cuda))),
        download_mb=entry.download_mb,
        expected_only=expected_only,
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
        # A newer ROCm adds chips, and only inspection can tell which.
        is_guessed = isinstance(entry, ArchiveBuild) and entry.guessed
        has_kernels = is_guessed or set(build.gfx_targets) <= set(entry.gfx_targets)
        return bool(build.gfx_targets) and has_kernels and _has_rocm(machine, entry.oldest_rocm)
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
