"""The plans that setup follows in turn: the release's own, those of earlier releases, and Vulkan's."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from packaging.version import Version

from .. import recipes
from ..facts import Backend
from ..findings import finding, has_error
from ..recipe_schema import ArchiveBuild
from .backends import is_vendors_own, rules_of
from .plan import Context, Plan, ReadyMade, Release
from .planner import make_plan
from .release import INSTALLED, known_releases, open_releases, upgrade_floor

# An older engine lacks the newer models, so beyond this a compile is the better choice.
MOST_RELEASES_BACK = 10
# Each try may be a download of a gigabyte.
_MOST_EARLIER_UPGRADES = 3


def ordered_plans(context: Context) -> list[Plan]:
    """The plan to follow, and then those whose engines are tried if none of its own will do."""
    first = make_plan(context)
    if not _may_change_release(context):
        plans = [first]
    elif floor := upgrade_floor(context):
        plans = _upgrades(context, first, floor)
    else:
        plans = _newest_ready_made(context, first)
    if fallback := _fallback_plan(context, plans[0]):
        plans.append(fallback)
    return plans


def is_ready_made(plan: Plan, backend: Backend | None = None) -> bool:
    """Whether the plan can go ahead with an engine that is known to be published, of `backend` if given."""
    if has_error(plan.findings) or backend not in (None, plan.backend):
        return False
    return any(not engine.expected_only for engine in plan.ready_made)


def has_archive(plan: Plan) -> bool:
    """Whether one of the plan's ready-made engines is a release archive of llama.cpp."""
    return any(map(_is_archive, plan.ready_made))


def _is_archive(engine: ReadyMade) -> bool:
    return isinstance(engine.entry, ArchiveBuild)


def _may_change_release(context: Context) -> bool:
    request = context.request
    return not (context.release.fixed or request.names_engine or request.from_source)


def _earlier_plans(context: Context) -> Iterator[Plan]:
    """A plan for each of the allowed releases just before the context's, newest first."""
    newest = context.version
    reason = f"the newest with a ready-made engine for this machine, which {newest} may lack"
    earlier = [known for known in known_releases(open_releases(context)) if Version(known) < Version(newest)]
    for version in earlier[:MOST_RELEASES_BACK]:
        yield make_plan(replace(context, release=Release(version, reason)))


def _newest_ready_made(context: Context, newest: Plan) -> list[Plan]:
    """For a user who names no release: the newest that needs no compile, and one more in reserve."""
    wanted = newest.preferred_backend
    ready = (plan for plan in chain([newest], _earlier_plans(context)) if is_ready_made(plan, wanted))
    if best := next(ready, None):
        return [best, *_reserve(best, ready)]
    can_compile = newest.backend == wanted and not newest.build.problem
    if can_compile or is_ready_made(newest):
        return [newest]
    return [next(filter(is_ready_made, _earlier_plans(context)), newest)]


def _reserve(best: Plan, earlier: Iterator[Plan]) -> list[Plan]:
    """One engine of an earlier release, for when the files of `best` are missing or fail.

    If `best` has only wheels, an archive is preferred, since another publisher's faults are other ones.
    """
    previous = next(earlier, None)
    if previous is None:
        return []
    if not has_archive(best) and (other := next(filter(has_archive, chain([previous], earlier)), None)):
        return [replace(other, ready_made=(next(filter(_is_archive, other.ready_made)),))]
    return [_with_best_engine(previous)]


def _with_best_engine(plan: Plan) -> Plan:
    best = next(engine for engine in plan.ready_made if not engine.expected_only)
    return replace(plan, ready_made=(best,))


def _upgrades(context: Context, newest: Plan, installed: str) -> list[Plan]:
    """For --upgrade: the newest release, then earlier ones, and last the one that is installed."""
    if newest.release.version == installed:
        return [newest]
    staying = make_plan(replace(context, release=Release(installed, INSTALLED)))
    # An upgrade never trades the vendor's backend for Vulkan, which is slower.
    wanted = newest.preferred_backend if staying.backend == newest.preferred_backend else newest.backend
    between = (
        _with_best_engine(plan)
        for plan in _earlier_plans(context)
        if Version(plan.release.version) > Version(installed) and is_ready_made(plan, wanted)
    )
    plans = [newest] if newest.backend == wanted else []
    return [*plans, *islice(between, _MOST_EARLIER_UPGRADES), staying]


def _fallback_plan(context: Context, plan: Plan) -> Plan | None:
    """For when the vendor's engine can be neither fetched nor compiled."""
    request = context.request
    if request.backend or request.wheel or not is_vendors_own(plan.backend) or has_error(plan.findings):
        return None
    title = recipes.backends()[plan.backend].title
    if request.libraries:
        cause = finding("build-lost-backend", f"The libraries gave no {title} engine.")
    else:
        cause = plan.build.problem or finding("build-failed", f"The {title} build gave no working engine.")
    context = replace(context, failed_backends=context.failed_backends | {plan.backend: cause})
    other = make_plan(context)
    if _may_change_release(context) and not upgrade_floor(context) and not is_ready_made(other):
        other = next(filter(is_ready_made, _earlier_plans(context)), other)
    if not rules_of(other.backend).serves_any_vendor or has_error(other.findings):
        return None
    # After one compile has failed, there is no second.
    if other.ready_made or request.libraries or plan.build.problem:
        return other
    return None
