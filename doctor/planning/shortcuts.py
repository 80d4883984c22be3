"""Ready-made engines that setup may not take by itself: another release's, and Vulkan's."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from packaging.version import Version

from .. import recipes, shells
from ..facts import ENGINE, Backend, Machine
from ..findings import Finding, Fix, finding
from ..versions import major_minor
from .backends import fallback_backend, is_vendors_own
from .plan import Context, Plan, Release, SetupRequest
from .plan_order import is_ready_made
from .planner import make_plan
from .ready_made import ready_made_engines, takes_ready_made
from .release import is_allowed, known_releases, newest_known, upgrade_floor

# An earlier release may not load the user's model, so a step back counts as this many steps forward.
_STEP_BACK = 3


@dataclass(frozen=True, kw_only=True)
class Shortcut:
    """A way to a ready-made engine, which the user has to choose."""

    options: tuple[str, ...]  # what to add to the command that was run
    offer: str
    cost: str
    command: str
    engine_version: str | None = None
    backend: Backend | None = None

    @property
    def sentence(self) -> str:
        return f"{self.offer}, though {self.cost}."

    def applied_to(self, request: SetupRequest) -> SetupRequest:
        return _changed(request, self.engine_version, self.backend)


def _changed(request: SetupRequest, version: str | None, backend: Backend | None) -> SetupRequest:
    request = replace(request, backend=backend or request.backend, offline=False)
    if version:
        return replace(request, engine_version=version, upgrade=False)
    return request


def setup_command(request: SetupRequest, machine: Machine) -> str:
    """The command that makes the request of this machine's target."""
    target, words = machine.target, ["llama-doctor", "setup"]
    if target and (target.exists or target.origin == "--python"):
        words += ["--python", target.python]
    return shells.command([*words, *request.words()], machine.system.shell)


def _shortcut(
    context: Context, version: str | None, backend: Backend | None, offer: str, cost: str
) -> Shortcut:
    return Shortcut(
        options=tuple(SetupRequest(engine_version=version, backend=backend).words()),
        offer=offer,
        cost=cost,
        command=setup_command(_changed(context.request, version, backend), context.machine),
        engine_version=version,
        backend=backend,
    )


def with_shortcuts(problem: Finding, shortcuts: list[Shortcut]) -> list[Finding]:
    """The finding with the first shortcut as its fix. The others, and its own fix, follow as notes."""
    if not shortcuts:
        return [problem]
    best, *others = shortcuts
    findings = [replace(problem, fix=Fix(best.sentence, (best.command,)))]
    for other in others:
        message = f"There is another way: {' '.join(other.options)}."
        findings.append(finding("other-way", message, remedy=other.sentence, commands=[other.command]))
    if problem.fix:
        message = f"You can instead keep this release and backend. {problem.message}"
        findings.append(replace(finding("other-way", message), fix=problem.fix))
    return findings


def with_ways_around(plan: Plan, shortcuts: list[Shortcut]) -> Plan:
    """The plan, with the shortcuts in the fix for why its best backend is out of reach."""
    findings = []
    for found in plan.findings:
        if found == plan.build.problem or found.code == "vulkan-fallback":
            findings += with_shortcuts(found, shortcuts)
        else:
            findings.append(found)
    return replace(plan, findings=tuple(findings))


def _applies(context: Context, plan: Plan) -> bool:
    request = context.request
    return takes_ready_made(request) and not (request.names_engine or plan.proof_obstacle)


def way_out(context: Context, plan: Plan, planned: Collection[str] = ()) -> Shortcut | None:
    """The nearest other release with a ready-made engine for this machine.

    `planned` are the releases that setup tries by itself.
    """
    if not _applies(context, plan):
        return None
    wanted, planned = plan.preferred_backend, {context.version, *planned}
    if version := _nearest_release(context, plan, wanted, planned):
        return _to_release(context, version, wanted, name_backend=False)
    if context.request.backend or not _may_fall_back(wanted, context) or _fallback_plan(context, plan):
        return None
    if version := _nearest_release(context, plan, fallback_backend(), planned):
        return _to_release(context, version, fallback_backend(), name_backend=True)
    return None


def _to_release(context: Context, version: str, backend: Backend, *, name_backend: bool) -> Shortcut:
    offer = f"Release {version} has a ready-made {recipes.backends()[backend].title} engine for this machine"
    newest = newest_known()
    if newest not in (version, context.version) and _would_pass(make_plan(_at(newest, backend, context))):
        offer += f", as has the newest, {newest}"
    cost = f"your application may need release {context.version}"
    if not context.release.fixed:
        cost = "an earlier release loads fewer models"
    if not is_allowed(version, context.allowed_releases):
        cost = f"the project asks for {context.allowed_releases}, and must then allow {ENGINE}=={version}"
    return _shortcut(context, version, backend if name_backend else None, offer, cost)


def _nearest_release(context: Context, plan: Plan, backend: Backend, planned: Collection[str]) -> str | None:
    """Releases within the project's range come first, and those of an earlier series such as 0.2 last."""
    ordered = sorted({*known_releases(context.model_releases), context.version}, key=Version)
    here, floor = ordered.index(context.version), upgrade_floor(context)

    def distance(place: int) -> tuple[bool, bool, int, bool]:
        version, is_back = ordered[place], place < here
        steps = (here - place) * _STEP_BACK if is_back else place - here
        leaves_series = is_back and major_minor(version) != major_minor(context.version)
        return not is_allowed(version, context.allowed_releases), leaves_series, steps, is_back

    for place in sorted(set(range(len(ordered))) - {here}, key=distance):
        version = ordered[place]
        if version in planned or (floor and Version(version) < Version(floor)):
            continue
        other = _at(version, backend, context)
        # A whole plan takes ten times as long as this first look.
        if backend == plan.backend and not ready_made_engines(backend, other, plan.build):
            continue
        if _would_pass(make_plan(other)):
            return version
    return None


def other_backend(context: Context, plan: Plan) -> Shortcut | None:
    """Vulkan's engine in place of the vendor's, which is a long download or a compile."""
    if not _applies(context, plan) or not _may_fall_back(plan.backend, context):
        return None
    other = _fallback_plan(context, plan)
    if other is None:
        return None
    offer = f"The {recipes.backends()[other.backend].title} engine is ready-made"
    if size_mb := other.ready_made[0].download_mb:
        offer += f" and about {size_mb} MB"
    vendors = recipes.backends()[plan.backend]
    cost = vendors.fallback_cost or f"it is usually slower on long prompts than {vendors.title}"
    return _shortcut(context, None, other.backend, offer, cost)


def _may_fall_back(backend: Backend, context: Context) -> bool:
    runs_here = recipes.backends()[fallback_backend()].runs_on(context.machine.system.os)
    return is_vendors_own(backend) and runs_here and not context.request.cuda_arch


def _fallback_plan(context: Context, plan: Plan) -> Plan | None:
    """Vulkan's plan for the same release, if it needs no compile."""
    other = make_plan(_at(plan.release.version, fallback_backend(), context))
    return other if _would_pass(other) else None


def _would_pass(plan: Plan) -> bool:
    """A backend that is asked for is planned even without its device, which is no way to offer."""
    return is_ready_made(plan) and not plan.proof_obstacle


def _at(version: str, backend: Backend, context: Context) -> Context:
    """The context of a user who asks for this release and backend."""
    return replace(context, request=replace(context.request, backend=backend), release=Release(version, ""))
