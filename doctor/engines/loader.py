"""Giving a package of the binding the loader in loader_child.py, where its libraries need one."""

import ast
import filecmp
import re
from dataclasses import asdict, dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from .. import recipes
from ..recipe_schema import matches
from .binaries import is_binary_file, linkage

# The names that the binding opens (llama_cpp/_ctypes_extensions.py).
OPENED = re.compile(r"(?i)(lib)?(llama|ggml|mtmd|llava)\.(so|dylib|dll)")
# ggml/src/ggml-backend-reg.cpp. The RPC plugin is left out: the binding cannot use it.
_BACKEND = re.compile(r"(?i)(lib)?ggml-(?!base|rpc)[\w.-]+\.(so|dll)")
_MODULE = "_engine_loader"
_SOURCE = Path(__file__).with_name("loader_child.py")
_CALL = re.compile(
    rb"\A# Added by llama-doctor.*\nfrom \. import _engine_loader\n\n_engine_loader\.load\(.*\)\n\n"
)


@dataclass(frozen=True, kw_only=True)
class _Arguments:
    """The arguments of `load` in loader_child.py."""

    first: list[str]
    plugins: bool
    pytorchs: dict[str, list[str]] = field(default_factory=dict)
    llvm_openmp: dict[str, list[str]] = field(default_factory=dict)


def add_loader(package: Path, *, always: bool = False) -> list[Path]:
    """Adds the loader, or renews an earlier one. Returns the files that it wrote."""
    module, entry = package / f"{_MODULE}.py", package / "__init__.py"
    arguments = _arguments(package / "lib", always=always or module.exists())
    if arguments is None:
        return []
    call = ", ".join(f"{name}={value!r}" for name, value in asdict(arguments).items())
    start = f"# Added by llama-doctor, to load the libraries in lib/.\nfrom . import {_MODULE}\n\n"
    module.write_bytes(_SOURCE.read_bytes())
    entry.write_bytes(f"{start}{_MODULE}.load({call})\n\n".encode() + _CALL.sub(b"", entry.read_bytes()))
    return [module, entry]


def lacks_current_loader(package: Path) -> bool:
    """Whether `add_loader` would give this installed package a loader that it does not have."""
    module = package / f"{_MODULE}.py"
    if module.exists():
        return module.read_bytes() != _SOURCE.read_bytes()
    return _arguments(package / "lib", always=False) is not None


def loaded_first(package: Path) -> list[str]:
    """The files in lib/ that the package's loader takes by their paths, ahead of any search."""
    entry = package / "__init__.py"
    call = _CALL.match(entry.read_bytes()) if entry.is_file() else None
    if call is None:
        return []
    listed = re.search(rb"first=(\[.*?\]), plugins", call[0])
    if listed is None:
        return []
    names: list[str] = ast.literal_eval(listed[1].decode())
    return names


def files_in(folder: Path) -> dict[str, Path]:
    """The folder's files, by their names in lower case, as Windows compares them."""
    return {path.name.lower(): path for path in sorted(folder.glob("*")) if path.is_file()}


def is_plugin(path: Path) -> bool:
    """Whether it is a backend that ggml loads at run time."""
    if not _BACKEND.fullmatch(path.name) or not is_binary_file(path):
        return False
    return linkage(path).is_plugin


def with_needs(names: list[str], present: dict[str, Path]) -> dict[str, list[str]]:
    """Maps these libraries, and all in `present` that they need, each to the libraries that it needs."""
    pending, found = list(names), dict[str, list[str]]()
    while pending:
        name = pending.pop()
        if name not in found:
            needs = _needs(present[name])
            found[name] = [need for need in needs if need in present and not _is_the_systems(need)]
            pending += found[name]
    return found


def _needs(path: Path) -> list[str]:
    if not is_binary_file(path):
        return []
    return [name.rpartition("/")[2].lower() for name in linkage(path).needs]


def _is_the_systems(name: str) -> bool:
    """Whether the library must come from the system. On Windows, a program may carry even the C++ runtime."""
    return recipes.libraries().is_system(name) and not name.endswith(".dll")


def _arguments(folder: Path, *, always: bool) -> _Arguments | None:
    """The loader's arguments for these libraries, or None if the binding loads them correctly by itself."""
    present = files_in(folder)
    llama = [name for name in present if OPENED.fullmatch(name) and "llama" in name]
    if not llama:
        return None
    # Plugins that come with no loader of ours are loaded by their own binding.
    plugins = always and any(map(is_plugin, present.values()))
    if llama[0].endswith(".dll"):
        arguments = _for_windows(llama, present, plugins=plugins)
        is_needed = bool(arguments.pytorchs or arguments.llvm_openmp or hip_runtime(present))
        return arguments if always or is_needed else None
    twins = _twins_of_libggml(present)
    if not always and not twins:
        return None
    # Libraries from a build folder look for each other there, and not beside themselves. And a wheel holds no
    # links, so libggml.so is a second file. Loaded first, it answers to its versioned name too.
    order = [twins.get(name, name) for name in _in_order(with_needs(llama, present)) if name not in llama]
    return _Arguments(first=[present[name].name for name in order], plugins=plugins)


def _twins_of_libggml(present: dict[str, Path]) -> dict[str, str]:
    """Maps each versioned copy of libggml to the plain name, which llama_cpp._ggml opens."""
    plain = next((name for name in ("libggml.so", "libggml.dylib") if name in present), None)
    if plain is None:
        return {}
    others = [name for name in present if name.startswith("libggml.") and name != plain]
    return {name: plain for name in others if filecmp.cmp(present[name], present[plain], shallow=False)}


def _for_windows(llama: list[str], present: dict[str, Path], *, plugins: bool) -> _Arguments:
    from .dlls import imports_of

    libraries = recipes.libraries()
    backends = [name for name in present if _BACKEND.fullmatch(name)]
    needed = with_needs([*llama, *backends, *hip_runtime(present)], present)
    called: dict[str, set[str]] = {}
    for name in filter(re.compile(r"(lib)?(llama|ggml)").match, needed):
        for dll, functions in imports_of(present[name]).items():
            called.setdefault(dll.lower(), set()).update(functions)
    # Windows would search System32 first, where AMD's driver has another amdhip64_7.dll (see llama.cpp's
    # release.yml). Only the Visual C++ runtime is better taken from there, and ggml picks among the plugins.
    first = [
        present[name].name
        for name in _in_order(needed)
        if name not in llama
        and not libraries.visual_cpp.is_redistributed(name)
        and not is_plugin(present[name])
    ]

    arguments = _Arguments(first=first, plugins=plugins)
    for dll, functions in sorted(called.items()):
        if libraries.shared_runtime(dll) == "cuda" or dll == libraries.intel_openmp:
            arguments.pytorchs[dll] = sorted(functions)
        elif matches(dll, libraries.llvm_openmp):
            arguments.llvm_openmp[dll] = sorted(functions)
    return arguments


def hip_runtime(present: dict[str, Path]) -> list[str]:
    """The files of HIP's runtime, with those that it opens by name and no table of imports leads to."""
    opened = recipes.backends()["hip"].opened_at_run_time
    return [
        name for name in present if recipes.libraries().shared_runtime(name) == "hip" or matches(name, opened)
    ]


def _in_order(needs: dict[str, list[str]]) -> list[str]:
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError:
        return list(reversed(needs))
