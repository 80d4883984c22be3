"""Setup: plan, ask, and then install from the first source whose engine passes its proof."""

from dataclasses import replace
from pathlib import Path

from .. import recipes
from ..cache import Cache
from ..documents import give_to_folders_owner
from ..engines import site_packages
from ..engines.forks import fork_of
from ..engines.site_packages import Layout
from ..engines.target_choice import observe
from ..errors import DoctorError
from ..evidence.proof.judgement import Proof
from ..facts import Machine, Target
from ..findings import Finding, by_severity, has_error
from ..machine.children.ask_python import packages
from ..machine.interpreter import probe_target
from ..machine.observing import live_host
from ..planning.plan import Plan, SetupRequest
from ..planning.project import Project
from ..planning.project_reading import listed_packages, read_project
from ..planning.shortcuts import Shortcut
from ..progress import Progress
from ..sources.from_environment import Installed, intact_receipt
from ..sources.proposal import Proposal, fallback_notes, propose, with_hardware_of
from ..sources.source import Source
from ..sources.trying import first_that_passes
from ..sources.workspace import Workspace
from . import transaction
from .backups import backup_notes
from .installer import Installer, SetupOptions, SetupState
from .pinning import Pin, Pinning
from .preconditions import check_replaceable, create_environment, require_writable
from .private_place import with_packages_in
from .syncing import is_managed, range_notes, sync_notes, unreadable_notes, with_project


class Questions:
    """What setup asks its user. Here nobody is asked: it goes ahead, and keeps the release."""

    def confirm(self, proposal: Proposal, pin: Pin | None) -> None:
        """Raises if the user declines the plan."""

    def takes(self, way_out: Shortcut, reason: str) -> bool:
        """Whether the user wants the other release. `reason` is a sentence on why it is offered."""
        return False


def run_setup(
    request: SetupRequest, options: SetupOptions, state: SetupState, user: Questions, progress: Progress
) -> None:
    """Runs the whole of setup, and records each step in `state`."""
    if request.backend == "cpu":
        request = replace(request, cpu_fallback=False)
    try:
        _run_or_take_way_out(request, options, state, user, progress)
        causes = list(state.notes)
        if not _may_fall_back(request, state, causes):
            return
    except DoctorError as error:
        causes = [*error.findings, *state.notes]
        if not _may_fall_back(request, state, causes):
            raise
    state.notes.clear()
    try:
        _run_or_take_way_out(request.on_cpu(), options, state, user, progress)
    except DoctorError as error:
        raise DoctorError(*by_severity([*causes, *error.findings])) from None
    if has_error(state.notes):
        state.notes[:] = by_severity([*causes, *state.notes])
    else:
        state.notes[:] = by_severity([*fallback_notes(causes), *state.notes])


def _may_fall_back(request: SetupRequest, state: SetupState, findings: list[Finding]) -> bool:
    """Whether a GPU engine was wanted and not had, for a reason other than the user's refusal."""
    if not request.cpu_fallback or state.installed or not has_error(findings):
        return False
    if state.proposal is None:  # A wheelhouse with no variant for the GPU gives no plan.
        return bool(request.wheelhouse) and findings[0].code != "usage"
    return state.proposal.plan.backend != "cpu" and findings[0].code != "confirmation-needed"


def _observe(options: SetupOptions) -> Machine:
    machine = observe(options.python)
    if machine.target is None or options.private_place is None:
        return machine
    target = with_packages_in(options.private_place, machine.target)
    return replace(machine, target=replace(target, packages=packages(list(target.import_path))))


def _run_or_take_way_out(
    request: SetupRequest, options: SetupOptions, state: SetupState, user: Questions, progress: Progress
) -> None:
    """Offers another release if the kept one has no ready-made engine, or if none of its engines passes."""
    while way_out := _run_unless_way_out(request, options, state, user, progress):
        request = way_out.applied_to(request)
        state.notes.clear()


