"""Digests of fuser's own code. A release number would miss an edit to a checkout."""

import hashlib
import os
from functools import cache

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


@cache
def code_version(*parts: str) -> str:
    """Of the files and folders `parts`, such as "codegen/cpu", or by default of all the code.
    It is the same wherever the code is installed."""
    files, pending = [], list(parts or ("fuser", "codegen", "concretize"))
    while pending:
        part = pending.pop()
        if part.endswith((".py", ".pyc")):
            files.append(part)
        elif not part.endswith("__pycache__") and os.path.isdir(f"{_ROOT}/{part}"):
            pending += [f"{part}/{name}" for name in os.listdir(f"{_ROOT}/{part}")]
    digest = hashlib.sha256()
    for part in sorted(files):
        with open(f"{_ROOT}/{part}", "rb", buffering=0) as file:
            digest.update(f"\0{part}\0".encode() + file.read())
    return digest.hexdigest()[:32]
