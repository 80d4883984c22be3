"""Fetching a pinned toolchain set into the cache, and making vendors' wheels linkable."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .. import recipes
from ..cache import Cache, files_under, remove_tree, require_space
from ..documents import digest_of
from ..engines.binaries import open_library
from ..engines.site_packages import is_library
from ..errors import DoctorError
from ..findings import finding
from ..machine import processes
from ..recipe_schema import Toolchain
from .sharing import FileState, are_unchanged, read_states, write_states
from .workspace import Workspace, download_failure

_CUDA_ERROR_STUB_LIBRARY = 34


def add_unversioned_names(folder: Path) -> None:
    for library in folder.glob("lib*.so.*"):
        with suppress(FileExistsError):
            (folder / f"{library.name.partition('.so.')[0]}.so").symlink_to(library.name)


def complete_cuda_wheels(toolkit: Path, libraries: Path, environment: dict[str, str]) -> None:
    if os.name == "nt":
        for dll in libraries.glob("cublas*64_*.dll"):
            _import_library(dll, toolkit / "lib/x64" / f"{dll.name.partition('64_')[0]}.lib", environment)
        return
    add_unversioned_names(libraries)
    with suppress(FileExistsError):
        (toolkit / "lib64").symlink_to(libraries.name)
    _driver_stub(toolkit / "include/cuda.h", libraries / "stubs/libcuda.so", environment)


def _driver_stub(header: Path, stub: Path, environment: dict[str, str]) -> None:
    """Makes a stand-in for the driver's library, to link against. It is never on the run-time path."""
    if stub.exists():
        return
    stub.parent.mkdir(exist_ok=True)
    source, draft = (stub.with_name(f"{os.getpid()}{suffix}") for suffix in (".c", ".tmp"))
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header.read_text(errors="replace"))))
    source.write_text(
        "".join(f"int {name}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in names)
    )
    cc = environment["CC"]
    compiler = [cc] if os.path.exists(cc) else cc.split()
    _run(
        [*compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", str(source), "-o", str(draft)],
        environment,
    )
    draft.replace(stub)
    source.unlink()


def _import_library(dll: Path, library: Path, environment: dict[str, str]) -> None:
    from ..engines.dlls import exported_names

    if library.exists():
        return
    with open_library(dll) as (_, data):
        exports = exported_names(data)
    definition = library.with_suffix(".def")
    definition.write_text("\n".join([f"LIBRARY {dll.name}", "EXPORTS", *exports, ""]))
    _run(["lib", "/nologo", "/machine:x64", f"/def:{definition}", f"/out:{library}"], environment)


def _run(command: list[str], environment: dict[str, str]) -> None:
    done = processes.run([processes.locate(command[0], environment), *command[1:]], env=environment)
    if done.status != 0:
        message = "The fetched CUDA toolkit could not be made ready for linking."
        raise DoctorError(finding("build-failed", message, evidence=done.last_lines()))


_COMPLETE = ".provisioned"
_LIBRARIES = ".libraries.json"
_CONDA_CLIENT = "conda-client"


@dataclass(frozen=True)
class Provisioned:
    root: Path
    recipe: Toolchain

    def path(self, key: str) -> Path:
        if os.name == "nt" and key in self.recipe.windows:
            return self.root / self.recipe.windows[key]
        return self.root / self.recipe.paths[key]


def _stamp(root: Path, recipe: Toolchain) -> str:
    # Conda packages hold their own path, and compiled wheels suit one Python.
    folder = root if recipe.conda else None
    python = sys.version_info[:2] if recipe.role == "conda" else None
    return digest_of([recipe.pins, folder, python])


def _is_complete(name: str, recipe: Toolchain, cache: Cache) -> bool:
    root = cache.path("toolchains", name)
    try:
        is_current = (root / _COMPLETE).read_text() == _stamp(root, recipe)
    except (OSError, UnicodeDecodeError):
        return False
    return is_current and are_unchanged(read_states(root / _LIBRARIES) or {}, root)


def _record_libraries(root: Path) -> None:
    """Environments get hard links to a toolchain's libraries, and a user may write through one."""
    libraries = [path for path in files_under(root) if is_library(path.name) and not path.is_symlink()]
    states = {path.relative_to(root).as_posix(): FileState.of(path) for path in libraries}
    write_states(root / _LIBRARIES, states)


def still_to_fetch(names: tuple[str, ...], cache: Cache) -> list[Toolchain]:
    """Those of the named toolchains that the cache lacks, with the conda client if one needs it."""
    sets = recipes.toolchains()
    missing = [sets[name] for name in names if not _is_complete(name, sets[name], cache)]
    if any(recipe.conda for recipe in missing) and not _is_complete(
        _CONDA_CLIENT, sets[_CONDA_CLIENT], cache
    ):
        missing.append(sets[_CONDA_CLIENT])
    return missing


def provision(name: str, workspace: Workspace, recipe: Toolchain | None = None) -> Provisioned:
    """Fetches a toolchain unless the cache has it. `recipe` replaces the recipes' entry for that name."""
    recipe = recipe or recipes.toolchains()[name]
    if not _is_complete(name, recipe, workspace.cache):
        workspace.require_network(recipe.title)
        with workspace.cache.locked("toolchains", name, workspace.progress) as root:
            if not _is_complete(name, recipe, workspace.cache):
                remove_tree(root)
                require_space(root, (recipe.disk_mb + recipe.download_mb) * 10**6, f"Fetching {recipe.title}")
                if recipe.conda:
                    _from_conda(recipe, root, workspace)
                else:
                    _from_wheels(recipe, root, workspace)
                _record_libraries(root)
                (root / _COMPLETE).write_text(_stamp(root, recipe))
    return Provisioned(workspace.cache.path("toolchains", name), recipe)


def _from_wheels(recipe: Toolchain, root: Path, workspace: Workspace) -> None:
    # --target would drop the files that a wheel puts outside site-packages.
    where = ["--prefix", str(root), "--no-deps"] if recipe.pip_as_prefix else ["--target", str(root)]
    with workspace.progress.task(f"Fetching {recipe.title} ({recipe.download_mb} MB)"):
        flags = ["--ignore-installed", "--only-binary", ":all:", "--no-compile", "--no-warn-conflicts"]
        if recipe.role == "cuda-runtime":
            flags.append("--no-cache-dir")  # pip holds all of cuBLAS in memory while it caches it
        workspace.pip(["install", *flags, *where, *recipe.pip], recipe.title)


def _from_conda(recipe: Toolchain, root: Path, workspace: Workspace) -> None:
    client = provision(_CONDA_CLIENT, workspace)
    specs = list(recipe.conda)
    if sys.platform == "linux":
        specs += recipe.conda_linux
    environment = dict(os.environ)
    for variable, value in (
        ("SSL_CERT_FILE", workspace.settings.one("cert")),
        ("HTTPS_PROXY", workspace.settings.proxy),
    ):
        if value:
            environment.setdefault(variable, value)
    script = Path(__file__).with_name("conda_child.py")
    with (
        workspace.progress.task(f"Fetching {recipe.title} ({recipe.download_mb} MB)"),
        workspace.cache.scratch() as packages,
    ):
        command: processes.Command = [sys.executable, "-I", script, client.root, root, packages, *specs]
        done = processes.run(command, env=environment)
    if done.status != 0:
        raise download_failure(f"{recipe.title} from conda-forge", done)
