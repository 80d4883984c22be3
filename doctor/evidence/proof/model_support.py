"""Asking the installed engine whether it would load a model.

It has no call that lists what it knows, so it is shown files of a few hundred bytes that hold only the
model's names. Its loader refuses a name that it does not know before it misses the rest of the model.
From release 0.3.17 it can also go through the model's own tensors without allocating them.
"""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...machine import processes
from .generation import ProofJob, engine_environment, scratch_folder
from .tiny_model import gguf_string

TIMEOUT_S = 60
_NEXT_FILE = "<llama-doctor-next-file>"
_STRING, _ARRAY, _ALIGNMENT = 8, 9, 32
_ROW = 1024  # a multiple of every type's block
_UNKNOWN_NAME = re.compile(r"unknown (?:model )?(architecture|pre-tokenizer|tokenizer)(?: type)?: '")
_UNKNOWN_TYPE = re.compile(r"invalid (?:ggml )?type|info->type < GGML_TYPE_COUNT")
_REFUSAL = re.compile(r"error loading model: (.*)|\.cpp:\d+: (GGML_ASSERT.* failed)")
# These are about the machine or about our way of asking, and say nothing of the model.
_NOT_THE_MODEL = re.compile(r"allocat|no_alloc|bad_alloc|backend|buffer type|failed to open")
# No GPU is needed, and starting one would take time and the memory that fit is measuring.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "GGML_DISABLE_VULKAN": "1"}


@dataclass(frozen=True, kw_only=True)
class Support:
    unknown_name: str | None = None  # architecture, tokenizer or pre-tokenizer
    unknown_types: tuple[int, ...] = ()
    accepts_tensors: bool = False
    refusal: str | None = None  # its own words; with neither, it could not check the tensors
    failure: str | None = None  # why not every question was answered


def _file(names: dict[str, str], type_id: int = 0) -> bytes:
    keys = [
        gguf_string(key) + struct.pack("<I", _STRING) + gguf_string(value) for key, value in names.items()
    ]
    # A BPE tokenizer's merges are read before its pre-tokenizer is looked up.
    keys.append(
        gguf_string("tokenizer.ggml.merges") + struct.pack("<IIQ", _ARRAY, _STRING, 1) + gguf_string("a b")
    )
    tensor = gguf_string("token_embd.weight") + struct.pack("<IQIQ", 1, _ROW, type_id, 0)
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys)) + b"".join(keys) + tensor
    return header + bytes(-len(header) % _ALIGNMENT + 8 * _ROW)


def ask_engine(python: str, names: dict[str, str], type_ids: Sequence[int], model: Path) -> Support:
    """`names` are the GGUF keys that name the architecture and the tokenizer, with their values."""
    questions = [_file(names), *(_file({"general.architecture": "llama"}, type_id) for type_id in type_ids)]
    with scratch_folder() as folder:
        paths = [folder / f"{index}.gguf" for index in range(len(questions))]
        for path, question in zip(paths, questions, strict=True):
            path.write_bytes(question)
        script = Path(__file__).with_name("support_child.py")
        command = [python, "-B", str(script), _NEXT_FILE, str(model.absolute()), *map(str, paths)]
        try:
            done = processes.run(command, timeout_s=TIMEOUT_S, env=engine_environment(ProofJob()) | _NO_GPUS)
        except OSError as error:
            return Support(failure=f"{python} did not start ({error.strerror})")
    answers = done.output.split(_NEXT_FILE)[1:]
    name = None
    if answers and (refusal := _UNKNOWN_NAME.search(answers[0])):
        name = refusal[1]
    types = tuple(
        type_id for type_id, log in zip(type_ids, answers[1:], strict=False) if _UNKNOWN_TYPE.search(log)
    )
    about_tensors = "".join(answers[len(questions) :])
    if done.status == 0 and about_tensors.endswith("accepted"):
        return Support(accepts_tensors=True)
    words = _refusal(about_tensors)
    # Aborting is an answer too: old releases refuse a type so, and any release a value that it asserts.
    if done.status == 0 or types or words:
        return Support(unknown_name=name, unknown_types=types, refusal=words)
    return Support(unknown_name=name, failure=_failure(done))


def _refusal(log: str) -> str | None:
    found = _REFUSAL.search(log)
    if found is None or _NOT_THE_MODEL.search(found[0]):
        return None
    return found[1] or found[2]


def _failure(done: processes.Finished) -> str:
    if done.status is None:
        return f"it did not answer in {TIMEOUT_S} s"
    if done.crash:
        return f"it crashed ({done.crash})"
    return "".join(done.last_lines(1)) or "it failed"
