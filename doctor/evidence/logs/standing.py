"""Each run's verdict, and which runs still hold at the log's end: the last of each model of each service."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ... import recipes
from ...findings import GpuPolicy, Verdict
from ...machine.redaction import without_credentials
from .causes import Cause, candidates_in, causes_in, folded
from .fixes import Situation
from .offload import LoggedPlacement, devices_in_use, placement_of, software_devices, why_cpu, why_partial
from .rules import ANY_PROGRAM, about, applications
from .runs import MOST_SERVICES, LoggedRun
from .scanning import Hit

# Linux comes first because a log from WSL or a container also has paths of the Windows around it.
_SYSTEMS = ("linux", "windows", "macos")


def system_of(run: LoggedRun) -> str | None:
    return run.known.system or next(filter(run.mark, _SYSTEMS), None)


def situation_of(run: LoggedRun, of_cause: Mapping[str, str]) -> Situation:
    """`of_cause` holds the values in the message that named the cause, which outrank the run's."""
    name = run.application or ANY_PROGRAM
    marks = {*run.marks, *run.settings} - {*applications(), *_SYSTEMS} | {name, system_of(run) or ""}
    if run.known.observed:
        marks.add("observed")
    if run.mark(applications()[name].verbose_mark) or (run.known.observed and applications()[name].managed):
        marks.add("verbose")
    values = {**_values(run), **of_cause}
    if capability := values.get("capability"):
        values["architecture"] = capability.replace(".", "")
    if override := recipes.hip().overrides.get(values.get("target", "")[:-1]):
        values["override"] = override
    safe = {key: without_credentials(value) for key, value in values.items()}
    return Situation(applications()[name], frozenset(marks), safe, run.known)


def _values(run: LoggedRun) -> dict[str, str]:
    values: dict[str, str] = {}
    if run.model:
        values["model_file"] = run.model
    if len(run.devices) == 1:  # with several, the log does not say which one a message is about
        (device,) = run.devices.values()
        values |= {key: device.fields[key] for key in ("capability", "target") if key in device.fields}
    if "offloaded" in run.latest:
        counts = run.latest["offloaded"].fields
        values |= {"layers": counts["count"], "all_layers": counts["total"]}
    return values | run.values


# A model whose place is not shown may be on the CPU, so it ranks below those that --require-gpu passes.
WORST_FIRST: tuple[Verdict, ...] = ("failed", "cpu", "unknown", "partial", "gpu")


@dataclass(frozen=True)
class Judgement:
    run: LoggedRun
    verdict: Verdict
    placement: LoggedPlacement
    causes: list[Cause]
    harmless: list[Cause]  # reported, but the run got past them

    @property
    def explained(self) -> bool:
        """Whether a cause accounts for the verdict. A warning beside a crash does not."""
        if self.verdict == "failed":
            stopped_by = candidates_in(self.run, "fatal")
            if stopped_by and stopped_by.independent:
                return any(cause.effect == "fatal" for cause in self.causes)
            return any(cause.effect != "warning" for cause in self.causes)
        if self.verdict == "cpu":
            return any(cause.effect != "warning" or about(cause.code).hides_gpu for cause in self.causes)
        return self.verdict != "unknown" or bool(self.causes)


def judge(run: LoggedRun, earlier: Judgement | None, policy: GpuPolicy) -> Judgement:
    causes = causes_in(run)
    harmless = [cause for cause in causes if _another_device_was_found(cause, run)]
    causes = [cause for cause in causes if cause not in harmless]
    gpu_lost = any(cause.effect == "fallback" and about(cause.code).hides_gpu for cause in causes)
    placement = placement_of(run, gpu_lost=gpu_lost)
    verdict = placement.verdict
    if run.failed or (verdict == "unknown" and last_errors(run, placement)):
        verdict = "failed"
    if placement.verdict in ("gpu", "partial"):
        overcome = [cause for cause in causes if cause.effect != "fatal" and about(cause.code).hides_gpu]
        overcome = [cause for cause in overcome if not run.failed or cause.line < _last_line(placement)]
        causes, harmless = [cause for cause in causes if cause not in overcome], harmless + overcome
    if software := _software_device(run):
        if policy.allow_software:
            harmless.append(software)
        elif verdict == "failed":
            causes.append(software)
        else:
            verdict, causes = "cpu", [software, *causes]
    if verdict in ("gpu", "partial") and (idle := _idle_card(run)):
        causes.append(idle)
    judgement = Judgement(run, verdict, placement, causes, harmless)
    if verdict == "partial":
        return replace(judgement, causes=folded([why_partial(run, placement), *causes]))
    if verdict in ("cpu", "failed") and not any(cause.effect != "warning" for cause in causes):
        return replace(judgement, causes=_with_unnamed_cause(judgement, earlier))
    return judgement


def _another_device_was_found(cause: Cause, run: LoggedRun) -> bool:
    """Programs try several drivers and libraries in turn, and complain about each that fails."""
    last_device = max((hit.number for hit in run.devices.values()), default=0)
    return cause.effect == "fallback" and not cause.despite_devices and cause.line < last_device


def last_errors(run: LoggedRun, placement: LoggedPlacement) -> list[Hit]:
    """The lines marked as errors after which the log shows no progress."""
    progress = (*run.devices.values(), run.latest.get("progress"))
    reached = max([_last_line(placement), *(hit.number for hit in progress if hit)])
    return [hit for hit in run.trouble["error"] if hit.number > reached]


def _last_line(placement: LoggedPlacement) -> int:
    return max((hit.number for hit in placement.hits if hit), default=0)


