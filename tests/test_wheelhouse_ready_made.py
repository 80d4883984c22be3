"""build --libraries and build --no-compile: wheelhouses of engines that someone else compiled."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
from llama_doctor import facts
from llama_doctor.fleet.grouping import Group
from llama_doctor.fleet.variants import least_machine, ready_made_request
from llama_doctor.planning.plan import Context, Release, SetupRequest
from llama_doctor.planning.planner import make_plan
from llama_doctor.sources.wheelhouse import Baseline

from .support import machines, packages
from .support.machines import machine

RELEASE = ("--engine-version", "9.0.0")
ARCHIVE = "llama-b1-bin-ubuntu-x64.tar.gz"


@pytest.fixture
def archive(cpu_wheel, index, tmp_path):
    return packages.release_archive(tmp_path / "mirror", cpu_wheel, index)


@pytest.fixture
def builder(doctor, server, archive, tmp_path):
    """It has that mirror, and an empty index of the maintainers' wheels. A compile would fail."""
    table = tmp_path / "table.toml"
    table.write_text('[releases."9.0.0"]\ncommit = "abcdef0"\ntag = "b1"\nbuilds = ["ubuntu-x64"]\n')
    # So the archive does not come before the wheel, which is only expected too.
    table.write_text(f"{table.read_text()}expected_only = true\n")
    (server.folder / "cpu/llama-cpp-python").mkdir(parents=True)
    return doctor.with_env(
        LLAMA_DOCTOR_ARCHIVE_TABLE=table,
        LLAMA_DOCTOR_GITHUB_API=None,  # with a mirror, it is then not asked
        LLAMA_DOCTOR_ARCHIVE_MIRROR=archive.parents[1],
        LLAMA_DOCTOR_WHEEL_INDEX=server.url,
        CC="false",
        CXX="false",
    )


def record(doctor):
    (variant,) = json.loads((doctor.cwd / "wheelhouse/wheelhouse.json").read_text())["variants"]
    return variant["plan"]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def skipped(result):
    return [found["message"] for found in result.json["findings"] if found["code"] == "prebuilt-skipped"]


def test_named_libraries_become_a_variant_that_says_where_it_came_from(builder, venv, archive):
    assert builder("build", "--backend=cpu", *RELEASE, "--libraries", archive).status == 0
    plan = record(builder)
    assert (plan["origin"], plan["libraries"]["sha256"], plan["cmake_args"]) == (ARCHIVE, sha256(archive), [])
    installed = builder("setup", "--yes", "--offline", "--wheelhouse", "wheelhouse")
    assert installed.summary == (0, "cpu", None)
    assert builder("build", "--repeat", "wheelhouse", "--out", "again").cause == "build-not-repeatable"


@pytest.mark.slow
def test_a_wheel_that_one_machine_cannot_load_leads_on_to_the_archive(builder, server, tmp_path):
    wheel = packages.engine_wheel(tmp_path / "made", "9.0.0", flags=["-DUSES_AVX2"])
    shutil.copy(wheel, server.folder / "cpu/llama-cpp-python")
    new = machines.write_profile(tmp_path / "new.json", machine())
    old = machines.write_profile(tmp_path / "old.json", machine(cpu=machines.NEHALEM))

    assert builder("build", "--no-compile", *RELEASE, "--for", new).json["added"][0]["origin"] == "cpu"
    assert record(builder)["taken_wheel_sha256"] == sha256(wheel)

    shutil.rmtree(builder.cwd / "wheelhouse")
    assert builder("build", "--no-compile", *RELEASE, "--for", new, "--for", old).status == 0
    assert record(builder)["origin"] == ARCHIVE


@pytest.mark.slow
def test_a_missing_wheel_leads_on_to_the_archive_and_then_to_no_compile(builder, archive):
    choices = ("build", "--no-compile", "--backend=cpu", *RELEASE)
    result = builder(*choices)
    assert (result.status, record(builder)["origin"], len(skipped(result))) == (0, ARCHIVE, 1)

    archive.write_bytes(archive.read_bytes()[:200])
    result = builder(*choices, "--out", "second")
    assert (result.status, len(skipped(result)), result.json["added"]) == (1, 2, [])
    assert not (builder.cwd / "second").exists()


