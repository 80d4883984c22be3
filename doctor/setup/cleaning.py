"""Listing and cleaning the cache. Its folder may hold the user's files too, and those always stay.

An entry counts as ours by its name, and a file in it by the entry's own record.
"""

import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .. import recipes
from ..cache import (
    Cache,
    CacheEntry,
    Section,
    files_under,
    is_bytecode,
    lock_of,
    remove_files,
    remove_tree,
    size_of,
)
from ..documents import file_sha256
from ..engines.site_packages import is_library
from ..sources.downloads import hash_file_of, kept_file
from ..sources.sharing import RECORD, unchanged_in
from ..sources.wheel_cache import cached_wheel

_KEY = r"[\w.!+]+-[a-z]+-[0-9a-f]{16}(-programs)?"  # from sources/wheel_cache.py
_DRAFT = re.compile(r".*\.part(\.validator)?|unnamed|.*\.[0-9a-f]{8,12}\.tmp")
_PROVISIONED = ".provisioned"
# What sources/toolchains.py adds to a toolchain after it has been fetched, besides links.
_FOR_THE_LINKER = ("stubs/libcuda.so", "lib/x64/cublas*.*")


@dataclass
class CacheContents:
    folder: Path
    entries: list[CacheEntry] = field(default_factory=list)  # after cleaning, those that are in use
    removed: list[CacheEntry] = field(default_factory=list)
    kept: list[Path] = field(default_factory=list)  # not known to be as llama-doctor wrote them


def list_cache(cache: Cache, only: Section | None) -> CacheContents:
    """Lists the cache. It goes by the entries' names, and reads no file."""
    contents = CacheContents(cache.root)
    for section, path in cache.paths():
        if only not in (None, section):
            continue
        if _finder_for(section, path):
            contents.entries.append(CacheEntry(section, path, size_of(path)))
        else:
            contents.kept.append(path)
    return contents


def clean_cache(cache: Cache, only: Section | None) -> CacheContents:
    """Removes what llama-doctor wrote, is unchanged, and no other run is using."""
    from filelock import FileLock, Timeout

    listed = list_cache(cache, only)
    contents = CacheContents(cache.root, kept=listed.kept)
    for entry in listed.entries:
        try:
            with FileLock(lock_of(entry.path), timeout=0):
                _clean(entry, cache, contents)
        except Timeout:
            contents.entries.append(entry)
        if entry in contents.entries and entry.section in ("scratch", "unpacked"):
            # Windows deletes a lock on release, and it may be all that marks what is left as ours.
            with suppress(OSError):
                lock_of(entry.path).touch()
    return contents


def _clean(entry: CacheEntry, cache: Cache, contents: CacheContents) -> None:
    find, present = _finder_for(entry.section, entry.path), files_under(entry.path)
    ours = set(find(entry.path, cache)) if find and present else set()
    others = [path for path in present if path not in ours]
    if others:
        remove_files([path for path in present if path in ours], entry.path)
    else:
        remove_tree(entry.path)
    size_bytes = entry.size_bytes - size_of(entry.path)
    is_stuck = any(path.exists() for path in ours)  # Windows deletes no file that is open
    if others and not is_stuck and entry.section != "downloads":
        # Under its own name it would pass for an entry that was cut short, and be made anew.
        aside = entry.path.rename(entry.path.with_name(f"{entry.path.name}-kept-{secrets.token_hex(3)}"))
        others = [aside / path.relative_to(entry.path) for path in others]
    contents.kept += others
    if is_stuck:
        contents.entries.append(entry)
    elif ours or not others:
        contents.removed.append(CacheEntry(entry.section, entry.path, size_bytes))


_Finder = Callable[[Path, Cache], list[Path]]


