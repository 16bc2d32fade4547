"""A value comes back identical, or its put is rejected with the column or field named."""

import ctypes
import datetime
import decimal
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import MIB
from equality import assert_identical

import blockyard


class TaggedFrame(pd.DataFrame):
    _metadata = ["tag"]  # noqa: RUF012  pandas defines this attribute.


class TaggedPolarsFrame(pl.DataFrame):
    pass


class TaggedArray(np.ndarray):
    pass


class Unregistered(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "test.unregistered")

    def __arrow_ext_serialize__(self):
        return b"\xff"

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def make_frame(**attributes):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [4.5, 5.5, None]})
    for name, value in attributes.items():
        setattr(frame, name, value)
    return frame


def make_column(values, dtype=object):
    return pd.DataFrame({"value": pd.Series(values, dtype=dtype)})


EXACT = {
    "nullable index": make_frame(index=pd.Index([2**53, 2**53 + 1, None], dtype="Int64")),
    "no columns": make_frame()[[]],
    "no rows": make_column(["a"], "category").iloc[:0],
    "nothing": pd.DataFrame(),
    "duplicate labels": make_frame(columns=["a", "a"]),
    "mixed labels": make_frame(columns=[1, "1"]),
    "object labels": make_frame(columns=pd.Index(["a", "b"], object, name="labels")),
    "tuple labels": make_frame(columns=pd.Index([(1, 2), (3,)], tupleize_cols=False)),
    "index named as a column": make_frame(index=pd.Index([7, 8, 9], name="a")),
    "pivot": make_frame().assign(key=list("xyx")).pivot_table(index="a", columns="key"),
    "groups": make_frame().groupby([pd.Categorical(list("yxy")), "a"]).agg(["sum", "max"]),
    "attrs": make_frame(attrs={"shape": (1, 2), 3: datetime.date(2020, 1, 1)}),
    "flags": make_frame().set_flags(allows_duplicate_labels=False),
    "object text": make_column(["a", None]),
    "object text with NaN": make_column(["a", np.nan]),
    "None and NaN": make_column([None, np.nan, pd.NA, "a"]),
    "object floats": make_column([1.0, np.nan, None]),
    "large integers": make_column([2**53 + 1, None]),
    "mixed": make_column([1, "a", 1.0, True]),
    "nested": make_column([{"x": 1}, {"y": [2]}]),
    "decimals": make_column([decimal.Decimal("1.5"), decimal.Decimal("2.250")]),
    "bins": pd.DataFrame({"value": pd.cut([1, 5], 2)}),
    "periods": pd.DataFrame({"value": pd.period_range("2020", periods=2, freq="Q-MAR")}),
    "polars without columns": pl.DataFrame({"a": [1, 2]}).drop("a"),
    "polars enum": pl.DataFrame({"a": pl.Series(["b"], dtype=pl.Enum(["z", "b"]))}).head(0),
    "polars categories": pl.DataFrame(
        {"a": pl.Series(["b"], dtype=pl.Categorical(pl.Categories("name", "space", pl.UInt8)))}
    ),
    "table without columns": pa.table({"a": [1, 2]}).select([]),
    "batch without columns": pa.record_batch({"a": [1, 2]}).select([]),
    "table without chunks": pa.Table.from_batches([], pa.schema({"a": pa.list_(pa.string())})),
    "field metadata": pa.table(
        [[1, None]], schema=pa.schema([pa.field("a", pa.int8(), False, {b"\xff": b"\0"})])
    ),
    "extension": pa.table(
        {"a": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2)))}
    ).slice(1),
    "dtype metadata": np.zeros(2, np.dtype("i4", metadata={"unit": "m"})),
    "equal dtype without metadata": np.zeros(2, "i4"),
    "recarray": np.rec.fromrecords([(1, 2.5)], names="a,b"),
    "fields out of order": np.ones(2, [("a", "i1"), ("b", "f8")])[["b", "a"]],
}


@pytest.mark.parametrize("name", EXACT)
def test_values_round_trip_through_puts_shuffles_and_broadcasts(store, name):
    value = EXACT[name]
    store.put("block", value)
    store.broadcast(1, value)
    shuffle = store.shuffle(1, 1, 2)
    shuffle.write(0, [b"odd", value])
    for actual in [store.get("block"), store.read_broadcast(1), *shuffle.read(1)]:
        assert_identical(actual, value)


def test_a_memmap_keeps_its_class(store):
    value = np.memmap("array", "i4", "w+", shape=(2, 3))
    store.put("a", value)
    assert_identical(store.get("a"), value)


