"""Whether an engine would load a model: by its own answer where it can be asked, and else by our table."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..engine_facts import Fork
from ..facts import ENGINE
from ..findings import Finding, Fix, finding, has_error
from ..planning.model_releases import (
    SPLIT_EXPERTS,
    Name,
    ReleaseAdvice,
    newest_listed,
    release_advice,
    releases_knowing,
    unknown_names,
    was_removed,
)
from ..planning.release import known_releases
from ..versions import numbers
from ..wording import shown
from . import gguf
from .gguf_model import Model
from .needs import NAME_KEYS, header_facts, late_template_tags, names_in

if TYPE_CHECKING:
    from ..evidence.proof.model_support import Support

_MOST_TYPES_ASKED = 64
_UNUSED_TENSORS = "wrong number of tensors"
_ENCODER_TENSORS = ("v.", "mm.")


@dataclass(frozen=True, kw_only=True)
class Recipient:
    """The engine that is to load the model. By default, none is installed."""

    version: str | None = None
    fork: Fork | None = None
    other_libraries: bool = False  # than those of its release
    allowed: str = ""  # the project's range of releases
    python: str | None = None  # through which it may be asked

    @property
    def title(self) -> str:
        return f"{ENGINE} {shown(self.version)}"

    @property
    def is_listed(self) -> bool:
        """Whether our table speaks of this very engine."""
        if self.fork or self.other_libraries or not self.version:
            return False
        return numbers(self.version) <= numbers(newest_listed())

    def lacks(self, names: list[Name]) -> list[Name]:
        """By our table. An engine that it does not list is taken for the newest release."""
        if self.version and self.is_listed:
            return unknown_names(names, self.version)
        return unknown_names(names, newest_listed())

    def advice(self, names: list[Name]) -> ReleaseAdvice:
        return release_advice(names, self.version, fork=self.fork, allowed=self.allowed)


def acceptance(model: Model, engine: Recipient) -> tuple[list[Finding], str | None]:
    """The findings, and a sentence on what was not checked, if anything."""
    findings, unchecked = _engines_answer(model, engine)
    if has_error(findings):
        return findings, unchecked
    return [*_refused_template(model, engine), *findings], unchecked


def _refused_template(model: Model, engine: Recipient) -> list[Finding]:
    """The engine ignores chat templates, and Llama() fails on one that it cannot compile."""
    first, last = header_facts().without_template_tags
    if engine.fork or not engine.version or not numbers(first) <= numbers(engine.version) <= numbers(last):
        return []
    tags = late_template_tags(model)
    if not tags:
        return []
    message = (
        f"The chat template of {model.path.name} uses {tags[0]}, which the binding's Jinja lacks, "
        f"so Llama() fails. This is a bug of {ENGINE} up to {last}."
    )
    allowed = [release for release in known_releases(engine.allowed) if numbers(release) > numbers(last)]
    release = next(iter(allowed), newest_listed())
    command = f"llama-doctor setup --engine-version {release}"
    return [finding("release-has-bug", message, remedy=f"Install {ENGINE} {release}.", commands=[command])]


def _engines_answer(model: Model, engine: Recipient) -> tuple[list[Finding], str | None]:
    names = names_in(model)
    if not (engine.python and engine.version):
        return _by_table(model, names, engine), _unasked(names, engine)
    from ..evidence.proof.model_support import ask_engine

    texts = {key: text for key in NAME_KEYS.values() if (text := model.text(key))}
    support = ask_engine(engine.python, texts, model.type_ids[-_MOST_TYPES_ASKED:], model.path)
    if support.accepts_tensors:
        return _unsized(model), None
    if refusal := _by_engine(model, names, engine, support):
        return [refusal], None
    if support.failure:
        reason = support.failure.rstrip(".")
        message = f"{engine.title} could not be asked whether it knows this model: {reason}."
        crashed = finding("engine-crashed", message, remedy="Run llama-doctor diagnose.", severity="warning")
        findings = [crashed, *_by_table(model, names, engine)]
        return findings, "The tensors' names and shapes were not checked, since the engine did not answer."
    unchecked = f"The tensors' names and shapes were not checked: {engine.title} knows the model's "
    unchecked += "architecture, tokenizer and types, but could not check more without loading it."
    return _unsized(model), unchecked


def _unasked(names: list[Name], engine: Recipient) -> str:
    text = "No engine was asked, so the tensors' names and shapes were not checked."
    doing = releases_knowing(names)
    if doing and not engine.version and doing[0] != releases_knowing([])[0]:
        text += f" By its header, the model needs {ENGINE} {doing[0]} or later."
    return text


def _by_engine(model: Model, names: list[Name], engine: Recipient, support: "Support") -> Finding | None:
    lacking = [name for name in names if name.kind == support.unknown_name]
    lacking += [Name("tensor-type", str(type_id)) for type_id in support.unknown_types]
    if SPLIT_EXPERTS in names:  # no small file can ask about a layout
        lacking += engine.lacks([SPLIT_EXPERTS])
    evidence = [_as_text(support.refusal)] if support.refusal else []
    if too_old := _too_old(model, lacking, names, engine):
        return replace(too_old, evidence=tuple(evidence))
    if lacking:
        return engine.advice(names).about_model(f"{engine.title} does not know {_titles(lacking)}.")
    if support.refusal:
        return replace(_refused(model, names, engine, support.refusal), evidence=tuple(evidence))
    return None


def _refused(model: Model, names: list[Name], engine: Recipient, refusal: str) -> Finding:
    """The engine knows every name, so the file is a variant that it was not written for, or a faulty one."""
    if any(tensor.startswith(_ENCODER_TENSORS) for tensor in model.weights):
        message = f"{engine.title} refuses {model.path.name}, which holds its vision encoder as Ollama's do."
        remedy = "Download a conversion for llama.cpp, whose encoder is a separate mmproj file."
        return finding("model-load-failed", message, remedy=remedy)
    advice = engine.advice([])
    if _UNUSED_TENSORS in refusal:
        return advice.about_model(f"{model.path.name} has tensors that {engine.title} does not know.")
    message = f"{engine.title} refuses {model.path.name}: its tensors or keys are not those that it expects."
    fix = Fix("Download another conversion of the model: this one may be old, faulty or for another program.")
    if advice.outcome != "known" or advice.release:  # a newer engine may exist
        text = f"{advice.fix.text} If that refuses it too, download another conversion of the model."
        fix = Fix(text, advice.fix.commands)
    return finding("model-load-failed", message, remedy=fix.text, commands=fix.commands)


def _by_table(model: Model, names: list[Name], engine: Recipient) -> list[Finding]:
    lacking = engine.lacks(names)
    if too_old := _too_old(model, lacking, names, engine):
        return [too_old]
    if not lacking:
        return []
    if engine.is_listed:
        return [engine.advice(names).about_model(f"{engine.title} does not know {_titles(lacking)}.")]
    # An engine that our table does not list may know more, so this is no error.
    message = f"{model.path.name} has {_titles(lacking)}, from a newer engine or a fork."
    message = " ".join([message, *(found.message for found in _unsized(model))])
    advice = release_advice(names, None, fork=engine.fork)
    return [advice.about_model(message).at("warning")]


def _too_old(model: Model, lacking: list[Name], names: list[Name], engine: Recipient) -> Finding | None:
    removed = [name for name in lacking if was_removed(name) or _is_removed_type(name)]
    if not removed:
        return None
    message = f"{model.path.name} has {_titles(removed)}, which current engines no longer read."
    if any(map(was_removed, removed)):
        return engine.advice(names).about_model(message)
    return finding("model-legacy-ggml", message, remedy="Download another quantization, such as Q4_0.")


def _is_removed_type(name: Name) -> bool:
    """Some of ggml's types went before the first release in our table, or came and went between two."""
    return name.kind == "tensor-type" and gguf.is_removed(int(name.text))


