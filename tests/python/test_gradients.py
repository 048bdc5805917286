"""Each gradient rule against finite differences. test_gradients_torch.py holds the same cases to PyTorch."""

import re
from pathlib import Path

import numpy as np
import pytest

import rabbet as rb
from gradient_cases import CASES, OPERATIONS, draws, fetched, placed, weighted
from operation_table import public_operations

SMOOTH = [case for case in CASES if case.smooth]
# The arguments' type, the precision, and the error as a share of the largest element.
WIDE = [("f64", "f32", 1e-12), ("f32", "f32", 2e-5), ("f32", "bf16", 5e-2)]
NARROW = [("bf16", "f32", 5e-2), ("f16", "f32", 6e-3)]


def loss_of(case, dtype="f64"):
    function = case.function(OPERATIONS)
    return weighted(function, placed(draws(function(*placed(case.arguments)), 0), dtype))


def check_slopes(loss, case):
    """Along a random direction in each argument, which no wrong element is at right angles to."""
    step = 1e-6
    gradients = fetched(rb.grad(loss, case.floats)(*placed(case.arguments)))
    for i, gradient, direction in zip(case.floats, gradients, draws(gradients, 1), strict=True):
        assert gradient.shape == case.arguments[i].shape
        ahead, behind = (
            loss(*placed([x + by * direction if j == i else x for j, x in enumerate(case.arguments)])).item()
            for by in (step, -step)
        )
        slope = (ahead - behind) / (2 * step)
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), f"argument {i}"


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_gradients_match_finite_differences(case):
    check_slopes(loss_of(case), case)


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_second_derivatives_match_finite_differences(case):
    # The square makes the cotangents depend on the arguments, so that linear rules are differentiated too.
    loss = loss_of(case)
    gradient = rb.grad(lambda *arguments: rb.square(loss(*arguments)) / 64 + loss(*arguments), case.floats)
    check_slopes(weighted(gradient, placed(draws([case.arguments[i] for i in case.floats], 2))), case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiled_gradients_in_each_type_follow_those_in_f64(case):
    for dtype, precision, tolerance in WIDE + NARROW * case.narrow:
        arguments = placed(case.arguments, dtype)
        exact = [rb.cast(x, "f64") if i in case.floats else x for i, x in enumerate(arguments)]
        expected = fetched(rb.grad(loss_of(case), case.floats)(*exact))
        found = rb.compile(rb.grad(loss_of(case, dtype), case.floats), precision=precision, tune="off")(*arguments)
        assert [x.dtype for x in found] == [dtype] * len(found)
        for got, want in zip(fetched(found), expected, strict=True):
            bound = tolerance * max(np.abs(want).max(initial=0), 1)
            np.testing.assert_allclose(got, want, 0, bound, equal_nan=False, err_msg=f"{dtype} in {precision}")


def test_every_operation_that_gives_floats_has_a_case():
    rows = (Path(__file__).parents[2] / "src/graph/elementwise.def").read_text()
    flat = set(re.findall(r"RABBET_OP\((\w+), +\d, (?:bits|integer|\w+, +boolean)", rows))
    flat |= {"argmin", "argmax", "argsort", "any", "all", "has_nan", "has_inf", "derive_seed"}
    spelled_otherwise = {"matmul", "select", "conv_accumulate"}
    declared = {name for header, names in public_operations().items() if header != "creation.h" for name in names}
    called = {name for case in CASES for name in re.findall(r"(\w+)\(", case.text)}
    assert declared - flat - spelled_otherwise - called == set()