def _run_unless_way_out(
    request: SetupRequest, options: SetupOptions, state: SetupState, user: Questions, progress: Progress
) -> Shortcut | None:
    """Returns the way out if the user takes that instead."""
    machine, request, project = _observe_with_project(request, options, state, progress)
    assert machine.target is not None
    workspace = Workspace(Cache.default(), progress, request.offline, machine.target.prefix, run=progress)
    state.proposal = proposal = propose(
        machine,
        request,
        workspace,
        allowed_releases=str(project.releases) if options.releases is None else options.releases,
        model_names=options.model_names,
        for_setups_user=options.releases is None,
        for_other_cpu=options.hardware is not None,
        runs_here=options.proof or options.hardware is not None,
    )
    way_out, plan = proposal.way_out, proposal.plan
    version, has_one_to_try = plan.release.version, plan.ready_made and plan.backend == plan.preferred_backend
    if way_out and not has_one_to_try and not options.dry_run:
        title = recipes.backends()[plan.preferred_backend].title
        if user.takes(way_out, f"Release {version} has no ready-made {title} engine for this machine."):
            return way_out
    try:
        _carry_out(request, project, machine, workspace, options, state, user)
    except DoctorError as error:
        fix = error.findings[0].fix
        is_the_fix = way_out and fix and way_out.command in fix.commands
        if (
            way_out
            and is_the_fix
            and has_one_to_try
            and user.takes(way_out, f"No engine of {version} passed.")
        ):
            return way_out
        raise
    return None


def _observe_with_project(
    request: SetupRequest, options: SetupOptions, state: SetupState, progress: Progress
) -> tuple[Machine, SetupRequest, Project]:
    machine = _observe(options)
    if not options.dry_run and _recover(machine, state, progress):
        machine = _observe(options)
    if options.hardware:
        machine = with_hardware_of(machine, options.hardware)
    project = read_project(machine, options.pin_file) if options.releases is None else Project()
    return *with_project(machine, request, project), project


def _carry_out(
    request: SetupRequest,
    project: Project,
    machine: Machine,
    workspace: Workspace,
    options: SetupOptions,
    state: SetupState,
    user: Questions,
) -> None:
    target, progress = machine.target, workspace.progress
    assert target is not None
    assert state.proposal is not None
    plan = state.proposal.plan
    state.notes += _plan_notes(plan, options)
    pinning = Pinning(project, plan, machine, request.extras)
    if not has_error(plan.findings):
        state.pin = _planned_pin(pinning, options)
    disagreements = [*range_notes(project, plan, pinning=options.pin), *unreadable_notes(project)]
    if state.pin and not request.declines_gpu:
        disagreements += pinning.gpu_build_lost(state.pin)
    state.notes += disagreements
    if has_error([*plan.findings, *disagreements]):
        return
    if options.dry_run:
        if not options.pin:
            state.notes += sync_notes(project, plan, machine, request)
        return
    if options.proof and plan.proof_obstacle:
        raise DoctorError(plan.proof_obstacle)
    first = state.proposal.sources[0]
    installs = not isinstance(first, Installed) or bool(first.lacks)
    if installs:
        destination = Layout(target).site_packages if target.exists else Path(target.prefix)
        require_writable(destination)
    if target.exists and any(source.kind != "installed" for source in state.proposal.sources):
        state.notes += check_replaceable(Layout(target))
    if installs or (state.pin and state.pin.diff):
        user.confirm(
            replace(state.proposal, plan=replace(plan, findings=(*plan.findings, *disagreements))), state.pin
        )
    if not target.exists:
        target = _created(target, progress)
        machine = replace(machine, target=target)
    _install_first_that_passes(Layout(target), request, project.bounds, options, state)
    state.installed, state.extras = True, request.extras
    if state.changed:
        _name_backups(Layout(target), state, progress)
    state.is_fork = any(map(fork_of, Layout(target).engine_metadata()))
    pinning = Pinning(project, state.proposal.plan, machine, request.extras)
    _keep_in_project(pinning, request, options, state, workspace)


