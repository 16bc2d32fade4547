"""A multiprocessing pool that shares one large array, which no process copies.

Start `blockyard serve`, and then run: python pool.py [ADDRESS]
"""

import multiprocessing
import sys

import numpy as np

import blockyard

ROWS, COLUMNS, STEP = 4000, 1000, 500


def norms(yard: blockyard.Yard, start: int) -> list[float]:
    rows = yard.get("matrix")[start : start + STEP]
    return [float(norm) for norm in np.linalg.norm(rows, axis=1)]


def main(address: str = "127.0.0.1:7470") -> None:
    matrix = np.random.default_rng().random((ROWS, COLUMNS))
    with blockyard.connect(address, app="pool-example") as yard:
        yard.clear()
        yard.put("matrix", matrix, level="MEMORY_AND_DISK")
        # A task carries only the daemon's address.
        with multiprocessing.Pool(4) as pool:
            parts = pool.starmap(norms, [(yard, start) for start in range(0, ROWS, STEP)])
        yard.clear()
    np.testing.assert_allclose(np.concatenate(parts), np.linalg.norm(matrix, axis=1))
    print(f"the norms of {ROWS} rows are right")


if __name__ == "__main__":
    main(*sys.argv[1:])
