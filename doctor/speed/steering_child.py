"""Runs inside an application under `run`, and gives each Llama() the settings that `run` chooses for it.

It works on Python 3.8 or later. Questions and answers are files in a folder that only the user can enter.
Whatever fails here, the application's own call is still made.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import json
import os
import sys
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Iterator

from ..diagnosis.watching.hook_child import STARTING_ENVIRONMENT, is_ours
from ..diagnosis.watching.trace_child import DEVICE_VARIABLES, replace
from ..evidence.proof.experts_child import can_place_experts, expert_overrides
from ..evidence.proof.graph_child import Ggml

FOLDER_VARIABLE, SET_VARIABLE = "LLAMA_DOCTOR_RUN", "LLAMA_DOCTOR_RUN_SET"
PATIENCE_VARIABLE = "LLAMA_DOCTOR_RUN_PATIENCE"  # the seconds to wait for an answer
# `run` renames a question to a claim as soon as it sees it. The claim stays until the model has loaded.
QUESTION, CLAIM, ANSWER = ".question", ".claim", ".answer"
TAKEN_WITHIN_S = 5
LOOK_EVERY_S = 0.005
FOLDER = STARTING_ENVIRONMENT.get(FOLDER_VARIABLE, "")
# What the model that this thread is loading has for tensor_buft_overrides.
loading = threading.local()


def importing(part: str, module: Any) -> None:
    """Lets `run` read the engine's files while the application is still importing them."""
    if not part:
        send({"kind": "import", **engine_location(module)})


def imported(part: str, module: Any) -> None:
    if part == "llama":
        steer(sys.modules[module.__name__.partition(".")[0]], module.Llama)


def steer(package: Any, llama_class: Any) -> None:
    original = llama_class.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def start(self: Any, *arguments: Any, **named: Any) -> None:
        call = None
        with suppress(Exception):  # The constructor itself says what is wrong with its arguments.
            call = Call(package, signature, arguments, named)
        if call is None or call.own.get("vocab_only"):
            original(self, *arguments, **named)
            return
        try:
            call.construct(original, self)
        finally:
            call.release_memory_claim()
        if call.is_from_load:
            return
        apply_repairs(package, self)
        if call.was_moved_to_gpu:
            with suppress(Exception):
                from .forking_child import reload_in_forks

                reload_in_forks(self, functools.partial(call.construct_on_cpu, original))

    llama_class.__init__ = start


def apply_repairs(package: Any, llama: Any) -> None:
    with suppress(Exception):
        from .repairs_child import repair

        repair(package, llama)


class NoAnswerError(Exception):
    """Its text says why `run` did not answer."""


