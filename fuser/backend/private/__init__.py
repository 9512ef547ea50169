"""Every use of torch's private API. Where a version of torch lacks a piece that is not
essential, the reason is logged and torch's stock behaviour stays."""

from fuser.backend.private.autograd import (
    is_whole_storage,
    name_placeholders,
    outputs_aliasing_inputs,
    through_autograd,
)
from fuser.backend.private.dynamo import (
    expect_changes,
    frame_name,
    input_names,
    override_shape_rules,
)
from fuser.backend.private.fakes import fake_mode_of, outside_fake_mode
from fuser.backend.private.frames import report_frames
from fuser.backend.private.operators import (
    can_be_call,
    core_decompositions,
    fastest,
    has_effects,
    is_lazy,
    is_op,
    is_view,
)
from fuser.backend.private.regions import shaped
from fuser.backend.private.slice_length import slice_length
from fuser.backend.private.symbols import expression, hint, literal

__all__ = [
    "can_be_call",
    "core_decompositions",
    "expect_changes",
    "expression",
    "fake_mode_of",
    "fastest",
    "frame_name",
    "has_effects",
    "hint",
    "input_names",
    "is_lazy",
    "is_op",
    "is_view",
    "is_whole_storage",
    "literal",
    "name_placeholders",
    "outputs_aliasing_inputs",
    "outside_fake_mode",
    "override_shape_rules",
    "report_frames",
    "shaped",
    "slice_length",
    "through_autograd",
]
