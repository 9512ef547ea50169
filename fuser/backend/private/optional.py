"""Finds the parts of torch's private API that the backend can do without."""

import logging
import pkgutil
from functools import cache
from typing import Any

log = logging.getLogger("fuser.backend")


@cache
def find(name: str, loss: str) -> Any:
    """What `module:attribute` names. If torch lacks it, None, and a warning."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        log.warning("This torch has no %s, so %s.", name, loss)
        return None
