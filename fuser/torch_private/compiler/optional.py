"""Finds the parts of torch's private API that the backend can do without."""

import logging
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any
from unittest.mock import patch

log = logging.getLogger("fuser.backend")


@cache
def find(name: str, loss: str) -> Any:
    """What `module:attribute` names. If torch lacks it, None, and a warning."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        log.warning("This torch has no %s, so %s.", name, loss)
        return None


def replaced(name: str, make: Callable[[Any], Any], loss: str) -> AbstractContextManager[object]:
    """Puts `make(stock)` in the place of `module:attribute` for a while. Dynamo's lock keeps other
    compiles from seeing it."""
    if find(name, loss) is None:
        return nullcontext()
    path, _, attribute = name.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(path)
    return patch.object(owner, attribute, make(getattr(owner, attribute)))
