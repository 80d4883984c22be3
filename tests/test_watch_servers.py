"""Watching applications that keep running, that are several processes, or whose Python is isolated."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time

import psutil
import pytest
from llama_doctor.evidence.proof.tiny_model import write_tiny_model

from .support.cli import Result
from .test_explain import LOADS as ENGINE_LOADS
from .test_watch import COUNTS_SIGNALS

GENERATES = "from llama_cpp import Llama; Llama('model.gguf', n_gpu_layers={})('hello')\n"
SERVES = "import os, time; print(os.getpid(), flush=True); time.sleep(300)\n"


@pytest.fixture
def project(installed):
    write_tiny_model(installed.cwd / "model.gguf")
    (installed.cwd / "cpu.py").write_text(GENERATES.format(0))
    (installed.cwd / "gpu.py").write_text(GENERATES.format(-1))
    return installed


def watch(doctor, *words):
    process = doctor.start("watch", "--output", "report.json", *words)
    stdout, stderr = process.communicate()
    print(stdout, stderr, report := (doctor.cwd / "report.json").read_text())
    return Result(process.returncode, report, stdout)


def report_once(path, verdict):
    """Waits for that verdict; the limit only keeps a failure from hanging."""
    for _ in range(1200):
        if path.exists() and (report := json.loads(path.read_text()))["verdict"] == verdict:
            return report
        time.sleep(0.05)
    pytest.fail(f"never {verdict}: {path.read_text()}")


def as_the_server(venv, program):
    (venv.site_packages / "llama_cpp/server").mkdir()
    (venv.site_packages / "llama_cpp/server/__main__.py").write_text(program)
    return venv.python, "-m", "llama_cpp.server"


def test_a_server_is_reported_while_it_runs_and_in_its_own_words(project, venv):
    process = project.start("watch", "--", *as_the_server(venv, GENERATES.format(0) + SERVES))
    first = next(line for line in process.stderr if line.startswith("llama-doctor:"))
    assert "model.gguf runs on the CPU, in llama_cpp.server" in first
    assert process.poll() is None
    process.terminate()
    assert "--n_gpu_layers -1" in " ".join(process.stderr.read().split())


@pytest.mark.slow
def test_the_report_file_is_written_while_it_runs(project, venv):
    process = project.start("watch", "--output", "r.json", venv.python, "-c", GENERATES.format(-1) + SERVES)
    assert report_once(project.cwd / "r.json", "gpu")["running"] is True
    process.terminate()
    process.communicate()
    assert json.loads((project.cwd / "r.json").read_text())["running"] is False


@pytest.mark.slow_after_first
@pytest.mark.parametrize("mounted", [False, True], ids=["replaced", "mounted by itself"])
def test_the_report_file_is_unknown_before_the_application_starts(doctor, request, mounted):
    (doctor.cwd / "r.json").write_text('{"verdict": "gpu", "running": true}')
    if mounted:
        request.getfixturevalue("unshare")
        doctor = doctor.inside("unshare", "-rm", "sh", "-c", 'mount --bind r.json r.json && exec "$@"', "-")
    report = doctor.text("watch", "--output", "r.json", "cat", "r.json").json
    assert (report["verdict"], report["running"]) == ("unknown", True)


@pytest.mark.slow
def test_the_report_file_follows_a_server_that_is_killed_and_restarted(project, venv):
    (project.cwd / "serve.py").write_text("import sys\n" + GENERATES.format("int(sys.argv[1])") + SERVES)
    supervisor = f"for layers in 0 -1; do {venv.python} serve.py $layers; done; read end"
    process = project.start("watch", "--output", "r.json", "sh", "-c", supervisor, stdin=subprocess.PIPE)
    for verdict in ("cpu", "gpu"):
        server = int(process.stdout.readline())
        assert report_once(project.cwd / "r.json", verdict)["pid"] == server
        os.kill(server, signal.SIGKILL)
    assert report_once(project.cwd / "r.json", "unknown")["running"] is True
    process.communicate("\n")
    assert json.loads((project.cwd / "r.json").read_text())["verdict"] == "gpu"


LOADS = """
import shutil, subprocess, sys
from llama_cpp import Llama, llama_cpp as api
def load(layers, path="model.gguf"):
    if path != "model.gguf":
        shutil.copy("model.gguf", path)
    llm = Llama(path, n_gpu_layers=layers)
    llm("hello")
    return llm
