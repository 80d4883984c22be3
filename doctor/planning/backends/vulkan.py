"""Vulkan, for any vendor's GPU."""

from collections.abc import Iterable
from dataclasses import replace
from types import MappingProxyType

from ... import recipes
from ...engine_facts import Binary
from ...facts import Machine
from ...findings import Finding, GpuPolicy, finding
from ...machine.gpus import Gpu, usable_gpus
from ..build_tools import install_commands, plain_build, prerequisite, provisionable, untried_notes
from ..cmake_options import UserArgs
from ..drivers import permission_problem, probe_failures, software_device_environment, vulkan_devices
from ..plan import Context, SourceBuild
from .backend_rules import DOCKER_DRI_FLAGS, BackendRules, ContainerNeeds


class VulkanRules(BackendRules):
    serves_any_vendor = True
    container = ContainerNeeds(
        run_with=DOCKER_DRI_FLAGS,
        nvidia_capabilities="compute,utility,graphics",
        packages=("libvulkan1", "mesa-vulkan-drivers", "libegl1", "libxext6"),
        why_packages=(
            "The Vulkan loader, the drivers for AMD and Intel, and what NVIDIA's mounted driver needs."
        ),
    )
    hiding_values = MappingProxyType({"GGML_DISABLE_VULKAN": ".*", "GGML_VK_VISIBLE_DEVICES": r"\D*|-\d+"})

    def served_gpus(self, gpus: list[Gpu], machine: Machine) -> list[Gpu]:
        # Vulkan that sees only the integrated GPU is no answer for the discrete one beside it.
        vendors = {device.vendor for device in vulkan_devices(machine) if device.kind != "software"}
        hardware = usable_gpus(machine)
        return [gpu for gpu in gpus if not vendors or gpu not in hardware or gpu.vendor in vendors]

    def device_problem(self, machine: Machine, policy: GpuPolicy) -> Finding | None:
        if machine.vulkan.state == "unanswered":
            own = tuple(failure for failure in machine.failures if "Vulkan" in failure.query)
            return next(iter(probe_failures(replace(machine, failures=own))), None)
        devices = vulkan_devices(machine)
        if any(policy.allow_software or device.kind != "software" for device in devices):
            return None
        nvidia_only = {gpu.vendor for gpu in usable_gpus(machine)} == {"nvidia"}
        package = "nvidia-driver" if nvidia_only else "vulkan-driver"
        commands = install_commands(package, machine.system)
        remedy = None
        if machine.vulkan.state == "no-loader" and machine.system.os == "linux" and machine.nvidia.cards:
            remedy, commands = "Install the Vulkan loader.", install_commands("vulkan-driver", machine.system)
        elif machine.vulkan.nvidia_lacks and machine.nvidia.cards:
            remedy = f"NVIDIA's Vulkan driver is here, and needs {machine.vulkan.nvidia_lacks}. Install that."
            commands = install_commands("nvidia-vulkan-needs", machine.system)
        elif machine.system.container and machine.nvidia.cards:
            remedy, commands = (
                "Start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics.",
                [],
            )
        if denied := permission_problem(machine, "/dev/dri"):
            return denied
        if devices:
            message = f"Vulkan's only device is {devices[0].name}, which is software running on the CPU."
            return finding("vulkan-software-device", message, remedy=remedy, commands=commands)
        message = {
            "no-loader": "The Vulkan loader is not installed.",
            "no-driver": "The Vulkan loader finds no driver.",
            "ok": f"No Vulkan device offers version {recipes.backends()['vulkan'].minimum_api}.",
        }[machine.vulkan.state]
        return finding("vulkan-driver-missing", message, remedy=remedy, commands=commands)

    def source_build(self, context: Context, user: UserArgs) -> SourceBuild:
        build = _build(context)
        if context.request.policy.allow_software:
            return replace(build, run_environment=software_device_environment(context.machine))
        return build

    def incompatibilities(
        self, binary: Binary, machine: Machine, environment: dict[str, str]
    ) -> Iterable[Finding]:
        return ()

    def fallback_note(self, preferred_title: str, cause: Finding) -> Finding:
        message = (
            f"{preferred_title} is out of reach, so Vulkan is used. Long prompts are usually slower with it "
            f"than with {preferred_title}, and its first run compiles shaders."
        )
        remedy = f"For {preferred_title}: {cause.fix.text}" if cause.fix else None
        commands = cause.fix.commands if cause.fix else ()
        return finding("vulkan-fallback", message, evidence=[cause.message], remedy=remedy, commands=commands)

    def hangs_with(self, query: str) -> bool:
        return True  # Vulkan opens the driver of every vendor

    def lacks_loader(self, machine: Machine) -> bool:
        return machine.vulkan.state == "no-loader"

    def software_environment(self, machine: Machine) -> dict[str, str]:
        return software_device_environment(machine)


RULES = VulkanRules()


def _build(context: Context) -> SourceBuild:
    base, system = plain_build(context), context.machine.system
    sdks = () if context.request.toolchain == "provisioned" else context.machine.toolkits.vulkan
    complete = next((sdk for sdk in sdks if not sdk.missing), None)
    sets = (*provisionable(context, "glslc"), *provisionable(context, "vulkan"))
    # The pinned set comes first where it was tried: a distribution's glslc is often too old for
    # the cooperative-matrix shaders, and the build then drops them without a word.
    if complete and (not sets or untried_notes(sets, system)):
        return replace(
            base,
            environment=base.environment | {"VULKAN_SDK": complete.root},
            tool_versions=(*base.tool_versions, f"glslc {complete.version}"),
        )
    if not complete:
        needed = prerequisite("glslc, and the Vulkan and SPIR-V headers", "vulkan-sdk", system)
        base = replace(base, prerequisites=(*base.prerequisites, needed))
    if sets:
        return replace(base, toolchains=(*base.toolchains, *sets))
    lack = f"The Vulkan SDK in {sdks[0].root} lacks {', '.join(sdks[0].missing)}." if sdks else None
    commands = install_commands("vulkan-sdk", system)
    problem = finding("vulkan-sdk-missing", lack or "The Vulkan SDK is not installed.", commands=commands)
    return replace(base, problem=base.problem or problem)
