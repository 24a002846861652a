"""Random programs of views, writes, sums and operators that PyTorch keeps, against eager mode."""

import random

import torch

from tests.tuner.network.torch.common import assert_alike, compiled, outcome

# Each takes tensors of rank 3 and gives one, whatever their sizes. `a` and `b` are axes.
STEPS = [
    "{x}.transpose({a}, {b})",
    "{x}.narrow({a}, 1, {x}.shape[{a}] - 1) if {x}.shape[{a}] > 2 else {x}",
    "{x}[:, ::2]",
    "{x}.flip({a})",
    "{x}.roll(1, {a})",
    "{x}.contiguous().view({x}.shape[1], {x}.shape[0], -1)",
    "{x}.flatten(0, 1).unsqueeze({a})",
    "{x}.select({a}, -1).unsqueeze({a}).expand_as({x})",
    "torch.cat([{x}, {x}.sin()], {a}).chunk(3, {a})[1]",
    "F.pad({x}, (1, 0, 0, 1))",
    "{x} * {y}.mean() + {x}.shape[{a}] / 4",
    "{x}.tanh() - {x}.amax({a}, keepdim=True)",
    "torch.where({x} > 0.1, {x}, {y}.cos().mean())",
    "{x}.softmax({a})",
    "{x}.cumsum({a}) / 4",
    "{x} @ {x}.mT / {x}.shape[2]",
    "F.layer_norm({x}, {x}.shape[2:], eps=0.5)",
    "F.conv2d({x}[:, None], torch.ones(2, 1, 3, 3).double().tril(), None, (1, 2), 1).mean(1)",
    "F.avg_pool2d({x}, 2, 1, 1)",
    "F.scaled_dot_product_attention(*[{x}[None]] * 3, is_causal=True)[0]",
    "{x}.index_select({a}, torch.arange(3) % {x}.shape[{a}])",
    "written({x}.clone(), {y}.mean())",
    "{x}.logcumsumexp({a})",  # which PyTorch runs, as it does the next
    "{x}.sigmoid().add(1).lgamma().transpose({a}, {b})",
]


def written(x, value):
    x[..., ::2].mul_(2)
    x[0] = value
    return x


def draw(seed):
    chance, lines = random.Random(seed), ["def program(v0, v1):"]
    for n in range(2, 10):
        x, y = f"v{max(chance.randrange(n), chance.randrange(n))}", f"v{chance.randrange(n)}"
        a, b = chance.sample(range(3), 2)
        lines.append(f"    v{n} = {chance.choice(STEPS).format(x=x, y=y, a=a, b=b)}")
    lines.append(f"    return v9, v8, v{chance.randrange(8)}, v{chance.randrange(8)}")
    exec(source := "\n".join(lines), names := dict(globals(), F=torch.nn.functional))
    return source, names["program"]


def test_no_program_has_another_answer(request):
    for seed in range(4 * request.config.getoption("--sweep")):
        torch.compiler.reset()
        source, program = draw(seed)
        print(source)
        is_dynamic, has_gradients = seed % 3 == 0, seed % 2 == 0
        function = compiled(program, dynamic=is_dynamic)
        for more in range(1 + is_dynamic):
            shapes = (3 + more, 5, 6 + more), (4, 7 + 2 * more, 2)
            x, y = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
            inputs = [z.requires_grad_(has_gradients) for z in (x, y.permute(2, 0, 1))]
            assert_alike(outcome(function, *inputs), outcome(program, *inputs))
