"""torch's private API has one home. import-linter sees only imports, so this reads the source."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
HOME = ROOT / "fuser" / "torch_private"
OUTSIDE = [
    path
    for package in ("fuser", "codegen", "concretize")
    for path in sorted((ROOT / package).rglob("*.py"))
    if HOME not in path.parents
]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


TORCHS_OBJECTS = (
    *(torch.empty(0), torch.empty(0).untyped_storage()),
    *(torch.nn.Module(), torch.ops.aten.relu.default),
)
MEMBERS = {name for item in TORCHS_OBJECTS for name in dir(item) if is_private(name)}


def is_private_path(path):
    """The name of an op may start with an underscore. That is no part of the Python API."""
    first, *rest = re.split("[.:]", path)
    return first == "torch" and rest[:1] != ["ops"] and any(map(is_private, rest))


def private_uses(source):
    tree = ast.parse(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    paths = {
        alias.asname or alias.name: ".".join(
            filter(None, (getattr(node, "module", ""), alias.name))
        )
        for node in imports
        for alias in node.names
    }
    found = [path for path in paths.values() if is_private_path(path)]

    def path_of(node):
        first, dot, rest = ast.unparse(node).partition(".")
        return paths.get(first, first) + dot + rest

    def check(owner, name):
        path = f"{path_of(owner)}.{name}"
        is_ours_or_an_op = path_of(owner) in ("self", "aten") or path.startswith("torch.ops.")
        if is_private_path(path) or (name in MEMBERS and not is_ours_or_an_op):
            found.append(path)

    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) if is_private(name):
                check(owner, name)
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"),
                [owner, ast.Constant(str(name)) | ast.JoinedStr([ast.Constant(name), *_]), *_],
            ):
                check(owner, name)
            case ast.Constant(str(text)) if " " not in text and is_private_path(text):
                found.append(text)
    return found


def test_no_other_file_uses_torchs_private_api():
    found = {str(path.relative_to(ROOT)): private_uses(path.read_text()) for path in OUTSIDE}
    assert {path: uses for path, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._ops import OpOverload",
        "from torch.utils import _pytree as pytree",
        "import torch; torch._C.DispatchKey",
        "from torch import cuda as gpus; gpus._exchange_device(0)",
        "import torch; getattr(torch, f'_sym_{name}')",
        "'torch._inductor' in sys.modules",
        "x._base",
        "x.untyped_storage()._cdata",
        "getattr(op, '_schema')",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert private_uses(source)


def test_only_the_compiler_folder_imports_dynamo():
    modules = [f"fuser.torch_private.{path.stem}" for path in HOME.glob("[a-z]*.py")]
    script = f"import sys, fuser, {', '.join(modules)}; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
