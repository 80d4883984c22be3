"""From a model's name to its file, also in Hugging Face's, Ollama's and LM Studio's stores."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

import msgspec

from ..documents import with_home
from ..engines.places import lm_studio_homes, read_as, read_text
from ..errors import DoctorError, InputError, unreadable
from ..findings import Finding, Fix, finding
from ..wording import listed
from .gguf_model import SHARD_NAME

MAX_FOLDER_DEPTH = 4
MAX_FOLDERS = 5000
_COMPANION_NAME = re.compile(r"mmproj|imatrix", re.IGNORECASE)
_OLLAMA_DEFAULTS = ("registry.ollama.ai/", "ollama.com/", "library/")
# Ollama 0.40 added the first, and may leave a tag's older version in the second. That, and the lists with an
# entry for each runner, are from its pull request 16590 and from third parties' readers of its store.
_OLLAMA_TREES = ("manifests-v2", "manifests")


@dataclass(frozen=True)
class StoredModel:
    name: str  # what `locate` finds it by
    path: Path
    repository: str = ""  # org/repo, in Hugging Face's cache and LM Studio's folder
    projector: Path | None = None  # only Ollama records which one belongs to a model


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _ForRunner(msgspec.Struct):
    digest: str  # of a manifest in blobs/, which is there only if Ollama chose to pull it
    runner: str = ""


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None
    manifests: list[_ForRunner] | None = None


class _LmStudioSettings(msgspec.Struct, rename="camel"):
    downloads_folder: str = ""


def stored_models() -> list[StoredModel]:
    """Every model of the three stores. A store that is absent or unreadable has none."""
    models = [*_hugging_face(), *_lm_studio()]
    for root in _ollama_folders():
        models += ollama_models(root)
    return list(dict.fromkeys(models))


def models_in(folder: Path) -> list[Path]:
    """The GGUF models in a folder and below it: first shards only, and no projectors."""
    found: list[Path] = []
    for count, (parent, folders, names) in enumerate(os.walk(folder, followlinks=True)):
        found += [Path(parent, name) for name in names if _names_a_model(name)]
        deeper = len(Path(parent).relative_to(folder).parts) < MAX_FOLDER_DEPTH
        folders[:] = sorted(name for name in folders if deeper and not name.startswith("."))
        if count >= MAX_FOLDERS:
            break
    return sorted(found)


def _names_a_model(name: str) -> bool:
    shard = SHARD_NAME.fullmatch(name)
    if name.startswith(".") or _COMPANION_NAME.search(name) or (shard and int(shard[2]) != 1):
        return False
    return name.lower().endswith(".gguf")


def _in_repository(repository: str, folder: Path) -> list[StoredModel]:
    return [
        StoredModel(f"{repository}/{path.relative_to(folder).as_posix()}", path, repository)
        for path in models_in(folder)
    ]


def _hugging_face_folders() -> list[Path]:
    """The hub's cache, found as in llama.cpp's common/hf-cache.cpp, and the folder in LLAMA_CACHE.

    Only llama.cpp's own programs read LLAMA_CACHE, so models may be in either.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or with_home("~/.cache"), "huggingface")
    home = Path(os.environ.get("HF_HOME") or usual)
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or home / "hub"
    return [with_home(folder) for folder in (hub, os.environ.get("LLAMA_CACHE")) if folder]


def _hugging_face() -> Iterator[StoredModel]:
    for root in _hugging_face_folders():
        for folder in _matching(root, "models--*"):
            repository = folder.name.removeprefix("models--").replace("--", "/")
            current = _current_revision(folder)
            # A snapshot holds only the files that were asked for while it was current.
            snapshots = sorted(_matching(folder, "snapshots/*"), key=lambda path: path.name == current)
            models = [model for snapshot in snapshots for model in _in_repository(repository, snapshot)]
            yield from {model.name: model for model in models}.values()


def hugging_face_snapshot(repository: str) -> Path | None:
    """The current folder of a repository, whatever kind of files it has."""
    for root in _hugging_face_folders():
        folder = root / f"models--{repository.replace('/', '--')}"
        current = _current_revision(folder)
        if current and os.path.isdir(folder / "snapshots" / current):
            return folder / "snapshots" / current
    return None


def _lm_studio_folders() -> Iterator[Path]:
    for home in lm_studio_homes():
        settings = read_as(home / "settings.json", _LmStudioSettings) or _LmStudioSettings()
        yield with_home(settings.downloads_folder or home / "models")


