"""A copy of llama.cpp, and what is known about it without loading it.

Profiles and wheelhouse manifests store these classes, so a new field needs a default.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, to_builtins

from .facts import BACKENDS, ENGINE, Backend

EngineKind = Literal["llama-cpp-python", "renamed-package", "llama.cpp", "ollama", "lm-studio", "libraries"]
Architecture = Annotated[str, Meta(pattern=r"^[0-9]+[a-z]?\Z")]


@dataclass(frozen=True, kw_only=True)
class Binary:
    """What a set of the engine's libraries was built for, and what they need to load."""

    os: str
    arch: str
    backends: tuple[str, ...]
    cuda_cubins: tuple[Architecture, ...]
    cuda_ptx: tuple[Architecture, ...]
    gfx_targets: tuple[str, ...]
    cpu_features: tuple[str, ...]
    cpu_features_known: bool
    needs: tuple[str, ...]  # from outside what was inspected
    cuda_major: str | None
    symbol_versions: dict[str, str]  # the newest of each family, such as GLIBC
    run_path: tuple[str, ...]
    libraries: tuple[str, ...]
    oldest_macos: str | None = None

    @property
    def gpu_backends(self) -> list[Backend]:
        return [name for name in BACKENDS if name != "cpu" and name in self.backends]

    @property
    def other_backends(self) -> list[str]:
        """Backends for devices that llama-doctor cannot detect or build for, such as OpenCL."""
        return [name for name in self.backends if name not in BACKENDS]


@dataclass(frozen=True)
class LibraryOrigin:
    """The archive or folder from which setup took an engine's libraries."""

    name: str
    location: str
    sha256: str | None  # None for a folder
    checked_by: Literal["pin", "host-digest", "https", "local"]

    @classmethod
    def of_download(
        cls, name: str, url: str, sha256: str, pinned: str | None, published: str | None
    ) -> "LibraryOrigin":
        """The origin of a download, with the strongest check that it passed."""
        if pinned:
            return cls(name, url, sha256, "pin")
        if published:
            return cls(name, url, sha256, "host-digest")
        if url.lower().startswith("https:"):
            return cls(name, url, sha256, "https")
        return cls(name, url, sha256, "local")


@dataclass(frozen=True, kw_only=True)
class LastSetup:
    """What the receipt says, and whether that is still what is installed."""

    installed_at: str
    backend: Backend
    gpu_declined: bool
    state: Literal["intact", "modified", "replaced"]
    replaced_by: str | None = None  # the installer's name
    wheelhouse: str | None = None


@dataclass(frozen=True, kw_only=True)
class Shadow:
    """A llama_cpp that a program started in some folder would import instead of the installed one."""

    path: str
    has_library: bool

    @property
    def code(self) -> str:
        """The code of the finding that reports it."""
        if self.has_library:
            return "binding-library-mismatch"
        return "shared-library-not-found"


@dataclass(frozen=True)
class Fork:
    """A package with the binding's name that is not the maintainers'."""

    version: str
    repository: str | None = None  # on GitHub, as OWNER/NAME

    @property
    def title(self) -> str:
        if self.repository:
            return f"{ENGINE} {self.version} from the fork {self.repository}"
        return f"{ENGINE} {self.version}, which is not a release of the maintainers'"

    @property
    def name(self) -> str | None:
        """Its name for --fork, if it is one whose releases setup knows."""
        from . import recipes

        repository = (self.repository or "").lower()
        return next(
            (name for name, fork in recipes.forks().items() if fork.repository.lower() == repository), None
        )

    def remedy(self, quoted_python: str) -> str:
        """How to get another build of the same fork."""
        if self.name:
            return (
                f"llama-doctor setup --python {quoted_python} --fork {self.name} takes the fork's own wheel."
            )
        place = "where you got this one"
        if self.repository:
            place = f"https://github.com/{self.repository}/releases"
        return (
            f"Download the wheel for your GPU and Python from {place}. Then llama-doctor setup "
            f"--python {quoted_python} --wheel FILE proves it, and installs it if it passes."
        )


@dataclass(frozen=True, kw_only=True)
class Neighbour:
    """A package beside the engine that brings its own copy of a runtime that the engine uses too."""

    module: str
    copies: dict[str, str]  # from each file's path to its key under `shared` in libraries.toml
    same_files: bool  # the engine's copies are the same, so it cannot matter whose are loaded


