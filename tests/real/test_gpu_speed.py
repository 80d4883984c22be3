"""For someone with a real NVIDIA card: fit's arguments load, and tune and run gain.

The last tests take the same steps on lavapipe, so that they are known to work without a card.
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from ..support import models
from ..support.quiet import with_load

# Takes all but so many MiB of the first card, through the driver's own library.
HOLD = """
import ctypes, sys
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
device, context, block = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
free, total = ctypes.c_size_t(), ctypes.c_size_t()
assert cuda.cuInit(0) == cuda.cuDeviceGet(ctypes.byref(device), 0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
size = free.value - (int(sys.argv[1]) << 20)
assert size <= 0 or cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size)) == 0
print("held", flush=True)
sys.stdin.read()
"""
FILL_A_BATCH = """
import json, sys
from llama_cpp import Llama
llm = Llama(sys.argv[1], **json.loads(sys.argv[2]))
llm.eval([1] * int(sys.argv[3]))
llm("hi", max_tokens=4)
"""
# An application that knows nothing of llama-doctor. It writes its figures to the file that it is given.
LONG_REPLY = """
import json, pathlib, sys, time
from llama_cpp import Llama
model, length, result = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
llm = Llama(model, n_gpu_layers=-1, n_ctx=length + 192, verbose=False)
llm("Hello", max_tokens=8, temperature=0)  # The driver compiles its kernels.
start = time.perf_counter()
reply = llm("Once", max_tokens=length, temperature=0)
seconds, tokens = time.perf_counter() - start, reply["usage"]["completion_tokens"]
result.write_text(json.dumps([tokens, reply["choices"][0]["text"], tokens / seconds]))
"""


@pytest.fixture
def card(doctor, shared_venv):
    """The command, with the CUDA engine in the active environment and the first card alone."""
    doctor = doctor.with_env(
        LLAMA_DOCTOR_WHEEL_INDEX=None, CUDA_VISIBLE_DEVICES=0, VIRTUAL_ENV=shared_venv.prefix
    )
    if not doctor("detect").json["machine"]["nvidia"]["cards"]:
        pytest.skip("this machine has no NVIDIA card")
    assert doctor("setup", "--yes", "--require-gpu", "--backend", "cuda").status == 0
    return doctor


@pytest.fixture
def mistral(tmp_path):
    return models.write_gguf(tmp_path / "model.gguf", models.mistral_7b(), loadable=True)


@contextmanager
def only_free(mib, environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, str(mib)], env=environment, text=True, **pipes
    ) as holder:
        assert holder.stdout.readline() == "held\n"
        yield


def fitted_and_loaded(doctor, python, model, *flags, tokens=600):
    fit = doctor("fit", model, "--python", python, *flags).json["fit"]
    application = doctor.as_application(python, FILL_A_BATCH)
    assert application.text(model, json.dumps(fit["llama_kwargs"]), tokens).status == 0
    return fit


def gain_in_generation(doctor, python, model, *flags):
    own_cache = doctor.with_env(LLAMA_DOCTOR_CACHE_DIR=doctor.cwd / "cache")
    tuning = own_cache("tune", model, "--python", python, *flags).json["tuning"]
    return tuning["best"]["generation_tokens_per_s"] / tuning["baseline"]["generation_tokens_per_s"]


def write_talker(path, design):
    """With weights of zero, a greedy reply repeats the first token. Here that is a word, so it never ends."""
    keys = models.tokenizer(design.vocabulary)
    keys["tokenizer.ggml.tokens"][0], keys["tokenizer.ggml.token_type"][0] = "▁word", 1
    return models.write_gguf(path, replace(design, extra=keys))


def gain_of_run(doctor, python, model, length, *flags):
    """The tokens per second of one long reply under run, divided by those of the same application alone."""
    application = (python, "-c", LONG_REPLY, model, str(length))
    subprocess.run([*application, "plain.json"], cwd=doctor.cwd, env=doctor.environment, check=True)
    no_tunings = doctor.with_env(LLAMA_DOCTOR_CACHE_DIR=doctor.cwd / "cache")
    assert no_tunings.text("run", *flags, "--", *application, "run.json").status == 0
    plain, run = (json.loads((doctor.cwd / name).read_text()) for name in ("plain.json", "run.json"))
    assert plain[:2] == run[:2] == [length, " word" * length]
    return run[2] / plain[2]


@pytest.mark.gpu
@pytest.mark.parametrize("margin", [(), ("--margin", "256M")], ids=["default", "256M"])
@pytest.mark.parametrize("free_mib", [7800, 5800, 3800])
def test_fit_s_arguments_load_beside_another_process(card, shared_venv, mistral, free_mib, margin):
    with only_free(free_mib, card.environment):
        assert fitted_and_loaded(card, shared_venv.python, mistral, *margin)["n_gpu_layers"] > 0


@pytest.mark.gpu
def test_tune_beats_the_defaults_generation(card, shared_venv, mistral):
    # Flash attention gains more after a longer prompt, and this budget has time for 4,096 tokens.
    # An H100 gains 8% there, and two processes with the same settings differ by up to 3%.
    assert gain_in_generation(card, shared_venv.python, mistral, "--ctx", 8192, "--budget", 120) >= 1.05


@pytest.mark.gpu
def test_run_is_half_as_fast_again_for_a_long_reply(card, shared_venv, tmp_path):
    # The plain binding adds about 7 ms to a token of this reply, so a card that needs over 14 gains less.
    model = write_talker(tmp_path / "talker.gguf", models.mistral_7b())
    assert gain_of_run(card, shared_venv.python, model, 8000) >= 1.5


@pytest.mark.long
def test_a_long_reply_under_run_with_a_small_model(lavapipe, python, tmp_path):
    model = write_talker(tmp_path / "talker.gguf", models.small_llama())
    doctor = lavapipe.with_env(GGML_VK_VISIBLE_DEVICES=0)
    assert gain_of_run(doctor, python, model, 64, "--allow-software-gpu") > 0


@pytest.mark.long
def test_the_same_steps_with_a_small_model_of_zeros(lavapipe, python, tmp_path):
    model = models.write_gguf(tmp_path / "model.gguf", models.small_llama(), loadable=True)
    doctor, flags = lavapipe.with_env(GGML_VK_VISIBLE_DEVICES=0), ("--allow-software-gpu", "--ctx", 1024)
    assert fitted_and_loaded(doctor, python, model, *flags, tokens=16)["n_gpu_layers"] == 3
    assert gain_in_generation(with_load(doctor), python, model, *flags) > 0
