"""Archives for a release that no table has. A loopback server stands where GitHub would."""

import json
import os
import socket
import subprocess
import sys
import zipfile
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import pytest
from llama_doctor.planning.plan import Context, Release, SetupRequest
from llama_doctor.planning.planner import make_plan
from llama_doctor.recipe_schema import ArchiveRelease, HostedFile

from scripts import machines_page

from .support import archives, machines
from .support.archives import COMMIT, RELEASE, TAG
from .support.github_host import LLAMA_CPP, loopback_github

CHOICES = ("--no-compile", "--engine-version", RELEASE)
SETUP = ("setup", "--yes", "--no-proof", *CHOICES)
NAME = f"llama-{TAG}-bin-ubuntu-x64.tar.gz"
NOT_LOOKED_UP = "could not be looked up"
WINDOWS = machines_page.common_machines()["Windows"]


@pytest.fixture(scope="module")
def archive(compiler, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    return archives.pack(archives.libraries(folder / "bin"), folder / NAME)


@pytest.fixture
def github():
    with loopback_github() as running:
        yield running


@pytest.fixture
def asking(doctor, venv, index, github):
    archives.binding_source(index)
    return doctor.with_env(**github.as_llama_cpps_host(), GITHUB_TOKEN="made-up-token")


def origin(result):
    return next(found["message"] for found in result.json["findings"] if found["code"] == "libraries-origin")


def age_the_answer(tmp_path, hours):
    path = tmp_path / f"cache/downloads/archives-{RELEASE}.json"
    kept = json.loads(path.read_text())
    kept["asked_at"] -= hours * 3600
    path.write_text(json.dumps(kept))


def test_two_requests_find_the_archive_and_its_digest(asking, github, archive):
    github.llama_cpp_build(TAG, COMMIT, [archive])
    assert "matches the digest" in origin(asking(*SETUP))
    assert (len(github.api_requests), github.downloads, github.logins) == (2, [NAME], [])


@pytest.mark.slow
def test_the_answer_is_kept_listed_and_cleaned(asking, github, archive, tmp_path):
    github.llama_cpp_build(TAG, COMMIT, [archive])
    assert "setup will ask GitHub" in asking("plan", *CHOICES).stderr
    assert github.api_requests == []
    asking(*SETUP)
    asking("rollback")
    age_the_answer(tmp_path, hours=48)
    assert NAME in asking.text("plan", *CHOICES).stdout
    profile = machines.write_profile(tmp_path / "m.json", machines.machine())
    assert NAME not in asking.text("plan", *CHOICES, "--machine", profile).stdout
    assert (asking(*SETUP).status, len(github.api_requests)) == (0, 2)
    assert f"downloads/archives-{RELEASE}.json" in asking.text("cache").stdout
    asking("cache", "clean", "--yes")
    assert not list((tmp_path / "cache").rglob("archives-*.json"))


@pytest.mark.slow
def test_a_tag_without_files_is_asked_about_again_after_an_hour(asking, github, archive, tmp_path):
    github.llama_cpp_build(TAG, COMMIT)
    del github.repository(LLAMA_CPP).releases[TAG]
    assert (asking(*SETUP).status, len(github.api_requests)) == (1, 2)
    github.llama_cpp_build(TAG, COMMIT, [archive])
    assert (asking(*SETUP).status, len(github.api_requests)) == (1, 2)
    age_the_answer(tmp_path, hours=2)
    assert NAME in origin(asking(*SETUP))


@pytest.mark.slow
def test_a_release_that_was_still_uploading_is_asked_about_again(asking, github, archive, tmp_path):
    now = datetime.now(timezone.utc).isoformat()
    github.llama_cpp_build(TAG, COMMIT, {f"llama-{TAG}-bin-macos-arm64.tar.gz": b"first"}, published_at=now)
    assert asking(*SETUP).status == 1
    github.llama_cpp_build(TAG, COMMIT, [archive])
    age_the_answer(tmp_path, hours=2)
    assert NAME in origin(asking(*SETUP))


@pytest.mark.slow
def test_a_renamed_repository_and_a_release_that_names_a_branch(asking, github, archive):
    github.llama_cpp_build(TAG, COMMIT, [archive], target_commitish="master")
    github.moved[LLAMA_CPP] = "new/name"
    github.repositories["new/name"] = github.repositories[LLAMA_CPP]
    assert NAME in origin(asking(*SETUP))


@pytest.mark.slow
def test_the_release_of_another_commit_with_the_same_count_is_not_taken(asking, github, archive):
    github.llama_cpp_build(TAG, "d" * 40, [archive])
    github.repository(LLAMA_CPP).history[COMMIT] = int(TAG[1:])
    assert (asking(*SETUP).status, github.downloads) == (1, [])


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("status", "tells_limit", "spent"), [(403, True, 0), (403, False, 1), (429, False, 1)]
)
def test_the_rate_limit_is_told_once_and_costs_no_download(
    asking, github, tmp_path, status, tells_limit, spent
):
    github.remaining, github.limited_status, github.tells_limit = 0, status, tells_limit
    result = asking.with_nvidia()(*SETUP, "--cpu-fallback")
    assert (result.stderr.count(NOT_LOOKED_UP), len(github.api_requests)) == (1, spent)
    assert "rate limit is reached, for 60 min more" in result.stderr
    assert not list((tmp_path / "cache").rglob(f"*-{RELEASE}*"))


