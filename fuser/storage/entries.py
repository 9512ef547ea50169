"""One compiled kernel as bytes: a prefix, a JSON record, then the binary."""

import hashlib
import json
import struct
from typing import Any, NamedTuple

from codegen.kernel.ir import Kernel
from codegen.target import CompiledKernel, Target, Variant
from concretize.errors import FormatError
from fuser.storage.version import code_version

MAGIC, VERSION = b"FUSERKRN", 1
MAX_BYTES = 64 << 20

_PREFIX = struct.Struct("<8sI32sI")
"""The magic, the version, the SHA-256 of all that follows it, and the record's length."""
_CHECKED = _PREFIX.size - 4
_RECORD = {"key": str, "target": str, "maker": str, "name": str, "source": str, "metadata": dict}


class StoredKernel(NamedTuple):
    key: str
    target: str
    maker: str
    name: str
    source: str
    metadata: dict[str, Any]
    binary: bytes

    def compiled(self, target: Target) -> CompiledKernel:
        return CompiledKernel(self.name, self.source, self.binary, target, self.metadata)


def maker_of(target: Target) -> str:
    """Everything besides a kernel's code that shapes its binary, or the way that it is called."""
    back_end = "codegen/cpu" if target.name == "cpu" else "codegen/triton"
    code = code_version(back_end, "codegen/kernel", "concretize/graph/pointwise.py")
    return f"{target.name}: {target.fingerprint}, fuser {code}"


def key_of(target: Target, kernel: Kernel, variant: Variant) -> str:
    return hashlib.sha256(f"{maker_of(target)}\n{variant}\n{kernel}".encode()).hexdigest()


def is_key(text: str) -> bool:
    return len(text) == 64 and not text.strip("0123456789abcdef")


def encode(key: str, compiled: CompiledKernel) -> bytes:
    target, metadata = compiled.target, dict(compiled.metadata)
    values = key, target.name, maker_of(target), compiled.name, compiled.source, metadata
    record = json.dumps(dict(zip(_RECORD, values))).encode()
    checked = len(record).to_bytes(4, "little") + record + compiled.binary
    return struct.pack("<8sI", MAGIC, VERSION) + hashlib.sha256(checked).digest() + checked


def decode(data: bytes) -> StoredKernel:
    if len(data) < _PREFIX.size or not data.startswith(MAGIC):
        raise FormatError("it is not a kernel")
    _, version, checksum, length = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise FormatError(f"it has version {version}, and this fuser reads version {VERSION}")
    if hashlib.sha256(data[_CHECKED:]).digest() != checksum:
        raise FormatError("its checksum is wrong")
    end = _PREFIX.size + length
    # Checked by hand: building a pydantic model would add milliseconds to the first call.
    try:
        record = json.loads(data[_PREFIX.size : end])
    except (ValueError, RecursionError):
        record = None
    types = {name: type(value) for name, value in record.items()} if type(record) is dict else {}
    if types != _RECORD or not is_key(record["key"]):
        raise FormatError("its record is malformed")
    return StoredKernel(**record, binary=data[end:])
