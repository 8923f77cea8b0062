"""The sizes that are read off samples, assumed without them, and pooled into a few."""

import random

import numpy as np
import pytest

import aiotune as at
from aiotune.models.graph.program import Port, Requirement
from aiotune.models.graph.sizes import symbol
from aiotune.models.tuning.input_sizes import InputSizes, show_sizes
from aiotune.models.tuning.samples import as_sample, as_samples
from aiotune.models.tuning.size_clusters import cluster

B, N, P, T, H, W = map(symbol, "bnpthw")
TEXT = [Port("ids", "int64", (B, N)), Port("mask", "int64", (B, N))]
IMAGE = [Port("image", "float32", (B, 3, H, W))]


def assumed(*arguments):
    return [sizes for sizes, _ in InputSizes(*arguments).assumed()]


def test_usual_sizes_are_assumed_by_the_kind_of_input():
    assert assumed(TEXT) == [{"b": 1, "n": 128}, {"b": 1, "n": 32}]
    assert assumed(IMAGE)[0] == {"b": 1, "h": 224, "w": 224}
    assert assumed([Port("input_values", "float32", (B, N))])[0] == {"b": 1, "n": 16_000}
    cache = Port("past_key", "float32", (B, 3, P, 64))
    decoder = [TEXT[0], Port("attention_mask", "int64", (B, T)), cache]
    assert assumed(decoder) == [
        {"b": 1, "n": 1, "t": 129, "p": 128},
        {"b": 1, "n": 128, "t": 129, "p": 1},
    ]


def test_many_open_sides_do_not_make_a_huge_input():
    (sizes, _) = assumed([Port("volume", "float32", (B, N, T, H, W))])
    assert np.prod([*sizes.values()]) <= 1 << 22


def test_every_size_that_is_made_up_meets_the_requirements():
    needs = [Requirement(H % 32, "==", 0, ""), Requirement(W, "==", 2 * H, "")]
    sizes = InputSizes(IMAGE, [*needs, Requirement(64, "<=", H, "")])
    usual = sizes.assumed()[0][0]
    found = [usual, *sizes.awkward(usual), *sizes.far_from(usual)]
    assert len({each["h"] for each in found}) > 2
    assert all(s["h"] % 32 == 0 and s["w"] == 2 * s["h"] and s["h"] >= 64 for s in found), found
    assert assumed(TEXT, [Requirement(N, "<=", 77, "")])[0] == {"b": 1, "n": 77}
    with pytest.raises(at.InputError, match=r"no values of b, n were found.*--samples"):
        assumed(TEXT, [Requirement(N + 1, "<=", N // 2, "")])


def ints(*shape):
    return np.ones(shape, np.int64)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"ids": ints(1, 4)}, r"'mask' is missing. The inputs are: ids int64\[b,n\]"),
        ({"idz": ints(1, 4)}, "no input 'idz'. Did you mean 'ids'"),
        ({"ids": ints(1, 4), "mask": ints(1, 5)}, "n is 5 in input 'mask', but 4 in 'ids'"),
        ({"ids": ints(4), "mask": ints(4)}, r"'ids' has shape \[4\], but the model takes"),
        ({"ids": np.ones((1, 4)), "mask": ints(1, 4)}, "'ids' has dtype float64"),
        ({"ids": ints(1, 9), "mask": ints(1, 9)}, "the table is short, but input 'ids' has n 9"),
    ],
)
def test_a_sample_that_does_not_fit_is_named_by_its_file(feed, message):
    np.savez("a.npz", ids=ints(2, 3), mask=np.int64([[1, 1, 0], [1, 0, 0]]))
    np.savez("b.npz", **feed)
    sizes = InputSizes(TEXT, [Requirement(N, "<=", 8, "the table is short")], {"real": "mask"})
    good, bad = as_samples(".")
    assert sizes.of_sample(good) == {"b": 2, "n": 3, "real": 3}
    with pytest.raises(at.InputError, match=rf"the sample b\.npz does not fit: .*{message}"):
        sizes.of_sample(bad)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (".", "There is no .npz file in"),
        ("absent", "does not exist"),
        ([], "samples is empty"),
        ({"x": 1}, "samples is a list of dicts"),
        ([{"x": 1}, ints(2)], r"samples\[1\] is a dict of arrays"),
        ([{"x": [[1], [1, 2]]}], r"samples\[0\] holds something that is no array"),
    ],
)
def test_what_is_no_list_of_samples_is_refused(given, message):
    with pytest.raises(at.InputError, match=message):
        as_samples(given)


def test_a_scalar_stays_a_scalar():
    assert InputSizes([Port("rate", "int64", ())]).of_sample(as_sample("it", {"rate": 8})) == {}


def test_sizes_are_shown_as_values_or_ranges():
    seen = [{"b": 1, "n": n, "p": n % 2} for n in (9, 4, 30)]
    assert show_sizes(seen) == "b 1, n 4 to 30, p 0 and 1"


def test_clusters_follow_the_weight_and_hold_every_point():
    rng = random.Random(0)
    points = [[round(centre * rng.uniform(0.9, 1.1)), 64] for centre in (10, 100, 1000) * 200]
    clusters = cluster(points, [1] * len(points), 4)
    assert [round(np.log10(points[medoid][0])) for medoid in clusters] == [1, 2, 3]
    assert sorted(at for members in clusters.values() for at in members) == [*range(600)]
    assert cluster([[10], [1000]], [1, 1000], 4) == {1: [0, 1]}
