"""Making a fleet's variants, with the runtime libraries that they need, and adding them to a wheelhouse."""

import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from platform import python_version

from .. import recipes
from ..engine_facts import Binary
from ..engines.binaries import inspect_path, is_binary_file, newest_of_each_family, open_library
from ..engines.forks import fork_of
from ..engines.loader import add_loader
from ..engines.site_packages import PACKAGE, library_dir_of
from ..errors import DoctorError, usage_error
from ..facts import Compiler, Machine, System
from ..findings import Finding, about, finding, has_error
from ..machine import processes
from ..planning.backends.hip import needed_environment
from ..planning.compatibility import incompatibilities
from ..planning.project_reading import read_project
from ..setup.preconditions import require_writable
from ..setup.syncing import with_project
from ..sources import wheelhouse
from ..sources.compiling import build_programs
from ..sources.from_wheelhouse import Wheelhouse, open_wheelhouse, require_name
from ..sources.packing import pack_wheel
from ..sources.runtime_libraries import with_own_cuda_runtime
from ..sources.source import Source
from ..sources.trying import first_that_passes
from ..sources.wheel_cache import Wheel
from ..sources.wheelhouse import File, Variant, is_older_than
from ..sources.workspace import Workspace
from ..versions import major_minor
from . import foreign_dependencies
from .build_plans import (
    PlannedVariant,
    VariantSpec,
    build_record,
    plan_variant,
    ready_made_record,
    spec_to_repeat,
)
from .variants import BuildChoices, plan_variants


def unpacked(
    wheel: Wheel, compiler: Compiler | None, folder: Path, workspace: Workspace, foreign: System | None = None
) -> tuple[dict[str, Path], Binary]:
    """The wheel's files by their names in site-packages, with the runtime libraries among them.

    `foreign` is the system that the wheel is for, if that is not the builder's.
    """
    wheel.write_files(folder, workspace)
    if not any(map(fork_of, folder.glob("*.dist-info"))):
        add_loader(folder / PACKAGE)
    libraries = library_dir_of(folder / PACKAGE)
    binary = inspect_path(libraries)
    runtime = with_own_cuda_runtime(wheel, binary, workspace, foreign)
    runtime = runtime | _openmp(binary, compiler, wheel.runtime)
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    files |= {(libraries / name).relative_to(folder).as_posix(): path for name, path in runtime.items()}
    return files, _with_needs_of(binary, runtime)


def _openmp(binary: Binary, compiler: Compiler | None, bundled: dict[str, Path]) -> dict[str, Path]:
    """The OpenMP library that the binary needs. It comes with a compiler, so a server seldom has it."""
    found: dict[str, Path] = {}
    for name in binary.needs:
        if re.match(r"libg?omp\.so", name) and compiler and name not in bundled:
            # CC may be a path with spaces, or several words, as in "ccache gcc".
            words = [compiler.cc] if shutil.which(compiler.cc) else shlex.split(compiler.cc)
            path = Path(processes.run([*words, f"-print-file-name={name}"]).output.strip())
            if path.is_absolute() and path.is_file():
                found[name] = path.resolve()
    return found


def _with_needs_of(binary: Binary, runtime: dict[str, Path]) -> Binary:
    needs = set(binary.needs)
    versions = {f"{family}_{version}" for family, version in binary.symbol_versions.items()}
    for path in filter(is_binary_file, runtime.values()):
        with open_library(path) as (library, _):
            needs.update(library.needs)
            versions.update(library.symbol_versions)
    return replace(
        binary, needs=tuple(sorted(needs - set(runtime))), symbol_versions=newest_of_each_family(versions)
    )


