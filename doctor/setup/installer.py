"""How setup is asked to run, and what it has to report."""

import sys
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

from ..documents import file_sha256, other_owner
from ..engines.binaries import inspect_path
from ..engines.inspection import dlls_of, gpu_engine_lost
from ..engines.receipt import (
    Receipt,
    add_proof_memory,
    libraries_digest,
    read_receipt,
    receipt_path,
    write_receipt,
)
from ..engines.shared_runtimes import neighbours_of
from ..engines.site_packages import PACKAGE, Layout, library_dir_of, record_rows
from ..errors import DoctorError
from ..evidence.proof.generation import ProofJob, proof_threads
from ..evidence.proof.judgement import Expectation, Proof
from ..evidence.proof.neighbours import prove_beside
from ..evidence.proof.pairing import check_pairing, without_mismatched_mtmd
from ..evidence.proof.proving import prove
from ..facts import ENGINE, Machine
from ..findings import Finding, Verdict, by_severity, finding, has_error
from ..machine.gpus import usable_gpus
from ..machine.processes import DEFAULT_TIMEOUT_S
from ..machine.redaction import without_credentials
from ..planning.compatibility import incompatibilities, slow_cpu_notes
from ..planning.plan import SetupRequest
from ..planning.windows import app_control_findings, runtime_findings, with_dll_causes
from ..sources.proposal import Proposal
from ..sources.runtime_libraries import missing_openmp, with_cuda_runtime
from ..sources.source import Source
from ..sources.wheel_cache import Wheel
from . import transaction
from .dependencies import missing_dependencies
from .pinning import Pin
from .staging import Stage, stage_engine, stage_loader, stage_runtime, stage_wheel, staged_hashes

if TYPE_CHECKING:
    from ..planning.model_releases import Name


@dataclass(frozen=True, kw_only=True)
class SetupOptions:
    """How to run setup. The SetupRequest says which engine to install."""

    python: str | None = None
    hardware: Machine | None = None  # the profile of --for
    proof: bool = True
    dry_run: bool = False
    timeout_s: float = DEFAULT_TIMEOUT_S
    pin: bool = False
    pin_file: Path | None = None
    # An application's range of releases, empty for any. With one, the working folder's project is not read.
    releases: str | None = None
    model_names: "tuple[Name, ...]" = ()  # which the release must know
    private_place: Path | None = None  # takes the packages in place of the environment's site-packages


