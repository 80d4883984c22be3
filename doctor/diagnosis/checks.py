"""The checks of a diagnosis, in the order in which they run. `CHECKS`, at the end, is the list.

A check takes what was observed and the results of the checks before it. It returns a `Link` with its
findings, or None if it does not apply.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from ..engine_facts import Engine, Neighbour
from ..engines.requirements import absent_requirements
from ..engines.shared_runtimes import neighbours_of
from ..engines.site_packages import Layout
from ..errors import DoctorError
from ..evidence.proof.generation import ProofJob
from ..evidence.proof.judgement import Expectation, Verification
from ..facts import ENGINE
from ..findings import OFFLOADED, Finding, Fix, finding, has_error
from ..planning.project import Project
from ..planning.subject import Subject
from ..progress import Progress
from ..setup.syncing import is_managed
from .chain import Chain, Link
from .static_checks import check_driver, check_gpu, check_package, check_python, override_notes

if TYPE_CHECKING:
    from ..models.fit import Fit


@dataclass(frozen=True, kw_only=True)
class Generation:
    """A short generation by the engine, and how it was judged."""

    job: ProofJob
    result: Verification
    log: str


@dataclass(frozen=True, kw_only=True)
class Inquiry:
    """What was observed before any check ran, and what the user wants checked besides the engine."""

    subject: Subject
    live: bool  # this machine, not a profile
    generation: Generation | None  # None if the engine was not run
    pairing: tuple[Finding, ...]  # how libraries that did not come with the binding compare with it
    project: Project | None  # the project around the binding, if it asks for the binding
    model: Path | None
    may_ask_engine: bool  # a new process of the target can say whether its engine knows the model
    beside_neighbours: bool
    progress: Progress


Check = Callable[[Inquiry, Chain], Link | None]


def run_checks(inquiry: Inquiry) -> Chain:
    """Runs each check once. The verdict starts as that of the generation."""
    verdict = inquiry.generation.result.verdict if inquiry.generation else "unknown"
    chain = Chain(verdict=verdict, offloaded=verdict in OFFLOADED)
    for check in CHECKS:
        chain.add(check(inquiry, chain))
    return chain


def of_subject(check: Callable[[Subject], Link]) -> Check:
    """Adapts a check that needs nothing but the subject."""
    return lambda inquiry, _: check(inquiry.subject)


def check_library_pairing(inquiry: Inquiry, _: Chain) -> Link:
    """Do libraries from elsewhere suit the binding? A mismatch stands even if the generation passed."""
    subject = inquiry.subject
    faults = [found for found in inquiry.pairing if found.code != "libraries-unchecked"]
    if subject.engine and has_error(faults):  # the variable that chose them comes first, as their cause
        faults[:0] = override_notes(subject.engine, subject.machine)
    return Link("Package", faults)


def check_unconfirmed_pairing(inquiry: Inquiry, chain: Chain) -> Link | None:
    """Says that the libraries could not be compared. That is not worth saying beside a known fault."""
    if chain.verdict == "failed" or has_error(chain.findings):
        return None
    return Link("Package", [found for found in inquiry.pairing if found.code == "libraries-unchecked"])


def check_project_extras(inquiry: Inquiry, _: Chain) -> Link | None:
    """Are the binding's extras that the project asks for installed?"""
    project, target = inquiry.project, inquiry.subject.machine.target
    if not (project and target and target.engine_version and is_managed(project, target)):
        return None
    layout, findings = Layout(target), []
    for demand in project.engine:
        # One that is behind the project's own extras or groups may have been left out on purpose.
        if demand.role != "required" or not demand.extras:
            continue
        engine = Requirement(ENGINE)
        without_extras = absent_requirements([engine], layout)
        engine.extras = set(demand.extras)
        absent = {need.name for need in absent_requirements([engine], layout) if need not in without_extras}
        if absent:
            message = f"{demand.file} asks for {engine}, and this Python lacks {', '.join(sorted(absent))}."
            findings.append(finding("extra-missing", message))
    return Link("Package", findings)


def check_proof(inquiry: Inquiry, chain: Chain) -> Link | None:
    """Where did the layers run? A profile cannot say."""
    subject = inquiry.subject
    if not inquiry.live:
        note = finding("proof-skipped", "A profile holds no generation, so offload is unproven.")
        if subject.policy.required and not has_error(chain.findings):
            note = note.at("error")
        return Link("Proof", [note])
    if inquiry.generation is None:
        return None
    result = inquiry.generation.result
    # An idle GPU backend is no fault on a machine that is not expected to use one.
    cpu_is_expected = result.proof.verdict == "cpu" and not subject.expects_gpu
    findings = []
    for found in result.findings:
        if cpu_is_expected and found.severity == "warning" and found.code != "wrong-output":
            findings.append(replace(found, severity="info", fix=None))
        else:
            findings.append(found)
    return Link("Proof", findings)


def check_neighbours(inquiry: Inquiry, chain: Chain) -> Link | None:
    """Does the engine also run beside each package that brings another copy of one of its runtimes?"""
    subject, generation = inquiry.subject, inquiry.generation
    if generation is None or not inquiry.beside_neighbours or chain.verdict == "failed":
        return None
    neighbours = differing_neighbours(subject)
    if not neighbours:
        return None
    from ..evidence.proof.neighbours import prove_beside

    verdict, findings = prove_beside(
        neighbours, chain.verdict, generation.job, subject.machine, Expectation.of(subject), inquiry.progress
    )
    modules = ", ".join(neighbour.module for neighbour in neighbours)
    return Link("Neighbours", findings, summary=modules, verdict=verdict)


