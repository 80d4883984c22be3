"""Models by the names that their stores give them."""

import hashlib
import json

import pytest
from llama_doctor.errors import InputError
from llama_doctor.models.needs import model_names

from .support import models

SMALL = models.small_llama()


def written(path, design=SMALL):
    path.parent.mkdir(parents=True, exist_ok=True)
    return models.write_gguf(path, design)


def from_hugging_face(home, repository, name, revision="new"):
    folder = home / ".cache/huggingface/hub" / f"models--{repository.replace('/', '--')}"
    link = folder / "snapshots" / revision / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(written(folder / "blobs" / f"{revision}{link.stem}"))
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text("new")
    return link


def from_ollama(home, manifest, digit, projector=False):
    root = home / ".ollama/models"
    layers = [
        {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digit * 64}", "size": 1}
    ]
    if projector:
        layers.append({"mediaType": "application/vnd.ollama.image.projector", "digest": f"sha256:{'f' * 64}"})
        written(root / "blobs" / f"sha256-{'f' * 64}", models.projector(256))
    (root / "manifests" / manifest).parent.mkdir(parents=True, exist_ok=True)
    (root / "manifests" / manifest).write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return written(root / "blobs" / f"sha256-{digit * 64}")


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def doctor(doctor, home):
    elsewhere = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "OLLAMA_MODELS")
    return doctor.with_env(HOME=home, **dict.fromkeys(elsewhere))


@pytest.fixture
def stored(home):
    from_hugging_face(home, "org/Tiny-GGUF", "tiny-Q4_K_M.gguf", "old")
    return {
        "q4": from_hugging_face(home, "org/Tiny-GGUF", "tiny-Q4_K_M.gguf"),
        "bf16": from_hugging_face(home, "org/Tiny-GGUF", "tiny-BF16.gguf"),
        "f16": from_hugging_face(home, "org/Tiny-GGUF", "F16/tiny.f16.gguf", "old"),
        "latest": from_ollama(home, "registry.ollama.ai/library/llama3.2/latest", "1"),
        "llava": from_ollama(home, "registry.ollama.ai/library/llava/7b", "2", projector=True),
        "pulled": from_ollama(home, "hf.co/other/Repo-GGUF/Q8_0", "3"),
        "studio": written(home / ".lmstudio/models/maker/Chat-GGUF/chat-Q6_K.gguf"),
    }


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("org/Tiny-GGUF", "q4"),
        ("hf.co/org/tiny-gguf:f16", "f16"),
        ("https://huggingface.co/org/Tiny-GGUF/tiny-BF16.gguf", "bf16"),
        ("https://huggingface.co/org/Tiny-GGUF/resolve/main/tiny-BF16.gguf?download=true", "bf16"),
        ("llama3.2", "latest"),
        ("llava:7b", "llava"),
        ("hf.co/other/Repo-GGUF:Q8_0", "pulled"),
        ("maker/Chat-GGUF", "studio"),
        ("~/.lmstudio/models", "studio"),
    ],
)
def test_a_name_finds_its_file(doctor, stored, name, expected):
    result = doctor("fit", name, "--vram", "8G").json
    assert result["model"] == str(stored[expected])
    assert bool(result["fit"]["projector"]) == (expected == "llava")


def test_a_name_that_is_not_stored_lists_its_neighbours(doctor, stored):
    result = doctor("fit", "org/Tiny-GGUF:Q2_K", "--vram", "8G")
    assert result.summary == (2, None, "model-path-wrong")
    assert "Stored here: org/Tiny-GGUF/tiny-BF16.gguf" in result.faults[0]["evidence"]


def test_a_repository_of_safetensors_is_called_that(doctor, home):
    link = from_hugging_face(home, "org/Plain", "model.safetensors")
    models.write_safetensors(link, {"weight": ("F16", [8, 8])})
    assert doctor("fit", "org/Plain", "--vram", "8G").summary == (1, None, "model-not-gguf")


