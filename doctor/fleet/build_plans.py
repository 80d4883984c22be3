"""Planning each variant's build on this builder, so that nothing known to fail takes an hour to do so."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields

from .. import __version__, recipes
from ..errors import usage_error
from ..facts import Machine
from ..findings import Finding, about, finding, has_error
from ..machine.redaction import without_credentials
from ..planning.cmake_options import is_on, spell
from ..planning.plan import Plan, SetupRequest
from ..sources.proposal import Proposal, propose
from ..sources.source_archive import cached_source
from ..sources.wheel_cache import Wheel
from ..sources.wheelhouse import BuildRecord, Variant, as_builder_sees, is_older_than, request_for
from ..sources.workspace import Workspace
from ..versions import at_least
from .grouping import Group
from .variants import BuildChoices, least_machine, ready_made_request


@dataclass(frozen=True)
class VariantSpec:
    """One variant that is to be made."""

    group: Group
    choices: BuildChoices
    repeats: Variant | None = None  # the recorded build that it must equal

    @property
    def name(self) -> str:
        return self.group.baseline.name


@dataclass(frozen=True)
class PlannedVariant:
    """A variant with the sources that will be tried for it, in order."""

    spec: VariantSpec
    request: SetupRequest
    proposal: Proposal


def spec_to_repeat(variant: Variant) -> VariantSpec:
    """What to build in order to make a wheelhouse's variant again, from its manifest entry alone."""
    request = SetupRequest(toolchain=variant.plan.toolchain, extras=variant.extras)
    choices = BuildChoices(request, tools=bool(variant.tools))
    return VariantSpec(Group(variant.baseline, {}, variant.pythons), choices, repeats=variant)


def plan_variant(
    spec: VariantSpec, builder: Machine, workspace: Workspace, notes: list[Finding]
) -> PlannedVariant | None:
    """The variant's plan, or None if it cannot be made here. The planner's findings go to `notes`."""
    baseline = spec.group.baseline
    if spec.repeats and spec.repeats.plan.origin != "source":
        message = f"{spec.name} was not built from source, but taken from {spec.repeats.plan.origin}."
        notes.append(finding("build-not-repeatable", message, remedy="Copy it with --merge instead."))
        return None
    if spec.choices.compile and baseline.platform != builder.system.platform:
        notes.append(_compiled_elsewhere(spec, builder))
        return None
    machine, request = for_the_planner(spec, spec.group.builder_like(builder), offline=workspace.offline)
    proposal = propose(machine, request, workspace, for_other_cpu=True, for_setups_user=False)
    planned, plan = PlannedVariant(spec, request, proposal), proposal.plan
    # The builder lacks the fleet's GPU by design.
    expected = []
    if obstacle := plan.proof_obstacle:
        expected = [obstacle, obstacle.at("warning")]
    findings = [found for found in plan.findings if found not in expected]
    if spec.choices.compile:
        findings += obstacles_to_compiling(spec, plan, builder)
    if spec.repeats:
        findings += _differences(spec.repeats.plan, build_record(planned, builder, workspace))
    notes += [about(spec.name, found) for found in findings]
    return None if has_error(findings) else planned


def _compiled_elsewhere(spec: VariantSpec, builder: Machine) -> Finding:
    platform = spec.group.baseline.platform
    message = f"{spec.name} can be compiled only on {platform}; this is {builder.system.platform}."
    remedy = None
    if not (spec.repeats or spec.choices.tools or spec.choices.request.from_source):
        remedy = (
            f"Add --no-compile to pack a ready-made engine here, or run build on {platform}; "
            "llama-doctor ci matrix lists the jobs."
        )
    return finding("built-elsewhere", message, evidence=list(spec.group.machines)[:5], remedy=remedy)


