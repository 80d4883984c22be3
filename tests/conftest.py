import os
import platform
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings
from llama_doctor.cache import Cache
from llama_doctor.progress import Progress
from llama_doctor.sources.toolchains import provision
from llama_doctor.sources.workspace import Workspace

from .support import packages
from .support.archives import Mirror
from .support.cli import Doctor, plain_environment
from .support.environments import Environment
from .support.hosts import redirecting
from .support.server import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    """Marks every case but the first of a `slow_after_first` test as `slow`."""
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


@pytest.fixture(scope="session")
def compiler():
    if sys.platform != "linux" or platform.machine() != "x86_64" or not shutil.which("c++"):
        pytest.skip("the stand-ins for the engine and the driver need Linux on x86_64 with a compiler")


@pytest.fixture(scope="session")
def single_file(tmp_path_factory):
    """llama-doctor.pyz, with the .cmd beside it, in a folder whose name needs quotes."""
    out = tmp_path_factory.mktemp("single") / "one file"
    command = [sys.executable, "-m", "scripts.single_file", "--out", out]
    subprocess.run(command, cwd=os.path.dirname(os.path.dirname(__file__)), check=True)
    return out / "llama-doctor.pyz"


@pytest.fixture(scope="session")
def unshare():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("user namespaces are not available")


@pytest.fixture
def index(tmp_path):
    """The only packages that the command under test can see."""
    folder = tmp_path / "index"
    entry_point = {"tinydep-1.1.data/scripts/tinydep": "#!python\n"}
    packages.write_wheel(folder, "tinydep", "1.1", {"tinydep/__init__.py": ""} | entry_point, ["leafdep"])
    packages.write_wheel(folder, "leafdep", "2.0", {"leafdep.py": ""})
    return folder


@pytest.fixture
def doctor(tmp_path, index):
    """The command, with no network, no Vulkan driver, and a cache and working folder of its own."""
    (tmp_path / "project").mkdir()
    environment = {k: v for k, v in plain_environment().items() if not k.startswith(("PIP_", "UV_"))}
    return Doctor(tmp_path / "project", environment).with_env(
        LLAMA_DOCTOR_COMMAND="llama-doctor",
        LLAMA_DOCTOR_SEARCH="nearby",
        LLAMA_DOCTOR_CACHE_DIR=tmp_path / "cache",
        LLAMA_DOCTOR_WHEEL_INDEX=(tmp_path / "no-wheels").as_uri(),
        LLAMA_DOCTOR_ARCHIVE_TABLE=os.devnull,
        LLAMA_DOCTOR_ARCHIVE_MIRROR=tmp_path / "no-archives",
        LLAMA_DOCTOR_GITHUB_API=(tmp_path / "no-github").as_uri(),
        PIP_CONFIG_FILE="/dev/null",
        PIP_CACHE_DIR=tmp_path / "pip-cache",
        PIP_NO_INDEX="1",
        PIP_FIND_LINKS=index,
        VK_DRIVER_FILES=tmp_path / "no-driver.json",
        CCACHE_DISABLE="1",
    )


@pytest.fixture
def venv(doctor):
    return Environment.create(doctor.cwd / ".venv")


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served") as running:
        yield running


@pytest.fixture
def host(tmp_path):
    (tmp_path / "hosted").mkdir()
    with redirecting(tmp_path / "hosted") as running:
        yield running


@pytest.fixture
def mirror(host, tmp_path):
    """A mirror of llama.cpp's releases on that host, and a table that lists its CPU build."""
    empty = Mirror(host.folder, tmp_path / "releases.toml")
    empty.list_builds("ubuntu-x64")
    return empty


@pytest.fixture(scope="session")
def cpu_wheel(compiler, tmp_path_factory):
    return packages.engine_wheel(tmp_path_factory.mktemp("cpu"))


@pytest.fixture(scope="session")
def pips_wheel(compiler, tmp_path_factory):
    """An older release that, like pip's own build, also drops files outside its package."""
    strays = {"lib/libllama.so": "stray", "include/llama.h": "stray"}
    return packages.engine_wheel(tmp_path_factory.mktemp("old"), "0.3.16", extra=strays)


@pytest.fixture(scope="session")
def cuda_wheel(compiler, tmp_path_factory):
    return packages.engine_wheel(tmp_path_factory.mktemp("cuda"), cuda_arch=89)


@pytest.fixture
def gpu_doctor(doctor, index, cuda_wheel):
    """With a simulated card, and stand-ins for NVIDIA's runtime wheels on the index."""
    for name, version, library in (
        ("nvidia-cuda-runtime-cu12", "12.6.77", "libcudart.so.12"),
        ("nvidia-cublas-cu12", "12.6.4.1", "libcublas.so.12"),
    ):
        data = (cuda_wheel.parent / "cuda" / library).read_bytes()
        packages.write_wheel(index, name, version, {f"nvidia/{name}/lib/{library}": data})
    return doctor.with_nvidia(driver="560.35.03", cuda="12.6")


@pytest.fixture
def installed(gpu_doctor, venv, cuda_wheel):
    """The simulated card, and a working build for it in ./.venv."""
    venv.unpack(cuda_wheel)
    return gpu_doctor


@pytest.fixture
def build_tools(compiler, doctor, pytestconfig, tmp_path):
    """The real CMake, Ninja and scikit-build-core, fetched once and kept between runs."""
    shared = provision("build-tools", Workspace(Cache(pytestconfig.cache.mkdir("tools")), Progress()))
    Cache(tmp_path / "cache").writable("toolchains", "build-tools").symlink_to(shared.root)