def _install_first_that_passes(
    layout: Layout, request: SetupRequest, bounds: tuple[str, ...], options: SetupOptions, state: SetupState
) -> None:
    proposal = state.proposal
    assert proposal is not None

    def attempt(source: Source) -> Plan:
        state.proposal, state.verdict, state.proof = proposal.at(source), "unknown", Proof()
        _install_from(
            Installer(
                source=source, layout=layout, request=request, bounds=bounds, options=options, state=state
            )
        )
        return source.wanted.plan

    def on_skip(note: Finding) -> None:
        state.proposal = proposal  # if no source passes, the report shows the plan as it was made
        state.notes.append(note)

    plan = first_that_passes(proposal, attempt, on_skip)
    state.notes += [note for note in _plan_notes(plan, options) if note not in state.notes]
    if state.proposal and state.proposal.plan.source != "build":  # What a compile needs no longer matters.
        about_compiling = [note.at("info") for note in (*plan.build.notes, plan.build.problem) if note]
        state.notes[:] = [note for note in state.notes if note not in about_compiling]


def _install_from(installer: Installer) -> None:
    source, state = installer.source, installer.state
    with source.wanted.workspace.cache.scratch() as folder:
        wheel = source.produce(folder)
        receipt = intact_receipt(source.wanted) if wheel else None
        if wheel and not (receipt and receipt.wheel_sha256 == wheel.sha256):
            installer.install(wheel, folder)
            return
        assert state.proposal is not None
        state.proposal = replace(state.proposal, plan=replace(state.proposal.plan, source="installed"))
        installer.confirm_installed(folder)


def _plan_notes(plan: Plan, options: SetupOptions) -> list[Finding]:
    """The plan's findings. Under --no-proof the user expects no GPU, so that warning is left out."""
    return [
        note
        for note in plan.findings
        if options.proof or note.severity == "error" or note.code != "gpu-not-found"
    ]


def _recover(machine: Machine, state: SetupState, progress: Progress) -> bool:
    target = machine.target
    if target is None or not target.exists or not site_packages.was_interrupted(Layout(target)):
        return False
    with transaction.exclusively(Layout(target), progress):
        if transaction.recover(Layout(target), listed_packages(machine.system, target)):
            progress.say("Undid an earlier change that was interrupted.")
    _name_backups(Layout(target), state, progress)
    return True


def _name_backups(layout: Layout, state: SetupState, progress: Progress) -> None:
    with transaction.exclusively(layout, progress):
        state.notes += [note for note in backup_notes(layout) if note not in state.notes]


def _created(target: Target, progress: Progress) -> Target:
    host = live_host()
    with progress.task(f"Creating {target.prefix}"):
        create_environment(host.platform.base_python, Path(target.prefix))
    created = replace(probe_target(host, target.prefix), origin=target.origin)
    give_to_folders_owner(Path(target.prefix))
    return created


def _planned_pin(pinning: Pinning, options: SetupOptions) -> Pin | None:
    """In a pinned project, setup keeps the build for the project's installer without being asked."""
    if options.pin:
        return pinning.planned(options.pin_file)
    target = pinning.machine.target
    if target and is_managed(pinning.project, target):
        return pinning.followed()
    return None


def _keep_in_project(
    pinning: Pinning, request: SetupRequest, options: SetupOptions, state: SetupState, workspace: Workspace
) -> None:
    """Pins the engine that was installed, which a later source may have given, or warns of the next sync."""
    pin = state.pin
    if pin is None or pin.wheel.name != pinning.wheel_name(pin.tool):  # a later source gave another engine
        pin = state.pin = _planned_pin(pinning, options)
        if pin and pin.diff:
            workspace.progress.say("This is another engine than the one planned. Its pin changes:")
            for line in pin.diff:
                workspace.progress.say(f"  {line}")
    if pin:
        state.pin = pinning.apply(pin, workspace, state.notes)
    if not options.pin:
        state.notes += sync_notes(pinning.project, pinning.plan, pinning.machine, request)
