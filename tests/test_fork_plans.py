"""Which of a fork's wheels `plan` chooses, from a loopback GitHub and from our table."""

from dataclasses import replace

import pytest
from llama_doctor import facts, recipes
from llama_doctor.planning.fork_wheels import known_files, wheels_among

from .support import machines
from .support.fork_host import REPOSITORY, ForkHost
from .support.github_host import loopback_github
from .support.machines import MACOS, NEHALEM, UBUNTU, WINDOWS, machine, nvidia

APPLE = facts.Graphics((facts.Adapter("apple", "Apple M2", "unified"),))
AMD = facts.Graphics((facts.Adapter("amd", "Radeon", "discrete", driver="amdgpu", gfx="gfx1100"),), kfd=True)


def target(version="3.12.4", arch="x86_64", **packages):
    packages = {name.replace("_", "-"): value for name, value in packages.items()}
    return facts.Target("python", "env", "--python", version, arch, packages=packages)


def pc(*cards, system=WINDOWS, cuda="13.0", driver="580.95", **changes):
    changes = {"target": target()} | changes
    return machine(system=system, nvidia=nvidia(*cards, cuda=cuda, driver=driver), compilers=(), **changes)


def release(version, date, builds=("cu124", "cu126", "cu128", "cu130", "cu131")):
    return [f"v{version}-{build}-{system}-{date}" for build in builds for system in ("linux", "win")]


@pytest.fixture
def fork():
    with loopback_github() as github:
        host = ForkHost(github)
        host.publish(*release("0.3.17", "20251209", ("cu126-AVX2", "cu126-Basic")))
        host.publish(*release("0.3.35", "20260406", ("cu124-Basic", "cu126-Basic")))
        host.publish(*release("0.3.47", "20260815"), *release("0.3.48", "20260821"))
        host.publish("v0.3.48-Metal-macos-20260821")
        yield host


@pytest.fixture
def plan(doctor, fork, tmp_path):
    def run(described, *arguments):
        profile = machines.write_profile(tmp_path / "machine.json", described)
        asking = doctor.with_env(**fork.variables)
        return asking("plan", "--machine", profile, "--fork", "JamePeng", *arguments)

    return run


def tags(result):
    return [source["title"].rpartition(" ")[2] for source in result.json["plan"]["sources"]]


def test_a_windows_plan_shares_pytorchs_runtime(plan):
    result = plan(pc("8.9", target=target(torch="2.8.0+cu126")))
    assert tags(result) == [
        f"v0.3.{end}" for end in ("48-cu126-win-20260821", "48-cu124-win-20260821", "47-cu126-win-20260815")
    ]
    planned = result.json["plan"]
    assert (result.status, planned["backend"], planned["fork"]) == (0, "cuda", REPOSITORY)
    assert [download["what"] for download in planned["downloads"]] == ["the fork's wheel"]
    assert (planned["engine_version"], planned["pip_command"]) == ("0.3.48", [])


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("described", "arguments", "tag"),
    [
        (pc("6.1"), (), "v0.3.35-cu126-Basic-win-20260406"),
        (pc("8.9"), (), "v0.3.48-cu130-win-20260821"),
        (pc("8.9", cuda="12.2", driver="537.13"), (), "v0.3.48-cu126-win-20260821"),
        (pc("12.0", cuda="12.8", driver="572.16"), (), "v0.3.48-cu128-win-20260821"),
        (pc("7.0", "8.6", system=UBUNTU), (), "v0.3.48-cu126-linux-20260821"),
        (
            pc("8.6", system=UBUNTU, target=target(nvidia_cuda_runtime_cu12="12.8.90")),
            (),
            "v0.3.48-cu128-linux-20260821",
        ),
        (pc("8.6"), ("--engine-version", "0.3.47+cu131"), "v0.3.47-cu130-win-20260815"),
        (pc("8.6"), ("--engine-version", "0.3.17"), "v0.3.17-cu126-AVX2-win-20251209"),
        (pc("8.6", cpu=NEHALEM), ("--engine-version", "0.3.17"), "v0.3.17-cu126-Basic-win-20251209"),
        (
            machine(system=MACOS, graphics=APPLE, target=target(arch="aarch64")),
            (),
            "v0.3.48-Metal-macos-20260821",
        ),
    ],
)
def test_the_wheel_follows_the_card_the_driver_and_the_system(plan, described, arguments, tag):
    result = plan(described, *arguments)
    assert (result.status, tags(result)[0]) == (0, tag)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("described", "reason"),
    [
        (
            machine(graphics=AMD, vulkan=machines.vulkan("amd"), target=target()),
            "for linux-x86_64, only CUDA",
        ),
        (machine(target=target()), "no CPU wheel"),
        (pc("6.1", system=UBUNTU), "cu126: it has no kernels for architecture 61"),
        (pc("8.6", cuda="11.8", driver="522.06"), "needs a driver for CUDA 12.0"),
        (pc("8.6", system=replace(UBUNTU, libc_version="2.31")), "needs glibc 2.35"),
        (pc("8.6", target=target("3.9.13")), "none for Python 3.9; use one of 3.10, 3.11"),
    ],
)
def test_with_no_suitable_wheel_it_says_why_and_takes_no_other(plan, described, reason):
    result = plan(described)
    assert (result.status, result.cause, result.json["plan"]) == (1, "no-fork-wheel", None)
    assert reason in " ".join(result.faults[0]["evidence"])
    assert "--wheel FILE" in result.faults[0]["fix"]["text"]


