"""`llama-doctor build`: its flags, and its report."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .. import recipes
from ..cache import Cache
from ..engines.target_choice import observe
from ..errors import DoctorError, usage_error
from ..facts import BACKENDS, Backend
from ..findings import Finding, Fix, GpuPolicy
from ..fleet import building as workflow
from ..fleet.build_plans import PlannedVariant
from ..fleet.building import BuildResults
from ..fleet.platforms import named_platforms
from ..fleet.variants import BuildChoices
from ..planning.plan import SetupRequest
from ..sources.wheelhouse import Variant
from ..sources.workspace import Workspace
from ..text_report import row, rows, size, wrapped
from . import options
from .plan_command import plan_data, source_rows
from .running import StderrProgress, reporting, write
from .targets import names_of

_NAMED = 5


def planned_data(results: BuildResults) -> list[dict[str, Any]]:
    return [
        {
            "name": planned.spec.group.baseline.name,
            "audience": planned.spec.group.baseline,
            "profiles": list(planned.spec.group.machines),
            "plan": plan_data(planned.proposal),
        }
        for planned in results.planned
    ]


def added_data(variant: Variant) -> dict[str, Any]:
    return {
        "name": variant.name,
        "backend": variant.baseline.backend,
        "wheel": variant.wheel,
        "index": variant.index,
        "tools": _tools_folder(variant),
        "extras": variant.extras,
        "origin": variant.plan.origin,
    }


def _origin(variant: Variant) -> str:
    origin = variant.plan.origin
    if origin == "source":
        return "a build from source"
    if any(index.name == origin for index in recipes.wheel_indexes().indexes):
        return f"the maintainers' wheel index {origin}"
    return origin


def _tools_folder(variant: Variant) -> str | None:
    return "/".join(variant.tools[0].path.split("/")[:2]) if variant.tools else None


def planned_lines(results: BuildResults) -> list[str]:
    if results.to_merge:
        return [f"Would merge {variant.name} from {source.label}" for source, variant in results.to_merge]
    lines = [f"Plan: {len(results.planned)} build(s)."]
    for planned in results.planned:
        lines += ["", planned.spec.name, *_planned_rows(planned)]
    return lines


def _planned_rows(planned: PlannedVariant) -> list[str]:
    group, build = planned.spec.group, planned.proposal.plan.build
    lines = []
    if names := list(group.machines):
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        lines += row("For", ", ".join(names[:_NAMED]) + more)
    lines += row("CPU", " ".join(group.baseline.cpu_features) or "baseline")
    lines += rows("CUDA", _cuda_lines(planned))
    if build.gfx_targets:
        lines += row("Targets", " ".join(build.gfx_targets))
    return lines + source_rows(planned.proposal)


def _cuda_lines(planned: PlannedVariant) -> list[str]:
    cuda = planned.proposal.plan.build.cuda
    if cuda and planned.spec.choices.compile:
        return [f"{cuda.toolkit}, for {' '.join(cuda.architectures)}"]
    cards = planned.spec.group.baseline.cuda_architectures
    return [f"for {' '.join(cards)}"] if cards else []


def added_lines(results: BuildResults, out: Path) -> list[str]:
    lines = wrapped(
        f"Added {len(results.added)} variant(s) to {out}. Nothing was run: setup proves each on its machine."
    )
    for variant in results.added:
        lines += [
            "",
            variant.name,
            *row("Wheel", f"{variant.wheel.path} ({size(variant.wheel.bytes)})"),
            *row("Engine from", _origin(variant)),
            *row("Index", f"{variant.index}, with dependencies for Python {', '.join(variant.pythons)}"),
        ]
        if variant.extras:
            lines += row("Extras", ", ".join(variant.extras))
        if tools := _tools_folder(variant):
            lines += row("Programs", tools)
    return lines


# Here and in `ci`, these describe many machines, so their values add up.
Backends = Annotated[
    list[str] | None,
    Option(
        "--backend",
        metavar=f"[auto|{'|'.join(BACKENDS)}]",
        help="Make variants with this backend. Repeatable. Default: auto.",
    ),
]
Platforms = Annotated[
    list[str] | None,
    Option(
        "--platform",
        metavar="OS[-ARCH]",
        help="With no profile, make variants for this platform, as in windows or linux-aarch64. Repeatable.",
    ),
]
CudaArchs = Annotated[
    list[str] | None,
    Option("--cuda-arch", metavar="LIST|all", help="CUDA architectures, as in 86,89. Repeatable."),
]
CpuFeatures = Annotated[
    list[str] | None,
    Option(
        "--cpu-features",
        metavar="LIST|none",
        help="With no profile, what the CPUs have. Repeatable. Default: x86-64-v3.",
    ),
]


def named_backends(given: list[str] | None) -> tuple[Backend, ...]:
    """The backends in a fixed order, so that cache keys do not depend on the flags' order. Auto is empty."""
    names = set(given or ())
    if names == {"auto"}:
        return ()
    if "auto" in names:
        raise usage_error("--backend auto chooses by itself, so it takes no other --backend beside it.")
    if unknown := sorted(names.difference(BACKENDS)):
        raise usage_error(f"--backend {unknown[0]!r} is not one of auto, {', '.join(BACKENDS)}.")
    return tuple(backend for backend in BACKENDS if backend in names)


