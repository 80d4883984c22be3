"""Each test makes a real engine fail, carries out the printed fix, and sees the same script succeed."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
from llama_doctor.evidence.proof.tiny_model import write_tiny_model

from ..support import models
from ..support.cli import Result
from ..support.environments import Environment
from ..support.packages import write_wheel

pytestmark = pytest.mark.long

ON_THE_CPU = ("--yes", "--from-source", "--backend", "cpu")
LOAD = "from llama_cpp import Llama\nllm = Llama('model.gguf', n_threads=1{})\n"


class Project:
    """A folder with app.py, a model, and an environment that has a real CPU engine."""

    def __init__(self, doctor, venv):
        self.doctor, self.venv = doctor.with_env(LLAMA_DOCTOR_COMMAND="llama-doctor", SHELL="/bin/bash"), venv
        self.command = (venv.python, "app.py")
        write_tiny_model(doctor.cwd / "model.gguf")

    def install(self, version):
        assert self.doctor("setup", *ON_THE_CPU, "--engine-version", version).status == 0

    def write(self, script):
        (self.doctor.cwd / "app.py").write_text(script)

    def run(self):
        options = {"cwd": self.doctor.cwd, "env": self.doctor.environment, "capture_output": True}
        return subprocess.run(self.command, **options)

    def succeeds(self):
        ran = self.run()
        print(ran.stderr.decode(errors="replace")[-2000:])
        return ran.returncode == 0

    def explained(self):
        ran = self.run()
        assert ran.returncode
        (self.doctor.cwd / "output.log").write_bytes(ran.stderr)
        return self.doctor("explain", "output.log").faults[0]

    def watched(self, command="watch"):
        self.doctor.start(command, "--output", "report.json", "--", *self.command).communicate()
        print(report := (self.doctor.cwd / "report.json").read_text())
        return Result(0, report, "").faults

    def faults(self, code):
        """The finding of explain and that of watch, which must be its only one."""
        explained, (watched,) = self.explained(), self.watched()
        assert (explained["code"], watched["code"]) == (code, code)
        assert "verbose" not in explained["fix"]["text"] + watched["fix"]["text"]
        return explained, watched

    def carry_out(self, fault, *more):
        (command,) = fault["fix"]["commands"]
        name, *words = shlex.split(command)
        assert name == "llama-doctor"
        process = self.doctor.start(*words, *more)
        print(*process.communicate())
        assert process.returncode == 0


@pytest.fixture
def old(doctor, venv):
    project = Project(doctor, venv)
    project.install("0.3.16")
    return project


@pytest.fixture
def new(doctor, venv):
    project = Project(doctor, venv)
    project.install("0.3.38")
    return project


@pytest.mark.parametrize("verbose", [True, False])
def test_embedding_several_texts_on_an_old_release(old, verbose):
    old.write(LOAD.format(f", embedding=True, verbose={verbose}") + "assert len(llm.embed(['a', 'b'])) == 2")
    explained, watched = old.faults("release-has-bug")
    assert explained["fix"]["text"] == watched["fix"]["text"]
    old.carry_out(watched, *ON_THE_CPU)
    assert old.succeeds()


@pytest.mark.parametrize(
    "script",
    [
        LOAD.format(", n_ctx=20") + "llm([5] * 28, max_tokens=1)",
        "from llama_cpp.llama_chat_format import Jinja2ChatFormatter as Formatter\n"
        "Formatter('{% generation %}a{% endgeneration %}', 'a', 'b')",
    ],
    ids=["rounded context", "generation tag"],
)
def test_other_bugs_that_a_later_release_has_fixed(old, script):
    old.write(script)
    explained, _ = old.faults("release-has-bug")
    old.carry_out(explained, *ON_THE_CPU)
    assert old.succeeds()


def test_a_draft_model_with_a_long_prompt(new):
    script = "from llama_cpp.llama_speculative import LlamaPromptLookupDecoding as Draft\n"
    script += LOAD.format(", n_ctx=1024, draft_model=Draft(){}") + "llm([5] * 600, max_tokens=2)"
    new.write(script.format(""))
    explained, watched = new.faults("release-has-bug")
    new.carry_out(watched)
    new.write(script.format(", " + re.search(r"\w+=True", explained["fix"]["text"])[0]))
    assert new.succeeds()


def test_a_prompt_longer_than_the_context(new):
    script = LOAD.format("{}") + "llm([5] * 600, max_tokens=2)"
    new.write(script.format(""))
    explained, watched = new.faults("context-too-small")
    assert "It fits in this machine's memory." in watched["fix"]["text"]
    assert new.watched("run")[0]["code"] == "context-too-small"
    new.carry_out(watched)
    new.write(script.format(", n_ctx=" + re.search(r"context of (\d+)", explained["fix"]["text"])[1]))
    assert new.succeeds()


def test_a_long_prompt_that_the_application_gets_past(new):
    new.write(LOAD.format("") + "try:\n list(llm([5] * 600, stream=True))\nexcept ValueError:\n llm('a')")
    assert [(fault["code"], fault["severity"]) for fault in new.watched()] == [
        ("context-too-small", "warning")
    ]


@pytest.mark.parametrize(
    ("arguments", "call", "code"),
    [
        (", lora_path='model.gguf'", "", "model-load-failed"),
        ("", ", grammar=llama_cpp.LlamaGrammar.from_string('root ::= (')", "application-failed"),
    ],
    ids=["adapter", "grammar"],
)
def test_a_crash_whose_cause_only_the_log_has(new, arguments, call, code):
    new.write(f"import llama_cpp\n{LOAD.format(arguments)}llm([5], max_tokens=3{call})")
    explained, watched = new.faults(code)
    assert explained["fix"] == watched["fix"]


def test_watch_reports_a_warning_of_a_log_that_the_application_hides(new):
    design = small_model(extra={"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["a b"]})
    models.write_gguf(new.doctor.cwd / "model.gguf", design, loadable=True)
    new.write(LOAD.format(", verbose=False") + "llm.eval([5])")
    assert [fault["code"] for fault in new.watched()] == ["model-tokenizer-outdated"]


def test_the_server_without_its_packages(new):
    new.command = (new.venv.python, "-m", "llama_cpp.server", "--help")
    explained, _ = new.faults("extra-missing")
    new.carry_out(explained, *ON_THE_CPU)
    assert new.succeeds()


def test_a_handler_that_only_the_fork_has(new):
    new.write("from llama_cpp.llama_chat_format import Qwen3VLChatHandler")
    for fault in new.faults("fork-needed"):
        (command,) = fault["fix"]["commands"]
        assert re.fullmatch(r"llama-doctor setup (--python \S+ )?--fork jamepeng", command)


def test_a_handler_of_a_later_release(old):
    old.write("from llama_cpp.llama_chat_format import Gemma4ChatHandler")
    _, watched = old.faults("application-failed")
    old.carry_out(watched, *ON_THE_CPU)
    assert old.succeeds()


@pytest.mark.parametrize("holds", ["nothing", "another release"])
def test_a_stale_library_path(new, tmp_path, holds):
    folder = tmp_path / "gone"
    if holds == "another release":
        other = Environment.create(tmp_path / "other")
        choices = ("--engine-version", "0.3.16", "--python", other.python)
        assert new.doctor("setup", *ON_THE_CPU, *choices).status == 0
        folder = other.site_packages / "llama_cpp/lib"
    new.write(LOAD.format(""))
    new.doctor = new.doctor.with_env(LLAMA_CPP_LIB_PATH=folder)
    faults = (
        new.explained(),
        new.watched()[0],
        *(new.doctor(name).faults[0] for name in ("diagnose", "verify")),
    )
    (command,) = {fault["fix"]["commands"][0] for fault in faults}
    new.command = ("bash", "-c", f"{command}; {shlex.join(map(str, new.command))}")
    assert new.succeeds()


def small_model(**changes):
    return replace(models.small_llama(), **changes)


def test_a_mixtral_file_of_2023(new):
    design = models.small_llama().with_keys(expert_count=2, expert_used_count=2)
    merged, split = {}, {}
    for name, (shape, kind) in design.tensors.items():
        if not re.search(r"ffn_(gate|up|down)\.", name):
            merged[name] = split[name] = (shape, kind)
            continue
        merged[name.replace(".weight", "_exps.weight")] = ((*shape, 2), kind)
        split |= {name.replace(".weight", f".{expert}.weight"): (shape, kind) for expert in range(2)}
        if "ffn_gate" in name:
            router = name.replace("ffn_gate", "ffn_gate_inp")
            merged[router] = split[router] = ((shape[0], 2), "F32")
    new.write(LOAD.format(""))
    models.write_gguf(new.doctor.cwd / "model.gguf", replace(design, tensors=split), loadable=True)
    for fault in new.faults("model-legacy-ggml"):
        assert "newer conversion" in fault["fix"]["text"]
    models.write_gguf(new.doctor.cwd / "model.gguf", replace(design, tensors=merged), loadable=True)
    assert new.succeeds()


def test_a_vocabulary_without_tensors(new):
    new.write(LOAD.format(""))
    models.write_gguf(new.doctor.cwd / "model.gguf", small_model(tensors={}), loadable=True)
    explained, _ = new.faults("model-load-failed")
    assert "not a model" in explained["message"]
    write_tiny_model(new.doctor.cwd / "model.gguf")
    assert new.succeeds()


def test_an_architecture_that_no_release_has(new):
    new.write(LOAD.format(""))
    models.write_gguf(new.doctor.cwd / "model.gguf", small_model(architecture="new4"), loadable=True)
    for fault in new.faults("model-newer-than-runtime"):
        assert ("No release loads it yet" in fault["fix"]["text"], fault["fix"]["commands"]) == (True, [])


def test_a_model_of_a_later_release_whose_log_the_application_hides(old):
    design = small_model(extra={"tokenizer.ggml.pre": "minimax-m2", "tokenizer.ggml.model": "gpt2"})
    design.extra["tokenizer.ggml.merges"] = ["a b"]
    models.write_gguf(old.doctor.cwd / "it's a model.gguf", design, loadable=True)
    old.write('from llama_cpp import Llama\nLlama("it\'s a model.gguf", verbose=False)')
    explained, (watched,) = old.explained(), old.watched()
    assert (explained["code"], watched["code"]) == ("model-load-failed", "model-newer-than-runtime")
    checked = old.doctor(*shlex.split(explained["fix"]["commands"][0])[1:])
    assert checked.cause == "model-newer-than-runtime"
    old.carry_out(watched, *ON_THE_CPU)
    assert old.succeeds()


def test_pyinstaller_leaves_out_the_libraries(new):
    subprocess.run(
        [sys.executable, "-m", "pip", "-q", "--python", new.venv.python, "install", "pyinstaller"], check=True
    )

    def freeze(*flags):
        command = [new.venv.python, "-m", "PyInstaller", "--noconfirm", *flags, "app.py"]
        subprocess.run(command, cwd=new.doctor.cwd, check=True, capture_output=True)

    new.write(LOAD.format(""))
    new.command = (new.doctor.cwd / "dist/app/app",)
    freeze()
    faults = (*new.faults("shared-library-not-found"), new.doctor("diagnose", "dist/app").faults[0])
    (text,) = {fault["fix"]["text"] for fault in faults}
    assert [fault["fix"]["commands"] for fault in faults] == [[], [], []]
    freeze(*re.search(r"pyinstaller (\S+ \w+)", text)[1].split())
    assert new.succeeds()
    assert new.doctor("diagnose", "dist/app").status == 0


@pytest.mark.parametrize(
    "name",
    ["a_b-1.0+cu130-py3-any.whl", "a_b-1.0+cu130-py3-none-any (1).whl", "a_b-1.0-cu130-py3-none-any.whl"],
)
def test_a_wheel_with_a_wrong_name(doctor, venv, name):
    write_wheel(doctor.cwd, "a_b", "1.0+cu130", {"a_b.py": ""}).rename(doctor.cwd / name)
    project = Project(doctor, venv)
    pip = (sys.executable, "-m", "pip", "--python", venv.python, "install", "--no-index")
    project.command = (*pip, name)
    right = re.search(r"Rename the file to (\S+\.whl)", project.explained()["fix"]["text"])[1]
    project.command = (*pip, (doctor.cwd / name).rename(doctor.cwd / right))
    assert project.succeeds()


def test_a_context_that_system_memory_cannot_hold(new):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))\n"
    new.write(limit + LOAD.format(", n_ctx=1 << 26, verbose=False") + "llm([5], max_tokens=1)")
    (watched,) = new.watched()
    assert watched["code"] == "context-too-large"
    new.carry_out(watched)


def test_a_framework_that_wraps_the_bindings_error(new):
    models.write_safetensors(new.doctor.cwd / "model.safetensors", {"a.weight": ("F16", (64, 64))})
    new.write(
        "from llama_cpp import Llama\ntry:\n Llama('model.safetensors')\nexcept ValueError as error:\n"
        " raise RuntimeError(f'Received error {error} [type=value_error, input_value=1]')"
    )
    for fault in new.faults("model-not-gguf"):
        assert "safetensors" in fault["message"]


@pytest.mark.parametrize(
    ("arguments", "call", "words"),
    [
        (", chat_format='None'", "create_chat_completion([])", "no chat format called None"),
        ("", "create_embedding('a')", "embedding=True"),
    ],
    ids=["chat", "embedding"],
)
def test_a_request_that_a_server_answers_with_an_error(new, arguments, call, words):
    new.write(LOAD.format(arguments) + f"try:\n llm.{call}\nexcept Exception:\n pass")
    (fault,) = new.watched()
    assert fault["severity"] == "warning"
    assert words in fault["message"] + fault["fix"]["text"]


@pytest.mark.parametrize("release", ["old", "new"])
def test_the_model_given_as_its_own_projector(request, release):
    project = request.getfixturevalue(release)
    models.with_random_weights(project.doctor.cwd / "model.gguf", models.small_dense())
    models.with_random_weights(project.doctor.cwd / "mmproj.gguf", models.small_projector(256))
    script = "from llama_cpp.llama_chat_format import Llava15ChatHandler as Handler\n"
    script += LOAD.format(", chat_handler=Handler('{}')")
    script += "llm.create_chat_completion([dict(role='user', content='a')], max_tokens=1)"
    project.write(script.format("model.gguf"))
    explained, watched = project.faults("model-load-failed")
    assert "no encoder" in explained["message"]
    assert explained["fix"] == watched["fix"]
    project.write(script.format("mmproj.gguf"))
    assert project.succeeds()


def test_a_chat_template_is_refused_before_the_model_is_loaded(old):
    template = {"tokenizer.chat_template": "{% generation %}a{% endgeneration %}"}
    models.with_random_weights(old.doctor.cwd / "model.gguf", replace(models.small_dense(), extra=template))
    old.write(LOAD.format(""))
    assert not old.succeeds()
    fault = old.doctor("diagnose", "--model", "model.gguf").faults[0]
    assert fault["code"] == "release-has-bug"
    old.carry_out(fault, *ON_THE_CPU)
    assert old.succeeds()