@pytest.mark.slow
def test_the_builders_own_engine_is_never_a_source(builder, venv, archive):
    choices = ("--backend=cpu", *RELEASE, "--no-compile")
    assert builder("setup", "--yes", *choices).status == 0
    assert builder("plan", *choices).json["plan"]["source"] == "installed"
    for describing in (choices, choices[1:]):
        result = builder("build", *describing)
        assert [variant["origin"] for variant in result.json["added"]] == [ARCHIVE]


@pytest.mark.slow
def test_with_no_release_named_the_newest_with_archives_is_taken(doctor, index):
    packages.engine_source(index, "9.0.0")
    listed = doctor.with_env(LLAMA_DOCTOR_ARCHIVE_TABLE=None)

    def release(*words):
        result = listed("ci", "matrix", "--backend=vulkan", *words)
        return result.json["matrix"]["include"][0]["engine_version"]

    assert (release(), release("--no-compile")) == ("9.0.0", "0.3.38")
    (doctor.cwd / "requirements.txt").write_text("llama-cpp-python<0.3.26\n")
    assert (release(), release("--no-compile")) == ("0.3.25", "0.3.24")


@pytest.mark.slow
def test_the_keys_change_with_the_archives_that_would_be_taken(builder, tmp_path):
    def keys():
        choices = ("ci", "key", "--backend=cpu", "--no-compile", *RELEASE)
        return builder(*choices).json["key"], builder(*choices, "--setup").json["key"]

    before = keys()
    table = tmp_path / "table.toml"
    table.write_text(table.read_text().replace("b1", "b2"))
    assert not set(before) & set(keys())


def published_for(fleet, builder, backend, **baseline):
    platform = fleet[0].system.platform
    group = Group(
        Baseline(platform=platform, backend=backend, engine_version="0.3.38", cpu_features=(), **baseline),
        dict(zip("ab", fleet, strict=False)),
    )
    request = ready_made_request(group.baseline, SetupRequest(no_compile=True), builder, offline=False)
    plan = make_plan(Context(least_machine(group, builder), request, Release("0.3.38", "")))
    return {engine.entry.name for engine in plan.ready_made}


def test_the_fleets_systems_decide_what_is_tried_and_not_the_builders():
    new, old = machine(), machine(system=replace(machines.UBUNTU, libc_version="2.31"))
    assert "ubuntu-vulkan-x64" in published_for([new], old, "vulkan", libc_version="2.39")
    assert "ubuntu-vulkan-x64" not in published_for([old], new, "vulkan", libc_version="2.31")

    mac = machine(system=machines.MACOS)
    assert "macos-arm64" in published_for([mac], mac, "metal", macos_version="14")
    assert "macos-arm64" not in published_for([mac], mac, "metal", macos_version="12")


def test_a_mac_with_no_profile_has_what_every_apple_silicon_has():
    baseline = Baseline(platform="macos-aarch64", backend="metal", engine_version="0.3.38", cpu_features=())
    group = Group(baseline, {})
    assert least_machine(group, group.plain_builder).cpu.features == ("dotprod", "fp16")


def test_a_rocm_engine_needs_that_rocm_on_every_machine_and_none_on_the_builder():
    def with_rocm(version):
        rocm = facts.Rocm("/opt/rocm", version, None, ("clang",), ("gfx1100",))
        return machine(toolkits=facts.Toolkits(rocm=(rocm,)))

    def published(*versions):
        return published_for(list(map(with_rocm, versions)), machine(), "hip", gfx_targets=("gfx1100",))

    assert "rocm72" in published("7.2.0", "7.14.0")
    assert published("7.2.0", "7.1.0") == published("7.2.0", "10.0.0") == set()
