"""Engines that are not ours: forks of the binding, and builds with backends that llama-doctor lacks."""

import json
import zipfile

import pytest

from .support import packages

HOMEPAGE = "Project-URL: Homepage, https://github.com/{}/llama-cpp-python\n"


def install(venv, folder, version, owner="abetlen"):
    venv.unpack(packages.engine_wheel(folder, version))
    module = venv.site_packages / "llama_cpp/__init__.py"  # a real one states its version without the label
    module.write_text(module.read_text().replace(version, version.partition("+")[0]))
    metadata = next(venv.site_packages.glob("llama_cpp_python-*.dist-info"))
    with (metadata / "METADATA").open("a") as stream:
        stream.write(HOMEPAGE.format(owner))
    return metadata


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("version", "owner"), [("0.3.36+cu130", "abetlen"), ("0.3.36", "SomeoneElse")])
def test_an_unknown_fork_is_diagnosed_and_kept(gpu_doctor, venv, tmp_path, version, owner):
    install(venv, tmp_path / "fork", version, owner)
    before = venv.snapshot()
    diagnosis = gpu_doctor("diagnose", "--fix", "--yes")
    assert diagnosis.summary == (1, "cpu", "cpu-only-build")
    assert "fork-installed" in diagnosis.codes
    fix = diagnosis.faults[0]["fix"]
    assert ("github.com/SomeoneElse/llama-cpp-python/releases" in fix["text"]) == (owner == "SomeoneElse")
    assert fix["commands"] == []
    assert not any("As a result" in line for line in diagnosis.faults[0]["evidence"])
    assert gpu_doctor("setup", "--yes").summary == (1, "failed", "fork-installed")
    assert venv.snapshot() == before


def test_a_fork_with_the_maintainers_metadata_is_known_by_its_address(doctor, venv, compiler, tmp_path):
    metadata = install(venv, tmp_path / "fork", "0.3.18")
    url = "https://github.com/JamePeng/llama-cpp-python/releases/download/v0.3.18/llama_cpp_python-0.3.18.whl"
    (metadata / "direct_url.json").write_text(json.dumps({"url": url, "archive_info": {}}))
    assert doctor("plan").json["plan"]["fork"] == "JamePeng/llama-cpp-python"
    assert doctor("plan", "--from-source").cause == "fork-installed"


@pytest.mark.parametrize("version", ["0.3.36", "0.3.36+doctor.cuda"])
def test_the_maintainers_package_and_a_pinned_build_are_no_forks(doctor, venv, compiler, tmp_path, version):
    install(venv, tmp_path / "ours", version)
    assert "fork-installed" not in doctor("diagnose").codes


def test_replacing_a_fork_does_not_ask_the_index_for_its_version(doctor, venv, compiler, tmp_path):
    install(venv, tmp_path / "fork", "0.3.98+cu131", "JamePeng")
    result = doctor("plan", "--replace-fork")
    assert result.status == 0
    assert result.json["plan"]["engine_version"] != "0.3.98"


def test_the_proof_speaks_a_forks_dialect(gpu_doctor, venv, cuda_wheel):
    """JamePeng's has no llama_log_callback, and has no backend until Llama's module loads them."""
    venv.unpack(cuda_wheel)
    package = venv.site_packages / "llama_cpp"
    for module in package.glob("*.py"):
        module.write_text(module.read_text().replace("llama_log_callback", "ggml_log_callback"))
    with (package / "llama.py").open("a") as stream:
        stream.write("\ndef ggml_backend_load_all_from_path(path):\n    open(path + b'/loaded', 'w')\n")
    assert gpu_doctor("diagnose").summary == (0, "gpu", None)
    assert (package / "lib/loaded").exists()


@pytest.mark.slow
def test_a_forks_wheel_is_proven_and_installed(gpu_doctor, venv, tmp_path):
    install(venv, tmp_path / "old", "0.3.36+cu130")
    wheel = packages.engine_wheel(tmp_path / "new", "0.3.48+cu126", cuda_arch=89)
    assert gpu_doctor("setup", "--yes", "--wheel", wheel).summary == (0, "gpu", None)
    assert "llama_cpp_python-0.3.48+cu126" in venv.packages
    assert gpu_doctor("setup", "--yes").cause == "fork-installed"
    assert "flash_attn" not in gpu_doctor.text("setup", "--yes", "--wheel", wheel).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "symbol", "backend"),
    [
        ("libggml-opencl.so", "ggml_backend_init", "opencl"),
        ("libggml.so", "ggml_backend_opencl_reg", "opencl"),
        ("libggml-musa.so.0", "ggml_backend_cuda_init", "musa"),
        ("libggml-future.so", "ggml_backend_init", "future"),
    ],
)
def test_an_unknown_backend_is_not_called_none(gpu_doctor, venv, cpu_wheel, tmp_path, file, symbol, backend):
    with zipfile.ZipFile(cpu_wheel) as archive:
        archive.extractall(venv.site_packages)
    libraries = venv.site_packages / "llama_cpp/lib"
    packages.shared_library(libraries / file, f"int {symbol}(void) {{ return 0; }}")
    packages.shared_library(libraries / "libggml-blas.so", "int ggml_backend_init(void) { return 0; }")
    assert gpu_doctor("inspect", libraries).json["binary"]["backends"] == ["cpu", backend]
    result = gpu_doctor("diagnose")
    assert result.summary == (1, "cpu", "gpu-not-used")
    assert "backend-unknown" in result.codes
    assert "no GPU backend" not in result.stdout
