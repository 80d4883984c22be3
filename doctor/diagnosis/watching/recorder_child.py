"""Wraps the binding's functions inside a watched application. See hook_child.py.

A wrapper calls its function exactly once and returns its result. All else that it does may fail in silence.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...evidence.proof.graph_child import Ggml, Observer
from .hook_child import RECORD_FOLDER
from .timing_child import Timer
from .trace_child import Trace, described

OBSERVED_STEPS = 2
# An application that only embeds or ranks never takes a single-token step.
OBSERVED_COMPUTATIONS = 32
INVALID_BATCH = -1  # the caller's mistake; lower statuses are the engine's failures
MOST_NODES = 1 << 16
MOST_FREED_MODELS = 32
MOST_FRAMES = 16
OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
CONTEXT_SETTINGS = ("n_ctx", "n_batch", "n_ubatch", "n_threads", "n_threads_batch")
# struct llama_context, which is far larger than this, starts with its copy of the parameters.
CONTEXT_WORDS_SEARCHED = 48

trace = Trace(RECORD_FOLDER)
facts, save = trace.facts, trace.save
# The engine holds pointers to these.
kept: list[Any] = []


def died_of(error: BaseException) -> None:
    save(uncaught=described(error))


def ended() -> None:
    """Saves the time of the end, which tells a restarted process from one that ran beside another."""
    if trace.pid == os.getpid():
        save()


def importing(module: Any) -> None:
    """Writes the first record, since loading the library may kill the process."""
    if "library" not in facts:
        save(package=os.path.dirname(getattr(module, "__file__", None) or ""), error=None)


def import_failed(module: Any, error: Exception) -> None:
    # Applications try several copies in turn, and go on with the one that loads.
    if "library" not in facts:
        path = getattr(module, "__file__", None)
        save(
            error=f"{type(error).__name__}: {error}",
            traceback=described(error)["traceback"],
            package=path and os.path.dirname(path),
            dependency=failed_dependency(error),
        )


def failed_dependency(error: Exception) -> str | None:
    """The other package that the binding was importing, if the error is that one's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"]
    if isinstance(error, ModuleNotFoundError):
        names.append(error.name)
    return next((name.partition(".")[0] for name in names if name and not name.startswith("llama_cpp")), None)


def imported(part: str, module: Any) -> None:
    if part == "llama_cpp":
        Binding(module)
        save(library=module._lib._name, package=os.path.dirname(module.__file__), error=None)
    elif part == "llama":
        watch_arguments(module.Llama)
        timer.time_completions(module.Llama)
        for name in ("create_chat_completion", "embed"):
            watch_errors(module.Llama, name)
    elif facts.get("package") == os.path.dirname(module.__file__):
        save(version=module.__version__)


def watch_arguments(llama: Any) -> None:
    original = llama.__init__
    known = inspect.signature(original).parameters

    @functools.wraps(original)
    def start(self: Any, *arguments: Any, **named: Any) -> None:
        with suppress(Exception):
            plain = {name: value for name, value in named.items() if isinstance(value, (int, float))}
            # A framework hands on None for an argument of its own that the user never gave.
            ignored = [name for name, value in named.items() if name not in known and value is not None]
            save(arguments=plain, ignored=ignored)
        try:
            original(self, *arguments, **named)
        except Exception as error:
            with suppress(Exception):
                save(error=f"{type(error).__name__}: {error}", traceback=described(error)["traceback"])
            raise
        finally:
            facts.update(arguments={}, ignored=[])

    llama.__init__ = start


