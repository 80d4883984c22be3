"""How to change a model's settings: with `run` and no edit, or for good in the application's own terms."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ... import shells
from ...evidence.logs.known import BINDING, KnownRun
from ...findings import Fix
from ...machine.redaction import MASK, without_credentials
from ...planning.subject import Subject
from .frameworks import Settings, call_site
from .records import Frame, LoadedModel, Record

ALL_LAYERS = {"n_gpu_layers": -1}


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How the user started the application."""

    command: Sequence[str] = ()
    is_run: bool = False  # under `run`, which is then never the advice
    forced: Sequence[str] = ()  # the arguments that its --set gives, which no edit would change


@dataclass(frozen=True)
class Advisor:
    """Words the fixes for the models of one process."""

    record: Record
    subject: Subject
    launch: Launch

    @property
    def known(self) -> KnownRun:
        """What the rules for logs may take as given. The release is that of the copy that was imported."""
        known = KnownRun.of(self.subject, BINDING)
        return replace(known, python=self.record.python, release=self.record.version or known.release)

    def for_arguments(self, model: LoadedModel, settings: Settings) -> Fix:
        """The edit, and for an application that could not go on, the command that needs none."""
        fix = self.for_settings(model, settings)
        if fix.commands or not self._can_offer_run([model]):
            return fix
        run = self._run("Or start it", _as_flags(settings))
        return _with_note_on_secrets(Fix(f"{fix.text} {run.text}.", run.commands))

    def for_no_layers(self, models: Sequence[LoadedModel]) -> Fix:
        """`run` first, since it works for every framework, and then each model's lasting edit."""
        if "n_gpu_layers" in self.launch.forced:
            return Fix("If the model fits, leave out --set n_gpu_layers.")
        edits = [edit for model in models if (edit := self._edit(model, ALL_LAYERS))]
        edit = ", and ".join(dict.fromkeys(edits))
        lacking = self._lacking(models, ALL_LAYERS)
        if not self._can_offer_run(models):
            if lacking and not edit:
                return Fix(f"{lacking}. If the model fits, add --set n_gpu_layers=-1 before the command.")
            return Fix(f"If the model fits, {edit}.")
        run = self._run("Start it", [])
        sentences = [f"{run.text}, which needs no edit."]
        if edit:
            sentences.append(f"For a lasting fix, {edit}.")
        if lacking:
            sentences.append(f"{lacking}, so only that command helps there.")
        return _with_note_on_secrets(Fix(" ".join(sentences), run.commands))

    def for_settings(self, model: LoadedModel, settings: Settings, *, condition: str = "") -> Fix:
        """The edit, or `run --set` if the framework lacks a setting. `condition` starts the sentence."""
        flags = _as_flags(settings)
        if any(name in self.launch.forced for name in settings):
            instead = shells.command(flags, self.subject.machine.system.shell)
            return Fix(_sentence(condition, f"give run {instead} in place of your own"))
        lacking = self._lacking([model], settings)
        if not lacking:
            edit = _sentence(condition, self._edit(model, settings))
            dictionary = call_site(model, self.record).framework.dictionary
            if dictionary and f"{dictionary}=" in edit:
                edit += f" Keep what its {dictionary} holds already."
            return Fix(edit)
        if self._can_offer_run([model]):
            run = self._run("start it", flags)
            return _with_note_on_secrets(Fix(f"{lacking}. {_sentence(condition, run.text)}", run.commands))
        if self.launch.is_run and not call_site(model, self.record).is_low_level:
            added = shells.command(flags, self.subject.machine.system.shell)
            return Fix(f"{lacking}. {_sentence(condition, f'add {added} before the command')}")
        edit = f"give the engine {', '.join(f'{name}={value}' for name, value in settings.items())}"
        return Fix(_sentence(condition, edit))

    def _can_offer_run(self, models: Sequence[LoadedModel]) -> bool:
        return not self.launch.is_run and not any(
            call_site(model, self.record).is_low_level for model in models
        )

    def _run(self, verb: str, flags: list[str]) -> Fix:
        """The user's command under `run`. Its text is a clause that starts with `verb`."""
        start = ["llama-doctor", "run", *self.subject.policy.software_flags(), *flags, "--"]
        words, shell = _without_secrets(self.launch.command), self.subject.machine.system.shell
        # A report escapes line breaks and the like, and the command could then not be pasted.
        if not words or not all(word.isprintable() for word in words):
            return Fix(f"{verb} with {shells.command(start, shell)} in front of the same command")
        return Fix(f"{verb} with the command below", (shells.command([*start, *words], shell),))

    def _lacking(self, models: Sequence[LoadedModel], settings: Settings) -> str:
        """A clause on the first framework that cannot be given all of the settings, or nothing."""
        for model in models:
            framework = call_site(model, self.record).framework
            if names := [name for name in settings if not framework.takes(name)]:
                return f"There is no setting for {' or '.join(names)} in {framework.name}"
        return ""

    def _edit(self, model: LoadedModel, settings: Settings) -> str:
        """The lasting edit as a clause, or nothing if the framework lacks one of the settings."""
        if self._lacking([model], settings):
            return ""
        site = call_site(model, self.record)
        edit = site.framework.edit.format(
            settings=site.framework.spelling(settings),
            caller=place(site.caller),
            config_file=_from_here(model.config_file or ""),
        )
        if site.caller and site.caller.is_installed:  # an edit there would be lost with the next upgrade
            return f"look for a setting that makes the package {site.caller.package} {edit}"
        return edit


def place(frame: Frame | None) -> str:
    """A frame's file and line, in the form that editors and terminals open."""
    if frame is None:
        return "the line that loads the model"
    if frame.file.startswith("<"):  # such as <string>, for python -c
        return f"line {frame.line} of {frame.file}"
    return f"{_from_here(frame.file)}:{frame.line}"


def _from_here(path: str) -> str:
    try:
        return str(Path(path).relative_to(os.getcwd()))
    except (ValueError, OSError):
        return path


def _as_flags(settings: Settings) -> list[str]:
    return [word for name, value in settings.items() for word in ("--set", _assignment(name, value))]


def _assignment(name: str, value: object) -> str:
    """A setting as --set takes it."""
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return f"{name}={value}"


def _sentence(condition: str, clause: str) -> str:
    text = ", ".join(filter(None, (condition, clause)))
    return f"{text[0].upper()}{text[1:]}."


def _without_secrets(command: Sequence[str]) -> list[str]:
    """Masks each word before it is quoted, since masking a whole line can miss a part of a quoted secret."""
    words = []
    for before, word in zip(["", *command], command, strict=False):
        name, equals, _ = word.partition("=")
        if before.startswith("-") and not word.startswith("-") and _announces_a_secret(f"{before} "):
            words.append(MASK)
        elif equals and " " not in name and _announces_a_secret(f"{name}="):
            words.append(f"{without_credentials(name)}={MASK}")
        else:
            words.append(without_credentials(word))
    return words


def _announces_a_secret(start: str) -> bool:
    return "://" not in start and without_credentials(f"{start}value").endswith(MASK)


def _with_note_on_secrets(fix: Fix) -> Fix:
    if any(MASK in command for command in fix.commands):
        return Fix(f"{fix.text} Put your secret back in place of {MASK}.", fix.commands)
    return fix
