"""One GGUF file's header (gguf.h), read in bounded time and memory, and ggml's tensor types."""

import os
import struct
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from ..errors import DoctorError
from ..findings import finding
from ..wording import shown


class TensorType(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A way of storing weights, in which each `block` values take `bytes` bytes."""

    id: int
    name: str
    block: int
    bytes: int
    substitute: str | None = None

    def size_of(self, values: int) -> int:
        return -(-values // self.block) * self.bytes


class _TypesFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    last_resort: str
    types: tuple[TensorType, ...]
    removed: dict[int, str]


@cache
def _table() -> _TypesFile:
    return msgspec.toml.decode(files(__package__).joinpath("tensor_types.toml").read_bytes(), type=_TypesFile)


@cache
def known_types() -> dict[int, TensorType]:
    return {tensor_type.id: tensor_type for tensor_type in _table().types}


def is_removed(type_id: int) -> bool:
    """Whether ggml once had this type, and no longer reads it."""
    return type_id in _table().removed


def type_named(name: str) -> TensorType:
    return {tensor_type.name: tensor_type for tensor_type in _table().types}[name.upper()]


def name_of(type_id: int) -> str:
    """A name for any type, also a removed or an unknown one."""
    if known := known_types().get(type_id):
        return known.name
    return _table().removed.get(type_id, f"type {type_id}")


def type_that_fits(wanted: TensorType, row: int) -> TensorType:
    substitute = type_named(wanted.substitute or _table().last_resort)
    if row % substitute.block == 0:
        return substitute
    return type_named(_table().last_resort)


MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = 4096
MAX_KEY_BYTES = 1024
MAX_STRING_BYTES = 64 << 20  # some files embed a whole tokenizer.json
MAX_ARRAY_ITEMS = 1 << 22  # also for the strings of all arrays together, which cost time to skip
MAX_TENSORS = 1 << 16
# These three are the engine's own.
MAX_TENSOR_NAME_BYTES = 63
MAX_DIMENSIONS = 4
MAX_LAYERS = 512

CHAT_TEMPLATE_KEY = "tokenizer.chat_template"  # further templates have a name after it

_KEPT_STRING_BYTES = 256
_KEPT_TEMPLATE_BYTES = 64 << 10
_NEWEST_VERSION = 3
_DEFAULT_ALIGNMENT = 32
_CHUNK_BYTES = 1 << 18
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

# None stands for an array of strings, or one too long to hold a number per layer.
Value = int | float | str | tuple[int | float, ...] | None


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # the row's length first
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Value]
    tensors: tuple[Tensor, ...]
    alignment: int
    data_start: int
    file_bytes: int


def damaged(path: Path, why: str) -> DoctorError:
    return DoctorError(finding("model-damaged", f"The header of {path.name} is damaged: {why}."))


class _Reader:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self.path, self.stream = path, stream
        self.file_bytes = os.fstat(stream.fileno()).st_size
        self.position = 0
        self.strings_skipped = 0

    def within(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise damaged(self.path, f"{what} is {count:,}, and the limit is {limit:,}")
        return count

    def cut_short(self) -> DoctorError:
        message = f"{self.path.name} ends inside its header, after {self.file_bytes:,} bytes."
        return DoctorError(finding("model-incomplete", message))

    def skip(self, count: int) -> None:
        self.position = self.within(self.position + count, MAX_HEADER_BYTES, "its length in bytes")
        if self.position > self.file_bytes:
            raise self.cut_short()

    def take(self, count: int) -> bytes:
        self.stream.seek(self.position)
        self.skip(count)
        data = self.stream.read(count)
        if len(data) < count:
            raise self.cut_short()
        return data

    def numbers(self, code: str, count: int) -> tuple[int, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]

    def string(self, limit: int, what: str, kept: int = MAX_KEY_BYTES) -> str:
        length = self.within(self.number("Q"), limit, f"the length of {what}")
        start = self.take(min(length, kept))
        self.skip(length - len(start))
        return start.decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        """A vocabulary is most of a header, so this walks its lengths a chunk at a time."""
        self.strings_skipped = self.within(self.strings_skipped + count, MAX_ARRAY_ITEMS, "its string count")
        length_at = struct.Struct("<Q").unpack_from
        while count:
            self.stream.seek(self.position)
            chunk = self.stream.read(min(_CHUNK_BYTES, count * 64))
            offset, last = 0, len(chunk) - 8
            if last < 0:
                raise self.cut_short()
            while count and offset <= last:
                offset += 8 + length_at(chunk, offset)[0]
                count -= 1
            self.skip(offset)

    def value(self, key: str) -> Value:
        kind = self.number("I")
        if kind == _STRING:
            kept = _KEPT_TEMPLATE_BYTES if key.startswith(CHAT_TEMPLATE_KEY) else _KEPT_STRING_BYTES
            return self.string(MAX_STRING_BYTES, shown(key), kept)
        if kind != _ARRAY:
            return self.number(self._code(kind, key))
        kind = self.number("I")
        count = self.within(self.number("Q"), MAX_ARRAY_ITEMS, f"the length of {shown(key)}")
        if kind == _STRING:
            self.skip_strings(count)
        elif count > MAX_LAYERS:
            self.skip(count * struct.calcsize(self._code(kind, key)))
        else:
            return self.numbers(self._code(kind, key), count)
        return None

    def _code(self, kind: int, key: str) -> str:
        if kind == _ARRAY:
            raise damaged(self.path, f"{shown(key)} nests arrays")
        if kind not in _NUMBERS:
            raise damaged(self.path, f"{shown(key)} has the unknown value type {kind}")
        return _NUMBERS[kind]

    def tensor(self) -> Tensor:
        name = self.string(MAX_TENSOR_NAME_BYTES, "a tensor's name")
        rank = self.within(self.number("I"), MAX_DIMENSIONS, f"the dimension count of {shown(name)}")
        return Tensor(name, self.numbers("Q", rank) or (1,), self.number("I"), self.number("Q"))


def _check_version(path: Path, version: int) -> None:
    if version == 1:
        message = f"{path.name} is GGUF version 1, which the engine no longer reads."
        raise DoctorError(finding("model-legacy-ggml", message, remedy="Download a newer conversion."))
    if version and not version & 0xFFFFFF:  # a small number with its bytes reversed
        raise damaged(path, "it is for big-endian machines")
    if version == 0 or version > 0xFF:
        raise damaged(path, f"its version is {version}")
    if version > _NEWEST_VERSION:
        message = f"{path.name} is GGUF version {version}; the newest known is {_NEWEST_VERSION}."
        remedy = "No known release reads it yet. Download another conversion of the model."
        raise DoctorError(finding("model-newer-than-runtime", message, remedy=remedy))


def _start(reader: _Reader) -> tuple[int, dict[str, Value]]:
    """The number of tensors, and the metadata."""
    path = reader.path
    reader.skip(len(MAGIC))
    _check_version(path, reader.number("I"))
    tensor_count = reader.within(reader.number("Q"), MAX_TENSORS, "its tensor count")
    metadata: dict[str, Value] = {}
    for _ in range(reader.within(reader.number("Q"), MAX_KEYS, "its key count")):
        key = reader.string(MAX_KEY_BYTES, "a key")
        if not key:
            raise damaged(path, "a key is empty")
        if key in metadata:
            raise damaged(path, f"the key {shown(key)} occurs twice")
        metadata[key] = reader.value(key)
    return tensor_count, metadata


def read_metadata(path: Path) -> dict[str, Value]:
    with path.open("rb") as stream:
        return _start(_Reader(path, stream))[1]


def read_header(path: Path) -> Header:
    with path.open("rb") as stream:
        reader = _Reader(path, stream)
        tensor_count, metadata = _start(reader)
        tensors = tuple(reader.tensor() for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise damaged(path, "general.alignment is not a power of two")
    data_start = reader.position + -reader.position % alignment
    return Header(path, metadata, tensors, alignment, data_start, reader.file_bytes)