@pytest.mark.slow
def test_any_shard_stands_for_the_model(doctor, tmp_path):
    first, second = models.write_shards(tmp_path, SMALL, 2)
    assert doctor("fit", second, "--vram", "8G").json["model"] == str(first)
    assert doctor("fit", tmp_path, "--vram", "8G").json["model"] == str(first)


@pytest.mark.slow
def test_a_moved_lm_studio_folder(doctor, home, tmp_path):
    model = written(tmp_path / "disk/maker/Chat/chat.gguf")
    (home / ".lmstudio").mkdir(parents=True)
    (home / ".lmstudio/settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "disk")}))
    assert doctor("fit", "maker/Chat", "--vram", "8G").json["model"] == str(model)


@pytest.mark.parametrize("pointer", ["{}", '"{}"\r\n'])
def test_fit_and_find_follow_lm_studios_pointer_alike(doctor, home, tmp_path, pointer):
    moved = tmp_path / "other disk/lmstudio"
    model = written(moved / "models/maker/Chat/chat.gguf")
    runtime = moved / "extensions/backends/llama.cpp-linux-x86_64-avx2-1.58.0"
    runtime.mkdir(parents=True)
    home.mkdir(exist_ok=True)
    (home / ".lmstudio-home-pointer").write_text(pointer.format(moved))
    assert doctor("fit", "maker/Chat", "--vram", "8G").json["model"] == str(model)
    assert str(runtime) in [engine["path"] for engine in doctor("find").json["engines"]]


@pytest.mark.slow
def test_no_name_gives_a_table_of_every_store(doctor, home, stored):
    stored["studio"].write_bytes(b"GGUF")
    (home / ".ollama/models/manifests/registry.ollama.ai/library/llava/cut").write_text('{"layers": [')
    result = doctor("fit", "--vram", "8G")
    assert (result.status, result.cause) == (0, "model-incomplete")
    assert {row["path"] for row in result.json["models"]} == set(map(str, stored.values()))
    rows = [line.split() for line in doctor.text("fit", "--vram", "8G").stdout.splitlines()]
    assert ["all", "3", "2,048", "1", "MiB", "llava:7b"] in rows
    assert ["unusable", "maker/Chat-GGUF/chat-Q6_K.gguf"] in rows
    assert doctor("fit", "llava:7b", "maker/Chat-GGUF", "--vram", "8G").status == 1


def test_a_damaged_manifest_is_not_taken_for_an_absent_model(doctor, home, stored):
    manifest = home / ".ollama/models/manifests/registry.ollama.ai/library/llava/7b"
    manifest.write_text('{"layers": [')
    result = doctor("fit", "llava:7b", "--vram", "8G")
    assert (result.status, result.cause) == (2, "input-unreadable")
    assert str(manifest) in result.faults[0]["message"]


@pytest.mark.slow
def test_other_commands_take_the_same_names(installed, home, stored):
    assert installed("verify", "--model", "llama3.2").summary == (0, "gpu", None)
    assert installed("diagnose", "--model", "org/Tiny-GGUF:BF16").summary == (0, "gpu", None)
    several = installed("verify", "--model", home / ".ollama/models")
    assert (several.status, len(several.faults[0]["evidence"])) == (2, 3)


@pytest.mark.parametrize(
    "part",
    [
        ".cache/huggingface/hub/models--acme--half/blobs/0f.incomplete",
        ".lmstudio/models/acme/half/a.gguf.part",
    ],
)
def test_an_unfinished_download_is_called_one(doctor, home, part):
    written(home / part)
    assert doctor("fit", "acme/half:Q8_0").cause == "model-incomplete"


@pytest.mark.parametrize("name", ["Small-Q8_0.gguf", "small"])
def test_a_part_of_a_stored_name_leads_to_the_whole(doctor, home, name):
    from_hugging_face(home, "acme/Small-GGUF", "Small-Q8_0.gguf")
    assert doctor("fit", name).faults[0]["evidence"] == ["Stored here: acme/Small-GGUF/Small-Q8_0.gguf"]


def test_a_model_keeps_the_name_that_was_given(doctor, home):
    from_ollama(home, "registry.ollama.ai/library/small/1b", "a")
    report = doctor.text("fit", "small:1b", "-c", "1k", "--vram", "8G").stdout
    assert "small:1b: llama" in report
    assert "1,024 tokens" in report


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("llama3.2:3b", "ollama pull llama3.2:3b"),
        ("someone/tuned:7b", "ollama pull someone/tuned:7b"),
        ("org/X-GGUF", 'hf download org/X-GGUF --include "*[-.][Qq]4_[Kk]_[Mm][-.]*gguf"'),
        ("hf.co/org/X-GGUF:f16", 'hf download org/X-GGUF --include "*[-.][Ff]16[-.]*gguf"'),
        ("org/X-GGUF/x.gguf", "hf download org/X-GGUF x.gguf"),
        ("https://huggingface.co/org/X/blob/main/Q8/x.gguf", "hf download org/X Q8/x.gguf"),
        ("org/X/x-00002-of-00003.gguf", 'hf download org/X --include "x-*-of-00003.gguf"'),
        ("model.bin", "llama-doctor fit"),
        ("here/model", "llama-doctor fit"),
        ("here/7B/x.gguf", None),
        ("elsewhere/x.gguf", None),
        ("org/$(x)/x.gguf", None),
    ],
)
def test_a_name_that_is_not_stored_gets_its_download(monkeypatch, tmp_path, name, command):
    for variable in ("HOME", "HF_HUB_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError) as raised:
        model_names(name)
    [found] = raised.value.findings
    assert (found.code, list(found.fix.commands)) == ("model-path-wrong", list(filter(None, [command])))


def from_new_ollama(home, tag, pulled):
    """As 0.40 stores it: the tag is a link to a list of manifests. `pulled` has the layers by runner."""
    root = home / ".ollama/models"

    def blob(document):
        digest = hashlib.sha256(json.dumps(document).encode()).hexdigest()
        (root / "blobs" / f"sha256-{digest}").write_text(json.dumps(document))
        return f"sha256:{digest}"

    (root / "blobs").mkdir(parents=True, exist_ok=True)
    entries = []
    for runner in ("mlx", "ggml", "llamacpp"):
        digest = blob({"layers": pulled[runner]}) if runner in pulled else f"sha256:{'0' * 64}"
        entries.append({"digest": digest, "runner": runner})
    link = root / "manifests-v2/ollama.com/library" / tag
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"../../../../blobs/{blob({'manifests': entries}).replace(':', '-')}")


def test_the_store_of_ollama_0_40(doctor, home):
    def layers(digit, kind="model"):
        return [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digit * 64}"}]

    old = from_ollama(home, "registry.ollama.ai/library/both/latest", "1")
    new = written(old.with_name(f"sha256-{'2' * 64}"))
    from_new_ollama(home, "both/latest", {"ggml": layers("1"), "llamacpp": layers("2")})
    from_new_ollama(home, "own/1b", {"ggml": layers("1")})
    from_new_ollama(home, "apple/1b", {"mlx": layers("3", "tensor")})
    plain = home / ".ollama/models/manifests-v2/hf.co/org/Repo-GGUF/Q8_0"
    plain.parent.mkdir(parents=True)
    plain.write_text(json.dumps({"layers": layers("2")}))
    listed = {row["name"]: row["path"] for row in doctor("fit", "--vram", "8G").json["models"]}
    assert listed == {"both:latest": str(new), "own:1b": str(old), "hf.co/org/Repo-GGUF:Q8_0": str(new)}
    assert doctor("fit", "both", "--vram", "8G").json["model"] == str(new)
    assert doctor("fit", "apple:1b", "--vram", "8G").summary == (1, None, "model-not-gguf")
