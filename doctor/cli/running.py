"""What every command does around its work: show progress, turn failures into findings, and print."""

import errno
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import typer

from .. import __version__
from ..documents import write_atomically
from ..errors import DoctorError, usage_error
from ..findings import Finding, finding, has_error
from ..machine.invocation import runnable
from ..machine.redaction import Redactor, without_credentials
from ..progress import Advance, Progress, ProgressEvent
from ..text_report import finding_lines, inert, is_workflow_command, on_github_actions, send
from .outcome import Outcome, annotations, as_json, as_junit, step_summary

_PLAIN_INTERVAL_S = 30


class StderrProgress(Progress):
    def __init__(self) -> None:
        self._drawing = False

    def say(self, message: str) -> None:
        send(sys.stderr, f"{inert(message)}\n")  # a closed pipe is no reason to abandon an install

    @contextmanager
    def task(self, title: str, *, in_bytes: bool = False) -> Iterator[Advance]:
        show = self._bar if sys.stderr.isatty() and not self._drawing else self._lines
        with show(title, in_bytes=in_bytes) as advance:
            yield advance

    @contextmanager
    def _lines(self, title: str, *, in_bytes: bool) -> Iterator[Advance]:
        self.say(f"{title}...")
        last = time.monotonic()

        def advance(done: int, total: int) -> None:
            nonlocal last
            if total and time.monotonic() - last > _PLAIN_INTERVAL_S:
                last = time.monotonic()
                amount = f"{done // 10**6} of {total // 10**6} MB" if in_bytes else f"{done}/{total}"
                self.say(f"  {amount} ({100 * done // total}%)")

        yield advance

    @contextmanager
    def _bar(self, title: str, *, in_bytes: bool) -> Iterator[Advance]:
        from rich import progress
        from rich.console import Console

        self.say(f"{title}...")
        columns = [progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()]
        if in_bytes:
            columns += [progress.DownloadColumn(), progress.TransferSpeedColumn()]
        self._drawing = True
        try:
            with progress.Progress(
                *columns, console=Console(stderr=True), transient=True, refresh_per_second=4
            ) as bar:
                task = bar.add_task("", total=None)
                yield lambda done, total: bar.update(task, completed=done, total=total or None)
        finally:
            self._drawing = False


def write_event(event: ProgressEvent) -> None:
    """One line of --progress json."""
    import json

    send(sys.stderr, f"{json.dumps(vars(event))}\n")


def finding_for(error: Exception) -> Finding:
    """Says what was seen. It gives advice only where the exception shows the cause."""
    if isinstance(error, FileNotFoundError) and _working_folder_is_gone():
        message = "The current folder has been deleted."
        return finding("system-error", message, remedy="Change to a folder that exists, then run again.")
    if isinstance(error, OSError):
        return _refusal(error)
    return _internal_error(error)


def _working_folder_is_gone() -> bool:
    try:
        os.getcwd()
    except FileNotFoundError:
        return True
    return False


def _refusal(error: OSError) -> Finding:
    from ..cache import disk_full, noexec_mount
    from ..sources.workspace import full_somewhere

    path = error.filename2 or error.filename
    reason = error.strerror or error
    message = f"{reason}: {path}." if path else f"{reason}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        if isinstance(path, str | Path):
            return disk_full(message, Path(path))
        return full_somewhere(message, over_quota=error.errno == errno.EDQUOT)
    if error.errno == errno.EACCES and _is_program(path) and (mount := noexec_mount(Path(path))):
        return mount
    return finding("system-error", message)


def _is_program(path: object) -> bool:
    return isinstance(path, str | Path) and os.path.isfile(path) and bool(os.stat(path).st_mode & 0o111)


def _internal_error(error: Exception) -> Finding:
    import platform
    import traceback

    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    heading = f"llama-doctor {__version__}, Python {platform.python_version()}, {platform.platform()}"
    lines = [heading, f"Arguments: {' '.join(sys.argv[1:])}", "", "".join(traceback.format_exception(error))]
    report = Redactor().text("\n".join(lines))
    message = "llama-doctor met an error that it does not handle."
    evidence = [Redactor().text(summary)[:300]]
    if saved := _save(report):
        remedy = f"Please report it, and attach {saved}, which has no user names or passwords."
        return finding("internal-error", message, evidence=evidence, remedy=remedy)
    frames = [line.strip() for line in report.splitlines() if line.startswith("  File ")]
    return finding("internal-error", message, evidence=[*frames[-5:], *evidence])


