"""`tuner.jit`, with NumPy's arrays and with PyTorch's tensors."""

import copy
import gc
import pickle

import numpy as np
import pytest

import te
import tuner
from tests.tuner.common import python, recorded


def distances(A, B):
    k = te.reduce_axis((0, A.shape[1]), name="k")
    shape = A.shape[0], B.shape[0]
    return te.compute(shape, lambda i, j: te.sum(te.abs(A[i, k] - B[j, k]), axis=k), name="D")


@tuner.jit
def gated(X, W, scale=2.0):
    return te.ops.multiply(te.ops.tanh(te.ops.matmul(X, W)), scale)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def check_distances(function, a, b):
    np.testing.assert_allclose(function(a, b), np.abs(a[:, None] - b).sum(axis=2), rtol=1e-5)


def test_sizes_that_keep_changing_become_symbolic():
    l1 = tuner.jit(distances)
    for rows in (3, 4, 5, 1, 40, 3):
        check_distances(l1, normal(rows, 6), normal(7, 6))
    assert [str(x.parameters[0].shape) for x in l1.kernels] == ["(3, 6)", "(4, 6)", "(n0, 6)"]
    check_distances(l1, normal(0, 6), normal(7, 6))
    check_distances(l1, normal(2, 6, dtype="float64"), normal(7, 12, dtype="float64")[:, ::2])
    assert "distances(A: float32[n0, 6], B: float32[7, 6]) -> float32[n0, 7]" in l1.explain()


def test_a_function_that_needs_numbers_is_compiled_for_each_shape():
    @tuner.jit
    def halved_if_long(X):
        return te.ops.divide(X, 2 if X.shape[0] > 3 else 1)

    scaled = tuner.jit(lambda X: te.compute(X.shape, lambda i: X[i] * X.shape[0] ** -0.5))
    for n in range(1, 6):
        assert halved_if_long(np.ones(n)).tolist() == [0.5 if n > 3 else 1] * n
        assert scaled(np.ones(n, "float32")).dtype == "float32"


def test_other_arguments_are_built_in_by_their_values_and_types():
    @tuner.jit
    def combined(parts, *, axis=0, factor=1):
        whole = te.ops.multiply(te.ops.concat(parts, axis), factor)
        return whole, parts[0], whole

    a = np.ones((1, 2), "int32")
    assert [x.shape for x in combined([a, a], axis=1)] == [(1, 4), (1, 2), (1, 4)]
    assert [combined([a], factor=x)[0].dtype for x in (1, 1.0)] == ["int32", "float64"]
    assert combined([a], factor=np.int32(3))[0].tolist() == [[3, 3]]
    with pytest.raises(te.ArgumentError, match="values that can be hashed"):
        combined([a], factor={})


def test_a_number_that_keeps_changing_is_refused_with_a_remedy(monkeypatch):
    monkeypatch.setattr("tuner.tracing.overloads._MOST_SETTINGS", 2)
    times = tuner.jit(te.ops.multiply)
    assert [times(np.ones(1), x).item() for x in (1, 2, 1)] == [1, 2, 1]
    with pytest.raises(te.ArgumentError, match=r"as an array of shape \(\)"):
        times(np.ones(1), 3)


def test_one_can_call_another():
    doubled = tuner.jit(lambda X, W: gated(X, W, 4.0))
    x, w = normal(2, 3), normal(3, 4)
    np.testing.assert_allclose(doubled(x, w), 4 * np.tanh(x @ w), rtol=1e-5)


def test_it_tunes_what_is_not_on_record(db, monkeypatch):
    tune = tuner.tune
    monkeypatch.setattr("tuner.tracing.traced.tune", lambda *x, **y: tune(*x[:2], trials=2, **y))
    table, rows = normal(5, 8), np.array([4, 0, 2])
    for origin in ("", "on record"):
        take = tuner.jit(seconds=60)(te.ops.gather)
        assert np.array_equal(take(table, rows), table[rows])
        assert origin in take.kernels[0].origin and 1 <= len(recorded(db)) <= 2


def test_pytorch_is_not_imported_unasked():
    script = "import sys, numpy, te, tuner; tuner.jit(te.ops.relu)(numpy.ones(2))"
    assert python(f"{script}; print('torch' in sys.modules)").stdout == "False\n"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_gradients_reach_parameters_and_strided_tensors(torch):
    a, b = torch.nn.Parameter(torch.randn(5, 6)), torch.randn(6, 7, requires_grad=True)
    l1, head = tuner.jit(distances), torch.randn(5, 7)
    ours, theirs = l1(a, b.T), torch.cdist(a, b.T, p=1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x, [a, b], head) for x in (ours, theirs)))
    with torch.no_grad():
        assert not l1(a, b.T).resize_(100).requires_grad
    assert "distances.grad(" in l1.explain()


def test_gradcheck_and_opcheck_pass(torch):
    from tuner.tracing.pytorch import handle_of

    x, w = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (2, 3))
    assert torch.autograd.gradcheck(gated, [x, w]) and torch.autograd.gradgradcheck(gated, [x, w])
    handle = handle_of(gated._overloads.find(((None, None), (), ())))
    results = torch.library.opcheck(torch.ops.tilewright.call.default, ([x, w], handle))
    assert set(results.values()) == {"SUCCESS"}


def test_integers_and_unused_results_need_no_gradients(torch):
    @tuner.jit
    def best(X, Rows):
        values, indices = te.ops.top_k(te.ops.gather(X, Rows), 1)
        return indices, values, te.ops.exp(X)

    x = torch.tensor([[1, 2], [4, 3]], dtype=torch.bfloat16, requires_grad=True)
    result = best(x, torch.tensor([1, 1, 0]))[1].sum()
    del best
    gc.collect()
    result.backward()
    assert x.grad.tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_part_of_a_full_graph(dynamic, torch):
    def loss(x, w):
        return gated(x.sin(), w, scale=3.0).square().sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    w = torch.randn(3, 4, requires_grad=True)
    for x in torch.randn(5, 3), torch.randn(6, 3):
        want = (3 * torch.tanh(x.sin() @ w)).square().sum()
        torch.testing.assert_close(*(torch.autograd.grad(y, w) for y in (compiled(x, w), want)))


def test_a_compiled_graph_follows_the_function_and_the_numbers_that_it_is_given(torch):
    compiled = torch.compile(lambda f, x, n: f(x, n), fullgraph=True, backend="eager")
    plus, times, x = tuner.jit(te.ops.add), tuner.jit(te.ops.multiply), torch.tensor([5.0])
    calls = [(plus, 2), (times, 2), (times, 3), (times, 4), (times, 0.5), (times, 1.5)]
    assert [compiled(f, x, n).item() for f, n in calls] == [7, 10, 15, 20, 2.5, 7.5]


def test_a_module_that_holds_one_can_be_pickled_and_copied(torch):
    module = torch.nn.Linear(3, 3)
    module.functions = gated, tuner.jit(distances)
    results = [function(module.weight, module.weight) for function in module.functions]
    for again in pickle.loads(pickle.dumps(module)), copy.deepcopy(module):
        assert again.functions[0] is gated
        torch.testing.assert_close(
            [f(again.weight, again.weight) for f in again.functions], results
        )
