"""Leaving a release: the way out of one that nobody has built, --upgrade, and --model."""

import os
import pty
import re
import shlex
import shutil
import socket
from dataclasses import replace

import pytest
from llama_doctor.engine_facts import Engine

from .support import machines, models, packages
from .test_diagnose import CUDA_FOR_WINDOWS, WINDOWS_PYTHON

READY_MADE = ("setup", "--no-compile", "--backend", "cuda")


@pytest.fixture
def publish(server, index, tmp_path):
    """Puts a release on the package index, and its CUDA wheel on the maintainers' index."""
    folder = server.folder / "cu124/llama-cpp-python"
    folder.mkdir(parents=True)

    def one(version, cuda_arch=89, **built):
        packages.engine_source(index, version)
        if cuda_arch:
            shutil.copy(packages.engine_wheel(tmp_path / version, version, cuda_arch, **built), folder)

    return one


@pytest.fixture
def served(gpu_doctor, server):
    return gpu_doctor.with_env(LLAMA_DOCTOR_WHEEL_INDEX=server.url)


def release(venv):
    return next((name.partition("-")[2] for name in venv.packages if name.startswith("llama_cpp")), None)


def paste(doctor, command):
    return doctor(*shlex.split(command)[1:], "--yes")


def answering(doctor, answers, *arguments):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answers.encode() + b"\x04" * 3)  # so that a further question cannot hang
    process = doctor.start(*arguments, stdin=terminal)
    return " ".join(process.communicate()[1].split()), process.returncode


def test_a_release_that_nobody_built_names_the_nearest_that_was(served, venv, publish):
    publish("0.3.18")
    planned = served("plan", *READY_MADE[1:], "--engine-version", "0.3.17")
    assert [shortcut["options"] for shortcut in planned.json["plan"]["shortcuts"]] == [
        ["--engine-version", "0.3.18"]
    ]
    refused = served(*READY_MADE, "--yes", "--engine-version", "0.3.17")
    assert (refused.summary, release(venv)) == ((1, "failed", "no-ready-made-engine"), None)
    (command,) = refused.faults[0]["fix"]["commands"]
    assert (paste(served, command).summary, release(venv)) == ((0, "gpu", None), "0.3.18")


@pytest.mark.slow
def test_the_projects_range_comes_first_and_is_left_only_with_a_warning(served, venv):
    def way_out(allowed):
        (served.cwd / "requirements.txt").write_text(f"llama-cpp-python{allowed}\n")
        return served("plan", *READY_MADE[1:], "--engine-version", "0.3.17").json["plan"]["shortcuts"][0]

    assert way_out("<=0.3.17")["engine_version"] == "0.3.16"
    assert "must then allow llama-cpp-python==0.3.18" in way_out("==0.3.17")["cost"]


@pytest.mark.slow
def test_a_release_whose_engines_all_fail_names_another(served, venv, publish):
    publish("0.3.34", cuda_arch=75)
    publish("0.3.35")
    refused = served(*READY_MADE, "--yes", "--engine-version", "0.3.34")
    assert (refused.status, release(venv)) == (1, None)
    (command,) = refused.faults[0]["fix"]["commands"]
    assert (paste(served, command).summary, release(venv)) == ((0, "gpu", None), "0.3.35")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "answers", "status", "installed"),
    [
        ("0.3.17", "y\n\n", 0, "0.3.18"),
        ("0.3.17", "\n", 1, None),
        ("0.3.34", "\ny\n\n", 0, "0.3.35"),
        ("0.3.34", "\nn\n", 1, None),
    ],
)
def test_a_terminal_offers_it_once(served, venv, publish, kept, answers, status, installed):
    publish("0.3.18")
    publish("0.3.35")
    asked, returned = answering(served, answers, *READY_MADE, "--engine-version", kept)
    assert (asked.count("instead? [y/N]"), returned, release(venv)) == (1, status, installed)


