"""A block holds its value's own bytes: no parent's rows, no bytes under nulls and no padding."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from equality import assert_identical

import blockyard

ROW_COUNT = 20_000
TEXTS = [f"{'included' if 8 <= row < 18 else 'excluded'} row {row:020}" for row in range(ROW_COUNT)]
ROWS = np.arange(ROW_COUNT, dtype=np.int32)
OFFSETS = np.arange(ROW_COUNT + 1, dtype=np.int32)
TYPE_IDS = pa.array(np.zeros(ROW_COUNT, np.int8))
LEAVES = {
    "string": pa.array(TEXTS),
    "view": pa.array(TEXTS, pa.string_view()),
    "dictionary": pa.array(TEXTS).dictionary_encode(),
    "runs": pa.RunEndEncodedArray.from_arrays(ROWS + 1, pa.array(TEXTS, pa.string_view())),
}
PARENTS = {
    "struct": lambda child, **mask: pa.StructArray.from_arrays([child], ["a"], **mask),
    "list": lambda child, **mask: pa.ListArray.from_arrays(OFFSETS, child, **mask),
    "fixed": lambda child, **mask: pa.FixedSizeListArray.from_arrays(child, 1, **mask),
    "list view": lambda child, **mask: pa.ListViewArray.from_arrays(
        ROWS, np.ones_like(ROWS), child, **mask
    ),
    "map": lambda child, **mask: pa.MapArray.from_arrays(OFFSETS, ROWS, child, **mask),
}
UNMASKED_PARENTS = {
    "none": lambda child: child,
    "sparse": lambda child: pa.UnionArray.from_sparse(TYPE_IDS, [child, LEAVES["string"]]),
    "dense": lambda child: pa.UnionArray.from_dense(TYPE_IDS, pa.array(ROWS), [child]),
}


def read_bytes(store, name):
    return bytes(store._store().get(name)[1])


def check_compact(store, value, max_size=3000, allow_pickle=False):
    assert store.put("a", value, allow_pickle=allow_pickle).size <= max_size
    assert b"excluded" not in read_bytes(store, "a")
    assert_identical(store.get("a", allow_pickle=allow_pickle), value)


@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize("parent", PARENTS | UNMASKED_PARENTS)
def test_a_slice_is_stored_without_its_parent(store, parent, leaf):
    column = (PARENTS | UNMASKED_PARENTS)[parent](LEAVES[leaf])
    check_compact(store, pa.table({"a": column}).slice(8, 10))


@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize("parent", PARENTS)
def test_values_under_null_rows_are_not_stored(store, parent, leaf):
    column = PARENTS[parent](LEAVES[leaf], mask=pa.array((ROWS < 8) | (ROWS >= 18)))
    check_compact(store, pa.table({"a": column}).slice(0, 40))


def test_numbers_under_nulls_are_not_stored(store):
    numbers = np.frombuffer(b"excludedincluded", np.int64)
    check_compact(
        store, pd.DataFrame({"a": pd.arrays.IntegerArray(numbers, numbers == numbers[0])})
    )


@pytest.mark.parametrize(
    "make_value",
    [
        lambda: pl.DataFrame({"a": TEXTS})[8:18],
        lambda: pl.DataFrame({"a": TEXTS}).filter(pl.col("a").str.starts_with("included")),
        lambda: pl.DataFrame({"a": TEXTS}).select(pl.concat_list(pl.struct("a")))[8:18],
        lambda: pl.DataFrame({"a": TEXTS}, {"a": pl.Categorical})[8:18],
        lambda: pd.DataFrame({"a": TEXTS}, TEXTS).iloc[8:18],
        lambda: pd.DataFrame({"a": ROWS}, pd.MultiIndex.from_arrays([TEXTS, ROWS])).iloc[8:18],
        lambda: pd.DataFrame({"a": pd.arrays.ArrowExtensionArray(LEAVES["dictionary"][8:18])}),
    ],
)
@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_frame_is_stored_without_its_parent(store, make_value, is_pickled):
    value = [make_value()] if is_pickled else make_value()
    check_compact(store, value, allow_pickle=is_pickled)


def test_a_pickled_table_is_stored_without_its_parent(store):
    check_compact(store, {"table": pa.table(LEAVES).slice(8, 10)}, 5000, allow_pickle=True)


def test_an_ordered_dictionary_keeps_its_categories(store):
    table = pa.table({"a": pa.DictionaryArray.from_arrays([2], ["z", "b", "a"], ordered=True)})
    store.put("a", table)
    assert store.get("a").equals(table)


@pytest.mark.parametrize("repeat_count", [3, 1000])
@pytest.mark.parametrize("length", [100, 5000])
def test_views_that_share_bytes_are_not_expanded(store, repeat_count, length):
    distinct_count = 6000 // repeat_count
    texts = pl.Series([str(row).rjust(length) for row in range(distinct_count)])
    frame = pl.DataFrame({"a": texts.gather(np.arange(6000) % distinct_count)})
    check_compact(store, frame, 6000 * 16 + distinct_count * length + 2000)


def test_list_views_that_share_items_are_not_expanded(store):
    column = pa.ListViewArray.from_arrays(ROWS[:200], np.full(200, 1000, np.int32), ROWS)
    check_compact(store, pa.table({"a": column}), 10_000)


def test_chunks_with_other_dictionaries_round_trip_and_equal_their_combination(store):
    chunks = [pa.array(words).dictionary_encode() for words in (["a", "b"], ["c", "a"])]
    table = pa.table({"a": pa.chunked_array(chunks), "b": LEAVES["dictionary"][8:12]})
    store.put("a", table)
    assert store.get("a")["a"].equals(table["a"])
    assert store.put("a", table.combine_chunks()).existed
    with pytest.raises(blockyard.Conflict):
        store.put("a", table.slice(1))


def test_chunks_that_overflow_their_keys_or_run_ends_together_round_trip(store):
    runs = pa.RunEndEncodedArray.from_arrays(pa.array([ROW_COUNT], pa.int16()), [1])
    keys = pa.array(ROWS % 100, pa.int8())
    dictionaries = [pa.DictionaryArray.from_arrays(keys, ROWS[start:][:100]) for start in (0, 100)]
    for name, chunks in [("runs", [runs] * 5), ("dictionaries", dictionaries)]:
        table = pa.table({"a": pa.chunked_array(chunks)})
        store.put(name, table)
        assert store.get(name).equals(table)


def test_frames_with_other_chunks_do_not_conflict(store):
    frame = pl.DataFrame({"a": TEXTS, "b": ROWS}).with_columns(c=pl.col("a").cast(pl.Categorical))
    store.broadcast(1, frame)
    store.broadcast(1, pl.concat([frame[:7], frame[7:]], rechunk=False))
    assert_identical(store.read_broadcast(1), frame)


@pytest.mark.parametrize(
    "dtype", [np.dtype([("a", "u1"), ("b", [("c", "i8"), ("d", "u1")], 2)], align=True), "g", "G"]
)
@pytest.mark.parametrize("wrap", [np.asarray, memoryview, lambda array: [array]])
def test_padding_is_stored_as_zeros(store, dtype, wrap):
    array = np.frombuffer(bytearray(b"\xa5" * np.dtype(dtype).itemsize * 4), dtype)
    for field in [array["a"], array["b"]["c"], array["b"]["d"]] if array.dtype.names else []:
        field[...] = 1
    if not array.dtype.names:
        value_size = 10 if np.finfo(np.longdouble).nmant == 63 else 16
        array.view(np.uint8).reshape(-1, 16)[:, :value_size] = 0
    store.put("a", wrap(array), allow_pickle=True)
    assert b"\xa5" not in read_bytes(store, "a")


def test_excluded_fields_are_not_stored(store):
    records = np.array([(1, b"excluded", 2)], [("a", "i8"), ("secret", "S8"), ("b", "i8")])
    check_compact(store, records[["a", "b"]])


def test_long_chunked_columns_of_numbers_are_stored_as_if_they_were_whole(store):
    numbers = np.arange(100_001)
    columns = {"a": numbers, "b": numbers.astype("f4"), "c": numbers.astype("M8[s]")}
    # The change of dictionary ends a batch inside a chunk of the numbers.
    words = pa.chunked_array(
        [pa.array([word] * count).dictionary_encode() for word, count in [("x", 7), ("y", 99_994)]]
    )
    table = pa.table(columns)
    chunked = pa.concat_tables(
        [table.slice(0, 3), table.slice(3, 0), table.slice(3, 50_000), table.slice(50_003)]
    )
    store.broadcast(1, chunked.append_column("d", words))
    store.broadcast(1, table.append_column("d", words))
    assert store.read_broadcast(1).equals(table.append_column("d", words))