def free(llm):
    api.llama_model_free(llm.context.model)
exec(sys.argv[1])
"""
BESIDE = "load(0); subprocess.run([sys.executable, 'app.py', 'load(-1)'])"
UNSEEN = "Llama('model.gguf', n_gpu_layers=-1)"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        (["load(0, 'other.gguf'); load(-1)"], "cpu"),
        (["load(0); load(-1)"], "cpu"),
        (["free(load(0)); load(-1)"], "gpu"),
        (["[load(-1) for _ in range(33)]; load(0, 'other.gguf')"], "cpu"),
        ([f"load(-1); {UNSEEN}"], "unknown"),
        (["load(-1)", UNSEEN.replace("model.gguf", "app.py")], "unknown"),
        (["api._FAULT = 'status'; load(-1)", "load(-1)"], "gpu"),
        (["load(0, 'other.gguf')", "load(-1)"], "cpu"),
        ([BESIDE], "cpu"),
    ],
)
def test_the_worst_model_decides_unless_it_was_loaded_again(project, venv, runs, verdict):
    (project.cwd / "app.py").write_text(LOADS)
    script = "; ".join(shlex.join([str(venv.python), "app.py", run]) for run in runs)
    result = watch(project, "--require-gpu", "sh", "-c", script)
    errors = [found for found in result.faults if found["severity"] == "error"]
    assert (result.json["verdict"], bool(errors)) == (verdict, verdict != "gpu")


def test_stop_on_cpu_fails_also_if_the_model_was_replaced_in_time(project, venv):
    (project.cwd / "app.py").write_text(LOADS)
    assert watch(project, "--stop-on-cpu", venv.python, "app.py", "free(load(0)); load(-1)").status == 1


# As llama.cpp's programs write their log. Each line of input is a model to load, and where.
PROGRAM = f"""
import os, sys
loads = {ENGINE_LOADS!r}
with open(os.environ["LLAMA_ARG_LOG_FILE"], "w") as log:
    for line in sys.stdin:
        model, verdict = line.split()
        print(f"srv load_model: loading model '{{model}}'", file=log)
        print("load_tensors:", loads[verdict], file=log, flush=True)
