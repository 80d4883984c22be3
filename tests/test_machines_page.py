"""The table of common machines, and the order of their ready-made engines."""

from dataclasses import replace

import pytest
from llama_doctor import facts, recipes
from llama_doctor.findings import has_error
from llama_doctor.planning.plan import Context, Release, SetupRequest
from llama_doctor.planning.plan_order import ordered_plans

from scripts import machines_page

from .support import machines

MACHINES = machines_page.common_machines()
WITH_GPU = [(system, gpu) for system in MACHINES for gpu in MACHINES[system] if not gpu.startswith("No GPU")]


def names(plan):
    return [engine.entry.name for engine in plan.ready_made]


def first_plan(machine, **request):
    return ordered_plans(Context(machine, SetupRequest(**request), Release("0.3.38", "asked for")))[0]


@pytest.mark.slow
def test_the_page_is_what_the_planner_says():
    assert machines_page.PAGE.read_text("utf-8") == machines_page.page(), (
        "run python -m scripts.machines_page"
    )


@pytest.mark.parametrize(("system", "gpu"), WITH_GPU)
def test_every_gpu_is_reached_without_compiling(system, gpu):
    proposal = machines_page.proposal_for(MACHINES[system][gpu], no_compile=True)
    assert not has_error(proposal.plan.findings)
    assert {source.kind for source in proposal.sources} == {"prebuilt"}
    assert "cpu" not in {source.wanted.plan.backend for source in proposal.sources}


@pytest.mark.slow
@pytest.mark.parametrize("system", MACHINES)
def test_no_kept_release_is_a_dead_end(system):
    for gpu, machine in MACHINES[system].items():
        for release in machines_page.kept_releases():
            proposal = machines_page.proposal_for(machine, release, no_compile=True)
            if has_error(proposal.plan.findings):
                assert proposal.plan.findings[0].fix.commands == (proposal.way_out.command,), (gpu, release)
                proposal = machines_page.proposal_for(
                    machine, proposal.way_out.engine_version, no_compile=True
                )
            assert not has_error(proposal.plan.findings)
            assert proposal.plan.ready_made
            assert (proposal.plan.backend == "cpu") == gpu.startswith("No GPU")


def test_every_release_names_builds_that_are_described():
    described = {build.name for build in recipes.archives().builds}
    for version, release in recipes.archive_releases().releases.items():
        assert version in recipes.releases().archives
        assert set(release.builds) <= described


def test_cubins_come_before_ptx_and_then_the_cpus_features():
    assert names(first_plan(MACHINES["Windows"]["T4"])) == ["cu130", "cu124", "win-cuda-12.4-x64"]
    assert names(first_plan(MACHINES["Windows"]["RTX 4090"]))[:2] == [
        "win-cuda-13.5-x64",
        "win-cuda-12.4-x64",
    ]


def test_ptx_is_not_tried_on_a_driver_older_than_its_toolkit():
    old_driver = machines.nvidia("7.5", cuda="12.2", driver="536.23")
    assert names(first_plan(replace(MACHINES["Windows"]["T4"], nvidia=old_driver))) == ["cu124", "cu125"]


@pytest.mark.parametrize("packages", [{"torch": "2.7.0+cu128"}, {"nvidia-cublas-cu12": "12.8.3.14"}])
def test_a_cuda_runtime_that_is_there_comes_before_a_download(packages):
    target = facts.Target("python", "prefix", "--python", "3.12.0", "x86_64", packages=packages)
    plan = first_plan(replace(MACHINES["Windows"]["RTX 4090"], target=target))
    assert names(plan)[0] == "win-cuda-12.4-x64"
    assert not plan.ready_made[0].fetches_cuda_runtime


def test_only_a_release_that_nothing_fixes_gives_way_to_a_ready_made_one():
    machine, newest = MACHINES["Windows"]["RTX 5090"], Release("0.3.99", "the newest", fixed=False)
    plan = ordered_plans(Context(machine, SetupRequest(), newest))[0]
    assert (plan.release.version, plan.backend) == ("0.3.38", "cuda")
    assert "newest with a ready-made engine" in plan.release.reason
    assert (
        ordered_plans(Context(machine, SetupRequest(), newest, allowed_releases="!=0.3.38"))[
            0
        ].release.version
        == "0.3.36"
    )
    assert (
        ordered_plans(Context(machine, SetupRequest(), replace(newest, fixed=True)))[0].release.version
        == "0.3.99"
    )
    assert (
        ordered_plans(Context(machine, SetupRequest(from_source=True), newest))[0].release.version == "0.3.99"
    )


def steps(plans):
    return [(plan.release.version, plan.backend) for plan in plans]


@pytest.mark.parametrize(("system", "gpu"), [("Windows", "RTX 4090"), ("Ubuntu 22.04", "T4")])
def test_wheels_that_are_only_expected_give_way_to_a_known_engine(system, gpu):
    newest = Release("0.3.99", "the newest", fixed=False)
    plans = ordered_plans(Context(MACHINES[system][gpu], SetupRequest(), newest))
    assert steps(plans) == [("0.3.38", "cuda"), ("0.3.36", "cuda"), ("0.3.38", "vulkan")]
    assert len(plans[1].ready_made) == 1


def test_vulkan_stays_at_the_newest_release_when_an_earlier_one_is_in_reserve():
    newest = Release("0.3.38", "the newest", fixed=False)
    plans = ordered_plans(Context(MACHINES["Windows"]["Radeon 7900"], SetupRequest(), newest))
    assert steps(plans) == [("0.3.38", "hip"), ("0.3.34", "hip"), ("0.3.38", "vulkan")]


@pytest.mark.parametrize(
    ("system", "gpu", "cost"),
    [("Windows", "RTX 4090", "10 to 26% slower than CUDA"), ("Ubuntu 22.04", "Arc", "usually slower")],
)
def test_a_long_download_or_compile_comes_with_the_quick_alternative(doctor, tmp_path, system, gpu, cost):
    profile = machines.write_profile(tmp_path / "m.json", MACHINES[system][gpu])
    shown = doctor.with_env(LLAMA_DOCTOR_ARCHIVE_TABLE=None).text("plan", "--machine", profile, "--offline")
    text = " ".join(shown.stdout.split())
    assert "The Vulkan engine is ready-made and about 38 MB, though" in text
    assert cost in text
    assert "llama-doctor setup --backend vulkan" in text
