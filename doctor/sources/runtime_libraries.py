"""The libraries that must lie beside the engine for it to load: a toolkit's, CUDA's runtime and OpenMP."""

import filecmp
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from .. import recipes
from ..documents import stays_inside
from ..engine_facts import Binary
from ..engines.binaries import inspect_path, is_binary_file, linkage, open_library
from ..errors import DoctorError
from ..facts import Backend, Machine, System, Target
from ..findings import Finding, finding
from ..machine import processes
from ..planning.build_tools import install_commands
from ..planning.cuda_rules import server_cuda_problem
from ..planning.ready_made import toolkits_with_runtime
from .packing import pip_platform_options
from .toolchains import provision
from .wheel_cache import Wheel
from .workspace import Workspace


def runtime_libraries(binary: Binary, backend: Backend, folders: Sequence[Path]) -> dict[str, Path]:
    """The libraries in `folders` that the engine needs, directly or through one another, by name."""
    opened = [
        path.relative_to(folder).as_posix()
        for folder in folders
        for pattern in recipes.backends()[backend].opened_at_run_time
        for path in folder.glob(pattern)
        if not binary.gfx_targets
        or set(re.findall(r"gfx[0-9a-f]+", str(path.relative_to(folder)))) <= set(binary.gfx_targets)
    ]
    pending, found = [*binary.needs, *opened], dict[str, Path]()
    while pending:
        name = pending.pop()
        if name in found or not stays_inside(name) or recipes.libraries().is_system(name):
            continue
        if path := next((folder / name for folder in folders if (folder / name).is_file()), None):
            found[name] = path
            if "/" not in name:
                pending += _needs(path)
    return found


def _needs(path: Path) -> Iterable[str]:
    if not is_binary_file(path):
        return ()
    with open_library(path) as (library, _):
        return library.needs


_RUNTIME_FUNCTION = re.compile(r"(__)?cuda[A-Z]|cublas")


def with_cuda_runtime(
    wheel: Wheel, binary: Binary, engine_dir: Path, machine: Machine, workspace: Workspace
) -> tuple[dict[str, Path], list[Finding]]:
    """The wheel's runtime libraries, CUDA's among them.

    PyTorch's copies win if they have every function that the engine calls. A process loads one library
    of each name, whichever package asks first, and with the very same files the order cannot matter.
    """
    needed = _needed(binary.needs)
    if not needed:
        return wheel.runtime, []
    engine, notes = [engine_dir / name for name in binary.libraries], []
    pytorchs = _pytorchs(binary, machine.target)
    if needed <= set(pytorchs):
        lacking = _first_unresolved(engine, [pytorchs[name] for name in needed])
        if lacking is None:
            return wheel.runtime | {name: path for name, path in pytorchs.items() if "cu" in name}, []
        message = f"PyTorch's CUDA libraries lack {lacking}, which this build calls."
        notes.append(finding("torch-runtime-differs", message))
    if needed <= set(wheel.runtime):
        return wheel.runtime, notes
    for toolkit in toolkits_with_runtime(machine, binary.cuda_major or ""):
        found = runtime_libraries(binary, "cuda", list(map(Path, toolkit.library_dirs)))
        if needed <= set(found) and not _first_unresolved(engine, [found[name] for name in needed]):
            return wheel.runtime | {name: path for name, path in found.items() if "cu" in name}, notes
    if problem := server_cuda_problem(machine, binary.cuda_major or ""):
        raise DoctorError(problem)
    return with_own_cuda_runtime(wheel, binary, workspace, foreign=None), notes


def with_own_cuda_runtime(
    wheel: Wheel, binary: Binary, workspace: Workspace, foreign: System | None
) -> dict[str, Path]:
    """The same for a wheel that goes to other machines. `foreign` is their system, if it is not this one."""
    if _needed(binary.needs) <= set(wheel.runtime):
        return wheel.runtime
    return wheel.runtime | runtime_libraries(binary, "cuda", _downloaded(wheel, binary, workspace, foreign))


def passes_over_pytorchs(engine_dir: Path, target: Target) -> bool:
    """Whether an installed engine has its own CUDA libraries although PyTorch's would serve it."""
    own = _needed(os.listdir(engine_dir))
    if not own:
        return False
    binary = inspect_path(engine_dir)
    pytorchs = _pytorchs(replace(binary, needs=tuple(own)), target)
    if not own <= set(pytorchs) or all(filecmp.cmp(engine_dir / name, pytorchs[name]) for name in own):
        return False
    return not _first_unresolved([engine_dir / name for name in binary.libraries], pytorchs.values())


def _needed(names: Iterable[str]) -> set[str]:
    return {name for name in names if recipes.libraries().shared_runtime(name) == "cuda"}


def _pytorchs(binary: Binary, target: Target | None) -> dict[str, Path]:
    roots = target.import_path if target else ()
    return runtime_libraries(binary, "cuda", [path for root in roots for path in _library_dirs(Path(root))])


def _downloaded(wheel: Wheel, binary: Binary, workspace: Workspace, foreign: System | None) -> list[Path]:
    if wheel.fetch_cuda_runtime:
        return [wheel.fetch_cuda_runtime()]
    name = f"cuda-runtime-{binary.cuda_major}"
    recipe = recipes.toolchains().get(name)
    if recipe is None:
        return []
    if foreign:
        name = f"{name}-{foreign.platform}"
        recipe = structs.replace(recipe, pip=(*pip_platform_options(foreign), *recipe.pip))
    return _library_dirs(provision(name, workspace, recipe).root)


def _library_dirs(site_packages: Path) -> list[Path]:
    """The folders of PyTorch's CUDA libraries: NVIDIA's wheels on Linux, and its own folder on Windows."""
    patterns = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib")
    return sorted(folder for pattern in patterns for folder in site_packages.glob(pattern))


def _first_unresolved(callers: Iterable[Path], providers: Iterable[Path]) -> str | None:
    called: set[str] = set()
    for path in callers:
        with open_library(path) as (library, _):
            if any(name.lower().startswith(("libcu", "cu")) for name in library.needs):
                called.update(filter(_RUNTIME_FUNCTION.match, library.imports()))
    for path in providers:
        with open_library(path) as (library, _):
            called = {name for name in called if library.code_of(name) is None}
    return min(called, default=None)


_LIBRARY = "libgomp.so.1"
_LOAD = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
_TIMEOUT_S = 60


def missing_openmp(
    binary: Binary, engine_dir: Path, machine: Machine, workspace: Workspace
) -> dict[str, Path]:
    """The library to put beside the engine, or nothing if the engine finds one already."""
    if _LIBRARY not in binary.needs or (engine_dir / _LIBRARY).exists() or machine.target is None:
        return {}
    libraries = (engine_dir / name for name in binary.libraries)
    caller = next(path for path in libraries if _LIBRARY in linkage(path).needs)
    # The engine's own file is loaded, since a conda Python finds libraries that the engine does not.
    loading = processes.run([machine.target.python, "-I", "-S", "-c", _LOAD, caller], timeout_s=_TIMEOUT_S)
    if _LIBRARY not in loading.output:
        return {}
    recipe = recipes.toolchains()["openmp"]
    try:
        if machine.system.platform in (recipe.platforms or ()):
            return {_LIBRARY: provision("openmp", workspace).path("library").resolve()}
        reasons = []
    except DoctorError as error:
        reasons = [error.findings[0].message]
    message = f"The engine needs {_LIBRARY}, which this system does not have."
    commands = install_commands("openmp", machine.system)
    raise DoctorError(finding("openmp-missing", message, evidence=reasons, commands=commands))
