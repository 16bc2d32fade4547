"""The type descriptions of stored values. `docs/formats.md` defines each."""

from typing import Any

Encoded = tuple[bytes, list[Any]]
"""A type description, and the buffers that make up the block."""

NUMPY_1 = b"numpy 1 "
NUMPY_2 = b"numpy 2 "
ARROW = b"arrow ipc stream"
PICKLE = b"python pickle"
