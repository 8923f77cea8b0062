"""The time and the memory that compiling takes, the check included.

The zoo's models are compiled with records, and with the objects that tuning left in the cache. A
transformer of seeded weights is compiled with none. Memory is the peak of the sum over all of the
compiler's processes: resident, and without the pages of mapped files, which the system can drop.
"""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import onnx
import psutil
import zoo
from model_race import Bench, Worker, make_parser

POLL_SECONDS = 0.05
TOKENS, HEAD_WIDTH = 32, 64
COLUMNS = [
    *("Model", "Threads", "MB", "Tasks with records", "Seconds", "Peak MB", "Over its size"),
    "Without mapped files",
]
BLOCK = """
    n{0} = LayerNormalization(x{0}, gain)
    qa{0} = MatMul(n{0}, query{0})  qb{0} = Reshape(qa{0}, heads)
    ka{0} = MatMul(n{0}, key{0})    kb{0} = Reshape(ka{0}, heads)
    va{0} = MatMul(n{0}, value{0})  vb{0} = Reshape(va{0}, heads)
    q{0} = Transpose<perm=[0,2,1,3]>(qb{0})
    k{0} = Transpose<perm=[0,2,3,1]>(kb{0})
    v{0} = Transpose<perm=[0,2,1,3]>(vb{0})
    sa{0} = MatMul(q{0}, k{0})  sb{0} = Mul(sa{0}, scale)  s{0} = Softmax(sb{0})
    ca{0} = MatMul(s{0}, v{0})  cb{0} = Transpose<perm=[0,2,1,3]>(ca{0})
    c{0} = Reshape(cb{0}, rows)  o{0} = MatMul(c{0}, output{0})  r{0} = Add(x{0}, o{0})
    m{0} = LayerNormalization(r{0}, gain)
    u{0} = MatMul(m{0}, up{0})  a{0} = Relu(u{0})  d{0} = MatMul(a{0}, down{0})
    x{1} = Add(r{0}, d{0})
"""


def write_transformer(folder, blocks, width):
    """Its weights are in a file beside it, as those of any model above 2 GB must be."""
    shape, rng = [1, TOKENS, width], np.random.default_rng(0)
    body = "".join(BLOCK.format(number, number + 1) for number in range(blocks))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> '
        f"transformer (float{shape} x0) => (float{shape} x{blocks}) {{{body}}}"
    )
    constants = {"gain": np.ones(width, np.float32), "scale": np.float32(HEAD_WIDTH**-0.5)}
    constants |= {"heads": np.int64([1, TOKENS, -1, HEAD_WIDTH]), "rows": np.int64(shape)}
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    matrices = dict.fromkeys(("query", "key", "value", "output"), (width, width))
    matrices |= {"up": (width, 4 * width), "down": (4 * width, width)}
    folder.mkdir()
    with open(folder / "weights", "wb") as file:
        for number in range(blocks):
            for name, dims in matrices.items():
                weights = (rng.random(dims, np.float32) - 0.5) * dims[0] ** -0.5
                tensor = model.graph.initializer.add(name=f"{name}{number}", dims=dims)
                tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
                place = {"location": "weights", "offset": file.tell(), "length": weights.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                weights.tofile(file)
    onnx.save(model, folder / "model.onnx")
    return zoo.Model(folder)


def memory(root):
    """The resident bytes of a process and its descendants, with and without mapped files."""
    total = np.zeros(2)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            info = process.memory_info()
            total += info.rss, info.rss - info.shared
    return total


def measure(bench, model, size, records, options):
    with tempfile.TemporaryDirectory() as folder, Worker() as worker, ThreadPoolExecutor() as pool:
        root, peak = psutil.Process(worker.process.pid), np.zeros(2)
        job = pool.submit(worker.ask, "compile", model.path, Path(folder, "m.so"), records, options)
        while wait([job], POLL_SECONDS).not_done:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = np.maximum(peak, memory(root))
        report = job.result()
    bench.row(
        model.name,
        options["threads"],
        f"{size / 1e6:.0f}",
        f"{report['tuned']} of {report['tuned'] + report['untuned']}",
        f"{report['seconds']:.1f}",
        f"{peak[0] / 1e6:.0f}",
        *(f"{part / size:.2f}" for part in peak),
    )


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--models", nargs="*", default=["resnet50"])
    parser.add_argument("--blocks", type=int, default=11, help="of the transformer; 0 for none")
    parser.add_argument("--width", type=int, default=2048, help="of the transformer")
    parser.set_defaults(threads=[1])
    bench = Bench(flags := parser.parse_args(), COLUMNS, peers=False)
    for threads in flags.threads:
        for name in flags.models:
            model = zoo.fetch(name, flags.zoo)
            options = {"input_shapes": zoo.shapes_of(model.largest_sample), "threads": threads}
            with bench.reporting(name):
                records = bench.tune(model, flags.seconds, options)
                measure(bench, model, model.path.stat().st_size, records, options)
    if flags.blocks:
        with tempfile.TemporaryDirectory() as folder, bench.reporting("The transformer"):
            model = write_transformer(Path(folder, "transformer"), flags.blocks, flags.width)
            size = sum(file.stat().st_size for file in model.folder.iterdir())
            measure(bench, model, size, None, {"threads": flags.threads[0]})
    bench.finish()


if __name__ == "__main__":
    main()
