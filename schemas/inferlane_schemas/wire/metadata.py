"""The Python literals in which Ultralytics and YOLOv5 write the values of their ONNX metadata."""

import ast

_MAX_CHARACTERS = 1 << 20


def read_literal(text: str) -> object:
    """None if the text is no literal: other exporters may use the same keys in their own way."""
    try:
        return ast.literal_eval(text) if len(text) <= _MAX_CHARACTERS else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
