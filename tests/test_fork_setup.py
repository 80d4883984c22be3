"""Installing a fork from its releases and staying with it, with stand-ins and the simulated driver."""

import sys

import pytest

from .support import packages
from .support.fork_host import REPOSITORY, ForkHost, file_name, with_forks_metadata
from .support.github_host import loopback_github

PYTHON = f"cp3{sys.version_info.minor}"
OLD, NEW = "v0.3.47-cu126-linux-20260815", "v0.3.48-cu126-linux-20260821"
FORK = ("setup", "--yes", "--fork", "jamepeng")


@pytest.fixture(scope="module")
def built(compiler, tmp_path_factory):
    """Makes the bytes of a fork's wheel."""

    def build(version, cuda_arch=89, owner="JamePeng"):
        wheel = packages.engine_wheel(tmp_path_factory.mktemp("fork"), version, cuda_arch=cuda_arch)
        return with_forks_metadata(wheel, owner)

    return build


@pytest.fixture
def fork(built):
    with loopback_github() as github:
        host = ForkHost(github)
        host.publish(OLD, content=built("0.3.47"))
        host.publish(NEW, content=built("0.3.48"))
        yield host


@pytest.fixture
def user(gpu_doctor, fork, venv):
    return gpu_doctor.with_env(**fork.variables)


@pytest.fixture
def by_pip(venv, index, tmp_path, cuda_wheel):
    """Puts a wheel into the environment as another installer would."""

    def install(content, with_runtime=True):
        wheel = tmp_path / "by-pip/fork.whl"
        wheel.parent.mkdir()
        wheel.write_bytes(content)
        if with_runtime:
            (wheel.parent / "cuda").symlink_to(cuda_wheel.parent / "cuda")
        venv.unpack(wheel)

    return install


def engine(venv):
    return [name for name in venv.packages if name.startswith("llama")]


def test_the_forks_wheel_is_installed_and_then_left_alone(user, fork, venv):
    first = user.text(*FORK)
    assert first.status == 0
    assert f"0.3.48 for CUDA from the fork {REPOSITORY}" in " ".join(first.stdout.split())
    assert not (venv.site_packages / "llama_cpp/_engine_loader.py").exists()
    again = user("setup")
    assert (again.summary, again.json["changed"]) == ((0, "gpu", None), False)
    assert (len(fork.github.api_requests), fork.github.downloads) == (1, [file_name(NEW, PYTHON)])


@pytest.mark.slow
def test_upgrade_rollback_and_a_later_upload(user, fork, venv, built):
    assert user(*FORK, "--engine-version", "0.3.47").summary == (0, "gpu", None)
    assert user("setup", "--yes").json["changed"] is False
    assert user("setup", "--yes", "--upgrade").json["plan"]["engine_version"] == "0.3.48"
    assert user("setup", "--yes", "--upgrade").json["changed"] is False
    assert user("verify").summary == user("diagnose").summary == (0, "gpu", None)
    assert user("rollback", "--yes").status == 0
    assert engine(venv) == ["llama_cpp_python-0.3.47"]
    fork.publish("v0.3.48-cu126-linux-20260822", content=built("0.3.48") + b"\0")
    assert user("setup", "--yes", "--upgrade").json["changed"] is True
    fork.publish("v0.3.48-cu126-linux-20260823", content=built("0.3.48") + b"\0\0")
    assert user("setup", "--yes").json["changed"] is False
    assert user("setup", "--yes", "--upgrade").json["changed"] is True


@pytest.mark.slow
def test_a_working_install_of_pips_stays(user, fork, venv, built, by_pip):
    by_pip(built("0.3.47"))
    result = user("setup", "--yes")
    assert (result.summary, result.json["plan"]["source"]) == ((0, "gpu", None), "installed")
    assert (engine(venv), fork.github.downloads) == (["llama_cpp_python-0.3.47"], [])


@pytest.mark.slow
def test_an_install_that_fails_its_proof_is_replaced_only_with_consent(user, venv, built, by_pip):
    by_pip(built("0.3.47"), with_runtime=False)
    assert user("setup").cause == "confirmation-needed"
    result = user("setup", "--yes")
    assert (result.summary, result.json["changed"]) == ((0, "gpu", None), True)
    assert engine(venv) == ["llama_cpp_python-0.3.47"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "after"), [("0.3.47", "0.3.47"), ("0.3.40", "0.3.47"), ("0.3.60", "0.3.48")]
)
def test_diagnose_mends_a_fork_with_its_nearest_release(user, venv, built, by_pip, version, after):
    by_pip(built(version, cuda_arch=None))
    (command,) = user("diagnose").faults[0]["fix"]["commands"]
    assert command.endswith("--fork jamepeng")
    assert user("diagnose", "--fix", "--yes").summary == (0, "gpu", None)
    assert engine(venv) == [f"llama_cpp_python-{after}"]


@pytest.mark.slow
def test_diagnose_offers_no_setup_where_the_fork_has_no_wheel(doctor, fork, venv, built, by_pip):
    by_pip(built("0.3.47", cuda_arch=None))
    before = venv.snapshot()
    pascal = doctor.with_env(**fork.variables).with_nvidia("GeForce GTX 1080,6.1,8192")
    fix = pascal("diagnose", "--fix", "--yes").faults[0]["fix"]
    assert (fix["commands"], "no kernels for architecture 61" in fix["text"]) == ([], True)
    assert (venv.snapshot(), fork.github.api_requests) == (before, [])


