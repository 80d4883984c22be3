"""What a command knows about a run besides its log, and the mark of a fix that the log has settled."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...engine_facts import Fork
from ...facts import Shell
from ...findings import Finding, Fix

if TYPE_CHECKING:
    from ...planning.subject import Subject

BINDING = "llama-cpp-python"  # its key in applications.toml


@dataclass(frozen=True, kw_only=True)
class KnownRun:
    """`explain` knows only the user's shell. The commands that saw the run know the rest."""

    shell: Shell = "bash"
    observed: bool = False  # the machine and the engine's files are examined too, and the log is complete
    application: str | None = None  # a key of applications.toml
    system: str | None = None
    python: str | None = None
    release: str | None = None  # of the binding
    fork: Fork | None = None
    allowed_releases: str = ""
    expects_gpu: bool = False  # so a run on the CPU is a fault

    @classmethod
    def of(cls, subject: "Subject", application: str | None = None) -> "KnownRun":
        machine, target = subject.machine, subject.machine.target
        return cls(
            shell=machine.system.shell,
            observed=True,
            application=application,
            system=machine.system.os,
            python=target.python if target else None,
            release=target.engine_version if target else None,
            fork=subject.engine.fork if subject.engine else None,
            allowed_releases=subject.project.allowed_releases,
            expects_gpu=subject.expects_gpu,
        )


NOTHING_KNOWN = KnownRun()


class ExactFix(Fix):
    """The fix for one particular message. The usual setup command of its finding's code would not help."""


def with_usual_fix(found: Finding, subject: "Subject") -> Finding:
    """Adds the way to a better build of the subject's engine, unless the fix is exact already."""
    from ..setup_fixes import with_fix

    if isinstance(found.fix, ExactFix):
        return found
    return with_fix(found, subject)
