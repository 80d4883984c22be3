"""The names in a model's header that an engine must know, and the GGUF files that are no models."""

import os
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import msgspec

from ..errors import DoctorError, InputError
from ..findings import Finding, finding
from ..planning.model_releases import SPLIT_EXPERTS, Name, releases_knowing
from ..recipe_schema import NameKind
from .gguf import CHAT_TEMPLATE_KEY, Value
from .gguf_model import Model, read_model

NAME_KEYS: dict[NameKind, str] = {
    "architecture": "general.architecture",
    "tokenizer": "tokenizer.ggml.model",
    "pre-tokenizer": "tokenizer.ggml.pre",
}
_ONE_EXPERT = re.compile(r"blk\.\d+\.ffn_(?:gate|up|down)\.\d+\.weight")
_TAG_OR_COMMENT = re.compile(r"\{#.*?(?:#\}|\Z)|\{%[-+]?\s*(\w+)", re.DOTALL)
_IMAGE_MODEL = ("a diffusion model for images or video", "Open it with ComfyUI-GGUF or stable-diffusion.cpp.")
# By general.architecture or general.type.
_COMPANIONS = {
    "clip": (
        "a multimodal projector",
        "Name the language model; this file goes with it, as fit's and llama-server's --mmproj.",
    ),
    "adapter": ("a LoRA adapter", "Name the base model; this file goes with it, as lora_path or --lora."),
    "imatrix": ("an importance matrix", "Name the model; this file is only for llama-quantize."),
    "controlvector": ("a control vector", "Name the model; this file goes with it, as --control-vector."),
}


class HeaderFacts(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    with_pre_tokenizer: frozenset[str]
    had_split_experts: frozenset[str]
    late_template_tags: frozenset[str]
    without_template_tags: tuple[str, str]  # the first and the last release
    image_models: frozenset[str]
    image_tensors: str
    projector_outputs: dict[str, tuple[str, int]]


@cache
def header_facts() -> HeaderFacts:
    text = files(__package__).joinpath("header_facts.toml").read_bytes()
    return msgspec.toml.decode(text, type=HeaderFacts)


def names_in(model: Model) -> list[Name]:
    names = [Name(kind, text) for kind, key in NAME_KEYS.items() if (text := model.text(key))]
    pre_tokenizer = model.text(NAME_KEYS["pre-tokenizer"])
    is_read = model.text(NAME_KEYS["tokenizer"]) in header_facts().with_pre_tokenizer
    if pre_tokenizer == "default" or not is_read:
        names = [name for name in names if name.kind != "pre-tokenizer"]
    names += [Name("tensor-type", str(type_id)) for type_id in model.type_ids]
    # Newer architectures number other tensors in the same way, so the name alone does not tell.
    if model.architecture in header_facts().had_split_experts and any(
        map(_ONE_EXPERT.fullmatch, model.weights)
    ):
        names.append(SPLIT_EXPERTS)
    return names


def late_template_tags(model: Model) -> list[str]:
    """The tags in the model's chat templates that earlier releases of the binding do not know."""
    templates = (model.text(key) or "" for key in model.metadata if key.startswith(CHAT_TEMPLATE_KEY))
    used = {tag for template in templates for tag in _TAG_OR_COMMENT.findall(template)}
    return sorted(used & header_facts().late_template_tags)


def model_names(model: str | os.PathLike[str]) -> list[Name]:
    """The names that an engine must know to load what `fit` takes as MODEL. Only headers are read.

    Raises InputError if that is not one model, and DoctorError if the file is unsound or is no model.
    """
    from .soundness import check_file
    from .stores import locate

    path = locate(model).path
    try:
        if os.path.isfile(path) and not_a_model(read := read_model(path)) is None:
            return names_in(read)
    except (DoctorError, OSError):
        pass  # check_file tells a checkpoint or a wrong path from a damaged file
    faults = check_file(path)
    if faults[0].has("missing-input"):
        raise InputError(*faults)
    raise DoctorError(*faults)


def other_kind(file_name: str, metadata: Mapping[str, Value]) -> Finding | None:
    """The finding for a GGUF file whose metadata says that it is something other than a language model."""
    architecture = metadata.get("general.architecture")
    kind = _COMPANIONS.get(str(architecture)) or _COMPANIONS.get(str(metadata.get("general.type")))
    if architecture in header_facts().image_models and not releases_knowing(
        [Name("architecture", str(architecture))]
    ):
        kind = _IMAGE_MODEL
    return _is_not(file_name, *kind) if kind else None


def not_a_model(model: Model) -> Finding | None:
    name = model.path.name
    if found := other_kind(name, model.metadata):
        return found
    if not model.weights:
        what = "a vocabulary" if "tokenizer.ggml.tokens" in model.metadata else "a header"
        return _is_not(name, f"{what} without tensors", "Name the model itself, which holds the weights too.")
    # stable-diffusion.cpp writes no architecture, and new ones appear faster than our list grows.
    has_layers = f"{model.architecture}.block_count" in model.metadata
    if not has_layers and any(re.match(header_facts().image_tensors, tensor) for tensor in model.weights):
        return _is_not(name, *_IMAGE_MODEL)
    return None


def _is_not(file_name: str, what: str, remedy: str) -> Finding:
    return finding("model-load-failed", f"{file_name} is {what}, not a language model.", remedy=remedy)
