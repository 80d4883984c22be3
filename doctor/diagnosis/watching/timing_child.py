"""Times prompts and generation inside a watched application. recorder_child.py installs the wrappers.

On a GPU, llama_decode returns before the work is done, and the wait lands in the next call that reads the
result. A step therefore lasts from its first llama_decode to the end of that wait. Time in Python is counted
only inside `create_completion`, which leaves out an idle application and the consumer of a stream.

The totals have a small file of their own, because each change of the record makes watch diagnose again.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import json
import os
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from time import perf_counter
from types import GeneratorType
from typing import Any

from .hook_child import is_watched
from .trace_child import Trace, replace

TIMING_SUFFIX = ".timing"
SAVE_EVERY_S = 0.5
# The recorder reads the graphs of the first steps, and the backend compiles or captures its kernels.
WARM_UP_STEPS = 4
# After a longer pause, the device may have been idle for an unknown part of it.
LONGEST_PAUSE_S = 0.25
COUNTERS = (
    "first_prompt_tokens",
    "first_prompt_s",
    "prompt_tokens",
    "prompt_s",
    "generated_tokens",
    "engine_s",
    "python_s",
    "positions",
)


class ContextStopwatch:
    """Adds one context's steps to its model's totals, which throughput.py reads as a `Timing`."""

    def __init__(self, totals: dict[str, Any]) -> None:
        self.totals = totals
        self.steps = self.single_steps = self.decoded = 0
        # The step whose result nobody has read yet.
        self.tokens = self.position = 0
        self.began = self.returned = self.engine_s = 0.0
        self.ended = float("-inf")  # of the step before it
        # The completion in progress.
        self.python_since: float | None = None  # None while the application has control
        self.python_s = 0.0
        self.is_continuing = self.drafts = False

    def begin_completion(self, *, drafts: bool) -> None:
        self.is_continuing, self.drafts = False, drafts

    def enter(self) -> None:
        self.python_since = perf_counter()

    def leave(self) -> None:
        if self.python_since is not None:
            self.python_s += perf_counter() - self.python_since
        self.python_since = None

    def queued(self, batch: Any, start: float, end: float) -> None:
        """Notes a llama_decode. A long prompt is several of them, with no reading in between."""
        self.bridge(start)
        if not self.tokens:
            self.began, self.engine_s = start, 0.0
            if self.python_since is not None:
                self.python_s += start - self.python_since
            # llama_batch_get_one leaves the positions to the engine.
            self.position = batch.pos[0] if batch.pos else self.decoded
        self.tokens += batch.n_tokens
        self.decoded += batch.n_tokens
        self.engine_s += end - start
        self.returned = end

    def bridge(self, now: float) -> None:
        """Counts the time since llama_decode returned, in which the device worked, or else drops the step."""
        pause_s = now - self.returned
        if pause_s > LONGEST_PAUSE_S:
            self.tokens = 0
        elif self.steps:  # In the first step the recorder reads the graph here.
            self.engine_s += pause_s

    def finished(self, start: float, end: float) -> None:
        """Notes the wait for the result, which ends the step."""
        self.bridge(start)
        self.engine_s += end - start
        if not self.is_continuing:
            self.python_s = 0.0
        # With a draft model, a step after the prompt gives an unknown number of tokens.
        if self.tokens and not (self.drafts and self.is_continuing):
            self.add_step()
        if self.began - self.ended > LONGEST_PAUSE_S:
            self.totals["busy_since"] = time.time() - (end - self.began)
        self.totals["busy_until"] = time.time()
        self.steps += 1
        self.tokens, self.python_s, self.ended = 0, 0.0, end
        self.is_continuing = self.python_since is not None

    def add_step(self) -> None:
        totals = self.totals
        if self.tokens > 1:
            kind = "prompt" if self.steps else "first_prompt"
            totals[f"{kind}_tokens"] += self.tokens
            totals[f"{kind}_s"] += self.engine_s + self.python_s
            return
        self.single_steps += 1
        if self.single_steps > WARM_UP_STEPS:
            totals["generated_tokens"] += 1
            totals["engine_s"] += self.engine_s
            totals["python_s"] += self.python_s
            totals["positions"] += self.position


class Timer:
    """The stopwatches of one process. As in the recorder, all but the wrapped call may fail in silence."""

    def __init__(self, trace: Trace, address_of: Callable[[Any], int]) -> None:
        self.trace, self.address_of = trace, address_of
        self.stopwatches: dict[int, ContextStopwatch] = {}
        self.synchronizers: dict[int, Any] = {}
        self.totals: dict[int, dict[str, Any]] = {}  # by the model's number
        self.count = 0
        self.saved_at = float("-inf")
        self.has_news = False
        atexit.register(self.save)

    def wrappers(self) -> dict[Callable[..., Any], tuple[str, ...]]:
        """Each wrapper, with the binding's functions that it goes around."""
        return {
            self.compute: ("llama_decode", "llama_encode"),
            self.read: ("llama_get_logits", "llama_get_embeddings", "llama_synchronize"),
            self.read_one: ("llama_get_logits_ith", "llama_get_embeddings_ith", "llama_get_embeddings_seq"),
            self.sample: ("llama_sampler_sample",),
        }

    def follow(self, context: Any, model: dict[str, Any], api: Any) -> None:
        """Starts timing a new context of the model."""
        self.count += 1
        number = model.setdefault("number", self.count)
        totals = self.totals.setdefault(number, {"number": number, **dict.fromkeys(COUNTERS, 0)})
        # The record keeps only its latest freed models.
        recorded = {each.get("number") for each in self.trace.facts["models"]}
        self.totals = {number: kept for number, kept in self.totals.items() if number in recorded}
        address = self.address_of(context)
        self.stopwatches[address] = ContextStopwatch(totals)
        # Releases that lack this function compute synchronously. `function` is the one inside our wrapper.
        self.synchronizers[address] = getattr(getattr(api, "llama_synchronize", None), "function", None)

    def compute(self, function: Any, context: Any, batch: Any) -> Any:
        start = perf_counter()
        status = function(context, batch)
        end = perf_counter()
        with suppress(Exception):
            stopwatch = self.stopwatches[self.address_of(context)]
            if status == 0:
                stopwatch.queued(batch, start, end)
            else:
                stopwatch.tokens = 0
        return status

    def read(self, function: Any, context: Any) -> Any:
        self.wait_for(context)
        return function(context)

    def read_one(self, function: Any, context: Any, index: Any) -> Any:
        self.wait_for(context)
        return function(context, index)

    def sample(self, function: Any, sampler: Any, context: Any, index: Any) -> Any:
        self.wait_for(context)
        return function(sampler, context, index)

    def wait_for(self, context: Any) -> None:
        """Waits as the reading call is about to, so that the device's time is told from the sampler's."""
        with suppress(Exception):
            address = self.address_of(context)
            stopwatch = self.stopwatches[address]
            if not stopwatch.tokens:
                return
            start = perf_counter()
            if synchronize := self.synchronizers[address]:
                synchronize(context)
            end = perf_counter()
            stopwatch.finished(start, end)
            self.has_news = True
            if end - self.saved_at > SAVE_EVERY_S:
                self.save()
            if stopwatch.python_since is not None:
                stopwatch.enter()

    def save(self) -> None:
        with suppress(Exception):
            if not self.has_news or self.trace.pid != os.getpid():
                return
            self.saved_at, self.has_news = perf_counter(), False
            if not is_watched():
                return
            draft = f"{self.trace.stem}.{_thread.get_ident()}.tmp"
            with open(draft, "w", encoding="utf-8") as stream:
                stream.write(json.dumps(list(self.totals.values())))
            replace(draft, self.trace.stem + TIMING_SUFFIX)

    def time_completions(self, llama_class: Any) -> None:
        """Wraps `create_completion`, which calling the model and chat completions go through too."""
        original = getattr(llama_class, "create_completion", None)
        if original is None:
            return

        @functools.wraps(original)
        def create_completion(llama: Any, *arguments: Any, **named: Any) -> Any:
            stopwatch = None
            with suppress(Exception):
                stopwatch = self.stopwatches[self.address_of(llama.ctx)]
                stopwatch.begin_completion(drafts=getattr(llama, "draft_model", None) is not None)
            if stopwatch is None:
                return original(llama, *arguments, **named)
            stopwatch.enter()
            try:
                result = original(llama, *arguments, **named)
            except Exception as error:
                self.trace.note_raised(error)
                raise
            finally:
                stopwatch.leave()
                self.save()
            if isinstance(result, GeneratorType):
                return self.timed_stream(result, stopwatch)
            return result

        llama_class.create_completion = create_completion

    def timed_stream(self, chunks: Generator[Any, None, None], stopwatch: ContextStopwatch) -> Any:
        try:
            while True:
                stopwatch.enter()
                try:
                    chunk = next(chunks)
                except StopIteration:
                    return
                except Exception as error:
                    self.trace.note_raised(error)
                    raise
                finally:
                    stopwatch.leave()
                yield chunk
        finally:
            chunks.close()
            self.save()
