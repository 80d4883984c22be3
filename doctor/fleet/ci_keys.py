"""The keys under which CI services cache wheels. A key changes with whatever changes the wheels."""

import re
from dataclasses import replace

from .. import __version__, recipes
from ..documents import digest_of, file_sha256, with_home
from ..errors import unreadable, usage_error
from ..facts import Machine
from ..machine.profiles import load_profiles
from ..planning.cmake_options import parse_user_args
from ..planning.plan import Context, Plan, SetupRequest
from ..planning.plan_order import ordered_plans
from ..sources.proposal import with_hardware_of
from ..sources.release_choice import release_for
from ..sources.workspace import Workspace
from .build_plans import compiler_flags
from .ci_inputs import is_url
from .grouping import Group
from .variants import BuildChoices


def key_of(title: str, inputs: object) -> str:
    """A readable cache key that changes whenever `inputs` does."""
    return f"llama-doctor-{title}-{digest_of(inputs)[:16]}"


def variant_key(group: Group, choices: BuildChoices, builder: Machine) -> str:
    """One variant's key. Of the builder only the user's settings count, so every runner gets the same."""
    baseline, request = group.baseline, choices.request
    version, windows = baseline.engine_version, baseline.platform.startswith("windows")
    user = parse_user_args(builder.variables.get("CMAKE_ARGS", ""), version, windows=windows)
    compilers = [compiler.label for compiler in builder.compilers if compiler.chosen_by_user]
    inputs = {
        "variant": [baseline, choices.tools],
        "dependencies": [
            sorted({*group.pythons, *choices.pythons}),
            sorted({*request.extras, *choices.project.bounds}),
        ],
        "source": [recipes.releases().archives.get(version), _ready_made_inputs(request)],
        "arguments": [user.defines, user.other],
        "flags": compiler_flags(builder),
        "compiler": [request.toolchain, compilers],
        "pins": {name: toolchain.pins for name, toolchain in recipes.toolchains().items()},
        "recipes": [recipes.engine(), recipes.backends()[baseline.backend], recipes.cpu(), recipes.cuda()],
        "doctor": [__version__, recipes.cmake_hook()],
    }
    if request.no_compile:
        inputs["published"] = [recipes.wheel_indexes(), recipes.archives(), _archives_of(version)]
    return key_of(baseline.name, inputs)


def setup_key(choices: BuildChoices, machine: Machine, workspace: Workspace) -> str:
    """The key for setup's cache, made of everything by which setup looks up its wheel.

    With less in it, a runner could restore a cache in which setup finds nothing.
    """
    if choices.cpu_features is not None or choices.pythons or choices.tools or choices.variant:
        raise usage_error("--cpu-features, --python-version, --tools and --variant do not apply to --setup.")
    if choices.platforms:
        raise usage_error("--setup is for this machine, so --platform does not apply.")
    if len(choices.backends) > 1:
        raise usage_error("With --setup, give --backend once.")
    profiles = list(load_profiles(choices.profiles).values())
    if len(profiles) > 1:
        raise usage_error("With --setup, --for names one profile.")
    if profiles:
        machine = with_hardware_of(machine, profiles[0])
    request = replace(choices.request, backend=next(iter(choices.backends), None))
    allowed = choices.allowed_releases
    release = release_for(machine, request, workspace, allowed)
    context = Context(machine, request, release, allowed_releases=allowed, for_other_cpu=bool(profiles))
    engines = [[plan.fingerprint, _published_engines(plan)] for plan in ordered_plans(context)]
    return key_of("setup", [engines, _ready_made_inputs(request), __version__])


def _published_engines(plan: Plan) -> object:
    if not plan.ready_made:
        return None
    return [[engine.entry.name for engine in plan.ready_made], _archives_of(plan.release.version)]


def _archives_of(version: str) -> object:
    """The release of llama.cpp that goes with the binding's, and the hashes that are pinned for it."""
    return recipes.archive_releases().releases.get(version)


def _ready_made_inputs(request: SetupRequest) -> object:
    return [_identity(request.wheel), _identity(request.libraries), request.no_compile]


def _identity(location: str | None) -> object:
    """A URL stands for itself, and a file or a folder for its contents."""
    if location is None:
        return None
    if is_url(location):
        return re.sub(r"(?<=://)[^/]*@", "", location, count=1)  # a new password gives the same file
    path = with_home(location)
    try:
        if not path.is_dir():
            return file_sha256(path)
        files = [file for file in path.rglob("*") if file.is_file()]
        return {file.relative_to(path).as_posix(): file_sha256(file) for file in files}
    except OSError as error:
        raise unreadable(f"Cannot read {location}: {error.strerror}.") from None