def programs_among(files: dict[str, Path]) -> dict[str, Path]:
    prefix = "llama_cpp/lib/"
    return {name.removeprefix(prefix): path for name, path in files.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class _UnpackedEngine:
    wheel: Wheel  # as its source gave it
    files: dict[str, Path]  # by their names in site-packages, with the runtime libraries
    binary: Binary


def build_variant(
    planned: PlannedVariant, out: Path, builder: Machine, workspace: Workspace, notes: list[Finding]
) -> Variant:
    """Makes the variant and adds it to `out`. If this raises, the wheelhouse's manifest is as it was."""
    spec = planned.spec
    baseline = spec.group.baseline
    with workspace.cache.scratch() as folder:
        engine = first_that_passes(
            planned.proposal,
            attempt=lambda source: _engine_from(source, planned, builder, folder, notes),
            on_skip=lambda note: notes.append(about(spec.name, note)),
        )
        if engine.wheel.origin == "source":
            record = build_record(planned, builder, workspace)
        else:
            record = ready_made_record(engine.wheel, baseline.engine_version, workspace)
        if spec.repeats and record.source_sha256 != spec.repeats.plan.source_sha256:
            message = "The source archive is not the one that the manifest records."
            raise DoctorError(finding("hash-mismatch", message))
        system = planned.proposal.machine.system
        if engine.binary.oldest_macos and not system.macos_version:
            system = replace(system, name=f"macOS {engine.binary.oldest_macos}")
        with workspace.progress.task("Packing the wheel with its runtime libraries"):
            wheel = pack_wheel(engine.files, baseline.engine_version, system, folder)
        pythons, extras = _pythons(planned, builder), spec.choices.request.extras
        if spec.repeats:
            paths = foreign_dependencies.download_recorded(spec.repeats.dependencies, folder / "d", workspace)
        else:
            wanted = foreign_dependencies.DependencyRequest(
                wheel, extras, spec.choices.project.bounds, system
            )
            paths, pythons = foreign_dependencies.download_for_pythons(
                wanted, pythons, folder / "d", workspace, notes
            )
        needed = {wheelhouse.described(path): path for path in paths}
        tools = _tools(planned, folder / "p", workspace) if spec.choices.tools else {}
        variant = Variant(
            name=spec.name,
            baseline=baseline,
            wheel=wheelhouse.described(wheel),
            binary=engine.binary,
            plan=record,
            pythons=tuple(pythons),
            dependencies=tuple(needed),
            tools=tuple(tools),
            extras=extras,
        )
        return wheelhouse.add_variant(
            out, variant, {variant.wheel: wheel} | needed | tools, workspace.progress
        )


def _engine_from(
    source: Source, planned: PlannedVariant, builder: Machine, scratch: Path, notes: list[Finding]
) -> _UnpackedEngine:
    """The source's engine, unpacked. Raises unless every machine of the variant could load it."""
    folder = scratch / str(planned.proposal.sources.index(source))
    folder.mkdir()
    foreign = None
    if planned.spec.group.baseline.platform != builder.system.platform:
        foreign = source.wanted.machine.system
        source = replace(source, wanted=replace(source.wanted, for_other_platform=True))
    wheel = source.produce(folder)
    assert wheel is not None  # the variant is planned with no target in which it could be installed
    compiler = source.wanted.plan.build.compiler
    if foreign or (wheel.origin != "source" and is_older_than(planned.spec.group.baseline, builder.system)):
        compiler = None  # its OpenMP is for another platform, or may need a newer C library than theirs
    files, binary = unpacked(wheel, compiler, folder / "w", source.wanted.workspace, foreign)
    warnings = _check_against_machines(binary, planned)
    notes += [*wheel.notes, *warnings]
    if wheel.pending_pairing:
        message = f"The libraries of {planned.spec.name} do not load here, to be compared with the binding."
        remedy = "Install it with setup, which compares them on each machine. Plain pip does not."
        notes.append(finding("libraries-unchecked", message, remedy=remedy, severity="info"))
    return _UnpackedEngine(wheel, files, binary)


def _pythons(planned: PlannedVariant, builder: Machine) -> list[str]:
    named = list(dict.fromkeys([*planned.spec.group.pythons, *planned.spec.choices.pythons]))
    if named:
        return named
    if builder.target:
        return [major_minor(builder.target.version)]
    return [major_minor(python_version())]


def _tools(planned: PlannedVariant, folder: Path, workspace: Workspace) -> dict[File, Path]:
    plan = planned.proposal.plan
    programs = build_programs(plan, planned.proposal.machine.system, workspace)
    files, binary = unpacked(programs, plan.build.compiler, folder, workspace)
    _check_against_machines(binary, planned)
    names = recipes.engine().programs.names
    return wheelhouse.described_tools(programs_among(files), planned.spec.name, names)


def _check_against_machines(binary: Binary, planned: PlannedVariant) -> list[Finding]:
    """Raises if a machine of the variant could not load the binary, and otherwise gives the warnings."""
    group, described = planned.spec.group, planned.proposal.machine
    # With no profile, as in a repeat, the baseline is all that is known.
    oldest_system = replace(
        described.system,
        libc_version=group.baseline.libc_version,
        glibcxx_version=group.baseline.glibcxx_version,
    )
    machines = group.machines or {"the machines described": replace(described, system=oldest_system)}
    problems = [
        about(name, problem)
        for name, machine in machines.items()
        for problem in incompatibilities(binary, machine, needed_environment(machine))
    ]
    if has_error(problems):
        raise DoctorError(*problems)
    libraries = recipes.libraries()
    # Each machine has its own driver and ROCm, so their libraries are not counted as absent.
    absent = [
        name for name in binary.needs if not libraries.is_system(name) and not libraries.code_if_missing(name)
    ]
    if absent and binary.os == "linux":
        message = f"{planned.spec.name} needs {', '.join(absent)}, which it does not carry."
        remedy = "Install them on each machine."
        problems.append(finding("shared-library-not-found", message, remedy=remedy, severity="warning"))
    return problems


@dataclass
class BuildResults:
    """Filled in as the work goes, so that a failure is reported beside what was finished."""

    planned: list[PlannedVariant] = field(default_factory=list)
    to_merge: list[tuple[Wheelhouse, Variant]] = field(default_factory=list)
    added: list[Variant] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)


