"""What every source of an engine can do, and the checks of an engine that someone else built."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path

from .. import recipes
from ..cache import Cache
from ..engine_facts import Binary
from ..engines.binaries import inspect_path, wheel_damage
from ..engines.receipt import Receipt
from ..errors import DoctorError, InputError
from ..facts import Machine
from ..findings import finding
from ..planning import cuda_rules
from ..planning.compatibility import incompatibilities
from ..planning.plan import Plan, SourceKind
from ..versions import major
from .downloads import KeptFile
from .sharing import is_shared_member, libraries_of
from .toolchains import still_to_fetch
from .wheel_cache import Wheel
from .workspace import Workspace


@dataclass(frozen=True)
class WheelSupply:
    """Wheels that need no index, by file name."""

    filenames: list[str]
    fetch: Callable[[str], Path]


# Only for the estimate: 80 Mbit/s.
ASSUMED_MB_PER_S = 10
_INSTALL_AND_PROOF_S = 10


@dataclass(frozen=True)
class Download:
    what: str
    size_mb: int | None  # None if the publisher does not say
    _: KW_ONLY
    for_source_build: bool = False


@dataclass(frozen=True)
class Wanted:
    """The engine that a source is asked for, and where."""

    plan: Plan
    machine: Machine
    workspace: Workspace
    _: KW_ONLY
    for_other_platform: bool = False  # than the one that llama-doctor runs on, so its libraries cannot load


@dataclass(frozen=True)
class Source(ABC):
    """One place that an engine can come from."""

    wanted: Wanted

    @property
    def kind(self) -> SourceKind:
        """What JSON calls it in `plan.source`."""
        return "prebuilt"

    @property
    @abstractmethod
    def title(self) -> str:
        """Completes the sentence "The engine comes from ..."."""

    @abstractmethod
    def missing_files(self) -> list[Download]:
        """What it would fetch, without what the cache holds. This uses no network."""

    @cached_property
    def downloads(self) -> list[Download]:
        """The first answer of `missing_files`, so that a report can say what was planned after fetching."""
        return self.missing_files()

    @abstractmethod
    def produce(self, folder: Path) -> Wheel | None:
        """The wheel, or None if the engine is in place already. `folder` lasts until it is installed.

        Raises DoctorError with the reason why this source has no engine that suits.
        """

    @abstractmethod
    def made(self, receipt: Receipt) -> bool:
        """Whether the install with this receipt is what it would produce. This uses no network."""

    def seconds(self) -> int:
        """A rough estimate. A download of unknown size is not in it."""
        size_mb = sum(download.size_mb or 0 for download in self.downloads)
        return _INSTALL_AND_PROOF_S + size_mb // ASSUMED_MB_PER_S

    def dependencies(self, folder: Path) -> WheelSupply | None:
        """Wheels of the engine's dependencies, if the source has its own."""
        return None


def cuda_runtime_downloads(toolkit: str | None, cache: Cache) -> list[Download]:
    """NVIDIA's wheels with the runtime for a wheel of that CUDA version, unless the cache has them."""
    name = f"cuda-runtime-{major(toolkit or '')}"
    if name not in recipes.toolchains():
        return []
    return [Download(runtime.title, runtime.download_mb) for runtime in still_to_fetch((name,), cache)]


def require_suitable(binary: Binary, wanted: Wanted, *, ptx_will_do: bool = False) -> None:
    """Raises unless it has the plan's backend and runs on the machine."""
    plan = wanted.plan
    problems = incompatibilities(binary, wanted.machine, plan.build.run_environment)
    if ptx_will_do:
        problems = [problem for problem in problems if problem.severity == "error"]
    if plan.backend not in binary.backends:
        message = f"It has no {recipes.backends()[plan.backend].title} backend."
        remedy = f"Name another engine, or one of its backends with --backend: {', '.join(binary.backends)}."
        problems.append(finding("build-lost-backend", message, remedy=remedy))
    elif not problems and (lacking := _lacking_architectures(binary, wanted, ptx_will_do=ptx_will_do)):
        message = f"It has no kernels for architecture {', '.join(lacking)}."
        problems.append(finding("cuda-arch-not-built", message))
    if problems:
        raise DoctorError(*(problem.at("error") for problem in problems))


def _lacking_architectures(binary: Binary, wanted: Wanted, *, ptx_will_do: bool) -> list[str]:
    cuda = wanted.plan.build.cuda
    if cuda is None:
        return []
    cards = [cuda_rules.number_of(name) for name in cuda.architectures if "-real" in name]
    return [
        card
        for card in cards
        if not any(cuda_rules.cubin_runs_on(cubin, card) for cubin in binary.cuda_cubins)
        and not (ptx_will_do and any(cuda_rules.ptx_runs_on(ptx, card) for ptx in binary.cuda_ptx))
    ]


def suitable_wheel(
    path: Path, sha256: str, origin: str, wanted: Wanted, kept: KeptFile | None, *, ptx_will_do: bool = False
) -> Wheel:
    """The wheel, once it is checked against the machine and the plan.

    `kept` is its entry in the cache. A wheel that does not suit stays there; a damaged one is dropped.
    """
    try:
        if damage := wheel_damage(path, skip=is_shared_member):
            raise InputError(finding("wheel-corrupt", f"{path.name} is damaged: {damage}."))
        with libraries_of(path, sha256, wanted.workspace) as libraries:
            binary = inspect_path(path, unpacked=libraries.paths())
    except InputError:
        if kept:
            kept.drop()
        raise
    require_suitable(binary, wanted, ptx_will_do=ptx_will_do)
    return Wheel(path, sha256, origin, {})
