"""A cause's fix in the terms of the program and the system that it happened in.

A fix is a list of sentences. `{name}` in one stands for a term of the application or a value from
the log, and a sentence is left out if either is missing, so a fix never guesses a number.
The same holds for its commands, in which each value becomes one word, quoted for the user's shell.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cache
from importlib.resources import files

import msgspec

from ... import shells
from ...findings import Finding, Fix
from ...machine.redaction import MASK
from ...recipe_schema import Table
from .known import NOTHING_KNOWN, KnownRun
from .rules import ANY_PROGRAM, Advice, KnownApplication, Sentence, applications

_PLACEHOLDER = r"\{(\w+)\}"


class _FixesFile(Table, frozen=True):
    fixes: dict[str, Advice]
    commands: dict[str, tuple[str | Sentence, ...]]
    runtimes: dict[str, str]


@dataclass(frozen=True)
class Situation:
    application: KnownApplication
    marks: frozenset[str] = frozenset()  # such as "windows" or "container"
    values: Mapping[str, str] = field(default_factory=dict)
    known: KnownRun = NOTHING_KNOWN


@cache
def _file() -> _FixesFile:
    return msgspec.toml.decode(files(__package__).joinpath("fixes.toml").read_bytes(), type=_FixesFile)


def fixes() -> dict[str, Advice]:
    """The advice in fixes.toml, by finding code or by the name that a signature gives."""
    return _file().fixes


def fix_text(name: str, situation: Situation) -> str | None:
    """The fix in this situation's terms, or None if the catalogue's remedy suits every program."""
    return _worded(fixes().get(name, ()), situation) or None


def fix_commands(name: str, situation: Situation) -> list[str]:
    """The fix's commands. They are for the binding, so another program gets none."""
    if not situation.application.managed:
        return []
    lines = (_if_it_holds(line, situation) for line in _file().commands.get(name, ()))
    return list(filter(None, (_command(line, situation) for line in lines if line)))


def _command(line: str, situation: Situation) -> str:
    known = situation.known
    values = {**situation.values, "python": known.python or "python"}
    words = [re.sub(_PLACEHOLDER, lambda name: values.get(name[1], ""), word) for word in line.split()]
    # A report escapes control characters, and the command could then not be pasted.
    if not all(word and word.isprintable() and MASK not in word for word in words):
        return ""
    if words[0] == "unset":
        return shells.unset(words[1], known.users_shell())
    if words[0] == "llama-doctor" and known.python:
        words += ["--python", known.python]
    return shells.command(words, known.users_shell())


def in_terms_of(application: str, found: Finding, system: str = "") -> Finding:
    """The finding with that program's own fix, for a program whose engine setup does not manage.

    `application` is a key of applications.toml, and `system` is "windows", "linux" or "macos".
    The finding is unchanged if setup does manage the engine, or if its fix suits every program.
    """
    program = applications().get(application, applications()[ANY_PROGRAM])
    text = fix_text(found.code, Situation(program, frozenset({application, system})))
    if program.managed or not text:
        return found
    return replace(found, fix=Fix(text))


def runtime_release(library: str) -> str | None:
    """The release that a library's file name belongs to, such as "CUDA 12" for libcudart.so.12."""
    releases = (release for pattern, release in _file().runtimes.items() if fnmatch(library.lower(), pattern))
    return next(releases, None)


def _worded(advice: Advice, situation: Situation) -> str:
    sentences = (advice,) if isinstance(advice, str) else advice
    return " ".join(filter(None, (_sentence(sentence, situation) for sentence in sentences)))


def _if_it_holds(sentence: str | Sentence, situation: Situation) -> str:
    if isinstance(sentence, str):
        return sentence
    if not situation.marks.issuperset(sentence.needs) or situation.marks.intersection(sentence.unless):
        return ""
    return sentence.text


def _sentence(sentence: str | Sentence, situation: Situation) -> str:
    sentence = _if_it_holds(sentence, situation)
    meanings = {name: _meaning(name, situation) for name in re.findall(_PLACEHOLDER, sentence)}
    if not all(meanings.values()):
        return ""
    return re.sub(_PLACEHOLDER, lambda placeholder: meanings[placeholder[1]], sentence)


def _meaning(name: str, situation: Situation) -> str:
    terms = applications()[ANY_PROGRAM].terms | situation.application.terms
    if name in terms:
        return _worded(terms[name], situation)
    return situation.values.get(name, "")
