"""What the user asks of `build` and `ci`, and which variants the fleet then needs."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import recipes
from ..errors import unreadable, usage_error
from ..facts import Backend, Machine, Rocm, System
from ..findings import Finding, finding
from ..machine.gpus import is_tegra
from ..machine.profiles import load_profiles
from ..planning.backends import rules_of
from ..planning.backends.backend_rules import GpuNeeds
from ..planning.backends.cuda import request_for_each
from ..planning.plan import Context, Flag, Release, SetupRequest
from ..planning.plan_order import MOST_RELEASES_BACK, has_archive
from ..planning.planner import make_plan
from ..planning.project import Project
from ..planning.release import known_releases, open_releases
from ..sources.proposal import refuse_contradictions
from ..sources.release_choice import for_model, release_for
from ..sources.wheelhouse import Baseline, as_builder_sees, parse_cpu_features, request_for
from ..sources.workspace import Workspace
from ..versions import at_least, numbers
from .grouping import Group, group_machines
from .platforms import system_of, why_impossible

if TYPE_CHECKING:
    from ..planning.model_releases import Name


@dataclass(frozen=True)
class BuildChoices:
    """The flags of `build`, and the project in whose folder it runs."""

    request: SetupRequest  # the flags that `setup` has too, except --backend
    _: KW_ONLY
    backends: tuple[Backend, ...] = ()  # none is "auto"
    platforms: tuple[str, ...] = ()
    profiles: tuple[Path, ...] = ()
    cpu_features: str | None = None
    pythons: tuple[str, ...] = ()
    tools: bool = False
    variant: str | None = None
    model_names: "tuple[Name, ...]" = ()  # which the release must know
    project: Project = field(default_factory=Project)

    @property
    def allowed_releases(self) -> str:
        return str(self.project.releases)

    @property
    def wants_native_cuda(self) -> bool:
        """Whether --cuda-arch native asks for the profiles' cards or, with no profile, the builder's."""
        return (self.request.cuda_arch or "").strip().lower() == "native"

    @property
    def compile(self) -> bool:
        """Whether the engine is compiled, and not taken ready-made."""
        return not (self.request.names_engine or self.request.fork or self.request.no_compile)

    @property
    def describe_machines(self) -> bool:
        """Whether the flags say which machines to build for. If not, the build is for the builder."""
        if self.profiles or self.platforms:
            return True
        if self.wants_native_cuda:
            return False
        return bool(self.backends or self.request.cuda_arch or self.cpu_features is not None)

    @property
    def shape_the_variants(self) -> bool:
        """Whether a flag was given that --repeat and --merge would take from the wheelhouse."""
        request = self.request
        machines = (self.profiles, self.platforms, self.backends, request.cuda_arch, self.cpu_features)
        engine = (request.engine_version, request.wheel, request.libraries, request.fork, request.no_compile)
        return any(
            (*machines, *engine, request.upgrade, request.model, self.pythons, request.extras, self.tools)
        )

    def flags(self) -> list[Flag]:
        """The flags of `build` that make these choices."""
        flags = self.request.flags()
        flags += [Flag("--for", str(profile)) for profile in self.profiles]
        flags += [Flag("--backend", backend) for backend in self.backends]
        flags += [Flag("--platform", platform) for platform in self.platforms]
        flags += [Flag("--python-version", python) for python in dict.fromkeys(self.pythons)]
        if self.cpu_features is not None:
            flags.append(Flag("--cpu-features", self.cpu_features))
        if self.tools:
            flags.append(Flag("--tools"))
        if self.variant:
            flags.append(Flag("--variant", self.variant))
        return flags


def checked_requests(choices: BuildChoices) -> list[SetupRequest]:
    """One request for each backend. Raises a usage error for choices that contradict each other."""
    request = choices.request
    if choices.profiles and choices.cpu_features is not None:
        raise usage_error("--cpu-features does not apply to profiles, which have their own.")
    if choices.profiles and choices.platforms:
        raise usage_error("--platform does not apply to profiles, which have their own.")
    if choices.platforms and choices.wants_native_cuda:
        raise usage_error("--platform names no cards, so list the architectures in --cuda-arch.")
    refuse_contradictions(request)
    without_source = {
        "--wheel": request.wheel,
        "--libraries": request.libraries,
        "--fork": request.fork,
        "--no-compile": request.no_compile,
    }
    for flag, given in without_source.items():
        if given and choices.tools:
            raise usage_error(f"{flag} has no --tools, which are always compiled.")
    if request.names_engine and len(choices.backends) > 1:
        raise usage_error("--wheel and --libraries name one engine, so give --backend once.")
    if request.names_engine and len(choices.platforms) > 1:
        raise usage_error("--wheel and --libraries name one engine, so give --platform once.")
    oldest = recipes.engine().oldest_python
    if too_old := [python for python in choices.pythons if not at_least(python, oldest)]:
        raise usage_error(f"--python-version {too_old[0]} is too old: the engine needs {oldest} or later.")
    return request_for_each(choices.backends, request)


def least_machine(group: Group, builder: Machine) -> Machine:
    """A machine on which a published engine suits only if it suits the whole group."""
    baseline = group.baseline
    if baseline.platform == "macos-aarch64":
        baseline = replace(baseline, cpu_features=_with_apple_silicons(baseline.cpu_features))
    # The oldest macOS would become a CMake argument, and those rule out every published engine.
    machine = as_builder_sees(replace(baseline, macos_version=None), builder)
    system = replace(
        builder.system,
        libc_version=baseline.libc_version or builder.system.libc_version,
        glibcxx_version=baseline.glibcxx_version or builder.system.glibcxx_version,
    )
    if baseline.macos_version:
        system = replace(system, name=f"macOS {baseline.macos_version}")
    # The wheel gets its own CUDA runtime. On Linux it uses each machine's ROCm, and elsewhere the builder's.
    toolkits = replace(builder.toolkits, cuda=())
    if group.machines and system.os == "linux":
        toolkits = replace(toolkits, rocm=_shared_rocm(list(group.machines.values())))
    return replace(machine, system=system, toolkits=toolkits)


def _with_apple_silicons(features: tuple[str, ...]) -> tuple[str, ...]:
    """Adds the CPU features that every Apple silicon has, which published engines for it use."""
    known = recipes.cpu().of("aarch64")
    return tuple(name for name in known if name in features or "hw.optional.arm64" in known[name].macos)


def _shared_rocm(machines: Sequence[Machine]) -> tuple[Rocm, ...]:
    """The oldest ROCm of each major version that every machine has. It may lack its development files."""
    oldest: dict[tuple[int, ...], Rocm] = {}
    installed = [rocm for machine in machines for rocm in machine.toolkits.rocm if rocm.rocblas_targets]
    for rocm in sorted(installed, key=lambda rocm: numbers(rocm.version or "")):
        oldest.setdefault(_major(rocm), replace(rocm, missing=()))
    return tuple(
        rocm
        for major, rocm in oldest.items()
        if all(major in map(_major, machine.toolkits.rocm) for machine in machines)
    )


def _major(rocm: Rocm) -> tuple[int, ...]:
    return numbers(rocm.version or "")[:1]


def ready_made_request(
    baseline: Baseline, asked: SetupRequest, builder: Machine, *, offline: bool
) -> SetupRequest:
    """What to ask of the planner, for the machine that `least_machine` gives."""
    compiling = request_for(baseline, builder, asked.toolchain, offline=offline)
    # As in setup, PTX will do for a card unless --cuda-arch asks for its kernels.
    cuda_arch = compiling.cuda_arch if asked.cuda_arch else None
    return replace(
        compiling,
        cuda_arch=cuda_arch,
        toolchain=asked.toolchain,
        from_source=False,
        wheel=asked.wheel,
        libraries=asked.libraries,
        fork=asked.fork,
        no_compile=asked.no_compile,
    )


def served_by_archives(groups: Sequence[Group], asked: SetupRequest, builder: Machine) -> int:
    """For how many of the groups llama.cpp has published an archive that should suit."""
    served = 0
    for group in groups:
        # A profile stands in for the builder, so that runners of every platform arrive at the same.
        stand_in = replace(next(iter(group.machines.values()), group.builder_like(builder)), variables={})
        request = ready_made_request(group.baseline, asked, stand_in, offline=True)
        release = Release(group.baseline.engine_version, "")
        served += has_archive(make_plan(Context(least_machine(group, stand_in), request, release)))
    return served


# With no profile, a backend that the builder's system lacks is for the first of these that has it.
_USUAL_SYSTEMS = (System("linux", "x86_64"), System("macos", "aarch64"))
# With no profile, a Mac's variant is for this macOS and later, as llama.cpp's archives are
# (wheels/archives.toml). The builder's own version would give each runner another variant.
_OLDEST_MACOS = "13.3"
# With no --cuda-arch, a ready-made engine is wanted for as many machines as can be. llama.cpp's CUDA 12
# archives have kernels for these cards and PTX for the others, and need no driver for CUDA 13
# (wheels/archives.toml). For ARM, it publishes only CUDA 13.
_USUAL_CARDS = GpuNeeds(cuda_architectures=("86-real", "89-real"))
_USUAL_DRIVER_CUDA = {"x86_64": "12.8"}


@dataclass(frozen=True)
class Fleet:
    groups: tuple[Group, ...]
    findings: tuple[Finding, ...] = ()


def plan_variants(choices: BuildChoices, builder: Machine, workspace: Workspace) -> Fleet:
    """The variants for the profiles, else for the machines that the flags describe, else for the builder."""
    requests, request = checked_requests(choices), choices.request
    machines = {str(path): machine for path, machine in load_profiles(choices.profiles).items()}
    for name, machine in machines.items():
        # It goes into variants' names, and so into paths, scripts and runners' labels.
        if not re.fullmatch(r"\w[\w.-]*", machine.system.platform, re.ASCII):
            raise unreadable(f"The profile {name} has the odd platform {machine.system.platform!r}.")
    # What happens to be installed on the builder says nothing about the fleet.
    bare, allowed = replace(builder, target=None), choices.allowed_releases
    context = Context(bare, request, release_for(bare, request, workspace, allowed), allowed_releases=allowed)
    context = for_model(context, choices.model_names, workspace)
    release = context.release
    fleet = _fleet(machines, choices, requests, builder, release.version)
    if release.fixed or not request.no_compile or request.names_engine:
        return fleet
    # As in setup: not every release has archives, and the maintainers' wheels come days after a release.
    earlier = [
        _fleet(machines, choices, requests, builder, version)
        for version in known_releases(open_releases(context))[:MOST_RELEASES_BACK]
    ]
    return max([fleet, *earlier], key=lambda other: served_by_archives(other.groups, request, builder))


def _fleet(
    machines: dict[str, Machine],
    choices: BuildChoices,
    requests: list[SetupRequest],
    builder: Machine,
    version: str,
) -> Fleet:
    if choices.platforms:
        return _fleet_of_platforms(choices, requests, version)
    if not machines and choices.describe_machines:
        baselines = [
            _baseline_from_flags(each, choices.cpu_features, _usual_machine(each, builder), version)
            for each in requests
        ]
        return Fleet(tuple(Group(baseline, {}) for baseline in baselines))
    if not machines:
        machines = {"this machine": _with_cpu_features(builder, choices.cpu_features)}
    groups, findings = _groups_of_each_backend(machines, requests, version)
    if choices.variant and groups:
        # One job of a matrix does not fail over a profile that belongs to another.
        findings = [found.at_most_warning() for found in findings]
    return Fleet(tuple(groups), tuple(findings))


def _fleet_of_platforms(choices: BuildChoices, requests: list[SetupRequest], version: str) -> Fleet:
    """Each backend on each platform that can have it. Every builder arrives at the same variants."""
    systems = list(map(system_of, choices.platforms))
    published_only = choices.request.no_compile and not choices.request.names_engine
    groups: list[Group] = []
    findings = []
    for system in systems:
        cpu_features = _features_for(system.arch, choices.cpu_features, systems)
        reasons = []
        for request in requests:
            if reason := why_impossible(request.backend or "cpu", system, published_only=published_only):
                reasons.append(reason)
            else:
                groups.append(
                    Group(_baseline_from_flags(request, cpu_features, Machine(system), version), {})
                )
        if len(reasons) == len(requests):
            message = f"{system.platform} gets no variant: {'; '.join(reasons)}."
            remedy = "Add a --backend that it has, such as cpu."
            findings.append(finding("variant-left-out", message, remedy=remedy, severity="warning"))
        elif reasons:
            findings.append(finding("variant-left-out", f"Left out: {'; '.join(reasons)}."))
    if not groups:
        raise usage_error(" ".join(found.message for found in findings), "Name another backend or platform.")
    return Fleet(tuple(groups), tuple(findings))


def _features_for(arch: str, cpu_features: str | None, systems: Sequence[System]) -> str | None:
    """The value of --cpu-features without those that are meant for the other systems' processors."""
    if cpu_features is None:
        return None
    cpu = recipes.cpu()
    others = {name for system in systems for name in cpu.of(system.arch)} - set(cpu.of(arch))
    own = [name for name in cpu_features.lower().replace(",", " ").split() if name not in others]
    return ",".join(own) or None


