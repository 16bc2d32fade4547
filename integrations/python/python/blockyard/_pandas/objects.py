"""Arrays of Python objects as Arrow arrays.

Objects of one plain type, with one kind of missing value, get that Arrow type. Others are literals.
"""

import datetime
import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .._literals import dump_json
from .scalars import LITERALS

_ARROW_TYPES = {
    str: pa.large_string(),
    bytes: pa.large_binary(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    datetime.date: pa.date32(),
}
_MISSING_VALUES = {type(missing): missing for missing in (None, pd.NA, pd.NaT, np.nan)}


def encode_objects(values: Any) -> tuple[list[Any], Any]:
    """The layout and the Arrow array."""
    try:
        if encoded := _encode_uniform(values):
            return encoded
    except (OverflowError, UnicodeError, pa.ArrowInvalid):
        pass  # An integer beyond 64 bits, or text with surrogates.
    texts = [dump_json(LITERALS.encode(value)) for value in values]
    return ["literals"], pa.array(texts, pa.large_string())


def _encode_uniform(values: Any) -> tuple[list[Any], Any] | None:
    types = set(map(type, values))
    value_type = next((candidate for candidate in _ARROW_TYPES if candidate in types), str)
    missing_type, *other_types = types - {value_type} or [type(None)]
    if other_types or missing_type not in _MISSING_VALUES:
        return None
    is_missing = None
    if missing_type is not type(None):
        is_missing = np.fromiter((type(value) is missing_type for value in values), bool)
        if not pd.isna(values[is_missing]).all():
            return None
    array = pa.array(values, _ARROW_TYPES[value_type], mask=is_missing, from_pandas=False)
    return ["objects", LITERALS.encode(_MISSING_VALUES[missing_type])], array


def decode_objects(column: Any, missing_literal: Any) -> Any:
    if not column.null_count:
        return column.to_numpy().astype(object, copy=False)
    missing = LITERALS.decode(missing_literal)
    values = np.empty(len(column), object)
    values.fill(np.nan if isinstance(missing, float) else missing)
    values[column.is_valid().to_numpy()] = column.drop_null().to_numpy()
    return values


def decode_literals(column: Any) -> Any:
    literals = json.loads(f"[{','.join(column.to_numpy())}]")
    return np.fromiter(map(LITERALS.decode, literals), object, len(column))