def joined(lists: list[str] | None) -> str | None:
    return ",".join(dict.fromkeys(lists)) if lists else None


def build(
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The wheelhouse to create or add to.")] = Path(
        "wheelhouse"
    ),
    profiles: options.Profiles = None,
    backends: Backends = None,
    platforms: Platforms = None,
    engine_version: options.EngineVersion = None,
    upgrade: options.Upgrade = False,
    model: options.ModelToLoad = None,
    cuda_archs: CudaArchs = None,
    cpu_features: CpuFeatures = None,
    python_versions: options.PythonVersions = None,
    tools: options.Tools = False,
    variant: options.Variant = None,
    repeat: Annotated[
        str | None, Option(metavar="DIR|URL", help="Make that wheelhouse's builds again.")
    ] = None,
    merge: Annotated[
        list[str] | None,
        Option(metavar="DIR|URL", help="Copy in that wheelhouse; build nothing. Repeatable."),
    ] = None,
    toolchain: options.Toolchain = "auto",
    from_source: options.FromSourceByDefault = False,
    no_compile: options.NoCompile = False,
    wheel: options.Wheel = None,
    libraries: options.Libraries = None,
    fork: options.ForkName = None,
    extras: options.Extras = None,
    offline: options.Offline = False,
    dry_run: options.DryRun = False,
    python: options.Python = None,
    yes: options.Yes = False,
    allow_software_gpu: options.AllowSoftwareGpu = False,
    json: options.Json = False,
    junit: options.Junit = None,
) -> None:
    policy = GpuPolicy(allow_software=allow_software_gpu)
    with reporting("build", json=json, junit=junit) as outcome:
        outcome.data |= {"wheelhouse": out, "variants": [], "added": []}
        request = SetupRequest(
            engine_version=engine_version,
            upgrade=upgrade,
            model=model,
            cuda_arch=joined(cuda_archs),
            toolchain=toolchain,
            from_source=from_source,
            policy=policy,
            wheel=wheel,
            libraries=libraries,
            fork=fork,
            no_compile=no_compile,
            extras=tuple(extras or ()),
        )
        choices = BuildChoices(
            request,
            backends=named_backends(backends),
            platforms=named_platforms(platforms or ()),
            profiles=tuple(profiles or ()),
            cpu_features=joined(cpu_features),
            pythons=tuple(python_versions or ()),
            tools=tools,
            variant=variant,
            model_names=names_of(model),
        )
        if (repeat and merge) or ((repeat or merge) and choices.shape_the_variants):
            raise usage_error("--repeat and --merge take no choices of their own, and exclude each other.")
        workflow.check_destination(out, will_write=not dry_run)
        workspace = Workspace(Cache.default(), StderrProgress(), offline)
        results = workflow.BuildResults(notes=outcome.findings)
        try:
            if merge:
                workflow.plan_merge(merge, variant, workspace, results)
                if not dry_run:
                    workflow.run_merge(out, workspace, results)
            else:
                builder = observe(python)
                if not repeat:
                    builder, choices = workflow.choices_with_project(builder, choices)
                workflow.plan_builds(choices, repeat, builder, workspace, results)
                if not dry_run:
                    write(sys.stderr, [*planned_lines(results), ""])
                    workflow.run_builds(out, builder, workspace, results)
            if dry_run:
                outcome.lines = planned_lines(results)
        except DoctorError as error:
            error.findings = tuple(map(_in_builds_words, error.findings))
            raise
        finally:
            outcome.findings[:] = map(_in_builds_words, outcome.findings)
            outcome.data["variants"] = planned_data(results)
            outcome.data["added"] = [added_data(added) for added in results.added]
            if not dry_run and (results.added or results.planned):
                outcome.lines = added_lines(results, out)


def _in_builds_words(found: Finding) -> Finding:
    """The planner speaks to someone who sets up their own machine, and has setup's flags."""
    if found.code == "model-newer-than-runtime" and found.fix:
        return replace(found, fix=Fix(found.fix.text))
    if found.code != "no-ready-made-engine":
        return found
    remedy = "Name another release or backend, give --wheel or --libraries, or compile on that system."
    return replace(found, message=found.message.replace("this machine", "those machines"), fix=Fix(remedy))
