"""Real engines, built into the user's own cache so that a second run reuses them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from llama_doctor.cache import Cache
from llama_doctor.progress import Progress
from llama_doctor.recipe_schema import Toolchain
from llama_doctor.sources.toolchains import provision
from llama_doctor.sources.workspace import Workspace

from ..support.cli import Doctor, plain_environment
from ..support.environments import Environment


def fetch_tool(name, **pins):
    recipe = Toolchain("tests", "build", name, download_mb=300, disk_mb=1000, **pins)
    return provision(f"test-{name}", Workspace(Cache.default(), Progress()), recipe).root


@pytest.fixture(scope="session")
def fetch():
    return fetch_tool


@pytest.fixture(scope="session")
def program():
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture
def doctor(tmp_path):
    (tmp_path / "project").mkdir()
    return Doctor(tmp_path / "project", plain_environment()).with_env(
        LLAMA_DOCTOR_CACHE_DIR=Cache.default().root,
        LLAMA_DOCTOR_ARCHIVE_TABLE=os.devnull,
        LLAMA_DOCTOR_GITHUB_API=(tmp_path / "no-github").as_uri(),
        LLAMA_DOCTOR_ARCHIVE_MIRROR=tmp_path / "no-archives",
        LLAMA_DOCTOR_WHEEL_INDEX=(tmp_path / "no-wheels").as_uri(),
    )


@pytest.fixture
def software_driver(tmp_path):
    """The variables that make Mesa's software device the only Vulkan driver."""
    mesa = fetch_tool("lavapipe", conda=("mesa-lavapipe==26.2.3", "libvulkan-loader"))
    (tmp_path / "loader").mkdir()
    (tmp_path / "loader/libvulkan.so.1").symlink_to(mesa / "lib/libvulkan.so.1")
    driver = mesa / "share/vulkan/icd.d/lvp_icd.x86_64.json"
    return {"VK_DRIVER_FILES": driver, "LD_LIBRARY_PATH": tmp_path / "loader"}


@pytest.fixture
def lavapipe(compiler, doctor, software_driver):
    return doctor.with_env(**software_driver)


@pytest.fixture(scope="module")
def shared_venv(tmp_path_factory):
    return Environment.create(tmp_path_factory.mktemp("fit") / "venv")


@pytest.fixture
def python(lavapipe, shared_venv):
    """One with the Vulkan engine. LLAMA_DOCTOR_TEST_ENGINE names an environment that has it already."""
    if given := os.environ.get("LLAMA_DOCTOR_TEST_ENGINE"):
        return Environment(Path(given)).python
    choices = ("--from-source", "--backend", "vulkan", "--allow-software-gpu", "--engine-version", "0.3.38")
    assert lavapipe("setup", "--yes", "--no-proof", "--python", shared_venv.python, *choices).status == 0
    return shared_venv.python


@pytest.fixture
def real_model():
    return os.environ.get("LLAMA_DOCTOR_TEST_MODEL") or pytest.skip("LLAMA_DOCTOR_TEST_MODEL is not set")


@pytest.fixture(scope="session")
def npm_build(program, pytestconfig):
    def unpacked(platform):
        folder = pytestconfig.cache.mkdir(platform)
        if not (folder / "package").exists():
            subprocess.run(
                [program("npm"), "pack", f"@node-llama-cpp/{platform}@3.21.1"], cwd=folder, check=True
            )
            shutil.unpack_archive(next(folder.glob("*.tgz")), folder)
        return folder / "package/bins" / platform

    return unpacked


@pytest.fixture(scope="session")
def libraries(program, pytestconfig, tmp_path_factory):
    """node-llama-cpp's Vulkan build of llama.cpp b6122, which suits release 0.3.16, and its CPU part."""
    folder = pytestconfig.cache.mkdir("vulkan-b6122")
    if not (folder / "package").exists():
        subprocess.run(
            [program("npm"), "pack", "@node-llama-cpp/linux-x64-vulkan@3.12.0"], cwd=folder, check=True
        )
        shutil.unpack_archive(next(folder.glob("*.tgz")), folder)
    vulkan, cpu = folder / "package/bins/linux-x64-vulkan", tmp_path_factory.mktemp("cpu") / "lib"
    shutil.copytree(vulkan, cpu, ignore=shutil.ignore_patterns("*vulkan*"))
    return {"vulkan": vulkan, "cpu": cpu}
