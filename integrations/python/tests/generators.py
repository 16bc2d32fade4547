"""Random values. Each function takes a seeded `random.Random`."""

import datetime
import decimal
import uuid
import zoneinfo

import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

ZONES = [
    "UTC",
    "Europe/Berlin",
    "+05:30",
    zoneinfo.ZoneInfo("UTC"),
    datetime.timezone(datetime.timedelta(seconds=-3601), "odd"),
    dateutil.tz.gettz("America/New_York"),
    dateutil.tz.tzutc(),
    dateutil.tz.tzoffset("east", 7200),
]
OBJECTS = [
    *(None, np.nan, pd.NA, pd.NaT, True, -0.0, float("inf"), 7, 2**53 + 1, 10**30, 1j),
    *("", "ü\0", "\ud83d\ude00", b"\xff", bytearray(b"a"), np.str_("s"), np.bytes_(b"b\0")),
    *(decimal.Decimal("1.50"), decimal.Decimal("1E+3"), uuid.UUID(int=5), np.float32(0.1)),
    *([1, [None]], (1, "a"), {"x": 1, 2: (3,)}, {1, 2}, np.arange(3), np.array(["a", None])),
    datetime.date(1, 1, 1),
    datetime.time(1, 2, fold=1),
    datetime.timedelta(-1, 2, 3),
    datetime.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")),
    pd.Timestamp("2020-01-01 00:00:00.000000001", tz="Asia/Tokyo"),
    pd.Timedelta(1, "s").as_unit("s"),
    pd.Period("2020Q1"),
    pd.Interval(0, 1.5, "both"),
]


def generate_text(random):
    return "".join(random.choices("abcü \0", k=random.choice([0, 1, 3, 12, 13, 40])))


def generate_list(random, count, generate, missing=None):
    missing_share = random.choice([0, 0, 0.3, 1])
    return [missing if random.random() < missing_share else generate() for _ in range(count)]


def generate_dtype(random, depth=0):
    if depth < 2 and random.random() < 0.3:
        fields = [
            (
                random.choice([name, (f"title {name}", name)]),
                generate_dtype(random, depth + 1),
                shape,
            )
            for name, shape in zip("abc", random.choices([(), (2,), (1, 2)], k=3), strict=True)
        ]
        dtype = np.dtype(fields[: random.randint(1, 3)], align=random.random() < 0.5)
    else:
        codes = [
            "?",
            "i1",
            "u2",
            "i4",
            "i8",
            "q",
            "Q",
            "f2",
            "f4",
            "f8",
            "g",
            "c8",
            "G",
            "S3",
            "U2",
            "V5",
            "M8[ns]",
            "M8[3D]",
            "m8[s]",
        ]
        dtype = np.dtype(random.choice(codes)).newbyteorder(random.choice("==>"))
    return np.dtype(dtype, metadata={"unit": ("m", 1)}) if random.random() < 0.2 else dtype


def generate_numpy(random):
    dtype = generate_dtype(random)
    shape = random.choices([0, 1, 3, 20], [1, 3, 5, 5], k=random.randint(0, 3))
    data = bytearray(random.choices([0, 0, 0, 1], k=int(np.prod(shape)) * dtype.itemsize))
    array = np.ndarray(shape, dtype, data, order=random.choice("CF"))
    if shape and random.random() < 0.5:
        array = array[1 :: random.choice([1, 2, -1])]
    return array.view(np.recarray) if dtype.names and random.random() < 0.3 else array


