"""The facts of each run in a log. A run is one installation or one attempt to load a model."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import msgspec

from ... import recipes
from .known import KnownRun
from .rules import UNDECIDED, Fact, Signature, applications
from .scanning import Hit

# Whatever the log's size, a run keeps no more than this of each kind of fact.
_MOST = 32
MOST_SERVICES = 128
_MOST_PROCESSES = 16  # of one service, that are followed at once
_UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_Value = TypeVar("_Value")


@dataclass
class Buffers:
    """Memory of one kind, by the name of the buffer that holds it."""

    sizes: dict[str, int] = field(default_factory=dict)
    hits: dict[str, Hit] = field(default_factory=dict)

    def add(self, name: str, size: int, hit: Hit) -> None:
        if size and (name in self.sizes or len(self.sizes) < _MOST):  # a fitting trial allocates 0 bytes
            self.sizes[name] = self.sizes.get(name, 0) + size
            self.hits.setdefault(name, hit)

    @property
    def on_host(self) -> int:
        return sum(size for name, size in self.sizes.items() if is_host(name))

    @property
    def on_device(self) -> int:
        return sum(self.sizes.values()) - self.on_host


def is_host(buffer: str) -> bool:
    rules, name = recipes.proof(), buffer.upper()
    return name.startswith(tuple(map(str.upper, rules.host_buffer_prefixes))) or name.endswith(
        tuple(map(str.upper, rules.host_buffer_suffixes))
    )


@dataclass(kw_only=True)
class Process:
    """What the runs of one process share."""

    last_heard: int = 0  # counted as LoggedRun.order is
    exited: bool = False


@dataclass(kw_only=True)
class LoggedRun:
    known: KnownRun
    first_line: int = 1
    order: int = 0  # counts the log's messages, since a whole log can be one line
    service: str = ""
    process: Process = field(default_factory=Process)
    loads: bool = False  # it began to load a model
    model: str = ""  # that model's path, if the log gives it
    model_parts: tuple[str, ...] = ()
    ready: bool = False  # and said that it had finished
    follows_install: bool = False  # so the problems of earlier runs may have been fixed
    devices: dict[str, Hit] = field(default_factory=dict)  # by their own name, such as "NVIDIA T4"
    shares_memory: dict[str, bool] = field(default_factory=dict)  # true of integrated GPUs
    weights: Buffers = field(default_factory=Buffers)
    cache: Buffers = field(default_factory=Buffers)
    compute: Buffers = field(default_factory=Buffers)
    layers: Buffers = field(default_factory=Buffers)  # counted in layers, not bytes
    # The last of each kind of fact that holds one number, or none.
    latest: dict[str, Hit] = field(default_factory=dict)
    marks: dict[str, Hit] = field(default_factory=dict)
    settings: dict[str, Hit] = field(default_factory=dict)  # marks that hold for the rest of the log
    values: dict[str, str] = field(default_factory=dict)  # numbers and names for a fix to quote
    failures: list[Hit] = field(default_factory=list)
    # The last few lines that only sound like trouble, by kind: "error" is firmer than "complaint".
    trouble: dict[str, deque[Hit]] = field(default_factory=lambda: defaultdict(partial(deque, maxlen=3)))
    suspects: dict[Signature, dict[tuple[str, ...], Hit]] = field(default_factory=dict)
    tolerated_line: int = 0  # says that the program goes on after the error in it
    payload_line: int = 0
    in_ignored_exception: bool = False

    def mark(self, name: str) -> Hit | None:
        return self.marks.get(name) or self.settings.get(name)

    def number(self, kind: str, name: str = "count") -> int | None:
        """A number from the last fact of that kind, if the log has one."""
        if kind not in self.latest:
            return None
        value = self.latest[kind].fields.get(name)
        return None if value is None else int(value)

    def applies(self, signature: Signature) -> bool:
        return all(map(self._has, signature.needs)) and not any(map(self._has, signature.unless))

    def _has(self, mark: str) -> bool:
        return mark == self.known.application or self.mark(mark) is not None

    @property
    def application(self) -> str | None:
        """A key of applications.toml. The log can narrow the binding down to an application that uses it."""
        logged = next(filter(self.mark, applications()), None)
        known = self.known.application
        if known is None or (logged and applications()[logged].managed and applications()[known].managed):
            return logged
        return known

    @property
    def failed(self) -> bool:
        fatal = (signature for signature in self.suspects if signature.effect == "fatal")
        return bool(self.failures) or any(map(self.applies, fatal))

    @property
    def errors(self) -> list[Hit]:
        """The failures without the heading of a traceback, which says nothing."""
        return [hit for hit in self.failures if getattr(hit.rule, "name", "") != "traceback"]

    @property
    def placed(self) -> bool:
        return bool(self.weights.sizes or self.cache.sizes or self.layers.sizes or "offloaded" in self.latest)


def split_runs(hits: Iterable[Hit], known: KnownRun) -> Iterator[LoggedRun]:
    """Yields each run once it is complete, and always at least one. Processes may write at the same time."""
    services: dict[str, dict[str, LoggedRun]] = {"": {"": LoggedRun(known=known)}}  # each process's run
    speaker, runs, run = ("", ""), services[""], services[""][""]
    for order, hit in enumerate(hits, 1):
        if hit.speaker != speaker:
            speaker = service, process = hit.speaker
            runs = services[service] = _taken(services, service) or {}
            settings = next((other.settings for other in runs.values()), {})
            run = _taken(runs, process) or LoggedRun(
                known=known, first_line=hit.number, order=order, settings=settings
            )
            runs[process] = run
            run.service = service
            if len(runs) > _MOST_PROCESSES:
                yield from filter(_says_something, [runs.pop(next(iter(runs)))])
            if len(services) > MOST_SERVICES:
                yield from filter(_says_something, services.pop(next(iter(services))).values())
        if isinstance(hit.rule, Signature):
            _suspect(run, hit.rule, hit)
        else:
            if _begins_another(run, hit.rule):
                yield run
                run = runs[speaker[1]] = _following(run, hit.rule, hit.number, order)
            _record(run, hit.rule, hit)
        run.process.last_heard = order
    yield from sorted((run for runs in services.values() for run in runs.values()), key=lambda run: run.order)


def _taken(known: dict[str, _Value], name: str) -> _Value | None:
    """Removes and returns a speaker's entry. Putting it back keeps the entries in the order last heard."""
    if len(known) == 1 and "" in known:  # the lines before the first prefix are that speaker's
        return known.pop("")
    return known.pop(name, None)


