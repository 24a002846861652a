"""Running a function in eager PyTorch and under the back end, and comparing the two."""

import torch
from torch.utils._pytree import tree_leaves

from tuner import torch_backend

TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def compiled(function, dynamic=None, fullgraph=True, **options):
    return torch.compile(
        function, backend="tilewright", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def left():
    """The operators that PyTorch has had to run."""
    assert torch_backend.graphs()
    return {name for graph in torch_backend.graphs() for name in graph.left}


def outcome(function, *inputs):
    """The results, and the gradients of any inputs that need one, from a fixed seed."""
    torch.manual_seed(0)
    results = tree_leaves(function(*inputs))
    tracked = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if not tracked:
        return results
    parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
    wanted = [x for x in (*inputs, *parameters) if getattr(x, "requires_grad", False)]
    heads = [torch.randn(x.shape, dtype=x.dtype).to(x.device) for x in tracked]
    return [*results, *torch.autograd.grad(tracked, wanted, heads, materialize_grads=True)]


def assert_alike(got, want):
    for x, y in zip(got, want, strict=True):
        tolerance = TOLERANCES.get(getattr(y, "dtype", None), 0)
        torch.testing.assert_close(x, y, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(function, *inputs, leaves=(), **settings):
    assert_alike(outcome(compiled(function, **settings), *inputs), outcome(function, *inputs))
    assert left() == set(leaves), torch_backend.summary()


def tracked(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)
