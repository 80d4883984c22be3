"""Whether a GGUF file is sound."""

import os
import struct
import tracemalloc
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llama_doctor.evidence.proof.tiny_model import write_tiny_model
from llama_doctor.models.gguf import known_types, read_header
from llama_doctor.models.gguf_model import read_model
from llama_doctor.models.soundness import check_file, examine
from llama_doctor.models.survey import run_fit

from .support import models
from .support.machines import UBUNTU, machine

SMALL = models.small_llama()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4081004224\n"

# The words are the engine's; tests/real/test_fit.py asks the engine itself.
ENGINE = """
import os, struct, types
llama_log_callback = llama_log_set = lambda *_: None
llama_model_default_params = types.SimpleNamespace
def llama_load_model_from_file(path, parameters):
    data = open(path, "rb").read()
    if os.environ.get("CRASH"):
        os.abort()
    if b"llama9" in data:
        os.write(2, b"error loading model architecture: unknown model architecture: 'llama9'")
    if struct.unpack_from("<I", data, data.index(b"token_embd.weight") + 29)[0] == 39:
        os.write(2, b"gguf_init_from_file_impl: tensor 'token_embd.weight' has invalid ggml type 39 (NONE)")
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def only(findings):
    [found] = findings
    return found


def said(found):
    return " ".join([found.message, *found.evidence, found.fix.text if found.fix else ""])


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(*keys, tensors=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, len(keys)) + b"".join(keys)


def test_the_parser_agrees_with_the_gguf_package(path):
    write_tiny_model(path)
    model, oracle = read_model(path), gguf.GGUFReader(path)
    assert model.weights == {t.name: (tuple(t.shape), t.tensor_type, t.n_bytes) for t in oracle.tensors}
    assert read_header(path).data_start == oracle.data_offset
    kept = {key: value for key, value in model.metadata.items() if value is not None}
    assert len(kept) == len(model.metadata) - 1  # all but the tokens
    for key, value in kept.items():
        assert (list(value) if isinstance(value, tuple) else value) == oracle.fields[key].contents()


def test_the_type_table_agrees_with_the_gguf_package():
    ours = {each.id: (each.name, each.block, each.bytes) for each in known_types().values()}
    theirs = {kind.value: (kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
    # The package long had a wrong size for Q8_1, which files never hold.
    shared = ours.keys() & theirs.keys() - {gguf.GGMLQuantizationType.Q8_1}
    assert len(shared) > 30
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (b"", "model-incomplete", "empty"),
        (bytes(4096), "model-incomplete", "zeros"),
        (b"\n<!DOCTYPE html><html>", "model-not-gguf", "an HTML page"),
        ("<html>".encode("utf-16"), "model-not-gguf", "an HTML page"),
        (LFS_POINTER, "model-not-gguf", "git lfs pull"),
        (b"Entry not found", "model-not-gguf", "error message"),
        (b"PK\x03\x04data", "model-not-gguf", "PyTorch"),
        (b"tjgg\x03\0\0\0", "model-legacy-ggml", "GGJT"),
        (header(version=1), "model-legacy-ggml", "version 1"),
        (header(version=4), "model-newer-than-runtime", "version 4"),
        (header(version=3 << 24), "model-damaged", "big-endian"),
        (header(tensors=1 << 40), "model-damaged", "tensor count"),
        (header(struct.pack("<Q", 1 << 62)), "model-damaged", "length of a key"),
        (header(string(b"k") + struct.pack("<IQ", 8, 1 << 40)), "model-damaged", "limit"),
        (header(string(b"k") + struct.pack("<IIQ", 9, 8, 1 << 30)), "model-damaged", "limit"),
        (header(string(b"k") + struct.pack("<IIQ", 9, 9, 1)), "model-damaged", "nests"),
        (header(*[string(b"k") + struct.pack("<IB", 0, 1)] * 2), "model-damaged", "twice"),
        (header(), "model-load-failed", "without tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_models(path, content, code, words):
    path.write_bytes(content)
    found = only(check_file(path))
    assert (found.code, found.severity) == (code, "error")
    assert words in said(found)


@pytest.mark.parametrize(
    ("design", "code", "severity"),
    [
        (replace(SMALL, architecture="clip"), "model-load-failed", "error"),
        (replace(SMALL, extra={"general.type": "adapter"}), "model-load-failed", "error"),
        (replace(SMALL, extra={"tokenizer.ggml.model": "gpt2"}), "model-tokenizer-outdated", "warning"),
        (SMALL.with_keys(block_count=3), "model-damaged", "error"),
        (SMALL.with_keys(block_count=1 << 30), "model-damaged", "error"),
        (SMALL.with_keys(context_length=None), "model-damaged", "error"),
        (SMALL.with_keys(attention__head_count=[4]), "model-damaged", "error"),
        (SMALL.with_tensors({"output.weight": ((256, 512), 31)}), "model-legacy-ggml", "error"),
        (SMALL.with_tensors({"output.weight": ((256, 512), 99)}), "model-newer-than-runtime", "warning"),
    ],
)
def test_headers_with_a_fault(path, design, code, severity):
    found = only(check_file(models.write_gguf(path, design)))
    assert (found.code, found.severity) == (code, severity)


def test_a_file_that_lacks_one_byte(doctor, path):
    size = models.write_gguf(path, SMALL).stat().st_size
    assert check_file(path) == []
    os.truncate(path, size - 1)
    result = doctor("fit", path)
    assert (result.status, result.codes, result.json["fit"]) == (1, ["model-incomplete"], None)
    assert f"{size - 1:,} of {size:,} bytes" in result.json["findings"][0]["message"]
    assert "Join all parts" in said(only(check_file(path.rename(f"{path}.part1of2"))))


def test_shards(tmp_path, path):
    first, second, third = models.write_shards(tmp_path, SMALL, 3)
    assert check_file(first) == []
    assert f"Name {first.name}" in said(only(check_file(second)))
    path.write_bytes(b"".join(each.read_bytes() for each in (first, second, third)))
    assert "joined" in said(only(check_file(path)))
    third.write_bytes(second.read_bytes())
    assert "is not shard 3" in said(only(check_file(first)))
    third.write_bytes(LFS_POINTER)
    assert f"{third.name} is a Git LFS pointer" in said(only(check_file(first)))
    second.unlink()
    missing = only(check_file(first))
    assert (missing.code, missing.evidence) == ("model-incomplete", (second.name,))


def test_misaligned_rows_get_a_type_that_fits(doctor, path):
    rows = {"a.weight": ((576, 64), "Q4_K"), "b.weight": ((100, 64), "Q6_K"), "c.weight": ((96, 8), "IQ2_S")}
    result = doctor("fit", models.write_gguf(path, SMALL.with_tensors(rows)), "--vram", "8G")
    assert (result.status, result.codes) == (1, ["tensor-block-misaligned"])
    assert result.json["findings"][0]["evidence"] == [
        "a.weight is 576 x 64 in Q4_K, whose block is 256; Q5_0 fits",
        "b.weight is 100 x 64 in Q6_K, whose block is 256; F16 fits",
        "c.weight is 96 x 8 in IQ2_S, whose block is 256; IQ4_NL fits",
    ]


def test_paths_that_lead_to_no_model(doctor, tmp_path, path):
    assert doctor("fit", path, "--vram", "8G").summary == (2, None, "model-path-wrong")
    assert only(check_file(models.write_gguf(path, SMALL).parent)).evidence == (path.name,)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    cases = {tmp_path / "pipe": "regular", tmp_path / "link": "link to gone", "~/m": "expand", "\0": "exist"}
    for wrong, words in cases.items():
        assert words in said(only(check_file(Path(wrong))))


@pytest.mark.parametrize(
    ("windows", "linux"),
    [
        (r"C:\Users\me\m.gguf", "/mnt/c/Users/me/m.gguf"),
        ("D:modelsm.gguf", "/mnt/d."),
        (r"\\wsl.localhost\Ubuntu\home\me\m.gguf", "use /home/me/m.gguf"),
    ],
)
def test_a_windows_path_under_wsl(windows, linux):
    assert linux in only(examine(Path(windows), replace(UBUNTU, wsl=2), None).findings).fix.text
    assert "/mnt" not in said(only(examine(Path(windows), UBUNTU, None).findings))


def test_the_installed_engine_is_asked(doctor, venv, path):
    (venv.site_packages / "llama_cpp.py").write_text(ENGINE)
    (info := venv.site_packages / "llama_cpp_python-0.3.2.dist-info").mkdir()
    (info / "METADATA").write_text("Name: llama-cpp-python\nVersion: 0.3.2\n")
    newer = replace(SMALL, architecture="llama9").with_tensors({"output.weight": ((256, 512), "MXFP4")})
    refused = doctor("fit", models.write_gguf(path, newer), "--vram", "8G")
    [found] = refused.json["findings"]
    assert (refused.status, found["code"], refused.json["fit"]) == (1, "model-newer-than-runtime", None)
    assert "0.3.2 does not know the architecture llama9 or the quantization MXFP4" in found["message"]
    assert (found["fix"]["commands"], "No release loads it yet" in found["fix"]["text"]) == ([], True)
    later = SMALL.with_tensors({"output.weight": ((256, 512), "MXFP4")})
    [found] = doctor("fit", models.write_gguf(path, later), "--vram", "8G").faults
    assert "will do is 0.3.15" in found["fix"]["text"]
    assert f"--python {venv.python} --engine-version" in found["fix"]["commands"][0]

    assert doctor("fit", models.write_gguf(path, SMALL), "--vram", "8G").summary == (0, None, None)
    crashed = doctor.with_env(CRASH=1)("fit", path, "--vram", "8G")
    assert (crashed.summary, crashed.json["fit"]["n_gpu_layers"]) == ((0, None, "engine-crashed"), 3)


def test_a_model_s_text_stays_text(doctor, path):
    text = "\x1b[2J\n$(x)`y`<b>[z]\u202e"
    designs = (replace(SMALL, architecture=text), SMALL.with_tensors({text: ((100, 32), "Q8_0")}))
    for design in designs:
        result = doctor.text("fit", models.write_gguf(path, design), "--vram", "8G")
        printed = result.stdout + result.stderr
        assert "u001b" in printed
        assert not any(part in printed for part in ("\x1b", "$(", "`", "<b>", "[z]", "\u202e"))


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    design = replace(SMALL, extra={"tokenizer.ggml.tokens": ["a", "bc"], "tokenizer.ggml.scores": [0.0, 1.0]})
    design = design.with_keys(attention__head_count_kv=[2, 2], expert_used_count=0, nextn_predict_layers=0)
    path = models.write_gguf(tmp_path_factory.mktemp("sample") / "model.gguf", design)
    return path, path.read_bytes()[: read_header(path).data_start], path.stat().st_size


def test_every_cut_of_a_header_is_an_incomplete_model(sample):
    path, start, _ = sample
    path.write_bytes(start)
    for length in reversed(range(len(start))):
        os.truncate(path, length)
        assert only(check_file(path)).code == "model-incomplete"


EXTREMES = st.sampled_from([b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\x3f\0", b"\x09"])


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 1 << 16), EXTREMES | st.binary(min_size=1, max_size=4)), max_size=3))
def test_a_mutated_header_ends_in_a_fit_or_a_finding(sample, changes):
    path, start, size = sample
    data = bytearray(start)
    for place, replacement in changes:
        place %= len(data)
        data[place : place + len(replacement)] = replacement
    path.write_bytes(data)
    os.truncate(path, size)
    tracemalloc.start()
    try:
        result = run_fit(path, vram=[2 << 30], machine=machine())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.fit or any(each.severity == "error" for each in result.findings)
    assert peak < 16 << 20