def _lm_studio() -> Iterator[StoredModel]:
    for root in _lm_studio_folders():
        for folder in _matching(root, "*/*"):
            yield from _in_repository(folder.relative_to(root).as_posix(), folder)


def unfinished_downloads(repository: str) -> list[Path]:
    """A repository's partial files.

    Their names are from huggingface_hub's file_download.py and from issue 1477 of LM Studio's bug tracker.
    """
    cached = f"models--{repository.replace('/', '--')}/blobs"
    return [
        *(path for root in _hugging_face_folders() for path in _matching(root / cached, "*.incomplete")),
        *(path for root in _lm_studio_folders() for path in _matching(root / repository, "*.part")),
    ]


def _ollama_folders() -> list[Path]:
    # The last is the home of the service that Ollama's Linux installer sets up.
    folders = (os.environ.get("OLLAMA_MODELS"), "~/.ollama/models", "/usr/share/ollama/.ollama/models")
    return [with_home(folder) for folder in folders if folder]


def ollama_models(root: Path) -> list[StoredModel]:
    """The GGUF models in an Ollama store. Each TREE/HOST/NAMESPACE/MODEL/TAG names files in blobs/."""
    models = []
    for name, path in _ollama_manifests(root).items():
        for layers in _variants(root, path):
            blobs = {layer.media_type: _blob(root, layer.digest) for layer in layers}
            if weights := blobs.get("application/vnd.ollama.image.model"):
                projector = blobs.get("application/vnd.ollama.image.projector")
                models.append(StoredModel(name, weights, projector=projector))
                break
    return models


def _variants(root: Path, path: Path) -> list[list[_Layer]]:
    """The layers of each form of a tag that has been pulled. The one for llama.cpp is first."""
    manifest = _read_manifest(path) or _Manifest()
    entries = sorted(manifest.manifests or [], key=lambda entry: entry.runner != "llamacpp")
    listed_blobs = filter(None, (_blob(root, entry.digest) for entry in entries))
    manifests = [manifest, *map(_read_manifest, listed_blobs)]
    return [each.layers for each in manifests if each and each.layers is not None]


def _blob(root: Path, digest: str) -> Path | None:
    if re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
        return root / "blobs" / digest.replace(":", "-")
    return None


def _ollama_manifests(root: Path) -> dict[str, Path]:
    manifests: dict[str, Path] = {}
    for tree in _OLLAMA_TREES:
        for path in _matching(root / tree, "*/*/*/*"):
            name = f"{path.parent.relative_to(root / tree).as_posix()}:{path.name}"
            manifests.setdefault(ollama_name(name), path)
    return manifests


def _refuse_unusable_tag(name: str) -> None:
    """Raises an error if Ollama has this name, though it was not among the GGUF models."""
    wanted = ollama_name(name.lower())
    for root in _ollama_folders():
        for stored_name, path in _ollama_manifests(root).items():
            if stored_name.lower() != wanted:
                continue
            if not _variants(root, path):
                raise unreadable(f"Ollama's record of {name} cannot be read as a manifest: {path}")
            message = (
                f"Ollama has {name}, but no GGUF file of it: it is for another runner, or for its cloud."
            )
            raise DoctorError(
                finding("model-not-gguf", message, remedy="Download a GGUF edition of the model.")
            )


def ollama_name(name: str) -> str:
    """The short form that `ollama list` prints."""
    for prefix in _OLLAMA_DEFAULTS:
        name = name.removeprefix(prefix)
    if ":" in name.rpartition("/")[2]:
        return name
    return f"{name}:latest"


