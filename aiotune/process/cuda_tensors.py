"""Pickles PyTorch's CUDA tensors for a worker, which may see another set of GPUs than the host.

PyTorch's own pickle fails there if it names a GPU that is hidden, and parts views of one storage.
"""

import importlib
import sys
from typing import Any


def reduce_cuda_tensor(value: Any) -> tuple[Any, ...] | None:
    """What pickle needs for a plain CUDA tensor or for its storage. None for anything else."""
    torch: Any = sys.modules.get("torch")
    if type(value) is getattr(torch, "UntypedStorage", None) and value.device.type == "cuda":
        flat = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
        return _storage, (flat.cpu().numpy(), value.device.index)
    if type(value) is not getattr(torch, "Tensor", None) or not value.is_cuda:
        return None
    is_lazy = value.is_conj() or value.is_neg()
    if value.layout != torch.strided or value.is_quantized or value.is_nested or is_lazy:
        return None
    view = value.dtype, value.storage_offset(), tuple(value.shape), value.stride()
    return _tensor, (value.untyped_storage(), *view, value.requires_grad), vars(value) or None


def _storage(content: Any, index: int) -> Any:
    torch = importlib.import_module("torch")
    device = torch.device("cuda", index if index < torch.cuda.device_count() else 0)
    return torch.from_numpy(content).to(device).untyped_storage()


def _tensor(
    storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, requires_grad: bool
) -> Any:
    empty = importlib.import_module("torch").empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, offset, shape, strides).requires_grad_(requires_grad)
