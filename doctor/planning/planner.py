"""From a machine and a request to a plan, and to the plans to fall back on."""

from dataclasses import replace

from .. import recipes
from ..documents import digest_of
from ..facts import Backend, Machine
from ..findings import SEVERITIES, Finding, finding, has_error
from .backend_choice import BackendCandidate, choose_backend
from .backends.cuda import ARCHITECTURES_OPTION, uncovered_cards, with_architectures
from .build_tools import untried_notes
from .cmake_options import UserArgs, cpu_defines, is_on, parse_user_args, spell, spell_all
from .drivers import probe_failures
from .plan import Context, Plan, SetupRequest, SourceBuild, SourceKind
from .release import release_notes
from .windows import long_path_findings, site_packages_problem, visual_cpp_obstacle

_IN_A_CONTAINER = (
    "A new environment would lack this image's packages. To install beside them, "
    "add --break-system-packages or set PIP_BREAK_SYSTEM_PACKAGES=1."
)


def target_problem(machine: Machine, request: SetupRequest) -> Finding | None:
    target, system = machine.target, machine.system
    if target is None:
        return None
    if target.externally_managed and not request.break_system_packages:
        remedy = _IN_A_CONTAINER if system.container else None
        message = f"{target.python} is marked as externally managed."
        return finding("python-externally-managed", message, remedy=remedy)
    if ignored := site_packages_problem(target):
        return ignored
    if target.arch == system.arch:
        return None
    if system.platform == "macos-aarch64":
        return finding(
            "macos-arch-mismatch",
            f"{target.python} runs as x86_64 under Rosetta, where the engine is far slower.",
            remedy="Make the environment with an arm64 Python, from a terminal that is not under Rosetta.",
            commands=["arch -arm64 /usr/bin/python3 -m venv .venv"],
        )
    message = f"{target.python} is a Python for {target.arch}, on a machine that is {system.arch}."
    return finding("wheel-platform-mismatch", message, remedy=f"Use a Python for {system.arch}.")


def import_obstacle(machine: Machine) -> Finding | None:
    for name in machine.toolkits.stale_variables:
        return finding(
            "cuda-path-stale", f"{name} names a folder without bin and lib, so the import would fail."
        )
    for name in recipes.engine().library_variable.values():
        if name in machine.variables:
            return finding("binding-library-mismatch", f"{name} makes the binding load another library.")
    return None


def make_plan(context: Context) -> Plan:
    """Plans one release for one machine. It reads nothing but its argument and the recipes."""
    machine, request, release = context.machine, context.request, context.release
    version = release.version
    # A named wheel is finished, and may be a fork's with numbers of its own.
    notes = [] if request.wheel else release_notes(release)
    user = parse_user_args(
        machine.variables.get("CMAKE_ARGS", ""), version, windows=machine.system.os == "windows"
    )
    request, architecture_notes = with_architectures(request, user, machine)
    context = replace(context, request=request)
    choice = choose_backend(context, user)
    option, backend, build = choice.option, choice.option.backend, choice.option.build
    defines, overruled = _defines(backend, build, context, user)
    obstacle = _proof_obstacle(option, context)
    findings = [*filter(None, [target_problem(machine, request)]), *choice.findings]
    if not has_error(choice.findings):
        findings += _problems(option, obstacle, context)
    findings += [*user.notes, *architecture_notes, *overruled, *build.notes, *notes]
    findings += long_path_findings(machine)
    source: SourceKind = "prebuilt" if option.ready_made or request.names_engine else "build"
    if source == "build":
        findings += untried_notes(build.toolchains, machine.system)
    findings += [
        failure.at("warning") for failure in probe_failures(machine) if failure not in (*findings, obstacle)
    ]
    jobs = _jobs(backend, machine)
    return Plan(
        backend=backend,
        preferred_backend=choice.preferred or backend,
        reason=choice.reason,
        rejected=choice.rejected,
        release=release,
        source=source,
        ready_made=option.ready_made,
        build=build,
        defines=defines,
        other_cmake_args=user.other,
        tuned=_is_tuned(context),
        jobs=jobs,
        build_seconds=_cpu_seconds(backend, build) // jobs,
        fingerprint=_fingerprint(defines, user, build, context),
        proof_obstacle=obstacle,
        findings=tuple(sorted(findings, key=lambda found: SEVERITIES.index(found.severity))),
    )


