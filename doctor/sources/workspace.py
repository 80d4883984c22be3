"""What every action needs: the cache, somewhere to report, and whether the network may be used."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..cache import Cache, disk_full
from ..errors import DoctorError
from ..findings import Finding, finding
from ..machine import processes
from ..machine.index_settings import IndexSettings, index_settings, own_pip
from ..machine.redaction import remember_password, without_credentials
from ..progress import Progress

# pip's words for an index that it could not reach.
UNREACHED = (
    r"NewConnectionError|ProxyError|[Tt]imed out|NameResolutionError|connection broken|Could not connect"
    r"|too many 5\d\d|HTTP error 5\d\d|incomplete-download"
)
# A step that fails deletes what it wrote, so a cache that ran full may have gigabytes free again.
_ROOM_FOR_ANY_STEP_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Workspace:
    cache: Cache
    progress: Progress = field(compare=False)
    offline: bool = False
    target_prefix: str | None = None
    # Copies that report elsewhere stay equal, so what is remembered for a run holds in all its threads.
    run: object = field(default_factory=object)

    @property
    def settings(self) -> IndexSettings:
        settings = index_settings(self.target_prefix)
        for value in settings.values.values():
            remember_password(value)
        return settings

    def require_network(self, what: str) -> None:
        if self.offline:
            remedy = "Run once without --offline to fill the cache."
            raise DoctorError(finding("download-failed", f"The cache does not hold {what}.", remedy=remedy))

    def pip(self, arguments: Sequence[str | Path], what: str, launcher: Sequence[str | Path] = ()) -> None:
        command = [*(launcher or own_pip()), *arguments]
        # Not from the user's folder, where a pip.py or a stray setup.cfg would be picked up.
        done = processes.run(
            command, env=self.settings.pip_environment(), cwd=self.cache.writable("scratch", "")
        )
        if done.status != 0:
            raise download_failure(what, done)


def download_failure(what: str, done: processes.Finished) -> DoctorError:
    """The error for a child process that failed to fetch `what`, with its last lines as evidence."""
    message = f"Could not fetch {what}."
    evidence = tuple(without_credentials(line) for line in done.last_lines(4))
    over_quota = "Disk quota exceeded" in done.output
    if over_quota or "No space left" in done.output:
        return DoctorError(replace(full_somewhere(message, over_quota=over_quota), evidence=evidence))
    unreached = re.search(UNREACHED, done.output)
    remedy = "Check the network and pip's index and proxy settings." if unreached else None
    return DoctorError(finding("download-failed", message, evidence=evidence, remedy=remedy))


def full_somewhere(message: str, *, over_quota: bool) -> Finding:
    """The finding for a full disk when the error names no file. It checks the cache, where most writes go."""
    with suppress(OSError, DoctorError):
        root = Cache.default().root
        if over_quota:
            return disk_full(f"{message} The cache, which takes the most room, is {root}.", root)
        free_bytes = shutil.disk_usage(root).free
        if free_bytes < _ROOM_FOR_ANY_STEP_BYTES:
            return disk_full(f"{message} The cache {root} has {free_bytes // 10**6} MB free.", root)
    return finding("disk-full", message)
