"""A product with constant weights."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiotune.models.layers.layer import Layer
from aiotune.models.templates.epilogue import row_start
from aiotune.models.templates.product import Product, Row, Terms

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory


class Dense(Product):
    name = "packed"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind == "dense"

    @property
    def terms(self) -> Terms:
        return Terms(1, self.layer.terms, self.layer.inputs[0].strides[-1])

    def rows_of(self, code: "Code", data: "Memory") -> Callable[[Any], Row]:
        def find(row: Any) -> Row:
            start = row_start(code, self.layer.inputs[0], row)
            return lambda tap, channel: data.at(start + channel * self.terms.stride)

        return find
