"""The ordered list of sources for a request."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import TYPE_CHECKING

from .. import recipes, shells
from ..cache import Cache
from ..engines.forks import installed_fork
from ..engines.inspection import gpu_engine_lost
from ..engines.receipt import describes_installed, read_receipt
from ..engines.site_packages import Layout
from ..errors import DoctorError, usage_error
from ..facts import ENGINE, Machine
from ..findings import Finding, by_severity, finding, has_error
from ..machine.index_settings import may_break_system_packages
from ..planning.cmake_options import undeclared_options
from ..planning.plan import Context, Plan, ReadyMade, SetupRequest
from ..planning.plan_order import is_ready_made, ordered_plans
from ..planning.planner import make_plan
from ..planning.release import later_release, upgrade_floor
from ..planning.shortcuts import Shortcut, other_backend, way_out, with_ways_around
from ..recipe_schema import ArchiveBuild
from ..versions import at_most
from .build_environment import cuda_trial_error, prepare_build_environment
from .discovery import with_hosts_answer, with_kept_answers
from .from_archive import ArchiveSource, NamedLibraries
from .from_compiler import Compiled, earlier_build
from .from_environment import Installed, absent_packages, intact_receipt
from .from_fork import fork_sources, wheelhouse_keeps_fork, with_installed_fork
from .from_wheel import IndexSource, NamedWheel
from .from_wheelhouse import WheelhouseVariant, best_variant
from .release_choice import for_model, release_for
from .source import Source, Wanted
from .source_archive import cached_source, cmake_text, unpack_source
from .workspace import Workspace

if TYPE_CHECKING:
    from ..planning.model_releases import Name


def guard_fork(machine: Machine, request: SetupRequest) -> Machine:
    """The machine to plan for. Raises if setup would replace a fork without having been told to."""
    fork = installed_fork(machine)
    if fork is None or machine.target is None:
        return machine
    if not (request.replace_fork or request.wheel):
        message = f"{machine.target.prefix} has {fork.title}. An application may need it, so it stays."
        keeping = fork.remedy(shells.quote(machine.target.python, machine.system.shell))
        remedy = f"{keeping} To replace it with the maintainers' release, run this again with --replace-fork."
        raise DoctorError(finding("fork-installed", message, remedy=remedy, severity="error"))
    # A fork numbers its releases itself, so its version is none to keep.
    packages = {name: version for name, version in machine.target.packages.items() if name != ENGINE}
    return replace(machine, target=replace(machine.target, packages=packages))


@dataclass(frozen=True)
class Proposal:
    """What `plan` prints and `setup` carries out."""

    machine: Machine
    plan: Plan  # that of the first source, or of the one that setup has got to
    sources: tuple[Source, ...]  # in the order in which they are tried
    way_out: Shortcut | None = None  # to a release that setup does not try unasked
    other_backend: Shortcut | None = None
    later_release: str | None = None  # which --upgrade would try
    variant: str | None = None  # of a wheelhouse

    def at(self, source: Source) -> "Proposal":
        """The proposal once setup has got to this source."""
        return replace(self, plan=replace(source.wanted.plan, source=source.kind))

    @property
    def needs_way_out(self) -> bool:
        """Whether the release has no known ready-made engine of the best backend, and another has."""
        return self.way_out is not None and not is_ready_made(self.plan, self.plan.preferred_backend)

    @property
    def shortcuts(self) -> list[Shortcut]:
        """Those that are worth knowing before anything has been tried."""
        way_out = self.way_out if self.needs_way_out else None
        return list(filter(None, [way_out, self.other_backend]))


def propose(
    machine: Machine,
    request: SetupRequest,
    workspace: Workspace,
    *,
    allowed_releases: str = "",
    model_names: "Collection[Name]" = (),
    for_other_cpu: bool = False,
    runs_here: bool = True,
    may_ask_host: bool = True,
    for_setups_user: bool = True,
) -> Proposal:
    """What setup would do on this machine.

    `runs_here` is false if the engine may be meant for other hardware than `machine` describes.
    Only `for_setups_user` are there shortcuts, since those are commands of setup.
    """
    refuse_contradictions(request)
    request = with_installed_fork(machine, request)
    if request.fork is None and not wheelhouse_keeps_fork(machine, request, workspace):
        machine = guard_fork(machine, request)
    target = machine.target
    if target and target.externally_managed and may_break_system_packages(target.prefix):
        request = replace(request, break_system_packages=True)
    if request.fork is not None:
        sources = fork_sources(machine, request, workspace, allowed_releases, is_local=True)
        return _guarding_gpu_engine(_in_turn(sources), request)
    if request.wheelhouse:
        variant = best_variant(machine, request, workspace, allowed_releases, runs_here=runs_here)
        return _guarding_gpu_engine(_from_wheelhouse(variant, _installed_or([variant], request)[0]), request)
    release = release_for(machine, request, workspace, allowed_releases)
    context = Context(
        machine, request, release, allowed_releases=allowed_releases, for_other_cpu=for_other_cpu
    )
    context = with_kept_answers(for_model(context, model_names, workspace), workspace.cache)
    has_asked = False
    while True:
        plans = ordered_plans(context)
        plans[0] = replace(plans[0], findings=(*_unknown_options(plans[0], workspace), *plans[0].findings))
        by_plan = [_local_sources(Wanted(plan, machine, workspace), request) for plan in plans]
        proposal = _proposal(context, by_plan)
        is_at_hand = (
            proposal.plan.source in ("installed", "cache") and proposal.plan.release == context.release
        )
        if not has_asked and not is_at_hand:
            has_asked, known = True, context
            context = _with_listed_wheels(
                with_hosts_answer(context, workspace, may_ask=may_ask_host), workspace
            )
            if context != known:
                continue
        error = _trial_error(proposal, workspace)
        if error is None:
            if for_setups_user:
                proposal = _with_shortcuts(proposal, context)
            return _guarding_gpu_engine(proposal, request)
        nvcc = plans[0].build.defines["CMAKE_CUDA_COMPILER"]
        context = replace(context, failed_toolkits=context.failed_toolkits | {nvcc: error})


def _with_listed_wheels(context: Context, workspace: Workspace) -> Context:
    """Asks the wheel indexes about a release newer than our catalogue, before an earlier one is taken."""
    is_in_catalogue = at_most(context.version, recipes.wheel_indexes().newest_release)
    if context.release.fixed or workspace.offline or is_in_catalogue:
        return context
    wanted = Wanted(make_plan(context), context.machine, workspace)
    sources = [_published(wanted, engine) for engine in wanted.plan.ready_made]
    listed = [
        source.engine.entry.name
        for source in sources
        if isinstance(source, IndexSource) and source.is_listed()
    ]
    return replace(context, listed_wheels={context.version: tuple(listed)})


def propose_for_profile(
    machine: Machine, request: SetupRequest, workspace: Workspace, model_names: "Collection[Name]" = ()
) -> Proposal:
    """A profile is data: nothing that it names is run, and no local cache, receipt or project applies."""
    refuse_contradictions(request)
    if request.fork is not None:
        return _in_turn(fork_sources(machine, request, workspace, allowed_releases="", is_local=False))
    if request.wheelhouse:
        variant = best_variant(machine, request, workspace, allowed_releases="", runs_here=True)
        return _from_wheelhouse(variant, variant)
    context = Context(machine, request, release_for(machine, request, workspace, allowed_releases=""))
    context = for_model(context, model_names, workspace)
    elsewhere = replace(workspace, cache=Cache.empty())
    by_plan = [_sources(Wanted(plan, machine, elsewhere), request) for plan in ordered_plans(context)]
    return _with_shortcuts(_proposal(context, by_plan), context)


def _sources(wanted: Wanted, request: SetupRequest) -> list[Source]:
    """The sources that can make one plan's engine, best first."""
    if request.wheel:
        return [NamedWheel(wanted, request.wheel)]
    if request.libraries:
        return [NamedLibraries(wanted, request.libraries)]
    return [*(_published(wanted, engine) for engine in wanted.plan.ready_made), Compiled(wanted)]


