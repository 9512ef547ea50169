"""The file of an exported program: sections that can be mapped in place, and an index of them.

    FUSEREXP, the version (4 bytes)
    the sections, each on a boundary of 64 bytes; the last is the index, in JSON
    the index's offset (8 bytes), the CRC-32 of all before it (4 bytes), FUSEREND

A safetensors file would not do for the weights: it has no checksum, aligns them to only 8 bytes,
and cannot hold two tensors that share memory.
"""

import json
import mmap
import os
import stat
import struct
import zlib
from typing import Any, BinaryIO

from concretize.errors import FormatError

MAGIC, VERSION = b"FUSEREXP", 1

_END = b"FUSEREND"
_PREFIX, _OFFSET, _SUFFIX = struct.Struct("<8sI"), struct.Struct("<Q"), struct.Struct("<I8s")
_ALIGNMENT = 64

Section = tuple[int, int]
"""Its offset and its length."""


class ArchiveWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._length, self._checksum = file, 0, 0
        self._write(_PREFIX.pack(MAGIC, VERSION))

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._length += len(data)
        self._checksum = zlib.crc32(data, self._checksum)

    def add(self, data: bytes | memoryview) -> Section:
        self._write(bytes(-self._length % _ALIGNMENT))
        offset = self._length
        self._write(data)
        return offset, len(data)

    def finish(self, index: object) -> None:
        offset, _ = self.add(json.dumps(index).encode())
        self._write(_OFFSET.pack(offset))
        self._file.write(_SUFFIX.pack(self._checksum, _END))


def _check_prefix(prefix: bytes) -> None:
    if not prefix or not prefix.startswith(MAGIC[: len(prefix)]):
        raise FormatError("it is not an exported program; `fuser.export` makes one.")
    if len(prefix) < _PREFIX.size:
        raise FormatError("it is cut short.")
    _, version = _PREFIX.unpack(prefix)
    if version != VERSION:
        raise FormatError(f"it has version {version}, and this fuser reads version {VERSION}.")


class Archive:
    """The mapping is private: processes share its pages until one writes to them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FormatError("an exported program is mapped into memory, so it must be a file.")
        with open(path, "rb") as file:
            _check_prefix(file.read(_PREFIX.size))
            self._data = data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        checked = len(data) - _SUFFIX.size
        if checked < _PREFIX.size + _OFFSET.size or data[-len(_END) :] != _END:
            raise FormatError("it is cut short, or its end is damaged.")
        if zlib.crc32(data[:checked]) != _SUFFIX.unpack(data[checked:])[0]:
            raise FormatError("it is damaged: its checksum is wrong.")
        end = checked - _OFFSET.size
        (start,) = _OFFSET.unpack(data[end:checked])
        self.index: Any = json.loads(bytes(data[start:end]))

    def view(self, section: Section) -> memoryview:
        offset, length = section
        return self._data[offset : offset + length]

    def read(self, section: Section) -> bytes:
        return bytes(self.view(section))
