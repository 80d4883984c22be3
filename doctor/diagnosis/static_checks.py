"""The checks that need no run of the engine, so that they work on a saved profile too."""

from collections.abc import Iterator
from dataclasses import replace

from .. import recipes, shells
from ..engine_facts import Binary, Engine, LastSetup
from ..facts import Backend, Machine, Target
from ..findings import Finding, Fix, cpu_only_build, finding
from ..machine.gpus import integrated_gpus
from ..planning.backends import device_problem, rules_of
from ..planning.backends.cuda import foreign_variable_note
from ..planning.compatibility import incompatibilities, other_backend_note, slow_cpu_notes
from ..planning.drivers import probe_failures
from ..planning.subject import Subject
from ..planning.windows import dll_findings, site_packages_problem
from .chain import Link

_TORCH = (
    "PyTorch ships GPU libraries of its own, so torch.cuda.is_available() says nothing about this engine."
)

WATCHED_PYTHON = "the application"  # the origin of a Python that watch or run saw at work


def check_gpu(subject: Subject) -> Link:
    """Does the machine have a usable GPU?"""
    findings = []
    if not subject.gpus:
        findings.append(finding("no-gpu-present", "This machine has no usable GPU."))
        for name in integrated_gpus(subject.machine):
            message = f"{name} is integrated; setup --backend vulkan would try it."
            findings.append(finding("integrated-gpu", message))
    return Link("GPU", findings, inferred=True)


def check_driver(subject: Subject) -> Link:
    """Does a driver offer that GPU to the engine?"""
    findings = []
    if failures := probe_failures(subject.machine):
        findings.append(replace(failures[0], evidence=tuple(failure.message for failure in failures[1:])))
    if problem := _why_no_device(subject):
        findings.append(problem)
    if note := foreign_variable_note(subject.machine):
        findings.append(note)
    return Link("Driver", findings, inferred=True)


def _why_no_device(subject: Subject) -> Finding | None:
    """The first backend's problem, if none of the backends that matter has a device."""
    if not subject.expects_gpu or subject.has_other_backends:
        return None
    machine = subject.machine
    problems = [
        rules_of(backend).hidden_devices(machine) or device_problem(backend, machine, subject.policy)
        for backend in _backends_for_gpus(subject)
    ]
    if problems and all(problems):
        return problems[0]
    return None


def _backends_for_gpus(subject: Subject) -> list[Backend]:
    """The engine's backends that suit the GPUs or, if it has none, those that setup would choose from."""
    vendors = {gpu.vendor for gpu in subject.gpus}
    native = [name for name, recipe in recipes.backends().items() if recipe.vendor in vendors - {None}]
    portable = [name for name, recipe in recipes.backends().items() if name != "cpu" and not recipe.vendor]
    if built := [name for name in subject.built_backends if name in (*native, *portable)]:
        return built
    if vendors - {"nvidia", "apple"}:
        return [*native, *portable]
    return native


def check_python(subject: Subject) -> Link:
    """Can the target Python import the installed package?"""
    target = subject.machine.target
    if target is None:
        return Link("Python")
    return Link("Python", list(_python_findings(target, subject)))


def _python_findings(target: Target, subject: Subject) -> Iterator[Finding]:
    machine, shell = subject.machine, subject.machine.system.shell
    if subject.engine and subject.engine.interrupted:
        command = shells.command(["llama-doctor", "rollback", "--python", target.python], shell)
        message = f"A change to {target.prefix} has not finished."
        yield finding("install-interrupted", message, commands=[command])
    if problem := _import_problem(target, subject.engine):
        yield problem
    if machine.system.platform == "macos-aarch64" and target.arch != machine.system.arch:
        yield finding("macos-arch-mismatch", f"{target.python} runs as {target.arch} under Rosetta.")
    for name in machine.toolkits.stale_variables:
        message = f"{name} names a folder without bin and lib, which stops the import."
        yield finding("cuda-path-stale", message, commands=[shells.unset(name, shell)])


def _import_problem(target: Target, engine: Engine | None) -> Finding | None:
    """Why `import llama_cpp` would not find an installed package."""
    if engine and engine.shadow:
        message = f"Python started in this folder imports {engine.shadow.path}, not the installed package"
        if not engine.shadow.has_library:
            message += ", and it has no compiled library"
        remedy = "Run the application from another folder, or rename that copy."
        return finding(engine.shadow.code, f"{message}.", remedy=remedy)
    if not target.exists:
        return finding("python-not-found", "No environment is active, and there is no ./.venv.")
    if engine and engine.package:
        return None
    if ignored := site_packages_problem(target):
        return ignored
    if engine is None and target.engine_version:  # a profile that lists the package, but not its files
        return None
    renamed = engine.side_by_side if engine else ()
    evidence = [f"It has {name}, which is another package." for name in renamed]
    message = f"{target.python} has no llama_cpp."
    if target.origin == WATCHED_PYTHON:  # watch and run have no --python
        remedy = "Install it, or start the application with a Python that has it."
        return finding("wrong-python-environment", message, evidence=evidence, remedy=remedy)
    return finding("wrong-python-environment", message, evidence=evidence)


