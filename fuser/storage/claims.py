"""The right to write one entry, so that processes that miss together compile once.

A claim is a lock on the file that will be renamed to the entry. The system drops the lock when its
holder dies, and the next claimant starts the file again.

Windows cannot rename a file that is open, so there a claim is only a name, which anyone may have.
"""

import os
import sys
import time
from contextlib import suppress

from fuser.storage.files import replacing

if sys.platform != "win32":
    import fcntl

SUFFIX = ".partial"
PATIENCE = 60.0
"""In seconds. A holder that is alive but stopped delays the others no longer than this."""
_POLL = 0.005


class Claim:
    def __init__(self, path: str) -> None:
        self._path = path

    def publish(self, data: bytes) -> None:
        try:
            with replacing(self._path) as file:
                file.write(data)
        except PermissionError:
            if not os.path.isfile(self._path):  # or else another has written it, and has it open
                raise

    def release(self) -> None:
        pass


class _Lock(Claim):
    def __init__(self, path: str, descriptor: int) -> None:
        super().__init__(path)
        self._descriptor, self._published = descriptor, False

    def publish(self, data: bytes) -> None:
        """There is no fsync: an entry that a power cut tears fails its checksum."""
        os.ftruncate(self._descriptor, 0)
        with open(self._descriptor, "wb", closefd=False) as file:
            file.write(data)
        os.replace(self._path + SUFFIX, self._path)
        self._published = True

    def release(self) -> None:
        with suppress(OSError):
            if not self._published:
                os.unlink(self._path + SUFFIX)
        with suppress(OSError):  # closing would not be enough, if a forked child has a copy
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)


def try_claim(path: str) -> Claim | None:
    """None if another holds it, or has just let it go."""
    if sys.platform == "win32":
        return Claim(path)
    partial, claim = path + SUFFIX, None
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(partial)):
                claim = _Lock(path, descriptor)
    finally:
        if claim is None:
            os.close(descriptor)
    return claim


def wait_for_claim(path: str) -> Claim | None:
    """None if patience ran out."""
    deadline = time.monotonic() + PATIENCE
    while (claim := try_claim(path)) is None and time.monotonic() < deadline:
        time.sleep(_POLL)
    return claim