def check_destination(out: Path, *, will_write: bool) -> None:
    """Raises now if the wheelhouse could not be written after the builds."""
    if out.exists() and not out.is_dir():
        raise usage_error(f"--out {out} is not a folder.")
    wheelhouse.existing(out)  # a damaged manifest stops the run now, not after the build
    if will_write:
        require_writable(out.absolute(), "Name another folder with --out.")


def choices_with_project(builder: Machine, choices: BuildChoices) -> tuple[Machine, BuildChoices]:
    """With the release, the extras and the bounds that the project in the working folder asks for."""
    project = read_project(builder)
    builder, request = with_project(builder, choices.request, project)
    return builder, replace(choices, request=request, project=project)


def plan_builds(
    choices: BuildChoices, repeat: str | None, builder: Machine, workspace: Workspace, results: BuildResults
) -> None:
    """Adds to `results` a plan for each variant that the choices, or the wheelhouse to repeat, need."""
    if repeat:
        specs = [spec_to_repeat(variant) for variant in open_wheelhouse(repeat, workspace).manifest.variants]
    else:
        fleet = plan_variants(choices, builder, workspace)
        results.notes += fleet.findings
        specs = [VariantSpec(group, choices) for group in fleet.groups]
    require_name(choices.variant, [spec.name for spec in specs])
    for spec in specs:
        if choices.variant not in (None, spec.name):
            continue
        if planned := plan_variant(spec, builder, workspace, results.notes):
            results.planned.append(planned)


def run_builds(out: Path, builder: Machine, workspace: Workspace, results: BuildResults) -> None:
    """A variant that fails does not stop the others."""
    for planned in results.planned:
        workspace.progress.say(f"Variant {planned.spec.name}")
        try:
            results.added.append(build_variant(planned, out, builder, workspace, results.notes))
        except DoctorError as error:
            results.notes += [about(planned.spec.name, found) for found in error.findings]


def plan_merge(sources: Sequence[str], only: str | None, workspace: Workspace, results: BuildResults) -> None:
    """Adds to `results` the variants that would be copied. `only` names a single one."""
    wheelhouses = [open_wheelhouse(source, workspace) for source in sources]
    offered = [(source, variant) for source in wheelhouses for variant in source.manifest.variants]
    require_name(only, [variant.name for _, variant in offered])
    results.to_merge += [(source, variant) for source, variant in offered if only in (None, variant.name)]


def run_merge(out: Path, workspace: Workspace, results: BuildResults) -> None:
    """Copies the planned variants into `out`, and checks each file's hash."""
    for source, variant in results.to_merge:
        if any(added.name == variant.name and added.wheel != variant.wheel for added in results.added):
            message = f"{variant.name} of {source.label} replaces another build of that name."
            results.notes.append(finding("variant-replaced", message))
        with workspace.cache.scratch() as folder:
            files = {file: source.fetch(file, folder, workspace) for file in variant.files}
            results.added.append(wheelhouse.add_variant(out, variant, files, workspace.progress))
