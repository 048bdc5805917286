"""What the tests of the torch.compile back end share. Eager PyTorch is their oracle."""

import warnings

import pytest

torch = pytest.importorskip("torch")

from rabbet.torch import backend, explain  # noqa: E402


def compiled(function, dynamic=None, fullgraph=True, **options):
    """A checkout has no entry point, so the back end is given as a function."""
    return torch.compile(
        function, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options={"tune": "off"} | options
    )


def report_of(fast, *inputs, **named):
    """The result and the report of one call."""
    results = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rabbet leaves to PyTorch")
        report = explain(lambda: results.append(fast(*inputs, **named)))
    return results[0], report


def check(function, *inputs, fast=None, in_pytorch=(), **tolerances):
    """Its results and dtypes are those of eager mode, and PyTorch ran only the given operators."""
    with torch.no_grad():
        expected = function(*inputs)
        actual, report = report_of(compiled(function) if fast is None else fast, *inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    assert {fallback.operator for fallback in report.fallbacks} == set(in_pytorch), report.fallbacks
    return report


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
