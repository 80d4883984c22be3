"""Has the engine open each file that is named, and lets it say what it does not know.

It runs under the target Python, 3.8 or later, with nothing but the engine, on every release.
Its arguments are a line to print before each answer, the model, and the small files that ask about names.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import sys
from typing import Any

_ERROR = 4  # ggml_log_level, in every release that has no_alloc
_LOAD_MODE_NONE = 0  # llama_load_mode


def low_level_binding() -> Any:
    """Imports the binding without its __init__, whose numpy and jinja2 take longer than all the questions."""
    package = importlib.util.find_spec("llama_cpp")
    if package is None or not package.submodule_search_locations:
        return importlib.import_module("llama_cpp")
    if os.path.exists(os.path.join(package.submodule_search_locations[0], "_engine_loader.py")):
        return importlib.import_module("llama_cpp")  # its __init__ loads the backends
    sys.modules["llama_cpp"] = importlib.util.module_from_spec(package)
    try:
        return importlib.import_module("llama_cpp.llama_cpp")
    except ImportError:
        del sys.modules["llama_cpp"]
        return importlib.import_module("llama_cpp")


def load_forks_plugins(engine: Any) -> None:
    """JamePeng's fork loads its backends in Llama.__init__."""
    with contextlib.suppress(ImportError, AttributeError):
        load_all = importlib.import_module("llama_cpp._ggml").ggml_backend_load_all_from_path
        load_all(os.fsencode(os.path.join(os.path.dirname(engine.__file__), "lib")))


def check_tensors(engine: Any, load: Any, path: bytes) -> None:
    """Has the engine match every tensor with its architecture, as common/fit.cpp does, and read none."""
    parameters = engine.llama_model_default_params()
    parameters.no_alloc = True
    parameters.n_gpu_layers = 0
    parameters.use_extra_bufts = False
    if hasattr(parameters, "load_mode"):
        parameters.load_mode = _LOAD_MODE_NONE
    else:
        parameters.use_mmap = False
    # With no devices, none is asked for its memory. The bindings give this field different types.
    no_devices = (ctypes.c_void_p * 1)()
    devices = ctypes.c_void_p.from_buffer(parameters, type(parameters).devices.offset)
    devices.value = ctypes.addressof(no_devices)
    # If libraries of another commit missed no_alloc, this stops them before they read the weights.
    parameters.progress_callback = type(parameters.progress_callback)(lambda *_: False)
    load_forks_plugins(engine)
    if load(path, parameters):
        os.write(2, b"accepted")


def main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    separator, model, *questions = [word.encode(errors="surrogateescape") for word in sys.argv[1:]]
    engine = low_level_binding()
    only_errors = False

    def write(level: int, message: bytes, _: Any) -> None:
        if level == _ERROR or not only_errors:
            os.write(2, message or b"")

    # The binding's own callback hides errors, since it misreads the engine's log levels.
    log_type = getattr(engine, "llama_log_callback", None) or engine.ggml_log_callback  # a fork's name
    log = log_type(write)
    engine.llama_log_set(log, None)
    load = getattr(engine, "llama_model_load_from_file", None) or engine.llama_load_model_from_file
    parameters = engine.llama_model_default_params()
    parameters.vocab_only = True
    for path in questions:
        os.write(2, separator)
        load(path, parameters)
    if hasattr(parameters, "no_alloc"):
        only_errors = True  # the rest of the log quotes the model's own text
        os.write(2, separator)
        check_tensors(engine, load, model)
    os._exit(0)  # some drivers crash while the interpreter shuts down


if __name__ == "__main__":
    main()