def _software_device(run: LoggedRun) -> Cause | None:
    if not (devices := software_devices(run)):
        return None
    message = f"{next(iter(devices))} is software running on the CPU, not a GPU."
    return Cause("vulkan-software-device", message, "fallback", tuple(devices.values()))


def _idle_card(run: LoggedRun) -> Cause | None:
    used = devices_in_use(run)
    cards = [name for name in run.devices if run.shares_memory.get(name) is False]
    idle = [name for name in cards if not recipes.graphics().is_software(name)]
    if not idle or not all(map(run.shares_memory.get, used)):
        return None
    message = f"The layers are on {next(iter(used))}, which is integrated, and the {idle[0]} is idle."
    return Cause("gpu-idle", message, "warning", (*used.values(), run.devices[idle[0]]))


def _with_unnamed_cause(now: Judgement, earlier: Judgement | None) -> list[Cause]:
    """The run's own messages name nothing, so the cause is in an earlier run or in its facts."""
    before = earlier.causes if earlier and not now.run.follows_install else []
    if now.verdict == "failed":  # a retry, or a supervisor's account of the same failure
        inherited = [cause for cause in before if cause.effect == "fatal" and not now.run.placed]
        return folded([*inherited, *now.causes])
    inherited = [cause for cause in before if about(cause.code).hides_gpu and not now.run.devices]
    inferred = why_cpu(now.run, now.placement)
    distinct = {cause.code: cause for cause in (*inherited, *filter(None, [inferred]), *now.causes)}
    return folded(list(distinct.values()))


_MOST_MODELS = 32  # of one service; beyond either limit, the best are forgotten


@dataclass(kw_only=True)
class Service:
    """The history of one container or program. A log with no prefixes is one service."""

    standing: list[Judgement] = field(default_factory=list)  # oldest first
    past: dict[str, Cause] = field(default_factory=dict)  # of the runs that were replaced, by code
    runs: int = 0
    is_engine: bool = False  # and not a database or a web page beside one

    def add(self, run: LoggedRun, policy: GpuPolicy) -> None:
        # The last run of a process is known only when the log ends, so it can come after newer ones.
        before = [old for old in self.standing if old.run.order < run.order]
        after = self.standing[len(before) :]
        previous = before[-1] if before else None
        new = judge(run, previous, policy)
        self.is_engine = self.is_engine or _is_of_an_engine(new)
        if self.standing and not _decides(new):
            return
        self.runs += 1
        replaced = [old for old in before if _replaces(new, old, is_latest=old is previous)]
        if any(_replaces(newer, new, is_latest=False) for newer in after):
            replaced.append(new)
        self.past |= {cause.code: cause for old in replaced for cause in old.causes}
        gone = set(map(id, replaced))
        self.standing = [each for each in (*before, new, *after) if id(each) not in gone]
        if len(self.standing) > _MOST_MODELS:
            best = max(self.standing, key=_rank)
            self.standing = [each for each in self.standing if each is not best]

    @property
    def counting(self) -> list[Judgement]:
        """The judgements that count for the log's verdict. A run that has not reached a model does not."""
        if not self.is_engine:
            return []
        return [each for each in self.standing if each.verdict != "unknown" or _is_in_doubt(each)]


@dataclass(frozen=True)
class Standing:
    """What holds at the end of a log."""

    judgements: list[Judgement]  # worst first, and never empty
    services: dict[str, Service]  # those that the judgements are of


def standing_of(runs: Iterable[LoggedRun], policy: GpuPolicy) -> Standing:
    services: dict[str, Service] = {}
    for run in runs:
        services.setdefault(run.service, Service()).add(run, policy)
        if len(services) > 2 * MOST_SERVICES:
            services = dict(sorted(services.items(), key=lambda item: _weight(item[1]))[:MOST_SERVICES])
    judgements = sorted((each for service in services.values() for each in service.counting), key=_rank)
    if not judgements:
        judgements = [min(min(services.values(), key=_weight).standing, key=_rank)]
    return Standing(judgements, {each.run.service: services[each.run.service] for each in judgements})


def _rank(judgement: Judgement) -> tuple[int, int]:
    """Sorts the worst verdict first, and the later run first where the verdicts are the same."""
    return WORST_FIRST.index(judgement.verdict), -judgement.run.order


def _weight(service: Service) -> tuple[bool, bool, tuple[int, int]]:
    return not service.counting, not service.is_engine, min(map(_rank, service.standing))


def _is_of_an_engine(judgement: Judgement) -> bool:
    run = judgement.run
    signs = (run.loads, run.placed, run.devices, judgement.causes, run.mark("model-refused"))
    return any(signs) or judgement.verdict == "cpu" or bool(run.mark("gpu-backend") or run.application)


def _is_in_doubt(judgement: Judgement) -> bool:
    return judgement.run.loads or judgement.run.placed or bool(judgement.causes)


def _decides(judgement: Judgement) -> bool:
    """A run that is cut off before it shows anything does not overrule the one before it."""
    run = judgement.run
    shows = judgement.causes or run.placed or run.ready or run.mark("installed")
    return judgement.verdict != "unknown" or bool(shows)


def _replaces(newer: Judgement, older: Judgement, *, is_latest: bool) -> bool:
    new, old = newer.run, older.run
    if not _decides(older):
        return True
    if new.process is not old.process:
        if old.process.last_heard > new.order:  # the two ran side by side
            return False
        if old.process.exited:
            return True
    if new.follows_install or new.mark("only-model") or not old.model:
        return True
    if not new.model:  # an excerpt that lacks the opening lines of a load
        return is_latest and new.placed
    return _is_same_file(new.model_parts, old.model_parts)


def _is_same_file(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Compares two paths by their last parts, since one of them may be relative."""
    shared = min(len(one), len(other))
    return one[-shared:] == other[-shared:]