def check_package(subject: Subject) -> Link:
    """Are the engine's files whole, and were they built for this machine and its GPU?"""
    machine, engine = subject.machine, subject.engine
    if engine is None:
        return Link("Package")
    findings = list(_provenance(engine, machine))
    for folder in engine.stale_metadata:
        findings.append(finding("stale-metadata", f"{folder} is left over from another release."))
    findings += _broken_files(engine, machine)
    if engine.binary:
        if not engine.picks_libraries:
            findings += incompatibilities(engine.binary, machine)
            findings += slow_cpu_notes(engine.binary, machine)
        if problem := _backend_problem(engine, engine.binary, subject):
            findings.append(problem)
        findings += [_side_by_side(name, machine) for name in engine.side_by_side]
    return Link("Package", findings, inferred=True)


def _backend_problem(engine: Engine, binary: Binary, subject: Subject) -> Finding | None:
    """Says that the engine has no backend for this machine's GPU, or one that cannot be judged."""
    title = subject.engine_title
    if binary.other_backends:
        return other_backend_note(title, binary)
    if not subject.expects_gpu:
        return None
    evidence = [f"Backends in {engine.library_dir}: {', '.join(binary.backends)}"]
    if engine.torch_has_gpu_libraries:
        evidence.append(_TORCH)
    gpu = subject.gpus[0].name if subject.gpus else None
    built = [recipes.backends()[name] for name in binary.gpu_backends]
    if not built:
        return cpu_only_build(title, idle_gpu=gpu, evidence=evidence)
    vendors = {gpu.vendor for gpu in subject.gpus}
    if not vendors or any(recipe.vendor in (None, *vendors) for recipe in built):
        return None
    backends = " and ".join(recipe.title for recipe in built)
    message = f"{title} is built for {backends} alone, so the {gpu} is idle."
    return finding("backend-mismatch", message, evidence=evidence)


def _side_by_side(name: str, machine: Machine) -> Finding:
    note = finding("side-by-side-package", f"{name} is installed too. `import llama_cpp` does not use it.")
    if machine.target is None or "platlib" not in machine.target.paths:
        return note
    separator = "\\" if machine.system.os == "windows" else "/"
    path = f"{machine.target.paths['platlib']}{separator}{name}"
    command = shells.command(["llama-doctor", "diagnose", path], machine.system.shell)
    return replace(note, fix=Fix("If your application imports that one, examine it.", (command,)))


def override_notes(engine: Engine, machine: Machine) -> Iterator[Finding]:
    """The note on a variable that chooses the libraries. It becomes the cause if they fail."""
    if engine.override:
        yield finding(
            "binding-library-mismatch",
            f"{engine.override} makes the binding load the engine from {engine.library_dir}.",
            remedy="Unset it, unless that library is the one you mean.",
            commands=[shells.unset(engine.override, machine.system.shell)],
            severity="info",
        )


def _provenance(engine: Engine, machine: Machine) -> Iterator[Finding]:
    """Notes on where the engine came from. Folding makes one the cause of the faults that it explains."""
    shell = machine.system.shell
    yield from override_notes(engine, machine)
    if engine.fork:
        yield Finding("fork-installed", "info", f"This is {engine.fork.title}. setup stays with it.")
    last = engine.last_setup
    if engine.leftover_libraries and machine.target:
        message = f"Another tool's binding now loads the libraries that setup left in {engine.library_dir}."
        words = ["llama-doctor", "rollback", "--python", machine.target.python]
        yield finding("leftover-libraries", message, commands=[shells.command(words, shell)])
    elif last and last.state != "intact" and not engine.missing_files:
        title, change = recipes.backends()[last.backend].title, _change_since(last, engine)
        message = f"setup installed a {title} build on {last.installed_at[:10]}, and {change} since."
        yield finding("install-replaced", message, severity="info")


def _change_since(last: LastSetup, engine: Engine) -> str:
    if not engine.package:
        return "it has been removed"
    if last.state == "replaced":
        return f"{last.replaced_by or 'another tool'} has replaced it"
    return "its files have changed"


def _broken_files(engine: Engine, machine: Machine) -> Iterator[Finding]:
    if engine.missing_files:
        code = recipes.libraries().code_if_missing(engine.missing_files[0]) or "shared-library-not-found"
        names = ", ".join(engine.missing_files)
        yield finding(code, f"{names} was installed in {engine.library_dir}, and is gone.")
    elif engine.damage:
        yield finding("shared-library-not-found", engine.damage)
    else:
        yield from dll_findings(engine.dlls, machine)
