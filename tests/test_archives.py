"""Engines made from llama.cpp's release archives and from --libraries, on the stand-in."""

import json
import shutil
import tarfile
import zipfile
from dataclasses import replace

import pytest
from llama_doctor import facts

from .support import archives, machines, packages
from .support.archives import RELEASE, SAME_LAYOUT, TAG

SETUP = ("setup", "--yes", "--no-compile", "--engine-version", RELEASE)
OTHER_COMMIT = "abcdef012"


@pytest.fixture
def doctor(doctor, compiler, index, mirror, host):
    archives.binding_source(index)
    return doctor.with_env(LLAMA_DOCTOR_ARCHIVE_MIRROR=host.url, LLAMA_DOCTOR_ARCHIVE_TABLE=mirror.table)


@pytest.fixture(scope="module")
def built(compiler, tmp_path_factory):
    return archives.libraries(tmp_path_factory.mktemp("libraries") / "bin")


def origin(venv):
    return json.loads((venv.site_packages / ".llama-doctor/receipt.json").read_text())["libraries"]


def test_an_archive_becomes_an_ordinary_package(doctor, venv, mirror, built):
    archive = mirror.publish(built)
    result = doctor(*SETUP)
    assert (result.summary, result.json["plan"]["source"]) == ((0, "cpu", None), "prebuilt")
    installed = sorted(path.name for path in (venv.site_packages / "llama_cpp/lib").iterdir())
    assert installed == ["LICENSE", "libllama.so", "libmtmd.so"]
    assert origin(venv) | {"location": ""} == {
        "name": archive.name,
        "location": "",
        "sha256": archives.sha256(archive),
        "checked_by": "host-digest",
    }
    assert doctor("plan").json["plan"]["source"] == "installed"
    assert doctor("rollback", "--yes").status == 0
    assert venv.packages == []
    assert doctor(*SETUP, "--offline").summary == (0, "cpu", None)
    venv.pip("uninstall", "--yes", "llama-cpp-python")
    assert not list((venv.site_packages / "llama_cpp").rglob("*.so"))


@pytest.mark.slow
def test_a_pin_outranks_the_hosts_digest(doctor, venv, mirror, built):
    archive = mirror.publish(built)
    mirror.list_builds("ubuntu-x64", pins={archive.name: "0" * 64})
    assert (doctor(*SETUP).cause, venv.packages) == ("hash-mismatch", [])
    mirror.list_builds("ubuntu-x64", pins={archive.name: archives.sha256(archive)})
    assert (doctor(*SETUP).status, origin(venv)["checked_by"]) == (0, "pin")


@pytest.mark.slow
def test_without_any_hash_plain_http_is_refused(doctor, venv, mirror, built, host):
    archive = mirror.publish(built, digest=False)
    assert (doctor(*SETUP).cause, venv.packages) == ("download-unverifiable", [])
    url = f"{host.url}/{TAG}/{archive.name}"
    assert doctor(*SETUP, "--libraries", url).cause == "download-unverifiable"
    assert doctor(*SETUP, "--libraries", f"{url}#sha256={archives.sha256(archive)}").status == 0


@pytest.mark.slow
def test_a_missing_compiler_is_no_news_once_an_archive_is_installed(doctor, venv, mirror, built):
    mirror.publish(built)
    broken = doctor.with_env(CC="/absent/cc", CXX="/absent/c++")
    assert "compiler-missing" in broken("plan", "--engine-version", RELEASE).codes
    result = broken("setup", "--yes", "--engine-version", RELEASE)
    assert (result.status, "compiler-missing" in result.codes) == (0, False)


def test_a_mirror_may_be_a_folder(doctor, venv, mirror, built):
    mirror.publish(built, digest=False)
    assert doctor.with_env(LLAMA_DOCTOR_ARCHIVE_MIRROR=mirror.folder)(*SETUP).status == 0
    assert origin(venv)["checked_by"] == "local"


def test_the_newest_release_gives_way_to_one_that_has_an_archive(doctor, venv, mirror, built, index):
    mirror.publish(built)
    archives.binding_source(index, "9.1.0")
    plan = doctor("setup", "--yes").json["plan"]
    assert (plan["engine_version"], plan["source"]) == (RELEASE, "prebuilt")
    assert "9.1.0" in plan["engine_version_reason"]


