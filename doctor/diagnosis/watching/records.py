"""What a watched application left: the hook's records, the logs of llama.cpp's programs, and its settings."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from ...evidence.proof.generation import Product
from ...machine.processes import Finished
from .timings import TimedModel
from .trace_child import IN_ENGINE, MOST_LOG_BYTES, OUT_OF_DATE


@dataclass(frozen=True)
class Frame:
    """One of the calls that led to the loading of a model."""

    module: str
    file: str
    line: int

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_installed(self) -> bool:
        """Whether the file is an installed package's, and not one of the user's own."""
        return "site-packages" in self.file or "dist-packages" in self.file

    def is_inside(self, module: str) -> bool:
        return f"{self.module}.".startswith(f"{module}.")


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    path: str
    requested: dict[str, bool | int | float]
    effective: dict[str, bool | int]
    gpu_layers: int = -1  # as the engine was asked, whoever chose them
    stack: tuple[Frame, ...] = ()  # innermost first, with one frame for each stay in a module
    config_file: str | None = None  # of the binding's server
    loaded: bool | None = None  # None: it is loading, or the process ended while it was
    ignored: tuple[str, ...] = ()  # arguments that Llama() does not know
    computed: bool = False
    products: tuple[Product, ...] = ()
    failure: str | None = None
    replaced: bool = False  # it was freed, and its file was loaded again
    number: int = 0  # under which its timing is kept
    timed: TimedModel | None = None
    log_start: int = 0
    log_end: int | None = None
    log: str = ""  # from its load to the next model's


@dataclass(frozen=True, kw_only=True)
class Raised:
    """An exception of the watched process."""

    text: str
    traceback: str = ""  # as Python prints it
    through_binding: bool = False
    folder: str = ""  # the working directory, from which a path in its text starts


@dataclass(frozen=True, kw_only=True)
class Record:
    """What one Python process did with the binding."""

    python: str
    prefix: str
    pid: int = 0
    began_at: float = 0  # when it first met the binding
    alive_at: float = 0  # the last time at which it is known to have run
    alive: bool = True
    program: str = ""  # its script, or the module that -m named
    package: str | None = None
    library: str | None = None
    version: str | None = None
    error: str | None = None  # of importing the binding, or of Llama()
    traceback: str = ""  # of that error
    dependency: str | None = None  # the other package whose import caused that error
    uncaught: Raised | None = None  # it ended the process
    raised: Raised | None = (
        None  # by a completion, a chat or an embedding, which the application may have got past
    )
    devices: dict[str, str] | None = None
    variables: dict[str, str] = field(default_factory=dict)
    cores: int | None = None
    models: tuple[LoadedModel, ...] = ()
    log: str = ""
    in_engine: bool = False  # a call into the engine had not returned
    out_of_date: bool = False  # it could not write down what it did last

    @property
    def is_server(self) -> bool:
        return self.program == "llama_cpp.server"


@dataclass(frozen=True, kw_only=True)
class ProgramLog:
    """The log of a program such as llama-server."""

    text: str
    alive: bool = True
    overwritten: bool = False  # several programs wrote it at once, each over the others' lines


@dataclass(frozen=True)
class WatchedRun:
    """Everything seen of an application so far."""

    ending: Finished  # its status is None while it runs
    records: tuple[Record, ...] = ()
    program_logs: tuple[ProgramLog, ...] = ()
    unreachable: tuple[Path, ...] = ()  # embedded Pythons beside it that could not be hooked

    def as_of_now(self) -> "WatchedRun":
        """Without the processes that were restarted and the models that were loaded again."""
        records = [
            replace(record, models=tuple(model for model in record.models if not model.replaced))
            for index, record in enumerate(self.records)
            if not _was_restarted(record, self.records[index + 1 :])
        ]
        return replace(self, records=tuple(records))


def _was_restarted(record: Record, later: tuple[Record, ...]) -> bool:
    """Whether the process ended, and the same program then started and tried to load all its models."""
    if record.alive or record.program in ("", "-", "-c"):  # these name no program
        return False
    successors = [new for new in later if new.program == record.program and new.began_at > record.alive_at]
    reached = {model.path for new in successors for model in new.models if model.loaded is not None}
    return bool(reached) and all(model.path in reached for model in record.models)


def is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def read_record(path: Path) -> Record | None:
    """One process's record with its log, or None if it is gone or damaged."""
    try:
        record = msgspec.convert(json.loads(path.read_text(encoding="utf-8")), Record)
    except (OSError, ValueError, msgspec.ValidationError):
        return None
    log, state = _start_of(path.with_suffix(".log")), len(_start_of(path.with_suffix(".state")))
    models = [
        replace(model, log=log[model.log_start : model.log_end].decode(errors="replace"))
        for model in record.models
    ]
    return replace(
        record,
        models=tuple(models),
        log=log.decode(errors="replace"),
        # Until the package has finished importing, the engine's own start-up code is running.
        in_engine=bool(state & IN_ENGINE) or record.version is None,
        out_of_date=bool(state & OUT_OF_DATE),
    )


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(MOST_LOG_BYTES)
    return b""


