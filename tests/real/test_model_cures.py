"""A script fails on a model with a real engine, the printed fix is carried out, and the script succeeds."""

import hashlib
import json
import os
import shlex
import subprocess
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from llama_doctor.cache import Cache
from llama_doctor.models.gguf_model import read_model
from llama_doctor.models.needs import names_in
from llama_doctor.planning.model_releases import unknown_names
from llama_doctor.progress import Progress
from llama_doctor.sources.source_archive import fetch_source
from llama_doctor.sources.workspace import Workspace

from ..support import models

pytestmark = pytest.mark.long
SCRIPT = (
    "import llama_cpp; llama_cpp.Llama('model.gguf', n_ctx=64, n_threads=1, n_threads_batch=1).eval([1, 5])"
)
VISION_SCRIPT = """
from llama_cpp import Llama, mtmd_cpp
llama = Llama('model.gguf', n_ctx=64)
parameters = mtmd_cpp.mtmd_context_params_default()
parameters.use_gpu = parameters.warmup = False
assert mtmd_cpp.mtmd_init_from_file(b'mmproj.gguf', llama.model, parameters)
"""
DENSE = models.small_dense()


@pytest.fixture
def path(doctor):
    return doctor.cwd / "model.gguf"


@pytest.fixture
def release_16(doctor, venv):
    choices = ("--from-source", "--backend", "cpu", "--engine-version", "0.3.16")
    assert doctor("setup", "--yes", "--python", venv.python, *choices).status == 0
    return venv.python


def run_script(doctor, python, script=SCRIPT):
    command = [python, "-c", script]
    return subprocess.run(command, cwd=doctor.cwd, env=doctor.environment, capture_output=True, text=True)


def cause(doctor, python, model="model.gguf"):
    """The one error, on which fit and diagnose must agree."""
    errors = []
    for command in (("fit", model), ("diagnose", "--model", model)):
        result = doctor(*command, "--python", python)
        assert result.status != 0
        errors += [found for found in result.faults if found["severity"] == "error"]
    from_fit, from_diagnose = errors
    assert from_fit == from_diagnose
    return from_fit


def assert_cured(doctor, python):
    assert run_script(doctor, python).returncode == 0
    assert doctor("fit", "model.gguf", "--python", python).status == 0


@pytest.mark.parametrize("engine", ["python", "release_16"])
def test_a_mixtral_of_2023(request, doctor, path, engine):
    python = request.getfixturevalue(engine)
    models.with_random_weights(path, models.small_mixture(as_in_2023=True))
    assert "ffn_down_exps" in run_script(doctor, python).stderr
    found = cause(doctor, python)
    assert found["code"] == "model-legacy-ggml"
    assert found["fix"]["text"].startswith("Download a newer conversion")
    assert found["fix"]["commands"][0].endswith(f"setup --python {python} --engine-version 0.3.1")
    models.write_small_mixture(path)
    assert_cured(doctor, python)


@pytest.mark.parametrize("engine", ["python", "release_16"])
def test_an_architecture_that_no_release_has(request, doctor, path, engine):
    python = request.getfixturevalue(engine)
    models.with_random_weights(path, models.small_dense("llama9"))
    assert "unknown model architecture" in run_script(doctor, python).stderr
    found = cause(doctor, python)
    assert (found["code"], found["fix"]["commands"]) == ("model-newer-than-runtime", [])
    assert "No release loads it yet" in found["fix"]["text"]


@pytest.mark.parametrize("by_fix_flag", [False, True])
def test_a_model_that_a_later_release_loads(doctor, release_16, path, by_fix_flag):
    models.with_random_weights(path, models.small_dense("mistral3"))
    assert "unknown model architecture" in run_script(doctor, release_16).stderr
    found = cause(doctor, release_16)
    assert found["code"] == "model-newer-than-runtime"
    assert "The first release that will do is 0.3.17" in found["fix"]["text"]
    [command] = found["fix"]["commands"]
    words = shlex.split(command[command.index(" setup ") :])
    if by_fix_flag:
        words = ["diagnose", "--model", path, "--python", release_16, "--fix"]
    assert doctor(*words, "--yes").status == 0
    assert_cured(doctor, release_16)


@pytest.mark.parametrize(
    ("design", "code", "words"),
    [
        (replace(DENSE, tensors=dict(list(DENSE.tensors.items())[:-1])), "model-load-failed", "not found"),
        (DENSE.with_tensors({"blk.0.attn_q.weight": ((256, 64), "F16")}), "model-load-failed", "wrong shape"),
        (DENSE.with_keys(attention__layer_norm_rms_epsilon=None), "model-load-failed", "key not found"),
        (DENSE.with_tensors({"blk.0.new.weight": ((256,), "F32")}), "model-newer-than-runtime", "number of"),
        (DENSE.with_tensors({"v.blk.0.ln1.weight": ((256,), "F32")}), "model-load-failed", "number of"),
    ],
)
def test_tensors_that_the_engine_refuses(doctor, python, path, design, code, words):
    models.with_random_weights(path, design)
    assert words in run_script(doctor, python).stderr
    found = cause(doctor, python)
    assert (found["code"], words in found["evidence"][0], found["fix"]["commands"]) == (code, True, [])
    models.with_random_weights(path, DENSE)
    assert_cured(doctor, python)


