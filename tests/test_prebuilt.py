"""Prebuilt wheels from an index on loopback, and the runtime libraries that go with them."""

import shutil

import pytest

from .support import packages

SETUP = ("setup", "--yes", "--engine-version", "0.3.38")


@pytest.fixture
def served(gpu_doctor, server):
    (server.folder / "cu124/llama-cpp-python").mkdir(parents=True)
    return gpu_doctor.with_env(LLAMA_DOCTOR_WHEEL_INDEX=server.url)


def publish(wheel, server):
    shutil.copy(wheel, server.folder / "cu124/llama-cpp-python")


def skipped_because(result):
    return next(each["message"] for each in result.json["findings"] if each["code"] == "prebuilt-skipped")


def test_a_suitable_wheel_is_taken_with_its_runtime(served, venv, server, cuda_wheel):
    publish(cuda_wheel, server)
    server.failures_left = 1
    result = served(*SETUP)
    assert (result.summary, result.json["plan"]["source"]) == ((0, "gpu", None), "prebuilt")
    libraries = sorted(path.name for path in (venv.site_packages / "llama_cpp/lib").iterdir())
    assert libraries == ["libcublas.so.12", "libcudart.so.12", "libllama.so"]
    assert served("plan").json["plan"]["source"] == "installed"
    assert served("plan", "--from-source").json["plan"]["source"] == "build"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("built", "reason"),
    [
        ({"cuda_arch": 75}, "no kernels for the GeForce RTX 4070"),
        ({"cuda_arch": None}, "no CUDA backend"),
        ({"cuda_arch": 89, "tag": "py3-none-win_amd64"}, "no wheel of 0.3.38 for this Python and platform"),
        ({"cuda_arch": 89, "version": "0.3.16"}, "no wheel of 0.3.38"),
    ],
)
def test_an_unsuitable_wheel_leads_on_to_the_source(served, venv, server, tmp_path, built, reason):
    publish(packages.engine_wheel(tmp_path / "made", **built), server)
    result = served(*SETUP)
    assert reason in skipped_because(result)
    # This index has no source archive, which shows that one was looked for.
    assert (result.json["plan"]["source"], result.cause, venv.packages) == ("build", "download-failed", [])


@pytest.mark.slow
def test_a_wheel_that_fails_its_proof_leads_on_to_the_source(served, venv, server, cuda_wheel):
    publish(cuda_wheel, server)
    result = served.with_env(STAND_IN_FAULT="SIGILL")(*SETUP)
    assert "illegal instruction" in skipped_because(result)
    assert result.json["plan"]["source"] == "build"


def test_the_users_own_options_rule_out_prebuilt_wheels(served, server):
    result = served.with_env(CMAKE_ARGS="-DGGML_CUDA_FA_ALL_QUANTS=ON")("plan", "--engine-version", "0.3.38")
    assert (result.json["plan"]["source"], server.requests) == ("build", [])


def test_a_named_wheel_with_another_hash_is_refused(served, venv, server, cuda_wheel):
    publish(cuda_wheel, server)
    url = f"{server.url}/cu124/llama-cpp-python/{cuda_wheel.name}#sha256={'0' * 64}"
    assert served("setup", "--yes", "--wheel", url).summary == (1, "failed", "hash-mismatch")


def torch_runtime(venv, tmp_path, **sources):
    libraries = packages.cuda_runtime(tmp_path / "torch", **sources)
    files = {f"nvidia/cuda_runtime/lib/{name}": path.read_bytes() for name, path in libraries.items()}
    venv.add(packages.write_wheel(tmp_path, "nvidia-cuda-runtime-cu12", "12.1.105", files))
    return venv.site_packages / "nvidia/cuda_runtime/lib/libcudart.so.12"


@pytest.mark.slow
def test_pytorchs_libraries_are_shared_and_outlive_their_wheel(gpu_doctor, venv, cuda_wheel, tmp_path):
    theirs = torch_runtime(venv, tmp_path)
    assert gpu_doctor("setup", "--yes", "--wheel", cuda_wheel).summary == (0, "gpu", None)
    assert (venv.site_packages / "llama_cpp/lib/libcudart.so.12").samefile(theirs)
    assert "nvidia_cuda_runtime_cu12-12.1.105" in venv.packages
    venv.pip("uninstall", "--yes", "nvidia-cuda-runtime-cu12")
    assert gpu_doctor("verify").summary == (0, "gpu", None)


@pytest.mark.slow
def test_pytorchs_libraries_are_not_shared_when_they_lack_a_function(gpu_doctor, venv, cuda_wheel, tmp_path):
    theirs = torch_runtime(venv, tmp_path, cudart_source="int cudaFree(void) { return 0; }")
    assert gpu_doctor("setup", "--yes", "--wheel", cuda_wheel).summary == (0, "gpu", "torch-runtime-differs")
    assert not (venv.site_packages / "llama_cpp/lib/libcudart.so.12").samefile(theirs)


@pytest.mark.slow
def test_without_a_card_the_architectures_asked_for_decide(doctor, gpu_doctor, venv, cuda_wheel):
    arguments = ("setup", "--yes", "--no-proof", "--wheel", cuda_wheel, "--cuda-arch")
    assert doctor(*arguments, "75").summary == (1, "failed", "cuda-arch-not-built")
    assert doctor(*arguments, "89").status == 0
    assert doctor("plan").cause == "replaces-gpu-build"


@pytest.mark.slow
@pytest.mark.usefixtures("served")
def test_the_maintainers_ptx_serves_a_card_that_has_no_cubin(doctor, venv, server, tmp_path):
    publish(packages.engine_wheel(tmp_path / "made", cuda_arch=90, flags=["-DCUDA_CODE=1"]), server)
    blackwell = doctor.with_env(LLAMA_DOCTOR_WHEEL_INDEX=server.url).with_nvidia("RTX 5090,12.0,32768")
    result = blackwell(*SETUP, "--no-compile")
    assert (result.status, result.json["verdict"]) == (0, "gpu")
