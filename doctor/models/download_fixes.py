"""The command that downloads a model which was named, but is not on the disk.

The commands are from `hf download --help` in huggingface_hub 2.9 and from Ollama's `ollama pull`. Nothing
is asked of either service, so it is not known whether the name exists there.
"""

import os
import re

from ..findings import Fix
from .gguf_model import SHARD_NAME

_WORD = r"\w[\w.+-]*"
_IN_A_REPOSITORY = re.compile(rf"({_WORD}/{_WORD})(?::({_WORD})|/((?:{_WORD}/)*{_WORD}\.gguf))?", re.ASCII)
_OLLAMA_NAME = re.compile(rf"(?:{_WORD}/){{0,2}}{_WORD}(?::{_WORD})?", re.ASCII)
_QUANTIZATION = re.compile(r"(?:UD-)?(?:[IT]?Q\d|B?F(?:16|32)|MXFP|NVFP)\w*", re.IGNORECASE)
_FILE_ENDINGS = (".gguf", ".bin", ".ggml", ".safetensors", ".pt", ".pth", ".llamafile")
_USUAL_QUANTIZATION = "Q4_K_M"
_GET_HF = "The hf command comes with pip install huggingface_hub."


def download_fix(name: str, *, on_hugging_face: bool) -> Fix | None:
    """`name` has no address in front; `on_hugging_face` says that it had Hugging Face's. None for a path."""
    if not on_hugging_face and "/" in name and os.path.isdir(name.partition("/")[0]):
        return None
    if found := _IN_A_REPOSITORY.fullmatch(name):
        repository, tag, file = found.groups()
        if file:
            return _one_file(repository, file)
        is_file = repository.lower().endswith(_FILE_ENDINGS)
        if on_hugging_face or (not is_file and _QUANTIZATION.fullmatch(tag or _USUAL_QUANTIZATION)):
            return _one_quantization(repository, tag, may_be_ollamas=not on_hugging_face)
    if _OLLAMA_NAME.fullmatch(name) and not name.lower().endswith(_FILE_ENDINGS):
        return Fix("If it is Ollama's name for a model, download it:", (f"ollama pull {name}",))
    return None


def _one_file(repository: str, file: str) -> Fix:
    command = f"hf download {repository} {file}"
    if shard := SHARD_NAME.fullmatch(file):
        command = f'hf download {repository} --include "{shard[1]}-*-of-{shard[3]}.gguf"'
    return Fix(f"If {repository} is a repository on Hugging Face, download the file. {_GET_HF}", (command,))


def _one_quantization(repository: str, tag: str | None, *, may_be_ollamas: bool) -> Fix:
    quantization = tag or _USUAL_QUANTIZATION
    # The patterns tell capitals from small letters, and publishers use both.
    either_case = re.sub("[A-Za-z]", lambda letter: f"[{letter[0].upper()}{letter[0].lower()}]", quantization)
    text = (
        f"Download its {quantization} from Hugging Face. {_GET_HF} "
        f"If no file matches, hf download {repository} --dry-run lists them."
    )
    if may_be_ollamas and "gguf" not in repository.lower():
        text += f" If the name is Ollama's, run ollama pull {repository}:{tag or 'latest'} instead."
    # Double quotes keep a pattern whole in every shell.
    return Fix(text, (f'hf download {repository} --include "*[-.]{either_case}[-.]*gguf"',))