def test_another_models_projector(doctor, python, path):
    models.with_random_weights(path, DENSE)
    projector = models.with_random_weights(path.with_name("mmproj.gguf"), models.small_projector(512))
    assert "mismatch between text model" in run_script(doctor, python, VISION_SCRIPT).stderr
    fit = ("fit", path, "--mmproj", projector, "--python", python)
    assert doctor(*fit).summary == (1, None, "projector-mismatch")
    assert "projector-mismatch" in doctor("diagnose", "--model", path, "--python", python).codes
    models.with_random_weights(projector, models.small_projector(256))
    assert run_script(doctor, python, VISION_SCRIPT).returncode == 0
    assert doctor(*fit).summary == (0, None, None)


@pytest.mark.parametrize("design", models.REAL_SHAPES)
def test_healthy_models_pass_with_their_tensors_checked(doctor, python, path, design):
    result = doctor(
        "fit", models.write_gguf(path, design(), loadable=True), "--python", python, "--vram", "1T"
    )
    assert (result.status, result.json["unchecked"]) == (0, None)


def test_the_source_archives_vocabularies_are_known_and_are_no_models(doctor, python, tmp_path):
    archive = fetch_source("0.3.38", Workspace(Cache.default(), Progress()))
    (folder := tmp_path / "vocabularies").mkdir()
    with tarfile.open(archive.path, "r|gz") as tar:
        for member in tar:
            if "/ggml-vocab-" in member.name and member.name.endswith(".gguf"):
                (folder / os.path.basename(member.name)).write_bytes(tar.extractfile(member).read())
    assert [unknown_names(names_in(read_model(each)), "0.3.38") for each in folder.iterdir()] == [
        [] for _ in folder.iterdir()
    ]
    rows = doctor("fit", folder, "--python", python).json["models"]
    assert len(rows) > 10
    assert all("is a vocabulary without tensors" in row["findings"][0]["message"] for row in rows)


class Hub(BaseHTTPRequestHandler):
    """As much of Hugging Face's API as its client needs to download `server.files`."""

    COMMIT = "c" * 40

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files = self.server.files
        if "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            body = json.dumps(tree).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/Tiny-GGUF", "sha": self.COMMIT, "siblings": siblings}).encode()
        else:
            body = files[self.path.rpartition("/")[2]]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.end_headers()
        return body


@pytest.fixture
def hub(path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    model = models.with_random_weights(path, DENSE).read_bytes()
    server.files = {"tiny-q4_k_m.gguf": model, "tiny.F16.gguf": model, "tiny-BF16.gguf": b"not asked for"}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["org/Tiny-GGUF", "hf.co/org/Tiny-GGUF:f16", "org/Tiny-GGUF/tiny.F16.gguf"])
def test_a_model_that_is_not_on_the_disk(doctor, python, venv, hub, tmp_path, name):
    venv.pip("install", "huggingface_hub")
    unset = dict.fromkeys(variable for variable in doctor.environment if variable.startswith("HF_"))
    local = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": tmp_path / "hub", "HF_HOME": tmp_path / "hf"}
    quiet = {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_DISABLE_UPDATE_CHECK": 1}
    doctor = doctor.with_env(**unset | local | quiet, PATH=f"{venv.python.parent}:{os.environ['PATH']}")
    application = doctor.as_application(python, f"import llama_doctor; llama_doctor.load({name!r}).eval([1])")
    with application.start() as failing:
        assert "is no file here" in failing.communicate()[1]
    found = cause(doctor, python, name)
    assert found["code"] == "model-path-wrong"
    [command] = found["fix"]["commands"]
    subprocess.run(command, shell=True, env=doctor.environment, check=True)
    assert len(list((tmp_path / "hub").glob("*/snapshots/*/*"))) == 1
    assert application.text().status == 0


def test_ollamas_name_for_a_model_that_is_not_on_the_disk(doctor, python):
    assert cause(doctor, python, "not-pulled:1b")["fix"]["commands"] == ["ollama pull not-pulled:1b"]


def test_kv_overrides_can_supply_what_the_engine_misses(doctor, python, path):
    models.with_random_weights(path, DENSE.with_keys(attention__layer_norm_rms_epsilon=None))
    program = "import llama_doctor; llama_doctor.load('model.gguf', n_gpu_layers=0, kv_overrides={})"
    with doctor.as_application(python, program.format(None)).start() as failing:
        assert "refuses model.gguf" in failing.communicate()[1]
    overrides = {"llama.attention.layer_norm_rms_epsilon": 1e-5}
    assert doctor.as_application(python, program.format(overrides)).text().status == 0
