"""The files in which one watched process leaves its record, the engine's log and its state.

The folder may be full, or gone. No file is kept open or mapped: a daemon closes descriptors and uses
their numbers again, and a write to a mapped page on a full disk can end the process with SIGBUS.
"""

from __future__ import annotations

import _thread
import json
import os
import sys
import time
import traceback
from contextlib import suppress
from typing import Any

MOST_LOG_BYTES = 8 << 20
MOST_TRACEBACK_CHARACTERS = 16000
DEVICE_VARIABLES = ("CUDA_VISIBLE", "HIP_VISIBLE", "ROCR_VISIBLE", "GGML_", "ONEAPI_DEVICE", "LLAMA_CPP_LIB")
# The size of the state file is a sum of these. Setting a size takes one system call, and no room on the disk.
IN_ENGINE, OUT_OF_DATE = 1, 2


class Trace:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.facts: dict[str, Any] = {"python": sys.executable, "prefix": sys.prefix, "models": []}
        self.pid, self.stem, self.log_size, self.state = 0, "", 0, 0
        # The engine also logs while Python shuts down, when a module's names may be gone.
        self.getpid, self.open = os.getpid, open
        self.most, self.any_error = MOST_LOG_BYTES, Exception
        self.begin()

    def begin(self) -> None:
        """Gives this process its own files. A fork inherits the models, and so the log of their loading."""
        inherited, self.pid = self.stem, os.getpid()
        self.stem = os.path.join(self.folder, f"{time.time_ns()}-{self.pid}")
        self.facts["began_at"] = time.time()
        with suppress(Exception), open(f"{inherited or self.stem}.log", "rb") as log:
            self.append(log.read(self.log_size))
        with suppress(Exception):
            open(f"{self.stem}.state", "wb").close()

    def save(self, **more: Any) -> None:
        if self.pid != os.getpid():
            self.begin()
        try:
            self.write_record(more)
        except Exception:
            self.set_state(OUT_OF_DATE, holds=True)
        else:
            self.set_state(OUT_OF_DATE, holds=False)

    def note_raised(self, error: Exception) -> None:
        with suppress(Exception):
            self.save(raised=described(error))

    def write_record(self, more: dict[str, Any]) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        self.facts.update(
            more,
            pid=self.pid,
            alive_at=time.time(),
            program=program(),
            variables={name: os.environ[name] for name in os.environ if name.startswith(DEVICE_VARIABLES)},
            cores=cores,
        )
        draft = f"{self.stem}.{_thread.get_ident()}.tmp"
        with open(draft, "w", encoding="utf-8") as stream:
            stream.write(json.dumps(self.facts))
        replace(draft, f"{self.stem}.json")

    def set_state(self, flag: int, *, holds: bool) -> None:
        if holds:
            self.state |= flag
        else:
            self.state &= ~flag
        with suppress(Exception):
            os.truncate(f"{self.stem}.state", self.state)

    def log(self, message: bytes | None) -> None:
        if message and self.log_size < self.most and self.pid == self.getpid():
            self.log_size += self.append(message)

    def append(self, data: bytes) -> int:
        try:
            with self.open(f"{self.stem}.log", "ab", 0) as stream:
                return stream.write(data)
        except self.any_error:
            return 0

    def call(self, function: Any, *arguments: Any) -> Any:
        """Calls into the engine, so that a crash can be told from one of the application's own."""
        if self.pid != self.getpid():
            self.save()
        self.set_state(IN_ENGINE, holds=True)
        try:
            return function(*arguments)
        finally:
            self.set_state(IN_ENGINE, holds=False)


def described(error: BaseException) -> dict[str, Any]:
    """An exception, as Raised in records.py reads it."""
    printed = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    folder = ""
    with suppress(OSError):  # it may have been removed
        folder = os.getcwd()
    return {
        "folder": folder,
        "text": f"{type(error).__name__}: {error}",
        "traceback": printed[-MOST_TRACEBACK_CHARACTERS:],
        "through_binding": f"{os.sep}llama_cpp" in printed,
    }


def replace(source: str, destination: str) -> None:
    """os.replace with retries, since Windows refuses it while the watcher reads the file."""
    for _ in range(20):
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.005)
    return os.replace(source, destination)


def program() -> str:
    """The script's path, or the module that -m named."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    words = getattr(sys, "orig_argv", [])
    if spec and spec.name != "__main__":
        return str(spec.name).replace(".__main__", "")
    # Python imports the packages above that module before it makes the module known.
    if sys.argv[:1] == ["-m"] and "-m" in words[:-1]:
        return str(words[words.index("-m") + 1])
    return str(sys.argv[0]) if sys.argv else ""
