"""A cache as one file: a prefix, then each entry after its length.

A bundle holds no file names and is not compressed, so importing one can neither reach outside the
cache nor write more than it reads.
"""

import os
import struct
from collections.abc import Container, Iterator
from typing import BinaryIO, NamedTuple

from concretize.errors import FormatError
from fuser.storage import entries
from fuser.storage.disk import DiskCache
from fuser.storage.files import replacing

MAGIC, VERSION = b"FUSERBDL", 1
MAX_BYTES = 16 << 30

_PREFIX, _LENGTH = struct.Struct("<8sI"), struct.Struct("<I")
_END = _LENGTH.pack(0)


class Imported(NamedTuple):
    added: int
    present: int
    skipped: int
    """Made for another processor, or by other versions."""


def export_bundle(cache: DiskCache, path: str | os.PathLike[str]) -> int:
    """Gives the number of kernels. Damaged entries are left out."""
    count = 0
    with replacing(path) as file:
        file.write(_PREFIX.pack(MAGIC, VERSION))
        for key in sorted(cache.sizes()):
            if found := cache.read(key):
                file.write(_LENGTH.pack(len(found[1])) + found[1])
                count += 1
        file.write(_END)
    return count


def _take(file: BinaryIO, count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise FormatError("it is cut short")
    return data


def _entries(file: BinaryIO) -> Iterator[tuple[entries.StoredKernel, bytes]]:
    file.seek(0)
    if file.read(len(MAGIC)) != MAGIC:
        raise FormatError("it is not a bundle; `python -m fuser cache export` makes one")
    (version,) = _LENGTH.unpack(_take(file, _LENGTH.size))
    if version != VERSION:
        raise FormatError(f"it has version {version}, and this fuser reads version {VERSION}")
    while length := _LENGTH.unpack(_take(file, _LENGTH.size))[0]:
        place = f"the kernel at byte {file.tell()}"
        if length > entries.MAX_BYTES:
            raise FormatError(f"{place} is larger than {entries.MAX_BYTES >> 20} MB")
        data = _take(file, length)
        try:
            entry = entries.decode(data)
        except FormatError as error:
            raise FormatError(f"{place} is damaged: {error}") from None
        yield entry, data
    if file.read(1):
        raise FormatError("it has bytes after its end")


def _import(cache: DiskCache, file: BinaryIO, makers: Container[str]) -> Imported:
    if not file.seekable():
        raise FormatError("a bundle is read twice, so it must be a file and not a pipe")
    if os.fstat(file.fileno()).st_size > MAX_BYTES:
        raise FormatError(f"it is larger than {MAX_BYTES >> 30} GB")
    sizes = [len(data) for entry, data in _entries(file) if entry.maker in makers]
    if not cache.holds(sizes):
        raise FormatError(
            f"its kernels take {sum(sizes) / 2**20:.1f} MB, too much for a cache of "
            f"{cache.capacity >> 20} MB; raise FUSER_CACHE_SIZE_MB"
        )
    added = present = skipped = 0
    for entry, data in _entries(file):
        if entry.maker not in makers:
            skipped += 1
        elif cache.touch(entry.key):
            present += 1
        else:
            cache.add(entry.key, data)
            added += 1
    return Imported(added, present, skipped)


def import_bundle(
    cache: DiskCache, path: str | os.PathLike[str], makers: Container[str]
) -> Imported:
    """Adds the kernels that one of `makers` made. All are checked before any is written."""
    try:
        with open(path, "rb") as file:
            return _import(cache, file, makers)
    except FormatError as error:
        raise FormatError(f"cannot import {os.fspath(path)}: {error}.") from None
