"""How to start llama-doctor again from a new shell, so that a printed command runs as printed.

All other code writes its commands as "llama-doctor setup ...". They pass through here on their way out.
"""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from .. import shells
from ..facts import Shell
from ..findings import Finding, Fix
from .seam import Host

NAME = "llama-doctor"
_PACKAGE = __name__.partition(".")[0]
# With their jobs, for --help. Each is the function of that name in cli/NAME_command.py.
COMMANDS = {
    "diagnose": "Find out why the GPU is not used. This is the default command.",
    "setup": "Detect, plan, get a wheel, prove it and install it.",
    "find": "List every copy of the engine, and which can use the GPU.",
    "verify": "Generate a few tokens and show where the layers ran.",
    "explain": "Name the cause in a log from pip, CMake, llama.cpp or an application.",
    "watch": "Run an application unmodified, and report what it did with the GPU.",
    "run": "Run an application on the GPU, with no edit to it.",
    "fit": "Check models, and show how much of each fits.",
    "tune": "Measure which settings are fastest for a model, and keep them.",
    "plan": "Show what setup would do, and why. Changes nothing.",
    "rollback": "Put back what the last setup replaced. It never asks.",
    "detect": "Show this machine's facts.",
    "inspect": "Show what a binary was built for, without loading it.",
    "build": "Build wheels for other machines into a wheelhouse. It needs no GPU, and never asks.",
    "ci": "Print a cache key, a job matrix, a GitHub or GitLab pipeline, or a Dockerfile.",
    "cache": "List or clean the cache. Installed engines do not depend on it.",
}
# "..., as llama-doctor setup does" describes the command, and does not ask anyone to run it.
_IN_A_SENTENCE = re.compile(rf"(?<![^\s(])(?<!\bas ){NAME}(?= (?:{'|'.join(COMMANDS)}|--help)\b)")
_A_SUBCOMMAND = re.compile(rf" (?:{'|'.join(COMMANDS)})\b")
_OPTIONS = r"""(?: --[\w-]+(?: (?:'[^']*'|"[^"]*"|[^\s-]\S*))?)*"""
_AS_A_COMMAND = re.compile(rf"(?:^|(?<=\| )){NAME}(?= |$)")
# uvx and `uv run --with` make their environments in uv's cache, and may delete them on exit.
_UV_CACHE = re.compile(r"[\\/](archive|builds|environments)-v\d+[\\/]")


def runnable(found: Finding) -> Finding:
    """The finding, with its fix starting llama-doctor in a way that works here."""
    if found.fix is None:
        return found
    commands = tuple(map(runnable_command, found.fix.commands))
    text = _IN_A_SENTENCE.sub(lambda _: launcher(), found.fix.text)
    return replace(found, fix=Fix(text, commands))


def runnable_command(line: str) -> str:
    """The command line, starting llama-doctor in a way that works here."""
    return _AS_A_COMMAND.sub(lambda _: launcher(), line)


def command(arguments: Sequence[str], shell: Shell) -> str:
    """A command line for a report's own text, outside any finding. Never wrap it."""
    return f"{launcher()} {shells.command(arguments, shell)}"


def with_commands_joined(text: str, joiner: str) -> str:
    """The text with `joiner` for each space inside the commands that `runnable` has put in its sentences."""
    if not _A_SUBCOMMAND.search(text) or not re.search("llama[-_]doctor", text):
        return text
    commands = re.compile(rf"{re.escape(launcher())}{_A_SUBCOMMAND.pattern}{_OPTIONS}")
    return commands.sub(lambda found: found[0].replace(" ", joiner), text)


def started_as_module() -> bool:
    """Whether this is `python -m llama_doctor`, which names an interpreter as `python -m pip` does."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec is not None and spec.name == f"{_PACKAGE}.__main__"


def single_file() -> str | None:
    """The path of llama-doctor.pyz, if that is what was started."""
    return getattr(sys.modules.get("__main__"), "SINGLE_FILE", None)


@cache
def launcher() -> str:
    """What stands for "llama-doctor", quoted for the user's shell."""
    if chosen := os.environ.get("LLAMA_DOCTOR_COMMAND"):
        return chosen
    words = _launcher_words()
    if words == [NAME]:
        return NAME
    from . import live
    from .system import probe_shell

    return shells.command(words, probe_shell(Host(live.answer)))


def _launcher_words() -> list[str]:
    if path := single_file():
        return [sys.executable, path]
    if _UV_CACHE.search(sys.prefix) and (through_uv := _through_uv()):
        return through_uv
    scripts = sysconfig.get_path("scripts")
    script = shutil.which(NAME, path=scripts)
    if not started_as_module():
        if _on_every_shells_path(script):
            return [NAME]
        if script:
            return [os.path.abspath(script)]
    return [sys.executable, "-m", _PACKAGE]


def _on_every_shells_path(script: str | None) -> bool:
    """An environment's own folder does not count: activation, `uv run` and the like add it for a while."""
    found = shutil.which(NAME)
    if found is None or not os.path.isabs(found):
        return False
    in_environment = sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()
    if in_environment and Path(found).is_relative_to(sys.prefix):
        return False
    # On Windows, pipx and uv copy the script, and its own name reaches us without ".exe".
    ours = filter(None, (script, sys.argv[0], f"{sys.argv[0]}.exe"))
    return os.path.realpath(found) in map(os.path.realpath, ours)


def _through_uv() -> list[str] | None:
    """uvx, with the source that the installer recorded (PEP 610)."""
    import json
    from importlib.metadata import distribution

    uv = os.environ.get("UV") or shutil.which("uv")
    origin = json.loads(distribution(NAME).read_text("direct_url.json") or "{}")
    if not uv or "url" not in origin:
        return None
    source = origin["url"]
    if repository := origin.get("vcs_info"):
        source = f"{repository['vcs']}+{source}@{repository['commit_id']}"
    start = ["uvx"] if shutil.which("uvx") else [uv, "tool", "run"]
    return [*start, "--from", source, NAME]
