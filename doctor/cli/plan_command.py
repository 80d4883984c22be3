"""`llama-doctor plan`: its flags, and its report."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from .. import recipes, shells
from ..cache import Cache
from ..engines.target_choice import observe
from ..errors import usage_error
from ..facts import ENGINE, Machine, Shell
from ..findings import GpuPolicy, has_error
from ..machine import invocation
from ..machine.profiles import load_profile
from ..machine.redaction import without_credentials
from ..planning.plan import Plan, Prerequisite, SetupRequest
from ..planning.shortcuts import Shortcut
from ..sources import proposal as planning
from ..sources.proposal import Proposal
from ..sources.source import ASSUMED_MB_PER_S, Download, Source
from ..sources.workspace import Workspace
from ..text_report import row, rows, unwrapped_row, wrapped
from . import options
from .detect_command import describe_target
from .running import StderrProgress, reporting
from .targets import chosen_python, may_ask, names_of

# A download of 300 MB, or any compile. Before that long a wait, the plan names a quicker engine.
_LONG_WAIT_S = 40


def build_variables(plan: Plan) -> dict[str, str]:
    """The environment variables with which pip would make the plan's build."""
    # scikit-build-core splits CMAKE_ARGS by POSIX rules on every system, but needs no quotes at ";".
    words = [*plan.cmake_args, *plan.other_cmake_args]
    variables = {"CMAKE_ARGS": " ".join(map(_quoted, words)), **plan.build.environment}
    if plan.build.compiler and plan.build.compiler.vcvars:
        variables["CMAKE_GENERATOR"] = "Ninja"
    return variables


def _quoted(word: str) -> str:
    if any(character.isspace() or character in "'\"\\" for character in word):
        return shlex.quote(word)
    return word


def prerequisites(plan: Plan) -> list[Prerequisite]:
    """What must be in place before the commands can work."""
    needed = list(plan.build.prerequisites)
    if plan.build.problem and not needed:
        needed.append(Prerequisite(f"the fix for {plan.build.problem.code}, or the commands will fail"))
    if plan.build.compiler and plan.build.compiler.vcvars:
        needed.append(Prerequisite("a Native Tools prompt of Visual Studio, which Ninja needs"))
    return needed


def pip_command(plan: Plan, machine: Machine) -> list[str]:
    """The command that compiles the plan's release. It bypasses the cache, whose key ignores CMAKE_ARGS."""
    if plan.fork:  # which no index has
        return []
    target = machine.target
    python = target.python if target else "python"
    installer = [python, "-m", "pip", "install"]
    if target and target.exists and "pip" not in target.packages:
        installer = ["uv", "pip", "install", "--python", python]
    # Alone, --force-reinstall would also upgrade numpy.
    replacing = ["--force-reinstall", "--no-deps"] if target and target.engine_version else []
    return [
        *installer,
        *replacing,
        "--no-cache-dir",
        "--no-binary",
        ENGINE,
        f"{ENGINE}=={plan.release.version}",
    ]


def plan_data(proposal: Proposal) -> dict[str, Any]:
    plan, target = proposal.plan, proposal.machine.target
    compiler = plan.build.compiler.label if plan.build.compiler else None
    python = target.python if target else None
    return {
        "backend": plan.backend,
        "reason": plan.reason,
        "rejected": plan.rejected,
        "source": plan.source,
        "engine_version": plan.release.version,
        "engine_version_reason": plan.release.reason,
        "fork": plan.fork,
        "cmake_args": [without_credentials(argument) for argument in plan.cmake_args],
        "environment": plan.build.environment,
        "cuda": plan.build.cuda,
        "gfx_targets": plan.build.gfx_targets,
        "compiler": compiler,
        "toolchains": plan.build.toolchains,
        "prebuilt_indexes": plan.prebuilt_indexes,
        "downloads": _downloads(proposal),
        "sources": list(map(_source_data, proposal.sources)),
        "shortcuts": [
            replace(shortcut, command=invocation.runnable_command(shortcut.command))
            for shortcut in proposal.shortcuts
        ],
        "later_release": proposal.later_release,
        "jobs": plan.jobs,
        "build_seconds": plan.build_seconds,
        "prerequisites": prerequisites(plan),
        "pip_command": pip_command(plan, proposal.machine),
        "run_environment": plan.build.run_environment,
        "variant": proposal.variant,
        "python": python,
    }


def _source_data(source: Source) -> dict[str, Any]:
    plan = source.wanted.plan
    return {
        "source": source.kind,
        "title": source.title,
        "backend": plan.backend,
        "engine_version": plan.release.version,
        "downloads": source.downloads,
        "seconds": source.seconds(),
    }