def _says_something(run: LoggedRun) -> bool:
    """A whole system's journal has thousands of processes with only a stray word to judge."""
    return bool(run.loads or run.placed or run.latest or run.marks or run.suspects or run.failures)


def _following(before: LoggedRun, fact: Fact, line: int, order: int) -> LoggedRun:
    shared = before.shares_memory if len(before.shares_memory) < _MOST else {}
    run = LoggedRun(
        known=before.known,
        first_line=line,
        order=order,
        service=before.service,
        shares_memory=shared,
        settings=before.settings,
    )
    if fact.kind not in ("install", "process", "mark") and not before.process.exited:
        run.process = before.process
        run.devices, run.suspects = dict(before.devices), _doubts_about_devices(before)
    return run


def _doubts_about_devices(run: LoggedRun) -> dict[Signature, dict[tuple[str, ...], Hit]]:
    """A server looks for GPUs once, so what it said then also bears on every model that it loads later."""
    return {
        signature: hits
        for signature, hits in run.suspects.items()
        if signature.code == UNDECIDED and signature.effect == "fallback"
    }


def _suspect(run: LoggedRun, signature: Signature, hit: Hit) -> None:
    if hit.number == run.payload_line and not signature.in_response:
        return
    if signature.after_load and not run.cache.sizes and not run.weights.sizes:
        return
    if signature.effect == "fatal" and hit.number == run.tolerated_line:
        signature = msgspec.structs.replace(signature, effect="fallback")
    # One message can name a harmless thing first and the cause later, so some variants of each are kept.
    variants = run.suspects.setdefault(signature, {})
    if len(variants) < _MOST:
        variants.setdefault(tuple(hit.fields.values()), hit)


