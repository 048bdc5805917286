"""What the tests of the torch.compile back end share. Eager PyTorch is their oracle."""

import copy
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


def train(model, run, loss_of, batches, rate):
    """The losses, each step's gradients and the final state. `run` is the model, or its compiled form."""
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    losses, gradients = [], []
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = loss_of(run, *batch)
            loss.backward()
        losses.append(loss.detach())
        gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})
        optimizer.step()
    return losses, gradients, model.state_dict()


def check_training(model, loss_of, batches, in_pytorch=(), rate=0.01, tolerance=1e-4, **options):
    """Steps go as in eager mode, and PyTorch ran only the given operators."""
    twin = copy.deepcopy(model)
    expected = train(twin, twin, loss_of, batches, rate)
    actual, report = report_of(train, model, compiled(model, **options), loss_of, batches, rate)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert {fallback.operator for fallback in report.fallbacks} == set(in_pytorch), report.fallbacks
    assert len(report.plans) >= 2 * len(batches)
    return report


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