def _downloads(proposal: Proposal) -> list[Download]:
    """The downloads of the first source, and those of a later build from source."""
    first, *later = proposal.sources
    builds = [source for source in later if source.kind == "build"]
    return [download for source in (first, *builds) for download in source.downloads]


def plan_lines(proposal: Proposal) -> list[str]:
    plan, target = proposal.plan, proposal.machine.target
    titles = {name: recipe.title for name, recipe in recipes.backends().items()}
    by_reason: dict[str, list[str]] = {}
    for rejection in plan.rejected:
        by_reason.setdefault(rejection.reason, []).append(titles[rejection.backend])
    lines = [
        f"Plan: {ENGINE} {plan.release.version} with the {titles[plan.backend]} backend.",
        "",
        *row("Why", f"{plan.reason}."),
        *rows("Not chosen", [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]),
        *row("Release", _release_text(proposal)),
    ]
    if plan.fork:
        lines += row("Fork", plan.fork)
    if target:
        lines += row("Target", describe_target(target))
    if plan.source in ("build", "cache"):
        lines += _build_rows(plan)
    if plan.build.gfx_targets:
        lines += row("Targets", " ".join(plan.build.gfx_targets))
    lines += source_rows(proposal)
    if proposal.way_out and proposal.needs_way_out:
        lines += _shortcut_rows("Way out", proposal.way_out)
    if proposal.other_backend and proposal.sources[0].seconds() >= _LONG_WAIT_S:
        lines += _shortcut_rows("Quicker", proposal.other_backend)
    return lines


def _release_text(proposal: Proposal) -> str:
    release = proposal.plan.release
    if proposal.later_release:
        return f"{release.version}, {release.reason}; --upgrade would try {proposal.later_release}"
    return f"{release.version}, {release.reason}"


def _shortcut_rows(label: str, shortcut: Shortcut) -> list[str]:
    return [*row(label, shortcut.sentence), unwrapped_row(invocation.runnable_command(shortcut.command))]


def _build_rows(plan: Plan) -> list[str]:
    lines = []
    if cuda := plan.build.cuda:
        lines += row("CUDA", f"{cuda.toolkit}, for {' '.join(cuda.architectures)}")
    if compiler := plan.build.compiler:
        lines += row("Compiler", compiler.label)
    return lines


def source_rows(proposal: Proposal) -> list[str]:
    """Each source with its downloads and its time, in the order in which they are tried."""
    sources, lines = proposal.sources, []
    for number, source in enumerate(sources, 1):
        place = f"{number}. " if len(sources) > 1 else ""
        lines.append(f"{place}{source.title}{_difference(source, proposal)}: {_cost(source)}")
    if len(sources) > 1:
        lines.append(f"The first that passes is taken. Times assume {ASSUMED_MB_PER_S} MB/s.")
    return rows("Engine from", lines)


def _difference(source: Source, proposal: Proposal) -> str:
    plan, first = source.wanted.plan, proposal.sources[0].wanted.plan
    if plan.backend != first.backend:
        return f", for {recipes.backends()[plan.backend].title}"
    if plan.release != first.release:
        return f", for release {plan.release.version}"
    return ""


def _cost(source: Source) -> str:
    if source.kind == "build" and (problem := source.wanted.plan.build.problem):
        return (
            "ruled out by --no-compile" if problem.code == "no-ready-made-engine" else "cannot be built yet"
        )
    seconds = source.seconds()
    time = f"about {round(seconds, -1)} s" if seconds < 90 else f"roughly {round(seconds / 60)} min"
    if any(download.size_mb is None for download in source.downloads):
        time = f"{time} or more"
    downloads = [f"{download.what} ({_size(download)})" for download in source.downloads]
    return f"{time}; downloads {', '.join(downloads) or 'nothing'}"


def _size(download: Download) -> str:
    return f"{download.size_mb} MB" if download.size_mb else "size unknown"


def _assignments(proposal: Proposal, shell: Shell) -> list[str]:
    return [shells.assignment(name, value, shell) for name, value in build_variables(proposal.plan).items()]


def by_hand_lines(proposal: Proposal) -> list[str]:
    shell = proposal.machine.system.shell
    lines = [f"To build it yourself instead of with setup ({shell}):", ""]
    for needed in prerequisites(proposal.plan):
        lines += wrapped(f"First you need {needed.what}.", "  ")
        if needed.command:
            lines.append(f"    {needed.command}")
    pip = shells.command(pip_command(proposal.plan, proposal.machine), shell)
    return lines + [f"  {line}" for line in (*_assignments(proposal, shell), pip)]


def script_lines(proposal: Proposal, shell: Shell) -> list[str]:
    """A script that only sets variables. The commands that install something are in its comments."""
    needs = []
    for needed in prerequisites(proposal.plan):
        how = f": {needed.command}" if needed.command else ""
        needs.append(f"Needs {needed.what}{how}")
    pip = shells.command(pip_command(proposal.plan, proposal.machine), shell)
    return [
        *(shells.comment(need, shell) for need in needs),
        *_assignments(proposal, shell),
        shells.comment(f"Then: {pip}", shell),
    ]


