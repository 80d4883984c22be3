"""llama.cpp's archives for a release that our table lacks: when to ask GitHub, and keeping its answer."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from .. import recipes
from ..cache import Cache
from ..documents import digest_of, read_record, write_document
from ..engines.receipt import describes_installed, read_receipt
from ..engines.site_packages import Layout
from ..errors import DoctorError
from ..findings import Finding
from ..planning.plan import Context
from ..planning.ready_made import takes_ready_made
from ..recipe_schema import ArchiveRelease, HostedFile
from .release_assets import API_VARIABLE, MIRROR_VARIABLE
from .workspace import Workspace

_KIND, _FORMAT = "list of archives", 1
# A tag is pushed before its files are built, and they are uploaded one by one.
_ASK_AGAIN_AFTER_S = 3600


@dataclass(frozen=True)
class KeptAnswer:
    version: str  # of the binding
    api: str  # a hash, since the address of a user's stand-in may hold a password
    asked_at: float
    release: ArchiveRelease | None  # None if the commit had no release with files

    @property
    def is_current(self) -> bool:
        """Whether it is recent, or lists the files of a release that was finished by then."""
        if 0 <= time.time() - self.asked_at < _ASK_AGAIN_AFTER_S:
            return True
        if self.release is None or not self.release.hosted:
            return False
        last_upload = max(file.uploaded_at for file in self.release.hosted.values())
        return self.asked_at - last_upload > _ASK_AGAIN_AFTER_S


def with_kept_answers(context: Context, cache: Cache) -> Context:
    """Adds what GitHub told earlier runs. This uses no network."""
    answers = {version: answer.release for version, answer in _kept_answers(cache).items()}
    if not answers.get(context.version) and (installed := _installed_archive(context)):
        answers[context.version] = installed
    return replace(context, discovered=answers)


def _installed_archive(context: Context) -> ArchiveRelease | None:
    """The archive that the target's engine came from. An install outlives the cache that found it."""
    target = context.machine.target
    if context.version in recipes.archive_releases().releases or target is None or not target.exists:
        return None
    receipt = read_receipt(Layout(target))
    if receipt is None or receipt.libraries is None or receipt.engine_version != context.version:
        return None
    archive = receipt.libraries
    named = re.match(r"llama-(b\d+)-bin-", archive.name)
    if named is None or not describes_installed(receipt, Layout(target)):
        return None
    return ArchiveRelease("", named[1], builds=(), hosted={archive.name: HostedFile(0, archive.sha256, 0)})


def with_hosts_answer(context: Context, workspace: Workspace, *, may_ask: bool) -> Context:
    """Adds the archives of the context's release, unless they are known or GitHub does not answer."""
    version = context.version
    if workspace.offline or not _is_worth_asking(context):
        return context
    kept = _kept_answers(workspace.cache).get(version)
    if kept and kept.is_current:
        return context
    answer = _new_answer(version, workspace, may_ask=may_ask)
    if answer is None:
        return context
    return replace(context, discovered=context.discovered | {version: answer.release})


@lru_cache(maxsize=8)
def _new_answer(version: str, workspace: Workspace, *, may_ask: bool) -> KeptAnswer | None:
    """Asks and keeps the answer, or says why there is none. A run that plans twice does so once."""
    if not may_ask:
        workspace.progress.say(f"setup will ask GitHub whether llama.cpp has archives for release {version}.")
        return None
    try:
        answer = KeptAnswer(version, _api(), time.time(), _ask(version, workspace))
    except DoctorError as error:
        cause = error.findings[0]
        if cause.has("stops-setup"):
            raise
        workspace.progress.say(
            f"llama.cpp's archives for release {version} could not be looked up, "
            f"so the plan has only those that are known. {cause.message}{_advice(cause)}"
        )
        return None
    write_document(workspace.cache.writable("downloads", f"archives-{version}.json"), _KIND, _FORMAT, answer)
    return answer


def _advice(cause: Finding) -> str:
    return f" {cause.fix.text}" if cause.fix else ""


def _ask(version: str, workspace: Workspace) -> ArchiveRelease | None:
    from . import archive_lookup, github_api

    # First, since reading the commit may take a download of 80 MB.
    github_api.require_requests_left(archive_lookup.MOST_REQUESTS, workspace)
    commit = archive_lookup.engine_commit(version, workspace)
    return archive_lookup.release_of_commit(commit, workspace) if commit else None


def _is_worth_asking(context: Context) -> bool:
    request, version = context.request, context.version
    if request.names_engine or not takes_ready_made(request) or not _uses_the_api() or _is_in_table(version):
        return False
    platform = context.machine.system.platform
    return any(build.covers(version) and platform in build.platforms for build in recipes.archives().builds)


def _is_in_table(version: str) -> bool:
    release = recipes.archive_releases().releases.get(version)
    return release is not None and not release.expected_only


def _uses_the_api() -> bool:
    """A user who has a mirror or a table, and no stand-in for the API, does not want GitHub asked."""
    if _setting(API_VARIABLE):
        return True
    return not (_setting(MIRROR_VARIABLE) or _setting(recipes.TABLE_VARIABLE))


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _api() -> str:
    return digest_of(_setting(API_VARIABLE))


def _kept_answers(cache: Cache) -> dict[str, KeptAnswer]:
    if not _uses_the_api():
        return {}
    answers = []
    for path in cache.path("downloads", "").glob("archives-*.json"):
        with suppress(DoctorError):  # a damaged answer is asked for again
            answers.append(read_record(path, _KIND, _FORMAT, KeptAnswer))
    return {kept.version: kept for kept in answers if kept.api == _api() and not _is_in_table(kept.version)}