@pytest.mark.slow
def test_a_cuda_archive_brings_its_own_runtime_only_if_there_is_none(doctor, mirror, venv, tmp_path, host):
    mirror.list_builds("ubuntu-cuda-12.8-x64")
    name = f"llama-{TAG}-bin-ubuntu-cuda-12.8-x64.tar.gz"
    mirror.publish(archives.libraries(tmp_path / "made", cuda_arch=89), name)
    mirror.publish(tmp_path / "made-cuda", f"cudart-{name}")
    # These archives need the C library of Ubuntu 24.04, which the stand-in does not.
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os\nos.confstr = lambda _: 'glibc 2.39'\n")
    card = doctor.with_nvidia(driver="560.35.03", cuda="12.6").with_env(PYTHONPATH=tmp_path / "site")
    result = card(*SETUP)
    assert result.summary == (0, "gpu", None)
    assert any("cuBLAS" in download["what"] for download in result.json["plan"]["downloads"])
    assert (venv.site_packages / "llama_cpp/lib/libcublas.so.12").is_file()
    card("rollback", "--yes")
    shutil.rmtree(tmp_path / "cache")
    (mirror.folder / TAG / f"cudart-{name}").unlink()
    files = {
        f"nvidia/cublas/lib/{path.name}": path.read_bytes() for path in (tmp_path / "made-cuda").iterdir()
    }
    venv.add(packages.write_wheel(tmp_path, "nvidia-cublas-cu12", "12.8.3", files))
    assert card(*SETUP).summary == (0, "gpu", None)


def test_with_no_compiler_vulkan_follows_the_refused_cuda_engines(doctor, tmp_path):
    card = machines.machine(system=machines.WINDOWS, compilers=(), nvidia=machines.nvidia("8.9"))
    profile = machines.write_profile(tmp_path / "m.json", replace(card, vulkan=machines.vulkan("nvidia")))
    plan = ("plan", "--machine", profile, "--engine-version", "0.3.38")
    sources = doctor(*plan).json["plan"]["sources"]
    assert [source["backend"] for source in sources] == ["cuda", "cuda", "vulkan"]
    assert {source["backend"] for source in doctor(*plan, "--backend", "cuda").json["plan"]["sources"]} == {
        "cuda"
    }


def test_vulkan_follows_a_cuda_build_that_fails(doctor, tmp_path):
    card = machines.machine(nvidia=machines.nvidia("8.9"), vulkan=machines.vulkan("nvidia"))
    plan = (
        "plan",
        "--machine",
        machines.write_profile(tmp_path / "m.json", card),
        "--engine-version",
        "0.3.38",
    )
    order = [(source["backend"], source["source"]) for source in doctor(*plan).json["plan"]["sources"]]
    assert order[-2:] == [("cuda", "build"), ("vulkan", "prebuilt")]
    assert len(doctor(*plan, "--from-source").json["plan"]["sources"]) == 1


def test_no_compile_with_nothing_ready_made_names_the_release_that_is(doctor, tmp_path):
    card = machines.machine(system=machines.WINDOWS, nvidia=machines.nvidia("12.0"), vulkan=facts.Vulkan())
    profile = machines.write_profile(tmp_path / "m.json", card)
    ours = doctor.with_env(LLAMA_DOCTOR_ARCHIVE_TABLE=None)
    result = ours("plan", "--machine", profile, "--engine-version", "0.3.16", "--no-compile")
    assert result.summary == (1, None, "no-ready-made-engine")
    assert result.faults[0]["fix"]["commands"][0].endswith("--engine-version 0.3.22 --no-compile")
    assert "as has the newest, 0.3.38" in result.faults[0]["fix"]["text"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("changes", "evidence"),
    [
        ({"symbol": "llama_renamed"}, "llama_max_devices"),
        ({"layout": SAME_LAYOUT | {"void *more": 0}}, "40 bytes in the library and 32 in the binding"),
        ({"layout": {"int n_ctx": 512, "int new": 1} | SAME_LAYOUT}, "a field at byte 4"),
        ({"layout": {"long a": 1, "long b": 0, "int c": 0, "int d": 7, "long e": 0}}, "offload is not where"),
    ],
)
def test_libraries_that_differ_from_the_binding_are_refused(doctor, venv, tmp_path, changes, evidence):
    folder = archives.libraries(tmp_path / "other", OTHER_COMMIT, **changes)
    result = doctor(*SETUP, "--libraries", folder)
    assert (result.summary, venv.packages) == ((1, "failed", "binding-library-mismatch"), [])
    assert evidence in " ".join(result.faults[0]["evidence"])


@pytest.mark.slow
def test_a_wrong_layout_is_found_in_libraries_that_need_the_cuda_runtime(doctor, venv, tmp_path):
    layout = SAME_LAYOUT | {"void *more": 0}
    folder = archives.libraries(tmp_path / "made", OTHER_COMMIT, layout, cuda_arch=89)
    runtime = {
        f"nvidia/cublas/lib/{path.name}": path.read_bytes() for path in (tmp_path / "made-cuda").iterdir()
    }
    venv.add(packages.write_wheel(tmp_path, "nvidia-cublas-cu12", "12.8.3", runtime))
    before = venv.snapshot()
    result = doctor.with_nvidia()(*SETUP, "--libraries", folder)
    assert (result.cause, venv.snapshot()) == ("binding-library-mismatch", before)


@pytest.mark.slow
def test_a_file_name_says_nothing_of_the_commit(doctor, venv, mirror, tmp_path):
    mirror.publish(archives.libraries(tmp_path / "other", OTHER_COMMIT, SAME_LAYOUT | {"void *more": 0}))
    assert doctor(*SETUP).cause == "binding-library-mismatch"


