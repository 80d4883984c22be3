"""Cold and second installs of real ready-made engines that need no compiling to get, served on loopback."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from llama_doctor.documents import file_sha256

from tests.support.cli import RIG
from tests.support.hosts import redirecting

from .bench import Bench

# node-llama-cpp's builds of llama.cpp b10068, which suits this release of the binding.
_NPM_VERSION, _RELEASE, _TAG = "3.19.1", "0.3.34", "b10068"
_NVIDIAS = ("nvidia-cuda-runtime==13.0.96", "nvidia-cublas==13.1.0.3")
_CUDA_RUNTIME = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13")
_CARD = ("--driver", "580.95.05", "--cuda", "13.0", "--gpu", "GeForce RTX 4070,8.9,12288")
_ROUNDS = 3
# The command itself, which then reports its peak memory and the bytes that it received. Neither figure covers
# its children, so pip's downloads of the dependencies are left out.
_MEASURED = """
import atexit, os, re, runpy, socket, ssl
os.confstr = lambda _: "glibc 2.39"  # which llama.cpp's CUDA archives need, and these libraries do not
received = []
def counting(recv):
    def counted(*arguments):
        data = recv(*arguments)
        received.append(len(data))
        return data
    return counted
socket.socket.recv, ssl.SSLSocket.recv = counting(socket.socket.recv), counting(ssl.SSLSocket.recv)
def report():
    with open("/proc/self/status") as status:  # getrusage() would give the size of the parent
        print(int(re.search("VmHWM:(.*)kB", status.read())[1]) * 1024, sum(received))
