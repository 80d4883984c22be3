"""The shape of each recipe file. The files themselves explain their keys."""

import re
from collections.abc import Iterable
from fnmatch import fnmatch
from typing import Annotated, Literal

import msgspec

from .facts import Backend, GpuKind
from .versions import at_least, at_most, in_force


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a recipe file. An unknown key in it is an error."""


class Moved(Table, frozen=True):
    since: str
    suffixes: tuple[str, ...]


class Programs(Table, frozen=True):
    since: str
    names: tuple[str, ...]
    defines: dict[str, str]


class EngineRecipe(Table, frozen=True):
    source: str
    oldest_buildable: str
    oldest_python: str
    library_dir: dict[str, str]
    library_variable: dict[str, str]
    unused_source_dirs: tuple[str, ...]
    flag_variables: tuple[str, ...]
    programs: Programs
    moved: Moved
    renamed: dict[str, dict[str, str]]


class PinnedSource(Table, frozen=True):
    sha256: str
    bytes: int


class Releases(Table, frozen=True):
    source: str
    archives: dict[str, PinnedSource]


NameKind = Literal[
    "architecture", "tokenizer", "pre-tokenizer", "tensor-type", "layout", "projector", "handler", "module"
]


class NameHistory(Table, frozen=True):
    newest: str
    names: dict[NameKind, dict[str, str]]


class ReleaseNames(Table, frozen=True):
    source: str
    type_names: dict[str, str]
    releases: NameHistory
    fork: NameHistory


class BindingRange(Table, frozen=True):
    """A row of bindings.toml, which explains the fields."""

    start: int
    bytes: int
    sha256: str
    skip: int
    tar_bytes: int
    commit: str
    header: str


class Bindings(Table, frozen=True):
    source: str
    releases: dict[str, BindingRange]
    headers: dict[str, str]


class BackendRecipe(Table, frozen=True):
    source: str
    title: str
    cpu_seconds: int
    job_memory_mb: int
    option: str | None = None
    systems: tuple[str, ...] | None = None
    vendor: str | None = None
    defines: dict[str, str] = {}
    forced_since: str | None = None
    symbols: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    opened_at_run_time: tuple[str, ...] = ()
    minimum_api: str = "0"
    fallback_cost: str | None = None  # what taking Vulkan in its place costs, where that was measured

    def runs_on(self, os: str) -> bool:
        return self.systems is None or os in self.systems


class CpuFeature(Table, frozen=True):
    linux: tuple[str, ...]
    macos: tuple[str, ...] = ()
    cpuid: tuple[tuple[int, int, int, int], ...] = ()
    option: str | None = None
    needs: str | None = None
    reported_by: str | None = None
    compilers: dict[str, str] | None = None
    py_cpuinfo: tuple[str, ...] = ()
    intel_mac_flag: str | None = None
    with_msvc: Literal["yes", "no", "cl-only"] = "yes"
    msvc_implies: tuple[str, ...] = ()


class CpuFeatures(Table, frozen=True):
    source: str
    portable: dict[str, tuple[str, ...]]
    x86_64: dict[str, CpuFeature]
    aarch64: dict[str, CpuFeature]

    def of(self, arch: str) -> dict[str, CpuFeature]:
        return {"x86_64": self.x86_64, "aarch64": self.aarch64}.get(arch, {})


class Compilers(Table, frozen=True):
    source: str
    oldest: dict[str, str]


class CudaLimits(Table, frozen=True):
    gcc: tuple[str, str]
    clang: tuple[str, str]
    msvc: tuple[str, str]
    glibc_clash: str | None = None
    driver_cuda: str | None = None
    miscompiles: str | None = None
    cannot_build: tuple[str, ...] = ()


class CudaArchitecture(Table, frozen=True):
    first: str
    last: str | None = None
    suffix: str = ""
    outside_all: bool = False
    tegra: bool = False


class CudaRecipe(Table, frozen=True):
    source: str
    driver_floor: dict[str, dict[str, str]]
    toolkits: dict[str, CudaLimits]
    architectures: dict[str, CudaArchitecture]
    newest_toolkit: dict[str, str]

    def limits(self, toolkit_version: str) -> CudaLimits | None:
        return in_force(self.toolkits, toolkit_version)


class MsvcClash(Table, frozen=True):
    since_msvc: str
    until_rocm: str


class HipRecipe(Table, frozen=True):
    source: str
    msvc_clash: MsvcClash
    oldest_rocm: dict[str, str]
    overrides: dict[str, str]


class AmdChip(Table, frozen=True):
    chip: str
    ids: tuple[str, ...]
    gfx: str | None = None
    kind: GpuKind = "discrete"


class GraphicsIds(Table, frozen=True):
    source: str
    vendors: dict[str, str]
    jetson: tuple[str, ...]
    other_unified_nvidia: tuple[str, ...]
    software_devices: tuple[str, ...]
    intel_discrete: tuple[str, ...]
    amd: tuple[AmdChip, ...]

    def is_jetson(self, name: str) -> bool:
        return any(re.search(rf"\b{word}", name) for word in self.jetson)

    def is_unified_nvidia(self, name: str) -> bool:
        return self.is_jetson(name) or any(word in name for word in self.other_unified_nvidia)

    def is_software(self, device_name: str) -> bool:
        return any(word.lower() in device_name.lower() for word in self.software_devices)


Role = Literal[
    "build", "conda", "compiler", "cuda", "cuda-runtime", "openmp", "glslc", "vulkan", "oneapi", "onemkl"
]


class Toolchain(Table, frozen=True):
    source: str
    role: Role
    title: str
    download_mb: int
    disk_mb: int
    version: str = ""
    platforms: tuple[str, ...] | None = None
    tried_on: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    pip_as_prefix: bool = False
    conda: tuple[str, ...] = ()
    conda_linux: tuple[str, ...] = ()
    oldest_glibc: str = "0"
    paths: dict[str, str] = {}
    windows: dict[str, str] = {}

    @property
    def pins(self) -> tuple[str, ...]:
        return (*self.pip, *self.conda, *self.conda_linux)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a library's file name fits one of the patterns, which are in lower case."""
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)