def differing_neighbours(subject: Subject) -> list[Neighbour]:
    """The packages that have another copy of one of the engine's runtimes."""
    engine, target = subject.engine, subject.machine.target
    if not (target and engine and engine.binary and engine.library_dir):
        return []
    sharing = neighbours_of(engine.binary, Path(engine.library_dir), target)
    return [neighbour for neighbour in sharing if not neighbour.same_files]


def check_files_without_proof(inquiry: Inquiry, chain: Chain) -> Link | None:
    """Gives the verdict that the files make certain, if the copy that Python would import was not run."""
    subject = inquiry.subject
    is_shadowed = subject.engine is not None and subject.engine.shadow is not None
    if inquiry.generation and not is_shadowed:
        return None
    if any(found.has("stops-import") and found.severity != "info" for found in chain.findings):
        return Link("Proof", verdict="failed")
    if subject.binary and subject.binary.backends == ("cpu",) and not is_shadowed:
        return Link("Proof", verdict="cpu")
    return Link("Proof", verdict="unknown")


def check_latest_log(inquiry: Inquiry, chain: Chain) -> Link | None:
    """For another program's engine that was not run: where does its latest log say that a model ran?"""
    engine = _other_programs_engine(inquiry)
    if engine is None or engine.can_run or chain.verdict != "unknown":
        return None
    from .engine_logs import link_from_latest_log

    return link_from_latest_log(engine, inquiry.subject, has_fault_now=has_error(chain.findings))


def check_running_copy(inquiry: Inquiry, chain: Chain) -> Link | None:
    """For another program's engine that ran on the GPU: does the copy that the user started use it too?"""
    engine = _other_programs_engine(inquiry)
    if engine is None or not engine.can_run or chain.verdict != "gpu":
        return None
    from .engine_logs import link_from_running_copy

    return link_from_running_copy(engine, inquiry.subject)


def _other_programs_engine(inquiry: Inquiry) -> Engine | None:
    engine = inquiry.subject.engine
    if inquiry.live and engine and not engine.managed_by_setup:
        return engine
    return None


def check_model(inquiry: Inquiry, chain: Chain) -> Link | None:
    """Is the model sound, and does it fit? It is never loaded, which can take minutes and a whole card."""
    if inquiry.model is None:
        return None
    findings = _model_findings(inquiry.model, inquiry, engine_works=chain.verdict != "failed")
    if has_error(findings):
        return Link("Model", findings, verdict="failed")
    return Link("Model", findings)


def _model_findings(name: Path, inquiry: Inquiry, *, engine_works: bool) -> list[Finding]:
    from ..models.soundness import examine_for
    from ..models.stores import locate
    from ..models.survey import FitOptions, fit_model, survey_of

    try:
        model = locate(name)
    except DoctorError as error:
        return list(error.findings)
    subject = inquiry.subject
    examined = examine_for(model.path, subject, ask_engine=inquiry.may_ask_engine and engine_works)
    if has_error(examined.findings) or not engine_works:
        return list(examined.findings)
    options = FitOptions(policy=subject.policy.not_required())
    result = fit_model(model, survey_of(subject, {model: examined}, options, live=inquiry.live), options)
    assert result.fit is not None
    # Earlier checks have reported on the hardware and on the build.
    findings = [
        found for found in result.findings if not (found.has("about-hardware") or found.has("wrong-build"))
    ]
    if examined.unchecked:
        findings.append(Finding("model-unchecked", "info", examined.unchecked))
    if any(found.code == "context-limited" for found in findings):
        # There is room for more. The limit is that of fit's default, and says nothing of the application.
        return [found for found in findings if found.code != "context-limited"]
    return _with_fitting_arguments(findings, result.fit, model.path)


def _with_fitting_arguments(findings: list[Finding], fit: "Fit", path: Path) -> list[Finding]:
    """Where the card is too small for the whole model or its whole context, says what does fit."""
    from ..models.fit import llama_call

    call = llama_call(path, fit.llama_kwargs())
    if fit.devices and fit.n_gpu_layers == fit.layers_total and fit.n_ctx < fit.n_ctx_train:
        message = f"All layers fit with {fit.n_ctx:,} tokens of context, of the trained {fit.n_ctx_train:,}."
        return [*findings, Finding("context-too-large", "info", message, fix=Fix("This fits:", (call,)))]
    fix = Fix("These arguments fit as it is; llama-doctor fit tries others.", (call,))
    advised = []
    for found in findings:
        if found.code == "partial-offload":
            found = replace(found, fix=fix)
        advised.append(found)
    return advised


# In causal order: a finding is folded under an earlier one that explains it.
CHECKS: tuple[Check, ...] = (
    of_subject(check_gpu),
    of_subject(check_driver),
    of_subject(check_python),
    check_library_pairing,
    of_subject(check_package),
    check_unconfirmed_pairing,
    check_project_extras,
    check_proof,
    check_neighbours,
    check_files_without_proof,
    check_latest_log,
    check_running_copy,
    check_model,
)
