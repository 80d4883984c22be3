"""A wheel that carries its runtime libraries, so that any installer gives a working engine."""

import csv
import io
import re
import zipfile
from pathlib import Path
from typing import BinaryIO, cast

from installer.utils import copyfileobj_with_hashing

from ..facts import System
from ..versions import numbers

_STEM = "llama_cpp_python"
_OLDEST_MANYLINUX = 17
# For an unknown glibc. numpy has had no wheels for an older one since 2.3.
_USUAL_MANYLINUX = 28
_UNIX = 3  # as the maker of a zip's member, which gives its mode a meaning
_REWRITTEN = re.compile(r"[^/]+\.dist-info/(RECORD|WHEEL|METADATA|INSTALLER|REQUESTED|\w+\.json)")


def platform_tag(system: System) -> str:
    """The wheel's platform tag. It is never manylinux, since the C library is checked from the binary."""
    if system.os == "macos":
        major, minor = (*numbers(system.macos_version or "11"), 0)[:2]
        if major != 10:  # from macOS 11 on, tags name only the major release
            minor = 0
        return f"macosx_{major}_{minor}_{system.arch.replace('aarch64', 'arm64')}"
    if system.os == "windows":
        return "win_arm64" if system.arch == "aarch64" else "win_amd64"
    return f"{system.os}_{system.arch}"


def pip_platform_options(system: System) -> list[str]:
    """The options with which pip takes wheels for that system, and not for its own."""
    return [f"--platform={tag}" for tag in _accepted_tags(system)]


def _accepted_tags(system: System) -> list[str]:
    if system.libc == "musl":
        return [f"musllinux_1_{minor}_{system.arch}" for minor in (2, 1)]
    if system.libc != "glibc":
        return [platform_tag(system)]
    newest = (*numbers(system.libc_version or ""), 0, 0)[1] or _USUAL_MANYLINUX
    tags = [
        f"manylinux_2_{minor}_{system.arch}" for minor in range(min(newest, 99), _OLDEST_MANYLINUX - 1, -1)
    ]
    return [*tags, f"manylinux2014_{system.arch}"]


def wheel_name(version: str, system: System) -> str:
    return f"{_STEM}-{version}-py3-none-{platform_tag(system)}.whl"


def metadata_folder(version: str) -> str:
    return f"{_STEM}-{version}.dist-info"


def wheel_description(system: System) -> bytes:
    """The file WHEEL."""
    fields = "Wheel-Version: 1.0\nGenerator: llama-doctor\nRoot-Is-Purelib: false\n"
    return f"{fields}Tag: py3-none-{platform_tag(system)}\n".encode()


def pack_wheel(
    files: dict[str, Path], version: str, system: System, folder: Path, *, compress: bool = True
) -> Path:
    """Packs `files`, keyed by their names in site-packages. The same files always give the same bytes.

    `version` replaces the files' own, whose label, such as +cu121, a lock would not accept.
    """
    info = metadata_folder(version)
    metadata = next(path for name, path in files.items() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
    version_line = f"Version: {version}".encode()
    path = folder / wheel_name(version, system)
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    rows = []
    with zipfile.ZipFile(path, "w", compression) as wheel:
        for name, source in sorted(files.items()):
            ours = name.startswith(("llama_cpp/", _STEM)) and "__pycache__" not in name
            if ours and not _REWRITTEN.fullmatch(name):
                with source.open("rb") as stream:
                    rows.append(_add(wheel, re.sub(r"^[^/]+\.dist-info/", f"{info}/", name), stream))
        fields = re.sub(rb"(?m)^Version: [^\r\n]*", version_line, metadata.read_bytes(), count=1)
        rows.append(_add(wheel, f"{info}/METADATA", io.BytesIO(fields)))
        rows.append(_add(wheel, f"{info}/WHEEL", io.BytesIO(wheel_description(system))))
        record = io.StringIO()
        csv.writer(record, lineterminator="\n").writerows([*rows, (f"{info}/RECORD", "", "")])
        _add(wheel, f"{info}/RECORD", io.BytesIO(record.getvalue().encode()))
    return path


def _add(wheel: zipfile.ZipFile, name: str, stream: BinaryIO) -> tuple[str, str, int]:
    """Copies in blocks, since one of cuBLAS's files has hundreds of megabytes. Returns the row for RECORD."""
    member = zipfile.ZipInfo(name)  # with no date, so that equal files give equal bytes
    member.compress_type, member.create_system = wheel.compression, _UNIX
    member.external_attr = 0o100644 << 16
    member.file_size = stream.seek(0, io.SEEK_END)  # zipfile decides by it whether to use ZIP64
    stream.seek(0)
    with wheel.open(member, "w") as packed:
        digest, size = copyfileobj_with_hashing(stream, cast(BinaryIO, packed), "sha256")
    return name, f"sha256={digest}", size