def test_a_release_without_files_is_passed_over_and_a_later_upload_wins(plan, fork):
    fork.publish("v0.3.48-cu130-win-20260822")
    fork.publish("v0.3.48-cu130-win-20260823", pythons=("cp313",))
    fork.publish("v0.3.49-cu130-win-20260831", pythons=())
    fork.publish("v0.4.0-cu130-win-20260901", prerelease=True)
    assert tags(plan(pc("8.9")))[0] == "v0.3.48-cu130-win-20260822"
    named = plan(pc("8.9"), "--engine-version", "0.3.49")
    assert (named.cause, named.faults[0]["fix"]["text"]) == (
        "no-fork-wheel",
        "Take 0.3.48, the nearest that has one.",
    )


@pytest.mark.slow
def test_a_build_that_the_table_lacks_is_tried_if_its_name_allows(plan, fork):
    fork.publish(*release("0.4.0", "20260901", ("cu129", "cu132", "cu140", "mystery")))
    assert tags(plan(pc("8.9"))) == ["v0.4.0-cu129-win-20260901", "v0.3.48-cu130-win-20260821"]


@pytest.mark.slow
def test_only_the_pages_that_matter_are_read_and_the_answer_is_kept(plan, fork):
    newest = dict(fork.repository.releases)
    fork.repository.releases.clear()
    for number in range(1, 36):
        fork.publish(*release(f"0.2.{number}", "20250101"))
    fork.repository.releases.update(newest)
    for _ in range(2):
        assert tags(plan(pc("8.9")))[0] == "v0.3.48-cu130-win-20260821"
    assert len(fork.github.api_requests) == 1
    assert tags(plan(pc("8.9"), "--engine-version", "0.2.1"))[0] == "v0.2.1-cu130-win-20250101"
    assert len(fork.github.api_requests) == 5


@pytest.mark.slow
def test_at_the_rate_limit_the_last_answer_or_the_table_serves(plan, fork):
    fork.publish("v0.3.49-cu130-win-20260831")
    fork.github.remaining = 0
    limited = plan(pc("8.9"))
    assert (limited.status, tags(limited)[0]) == (0, "v0.3.48-cu130-win-20260821")
    assert "fork-releases-unlisted" in limited.codes
    unknown = plan(pc("8.9"), "--engine-version", "0.3.17")
    assert (unknown.cause, "rate limit" in unknown.faults[0]["message"]) == ("download-failed", True)
    fork.github.remaining = 1
    for _ in range(2):
        assert tags(plan(pc("8.9"), "--upgrade"))[0] == "v0.3.49-cu130-win-20260831"
    assert len(fork.github.api_requests) == 4


def test_a_plan_needs_no_network(doctor, tmp_path):
    profile = machines.write_profile(tmp_path / "machine.json", pc("8.9"))
    result = doctor("plan", "--machine", profile, "--fork", "jamepeng")
    assert (result.status, tags(result)[0]) == (0, "v0.3.48-cu130-win-20260821")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--fork", "nobody"), "The known ones: jamepeng"),
        (("--fork", ""), "The known ones: jamepeng"),
        (("--fork", "jamepeng", "--from-source"), "--from-source does not apply"),
        (("--fork", "jamepeng", "--replace-fork"), "--replace-fork does not apply"),
        (("--fork", "jamepeng", "--engine-version", "latest"), "not a version"),
    ],
)
def test_usage_errors(doctor, arguments, words):
    result = doctor("plan", *arguments)
    assert (result.status, result.cause) == (2, "usage")
    assert words in result.faults[0]["message"]


def test_each_tag_in_the_table_has_a_described_build():
    for name, fork in recipes.forks().items():
        wheels = wheels_among(fork, known_files(fork))
        assert name == name.lower()
        assert {wheel.file.tag for wheel in wheels if wheel.is_described} == set(fork.known_tags)


@pytest.mark.slow
def test_build_plans_a_forks_wheel_for_another_system(doctor, fork, tmp_path):
    profile = machines.write_profile(tmp_path / "machine.json", pc("12.0", cuda="12.8", driver="572.16"))
    result = doctor.with_env(**fork.variables).text(
        "build", "--fork", "jamepeng", "--for", profile, "--dry-run"
    )
    assert (result.status, "v0.3.48-cu128-win-20260821" in result.stdout) == (0, True)
