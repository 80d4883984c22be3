"""python -m scripts.refresh_archives [--check] [VERSION...]: updates wheels/archive_releases.toml.

For each release of the binding it reads the engine's commit from the source archive, asks GitHub which of
llama.cpp's tags is that commit, and pins the digests that GitHub publishes for the tag's archives. Without
a VERSION it takes the releases in the table and the newest known one. GITHUB_TOKEN raises the rate limit.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import tomlkit
from llama_doctor import recipes
from llama_doctor.cache import Cache
from llama_doctor.cli.running import StderrProgress
from llama_doctor.errors import DoctorError, unreadable
from llama_doctor.planning.release import newest_known
from llama_doctor.sources import github_api
from llama_doctor.sources.binding import unpack_binding
from llama_doctor.sources.release_assets import asset_digests
from llama_doctor.sources.source_archive import fetch_source
from llama_doctor.sources.workspace import Workspace

TABLE = Path(__file__).parents[1] / "wheels/archive_releases.toml"
# Builds of these kinds that archives.toml does not list are reported, since their names change.
_OF_INTEREST = re.compile(r"llama-.*-bin-(ubuntu|win)-(cuda|rocm|hip|vulkan)")


def engine_commit(version: str, workspace: Workspace) -> str | None:
    with workspace.cache.scratch() as folder:
        return unpack_binding(fetch_source(version, workspace), folder / "binding")


def tags_by_commit(api: str, workspace: Workspace) -> dict[str, str]:
    """docs.github.com/rest/git/refs#list-matching-references. llama.cpp's build tags are b and a number."""
    tags, url = {}, f"{api}/git/matching-refs/tags/b"
    while url:
        answer = github_api.ask(url, workspace)
        if answer is None:
            raise unreadable(f"{url} does not exist.")
        for ref in json.loads(answer.body):
            if re.fullmatch(r"refs/tags/b\d+", ref["ref"]) and ref["object"]["type"] == "commit":
                tags[ref["object"]["sha"]] = ref["ref"].removeprefix("refs/tags/")
        url = answer.next_page
    return tags


def published(commit: str, tag: str, api: str, workspace: Workspace) -> dict[str, object] | None:
    """The table's entry for what is published today."""
    answer = github_api.ask(f"{api}/releases/tags/{tag}", workspace)
    if answer is None:
        return None
    digests = asset_digests(answer.body)
    builds, files = [], []
    for build in recipes.archives().builds:
        names = [name.format(tag=tag) for name in (build.file_name, build.cuda_runtime) if name]
        if all(name in digests for name in names):
            builds.append(build.name)
            files += names
    for name in sorted(set(digests) - set(files)):
        if _OF_INTEREST.match(name):
            print(f"{name} is published, and archives.toml does not describe it.")
    pins = {name: digests[name] for name in sorted(files) if digests[name]}
    return {"commit": commit, "tag": tag, "builds": sorted(builds), "pins": pins}


def refresh(versions: list[str], file: Path, api: str, *, check: bool) -> int:
    workspace = Workspace(Cache.default(), StderrProgress())
    document = tomlkit.parse(file.read_text("utf-8"))
    table, tags, changed = document.unwrap().get("releases", {}), tags_by_commit(api, workspace), False
    for version in versions or dict.fromkeys([*table, newest_known()]):
        known = table.get(version, {})
        commit = known.get("commit") or engine_commit(version, workspace)
        entry = published(commit, tags[commit], api, workspace) if commit in tags else None
        if entry is None:
            print(f"{version}: llama.cpp has no release of its commit, {commit or 'which it does not name'}.")
            changed |= bool(known)
            document.get("releases", {}).pop(version, None)
        elif replaced := [
            name for name, pin in known.get("pins", {}).items() if entry["pins"].get(name) != pin
        ]:
            # That is what a pin is there to catch, so a person has to look.
            print(f"{version}: no longer published with the pinned hash: {', '.join(replaced)}")
            return 1
        elif entry != known:
            print(
                f"{version}: {entry['tag']} has {len(entry['builds'])} builds and {len(entry['pins'])} pins."
            )
            document.setdefault("releases", tomlkit.table(is_super_table=True))[version] = entry
            document["releases"][version]["builds"].multiline(multiline=True)
            changed = True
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
    repository = recipes.archives().api_url.removesuffix("releases/tags")
    parser.add_argument("--api", default=repository, help="the URL of the repository in GitHub's API")
    arguments = parser.parse_args()
    try:
        return refresh(arguments.versions, arguments.file, arguments.api.rstrip("/"), check=arguments.check)
    except DoctorError as error:
        print(f"The table was not changed: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
