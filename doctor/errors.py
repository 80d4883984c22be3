"""Failures that end a command. Each carries the findings that explain it."""

from .findings import Finding, finding


class DoctorError(Exception):
    """The root of llama-doctor's exceptions. The first of its `findings` is the cause."""

    exit_code = 1

    def __init__(self, cause: Finding, *consequences: Finding) -> None:
        super().__init__(cause.message)
        self.findings = (cause, *consequences)


class InputError(DoctorError):
    """Wrong usage, or an input that cannot be read."""

    exit_code = 2


class NotPublished(DoctorError):
    """A host answered that it has no such file. Any other failed download would meet other files too."""


def usage_error(message: str, remedy: str | None = None) -> InputError:
    """The error, with exit code 2, for flags or values that make no sense."""
    return InputError(finding("usage", message, remedy=remedy))


def unreadable(message: str, remedy: str | None = None) -> InputError:
    """The error, with exit code 2, for an input that is missing or cannot be parsed."""
    return InputError(finding("input-unreadable", message, remedy=remedy))