def _unsized(model: Model) -> list[Finding]:
    unlisted = [type_id for type_id in model.type_ids if type_id not in gguf.known_types()]
    if not unlisted:
        return []
    message = (
        f"The tensors of {gguf.name_of(unlisted[0])} were sized by their place in the file, "
        "so a cut at its very end would go unnoticed."
    )
    return [finding("fit-estimated", message)]


def _titles(names: list[Name]) -> str:
    titles = []
    for name in names[:4]:
        if name.kind == "tensor-type":
            titles.append(f"the quantization {gguf.name_of(int(name.text))}")
        else:
            titles.append(name.title)
    return " or ".join(titles)


def _as_text(line: str) -> str:
    """The engine's message can quote the model, so it keeps only characters that mean nothing elsewhere."""
    return re.sub(r"[^A-Za-z0-9_ .,:;'=/+-]", "?", " ".join(line.split())[:300])


def projector_acceptance(file_name: str, kinds: tuple[str, ...], engine: Recipient) -> list[Finding]:
    """Whether the release knows a projector's types. Only our table is asked."""
    names = [Name("projector", kind) for kind in kinds]
    lacking = engine.lacks(names)
    if not lacking:
        return []
    if engine.is_listed:
        message = f"{engine.title} does not know {_titles(lacking)} of {file_name}."
        return [engine.advice(names).about_model(message)]
    message = f"{file_name} has {_titles(lacking)}, which {ENGINE} {newest_listed()} does not know."
    return [release_advice(names, None, fork=engine.fork).about_model(message).at("warning")]