def _published(wanted: Wanted, engine: ReadyMade) -> Source:
    if isinstance(engine.entry, ArchiveBuild):
        return ArchiveSource(wanted, engine, engine.entry)
    return IndexSource(wanted, engine)


def _local_sources(wanted: Wanted, request: SetupRequest) -> list[Source]:
    sources = _installed_or(_sources(wanted, request), request)
    if request.names_engine or sources[0].kind == "installed":
        return sources
    if cached := earlier_build(wanted):
        return [cached]
    if request.offline:
        return [source for source in sources if source.kind == "build" or not source.downloads]
    return sources


def _installed_or(sources: list[Source], request: SetupRequest) -> list[Source]:
    wanted = sources[0].wanted
    receipt = intact_receipt(wanted)
    maker = next((source for source in sources if receipt and source.made(receipt)), None)
    if maker:
        return [Installed(wanted, maker, absent_packages(wanted, request.extras))]
    return sources


def _proposal(context: Context, by_plan: list[list[Source]]) -> Proposal:
    machine, first = context.machine, by_plan[0][0]
    proposal = Proposal(machine, first.wanted.plan, (first,), later_release=later_release(context))
    if first.kind in ("installed", "cache") and not context.request.upgrade:
        return proposal.at(first)
    ordered = _in_order([source for group in by_plan for source in group], upgrade_floor(context)) or [first]
    proposal = replace(proposal, sources=tuple(ordered)).at(ordered[0])
    if proposal.plan.source == "installed":  # Nobody is asked then, so nothing else may be tried.
        return replace(proposal, sources=proposal.sources[:1])
    return proposal


def _with_shortcuts(proposal: Proposal, context: Context) -> Proposal:
    plan = proposal.plan
    if plan.source in ("installed", "cache"):
        return proposal
    planned = [source.wanted.plan.release.version for source in proposal.sources]
    proposal = replace(
        proposal, way_out=way_out(context, plan, planned), other_backend=other_backend(context, plan)
    )
    return replace(proposal, plan=with_ways_around(plan, proposal.shortcuts))


