"""The work of ensure_engine(): judge the engine that is there, and run setup if it will not do."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from . import api, api_arguments
from .cache import Cache, hold_lock
from .engines.binaries import inspect_path
from .engines.forks import fork_of
from .engines.receipt import receipt_at
from .engines.requirements import absent_requirements
from .engines.site_packages import PACKAGE, Layout, library_dir_of, metadata_in, name_and_version
from .errors import DoctorError, InputError, usage_error
from .evidence.proof.caller import Caller, imported_package, this_process
from .facts import ENGINE
from .findings import OFFLOADED, Finding, Fix, GpuPolicy, by_severity, finding, has_error
from .launch_record import LaunchRecord, private_packages, read_launch, use_private_packages, write_launch
from .machine.observing import live_host, probe_machine
from .machine.system import probe_system
from .models.needs import model_names
from .models.soundness import check_file, examine
from .models.stores import locate
from .planning.drivers import software_device_environment
from .planning.plan import SetupRequest
from .planning.release import VersionRange, is_allowed
from .progress import EventProgress, Progress, ProgressEvent
from .report import Report
from .setup.installer import SetupOptions, SetupState
from .setup.preconditions import refusal
from .setup.private_place import add_packages, may_change, with_packages_in
from .setup.steps import Questions, run_setup
from .sources.proposal import fallback_notes, refuse_contradictions
from .sources.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """ensure_engine()'s arguments, checked."""

    request: SetupRequest
    releases: str  # a range; empty allows all
    model: Path | None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Wishes":
        request = SetupRequest(
            extras=tuple(arguments["extras"]),
            no_compile=not api_arguments.flag(arguments["compile"], "compile"),
            cpu_fallback=arguments["cpu_fallback"] is None
            or api_arguments.flag(arguments["cpu_fallback"], "cpu_fallback"),
            policy=api_arguments.policy(required=False, allow_software=arguments["allow_software_gpu"]),
        )
        refuse_contradictions(request)
        return cls(request=request, releases=_range(arguments["release"]), model=_sound(arguments["model"]))


def _range(release: object) -> str:
    if release is None:
        return ""
    if isinstance(release, str):
        with suppress(InvalidVersion):
            return f"=={Version(release).public}"
        with suppress(ValueError):
            return str(VersionRange.parse(release))
    raise usage_error(f"release must be a version or a range, as in '>=0.3.30,<0.4', not {release!r}.")


def _sound(model: object) -> Path | None:
    if model is None:
        return None
    path = locate(api_arguments.file_name(model, "model")).path.absolute()
    if faults := [found for found in check_file(path) if found.severity == "error"]:
        raise InputError(*faults)
    return path