def _proof_obstacle(option: BackendCandidate, context: Context) -> Finding | None:
    """The first reason why the engine could not pass its proof on this machine."""
    machine, cuda = context.machine, option.build.cuda
    if option.device_problem:
        return option.device_problem
    if cuda and (left_out := uncovered_cards(cuda.architectures, machine)):
        return left_out
    if obstacle := import_obstacle(machine):
        return obstacle
    if option.ready_made and not context.request.names_engine:
        return visual_cpp_obstacle(machine)
    return None


def _problems(option: BackendCandidate, obstacle: Finding | None, context: Context) -> list[Finding]:
    problems = []
    if option.backend == "cpu" and context.request.policy.required:
        problems.append(
            finding(
                "gpu-not-found",
                "--require-gpu was given, and the plan is a CPU build.",
                remedy="Run llama-doctor detect to see what this machine has.",
            )
        )
    if option.build.problem and not option.ready_made:
        problems.append(option.build.problem)
    elif option.build.problem and not context.request.no_compile:
        # It matters only if every ready-made engine is refused, and setup says so then.
        problems.append(option.build.problem.at("info"))
    if obstacle:
        if not context.request.policy.required:
            obstacle = obstacle.at("warning")
        problems.insert(0, obstacle)
    return problems


def _defines(
    backend: Backend, build: SourceBuild, context: Context, user: UserArgs
) -> tuple[dict[str, str], list[Finding]]:
    machine, recipe = context.machine, recipes.backends()[backend]
    switches = {recipe.option: name for name, recipe in recipes.backends().items() if recipe.option}
    defines = {recipe.option: "ON"} if recipe.option else {}
    defines |= recipe.defines | build.defines
    if machine.system.os == "macos":
        # The binding would otherwise ask uname, which lies under Rosetta.
        defines["CMAKE_OSX_ARCHITECTURES"] = "arm64" if machine.system.arch == "aarch64" else "x86_64"
        defines.setdefault("GGML_METAL", "OFF")
    if not is_on(user.defines.get("GGML_NATIVE", "OFF")):
        defines |= cpu_defines(machine, build.compiler, context.version)
    overruled = []
    for name, value in user.defines.items():
        if name in switches and is_on(value) != (switches[name] == backend):
            message = f"-D{spell(name, context.version)}={value} is left out: the backend is {recipe.title}."
            overruled.append(finding("cmake-args-not-passed", message))
        elif name not in switches and name != ARCHITECTURES_OPTION:
            defines[name] = value
    return spell_all(defines, context.version), overruled


def _jobs(backend: Backend, machine: Machine) -> int:
    resources = machine.resources
    per_job_bytes = recipes.backends()[backend].job_memory_mb << 20
    by_memory = (resources.memory_usable_bytes or 2 * per_job_bytes) // per_job_bytes
    return max(1, min(resources.cores_usable, by_memory))


def _cpu_seconds(backend: Backend, build: SourceBuild) -> int:
    backends = recipes.backends()
    if backend == "cpu":
        return backends["cpu"].cpu_seconds
    # The kernels are compiled once for each architecture.
    copies = len(build.cuda.architectures) if build.cuda else len(build.gfx_targets) or 1
    return backends["cpu"].cpu_seconds + copies * backends[backend].cpu_seconds


def _is_tuned(context: Context) -> bool:
    return context.machine.system.arch == "x86_64" and not context.for_other_cpu


def _fingerprint(defines: dict[str, str], user: UserArgs, build: SourceBuild, context: Context) -> str:
    machine = context.machine
    archive = recipes.releases().archives.get(context.version)
    native = is_on(defines.get(spell("GGML_NATIVE", context.version) or "", "OFF"))
    flags = {name: machine.variables.get(name) for name in recipes.engine().flag_variables}
    source_sha256 = archive.sha256 if archive else None
    cpu = machine.cpu if native or _is_tuned(context) else None
    return digest_of(
        {
            "source": [context.version, source_sha256],
            "arguments": [defines, user.other, build.environment, build.run_path, flags],
            "tools": [
                build.tool_versions,
                [recipes.toolchains()[name].pins for name in ("build-tools", *build.toolchains)],
            ],
            "hook": recipes.cmake_hook(),
            "platform": [machine.system.platform, machine.system.libc_version],
            "cpu": cpu,
        }
    )