def _finder_for(section: Section, path: Path) -> _Finder | None:
    """What finds our files in this entry, or None if llama-doctor makes no entry like it."""
    if path.is_symlink():
        return None
    if section == "toolchains" and (path / _PROVISIONED).exists():
        return _toolchain
    if section == "toolchains" and re.fullmatch(r"pip-for-[\d.]+", path.name):
        return _pip
    # Without a record, these names could be anyone's. A run that is killed leaves its lock too.
    has_trace = lock_of(path).exists() or (section == "builds" and (path / "state.json").exists())
    if section == "unpacked":
        has_trace |= lock_of(path.with_name(path.name[:16])).exists() or (path / RECORD).exists()
    if section in ("scratch", "toolchains", "builds", "unpacked") and path.is_dir() and not has_trace:
        return None
    files: list[tuple[Section, str, _Finder]] = [
        ("logs", rf"{_KEY}\.log|llama-doctor-error-\w{{8}}\.txt", _everything),
        ("tunings", r"[0-9a-f]{24}\.json", _everything),
        ("proofs", r"[0-9a-f]{24}\.json(\.[0-9a-f]{8}\.tmp)?", _everything),
        ("downloads", r"archives-\d[\w.!+]*\.json(\.[0-9a-f]{8}\.tmp)?", _everything),
        ("toolchains", r"cpu\.json", _everything),
        ("downloads", r"fork-[0-9a-f]{16}\.json", _everything),
    ]
    folders: list[tuple[Section, str, _Finder]] = [
        ("downloads", rf"file-[0-9a-f]{{16}}|{_KEY}", _download),
        ("downloads", r"source-\d[\w.!+]*", _source),
        ("downloads", "dependencies", _dependencies),
        ("unpacked", r"[0-9a-f]{16}(-[0-9a-f]{6})?", _unpacked),
        ("wheels", _KEY, _wheel),
        ("builds", r"[0-9a-f]{8}", _build),
        ("toolchains", "|".join(map(re.escape, recipes.toolchains())), _everything),  # cut short
        ("toolchains", r"single-file-[0-9a-f]{12}-[\w-]+", _everything),  # cut short
        ("scratch", r"\w{8}", _everything),
    ]
    kinds = folders if path.is_dir() else files
    for its_section, name, find in kinds:
        if its_section == section and re.fullmatch(name, path.name):
            return find
    return None


def _everything(entry: Path, cache: Cache) -> list[Path]:
    return files_under(entry)


def _drafts(entry: Path) -> list[Path]:
    return [path for path in entry.iterdir() if _DRAFT.fullmatch(path.name)]


def _download(entry: Path, cache: Cache) -> list[Path]:
    ours = _drafts(entry)
    if kept := kept_file(entry.name, cache):
        ours += [kept.path, entry / "entry.json"]
    return ours


def _source(entry: Path, cache: Cache) -> list[Path]:
    archives = [path for path in entry.glob("*.tar.gz") if path.is_file()]
    return [*_drafts(entry), *(path for path in archives if path.name == f"{file_sha256(path)}.tar.gz")]


def _dependencies(entry: Path, cache: Cache) -> list[Path]:
    ours = _drafts(entry)
    for wheel in entry.glob("*.whl"):
        stated = hash_file_of(wheel)
        if stated.is_file() and stated.read_bytes() == file_sha256(wheel).encode():
            ours += [wheel, stated]
    return ours


def _unpacked(entry: Path, cache: Cache) -> list[Path]:
    unchanged = unchanged_in(entry)
    return files_under(entry) if unchanged is None else unchanged


def _wheel(entry: Path, cache: Cache) -> list[Path]:
    wheel = cached_wheel(entry.name, cache)
    return [wheel.path, *wheel.runtime.values(), entry / "entry.json"] if wheel else []


def _build(entry: Path, cache: Cache) -> list[Path]:
    state = entry / "state.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads(state.read_bytes())["output_bytes"]:  # noted when a build ends
            return _older_than(state, entry)
    being_written = [path for name in ("b", "out", "s~") for path in files_under(entry / name)]
    if state.exists():
        return being_written + _older_than(state, entry)
    return being_written + files_under(entry / "s")


def _toolchain(entry: Path, cache: Cache) -> list[Path]:
    files = files_under(entry)
    added = [path for path in files if path.is_symlink() or any(map(path.match, _FOR_THE_LINKER))]
    return [*added, *_older_than(entry / _PROVISIONED, entry)]


def _pip(entry: Path, cache: Cache) -> list[Path]:
    return [path for record in entry.glob("pip-*.dist-info/RECORD") for path in _older_than(record, entry)]


def _older_than(last_written: Path, entry: Path) -> list[Path]:
    """The entry's files that are no newer than `last_written`, which marked the entry as finished."""
    sealed_ns, ours = last_written.stat().st_mtime_ns, []
    for path in files_under(entry):
        status = path.lstat()
        # A file that is moved in keeps its date, but the move shows in its status and in its folder's date.
        # So does the hard link that an environment gets to a library.
        moved_in = min(status.st_ctime_ns, path.parent.stat().st_mtime_ns) > sealed_ns
        is_new = status.st_mtime_ns > sealed_ns or (moved_in and not is_library(path.name))
        if path == last_written or is_bytecode(path) or not is_new:
            ours.append(path)
    return ours
