"""The tuned GPU templates against cuBLAS and cuDNN in float32, on matmuls and ResNet-18's layers.

The libraries run through PyTorch, with TF32 off and `cudnn.benchmark` on. A convolution gets the
faster of cuDNN's two layouts, and the faster of our two algorithms. Both sides are timed by device
events, call by call, each after a flush of L2; our time is that of the final race.

`--rehearse` runs tiny shapes on OpenCL against PyTorch on the CPU, and its figures mean nothing.
"""

import argparse
import importlib.util
import math
import statistics
import sys
import time

import torch
from common import load_example, verdict

import aiotune as at
from aiotune import gpu

TARGET = 0.9
CALLS = 30
MATMULS = [
    (4096, 4096, 4096),
    (1024, 1024, 1024),
    (512, 3072, 768),
    (1001, 777, 2003),
    (64, 64, 16384),
    (1, 4096, 4096),
]
TINY_MATMULS, TINY_LAYERS = [(9, 20, 33)], [(6, 4, 8, 3, 1, 1)]
SPIN_CYCLES = 20_000_000  # About 10 ms, in which the host queues every call.


def seconds_on_gpu(call):
    cache = torch.empty(
        2 * torch.cuda.get_device_properties(0).L2_cache_size, dtype=torch.uint8, device="cuda"
    )
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(CALLS)]
    for _ in range(3):
        call()
    torch.cuda._sleep(SPIN_CYCLES)
    for start, end in pairs:
        cache.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3


def seconds_on_cpu(call):
    call()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def library_calls(shape, device):
    """The ways in which PyTorch can compute a shape, and its floating-point operations."""
    if "m" in shape:
        a, b = (torch.randn(shape[i], shape[j], device=device) for i, j in ("mk", "kn"))
        return [lambda: a @ b], 2 * math.prod(shape.values())
    image = [shape[key] for key in ("batch", "channels", "height", "width")]
    weights = [shape[key] for key in ("filters", "channels", "size", "size")]

    def convolve(layout):
        x, w = (torch.randn(s, device=device).to(memory_format=layout) for s in (image, weights))
        return lambda: torch.conv2d(x, w, None, shape["stride"], shape["padding"])

    calls = [convolve(torch.contiguous_format), convolve(torch.channels_last)]
    return calls, 2 * calls[0]().numel() * math.prod(weights[1:])


def label(shape):
    if "m" in shape:
        return "{m} x {n} x {k}".format_map(shape)
    return "{size}x{size}/{stride}, {channels} to {filters}, side {height}".format_map(shape)


def compare(title, tasks, device, **options):
    """Tunes `tasks`, of which the first has every shape, and prints a row for each shape.

    Returns a verdict, and whether every config worked that the device could launch.
    """
    result = at.tune_sync(tasks, seed=0, **options)
    timer = seconds_on_gpu if device == "cuda" else seconds_on_cpu
    trials = [trial for task in result.values() for trial in task.trials]
    faults = [trial for trial in trials if trial.failed and trial.status != "invalid"]
    print(f"\n{title}: {len(trials)} trials in {result.seconds:.0f} s, {len(faults)} failed")
    for trial in faults[:3]:
        print(f"  {trial.status}: {trial.config}: {trial.error}")
    print(
        "| Shape | Template | Ours, us | Library, us | Our TFLOP/s | Speed |\n" + "|---" * 6 + "|"
    )
    ratios = []
    for shape in tasks[0].workloads:
        rivals = [result[task.name, shape] for task in tasks if shape in task.workloads]
        ours = min(rivals, key=lambda rival: rival.cost or math.inf)
        if ours.cost is None:
            print(f"| {label(shape)} | no result: {ours.error} |")
            continue
        calls, flops = library_calls(shape, device)
        theirs = min(map(timer, calls))
        ratios.append(theirs / ours.cost)
        times = f"{ours.cost * 1e6:.1f} | {theirs * 1e6:.1f} | {flops / ours.cost / 1e12:.1f}"
        print(f"| {label(shape)} | {ours.name} | {times} | {ratios[-1]:.2f} |", flush=True)
    mean = statistics.geometric_mean(ratios)
    outcome = f"target {TARGET}, {verdict(mean >= TARGET)}" if device == "cuda" else "a rehearsal"
    speed = f"{mean:.2f} of the library's speed on {len(ratios)} shapes, at worst {min(ratios):.2f}"
    return f"{title}: {speed}; {outcome}", not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of tuning, for each table")
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 32])
    parser.add_argument("--rehearse", action="store_true")
    flags = parser.parse_args()
    if not flags.rehearse and not torch.cuda.is_available():
        print("skipped: PyTorch sees no GPU. --rehearse runs it on OpenCL.")
        return
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    example = load_example("gpu_resnet18.py")
    options = {"strategy": "xgb" if importlib.util.find_spec("xgboost") else "descent"}
    if flags.rehearse:
        api, device, matmuls, layers = "opencl", "cpu", TINY_MATMULS, TINY_LAYERS
        options |= {"confirm": False}
    else:
        api, device, matmuls, layers = "cuda", "cuda", MATMULS, example["LAYERS"]
        options |= {"seconds": flags.seconds}
        print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    print(f"PyTorch {torch.__version__}, strategy {options['strategy']}")
    shapes = [dict(zip("mnk", sides, strict=True)) for sides in matmuls]
    tables = {"Matmul": [gpu.matmul(shapes, api=api)]}
    fitting = {gpu.conv2d: layers, gpu.winograd: [row for row in layers if row[3:5] == (3, 1)]}
    for batch in flags.batches:
        tasks = [example["convolutions"](*pair, batch, api) for pair in fitting.items()]
        tables[f"ResNet-18, batch {batch}"] = tasks
    verdicts = []
    for title, tasks in tables.items():
        limit = {"trials": len(tasks)} if flags.rehearse else {}
        verdicts.append(compare(title, tasks, device, **options, **limit))
    print("", *(line for line, _ in verdicts), sep="\n")
    sys.exit(not all(has_worked for _, has_worked in verdicts))


if __name__ == "__main__":
    main()