@pytest.mark.slow
@pytest.mark.parametrize("had_the_fork", [False, True])
def test_nobody_is_moved_to_a_fork_unasked(user, fork, venv, cpu_wheel, tmp_path, had_the_fork):
    """The fork's wheel would work here, and the maintainers have none."""
    if had_the_fork:
        assert user(*FORK).status == 0
        venv.pip("uninstall", "--yes", "llama-cpp-python")
        fork.github.api_requests.clear()
        fork.github.downloads.clear()
    venv.add(cpu_wheel)
    for command in (("diagnose", "--fix", "--yes"), ("setup", "--yes", "--no-compile", "--upgrade")):
        assert user(*command).status == 1
    assert engine(venv) == ["llama_cpp_python-0.3.38"]
    assert not [path for path in fork.github.api_requests if REPOSITORY in path]
    assert fork.github.downloads == []


@pytest.mark.slow
def test_a_wheel_that_fails_inspection_or_its_digest_gives_way_to_the_next(user, fork, venv, built):
    fork.publish(NEW, content=built("0.3.48", cuda_arch=75))
    other = "v0.3.48-cu124-linux-20260821"
    fork.publish(other, content=built("0.3.48"))
    assert user("plan", "--fork", "jamepeng").status == 0
    fork.publish(other, content=b"changed since it was listed")
    result = user(*FORK)
    assert (result.status, result.json["verdict"], engine(venv)) == (0, "gpu", ["llama_cpp_python-0.3.47"])
    skipped = [found["message"] for found in result.json["findings"] if found["code"] == "prebuilt-skipped"]
    assert sorted("no kernels" in message for message in skipped) == [False, True]
    assert any("is not the published file" in message for message in skipped)


@pytest.mark.slow
def test_an_early_wheel_with_no_abi_tag_and_the_maintainers_metadata(user, fork, venv, built):
    name = f"llama_cpp_python-0.3.22+cu126.basic-{PYTHON}-linux_x86_64.whl"
    fork.repository.publish("v0.3.22-cu126-Basic-linux-20260118", {name: built("0.3.22", owner="abetlen")})
    assert user(*FORK, "--engine-version", "0.3.22").summary == (0, "gpu", None)
    planned = user("plan").json["plan"]
    assert (planned["fork"], planned["source"]) == (REPOSITORY, "installed")


@pytest.mark.slow
def test_offline_takes_the_cached_wheel(user, fork, venv):
    assert user(*FORK, "--offline").cause == "download-failed"
    assert user(*FORK, "--engine-version", "0.3.47").status == 0
    assert user("rollback", "--yes").status == 0
    assert user(*FORK, "--offline").summary == (0, "gpu", None)
    assert engine(venv) == ["llama_cpp_python-0.3.47"]
    assert (len(fork.github.api_requests), len(fork.github.downloads)) == (1, 1)
    assert user("cache", "clean", "--yes").status == 0
    assert not list((user.cwd.parent / "cache/downloads").glob("fork-*.json"))


@pytest.mark.slow
def test_at_the_rate_limit_a_wheel_from_the_table_is_taken_from_a_safe_place(user, fork, built, tmp_path):
    fork.github.remaining = 0
    assert user(*FORK).summary == (1, "failed", "download-unverifiable")  # no digest, and no HTTPS
    wheel = tmp_path / "mirror" / NEW / file_name(NEW, PYTHON)
    wheel.parent.mkdir(parents=True)
    wheel.write_bytes(built("0.3.48"))
    result = user.with_env(LLAMA_DOCTOR_ARCHIVE_MIRROR=tmp_path / "mirror")(*FORK)
    assert result.summary == (0, "gpu", None)
    assert {"fork-releases-unlisted", "digest-unavailable"} <= set(result.codes)


@pytest.mark.slow
def test_the_projects_range_and_pin(user, venv):
    requirements = user.cwd / "requirements.txt"
    requirements.write_text("llama-cpp-python<0.3.20\n")
    assert "--engine-version 0.3.48" in user(*FORK).faults[0]["fix"]["commands"][0]
    requirements.write_text("llama-cpp-python<0.3.48\n")
    result = user(*FORK, "--pin")
    assert (result.summary, result.json["plan"]["engine_version"]) == ((0, "gpu", "pin-incomplete"), "0.3.47")
    assert "setup --fork jamepeng" in result.faults[0]["fix"]["text"]
    venv.add(result.json["pin"]["wheel"])
    again = user("setup", "--yes")
    assert (again.status, again.json["changed"], again.json["plan"]["fork"]) == (0, False, REPOSITORY)


@pytest.mark.slow
def test_a_wheelhouse_of_the_fork_installs_and_then_stays(user, fork, venv, tmp_path):
    house = tmp_path / "house"
    assert user("build", "--fork", "jamepeng", "--out", house).status == 0
    first = user("setup", "--yes", "--wheelhouse", house)
    assert (first.summary, engine(venv)) == ((0, "gpu", None), ["llama_cpp_python-0.3.48"])
    again = user("setup", "--wheelhouse", house)
    assert (again.status, again.json["changed"]) == (0, False)
    assert len(fork.github.api_requests) == 1