def _in_order(sources: list[Source], upgrading_from: str | None) -> list[Source]:
    """The ready-made engines, then the first compile that is possible, then what falls back from that."""
    ready = [source for source in sources if source.kind != "build"]
    builds = [source for source in sources if source.kind == "build" and not source.wanted.plan.build.problem]
    if not builds:
        return ready
    compiled = builds[0].wanted.plan
    backends = (sources[0].wanted.plan.backend, compiled.backend)

    def comes_after(source: Source) -> bool:
        plan = source.wanted.plan
        is_no_upgrade = plan.release.version == upgrading_from != compiled.release.version
        return is_no_upgrade or plan.backend not in backends

    return [*filterfalse(comes_after, ready), builds[0], *filter(comes_after, ready)]


def _in_turn(sources: list[Source]) -> Proposal:
    first = sources[0]
    return Proposal(first.wanted.machine, first.wanted.plan, tuple(sources)).at(first)


def _from_wheelhouse(variant: WheelhouseVariant, source: Source) -> Proposal:
    return Proposal(source.wanted.machine, source.wanted.plan, (source,), variant=variant.variant.name).at(
        source
    )


def fallback_notes(causes: Iterable[Finding]) -> list[Finding]:
    """Why there is no GPU engine, as warnings, and then what was done about it."""
    note = finding("cpu-fallback", "No GPU engine passed, so models run on the CPU.")
    return [*(cause.at_most_warning() for cause in by_severity(causes)), note]


def refuse_contradictions(request: SetupRequest) -> None:
    """Raises a usage error for choices that exclude each other, or that are malformed."""
    if request.variant and not request.wheelhouse:
        raise usage_error("--variant needs --wheelhouse.")
    if request.libraries and (request.wheel or request.from_source):
        raise usage_error("--libraries names the engine, so --wheel and --from-source do not apply.")
    for extra in request.extras:
        if not re.fullmatch(r"\w[\w.-]{0,99}", extra, re.ASCII):
            raise usage_error(f"--extra {extra!r} is not the name of one extra, such as server.")
    if request.cpu_fallback and request.policy.required:
        raise usage_error("--cpu-fallback accepts the CPU, and --require-gpu forbids that.")
    if request.cpu_fallback and (request.names_engine or request.variant):
        raise usage_error("--cpu-fallback does not apply to an engine that you name.")
    if request.upgrade and (request.engine_version or request.names_engine):
        raise usage_error("--upgrade chooses the release, so you cannot name a release or an engine.")
    if request.no_compile and request.from_source:
        raise usage_error("--from-source compiles, and --no-compile forbids that.")


def with_hardware_of(machine: Machine, other: Machine) -> Machine:
    """This machine's tools and Python, with the CPU, GPUs and drivers of another."""
    if other.system.platform != machine.system.platform:
        raise usage_error(f"The profile is of {other.system.platform}; this is {machine.system.platform}.")
    return replace(
        machine,
        cpu=other.cpu,
        nvidia=other.nvidia,
        graphics=other.graphics,
        vulkan=other.vulkan,
        failures=other.failures,
    )


def _guarding_gpu_engine(proposal: Proposal, request: SetupRequest) -> Proposal:
    """Adds an error if a CPU engine would replace a GPU engine, which only --backend cpu may do."""
    plan, target = proposal.plan, proposal.machine.target
    if plan.backend != "cpu" or request.declines_gpu or plan.source == "installed" or target is None:
        return proposal
    # Named libraries may have a GPU backend that this machine cannot use, as those before them had.
    # The installer sees which they have.
    receipt = read_receipt(Layout(target)) if request.names_engine and target.exists else None
    if receipt and receipt.backend == "cpu" and describes_installed(receipt, Layout(target)):
        return proposal
    findings = (*gpu_engine_lost(proposal.machine), *plan.findings)
    return replace(proposal, plan=replace(plan, findings=findings))


def _unknown_options(plan: Plan, workspace: Workspace) -> list[Finding]:
    """Checks the options of an unlisted release, if its source is cached. The build checks them anyway."""
    version = plan.release.version
    if version in recipes.releases().archives:
        return []
    archive = cached_source(version, workspace.cache)
    if archive is None or plan.source != "build" or has_error(plan.findings) or not archive.is_whole():
        return []
    with workspace.cache.scratch() as folder:
        unpack_source(archive, folder / "s")
        return undeclared_options(plan.defines, cmake_text(folder / "s"), version)


def _trial_error(proposal: Proposal, workspace: Workspace) -> str | None:
    """Why an installed CUDA toolkit fails a trial compile. A fetched one is tried once it is here."""
    plan = next((source.wanted.plan for source in proposal.sources if source.kind == "build"), None)
    if plan is None:
        return None
    build = plan.build
    if not build.cuda or build.toolchains or build.problem:
        return None
    with workspace.progress.task(f"Trying CUDA {build.cuda.toolkit} on a small kernel"):
        environment = prepare_build_environment(plan, proposal.machine.system, workspace)
        return cuda_trial_error(environment, build.cuda)
