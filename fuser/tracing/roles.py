"""How closely `jit` watches the code of each package."""

import os
import sys
from enum import Enum, auto
from functools import cache
from types import CodeType

from fuser.torch_private import names

_STANDARD = os.path.dirname(os.__file__) + os.sep
_GENERATED = os.path.join(os.path.dirname(__file__), "<")


class Role(Enum):
    USER = auto()
    """All that it reads counts. Installed packages have this role too."""
    LIBRARY = auto()
    """What it reads of the objects that it is given counts. Its own globals do not."""
    OPAQUE = auto()
    """As C code, it is not watched, and is taken to read the containers that it is given."""
    SEALED = auto()
    """Neither it nor what it calls has any bearing on a result."""


_PACKAGES = {
    Role.USER: ("torch.nn.modules", "torch.backends", "os"),
    Role.LIBRARY: (
        "torch",
        *names.COMPILER_WRAPPERS,
        *(
            "pybind11_builtins",
            "pydantic",
            "pydantic_settings",
            "typing_extensions",
            "fuser.tracing.module",
        ),
    ),
    Role.OPAQUE: (
        *("fuser", "codegen", "concretize", "numpy", "sympy", "mpmath"),
        *("torch.nn.functional", "torch.functional", "torch.overrides", "torch.library"),
        *names.OP_MODULES,
        *("random", "queue", "concurrent", "asyncio", "multiprocessing", "re", "pathlib", "tqdm"),
    ),
    Role.SEALED: (
        *("logging", "warnings", "_py_warnings", "traceback", "linecache", "abc", "pdb", "bdb"),
        *("importlib", "_frozen_importlib", "_frozen_importlib_external"),
        "fuser.service.products",
        *names.COMPILER_MODULES,
    ),
}
_ROLES = {package: role for role, packages in _PACKAGES.items() for package in packages}


@cache
def _role(module: str, file: str | None) -> Role:
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    if is_standard and file is not None and not file.startswith(_STANDARD) and file.endswith(".py"):
        return Role.USER  # such as a script named `profile.py`
    if module.startswith("namedtuple_"):  # the globals of a named tuple's `__new__`
        return Role.LIBRARY
    while module and module not in _ROLES:
        module = module.rpartition(".")[0]
    return _ROLES.get(module, Role.LIBRARY if is_standard else Role.USER)


def role_of_module(name: object) -> Role:
    if not isinstance(name, str):
        return Role.USER
    return _role(name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))


def role_of_code(code: CodeType, scope: dict[str, object]) -> Role:
    """`scope` is its globals."""
    if code.co_name == "__del__":  # the collector runs it, at no fixed time
        return Role.SEALED
    if code.co_filename.startswith(_GENERATED):  # the wrapper of a jit function that is inlined
        return Role.LIBRARY
    return _role(scope.get("__name__") or "", scope.get("__file__"))
