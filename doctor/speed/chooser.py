"""Looking at the machine for each model that an application loads under `run`."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..diagnosis.watching.records import is_running
from ..engine_facts import Engine
from ..engines.inspection import inspect_installation, with_libraries
from ..errors import DoctorError
from ..facts import ENGINE, Machine, Target
from ..findings import GpuPolicy, by_severity, has_error
from ..machine import live
from ..machine.interpreter import probe_target
from ..machine.observing import probe_machine
from ..machine.seam import Host, Recorder
from ..models.devices import Capacity
from ..models.soundness import examine_for
from ..models.stores import StoredModel
from ..models.survey import FitOptions, SurveyedModel, survey_of
from ..planning.subject import Subject
from .steering import EngineLocation, LlamaCall, Steering, steer

# The kinds of answers that are slow to get. Of them, only NVML's and Vulkan's tell the free memory.
_SLOW_KINDS = ("query", "cpu_info", "os_release")


@dataclass(frozen=True, kw_only=True)
class _Claim:
    """The memory of a model that is still loading, which the driver may not count yet."""

    pid: int
    file: Path  # which the application removes when the model has loaded
    devices: list[str] | None
    variables: dict[str, str]
    left_free: tuple[int, ...]


class Chooser:
    """Chooses for one call at a time. What does not change during a run is looked at only once."""

    def __init__(self, policy: GpuPolicy, left_to_us: set[str]) -> None:
        self._policy, self._left_to_us = policy.not_required(), left_to_us
        self._first_answers = Recorder(live.answer)
        self._machine: Machine | None = None
        self._engines: dict[tuple[str, str], Engine] = {}
        self._claims: list[_Claim] = []
        self._inspecting, self._choosing = threading.Lock(), threading.Lock()

    def machine(self) -> Machine:
        """The machine as it was when it was first asked for."""
        if self._machine is None:
            self._machine = probe_machine(Host(self._first_answers), None, build_tools=False)
        return self._machine

    def engine(self, location: EngineLocation) -> Engine:
        key = (location.python, location.package)
        with self._inspecting:
            if key not in self._engines:
                target = self._target(location.python)
                machine = replace(self.machine(), target=target, variables=location.variables)
                self._engines[key] = inspect_installation(machine, location.package)
            return self._engines[key]

    def choose(self, call: LlamaCall, claim_file: Path) -> Steering:
        """Raises DoctorError for a model that is unsound, or that nothing fits."""
        with self._choosing:
            # Before the memory is read, so that a model which finishes loading meanwhile is still counted.
            self._claims = [claim for claim in self._claims if _still_loading(claim)]
            steering = steer(call, self._surveyed(call), self._left_to_us)
            claim = _Claim(
                pid=call.pid,
                file=claim_file,
                devices=call.devices,
                variables=call.variables,
                left_free=steering.left_free,
            )
            self._claims.append(claim)
            return steering

    def _surveyed(self, call: LlamaCall) -> SurveyedModel:
        engine, target = self.engine(call), self._target(call.python)
        libraries = Path(call.library).parent
        if os.path.isfile(call.library) and str(libraries) != engine.library_dir:
            engine = with_libraries(engine, libraries, target)
        # A renamed or vendored copy has no metadata under the usual name.
        if target and call.version and call.version != (target.engine_version or "").partition("+")[0]:
            target = replace(target, packages={**target.packages, ENGINE: call.version})
        machine = replace(self._machine_now(engine), target=target, variables=call.variables)
        cores = min(machine.resources.cores_usable, call.cores or machine.resources.cores_usable)
        machine = replace(machine, resources=replace(machine.resources, cores_usable=cores))
        model = StoredModel(call.path, Path(call.path))
        subject = Subject(machine, engine, self._policy)
        examined = examine_for(model.path, subject, ask_engine=False)
        if examined.network is None or has_error(examined.findings):
            raise DoctorError(*by_severity(examined.findings))
        seen = survey_of(subject, {model: examined}, FitOptions(policy=self._policy), live=True)
        seen = replace(seen, capacity=self._unclaimed(seen.capacity, call))
        return SurveyedModel(model, examined.network, seen)

    def _target(self, python: str) -> Target | None:
        with suppress(DoctorError):  # A program that embeds Python may have no interpreter to ask.
            return probe_target(Host(self._first_answers), python)
        return None

    def _machine_now(self, engine: Engine) -> Machine:
        """The machine with its free memory read again."""
        asked_again = set()
        if self.machine().nvidia.cards:
            asked_again.add("nvml")
        if engine.binary is None or set(engine.binary.gpu_backends) - {"cuda", "metal"}:
            asked_again.add("vulkan")

        def answer(kind: str, arguments: Sequence[str]) -> Any:
            if kind in _SLOW_KINDS and asked_again.isdisjoint(arguments):
                return self._first_answers(kind, arguments)
            return live.answer(kind, arguments)

        return probe_machine(Host(Recorder(answer)), None, build_tools=False)

    def _unclaimed(self, capacity: Capacity, call: LlamaCall) -> Capacity:
        devices = list(capacity.devices)
        for claim in self._claims:
            if (claim.devices, claim.variables) == (call.devices, call.variables):
                for index, left in enumerate(claim.left_free[: len(devices)]):
                    devices[index] = replace(devices[index], free_bytes=min(devices[index].free_bytes, left))
        return replace(capacity, devices=tuple(devices))


def _still_loading(claim: _Claim) -> bool:
    return claim.file.exists() and is_running(claim.pid)