class VisualCpp(Table, frozen=True):
    cpp_library: str
    redistributed: tuple[str, ...]
    new_mutexes_since: str

    def is_redistributed(self, name: str) -> bool:
        return matches(name, self.redistributed)


class SharedRuntime(Table, frozen=True):
    code: str
    files: tuple[str, ...] = ()
    runtime: str = ""
    any_name: bool = False


class Libraries(Table, frozen=True):
    source: str
    visual_cpp: VisualCpp
    provided_by_system: tuple[str, ...]
    llvm_openmp: tuple[str, ...]
    intel_openmp: str
    library_packages: tuple[str, ...]
    runtimes: dict[str, tuple[str, ...]]
    shared: dict[str, SharedRuntime]

    def is_system(self, name: str) -> bool:
        return matches(name, self.provided_by_system)

    def is_compilers_dll(self, name: str) -> bool:
        """Whether it is of the Visual C++ runtime or LLVM's OpenMP, of which a newer copy serves as well."""
        return matches(name, (*self.visual_cpp.redistributed, *self.llvm_openmp))

    def code_if_missing(self, name: str) -> str | None:
        return next((code for code, patterns in self.runtimes.items() if matches(name, patterns)), None)

    def shared_runtime(self, name: str) -> str | None:
        """The key in `shared` of the runtime that the file belongs to."""
        for key, shared in self.shared.items():
            if matches(name, shared.files or self.runtimes[shared.runtime]):
                return key
        return None


class Weights(Table, frozen=True):
    type: int
    block: int
    bytes: int
    scales: tuple[float, ...]
    deviation: float


