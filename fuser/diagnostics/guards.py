"""Why Dynamo traces a frame again: its failed guards, read back into the user's terms.

Dynamo gives them as text. What is not recognized here is shown as it came.
"""

import ast
import re

from concretize.errors import Source
from fuser.diagnostics import advice
from fuser.diagnostics.events import Cause, Change, NamedValue, Place, shortened
from fuser.events.needs import Arguments, NewFrame

_SCOPES = re.compile(r"\b[LG]\['(\w+)'\]|(\.)_(?:modules|parameters|buffers)\['(\w+)'\]")
_TENSOR = re.compile(
    r"tensor '(?P<name>.+)' (?P<what>[\w ]+) mismatch(?: at index (?P<axis>\d+))?\. "
    r"expected (?P<old>.+?)(?:, actual (?P<new>.+))?$"
)
_EQUALITY = re.compile(r"(?P<name>\w+(?:\.\w+|\[(?:\d+|'\w+')\])*) == (?P<old>.+)")
_SLICE_LENGTH = "SliceLength"
_VERSIONED = "ADInplaceOrView"
_MADE = {False: "made under inference_mode", True: "made outside inference_mode"}
_STACK_LINE = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+)')
_COMMENT = re.compile(r"# (?P<text>.+?)  # (?P<file>\S+):(?P<line>\d+) in ")


def _place(reason: str, frame: NewFrame) -> Place:
    if stack := _STACK_LINE.findall(reason):
        return Place.of(Source(stack[-1][0], int(stack[-1][1])))
    comment = _COMMENT.search(reason)
    if comment is None:
        return Place.of(frame.source)
    if frame.source.file.endswith(comment["file"]):  # Dynamo cuts off the front of a path
        return Place.of(frame.source._replace(line=int(comment["line"])))
    return Place(file=comment["file"], line=int(comment["line"]), text=comment["text"])


def _users_names(text: str) -> str:
    return re.sub(r"\.(size|stride)\(\)\[(\d+)\]", r".\1(\2)", _SCOPES.sub(r"\1\2\3", text))


class _Slices(ast.NodeTransformer):
    """Writes the length of a slice, for which the backend has a function, as that slice's size."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func) != _SLICE_LENGTH:
            return node
        start, stop, size = map(ast.unparse, node.args)
        text = f"len(range({size})[{start}:{stop}])"
        if found := re.fullmatch(r"(.+)\.size\((\d+)\)", size):
            text = f"{found[1]}[{':, ' * int(found[2])}{start}:{stop}].size({found[2]})"
        return ast.parse(text, mode="eval").body


def _with_slices(guard: str) -> str:
    try:
        return ast.unparse(_Slices().visit(ast.parse(guard, mode="eval")))
    except SyntaxError:
        return guard


def _mentions(guard: str, name: str) -> bool:
    return name in guard and bool(re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", guard))


def _single(name: str, old: str, new: str, place: Place, template: str, about: str) -> Change:
    return Change(
        subject=f"`{name}`",
        old=old,
        new=new,
        source=place,
        values=[NamedValue(name=name, old=old, new=new)],
        advice=advice.about(template, about),
    )


def _fixed(frame: NewFrame) -> str:
    """The advice for an int that the trace took for a constant."""
    return advice.BRANCH if frame.all_dynamic else advice.STATIC


def _only_inference_differs(old: str, new: str) -> bool:
    """Of two sets of dispatch keys. A tensor from `inference_mode` lacks those of autograd."""
    differing = set(re.findall(r"\w+", old)) ^ set(re.findall(r"\w+", new))
    return _VERSIONED in differing and all(
        key == _VERSIONED or key.startswith("Autograd") for key in differing
    )


def _tensor_change(found: re.Match[str], frame: NewFrame, place: Place) -> Change:
    tensor, what = _users_names(found["name"]), found["what"]
    old, new = found["old"], found["new"] or "another"
    if found["axis"]:
        name = f"{tensor}.{what}({found['axis']})"
        if what == "stride":
            return _single(name, old, new, place, advice.LAYOUT, tensor)
        template = advice.SOMETIMES_ONE if "1" in (old, new) else _fixed(frame)
        return _single(name, old, new, place, template, name)
    if what == "dispatch key set" and _only_inference_differs(old, new):
        old, new = (_MADE[_VERSIONED in keys] for keys in (old, new))
        return _single(tensor, old, new, place, advice.INFERENCE, tensor)
    name = f"{tensor}.{'ndim' if what == 'rank' else what}" if " " not in what else tensor
    template = "" if what == "requires_grad" else advice.TENSOR_TYPE
    return _single(name, old, new, place, template, tensor)


def _value_change(found: re.Match[str], frame: NewFrame, place: Place) -> Change | None:
    try:
        old = ast.literal_eval(found["old"])
        # Only names, attributes and items, which Dynamo has itself just read to test the guard.
        new = eval(found["name"], {"G": frame.globals, "L": frame.locals}, frame.locals)
    except (ValueError, SyntaxError, NameError, AttributeError, LookupError, TypeError):
        return None
    name, templates = _users_names(found["name"]), {str: advice.STRING, float: advice.FIXED_FLOAT}
    if type(new) is int:
        is_argument = found["name"] in frame.locals
        templates[int] = _fixed(frame) if is_argument else advice.CAPTURED_NUMBER
    plain = isinstance(new, bool | int | float | str | None)
    after = shortened(repr(new)) if plain else f"a {type(new).__name__}"
    return _single(name, shortened(repr(old)), after, place, templates.get(type(new), ""), name)


def _guard_change(reason: str, old: Arguments, frame: NewFrame) -> Change:
    """`reason` is the first guard that failed, of the trace whose arguments were `old`."""
    guard = re.sub(r"^\S+/\S+: ", "", reason).partition("\n")[0].partition("  # ")[0].strip()
    place = _place(reason, frame)
    if found := _TENSOR.match(guard):
        return _tensor_change(found, frame, place)
    if (found := _EQUALITY.fullmatch(guard)) and (change := _value_change(found, frame, place)):
        return change
    guard, has_slice = _users_names(guard), _SLICE_LENGTH in guard
    guard = _with_slices(guard) if has_slice else guard
    values = [
        NamedValue(name=name, old=shortened(old[name]), new=shortened(new))
        for name, new in frame.arguments.items()
        if _mentions(guard, name.replace(".stride()", ".stride")) and old.get(name, new) != new
    ]
    template = ""
    if ".stride(" in guard:
        template, about = advice.LAYOUT, re.findall(r"([\w.\[\]']+)\.stride\(", guard)[0]
    elif has_slice and (length := re.fullmatch(r"(.+) [=!]= ([01])", guard)):
        template, about = (advice.SOMETIMES_EMPTY, advice.SOMETIMES_ONE)[int(length[2])], length[1]
    elif "0/1 specialization" in reason and values:
        template = advice.SOMETIMES_EMPTY if values[0].new == "0" else advice.SOMETIMES_ONE
        about = values[0].name
    elif "evaluate_expr" in reason and values:
        template, about = advice.BRANCH, values[0].name
    return Change(
        subject=f"guard `{guard}`",
        old="held",
        new="failed",
        source=place,
        values=values,
        advice=template and advice.about(template, about),
    )


def explain_frame(frame: NewFrame) -> Cause:
    failed = frame.closest()
    return Cause(changes=[_guard_change(*failed, frame)]) if failed else Cause(note="first call")
