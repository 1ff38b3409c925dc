"""Asks Vulkan itself how much of a card's memory is free, since wgpu does not tell."""

import ctypes
import struct
from ctypes import byref, c_uint32, c_uint64, c_void_p

import numpy as np

from deltaloom.machine import VULKAN_LIBRARY

# From vulkan_core.h.
_VERSION_1_1 = 1 << 22 | 1 << 12
_APPLICATION_INFO, _INSTANCE_CREATE_INFO = 0, 1
_MEMORY_PROPERTIES_2, _MEMORY_BUDGET_PROPERTIES = 1000059006, 1000237000
_DEVICE_LOCAL = 1
_MOST = 64  # Devices.
_PROPERTIES_BYTES = 1024  # More than a VkPhysicalDeviceProperties.

_CHAINED = [("type", "u4"), ("next", "u8")]
_HEAP = np.dtype([("size", "u8"), ("flags", "u4")], align=True)
_BUDGET = np.dtype([*_CHAINED, ("budgets", "u8", 16), ("usages", "u8", 16)], align=True)
_TYPES = [("type_count", "u4"), ("types", "u4", 64)]
_MEMORY = np.dtype([*_CHAINED, *_TYPES, ("heap_count", "u4"), ("heaps", _HEAP, 16)], align=True)


def free_bytes(vendor_id: int, device_id: int) -> int:
    """What is left of the largest heap on the first such card. An old driver gives all of it."""
    vulkan = ctypes.CDLL(VULKAN_LIBRARY)
    application = ctypes.create_string_buffer(struct.pack("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VERSION_1_1))
    request = struct.pack("IPIPIPIP", _INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance, count, cards = c_void_p(), c_uint32(_MOST), (c_void_p * _MOST)()
    if vulkan.vkCreateInstance(request, None, byref(instance)):
        return 0
    try:
        vulkan.vkEnumeratePhysicalDevices(instance, byref(count), cards)
        for card in map(c_void_p, filter(None, cards)):
            properties = (c_uint64 * (_PROPERTIES_BYTES // 8))()
            vulkan.vkGetPhysicalDeviceProperties(card, properties)
            if struct.unpack_from("8xII", properties) == (vendor_id, device_id):
                return _largest_heap(vulkan, card)
        return 0
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _largest_heap(vulkan: ctypes.CDLL, card: c_void_p) -> int:
    memory, budget = np.zeros((), _MEMORY), np.zeros((), _BUDGET)
    budget["type"] = _MEMORY_BUDGET_PROPERTIES
    memory["type"], memory["next"] = _MEMORY_PROPERTIES_2, budget.ctypes.data
    vulkan.vkGetPhysicalDeviceMemoryProperties2(card, c_void_p(memory.ctypes.data))
    allowed = np.where(budget["budgets"], budget["budgets"], memory["heaps"]["size"])
    left = allowed - np.minimum(budget["usages"], allowed)
    return int(left[memory["heaps"]["flags"] & _DEVICE_LOCAL != 0].max(initial=0))
