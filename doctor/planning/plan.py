"""What the user asks for, and the plan that answers it."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, NamedTuple

from ..facts import Backend, Compiler, Machine, ToolchainChoice
from ..findings import DEFAULT_POLICY, Finding, GpuPolicy
from ..recipe_schema import ArchiveRelease, PublishedBuild, WheelIndex

SourceKind = Literal["installed", "cache", "prebuilt", "build"]


class Flag(NamedTuple):
    """One option of a command line."""

    name: str
    value: str | None = None  # None for a switch, such as --offline


@dataclass(frozen=True, kw_only=True)
class SetupRequest:
    """The user's choices about the engine, one for each flag. The defaults leave it all to the planner."""

    backend: Backend | None = None  # None is "auto"
    engine_version: str | None = None
    upgrade: bool = False
    model: str | None = None  # which the release must be able to load
    cuda_arch: str | None = None
    toolchain: ToolchainChoice = "auto"
    wheel: str | None = None
    libraries: str | None = None  # the user's own archive or folder of llama.cpp's libraries
    wheelhouse: str | None = None
    variant: str | None = None
    fork: str | None = None  # a name in wheels/forks.toml
    extras: tuple[str, ...] = ()  # of the binding, such as "server"
    from_source: bool = False
    no_compile: bool = False
    cpu_fallback: bool = False  # With the CPU backend, it means that no GPU engine could be had.
    offline: bool = False
    policy: GpuPolicy = DEFAULT_POLICY
    replace_fork: bool = False
    break_system_packages: bool = False

    @property
    def names_engine(self) -> bool:
        """Whether the user supplies the compiled engine."""
        return bool(self.wheel or self.libraries)

    @property
    def declines_gpu(self) -> bool:
        """Whether the user chose the CPU. Only then may a CPU engine replace a GPU engine."""
        return self.backend == "cpu" and not self.cpu_fallback

    def on_cpu(self) -> "SetupRequest":
        """The request that --cpu-fallback turns to."""
        return replace(self, backend="cpu", cuda_arch=None)

    def flags(self) -> list[Flag]:
        """The flags of `setup` that make this request. A choice that has its default needs none."""
        toolchain = None if self.toolchain == "auto" else self.toolchain
        values = [
            ("--backend", self.backend),
            ("--engine-version", self.engine_version),
            ("--model", self.model),
            ("--cuda-arch", self.cuda_arch),
            ("--toolchain", toolchain),
            ("--wheel", self.wheel),
            ("--libraries", self.libraries),
            ("--wheelhouse", self.wheelhouse),
            ("--variant", self.variant),
            ("--fork", self.fork),
            *(("--extra", extra) for extra in self.extras),
        ]
        switches = [
            ("--upgrade", self.upgrade),
            ("--from-source", self.from_source),
            ("--no-compile", self.no_compile),
            ("--cpu-fallback", self.cpu_fallback),
            ("--offline", self.offline),
            ("--require-gpu", self.policy.required),
            ("--allow-software-gpu", self.policy.allow_software),
            ("--replace-fork", self.replace_fork),
            ("--break-system-packages", self.break_system_packages),
        ]
        flags = [Flag(name, value) for name, value in values if value]
        return flags + [Flag(name) for name, is_given in switches if is_given]

    def words(self) -> list[str]:
        """The flags as the words of a command line."""
        return [word for flag in self.flags() for word in flag if word is not None]


@dataclass(frozen=True)
class Release:
    """The release of the binding to install, and why that one."""

    version: str
    reason: str
    _: KW_ONLY
    fixed: bool = True  # false if it is merely the newest


@dataclass(frozen=True)
class Context:
    """Everything that the planner decides from, besides the recipes."""

    machine: Machine
    request: SetupRequest
    release: Release
    _: KW_ONLY
    # The project's range, such as ">=0.3.2,<0.3.17". An alternative release must lie within it.
    allowed_releases: str = ""
    model_releases: str = ""  # the range of those that know the names in the request's model
    # The machine's CPU is from a profile, and is not the one that compiles.
    for_other_cpu: bool = False
    # What llama.cpp's host has said of releases that our table lacks. None means that one has no archives.
    discovered: dict[str, ArchiveRelease | None] = field(default_factory=dict)
    # For a release newer than our catalogue, the maintainers' indexes that were seen to have its wheel.
    listed_wheels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # These two record what has been tried, so that a second plan avoids it.
    failed_toolkits: dict[str, str] = field(default_factory=dict)  # the trial's error, by nvcc's path
    failed_backends: dict[Backend, Finding] = field(default_factory=dict)

    @property
    def version(self) -> str:
        return self.release.version


@dataclass(frozen=True)
class Prerequisite:
    what: str
    command: str | None = None


@dataclass(frozen=True)
class CudaPlan:
    toolkit: str
    architectures: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class SourceBuild:
    """How to build one backend. It names installed tools by path and provisioned ones by set."""

    problem: Finding | None = None
    notes: tuple[Finding, ...] = ()
    compiler: Compiler | None = None
    defines: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    toolchains: tuple[str, ...] = ()
    tool_versions: tuple[str, ...] = ()
    prerequisites: tuple[Prerequisite, ...] = ()  # for building by hand
    setvars: str | None = None
    runtime_dirs: tuple[str, ...] = ()  # libraries from here go beside the engine
    run_path: tuple[str, ...] = ()  # libraries here are used where they are
    run_environment: dict[str, str] = field(default_factory=dict)
    cuda: CudaPlan | None = None
    gfx_targets: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ReadyMade:
    """A published engine that should run on the machine, and what speaks against it."""

    entry: PublishedBuild
    ptx_only: bool  # the driver must compile its kernels for a card at the first run
    generic_cpu: bool  # it leaves features of the CPU unused
    fetches_cuda_runtime: bool
    download_mb: int | None = None  # without the CUDA runtime
    expected_only: bool = False  # no source says that it was published
    archives: ArchiveRelease | None = None  # the release of llama.cpp that an archive belongs to


@dataclass(frozen=True)
class Rejection:
    backend: Backend
    reason: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One backend and release for one machine: the ready-made engines to try, and the source build."""

    backend: Backend
    preferred_backend: Backend  # another one, if that is out of reach
    reason: str
    rejected: tuple[Rejection, ...]
    release: Release
    source: SourceKind
    ready_made: tuple[ReadyMade, ...]  # best first
    build: SourceBuild
    defines: dict[str, str]  # all of them, the user's included, spelled for this release
    other_cmake_args: tuple[str, ...]
    tuned: bool  # for the builder's model of CPU
    jobs: int
    build_seconds: int
    fingerprint: str  # of everything that affects the wheel
    # Why a proof cannot pass here. Building for another machine is still possible.
    proof_obstacle: Finding | None
    findings: tuple[Finding, ...]
    fork: str | None = None  # the repository whose release it is, if not the maintainers'

    @property
    def cmake_args(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines.items()]

    @property
    def prebuilt_indexes(self) -> tuple[str, ...]:
        return tuple(engine.entry.name for engine in self.ready_made if isinstance(engine.entry, WheelIndex))
