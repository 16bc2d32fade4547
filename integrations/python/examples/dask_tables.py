"""Dask tasks that group sales by customer, and pass their tables through blockyard.

Dask only schedules. The tables outlive its workers, which are all restarted between the stages.
Start `blockyard serve`, and then run: python dask_tables.py [ADDRESS]
"""

import sys

import numpy as np
import pyarrow as pa
from distributed import Client, LocalCluster

import blockyard

MAPS, PARTITIONS, SALES = 6, 4, 200_000


def sales(map: int) -> pa.Table:
    random = np.random.default_rng(map)
    customers, cents = random.integers(10_000, size=(2, SALES))
    return pa.table({"customer": customers, "cents": cents})


def totals(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).group_by("customer").aggregate([("cents", "sum")])


def split(map: int, shuffle: blockyard.Shuffle) -> None:
    table = sales(map)
    owners = table["customer"].to_numpy() % PARTITIONS
    parts = [table.filter(owners == partition) for partition in range(PARTITIONS)]
    shuffle.write(map, parts, level="MEMORY_AND_DISK")


def add_up(partition: int, shuffle: blockyard.Shuffle, yard: blockyard.Yard) -> str:
    name = f"totals {partition}"
    yard.put(name, totals(list(shuffle.read(partition))).sort_by("customer"))
    return name


def main(address: str = "127.0.0.1:7470") -> None:
    with (
        blockyard.connect(address, app="dask-example") as yard,
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as dask,
    ):
        yard.clear()
        shuffle = yard.shuffle(0, maps=MAPS, partitions=PARTITIONS)
        dask.gather(dask.map(split, range(MAPS), shuffle=shuffle, pure=False))
        dask.restart()
        tasks = dask.map(add_up, range(PARTITIONS), shuffle=shuffle, yard=yard, pure=False)
        answer = pa.concat_tables(yard.get_many(dask.gather(tasks))).sort_by("customer")
        yard.clear()
    assert answer == totals([sales(map) for map in range(MAPS)]).sort_by("customer")
    print(f"the totals of {len(answer)} customers are right")


if __name__ == "__main__":
    main(*sys.argv[1:])
