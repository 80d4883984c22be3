"""Which of a fork's wheels to try on a machine, best first, and what to say when none suits it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import recipes
from ..errors import usage_error
from ..facts import Backend, Machine
from ..findings import Finding, finding, has_error
from ..recipe_schema import ForkBuild, ForkRecipe
from ..versions import at_least, major, major_minor, numbers
from . import cuda_rules
from .backends import rules_of
from .fork_wheels import ForkWheel, build_objection, is_for_python, wheel_objection
from .plan import Context, CudaPlan, Plan, Release, SetupRequest, SourceBuild
from .planner import make_plan
from .ready_made import toolkits_with_runtime
from .release import is_allowed, newest_known, public_version
from .shortcuts import setup_command
from .windows import visual_cpp_obstacle

# Each try is a download of hundreds of megabytes.
_MOST_TRIES_OF_A_RELEASE = 2


def fork_named(name: str) -> ForkRecipe:
    """The fork that --fork names, in any case."""
    if fork := recipes.forks().get(name.lower()):
        return fork
    raise usage_error(f"--fork {name!r} is not a known fork. The known ones: {', '.join(recipes.forks())}.")


def fork_plans(fork: ForkRecipe, machine: Machine, request: SetupRequest) -> list[Plan]:
    """Plans for the best backend and for one that could stand in. `plan_for` adds the release."""
    # The wheels are finished, so nothing about building one applies.
    variables = {name: value for name, value in machine.variables.items() if name != "CMAKE_ARGS"}
    context = Context(
        replace(machine, variables=variables),
        replace(request, wheel=fork.repository),
        Release(newest_known(), ""),
    )
    plans = [make_plan(context)]
    best = plans[0].backend
    if not (request.backend or request.cuda_arch or best == "cpu" or has_error(plans[0].findings)):
        cause = finding("no-fork-wheel", f"The fork has no {_title(best)} wheel for this machine.")
        other = make_plan(replace(context, failed_backends={best: cause}))
        if (
            other.backend != best
            and rules_of(other.backend).serves_any_vendor
            and not has_error(other.findings)
        ):
            plans.append(other)
    return [_for_a_finished_wheel(plan, fork, machine) for plan in plans]


def _for_a_finished_wheel(plan: Plan, fork: ForkRecipe, machine: Machine) -> Plan:
    notes = plan.build.notes
    return replace(
        plan,
        fork=fork.repository,
        build=SourceBuild(run_environment=plan.build.run_environment),
        defines={},
        findings=tuple(found for found in plan.findings if found.severity != "info" or found not in notes),
        proof_obstacle=plan.proof_obstacle or visual_cpp_obstacle(machine),
    )


def _title(backend: Backend) -> str:
    return recipes.backends()[backend].title


@dataclass(frozen=True, kw_only=True)
class ForkChoice:
    """Everything that decides among one fork's wheels."""

    fork: ForkRecipe
    machine: Machine
    request: SetupRequest
    plans: Sequence[Plan]  # from `fork_plans`
    installed: str | None = None  # the release of this same fork that the target has
    allowed_releases: str = ""

    @property
    def kept(self) -> Release | None:
        """The release that is asked for, locked or installed. Only one that is asked for is fixed."""
        asked, lock = self.request.engine_version, self.machine.project_pin
        if asked is not None:
            if version := public_version(asked):
                return Release(version, "asked for")
            raise usage_error(f"--engine-version {asked!r} is not a version, such as the fork's 0.3.48.")
        if self.request.upgrade:
            return None
        if lock and (version := public_version(lock.version)):
            return Release(version, f"locked in {lock.file}", fixed=False)
        if self.installed and is_allowed(self.installed, self.allowed_releases):
            return Release(self.installed, "the installed release", fixed=False)
        return None

    def may_keep_installed(self) -> bool:
        """Whether the installed release is the kept one, or may stay if there is nothing to upgrade to."""
        if kept := self.kept:
            return kept.version == self.installed
        return bool(self.installed and is_allowed(self.installed, self.allowed_releases))

    @property
    def _cards(self) -> list[str]:
        asked = self.request.cuda_arch
        if asked and asked.strip().lower() not in ("all", "all-major", "native"):
            return [cuda_rules.number_of(name) for name in cuda_rules.parse_architectures(asked)]
        return list(cuda_rules.visible_cards(self.machine))

    @property
    def _backends(self) -> list[Backend]:
        return [plan.backend for plan in self.plans]

    def _of_this_kind(self, wheels: Sequence[ForkWheel]) -> list[ForkWheel]:
        platform = self.machine.system.platform
        return [each for each in wheels if each.platform == platform and each.build.backend in self._backends]

    def suitable(self, wheels: Sequence[ForkWheel]) -> list[ForkWheel]:
        return [
            wheel
            for wheel in self._of_this_kind(wheels)
            if is_for_python(wheel, self.machine) and not wheel_objection(wheel, self.machine, self._cards)
        ]

    def _versions(self, wheels: Sequence[ForkWheel]) -> list[str]:
        """The allowed releases with a suitable wheel, from the nearest to the kept one, or the newest."""
        kept = self.kept
        usable = {wheel.version for wheel in self.suitable(wheels)}
        usable = {
            version
            for version in usable
            if is_allowed(version, self.allowed_releases) or (kept and version == kept.version)
        }
        newest_first = sorted(usable, key=numbers, reverse=True)
        if kept is None:
            return newest_first
        every = sorted({kept.version, *(wheel.version for wheel in wheels)}, key=numbers)
        return sorted(newest_first, key=lambda version: abs(every.index(version) - every.index(kept.version)))

    def to_try(self, wheels: Sequence[ForkWheel]) -> list[ForkWheel]:
        """The best wheels of the chosen release, and then one of the next, unless the release is fixed."""
        kept, versions = self.kept, self._versions(wheels)
        if kept and kept.fixed:
            versions = [version for version in versions if version == kept.version]
        # Sorting is stable, so of equal wheels the later upload comes first.
        suitable = sorted(self.suitable(wheels), key=lambda wheel: wheel.date, reverse=True)
        best: dict[tuple[str, str], ForkWheel] = {}
        for wheel in sorted(suitable, key=self._drawbacks):
            best.setdefault((wheel.version, wheel.build.name), wheel)
        ranked = [wheel for version in versions for wheel in best.values() if wheel.version == version]
        first = [wheel for wheel in ranked if wheel.version == versions[0]]
        others = sorted(ranked[len(first) :], key=lambda wheel: not wheel.is_described)
        return [*first[:_MOST_TRIES_OF_A_RELEASE], *others[:1]]

    def is_settled_by(self, wheels: Sequence[ForkWheel]) -> bool:
        """Whether releases older than all of these could not change the choice."""
        kept, versions = self.kept, self._versions(wheels)
        if not versions:
            return False
        needed = [numbers(versions[0])]
        if kept:
            needed.append(numbers(kept.version))
        return min(numbers(wheel.version) for wheel in wheels) < min(needed)

    def _drawbacks(self, wheel: ForkWheel) -> tuple[int, ...]:
        """A sort key, with the gravest drawback first."""
        build = wheel.build
        rank, slower_cpu = self._backends.index(build.backend), -len(wheel.cpu_features)
        if build.cuda is None:
            return rank, not wheel.is_described, slower_cpu
        cuda_major, cuda_minor = numbers(build.cuda)
        runtime = self.runtime_here(build)
        runtime_minor = cuda_minor
        if runtime:
            runtime_minor = (*numbers(runtime), 0, 0)[1]
        elif fetched := recipes.toolchains().get(f"cuda-runtime-{cuda_major}"):
            runtime_minor = numbers(fetched.version)[1]
        return (
            rank,
            major(pytorchs_cuda(self.machine) or "") != str(cuda_major),
            not wheel.is_described,
            runtime is None,
            -cuda_major,
            cuda_minor > runtime_minor,  # it may call functions that the runtime lacks
            abs(cuda_minor - runtime_minor),
            slower_cpu,
        )

    def runtime_here(self, build: ForkBuild) -> str | None:
        """The version of the cudart and cuBLAS, PyTorch's or a toolkit's, that a CUDA build would use."""
        cuda_major, pytorchs = major(build.cuda or ""), pytorchs_cuda(self.machine)
        if pytorchs and major(pytorchs) == cuda_major:
            return pytorchs
        return next((toolkit.version for toolkit in toolkits_with_runtime(self.machine, cuda_major)), None)

    def plan_for(self, wheel: ForkWheel) -> Plan:
        plan = self.plans[self._backends.index(wheel.build.backend)]
        cuda = None
        if wheel.build.cuda:
            cuda = CudaPlan(wheel.build.cuda, cuda_rules.in_order(map(cuda_rules.spelled, self._cards)))
        return replace(plan, release=self._release(wheel.version), build=replace(plan.build, cuda=cuda))

    def _release(self, version: str) -> Release:
        kept = self.kept
        if kept and kept.version == version:
            return kept
        reason = "the fork's newest with a wheel for this machine"
        if kept:
            reason = f"the nearest to {kept.version} ({kept.reason}) with a wheel for this machine"
        if self.allowed_releases:
            reason += f", within the project's {self.allowed_releases}"
        return Release(version, reason, fixed=False)

    def refusal(self, wheels: Sequence[ForkWheel]) -> Finding:
        """Why none of the wheels is tried, and what can be done."""
        kept, suitable = self.kept, self.suitable(wheels)
        if kept and (versions := self._versions(wheels)):
            message = (
                f"Release {kept.version} of the fork {self.fork.repository} has no wheel for this machine."
            )
            named = [wheel for wheel in wheels if wheel.version == kept.version]
            reasons = self._reasons(named) if named else ["The fork has published no files with that number."]
            remedy = f"Take {versions[0]}, the nearest that has one."
            commands = [self._command_for(versions[0])]
            return finding("no-fork-wheel", message, evidence=reasons, remedy=remedy, commands=commands)
        if suitable:
            newest = max((wheel.version for wheel in suitable), key=numbers)
            message = (
                f"The project asks for {self.allowed_releases}, and no such release of the fork "
                f"{self.fork.repository} has a wheel for this machine. The fork has numbers of its own."
            )
            remedy = f"Make the project allow the fork's {newest}, or overrule its range:"
            return finding("no-fork-wheel", message, remedy=remedy, commands=[self._command_for(newest)])
        return self._none_suits(self._reasons(wheels))

    def _command_for(self, version: str) -> str:
        return setup_command(replace(self.request, engine_version=version, upgrade=False), self.machine)

    def _reasons(self, wheels: Sequence[ForkWheel]) -> list[str]:
        of_this_kind = self._of_this_kind(wheels)
        if not of_this_kind:
            return [self._other_kinds([wheel.build for wheel in wheels])]
        for_python = [wheel for wheel in of_this_kind if is_for_python(wheel, self.machine)]
        if not for_python:
            return [self._other_pythons([wheel.python or "" for wheel in of_this_kind])]
        by_age = sorted(for_python, key=lambda wheel: numbers(wheel.version))
        reasons = {wheel.build.name: wheel_objection(wheel, self.machine, self._cards) for wheel in by_age}
        return [f"{name}: {reason}." for name, reason in sorted(reasons.items())]

    def _other_kinds(self, builds: Sequence[ForkBuild]) -> str:
        platform = self.machine.system.platform
        wanted = " or ".join(map(_title, self._backends))
        offered = sorted({_title(build.backend) for build in builds if platform in build.platforms})
        if offered:
            return f"It has no {wanted} wheel for {platform}, only {' and '.join(offered)}."
        return f"It has no wheel for {platform}."

    def _other_pythons(self, pythons: Sequence[str]) -> str:
        assert self.machine.target is not None
        offered = ", ".join(sorted(set(pythons), key=numbers))
        return f"It has none for Python {major_minor(self.machine.target.version)}; use one of {offered}."

    def _none_suits(self, reasons: Sequence[str]) -> Finding:
        repository = self.fork.repository
        leaving = "add --replace-fork" if self.installed else "leave out --fork"
        remedy = (
            f"Compile the fork with pip wheel, as github.com/{repository} "
            "describes. Then llama-doctor setup --wheel FILE proves that, and installs it if it passes. "
            f"If the application does not need the fork, run setup and {leaving}."
        )
        message = f"No wheel of the fork {repository} suits this machine."
        return finding("no-fork-wheel", message, evidence=reasons, remedy=remedy)

    def refusal_by_table(self) -> Finding | None:
        """Why no build that our table describes could suit. This needs no list of the releases."""
        platform, target = self.machine.system.platform, self.machine.target
        builds = [
            each for each in self.fork.builds if platform in each.platforms and each.backend in self._backends
        ]
        if not builds:
            return self._none_suits([self._other_kinds(self.fork.builds)])
        if target and not at_least(target.version, min(self.fork.pythons, key=numbers)):
            return self._none_suits([self._other_pythons(self.fork.pythons)])
        reasons = [(build.name, build_objection(build, self.machine, self._cards)) for build in builds]
        if all(reason for _, reason in reasons):
            return self._none_suits([f"{name}: {reason}." for name, reason in dict(reasons).items()])
        return None


def pytorchs_cuda(machine: Machine) -> str | None:
    """The version of PyTorch's CUDA runtime, from NVIDIA's wheel or else from PyTorch's own label."""
    packages = machine.target.packages if machine.target else {}
    label = packages.get("torch", "").partition("+cu")[2]
    if label.isdecimal():
        return f"{label[:-1]}.{label[-1]}"
    runtimes = [version for name, version in packages.items() if name.startswith("nvidia-cuda-runtime")]
    return max(map(major_minor, runtimes), key=numbers, default=None)