def _matching(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except (OSError, ValueError):
        return []


def _current_revision(repository_folder: Path) -> str:
    return read_text(repository_folder / "refs/main").strip()


def _read_manifest(path: Path) -> _Manifest | None:
    return read_as(path, _Manifest, suffix=".json")  # its name is the tag, which may end in anything


_HUGGING_FACE_PREFIX = re.compile(r"^(?:https?:/+)?(?:hf\.co|huggingface\.co)/|^hf:/+")
_FILE_ADDRESS = re.compile(r"([^/]+/[^/]+)/(?:resolve|blob)/main(/[^?]+)(?:\?.*)?")
# What llama.cpp's -hf takes when no quantization is named (common/download.cpp).
_USUAL_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
_STORE_NAME = re.compile(r"\w[\w.+-]+(?:/[\w.+-]+)*(?::[\w.+-]+)?")


def locate(name: str | os.PathLike[str]) -> StoredModel:
    """The one model that is meant. Raises InputError if there are several, or a store's name finds none."""
    models = locate_all(name)
    if len(models) > 1:
        message = f"{os.fspath(name)} stands for {len(models)} models."
        evidence = listed([model.name for model in models])
        raise InputError(finding("model-path-wrong", message, evidence=evidence, remedy="Name one of them."))
    return models[0]


def locate_all(name: str | os.PathLike[str]) -> list[StoredModel]:
    """At least one model. A path that leads to none is passed on, for `examine` to say what is wrong."""
    path = with_home(name)
    if os.path.isdir(path):
        models = ollama_models(path) or [StoredModel(str(found), found) for found in models_in(path)]
        return models or [StoredModel(str(path), path)]
    if os.path.lexists(path):
        return [StoredModel(str(path), _first_shard(path))]
    text = path.as_posix()
    stored = stored_models()
    if models := _by_name(text, stored):
        return models
    repository = _without_address(text)
    if _STORE_NAME.fullmatch(repository) and (parts := unfinished_downloads(repository.partition(":")[0])):
        message = f"{text} is not here whole: its repository has an unfinished download."
        remedy = "Let the download finish, or start it again."
        unfinished = finding(
            "model-incomplete", message, evidence=listed(list(map(str, parts))), remedy=remedy
        )
        if parts[0].suffix == ".incomplete" and (fix := _download_fix(text)):  # the others are LM Studio's
            unfinished = replace(unfinished, fix=Fix(remedy, fix.commands))
        raise InputError(unfinished)
    _refuse_unusable_tag(text)
    if snapshot := hugging_face_snapshot(repository):
        return [StoredModel(text, snapshot)]  # no GGUF is there, and `examine` says what is
    fix = _download_fix(text)
    is_path = path.suffix.lower() == ".gguf" or not _STORE_NAME.fullmatch(text)
    if is_path and not fix and not any(model.path.name == text for model in stored):
        return [StoredModel(str(path), path)]
    raise InputError(_not_stored(text, stored, fix))


def _without_address(text: str) -> str:
    """The name within Hugging Face of what is given as its address there. Other text stays as it is."""
    bare = _HUGGING_FACE_PREFIX.sub("", text)
    if bare != text and (file := _FILE_ADDRESS.fullmatch(bare)):
        return file[1] + file[2]
    return bare


def _download_fix(text: str) -> Fix | None:
    from .download_fixes import download_fix

    bare = _without_address(text)
    return download_fix(bare, on_hugging_face=bare != text)


def _first_shard(path: Path) -> Path:
    shard = SHARD_NAME.fullmatch(path.name)
    if shard is None:
        return path
    first = path.with_name(f"{shard[1]}-00001-of-{shard[3]}.gguf")
    return first if os.path.isfile(first) else path


def _by_name(text: str, stored: list[StoredModel]) -> list[StoredModel]:
    bare = _without_address(text).lower()
    exact = {bare, ollama_name(text.lower())}
    if named := [model for model in stored if model.name.lower() in exact]:
        return named[:1]  # two stores can hold the same file
    repository, _, quantization = bare.partition(":")
    files = list({model.name: model for model in stored if model.repository.lower() == repository}.values())
    if quantization:
        return _quantized_as(quantization, files)
    for usual in _USUAL_QUANTIZATIONS:
        if matching := _quantized_as(usual, files):
            return matching
    return files


def _quantized_as(quantization: str, models: list[StoredModel]) -> list[StoredModel]:
    """The models whose names have the quantization as a whole word, so that F16 does not find BF16."""
    word = re.compile(rf"[-./]{re.escape(quantization)}[-./]", re.IGNORECASE)
    return [model for model in models if word.search(model.name.removeprefix(model.repository))]


def _not_stored(text: str, stored: list[StoredModel], download: Fix | None) -> Finding:
    names = [model.name for model in stored]
    stem = text.partition(":")[0].lower()
    near = [name for name in names if stem in name.lower()] or get_close_matches(text, names)
    fix = download or Fix("Give the model's path. This lists the stored models:", ("llama-doctor fit",))
    return finding(
        "model-path-wrong",
        f"{text} is no file here, and no GGUF model that Hugging Face, Ollama or LM Studio has stored.",
        evidence=listed([f"Stored here: {name}" for name in near]),
        remedy=fix.text,
        commands=fix.commands,
    )