class _Cancelled(BaseException):
    """Carries the callback's exception past the handlers that would take it for a failed download."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def settle(
    wishes: Wishes, path: Path, callback: Callable[[ProgressEvent], object] | None
) -> tuple[Report, LaunchRecord | None]:
    """Ends with the best engine that can be had. If that works, its record is written to `path`."""

    def tell(event: ProgressEvent) -> None:
        try:
            if callback:
                callback(event)
        except Exception as error:
            raise _Cancelled(error) from None

    progress, folder = EventProgress(tell), path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with hold_lock(folder / "lock", progress), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            use_private_packages(folder)
            earlier = read_launch(path)
            if earlier and earlier.still_holds():  # Another launch has done the work meanwhile.
                return Report(earlier.verdict, earlier.findings), earlier
            report = _Launch(wishes, folder, progress).best_engine()
            if not report.ok:
                return report, None
            record = _record(report, wishes, earlier)
            write_launch(path, record)
            return report, record
    except DoctorError as error:
        return Report("failed", error.findings), None
    except OSError as error:
        return Report("failed", (refusal(error, folder),)), None
    except _Cancelled as cancelled:
        reason = cancelled.error
    raise reason


@dataclass(frozen=True)
class _Launch:
    wishes: Wishes
    folder: Path
    progress: Progress

    def best_engine(self) -> Report:
        caller = this_process()
        if caller.package is None:
            return self._install(caller, self.wishes.releases, self.wishes.request)
        present = self._judged(caller)
        releases, lacks = self._needed_releases(caller)
        runs = present.ok or present.verdict in (*OFFLOADED, "cpu")
        serves = runs and not has_error(lacks)
        if serves and present.ok:
            return _with(present, lacks)
        keeps_cpu = serves and present.verdict == "cpu" and self.wishes.request.cpu_fallback
        if obstacle := self._reason_to_keep(caller):
            causes = [*present.findings, obstacle]
        else:
            request = self.wishes.request
            if serves:  # A CPU engine would be no better than this one.
                request = replace(request, cpu_fallback=False)
            installed = self._install(caller, releases, request)
            if installed.verdict != "failed":
                return installed
            causes = list(installed.findings)
        if keeps_cpu:
            return Report("cpu", tuple(by_severity([*fallback_notes(causes), *lacks])), present.proof)
        return Report(
            present.verdict, tuple(by_severity([*lacks, *causes, *present.findings])), present.proof
        )

    def _judged(self, caller: Caller) -> Report:
        """Proves the engine that is there, once it has the packages that it and the extras need."""
        request, metadata = self.wishes.request, _metadata(caller)
        engine = Requirement(ENGINE)
        engine.extras = set(request.extras)
        notes = []
        # Reported first, so that cancelling here leaves nothing changed.
        with self.progress.task("Checking the installed engine"):
            if metadata and absent_requirements([engine], Layout(caller.target)):
                target = with_packages_in(self._private_place(caller), caller.target)
                workspace = Workspace(Cache.default(), self.progress, target_prefix=target.prefix)
                notes = add_packages(metadata, request.extras, Layout(target), workspace)
                use_private_packages(self.folder)
            with _variables(_needed_variables(GpuPolicy())):
                return _with(api.verify(allow_software_gpu=request.policy.allow_software), notes)

    def _needed_releases(self, caller: Caller) -> tuple[str, list[Finding]]:
        """The range to install from, and what the application needs that the present release lacks."""
        releases, version = self.wishes.releases, (caller.target.engine_version or "0").partition("+")[0]
        if not is_allowed(version, releases):
            message = f"{ENGINE} {version} is installed, and the application asks for {releases}."
            remedy = "Allow this release, or correct what stopped the other from being installed."
            return releases, [finding("engine-version-unsupported", message, remedy=remedy)]
        faults = self._model_findings()
        if any(found.code == "model-newer-than-runtime" for found in faults):
            releases = str(VersionRange.parse(releases) & VersionRange.parse(f">{version}"))
        return releases, faults

    def _model_findings(self) -> list[Finding]:
        if self.wishes.model is None:
            return []
        caller = this_process()
        if caller.package is None:
            return []
        variables = {}
        if caller.has_own_copy:
            variables["PYTHONPATH"] = os.pathsep.join(caller.target.import_path)
        with _variables(variables):
            return list(examine(self.wishes.model, probe_system(live_host()), caller.target).findings)

    def _reason_to_keep(self, caller: Caller) -> Finding | None:
        """Why the engine that this process would import may not be replaced."""
        assert caller.package is not None
        metadata = _metadata(caller)
        if metadata and (fork := fork_of(metadata)):
            return finding(
                "engine-kept", f"{fork.title} is installed. An application may need it, so it stays."
            )
        if PACKAGE in sys.modules:
            remedy = "Call ensure_engine() before llama_cpp is imported, and start the application again."
            return finding("engine-kept", "This process has already imported the engine.", remedy=remedy)
        if caller.has_own_copy and caller.package.parent != private_packages(self.folder):
            message = f"This process imports {caller.package}, which is not the environment's own engine."
            return finding("engine-kept", message, remedy="Take that copy off sys.path.")
        return None

    def _private_place(self, caller: Caller) -> Path | None:
        """The user's place for packages, if it is in use already or the environment may not be changed."""
        packages = private_packages(self.folder)
        if metadata_in(packages) or not may_change(caller.target):
            return packages
        return None

    def _install(self, caller: Caller, releases: str, request: SetupRequest) -> Report:
        names = model_names(self.wishes.model) if self.wishes.model else []
        options = SetupOptions(
            python=sys.executable,
            releases=releases,
            model_names=tuple(names),
            private_place=self._private_place(caller),
        )
        # An installer has removed the engine, and the cache may still hold all that it was made from.
        if caller.package is None and (version := self._earlier_release(releases)):
            again = replace(
                request, engine_version=version, offline=True, cpu_fallback=False, no_compile=True
            )
            report = self._setup(again, options)
            if report.ok:
                return report
            if report.verdict != "failed":  # It is back, but does not know the model.
                return self.best_engine()
        exact = VersionRange.parse(releases).only_version
        if exact and not is_allowed(exact, releases):
            exact = None
        return self._setup(replace(request, engine_version=exact), options)

    def _earlier_release(self, releases: str) -> str | None:
        records = filter(None, map(read_launch, self.folder.glob("launch-*.json")))
        latest = max(records, key=lambda record: record.written_at, default=None)
        if latest and latest.engine_version and is_allowed(latest.engine_version, releases):
            return latest.engine_version
        return None

    def _setup(self, request: SetupRequest, options: SetupOptions) -> Report:
        state = SetupState()
        try:
            run_setup(request, options, state, Questions(), self.progress)
        except DoctorError as error:
            state.notes[:0] = error.findings
        state.notes[:] = map(_in_the_apis_words, state.notes)
        if not state.installed:
            return Report("failed", tuple(by_severity(state.notes)))
        use_private_packages(self.folder)
        return Report(state.verdict, tuple(by_severity([*state.notes, *self._model_findings()])), state.proof)


