"""python -m scripts.refresh_wheels [--check] CLONE: writes wheels/catalogue.toml.

CLONE is a git clone of abetlen/llama-cpp-python with its tags. The maintainers' workflows tag each upload as
vVERSION-INDEX, so the tags say which indexes a release has, and the workflow at each tag what it holds.
For a release that is later than the clone, the workflows are read from its source archive.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from llama_doctor import recipes
from llama_doctor.cache import Cache
from llama_doctor.cli.running import StderrProgress
from llama_doctor.errors import DoctorError
from llama_doctor.sources.source_archive import fetch_source, unpack_source
from llama_doctor.sources.workspace import Workspace
from llama_doctor.versions import numbers

from .wheel_workflows import WORKFLOWS, described

CATALOGUE = Path(__file__).parents[1] / "wheels/catalogue.toml"
_HEADING = """\
# The wheel indexes of llama-cpp-python's maintainers, in order of preference, as each release has them.
# An entry only makes an index worth trying: the downloaded wheel is inspected, and then proven, before use.
# `python -m scripts.refresh_wheels` writes this file.
#
# pythons        Left out where one wheel serves every Python 3.
# expected_only  The CPU's wheels go under the release's own tag, which exists whether or not they were built.
# download_mb    Rough, and left out where we have no figure. scripts/wheel_workflows.py has the sources.
source = \"\"\"
The tags vVERSION-INDEX of abetlen/llama-cpp-python up to {last_tagged}, and their workflows.{later}\"\"\"

base_url = "https://abetlen.github.io/llama-cpp-python/whl"
# A later release is guessed to have the wheels of this one.
newest_release = "{newest}"
"""
_FIRST_OF_THEIR_MAJOR = ("cu130", "cu124")  # 12.4 is also built for Windows, and 13.2 miscompiles
_BACKEND_ORDER = ("cuda", "metal", "vulkan", "hip", "cpu")

Entry = dict[str, Any]


def _git(clone: Path, *arguments: str) -> str:
    """Git's output, which is empty for a file that a tag lacks."""
    return subprocess.run(["git", "-C", clone, *arguments], capture_output=True, encoding="utf-8").stdout


def _file_at(clone: Path, tag: str, path: str) -> str:
    return _git(clone, "show", f"{tag}:{path}")


def _from_tags(clone: Path, version: str, tags: list[str]) -> Iterator[Entry]:
    for tag in tags:
        release, _, index = tag.partition("-")
        if release == f"v{version}":
            yield from described(index or "cpu", version, partial(_file_at, clone, tag))


def _from_source_archive(version: str, workspace: Workspace) -> Iterator[Entry]:
    with workspace.cache.scratch() as folder:
        unpack_source(fetch_source(version, workspace), folder / "s", only=(WORKFLOWS, "pyproject.toml"))

        def read(path: str) -> str:
            return (folder / "s" / path).read_text("utf-8")

        for index in re.findall(r"index/whl/([\w-]+) ", read(f"{WORKFLOWS}generate-index-from-release.yaml")):
            yield from described(index, version, read)


def _preference(entry: Entry) -> tuple[object, ...]:
    major, minor = numbers(entry.get("cuda", "0.0"))
    is_first = entry["name"] in _FIRST_OF_THEIR_MAJOR
    return _BACKEND_ORDER.index(entry["backend"]), -major, not is_first, -minor, entry["name"]


def _ranges(having: list[str], versions: list[str]) -> list[str]:
    runs = [list(run) for has, run in groupby(versions, key=having.__contains__) if has]
    return ["-".join(dict.fromkeys([run[0], run[-1]])) for run in runs]


def catalogue(clone: Path, workspace: Workspace) -> str:
    versions, tags = sorted(recipes.releases().archives, key=numbers), _git(clone, "tag").split()
    tagged = [version for version in versions if f"v{version}" in tags]
    if not tagged:
        raise ValueError(f"{clone} is not a clone with the tags of the releases.")
    later = versions[versions.index(tagged[-1]) + 1 :]
    releases_by_entry: dict[str, list[str]] = {}
    for version in (*tagged, *later):
        if version in later:
            entries = _from_source_archive(version, workspace)
        else:
            entries = _from_tags(clone, version, tags)
        for entry in entries:
            releases_by_entry.setdefault(json.dumps(entry), []).append(version)
    note = ""
    if later:
        note = (
            f"\nNo tags were read for {', '.join(later)}: those have the workflows of their source archives."
        )
    lines = [_HEADING.format(last_tagged=tagged[-1], later=note, newest=versions[-1])]
    for key in sorted(releases_by_entry, key=lambda key: _preference(json.loads(key))):
        entry = json.loads(key)
        fields = {"name": entry["name"], "releases": _ranges(releases_by_entry[key], versions)} | entry
        lines += ["[[indexes]]", *(f"{name} = {json.dumps(value)}" for name, value in fields.items()), ""]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clone", type=Path, metavar="CLONE")
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if it is out of date")
    parser.add_argument("--file", type=Path, default=CATALOGUE, help="the file to write")
    arguments = parser.parse_args()
    try:
        text = catalogue(arguments.clone, Workspace(Cache.default(), StderrProgress()))
    except (DoctorError, ValueError) as error:
        print(f"The catalogue was not changed: {error}", file=sys.stderr)
        return 1
    if arguments.check:
        return int(text != arguments.file.read_text("utf-8"))
    arguments.file.write_text(text, "utf-8", newline="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
