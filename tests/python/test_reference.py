"""The `reference` provider, which every other is tested against, agrees with NumPy on the cases of tests/ops.

A case is a C++ expression. It is respelled as Python, and evaluated with the operations of reference_ops.py.
"""

import ast
import json
import math
import re
import warnings

import numpy as np
import pytest

import operator_page
from operation_table import PAGE, current_page, export, public_operations
from reference_ops import DTYPES, OPERATIONS

EXACT, ROUNDED, SUMMED = range(3)
# For ROUNDED and for SUMMED. NumPy rounds after each operation, and Rabbet once for a fused group.
TOLERANCES = {"f16": (2**-10, 4e-3), "bf16": (2**-8, 1e-2), "f32": (5e-7, 1e-5), "f64": (2e-15, 1e-12)}


def read_array(file, dtype, shape):
    stored = {"bool": np.bool_, "bf16": np.uint16}.get(dtype) or DTYPES[dtype]
    values = np.fromfile(file, stored, math.prod(shape)).reshape(shape)
    return (values.astype(np.uint32) << 16).view(np.float32) if dtype == "bf16" else values


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    exported = export("Cases", tmp_path_factory.mktemp("cases"))
    cases = [json.loads(line) for line in (exported / "cases.jsonl").read_text().splitlines()]
    with (exported / "values.bin").open("rb") as file:
        for case in cases:
            case["inputs"] = [read_array(file, *spec) for spec in case["arguments"]]
            case["outputs"] = [read_array(file, *spec) for spec in case["results"]]
        assert file.read() == b""
    return cases


class OptionsAsKeywords(ast.NodeTransformer):
    def visit_Call(self, call):
        self.generic_visit(call)
        for options in [a for a in call.args if isinstance(a, ast.Call) and a.func.id == "options"]:
            call.args.remove(options)
            call.keywords += options.keywords
        return call


def as_python(expression):
    """`f(a, {1, 2}, {.mode = Mode::x, .on = true})` becomes `f(a, [1, 2], mode="x", on=True)`."""
    text = re.sub(r"\w+::(\w+)", r'"\1"', expression).replace("true", "True").replace("false", "False")
    text = re.sub(r"(?:Tensors)?\{(?!\.)([^{}]*)\}", r"[\1]", text)
    text = re.sub(r"\{(\.[^{}]*)\}", lambda found: "options(" + re.sub(r"\.(?=[a-z])", "", found[1]) + ")", text)
    text = re.sub(r"(?:Tensors)?\{([^{}]*)\}", r"[\1]", text)
    return compile(OptionsAsKeywords().visit(ast.parse(text, mode="eval")), expression, "eval")


def evaluate(case):
    names = OPERATIONS | DTYPES | dict(zip("abcde", case["inputs"], strict=False)) | {"device": None}
    with warnings.catch_warnings(action="ignore"):
        results = eval(as_python(case["expression"]), names)
    return [np.asarray(result) for result in (results if isinstance(results, list) else [results])]


def dtype_name(dtype, case):
    """An f32 result is bf16 if it can only have come from that."""
    floats = set(re.findall(r"\b(bf16|f16|f32|f64)\b", case["name"]))
    target = re.match(r"cast\(.*, (\w+)\)$", case["expression"])
    if dtype == np.float32 and (target[1] == "bf16" if target else floats == {"bf16"}):
        return "bf16"
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


def difference(got, want, dtype, accuracy):
    if dtype in TOLERANCES:
        tiny = np.finfo(got.dtype).smallest_subnormal * (2**16 if dtype == "bf16" else 1)
        got, want = got.astype(np.float64), want.astype(np.float64)
        if dtype == "bf16":
            want = np.where(np.abs(want) >= (2 - 2**-8) * 2.0**127, np.copysign(np.inf, want), want)
            accuracy = max(accuracy, ROUNDED)  # NumPy's stand-in has more digits
        sizes = np.abs(want[np.isfinite(want) & (want != 0)])
        relative = (0, *TOLERANCES[dtype])[accuracy]
        typical = np.median(sizes) if accuracy == SUMMED and sizes.size else 0
        right = np.isclose(got, want, relative, relative * typical + (tiny if accuracy else 0), equal_nan=True)
    else:
        right = got == want
    if right.all():
        return None
    first = tuple(np.argwhere(~right)[0].tolist())
    return f"at {first}: the reference gives {got[first]}, and NumPy {want[first]} ({(~right).sum()} differ)"


def faults_of(case, results):
    specs = [[dtype_name(result.dtype, case), list(result.shape)] for result in results]
    if specs != case["results"]:
        return [f"the reference gives {case['results']}, and NumPy {specs}"]
    triples = zip(case["outputs"], results, specs, strict=True)
    return [fault for got, want, spec in triples if (fault := difference(got, want, spec[0], case["accuracy"]))]


def test_every_case_matches_numpy(cases):
    faults = [f"{case['name']}: {fault}" for case in cases for fault in faults_of(case, evaluate(case))]
    assert len(cases) > 1000
    assert not faults, "\n".join(faults)


def test_every_public_operation_has_a_case(cases):
    declared = {name for names in public_operations().values() for name in names}
    called = {name for case in cases for name in re.findall(r"(\w+)\(", case["name"])}
    assert len(declared) > 100
    assert declared <= called, f"add a case to tests/ops for {sorted(declared - called)}"


def test_promotion_follows_numpy(tmp_path):
    exported = export("Promotions", tmp_path)
    rows = [line.replace("bool", "boolean").split() for line in (exported / "promotions.txt").read_text().splitlines()]
    assert len(rows) == len(DTYPES) ** 2
    for a, b, result in rows:
        if {a, b} == {"f16", "bf16"}:
            assert result == "f32"
        else:  # bf16 promotes as f16 does
            a, b, stood_in = (DTYPES[name.replace("bf16", "f16")] for name in (a, b, result))
            assert np.promote_types(a, b) == stood_in, (a, b, result)


def test_the_table_in_the_docs_is_current():
    page = current_page()
    if page is None:
        pytest.skip("the table needs a build with the CUDA back end and oneDNN")
    assert PAGE.read_text() == page, "run `python3 tests/python/operation_table.py`"


def test_the_operator_page_is_current():
    assert operator_page.PAGE.read_text() == operator_page.current_page(), "run `python3 tests/python/operator_page.py`"
