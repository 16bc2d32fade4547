"""Jobs whose answers are known without Spark. Executors import this too."""

import hashlib
from collections import defaultdict
from pathlib import Path

MAPS, REDUCES, ROWS, KEYS = 4, 4, 8000, 97


def rows(part, width):
    """Keys, and bytes that do not compress."""
    return [(n % KEYS, hashlib.shake_128(b"%d" % n).digest(width)) for n in range(part, ROWS, MAPS)]


def digest(values):
    return hashlib.sha256(b"".join(sorted(values))).hexdigest()


class Grouping:
    """A shuffle that notes each time that one of its maps runs."""

    def __init__(self, application, width, before_map=lambda part: None):
        self.width, marks = width, Path(f"marks-{id(self)}").absolute()

        def compute(part, _):
            before_map(part)
            with marks.open("a") as file:
                print(part, file=file)
            return rows(part, width)

        self.marks = marks
        self.source = application.context.range(MAPS, numSlices=MAPS).mapPartitionsWithIndex(
            compute
        )
        self.grouped = self.source.groupByKey(REDUCES).mapValues(digest)

    def runs(self):
        return len(self.marks.read_text().split())

    def expected(self):
        groups = defaultdict(list)
        for key, value in (row for part in range(MAPS) for row in rows(part, self.width)):
            groups[key].append(value)
        return {key: digest(values) for key, values in groups.items()}

    def check(self, application):
        """Gives the bytes that were read from local files."""
        answer, local = application.measured(self.grouped.collectAsMap)
        assert answer == self.expected()
        return local


def check_small_and_streamed_shuffles(application):
    return sum(Grouping(application, width).check(application) for width in [16, 1024])


def check_sql(application):
    """Adaptive execution joins small partitions, which are then fetched in batches."""
    query = f"select id % 500 as k, sum(id) from range(0, 20000, 1, {MAPS}) group by k"
    answer, _ = application.measured(application.sql(query).collect)
    assert dict(answer) == {key: sum(range(key, 20000, 500)) for key in range(500)}