# llama.cpp's programs copy their log to the file that these name (common/arg.cpp). Each empties it first,
# and writes from its start (common/log.cpp).
_LOG_FILE_VARIABLES = ("LLAMA_ARG_LOG_FILE", "LLAMA_LOG_FILE")
_PIECE_BYTES = 1 << 20
_OPENING_BYTES = 4096


@dataclass(kw_only=True)
class _FollowedLog:
    path: Path
    version: tuple[int, int] | None = None  # of the file, when it was last read
    writers: list[int] = field(default_factory=list)  # empty if they are not known
    text: str = ""
    news: int = 0  # counts the pieces that may have changed the verdict
    offset: int = 0
    opening: bytes = b""

    @property
    def alive(self) -> bool:
        return not self.writers or any(map(is_running, self.writers))

    def read_on(self) -> None:
        version = _version_of(self.path)
        if version is None or version == self.version:
            return
        from ...evidence.logs.explanation import (
            bears_on_the_verdict,  # late, so that the application starts at once
        )

        self.version = version
        with suppress(OSError), self.path.open("rb") as stream:
            opening = stream.read(_OPENING_BYTES)
            if stream.seek(0, os.SEEK_END) < self.offset or not opening.startswith(self.opening):
                self.offset = 0  # another program has emptied it
            self.opening = opening
            stream.seek(self.offset)
            while data := stream.read(_PIECE_BYTES) + stream.readline(_PIECE_BYTES):
                self.offset += len(data)
                piece = data.decode(errors="replace")
                is_news = bears_on_the_verdict(piece)
                self.news += is_news
                # A server's log grows for ever, with its requests.
                if is_news or len(self.text) < _PIECE_BYTES:
                    self.text = (self.text + piece)[-MOST_LOG_BYTES:]


class ProgramLogs:
    """The log that the user named, or else one for each program that the application starts."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._inbox = folder / "program.txt"
        self._count = 0
        self._logs: list[_FollowedLog] = []
        self.variables: dict[str, str] = {}
        if named := _named_log(command):
            # With its present version, what an earlier run left is not read.
            self._logs.append(_FollowedLog(path=named, version=_version_of(named)))
            return
        self.variables = dict.fromkeys(_LOG_FILE_VARIABLES, str(self._inbox))
        if os.name == "nt":  # there a file that is open cannot be set aside
            self._logs.append(_FollowedLog(path=self._inbox))

    def look(self, application: int) -> None:
        """Reads what is new. `application` is the process that the programs descend from."""
        if os.name != "nt":
            self._set_aside(application)
        for log in self._logs:
            log.read_on()

    def changes(self) -> list[tuple[int, bool]]:
        """Differs from an earlier answer if a verdict may have changed."""
        return [(log.news, log.alive) for log in self._logs]

    def so_far(self) -> tuple[ProgramLog, ...]:
        return tuple(
            ProgramLog(text=log.text, alive=log.alive, overwritten=len(log.writers) > 1)
            for log in self._logs
            if log.text
        )

    def _set_aside(self, application: int) -> None:
        """A program goes on writing to a file that is renamed, and the next program makes a new one."""
        path = self._inbox.with_name(f"program-{self._count}.txt")
        try:
            self._inbox.rename(path)
        except OSError:
            return
        self._count += 1
        new = _FollowedLog(path=path, writers=_writers(path, application))
        # After a program that has ended it may be a restart, which explain can tell only within one text.
        ended = [log for log in self._logs if not any(map(is_running, log.writers))]
        if ended:
            ended[-1].read_on()
            new.text, new.news = f"{ended[-1].text}\n", ended[-1].news
            self._logs.remove(ended[-1])
        self._logs.append(new)


def _named_log(command: Sequence[str]) -> Path | None:
    if "--log-file" in command[:-1]:
        return Path(command[command.index("--log-file") + 1])
    return next(map(Path, filter(None, map(os.environ.get, _LOG_FILE_VARIABLES))), None)


def _version_of(path: Path) -> tuple[int, int] | None:
    """A file's time and size. None for a pipe or a terminal, whose text is meant for another program."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return status.st_mtime_ns, status.st_size  # Windows may not move the time of an open file
    return None


def _writers(path: Path, application: int) -> list[int]:
    """The processes that have the file open, without those that only inherited it."""
    import psutil

    parents = {}
    with suppress(psutil.Error):
        top = psutil.Process(application)
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.Error):
                if any(file.path == os.path.realpath(path) for file in process.open_files()):
                    parents[process.pid] = process.ppid()
    return [pid for pid, parent in parents.items() if parent not in parents]
