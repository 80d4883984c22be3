"""What is known about a machine. None means unknown; an empty tuple means that there is none.

Profiles store these classes, so a new field needs a default and an old one keeps its meaning.
"""

import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal, get_args

from msgspec import Meta

ENGINE = "llama-cpp-python"

# This line registers a backend, in the order in which `--backend auto` prefers them. Each has a module in
# planning/backends/ and a table in build_recipes/backends.toml.
Backend = Literal["cuda", "metal", "hip", "sycl", "vulkan", "cpu"]
ToolchainChoice = Literal["auto", "system", "provisioned"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)
Shell = Literal["bash", "fish", "powershell", "cmd"]
GpuKind = Literal["discrete", "unified", "integrated", "software", "other"]


@dataclass(frozen=True)
class System:
    """The operating system, and what it runs in."""

    os: str  # linux, windows, macos, or the system's own name
    arch: str  # the hardware's: x86_64, aarch64, ...
    name: str = ""
    distro_id: str | None = None
    distro_like: tuple[str, ...] = ()
    distro_version: str | None = None
    libc: str | None = None  # glibc or musl
    libc_version: str | None = None
    _: KW_ONLY
    glibcxx_version: str | None = None
    wsl: int | None = None
    container: str | None = None
    board: str | None = None
    rosetta: bool = False
    shell: Shell = "bash"

    @property
    def platform(self) -> str:
        if self.libc == "musl":
            return f"{self.os}-{self.arch}-musl"
        return f"{self.os}-{self.arch}"

    @property
    def macos_version(self) -> str | None:
        if self.os != "macos":
            return None
        found = re.search(r"\d+(\.\d+)?", self.name)
        return found[0] if found else None


@dataclass(frozen=True, kw_only=True)
class WindowsSettings:
    long_paths: bool | None = None
    smart_app_control: bool = False  # enforcing, not only evaluating
    replaced_at_restart: tuple[str, ...] = ()  # DLLs in System32 that were in use when an update came
    lacks_visual_cpp: bool = False  # as seen from the target Python


@dataclass(frozen=True)
class Cpu:
    name: str | None = None
    features: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Resources:
    """The machine's cores and memory. "Usable" is what affinity and cgroup limits leave this process."""

    cores_total: int = 1
    cores_usable: int = 1
    memory_total_bytes: int | None = None
    memory_usable_bytes: int | None = None


@dataclass(frozen=True)
class NvidiaCard:
    name: str
    capability: Annotated[str, Meta(pattern=r"^[0-9]{1,2}\.[0-9]\Z")] | None = None
    vram_total_bytes: int | None = None
    vram_free_bytes: int | None = None
    _: KW_ONLY
    unified: bool = False
    mig: bool = False
    hidden: bool = False  # from CUDA, which sees others of another capability
    bandwidth_bytes_per_s: int | None = None  # of its own memory, at its top clock


@dataclass(frozen=True)
class Nvidia:
    """NVIDIA's driver, and the cards that it reports."""

    state: Literal["absent", "ok", "broken", "denied", "unanswered"] = "absent"
    source: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    cards: tuple[NvidiaCard, ...] = ()
    cuda_library: bool | None = None
    cuda_device_count: int | None = None
    _: KW_ONLY
    kernel_module: bool = False
    detail: str | None = None
    nvml_error: int | None = None  # of nvmlInit
    cuda_error: int | None = None  # of cuInit


@dataclass(frozen=True)
class Adapter:
    """A graphics device as the operating system lists it, with or without a driver."""

    vendor: str  # nvidia, amd, intel or apple
    name: str
    kind: GpuKind
    device_id: str | None = None
    driver: str | None = None
    gfx: Annotated[str, Meta(pattern=r"^gfx[0-9a-z-]+\Z")] | None = None
    _: KW_ONLY
    hip_index: int | None = None
    vram_total_bytes: int | None = None  # on a Mac, only a limit that the user has set
    vram_free_bytes: int | None = None
    shared_total_bytes: int | None = None  # system memory that it may map


@dataclass(frozen=True)
class Graphics:
    """The display adapters that the operating system lists, with or without a driver."""

    adapters: tuple[Adapter, ...] = ()
    _: KW_ONLY
    kfd: bool = False
    denied_devices: tuple[str, ...] = ()
    level_zero: bool = False


