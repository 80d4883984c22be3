"""Which findings `setup` fixes, and what stands in its way or in that of a build with pip."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from .. import shells
from ..engine_facts import Engine
from ..errors import DoctorError
from ..facts import Backend, Machine, Target
from ..findings import ExactFix, Finding, Fix, finding
from ..planning.backends import rules_of
from ..planning.plan import Context, Plan, SetupRequest
from ..planning.release import is_allowed, kept_release, newest_allowed
from ..planning.subject import Subject
from ..planning.windows import missing_runtime_dlls
from .fork_fixes import as_fix, fork_refusal, fork_request

if TYPE_CHECKING:
    from ..planning.shortcuts import Shortcut

_SETUP = "llama-doctor setup "
_USERS_CHOICE = ("model-legacy-ggml", "model-load-failed", "fork-needed", "release-has-bug")


def with_fix(found: Finding, subject: Subject, way_out: "Shortcut | None" = None) -> Finding:
    """The finding, with the way to get a better build of this engine if that would fix it.

    That is a setup command for the binding, a download for an unknown fork, and another program's own advice.
    `way_out` is from `foresee_rebuild`.
    """
    engine, target = subject.engine, subject.machine.target
    if isinstance(found.fix, ExactFix):
        return found
    if not found.has("fixed-by-setup"):
        return _with_target_named(found, subject)
    if engine and not engine.managed_by_setup:
        from .logs.fixes import in_terms_of

        return in_terms_of(engine.application or "", found, subject.machine.system.os)
    if target is None or found.severity == "info":
        return found
    if engine and engine.fork and not engine.fork.name:
        python = shells.quote(target.python, subject.machine.system.shell)
        return replace(found, fix=Fix(engine.fork.remedy(python)))
    if refusal := fork_refusal(subject):
        return replace(found, fix=as_fix(refusal))
    request = setup_request_for(found, subject)
    if request is None or found.fix is None:
        return found
    others = [other for other in found.fix.commands if not other.startswith(_SETUP)]
    if way_out and not request.engine_version:  # which a model has chosen
        text = (
            f"The release that setup would take can be neither fetched nor compiled here. {way_out.sentence}"
        )
        return replace(found, fix=Fix(text, (*others, way_out.command)))
    choices = replace(request, policy=request.policy.not_required()).words()
    words = ["llama-doctor", "setup", *_target_flags(target, subject.machine), *choices]
    text, allowed = found.fix.text, subject.project.allowed_releases
    if request.engine_version and not is_allowed(request.engine_version, allowed):
        widen = f" The project asks for {allowed}: widen that first, or its installer will go back."
        text = text.removesuffix(widen) + widen  # the finding may have been here before
    elif subject.project.needs_pin or (found.code == "install-replaced" and subject.machine.project_pin):
        words.append("--pin")
    command = shells.command(words, subject.machine.system.shell)
    return replace(found, fix=Fix(text, (*others, command)))


def _with_target_named(found: Finding, subject: Subject) -> Finding:
    """For the fixes that only the user may choose: another release, a fork, or one that may not help."""
    machine = subject.machine
    if found.code not in _USERS_CHOICE or not found.fix or not machine.target:
        return found
    flags = [*_target_flags(machine.target, machine), *subject.policy.software_flags()]
    commands = []
    for command in found.fix.commands:
        if command.startswith(_SETUP) and "--python" not in command:
            words = command.split()
            command = shells.command([*words[:2], *flags, *words[2:]], machine.system.shell)
        commands.append(command)
    return replace(found, fix=Fix(found.fix.text, tuple(commands)))


def _release_for_model(found: Finding) -> str | None:
    from ..planning.model_releases import release_named_by

    return release_named_by(found.fix)


def setup_request_for(found: Finding, subject: Subject) -> SetupRequest | None:
    """What to ask of setup, if it can fix this."""
    if not _setup_can_fix(found, subject):
        return None
    if subject.engine and subject.engine.fork:
        return fork_request(found, subject)
    if found.code == "model-newer-than-runtime":
        return SetupRequest(engine_version=_release_for_model(found), policy=subject.policy.not_required())
    return SetupRequest(
        backend=_earlier_backend(found, subject),
        policy=subject.policy,
        wheelhouse=_earlier_wheelhouse(subject),
    )


def _target_flags(target: Target, machine: Machine) -> list[str]:
    """Without these flags, setup makes ./.venv."""
    if not installs_in_place(machine):
        return []
    flags = ["--python", target.python]
    if target.externally_managed:
        flags.append("--break-system-packages")
    return flags


def installs_in_place(machine: Machine) -> bool:
    """Whether a fix is for the examined Python. A system's own is spared, except in a container."""
    target = machine.target
    return bool(target and target.exists and (machine.system.container or not target.externally_managed))


