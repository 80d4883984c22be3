"""The pieces that text reports are made of."""

import os
import re
import shutil
import textwrap
from collections.abc import Iterable
from typing import TextIO

from .findings import Finding
from .machine import invocation
from .machine.redaction import without_credentials

# Surrogates stand for the bytes of a file name that is not UTF-8. XML forbids them, and U+FFFE-F.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# GitHub's runner obeys a line that starts with "::" after any white space, or that holds "##[" anywhere
# (actions/runner, src/Runner.Common/ActionCommand.cs). The last character of a match gets escaped.
_WORKFLOW_COMMAND = re.compile(r"^\s*:(?=:)|##\[")
_LABELS = {"error": "FAIL", "warning": "warn", "info": "note"}
_LABEL_WIDTH = 13


def inert(line: str) -> str:
    """A line that is safe to show: it holds no credentials, and steers neither terminal nor CI runner.

    Every line of text, Markdown and JUnit passes through here, and `as_json` does the same for JSON.
    """
    shown = _CONTROL.sub(lambda found: repr(found[0])[1:-1], without_credentials(line))
    if not on_github_actions():
        return shown
    return _WORKFLOW_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):x}", shown)


def on_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def is_workflow_command(line: str) -> bool:
    return bool(_WORKFLOW_COMMAND.search(line))


def send(stream: TextIO, text: str) -> OSError | None:
    """Writes the text as it is. After an error, which is returned, the stream swallows all that follows."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # Without this, Python's own last flush would print a traceback and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


def wrapped(text: str, first: str = "", rest: str | None = None) -> list[str]:
    """Lines that fit the terminal. `first` starts the first of them, and `rest` the others."""
    width = max(40, min(shutil.get_terminal_size((100, 24)).columns, 100))
    indent = " " * len(first) if rest is None else rest
    # A command inside a sentence stays on one line, for pasting. `inert` leaves no NUL of the text's own.
    joined = invocation.with_commands_joined(inert(text), "\0")
    lines = textwrap.wrap(
        joined,
        width,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines] or [first.rstrip()]


def bar_width(beside: int) -> int:
    """The width for a chart's bars, on a line where other text takes `beside` columns."""
    return max(8, min(shutil.get_terminal_size((100, 24)).columns - beside, 40))


def rows(label: str, values: Iterable[str]) -> list[str]:
    """The values one below another, with the label beside the first."""
    lines: list[str] = []
    for value in values:
        lines += wrapped(value, f"  {label:<{_LABEL_WIDTH}}")
        label = ""
    return lines


def row(label: str, value: str) -> list[str]:
    return rows(label, [value])


def unwrapped_row(command: str) -> str:
    """A command below a row. It gets pasted, so it stays on one line."""
    return f"  {'':<{_LABEL_WIDTH}}{command}"


def optional_row(label: str, value: str | None) -> list[str]:
    """A row that is left out if it has no value."""
    if not value:
        return []
    return row(label, value)


def size(size_bytes: int) -> str:
    """The size in KiB, MiB or GiB, whichever suits."""
    if size_bytes >= 1 << 30:
        return f"{size_bytes / (1 << 30):.1f} GiB"
    if size_bytes >= 1 << 20:
        return f"{size_bytes / (1 << 20):.0f} MiB"
    return f"{size_bytes / 1024:.0f} KiB"


def finding_lines(found: Finding) -> list[str]:
    indent = " " * 8
    lines = wrapped(f"{found.message} [{found.code}]", f"  {_LABELS[found.severity]}  ")
    for evidence in found.evidence:
        lines += wrapped(evidence, f"{indent}| ", f"{indent}|   ")
    if found.fix:
        lines += wrapped(found.fix.text, f"{indent}Fix: ")
        # Commands get pasted, so they are never wrapped.
        lines += [f"{indent}     {command}" for command in found.fix.commands]
    return lines


def fenced(lines: Iterable[str]) -> list[str]:
    """A fence longer than any run of backticks inside, so that the text stays text."""
    body = [inert(line) for line in lines]
    fence = "`" * max([3, *(len(run) + 1 for line in body for run in re.findall("`+", line))])
    return [f"{fence}text", *body, fence, ""]
