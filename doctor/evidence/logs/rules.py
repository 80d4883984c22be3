"""The rules that read a log: the programs, facts and signatures in the TOML files, and their notation.

A pattern is a regular expression that survives wrapping and requoting.
Case is ignored, `|` stands only inside a group, and three characters are shorthand:

    space   any white space or none, line breaks included
    '       any quotation mark or none, also when escaped or mis-encoded
    ~       up to 200 characters of anything, line breaks included
"""

import re
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

from ...findings import InLogs, catalogue
from ...recipe_schema import Table

# The entry whose terms stand where the program is unknown or has none of its own.
ANY_PROGRAM = "any"


class Sentence(Table, frozen=True):
    """Advice that holds only in a log with all the marks of `needs` and none of `unless`."""

    text: str
    needs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()


Advice = str | tuple[str | Sentence, ...]


class KnownApplication(Table, frozen=True):
    title: str
    source: str
    terms: dict[str, Advice]
    patterns: tuple[str, ...] = ()
    managed: bool = False  # its engine is llama-cpp-python, which setup can replace
    verbose_mark: str = "engine-log"  # a log with this mark has all that terms.more_output would add
    where_to_run_setup: str = ""  # a sentence, if it would otherwise miss the application's Python


@cache
def applications() -> dict[str, KnownApplication]:
    """The programs by name. Each comes before those that it embeds, since its log has their messages too."""
    text = files(__package__).joinpath("applications.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, KnownApplication])


_SHORTHAND = {" ": r"\s{0,200}", "'": r"""(?:[^\s!-~]|[\\'"`]){0,3}""", "~": r"[\s\S]{0,200}?"}
_ESCAPE_OR_CLASS = r"\\x\w\w|\\.|\[(?:\\.|[^\]\\])*\]"
# A named group without a choice in it and not optional, whose words are as certain as those outside.
_PLAIN_GROUP = r"\(\?P<\w+>([^()|]*)\)(?![?*{])"
# A translation table that turns every byte but a lower-case ASCII letter into a space.
_LETTERS = re.sub(rb"[^a-z]", b" ", bytes(range(256)))


def folded(text: str) -> str:
    """Lower case with every offset kept. Matching it is several times faster than re.IGNORECASE."""
    return text.replace("\u0130", "i").lower()


def vocabulary(folded_text: str) -> str:
    """The distinct words of a text, which are far less to search than the text itself."""
    return b" ".join(set(folded_text.encode("ascii", "replace").translate(_LETTERS).split())).decode()


def alternatives(pattern: str) -> list[str]:
    """Spells out a leading choice. A pattern that begins with plain text is found many times faster."""
    choice = re.match(r"(\^?)\(\?:([^()\[]*)\)(?![?*+{])", pattern)
    if not choice or "\\|" in choice[2]:
        return [pattern]
    return [choice[1] + option + pattern[choice.end() :] for option in choice[2].split("|")]


def required_words(pattern: str) -> tuple[str, ...]:
    """What any match must contain, longest first. Most patterns are ruled out by it, uncompiled."""
    rest, groups = re.sub(_ESCAPE_OR_CLASS, " ", pattern), "(" in pattern
    rest = re.sub(_PLAIN_GROUP, r" \1 ", rest)
    while groups:
        rest, count = re.subn(r"\([^()]*\)", " ", rest)
        groups = count > 0 and "(" in rest
    if "|" in rest:
        raise ValueError(f"| outside a group in {pattern}")
    return tuple(sorted(re.findall(r"[a-z]{3,}(?![?*{])", rest.lower()), key=len, reverse=True))


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    def translated(found: re.Match[str]) -> str:
        token = found[0]
        if token[0] in "\\(":
            return token
        return _SHORTHAND.get(token, token.lower())

    return re.compile(re.sub(r"\\.|\(\?P|[ '~]|[A-Z]+", translated, pattern), re.MULTILINE)


# Worst first: the run stops; it goes on without a GPU; a build goes on to a bad end; it is only worse.
Effect = Literal["fatal", "fallback", "hazard", "warning"]
FactKind = Literal[
    "install", "process", "load", "device", "no-device", "requested", "offloaded", "planned", "layer",
    "offloading", "depth", "weights", "cache", "compute", "failure", "ignored", "interrupted", "tolerated",
    "recovered", "payload", "finished", "mark", "setting", "value", "error", "complaint", "progress",
    "ready", "exit",
]  # fmt: skip
# The code of a signature that only narrows the cause down to some candidates.
UNDECIDED = "cause-not-shown"
_SIGNATURE_FILES = (
    "wheels", "building", "loading", "nvidia", "devices", "memory", "models", "bugs", "binding", "settings",
    "undecided",
)  # fmt: skip
# Functions of deciders.py, and then of binding_causes.py.
Decider = Literal[
    "library", "architecture", "magic", "option", "threads", "toolkit", "reserve", "wheel-name",
    "bug", "context", "model-name", "model-layout", "binding-name",
]  # fmt: skip


class Fact(Table, frozen=True):
    """A message that says what happened, without blame."""

    kind: FactKind
    source: str
    patterns: tuple[str, ...]
    name: str = ""  # of a mark or a setting; for the other kinds, what a missing `name` group stands for


class Signature(Table, frozen=True):
    """A message that names a cause."""

    code: str
    says: str
    source: str
    patterns: tuple[str, ...]
    fix: str = ""  # an entry of fixes.toml, where the code's own would be wrong or vague
    effect: Effect = "fatal"
    tentative: bool = False
    needs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    after_load: bool = False
    despite_devices: bool = False  # a GPU that is listed afterwards does not overcome it
    independent: bool = False  # it stops a run whether or not the GPU was found
    in_response: bool = False  # it is about a model's words, which other signatures ignore
    last_resort: bool = False  # it counts only if no other message says what stopped the run
    decide: Decider | None = None
    releases: tuple[str, str] | None = None  # of the binding: the first and the last that have this bug
    turn_on: str = ""  # the argument of Llama() that cures it


class _RulesFile(Table, frozen=True):
    fact: tuple[Fact, ...] = ()
    signature: tuple[Signature, ...] = ()


Rule = Fact | Signature


@cache
def _file(name: str) -> _RulesFile:
    return msgspec.toml.decode(files(__package__).joinpath(f"{name}.toml").read_bytes(), type=_RulesFile)


def rules() -> tuple[Rule, ...]:
    """Every rule. Of two that match at one place, the earlier is recorded first."""
    recognisers = [
        Fact(kind="setting", source=application.source, patterns=application.patterns, name=name)
        for name, application in applications().items()
        if application.patterns
    ]
    signatures = [
        signature for name in _SIGNATURE_FILES for signature in _file(f"signatures/{name}").signature
    ]
    return (*_file("facts").fact, *recognisers, *signatures)


@cache
def indexed_patterns() -> tuple[tuple[Rule, str, tuple[str, ...]], ...]:
    return tuple(
        (rule, spelling, required_words(spelling))
        for rule in rules()
        for pattern in rule.patterns
        for spelling in alternatives(pattern)
    )


@cache
def known_words() -> frozenset[str]:
    text = " ".join(pattern for rule in rules() for pattern in rule.patterns)
    return frozenset(vocabulary(folded(text)).split())


def about(code: str) -> InLogs:
    return catalogue()[code].in_logs
