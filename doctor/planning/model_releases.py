"""Which releases know the names that a model file or an application asks for, and what to do about one.

The answers come from build_recipes/release_names.toml. A release that knows every name may still refuse the
model, so the installed engine's own answer counts for more.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .. import recipes
from ..engine_facts import Fork
from ..facts import ENGINE
from ..findings import Finding, Fix, finding
from ..recipe_schema import NameHistory, NameKind
from ..versions import numbers
from ..wording import shown
from .release import is_allowed

_SETUP_RELEASE = "llama-doctor setup --engine-version "
_SETUP_FORK = "llama-doctor setup --fork jamepeng"
_OF_THE_BINDING: tuple[NameKind, ...] = ("handler", "module")
_TITLES = {"tensor-type": "tensor type", "projector": "projector type", "handler": "chat handler"}

Outcome = Literal[
    "known",  # the installed release knows every name, so a refusal has another cause
    "later",  # a later release knows them all
    "earlier",  # one was removed, so only earlier releases can do, if any
    "fork",  # only JamePeng's fork has one
    "none",  # nothing that we know of has them all
]


class Name(NamedTuple):
    """A tensor type's `text` is its number, or its name as in Q4_0. A module's has no `llama_cpp.`."""

    kind: NameKind
    text: str

    @property
    def title(self) -> str:
        """As in "the architecture qwen3", and safe to print."""
        if self == SPLIT_EXPERTS:
            return "the layout of 2023, with separate tensors for each expert"
        text = self.text
        if self.kind == "tensor-type":
            text = recipes.release_names().type_names.get(text, text)
        return f"the {_TITLES.get(self.kind, self.kind)} {shown(text)}"


SPLIT_EXPERTS = Name("layout", "split-experts")  # as in blk.0.ffn_down.0.weight


@dataclass(frozen=True)
class ReleaseAdvice:
    outcome: Outcome
    fix: Fix
    first: str | None = None  # the first release that will do
    release: str | None = None  # the one that the fix's command installs

    def about_model(self, message: str, *, evidence: Iterable[str] = ()) -> Finding:
        """The finding for a model that the installed engine cannot load."""
        codes = {"earlier": "model-legacy-ggml", "fork": "fork-needed"}
        code = codes.get(self.outcome, "model-newer-than-runtime")
        return finding(code, message, evidence=evidence, remedy=self.fix.text, commands=self.fix.commands)


def _spans(name: Name, history: NameHistory) -> list[tuple[str, str]]:
    """The first and last release of each stretch that knows the name. The last is "" if it is still known."""
    text = name.text
    if name.kind == "tensor-type":
        numbered = {title: number for number, title in recipes.release_names().type_names.items()}
        text = numbered.get(text.upper(), text)
    spans = history.names.get(name.kind, {}).get(text, "").split()
    return [(span.partition("-")[0], span.partition("-")[2]) for span in spans]


def _knows(version: str, name: Name, history: NameHistory) -> bool:
    at = numbers(version)
    return any(numbers(first) <= at <= numbers(last or version) for first, last in _spans(name, history))


def unknown_names(names: Iterable[Name], version: str) -> list[Name]:
    """Those that this release of the maintainers' lacks. One newer than the table is taken for its newest."""
    history = recipes.release_names().releases
    return [name for name in names if not _knows(version, name, history)]


def newest_listed() -> str:
    """The newest release that the table covers."""
    return recipes.release_names().releases.newest


def releases_knowing(names: Collection[Name]) -> list[str]:
    """The maintainers' releases that know every name, oldest first."""
    versions = sorted(recipes.releases().archives, key=numbers)
    listed = [version for version in versions if numbers(version) <= numbers(newest_listed())]
    return [version for version in listed if not unknown_names(names, version)]


def was_removed(name: Name) -> bool:
    """Whether releases knew the name once, and the newest does not."""
    spans = _spans(name, recipes.release_names().releases)
    return bool(spans and spans[-1][1])