def github_env_lines(proposal: Proposal) -> list[str]:
    return [f"{name}={value}" for name, value in build_variables(proposal.plan).items()]


def plan(
    *,
    backend: options.BackendChoice = "auto",
    engine_version: options.EngineVersion = None,
    upgrade: options.Upgrade = False,
    model: options.ModelToLoad = None,
    cuda_arch: options.CudaArch = None,
    toolchain: options.Toolchain = "auto",
    from_source: options.FromSource = False,
    wheel: options.Wheel = None,
    libraries: options.Libraries = None,
    no_compile: options.NoCompile = False,
    cpu_fallback: options.CpuFallback = False,
    extras: options.Extras = None,
    wheelhouse: options.WheelhouseOption = None,
    variant: options.Variant = None,
    fork: options.ForkName = None,
    replace_fork: options.ReplaceFork = False,
    break_system_packages: options.BreakSystemPackages = False,
    offline: options.Offline = False,
    for_profile: options.For = None,
    machine: Annotated[
        Path | None, Option(metavar="FILE", help="Plan for a saved profile, as if run there.")
    ] = None,
    script_format: Annotated[
        Literal["bash", "fish", "powershell", "cmd", "github-env"] | None,
        Option("--format", help="Print only the variables to set."),
    ] = None,
    python: options.Python = None,
    require_gpu: options.RequireGpu = False,
    allow_software_gpu: options.AllowSoftwareGpu = False,
    json: options.Json = False,
    junit: options.Junit = None,
) -> None:
    policy = GpuPolicy(required=require_gpu, allow_software=allow_software_gpu)
    with reporting("plan", json=json, junit=junit) as outcome:
        from ..planning.project import Project
        from ..planning.project_reading import read_project
        from ..setup import syncing

        outcome.data["plan"] = None
        chosen = None if backend == "auto" else backend
        request = SetupRequest(
            backend=chosen,
            engine_version=engine_version,
            upgrade=upgrade,
            model=model,
            cuda_arch=cuda_arch,
            toolchain=toolchain,
            from_source=from_source,
            offline=offline,
            policy=policy,
            wheel=wheel,
            wheelhouse=wheelhouse,
            variant=variant,
            libraries=libraries,
            no_compile=no_compile,
            cpu_fallback=cpu_fallback and chosen != "cpu",
            extras=tuple(extras or ()),
            fork=fork,
            replace_fork=replace_fork,
            break_system_packages=break_system_packages,
        )
        if machine and (python or for_profile):
            raise usage_error("--machine describes the target itself, so --python and --for do not apply.")
        if not machine:
            python = chosen_python(
                python, outcome, ask=may_ask(json=json), system_python=break_system_packages
            )
        facts = load_profile(machine).machine if machine else observe(python)
        if for_profile:
            facts = planning.with_hardware_of(facts, load_profile(for_profile).machine)
        project = Project() if machine else read_project(facts)
        if not machine:
            facts, request = syncing.with_project(facts, request, project)
        outcome.findings += syncing.unreadable_notes(project)
        prefix = facts.target.prefix if facts.target and not machine else None
        workspace = Workspace(Cache.default(), StderrProgress(), offline, prefix)
        names = names_of(model)

        def proposed(wanted: SetupRequest) -> Proposal:
            if machine:
                return planning.propose_for_profile(facts, wanted, workspace, names)
            return planning.propose(
                facts,
                wanted,
                workspace,
                allowed_releases=str(project.releases),
                model_names=names,
                for_other_cpu=for_profile is not None,
                may_ask_host=False,
            )

        proposal = proposed(request)
        if request.cpu_fallback and proposal.plan.backend != "cpu" and has_error(proposal.plan.findings):
            outcome.findings += planning.fallback_notes(proposal.plan.findings)
            proposal = proposed(request.on_cpu())
        if script_format and proposal.plan.fork:
            raise usage_error("--format prints the variables of a build, and a fork's wheel needs none.")
        outcome.data["plan"] = plan_data(proposal)
        outcome.findings += proposal.plan.findings
        outcome.findings += syncing.range_notes(project, proposal.plan)
        outcome.findings += syncing.sync_notes(project, proposal.plan, facts, request)
        outcome.script = script_format is not None
        if script_format is None:
            outcome.lines = plan_lines(proposal)
            if not (proposal.variant or request.names_engine or request.no_compile or proposal.plan.fork):
                outcome.closing = by_hand_lines(proposal)
        elif script_format == "github-env":
            outcome.lines = github_env_lines(proposal)
        else:
            outcome.lines = script_lines(proposal, script_format)