NESTED_DICTIONARY = pa.DictionaryArray.from_arrays(
    [0], pa.ListArray.from_arrays([0, 1], pa.array(["a"]).dictionary_encode())
)
REJECTED = {
    "column 'value'.*range": make_column([range(3)]),
    r"the index \['key'\].*range": make_frame(index=pd.Index([range(3), 1, 2], name="key")),
    "the column labels.*range": make_frame(columns=pd.Index([range(3), 1])),
    "attrs.*range": make_frame(attrs={"rows": range(3)}),
    "column 'wide'.*Int128": pl.DataFrame({"a": [1], "wide": pl.Series([1], dtype=pl.Int128)}),
    "column 'any'.*objects": pl.DataFrame(
        {"a": [1], "any": pl.Series([range(3)], dtype=pl.Object)}
    ),
    r"column 'a\\x00'": pl.DataFrame({"a\0": [1]}),
    "column 'custom'.*not registered": pa.table({"custom": pa.array([1], Unregistered())}),
    "column 'nested'.*dictionary": pa.table({"nested": NESTED_DICTIONARY}),
    "column 'renamed'.*map": pa.table(
        {"renamed": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.field("count", pa.int8())))}
    ),
    "blockyard.kind": pa.table({"a": [1]}, metadata={"blockyard.kind": "polars"}),
    "field 'outer': field 'inner'": np.zeros(1, [("outer", [("inner", "O")])]),
    "metadata.*range": np.zeros(1, np.dtype(">i4", metadata={"bounds": range(3)})),
    "description takes": np.zeros(1, [(f"field {index}", "i1") for index in range(3000)]),
    "overlay the type": np.ones(2, ("i4", [("low", "i2"), ("high", "i2")])),
    "matrix": np.ones((2, 2)).view(np.matrix),
}


@pytest.mark.parametrize("message", REJECTED)
def test_other_values_are_rejected_by_name_and_round_trip_as_pickles(store, message):
    value = REJECTED[message]
    with pytest.raises(blockyard.Unsupported, match=message):
        store.put("a", value)
    store.put("a", value, allow_pickle=True)
    assert_identical(store.get("a", allow_pickle=True), value)


@pytest.mark.parametrize(
    "value",
    [TaggedFrame({"a": [1]}), TaggedPolarsFrame({"a": [1]}), np.ones(2, ">i4").view(TaggedArray)],
    ids=type,
)
def test_subclasses_are_rejected_and_keep_their_attributes_as_pickles(store, value):
    value.tag = "kept"
    with pytest.raises(blockyard.Unsupported, match=f"{type(value).__name__} would lose its class"):
        store.put("a", value)
    store.put("a", value, allow_pickle=True)
    actual = store.get("a", allow_pickle=True)
    assert_identical(actual, value)
    assert actual.tag == "kept"


def test_a_masked_array_keeps_its_settings_as_a_pickle(store):
    value = np.ma.array(np.arange(3, dtype=">i4"), mask=[0, 1, 0], fill_value=7, hard_mask=True)
    store.put("a", value, allow_pickle=True)
    actual = store.get("a", allow_pickle=True)
    assert_identical(actual.data, value.data)
    assert (actual.tolist(), actual.fill_value, actual.hardmask) == ([0, None, 2], 7, True)


class PointerUnion(ctypes.Union):
    _fields_ = [("number", ctypes.c_int), ("text", ctypes.c_char_p)]


RECORDS = np.zeros(2, [("id", "i8"), ("payload", "O"), ("flag", "i8")])


@pytest.mark.parametrize(
    ("value", "subject"),
    [
        (memoryview(RECORDS), "field 'payload'"),
        (memoryview(RECORDS).cast("B"), "field 'payload'"),
        (memoryview(np.array([None])), "the buffer"),
        ((ctypes.c_void_p * 2)(), "the buffer"),
        (ctypes.pointer(ctypes.c_int()), "the buffer"),
        ((PointerUnion * 2)(), "field 'text'"),
    ],
)
@pytest.mark.parametrize("allow_pickle", [False, True])
def test_buffers_of_addresses_are_rejected(store, value, subject, allow_pickle):
    with pytest.raises(blockyard.Unsupported, match=f"{subject}.* holds addresses"):
        store.put("a", value, allow_pickle=allow_pickle)


def test_field_names_are_not_taken_for_pointer_codes(store):
    value = np.ones(2, [("OP&z", "c16"), ("Z", "i8")])
    store.put("a", memoryview(value))
    assert store.get("a") == value.tobytes()


def test_a_buffer_that_changes_during_its_put_is_stored_with_a_valid_checksum(yard):
    is_done = threading.Event()
    array = np.zeros(6 * MIB, np.uint8)

    def change_array():
        while not is_done.is_set():
            array[::4096] += 1

    thread = threading.Thread(target=change_array)
    thread.start()
    try:
        sizes = [1000, 200_000, 2 * MIB, 6 * MIB] * 3
        for index, size in enumerate(sizes):
            yard.put(str(index), array[:size], "DISK_ONLY")
    finally:
        is_done.set()
        thread.join()
    assert [len(yard.get(str(index))) for index in range(len(sizes))] == sizes