def release_advice(
    names: Collection[Name], installed: str | None, *, fork: Fork | None = None, allowed: str = ""
) -> ReleaseAdvice:
    """What to do when the installed engine lacks one of the names. Pass all that are known, or none.

    `installed` is None if there is no engine or its release is not known. `fork` is the installed fork, whose
    version says nothing about the maintainers' releases. `allowed` is the project's range. The commands name
    no Python: `with_fix`, in evidence/setup_fixes.py, adds that.
    """
    if fork:
        return _for_fork(names, fork)
    doing = releases_knowing(names)
    newest = newest_listed()
    if installed and not unknown_names(names, installed):
        return _for_other_cause(installed)
    later = [version for version in doing if installed and numbers(version) > numbers(installed)]
    if any(map(was_removed, names)) and not later:
        return _for_removed(names, doing)
    if candidates := later or doing:
        # The newest has the fixes that followed a name's first support, and the most ready-made builds.
        release = next((one for one in reversed(candidates) if is_allowed(one, allowed)), candidates[-1])
        text = f"Install {ENGINE} {release}, the first release that will do."
        if release != candidates[0]:
            text = f"Install {ENGINE} {release}. The first release that will do is {candidates[0]}."
        return ReleaseAdvice("later", Fix(text, (_SETUP_RELEASE + release,)), candidates[0], release)
    lacking = unknown_names(names, newest)
    if first := _first_in_fork(lacking):
        text = (
            f"No release of the maintainers' up to {newest} has {lacking[0].title}. JamePeng's fork has it "
            f"from its {first} on. If you trust that third party's builds, install the fork."
        )
        return ReleaseAdvice("fork", Fix(text, (_SETUP_FORK,)), first)
    return ReleaseAdvice("none", Fix(_none_yet(lacking[0], installed)))


def _first_in_fork(names: Collection[Name]) -> str | None:
    """The first version from which the fork has had every name."""
    history = recipes.release_names().fork
    if not names or not all(_knows(history.newest, name, history) for name in names):
        return None
    return max((_spans(name, history)[-1][0] for name in names), key=numbers)


def _none_yet(name: Name, installed: str | None) -> str:
    newest = newest_listed()
    if name.kind in _OF_THE_BINDING:
        return (
            f"Neither a release up to {newest} nor JamePeng's fork up to its "
            f"{recipes.release_names().fork.newest} has {name.title}. Check its spelling, and which build "
            "the application's instructions ask for."
        )
    if installed and numbers(installed) > numbers(newest):
        newest = f"{newest}, nor the installed {shown(installed)},"
    return (
        f"No release loads it yet, as far as llama-doctor knows: none up to {newest} has {name.title}. "
        "Use another model, or the program that its page names. "
        "llama-doctor setup --upgrade looks for a release that has come out since."
    )


def _for_other_cause(installed: str) -> ReleaseAdvice:
    newest = newest_listed()
    if numbers(installed) < numbers(newest):
        text = f"Try {ENGINE} {newest}, the newest known release, since a model's variants are added later."
        return ReleaseAdvice("known", Fix(text, (_SETUP_RELEASE + newest,)), release=newest)
    text = (
        "llama-doctor knows of no newer release. Download another conversion of the model: "
        "this one may have been made for another program, or for a later llama.cpp."
    )
    return ReleaseAdvice("known", Fix(text))


def _for_removed(names: Collection[Name], doing: list[str]) -> ReleaseAdvice:
    text = "Download a newer conversion of the model, or convert it again."
    if not doing:
        return ReleaseAdvice("earlier", Fix(text))
    removed = next(filter(was_removed, names))
    if removed.kind == "architecture":
        text = "Use another model, since the engine has dropped this one's architecture."
    text += f" {ENGINE} {doing[-1]} is the last release that reads this file, if you must keep it."
    return ReleaseAdvice("earlier", Fix(text, (_SETUP_RELEASE + doing[-1],)), doing[0], doing[-1])


def _for_fork(names: Collection[Name], fork: Fork) -> ReleaseAdvice:
    """No command here leaves the fork, since the application may need it."""
    if any(map(was_removed, names)):
        return _for_removed(names, [])
    first = _first_in_fork(names)
    is_jamepengs = (fork.repository or "").lower().startswith("jamepeng/")
    if first and not (is_jamepengs and numbers(fork.version) >= numbers(first)):
        text = f"JamePeng's fork has it from its {first} on. Install its newest build."
        return ReleaseAdvice("fork", Fix(text, (f"{_SETUP_FORK} --upgrade",)), first)
    doing = releases_knowing(names)
    text = "Look for a newer build of the installed fork; llama-doctor has no list of what its engine loads."
    if not doing:
        return ReleaseAdvice("none", Fix(f"{text} No release of the maintainers' will do yet."))
    if names:
        text += f" Of the maintainers' releases, the first that will do is {doing[0]}."
    return ReleaseAdvice("later", Fix(text), doing[0])


def release_named_by(fix: Fix | None) -> str | None:
    """The release that a fix from `release_advice` installs."""
    if fix is None:
        return None
    for command in fix.commands:
        if command.startswith("llama-doctor setup ") and "--engine-version " in command:
            return command.partition("--engine-version ")[2].split()[0]
    return None
