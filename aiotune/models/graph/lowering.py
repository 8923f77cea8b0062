"""The whole rewriting, of one module."""

from typing import Any

from tvm import relax

from aiotune.models.codegen.network.folding import fold_scales
from aiotune.models.codegen.network.grouping import fuse
from aiotune.models.codegen.network.nodes import in_order
from aiotune.models.codegen.network.placing import Placer
from aiotune.models.codegen.network.reading import Reader
from aiotune.models.codegen.network.writing import Contents, Writer


def with_layers(module: Any) -> tuple[Any, Contents]:
    """The new `main` takes its weights after its inputs, and calls functions that are not in it."""
    main, contents = module["main"], Contents()
    blocks = [
        _rewrite(block, contents) if isinstance(block, relax.DataflowBlock) else block
        for block in main.body.blocks
    ]
    body = relax.SeqExpr(blocks, main.body.body)
    parameters = [*main.params, *contents.variables]
    module = module.clone()
    module.update_func(
        module.get_global_var("main"),
        relax.Function(parameters, body, main.ret_ty, main.is_pure, main.attrs),
    )
    return relax.transform.Normalize()(module), contents


def _rewrite(block: Any, contents: Contents) -> Any:
    reader = Reader()
    for binding in block.bindings:
        reader.read(binding)
    fold_scales(in_order(reader.roots))
    nodes = in_order(reader.roots)
    groups = fuse(nodes)
    fused = {member for group in groups.values() for member in group.members}
    placer = Placer(writer := Writer(contents))
    for node in nodes:
        if node in groups:
            placer.place_group(groups[node])
        elif node not in fused:
            placer.place(node)
    return relax.DataflowBlock(writer.bindings)
