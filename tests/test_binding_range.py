"""The binding comes from a pinned range of its source archive, and from the whole only where that fails."""

import io
import random
import shutil
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from llama_doctor import recipes
from llama_doctor.cache import Cache, files_under
from llama_doctor.progress import Progress
from llama_doctor.sources.binding import fetch_binding, unpack_binding
from llama_doctor.sources.source_archive import SourceArchive, fetch_source
from llama_doctor.sources.workspace import Workspace

from scripts.binding_range import find_range, record_range

from .support import archives
from .support.archives import COMMIT, RELEASE

SETUP = ("setup", "--yes", "--no-compile", "--backend", "cpu", "--engine-version", RELEASE)
WITH_TABLE = """
import msgspec, runpy
from llama_doctor import recipe_schema, recipes
recipes.bindings = lambda: msgspec.toml.decode(open({!r}).read(), type=recipe_schema.Bindings)
runpy.run_module("llama_doctor", run_name="__main__")
"""


@dataclass(frozen=True)
class Published:
    archive: Path
    start: int
    size: int
    table: Path


@pytest.fixture
def published(host, tmp_path):
    """A source archive laid out as the real ones are, on an index that serves ranges, and its table."""
    with tarfile.open(archives.binding_source(tmp_path / "plain")) as tar:
        files = {member.name.partition("/")[2]: tar.extractfile(member).read() for member in tar}
    noise, readme = random.Random(1).randbytes, b"# The binding\n"
    first = {name: files.pop(name) for name in list(files) if name.startswith(".git")}
    first |= {".git/pack": noise(900_000), "LICENSE.md": b"MIT", "README.md": readme}
    last = {"vendor/engine": noise(900_000), "PKG-INFO": files.pop("PKG-INFO") + b"\n" + readme}
    archive = host.folder / f"simple/llama-cpp-python/llama_cpp_python-{RELEASE}.tar.gz"
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:gz") as tar:
        for name, data in (first | files | last).items():
            member = tarfile.TarInfo(f"llama_cpp_python-{RELEASE}/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    pinned, header = find_range(SourceArchive(archive, ""), RELEASE, tmp_path / "trial")
    table = tmp_path / "bindings.toml"
    table.write_text('source = ""\n[releases]\n[headers]\n')
    record_range(RELEASE, pinned, header, table)
    return Published(archive, pinned.start, pinned.bytes, table)


@pytest.fixture
def doctor(doctor, compiler, host, mirror, published, tmp_path):
    mirror.publish(archives.libraries(tmp_path / "built"))
    launcher = (doctor.launcher[0], "-c", WITH_TABLE.format(str(published.table)))
    return replace(doctor, launcher=launcher).with_env(
        LLAMA_DOCTOR_ARCHIVE_TABLE=mirror.table,
        LLAMA_DOCTOR_ARCHIVE_MIRROR=mirror.folder,
        PIP_NO_INDEX=None,
        PIP_INDEX_URL=f"{host.url}/simple".replace("://", "://me:secret@"),
    )


def ranges_asked(host):
    return [request["Range"] for request in host.storage_requests]


def binding_downloads(result):
    downloads = result.json["plan"]["sources"][0]["downloads"]
    return [found["size_mb"] for found in downloads if "source" in found["what"]]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in files_under(folder)}


def test_only_the_range_is_asked_for_and_the_cache_keeps_it(doctor, venv, host, published, tmp_path):
    result = doctor(*SETUP)
    assert (result.summary, binding_downloads(result)) == ((0, "cpu", None), [1])
    assert ranges_asked(host) == [f"bytes={published.start}-{published.start + published.size - 1}"]
    assert published.size < 100_000
    assert all("Authorization" in request for request in host.front_requests)
    assert "secret" not in result.stdout + result.stderr
    doctor("rollback", "--yes")
    again = doctor(*SETUP, "--offline", "--no-proof")
    assert (again.status, binding_downloads(again), len(host.storage_requests)) == (0, [], 1)
    assert doctor("cache", "clean").json["cache"]["kept"] == []


@pytest.mark.slow
def test_the_package_is_the_one_that_the_whole_archive_gives(doctor, venv, host, published, tmp_path):
    doctor(*SETUP, "--no-proof")
    from_range = [contents(folder) for folder in sorted(venv.site_packages.glob("llama_cpp*"))]
    doctor("rollback", "--yes")
    published.table.write_text('source = ""\n[releases]\n[headers]\n')
    doctor(*SETUP, "--no-proof")
    assert ranges_asked(host)[1:] == [None]
    assert [contents(folder) for folder in sorted(venv.site_packages.glob("llama_cpp*"))] == from_range


@pytest.mark.slow_after_first
@pytest.mark.parametrize("fault", ["no ranges", "wrong bytes", "other range", "too long", "refused"])
def test_the_whole_archive_is_fetched_where_the_range_fails(doctor, venv, host, published, fault):
    span = f"bytes {published.start}-{published.start + published.size - 1}/*"
    answer = {
        "no ranges": (200, published.archive.read_bytes(), {}),
        "wrong bytes": (206, bytes(published.size), {"Content_Range": span}),
        "other range": (206, bytes(10), {"Content_Range": "bytes 0-9/*"}),
        "too long": (206, published.archive.read_bytes()[published.start :], {"Content_Range": span}),
        "refused": (416, b"", {}),
    }[fault]
    host.answers[f"/{published.archive.relative_to(host.folder)}"] = [answer]
    assert doctor(*SETUP, "--no-proof").status == 0
    assert ranges_asked(host) == [None]


@pytest.mark.slow
def test_a_folder_as_the_index_gives_the_range_too(doctor, venv, index, published, tmp_path):
    shutil.copy(published.archive, index)
    assert doctor.with_env(PIP_NO_INDEX="1")(*SETUP, "--no-proof").status == 0
    assert not list(tmp_path.glob("cache/downloads/source-*/*"))


def test_the_engines_commit_is_read_from_the_archive(published, tmp_path):
    assert unpack_binding(SourceArchive(published.archive, ""), tmp_path / "tree") == COMMIT


def test_an_archive_with_no_stored_block_before_the_binding_has_no_range(tmp_path):
    archive = SourceArchive(archives.binding_source(tmp_path / "plain"), "")
    assert find_range(archive, RELEASE, tmp_path / "trial") is None


def test_the_table_agrees_with_the_others():
    table = recipes.bindings()
    for version, pinned in table.releases.items():
        assert pinned.start + pinned.bytes <= recipes.releases().archives[version].bytes
        assert "\nVersion: {version}\n" in table.headers[pinned.header]


@pytest.mark.long
@pytest.mark.parametrize("version", ["0.3.16", "0.3.38"])
def test_the_package_index_serves_a_range_that_equals_the_whole(version, tmp_path):
    small = fetch_binding(version, tmp_path, Workspace(Cache(tmp_path / "cache"), Progress()))
    whole = fetch_source(version, Workspace(Cache.default(), Progress()))
    assert small.path.stat().st_size < 3 * 10**6
    assert unpack_binding(small, tmp_path / "small") == unpack_binding(whole, tmp_path / "whole")
    assert contents(tmp_path / "small") == contents(tmp_path / "whole")
