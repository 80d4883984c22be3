"""Installing what is staged, recovering from a kill, and rolling back."""

import secrets
import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from .. import shells
from ..cache import files_under, hold_lock, is_bytecode, link_or_copy, remove_files, require_space, size_of
from ..documents import give_to_folders_owner, make_folder
from ..engines.receipt import INSTALLER, leftovers, unchanged_files
from ..engines.requirements import requirements
from ..engines.site_packages import Layout, name_and_version, open_journal_path, was_interrupted
from ..errors import DoctorError
from ..facts import ENGINE
from ..findings import Finding, finding
from ..machine.observing import live_host
from ..machine.system import probe_shell
from ..progress import Progress
from . import journal as journals
from .backups import journal_to_keep, remove_unneeded
from .journal import Change, Journal, uninterrupted
from .preconditions import refusal
from .staging import Stage, plan_changes


@contextmanager
def exclusively(layout: Layout, progress: Progress) -> Iterator[None]:
    """Holds the environment's lock, which every change to it needs."""
    make_folder(layout.state)
    with hold_lock(layout.state / "lock", progress):
        give_to_folders_owner(layout.state / "lock")
        yield


def recover(layout: Layout, listed: Mapping[str, Path]) -> Journal | None:
    """Undoes a transaction that a kill left open. The caller holds the lock. `listed` is as for roll_back."""
    journal = journals.read_journal(open_journal_path(layout))
    if journal is None:
        return None
    if _holds_foreign_engine(journal, layout):
        # The user has fixed it another way, and undoing would destroy their install.
        journals.abandon(journal, layout)
        remove_unneeded(layout)
        return None
    journal = _without(journal, _dependencies_to_keep(journal, layout, listed))
    _undo(journal, layout)
    return journal


def _holds_foreign_engine(journal: Journal, layout: Layout) -> bool:
    """Whether an engine is installed that is neither the transaction's old one nor its new one."""
    if all(change.name != ENGINE for change in journal.changes):
        return False
    folder = layout.state / journal.folder
    added = {path for change in journal.changes for path in change.added}
    removed = {path for change in journal.changes for path in change.removed}
    for metadata in layout.engine_metadata():
        path = layout.relative(metadata).as_posix()
        marker = metadata / "INSTALLER"
        is_new = path in added and marker.is_file() and marker.read_bytes() == INSTALLER
        is_old = path in removed and not (folder / "old" / path).exists()
        if not (is_new or is_old):
            return True
    return False


def _without(journal: Journal, names: Container[str]) -> Journal:
    return replace(journal, changes=tuple(change for change in journal.changes if change.name not in names))


@contextmanager
def installing(stage: Stage) -> Iterator[Journal]:
    """Puts the new engine in place for the `with` block. If the block raises, the old one is put back."""
    layout = stage.layout
    recover(layout, listed={})
    journal = Journal(secrets.token_hex(3), plan_changes(stage))
    try:
        with _explaining_refusals(layout):
            _bring_in(stage.root, layout.state / journal.folder / "new")
            give_to_folders_owner(layout.state / journal.folder)
            journals.apply(journal, journal_to_keep(layout), layout)
        yield journal
        with _explaining_refusals(layout):
            journals.commit(layout)
    except BaseException as failure:
        try:
            if was_interrupted(layout):
                _undo(journal, layout)
        except DoctorError as stuck:
            causes = failure.findings if isinstance(failure, DoctorError) else ()
            raise DoctorError(*causes, *stuck.findings) from None
        raise
    finally:
        with uninterrupted():
            _tidy(journal, layout)


def _tidy(journal: Journal, layout: Layout) -> None:
    journals.remove_traces(journal, layout)
    remove_unneeded(layout)


def _bring_in(staged: Path, destination: Path) -> None:
    """Moves or copies the staged files to the environment's file system, where renames can do the rest."""
    destination.parent.mkdir()
    with suppress(OSError):  # the cache may be on another one
        staged.rename(destination)
        return
    require_space(destination.parents[2], size_of(staged), "The install")
    # shutil.copytree would go on after a failure, and turn its error number into text.
    copies: dict[object, Path] = {}
    for source in files_under(staged):
        copy = destination / source.relative_to(staged)
        first = copies.setdefault(source.lstat().st_ino or source, copy)
        if first != copy:  # one library under several names takes its room once
            link_or_copy(first, copy)
        else:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, copy, follow_symlinks=False)


@contextmanager
def _explaining_refusals(layout: Layout) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DoctorError(refusal(error, layout.site_packages)) from None