def watch_errors(llama: Any, name: str) -> None:
    """Notes what a method raises, since a server or a user interface catches it and goes on."""
    original = getattr(llama, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def method(*arguments: Any, **named: Any) -> Any:
        try:
            return original(*arguments, **named)
        except Exception as error:
            trace.note_raised(error)
            raise

    setattr(llama, name, method)


class Wrapped:
    """A ctypes function with its argtypes and restype, whose calls go through `around`."""

    def __init__(self, function: Any, around: Callable[..., Any]) -> None:
        count = len(inspect.signature(around).parameters) - 1
        # _as_parameter_ is what ctypes takes when the function itself is handed to C code.
        vars(self).update(function=function, around=around, count=count, _as_parameter_=function)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named or arguments.__len__() != self.count:  # a fork's; builtins may be gone at shutdown
            return self.function(*arguments, **named)
        return self.around(self.function, *arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "function"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.function, name, value)


def address_of(handle: Any) -> int:
    """0 for no handle, or for one of a kind that is not known."""
    with suppress(Exception):
        return int(getattr(handle, "value", handle) or 0)
    return 0


timer = Timer(trace, address_of)


class ObservedContext:
    """One context. Its callback only keeps addresses: in Python code, a Ctrl-C would be swallowed."""

    def __init__(self, model: dict[str, Any], ggml: Ggml) -> None:
        self.model, self.observer = model, Observer(ggml)
        self.steps = self.computations = 0
        self.observing = False
        self.nodes: deque[int] = deque(maxlen=MOST_NODES)
        self.callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(self.nodes.append)
        self.marker = 0

    def attach(self, parameters: Any, callback_type: Any) -> Any:
        """A copy of the context's parameters that has the callback."""
        parameters = type(parameters).from_buffer_copy(parameters)
        parameters.cb_eval = ctypes.cast(self.callback, callback_type)
        if hasattr(parameters, "cb_eval_user_data"):
            parameters.cb_eval_user_data = self.marker = id(self)
        self.observing = True
        return parameters

    def detach(self, context: int) -> None:
        """Takes the callback away, from the engine's next graph on. It costs a call for every node.

        The API cannot do that, so this clears the context's own copy. It writes only where it finds
        the two pointers that `attach` gave, side by side; no layout is assumed.
        """
        self.observing = False
        if not self.marker:
            return
        ours = (ctypes.cast(self.callback, ctypes.c_void_p).value, self.marker)
        words = (ctypes.c_size_t * CONTEXT_WORDS_SEARCHED).from_address(context)
        for index in range(CONTEXT_WORDS_SEARCHED - 1):
            if (words[index], words[index + 1]) == ours:
                words[index] = words[index + 1] = 0
                return

    def computed(self, context: int, tokens: int) -> None:
        self.computations += 1
        self.model["computed"] = True
        with suppress(Exception):
            self.read_graph(tokens)
        save()
        if self.steps >= OBSERVED_STEPS or self.computations >= OBSERVED_COMPUTATIONS:
            self.detach(context)

    def read_graph(self, tokens: int) -> None:
        """Records the last graph's products. Those of a batch stand only until a single-token step comes."""
        effective = self.model["effective"]
        if tokens > 1 and (self.observer.products or not self.nodes_are_alive(tokens)):
            return
        if tokens == 1 and not self.steps:
            self.observer.products.clear()
        self.steps += tokens == 1
        for node in dict.fromkeys(self.nodes):
            self.observer.note(node)
        if self.nodes:
            self.model["products"] = self.observer.rows()
            effective["flash_attn"] = self.observer.flash_attention

    def nodes_are_alive(self, tokens: int) -> bool:
        """Whether each address is a node of the last graph. A batch that was split had earlier ones too."""
        if self.model["sequences"] == 1 and tokens <= self.model["effective"].get("n_ubatch", 32):
            return True
        # The graphs of an embedding are built in the same memory (process_ubatch in llama-context.cpp).
        # If every address came equally often, they all had the same nodes.
        return self.model["embeds"] and len(set(Counter(self.nodes).values())) == 1


def calling_frames() -> list[dict[str, Any]]:
    """The innermost frames, without llama-doctor's own, and without a module's calls to itself."""
    frames: list[dict[str, Any]] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        file, names = frame.f_code.co_filename, frame.f_globals
        if not file.startswith("<"):
            file = os.path.abspath(file)
        # Under -m, only the spec has the module's real name.
        module = str(getattr(names.get("__spec__"), "name", None) or names.get("__name__", ""))
        if not file.startswith(OWN_FOLDER) and not (frames and frames[-1]["file"] == file):
            frames.append({"module": module, "file": file, "line": line or 0})
    return frames[:MOST_FRAMES]


def servers_config_file() -> str | None:
    """The file that the binding's server takes its models from, if this process is that server."""
    if "llama_cpp.server" not in sys.modules:
        return None
    named = None
    for word, following in zip(sys.argv, [*sys.argv[1:], ""]):
        flag, _, value = word.partition("=")
        if flag.startswith("--co") and "--config_file".startswith(flag):  # argparse takes abbreviations
            named = value or following
    named = os.environ.get("CONFIG_FILE", named)
    return os.path.abspath(named) if named else None


def begin_model(path: Any, parameters: Any) -> dict[str, Any]:
    """Adds a model to the record before it is loaded, which may kill the process."""
    layers = parameters.n_gpu_layers
    if layers == 0x7FFFFFFF:  # Llama() turns -1 into this
        layers = -1
    model = {
        "path": os.path.abspath(os.fsdecode(path)),
        "requested": {"n_gpu_layers": layers, **facts.get("arguments", {})},
        "effective": {},
        "gpu_layers": layers,
        "ignored": facts.get("ignored", []),
        "log_start": trace.log_size,
    }
    with suppress(Exception):
        model.update(stack=calling_frames(), config_file=servers_config_file())
    models = facts["models"]
    if models:
        models[-1].setdefault("log_end", trace.log_size)
    freed = [index for index, earlier in enumerate(models) if earlier.get("freed")]
    if len(freed) >= MOST_FREED_MODELS:
        del models[freed[0]]
    models.append(model)
    save(error=None)
    return model


def replace_freed_copies(model: dict[str, Any]) -> None:
    """An application that loads a file again, with other settings, no longer runs the earlier copy."""
    for earlier in facts["models"]:
        if earlier is model:
            return
        if earlier.get("freed") and earlier["path"] == model["path"] and model["loaded"]:
            earlier["replaced"] = True


class Binding:
    def __init__(self, api: Any) -> None:
        self.api, self.ggml = api, Ggml(api._lib)
        self.models: dict[int, dict[str, Any]] = {}
        self.contexts: dict[int, ObservedContext] = {}
        self.freed_handles: list[Any] = []
        wrappers: dict[Callable[..., Any], tuple[str, ...]] = {
            **timer.wrappers(),  # first, so that the recorder's own work is not timed as the engine's
            self.set_log: ("llama_log_set",),
            self.load: ("llama_model_load_from_file", "llama_load_model_from_file"),
            self.free: ("llama_model_free", "llama_free_model"),
            self.create: ("llama_init_from_model", "llama_new_context_with_model"),
            self.compute: ("llama_decode", "llama_encode"),
        }
        for around, names in wrappers.items():
            for name in filter(lambda name: hasattr(api, name), names):
                setattr(api, name, Wrapped(getattr(api, name), around))

    def set_log(self, function: Any, callback: Any, data: Any) -> Any:
        """Puts our log before the binding's own callback, which drops every line under verbose=False."""
        if callback:
            with suppress(Exception):
                callback = self.logging_too(callback)
        return function(callback, data)

    def logging_too(self, callback: Any) -> Any:
        log_type = getattr(self.api, "llama_log_callback", None) or self.api.ggml_log_callback  # a fork's
        # The application may have declared its callback otherwise, or given only an address.
        log, theirs = trace.log, ctypes.cast(callback, log_type)

        def both(level: int, message: bytes, user_data: Any) -> None:
            log(message)
            theirs(level, message, user_data)

        ours = log_type(both)
        kept.extend((callback, ours))
        return ours

    def load(self, function: Any, path: Any, parameters: Any) -> Any:
        model = None
        with suppress(Exception):
            self.note_freed()
            if not getattr(parameters, "vocab_only", False):
                model = begin_model(path, parameters)
        if model is None:
            return function(path, parameters)
        handle = trace.call(function, path, parameters)
        with suppress(Exception):
            model.update(loaded=bool(handle), freed=not handle)
            if address := address_of(handle):
                self.models[address] = model
            replace_freed_copies(model)
            save(devices=self.ggml.devices())
        return handle

    def free(self, function: Any, handle: Any) -> Any:
        """Only notes the handle, since this also runs while Python shuts down. `note_freed` does the rest."""
        self.freed_handles.append(handle)
        return function(handle)

    def note_freed(self) -> None:
        while self.freed_handles:
            self.models.pop(address_of(self.freed_handles.pop()), {})["freed"] = True

    def create(self, function: Any, handle: Any, parameters: Any) -> Any:
        model, watched = self.models.get(address_of(handle)), None
        if model is None or not os.path.isdir(RECORD_FOLDER):
            return function(handle, parameters)
        with suppress(Exception):
            asked = {
                name: getattr(parameters, name) for name in CONTEXT_SETTINGS if hasattr(parameters, name)
            }
            model.update(requested={**asked, **model["requested"]}, effective=asked)
            model["sequences"] = getattr(parameters, "n_seq_max", 1)
            model["embeds"] = bool(getattr(parameters, "embeddings", False))
            watched = ObservedContext(model, self.ggml)
            if watched.observer.available and not parameters.cb_eval:
                parameters = watched.attach(parameters, self.api.ggml_backend_sched_eval_callback)
                kept.append(watched)
        context = trace.call(function, handle, parameters)
        with suppress(Exception):
            model["loaded"] = bool(context)
            if context and watched:
                for name in CONTEXT_SETTINGS:
                    if getter := self.ggml.function(f"llama_{name}", ctypes.c_int32, ctypes.c_void_p):
                        model["effective"][name] = getter(context)
            if watched and address_of(context):
                self.contexts[address_of(context)] = watched
                timer.follow(context, model, self.api)
            save()
        return context

    def compute(self, function: Any, context: Any, batch: Any) -> Any:
        watched = self.contexts.get(address_of(context))
        if watched is None:
            return function(context, batch)
        watched.nodes.clear()
        status = trace.call(function, context, batch)
        with suppress(Exception):
            # `llm = Llama(...)` frees the earlier model only after the new one has loaded.
            if self.freed_handles:
                self.note_freed()
                replace_freed_copies(watched.model)
                save()
            if status == 0 and (watched.observing or not watched.computations):
                watched.computed(address_of(context), batch.n_tokens)
            elif status < INVALID_BATCH:
                watched.model["failure"] = f"a computation returned {status}"
                save()
        return status
