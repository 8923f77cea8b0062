"""Whether stopping trials early finds the same winner in at most half the time.

A small network is trained by SGD on scikit-learn's handwritten digits, and its cost is the loss on
held-out ones. Each seed tunes the same random configs twice: with a function that returns the last
loss, and with a generator that yields each epoch's. The time is that of the whole run.

python benchmarks/early_stopping.py
"""

import argparse
import asyncio
import os
import time

import numpy as np
from common import print_machine, spread, verdict
from sklearn.datasets import load_digits

import aiotune as at

SPACE = {
    "rate": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0],
    "momentum": [0.0, 0.5, 0.9],
    "decay": [0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1],
    "hidden": [8, 16, 32, 64],
    "batch": [32, 64, 128],
    "schedule": ["constant", "step"],  # A step, late in the run, makes a late drop in the loss.
}
TRAINING_IMAGES = 1200


def learning_curve(seed, epochs):
    """The generator that trains on one seed's split of the images."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32), labels[order]
    targets = np.eye(10, dtype=np.float32)[labels]

    def forward(weights, rows):
        hidden = np.maximum(images[rows] @ weights[0] + weights[1], 0)
        scores = hidden @ weights[2] + weights[3]
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return hidden, odds / odds.sum(axis=1, keepdims=True)

    def train(rate, momentum, decay, hidden, batch, schedule):
        rng, held_out = np.random.default_rng(seed), slice(TRAINING_IMAGES, None)
        shapes = (64, hidden), (hidden,), (hidden, 10), (10,)
        weights = [rng.normal(0, 0.15, shape).astype(np.float32) for shape in shapes]
        speeds = [np.zeros_like(weight) for weight in weights]
        for epoch in range(epochs):
            step = rate / 10 if schedule == "step" and epoch >= 0.7 * epochs else rate
            for rows in np.array_split(rng.permutation(TRAINING_IMAGES), TRAINING_IMAGES // batch):
                active, chances = forward(weights, rows)
                outer = (chances - targets[rows]) / len(rows)
                inner = outer @ weights[2].T * (active > 0)
                slopes = images[rows].T @ inner, inner.sum(0), active.T @ outer, outer.sum(0)
                for weight, speed, slope in zip(weights, speeds, slopes, strict=True):
                    speed *= momentum
                    speed -= step * (slope + decay * weight)
                    weight += speed
            chances = forward(weights, held_out)[1]
            yield float(-np.log((chances * targets[held_out]).sum(axis=1) + 1e-9).mean())

    return train


def to_the_end(train):
    return lambda **config: [*train(**config)][-1]


async def timed(engine, function, seed, trials):
    task, start = at.Objective(function, SPACE, name="digits"), time.perf_counter()
    result = await engine.start(task, strategy="random", seed=seed, trials=trials).result()
    return result["digits"], time.perf_counter() - start


async def main(seeds, trials, epochs):
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    print_machine()
    totals, ratios, same, stopped = np.zeros(2), [], 0, 0
    async with at.Engine(nice=0) as engine:
        await timed(engine, learning_curve(0, 1), 0, 4)  # Neither side pays to start the workers.
        for seed in range(seeds):
            train = learning_curve(seed, epochs)
            full, full_seconds = await timed(engine, to_the_end(train), seed, trials)
            early, early_seconds = await timed(engine, train, seed, trials)
            totals += full_seconds, early_seconds
            ratios.append(early_seconds / full_seconds)
            same += early.config == full.config
            stopped += sum(trial.status == "stopped" for trial in early.trials)
            print(
                f"Seed {seed}: {full_seconds:.1f} s for a loss of {full.cost:.4f}, and "
                f"{early_seconds:.1f} s for {early.cost:.4f} with early stopping"
            )
    share = totals[1] / totals[0]
    print(f"Stopped {stopped} of {seeds * trials} trials. By seed, the time: {spread(ratios)}")
    print(
        f"The same winner in {same} of {seeds} seeds, in {share:.2f} of the time: "
        f"{verdict(same == seeds and share <= 0.5)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--epochs", type=int, default=80)
    asyncio.run(main(**vars(parser.parse_args())))
