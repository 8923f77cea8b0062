"""One library for every size, on real traffic, beside ONNX Runtime and OpenVINO.

A case is KIND:MODEL. Times are the mean milliseconds of a call. The kinds:

  traffic   the samples, one at a time
  batches   the sentences in batches of 32 with skip_padding, unsorted and sorted by length
  each      each sample by itself, such as a prompt and two decoding steps
  fixed     the median and the largest sample, beside a library compiled for that size alone
"""

import zoo
from model_race import (
    DEFAULTS,
    OPENVINO,
    ORT,
    OURS,
    Bench,
    Race,
    batches,
    case_parser,
    describe,
    keep_real_tokens,
    largest_error,
    length,
    make_parser,
    padding_share,
    show,
    split_samples,
)

CASES = [
    *("traffic:minilm", "batches:minilm", "fixed:minilm", "traffic:distilbert"),
    *("batches:distilbert", "traffic:resnet18_open", "fixed:resnet18_open"),
    *("each:whisper_encoder", "each:smollm2", "each:smollm2_fused"),
]
FIXED = "one size"
COLUMNS = [
    *("Case", "Threads", OURS, ORT, OPENVINO, f"Over {ORT}", f"Over {OPENVINO}", "Over defaults"),
    *(f"Over {FIXED}", "Error"),
]


def add_row(race, title, result):
    race.bench.row(
        f"{race.name}, {title}",
        race.threads,
        *(show(result.ms(label)) for label in (OURS, ORT, OPENVINO)),
        *(show(result.ratio(OURS, peer)) for peer in (ORT, OPENVINO, DEFAULTS, FIXED)),
        show(result.error(OURS, ORT, largest_error), ".0e"),
    )


def traffic(race, model, samples, feeds):
    race.add_ours(model, samples=samples)
    race.add_peers(model)
    add_row(race, f"{len(feeds)} samples, one at a time", race.run(feeds))


def padded_batches(race, model, samples, feeds):
    race.add_ours(model, samples=batches(samples), skip_padding=True)
    race.add_peers(model)
    for order, ordered in (("unsorted", feeds), ("sorted", sorted(feeds, key=length))):
        result = race.run(padded := batches(ordered))
        keep_real_tokens(result, padded)
        add_row(race, f"{order} batches, {padding_share(padded):.0%} padding", result)


def each(race, model, samples, feeds):
    race.add_ours(model, samples=samples)
    race.add_peers(model)
    for feed in feeds:
        add_row(race, describe(feed), race.run([feed]))


def fixed(race, model, samples, feeds):
    race.add_library(OURS, model, samples=samples)
    race.add_peers(model)
    ordered = sorted(feeds, key=lambda feed: sum(array.size for array in feed.values()))
    for feed in ordered[len(ordered) // 2], ordered[-1]:
        race.feed = feed
        race.workers.pop(FIXED, None)
        race.add_library(FIXED, model, input_shapes=zoo.shapes_of(feed))
        add_row(race, describe(feed), race.run([feed]))


KINDS = {"traffic": traffic, "batches": padded_batches, "each": each, "fixed": fixed}


def main():
    parser, case = make_parser(__doc__), case_parser(KINDS, models=1)
    parser.add_argument("--cases", nargs="+", type=case, default=[*map(case, CASES)])
    parser.add_argument("--count", type=int, default=128, help="the most samples to time")
    bench = Bench(flags := parser.parse_args(), COLUMNS)
    for threads in flags.threads:
        for kind, name in flags.cases:
            model = zoo.fetch(name, flags.zoo)
            samples, feeds = split_samples(model, flags.count)
            with Race(bench, model.name, threads, feeds[0]) as race:
                KINDS[kind](race, model, samples, feeds)
    bench.finish()


if __name__ == "__main__":
    main()