class ProofRules(Table, frozen=True):
    source: str
    host_buffer_prefixes: tuple[str, ...]
    host_buffer_suffixes: tuple[str, ...]
    logit_error_warning: float
    logit_error_limit: float
    weights: dict[str, Weights]


class SystemPackages(Table, frozen=True):
    source: str
    based_on: dict[str, str]
    commands: dict[str, dict[str, str]]


class PublishedBuild(Table, frozen=True, kw_only=True):
    """What a ready-made engine holds, and what it needs of a machine."""

    name: str
    backend: Backend
    platforms: tuple[str, ...]
    releases: tuple[str, ...]  # of the binding: each is a version, FIRST-LAST, or FIRST- for all later ones
    cuda: str | None = None
    cuda_cubins: tuple[str, ...] = ()
    cuda_ptx: tuple[str, ...] = ()
    gfx_targets: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] | None = None
    all_cpu_variants: bool = False
    needs_oneapi: bool = False
    oldest_rocm: str | None = None
    oldest_glibc: str = "0"
    oldest_macos: str = "0"
    download_mb: int | None = None

    def covers(self, version: str) -> bool:
        for span in self.releases:
            first, last = span.split("-")[0], span.split("-")[-1]
            if at_least(version, first) and at_most(version, last):
                return True
        return False


class WheelIndex(PublishedBuild, frozen=True, kw_only=True):
    pythons: tuple[str, ...] = ()
    windows_download_mb: int | None = None
    expected_only: bool = False


class Catalogue(Table, frozen=True):
    source: str
    base_url: str
    newest_release: str
    indexes: tuple[WheelIndex, ...]


class ArchiveBuild(PublishedBuild, frozen=True, kw_only=True):
    releases: tuple[str, ...] = ("0.3.10-",)
    extension: str | None = None
    cuda_runtime: str | None = None
    # These two come from a host's list of files.
    cuda_runtime_mb: int | None = None
    guessed: bool = False  # it is described after a build with a similar name

    @property
    def file_name(self) -> str:
        """The archive's name, with {tag} in place of the release's tag, as in `cuda_runtime`."""
        usual = "zip" if self.name.startswith("win-") else "tar.gz"
        return f"llama-{{tag}}-bin-{self.name}.{self.extension or usual}"


class Archives(Table, frozen=True):
    source: str
    base_url: str
    api_url: str
    repository: str
    builds: tuple[ArchiveBuild, ...]


class HostedFile(Table, frozen=True):
    """A file of a release, as GitHub's API lists it."""

    bytes: int
    sha256: str | None
    uploaded_at: float

    @property
    def size_mb(self) -> int:
        return max(1, round(self.bytes / 10**6))


Commit = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{7,40}\Z")]
ReleaseNumber = Annotated[str, msgspec.Meta(pattern=r"^[0-9]+(\.[0-9]+)+\Z")]


class ArchiveRelease(Table, frozen=True):
    commit: Commit
    tag: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]
    builds: tuple[str, ...]
    pins: dict[str, str] = {}
    source: str = ""
    expected_only: bool = False
    hosted: dict[str, HostedFile] = {}  # by name; the host's answer has these in place of `builds`


class ArchiveReleases(Table, frozen=True):
    source: str = ""
    releases: dict[ReleaseNumber, ArchiveRelease] = {}


class ForkBuild(Table, frozen=True, kw_only=True):
    name: str
    backend: Backend
    platforms: tuple[str, ...]
    cuda: str | None = None
    cuda_cubins: tuple[str, ...] = ()
    oldest_glibc: str = "0"
    since: str = "0"


class ForkRecipe(Table, frozen=True):
    source: str
    repository: str
    tag: str
    pythons: tuple[str, ...]
    builds: tuple[ForkBuild, ...] = ()
    cpu_features: dict[str, tuple[str, ...]] = {}
    known_tags: tuple[str, ...] = ()
    files: dict[str, str] = {}
