"""Findings, and the catalogue (catalogue/*.toml) that gives each code its severity, usual fix and traits."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

Severity = Literal["error", "warning", "info"]
Verdict = Literal["gpu", "partial", "cpu", "failed", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
OFFLOADED: tuple[Verdict, ...] = ("gpu", "partial")  # the verdicts with layers on a GPU

Trait = Literal[
    "symptom",  # says that the run went wrong, but not why
    "placement",  # says where the layers lie, so it is never what stopped a run
    "no-device",  # the backend has no device to run on
    "not-loading",  # the engine's libraries do not load
    "stops-import",  # `import llama_cpp` is certain to fail
    "wrong-build",  # the engine loads, but was not built for this GPU
    "unsuitable-binary",  # is about one binary, so another binary may do
    "provenance",  # a note on where the engine came from, which becomes the cause of what it explains
    "fails-build",  # can be the reason that our own build failed
    "stops-setup",  # would meet any other source of the engine too, so setup tries none
    "fixed-by-setup",  # diagnose offers setup for it
    "for-the-record",  # as a note it asks nothing of the user, so setup's report has it only in JSON
    "missing-input",  # what the user named is not there to be read, which is a usage error
    "no-engine",  # there is no Python with an engine to examine
    "about-hardware",  # says which GPUs the machine has, or that this could not be found out
    "out-of-device-memory",  # the model or its context did not fit on the device
    "may-be-the-model",  # the engine shows this for a bad model file too, without naming the file
    "damaged-model",  # the model's file is corrupt or incomplete, even if the engine loads it
]


class InLogs(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a code relates to the others when `explain` finds it in a log."""

    follows: tuple[str, ...] = ()  # codes that cause this one, under which it is folded
    hides_gpu: bool = False  # it explains a run on the CPU
    fixed_by_setup: bool = False  # setup is offered, if the log is from llama-cpp-python


class Kind(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A code's entry in the catalogue."""

    severity: Severity  # docs/findings.md says what each means
    meaning: str  # its line in docs/findings.md
    remedy: str | None = None  # the fix, unless the caller gives a better one
    traits: tuple[Trait, ...] = ()
    explains: tuple[str, ...] = ()  # codes and traits that diagnose folds under it, besides every symptom
    in_logs: InLogs = InLogs()


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One file of the catalogue."""

    title: str
    codes: dict[str, Kind]


@dataclass(frozen=True, kw_only=True)
class GpuPolicy:
    """What the user accepts as running on a GPU: --require-gpu and --allow-software-gpu."""

    required: bool = False  # running on the CPU is an error, even on a machine with no usable GPU
    allow_software: bool = False  # a software device such as llvmpipe counts as a GPU

    def not_required(self) -> "GpuPolicy":
        return replace(self, required=False)

    def software_flags(self) -> list[str]:
        """What a printed command needs in order to count the same devices."""
        if self.allow_software:
            return ["--allow-software-gpu"]
        return []


DEFAULT_POLICY = GpuPolicy()


@dataclass(frozen=True)
class Fix:
    """What to do, in words, and the commands to paste for it."""

    text: str
    commands: tuple[str, ...] = ()


class ExactFix(Fix):
    """The fix for one particular message. The usual setup command of its finding's code would not help."""


@dataclass(frozen=True)
class Finding:
    """One thing that was noticed. Programs go by its `code`; the message is for people."""

    code: str
    severity: Severity
    message: str
    evidence: tuple[str, ...] = ()
    fix: Fix | None = None

    def at(self, severity: Severity) -> "Finding":
        return replace(self, severity=severity)

    def at_most_warning(self) -> "Finding":
        """The same finding, with an error lowered to a warning."""
        return self.at("warning") if self.severity == "error" else self

    def has(self, trait: Trait) -> bool:
        """Whether the catalogue gives this finding's code the trait."""
        return trait in kind_of(self.code).traits

    def explains(self, other: "Finding") -> bool:
        """Whether `other` is what one expects to see once this has gone wrong."""
        explained = {self.code, "symptom", *kind_of(self.code).explains}
        return not explained.isdisjoint({other.code, *kind_of(other.code).traits})


def about(subject: object, found: Finding) -> Finding:
    """The same finding, with the profile, variant or model that it concerns in front of its message."""
    return replace(found, message=f"{subject}: {found.message}")


@cache
def _section_texts() -> tuple[bytes, ...]:
    paths = sorted(files(__package__).joinpath("catalogue").iterdir(), key=lambda path: path.name)
    return tuple(path.read_bytes() for path in paths if path.name.endswith(".toml"))


@cache
def sections() -> tuple[Section, ...]:
    """The catalogue's files, in the order of their names."""
    return tuple(msgspec.toml.decode(text, type=Section) for text in _section_texts())


@cache
def kind_of(code: str) -> Kind:
    """One code's entry. Parsing the whole catalogue would take a fifth of a later load()."""
    header = f"[codes.{code}]".encode()
    for text in _section_texts():
        if header in text:
            return msgspec.toml.decode(text.partition(header)[2].partition(b"\n[codes.")[0], type=Kind)
    raise KeyError(code)


@cache
def catalogue() -> dict[str, Kind]:
    """Every finding code with its entry."""
    return {code: kind for section in sections() for code, kind in section.codes.items()}


def finding(
    code: str,
    message: str,
    *,
    evidence: Iterable[str] = (),
    commands: Iterable[str] = (),
    remedy: str | None = None,
    severity: Severity | None = None,
) -> Finding:
    """A finding with the catalogue's severity and remedy, unless the caller knows better."""
    kind = kind_of(code)
    text = remedy or kind.remedy
    fix = Fix(text, tuple(commands)) if text else None
    return Finding(code, severity or kind.severity, message, tuple(evidence), fix)


def cpu_only_build(
    engine_name: str,
    *,
    idle_gpu: str | None = None,
    effect: str | None = None,
    evidence: Iterable[str] = (),
    remedy: str | None = None,
) -> Finding:
    """The finding for an engine without a GPU backend. `effect` is a clause that can follow "so"."""
    effects = []
    if idle_gpu:
        effects.append(f"the {idle_gpu} is idle")
    if effect:
        effects.append(effect)
    message = f"{engine_name} has no GPU backend"
    if effects:
        message += f", so {' and '.join(effects)}"
    return finding("cpu-only-build", f"{message}.", evidence=evidence, remedy=remedy)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(found.severity == "error" for found in findings)


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Errors first and otherwise in the order given, each message once, at its worst severity."""
    distinct: dict[tuple[str, str], Finding] = {}
    for found in sorted(findings, key=lambda found: SEVERITIES.index(found.severity)):
        distinct.setdefault((found.code, found.message), found)
    return list(distinct.values())
