"""What a command knows about a run besides its log."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...facts import Shell

if TYPE_CHECKING:
    from ...engine_facts import Fork
    from ...planning.subject import Subject

BINDING = "llama-cpp-python"  # its key in applications.toml


@dataclass(frozen=True, kw_only=True)
class KnownRun:
    """`explain` knows none of this. The commands that saw the run do."""

    shell: Shell | None = None  # None: it is looked up, if a command has to be written
    observed: bool = False  # the machine and the engine's files are examined too, and the log is complete
    application: str | None = None  # a key of applications.toml
    system: str | None = None
    python: str | None = None
    release: str | None = None  # of the binding
    fork: "Fork | None" = None
    allowed_releases: str = ""
    expects_gpu: bool = False  # so a run on the CPU is a fault

    @classmethod
    def of(cls, subject: "Subject", application: str | None = None) -> "KnownRun":
        machine = subject.machine
        known = cls(
            shell=machine.system.shell,
            observed=True,
            application=application,
            system=machine.system.os,
            allowed_releases=subject.project.allowed_releases,
            expects_gpu=subject.expects_gpu,
        )
        if machine.target:
            known = replace(known, python=machine.target.python, release=machine.target.engine_version)
        if subject.engine:
            known = replace(known, fork=subject.engine.fork)
        return known

    def users_shell(self) -> Shell:
        from ...machine.observing import live_host
        from ...machine.system import probe_shell

        return self.shell or probe_shell(live_host())


NOTHING_KNOWN = KnownRun()
