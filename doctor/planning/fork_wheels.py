"""A fork's published wheels: what their tags and names say, and why one does not suit a machine."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .. import recipes
from ..facts import BACKENDS, Backend, Machine
from ..recipe_schema import ForkBuild, ForkRecipe
from ..versions import at_least, major_minor
from . import cuda_rules
from .build_tools import glibc_suffices

# The ABI tag is optional here, since some published names lack it.
_FILE_NAME = re.compile(
    r"(?P<stem>llama_cpp_python-[\w.+]+)-(?P<python>cp3\d+|py3)(-(?P<abi>\w+))?-(?P<platform>[\w.]+)\.whl",
    re.ASCII,
)
_SYSTEMS = {"linux": "linux", "win": "windows", "macosx": "macos"}
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_BACKEND_WORDS: dict[str, Backend] = {backend: backend for backend in BACKENDS} | {"rocm": "hip"}


@dataclass(frozen=True)
class ForkFile:
    """One file of one of a fork's releases."""

    tag: str
    name: str
    sha256: str | None = None
    size_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class ForkWheel:
    """A file that is a wheel, with what can be told before it is downloaded."""

    file: ForkFile
    valid_name: str  # the file's name, with its ABI tag put back if it lacks one
    version: str
    date: str
    python: str | None  # as in 3.12, or None for any
    platform: str
    build: ForkBuild
    is_described: bool  # false if only the build's name is known, and inspection has to judge the rest
    cpu_features: tuple[str, ...]


def tag_parts(fork: ForkRecipe, tag: str) -> dict[str, str] | None:
    """The groups of the fork's pattern that the tag has, or None for a tag of another kind."""
    found = re.fullmatch(fork.tag, tag, re.ASCII)
    if found is None or len(tag) > 100:
        return None
    return {name: value for name, value in found.groupdict().items() if value}


def known_files(fork: ForkRecipe) -> Iterator[ForkFile]:
    """The files that the fork's workflows publish under the tags in our table."""
    for tag in fork.known_tags:
        parts = tag_parts(fork, tag) or {}
        for python in fork.pythons:
            pattern = fork.files[parts.get("system", "")]
            yield ForkFile(tag, pattern.format(python=f"cp{python.replace('.', '')}", **parts))


def wheels_among(fork: ForkRecipe, files: Iterable[ForkFile]) -> list[ForkWheel]:
    """The wheels of the binding whose platform and backend can be told."""
    return [wheel for file in files if (wheel := _as_wheel(fork, file))]


def _as_wheel(fork: ForkRecipe, file: ForkFile) -> ForkWheel | None:
    tag, name = tag_parts(fork, file.tag), _FILE_NAME.fullmatch(file.name)
    if tag is None or name is None or (platform := _platform_of(name["platform"])) is None:
        return None
    build_name = tag["build"].lower()
    described = [
        build
        for build in fork.builds
        if build.name == build_name and platform in build.platforms and at_least(tag["version"], build.since)
    ]
    build = described[-1] if described else _build_by_name(build_name, platform)
    if build is None:
        return None
    python, usual_abi = None, "none"
    if name["python"] != "py3":
        python, usual_abi = f"3.{name['python'].removeprefix('cp3')}", name["python"]
    return ForkWheel(
        file=file,
        valid_name=f"{name['stem']}-{name['python']}-{name['abi'] or usual_abi}-{name['platform']}.whl",
        version=tag["version"],
        date=tag.get("date", ""),
        python=python,
        platform=platform,
        build=build,
        is_described=bool(described),
        cpu_features=fork.cpu_features.get(tag.get("cpu", "").lower(), ()),
    )


def _platform_of(tag: str) -> str | None:
    """A wheel's platform tag in the spelling of `System.platform`."""
    found = re.fullmatch(rf"(many|musl)?({'|'.join(_SYSTEMS)}).*_({'|'.join(_ARCHITECTURES)})", tag)
    if found is None:
        return None
    suffix = "-musl" if found[1] == "musl" else ""
    return f"{_SYSTEMS[found[2]]}-{_ARCHITECTURES[found[3]]}{suffix}"


def _build_by_name(name: str, platform: str) -> ForkBuild | None:
    """What the name of a build that our table lacks says, as cu132 or vulkan does."""
    if cuda := re.fullmatch(r"cu(\d\d)(\d)", name):
        return ForkBuild(name=name, backend="cuda", platforms=(platform,), cuda=f"{cuda[1]}.{cuda[2]}")
    for word, backend in _BACKEND_WORDS.items():
        if name.startswith(word):
            return ForkBuild(name=name, backend=backend, platforms=(platform,))
    return None


def wheel_objection(wheel: ForkWheel, machine: Machine, cards: Iterable[str]) -> str | None:
    """Why a wheel for this platform is not worth its download. `cards` are named as in "86"."""
    features = machine.cpu.features
    if features is not None and (lacking := [name for name in wheel.cpu_features if name not in features]):
        return f"the CPU lacks {', '.join(lacking)}"
    return build_objection(wheel.build, machine, cards)


def build_objection(build: ForkBuild, machine: Machine, cards: Iterable[str]) -> str | None:
    """Why the machine's C library, driver or cards rule the build out."""
    if not glibc_suffices(machine.system, build.oldest_glibc):
        return f"it needs glibc {build.oldest_glibc}, and the machine has {machine.system.libc_version}"
    if build.cuda is None:
        return None
    if lacking := [card for card in cards if not _may_have_kernels(build, build.cuda, card)]:
        return f"it has no kernels for architecture {', '.join(lacking)}"
    if shortfall := cuda_rules.driver_shortfall(machine, build.cuda):
        return f"{shortfall}; {cuda_rules.driver_label(machine)}"
    limits = recipes.cuda().limits(build.cuda)
    if limits and limits.miscompiles:
        return f"CUDA {build.cuda} is avoided, since {limits.miscompiles}"
    return None


def _may_have_kernels(build: ForkBuild, toolkit: str, card: str) -> bool:
    if build.cuda_cubins:
        return any(cuda_rules.cubin_runs_on(cubin, card) for cubin in build.cuda_cubins)
    return card not in recipes.cuda().architectures or cuda_rules.toolkit_builds(toolkit, card)


def is_for_python(wheel: ForkWheel, machine: Machine) -> bool:
    """With no target, as for a wheelhouse, any will do: the binding has no extension module."""
    return machine.target is None or wheel.python in (None, major_minor(machine.target.version))