@pytest.mark.slow
def test_with_the_api_out_of_reach_the_table_serves(asking, github, archive, mirror):
    github.llama_cpp_build(TAG, COMMIT, [archive])
    mirror.list_builds("ubuntu-x64", pins={NAME: archives.sha256(archive)})
    mirror.table.write_text(f"{mirror.table.read_text()}expected_only = true\n")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        api = f"http://127.0.0.1:{silent.getsockname()[1]}"
        result = asking.with_env(LLAMA_DOCTOR_GITHUB_API=api, LLAMA_DOCTOR_ARCHIVE_TABLE=mirror.table)(*SETUP)
    assert (result.stderr.count(NOT_LOOKED_UP), "pinned" in origin(result)) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("address", ["/no/scheme", "http://[", "file:///nowhere"])
def test_an_address_that_is_none_is_passed_over(asking, address):
    result = asking.with_env(LLAMA_DOCTOR_GITHUB_API=address)(*SETUP)
    assert (result.status, result.cause) == (1, "download-failed")


@pytest.mark.slow
def test_nothing_is_asked_offline_or_for_a_build_from_source(asking, github):
    asking(*SETUP, "--offline")
    assert "setup will ask" not in asking("plan", "--engine-version", RELEASE, "--from-source").stderr
    assert "setup will ask" not in asking.with_env(LLAMA_DOCTOR_GITHUB_API=None)("plan", *CHOICES).stderr
    assert github.api_requests == []


@pytest.mark.slow
def test_an_old_release_has_a_zip_with_build_bin(asking, github, index, tmp_path):
    folder = archives.libraries(tmp_path / "bin")
    with zipfile.ZipFile(tmp_path / NAME.replace("tar.gz", "zip"), "w") as packed:
        for path in folder.iterdir():
            packed.write(path, f"build/bin/{path.name}")
    github.llama_cpp_build(TAG, COMMIT, [packed.filename])
    assert "ubuntu-x64.zip" in origin(asking(*SETUP))


@pytest.mark.slow
@pytest.mark.parametrize(("built_for", "verdict"), [(89, "gpu"), (75, "failed")])
def test_a_cuda_that_we_do_not_know_is_judged_by_inspection(asking, github, tmp_path, built_for, verdict):
    name = f"llama-{TAG}-bin-ubuntu-cuda-12.9-x64.tar.gz"
    engine = archives.pack(archives.libraries(tmp_path / "bin", cuda_arch=built_for), tmp_path / name)
    runtime = archives.pack(tmp_path / "bin-cuda", tmp_path / f"cudart-{name}")
    github.llama_cpp_build(TAG, COMMIT, [engine, runtime])
    # That build needs the C library of Ubuntu 24.04, which the stand-in does not.
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os\nos.confstr = lambda _: 'glibc 2.39'\n")
    result = asking.with_nvidia().with_env(PYTHONPATH=tmp_path / "site")("setup", "--yes", *CHOICES)
    assert (result.json["verdict"], name in github.downloads) == (verdict, True)


def engines(machine, *names):
    files = {name.replace("*", f"llama-{TAG}-bin"): HostedFile(250_000_000, None, 0) for name in names}
    discovered = {RELEASE: ArchiveRelease(COMMIT, TAG, (), hosted=files)}
    request, release = SetupRequest(), Release(RELEASE, "asked for")
    return make_plan(Context(machine, request, release, discovered=discovered)).ready_made


def test_a_newer_cuda_is_described_from_its_name():
    names = ("*-win-cuda-12.4-x64.zip", "*-win-cuda-14.0-x64.zip", "cudart-llama-bin-win-cuda-14.0-x64.zip")
    new_driver = machines.nvidia("8.9", cuda="14.0", driver="700.10")
    first, second, *_ = engines(replace(WINDOWS["RTX 4090"], nvidia=new_driver), *names)
    assert (first.entry.cuda, first.download_mb, first.entry.cuda_runtime) == ("14.0", 250, names[2])
    assert (second.entry.cuda, second.entry.cuda_runtime) == ("12.4", None)
    assert engines(WINDOWS["RTX 4090"], *names)[0].entry.cuda == "12.4"


@pytest.mark.slow
def test_an_install_outlives_the_cache_that_found_its_archive(asking, github, archive):
    github.llama_cpp_build(TAG, COMMIT, [archive])
    assert asking(*SETUP).status == asking("cache", "clean").status == 0
    github.remaining = 0
    again = asking(*SETUP)
    assert (again.status, again.json["plan"]["source"], NOT_LOOKED_UP in again.stderr) == (
        0,
        "installed",
        False,
    )


def test_a_real_archive_comes_before_wheels_that_are_only_expected():
    found = engines(WINDOWS["T4"], "*-win-cuda-12.4-x64.zip")
    assert [(engine.entry.name, engine.expected_only) for engine in found] == [
        ("win-cuda-12.4-x64", False),
        ("cu130", True),
        ("cu124", True),
    ]


@pytest.mark.slow
def test_the_script_pins_what_the_host_publishes(github, archive, tmp_path):
    table = tmp_path / "releases.toml"
    table.write_text(f'[releases."{RELEASE}"]\ncommit = "{COMMIT}"\ntag = "{TAG}"\nbuilds = []\n')
    unknown = f"llama-{TAG}-bin-win-cuda-14.0-x64.zip"
    github.llama_cpp_build(TAG, COMMIT, {NAME: archive.read_bytes(), "ui.zip": b"", unknown: b""})

    def refresh(*more):
        command = [sys.executable, "-m", "scripts.refresh_archives", RELEASE, "--file", table, *more]
        variables = os.environ | github.as_llama_cpps_host()
        return subprocess.run(command, cwd=Path(__file__).parents[1], env=variables).returncode

    assert [refresh("--check"), refresh(), refresh("--check")] == [1, 0, 0]
    assert f'"{NAME}" = "{archives.sha256(archive)}"' in table.read_text()
    assert "14.0" not in table.read_text()
    table.write_text(table.read_text().replace(archives.sha256(archive), "b" * 64))
    assert (refresh(), "b" * 64 in table.read_text()) == (1, True)
