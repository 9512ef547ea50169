"""Dynamo and AOTAutograd. Where a version of torch lacks a piece that is not essential, the reason
is logged and torch's stock behaviour stays."""
