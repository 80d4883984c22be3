"""Real libraries that we did not build, and real release archives, with no compiler."""

import gzip
import shutil
import subprocess
import tarfile

import pytest
from llama_doctor.cache import Cache
from llama_doctor.evidence.proof.tiny_model import write_tiny_model

from ..support import archives, release_build
from ..support.environments import Environment
from ..support.github_host import loopback_github

SETUP = ("setup", "--yes", "--no-compile")
ON_LAVAPIPE = ("--allow-software-gpu", "--require-gpu")


@pytest.fixture(scope="session")
def npm_libraries(program, pytestconfig):
    """node-llama-cpp's builds of llama.cpp. Their backends are plugins, and they have no libmtmd."""

    def packed(package):
        folder = pytestconfig.cache.mkdir(package)
        if not (folder / "libraries.tar").exists():
            subprocess.run([program("npm"), "pack", f"@node-llama-cpp/{package}"], cwd=folder, check=True)
            shutil.unpack_archive(next(folder.glob("*.tgz")), folder)
            (libraries,) = {path.parent for path in folder.rglob("libllama.*.so")}
            for stem in ("libllama", "libggml"):
                (libraries / f"{stem}.so").symlink_to(next(libraries.glob(f"{stem}.*.so")).name)
            with tarfile.open(folder / "libraries.tar", "w") as tar:
                tar.add(libraries, "llama")
        return folder / "libraries.tar"

    return packed


@pytest.fixture
def no_compiler(lavapipe, tmp_path):
    (tmp_path / "empty").mkdir()
    return lavapipe.with_env(PATH=tmp_path / "empty")


@pytest.mark.build
def test_third_party_libraries_suit_one_release_and_not_another(no_compiler, venv, npm_libraries):
    given = (*SETUP, *ON_LAVAPIPE, "--libraries", npm_libraries("linux-x64-vulkan@3.19.0"))
    assert no_compiler(*given, "--engine-version", "0.3.32").summary == (0, "gpu", "mtmd-missing")
    before = venv.snapshot()
    assert no_compiler(*given, "--engine-version", "0.3.38").summary == (
        1,
        "failed",
        "binding-library-mismatch",
    )
    assert venv.snapshot() == before
    importing = [venv.python, "-c", "import llama_cpp"]
    assert subprocess.run(importing, capture_output=True, text=True, check=True).stdout == ""
    (venv.site_packages / "llama_cpp/lib/libggml-vulkan.so").write_text("damaged")
    assert "libggml-vulkan.so" in subprocess.run(importing, capture_output=True, text=True).stderr


@pytest.mark.build
def test_a_release_that_no_table_has_is_found_on_its_host(no_compiler, venv, npm_libraries):
    # These libraries are five commits later than the binding's own, and suit it.
    packed = gzip.compress(npm_libraries("linux-x64-vulkan@3.19.0").read_bytes(), compresslevel=1)
    name = "llama-b9837-bin-ubuntu-vulkan-x64.tar.gz"
    with loopback_github() as github:
        github.llama_cpp_build("b9837", "b3fed31b99f9bd37725833674252bccb429bb183", {name: packed})
        doctor = no_compiler.with_env(**github.as_llama_cpps_host())
        result = doctor("setup", "--yes", *ON_LAVAPIPE, "--engine-version", "0.3.32")
    Cache.default().path("downloads", "archives-0.3.32.json").unlink()
    assert (result.summary, result.json["plan"]["source"]) == ((0, "gpu", "mtmd-missing"), "prebuilt")
    assert (len(github.api_requests), github.downloads) == (2, [name])


@pytest.mark.long
@pytest.mark.parametrize("version", ["3.8", "3.15"])
def test_the_oldest_and_the_newest_python(doctor, fetch, npm_libraries, version):
    python = fetch(f"python-{version}", conda=(f"python={version}",)) / "bin/python"
    environment = Environment.create(doctor.cwd / ".venv", python)
    libraries = ("--libraries", npm_libraries("linux-x64-vulkan@3.19.0"), "--engine-version", "0.3.32")
    assert doctor(*SETUP, "--backend", "cpu", *libraries).summary == (0, "cpu", "mtmd-missing")
    assert (doctor("rollback").status, environment.packages) == (0, [])


