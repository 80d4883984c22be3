"""Finds the range of a source archive that holds the binding, and keeps build_recipes/bindings.toml."""

import hashlib
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import tomlkit
from llama_doctor.cache import files_under
from llama_doctor.recipe_schema import BindingRange, Bindings
from llama_doctor.sources.binding import METADATA_FOLDER, VERSION_MARK, archive_of_range, unpack_binding
from llama_doctor.sources.source_archive import SourceArchive
from llama_doctor.versions import numbers

_MOST_BYTES = 2 * 10**6
_STEP_BYTES = 1024
_HEADERS, _RELEASES = "[headers]\n", "[releases]\n"


def find_range(archive: SourceArchive, version: str, folder: Path) -> tuple[BindingRange, str] | None:
    """The range, and what precedes the README in PKG-INFO.

    None unless a small range gives the very files that the whole archive does. `folder` is for trying that.
    """
    commit = unpack_binding(archive, folder / "whole")
    found = _members(archive.path)
    if commit is None or found is None:
        return None
    offset, members, readme = found
    metadata = (folder / "whole" / METADATA_FOLDER / "METADATA").read_bytes()
    header = metadata.removesuffix(readme).decode()
    compressed = archive.path.read_bytes()
    end = _compressed_offset(compressed, offset + len(members))
    for start in _stored_blocks(compressed, end):
        data = compressed[start:end]
        try:
            skip = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data).find(members)
        except zlib.error:  # not a block after all, or what follows it refers to bytes before it
            continue
        if skip < 0:
            continue
        sha256 = hashlib.sha256(data).hexdigest()
        pinned = BindingRange(start, len(data), sha256, skip, len(members), commit, header=version)
        unpack_binding(archive_of_range(data, pinned, header, folder / "range.tar"), folder / "range")
        return (pinned, header) if _contents(folder / "range") == _contents(folder / "whole") else None
    return None


def _members(archive: Path) -> tuple[int, bytes, bytes] | None:
    """The part of the tar file from the first wanted member to the last, with its offset and the README."""
    with tarfile.open(archive, "r:gz") as tar:
        by_name = {member.name.partition("/")[2]: member for member in tar}
        if "README.md" not in by_name:
            return None
        wanted = [by_name[name] for name in by_name if re.match(r"llama_cpp/|(LICENSE|README)\.md$", name)]
        start = wanted[0].offset
        end = wanted[-1].offset_data + wanted[-1].size
        end += -end % tarfile.BLOCKSIZE
        assert tar.fileobj
        tar.fileobj.seek(start)
        members = tar.fileobj.read(end - start)
    readme = by_name["README.md"]
    return start, members, members[readme.offset_data - start :][: readme.size]


def _compressed_offset(compressed: bytes, inflated_offset: int) -> int:
    """How much of the gzip file it takes to get that far, rounded up."""
    inflater, inflated, taken = zlib.decompressobj(zlib.MAX_WBITS | 16), 0, 0
    while inflated < inflated_offset:
        inflated += len(inflater.decompress(compressed[taken : taken + _STEP_BYTES]))
        taken += _STEP_BYTES
    return min(taken, len(compressed))


def _stored_blocks(compressed: bytes, end: int) -> Iterator[int]:
    """Where a stored block seems to begin, last first: 0, a length and its complement (RFC 1951, 3.2.4)."""
    for start in range(end - 5, max(0, end - _MOST_BYTES), -1):
        zero, low, high, not_low, not_high = compressed[start : start + 5]
        if zero == 0 and low ^ not_low == high ^ not_high == 0xFF:
            yield start


def _contents(tree: Path) -> dict[Path, bytes]:
    return {path.relative_to(tree): path.read_bytes() for path in files_under(tree)}


def record_range(version: str, pinned: BindingRange, header: str, file: Path) -> None:
    """Rewrites the table in the order of the releases. Those with equal headers share the earliest one's."""
    text = file.read_text(encoding="utf-8")
    table = msgspec.toml.decode(text, type=Bindings)
    entries = {release: (row, table.headers[row.header]) for release, row in table.releases.items()}
    entries[version] = pinned, header.replace(f"\nVersion: {version}\n", f"\nVersion: {VERSION_MARK}\n", 1)
    names: dict[str, str] = {}
    rows = []
    for release in sorted(entries, key=numbers):
        row, its_header = entries[release]
        fields = msgspec.structs.asdict(row) | {"header": names.setdefault(its_header, release)}
        pairs = ", ".join(f"{key} = {tomlkit.item(value).as_string()}" for key, value in fields.items())
        rows.append(f'"{release}" = {{ {pairs} }}\n')
    # TOML drops the newline that follows the opening quotes.
    headers = [f"\"{name}\" = '''\n{its_header}'''\n" for its_header, name in names.items()]
    parts = [text.partition(_RELEASES)[0], _RELEASES, *rows, "\n", _HEADERS, *headers]
    file.write_text("".join(parts), encoding="utf-8", newline="\n")
