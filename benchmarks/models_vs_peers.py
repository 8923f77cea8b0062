"""Real exports, each at one size, beside ONNX Runtime, OpenVINO and another checkout's library.

Times are in milliseconds. The error is the largest against ONNX Runtime, over the output's largest
value. `Load` is the time to load and call once. `Fallback` counts the nodes in ONNX Runtime.
"""

import statistics
from pathlib import Path

import numpy as np
import zoo
from model_race import (
    DEFAULTS,
    OPENVINO,
    ORT,
    OURS,
    Bench,
    Race,
    describe,
    largest_error,
    make_parser,
    show,
)

MODELS = [
    *("resnet18", "resnet50", "mobilenetv2", "dinov2", "detr", "minilm", "distilbert"),
    *("distilgpt2", "t5_encoder", "whisper_encoder", "wav2vec2", "lstm"),
]
RELEASE = "release"
COLUMNS = [
    *("Model", "Threads", OURS, ORT, OPENVINO, f"Over {ORT}", "Over the faster", "Over release"),
    *("Over defaults", "Estimate over measured", f"Load, over {ORT}'s", "Fallback", "Error"),
    "Tasks with records",
]


def compare(bench, model, threads):
    """Add the model's row, and return its time over the faster peer's."""
    feed, flags = model.largest_sample, bench.flags
    shapes = zoo.shapes_of(feed)
    options = {"input_shapes": shapes}
    with Race(bench, model.name, threads, feed) as race:
        race.add_ours(model, **options)
        if flags.release:
            race.add_library(RELEASE, model, checkout=flags.release.resolve(), **options)
        race.add_peers(model, shapes)
        result = race.run([feed])
    report, loads = race.reports.get(OURS, {}), race.load_seconds
    bench.row(
        f"{model.name}, {describe(feed)}",
        threads,
        *(show(result.ms(label)) for label in (OURS, ORT, OPENVINO)),
        show(result.ratio(OURS, ORT)),
        show(result.ratio(OURS, ORT, OPENVINO)),
        show(result.ratio(OURS, RELEASE)),
        show(result.ratio(OURS, DEFAULTS)),
        show((report.get("estimate") or np.nan) * 1e3 / result.ms(OURS)),
        show(loads.get(OURS, np.nan) / loads.get(ORT, np.nan)),
        report.get("fallback", "-"),
        show(result.error(OURS, ORT, largest_error), ".0e"),
        f"{report['tuned']} of {report['tuned'] + report['untuned']}" if report else "-",
    )
    return result.ratio(OURS, ORT, OPENVINO)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names of folders in the zoo")
    parser.add_argument("--release", type=Path, help="a checkout, to build and time its library")
    bench = Bench(flags := parser.parse_args(), COLUMNS)
    for threads in flags.threads:
        ratios = [compare(bench, zoo.fetch(name, flags.zoo), threads) for name in flags.models]
        if timed := [ratio for ratio in ratios if not np.isnan(ratio)]:
            bench.notes.append(
                f"Geometric mean over the faster peer, {threads} thread(s), {len(timed)} of "
                f"{len(ratios)} models: {statistics.geometric_mean(timed):.2f}"
            )
    bench.finish()


if __name__ == "__main__":
    main()
