"""ONNX's own node tests, for every operator that docs/formats.md lists."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from onnx_models import reference, write_case

MANUAL = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
OPERATORS = sorted(re.findall(r"`(\w+)`", MANUAL.split("### Operators")[1].split("\n\n")[1]))

ELEMENT_TYPES = {
    code
    for name, code in TensorProto.DataType.items()
    if re.fullmatch("BOOL|U?INT(8|16|32|64)|B?FLOAT(16)?|DOUBLE", name)
}

# The tests feed these as inputs, where a real model has constants: the first input of each whose values are needed.
FIRST_CONSTANT = {"ConstantOfShape": 0, "Range": 0} | {
    operator: 1
    for operator in OPERATORS
    if re.fullmatch("CumSum|Dropout|Expand|Pad|Reduce.*|Reshape|Slice|Split|Squeeze|Tile|TopK|Unsqueeze", operator)
}

REFUSALS = {
    r"test_training_dropout(_default)?(_mask)?": "training_mode is not supported",
}

# This case has no padding, yet expects the cells that ceil_mode hangs over the edge to count as zeros. ONNX's cases
# without dilation leave them out of the divisor, and onnxruntime always does, so it gives the answer here.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def is_plain(case):
    graph = case.model.graph
    types = {value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
    return len(graph.node) == 1 and graph.node[0].op_type in OPERATORS and types <= ELEMENT_TYPES


def prepared(case):
    """The model, its inputs and its outputs, with the inputs that decide shapes turned into weights."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    proto.opset_import[0].version = max(proto.opset_import[0].version, 7)  # Not has had one meaning since opset 1.
    only = proto.graph.node[0]
    constants = only.input[FIRST_CONSTANT.get(only.op_type, len(only.input)) :]
    inputs = []
    for declared, value in zip(proto.graph.input, case.data_sets[0][0], strict=True):
        if declared.name in constants:
            weight = proto.graph.initializer.add()
            weight.CopyFrom(value if isinstance(value, TensorProto) else numpy_helper.from_array(np.asarray(value)))
            weight.name = declared.name
        else:
            inputs.append(value)
    if case.name == DISPUTED:
        proto.ir_version = 10
        return proto, inputs, reference(proto, *inputs)
    return proto, inputs, case.data_sets[0][1]


@pytest.fixture(scope="module")
def verdicts(rabbet, tmp_path_factory):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = {case.name: case for case in collect_testcases() if is_plain(case)}
    root = tmp_path_factory.mktemp("nodes")
    folders = [write_case(root / name, *prepared(case)) for name, case in cases.items()]
    by_operator = {}
    for name, verdict in rabbet.verdicts(folders).items():
        by_operator.setdefault(cases[name].model.graph.node[0].op_type, {})[name] = verdict
    return by_operator


@pytest.mark.parametrize("operator", OPERATORS)
def test_operator_passes_or_refuses_by_name(verdicts, operator):
    if operator not in verdicts and not onnx.defs.has(operator):
        pytest.skip("newer than this onnx package")
    wrong = []
    for name, verdict in verdicts[operator].items():
        refusals = [message for pattern, message in REFUSALS.items() if re.fullmatch(pattern, name)]
        if not re.search(refusals[0] if refusals else "^PASS", verdict):
            wrong.append(verdict)
    assert not wrong, "\n".join(wrong)
