"""The disk cache: a folder of entries, named by their keys, that processes share."""

import logging
import os
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from codegen.target import CompiledKernel, Target
from concretize.errors import FormatError
from fuser.settings import Settings
from fuser.storage import claims, entries

FOLDER = f"kernels-v{entries.VERSION}"
_SUFFIX = ".kernel"
_LEDGER = "usage"
"""A file with a byte for each block that entries take. Appending to it needs no lock, and its size
says when to evict, so that a miss need not list the folder."""
_BLOCK = 4096
_KEPT = 0.8
"""The share of the cap that eviction leaves, so that it is rare."""
if sys.platform == "win32":
    _READ, _APPEND = os.O_BINARY, os.O_BINARY
else:
    _READ, _APPEND = os.O_NONBLOCK, os.O_NONBLOCK | os.O_NOFOLLOW


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _is_private(status: os.stat_result) -> bool:
    """An entry is code, so only its user or root may have been able to write it. Windows
    reports no owner; there, a user's own folders are closed to others."""
    if sys.platform == "win32":
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


class DiskCache:
    def __init__(self, root: Path, capacity: int) -> None:
        self.root, self.capacity = root, capacity
        self.folder = os.path.join(root, FOLDER)
        self._warning = [f"the disk cache in {root} cannot be written"]
        """Emptied by the one thread that logs it."""

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, key + _SUFFIX)

    def read(self, key: str) -> tuple[entries.StoredKernel, bytes] | None:
        """The entry and its bytes, unless it is missing, damaged or not to be trusted."""
        with suppress(OSError, FormatError):
            descriptor = os.open(self._path(key), os.O_RDONLY | _READ)
            try:
                status = os.fstat(descriptor)
                plain = stat.S_ISREG(status.st_mode) and status.st_size <= entries.MAX_BYTES
                data = os.read(descriptor, status.st_size) if plain and _is_private(status) else b""
            finally:
                os.close(descriptor)
            entry = entries.decode(data)
            if entry.key == key:
                return entry, data
        return None

    def touch(self, key: str) -> entries.StoredKernel | None:
        """Reads an entry, and makes it the last to be evicted."""
        found = self.read(key)
        if found is None:
            return None
        with suppress(OSError):
            os.utime(self._path(key))
        return found[0]

    def fetch(
        self, key: str, target: Target, build: Callable[[], CompiledKernel]
    ) -> tuple[CompiledKernel, bool]:
        """The kernel, and whether it came from disk. No fault of the disk fails it."""
        if entry := self.touch(key):
            return entry.compiled(target), True
        try:
            claim = self._claim(key)
        except OSError as error:
            self._warn(error)
            claim = None
        try:
            if entry := self.touch(key):
                return entry.compiled(target), True
            compiled = build()
            try:
                if claim:
                    self._publish(claim, entries.encode(key, compiled))
            except OSError as error:
                self._warn(error)
            return compiled, False
        finally:
            if claim:
                claim.release()

    def holds(self, sizes: Iterable[int]) -> bool:
        """Whether entries of these sizes would all survive an eviction."""
        return sum(map(_blocks, sizes)) * _BLOCK <= self.capacity * _KEPT

    def add(self, key: str, data: bytes) -> None:
        claim = self._claim(key)
        if claim is None:
            raise TimeoutError(f"another process holds {self._path(key)}")
        try:
            self._publish(claim, data)
        finally:
            claim.release()

    def _warn(self, error: OSError) -> None:
        with suppress(IndexError):
            logging.getLogger("fuser").warning(
                "%s (%s), so new kernels will not outlive this process. Set FUSER_CACHE_DIR to "
                "another folder, or FUSER_CACHE_SIZE_MB=0 to turn the cache off.",
                self._warning.pop(),
                error.strerror or error,
            )

    def _claim(self, key: str) -> claims.Claim | None:
        if not os.path.isdir(self.folder):
            os.makedirs(self.root, 0o700, exist_ok=True)
            os.makedirs(self.folder, 0o700, exist_ok=True)
        status = os.stat(self.folder)
        if not _is_private(status):
            if status.st_uid != os.geteuid():
                raise PermissionError(f"{self.folder} belongs to another user")
            os.chmod(self.folder, 0o700)
        return claims.wait_for_claim(self._path(key))

    def _publish(self, claim: claims.Claim, data: bytes) -> None:
        if len(data) > entries.MAX_BYTES or not self.holds([len(data)]):
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | _APPEND
        ledger = os.open(os.path.join(self.folder, _LEDGER), flags, 0o600)
        try:
            counted = os.fstat(ledger).st_size
            claim.publish(data)
            os.write(ledger, bytes(_blocks(len(data))))
            used = os.fstat(ledger).st_size
            if not counted or used * _BLOCK > self.capacity:  # a new ledger may have missed some
                kept = self._evict()
                os.ftruncate(ledger, max(kept, kept + os.fstat(ledger).st_size - used))
        finally:
            os.close(ledger)

    def _files(self, suffix: str) -> dict[str, os.stat_result]:
        """By key. Files with other names are not the cache's."""
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            for file in listing:
                if file.name[64:] == suffix and entries.is_key(file.name[:64]):
                    with suppress(FileNotFoundError):
                        if not file.is_dir(follow_symlinks=False):
                            found[file.name[:64]] = file.stat(follow_symlinks=False)
        return found

    def sizes(self) -> dict[str, int]:
        """In bytes, by key, from the least recently used on."""
        files = sorted(self._files(_SUFFIX).items(), key=lambda file: file[1].st_mtime_ns)
        return {key: status.st_size for key, status in files}

    def _remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(key))

    def _remove_abandoned(self) -> None:
        for key in self._files(_SUFFIX + claims.SUFFIX):
            if claim := claims.try_claim(self._path(key)):
                claim.release()

    def _evict(self) -> int:
        """Gives the blocks that are left."""
        sizes = self.sizes()
        used = sum(map(_blocks, sizes.values()))
        for key, size in sizes.items():
            if used * _BLOCK <= self.capacity * _KEPT:
                break
            self._remove(key)
            used -= _blocks(size)
        self._remove_abandoned()
        return used

    def clear(self) -> int:
        """Removes the cache's own files, and gives the number of kernels among them."""
        keys = self.sizes()
        for key in keys:
            self._remove(key)
        self._remove_abandoned()
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, _LEDGER))
        with suppress(OSError):  # it stays if it holds anything else
            os.rmdir(self.folder)
        return len(keys)


@lru_cache(maxsize=8)
def _cache_at(root: str, capacity: int) -> DiskCache:
    return DiskCache(Path(root), capacity)


def disk_cache(chosen: Settings) -> DiskCache:
    """The cache that the settings name, even if its capacity is 0."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    default = os.path.join(base if os.path.isabs(base) else "~/.cache", "fuser")
    root = os.path.abspath(os.path.expanduser(chosen.cache_dir or default))
    return _cache_at(root, chosen.cache_size_mb << 20)