def _setup_can_fix(found: Finding, subject: Subject) -> bool:
    target, engine = subject.machine.target, subject.engine
    if not found.has("fixed-by-setup") or found.severity == "info" or target is None:
        return False
    if isinstance(found.fix, ExactFix):
        return False
    if found.code == "wrong-python-environment" and target.ignores_site_packages:
        return False
    is_fork = bool(engine and engine.fork)
    if found.code == "model-newer-than-runtime" and not is_fork and not _release_for_model(found):
        return False
    if engine is None:
        return True
    if engine.shadow and found.code == engine.shadow.code:
        return False
    return not (found.has("not-loading") and missing_runtime_dlls(engine.dlls))


def _earlier_backend(found: Finding, subject: Subject) -> Backend | None:
    """The backend of the last setup, unless the machine has turned out not to suit it."""
    last = subject.last_setup
    if last is None or found.code == "backend-mismatch":
        return None
    if last.backend != "cpu":
        return last.backend
    # --backend cpu would replace a GPU engine that has been installed since.
    is_still_cpu = last.state == "intact" or not subject.built_backends
    if last.gpu_declined and is_still_cpu and not subject.policy.required:
        return "cpu"
    return None


def _earlier_wheelhouse(subject: Subject) -> str | None:
    """The wheelhouse of the last setup. An address whose password the receipt has masked is of no use."""
    last = subject.last_setup
    if last and last.wheelhouse and "***" not in last.wheelhouse:
        return last.wheelhouse
    return None


class Rebuild(NamedTuple):
    """What a request of setup would meet."""

    obstacles: list[Finding]
    way_out: "Shortcut | None" = None  # if the release that setup would keep cannot be had at all


def foresee_rebuild(request: SetupRequest, subject: Subject) -> Rebuild:
    """The subject's machine must have its compilers and toolkits filled in."""
    from ..planning.plan_order import is_ready_made, ordered_plans
    from ..planning.shortcuts import way_out, with_ways_around

    machine, target = subject.machine, subject.machine.target
    if request.wheelhouse or request.fork:
        return Rebuild([])
    is_forced = bool(target and target.externally_managed and installs_in_place(machine))
    as_printed = replace(request, break_system_packages=is_forced)
    try:
        allowed = subject.project.allowed_releases
        release = kept_release(machine, request, allowed) or newest_allowed([], allowed)
        context = Context(machine, as_printed, release, allowed_releases=allowed)
        plan = ordered_plans(context)[0]
    except DoctorError as error:
        return Rebuild([error.findings[0].at("warning")])
    other_release = None
    if not is_ready_made(plan, plan.preferred_backend):
        other_release = way_out(context, plan)
    is_dead_end = plan.build.problem in plan.findings
    if other_release and not is_dead_end:
        plan = with_ways_around(plan, [other_release])
    obstacles = [
        note.at("warning")
        for note in plan.findings
        if note.severity != "info" and note != plan.proof_obstacle and note.code != "toolchain-untried"
    ]
    if subject.engine and target:
        obstacles += _pip_obstacles(plan, subject.engine, machine, target)
    return Rebuild(obstacles, other_release if is_dead_end else None)


def _pip_obstacles(plan: Plan, engine: Engine, machine: Machine, target: Target) -> Iterator[Finding]:
    """What would go wrong for a user who builds with pip instead of setup."""
    if engine.pip_cached_wheel and engine.binary and not engine.binary.gpu_backends:
        message = "pip has a build of this release in its cache, and would use it whatever CMAKE_ARGS says."
        yield finding("stale-wheel-reused", message, evidence=[engine.pip_cached_wheel])
    if rules_of(plan.backend).compiler_on_path and machine.toolkits.cuda and not engine.nvcc_on_path:
        yield _pip_fails("nvcc-not-on-path", "nvcc is not on PATH")
    if engine.conda_linker:
        yield _pip_fails("conda-linker-conflict", "this conda Python links with its compiler_compat folder")
    if target.kind == "embedded":
        yield _pip_fails(
            "embedded-python-build-backend", "an embedded Python cannot import pip's build tools"
        )


def _pip_fails(code: str, reason: str) -> Finding:
    return finding(code, f"A build with pip is likely to fail here, unlike setup: {reason}.", severity="info")
