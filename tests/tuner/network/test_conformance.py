"""ONNX's own node tests, through `tuner.onnx_backend` and so through compiled kernels.

All cases of the operators in `CORE` run, and one in twelve of the rest: `--sweep 12` runs them all.
"""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import tuner

CORE = re.compile(
    "(QLinear)?Conv|ConvTranspose|(Global)?(Max|Average|Lp)Pool|Resize|Upsample|DepthToSpace|"
    "SpaceToDepth|Transpose|MatMul|Gemm|Softmax|LayerNormalization"
)
# The expected values of this one count what `ceil_mode` adds beyond the padding.
COUNTS_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# No implementation can be held to these: they are one draw of NumPy's random numbers.
DRAWN = "test_bernoulli"
# These expect 1.9e-7, the rounding error of NumPy's float32 transform, where the answer is 0.
NOISY = "test_dft_inverse"
ONE_IN = 12


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def is_core(case):
    [first, *others] = case.model.graph.node
    return CORE.fullmatch(first.op_type) and not others and "_expanded" not in case.name


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def verdict(case):
    """With the tolerances of ONNX's own runner."""
    try:
        prepared = tuner.onnx_backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            for got, want in zip(prepared.run(inputs), map(as_array, outputs), strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                if want.dtype.kind in "iub":
                    np.testing.assert_array_equal(got, want)
                else:
                    rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
                    np.testing.assert_allclose(
                        got.astype(float), want.astype(float), rtol, case.atol
                    )
    except tuner.UnsupportedError:
        return "unsupported"
    except Exception as error:
        return f"{case.name}: {error!r}"[:400]
    return "passed"


def test_every_case_of_the_core_operators_passes_but_one(cases):
    verdicts = Counter(
        verdict(x) for x in cases.values() if is_core(x) and x.name != COUNTS_OVERHANG
    )
    assert list(verdicts) == ["passed"] and verdicts["passed"] >= 184
    assert "Not equal to tolerance" in verdict(cases[COUNTS_OVERHANG])


def test_the_other_cases_pass_or_are_refused(cases, request):
    others = [x for x in cases.values() if not (is_core(x) or x.name.startswith((DRAWN, NOISY)))]
    chosen = others[:: max(ONE_IN // request.config.getoption("--sweep"), 1)]
    verdicts = Counter(map(verdict, chosen))
    assert verdicts.keys() == {"passed", "unsupported"}, "\n".join(verdicts)
    assert verdicts["passed"] > 0.7 * len(chosen)


@pytest.mark.parametrize("form", ["", "_opset19"])
def test_an_inverse_transform_is_closer_than_its_expected_values(form, cases):
    case = cases[NOISY + form]
    [(inputs, [expected])] = case.data_sets
    [got] = tuner.onnx_backend.prepare(case.model).run(inputs)
    exact = np.fft.ifft(inputs[0].astype(float).view(complex), axis=1).view(float)
    np.testing.assert_allclose(got, exact, 1e-7, 1e-12)
    np.testing.assert_allclose(expected, exact, 1e-6, 1e-6)


def test_a_draw_has_the_form_of_the_expected_one(cases):
    for case in (x for x in cases.values() if x.name.startswith(DRAWN)):
        [(inputs, [expected])] = case.data_sets
        [got] = tuner.onnx_backend.prepare(case.model).run(inputs)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape) and set(got) <= {0, 1}


@pytest.mark.parametrize("form", ["", "_expanded"])
def test_float16_attention_passes(form, cases):
    assert verdict(cases[f"test_attention_4d_causal_fp16{form}"]) == "passed"
