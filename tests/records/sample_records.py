"""Records made up for the views, where a real run would take too long or could not be so odd."""

import math
from random import Random

from aiotune.core.trial import Status, Trial
from aiotune.records.log import LogWriter
from aiotune.records.record import Record, TaskKey

HOSTILE = (
    "</script><!--<script>window.hit=1</script><img src=//x.invalid onerror=window.hit=1>\"'&lt;"
)


def task_key(name, workload=None, device="Example CPU", source="1", **traits):
    return TaskKey(name, workload or {}, device, {"source": source}, **traits)


def tried(task, cost, **config):
    """A cost that is text is a failure's message."""
    if isinstance(cost, str):
        return Record(task, Trial(config, Status.BUILD_ERROR, error=cost))
    return Record(task, Trial(config, Status.OK, cost, samples=1, checked=True))


def searched(task, count, seed=0):
    """Trials whose cost depends most on TILE. About a tenth fail."""
    random = Random(seed)
    for number in range(count):
        tile, unroll = 2 ** random.randrange(8), random.choice([1, 2, 4, 8])
        config = {"TILE": tile, "UNROLL": unroll, "order": random.choice(["ijk", "ikj", "kji"])}
        config |= {"PAD": random.randrange(64), "VECTOR": random.random() < 0.5, "ID": number}
        cost = 1e-3 * (1 + abs(math.log2(tile) - 5)) ** 2 * (1 + 1 / unroll + random.random() / 4)
        failure = f"k.c:9:5: error: a tile of {tile} is too large\n    9 | float t[{number}];"
        yield tried(task, failure if tile * unroll >= 512 else cost, **config)


def write_run(folder, *records):
    LogWriter(folder).append(records)