@pytest.mark.slow
def test_another_commit_with_the_same_interface_is_taken(doctor, venv, tmp_path):
    folder = archives.libraries(tmp_path / "build/bin", OTHER_COMMIT, mtmd=False)
    assert doctor(*SETUP, "--libraries", tmp_path / "build").summary == (0, "cpu", "mtmd-missing")
    assert not doctor(*SETUP, "--libraries", folder).json["changed"]


@pytest.mark.slow
def test_diagnose_finds_a_wrong_layout_although_the_generation_passes(doctor, venv, built, tmp_path):
    doctor(*SETUP, "--libraries", built)
    other = archives.libraries(tmp_path / "other", OTHER_COMMIT, SAME_LAYOUT | {"void *more": 0})
    assert doctor.with_env(LLAMA_CPP_LIB_PATH=built)("diagnose").summary == (0, "cpu", None)
    assert doctor.with_env(LLAMA_CPP_LIB_PATH=other)("diagnose").summary == (
        1,
        "cpu",
        "binding-library-mismatch",
    )
    shutil.copy(other / "libllama.so", venv.site_packages / "llama_cpp/lib")
    assert "binding-library-mismatch" in [found["code"] for found in doctor("diagnose").faults]


@pytest.mark.slow
def test_openmp_that_is_absent_and_cannot_be_fetched_is_named(doctor, venv, built, unshare, tmp_path):
    doctor(*SETUP, "--libraries", built)
    folder = shutil.copytree(built, tmp_path / "parallel", symlinks=True)
    source = "int omp_get_max_threads(void); int threads(void) { return omp_get_max_threads(); }"
    source += archives.defaults("mtmd_context_params_default", SAME_LAYOUT)
    packages.shared_library(folder / "libmtmd.so", source, "-fopenmp")
    given = (*SETUP, "--offline", "--libraries", folder)
    result = archives.without_openmp(doctor)(*given)
    assert (result.cause, result.json["changed"]) == ("openmp-missing", False)
    assert doctor(*given).summary == (0, "cpu", None)


@pytest.mark.slow
def test_a_zip_as_windows_makes_one(doctor, venv, built, tmp_path):
    with zipfile.ZipFile(tmp_path / "My Libraries ü.zip", "w") as archive:
        for path in built.iterdir():
            archive.writestr(f"build\\bin\\{path.name}", path.read_bytes())
    assert doctor(*SETUP, "--libraries", tmp_path / "My Libraries ü.zip").summary == (0, "cpu", None)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["absent", "text", "cut", "flipped", "empty", "escaping", "two"])
def test_libraries_that_cannot_be_read_are_refused(doctor, venv, built, tmp_path, kind):
    path = tmp_path / "given.tar.gz"
    data = archives.pack(built, tmp_path / "whole.tar.gz").read_bytes()
    contents = {"text": b"<html>Not Found</html>", "cut": data[:-300], "flipped": data[:-6] + bytes(6)}
    if kind in contents:
        path.write_bytes(contents[kind])
    elif kind != "absent":
        with tarfile.open(path, "w:gz") as tar:
            for name in {"empty": [], "escaping": ["../../../outside"], "two": ["cuda", "vulkan"]}[kind]:
                tar.add(built, name)
    result = doctor(*SETUP, "--libraries", path)
    assert (result.status, result.cause, venv.packages) == (2, "input-unreadable", [])
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("grown", [False, True])
def test_a_libmtmd_with_another_layout_is_left_out_and_text_still_runs(doctor, venv, tmp_path, grown):
    layout = SAME_LAYOUT | ({"void *progress": 0} if grown else {})
    folder = archives.libraries(tmp_path / "bin", commit=OTHER_COMMIT, mtmd=layout)
    assert doctor(*SETUP, "--libraries", folder).summary == (0, "cpu", "mtmd-mismatch" if grown else None)
    assert (venv.site_packages / "llama_cpp/lib/libmtmd.so").exists() != grown


@pytest.mark.slow
def test_an_engine_with_an_earlier_loader_is_installed_again(doctor, venv, mirror, built):
    mirror.publish(built)
    doctor(*SETUP)
    package, record = venv.site_packages / "llama_cpp", next(venv.site_packages.glob("llama_cpp_*/RECORD"))
    loader = (package / "_engine_loader.py").read_text()
    (package / "_engine_loader.py").write_text(f"{loader}# as another release wrote it\n")
    rows = record.read_text().splitlines()
    record.write_text(
        "\n".join(row.partition(",")[0] + ",," if "_engine_loader" in row else row for row in rows)
    )
    assert doctor(*SETUP).json["changed"]
    assert (package / "_engine_loader.py").read_text() == loader


def test_inspect_reads_a_release_archive(doctor, mirror, built):
    assert doctor("inspect", mirror.publish(built)).json["binary"]["backends"] == ["cpu"]
