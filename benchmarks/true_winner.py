"""How often the best of 20 noisy configs wins, and how often the stated intervals hold.

One config is 5% better. A sample has 5% Gaussian noise, and a tenth of the samples are doubled.
Under drift, all costs also follow a sine of 20%, with a period of 400 samples. Each run is a real
`Objective(noisy=True)` with real workers, and every call of it is counted.
"""

import argparse
import asyncio
import math
import os
import random
import statistics
import tempfile
from pathlib import Path

import aiotune as at

CONFIGS, LEAD, NOISE, DOUBLED, PERIOD = 20, 0.05, 0.05, 0.1, 400


def level(seed, drift, call):
    return 1 + drift * math.sin(seed + 2 * math.pi * call / PERIOD)


def sample(seed, drift, call, k):
    rng = random.Random(f"{seed} {call}")
    true = 1 - LEAD * (k == seed % CONFIGS)
    return true * level(seed, drift, call) * rng.gauss(1, NOISE) * (1 + (rng.random() < DOUBLED))


async def one_run(engine, seed, drift, calls_file):
    def cost(k):
        with open(calls_file, "ab") as file:  # A byte a call, so that the count outlives a worker.
            file.write(bytes([k]))
            return sample(seed, drift, file.tell(), k)

    Path(calls_file).write_bytes(b"")
    task = at.Objective(cost, {"k": range(CONFIGS)}, noisy=True)
    run = engine.start(task, strategy="random", seed=seed)
    result = (await run.result())["cost"]
    calls, winner, best = Path(calls_file).read_bytes(), result.config["k"], seed % CONFIGS
    # Under drift the true value is the winner's mean cost at the moments of its race samples.
    (raced,) = [
        event.winner.samples async for event in run.events() if isinstance(event, at.RaceFinished)
    ]
    moments = [call for call, k in enumerate(calls, 1) if k == winner][-raced:]
    true = (1 - LEAD * (winner == best)) * statistics.fmean(level(seed, drift, t) for t in moments)
    once = min(range(CONFIGS), key=lambda k: sample(seed, drift, k, k))
    searched = min(result.trials, key=lambda trial: trial.cost).config["k"]
    return {
        "samples": len(calls),
        "best wins": winner == best,
        "would without the race": searched == best,
        "would with a sample each": once == best,
        "interval holds": result.interval[0] <= true <= result.interval[1],
        "wrong and not called a tie": winner != best and not result.tie,
        "drift reported": (result.drift or 1) > 1.1,
    }


async def main(runs):
    with tempfile.TemporaryDirectory() as folder:
        calls_file = os.path.join(folder, "calls")
        async with at.Engine() as engine:
            for drift in (0, 0.2):
                rows = [
                    await one_run(engine, 1000 + seed, drift, calls_file) for seed in range(runs)
                ]
                samples = [row.pop("samples") for row in rows]
                shares = [
                    f"{key} {statistics.fmean(row[key] for row in rows):.1%}" for key in rows[0]
                ]
                print(f"Drift {drift:.0%}, {runs} runs: {', '.join(shares)}")
                print(
                    f"  samples: {statistics.median(samples):.0f} as a rule, {max(samples)} at most"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    asyncio.run(main(parser.parse_args().runs))
