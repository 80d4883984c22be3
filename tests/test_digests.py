"""GITHUB_TOKEN, the rate limit and the table of archives. Loopback servers stand where GitHub would."""

import json
import shutil
import sys
import time
import zipfile
from dataclasses import replace

import pytest
from llama_doctor.engines.library_archives import unpack_libraries
from llama_doctor.errors import InputError

from .support import archives
from .support.archives import RELEASE, TAG
from .support.hosts import redirecting, self_signed

SETUP = ("setup", "--yes", "--no-compile", "--no-proof", "--engine-version", RELEASE)
NAME = f"llama-{TAG}-bin-ubuntu-x64.tar.gz"
LISTING = f"/repos/ggml-org/llama.cpp/releases/tags/{TAG}"
TOKEN = "made-up-token"
# The command, with all three of GitHub's addresses replaced.
ON_LOOPBACK = """
import os, msgspec
from llama_doctor import recipes
from llama_doctor.sources import release_assets
table = msgspec.structs.replace(recipes.archives(), base_url=os.environ["FILES"], api_url=os.environ["API"])
recipes.archives = lambda: table
release_assets.GITHUBS_STORAGE = os.environ["STORAGE"]
from llama_doctor.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def built(compiler, tmp_path_factory):
    return archives.libraries(tmp_path_factory.mktemp("libraries") / "bin")


@pytest.fixture
def host(tmp_path, certificate):
    with redirecting(tmp_path / "hosted", certificate) as running:
        yield running


@pytest.fixture
def api(tmp_path, certificate):
    with redirecting(tmp_path / "api", certificate) as running:
        yield running


@pytest.fixture
def archive(mirror, built):
    return mirror.publish(built, digest=False)


@pytest.fixture
def github(doctor, venv, index, mirror, archive, host, api, certificate):
    archives.binding_source(index)
    return replace(doctor, launcher=(sys.executable, "-c", ON_LOOPBACK)).with_env(
        FILES=host.url,
        API=api.url,
        STORAGE="localhost",
        GITHUB_TOKEN=TOKEN,
        REQUESTS_CA_BUNDLE=certificate,
        LLAMA_DOCTOR_GITHUB_API=None,
        LLAMA_DOCTOR_ARCHIVE_MIRROR=None,
        LLAMA_DOCTOR_ARCHIVE_TABLE=mirror.table,
    )


def listing(sha256):
    return 200, json.dumps({"assets": [{"name": NAME, "digest": f"sha256:{sha256}"}]}).encode(), {}


# With a wrong digest, a run stops as soon as the archive is there.
WRONG = listing("0" * 64)
LIMITED = (429, b"", {"Retry_After": 90})


def logins(requests):
    return [headers.get("Authorization") for headers in requests]


def message(result, code):
    return next(found["message"] for found in result.json["findings"] if found["code"] == code)


def test_the_token_goes_to_the_api_alone(github, api, host, archive):
    api.answers[LISTING] = [listing(archives.sha256(archive))]
    result = github(*SETUP)
    assert "matches the digest" in message(result, "libraries-origin")
    assert logins(api.front_requests) == [f"Bearer {TOKEN}"]
    assert logins(host.front_requests + host.storage_requests) == [None, None]


def test_a_redirect_is_followed_without_the_token(github, api):
    api.answers = {LISTING: [(301, b"", {"Location": "/moved"})], "/moved": [WRONG]}
    assert (github(*SETUP).cause, logins(api.front_requests)) == ("hash-mismatch", [f"Bearer {TOKEN}", None])


def test_a_stale_token_costs_no_digest(github, api):
    api.answers[LISTING] = [(401, b"", {}), WRONG]
    assert (github(*SETUP).cause, logins(api.front_requests)) == ("hash-mismatch", [f"Bearer {TOKEN}", None])


def test_the_token_of_another_forge_is_not_sent(github, api, host):
    api.answers[LISTING] = [WRONG]
    result = github.with_env(GITHUB_API_URL=f"{host.url}/api/v3")(*SETUP)
    assert (result.cause, logins(api.front_requests)) == ("hash-mismatch", [None])


@pytest.mark.slow
def test_a_mirror_gets_no_token_and_its_waits_are_told(github, api, host):
    host.busy = ["1"]
    result = github.with_env(LLAMA_DOCTOR_ARCHIVE_MIRROR=host.url)(*SETUP)
    assert (result.status, api.front_requests, set(logins(host.front_requests))) == (0, [], {None})
    assert "is busy; asking again in 1 s" in result.stderr
    assert "answered 404" in message(result, "digest-unavailable")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "answer",
    [
        (403, b"", {"X_RateLimit_Remaining": 0, "X_RateLimit_Reset": int(time.time()) + 3600}),
        (403, b'{"message": "You have exceeded a secondary rate limit."}', {"X_RateLimit_Remaining": 14}),
        LIMITED,
    ],
)
def test_the_rate_limit_is_named_and_not_waited_for(github, api, answer):
    api.answers[LISTING] = [answer]
    result = github(*SETUP)
    assert (result.status, len(api.front_requests)) == (0, 1)
    assert "rate limit" in message(result, "digest-unavailable")
    assert "over HTTPS" in message(result, "libraries-origin")


def test_with_no_digest_only_github_itself_may_serve_the_archive(github, api, host):
    api.answers[LISTING] = [LIMITED] * 2
    assert github.with_env(STORAGE="127.0.0.1")(*SETUP).cause == "download-unverifiable"
    host.storage_url = host.storage_url.replace("https:", "http:")
    assert (github(*SETUP).cause, host.storage_requests) == ("download-unverifiable", [])


def test_a_wheel_with_no_hash_is_not_taken_after_a_redirect_from_https(github, host, server, cpu_wheel):
    shutil.copy(cpu_wheel, server.folder)
    host.answers[f"/{cpu_wheel.name}"] = [(302, b"", {"Location": f"{server.url}/{cpu_wheel.name}"})]
    assert (
        github("setup", "--yes", "--wheel", f"{host.url}/{cpu_wheel.name}").cause == "download-unverifiable"
    )


@pytest.mark.slow
def test_a_trusted_host_does_not_stand_in_for_a_certificate(github, api, host):
    result = github.with_env(REQUESTS_CA_BUNDLE=None, PIP_TRUSTED_HOST="127.0.0.1 localhost")(*SETUP)
    assert (result.cause, api.front_requests, host.front_requests) == ("download-failed", [], [])
    assert "trying again in 2 s" in result.stderr


def test_with_no_digest_a_damaged_archive_is_refused_and_not_kept(github, api, archive, venv, tmp_path):
    api.answers[LISTING] = [LIMITED]
    data = archive.read_bytes()
    archive.write_bytes(data[:-8] + bytes(4) + data[-4:])
    result = github(*SETUP)
    assert ("CRC" in result.faults[0]["message"], venv.packages) == (True, [])
    assert not list((tmp_path / "cache").rglob(NAME))


def test_a_changed_byte_in_a_zip_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
        packed.writestr("llama.dll", "sound")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"sound", b"wound"))
    with pytest.raises(InputError, match="CRC"):
        unpack_libraries(tmp_path / "a.zip", tmp_path / "out")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("builds", "pins", "complaint"),
    [
        (["ubuntu-vulcan-x64"], {}, "the nearest is ubuntu-vulkan-x64"),
        (["ubuntu-x64"], {NAME.replace("tar.gz", "tgz"): "0" * 64}, f"the nearest is {NAME}"),
        (["ubuntu-x64"], {NAME: ""}, "is not a SHA-256"),
        (["ubuntu-x64"] * 100_000, {}, "over 1 MiB"),
    ],
    ids=["build", "pin", "hash", "size"],
)
def test_a_mistake_in_the_table_is_named(doctor, mirror, builds, pins, complaint):
    mirror.list_builds(*builds, pins=pins)
    result = doctor.with_env(LLAMA_DOCTOR_ARCHIVE_TABLE=mirror.table)("plan", "--engine-version", RELEASE)
    assert (result.status, result.cause) == (2, "input-unreadable")
    assert complaint in result.faults[0]["message"]
