"""--fork with a real engine: the maintainers' Vulkan build, under a fork's tags, names and metadata."""

import shutil
import sys

import pytest
from llama_doctor.sources.packing import pack_wheel

from ..support.environments import Environment
from ..support.fork_host import REPOSITORY, ForkHost, file_name, with_forks_metadata
from ..support.github_host import loopback_github
from ..support.machines import UBUNTU

pytestmark = pytest.mark.build


def test_a_forks_wheel_ends_on_the_gpu_with_no_compiler(lavapipe, python, tmp_path):
    """Our table has no Vulkan build of the fork, so this one is judged by inspection."""
    site_packages = Environment(python.parents[1]).site_packages
    files = {
        path.relative_to(site_packages).as_posix(): path
        for path in site_packages.glob("llama_cpp*/**/*")
        if path.is_file()
    }
    metadata = next(name for name in files if name.endswith("/METADATA"))
    headers = files[metadata].read_text("utf-8").partition("\n\n")[0].splitlines()
    files[metadata] = tmp_path / "METADATA"
    files[metadata].write_text("".join(f"{line}\n" for line in headers if "Homepage" not in line), "utf-8")
    content = with_forks_metadata(pack_wheel(files, "0.3.38", UBUNTU, tmp_path, compress=False))
    tag, own_python = "v0.3.38-Vulkan-linux-20260504", f"cp3{sys.version_info.minor}"
    venv = Environment.create(lavapipe.cwd / ".venv")
    (tmp_path / "bin").mkdir()
    assert not shutil.which("cc", path=tmp_path / "bin")
    with loopback_github() as github:
        fork = ForkHost(github)
        fork.publish(tag, content=content, pythons=(own_python,))
        fork.publish("v0.3.39-cu128-linux-20260519")
        fork.publish("v0.3.39-Vulkan-linux-20260519", pythons=())
        github.remaining = 1
        user = lavapipe.with_env(
            **fork.variables, PATH=tmp_path / "bin", LLAMA_DOCTOR_CACHE_DIR=tmp_path / "cache"
        )
        choices = ("--fork", "JamePeng", "--allow-software-gpu")
        assert user("plan", *choices).json["plan"]["backend"] == "vulkan"
        # That used up the rate limit, so the answer that was kept has to serve.
        result = user("setup", "--yes", "--upgrade", *choices)
        assert (result.status, result.json["verdict"], result.json["plan"]["fork"]) == (0, "gpu", REPOSITORY)
        assert "fork-releases-unlisted" in result.codes
        assert github.downloads == [file_name(tag, own_python)]
        again = user("setup", "--allow-software-gpu")
        assert (again.status, again.json["verdict"], again.json["changed"]) == (0, "gpu", False)
    assert "llama_cpp_python-0.3.38" in venv.packages
