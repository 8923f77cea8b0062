"""Describes the trade between time and error, for users."""

import math
from collections.abc import Sequence

from aiotune.models.graph.calibration import CALIBRATED
from aiotune.models.graph.nodes import Node
from aiotune.models.graph.quantiser import usual_mode
from aiotune.models.graph.sites import Site
from aiotune.models.tuning.precision import knapsack
from aiotune.models.tuning.precision.site_times import SiteTimes
from aiotune.records.trade_off import LayerTrade, MixPoint

Offer = knapsack.Offer[Site]


def mix_points(
    offers: Sequence[Offer],
    chosen: Sequence[Offer],
    measured: Sequence[tuple[Sequence[Offer], float]],
    float32_latency: float,
    latency: float,
) -> list[MixPoint]:
    """Times are the sums of the layers', scaled so that the chosen mix has its own `latency`."""
    steps = list(knapsack.greedy_steps(offers))
    predicted = knapsack.seconds_saved(chosen)
    scale = (float32_latency - latency) / predicted if predicted > 0 else 1.0

    def point(taken: Sequence[Offer], error: float, is_measured: bool) -> MixPoint:
        seconds = max(float32_latency - scale * knapsack.seconds_saved(taken), 0)
        return MixPoint(
            sum(len(offer.group.layers) for offer in taken), seconds, error, is_measured
        )

    points = [point(taken, knapsack.summed_error(taken), False) for taken in steps]
    points += [point(taken, error, True) for taken, error in measured]
    return [point for point in points if math.isfinite(point.error)]


def layer_trades(
    sites: Sequence[Site],
    offers: Sequence[Offer],
    chosen: Sequence[Offer],
    before: SiteTimes,
    after: SiteTimes,
) -> list[LayerTrade]:
    shown = {offer.group: offer for offer in [*reversed(offers), *chosen]}
    trades = {}
    for site in sites:
        offer = shown.get(site)
        mode = offer.mode if offer else usual_mode(site)
        error = knapsack.summed_error([offer]) if offer else math.inf
        scales = after.of_row_scales.get(site, 0) / len(site.layers) if mode == CALIBRATED else 0
        for layer in site.layers:
            trades[layer.place] = LayerTrade(
                name=_name_of(layer),
                precision="int8" if offer in chosen else "float32",
                activations=mode,
                seconds_saved=before.of_layers[layer] - after.of_layers[layer] + scales,
                error_added=error if math.isfinite(error) else None,
            )
    return [trades[place] for place in sorted(trades)]


def _name_of(layer: Node) -> str:
    """As in `conv3x3 64>128 layer2.0.conv1`: its channels, and the value that it computes."""
    *window, inputs, outputs = layer.detail.weights.shape
    groups, named = layer.detail.groups, layer
    kind = "dense" if not window else "depthwise" if groups > 1 == inputs else "conv"
    while not named.name and len(named.users) == 1:
        named = named.users[0]
    return f"{kind}{'x'.join(map(str, window))} {inputs * groups}>{outputs} {named.name}".rstrip()
