"""Blocks in the version 1 forms still open as they did.

`released_values.json` has the description and the bytes that commit bdbec2b wrote for each of `VALUES`.
"""

import base64
import json
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from equality import assert_identical

from blockyard._options import put_options

TABLE = pa.table(
    {"n": [1, None], "kind": pa.array(["x", "y"]).dictionary_encode()}, metadata={"a": "b"}
)
VALUES = {
    "array": np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)),
    "structured": np.ones(2, [("a", "u1"), ("b", "<f8", (2,))]),
    "table": pa.concat_tables([TABLE, TABLE]),
    "batch": TABLE.to_batches()[0],
    "pandas": pd.DataFrame(
        {"x": [1.5, None], "kind": pd.Categorical(["a", "b"]), "text": ["p", None]},
        pd.Index([5, 7], name="key"),
    ),
    "polars": pl.DataFrame(
        {"text": ["a", None], "kind": pl.Series(["z", "a"], dtype=pl.Enum(["z", "a"]))}
    ),
    "pickle": {"a": np.arange(3)},
}


@pytest.mark.parametrize("name", VALUES)
def test_a_released_block_opens_and_takes_its_value_again(store, name):
    description, text = json.loads(Path(__file__).with_name("released_values.json").read_text())[
        name
    ]
    data = zlib.decompress(base64.b64decode(text))
    store._store().put(
        name, description.encode(), [data], put_options("MEMORY_ONLY", None, None, None)
    )
    assert_identical(store.get(name, allow_pickle=True), VALUES[name])
    result = store.put(name, VALUES[name], "DURABLE", allow_pickle=True)
    assert (result.existed, result.level) == (True, "DURABLE")
