"""Comparisons of whole values, including what the libraries' own equality ignores."""

import datetime
import decimal
import struct

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa


def assert_identical(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, pd.DataFrame):
        assert_identical_frames(actual, expected)
    elif isinstance(expected, pd.Index):
        assert_identical_indexes(actual, expected)
    elif isinstance(expected, pd.Series):
        assert_identical_values(actual, expected)
    elif isinstance(expected, pl.DataFrame):
        assert (actual.schema, actual.shape) == (expected.schema, expected.shape)
        if pl.Object in expected.dtypes:
            assert_identical(actual.rows(), expected.rows())
        else:
            polars.testing.assert_frame_equal(actual, expected, check_exact=True)
    elif isinstance(expected, (pa.Table, pa.RecordBatch)):
        actual.validate(full=True)
        assert actual.schema.equals(expected.schema, check_metadata=True)
        assert actual.shape == expected.shape
        for actual_column, column in zip(actual.columns, expected.columns, strict=True):
            assert repr(actual_column.to_pylist()) == repr(column.to_pylist())
    elif isinstance(expected, np.ndarray):
        assert_identical_arrays(actual, expected)
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for items in zip(actual, expected, strict=True):
            assert_identical(*items)
    elif type(expected) is float:
        assert struct.pack("d", actual) == struct.pack("d", expected)
    elif isinstance(expected, (set, frozenset)):
        assert actual == expected
    else:
        assert repr(actual) == repr(expected)
        if isinstance(expected, datetime.datetime) and expected is not pd.NaT:
            assert (actual.utcoffset(), actual.tzinfo) == (expected.utcoffset(), expected.tzinfo)
        if isinstance(expected, (pd.Timestamp, pd.Timedelta)):
            assert actual.unit == expected.unit
        if isinstance(expected, decimal.Decimal):
            assert actual.as_tuple() == expected.as_tuple()


def assert_identical_dtypes(actual, expected):
    assert (actual, actual.type, actual.str) == (expected, expected.type, expected.str)
    assert (actual.metadata, repr(actual)) == (expected.metadata, repr(expected))
    assert actual.isalignedstruct == expected.isalignedstruct
    for name in expected.names or ():
        assert_identical_dtypes(actual[name], expected[name])
    if expected.subdtype:
        assert_identical_dtypes(actual.base, expected.base)


def assert_identical_arrays(actual, expected):
    assert actual.shape == expected.shape
    assert_identical_dtypes(actual.dtype, expected.dtype)
    if expected.dtype.names is not None:
        for name in expected.dtype.names:
            assert_identical_arrays(np.asarray(actual)[name], np.asarray(expected)[name])
    elif expected.dtype.hasobject:
        assert_identical(list(actual.flat), list(expected.flat))
    elif expected.dtype.char in "gG":
        assert np.array_equal(actual, expected, equal_nan=True)
    else:
        assert actual.tobytes() == expected.tobytes()


def assert_identical_values(actual, expected):
    """Of two series or flat indexes."""
    assert actual.dtype == expected.dtype and repr(actual.dtype) == repr(expected.dtype)
    assert type(actual.array) is type(expected.array)
    if isinstance(expected.dtype, np.dtype):
        assert_identical_arrays(np.asarray(actual), np.asarray(expected))
    elif isinstance(expected.dtype, pd.CategoricalDtype):
        assert_identical(actual.dtype.categories, expected.dtype.categories)
        assert_identical(actual.array.codes, expected.array.codes)
    else:
        assert_identical(list(actual.array), list(expected.array))
        assert getattr(actual.array, "kind", None) == getattr(expected.array, "kind", None)


def assert_identical_indexes(actual, expected):
    assert_identical(list(actual.names), list(expected.names))
    if isinstance(expected, pd.MultiIndex):
        assert actual.sortorder == expected.sortorder
        for level in range(expected.nlevels):
            assert_identical(actual.get_level_values(level), expected.get_level_values(level))
    elif isinstance(expected, pd.RangeIndex):
        assert repr(actual) == repr(expected)
    else:
        assert getattr(actual, "freq", None) == getattr(expected, "freq", None)
        assert_identical_values(actual, expected)


def assert_identical_frames(actual, expected):
    assert_identical(actual.index, expected.index)
    assert_identical(actual.columns, expected.columns)
    assert_identical(actual.attrs, expected.attrs)
    assert actual.flags == expected.flags
    for (_, actual_column), (_, column) in zip(actual.items(), expected.items(), strict=True):
        assert_identical_values(actual_column, column)
