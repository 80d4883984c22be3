"""python -m scripts.refresh_archives [--check] [VERSION...]: updates wheels/archive_releases.toml.

For each release of the binding it asks GitHub, as setup does, which of llama.cpp's releases is its engine
commit, and pins the digests that GitHub publishes for the archives. Without a VERSION it takes all
that archives.toml has builds for. Each takes two requests; GITHUB_TOKEN raises the limit of 60 an hour.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import tomlkit
from llama_doctor import recipes
from llama_doctor.cache import Cache
from llama_doctor.cli.running import StderrProgress
from llama_doctor.errors import DoctorError
from llama_doctor.planning.archive_builds import builds_of
from llama_doctor.planning.release import known_releases
from llama_doctor.recipe_schema import ArchiveRelease
from llama_doctor.sources.archive_lookup import engine_commit, release_of_commit
from llama_doctor.sources.workspace import Workspace

TABLE = Path(__file__).parents[1] / "wheels/archive_releases.toml"
# Builds of these kinds that archives.toml does not list are reported, since their names change.
_OF_INTEREST = re.compile(r"llama-.*-bin-(ubuntu|win)-(cuda|rocm|hip|vulkan)")


def table_entry(release: ArchiveRelease, version: str) -> dict[str, Any]:
    builds = [build for build in builds_of(release, version) if not build.guessed]
    patterns = [name for build in builds for name in (build.file_name, build.cuda_runtime) if name]
    files = sorted(pattern.format(tag=release.tag) for pattern in patterns)
    for name in sorted(set(release.hosted) - set(files)):
        if _OF_INTEREST.match(name):
            print(f"{name} is published, and archives.toml does not describe it.")
    return {
        "commit": release.commit,
        "tag": release.tag,
        "source": "GitHub's API",
        "builds": sorted(build.name for build in builds),
        "pins": {name: release.hosted[name].sha256 for name in files if release.hosted[name].sha256},
    }


def may_have_archives(version: str) -> bool:
    return any(build.covers(version) for build in recipes.archives().builds)


def refresh(versions: list[str], file: Path, *, check: bool) -> int:
    workspace = Workspace(Cache.default(), StderrProgress())
    document = tomlkit.parse(file.read_text("utf-8"))
    before = document.unwrap()
    table = before.get("releases", {})
    for version in versions or filter(may_have_archives, reversed(known_releases(""))):
        known = table.get(version, {})
        commit = known.get("commit") or engine_commit(version, workspace)
        if commit is None:
            print(f"{version} does not name its engine commit.")
            continue
        release = release_of_commit(commit, workspace)
        entry = table_entry(release, version) if release else {"pins": {}}
        if replaced := [
            name for name, pin in known.get("pins", {}).items() if entry["pins"].get(name) != pin
        ]:
            # That is what a pin is there to catch, so a person has to look.
            print(f"{version}: no longer published with the pinned hash: {', '.join(replaced)}")
            return 1
        if release is None:
            print(f"{version}: llama.cpp has no files for its commit, {commit}.")
            document.get("releases", {}).pop(version, None)
        elif entry != known:
            print(
                f"{version}: {release.tag} has {len(entry['builds'])} builds and {len(entry['pins'])} pins."
            )
            document.setdefault("releases", tomlkit.table(is_super_table=True))[version] = entry
            document["releases"][version]["builds"].multiline(multiline=True)
    changed = document.unwrap() != before
    if changed and not check:
        file.write_text(tomlkit.dumps(document), "utf-8")
    return int(changed and check)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("versions", nargs="*", metavar="VERSION")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit 1 if the table is out of date"
    )
    parser.add_argument("--file", type=Path, default=TABLE, help="the table to update")
    arguments = parser.parse_args()
    try:
        return refresh(arguments.versions, arguments.file, check=arguments.check)
    except DoctorError as error:
        print(f"The table was not changed: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
