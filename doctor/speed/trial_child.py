"""Times completions with one set of arguments, through the binding's own Llama class."""

from __future__ import annotations

import json
import math
import os
import runpy
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..evidence.proof.experts_child import llama_class
    from ..evidence.proof.session_child import StageReport, StartedEngine, is_finite, main, normalised_error
else:
    from experts_child import llama_class
    from session_child import StageReport, StartedEngine, is_finite, main, normalised_error

TEXT = (
    b"The ferry leaves the harbour at seven, unless the wind is from the north. On such days the island's "
    b"one shop stays shut, and the teacher, who lives on the mainland, gives her lessons by telephone. "
)
SHORTEST_PROMPT, LONGEST_PROMPT, MOST_GENERATED = 16, 4096, 64
COMPARED_STEPS = 4
ROUNDS, FEWEST_ROUNDS = 5, 2
LINGER_S = 30


class Stopwatch:
    def __init__(self, api: Any, llm: Any) -> None:
        self.api, self.llm = api, llm
        self.text = llm.tokenize(TEXT) or [0]

    def tokens(self, start: int, count: int) -> list[int]:
        return [self.text[index % len(self.text)] for index in range(start, start + count)]

    def logits_after(self, tokens: list[int]) -> list[float]:
        self.llm.eval(tokens)
        row = self.api.llama_get_logits_ith(self.llm.ctx, (len(tokens) - 1) % self.llm.n_batch)
        return list(row[: self.llm.n_vocab()])

    def logits(self, prompt: int, generated: int) -> list[list[float]]:
        """Those after a prompt and after single tokens. All are given, so that trials can be compared."""
        self.llm.reset()
        first = last = self.logits_after(self.tokens(0, prompt))
        for token in self.tokens(prompt, min(generated, COMPARED_STEPS)):
            last = self.logits_after([token])
        return [first, last]

    def round(self, prompt: int, generated: int, most_s: float = math.inf) -> tuple[float, float]:
        """A completion's tokens per second, up to its first token and after it. It stops after `most_s`."""
        self.llm.reset()
        context = self.tokens(0, prompt)
        sampled_at: dict[int, float] = {}  # by the number of tokens before the one that was sampled
        evaluated = context

        def is_done() -> bool:
            if len(sampled_at) < 2:
                return False
            return len(sampled_at) > generated or time.perf_counter() - sampled_at[prompt] > most_s

        def after_token(tokens: Any, _: Any) -> bool:
            nonlocal evaluated
            evaluated = tokens
            sampled_at.setdefault(max(prompt, len(tokens)), time.perf_counter())
            return is_done()

        start = time.perf_counter()
        for _ in range(generated + 2):
            self.llm.create_completion(context, max_tokens=generated + 1, stopping_criteria=after_token)
            if is_done():
                break
            # The model has ended its reply. Banning that token would add a cost that no application has.
            context = [*map(int, evaluated), self.text[-1]]
        generation_s = max(sampled_at.values()) - sampled_at[prompt]
        return prompt / (sampled_at[prompt] - start), (len(sampled_at) - 1) / generation_s


def choose_workload(stopwatch: Stopwatch, context: int, round_s: float) -> tuple[int, int]:
    """The longest prompt, and the most tokens after it, that each take about half a round."""
    prompt, longest = SHORTEST_PROMPT, min(LONGEST_PROMPT, context - MOST_GENERATED - 2)
    stopwatch.round(prompt, 1)  # the first run pages the weights in and compiles shaders
    while True:
        enough = prompt * 2 / (round_s * 0.75)  # tokens per second for a prompt of twice the length
        prompt_speed, generation_speed = stopwatch.round(prompt, 1)
        if prompt_speed < enough and prompt > SHORTEST_PROMPT:
            # Vulkan compiles other shaders for a longer prompt, so the first try can be slow only once.
            prompt_speed, generation_speed = stopwatch.round(prompt, 1)
        if prompt_speed < enough or prompt * 2 > longest:
            return prompt, max(2, min(MOST_GENERATED, int(generation_speed * round_s / 2)))
        prompt *= 2


def compared_with_the_first(logits: list[list[float]], job: dict[str, Any]) -> float | None:
    if job["workload"]:
        with open(job["reference"], encoding="utf-8") as stream:
            return normalised_error(logits, json.load(stream))
    with open(job["reference"], "w", encoding="utf-8") as stream:
        stream.write(json.dumps(logits))
    return None


def time_rounds(engine: StartedEngine, llm: Any, job: dict[str, Any], report: StageReport) -> None:
    report.reach("generate")
    stopwatch, speeds = Stopwatch(engine.api, llm), []
    workload = job["workload"] or choose_workload(stopwatch, job["kwargs"]["n_ctx"], job["round_s"])
    prompt, generated = workload
    most_s = ROUNDS * job["round_s"]
    if job["rough"]:
        speeds.append(stopwatch.round(prompt, generated, most_s))
        report.reach("generate", workload=workload, speeds=speeds)
        if prompt / speeds[0][0] > most_s:
            return
    else:
        logits = stopwatch.logits(prompt, generated)  # This is the warm-up too.
        error = compared_with_the_first(logits, job)
        report.reach("generate", workload=workload, finite=is_finite(logits), logit_error=error)
        if not is_finite(logits):  # The engine's sampler may abort on these.
            return
    deadline = time.perf_counter() + most_s
    while len(speeds) < FEWEST_ROUNDS or (len(speeds) < ROUNDS and time.perf_counter() < deadline):
        speeds.append(stopwatch.round(prompt, generated, most_s))
        report.reach("generate", speeds=speeds)


def repaired(package: Any, llm: Any) -> list[str]:
    """Applies the repairs that load() and run do, and returns their names."""
    try:
        repairs = runpy.run_path(os.path.join(os.path.dirname(__file__), "repairs_child.py"))
    except ImportError:  # They need numpy, as does every release that they are tested on.
        return []
    return list(repairs["repair"](package, llm))


def run_trial(engine: StartedEngine, job: dict[str, Any], report: StageReport) -> None:
    llm = llama_class(engine.api, engine.ggml, job["n_cpu_moe"])(job["model"], **job["kwargs"])
    if not job["plain"]:
        report.reach("load", repairs=repaired(engine.api, llm))
    time_rounds(engine, llm, job, report)
    report.reach("timed")
    # The parent stops this process once it has read its CPU time, to tell that from other work.
    time.sleep(LINGER_S)


if __name__ == "__main__":
    main(run_trial)