def _save(report: str) -> Path | None:
    """Writes the report into the cache, or among the temporary files if the cache is what failed."""
    from ..cache import Cache

    folders: list[Callable[[], Path | None]] = [lambda: Cache.default().writable("logs", ""), lambda: None]
    for folder in folders:
        with suppress(OSError, DoctorError):
            descriptor, name = tempfile.mkstemp(".txt", "llama-doctor-error-", folder())
            with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as stream:
                stream.write(report)
            return Path(name)
    return None


INTERRUPTED = 130


@contextmanager
def reporting(command: str, *, json: bool, junit: Path | None = None) -> Iterator[Outcome]:
    """Wraps a command's work. The body fills in the outcome, which is printed however the body ends."""
    outcome = Outcome(command)
    with collecting(outcome, junit):
        yield outcome
    emit(outcome, sys.stdout, json=json)
    raise typer.Exit(outcome.status or int(has_error(outcome.findings)))


@contextmanager
def collecting(outcome: Outcome, junit: Path | None) -> Iterator[None]:
    """Like `reporting`, but the caller prints the outcome."""
    try:
        yield
    except (typer.Exit, typer.TyperException):
        raise
    except (Exception, KeyboardInterrupt) as error:
        record_failure(outcome, error)
    outcome.findings += outcome.closing_findings
    if not outcome.for_another_machine:
        outcome.findings[:] = map(runnable, outcome.findings)
    if outcome.script and on_github_actions() and any(map(is_workflow_command, outcome.lines)):
        # Escaping it, as in any other text, would change what the script does.
        outcome.lines = []
        record_failure(outcome, usage_error("The script would hold ##[ or ::, which GitHub's runner obeys."))
    if junit:
        try:
            write_atomically(junit, as_junit(outcome))
        except OSError as error:
            outcome.findings.append(finding("system-error", f"Cannot write {junit}: {error.strerror}."))
    if on_github_actions():
        _tell_github(outcome)


def _tell_github(outcome: Outcome) -> None:
    # The runner reads both streams, and standard output may be JSON.
    send(sys.stderr, "".join(f"{line}\n" for line in annotations(outcome)))
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and not outcome.script:
        with suppress(OSError), open(summary, "a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(step_summary(outcome))


def record_failure(outcome: Outcome, error: Exception | KeyboardInterrupt) -> None:
    """Puts what ended the command first among its findings."""
    if isinstance(error, DoctorError):
        outcome.findings[:0] = error.findings
        outcome.status = error.exit_code
    elif isinstance(error, KeyboardInterrupt | typer.Abort):
        outcome.findings.insert(0, finding("interrupted", "Interrupted."))
        outcome.status = INTERRUPTED
    else:
        outcome.findings.insert(0, finding_for(error))
        outcome.status = 1


def emit(outcome: Outcome, stream: TextIO, *, json: bool) -> None:
    """Prints the outcome, as one JSON object or as text."""
    if json:
        _write_text(stream, as_json(outcome) + "\n")
        return
    findings = outcome.ordered_findings()
    if outcome.brief:
        findings = [
            found for found in findings if found.severity != "info" or not found.has("for-the-record")
        ]
    if outcome.script and any(without_credentials(line) != line for line in outcome.lines):
        findings.append(finding("credential-masked", "A password or token is printed as ***."))
    lines = [line for found in findings for line in finding_lines(found)]
    if outcome.script or not outcome.lines:
        write(stream, outcome.lines)
        write(sys.stderr, lines)
        return
    blocks = filter(None, (outcome.lines, lines, outcome.closing))
    write(stream, [line for block in blocks for line in ("", *block)][1:])


def write(stream: TextIO, lines: Iterable[str]) -> None:
    """Prints lines with their credentials masked and their control characters escaped."""
    _write_text(stream, "".join(f"{inert(line)}\n" for line in lines))


def _write_text(stream: TextIO, text: str) -> None:
    """Ignores a closed pipe, but exits with status 1 if a full disk cuts standard output short."""
    error = send(stream, text)
    if error and stream is sys.stdout and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"Standard output could not be written: {error.strerror}."
        write(sys.stderr, finding_lines(finding("disk-full", message)))
        sys.exit(1)