def _groups_of_each_backend(
    machines: dict[str, Machine], requests: list[SetupRequest], version: str
) -> tuple[list[Group], list[Finding]]:
    """A machine need not suit every backend, as long as each machine and each backend gets a variant."""
    by_backend = [group_machines(machines, request, version) for request in requests]
    groups = [group for own, _ in by_backend for group in own]
    all_served = set(machines) == {name for group in groups for name in group.machines}
    findings: list[Finding] = []
    for own_groups, notes in by_backend:
        if own_groups and all_served:
            findings += [found.at_most_warning() for found in notes]
        else:
            findings += notes
    return groups, findings


def _with_cpu_features(builder: Machine, cpu_features: str | None) -> Machine:
    if cpu_features is None:
        return builder
    features = parse_cpu_features(cpu_features, builder.system.arch)
    return replace(builder, cpu=replace(builder.cpu, features=features))


def _baseline_from_flags(
    request: SetupRequest, cpu_features: str | None, machine: Machine, version: str
) -> Baseline:
    backend, system = request.backend or "cpu", machine.system
    if backend == "cuda" and request.no_compile and not (request.cuda_arch or request.names_engine):
        needs = _USUAL_CARDS._replace(
            driver_cuda=_USUAL_DRIVER_CUDA.get(system.arch), tegra=is_tegra(machine)
        )
    else:
        needs = rules_of(backend).needs_from_flags(request, machine)
    macos_version = _OLDEST_MACOS if system.os == "macos" and not request.names_engine else None
    return Baseline(
        platform=system.platform,
        backend=backend,
        engine_version=version,
        cpu_features=parse_cpu_features(cpu_features, system.arch),
        cuda_architectures=needs.cuda_architectures,
        driver_cuda=needs.driver_cuda,
        macos_version=macos_version,
        tegra=needs.tegra,
    )


def _usual_machine(request: SetupRequest, builder: Machine) -> Machine:
    """The builder if its system has the backend, and otherwise a machine of a system that does."""
    recipe = recipes.backends()[request.backend or "cpu"]
    candidates = (builder, *map(Machine, _USUAL_SYSTEMS))
    return next(machine for machine in candidates if recipe.runs_on(machine.system.os))
