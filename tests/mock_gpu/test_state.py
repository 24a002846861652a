"""A context's state stays on the GPU."""

import numpy as np

import tuner
from tests.mock_gpu.controls import counting
from tests.tuner.network.test_state import assert_streams, streams


def test_a_run_on_arrays_of_the_host_copies_only_those():
    tensors, state = streams(2)
    assert_streams(context := tuner.compile_model(tensors, "cuda", state=state).context())
    with counting("cuMemcpyHtoDAsync_v2") as uploads:
        [y] = context.run([np.ones((1, 3), "float32")])
    assert uploads == [1] and isinstance(y, np.ndarray)
    assert context.state["past1"].shape == (74, 3) and (context.state["past1"][-1] == 2).all()
