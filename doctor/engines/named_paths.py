"""What a path on the command line stands for."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..findings import finding
from . import candidates
from .candidates import TargetCandidate
from .engine import ENGINE_LIBRARY, engine_of_libraries, engine_of_program
from .environments import Environment, environment_around, environment_of
from .places import read_start

_NAMED = "the one that was named"
_FIND = "llama-doctor find"
_PYTHON_NAME = re.compile(r"(?i)python|pypy|^pyw?(\.exe)?$")
_PASSES_ON_TO_PYTHON = re.compile(
    rb"(?i)(python|pypy|(?<![.\w])py)[\w.]*[}%\"']*(\s+-[\w.]+)*\s+(\"?\$\{?[@*]|%\*)"
)
# How installers start a console script. With a space in the path, or a long one, pip and uv let sh
# start Python. On Windows the line follows a launcher, inside the .exe.
_SCRIPT_STARTS = (
    re.compile(rb"\A#!/bin/sh\n'''exec' (?:\"([^\"\n]+)\"|'([^'\n]+)'|(\S+)) "),
    re.compile(rb"\A#! */usr/bin/env +(?:-S +)?(\S+)"),
    re.compile(rb"\A#! *(/\S+)"),
    re.compile(rb"(?i)#!\"?([a-z]:\\[^\"\r\n]*pythonw?\.exe)"),
)


def python_named(requested: str) -> str:
    """What the value of --python stands for. A console script stands for its interpreter.

    Raises for any other program, so that only a Python or a wrapper of one is ever run.
    """
    path = _file_or_program(requested) if requested.strip() else None
    if path is None or not os.path.isfile(path) or _is_python(path):
        return requested
    if python := _interpreter_of_script(path):
        return str(python)
    if _wraps_python(path):
        return requested
    remedy = "Name the environment's folder or its python. This lists those that have the engine:"
    message = f"--python {requested} is neither a Python nor a script that names one."
    raise InputError(finding("python-not-found", message, remedy=remedy, commands=[_FIND]))


def candidates_named(requested: Path) -> list[TargetCandidate]:
    """What the path that is given to diagnose or verify stands for. Only a folder can give several."""
    path = _file_or_program(str(requested))
    if path is None:
        raise _no_engine(f"{requested} does not exist.")
    found = _in_folder(path) if os.path.isdir(path) else _in_file(path)
    # Naming a folder vouches for its layout, but not for files in it that came with a clone.
    found = [replace(candidate, stray=False) for candidate in found]
    if not found:
        message = f"{requested} is no program, library or Python environment with llama.cpp's engine."
        raise _no_engine(message)
    return found


def names_itself(requested: Path, candidate: TargetCandidate) -> bool:
    """Whether the path is the candidate or lies in it, as opposed to a folder that a search found it in."""
    path = _file_or_program(str(requested))
    return path is not None and (not os.path.isdir(path) or path.is_relative_to(candidate.path))


def _no_engine(message: str) -> InputError:
    remedy = "This lists every copy of the engine, with the command that examines it:"
    return InputError(finding("input-unreadable", message, remedy=remedy, commands=[_FIND]))


def _file_or_program(text: str) -> Path | None:
    path = os.path.expanduser(text)
    found = path if os.path.exists(path) else shutil.which(path)
    return Path(os.path.abspath(found)) if found else None


def _is_python(path: Path) -> bool:
    return any(_PYTHON_NAME.search(name) for name in (path.name, Path(os.path.realpath(path)).name))


def _wraps_python(script: Path) -> bool:
    """Whether it is a shell script that hands its arguments to a Python, and not to an application."""
    text = read_start(script)
    is_script = text.startswith(b"#!") or script.suffix.lower() in (".bat", ".cmd")
    return is_script and bool(re.match(r"(?i)py[\d._-]", script.name) or _PASSES_ON_TO_PYTHON.search(text))


def _interpreter_of_script(script: Path) -> Path | None:
    start = read_start(script)
    for match in filter(None, (pattern.search(start) for pattern in _SCRIPT_STARTS)):
        python = shutil.which(os.fsdecode(match[match.lastindex or 0]))
        if python and _is_python(Path(python)):
            return Path(python)
    # A relocatable environment's scripts, and uv's launchers on Windows, do not spell the path out.
    folder = Path(os.path.realpath(script)).parent
    environment = environment_around(folder) if folder.name in ("bin", "Scripts") else None
    is_script = b"import " in start or folder.name == "Scripts"
    if environment and is_script and not start.startswith(b"\x7fELF"):
        return environment.python
    return None


def _in_file(path: Path) -> list[TargetCandidate]:
    if engine := engine_of_program(path):
        return candidates.of_programs([engine], _NAMED)
    if ENGINE_LIBRARY.fullmatch(path.name):
        return _in_folder(path.parent)
    python = path if _is_python(path) else _interpreter_of_script(path)
    if python:
        return [candidates.of_environment(environment_of(python), _NAMED, owned=True)]
    return _frozen(path)


def _frozen(path: Path) -> list[TargetCandidate]:
    from .bundles import engine_of_bundle

    return candidates.of_programs(filter(None, [engine_of_bundle(path)]), _NAMED)


def _in_folder(folder: Path) -> list[TargetCandidate]:
    around = environment_around(folder)
    package = _package_at(folder, around)
    programs = candidates.programs_under(folder)
    if package and not (programs and package.has_binding):
        return [package]
    if found := programs or candidates.in_folder(folder):
        return found
    if around and around.python and around.prefix == folder:
        return [candidates.of_environment(around, _NAMED, owned=True)]
    return candidates.of_programs(filter(None, [engine_of_libraries(folder)]), _NAMED) or _frozen(folder)


def _package_at(folder: Path, around: Environment | None) -> TargetCandidate | None:
    """The one package that a folder under site-packages belongs to, as find prints it."""
    if not {"site-packages", "dist-packages"} & set(folder.parts):
        return None
    real = Path(os.path.realpath(folder))
    holders = [candidates.of_environment(around, _NAMED)] if around else candidates.known()
    for holder in holders:
        for engine in holder.engines:
            if real.is_relative_to(os.path.realpath(engine.path)):
                return TargetCandidate(
                    path=holder.path, python=holder.python, engines=(engine,), reason=_NAMED, owned=True
                )
    return None
