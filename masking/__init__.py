"""Constrained decoding of tool calls."""
