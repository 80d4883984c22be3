"""python -m scripts.release_names --fork CLONE: writes build_recipes/release_names.toml.

It reads the source archive of every release in releases.toml, fetching those that the cache lacks (4 GB in
all), and the tags of a git clone of JamePeng's fork. Without --fork, the fork's part of the table is kept.
"""

import argparse
import json
import re
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from pathlib import Path

from llama_doctor import recipes
from llama_doctor.cache import Cache
from llama_doctor.cli.running import StderrProgress
from llama_doctor.errors import DoctorError
from llama_doctor.sources.source_archive import fetch_source
from llama_doctor.sources.workspace import Workspace
from llama_doctor.versions import numbers

TABLE = Path(__file__).parents[1] / "build_recipes/release_names.toml"
Names = dict[str, set[str]]  # by kind
_HEADING = """\
# Which releases know each name that a model file or an application can ask for.
# Written by python -m scripts.release_names; do not edit. "A-B" is from A to B, and "A-" from A on.
# A release that knows all of a model's names may still refuse it, so the first one is a lower bound.
source = "The source archive of each release in releases.toml, and the tags of JamePeng/llama-cpp-python"
"""
_FORK_HEADING = "# The fork's engine is a submodule, which was not read. These are its Python names only.\n"
_ENGINE = "vendor/llama.cpp/"
_ENGINE_FILES = re.compile(
    r"(src/)?llama(-arch|-vocab|-model)?\.cpp|(ggml/include/)?ggml\.h"
    r"|examples/llava/clip(\.cpp|-impl\.h)|tools/mtmd/(clip|mtmd)-impl\.h"
)
_MODULE = re.compile(r"llama_cpp/([a-z]\w*)\.py")
_HANDLER_FILES = ("llama_cpp/llama_chat_format.py", "llama_cpp/llama_multimodal.py")
# The engine lists these as architectures, but no release loads a model of one.
_NOT_MODELS = {"(unknown)", "clip", "gptj"}


def _map_values(name: str, source: str) -> set[str]:
    """The strings of a C++ map from an enum's members to their names."""
    found = re.search(rf"{name} = \{{(.*?)\n\}};", source, re.S)
    if found is None:
        return set()
    return set(re.findall(r'^\s*\{\s*\w+,\s*"([^"]+)"', found[1], re.M))


def tensor_types(source: str) -> dict[str, str]:
    """The name of each type by its number. Types that were removed are comments in the enum."""
    enum = source.partition("enum ggml_type {")[2].partition("};")[0]
    members = re.findall(r"^\s*GGML_TYPE_(\w+)\s*=\s*(\d+)", enum, re.M)
    return {number: name for name, number in members if name != "COUNT"}


def engine_names(source: str) -> Names:
    layouts = set()
    if "tn(LLM_TENSOR_FFN_DOWN_EXP," in source:
        layouts.add("split-experts")
    return {
        "architecture": _map_values("LLM_ARCH_NAMES", source) - _NOT_MODELS,
        "tokenizer": set(re.findall(r'tokenizer_(?:model|name) == "([^"]+)"', source)),
        "pre-tokenizer": set(re.findall(r'tokenizer_pre == "([^"]+)"', source)),
        "tensor-type": set(tensor_types(source)),
        "layout": layouts,
        "projector": _map_values("PROJECTOR_TYPE_NAMES", source),
    }


def binding_names(paths: Iterable[str], read: Callable[[str], str]) -> Names:
    names: Names = {"handler": set(), "module": set()}
    for path in paths:
        if module := _MODULE.fullmatch(path):
            names["module"].add(module[1])
        if path in _HANDLER_FILES:
            names["handler"].update(re.findall(r"^(?:class )?(\w+ChatHandler)\b", read(path), re.M))
    return names