@dataclass(frozen=True)
class DllConflict:
    """A DLL that Windows would load for the engine, and that may be the wrong version."""

    path: str
    kind: Literal["lacks-function", "old-mutexes", "outranks"]
    version: str | None = None
    function: str | None = None
    bundled: str | None = None  # the engine's own copy, which comes later in the search


@dataclass(frozen=True)
class Dlls:
    """The problems that Windows' loader would have with the engine. Its own errors name no file."""

    missing: tuple[str, ...] = ()
    conflicts: tuple[DllConflict, ...] = ()
    unsigned: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Engine:
    """One copy of llama.cpp: a package in a Python environment, a program, or a folder of libraries.

    Discovery fills in which copy it is and where it lies, and inspection adds what its files show.
    `Engine()` stands for the binding in an environment that does not have it.
    """

    # Which copy it is, and where.
    kind: EngineKind = "llama-cpp-python"
    name: str = ENGINE
    version: str | None = None
    fork: Fork | None = None
    application: str | None = None  # the program that it belongs to, whose own fixes are offered
    python: str | None = None  # the interpreter of its environment
    package: str | None = None  # the folder that Python imports
    program: str | None = None
    library_dir: str | None = None  # where the engine is loaded from
    picks_libraries: bool = False  # it has several libraries for one backend, and loads one that works

    # How it is being used.
    logs: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    standby: bool = False  # its application has selected another copy
    withheld: bool = False  # a search found it, and the user has not agreed to have any of it run or loaded

    # What its libraries show.
    binary: Binary | None = None
    damage: str | None = None  # why the libraries could not be read
    missing_dlls: tuple[str, ...] = ()  # on Windows, whose loader does not name them
    dll_conflicts: tuple[DllConflict, ...] = ()
    unsigned_dlls: tuple[str, ...] = ()

    # How the binding was installed.
    override: str | None = None  # the variable that chose library_dir
    missing_files: tuple[str, ...] = ()  # libraries that RECORD lists
    last_setup: LastSetup | None = None
    interrupted: bool = False  # a setup or rollback has not finished
    stale_metadata: tuple[str, ...] = ()  # folders that describe a release which is not there
    foreign_libraries: bool = False  # not the ones that were installed with the binding
    leftover_libraries: bool = False  # setup's, under a binding that another tool has installed since

    # What else is in the binding's environment.
    shadow: Shadow | None = None
    side_by_side: tuple[str, ...] = ()  # renamed copies of the binding, such as llama_cpp_cuda
    torch_has_gpu_libraries: bool = False
    pip_cached_wheel: str | None = None
    conda_linker: bool = False
    nvcc_on_path: bool = False

    @property
    def title(self) -> str:
        if self.version:
            return f"{self.name} {self.version}"
        return self.name

    @property
    def path(self) -> Path:
        """What the user names to examine it: the package, the program, or the folder of libraries."""
        return Path(self.package or self.program or self.library_dir or "")

    @property
    def identity(self) -> str:
        """A path that is the same for one copy, however the copy was reached."""
        if self.python:
            return os.path.realpath(self.path)
        return os.path.realpath(self.library_dir or self.path)

    @property
    def is_binding(self) -> bool:
        return self.kind == "llama-cpp-python"

    @property
    def managed_by_setup(self) -> bool:
        """Whether setup is the way to repair it. Other programs have their own ways."""
        return self.is_binding and not self.withheld

    @property
    def is_startable(self) -> bool:
        """Ollama and LM Studio are never started: they would serve, and change their own folders."""
        return self.kind != "ollama" and bool(self.program or self.python)

    @property
    def can_run(self) -> bool:
        """Whether a proof may generate with it."""
        return self.is_startable and not self.withheld

    @property
    def dlls(self) -> Dlls:
        return Dlls(self.missing_dlls, self.dll_conflicts, self.unsigned_dlls)

    def for_profile(self) -> dict[str, Any]:
        """The keys of a profile's `installation`. That is always the binding, so its `title` is null."""
        stored = {name: value for name, value in to_builtins(self).items() if name not in _NOT_IN_PROFILES}
        return stored | {"title": None}


# A profile's target says which release and which Python it is, and the rest concerns other programs.
_NOT_IN_PROFILES = ("kind", "name", "version", "python", "program", "logs", "pids", "standby", "withheld")


def engine_title(version: str | None) -> str:
    """The binding with its release. A program such as llama-server has none, and gets a general name."""
    if version:
        return f"{ENGINE} {version}"
    return "This build of llama.cpp"
