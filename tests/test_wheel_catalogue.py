"""Which ready-made engines each release has, and the script that reads the maintainers' workflows."""

import subprocess
from dataclasses import replace

import pytest
from llama_doctor import facts, recipes
from llama_doctor.planning.archive_builds import builds_of

from scripts import machines_page, refresh_wheels
from scripts.wheel_workflows import described

from .support import machines

MACHINES = machines_page.common_machines()
WORKFLOW = """
'os' = @('ubuntu-22.04', 'windows-2022') #, 'macos-14')
'pyver' = @("3.11", "3.12")
'cuda' = @("12.1.1", "13.0.2")
'exclude' = @( @{ 'os' = 'windows-2022'; 'cuda' = '12.1.1' } )
$archs = "61-real;86;90-virtual"
if ([version]$nvcc -ge [version]"13.0") {
  # a reason
  $archs = "75-real"
}
-DCMAKE_CUDA_ARCHITECTURES=$archs
"""


def engines(machine, version):
    return machines.plan_for(machine, version, backend="cuda", from_source=False).ready_made


def names(machine, version):
    return [engine.entry.name for engine in engines(machine, version)]


@pytest.mark.parametrize(
    ("system", "gpu", "version", "expected"),
    [
        ("Windows", "RTX 4090", "0.3.16", []),
        ("Windows", "RTX 4090", "0.3.4", ["cu124", "cu123"]),
        ("Ubuntu 22.04", "RTX 4090", "0.3.7", []),
        ("Ubuntu 22.04", "RTX 4090", "0.3.14", ["cu124"]),
        ("Ubuntu 22.04", "GTX 1080", "0.3.20", []),
        ("Ubuntu 22.04", "GTX 1080", "0.3.25", ["cu124", "cu125"]),
        ("Ubuntu 22.04", "RTX 5090", "0.3.38", ["cu130", "cu124"]),
        ("Windows", "RTX 5090", "0.3.28", ["win-cuda-13.3-x64", "win-cuda-12.4-x64", "cu130", "cu124"]),
    ],
)
def test_a_release_is_offered_what_it_has(system, gpu, version, expected):
    assert names(MACHINES[system][gpu], version) == expected


@pytest.mark.parametrize(("version", "served"), [("0.3.16", False), ("0.3.20", True)])
def test_a_wheel_for_other_pythons_is_not_offered(version, served):
    target = facts.Target("python", "prefix", "--python", "3.13.0", "x86_64")
    assert bool(names(replace(MACHINES["Ubuntu 22.04"]["T4"], target=target), version)) == served


def test_the_wheels_of_a_later_release_are_only_expected():
    machine = MACHINES["Ubuntu 22.04"]["T4"]
    assert [engines(machine, version)[0].expected_only for version in ("0.3.35", "0.3.99")] == [False, True]


def test_the_plan_counts_the_wheels_size(doctor, tmp_path):
    profile = machines.write_profile(tmp_path / "m.json", MACHINES["Ubuntu 22.04"]["GTX 1080"])
    shown = doctor.text("plan", "--machine", profile, "--engine-version", "0.3.36").stdout
    assert "1780 MB" in shown


def test_each_listed_archive_is_described_once_for_its_release():
    for version, release in recipes.archive_releases().releases.items():
        assert sorted(build.name for build in builds_of(release, version)) == sorted(release.builds)
        assert release.source


def read_from(workflow):
    return lambda path: workflow if path.endswith("cuda.yaml") else ""


def test_a_workflow_gives_platforms_cubins_and_ptx():
    keys = ("platforms", "cuda_cubins", "cuda_ptx", "pythons")
    old, new = (described(index, "0.3.30", read_from(WORKFLOW))[0] for index in ("cu121", "cu130"))
    assert [old[key] for key in keys] == [["linux-x86_64"], ["61", "86"], ["86", "90"], ["3.11", "3.12"]]
    assert [new.get(key) for key in keys[:3]] == [["linux-x86_64", "windows-x86_64"], ["75"], None]


def test_all_architectures_are_spelled_out_and_native_is_refused():
    (entry,) = described("cu121", "0.3.16", read_from(WORKFLOW.replace("=$archs", "=all")))
    assert (entry["cuda_cubins"][0], entry["cuda_cubins"][-1], entry["cuda_ptx"]) == ("50", "90", ["90"])
    with pytest.raises(ValueError, match="native"):
        described("cu121", "0.3.16", read_from(WORKFLOW.replace("=$archs", "=native")))


def test_the_tags_say_which_releases_have_an_index(tmp_path):
    def git(*arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        subprocess.run(["git", "-C", tmp_path, *identity, *arguments], check=True, capture_output=True)

    (tmp_path / ".github/workflows").mkdir(parents=True)
    (tmp_path / ".github/workflows/build-wheels-cuda.yaml").write_text(WORKFLOW)
    for command in (["init"], ["add", "."], ["commit", "-m", "Add a workflow"]):
        git(*command)
    for version in ("0.3.30", "0.3.31", "0.3.33"):
        git("tag", f"v{version}")
        git("tag", f"v{version}-cu130")
    git("tag", f"v{list(recipes.releases().archives)[-1]}")
    assert 'releases = ["0.3.30-0.3.31", "0.3.33"]' in refresh_wheels.catalogue(tmp_path, workspace=None)
