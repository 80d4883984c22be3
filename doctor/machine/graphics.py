"""Probes of graphics devices: as the operating system lists them, driver or not, and as Vulkan does."""

import re
from dataclasses import replace

from .. import recipes
from ..facts import Adapter, Cpu, GpuKind, Graphics, System, Vulkan, VulkanDevice
from .seam import Host
from .system import whole_number

_PCI = "/sys/bus/pci/devices"
_DRM = "/sys/class/drm"
_KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"
_JETSON_NODES = ("/dev/nvmap", "/dev/nvhost-ctrl-gpu", "/dev/nvgpu/igpu0/ctrl")
_WINDOWS_FALLBACK_DRIVERS = ("", "basicdisplay")


def probe_graphics(host: Host, system: System, cpu: Cpu) -> Graphics:
    if system.os == "macos":
        if system.arch != "aarch64":
            return Graphics()
        return Graphics((_apple_chip(host, cpu),))
    if system.os == "windows":
        adapters = _windows_adapters(host)
        loader = host.path(host.variable("SystemRoot") or r"C:\Windows", "System32", "ze_loader.dll")
        return Graphics(adapters, level_zero=host.exists(loader))
    nodes = ["/dev/kfd", *(f"/dev/dri/{name}" for name in host.names("/dev/dri", "renderD*"))]
    if recipes.graphics().is_jetson(system.board or ""):
        nodes += _JETSON_NODES
    return Graphics(
        adapters=_linux_adapters(host) or _wsl_adapters(host),
        kfd=host.exists("/dev/kfd"),
        denied_devices=tuple(filter(host.denied, nodes)),
        level_zero=bool((host.query("libraries").data or {}).get("level_zero")),
    )


def _apple_chip(host: Host, cpu: Cpu) -> Adapter:
    limit_mib = whole_number(host.run("/usr/sbin/sysctl", "-n", "iogpu.wired_limit_mb").output)
    total = whole_number(host.run("/usr/sbin/sysctl", "-n", "hw.memsize").output)
    report = host.run("/usr/bin/vm_stat").output
    page = re.search(r"page size of (\d+) bytes", report)
    # macOS compresses or swaps out all other pages to make room.
    held = re.findall(r"^Pages (?:wired down|occupied by compressor): +(\d+)", report, re.MULTILINE)
    limit_bytes = limit_mib << 20 if limit_mib else None
    free_bytes = None
    if total and page and held:
        free_bytes = total - int(page[1]) * sum(map(int, held))
    return Adapter(
        "apple",
        cpu.name or "Apple silicon",
        "unified",
        driver="Metal",
        vram_total_bytes=limit_bytes,
        vram_free_bytes=free_bytes,
    )


def _identified(vendor_id: str, device_id: str, driver: str | None) -> Adapter | None:
    ids = recipes.graphics()
    vendor, device_id = ids.vendors.get(vendor_id.lower()), device_id.lower()
    number = f"{vendor_id.lower()}:{device_id}"
    if vendor == "nvidia":
        return Adapter(vendor, f"NVIDIA GPU {number}", "discrete", device_id, driver)
    if vendor == "intel":
        kind: GpuKind = "discrete" if device_id.startswith(ids.intel_discrete) else "integrated"
        return Adapter(vendor, f"Intel GPU {number}", kind, device_id, driver)
    if vendor != "amd":
        return None  # a management controller or a virtual machine's display
    matches = [(len(start), chip) for chip in ids.amd for start in chip.ids if device_id.startswith(start)]
    if not matches:
        return Adapter(vendor, f"AMD GPU {number}", "discrete", device_id, driver)
    chip = max(matches, key=lambda match: match[0])[1]
    return Adapter(vendor, f"AMD {chip.chip} GPU {number}", chip.kind, device_id, driver, chip.gfx)


