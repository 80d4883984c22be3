"""`diagnose`: observe the machine and a generation, run the checks, and name the first broken link."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import recipes
from ..engine_facts import Engine
from ..engines.inspection import inspect_installation, own_vulkan_loader, pip_cached_wheel
from ..engines.target_choice import users_python
from ..evidence.logs.known import ExactFix, with_usual_fix
from ..evidence.proof.generation import Child, Observation, ProofJob, started_generation
from ..evidence.proof.judgement import Expectation, Proof, judge
from ..evidence.proof.proving import generating, job_for, observe_engine
from ..evidence.setup_fixes import rebuild_obstacles, setup_request_for
from ..findings import DEFAULT_POLICY, Finding, GpuPolicy, Verdict
from ..machine.observing import (
    host_asking_drivers,
    observe_without_python,
    probe_machine,
    with_vulkan_loader,
)
from ..machine.processes import DEFAULT_TIMEOUT_S
from ..machine.profiles import Profile
from ..machine.seam import Host
from ..machine.system import probe_cpu_under
from ..planning.backends import fallback_backend, rules_of
from ..planning.plan import SetupRequest
from ..planning.project import Project
from ..planning.project_reading import read_project, with_project_pin
from ..planning.subject import ProjectNeeds, Subject
from ..progress import Progress
from ..setup.syncing import is_managed
from .chain import Chain, Link, findings_of, folded
from .checks import Generation, Inquiry, run_checks
from .head_start import HeadStart, head_start

if TYPE_CHECKING:
    from ..evidence.proof.caller import Caller

# Most proofs end sooner than this, and need no word about waiting.
_QUIET_S = 2


@dataclass(frozen=True, kw_only=True)
class DiagnoseOptions:
    """What to examine. With no `python`, `engine`, `profile` or `caller`, it is the user's usual Python."""

    python: str | None = None
    engine: Engine | None = None  # another program's engine
    profile: Profile | None = None
    caller: "Caller | None" = None  # this process
    model: Path | None = None
    policy: GpuPolicy = DEFAULT_POLICY
    timeout_s: float = DEFAULT_TIMEOUT_S
    beside_neighbours: bool = False  # also generate beside each package that shares a runtime with the engine


@dataclass(frozen=True)
class Diagnosis:
    """The verdict, and the findings of each link from the hardware to the model."""

    verdict: Verdict
    links: tuple[Link, ...]
    subject: Subject
    proof: Proof | None = None  # None if no generation was run
    log: str = ""

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(findings_of(self.links))

    @property
    def setup_request(self) -> SetupRequest | None:
        """What to ask of setup for the first fault that it can fix."""
        return _first_request(findings_of(self.links), self.subject)


def diagnose(
    options: DiagnoseOptions, progress: Progress, host: Host | None = None, started: HeadStart | None = None
) -> Diagnosis:
    """Examines an environment, another program's engine or a profile. It changes nothing.

    A caller that has begun already gives the `host` that it is asking, and the proof that it `started`.
    """
    project = generation = None
    if options.profile:
        subject = Subject(options.profile.machine, options.profile.installation, options.policy)
    else:
        with ExitStack() as stack:
            host = host or stack.enter_context(host_asking_drivers())
            if options.engine:
                subject, generation = _observe_program(host, options.engine, options, progress)
            else:
                if started is None:
                    python = options.caller or options.python
                    started = stack.enter_context(head_start(host, python, options.policy, options.timeout_s))
                subject, generation = _observe_python(host, started, options, progress)
                subject, project = _observe_project(subject)
    is_like_a_new_process = options.caller is None or options.caller.is_like_a_new_one
    inquiry = Inquiry(
        subject=subject,
        live=host is not None,
        generation=generation,
        pairing=_observe_pairing(subject, generation),
        project=project,
        model=options.model,
        may_ask_engine=host is not None and is_like_a_new_process,
        beside_neighbours=options.beside_neighbours,
        progress=progress,
    )
    chain = run_checks(inquiry)
    if generation is None:
        return conclude(chain, subject, host)
    return conclude(chain, subject, host, proof=generation.result.proof, log=generation.log)


def conclude(
    chain: Chain, subject: Subject, host: Host | None, *, proof: Proof | None = None, log: str = ""
) -> Diagnosis:
    """Folds the results of the checks, gives each cause its fix, and says what would stop setup.

    `host` is None for a profile, which already lists the machine's compilers.
    """
    links = folded(chain.links)
    causes = findings_of(links)
    if request := _first_request(causes, subject):
        if host:
            subject = _observe_build_tools(host, subject)
        reported = {found.code for found in causes}
        obstacles = [found for found in rebuild_obstacles(request, subject) if found.code not in reported]
        links.append(Link("Rebuild", obstacles))
    return Diagnosis(chain.verdict, tuple(_with_fixes(link, subject) for link in links), subject, proof, log)


def _first_request(findings: list[Finding], subject: Subject) -> SetupRequest | None:
    for found in findings:
        if not isinstance(found.fix, ExactFix) and (request := setup_request_for(found, subject)):
            return request
    return None


