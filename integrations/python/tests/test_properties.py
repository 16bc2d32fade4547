"""Generated values come back identical, in at most twice their own size. A failure names its seed."""

import sys
from itertools import pairwise
from random import Random

import generators
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from equality import assert_identical

SEED_COUNT = 250
# The schema, the message headers and the layout of up to six nested columns.
HEADER_SIZE = 6144


def measure_objects(value):
    """The bytes of the numbers and strings in `value`, and 8 more for each."""
    if isinstance(value, (list, tuple)):
        return 8 + sum(map(measure_objects, value))
    if isinstance(value, dict):
        return measure_objects(list(value.values()))
    return 8 + (len(value) if isinstance(value, (str, bytes)) else 8)


def measure_value(value):
    """A value's own size, without what it shares with its parent."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, pd.DataFrame):
        index = value.index
        index = index.remove_unused_levels() if isinstance(index, pd.MultiIndex) else index
        columns = (column.array for _, column in value.items())
        return index.memory_usage(deep=True) + sum(
            array.nbytes + (sum(map(sys.getsizeof, array)) if array.dtype.kind == "O" else 0)
            for array in columns
        )
    if isinstance(value, pl.DataFrame):
        return measure_objects(value.rows())
    return min(value.nbytes, measure_objects([column.to_pylist() for column in value.columns]))


@pytest.mark.parametrize("library", ["numpy", "pandas", "polars", "arrow"])
def test_generated_values_round_trip(store, library):
    for seed in range(SEED_COUNT):
        try:
            value = getattr(generators, f"generate_{library}")(Random(seed))
            size = store.put(str(seed), value, "MEMORY_ONLY").size
            assert_identical(store.get(str(seed)), value)
            assert size <= 2 * measure_value(value) + HEADER_SIZE
            assert store.put(str(seed), store.get(str(seed)), "MEMORY_ONLY").existed
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def test_the_stored_bytes_of_a_table_do_not_depend_on_its_chunks(store):
    for seed in range(SEED_COUNT):
        random = Random(seed)
        table = pa.table(generators.generate_arrow(random))
        chunked = []
        for column in table.columns:
            cuts = [0, *sorted(random.choices(range(len(table) + 1), k=3)), len(table)]
            chunks = [column[start:end] for start, end in pairwise(cuts)]
            chunks = [array for chunk in chunks for array in chunk.chunks]
            chunked.append(pa.chunked_array(chunks, column.type))
        # Unlike a put, a broadcast compares the bytes alone.
        store.broadcast(seed, table, "MEMORY_ONLY")
        store.broadcast(seed, pa.table(chunked, schema=table.schema), "MEMORY_ONLY")
        assert_identical(store.read_broadcast(seed), table)


@pytest.mark.parametrize("library", ["numpy", "pandas", "polars", "arrow"])
def test_generated_values_round_trip_inside_a_pickle(store, library):
    for seed in range(SEED_COUNT // 2):
        try:
            value = [getattr(generators, f"generate_{library}")(Random(seed))]
            store.put(str(seed), value, "MEMORY_ONLY", allow_pickle=True)
            assert_identical(store.get(str(seed), allow_pickle=True), value)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
