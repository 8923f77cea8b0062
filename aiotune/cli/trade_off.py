"""Prints what int8 gained and cost a compiled model."""

from collections.abc import Iterator

from aiotune.cli.console import Line
from aiotune.records.trade_off import LayerTrade, TradeOff
from aiotune.ui import text


def trade_off_lines(trade_off: TradeOff) -> Iterator[Line]:
    layers, limit = trade_off.layers, f"{trade_off.max_error:g}"
    if not layers:
        yield [("It has no float32 dense layer or convolution to quantise.", "yellow")]
        return
    rows = [("Layer", "Precision", "int8 saves", "and adds error"), *map(_cells, layers)]
    first, second = (max(len(row[at]) for row in rows) for at in (0, 1))
    for at, (name, precision, saved, error) in enumerate(rows):
        row = f"{name:<{first}}  {precision:<{second}}  {saved:>10}  {error:>14}"
        yield [(row, "" if at else "bold")]
    if not trade_off.int8_layers:
        why = f"no layer is both faster in int8 and within the error of {limit}"
        yield [(f"It stays in float32: {why}.", "yellow")]
        return
    times = (
        f"{text.duration(trade_off.latency)}, against {text.duration(trade_off.float32_latency)}"
    )
    share = f"{trade_off.int8_layers} of {text.count(len(layers), 'layer')}"
    estimated = "" if trade_off.is_timed else "an estimated "
    yield [(f"With {share} in int8 it takes {estimated}{times} in float32.", "")]
    samples = f"{text.count(trade_off.judged_on, 'sample')} that it was not calibrated on"
    yield [(f"Its error is {trade_off.error:.3g} on {samples}; the limit is {limit}.", "")]


def _cells(layer: LayerTrade) -> tuple[str, str, str, str]:
    precision = f"int8, {layer.activations}" if layer.precision == "int8" else layer.precision
    saved = text.duration(layer.seconds_saved) if layer.seconds_saved > 0 else "nothing"
    return (
        layer.name,
        precision,
        saved,
        "-" if layer.error_added is None else f"{layer.error_added:.2g}",
    )
