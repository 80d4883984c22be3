"""One failure gets one cause and one fix from explain, watch, run and diagnose."""

import json
import re
import struct
import subprocess
import zipfile

import pytest
from llama_doctor.evidence.logs.explanation import explain_text
from llama_doctor.evidence.logs.known import KnownRun
from llama_doctor.evidence.proof.tiny_model import write_tiny_model

from .support.cli import Result

APPLICATION = "from llama_cpp import Llama; Llama('model.gguf')('hello')"


def watched(doctor, command, *words):
    doctor.start(command, "--output", "report.json", "--", *words).communicate()
    return Result(0, (doctor.cwd / "report.json").read_text(), "")


def explained(doctor, *words):
    """The explanation of what a shell shows when it runs the command."""
    shell = ["bash", "-c", '"$@"; exit $?', "-", *words]
    ran = subprocess.run(shell, cwd=doctor.cwd, env=doctor.environment, capture_output=True)
    assert ran.returncode
    (doctor.cwd / "output.log").write_bytes(ran.stderr)
    return doctor("explain", "output.log")


def answer(result):
    """The first fault. Its commands are without --python, which explain does not know."""
    fault = result.faults[0]
    commands = [re.sub(r" --python \S+", "", command) for command in fault["fix"]["commands"]]
    return fault["code"], fault["fix"]["text"], commands


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("raise OSError('libcudart.so.12: cannot open shared object file')", "cuda-runtime-lib-missing"),
        ("raise OSError('libgomp.so.1: cannot open shared object file')", "shared-library-not-found"),
        ('raise OSError("libc.so.6: version `GLIBC_2.38\' not found")', "libc-mismatch"),
        ("raise OSError('/a/libllama.so: failed to map segment from shared object')", "noexec-mount"),
        ("import os; os.kill(os.getpid(), 4)", "cpu-instruction-unsupported"),
        ("import diskcache", "dependency-missing"),
    ],
)
def test_an_import_that_fails(doctor, venv, cpu_wheel, statement, code):
    venv.unpack(cpu_wheel)
    package = venv.site_packages / "llama_cpp/__init__.py"
    package.write_text(f"{statement}\n{package.read_text()}")
    words = (venv.python, "-X", "faulthandler", "-c", APPLICATION)
    expected = answer(explained(doctor, *words))
    assert expected[0] == code
    assert answer(watched(doctor, "watch", *words)) == expected
    assert answer(watched(doctor, "run", *words)) == expected
    assert answer(doctor("diagnose")) == expected


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("from llama_cpp import Qwen3VLChatHandler", "fork-needed"),
        ("import llama_cpp.llama_embedding", "fork-needed"),
        ("from llama_cpp import Gema4ChatHandler", "application-failed"),
        ("import gradio", "application-failed"),
        ("raise ValueError('Requested tokens (900) exceed batch size of 512')", "batch-too-small"),
        ("raise ValueError('Clip model path does not exist: a.gguf')", "model-path-wrong"),
    ],
)
def test_an_exception_of_the_application(doctor, venv, cpu_wheel, statement, code):
    venv.unpack(cpu_wheel)
    write_tiny_model(doctor.cwd / "model.gguf")
    words = (venv.python, "-c", f"{APPLICATION}\n{statement}")
    expected = answer(explained(doctor, *words))
    assert expected[0] == code
    assert answer(watched(doctor, "watch", *words)) == expected
    assert answer(watched(doctor, "run", *words)) == expected


def test_a_bug_is_not_blamed_on_a_release_that_lacks_it(doctor, venv, cpu_wheel):
    venv.unpack(cpu_wheel)
    error = "raise AttributeError(\"type object 'LlamaGrammar' has no attribute 'from_file'\")"
    words = (venv.python, "-c", f"import llama_cpp; {error}")
    assert explained(doctor, *words).cause == "release-has-bug"
    assert watched(doctor, "watch", *words).cause == "application-failed"


@pytest.mark.parametrize(
    ("shell", "log", "command"),
    [
        ("fish", "Shared library with base name 'llama' not found", "set -e LLAMA_CPP_LIB_PATH"),
        (
            "cmd",
            r"Failed to load model from file: D:\a&b.gguf",
            r'llama-doctor diagnose --model "D:\a&b.gguf"',
        ),
        ("powershell", "Failed to load model from file: $a.gguf", "llama-doctor diagnose --model '$a.gguf'"),
    ],
)
def test_commands_are_written_for_the_users_shell(shell, log, command):
    assert explain_text(log, known=KnownRun(shell=shell)).findings[0].fix.commands[0] == command


def pyinstallers_program(path, *files):
    table = b"\0".join([b"PYZ.pyz", *files])
    archive = b"llama_cpp.llama_cpp" + table
    end = struct.pack(
        "!8sIIII64s", b"MEI\014\013\012\013\016", len(archive) + 88, 19, len(table), 311, b"libpython"
    )
    path.write_bytes(b"\x7fELF" + archive + end)


def cx_freezes_program(path):
    path.write_bytes(b"\x7fELF")
    (path.parent / "lib").mkdir()
    with zipfile.ZipFile(path.parent / "lib/library.zip", "w") as archive:
        archive.writestr("llama_cpp/__init__.pyc", "")


def nuitkas_program(path):
    path.write_bytes(b"\x7fELF __nuitka_version__ llama_cpp.llama_cpp")


@pytest.mark.parametrize(
    ("write", "fix"),
    [
        (pyinstallers_program, "--collect-all llama_cpp"),
        (cx_freezes_program, "--zip-exclude-packages=llama_cpp"),
        (nuitkas_program, "a current Nuitka"),
    ],
)
def test_a_frozen_application_without_its_libraries(doctor, write, fix):
    (doctor.cwd / "dist").mkdir()
    write(doctor.cwd / "dist/app.exe")
    for path in ("dist", "dist/app.exe"):
        result = doctor("diagnose", path)
        assert result.summary == (1, "failed", "shared-library-not-found")
        assert "llama_cpp/lib" in result.faults[0]["message"]
        assert fix in result.faults[0]["fix"]["text"]
        assert "setup" not in json.dumps(result.faults)


def test_a_single_file_with_its_libraries_is_not_blamed(doctor):
    pyinstallers_program(doctor.cwd / "app.exe", b"llama_cpp\\lib\\llama.dll")
    assert doctor("diagnose", "app.exe").summary == (0, "unknown", None)
