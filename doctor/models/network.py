"""A model's layers with what decides their memory, and the engine's rules for that (engine.toml)."""

import re
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

import msgspec

from ..wording import shown
from .gguf import MAX_LAYERS, damaged
from .gguf_model import Model, Weight


class Window(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    period: int = 1
    window: int = 0
    fixed: bool = False
    full_first: bool = False


class Since(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    flash_attention: str
    op_offload: str
    window_sized_cache: str
    output_layer_first: str
    as_measured: str


class Rules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    kept_back_mib: int
    smallest_margin_mib: int
    backend_growth_mib: int
    backend_mib: dict[str, int]
    bits_per_weight: dict[str, float]
    any_size_projectors: frozenset[str]
    any_size_patches: int
    smallest_context: int
    modest_context: int
    context_step: int
    batch: int
    pipeline_copies: int
    smallest_rotation: int
    buffer_chunk_mib: int
    flash_attention_heads: frozenset[int]
    no_flash_attention: frozenset[str]
    input_tensors: str
    expert_tensors: str
    measured: frozenset[str]
    no_cache: frozenset[str]
    diffusion: frozenset[str]
    repacked: dict[str, frozenset[str]]
    since: Since
    windows: dict[str, Window]
    shared_cache_from: dict[str, int]


@cache
def rules() -> Rules:
    return msgspec.toml.decode(files(__package__).joinpath("engine.toml").read_bytes(), type=Rules)


_IN_BLOCK = re.compile(r"(?:\w+\.)?blk\.([0-9]+)\.(.*)", re.DOTALL)
_RECURRENT_TENSORS = ("ssm_", "time_mix_", "shortconv.")
_POOLING_TYPES = range(1, 5)  # llama_pooling_type in llama.h: mean, first token, last token and rank
_LARGEST = (1 << 32) - 1  # the engine reads these keys as 32-bit numbers


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    key_length: int
    value_length: int
    window: int = 0
    latent: bool = False  # MLA: values are read from the keys' cache
    own_cache: bool = True


@dataclass(frozen=True)
class NetworkLayer:
    weights: dict[str, Weight]
    weight_bytes: int
    expert_bytes: int = 0  # a part of weight_bytes
    experts_used: int = 0
    attention: Attention | None = None
    state_values: int = 0  # of a recurrent layer, whatever the context


@dataclass(frozen=True, kw_only=True)
class Network:
    architecture: str
    trained_context: int
    width: int
    vocabulary: int
    input_bytes: int
    tied: Weight | None  # the embedding, when it is also the output matrix
    layers: tuple[NetworkLayer, ...]  # the output layer is the last
    embeds: bool = False  # it is made to give embeddings, not text

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def has_experts(self) -> bool:
        return any(layer.expert_bytes for layer in self.layers)

    def weight_names(self, *, matrices_only: bool) -> list[str]:
        """The names that the file gives to the layers' weights."""
        names = []
        for index, layer in enumerate(self.layers):
            is_output = index == len(self.layers) - 1
            for key, weight in layer.weights.items():
                if len(weight.shape) > 1 or not matrices_only:
                    names.append(key if is_output or "blk." in key else f"blk.{index}.{key}")
        return names


class _Keys:
    """The architecture's own metadata, where a number may also be given for each layer."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def has(self, key: str) -> bool:
        return f"{self.model.architecture}.{key}" in self.model.metadata

    def is_list(self, key: str) -> bool:
        return isinstance(self.model.metadata.get(f"{self.model.architecture}.{key}"), tuple)

    def count(self, key: str, default: int = 0, layer: int = 0) -> int:
        name = f"{self.model.architecture}.{key}"
        value = self.model.metadata.get(name, default)
        if isinstance(value, tuple) and layer < len(value):
            value = value[layer]
        if not isinstance(value, int) or not 0 <= value <= _LARGEST:
            raise damaged(self.model.path, f"{shown(name)} is not a count, or not one for each layer")
        return int(value)

    def required(self, key: str, limit: int = _LARGEST) -> int:
        value = self.count(key)
        if not 0 < value <= limit:
            problem = f"is {value}, outside 1 to {limit:,}" if self.has(key) else "is missing"
            raise damaged(self.model.path, f"{shown(self.model.architecture)}.{key} {problem}")
        return value


def describe(model: Model) -> Network:
    """The model's layers. Raises DoctorError if the metadata does not describe a network."""
    if not model.architecture:
        raise damaged(model.path, "general.architecture is missing")
    keys = _Keys(model)
    count, width = keys.required("block_count", MAX_LAYERS), keys.required("embedding_length")
    inputs, blocks, outputs = _sorted_weights(model, count)
    # Layers that predict further tokens count for n_gpu_layers, but are not loaded.
    loaded = count - keys.count("nextn_predict_layers")
    if model.architecture in rules().measured and not all(blocks[:loaded]):
        raise damaged(model.path, f"it declares {count} layers, and layer {blocks.index({})} has no tensors")
    layers = [_layer(keys, index, weights) for index, weights in enumerate(blocks) if index < loaded]
    layers += [NetworkLayer({}, 0)] * (count - len(layers))
    embedding = inputs.get("token_embd.weight")
    generates = model.architecture not in rules().no_cache
    tied = None
    if embedding and generates and "output.weight" not in outputs:
        tied = outputs["output.weight"] = embedding
    matrix = outputs.get("output.weight")
    vocabulary = matrix.shape[-1] if matrix else 0
    return Network(
        architecture=model.architecture,
        trained_context=keys.required("context_length"),
        width=width,
        vocabulary=vocabulary,
        input_bytes=_size(inputs),
        tied=tied,
        layers=(*layers, NetworkLayer(outputs, _size(outputs))),
        embeds=_embeds(model),
    )


def _embeds(model: Model) -> bool:
    """An encoder does, and so does any model that names a way of pooling its tokens (llama-model.cpp)."""
    if model.architecture in rules().no_cache - rules().diffusion:
        return True
    pooling = model.metadata.get(f"{model.architecture}.pooling_type")
    return isinstance(pooling, int) and pooling in _POOLING_TYPES


def _size(weights: dict[str, Weight]) -> int:
    return sum(weight.size_bytes for weight in weights.values())


def _sorted_weights(
    model: Model, count: int
) -> tuple[dict[str, Weight], list[dict[str, Weight]], dict[str, Weight]]:
    inputs, outputs = {}, {}
    blocks: list[dict[str, Weight]] = [{} for _ in range(count)]
    is_input = re.compile(rules().input_tensors).match
    for name, weight in model.weights.items():
        block = _IN_BLOCK.fullmatch(name)
        if block and int(block[1]) < count:
            # An encoder and a decoder have tensors of the same names, so theirs keep the prefix.
            key = block[2] if name.startswith("blk.") else name
            blocks[int(block[1])][key] = weight
        elif is_input(name):
            inputs[name] = weight
        else:
            outputs[name] = weight
    return inputs, blocks, outputs


def _layer(keys: _Keys, index: int, weights: dict[str, Weight]) -> NetworkLayer:
    is_expert = re.compile(rules().expert_tensors).match
    # Hybrids mark their recurrent layers in many ways, but the tensors always tell.
    recurrent = any(name.startswith(_RECURRENT_TENSORS) for name in weights)
    attends = "attn_output.weight" in weights
    mixes_otherwise = recurrent or keys.has("ssm.state_size") or keys.has("kda.head_dim")
    experts_used = keys.count("expert_used_count", layer=index)
    attention, state_values = None, 0
    if attends or not mixes_otherwise:
        attention = _attention(keys, index)
    if recurrent:
        state_values = _state_values(keys)
    return NetworkLayer(
        weights=weights,
        weight_bytes=_size(weights),
        expert_bytes=sum(weight.size_bytes for name, weight in weights.items() if is_expert(name)),
        experts_used=experts_used,
        attention=attention,
        state_values=state_values,
    )


def _attention(keys: _Keys, index: int) -> Attention | None:
    heads = keys.count("attention.head_count", layer=index)
    kv_heads = keys.count("attention.head_count_kv", heads, index)
    if not heads or not kv_heads:
        return None
    usual = keys.count("embedding_length") // (keys.count("attention.head_count") or heads)
    architecture = keys.model.architecture
    sharing_from = keys.count("block_count") - keys.count("attention.shared_kv_layers")
    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        key_length=keys.count("attention.key_length", usual),
        value_length=keys.count("attention.value_length", usual),
        window=_window(keys, index),
        latent=bool(keys.count("attention.key_length_mla")),
        own_cache=architecture not in rules().no_cache
        and index < rules().shared_cache_from.get(architecture, sharing_from),
    )
    if not attention.window:
        return attention
    return replace(
        attention,
        key_length=keys.count("attention.key_length_swa", attention.key_length),
        value_length=keys.count("attention.value_length_swa", attention.value_length),
    )


def _window(keys: _Keys, index: int) -> int:
    """The length of this layer's sliding window, or 0 if it attends to the whole context."""
    pattern = "attention.sliding_window_pattern"
    traits = rules().windows.get(keys.model.architecture, Window())
    window = keys.count("attention.sliding_window", traits.window)
    if window and traits.fixed:
        window = traits.window
    if keys.is_list(pattern):
        slides = bool(keys.count(pattern, layer=index))
    else:  # one layer in each period attends to everything
        period = keys.count(pattern, traits.period)
        full_layer = 0 if traits.full_first else period - 1
        slides = not period or index % period != full_layer
    return window if slides else 0


def _state_values(keys: _Keys) -> int:
    """A convolution's history and the state itself: n_embd_r and n_embd_s in llama-hparams.cpp."""
    width, history = keys.count("embedding_length"), max(0, keys.count("ssm.conv_kernel") - 1)
    if head := keys.count("wkv.head_size"):
        return width * (keys.count("token_shift_count", 2) + head)
    if cached := keys.count("shortconv.l_cache"):
        return width * (cached - 1)
    if head := keys.count("kda.head_dim"):
        return keys.count("attention.head_count") * head * (3 * history + head)
    inner, state = keys.count("ssm.inner_size"), keys.count("ssm.state_size")
    return history * (inner + 2 * keys.count("ssm.group_count") * state) + inner * state
