"""Environments share large libraries through the cache, and none can spoil them for a later install."""

import gzip
import os
import random
import subprocess
import sys
import tarfile
import zipfile

import pytest
from llama_doctor.engines.library_archives import unpack_files
from llama_doctor.engines.receipt import is_as_recorded
from llama_doctor.engines.site_packages import record_rows
from llama_doctor.errors import InputError
from llama_doctor.sources.sharing import SHARED_FROM_BYTES

from .support import archives, packages
from .support.environments import Environment

SETUP = ("setup", "--yes", "--no-compile")
PADDING = random.Random(1).randbytes(SHARED_FROM_BYTES)
LIBRARY = "llama_cpp/lib/libllama.so"
TWINS = ("llama_cpp/lib/libllama.so.0", "lib/libllama.so", "bin/libllama.so")


def pad(library):
    with library.open("ab") as stream:
        stream.write(PADDING)


@pytest.fixture
def large_wheel(cpu_wheel, tmp_path):
    """Like the maintainers' wheels, it holds its library under several names and in several folders."""
    library = (cpu_wheel.parent / "built/libllama.so").read_bytes() + PADDING
    return packages.engine_wheel(tmp_path / "wheel", extra=dict.fromkeys((LIBRARY, *TWINS), library))


@pytest.fixture
def built(compiler, index, tmp_path):
    archives.binding_source(index)
    folder = archives.libraries(tmp_path / "built")
    pad(folder / "libllama.so")
    return folder


@pytest.fixture(params=["wheel", "archive"])
def engine(request, tmp_path):
    if request.param == "wheel":
        return ("--wheel", request.getfixturevalue("large_wheel"))
    archive = archives.pack(request.getfixturevalue("built"), tmp_path / "libraries.tar.gz")
    return ("--libraries", archive, "--engine-version", archives.RELEASE)


def installed_in(name, doctor, *options):
    environment = Environment.create(doctor.cwd / name)
    result = doctor(*SETUP, *options, "--python", environment.python)
    assert result.status == 0, result.stdout
    return environment


def inode(environment, name=LIBRARY):
    return (environment.site_packages / name).stat().st_ino


def matches_record(environment):
    (metadata,) = environment.site_packages.glob("llama_cpp_python-*.dist-info")
    return all(is_as_recorded(metadata.parent / name, *rest) for name, *rest in record_rows(metadata))


@pytest.mark.slow_after_first
def test_two_environments_share_the_library_and_no_python_file(doctor, engine):
    first, second = (installed_in(name, doctor, *engine, "--no-proof") for name in ("a", "b"))
    assert inode(first) == inode(second)
    assert all(path.stat().st_nlink == 1 for path in second.site_packages.rglob("*.py"))
    assert matches_record(second)


@pytest.mark.slow
def test_each_environment_outlives_the_other_and_the_cache(doctor, engine):
    first, second, third = (installed_in(name, doctor, *engine, "--no-proof") for name in "abc")
    assert doctor("rollback", "--yes", "--python", first.python).status == 0
    uninstall = ("-m", "pip", "--python", second.python, "uninstall", "-qy", "llama-cpp-python")
    subprocess.run([sys.executable, *uninstall], check=True)
    assert not list(second.site_packages.rglob("libllama*"))
    cleaned = doctor("cache", "clean").json["cache"]
    assert ("unpacked" in [entry["section"] for entry in cleaned["removed"]], cleaned["kept"]) == (True, [])
    again = doctor(*SETUP, *engine, "--python", third.python)
    assert (again.summary, again.json["changed"]) == ((0, "cpu", None), False)


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["same size", "overwritten with an older file"])
def test_an_edit_in_one_environment_reaches_no_later_install(doctor, engine, edit):
    first = installed_in("a", doctor, *engine, "--no-proof")
    library = first.site_packages / LIBRARY
    original = library.read_bytes()
    edited = original[:-1] + b"?" if edit == "same size" else b"mine"
    library.write_bytes(edited)
    if edit != "same size":
        os.utime(library, (1, 1))
    second = installed_in("b", doctor, *engine)
    assert ((second.site_packages / LIBRARY).read_bytes(), library.read_bytes()) == (original, edited)
    assert doctor(*SETUP, *engine, "--python", first.python).json["changed"]
    assert library.read_bytes() == original
    assert doctor("rollback", "--yes", "--python", first.python).status == 0
    assert library.read_bytes() == edited