def _linux_adapters(host: Host) -> tuple[Adapter, ...]:
    devices = [f"{_PCI}/{slot}" for slot in host.names(_PCI)]
    # Some sandboxes show /sys/class and not /sys/bus.
    devices = devices or [f"{_DRM}/{card}/device" for card in host.names(_DRM, "card*") if "-" not in card]
    compute_nodes = _kfd_nodes(host)
    adapters = []
    for device in devices:
        if not host.search(f"{device}/uevent", r"^PCI_CLASS=(3[0-9A-F]{4}|120000)$"):
            continue
        uevent = dict(re.findall(r"^(\w+)=(.*)$", host.read(f"{device}/uevent") or "", re.MULTILINE))
        vendor_id, _, device_id = uevent.get("PCI_ID", "").partition(":")
        adapter = _identified(vendor_id, device_id, uevent.get("DRIVER"))
        # Instinct cards are "processing accelerators", and so are the NPUs of laptops.
        if adapter is None or (uevent["PCI_CLASS"] == "120000" and adapter.vendor != "amd"):
            continue
        total, used, shared = (
            whole_number(host.read(f"{device}/mem_info_{name}"))
            for name in ("vram_total", "vram_used", "gtt_total")
        )
        free = None if total is None or used is None else max(0, total - used)
        adapter = replace(adapter, vram_total_bytes=total, vram_free_bytes=free, shared_total_bytes=shared)
        if node := compute_nodes.get(uevent.get("PCI_SLOT_NAME", "")):
            adapter = replace(adapter, hip_index=node[0], gfx=node[1])
        adapters.append(adapter)
    return tuple(adapters)


def _kfd_nodes(host: Host) -> dict[str, tuple[int, str]]:
    """Maps each AMD GPU's PCI slot to the index that HIP gives it and to its gfx target."""
    found: dict[str, tuple[int, str]] = {}
    for node in sorted(filter(str.isdecimal, host.names(_KFD_NODES)), key=int):
        wanted = r"^((?:gfx_target_version|location_id|domain) \d+)$"
        lines = host.search(f"{_KFD_NODES}/{node}/properties", wanted)
        values = {key: int(value) for key, value in map(str.split, lines)}
        if target := values.get("gfx_target_version"):
            place = values.get("location_id", 0)
            slot = f"{values.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 0x1F:02x}.{place & 7}"
            found[slot] = (len(found), f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}")
    return found


def _wsl_adapters(host: Host) -> tuple[Adapter, ...]:
    if not host.exists("/dev/dxg"):
        return ()
    adapters = []
    for listed in (host.query("dxcore").data or {}).get("adapters", ()):
        adapter = _identified(listed["vendor"], listed["device"], "dxgkrnl")
        if adapter is None:
            continue
        if listed["integrated"] and adapter.kind == "discrete":
            adapter = replace(adapter, kind="integrated")
        name, memory = listed["name"] or adapter.name, listed["memory_bytes"] or None
        adapters.append(replace(adapter, name=name, vram_total_bytes=memory))
    return tuple(adapters)


def _with_hip_indexes(host: Host, adapters: list[Adapter]) -> tuple[Adapter, ...]:
    """The adapters with HIP's index for each, if there are several Radeons.

    HIP often lists the integrated one first.
    """
    if sum(adapter.vendor == "amd" for adapter in adapters) < 2:
        return tuple(adapters)
    unmatched = dict(enumerate((host.query("hip").data or {}).get("names", ())))
    numbered = []
    for adapter in adapters:
        index = next((index for index, name in unmatched.items() if name == adapter.name), None)
        if index is not None:
            del unmatched[index]
        numbered.append(replace(adapter, hip_index=index))
    return tuple(numbered)


def _windows_adapters(host: Host) -> tuple[Adapter, ...]:
    adapters = []
    for listed in (host.query("adapters").data or {}).get("adapters", ()):
        ids = re.search(r"VEN_(\w{4})&DEV_(\w{4})", listed["id"])
        driver = None if listed["service"].lower() in _WINDOWS_FALLBACK_DRIVERS else listed["service"]
        if ids and (adapter := _identified(ids[1], ids[2], driver)):
            if driver and listed["name"]:
                adapter = replace(adapter, name=listed["name"])
            adapters.append(adapter)
    return _with_hip_indexes(host, adapters)


_KINDS: dict[int, GpuKind] = {1: "integrated", 2: "discrete", 4: "software"}  # VkPhysicalDeviceType


def probe_vulkan(host: Host) -> Vulkan:
    reply = host.query("vulkan")
    if reply.failure:
        return Vulkan("unanswered")
    if not reply.data or not reply.data["loader"]:
        return Vulkan("no-loader")
    ids = recipes.graphics()
    devices = tuple(
        VulkanDevice(
            index=index,
            name=device["name"],
            kind=_kind_of(device["name"], device["type"]),
            api_version=device["api_version"],
            vendor=ids.vendors.get(device["vendor_id"]),
            memory_total_bytes=device.get("memory_total"),
            memory_free_bytes=device.get("memory_free"),
        )
        for index, device in enumerate(reply.data["devices"])
    )
    return Vulkan("ok" if devices else "no-driver", devices, reply.data.get("nvidia_lacks"))


def _kind_of(name: str, device_type: int) -> GpuKind:
    if recipes.graphics().is_software(name):
        return "software"
    return _KINDS.get(device_type, "other")