def for_the_planner(spec: VariantSpec, builder: Machine, *, offline: bool) -> tuple[Machine, SetupRequest]:
    """The machine and the request from which to plan the variant.

    The machine has no target Python, so an engine that is installed on the builder is never a source.
    """
    baseline, asked = spec.group.baseline, spec.choices.request
    if spec.choices.compile:
        return as_builder_sees(baseline, builder), request_for(
            baseline, builder, asked.toolchain, offline=offline
        )
    return least_machine(spec.group, builder), ready_made_request(baseline, asked, builder, offline=offline)


def obstacles_to_compiling(spec: VariantSpec, plan: Plan, builder: Machine) -> Iterator[Finding]:
    baseline, programs = spec.group.baseline, recipes.engine().programs
    flags = [*plan.cmake_args, *compiler_flags(builder).values()]
    native = is_on(plan.defines.get(spell("GGML_NATIVE", baseline.engine_version) or "", "OFF"))
    if native or re.search(r"-m(arch|cpu)=native|-xHost", " ".join(flags)):
        raise usage_error(
            "GGML_NATIVE or -march=native is set, which would tie the build to this machine's CPU."
        )
    if spec.choices.tools and not at_least(baseline.engine_version, programs.since):
        yield finding("engine-version-unsupported", f"--tools needs release {programs.since} or later.")
    fetched = any(recipes.toolchains()[name].role == "compiler" for name in plan.build.toolchains)
    if is_older_than(baseline, builder.system) and not fetched:
        message = "Some machines have an older C or C++ library than the builder's compiler links against."
        remedy = "Unset CC and CXX and leave out --toolchain, or build on the oldest system."
        yield finding("libc-mismatch", message, remedy=remedy, severity="warning")


def compiler_flags(builder: Machine) -> dict[str, str]:
    """The values of CFLAGS, CXXFLAGS and the like, where they are set."""
    return {name: value for name in recipes.engine().flag_variables if (value := builder.variables.get(name))}


def ready_made_record(wheel: Wheel, version: str, workspace: Workspace) -> BuildRecord:
    """What the manifest says about a wheel that was not compiled here."""
    if wheel.libraries is None:
        return BuildRecord(origin=wheel.origin, doctor_version=__version__, taken_wheel_sha256=wheel.sha256)
    binding = _source_sha256(version, workspace)
    return BuildRecord(
        origin=wheel.origin,
        doctor_version=__version__,
        source_sha256=binding,
        libraries=wheel.libraries,
        pending_pairing=wheel.pending_pairing,
    )


def _source_sha256(version: str, workspace: Workspace) -> str | None:
    source = recipes.releases().archives.get(version) or cached_source(version, workspace.cache)
    return source.sha256 if source else None


def build_record(planned: PlannedVariant, builder: Machine, workspace: Workspace) -> BuildRecord:
    """What the manifest says about compiling the variant's wheel."""
    plan = planned.proposal.plan
    environment = plan.build.environment | compiler_flags(builder)
    toolchains = ("build-tools", *plan.build.toolchains)
    return BuildRecord(
        origin="source",
        doctor_version=__version__,
        fingerprint=plan.fingerprint,
        source_sha256=_source_sha256(plan.release.version, workspace),
        cmake_args=tuple(map(without_credentials, (*plan.cmake_args, *plan.other_cmake_args))),
        environment={name: without_credentials(value) for name, value in environment.items()},
        toolchain=planned.request.toolchain,
        tool_versions=plan.build.tool_versions,
        pins={name: tuple(recipes.toolchains()[name].pins) for name in toolchains},
        cuda=plan.build.cuda,
    )


def _differences(recorded: BuildRecord, planned: BuildRecord) -> list[Finding]:
    if recorded.fingerprint == planned.fingerprint and planned.source_sha256 in (
        None,
        recorded.source_sha256,
    ):
        return []
    evidence = []
    for field in fields(BuildRecord):
        before, now = getattr(recorded, field.name), getattr(planned, field.name)
        if before != now and field.name != "fingerprint":
            evidence.append(f"{field.name}: was {before}, would be {now}")
    evidence = evidence or ["The builder's C library, or llama-doctor's own CMake file, differs."]
    return [finding("build-not-repeatable", "The plan here is not the recorded one.", evidence=evidence)]
