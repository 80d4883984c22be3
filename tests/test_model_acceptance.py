"""Whether an engine would load a model. tests/real/test_model_cures.py asks real engines."""

from dataclasses import replace

import pytest
from llama_doctor import facts
from llama_doctor.engine_facts import Engine, Fork
from llama_doctor.errors import DoctorError
from llama_doctor.models.needs import model_names
from llama_doctor.models.soundness import check_file
from llama_doctor.models.survey import run_fit
from llama_doctor.planning.model_releases import Name, releases_knowing
from llama_doctor.planning.release import newest_known

from .support import models
from .support.machines import machine, write_profile

SMALL = models.small_llama()
MIXTRAL_OF_2023 = models.small_mixture(as_in_2023=True)
SINCE_17 = replace(SMALL, architecture="mistral3")
UNHEARD_OF = replace(SMALL, architecture="llama9")

# Its answers are worded as those of release 0.3.38.
ENGINE = """
import ctypes, os
class Parameters(ctypes.Structure):
    _fields_ = [("devices", ctypes.c_void_p), ("progress_callback", ctypes.CFUNCTYPE(ctypes.c_bool))]
    _fields_ += [(name, ctypes.c_bool) for name in ("vocab_only", "no_alloc")]
llama_log_callback = llama_log_set = lambda *_: None
llama_model_default_params = Parameters
def llama_load_model_from_file(path, parameters):
    if parameters.no_alloc:
        os.write(2, os.environ["ANSWER"].encode())
        return not os.environ["ANSWER"]
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def with_release(version):
    packages = {facts.ENGINE: version}
    target = facts.Target("/env/python", "/env", "--python", "3.11", "x86_64", packages=packages)
    return machine(target=target)


def faults(path, version, engine=None, **options):
    described = with_release(version) if version else machine()
    result = run_fit(path, vram=[8 << 30], machine=described, installation=engine, **options)
    return [found for found in result.findings if found.severity != "info"]


@pytest.mark.parametrize(
    ("design", "version", "code", "severity", "release"),
    [
        (MIXTRAL_OF_2023, None, "model-legacy-ggml", "error", "0.3.1"),
        (MIXTRAL_OF_2023, "0.3.2", "model-legacy-ggml", "error", "0.3.1"),
        (
            SMALL.with_tensors({"output.weight": ((256, 512), 31)}),
            "0.3.3",
            "model-legacy-ggml",
            "error",
            "0.3.2",
        ),
        (SMALL.with_tensors({"output.weight": ((256, 512), 4)}), "0.3.3", "model-legacy-ggml", "error", None),
        (SINCE_17, "0.3.16", "model-newer-than-runtime", "error", newest_known()),
        (UNHEARD_OF, "0.3.16", "model-newer-than-runtime", "error", None),
        (UNHEARD_OF, "9.0.0", "model-newer-than-runtime", "warning", None),
        (UNHEARD_OF, None, "model-newer-than-runtime", "warning", None),
    ],
)
def test_too_old_and_too_new(path, design, version, code, severity, release):
    [found] = faults(models.write_gguf(path, design), version)
    assert (found.code, found.severity) == (code, severity)
    assert [command.split()[-1] for command in found.fix.commands] == list(filter(None, [release]))
    assert all("--python /env/python" in command for command in found.fix.commands if version)


@pytest.mark.parametrize(
    ("design", "version", "engine"),
    [
        (MIXTRAL_OF_2023, "0.3.1", None),
        (SINCE_17, "0.3.17", None),
        (SINCE_17, None, None),
        (SINCE_17, "0.3.16", Engine(fork=Fork("0.3.16", "JamePeng/llama-cpp-python"))),
        (SINCE_17, "0.3.16", Engine(override="LLAMA_CPP_LIB_PATH")),
        (replace(SMALL, extra={"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "x"}), "0.3.16", None),
    ],
)
def test_no_alarm_where_the_engine_may_load_it(path, design, version, engine):
    assert faults(models.write_gguf(path, design), version, engine) == []


def test_a_profile_gets_the_release_the_figures_and_what_was_not_checked(doctor, path, tmp_path):
    profile = write_profile(tmp_path / "profile.json", with_release("0.3.16"))
    result = doctor.text("fit", models.write_gguf(path, SINCE_17), "--machine", profile)
    report = " ".join(result.stdout.split())
    assert result.status == 1
    assert report.startswith("The installed release cannot load it.")
    assert "The first release that will do is 0.3.17." in report
    assert "shapes were not checked" in report
    assert "needs llama-cpp-python 0.3.17 or later" in doctor("fit", path, "--vram", "8G").json["unchecked"]


def test_diagnose_says_what_was_not_checked(installed, path):
    result = installed("diagnose", "--model", models.write_gguf(path, SMALL))
    assert (result.status, "model-unchecked" in result.codes) == (0, True)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("answer", "code", "unchecked"),
    [
        ("error loading model: check_tensor_dims: tensor '`x`' not found", "model-load-failed", False),
        (
            "error loading model: wrong number of tensors; expected 22, got 21",
            "model-newer-than-runtime",
            False,
        ),
        ("src/llama-vocab.cpp:2000: GGML_ASSERT(tokens == ids) failed", "model-load-failed", False),
        ("error loading model: make_cpu_buft_list: no CPU backend found", None, True),
        ("", None, False),
    ],
)
def test_the_engines_answer_about_the_tensors(doctor, venv, path, answer, code, unchecked):
    (venv.site_packages / "llama_cpp.py").write_text(ENGINE)
    (info := venv.site_packages / "llama_cpp_python-0.3.20.dist-info").mkdir()
    (info / "METADATA").write_text("Name: llama-cpp-python\nVersion: 0.3.20\n")
    # Its own answer counts for more than our table, which has no such architecture.
    result = doctor.with_env(ANSWER=answer)("fit", models.write_gguf(path, UNHEARD_OF), "--vram", "8G")
    assert (result.cause, bool(result.json["unchecked"])) == (code, unchecked)
    assert "`" not in result.stdout


@pytest.mark.parametrize(
    ("design", "words"),
    [
        (replace(SMALL, tensors={}, extra={"tokenizer.ggml.tokens": ["a"]}), "a vocabulary"),
        (replace(SMALL, architecture="controlvector"), "a control vector"),
        (replace(SMALL, extra={"general.type": "imatrix"}), "an importance matrix"),
        (models.Design("flux", {}, {"img_in.weight": ((64, 64), "F16")}, 0), "a diffusion model"),
        (models.Design("sdxl", {}, {"x" * 80: ((64, 64), "F16")}, 0), "a diffusion model"),
        (models.Design("next", {}, {"transformer_blocks.0.a": ((64, 64), "F16")}, 0), "a diffusion model"),
    ],
)
def test_a_gguf_file_that_is_no_model(path, design, words):
    [found] = check_file(models.write_gguf(path, design))
    assert (found.code, words in found.message) == ("model-load-failed", True)
    with pytest.raises(DoctorError, match=words):
        model_names(path)


def test_the_names_of_a_folders_model(path):
    bpe = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gemma4"}
    names = model_names(models.write_gguf(path, replace(SMALL, extra=bpe)).parent)
    assert Name("architecture", "llama") in names
    assert releases_knowing(names)[0] == "0.3.21"


def projector(kind, stated, tensors=()):
    return replace(models.projector(stated), extra={"clip.projector_type": kind}).with_tensors(dict(tensors))


@pytest.mark.parametrize(
    ("design", "version", "code"),
    [
        (projector("gemma3", 256), "0.3.16", None),
        (projector("gemma3", 2560), "0.3.16", "projector-mismatch"),
        # LLaVA states the width of CLIP's own output, and MiniCPM-V states 0.
        (projector("mlp", 768, {"mm.2.weight": ((256, 256), "F16")}), "0.3.16", None),
        (projector("mlp", 768, {"mm.2.weight": ((512, 512), "F16")}), "0.3.16", "projector-mismatch"),
        (projector("ldpv2", 768, {"mm.model.peg.0.bias": ((256,), "F32")}), "0.3.16", None),
        (projector("adapter", 0), "0.3.16", None),
        (projector("qwen3vl_merger", 256), "0.3.16", "model-newer-than-runtime"),
        (projector("qwen3vl_merger", 256), "0.3.17", None),
    ],
)
def test_a_projector_must_suit_the_model_and_the_release(path, design, version, code):
    mmproj = models.write_gguf(path.with_name("mmproj.gguf"), design)
    models.write_gguf(path, SMALL)
    for choice, severity in ((mmproj, "error"), (True, "warning")):
        found = [(each.code, each.severity) for each in faults(path, version, mmproj=choice)]
        assert found == ([(code, severity)] if code else [])
