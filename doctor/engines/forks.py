"""Recognising a fork of the binding, which has the same name as the maintainers' package."""

import re
from contextlib import suppress
from pathlib import Path

from ..engine_facts import Fork
from ..facts import Machine
from .site_packages import Layout

_MAINTAINERS = "abetlen"
_REPOSITORY = r"https://github\.com/([\w-]+)/(llama[-_]cpp[-_]python[\w-]*)"
# Setup adds this file to the metadata of a fork's wheel that does not name the fork.
FORK_FILE = "FORK"
# Where a fork names itself. One that keeps the maintainers' metadata is known by where pip got it.
_NAMED_IN = {
    FORK_FILE: re.compile(r"https://github\.com/([\w-]+)/([\w.-]+)"),
    "METADATA": re.compile(rf"^(?:Project-URL: Homepage,|Home-page:) *{_REPOSITORY}", re.M | re.I),
    "direct_url.json": re.compile(_REPOSITORY),
}


def fork_of(metadata: Path) -> Fork | None:
    """The fork that a dist-info folder belongs to, or None for the maintainers' package, whoever built it."""
    version = metadata.name.rpartition(".")[0].partition("-")[2]
    for name, pattern in _NAMED_IN.items():
        with suppress(OSError, ValueError):
            match = pattern.search((metadata / name).read_text(encoding="utf-8", errors="replace"))
            if match and match[1].lower() != _MAINTAINERS:
                return Fork(version, f"{match[1]}/{match[2]}")
    # The maintainers' versions have no label, such as +cu130. --pin's own are as in +doctor.cuda.
    label = version.partition("+")[2]
    return Fork(version) if label and not label.startswith("doctor.") else None


def installed_fork(machine: Machine) -> Fork | None:
    """The fork in the target environment, if it has one."""
    target = machine.target
    if target is None or not target.exists or not target.engine_version:
        return None
    return next(filter(None, map(fork_of, Layout(target).engine_metadata())), None)