def test_a_wheels_duplicates_are_one_file(doctor, large_wheel):
    environment = installed_in("a", doctor, "--wheel", large_wheel)
    assert {inode(environment, name) for name in TWINS} == {inode(environment)}


def test_a_damaged_large_library_is_refused_and_not_kept(doctor, venv, large_wheel, tmp_path):
    large_wheel.write_bytes(large_wheel.read_bytes().replace(PADDING[:16], bytes(16)))
    assert (doctor(*SETUP, "--wheel", large_wheel).cause, venv.packages) == ("wheel-corrupt", [])
    assert not list(tmp_path.glob("cache/unpacked/*/"))


@pytest.mark.slow
def test_the_users_own_folder_is_copied_once(doctor, built):
    engine = ("--libraries", built, "--engine-version", archives.RELEASE)
    first, second = (installed_in(name, doctor, *engine, "--no-proof") for name in "ab")
    assert inode(first) == inode(second) != (built / "libllama.so").stat().st_ino
    assert matches_record(second)


@pytest.mark.slow
def test_a_cache_on_another_device_gives_one_copy(doctor, large_wheel, unshare, tmp_path):
    (tmp_path / "cache").mkdir()
    script = f'mount -t tmpfs none {tmp_path}/cache && exec "$@"'
    elsewhere = doctor.inside("unshare", "-rm", "sh", "-c", script, "sh")
    environment = installed_in("a", elsewhere, "--wheel", large_wheel)
    assert (environment.site_packages / LIBRARY).stat().st_nlink == 1 + len(TWINS)
    assert matches_record(environment)


@pytest.mark.slow
def test_an_edited_cuda_runtime_is_fetched_again(gpu_doctor, cuda_wheel):
    runtime = "llama_cpp/lib/libcublas.so.12"
    first = installed_in("a", gpu_doctor, "--wheel", cuda_wheel, "--no-proof")
    original = (first.site_packages / runtime).read_bytes()
    (first.site_packages / runtime).write_bytes(bytes(len(original)))
    second = installed_in("b", gpu_doctor, "--wheel", cuda_wheel)
    assert (second.site_packages / runtime).read_bytes() == original


@pytest.mark.slow
def test_a_wheelhouse_gets_every_name_of_the_library(doctor, large_wheel, tmp_path):
    assert doctor("build", "--backend", "cpu", "--wheel", large_wheel, "--out", tmp_path / "out").status == 0
    with zipfile.ZipFile(next(tmp_path.glob("out/files/*/llama_cpp_python*.whl"))) as wheel:
        assert wheel.read(LIBRARY) == wheel.read(TWINS[0])
        assert wheel.read(LIBRARY).endswith(PADDING)


@pytest.fixture
def tar_bytes(tmp_path):
    (tmp_path / "libllama.so").write_bytes(PADDING)
    with tarfile.open(tmp_path / "plain.tar", "w") as tar:
        tar.add(tmp_path / "libllama.so", "a/libllama.so")
        tar.add(tmp_path / "libllama.so", "a/libggml.so")
    return (tmp_path / "plain.tar").read_bytes()


def test_gzip_in_several_streams_with_padding_is_read(tar_bytes, tmp_path):
    streams = [gzip.compress(part) + bytes(100_000) for part in (tar_bytes[:70_000], tar_bytes[70_000:])]
    (tmp_path / "a.tar.gz").write_bytes(b"".join(streams))
    expected = dict.fromkeys(("a/libllama.so", "a/libggml.so"), archives.sha256(tmp_path / "libllama.so"))
    assert unpack_files(tmp_path / "a.tar.gz", tmp_path / "out") == expected


@pytest.mark.parametrize("kept", [2, 30, 500_000, -9, -1])
def test_gzip_that_is_cut_short_is_refused(tar_bytes, tmp_path, kept):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(tar_bytes)[:kept])
    with pytest.raises(InputError, match="not a whole"):
        unpack_files(tmp_path / "a.tar.gz", tmp_path / "out")
