"""An IOBinding over torch's GPU tensors. A stream is stalled, so that a missing order shows as stale values."""

import itertools

import numpy as np
import pytest

import rabbet
from onnx_models import model, node, port

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

COUNT = 1 << 16
STALL_CYCLES = 400_000_000
fresh_values = itertools.count(3, 7)


def bound(**options):
    """A session that doubles x into y, which has run often enough to have nothing left to build."""
    proto = model([node("Add", "x x")], [port("x", [COUNT])])
    session = rabbet.InferenceSession(proto.SerializeToString(), providers=[("CUDAExecutionProvider", options)])
    x, y = (torch.full([COUNT], 1.0, device="cuda") for _ in range(2))
    x.fill_(0), y.clone()  # loading a kernel waits for the whole GPU
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    for _ in range(3):
        session.run_with_iobinding(binding)
    return session, binding, x, y


def fill_late(x, stream):
    value = next(fresh_values)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL_CYCLES)
        x.fill_(value)
    return value


def without_a_wait():
    options = rabbet.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


@pytest.mark.parametrize("is_default", [True, False])
def test_a_run_follows_torchs_current_stream(is_default):
    session, binding, x, y = bound()
    stream = torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    value = fill_late(x, stream)
    with torch.cuda.stream(stream):
        session.run_with_iobinding(binding)
    assert (y.cpu() == 2 * value).all()


@pytest.mark.parametrize("is_named", [True, False])
def test_a_run_with_no_wait_lies_within_the_stream(is_named):
    stream = torch.cuda.Stream()
    session, binding, x, y = bound(user_compute_stream=str(stream.cuda_stream)) if is_named else bound()
    with torch.cuda.stream(torch.cuda.default_stream() if is_named else stream):
        session.run_with_iobinding(binding)
        value = fill_late(x, stream)
        session.run_with_iobinding(binding, without_a_wait())
    assert not stream.query(), "the host waited"
    with torch.cuda.stream(stream):
        assert (y.cpu() == 2 * value).all()


def test_synchronize_inputs_waits_for_any_stream():
    session, binding, x, y = bound()
    stream = torch.cuda.Stream()
    value = fill_late(x, stream)
    binding.synchronize_inputs()
    assert stream.query()
    session.run_with_iobinding(binding)
    assert (y.cpu() == 2 * value).all()


def test_a_value_shares_memory_with_torch_in_order():
    x = torch.zeros(COUNT, device="cuda")
    value = rabbet.OrtValue.from_dlpack(x)
    assert value.data_ptr() == x.data_ptr() == torch.from_dlpack(value).data_ptr()
    expected = fill_late(x, torch.cuda.current_stream())
    assert (value.numpy() == expected).all()