def generate_pandas_values(random, count, is_label=False):
    integers = np.array([random.randrange(-100, 100) for _ in range(count)], np.int64)
    missing = np.array(generate_list(random, count, lambda: False, True), bool)
    unit = random.choice(["s", "ms", "us", "ns"])
    times = pd.Series(integers.astype(f"M8[{unit}]")).mask(missing)
    texts = generate_list(random, count, lambda: generate_text(random).replace("\0", ""))
    choices = [
        lambda: integers.astype(random.choice(["?", "i1", "u4", "i8", "f4", "c16"])),
        lambda: np.where(missing, np.nan, integers / 3),
        lambda: pd.arrays.IntegerArray(integers + 2**53, missing),
        lambda: pd.arrays.FloatingArray(integers / 3, missing),
        lambda: pd.arrays.BooleanArray(integers > 0, missing),
        lambda: times,
        lambda: times - times.shift(),
        lambda: times.dt.tz_localize("UTC").dt.tz_convert(random.choice(ZONES)),
        lambda: times.dt.to_period(random.choice(["D", "Q-MAR", "2h", "W-TUE"])),
        lambda: pd.arrays.IntervalArray.from_arrays(integers, integers + 1, "left"),
        lambda: pd.arrays.IntervalArray.from_arrays(*[times.dt.tz_localize("Asia/Tokyo")] * 2),
        lambda: pd.cut(integers, [-50, 0, 10, 50]),
        lambda: pd.Categorical(texts, ordered=random.random() < 0.5).add_categories(["unused"]),
        lambda: pd.Categorical.from_codes(integers % 4 - 1, pd.Index(["z", 1, "a"], object)),
        lambda: pd.Categorical.from_codes(integers % 3, pd.RangeIndex(5, name="range")),
        lambda: pd.Series(texts, dtype=object),
        lambda: pd.Series(texts, dtype=object).fillna(random.choice([np.nan, pd.NA])),
        lambda: pd.array(texts, random.choice(["str", "string[python]", "string[pyarrow]"])),
        lambda: pd.array(texts, pd.ArrowDtype(pa.string())),
    ]
    if not is_label:
        objects = random.sample(OBJECTS, random.choice([1, 2, 2, 8]))
        choices += [
            lambda: pd.Series(np.fromiter(random.choices(objects, k=count), object), dtype=object),
        ] * 4
        choices += [
            lambda: integers.astype(random.choice([">i4", "f2", "g", "q"])),
            lambda: pd.arrays.SparseArray(integers % 2, kind=random.choice(["block", "integer"])),
            lambda: pd.arrays.SparseArray(np.where(missing, np.nan, integers)),
            lambda: pd.array([[value] for value in integers], pd.ArrowDtype(pa.list_(pa.int8()))),
        ]
    values = random.choice(choices)()
    return pd.Series(values, dtype=values.dtype)


def generate_index(random, count):
    def generate_flat():
        values = generate_pandas_values(random, count, is_label=True)
        return pd.Index(values, values.dtype, name=random.choice([None, "a", 0, ("b", 1.5)]))

    frequency = random.choice(
        ["D", "3h", "B", "MS", pd.DateOffset(months=1), pd.offsets.CDay(holidays=["2020-01-02"])]
    )
    return random.choice(
        [
            lambda: pd.RangeIndex(count),
            lambda: pd.RangeIndex(5, 5 - 2 * count, -2, name="range"),
            lambda: pd.date_range("2020", periods=count, freq=frequency, tz=random.choice(ZONES)),
            lambda: pd.timedelta_range(0, periods=count, freq="2s"),
            lambda: pd.Index([f"label {index}" for index in range(count)]),
            lambda: pd.MultiIndex.from_arrays([generate_flat(), generate_flat()]),
            generate_flat,
            generate_flat,
        ]
    )()


def generate_slice(random, count):
    start = random.randint(0, count)
    return random.choice([slice(None), slice(start, None), slice(start, start + 10)])


def generate_pandas(random):
    row_count = random.choices([0, 1, 5, 300, 3000], [3, 3, 6, 6, 1])[0]
    column_count = random.randint(0, 4)
    columns = {index: generate_pandas_values(random, row_count) for index in range(column_count)}
    frame = pd.DataFrame(columns, pd.RangeIndex(row_count))
    frame.index = generate_index(random, row_count)
    frame.columns = generate_index(random, column_count)
    frame = frame.iloc[generate_slice(random, row_count)]
    if random.random() < 0.3:
        frame.attrs = {"source": random.choice(OBJECTS), 1: None}
    return frame


def generate_polars_column(random, depth=0):
    """A dtype, and a function that generates a value of it."""
    if depth < 2 and random.random() < 0.3:
        inner, generate = generate_polars_column(random, depth + 1)
        return random.choice(
            [
                (pl.List(inner), lambda: generate_list(random, random.randint(0, 3), generate)),
                (pl.Array(inner, 2), lambda: [generate(), generate()]),
                (pl.Struct({"a": inner, "": pl.Int8}), lambda: {"a": generate(), "": 1}),
            ]
        )
    integer_types = [pl.Int8, pl.UInt16, pl.Int64, pl.Float32, pl.Date, pl.Time, pl.Duration("ms")]
    return random.choice(
        [
            (random.choice(integer_types), lambda: random.randrange(100)),
            (pl.Datetime("ns", "Asia/Tokyo"), lambda: random.randrange(10**15)),
            (pl.Boolean, lambda: random.random() < 0.5),
            (pl.String, lambda: generate_text(random)),
            (pl.Binary, lambda: generate_text(random).encode()),
            (pl.Categorical, lambda: generate_text(random)),
            (pl.Enum(["z", "unused", "a"]), lambda: random.choice("za")),
            (pl.Decimal(20, 2), lambda: decimal.Decimal(random.randrange(10**6)).scaleb(-2)),
            (pl.Null, lambda: None),
        ]
    )