class Call:
    """One call of Llama(), with all its arguments by name."""

    def __init__(self, package: Any, signature: Any, arguments: Any, named: dict[str, Any]) -> None:
        signature.bind(None, *arguments, **named)
        parameters = list(signature.parameters.values())[1:]
        by_position = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        self.package = package
        self.own = {by_position[index]: value for index, value in enumerate(arguments)}
        self.own.update(named)
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self.places_experts = can_place_experts(package)
        settable = {*self.defaults, "model_path"}
        if self.places_experts:
            settable.add("n_cpu_moe")
        wishes = json.loads(STARTING_ENVIRONMENT.get(SET_VARIABLE, "{}"))
        self.forced = {name: wishes[name] for name in wishes if name in settable and wishes[name] is not None}
        self.path = os.path.abspath(os.fsdecode(self.forced.get("model_path") or self.own["model_path"]))
        self.callers = calling_modules(package)
        self.is_from_load = "llama_doctor.speed.loading" in self.callers
        self.stem = ""
        self.was_moved_to_gpu = False

    def construct(self, original: Any, llama: Any) -> None:
        chosen = self.chosen()
        if chosen:
            before = dict(vars(llama))
            try:
                self.construct_with(chosen, original, llama)
                self.was_moved_to_gpu = bool(chosen.get("n_gpu_layers"))
                return
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
            # Outside the handler, whose traceback would keep the first attempt's memory.
            undo_construction(llama, before)
            self.tell_of_retry(failure)
        self.construct_with({}, original, llama)

    def construct_with(self, chosen: dict[str, Any], original: Any, llama: Any) -> None:
        changes = {**chosen, **self.forced}
        n_cpu_moe = changes.pop("n_cpu_moe", 0)
        with experts_on_host(self.package, n_cpu_moe):
            original(llama, **{**self.own, **changes})

    def construct_on_cpu(self, original: Any, llama: Any) -> None:
        say(self.path, "a forked process cannot use the GPU, so it loads the model again on the CPU.")
        # With LLAMA_SPLIT_MODE_NONE and no main GPU, src/llama.cpp drops every device.
        no_device = {"n_gpu_layers": 0, "split_mode": 0, "main_gpu": -1}
        forced = {name: value for name, value in self.forced.items() if name != "n_cpu_moe"}
        original(llama, **{**self.own, **forced, **no_device})
        apply_repairs(self.package, llama)

    def chosen(self) -> dict[str, Any]:
        try:
            self.stem = send(self.question())
            return dict(answer_to(self.stem))
        except Exception as error:
            say(self.path, f"nothing was chosen, since {reason_of(error)}.")
            return {}

    def question(self) -> dict[str, Any]:
        api = self.package.llama_cpp
        handler = self.own.get("chat_handler")
        # JamePeng's fork calls it mmproj_path, and Llama() takes it too.
        projector = getattr(handler, "clip_model_path", None) or getattr(handler, "mmproj_path", None)
        projector = projector or self.own.get("mmproj_path")
        torch = sys.modules.get("torch")
        with quiet(self.package, verbose=bool(self.own.get("verbose", True))):
            devices = engine_devices(self.package)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        return {
            "kind": "call",
            **engine_location(self.package),
            "library": api._lib._name,
            "version": getattr(self.package, "__version__", None),
            "devices": devices,
            "cores": cores,
            "path": self.path,
            "own": {name: plain(value) for name, value in self.own.items() if name in self.defaults},
            "defaults": {name: plain(value) for name, value in self.defaults.items()},
            "forced": self.forced,
            "projector": projector and os.path.abspath(projector),
            "places_experts": self.places_experts,
            "callers": self.callers,
            "is_from_load": self.is_from_load,
            "has_torch": torch is not None and "+cpu" not in str(vars(torch).get("__version__")),
        }

    def tell_of_retry(self, failure: str) -> None:
        self.release_memory_claim()
        try:
            answer_to(send({"kind": "retry", "pid": os.getpid(), "path": self.path, "failure": failure}))
        except Exception:
            say(self.path, retry_sentence(failure))

    def release_memory_claim(self) -> None:
        """Tells `run` that the device's free memory now allows for this model."""
        with suppress(OSError):
            if self.stem and is_ours(FOLDER):
                os.remove(self.stem + CLAIM)
                os.remove(self.stem + ANSWER)


def retry_sentence(failure: str) -> str:
    return f"the chosen settings failed ({failure[:300]}), so the application's own are tried."


def reason_of(error: Exception) -> str:
    if isinstance(error, NoAnswerError):
        return str(error)
    return f"llama-doctor run could not be asked ({type(error).__name__}: {error})"


def undo_construction(llama: Any, before: dict[str, Any]) -> None:
    """Frees what a failed constructor had loaded. A subclass's close() may not expect to be called yet."""
    with suppress(Exception):
        llama._stack.close()
    vars(llama).clear()
    vars(llama).update(before)


@contextmanager
def experts_on_host(package: Any, n_cpu_moe: int) -> Iterator[None]:
    """Llama() has no argument for this, so the model's default parameters carry it."""
    if n_cpu_moe:
        add_overrides_to_defaults(package.llama_cpp)
        loading.overrides = expert_overrides(Ggml(package.llama_cpp._lib), n_cpu_moe)
    try:
        yield
    finally:
        loading.overrides = None


