"""`find`, and `diagnose` of engines that are not the binding."""

import os
import select
import shlex
import socket
import subprocess
import time

import pytest

from .support import layouts
from .support.environments import Environment
from .support.layouts import OLLAMA_LOG, with_engine, write
from .test_discovery import home, note, searching  # noqa: F401

# ruff: noqa: F811


def by_path(result):
    return {engine["path"]: engine for engine in result.json["engines"]}


def test_every_kind_is_listed_once(gpu_doctor, home, cpu_wheel, cuda_wheel, tmp_path):
    mark = tmp_path / "ran"
    slow = with_engine(home / "apps/chat/env", cpu_wheel)
    package = layouts.renamed(
        with_engine(home / "webui/installer_files/env", cuda_wheel), "llama_cpp_cuda", "0.2.90"
    )
    ollama = layouts.ollama(home / "ollama", mark, "cuda_v12/libggml-cuda.so")
    runtime = layouts.lm_studio_runtime(home, "llama.cpp-linux-x86_64-avx2-1.58.0")
    server = layouts.trap(home / "src/llama.cpp/build/bin/llama-server", mark)
    layouts.plugins(server.parent, "libggml-cpu.so", "libggml-opencl.so", "libllama.so.0.0.9222")
    library = layouts.plugins(home / "game/plugins", "libggml-cpu.so", "libllama.so")
    (home / "loop").symlink_to(home)
    found = by_path(gpu_doctor("find", home, home / "apps"))
    assert {
        path: (e["kind"], e["version"], e["backends"], e["can_use_gpu"]) for path, e in found.items()
    } == {
        str(slow.site_packages / "llama_cpp"): ("llama-cpp-python", "0.3.38", ["cpu"], False),
        str(package): ("renamed-package", "0.2.90", ["cpu", "cuda"], True),
        str(ollama): ("ollama", None, ["cpu", "cuda"], True),
        str(runtime): ("lm-studio", "1.58.0", ["cpu"], False),
        str(server): ("llama.cpp", "b9222", ["cpu", "opencl"], None),
        str(library): ("libraries", None, ["cpu"], False),
    }
    assert found[str(slow.site_packages / "llama_cpp")]["python"] == str(slow.python)
    assert found[str(package)]["application"] == "text-generation-webui"
    assert not mark.exists()


def test_condas_programs_are_listed_beside_the_binding(doctor, venv, cpu_wheel, tmp_path):
    venv.unpack(cpu_wheel)
    write(venv.prefix / "conda-meta/history")
    layouts.trap(venv.prefix / "bin/llama-server", tmp_path / "ran")
    layouts.ollama(venv.prefix, tmp_path / "ran")
    kinds = [engine["kind"] for engine in doctor("find", ".").json["engines"]]
    assert kinds == ["llama-cpp-python", "llama.cpp", "ollama"]


def test_a_build_for_another_card_cannot_use_this_one(doctor, venv, cuda_wheel):
    venv.unpack(cuda_wheel)
    (engine,) = doctor.with_nvidia("Tesla T4,7.5,15360")("find", ".").json["engines"]
    assert (engine["backends"], engine["can_use_gpu"]) == (["cpu", "cuda"], False)