@pytest.mark.slow
def test_a_new_user_gets_the_release_before_one_whose_files_are_missing(served, venv, publish):
    publish("0.3.34")
    publish("0.3.35", cuda_arch=None)
    assert (served(*READY_MADE, "--yes").summary, release(venv)) == ((0, "gpu", None), "0.3.34")


@pytest.mark.slow
def test_upgrade_takes_the_newest_that_is_allowed_and_passes(served, venv, publish):
    publish("0.3.31")
    first = served.text(*READY_MADE, "--yes")
    assert "--upgrade" not in first.stdout
    for version, cuda_arch in (("0.3.32", 89), ("0.3.33", 89), ("0.3.34", 75), ("0.3.35", 89)):
        publish(version, cuda_arch)
    (served.cwd / "requirements.txt").write_text("llama-cpp-python<0.3.35\n")
    assert "--upgrade would try 0.3.34" in served.text(*READY_MADE, "--yes").stdout
    assert "0.3.3" not in " ".join(map(str, served("diagnose").json["findings"]))
    assert release(venv) == "0.3.31"

    assert (served(*READY_MADE, "--yes", "--upgrade").summary, release(venv)) == ((0, "gpu", None), "0.3.33")
    again = served(*READY_MADE, "--yes", "--upgrade")
    assert (again.summary, again.json["changed"], release(venv)) == ((0, "gpu", None), False, "0.3.33")
    assert "prebuilt-skipped" in again.codes
    assert (served("rollback").status, release(venv)) == (0, "0.3.31")


@pytest.mark.parametrize("flags", [("--engine-version", "0.3.38"), ("--wheel", "x.whl")])
def test_upgrade_names_no_engine(doctor, flags):
    assert doctor("plan", "--upgrade", *flags).summary == (2, None, "usage")


def model_of(folder, architecture):
    return models.write_gguf(
        folder / "a model.gguf", replace(models.small_llama(), architecture=architecture)
    )


def test_a_model_moves_an_installed_release_but_not_a_named_one(doctor, venv, pips_wheel, tmp_path):
    venv.unpack(pips_wheel)
    plan = ("plan", "--offline", "--model")
    assert doctor(*plan, model_of(tmp_path, "llama")).json["plan"]["engine_version"] == "0.3.16"
    model = model_of(tmp_path, "qwen35")
    assert doctor(*plan, model).json["plan"]["engine_version"] == "0.3.38"
    named = doctor(*plan, model, "--engine-version", "0.3.16")
    assert named.summary == (1, None, "model-newer-than-runtime")
    (command,) = named.faults[0]["fix"]["commands"]
    assert doctor("plan", *shlex.split(command)[2:]).json["plan"]["engine_version"] == "0.3.38"


@pytest.mark.slow
def test_a_model_that_no_allowed_release_loads_installs_nothing(doctor, venv, tmp_path):
    setup = ("setup", "--yes", "--offline", "--model")
    unknown = doctor(*setup, model_of(tmp_path, "of-the-future"))
    assert (unknown.status, unknown.faults[0]["fix"]["commands"]) == (1, [])
    assert "No release loads it yet" in unknown.faults[0]["fix"]["text"]
    (doctor.cwd / "requirements.txt").write_text("llama-cpp-python<=0.3.16\n")
    assert "widen that first" in doctor(*setup, model_of(tmp_path, "qwen35")).faults[0]["fix"]["text"]
    assert doctor(*setup, tmp_path / "absent.gguf").status == 2
    assert venv.packages == []


def test_a_good_setup_ends_in_ten_lines_and_names_a_skipped_source_once(served, venv, publish):
    publish("0.3.34")
    publish("0.3.35", cuda_arch=None)
    result = served.text(*READY_MADE, "--yes")
    assert len(result.stdout.splitlines()) <= 10
    assert (result.stdout + result.stderr).count("index cu124 was not taken") == 1


