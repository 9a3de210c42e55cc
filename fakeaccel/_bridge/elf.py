"""What a shared library exports, and where it is loaded."""

from __future__ import annotations

import mmap
import os
import struct

import numpy as np

# Elf64_Shdr and Elf64_Sym.
_SECTION = np.dtype(
    [
        ("name", "V4"),
        ("type", "<u4"),
        ("place", "V16"),
        ("extent", "<u8", 2),
        ("link", "<u4"),
        ("rest", "V20"),
    ]
)
_SYMBOL = np.dtype([("name", "<u4"), ("info", "u1"), ("other", "V3"), ("value", "<u8"), ("size", "<u8")])
_SECTIONS = struct.Struct("<40xQ12xH")  # in Elf64_Ehdr: their offset and their count
_DYNAMIC_SYMBOLS, _OBJECT = 11, 1


def variables(path: str, prefix: bytes) -> dict[bytes, tuple[int, int]]:
    """The offset and size of each variable that the library exports under a name with this prefix."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        start, count = _SECTIONS.unpack_from(image)
        sections = np.frombuffer(image[start : start + count * _SECTION.itemsize], _SECTION)
        table = sections[sections["type"] == _DYNAMIC_SYMBOLS][0]
        start, size = table["extent"].tolist()
        symbols = np.frombuffer(image[start : start + size], _SYMBOL)
        names, found = int(sections[table["link"]]["extent"][0]), {}
        for name, _, _, value, size in symbols[symbols["info"] & 0xF == _OBJECT].tolist():
            if image[names + name : names + name + len(prefix)] == prefix:
                found[image[names + name : image.find(b"\0", names + name)]] = value, size
    return found


def mappings(name: str) -> list[range]:
    """The addresses at which this process has the library of this file name."""
    with open("/proc/self/maps", "rb") as file:
        lines = [line.split()[0] for line in file if line.rstrip().endswith(os.fsencode(f"/{name}"))]
    return [range(*(int(end, 16) for end in line.split(b"-"))) for line in lines]
