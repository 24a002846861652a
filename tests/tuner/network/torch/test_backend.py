"""What a model does around its operators: sizes, strides, state, and what is left to PyTorch."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import te
import tuner
from tests.tuner.network.torch.common import assert_alike, check, compiled, left, outcome, tracked
from tuner import torch_backend
from tuner.network import compiler


def image_model():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))


def text_model(dropout=0.0):
    return nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)


@pytest.mark.parametrize(
    ("make", "shape"),
    [(image_model, (4, 3, 8, 8)), (text_model, (2, 5, 16))],
    ids=["image", "text"],
)
def test_training_follows_eager_mode(make, shape):
    def trained(model, function):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for batch in batches:
            optimizer.zero_grad()
            losses.append(loss := (function(batch) - 1).square().mean())
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            return [*losses, *model.state_dict().values(), function.eval()(batches[0])]

    batches, ours = torch.randn(8, *shape), make()
    eager = copy.deepcopy(ours)
    assert_alike(trained(ours, compiled(ours)), trained(eager, eager))
    assert [x.kind for x in torch_backend.graphs()] == ["forward", "backward", "inference"]
    assert not left()


def test_dropout_is_independent_in_every_way_and_follows_the_seed():
    function, x = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), tracked(256, 256)
    first, second, gradient = outcome(function, x)
    kept, other, later = first != 0, second != 0, function(x)[0] != 0
    torch.testing.assert_close(first, x * kept / 0.75)
    assert torch.equal(gradient != 0, kept | other)
    assert torch.equal(outcome(function, x)[0], first)
    # Each share has a standard deviation of 0.002.
    assert abs(kept.float().mean() - 0.75) < 0.01
    for neighbour in (other, later, kept.roll(1, 0), kept.roll(1, 1), kept.roll(16, 1)):
        assert abs((kept & neighbour).float().mean() - 0.75**2) < 0.01
    assert not left()


def test_dropout_can_have_the_masks_of_eager_mode_and_still_one_engine():
    check(text_model(0.3), tracked(2, 5, 16), leaves=["bernoulli.p"], eager_random=True)
    assert [len(x.engines) for x in torch_backend.graphs()] == [1, 1]


def test_one_graph_serves_every_size():
    model = image_model()
    function = compiled(model, dynamic=True)
    for shape in [(2, 3, 8, 10), (5, 3, 13, 7), (4, 3, 6, 20)]:
        x = tracked(*shape)
        assert_alike(outcome(function, x), outcome(model, x))
    assert len(torch_backend.graphs()) == 2
    assert not left()


def test_sizes_that_an_operator_needs_to_be_equal_become_one():
    def decode(query, keys, values):
        return F.scaled_dot_product_attention(query, keys * 2, values * 2)

    function, query = compiled(decode), torch.randn(1, 2, 1, 8)
    for length in (3, 4, 9):
        cache = torch.randn(1, 2, length, 8), torch.randn(1, 2, length, 8)
        assert_alike([function(query, *cache)], [decode(query, *cache)])
    assert not left()


def test_numbers_that_change_are_not_built_in():
    def function(x, n, factor):
        return x[: x.shape[0] // 2] * n * factor / x.shape[0] ** 0.5 + torch.arange(n * n).sum()

    ours = compiled(function)
    for length, n, factor in [(6, 2, 0.5), (9, 3, 1.5), (12, -4, 2.5), (15, 5, -1.0), (8, 7, 3.5)]:
        x = torch.randn(length)
        assert_alike([ours(x, n, factor)], [function(x, n, factor)])
    assert len(torch_backend.graphs()) <= 3


def test_a_size_may_depend_on_data():
    def function(x):
        return x[x > 0].exp() * x.sum()

    ours = compiled(function)
    for x in (torch.randn(9), -torch.ones(9), torch.ones(9)):
        assert_alike([ours(x)], [function(x)])


def test_what_has_no_converter_runs_in_pytorch_and_is_reported():
    def function(x):
        return torch.fft.rfft(x.tanh().T).abs().T * x[:4].exp()

    x = tracked(6, 3)
    assert_alike(outcome(compiled(function), x), outcome(function, x))
    forward = torch_backend.graphs()[0]
    assert (forward.left["_fft_r2c.default"], len(forward.engines)) == (1, 2)
    assert "1 × _fft_r2c.default: it has no converter" in torch_backend.summary()
    assert "the dtype torch.complex64" in torch_backend.summary()
    torch.compiler.reset()
    assert torch_backend.summary() == "no graph has run"


def test_a_view_is_declared_again_in_a_later_segment_however_deep_it_is():
    def function(x):
        y = (x * 2).split(2)[1]
        for _ in range(301):
            y = y.T
        return y + y.median()

    check(function, torch.randn(4, 3), leaves=["median.default"])


ARRANGED = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "sliced": lambda x: x[:, 1:, ::2],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("name", ARRANGED)
def test_results_have_the_strides_of_eager_mode(name):
    x = ARRANGED[name](torch.randn(2, 3, 4, 5))
    got, want = compiled(lambda x: x.sin() + 1)(x), x.sin() + 1
    assert_alike([got], [want])
    assert got.stride() == want.stride()


def test_results_share_memory_just_as_in_eager_mode():
    def function(x):
        y = x * 2
        return y, y.T[1], x[0], x.clone(), x * 2

    x = torch.ones(2, 3)
    y, column, row, same, twin = compiled(function)(x)
    y += 1
    x += 5
    assert [z.flatten()[0].item() for z in (column, row, same, twin)] == [3, 6, 1, 2]


def test_a_saved_tensor_in_another_order_reaches_pytorch_as_it_was_traced():
    def function(x, weights):
        return torch.lgamma(F.conv2d(F.conv2d(x, weights).relu(), weights).view(2, -1).exp()).sum()

    inputs = tracked(2, 16, 7, 7), (torch.randn(16, 16, 3, 3) / 20).requires_grad_()
    check(function, *inputs, leaves=["lgamma.default", "digamma.default"])


def test_an_input_may_be_written_to():
    def function(cache, position, x):
        cache.index_copy_(0, position, x).mul_(2)
        return cache.sum(0)

    ours, caches = compiled(function), torch.zeros(2, 4, 3).unbind()
    for n in range(3):
        arguments = torch.tensor([n]), torch.randn(1, 3)
        assert_alike(
            [ours(caches[0], *arguments), caches[0]], [function(caches[1], *arguments), caches[1]]
        )


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "loaded": lambda model: model.load_state_dict(image_model()[: len(model)].state_dict()),
    "replaced": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(16, 3, 3, 3))),
    "other data": lambda model: setattr(model[0].weight, "data", torch.randn(16, 3, 3, 3)),
}


@torch.no_grad()
def test_weights_may_change_in_any_way():
    model, x = image_model().eval(), torch.randn(1, 3, 8, 8)
    function = compiled(model)
    for change in (lambda model: model[0].weight.data.neg_(), *CHANGES.values()):
        assert_alike([function(x)], [model(x)])
        change(model)
    assert_alike([function(x)], [model(x)])


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_frozen_weights_are_built_in_until_they_change(name):
    def rules():
        return {x.rule for x in torch_backend.graphs()[-1].engines[0].rewrites}

    model, x = image_model().eval()[:2], torch.randn(1, 3, 4, 4)
    function = compiled(model, freeze=True)
    assert_alike([function(x)], [model(x)])
    assert "batch norm into convolution" in rules()
    CHANGES[name](model)
    assert_alike([function(x)], [model(x)])
    assert "batch norm into convolution" not in rules()


def test_an_engine_comes_from_the_compile_cache_only_for_the_same_graph(monkeypatch):
    def run(number, transposes=False):
        torch.compiler.reset()
        y = x.T if transposes else x
        check(lambda x: x.sum(0) * number, y)
        return built.call_count

    monkeypatch.setattr(compiler, "build_engine", built := mock.Mock(wraps=compiler.build_engine))
    x = torch.randn(3, 3)
    assert [run(1), run(1), run(5), run(1, transposes=True), run(5)] == [1, 1, 2, 3, 3]


def test_a_jitted_function_joins_the_graph():
    @tuner.jit
    def squares(X):
        k = te.reduce_axis((0, X.shape[1]))
        return te.compute(X.shape[:1], lambda i: te.sum(X[i, k] ** 2, axis=k))

    check(lambda x: squares(x + 1).sqrt(), tracked(4, 6))
    assert len(torch_backend.graphs()[0].engines) == 1


def test_a_model_trains_on_a_gpu(gpu):
    device = "cpu" if "-emulate" in gpu else "cuda"
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU()).to(device)
    check(model, torch.randn(4, 8, device=device, requires_grad=True), target=gpu)


def test_autocast_is_followed():
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_alike([compiled(model)(x)], [model(x)])


def test_threads_may_call_at_once():
    function, inputs = compiled(lambda x: (x @ x).relu()), torch.randn(16, 96, 96)
    function(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_alike(pool.map(function, inputs), (inputs @ inputs).relu())


def test_seconds_tune_the_layers(tmp_path):
    check(torch.matmul, torch.randn(64, 64), torch.randn(64, 64), seconds=4, db=tmp_path / "own.db")
    assert torch_backend.graphs()[0].engines[0].layers[0].is_tuned


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"second": 1}}, "unknown option 'second'; the options are seconds, "),
        ({"options": {"seconds": -1}}, "seconds"),
        ({"options": {"freeze": "no"}}, "freeze must be True or False"),
        ({"mode": "max-autotune"}, "there is no mode 'max-autotune'; to tune"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(RuntimeError, match=f"TuningError: .*{message}"):
        torch.compile(torch.exp, backend="tilewright", **settings)(torch.ones(2))


def test_kernels_run_on_the_threads_of_pytorch():
    """So in a new process, it is a call with NumPy's arrays that starts Tilewright's own worker."""
    script = """if True:
        import os, sys, numpy, te, tuner
        assert "torch" not in sys.modules
        import torch
        torch.set_num_threads(2)
        x, target = torch.randn(256, 256), {"target": "llvm -threads=2"}
        jitted = tuner.jit(**target)(te.ops.matmul)
        whole = torch.compile(torch.mm, backend="tilewright", options=target)
        def started_by(function, x):
            before = set(os.listdir("/proc/self/task"))
            assert numpy.allclose(function(x, x), want, atol=1e-3)
            return len(set(os.listdir("/proc/self/task")) - before)
        want = (x @ x).numpy()
        whole(x, x), jitted(x, x)
        print(started_by(jitted, x.numpy()))
    """
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert found.stdout.split() == ["1"], found.stderr