@functools.lru_cache(maxsize=None)
def add_overrides_to_defaults(api: Any) -> None:
    original = api.llama_model_default_params

    def default_parameters() -> Any:
        parameters = original()
        if getattr(loading, "overrides", None):
            parameters.tensor_buft_overrides = ctypes.addressof(loading.overrides)
        return parameters

    api.llama_model_default_params = default_parameters


def engine_location(package: Any) -> dict[str, Any]:
    return {
        "pid": os.getpid(),
        "python": sys.executable,
        "package": os.path.dirname(os.path.abspath(package.__file__)),
        "variables": {name: os.environ[name] for name in os.environ if name.startswith(DEVICE_VARIABLES)},
    }


def engine_devices(package: Any) -> list[str] | None:
    """The names of the devices that the engine in this process has, or None if it does not say."""
    devices = Ggml(package.llama_cpp._lib).devices()
    if devices:  # Without even the CPU, it has yet to load its backends.
        return list(devices)
    # Releases before 0.3.2 list none.
    if devices is None and not getattr(package, "llama_supports_gpu_offload", lambda: True)():
        return ["CPU"]
    return None


def quiet(package: Any, *, verbose: bool) -> Any:
    """Listing the devices starts the backends, whose messages the constructor would have hidden."""
    with suppress(Exception):
        return package._utils.suppress_stdout_stderr(disable=verbose)
    return nullcontext()


def calling_modules(package: Any) -> list[str]:
    """The modules on the call stack, with a renamed binding's under the usual name."""
    names = set()
    frame: Any = sys._getframe()
    while frame:
        names.add(str(frame.f_globals.get("__name__")).replace(package.__name__, "llama_cpp"))
        frame = frame.f_back
    return sorted(names)


def plain(value: Any) -> Any:
    """The value as JSON can hold it. Of any other object, only the name of its type."""
    if hasattr(type(value), "tolist"):  # numpy's numbers and arrays
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if value is None or isinstance(value, (int, float, str)):
        return value
    return type(value).__name__


def write_message(path: str, message: dict[str, Any]) -> None:
    """The reader never sees half of it."""
    with open(f"{path}.tmp", "w", encoding="ascii") as stream:
        json.dump(message, stream)
    replace(f"{path}.tmp", path)


def read_message(path: str) -> Any:
    with open(path, encoding="ascii") as stream:
        return json.load(stream)


def require_run() -> None:
    if not is_ours(FOLDER):
        raise NoAnswerError("llama-doctor run has ended")


def send(question: dict[str, Any]) -> str:
    """Returns the path of the question's files, without their suffixes."""
    require_run()
    stem = os.path.join(FOLDER, f"{time.time_ns()}-{os.getpid()}-{os.urandom(4).hex()}")
    write_message(stem + QUESTION, question)
    return stem


def answer_to(stem: str) -> Any:
    # The pauses are counted, since the clock also runs while Ctrl-Z has stopped both processes.
    for pauses in range(int(float(STARTING_ENVIRONMENT[PATIENCE_VARIABLE]) / LOOK_EVERY_S)):
        require_run()
        with suppress(FileNotFoundError, PermissionError):  # Windows refuses a file that is being renamed.
            return read_message(stem + ANSWER)
        if pauses * LOOK_EVERY_S > TAKEN_WITHIN_S and withdraw(stem):
            break
        time.sleep(LOOK_EVERY_S)
    raise NoAnswerError("llama-doctor run does not answer")


def withdraw(stem: str) -> bool:
    """False if `run` has taken the question already."""
    with suppress(OSError):
        os.remove(stem + QUESTION)
        return True
    return False


def say(path: str, sentence: str) -> None:
    """Prints the model's line where `run` cannot. Control characters are escaped."""
    line = f"llama-doctor: {os.path.basename(path)}: {sentence}".replace("##[", "##\\x5b")
    with suppress(Exception):
        sys.stderr.write("".join(map(escaped, line)) + "\n")
        sys.stderr.flush()


def escaped(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]
