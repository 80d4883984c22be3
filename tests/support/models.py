"""Sparse model files: real headers, written by the gguf package, over weights that take no disk."""

import json
import math
import os
import struct
from dataclasses import dataclass, field, replace

import gguf
import numpy


@dataclass(frozen=True)
class Design:
    architecture: str
    keys: dict  # the architecture's own, without its name
    tensors: dict  # name -> (shape with the row first, type's name)
    vocabulary: int
    extra: dict = field(default_factory=dict)  # keys by their full names

    def with_keys(self, **keys):
        return replace(self, keys=self.keys | {name.replace("__", "."): v for name, v in keys.items()})

    def with_tensors(self, tensors):
        return replace(self, tensors=self.tensors | tensors)


def _add(writer, key, value):
    add = {str: writer.add_string, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    if key in ("split.no", "split.count"):
        writer.add_uint16(key, value)
    elif value is not None:
        add.get(type(value), writer.add_uint32)(key, value)


def tokenizer(size):
    """What the engine needs to load a model. It is slow to write, so most tests leave it out."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + [f"token{number}" for number in range(size - len(tokens))],
        "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * (size - len(tokens))],
    }


def write_gguf(path, design, loadable=False):
    writer = gguf.GGUFWriter(path, design.architecture)
    keys = {f"{design.architecture}.{name}": value for name, value in design.keys.items()}
    for key, value in (keys | (tokenizer(design.vocabulary) if loadable else {}) | design.extra).items():
        _add(writer, key, value)
    data_bytes = 0
    for name, (shape, kind) in design.tensors.items():
        known = isinstance(kind, str)  # or else the number of a type that the package lacks
        kind = gguf.GGMLQuantizationType[kind] if known else kind
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind] if known else (1, 1)
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape[::-1], numpy.dtype("float32"), size, kind)
        data_bytes += size + -size % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header_bytes = path.stat().st_size
    os.truncate(path, header_bytes + -header_bytes % 32 + data_bytes)
    return path


def write_shards(folder, design, count):
    tensors, paths = list(design.tensors.items()), []
    for index in range(count):
        split = {"split.no": index, "split.count": count, "split.tensors.count": len(tensors)}
        part = replace(
            design, tensors=dict(tensors[index::count]), extra=split, keys={} if index else design.keys
        )
        paths.append(write_gguf(folder / f"model-{index + 1:05}-of-{count:05}.gguf", part))
    return paths


def write_safetensors(path, tensors):
    """`tensors`: name -> (dtype, shape)."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * {"F8_E4M3": 1, "F16": 2, "BF16": 2}.get(dtype, 4)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + offset)
    return path


def _design(architecture, size, kind, block, keys=(), tied=False, final_norm="output_norm"):
    """`size` is (layers, width, vocabulary, context); `block(index)` gives a layer's shapes by name."""
    layers, width, vocabulary, context = size
    shapes = {"token_embd": (width, vocabulary), final_norm: (width,)}
    shapes |= {} if tied else {"output": (width, vocabulary)}
    for index in range(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in block(index).items()}
    tensors = {}
    for name, shape in shapes.items():
        small = len(shape) == 1 or any(
            word in name for word in ("norm", "conv1d", ".conv", "gate_inp", "bias")
        )
        quantized = kind if shape[0] % 256 == 0 or kind == "MXFP4" else "Q8_0"
        bare = name.endswith((".bias", "ssm_a", "ssm_d"))
        tensors[name if bare else f"{name}.weight"] = (shape, "F32" if small or shape[0] == 1 else quantized)
    common = {"block_count": layers, "embedding_length": width, "context_length": context}
    common["attention.layer_norm_rms_epsilon"] = 1e-5
    return Design(architecture, common | dict(keys), tensors, vocabulary)


def _norms(width, *names):
    return dict.fromkeys(names, (width,))


def _attention(width, heads, kv_heads, head):
    shapes = {"attn_q": (width, heads * head), "attn_output": (heads * head, width)}
    return shapes | dict.fromkeys(("attn_k", "attn_v"), (width, kv_heads * head))


def _head_keys(heads, kv_heads, head):
    counts = {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    return counts | {"attention.key_length": head, "attention.value_length": head}


def _feed_forward(width, hidden, suffix="", *experts):
    shapes = dict.fromkeys((f"ffn_gate{suffix}", f"ffn_up{suffix}"), (width, hidden, *experts))
    return shapes | {f"ffn_down{suffix}": (hidden, width, *experts)}


def _experts(width, hidden, count):
    return _feed_forward(width, hidden, "_exps", count) | {"ffn_gate_inp": (width, count)}


def _expert_keys(hidden, count, used):
    return {"expert_feed_forward_length": hidden, "expert_count": count, "expert_used_count": used}


def _transformer(architecture, size, heads, hidden, more=(), keys=(), kind="Q4_K", tied=False):
    width = size[1]
    block = _norms(width, "attn_norm", "ffn_norm") | _attention(width, *heads) | _feed_forward(width, hidden)
    block = {name: shape for name, shape in (block | dict(more)).items() if shape}
    keys = _head_keys(*heads) | {"feed_forward_length": hidden} | dict(keys)
    return _design(architecture, size, kind, lambda _: block, keys, tied)


def _head_norms(head):
    return _norms(head, "attn_q_norm", "attn_k_norm")


_NO_DENSE = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"))
_GEMMA_NORMS = ("post_attention_norm", "post_ffw_norm")


def small_llama():
    return _transformer("llama", (2, 256, 512, 2048), (4, 2, 64), 512, kind="Q8_0")


def mistral_7b():
    """Q5_K_M: the quantizer gives Q6_K to the output, and to two matrices in half of the layers."""
    design = _transformer("llama", (32, 4096, 32000, 32768), (32, 8, 128), 14336, kind="Q5_K")
    favoured = [index for index in range(32) if index < 4 or index >= 28 or (index - 4) % 3 == 2]
    names = [f"blk.{index}.{name}.weight" for index in favoured for name in ("attn_v", "ffn_down")]
    return design.with_tensors(
        {name: (design.tensors[name][0], "Q6_K") for name in [*names, "output.weight"]}
    )


def mixtral_8x7b():
    more, keys = _NO_DENSE | _experts(4096, 14336, 8), {"expert_count": 8, "expert_used_count": 2}
    return _transformer("llama", (32, 4096, 32000, 32768), (32, 8, 128), 14336, more, keys)


def qwen25_7b():
    biases = {"attn_q.bias": (3584,), "attn_k.bias": (512,), "attn_v.bias": (512,)}
    return _transformer("qwen2", (28, 3584, 152064, 32768), (28, 4, 128), 18944, biases)


def qwen3_06b():
    size = (28, 1024, 151936, 40960)
    return _transformer("qwen3", size, (16, 8, 128), 3072, _head_norms(128), kind="Q8_0", tied=True)


def qwen3_30b_a3b():
    more = _NO_DENSE | _experts(2048, 768, 128) | _head_norms(128)
    return _transformer(
        "qwen3moe", (48, 2048, 151936, 40960), (32, 4, 128), 6144, more, _expert_keys(768, 128, 8)
    )


def gemma2_9b():
    more, keys = _norms(3584, *_GEMMA_NORMS), {"attention.sliding_window": 4096}
    return _transformer("gemma2", (42, 3584, 256000, 8192), (16, 8, 256), 14336, more, keys, tied=True)


def gemma3_4b():
    more, keys = _norms(2560, *_GEMMA_NORMS) | _head_norms(256), {"attention.sliding_window": 1024}
    return _transformer("gemma3", (34, 2560, 262144, 131072), (8, 4, 256), 10240, more, keys, tied=True)


def phi3_mini():
    fused = dict.fromkeys(("attn_q", "attn_k", "attn_v", "ffn_gate"))
    fused |= {"attn_qkv": (3072, 9216), "ffn_up": (3072, 16384)}
    keys = {"attention.sliding_window": 2047}
    return _transformer("phi3", (32, 3072, 32064, 4096), (32, 32, 96), 8192, fused, keys)


def gpt_oss_20b():
    more = _NO_DENSE | _experts(2880, 2880, 32) | {"ffn_norm": None, "post_attention_norm": (2880,)}
    more |= {"attn_sinks": (64,), "attn_q.bias": (4096,), "attn_k.bias": (512,), "attn_v.bias": (512,)}
    more |= {"attn_output.bias": (2880,), "ffn_gate_inp.bias": (32,)}
    more |= {f"ffn_{name}_exps.bias": (2880, 32) for name in ("gate", "up", "down")}
    keys = _expert_keys(2880, 32, 4) | {"attention.sliding_window": 128}
    return _transformer("gpt-oss", (24, 2880, 201088, 131072), (64, 8, 64), 2880, more, keys, "MXFP4")


def deepseek_v3(vocabulary=129280):
    width, heads, query, latent, rope, head = 7168, 128, 1536, 512, 64, 128
    attention = _norms(width, "attn_norm", "ffn_norm") | {
        "attn_q_a_norm": (query,),
        "attn_kv_a_norm": (latent,),
        "attn_q_a": (width, query),
        "attn_q_b": (query, heads * (head + rope)),
        "attn_kv_a_mqa": (width, latent + rope),
        "attn_k_b": (head, latent, heads),
        "attn_v_b": (latent, head, heads),
        "attn_output": (heads * head, width),
    }
    dense, sparse = (
        _feed_forward(width, 18432),
        _experts(width, 2048, 256) | _feed_forward(width, 2048, "_shexp"),
    )
    keys = _head_keys(heads, 1, latent) | _expert_keys(2048, 256, 8)
    keys |= {
        "feed_forward_length": 18432,
        "leading_dense_block_count": 3,
        "expert_shared_count": 1,
        "rope.dimension_count": rope,
        "attention.q_lora_rank": query,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rope,
        "attention.key_length_mla": head + rope,
        "attention.value_length_mla": head,
    }
    size = (61, width, vocabulary, 163840)
    return _design(
        "deepseek2", size, "Q4_K", lambda index: attention | (dense if index < 3 else sparse), keys
    )


def _state_keys(inner, state, groups, heads):
    sizes = {"ssm.inner_size": inner, "ssm.state_size": state, "ssm.group_count": groups}
    return sizes | {"ssm.conv_kernel": 4, "ssm.time_step_rank": heads}


def mamba_codestral_7b():
    width, inner, state, groups, heads = 4096, 8192, 128, 8, 128
    channels = inner + 2 * groups * state
    block = {
        "attn_norm": (width,),
        "ssm_in": (width, inner + channels + heads),
        "ssm_conv1d": (4, channels),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (1, heads),
        "ssm_d": (1, heads),
        "ssm_norm": (inner // groups, groups),
        "ssm_out": (inner, width),
    }
    keys = _state_keys(inner, state, groups, heads) | {"attention.head_count": 0}
    return _design("mamba2", (64, width, 32768, 1 << 20), "Q4_K", lambda _: block, keys)


def qwen3_next_80b():
    width = 2048
    common = _norms(width, "attn_norm", "post_attention_norm", "ffn_gate_inp_shexp")
    common |= _experts(width, 512, 512) | _feed_forward(width, 512, "_shexp")
    full = _attention(width, 16, 2, 256) | _head_norms(256) | {"attn_q": (width, 8192)}
    linear = {"attn_qkv": (width, 8192), "attn_gate": (width, 4096), "ssm_conv1d": (4, 8192)}
    linear |= {"ssm_dt.bias": (32,), "ssm_a": (32,), "ssm_ba": (width, 64), "ssm_norm": (128,)}
    linear |= {"ssm_out": (4096, width)}
    keys = _head_keys(16, 2, 256) | _expert_keys(512, 512, 10) | _state_keys(4096, 128, 16, 32)
    keys |= {
        "feed_forward_length": 5120,
        "expert_shared_feed_forward_length": 512,
        "rope.dimension_count": 64,
    }
    size = (48, width, 151936, 262144)
    return _design(
        "qwen3next", size, "Q4_K", lambda index: common | (full if index % 4 == 3 else linear), keys
    )


def lfm2_1b():
    width, attending = 2048, (2, 5, 8, 10, 12, 14)
    common = _norms(width, "attn_norm", "ffn_norm") | _feed_forward(width, 8192)
    full = _attention(width, 32, 8, 64) | _head_norms(64)
    short = {"shortconv.conv": (3, width), "shortconv.in_proj": (width, 3 * width)}
    short |= {"shortconv.out_proj": (width, width)}
    keys = _head_keys(32, [8 * (index in attending) for index in range(16)], 64)
    keys |= {"feed_forward_length": 8192, "shortconv.l_cache": 3}

    def block(index):
        return common | (full if index in attending else short)

    return _design("lfm2", (16, width, 65536, 128000), "Q8_0", block, keys, True, "token_embd_norm")


REAL_SHAPES = (
    mistral_7b, mixtral_8x7b, qwen25_7b, qwen3_06b, qwen3_30b_a3b, gemma2_9b, gemma3_4b, phi3_mini,
    gpt_oss_20b, deepseek_v3, mamba_codestral_7b, qwen3_next_80b, lfm2_1b,
)  # fmt: skip


def projector(output_width):
    """A vision encoder with Gemma 3's sizes, and one matrix in place of its layers."""
    keys = {"image_size": 896, "patch_size": 14, "embedding_length": 1152, "feed_forward_length": 4304}
    keys |= {"attention.head_count": 16, "projection_dim": output_width}
    tensors = {"v.blk.0.ffn_up.weight": ((1024, 400 << 10), "F16")}  # 800 MiB
    return Design("clip", {f"vision.{name}": value for name, value in keys.items()}, tensors, 0)


def small_projector(output_width):
    """One of Gemma 3's kind, for `with_random_weights`, which the engine can really open."""
    keys = {"image_size": 64, "patch_size": 16, "embedding_length": 32, "feed_forward_length": 64}
    keys |= {"attention.head_count": 1, "block_count": 1, "projection_dim": output_width}
    keys |= {"attention.layer_norm_epsilon": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    block = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (32, 32)) | _norms(32, "ln1", "ln2")
    block |= {"ffn_up": (32, 64), "ffn_down": (64, 32)}
    shapes = {f"v.blk.0.{name}": shape for name, shape in block.items()}
    shapes |= {"v.patch_embd": (16, 16, 3, 32), "v.position_embd": (32, 16), "mm.soft_emb_norm": (32,)}
    shapes["mm.input_projection"] = (output_width, 32)
    tensors = {f"{name}.weight": (shape, "F32") for name, shape in shapes.items()}
    own = {f"vision.{name}": value for name, value in keys.items()}
    return Design("clip", own | {"projector_type": "gemma3", "has_vision_encoder": True}, tensors, 0)


def small_mixture(*, as_in_2023=False):
    """With `as_in_2023`, each expert has tensors of its own, as in the first conversions of Mixtral."""
    experts = _experts(256, 512, 8)
    if as_in_2023:
        experts = {"ffn_gate_inp": experts["ffn_gate_inp"]}
        for expert in range(8):
            experts |= _feed_forward(256, 512, f".{expert}")
    keys = {"expert_count": 8, "expert_used_count": 2}
    return _transformer("llama", (4, 256, 512, 1024), (4, 2, 64), 512, _NO_DENSE | experts, keys, "F16")


def write_small_mixture(path):
    """A mixture of experts with random weights, which the engine can really run."""
    return with_random_weights(path, small_mixture())


def small_dense(architecture="llama"):
    """In F16, for `with_random_weights`."""
    return _transformer(architecture, (2, 256, 512, 2048), (4, 2, 64), 512, kind="F16")


def write_small_windowed(path):
    """Like Gemma 3, most of its layers attend only to a sliding window. The engine can really run it."""
    more, keys = _norms(256, *_GEMMA_NORMS) | _head_norms(64), {"attention.sliding_window": 64}
    design = _transformer("gemma3", (6, 256, 512, 4096), (4, 2, 64), 512, more, keys, "F16", tied=True)
    return with_random_weights(path, design)


def with_random_weights(path, design):
    generator = numpy.random.default_rng(0)
    for tensor in gguf.GGUFReader(write_gguf(path, design, loadable=True), "r+").tensors:
        shape = tensor.data.shape
        tensor.data[...] = 1 if len(shape) == 1 else generator.normal(0, shape[-1] ** -0.5, shape)
    return path