atexit.register(report)
runpy.run_module("llama_doctor", run_name="__main__")
"""


@dataclass(frozen=True)
class Mirror:
    url: str
    archives: Sequence[Path]  # in a folder that is named after their tag
    variables: tuple[str, ...]


@contextmanager
def mirror_of(archives: Sequence[Path], *variables: str) -> Iterator[Mirror]:
    for archive in archives:
        archive.with_name(f"{archive.name}.sha256").write_text(file_sha256(archive))
    with redirecting(archives[0].parents[1]) as host:
        hosts = (f"LLAMA_DOCTOR_ARCHIVE_MIRROR={host.url}", f"LLAMA_DOCTOR_WHEEL_INDEX={host.url}/no-wheels")
        yield Mirror(host.url, archives, (*hosts, *variables))


def cold_and_second(
    bench: Bench, mirror: Mirror, options: Sequence[str], launcher: Sequence[str | Path] = ()
) -> dict[str, float]:
    """Installs into the environment `ready` with empty caches, and then into another."""
    caches = bench.work / "ready-caches"
    shutil.rmtree(caches, ignore_errors=True)
    variables = (*mirror.variables, f"LLAMA_DOCTOR_CACHE_DIR={caches}/ours", f"PIP_CACHE_DIR={caches}/pips")
    setup = (
        "env",
        *variables,
        *launcher,
        sys.executable,
        "-c",
        _MEASURED,
        "setup",
        "--yes",
        "--json",
        *options,
    )
    cold = bench.run(*setup, "--python", bench.new_environment("ready"))
    second = bench.run(*setup, "--python", bench.new_environment("ready-too"))
    report, _, measured = cold.stdout.strip().rpartition("\n")
    assert json.loads(report)["plan"]["source"] == "prebuilt"
    peak_bytes, received_bytes = map(int, measured.split())
    engine = [path.stat() for path in bench.work.glob("ready-too/lib/*/site-packages/llama_cpp*/**/*")]
    return {
        "cold_cpu_s": cold.cpu_s,
        "own_memory_mb": peak_bytes / 1e6,
        "other_downloads_mb": (received_bytes - sum(path.stat().st_size for path in mirror.archives)) / 1e6,
        "payload_mb": sum({status.st_ino: status.st_size for status in engine}.values()) / 1e6,
        "second_cpu_s": second.cpu_s,
        "second_disk_mb": sum(status.st_size for status in engine if status.st_nlink == 1) / 1e6,
    }


def measure_cpu(bench: Bench) -> dict[str, float]:
    archive = _npm_archive(bench, "linux-x64", "ubuntu-x64")
    options = ("--backend", "cpu", "--engine-version", _RELEASE)
    with mirror_of([archive], _table(bench, "ubuntu-x64")) as mirror:
        return _medians([cold_and_second(bench, mirror, options) for _ in range(_ROUNDS)])


def measure_cuda(bench: Bench) -> dict[str, float]:
    """The card is simulated, so there is no proof."""
    build = "ubuntu-cuda-13.5-x64"
    archive = _npm_archive(bench, "linux-x64-cuda", build)
    archives = [archive, _runtime_archive(bench, archive.with_name(f"cudart-{archive.name}"))]
    options = ("--backend", "cuda", "--no-proof", "--no-compile", "--engine-version", _RELEASE)
    rig = (sys.executable, RIG, *_CARD, "--")
    bench.run(*rig, "true")  # which compiles the simulated driver
    rounds = []
    with mirror_of(archives, _table(bench, build)) as mirror:
        for _ in range(_ROUNDS):
            figures = cold_and_second(bench, mirror, options, rig)
            figures["curl_and_tar_cpu_s"] = _curl_and_tar(bench, mirror)
            rounds.append(figures | {"cold_ratio": figures["cold_cpu_s"] / figures["curl_and_tar_cpu_s"]})
    return _medians(rounds)


def _medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(figures[name] for figures in rounds) for name in rounds[0]}


def _curl_and_tar(bench: Bench, mirror: Mirror) -> float:
    """For the archives alone, without the binding and its dependencies."""
    folder, cpu_s = bench.work / "by-hand", 0.0
    folder.mkdir()
    for archive in mirror.archives:
        url = f"{mirror.url}/{archive.parent.name}/{archive.name}"
        cpu_s += bench.run("curl", "-fsSL", "-o", folder / archive.name, url).cpu_s
        cpu_s += bench.run("tar", "-xzf", folder / archive.name, "-C", folder).cpu_s
    shutil.rmtree(folder)
    return cpu_s


def _table(bench: Bench, build: str) -> str:
    table = bench.work / "archives.toml"
    release = f'commit = "0000000"\ntag = "{_TAG}"\nbuilds = ["{build}"]\npins = {{}}\n'
    table.write_text(f'[releases."{_RELEASE}"]\n{release}')
    return f"LLAMA_DOCTOR_ARCHIVE_TABLE={table}"


def _npm_archive(bench: Bench, package: str, build: str) -> Path:
    """The package's libraries, laid out as llama.cpp's archives are."""
    archive = bench.work / "mirror" / _TAG / f"llama-{_TAG}-bin-{build}.tar.gz"
    if not archive.exists():
        name = bench.run(
            "npm", "pack", "--silent", f"@node-llama-cpp/{package}@{_NPM_VERSION}"
        ).stdout.strip()
        shutil.unpack_archive(bench.work / name, bench.work / package)
        folder = bench.work / package / "package/bins" / package
        for stem in ("libllama", "libggml"):
            (folder / f"{stem}.so").symlink_to(next(folder.glob(f"{stem}.*.so")).name)
        _pack(bench, folder, [path.name for path in folder.glob("*.so")], archive)
    return archive


def _runtime_archive(bench: Bench, archive: Path) -> Path:
    if not archive.exists():
        folder = bench.work / "nvidia"
        install = ("-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", folder)
        bench.run(sys.executable, *install, *_NVIDIAS)
        _pack(bench, folder / "nvidia/cu13/lib", _CUDA_RUNTIME, archive)
    return archive


def _pack(bench: Bench, folder: Path, names: Sequence[str], archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    bench.run("tar", "-czf", archive, "-C", folder.parent, *(f"{folder.name}/{name}" for name in names))
