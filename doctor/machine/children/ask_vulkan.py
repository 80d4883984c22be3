"""The Vulkan loader's devices, in the order that GGML_VK_VISIBLE_DEVICES counts them."""

from __future__ import annotations

import ctypes
import json
import struct
import sys

TYPE_CHECKING = False  # typing takes longer to import than the query takes
if TYPE_CHECKING:
    from typing import Any

NVIDIA = "10de"
LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}
STRUCTURE_TYPE_INSTANCE_CREATE_INFO = 1
PROPERTIES_BYTES = 2048  # more than sizeof(VkPhysicalDeviceProperties)
MEMORY_PROPERTIES_2, MEMORY_BUDGET_PROPERTIES = 1000059006, 1000237000
PROPERTIES_2_EXTENSION = b"VK_KHR_get_physical_device_properties2"
MAX_TYPES, MAX_HEAPS = 32, 16
DEVICE_LOCAL, INTEGRATED_GPU = 1, 1


class InstanceInfo(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint32),
        ("next", ctypes.c_void_p),
        ("flags", ctypes.c_uint32),
        ("application", ctypes.c_void_p),
        ("layer_count", ctypes.c_uint32),
        ("layers", ctypes.c_void_p),
        ("extension_count", ctypes.c_uint32),
        ("extensions", ctypes.POINTER(ctypes.c_char_p)),
    )


class Heap(ctypes.Structure):
    _fields_ = (("size", ctypes.c_uint64), ("flags", ctypes.c_uint32))


class Budget(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint32),
        ("next", ctypes.c_void_p),
        ("budget", ctypes.c_uint64 * MAX_HEAPS),
        ("usage", ctypes.c_uint64 * MAX_HEAPS),
    )


class MemoryProperties(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint32),
        ("next", ctypes.POINTER(Budget)),
        ("type_count", ctypes.c_uint32),
        ("types", ctypes.c_uint32 * 2 * MAX_TYPES),
        ("heap_count", ctypes.c_uint32),
        ("heaps", Heap * MAX_HEAPS),
    )


def memory_query(loader: ctypes.CDLL, instance: ctypes.c_void_p) -> Any:
    loader.vkGetInstanceProcAddr.restype = ctypes.c_void_p
    address = loader.vkGetInstanceProcAddr(instance, b"vkGetPhysicalDeviceMemoryProperties2KHR")
    if not address:
        return None
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(MemoryProperties))(address)


def memory(query: Any, handle: int, kind: int) -> dict[str, int | None]:
    """The heaps that the engine counts. A driver without VK_EXT_memory_budget leaves the budget at zero."""
    budget = Budget(MEMORY_BUDGET_PROPERTIES)
    found = MemoryProperties(MEMORY_PROPERTIES_2, ctypes.pointer(budget))
    query(handle, found)
    heaps = enumerate(found.heaps[: found.heap_count])
    sizes = {index: heap.size for index, heap in heaps if heap.flags & DEVICE_LOCAL or kind == INTEGRATED_GPU}
    free = sum(max(0, min(size, budget.budget[index]) - budget.usage[index]) for index, size in sizes.items())
    known_free = free if any(budget.budget) else None
    return {"memory_total": sum(sizes.values()) or None, "memory_free": known_free}


def device(loader: ctypes.CDLL, handle: int, query: Any) -> dict[str, Any]:
    properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
    loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
    api, driver, vendor_id, _, kind, name = struct.unpack_from("5I256s", properties)
    described = {
        "name": name.partition(b"\0")[0].decode(errors="replace"),
        "type": kind,
        "vendor_id": f"{vendor_id:04x}",
        "driver_version": driver,
        "api_version": f"{api >> 22 & 0x7F}.{api >> 12 & 0x3FF}",
    }
    if query:
        described.update(memory(query, handle, kind))
    return described


def lacked_by_nvidias_driver() -> str | None:
    """A library without which NVIDIA's Vulkan driver, if it is here, offers no device.

    Containers often lack these (NVIDIA/nvidia-container-toolkit, issues 16 and 1952).
    """
    driver = "libGLX_nvidia.so.0"
    for library in (driver, "libEGL.so.1"):
        try:
            ctypes.CDLL(library)
        except OSError as error:
            lacked, _, reason = str(error).partition(": ")
            return lacked if lacked != driver and reason.startswith("cannot open") else None
    return None


def ask() -> dict[str, Any]:
    # An argument names the loader that an engine brings with it.
    library = sys.argv[1] if sys.argv[1:] else LOADERS.get(sys.platform, "libvulkan.so.1")
    try:
        loader = ctypes.CDLL(library)
    except OSError:
        return {"loader": False}
    plain = InstanceInfo(STRUCTURE_TYPE_INSTANCE_CREATE_INFO)
    extensions = (ctypes.c_char_p * 1)(PROPERTIES_2_EXTENSION)
    extended = InstanceInfo(STRUCTURE_TYPE_INSTANCE_CREATE_INFO, extension_count=1, extensions=extensions)
    instance = ctypes.c_void_p()
    count = ctypes.c_uint32(64)
    handles = (ctypes.c_void_p * count.value)()
    attempts = (
        loader.vkCreateInstance(ctypes.byref(info), None, ctypes.byref(instance))
        for info in (extended, plain)
    )
    if all(result < 0 for result in attempts):
        return {"loader": True, "devices": []}
    if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
        return {"loader": True, "devices": []}
    query = memory_query(loader, instance)
    return {
        "loader": True,
        "devices": [device(loader, handle, query) for handle in handles[: count.value] if handle],
    }


if __name__ == "__main__":
    answer = ask()
    vendors = [found["vendor_id"] for found in answer.get("devices", ())]
    if sys.platform == "linux" and answer["loader"] and NVIDIA not in vendors:
        answer["nvidia_lacks"] = lacked_by_nvidias_driver()
    print(json.dumps(answer))
