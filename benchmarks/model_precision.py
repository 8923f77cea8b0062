"""Quantised models beside ONNX Runtime's and OpenVINO's, which run a quantised file.

A case is KIND:FLOAT_MODEL:QUANTISED_MODEL. Times are the mean milliseconds of a call. The kinds:

  int8      aiotune quantises the float model, and is judged on samples that it has not seen
  batches   the same, in unsorted batches of 32 with skip_padding
  file      aiotune compiles the quantised file as it is
  decode    the same, on each sample that is one decoding step

Errors are relative L2, against the float model in ONNX Runtime. `Neighbours` is the share of each
sentence's 10 nearest, by the float model's mean embedding, that are still among its 10 nearest.
"""

import numpy as np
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
    l2_error,
    length,
    make_parser,
    padding_share,
    show,
    split_samples,
)

CASES = [
    *(f"{kind}:minilm:minilm_int8" for kind in ("int8", "batches", "file")),
    *(f"file:{name}:{name}_qdq" for name in ("resnet18", "resnet50", "mobilenetv2")),
    *(f"decode:{name}:{name}_q4" for name in ("smollm2", "smollm2_fused")),
]
FLOAT, OUR_FLOAT = f"{ORT}'s float32", "our float32"
OURS_AVX2, OPENVINO_AVX2 = f"{OURS} for AVX2", f"{OPENVINO} for AVX2"
NEIGHBOURS = 10
COLUMNS = [
    *("Case", "Threads", OURS, ORT, OPENVINO, f"Over {ORT}", "Over the faster", f"Over {FLOAT}"),
    *(f"Over {OUR_FLOAT}", "Over defaults", "Error", f"{ORT}'s error", "Neighbours"),
    f"{ORT}'s neighbours",
]


def neighbours_kept(result, label):
    if label not in result.outputs or len(result.outputs.get(FLOAT, ())) <= NEIGHBOURS:
        return np.nan
    if result.outputs[FLOAT][0][0].ndim != 3:
        return np.nan

    def nearest(outputs):
        embeddings = np.array([states[0].mean(axis=0) for states, *_ in outputs])
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        similarity = embeddings @ embeddings.T
        np.fill_diagonal(similarity, -np.inf)
        return np.argsort(-similarity, axis=1)[:, :NEIGHBOURS]

    pairs = zip(nearest(result.outputs[label]), nearest(result.outputs[FLOAT]), strict=True)
    return np.mean([np.isin(ours, theirs) for ours, theirs in pairs])


def add_rows(race, title, result):
    rows = [(title, OURS, OPENVINO)]
    if race.bench.flags.avx2:
        rows.append((f"{title}, AVX2", OURS_AVX2, OPENVINO_AVX2))
    for text, ours, openvino in rows:
        race.bench.row(
            f"{race.name}, {text}",
            race.threads,
            *(show(result.ms(label)) for label in (ours, ORT, openvino)),
            show(result.ratio(ours, ORT)),
            show(result.ratio(ours, ORT, openvino)),
            show(result.ratio(ours, FLOAT)),
            *(
                show(result.ratio(ours, own) if ours == OURS else np.nan)
                for own in (OUR_FLOAT, DEFAULTS)
            ),
            *(show(result.error(label, FLOAT, l2_error), ".3f") for label in (ours, ORT)),
            *(show(neighbours_kept(result, label), ".1%") for label in (ours, ORT)),
        )


def add_contenders(race, source, original, quantised, **options):
    race.add_ours(source, **options)
    race.add_peers(quantised)
    race.add(FLOAT, "onnxruntime", original.path)
    if race.bench.flags.avx2:
        race.add_library(OURS_AVX2, source, target="haswell", **options)
        if race.bench.has_openvino:
            limit = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
            race.add(OPENVINO_AVX2, "openvino", quantised.path, environment=limit)


def int8(race, original, quantised, samples, feeds):
    limit = race.bench.flags.max_error
    options = {"samples": samples, "precision": "int8", "max_error": limit}
    add_contenders(race, original, original, quantised, **options)
    race.add_library(OUR_FLOAT, original, samples=samples)
    add_rows(race, f"int8 within {limit:g}", race.run(feeds))


def padded_batches(race, original, quantised, samples, feeds):
    limit, padded = race.bench.flags.max_error, batches(feeds)
    options = {"samples": batches(samples), "precision": "int8", "max_error": limit}
    add_contenders(race, original, original, quantised, skip_padding=True, **options)
    result = race.run(padded)
    keep_real_tokens(result, padded)
    add_rows(race, f"int8 within {limit:g}, batches, {padding_share(padded):.0%} padding", result)


def quantised_file(race, original, quantised, samples, feeds):
    add_contenders(race, quantised, original, quantised, samples=samples)
    add_rows(race, f"the file {quantised.name}", race.run(feeds))


def decode(race, original, quantised, samples, feeds):
    steps = [feed for feed in samples if length(feed) == 1]
    race.feed = steps[0]
    add_contenders(race, quantised, original, quantised, samples=steps)
    for feed in steps:
        add_rows(race, f"the file {quantised.name}, {describe(feed)}", race.run([feed]))


KINDS = {"int8": int8, "batches": padded_batches, "file": quantised_file, "decode": decode}


def main():
    parser, case = make_parser(__doc__), case_parser(KINDS, models=2)
    parser.add_argument("--cases", nargs="+", type=case, default=[*map(case, CASES)])
    parser.add_argument("--count", type=int, default=128, help="the most samples to time")
    parser.add_argument("--max-error", type=float, default=0.08)
    parser.add_argument("--avx2", action="store_true", help="also time the AVX2 target")
    bench = Bench(flags := parser.parse_args(), COLUMNS)
    if flags.avx2:
        bench.notes.append(f"In the AVX2 rows {OPENVINO} is held to AVX2, but {ORT} cannot be.")
    for threads in flags.threads:
        for kind, *names in flags.cases:
            original, quantised = (zoo.fetch(name, flags.zoo) for name in names)
            samples, feeds = split_samples(original, flags.count)
            with Race(bench, original.name, threads, feeds[0]) as race:
                KINDS[kind](race, original, quantised, samples, feeds)
    bench.finish()


if __name__ == "__main__":
    main()
