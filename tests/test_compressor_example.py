"""examples/compressor.py, on lz4's real source. One unoptimised build keeps this quick."""

import os
import runpy
import shutil

import pytest

import aiotune as at
from tests.helpers import ROOT


@pytest.mark.skipif(not os.environ.get("LZ4_SOURCE"), reason="LZ4_SOURCE is not set")
@pytest.mark.parametrize("place", ["in the working folder", "elsewhere"])
async def test_lz4_trades_speed_for_ratio(place, monkeypatch):
    if place == "in the working folder":
        monkeypatch.setenv("LZ4_SOURCE", shutil.copytree(os.environ["LZ4_SOURCE"], "lz4"))
    example = runpy.run_path(str(ROOT / "examples" / "compressor.py"))
    levels = ["--fast=32", "-3"]
    space = {"optimize": ["0"], "hash_bits": [14], "level": levels, "block": [4096, 65536]}
    result = (
        await at.tune(
            example["compressor"](space), strategy="grid", records="r", timing=at.Timing(repeat=1)
        )
    )["lz4"]
    assert [trial.error for trial in result.trials] == [None] * 4
    fastest, *_, smallest = result.front
    assert fastest.config["level"] == "--fast=32" and smallest.config["level"] == "-3"
    assert smallest.metrics["ratio"] > 1.3 * fastest.metrics["ratio"] > 1.3
    where = f"ratio >= {smallest.metrics['ratio']}"
    assert at.Best.load("r").get("lz4", where=where) == smallest.config
