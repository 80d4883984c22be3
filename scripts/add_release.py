"""python -m scripts.add_release [VERSION]: adds a release of llama-cpp-python to build_recipes/releases.toml.

It fetches the source archive from the package index, and compares its CMake files with the options that
llama-doctor would pass. If one has gone, nothing is written: record its new name under [renamed] in
engine.toml, and run this again. It also prints what a person should read before the release counts as known.
"""

import argparse
import re
import sys
from pathlib import Path

import tomlkit
from llama_doctor import recipes
from llama_doctor.cache import Cache
from llama_doctor.cli.running import StderrProgress
from llama_doctor.errors import DoctorError
from llama_doctor.planning.cmake_options import spell_all, undeclared_options
from llama_doctor.sources.source_archive import (
    SourceArchive,
    cmake_text,
    fetch_source,
    published_releases,
    unpack_source,
)
from llama_doctor.sources.workspace import Workspace
from llama_doctor.versions import at_least, in_force, numbers

from .binding_range import find_range, record_range

RELEASES = Path(__file__).parents[1] / "build_recipes/releases.toml"
_ROW = '"{release}" = {{ sha256 = "{sha256}", bytes = {bytes} }}\n'


def stale_recipes(source: Path, version: str) -> list[str]:
    """Where the recipes would give a wrong build of this source tree."""
    defines = {"GGML_NATIVE": "OFF"}
    for backend in recipes.backends().values():
        defines |= backend.defines
        if backend.option:
            defines[backend.option] = "ON"
    for feature in recipes.cpu().of("x86_64").values():
        if feature.option:
            defines[feature.option] = "ON"
    if at_least(version, recipes.engine().programs.since):
        defines["LLAMA_BUILD_SERVER"] = "ON"
    cmake = cmake_text(source)
    unknown = undeclared_options(spell_all(defines, version), cmake, version)
    problems = [found.message for found in unknown]
    variable = in_force(recipes.engine().library_variable, version)
    binding = "".join(path.read_text(encoding="utf-8") for path in source.glob("llama_cpp/*.py"))
    if f'"{variable}"' not in binding:
        problems.append(f"The binding no longer reads {variable} (library_variable in engine.toml).")
    rocm = re.search(r"hip_VERSION\}? VERSION_LESS ([\d.]+)", cmake)
    recorded = in_force(recipes.hip().oldest_rocm, version)
    if rocm and rocm[1] != recorded:
        problems.append(f"It needs ROCm {rocm[1]}, not {recorded} (oldest_rocm in hip.toml).")
    return problems


def changed_options(source: Path, previous: Path) -> list[str]:
    """A new option may link a library that servers lack, or download something during the build."""
    before, now = _options(previous), _options(source)
    changes = [f"gone: {name}" for name in sorted(before.keys() - now.keys())]
    for name, default in sorted(now.items()):
        if name not in before:
            changes.append(f"new: {name}, by default {default}")
        elif before[name] != default:
            changes.append(f"changed: {name}, by default {default} (was {before[name]})")
    return changes


def _options(source: Path) -> dict[str, str]:
    declared = re.findall(r'(?m)^\s*option\s*\(\s*(\w+)\s+"[^"]*"\s*([^\s)]*)', cmake_text(source))
    return {name: default or "OFF" for name, default in sorted(declared)}


def record(version: str, archive: SourceArchive, file: Path) -> None:
    """Rewrites the table in the order of the releases, in the file's own style."""
    text = file.read_text(encoding="utf-8")
    archives = tomlkit.parse(text).unwrap()["archives"]
    archives[version] = {"sha256": archive.sha256, "bytes": archive.path.stat().st_size}
    rows = [_ROW.format(release=release, **archives[release]) for release in sorted(archives, key=numbers)]
    heading = text.partition("[archives]\n")[0]
    file.write_text(f"{heading}[archives]\n{''.join(rows)}", encoding="utf-8", newline="\n")


def add_release(version: str, file: Path, workspace: Workspace) -> int:
    earlier = [known for known in recipes.releases().archives if numbers(known) < numbers(version)]
    archive = fetch_source(version, workspace)
    with workspace.cache.scratch() as folder:
        unpack_source(archive, folder / "new")
        if problems := stale_recipes(folder / "new", version):
            print(f"The recipes do not suit {version}, so it was not added:", *problems, sep="\n  ")
            return 1
        record(version, archive, file)
        print(f"Added {version} to {file.name}.")
        if found := find_range(archive, version, folder):
            record_range(version, *found, file.with_name("bindings.toml"))
            print(f"Added the {found[0].bytes // 1000} kB that hold its binding to bindings.toml.")
        else:
            print("No small range of it gives the binding, so setup will download the whole archive.")
        if earlier:
            previous = max(earlier, key=numbers)
            unpack_source(fetch_source(previous, workspace), folder / "previous")
            changes = changed_options(folder / "new", folder / "previous") or ["none changed"]
            print(f"CMake options since {previous}:", *changes, sep="\n  ")
    print("Next, run python -m scripts.refresh_archives and scripts.release_names, and pytest -m build.")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("version", nargs="?", help="default: the newest on the package index")
    parser.add_argument("--file", type=Path, default=RELEASES, help="the table, beside bindings.toml")
    arguments = parser.parse_args()
    workspace = Workspace(Cache.default(), StderrProgress())
    try:
        version = arguments.version or max(published_releases(workspace), key=numbers, default=None)
        if version is None or not re.fullmatch(r"\d+(\.\d+)+", version):
            parser.error("name a release, as in 0.3.38")
        return add_release(version, arguments.file, workspace)
    except DoctorError as error:
        print(*(found.message for found in error.findings), sep="\n", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
