"""ONNX's node tests through the plug-in: it must not fail one that onnxruntime passes alone. `-s` prints the counts."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from plugin_sessions import session_of

ROUNDED = "test_attention_4d_causal_fp16_expanded"


@pytest.fixture(scope="module")
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None) if "bernoulli" not in case.name}


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def fault_of(case, make_session):
    inputs, outputs = ([as_value(value) for value in values] for values in case.data_sets[0])
    try:
        session = make_session(case.model)
        results = session.run(None, dict(zip([given.name for given in session.get_inputs()], inputs, strict=True)))
        Runner.assert_similar_outputs(outputs, results, case.rtol, case.atol)
    except Exception as error:
        return " ".join(str(error).split())[:300]
    return None


def plain_session(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


@pytest.mark.slow
def test_no_case_that_onnxruntime_passes_fails(all_cases):
    cases = [case for case in all_cases.values() if not fault_of(case, plain_session)]
    shared = [case for case in cases if fault_of(case, lambda proto: session_of(proto, log_level=4))]
    faults = {case.name: fault_of(case, lambda proto: session_of(proto, True, log_level=4)) for case in shared}
    print(f"\nonnxruntime passes {len(cases)}; these {len(shared)} need the fallback:", *faults)
    faults = {name: fault for name, fault in faults.items() if fault}
    # Its expected values have more of f16's rounding in them than its tolerance leaves room for: see the next test.
    assert "Not equal to tolerance" in faults.pop(ROUNDED, "Not equal to tolerance")
    assert faults == {}
    assert len(cases) - len(shared) > 0.8 * len(cases) > 800


@pytest.mark.slow
def test_attention_in_f16_is_as_near_to_the_exact_result_as_the_expected_one(all_cases):
    inputs, (expected,) = all_cases[ROUNDED].data_sets[0]
    q, k, v = (x.astype(np.float64) for x in inputs)
    odds = np.tril(np.exp(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5))
    exact = odds / odds.sum(-1, keepdims=True) @ v
    (got,) = session_of(all_cases[ROUNDED].model, log_level=4).run(None, dict(zip("QKV", inputs, strict=True)))
    assert abs(got / exact - 1).max() <= abs(expected / exact - 1).max() < 1e-3