"""


@pytest.mark.slow
def test_a_program_that_loads_a_second_model_on_the_cpu(doctor, venv):
    process = doctor.start("watch", "--output", "r.json", venv.python, "-c", PROGRAM, stdin=subprocess.PIPE)
    for model, verdict in (("a.gguf", "gpu"), ("b.gguf", "cpu"), ("b.gguf", "gpu")):
        print(model, verdict, file=process.stdin, flush=True)
        report_once(doctor.cwd / "r.json", verdict)
    process.communicate()


@pytest.mark.slow
def test_a_second_program_does_not_erase_the_log_of_the_first(doctor, venv):
    program = shlex.join([str(venv.python), "-c", PROGRAM])
    launcher = f"(echo a.gguf cpu; cat running) | {program} & read go; echo b.gguf gpu | {program}"
    os.mkfifo(doctor.cwd / "running")
    process = doctor.start("watch", "--output", "r.json", "sh", "-c", launcher, stdin=subprocess.PIPE)
    with open(doctor.cwd / "running", "w"):
        report_once(doctor.cwd / "r.json", "cpu")
        print(file=process.stdin, flush=True)
        process.wait()
    process.communicate()
    report = json.loads((doctor.cwd / "r.json").read_text())
    assert (report["verdict"], [each["verdict"] for each in report["processes"]]) == ("cpu", ["cpu", "gpu"])


@pytest.mark.slow
def test_stop_on_cpu_ends_the_whole_application(project, venv):
    (project.cwd / "serve.py").write_text(GENERATES.format(0) + SERVES)
    result = watch(project, "--stop-on-cpu", "sh", "-c", f"{venv.python} serve.py; touch went-on")
    assert (result.summary, result.codes[-1]) == ((1, "cpu", "gpu-layers-zero"), "stopped-on-cpu")
    assert not (project.cwd / "went-on").exists()
    server = int(result.stderr)
    assert not psutil.pid_exists(server) or psutil.Process(server).status() == "zombie"


@pytest.mark.slow
def test_every_process_is_reported_and_the_worst_decides(project, venv):
    result = watch(project, "sh", "-c", f"{venv.python} cpu.py; {venv.python} gpu.py")
    assert result.summary == (0, "cpu", "gpu-layers-zero")
    processes = [(process["program"], process["verdict"]) for process in result.json["processes"]]
    assert processes == [("cpu.py", "cpu"), ("gpu.py", "gpu")]


@pytest.mark.slow
def test_an_application_that_dies_of_a_missing_module(project, venv):
    result = watch(project, *as_the_server(venv, "import uvicorn"))
    assert result.summary == (1, "unknown", "extra-missing")
    assert "uvicorn" in result.faults[0]["message"]
    assert "--extra server" in result.faults[0]["fix"]["commands"][0]


SHOWS_ITSELF = """
import atexit, sys
__builtins__.print(__name__, sys.argv, sys.path, sys.flags, sys.warnoptions, '__file__' in globals())
atexit.register(lambda: print(sys.argv, vars(sys.modules["__main__"]) is globals()))
"""


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "words",
    [
        "-I -W ignore app.py -c x",
        "-E folder",
        "-EBm app -I",
        f"-Ic {shlex.quote(SHOWS_ITSELF + GENERATES)} x",
    ],
)
def test_an_isolated_python_is_seen_and_sees_no_difference(project, venv, words):
    (project.cwd / "app.py").write_text(SHOWS_ITSELF + GENERATES.format(-1))
    (project.cwd / "folder").mkdir()
    shutil.copy(project.cwd / "app.py", project.cwd / "folder/__main__.py")
    command = [venv.python, *shlex.split(words.format(-1))]
    alone = subprocess.run(command, cwd=project.cwd, capture_output=True, text=True)
    result = watch(project, "--stop-on-cpu", "--", *command)
    assert (result.summary, result.stderr) == ((0, "gpu", None), alone.stdout)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="._pth files work outside Windows from Python 3.11")
def test_an_embedded_python_that_a_script_starts(project, venv):
    home = project.cwd / "python_embeded"
    site_packages = home / venv.site_packages.relative_to(venv.prefix)
    shutil.copytree(venv.site_packages, site_packages)
    shutil.copy(os.path.realpath(sys.executable), home / "python")
    stdlib = sysconfig.get_path("stdlib")
    (home / "python._pth").write_text(f"{stdlib}\n{stdlib}/lib-dynload\nimport site\n")
    (project.cwd / "run.sh").write_text("./python_embeded/python -s gpu.py")
    assert watch(project, "sh", "run.sh").json["verdict"] == "gpu"
    assert list(site_packages.glob("*.pth")) == []

    (home / "python._pth").write_text(f"{stdlib}\n{stdlib}/lib-dynload\n{site_packages}\n#import site\n")
    assert "python_embeded" in watch(project, "sh", "run.sh").json["findings"][0]["evidence"][0]
    assert watch(project, home / "python", "gpu.py").json["verdict"] == "gpu"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_group_arrives_once(doctor, venv, number):
    process = doctor.start("watch", "--", venv.python, "-c", COUNTS_SIGNALS, start_new_session=True)
    process.stdout.readline()
    os.killpg(process.pid, number)
    process.communicate()
    assert process.returncode == 10 * number + 1