@dataclass(frozen=True)
class VulkanDevice:
    index: int
    name: str
    kind: GpuKind
    api_version: str
    vendor: str | None = None
    memory_total_bytes: int | None = None
    memory_free_bytes: int | None = None


@dataclass(frozen=True)
class Vulkan:
    state: Literal["ok", "no-loader", "no-driver", "unanswered"] = "no-loader"
    devices: tuple[VulkanDevice, ...] = ()
    nvidia_lacks: str | None = None  # a library that NVIDIA's Vulkan driver, which is there, needs


@dataclass(frozen=True)
class Compiler:
    family: str  # gcc, clang, apple-clang, msvc, or unknown
    version: str | None
    cc: str
    cxx: str
    _: KW_ONLY
    chosen_by_user: bool = False
    vcvars: str | None = None
    msvc_version: str | None = None  # whose headers another compiler is to use

    @property
    def label(self) -> str:
        return f"{self.family} {self.version}" if self.version else self.cxx


@dataclass(frozen=True)
class CudaToolkit:
    root: str
    nvcc: str
    version: str | None
    _: KW_ONLY
    missing: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    chosen_by_user: bool = False
    for_arm_servers: bool = False  # SBSA, as opposed to JetPack's


@dataclass(frozen=True)
class Rocm:
    root: str
    version: str | None
    clang: str | None
    missing: tuple[str, ...] = ()
    rocblas_targets: tuple[str, ...] | None = None


@dataclass(frozen=True)
class OneApi:
    root: str
    version: str | None
    setvars: str
    missing: tuple[str, ...] = ()
    _: KW_ONLY
    onednn: bool = False


@dataclass(frozen=True)
class VulkanSdk:
    root: str
    glslc: str | None
    version: str | None
    missing: tuple[str, ...] = ()


@dataclass(frozen=True)
class Toolkits:
    """The installed kits for compiling GPU code. Each says in `missing` which parts it lacks."""

    cuda: tuple[CudaToolkit, ...] = ()
    rocm: tuple[Rocm, ...] = ()
    oneapi: tuple[OneApi, ...] = ()
    vulkan: tuple[VulkanSdk, ...] = ()
    stale_variables: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """The Python that gets the engine. If it does not exist yet, its base interpreter's facts."""

    python: str
    prefix: str
    origin: str
    version: str
    arch: str
    _: KW_ONLY
    exists: bool = True
    kind: Literal["venv", "conda", "embedded", "system"] = "venv"
    externally_managed: bool = False
    ignores_site_packages: bool = False
    paths: dict[str, str] = field(default_factory=dict)  # the install scheme
    abi: str | None = None  # as in wheel tags; None for anything but CPython
    import_path: tuple[str, ...] = ()
    packages: dict[str, str] = field(default_factory=dict)  # only those that affect the engine
    program_dir: str | None = None  # on Windows, of the python.exe that really runs

    @property
    def engine_version(self) -> str | None:
        return self.packages.get(ENGINE)


@dataclass(frozen=True)
class ProjectPin:
    """The exact release of the binding that a project's file asks for."""

    version: str
    file: str


# How the detail of a probe that timed out starts. Saved profiles hold it, so it cannot change.
HUNG = "hung"


@dataclass(frozen=True)
class ProbeFailure:
    """A question to the machine that got no answer, and how it failed."""

    query: str
    detail: str

    @property
    def hung(self) -> bool:
        return self.detail.startswith(HUNG)


@dataclass(frozen=True)
class Machine:
    """Everything that the probes learn. Decisions read this, and never the machine itself."""

    system: System
    cpu: Cpu = Cpu()
    resources: Resources = Resources()
    _: KW_ONLY
    nvidia: Nvidia = Nvidia()
    graphics: Graphics = Graphics()
    vulkan: Vulkan = Vulkan()
    compilers: tuple[Compiler, ...] = ()
    toolkits: Toolkits = Toolkits()
    target: Target | None = None
    project_pin: ProjectPin | None = None  # set by the commands that read the project, not by a probe
    variables: dict[str, str] = field(default_factory=dict)
    failures: tuple[ProbeFailure, ...] = ()
    windows: WindowsSettings = WindowsSettings()