def _begins_another(run: LoggedRun, fact: Fact) -> bool:
    if fact.kind == "install" and run.mark("installed"):
        return True
    if fact.kind in ("install", "process", "load") and (run.process.exited or run.ready):
        return True
    if fact.name == "backends":  # before anything else in later releases, and in mid-load in earlier ones
        return bool(run.compute.sizes or run.cache.on_device or run.weights.on_device) or run.failed
    if fact.name == "configuring":  # installers announce a failure before they print the build's output
        return run.placed or (run.failed and any(key.code != UNDECIDED for key in run.suspects))
    if fact.kind in ("install", "process", "load") or fact.name == "installed":
        return run.placed or run.failed
    # An excerpt may lack the opening lines, and then the order of the facts has to tell.
    if fact.kind in ("offloading", "offloaded"):
        return fact.kind in run.latest or run.failed
    if fact.kind in ("weights", "layer"):
        # Releases of 2023 report Metal's weights after the host's buffers.
        return run.failed or bool(run.weights.sizes and run.cache.sizes and not fact.name)
    return False


def _record(run: LoggedRun, fact: Fact, hit: Hit) -> None:
    name = hit.fields.get("name", fact.name)
    match fact.kind:
        case "install":
            run.follows_install = True
        case "load":
            run.loads = True
            if model := hit.fields.get("model"):
                run.model = model
                run.model_parts = tuple(part for part in re.split(r"[\\/]+", model) if part != ".")
        case "ready":
            run.ready = run.loads
        case "exit" if name in ("", run.service):  # and not of some helper that it started
            run.process.exited = True
        case "device" if len(run.devices) < _MOST or name in run.devices:
            run.devices[name] = hit
            if "shared" in hit.fields:
                run.shares_memory[name] = hit.fields["shared"] == "1"
        case "requested" | "offloading" | "offloaded" | "depth" | "planned" | "no-device" | "progress":
            run.latest[fact.kind] = hit
        case "weights" | "cache" | "compute":
            size = float(hit.fields["size"].replace(",", ".")) * _UNITS[hit.fields["unit"].lower()]
            getattr(run, fact.kind).add(name, int(size), hit)
        case "layer":
            run.layers.add(name, 1, hit)
        case "ignored":
            run.in_ignored_exception = True
        case "failure" if run.in_ignored_exception and name in ("traceback", "exception"):
            run.in_ignored_exception = name == "traceback"
        case "interrupted":
            run.failures = run.errors
        case "tolerated":
            run.tolerated_line = hit.lines[-1][0]  # the error follows these words, also if they were wrapped
        case "failure" if len(run.failures) < _MOST and hit.number != run.payload_line:
            run.failures.append(hit)
        case "recovered":
            run.failures.clear()
            run.trouble.clear()
            run.suspects = {key: hits for key, hits in run.suspects.items() if key.effect != "fatal"}
        case "payload":
            run.payload_line = hit.number
        case "finished":  # no process outlives an illegal instruction, so those words were only text
            for signature in [key for key in run.suspects if key.code == "cpu-instruction-unsupported"]:
                lines = {suspect.number for suspect in run.suspects.pop(signature).values()}
                run.failures = [failure for failure in run.failures if failure.number not in lines]
        case "error" | "complaint" if hit.number not in (run.payload_line, run.tolerated_line):
            if not run.in_ignored_exception:
                run.trouble[fact.kind].append(hit)
        case "value":
            run.values |= hit.fields
        case "mark":
            run.marks.setdefault(name, hit)
            run.follows_install |= name == "installed"
        case "setting":
            run.settings.setdefault(name, hit)
