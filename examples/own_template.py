"""A template of your own, which competes with aiotune's on every dense layer of fixed sizes.

aiotune tune model.onnx --templates examples/own_template.py --seconds 60
aiotune compile model.onnx --templates examples/own_template.py
"""

import aiotune as at
from aiotune import models


class Panels(models.Template):
    def space(self, layer, cpu):
        if layer.kind != "dense" or len(layer.shape) != 2:
            return None
        rows, columns = layer.shape
        widths = [width for width in (cpu.lanes, 2 * cpu.lanes) if columns % width == 0]
        heights = [height for height in at.divisors(rows) if height <= 6]
        return {"width": widths, "height": heights} if widths else None

    def pack(self, layer, config, weights):
        return weights.reshape(len(weights), -1, config["width"]).swapaxes(0, 1)

    def compute(self, layer, config, data, panels):
        from tvm import te  # Here, so that only the workers import TVM.

        k, width = te.reduce_axis((0, layer.weights[0]), "k"), config["width"]
        return te.compute(
            layer.shape,
            lambda i, j: te.sum(data[i, k] * panels[j // width, k, j % width], k),
            name="product",
        )

    def schedule(self, layer, config, sch):
        product = sch.get_sblock("product")
        i, j, k = sch.get_loops(product)
        band, row = sch.split(i, [None, config["height"]])
        panel, column = sch.split(j, [None, config["width"]])
        sch.reorder(panel, band, k, row, column)
        sch.reverse_compute_at(sch.get_sblock("epilogue"), band)
        sch.unroll(row)
        sch.vectorize(column)
        sch.parallel(panel)
        sch.decompose_reduction(product, k)


templates = [Panels()]