def test_a_running_process_shows_an_engine_in_an_unusual_place(searching, cpu_wheel, tmp_path):
    hidden = with_engine(tmp_path / "far/away/env", cpu_wheel)
    program = "import llama_cpp; print(flush=True); input()"
    with subprocess.Popen(
        [hidden.python, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as app:
        app.stdout.readline()
        found = by_path(searching("find"))
        app.communicate(b"\n")
    engine = found[str(hidden.site_packages / "llama_cpp")]
    assert (engine["pids"], engine["python"]) == ([app.pid], str(hidden.python))


def test_find_names_a_folder_that_is_not_there(doctor):
    result = doctor("find", "absent")
    assert (result.status, result.cause, result.json["engines"]) == (2, "input-unreadable", [])
    assert doctor.text("find", ".").stdout.startswith("Found no copy")


@pytest.mark.slow
def test_the_printed_command_examines_a_renamed_package(gpu_doctor, venv, cuda_wheel, cpu_wheel):
    venv.unpack(cuda_wheel)
    package = layouts.renamed(venv, "llama_cpp_cuda", "0.2.90")
    venv.unpack(cpu_wheel)
    lines = gpu_doctor.text("find", ".").stdout.splitlines()
    binding, renamed = (shlex.split(line)[1:] for line in lines if "llama-doctor diagnose" in line)
    assert renamed == ["diagnose", str(package)]
    assert gpu_doctor(*renamed).summary == (0, "gpu", None)
    result = gpu_doctor(*binding)
    assert result.summary == (1, "cpu", "cpu-only-build")
    assert note(result, "side-by-side-package")["fix"]["commands"] == [f"llama-doctor diagnose {package}"]


def test_the_server_inside_a_package_is_run_and_gets_its_applications_fix(doctor, compiler):
    environment = Environment.create(doctor.cwd / "portable_env")
    complaint = "error while loading shared libraries: libllama-common.so.0: cannot open shared object file"
    server = environment.site_packages / "llama_cpp_binaries/bin/llama-server"
    layouts.trap(server, complaint, body='echo "$0: {}"; exit 127')
    layouts.plugins(server.parent, "libggml-cpu.so", "libllama.so")
    result = doctor("diagnose")
    assert result.summary == (1, "failed", "shared-library-not-found")
    assert result.faults[0]["message"].startswith("The engine crashed (exit status 127). The loader cannot")
    assert "text-generation-webui" in result.faults[0]["fix"]["text"]


def test_ollama_on_the_path_is_examined_and_never_run(searching, compiler, tmp_path):
    ollama = layouts.ollama(tmp_path / "far/usr", tmp_path / "ran")
    doctor = searching.with_env(PATH=f"{ollama.parent}:{os.environ['PATH']}").with_nvidia()
    result = doctor("diagnose")
    assert result.summary == (1, "cpu", "cpu-only-build")
    assert "Reinstall Ollama" in result.faults[0]["fix"]["text"]
    assert result.faults[0]["fix"]["commands"] == []
    assert doctor("diagnose", "ollama", "--fix", "--yes").status == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (OLLAMA_LOG.format(layers=33, buffer="CUDA0"), (0, "gpu")),
        (OLLAMA_LOG.format(layers=0, buffer="CPU"), (1, "cpu")),
        ("", (0, "unknown")),
    ],
    ids=["gpu", "cpu", "empty"],
)
def test_ollamas_log_says_where_its_model_ran(searching, home, compiler, tmp_path, log, expected):
    ollama = layouts.ollama(tmp_path / "far/usr", tmp_path / "ran", "cuda_v12/libggml-cuda.so")
    write(home / ".ollama/logs/server.log", log)
    assert searching.with_nvidia()("diagnose", ollama).summary[:2] == expected


@pytest.mark.slow_after_first
@pytest.mark.parametrize("now", ["restarted", "broken-driver", "no-gpu"])
def test_a_log_never_outranks_the_machine(searching, home, compiler, tmp_path, now):
    ollama = layouts.ollama(tmp_path / "far/usr", tmp_path / "ran", "cuda_v12/libggml-cuda.so")
    log = write(home / ".ollama/logs/server.log", OLLAMA_LOG.format(layers=33, buffer="CUDA0"))
    if now == "restarted":
        os.utime(log, (1e9, 1e9))
    machines = {
        "restarted": searching.with_nvidia(),
        "broken-driver": searching.with_nvidia(state="mismatch"),
    }
    result = machines.get(now, searching)("diagnose", ollama)
    cause = "nvidia-driver-state-broken" if now == "broken-driver" else None
    assert result.summary == (int(bool(cause)), "unknown", cause)


def test_lm_studios_selected_runtime_is_examined(searching, home, compiler):
    layouts.lm_studio_runtime(home, "llama.cpp-linux-x86_64-nvidia-cuda12-avx2-1.58.0", "libggml-cuda.so")
    layouts.lm_studio_runtime(home, "llama.cpp-linux-x86_64-avx2-1.58.0")
    selected = [{"model_format": "gguf", "name": "llama.cpp-linux-x86_64-avx2", "version": "1.58.0"}]
    write(home / ".lmstudio/.internal/backend-preferences-v1.json", selected)
    result = searching.with_nvidia()("diagnose")
    assert result.summary == (1, "cpu", "cpu-only-build")
    assert "Select the runtime" in result.faults[0]["fix"]["text"]


@pytest.mark.slow
def test_a_folder_with_several_engines_is_not_guessed_at(doctor, cpu_wheel, tmp_path):
    for name in ("one", "two"):
        with_engine(tmp_path / "far/app" / name, cpu_wheel)
    assert doctor("diagnose", tmp_path / "far/app").summary == (2, "unknown", "other-engines")
    assert doctor("diagnose", tmp_path / "far/app/one").summary == (0, "cpu", None)


@pytest.mark.slow
def test_the_proof_asks_no_server_but_its_own(doctor, compiler, tmp_path):
    """This llama-server never listens, and the test takes the port that it was given."""
    port_file = tmp_path / "port"
    script = 'for port; do :; done; echo "$port" > {0}.new; mv {0}.new {0}; sleep 3'
    server = layouts.trap(tmp_path / "bin/llama-server", port_file, body=script)
    layouts.plugins(server.parent, "libggml-cpu.so", "libllama.so")
    with doctor.start("diagnose", server) as diagnosis:
        while not port_file.exists():
            assert diagnosis.poll() is None
            time.sleep(0.02)
        with socket.create_server(("127.0.0.1", int(port_file.read_text()))) as other:
            diagnosis.communicate(timeout=120)
            assert select.select([other], [], [], 0)[0] == []