def generate_polars(random):
    row_count = random.choices([0, 1, 5, 300, 3000], [3, 3, 6, 6, 1])[0]
    columns = {}
    for name in random.sample(["a", "", "column_0", "ü", "*"], random.randint(0, 3)):
        dtype, generate = generate_polars_column(random)
        columns[name] = pl.Series(name, generate_list(random, row_count, generate), dtype)
    return pl.DataFrame(columns or None, height=row_count)[generate_slice(random, row_count)]


def generate_arrow_array(random, count, depth=0):
    """A slice of a longer array, whose null slots cover values."""
    offset = random.choice([0, 3, 8])
    return generate_whole_arrow_array(random, offset + count + 2, depth).slice(offset, count)


def generate_whole_arrow_array(random, count, depth):
    mask = pa.array(generate_list(random, count, lambda: False, True), pa.bool_())
    integers = np.array([random.randrange(100) for _ in range(count)], np.int32)
    texts = generate_list(random, count, lambda: generate_text(random))
    flat_types = [pa.int8(), pa.float64(), pa.bool_(), pa.date32(), pa.decimal128(12, 2)]
    text_types = [pa.string(), pa.large_binary(), pa.string_view(), pa.binary_view()]
    if depth == 2 or random.random() < 0.35:
        return random.choice(
            [
                lambda: pa.array(integers, mask=np.array(mask)).cast(random.choice(flat_types)),
                lambda: pa.array(texts, random.choice(text_types)),
                lambda: pa.array(texts, random.choice(text_types)),
                lambda: pa.array(texts, pa.string()).dictionary_encode(),
                lambda: pa.array([text and b"abc" or None for text in texts], pa.binary(3)),
                lambda: pa.nulls(count),
            ]
        )()

    def generate_child(child_count):
        return generate_arrow_array(random, child_count, depth + 1)

    offsets = pa.array(np.append(0, (integers % 3).cumsum()), pa.int32())
    item_count = offsets[-1].as_py()
    type_ids = pa.array(np.where(integers % 2, 5, 2), pa.int8())
    run_ends = sorted({*random.sample(range(1, count + 1), count // 3), count})
    view_offsets = integers % count
    return random.choice(
        [
            lambda: pa.ListArray.from_arrays(offsets, generate_child(item_count), mask=mask),
            lambda: pa.LargeListArray.from_arrays(offsets, generate_child(item_count), mask=mask),
            lambda: pa.ListViewArray.from_arrays(
                view_offsets, integers % 3, generate_child(count + 2), mask=mask
            ),
            lambda: pa.FixedSizeListArray.from_arrays(generate_child(2 * count), 2, mask=mask),
            lambda: pa.MapArray.from_arrays(
                offsets, pa.array(range(item_count), pa.int16()), generate_child(item_count)
            ),
            lambda: pa.StructArray.from_arrays(
                [generate_child(count), generate_child(count)], ["a", "b"], mask=mask
            ),
            lambda: pa.UnionArray.from_sparse(
                type_ids, [generate_child(count), generate_child(count)], ["a", "b"], [2, 5]
            ),
            lambda: pa.UnionArray.from_dense(
                type_ids,
                pa.array(range(count), pa.int32()),
                [generate_child(count), generate_child(count)],
                ["a", "b"],
                [2, 5],
            ),
            lambda: pa.RunEndEncodedArray.from_arrays(
                pa.array(run_ends, pa.int16()), generate_arrow_array(random, len(run_ends), 2)
            ),
        ]
    )()


def generate_arrow(random):
    row_count = random.choices([0, 1, 9, 200, 2000], [3, 3, 6, 6, 1])[0]
    names = random.choices("ab", k=random.randint(1, 3))
    columns = [generate_arrow_array(random, row_count) for _ in names]
    metadata = random.choice([None, {b"\xff": b"\xfe", b"a": b""}])
    return random.choice([pa.table, pa.record_batch])(columns, names, metadata=metadata)
