"""Times `DataParallel` on single-thread workers, beside one thread in one process."""

import functools
import statistics

import numpy as np
from dask.distributed import Client, LocalCluster

import tfconv as tc
from benchmarks.report import Table, milliseconds, number
from benchmarks.timing import time_warm
from tfconv import nn, train
from tfconv.distributed import DataParallel

# Each model's layers, the shape of a sample, and the batch. The first two do next to no arithmetic.
MODELS = {
    "latency": (list, (4,), 2),
    "transfer": (lambda: [nn.Dense(2048)], (2048,), 2),
    "small CNN": (lambda: convolutions(32, 64, 128), (32, 32, 3), 256),
    "large CNN": (lambda: convolutions(64, 64, 128, 128, 256), (128, 128, 3), 64),
}
SECONDS = 10  # for each figure, in one stretch: a worker that idles may have its memory paged out


def convolutions(*widths: int) -> list:
    pool = functools.partial(tc.max_pool, ksize=2)
    pairs = (
        [nn.Convolution(n, 3, padding="SAME", activation=tc.relu) for _ in "ab"] for n in widths
    )
    return [step for pair in pairs for step in (*pair, pool)]


def main() -> None:
    random = np.random.default_rng(0)
    table = Table(
        "Model", "Batch", "Variables MB", "Batch MB", "Alone ms", "2 workers ms", "Speed-up"
    )
    with LocalCluster(n_workers=2, threads_per_worker=1) as cluster, Client(cluster):
        for name, (layers, sample, batch) in MODELS.items():
            x = tc.placeholder("float32", [None, *sample])
            t = tc.placeholder("int64", [None])
            logits = nn.Sequential([*layers(), nn.flatten, nn.Dense(10)], seed=0)(x, training=True)
            graph = train.TrainingGraph(
                x, labels=t, loss=train.losses.softmax_cross_entropy(logits, t),
                optimizer=train.SGD(1e-3, 0.9), session=tc.Session(threads=1),
            )  # fmt: skip
            feeds = {
                x: random.standard_normal((batch, *sample), "float32"),
                t: np.arange(batch) % 10,
            }
            alone, shared = (
                statistics.median(time_warm(functools.partial(each.step, feeds), SECONDS))
                for each in (graph, DataParallel(graph))
            )
            sizes = sum(each.nbytes for each in graph.weights().values()), feeds[x].nbytes
            table.row(
                name, str(batch), *(f"{size / 1e6:.1f}" for size in sizes),
                milliseconds(alone), milliseconds(shared), number(alone / shared, "x"),
            )  # fmt: skip


if __name__ == "__main__":
    main()
