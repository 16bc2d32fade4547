"""Polars frames as Arrow streams."""

from typing import Any

import polars as pl
import pyarrow as pa

from . import _arrow
from ._errors import Unsupported
from ._formats import ARROW, Encoded


def encode_frame(frame: Any) -> Encoded:
    if type(frame) is not pl.DataFrame:
        raise Unsupported(f"a {type(frame).__qualname__} would lose its class")
    try:
        table = _convert_frame(frame)
    except Unsupported:
        for name in frame.columns:
            try:
                _convert_frame(frame[[name]])
            except Unsupported as error:
                raise Unsupported(f"column {name!r}: {error}") from None
        raise
    schema = table.schema.with_metadata({_arrow.KIND_KEY: b"polars"})
    return ARROW, _arrow.encode_stream(schema, table.columns, frame.height)


def _convert_frame(frame: Any) -> Any:
    schema = frame.schema
    for name, dtype in schema.items():
        _check_field(name, dtype)
    if any(dtype == pl.Categorical or dtype.is_nested() for dtype in schema.values()):
        # Each chunk of a categorical would get a dictionary of its own.
        frame = frame.rechunk()
    try:
        table = frame.to_arrow(compat_level=pl.CompatLevel.newest())
        decoded_schema = decode_frame(table.slice(0, 0)).schema
    except (pa.ArrowException, pl.exceptions.PolarsError, TypeError) as error:
        raise Unsupported(f"Arrow cannot hold {schema.dtypes()[0]}: {error}") from None
    if decoded_schema != schema:
        raise Unsupported(f"{schema} would change to {decoded_schema}")
    return table


def _check_field(name: str, dtype: Any) -> None:
    if "\0" in name:
        raise Unsupported("Arrow's C interface cannot pass a name with a NUL character")
    if dtype == pl.Object:
        raise Unsupported("the Arrow form of objects is their addresses in this process")
    if isinstance(dtype, (pl.List, pl.Array)):
        _check_field("", dtype.inner)
    elif isinstance(dtype, pl.Struct):
        for field in dtype.fields:
            _check_field(field.name, field.dtype)


def decode_frame(table: Any) -> Any:
    names = table.schema.names
    # Polars would replace an empty name.
    has_empty_name = "" in names
    if has_empty_name:
        table = table.rename_columns([str(index) for index in range(len(names))])
    frame: Any = pl.from_arrow(table, rechunk=False)
    if has_empty_name:
        frame.columns = names
    return frame
