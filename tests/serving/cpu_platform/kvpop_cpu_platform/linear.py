"""Linear layers with packed weights, as in vLLM's own build for x86, through the oneDNN that comes with torch.

Without them a batch of 15 tokens takes twice as long, which would misstate what any large batch gains.
"""

from itertools import count

import torch
from torch import Tensor

# Up to so many tokens a plain product is the faster, and small batches must not be held back.
_FEW = 2


def provide_operators() -> torch.library.Library:
    """They last as long as the result does."""
    library, weights, handlers = torch.library.Library("_C", "FRAGMENT"), {}, count()

    def create(transposed: Tensor, _: int) -> int:
        handler, weight = next(handlers), transposed.detach().T.contiguous()
        weights[handler] = weight, torch.ops.mkldnn._reorder_linear_weight(weight, 128)
        return handler

    def multiply(out: Tensor, inputs: Tensor, bias: Tensor | None, handler: Tensor) -> None:
        plain, packed = weights[int(handler)]
        if len(inputs) <= _FEW:
            product = torch.nn.functional.linear(inputs, plain, bias)
        else:
            product = torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
        out.copy_(product.view_as(out))

    def release(handler: int) -> None:
        del weights[handler]

    for schema, function in {
        "create_onednn_mm_handler(Tensor b, int primitive_cache_size) -> int": create,
        "onednn_mm(Tensor! c, Tensor a, Tensor? bias, Tensor handler_tensor) -> ()": multiply,
        "release_dnnl_matmul_handler(int handler) -> ()": release,
    }.items():
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")
    return library
