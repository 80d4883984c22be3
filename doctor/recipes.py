"""The data in build_recipes/ and wheels/, validated on first use."""

import os
import re
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import TypeVar

import msgspec

from . import recipe_schema
from .documents import with_home
from .errors import unreadable
from .facts import Backend
from .text import decode_text

T = TypeVar("T")
# The data folders are siblings of this package once installed, but not in the source tree.
_INSTALLED_AS = "llama_doctor"
TABLE_VARIABLE = "LLAMA_DOCTOR_ARCHIVE_TABLE"
_MAX_TABLE_BYTES = 1 << 20


def _load(name: str, shape: type[T], folder: str = "build_recipes") -> T:
    return msgspec.toml.decode(files(f"{_INSTALLED_AS}.{folder}").joinpath(name).read_bytes(), type=shape)


def cmake_hook() -> bytes:
    """The file binding_only.cmake, which the source build includes."""
    return files(f"{_INSTALLED_AS}.build_recipes").joinpath("binding_only.cmake").read_bytes()


@cache
def engine() -> recipe_schema.EngineRecipe:
    return _load("engine.toml", recipe_schema.EngineRecipe)


@cache
def releases() -> recipe_schema.Releases:
    return _load("releases.toml", recipe_schema.Releases)


@cache
def release_names() -> recipe_schema.ReleaseNames:
    return _load("release_names.toml", recipe_schema.ReleaseNames)


@cache
def bindings() -> recipe_schema.Bindings:
    return _load("bindings.toml", recipe_schema.Bindings)


@cache
def backends() -> dict[Backend, recipe_schema.BackendRecipe]:
    return _load("backends.toml", dict[Backend, recipe_schema.BackendRecipe])


@cache
def cpu() -> recipe_schema.CpuFeatures:
    return _load("cpu.toml", recipe_schema.CpuFeatures)


@cache
def compilers() -> recipe_schema.Compilers:
    return _load("compilers.toml", recipe_schema.Compilers)


@cache
def cuda() -> recipe_schema.CudaRecipe:
    return _load("cuda.toml", recipe_schema.CudaRecipe)


@cache
def hip() -> recipe_schema.HipRecipe:
    return _load("hip.toml", recipe_schema.HipRecipe)


@cache
def graphics() -> recipe_schema.GraphicsIds:
    return _load("graphics.toml", recipe_schema.GraphicsIds)


@cache
def toolchains() -> dict[str, recipe_schema.Toolchain]:
    return _load("toolchains.toml", dict[str, recipe_schema.Toolchain])


@cache
def libraries() -> recipe_schema.Libraries:
    return _load("libraries.toml", recipe_schema.Libraries)


@cache
def proof() -> recipe_schema.ProofRules:
    return _load("proof.toml", recipe_schema.ProofRules)


@cache
def system_packages() -> recipe_schema.SystemPackages:
    return _load("system_packages.toml", recipe_schema.SystemPackages)


@cache
def wheel_indexes() -> recipe_schema.Catalogue:
    """The maintainers' wheel indexes."""
    return _load("catalogue.toml", recipe_schema.Catalogue, "wheels")


@cache
def forks() -> dict[str, recipe_schema.ForkRecipe]:
    """The forks of the binding whose wheels setup can choose among, by their names for --fork."""
    return _load("forks.toml", dict[str, recipe_schema.ForkRecipe], "wheels")


@cache
def archives() -> recipe_schema.Archives:
    """The builds that llama.cpp publishes as release archives, and what each needs of a machine."""
    return _load("archives.toml", recipe_schema.Archives, "wheels")


@cache
def archive_releases() -> recipe_schema.ArchiveReleases:
    """Which release of llama.cpp suits each of the binding. The user may name a table, as for a mirror."""
    named = os.environ.get(TABLE_VARIABLE)
    if not named:
        return _load("archive_releases.toml", recipe_schema.ArchiveReleases, "wheels")
    try:
        with with_home(named).open("rb") as stream:
            data = stream.read(_MAX_TABLE_BYTES + 1)
        if len(data) > _MAX_TABLE_BYTES:
            raise ValueError(f"it is over {_MAX_TABLE_BYTES >> 20} MiB, the limit")
        table = msgspec.toml.decode(decode_text(data), type=recipe_schema.ArchiveReleases)
        for version, release in table.releases.items():
            _check_names(version, release)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise unreadable(f"{TABLE_VARIABLE} names {named}, which cannot be used: {error}.") from None
    return table


def _check_names(version: str, release: recipe_schema.ArchiveRelease) -> None:
    """Refuses unknown names: a misspelt build would never be tried, and a misspelt pin checks nothing."""
    builds = archives().builds
    patterns = [name for build in builds for name in (build.file_name, build.cuda_runtime) if name]
    files = [pattern.format(tag=release.tag) for pattern in patterns]
    names = [build.name for build in builds]
    for kind, given, known in (("build", release.builds, names), ("file", release.pins, files)):
        for name in given:
            if name not in known:
                nearest = get_close_matches(name[:100], known, n=1, cutoff=0)[0]
                raise ValueError(f"{version} has the unknown {kind} {name[:100]!r}; the nearest is {nearest}")
    for name, pin in release.pins.items():
        if not re.fullmatch("[0-9a-fA-F]{64}", pin):
            raise ValueError(f"the pin of {name} is not a SHA-256 of 64 hexadecimal digits")