@pytest.mark.build
def test_a_layout_with_which_a_generation_passes_is_refused(no_compiler, venv, npm_libraries):
    result = no_compiler(
        *SETUP, "--libraries", npm_libraries("linux-x64@3.22.3"), "--engine-version", "0.3.36"
    )
    assert (result.cause, venv.packages) == ("binding-library-mismatch", [])
    assert (
        "llama_context_params is 168 bytes in the library and 160 in the binding"
        in result.faults[0]["evidence"]
    )


@pytest.fixture
def mirrored(mirror, host):
    """The variables that lead to the Vulkan archive, on a host that redirects to a second one."""
    folder = mirror.folder / release_build.TAG
    folder.mkdir()
    archive = release_build.release_archives() / release_build.VULKAN_ARCHIVE
    (folder / archive.name).symlink_to(archive)
    (folder / f"{archive.name}.sha256").write_text(archives.sha256(archive))
    return {"LLAMA_DOCTOR_ARCHIVE_MIRROR": host.url, "LLAMA_DOCTOR_ARCHIVE_TABLE": None}


@pytest.mark.long
@pytest.mark.parametrize("options", [["--no-compile"], []])
def test_vulkan_is_installed_when_no_cuda_engine_can_be_had(lavapipe, mirrored, venv, options):
    # With this flag, a compile stops at its first file.
    card = lavapipe.with_env(**mirrored, CXXFLAGS="--no-such-flag").with_nvidia()
    result = card("setup", "--yes", *options, *ON_LAVAPIPE, "--engine-version", release_build.RELEASE)
    assert (result.status, result.json["verdict"], result.json["plan"]["backend"]) == (0, "gpu", "vulkan")
    # The card is simulated, so the layers are on the software device.
    assert [found["code"] for found in result.faults] == ["gpu-idle", "vulkan-fallback"]


@pytest.mark.long
def test_the_automatic_route_gives_one_install_for_vulkan_and_an_old_cpu(
    no_compiler, mirrored, venv, program, tmp_path
):
    options = (*ON_LAVAPIPE, "--engine-version", release_build.RELEASE)
    result = no_compiler.with_env(**mirrored)("setup", "--yes", *options)
    assert (result.summary, result.json["plan"]["source"]) == ((0, "gpu", None), "prebuilt")
    assert "libraries-origin" in result.codes
    old_python = tmp_path / "python"
    old_python.write_text(f'#!/bin/sh\nexec {program("qemu-x86_64")} -cpu Nehalem {venv.python} "$@"\n')
    old_python.chmod(0o755)
    script = (
        "import llama_cpp, sys; model = llama_cpp.Llama(sys.argv[1], verbose=False)\n"
        "print(model('a', max_tokens=4)['usage']['completion_tokens'], llama_cpp.llama_print_system_info())"
    )
    model = write_tiny_model(tmp_path / "tiny.gguf")
    environment = no_compiler.with_env(VK_DRIVER_FILES=tmp_path / "none.json").environment
    output = subprocess.check_output([old_python, "-c", script, model], env=environment, text=True)
    assert output.startswith("4 ")
    assert "AVX" not in output


@pytest.mark.long
def test_an_archive_gets_openmp_where_the_system_has_none(doctor, venv, unshare):
    archive = release_build.release_archives() / release_build.CPU_ARCHIVE
    slim = archives.without_openmp(doctor)
    choices = ("--backend", "cpu", "--libraries", archive, "--engine-version", release_build.RELEASE)
    assert slim(*SETUP, *choices).summary == (0, "cpu", None)
    assert (venv.site_packages / "llama_cpp/lib/libgomp.so.1").is_file()


@pytest.mark.long
def test_watch_names_the_variable_that_a_software_device_needs(no_compiler, mirrored, venv, tmp_path):
    no_compiler.with_env(**mirrored)(*SETUP, *ON_LAVAPIPE, "--engine-version", release_build.RELEASE)
    load = "import llama_cpp, sys; model = llama_cpp.Llama(sys.argv[1], n_gpu_layers=-1, verbose=False)"
    watch = ("watch", "--allow-software-gpu", "--", venv.python, "-c")
    model = write_tiny_model(tmp_path / "tiny.gguf")
    idle = no_compiler.text(*watch, f"{load}; import time; time.sleep(10)", model)
    assert "cpu-only-build" not in idle.stdout + idle.stderr
    working = no_compiler.text(*watch, f"{load}; model('a', max_tokens=2)", model)
    assert "GGML_VK_VISIBLE_DEVICES=0" in working.stdout + working.stderr