def _in_the_apis_words(found: Finding) -> Finding:
    """The user of an application has passed no --no-compile, and so cannot leave it out."""
    if found.code != "no-ready-made-engine":
        return found
    message = found.message.replace("--no-compile", "compile=False")
    return replace(found, message=message, fix=Fix("Name an earlier release, or pass compile=True."))


def _with(report: Report, findings: list[Finding]) -> Report:
    return replace(report, findings=tuple(by_severity([*report.findings, *findings])))


def _metadata(caller: Caller) -> Path | None:
    """The metadata folder of the copy that this process imports."""
    if caller.package is None:
        return None
    return next(
        (path for path in metadata_in(caller.package.parent) if name_and_version(path)[0] == ENGINE), None
    )


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Sets variables for the child processes that start in the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _needed_variables(policy: GpuPolicy) -> dict[str, str]:
    """What the installed engine needs in order to see its device. The user's own values win."""
    needed: dict[str, str] = {}
    package = imported_package()
    if package and (receipt := receipt_at(package.parent / ".llama-doctor/receipt.json")):
        needed |= receipt.run_environment
    if policy.allow_software:
        needed |= software_device_environment(probe_machine(live_host(), None, build_tools=False))
    return {name: os.environ.get(name, value) for name, value in needed.items()}


def _record(report: Report, wishes: Wishes, earlier: LaunchRecord | None) -> LaunchRecord:
    failures = 0
    if any(found.code == "cpu-fallback" for found in report.findings):
        failures = earlier.gpu_failures + 1 if earlier else 1
    version = report.proof.engine_version if report.proof else None
    model = str(wishes.model) if wishes.model else None
    record = LaunchRecord(
        verdict=report.verdict,
        findings=report.findings,
        engine_version=version,
        model=model,
        environment=_needed_variables(wishes.request.policy),
        gpu_failures=failures,
        written_at=time.time(),
    )
    return replace(record, circumstances=record.circumstances_now())


def bundled_report() -> Report:
    """What the files of a frozen application's engine show. It has no Python for a proof or an install."""
    package = imported_package()
    backends = None
    if package:
        with suppress(InputError):
            binary = inspect_path(library_dir_of(package))
            backends = [*binary.gpu_backends, *binary.other_backends]
    if backends is None:
        message = "This frozen application has no engine that can be read, and none can be installed in it."
        remedy = "Install an engine in the environment that builds the application, and build it again."
        return Report("failed", (finding("shared-library-not-found", message, remedy=remedy),))
    if not backends:
        return Report("cpu", (finding("engine-kept", "The bundled engine has no GPU backend.").at("info"),))
    message = f"The bundled engine is built for {' and '.join(backends)}. load() checks where the layers go."
    return Report("unknown", (finding("engine-kept", message).at("info"),))