@pytest.mark.slow
def test_a_release_newer_than_the_tables_is_taken_once_its_wheel_is_listed(served, publish):
    publish("0.3.99", cuda_arch=None)
    assert served("plan").json["plan"]["engine_version"] == "0.3.38"
    publish("0.3.99")
    assert served("plan").json["plan"]["engine_version"] == "0.3.99"


@pytest.mark.slow
def test_diagnose_names_another_release_only_where_the_installed_one_is_a_dead_end(doctor, tmp_path):
    def diagnosed(version):
        target = replace(WINDOWS_PYTHON, packages={"llama-cpp-python": version})
        machine = machines.machine(
            system=machines.WINDOWS, compilers=(), nvidia=machines.nvidia("8.9"), target=target
        )
        engine = Engine(
            package="llama_cpp",
            library_dir="lib",
            binary=replace(CUDA_FOR_WINDOWS, backends=("cpu",), cuda_cubins=(), needs=(), cuda_major=None),
        )
        result = doctor("diagnose", "--machine", machines.write_profile(tmp_path / "m.json", machine, engine))
        assert result.cause == "cpu-only-build"
        return result

    assert "--engine-version 0.3.22" in diagnosed("0.3.16").faults[0]["fix"]["commands"][-1]
    assert not re.search(r"0\.3\.(?!32)\d", diagnosed("0.3.32").stdout)


@pytest.mark.slow
def test_only_a_file_that_is_gone_leads_to_another_release(doctor, venv, host):
    setup = ("setup", "--yes", "--no-compile", "--engine-version", "0.3.33")
    ours = doctor.with_env(LLAMA_DOCTOR_ARCHIVE_TABLE=None, LLAMA_DOCTOR_ARCHIVE_MIRROR=host.url)
    assert "--engine-version 0.3.34" in ours(*setup).faults[0]["fix"]["commands"][0]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable = ours.with_env(LLAMA_DOCTOR_ARCHIVE_MIRROR=f"http://127.0.0.1:{closed.getsockname()[1]}")
        faults = unreachable(*setup).faults
    assert [(fault["code"], fault["fix"]["commands"]) for fault in faults] == [("download-failed", [])]


@pytest.mark.slow
def test_a_new_user_whose_two_releases_fail_is_told_of_a_third(served, venv, publish):
    publish("0.3.33")
    publish("0.3.34", cuda_arch=75)
    publish("0.3.35", cuda_arch=75)
    (served.cwd / "requirements.txt").write_text("llama-cpp-python<=0.3.35\n")
    (command,) = served(*READY_MADE, "--yes").faults[0]["fix"]["commands"]
    assert (paste(served, command).summary, release(venv)) == ((0, "gpu", None), "0.3.33")


def test_the_way_out_and_the_compilers_installer_are_separate_fixes(doctor, tmp_path):
    card = machines.machine(system=machines.WINDOWS, compilers=(), nvidia=machines.nvidia("8.9"))
    profile = machines.write_profile(tmp_path / "m.json", card)
    findings = doctor("plan", "--machine", profile, "--engine-version", "0.3.16").json["findings"]
    commands = {found["code"]: found["fix"]["commands"] for found in findings if found["fix"]}
    assert commands["compiler-missing"] == ["llama-doctor setup --engine-version 0.3.22"]
    assert commands["other-way"][0].startswith("winget install")


@pytest.mark.slow
def test_build_takes_a_release_for_the_model_too(doctor, compiler, tmp_path):
    build = ("build", "--dry-run", "--offline", "--backend", "cpu", "--model", model_of(tmp_path, "qwen35"))
    assert "cpu-0.3.38-" in doctor.text(*build, "--upgrade").stdout
    refused = doctor(*build, "--engine-version", "0.3.16")
    assert (refused.cause, refused.faults[0]["fix"]["commands"]) == ("model-newer-than-runtime", [])
