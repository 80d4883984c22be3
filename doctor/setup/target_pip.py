"""Running pip under the target's Python to fetch dependencies, and saying why it failed."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ..errors import DoctorError
from ..facts import Target
from ..findings import Finding, finding
from ..machine import processes
from ..machine.index_settings import own_pip
from ..machine.redaction import without_credentials
from ..sources.workspace import UNREACHED, Workspace
from ..versions import major_minor, numbers

Words = Sequence[str | Path]
_CRASHED = 2  # UNKNOWN_ERROR in pip's cli/status_codes.py
# pip 23, which comes with Python 3.11, crashes on any installed package's undecodable METADATA. Its other
# reader takes names from the folders (pip/_internal/metadata/__init__.py).
_OTHER_METADATA_READER = {"_PIP_USE_IMPORTLIB_METADATA": "0"}


@dataclass(frozen=True)
class _Cause:
    pattern: str  # of pip's lines that show it
    code: str
    says: str
    remedy: str | None = None


# pip ends with "No matching distribution" also when it could not reach the index, so the order matters.
_CAUSES = (
    _Cause(r"No space left|Disk quota exceeded", "disk-full", "the disk is full"),
    _Cause(
        r"conflicting dependencies|^The user requested|^\S+ \S+ depends on ",
        "dependency-conflict",
        "no releases satisfy the engine, the project and the installed packages together",
    ),
    _Cause(
        r"subprocess-exited-with-error|Failed building wheel|metadata-generation-failed|Failed to build",
        "dependency-unavailable",
        "one has no wheel for Python {python}, and compiling it failed",
        "Use a Python for which it has a wheel, or allow a release of it that has one.",
    ),
    _Cause(
        r"SSLError|CERTIFICATE_VERIFY_FAILED|TLS CA certificate",
        "dependency-unavailable",
        "the index's certificate could not be checked",
        "Name your organisation's certificates in PIP_CERT.",
    ),
    _Cause(
        UNREACHED,
        "dependency-unavailable",
        "the package index was not reached",
        "Check the network and pip's index and proxy settings.",
    ),
    _Cause(
        r"40[13] (Client )?Error|HTTP error 40[13]",
        "dependency-unavailable",
        "the package index refused the request",
        "Check the credentials in pip's index settings.",
    ),
    _Cause(
        r"No matching distribution|requires a different Python",
        "dependency-unavailable",
        "pip found no matching release for Python {python}",
        "Check that pip's index settings name an index that has it, and that it admits you.",
    ),
)


def run_pip(arguments: Words, what: str, target: Target, workspace: Workspace, launcher: Words) -> None:
    """Runs pip. A failure raises and stops setup, since any other engine would need the same packages."""
    # Not from the user's folder, where a pip.py or a stray setup.cfg would be picked up.
    folder = workspace.cache.writable("scratch", "")
    command, environment = [*launcher, *arguments], workspace.settings.pip_environment()
    done = processes.run(command, env=environment, cwd=folder)
    if done.status == _CRASHED and "UnicodeDecodeError" in done.output:
        done = processes.run(command, env=environment | _OTHER_METADATA_READER, cwd=folder)
    if done.status != 0:
        raise DoctorError(_failure(done, what, major_minor(target.version), offline=workspace.offline))


def _failure(done: processes.Finished, what: str, python: str, *, offline: bool) -> Finding:
    lines = [without_credentials(line.strip())[:300] for line in done.output.splitlines()]
    for cause in _CAUSES:
        shown = [line for line in lines if re.search(cause.pattern, line)]
        if shown and offline and cause is _CAUSES[-1]:
            message = f"The cache does not hold {what}."
            return finding(cause.code, message, remedy="Run once without --offline to fill the cache.")
        if shown:
            message = f"Could not fetch {what}: {cause.says.format(python=python)}."
            return finding(cause.code, message, evidence=shown[-5:], remedy=cause.remedy)
    message = f"Could not fetch {what}: pip ended with {done.failure} under Python {python}."
    return finding("dependency-unavailable", message, evidence=map(without_credentials, done.last_lines(4)))


def pip_for(target: Target, workspace: Workspace) -> Words:
    """The words that start a pip under the target, which needs none of its own."""
    # pip's --python would start this very command, after a start of its own.
    ours: Words = [target.python, own_pip()[-1]]
    runs_there = SpecifierSet(metadata("pip")["Requires-Python"]).contains(target.version, prereleases=True)
    if runs_there and not _is_newer_than_our_pip(target):
        return ours
    # A pip that came with the target was made for it.
    for folder in target.import_path:
        if runs_there and (runner := Path(folder, "pip/__pip-runner__.py")).is_file():
            return [target.python, runner]
    try:
        return [target.python, _fetched_pip(target, workspace) / "pip/__pip-runner__.py"]
    except DoctorError:
        if not runs_there:
            raise
        return ours  # it may well work, and its failure is reported as what it is


def _is_newer_than_our_pip(target: Target) -> bool:
    """Whether the target's Python is newer than any in our pip's classifiers.

    pip declares no upper limit, yet 23.2 crashes under Python 3.15.
    """
    classifiers = "\n".join(metadata("pip").get_all("Classifier") or ())
    known = [numbers(version) for version in re.findall(r"Python :: (3\.\d+)", classifiers)]
    return numbers(target.version)[:2] > max([sys.version_info[:2], *known])


def _fetched_pip(target: Target, workspace: Workspace) -> Path:
    python = major_minor(target.version)
    with workspace.cache.locked("toolchains", f"pip-for-{python}", workspace.progress) as root:
        if not root.exists():
            with workspace.cache.scratch() as draft:
                where = ["--target", str(draft / "pip"), "--python-version", python, "--only-binary", ":all:"]
                if workspace.offline:
                    where.append("--no-index")
                install = ["install", "--no-compile", *where, "pip"]
                run_pip(install, f"pip for Python {python}", target, workspace, own_pip())
                (draft / "pip").rename(root)
    return root