def _undo(journal: Journal, layout: Layout) -> None:
    """Undoes the journal, ignoring Ctrl-C. If that fails, the error says what the environment holds."""
    with uninterrupted():
        try:
            journals.undo(journal, layout)
        except OSError as error:
            cause = refusal(error, layout.site_packages)
            if was_interrupted(layout):
                raise DoctorError(cause, _unfinished(journal, layout)) from None
            raise DoctorError(replace(cause, message=f"{cause.message} Nothing was changed.")) from None
        finally:
            _tidy(journal, layout)


def _unfinished(journal: Journal, layout: Layout) -> Finding:
    backup = layout.state / journal.folder / "old"
    states = {
        "none": "It is as it was before setup, but its journal is still open.",
        "part": f"It is half changed, and the engine may not import. Nothing is lost: see {backup}.",
        "all": f"It has the new engine. What that replaced is in {backup}.",
    }
    message = f"A change to {layout.target.prefix} could be neither finished nor undone."
    command = ["llama-doctor", "rollback", "--python", layout.target.python]
    return finding(
        "install-interrupted",
        f"{message} {states[journals.progress_of(journal, layout)]}",
        remedy="Correct the cause above, then run rollback.",
        commands=[shells.command(command, probe_shell(live_host()))],
        severity="error",
    )


def roll_back(layout: Layout, listed: Mapping[str, Path]) -> tuple[Journal, list[Finding]]:
    """Undoes the last setup, wholly or not at all. The caller holds the lock.

    `listed` has the packages that the project asks for, each with its file. They stay.
    """
    journal = journals.read_journal(journals.last_journal_path(layout))
    if journal is None:
        raise nothing_to_roll_back(layout)
    if _holds_foreign_engine(journal, layout):
        raise replaced_since()
    kept = _dependencies_to_keep(journal, layout, listed)
    journal = _without(journal, kept)
    if backup := journals.missing_backup(journal, layout):
        message = f"The backup {backup} has been deleted. Nothing was changed."
        raise DoctorError(finding("nothing-to-roll-back", message))
    _undo(journal, layout)
    return journal, [finding("dependency-kept", f"{name} stays: {why}.") for name, why in kept.items()]


def remove_leftovers(layout: Layout) -> list[Path]:
    """Deletes our files under another tool's engine. If stopped, it can be repeated."""
    files = leftovers(layout)
    remove_files(files, layout.site_packages)
    if stuck := next(filter(Path.exists, files), None):
        raise DoctorError(finding("system-error", f"The system refuses to delete {stuck}."))
    return files


def replaced_since() -> DoctorError:
    """The error for a rollback that would remove another tool's work."""
    message = "Another tool has replaced the engine since that setup, or installed it again from a pin."
    remedy = (
        "No package was changed. Run setup again for another engine, or remove this one with that tool, "
        "after which rollback can go further back. "
        "A pin lasts until you delete llama-wheels/ and the entry that names it."
    )
    return DoctorError(finding("install-replaced", message, remedy=remedy))


def nothing_to_roll_back(layout: Layout) -> DoctorError:
    return DoctorError(finding("nothing-to-roll-back", f"No setup is recorded in {layout.target.prefix}."))


def _is_as_added(change: Change, layout: Layout) -> bool:
    """Whether no tool has installed it again, and nobody has changed a file of it or added one."""
    paths = [layout.root / path for path in change.added]
    ours: set[Path] = set()
    for metadata in layout.site_packages.glob("*.dist-info"):
        if name_and_version(metadata)[0] == change.name:
            ours |= unchanged_files(metadata)
    return all(file in ours or is_bytecode(file) for path in paths for file in files_under(path))


def _dependencies_to_keep(journal: Journal, layout: Layout, listed: Mapping[str, Path]) -> dict[str, str]:
    installed = layout.installed()
    added = {change.name: change for change in journal.changes if change.name != ENGINE}
    kept = {
        name: "it has been changed since"
        for name, change in added.items()
        if name in installed
        and (installed[name].version != change.version or not _is_as_added(change, layout))
    }
    kept |= {name: f"{listed[name]} lists it" for name in added if name in installed and name in listed}
    staying = [name for name in installed if name != ENGINE and (name not in added or name in kept)]
    while staying:
        dependent = staying.pop()
        for requirement in requirements(installed[dependent].requires, layout.target):
            name = canonicalize_name(requirement.name)
            if name in added and name in installed and name not in kept:
                kept[name] = f"{dependent} needs it"
                staying.append(name)
    return kept