def _with_fixes(link: Link, subject: Subject) -> Link:
    if link.name == "Log":  # these have fixes that take the log's details into account
        return link
    return replace(link, findings=[with_usual_fix(found, subject) for found in link.findings])


def _observe_python(
    host: Host, started: HeadStart, options: DiagnoseOptions, progress: Progress
) -> tuple[Subject, Generation | None]:
    job, child = started.job, started.proof
    caller, seen = options.caller, None
    target = caller.target if caller else users_python(host, options.python)
    with ExitStack() as stack:
        machine = probe_machine(host, target, build_tools=host.windows)
        engine = caller.engine(machine) if caller else inspect_installation(machine)
        machine = with_vulkan_loader(machine, own_vulkan_loader(engine))
        job = job_for(job, machine, options.policy)
        driver_hangs = _driver_hangs(Subject(machine, engine))
        if target.exists and not child and not driver_hangs:
            child = stack.enter_context(started_generation(job))
        if child:
            seen = _wait_for(child, job, progress, driver_hangs=driver_hangs)
    if seen and seen.package and not engine.package:  # an editable install
        engine = inspect_installation(machine, seen.package)
    if seen and seen.crash == "SIGILL":
        # An emulator or a hypervisor may offer the process less than the system lists.
        machine = replace(machine, cpu=probe_cpu_under(host, target.python) or machine.cpu)
    subject = Subject(machine, engine, options.policy)
    if seen is None:
        return subject, None
    return subject, _judged(seen, job, subject)


def _wait_for(child: Child, job: ProofJob, progress: Progress, *, driver_hangs: bool) -> Observation | None:
    """What the proof reports. With a driver that hangs, it counts only if it has ended already."""
    if driver_hangs:
        seen = child.wait(0, Observation)
        return None if seen.timed_out else seen
    seen = child.wait(min(_QUIET_S, job.timeout_s), Observation)
    if not seen.timed_out:
        return seen
    with progress.task(generating(on_gpu=True)):
        return child.wait(job.timeout_s, Observation)


def _observe_program(
    host: Host, engine: Engine, options: DiagnoseOptions, progress: Progress
) -> tuple[Subject, Generation | None]:
    from .capability import inspect_engine

    machine = observe_without_python(host, own_vulkan_loader(engine))
    subject = Subject(machine, inspect_engine(engine, machine), options.policy)
    if not engine.can_run or _driver_hangs(subject):
        return subject, None
    job = job_for(ProofJob(timeout_s=options.timeout_s), machine, options.policy)
    with progress.task(generating(on_gpu=subject.expects_gpu)):
        seen = observe_engine(engine, job)
    return subject, _judged(seen, job, subject)


def _judged(seen: Observation, job: ProofJob, subject: Subject) -> Generation:
    result = judge(seen, job, subject.machine, Expectation.of(subject))
    return Generation(job=job, result=result, log=seen.log)


def _driver_hangs(subject: Subject) -> bool:
    """Whether a driver that this build uses hung when it was probed. A generation would hang too."""
    hung = [failure.query for failure in subject.machine.failures if failure.hung]
    backends = subject.built_backends
    if subject.binary is None:  # it may use any vendor's driver
        backends = [fallback_backend()]
    return any(rules_of(backend).hangs_with(query) for backend in backends for query in hung)


def _observe_project(subject: Subject) -> tuple[Subject, Project | None]:
    """The project that asks for the binding, if one does, and the subject with that project's needs."""
    project, target = read_project(subject.machine), subject.machine.target
    subject = replace(subject, machine=with_project_pin(subject.machine, project))
    if target is None or not project.engine:
        return subject, None
    names_build = any(demand.names_build for demand in project.engine)
    needs = ProjectNeeds(
        allowed_releases=str(project.releases),
        needs_pin=names_build and project.can_be_pinned and is_managed(project, target),
    )
    return replace(subject, project=needs), project


def _observe_pairing(subject: Subject, generation: Generation | None) -> tuple[Finding, ...]:
    """Compares libraries that did not come with the binding with it. That loads them, as a proof does."""
    engine, target = subject.engine, subject.machine.target
    if not (generation and target and engine and engine.package and engine.foreign_libraries):
        return ()
    from ..evidence.proof.pairing import check_pairing

    version = target.engine_version or "of unknown release"
    release = recipes.archive_releases().releases.get(version)
    commit = release.commit if release and not engine.fork else None
    return tuple(check_pairing(target.python, Path(engine.package), version, commit, as_installed=True))


def _observe_build_tools(host: Host, subject: Subject) -> Subject:
    """Adds the compilers, the toolkits and pip's cache. They take time, and matter only to a rebuild."""
    target = subject.machine.target
    if subject.engine is None or target is None:
        return subject
    tools = probe_machine(host, target)
    machine = with_project_pin(subject.machine, read_project(subject.machine))  # watch has not read it yet
    machine = replace(machine, compilers=tools.compilers, toolkits=tools.toolkits)
    engine = replace(subject.engine, pip_cached_wheel=pip_cached_wheel(target.engine_version))
    return replace(subject, machine=machine, engine=engine)
