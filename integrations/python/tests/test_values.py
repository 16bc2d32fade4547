import array
import datetime
import os
import pickle

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest
from conftest import MIB

import blockyard


def address_of(buffer):
    return pa.py_buffer(buffer).address


@pytest.mark.parametrize("size", [0, 1, 20_000, 300_000, 5 * MIB, 70 * MIB])
def test_bytes_come_back_as_a_read_only_view(yard, size):
    value = os.urandom(size)
    assert yard.put("a", value) == (size, "DURABLE", 1, False)
    view = yard.get("a")
    assert isinstance(view, memoryview) and view.readonly and bytes(view) == value
    assert yard.put("a", value, "memory_only").existed


def test_any_buffer_is_stored_as_its_bytes_and_may_change_afterwards(yard):
    changing = bytearray(b"abcdef" * MIB)
    values = [changing, memoryview(b"abcdef")[::2], array.array("d", [1.5]), pa.py_buffer(b"x")]
    expected = [bytes(value) for value in values]
    for name, value in enumerate(values):
        yard.put(str(name), value, "MEMORY_ONLY")
    changing[:3] = b"xyz"
    assert [bytes(view) for view in yard.get_many(["0", "1", "2", "3"])] == expected


GRID = np.arange(240_000).reshape(40, 60, 100)
PADDED = np.dtype([("a", "u1"), ("b", "<f8", (2,)), ("c", [("d", "S3")])], align=True)
ARRAYS = {
    **{
        kind: GRID[0, :3].astype(kind)
        for kind in ["?", "i1", ">i4", "u8", "f2", "f8", "g", "c16", "S7", "U5", "V8"]
    },
    "dates": GRID.astype("datetime64[ms]"),
    "durations": GRID[0].astype("timedelta64[D]"),
    "structured": np.ones(9, PADDED),
    "fortran": np.asfortranarray(GRID),
    "strided": GRID[::3, ::-2, 5:],
    "permuted": GRID.transpose(1, 2, 0),
    "repeated": np.broadcast_to(np.arange(3), (5, 3)),
    "one of a stride": GRID[0, :1, 0],
    "no dimensions": np.array(2.5),
    "empty": np.zeros((0, 4)),
    "items of no size": np.zeros(3, []),
}


def test_arrays_keep_their_type_shape_and_order(yard):
    for name, value in ARRAYS.items():
        yard.put(name, value)
        got = yard.get(name)
        assert (got.dtype, got.shape, got.flags.fnc) == (value.dtype, value.shape, value.flags.fnc)
        assert np.array_equal(got, value) and got.flags.aligned, name
        assert not got.flags.writeable
        with pytest.raises(ValueError):
            got.flags.writeable = True


def test_the_same_bytes_with_another_type_or_shape_are_a_conflict(yard):
    yard.put("a", GRID)
    for other in [GRID.ravel(), GRID.view("f8"), GRID.tobytes()]:
        with pytest.raises(blockyard.Conflict):
            yard.put("a", other)


def test_tables_come_back_as_the_same_kind(yard):
    columns = {"n": [1, None, 3], "text": ["a", "", "ü"], "lists": [[1.5], [], None]}
    table = pa.table(columns, metadata={"origin": "test"})
    chunked = pa.concat_tables([table, table.slice(1)])
    batch = pa.record_batch({"kind": pa.array(["x", "y", "x"]).dictionary_encode()})
    for name, value in enumerate([table, chunked, table.slice(0, 0), batch, batch.slice(0, 0)]):
        yard.put(str(name), value)
        got = yard.get(str(name))
        assert type(got) is type(value) and got.equals(value, check_metadata=True)

    frame = pd.DataFrame(
        {"x": [1.5, None], "kind": pd.Categorical(["a", "b"]), "s": ["p", None]},
        index=pd.to_datetime(["2020-01-01", "2021-01-01"], utc=True).rename("when"),
    )
    days = pd.DataFrame({"day": [datetime.date(2020, 1, 1), None], "n": pd.array([1, None])})
    for name, value in [("pandas", frame), ("days", days), ("numbered", pd.DataFrame(GRID[0]))]:
        yard.put(name, value)
        pd.testing.assert_frame_equal(yard.get(name), value)

    frame = pl.DataFrame({**columns, "day": [datetime.date(2020, 1, 1)] * 3})
    frame = frame.with_columns(kind=pl.col("text").cast(pl.Categorical))
    yard.put("polars", frame)
    polars.testing.assert_frame_equal(yard.get("polars"), frame)


def test_gets_do_not_copy(yard):
    column = np.arange(MIB)
    values_and_data = [
        (column.tobytes(), lambda it: it),
        (column, lambda it: it),
        (pa.table({"a": column}), lambda it: it["a"].chunk(0).buffers()[1]),
        (pd.DataFrame({"a": column, "b": column}), lambda it: it["a"].to_numpy()),
        (pl.DataFrame({"a": column}), lambda it: it["a"].to_numpy(allow_copy=False)),
    ]
    for value, data_of in values_and_data:
        yard.put("a", value, "MEMORY_AND_DISK")
        first, [second] = yard.get("a"), yard.get_many(["a"])
        assert address_of(data_of(first)) == address_of(data_of(second))
        del first, second
        yard.remove("a")


OTHERS = [
    {"a": 1},
    "text",
    np.array([{}, None]),
    np.array(["a"], np.dtypes.StringDType()),
    np.ma.array([1, 2], mask=[True, False]),
    np.float32(1.5),
    pd.DataFrame({"custom": [range(3)]}),
    pd.Series([1]),
    pl.DataFrame({"wide": pl.Series([1], dtype=pl.Int128)}),
]


@pytest.mark.parametrize("value", OTHERS, ids=lambda it: type(it).__name__)
def test_anything_else_needs_leave_to_pickle_on_both_sides(yard, value):
    with pytest.raises(blockyard.Unsupported, match="allow_pickle"):
        yard.put("a", value)
    assert "a" not in yard
    yard.put("a", value, allow_pickle=True)
    with pytest.raises(TypeError, match="allow_pickle"):
        yard.get("a")
    got = yard.get("a", allow_pickle=True)
    assert repr(got) == repr(pickle.loads(pickle.dumps(value))) and type(got) is type(value)


def test_numpy_and_arrow_are_optional(client, daemon, spawn):
    client.put("array", GRID)
    script = f"""
        yard = blockyard.connect("{daemon.address}")
        yard.put("plain", b"bytes")
        print(bytes(yard.get("plain")))
        try:
            yard.get("array")
        except ImportError as error:
            print(error)
        """
    output = spawn(script, os.environ["BARE_PYTHON"]).stdout.read()
    assert output == "b'bytes'\nthis value needs numpy: pip install numpy\n"