@dataclass(kw_only=True)
class SetupState:
    """Filled in as setup goes, so that a failure can still be reported with its plan and proof."""

    proposal: Proposal | None = None
    verdict: Verdict = "unknown"
    proof: Proof = field(default_factory=Proof)
    notes: list[Finding] = field(default_factory=list)
    pin: Pin | None = None
    installed: bool = False  # the planned engine is in place, whether or not this run put it there
    extras: tuple[str, ...] = ()
    is_fork: bool = False
    changed: bool = False
    added: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Installer:
    """Each method records its result in `state`, and raises with the environment unchanged if it fails."""

    source: Source
    layout: Layout
    request: SetupRequest
    bounds: tuple[str, ...]  # the project's, on the engine's dependencies, such as "numpy<2"
    options: SetupOptions
    state: SetupState

    def confirm_installed(self, folder: Path) -> None:
        """Proves the engine that is in place, and adds the packages that it lacks."""
        layout, progress = self.layout, self.source.wanted.workspace.progress
        stage = Stage(folder / "r", layout)
        notes = self._stage_dependencies(layout.engine_metadata()[0], stage, folder)
        if stage.metadata_folders():
            with transaction.exclusively(layout, progress), transaction.installing(stage) as journal:
                notes += self._prove(layout.site_packages, first_import=True)
            self.state.changed = True
            self.state.added = tuple(f"{change.name} {change.version}" for change in journal.changes)
        else:
            notes += self._prove(layout.site_packages)
        self.state.notes += notes
        receipt = read_receipt(layout)
        if receipt and self.request.declines_gpu and self._with_declined_gpus(receipt) != receipt:
            with transaction.exclusively(layout, progress):
                if read_receipt(layout) == receipt:  # no other setup has come between
                    write_receipt(receipt_path(layout), self._with_declined_gpus(receipt))

    def install(self, wheel: Wheel, folder: Path) -> None:
        layout, progress = self.layout, self.source.wanted.workspace.progress
        stage = Stage(folder / "r", layout)
        notes = self._stage(wheel, stage, folder)
        notes += self._prove_staged(stage)
        cards = tuple(card.name for card in self.source.wanted.machine.nvidia.cards)
        add_proof_memory(stage.mirror(receipt_path(layout)), cards, self.state.proof.bytes_on_each_device)
        with transaction.exclusively(layout, progress):
            self._keep_gpu_engine(stage)
            with transaction.installing(stage) as journal:
                notes += self._prove(layout.site_packages, first_import=True)
        self.state.notes += notes
        self.state.changed = True
        added = [change for change in journal.changes if change.name != ENGINE]
        self.state.added = tuple(f"{change.name} {change.version}" for change in added)

    def _keep_gpu_engine(self, stage: Stage) -> None:
        """Raises if a CPU engine would replace a GPU engine.

        The plan was checked for that, but another run may have installed one since,
        and this source may not be the one that was planned.
        """
        wanted = self.source.wanted
        if self.request.declines_gpu or wanted.plan.backend != "cpu":
            return
        lost = gpu_engine_lost(replace(wanted.machine, target=self.layout.target))
        if lost and not inspect_path(stage.library_dir).gpu_backends:
            raise DoctorError(*lost)

    def _stage(self, wheel: Wheel, stage: Stage, folder: Path) -> list[Finding]:
        wanted, request = self.source.wanted, self.request
        machine = replace(wanted.machine, target=self.layout.target)
        metadata = stage_engine(wheel, stage, wanted.workspace)
        binary = inspect_path(stage.library_dir)
        problems = incompatibilities(binary, machine, wanted.plan.build.run_environment)
        # A card left out by an explicit --cuda-arch is the user's choice; the proof has the last word.
        allowed = ["cuda-arch-not-built"] if request.cuda_arch else []
        if fatal := [found for found in problems if found.severity == "error" and found.code not in allowed]:
            raise DoctorError(*fatal)
        runtime, runtime_notes = with_cuda_runtime(
            wheel, binary, stage.library_dir, machine, wanted.workspace
        )
        stage_runtime(runtime, metadata, stage)
        stage_runtime(missing_openmp(binary, stage.library_dir, machine, wanted.workspace), metadata, stage)
        wheel_notes = [*wheel.notes, *self._settle_pairing(wheel, stage)]
        stage_loader(metadata, stage)
        dependency_notes = self._stage_dependencies(metadata, stage, folder)
        receipt = self._with_declined_gpus(self._receipt(wheel, metadata, stage))
        write_receipt(stage.mirror(receipt_path(self.layout)), receipt)
        warnings = [problem.at("warning") for problem in problems]
        return [*wheel_notes, *warnings, *slow_cpu_notes(binary, machine), *runtime_notes, *dependency_notes]

    def _stage_dependencies(self, metadata: Path, stage: Stage, folder: Path) -> list[Finding]:
        request, workspace = self.request, self.source.wanted.workspace
        supply = self.source.dependencies(folder)
        dependencies, notes = missing_dependencies(
            metadata, self.layout, folder, workspace, supply, request.extras, self.bounds
        )
        for dependency in dependencies:
            stage_wheel(dependency, stage, workspace)
        return notes

    def _with_declined_gpus(self, receipt: Receipt) -> Receipt:
        """Records the GPUs that --backend cpu declines. A GPU that is added later is not among them."""
        if not self.request.declines_gpu:
            return receipt
        earlier = read_receipt(self.layout)
        gpus = usable_gpus(self.source.wanted.machine, self.request.policy)
        names = {gpu.name for gpu in gpus}
        if earlier:
            names.update(earlier.declined_gpus)
        return replace(receipt, gpu_declined=bool(names), declined_gpus=tuple(sorted(names)))

    def _settle_pairing(self, wheel: Wheel, stage: Stage) -> list[Finding]:
        """Checks libraries against the binding, if they could not load where the wheel was made."""
        if wheel.pending_pairing is None:
            return []
        version = self.source.wanted.plan.release.version
        found = check_pairing(sys.executable, stage.library_dir.parent, version, wheel.pending_pairing.commit)
        if has_error(found):
            raise DoctorError(*found)
        return without_mismatched_mtmd(found, stage.library_dir)

    def _prove_staged(self, stage: Stage) -> list[Finding]:
        """Proves the staged files. DLLs are looked for first: Windows does not say which one is at fault."""
        machine = replace(self.source.wanted.machine, target=self.layout.target)
        dlls = dlls_of(stage.library_dir, self.layout.target)
        notes = [*runtime_findings(dlls, machine), *app_control_findings(dlls, machine)]
        if self.options.proof and has_error(notes):
            raise DoctorError(*notes)
        try:
            proved = self._prove(stage.site_packages, staged=True)
        except DoctorError as error:
            raise DoctorError(*with_dll_causes(error.findings, dlls, machine)) from None
        # An error is left only under --no-proof, which installs all the same.
        return [
            *(note.at_most_warning() for note in notes),
            *(note for note in proved if note.code.startswith("neighbour-")),
        ]

    def _receipt(self, wheel: Wheel, metadata: Path, stage: Stage) -> Receipt:
        plan = self.source.wanted.plan
        cmake_args = plan.cmake_args if wheel.origin == "source" else []
        return Receipt(
            installed_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            engine_version=plan.release.version,
            backend=plan.backend,
            gpu_declined=False,
            origin=wheel.origin,
            plan_fingerprint=plan.fingerprint,
            wheel_sha256=wheel.sha256,
            record_sha256=file_sha256(metadata / "RECORD"),
            cmake_args=tuple(map(without_credentials, cmake_args)),
            run_environment=plan.build.run_environment,
            libraries_sha256=libraries_digest(stage.site_packages, staged_hashes(metadata)),
            wheelhouse=wheel.wheelhouse,
            libraries=wheel.libraries,
            files=tuple((name, digest, size) for name, digest, size in record_rows(metadata)),
        )

    def _prove(
        self, site_packages: Path, *, staged: bool = False, first_import: bool = False
    ) -> list[Finding]:
        """Raises unless the backend that was planned really ran."""
        if not self.options.proof:
            return [finding("proof-skipped", "The proof was skipped, so offload is unproven.")]
        wanted = self.source.wanted
        machine, gpu = replace(wanted.machine, target=self.layout.target), wanted.plan.backend != "cpu"
        gpu_layers = -1 if gpu else 0
        first_on_path: tuple[Path, ...] = (site_packages,) if staged else ()
        if self.options.private_place:
            first_on_path += (self.options.private_place,)
        job = ProofJob(
            python=self.layout.target.python,
            threads=proof_threads(machine.resources),
            gpu_layers=gpu_layers,
            timeout_s=self.options.timeout_s,
            first_on_path=first_on_path,
            environment=wanted.plan.build.run_environment,
            # Root's bytecode would be in the way of the environment's owner.
            write_bytecode=first_import and not other_owner(site_packages),
        )
        expectation = Expectation(gpu=gpu, policy=self.request.policy, package_in=site_packages)
        result = prove(job, machine, expectation, wanted.workspace.progress, again=first_import)
        self.state.verdict, self.state.proof = result.verdict, result.proof
        if has_error(result.findings):
            raise DoctorError(*result.findings)
        notes = [
            found for found in result.findings if found.code not in ("no-gpu-present", "gpu-layers-zero")
        ]
        if first_import:  # these files have been through the rest, where they were staged
            return notes
        library_dir = library_dir_of(site_packages / PACKAGE)
        neighbours = neighbours_of(inspect_path(library_dir), library_dir, self.layout.target)
        _, beside = prove_beside(
            neighbours, result.verdict, job, machine, expectation, wanted.workspace.progress
        )
        if has_error(beside):
            raise DoctorError(*by_severity(beside))
        return [*notes, *beside]