def read_archive(path: Path) -> dict[str, str]:
    """The text of the files that hold names, by their paths in the source tree."""
    texts = {}
    with tarfile.open(path, "r|gz") as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            of_engine = name.startswith(_ENGINE) and _ENGINE_FILES.fullmatch(name.removeprefix(_ENGINE))
            if (of_engine or _MODULE.fullmatch(name)) and (stream := tar.extractfile(member)):
                texts[name] = stream.read().decode(errors="replace")
    return texts


def fork_names(clone: Path) -> dict[str, Names]:
    """By version. The fork tags each build, as in v0.3.48-cu128-win-20260821."""

    def git(*words: str) -> str:
        command = ["git", "-C", str(clone), *words]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout

    def names_at(tag: str) -> Names:
        paths = git("ls-tree", "--name-only", tag, "llama_cpp/").splitlines()
        return binding_names(paths, lambda path: git("show", f"{tag}:{path}"))

    tags = git("tag", "--list", "--sort=creatordate", "v[0-9]*").split()
    last_tags = {tag[1:].partition("-")[0]: tag for tag in tags}
    return {version: names_at(tag) for version, tag in last_tags.items()}


def _spans(knowing: set[str], versions: list[str]) -> str:
    spans = []
    for is_known, run in groupby(versions, key=knowing.__contains__):
        members = list(run)
        if is_known and members[-1] == versions[-1]:
            spans.append(f"{members[0]}-")
        elif is_known:
            spans.append(f"{members[0]}-{members[-1]}")
    return " ".join(spans)


def _section(title: str, rows: Mapping[str, str]) -> str:
    names = sorted(rows, key=lambda name: (numbers(name), name))
    lines = [f"{json.dumps(name)} = {json.dumps(rows[name])}\n" for name in names]
    return f"\n[{title}]\n{''.join(lines)}"


def history_text(title: str, by_version: Mapping[str, Names]) -> str:
    versions = sorted(by_version, key=numbers)
    text = f'[{title}]\nnewest = "{versions[-1]}"\n'
    for kind in by_version[versions[-1]]:
        knowing: dict[str, set[str]] = {}
        for version in versions:
            for name in by_version[version][kind]:
                knowing.setdefault(name, set()).add(version)
        rows = {name: _spans(known_in, versions) for name, known_in in knowing.items()}
        text += _section(f"{title}.names.{kind}", rows)
    return text


def releases_text(versions: Iterable[str], read: Callable[[str], dict[str, str]]) -> str:
    """Raises ValueError if a release's source has moved what the patterns look for."""
    by_version, type_names = {}, {}
    for version in sorted(versions, key=numbers):
        texts = read(version)
        source = "\n".join(text for path, text in texts.items() if path.startswith(_ENGINE))
        names = engine_names(source) | binding_names(texts, texts.__getitem__)
        # The first releases have no pre-tokenizers, and the later ones no old layout.
        for kind in names.keys() - {"pre-tokenizer", "layout"}:
            if not names[kind]:
                raise ValueError(f"No {kind} was found in the source of {version}. Update this script.")
        by_version[version] = names
        type_names |= tensor_types(source)
    return f"{_HEADING}{_section('type_names', type_names)}\n{history_text('releases', by_version)}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fork", type=Path, metavar="CLONE", help="a git clone of the fork, with its tags")
    parser.add_argument("--file", type=Path, default=TABLE, help="the table to write")
    arguments = parser.parse_args()
    workspace = Workspace(Cache.default(), StderrProgress())
    try:
        if arguments.fork:
            fork = history_text("fork", fork_names(arguments.fork))
        else:
            fork = TABLE.read_text(encoding="utf-8").partition(_FORK_HEADING)[2]
        versions = recipes.releases().archives
        text = releases_text(versions, lambda version: read_archive(fetch_source(version, workspace).path))
    except DoctorError as error:
        print(*(found.message for found in error.findings), sep="\n", file=sys.stderr)
        return 1
    except (ValueError, subprocess.CalledProcessError) as error:
        print(error, file=sys.stderr)
        return 1
    arguments.file.write_text(f"{text}{_FORK_HEADING}{fork}", encoding="utf-8", newline="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
