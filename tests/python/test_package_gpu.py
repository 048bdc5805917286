"""GPU tensors to and from torch. It needs only pytest, torch and the package: `pytest --noconftest` runs it.

The tests of an order stall a stream. Most have an "unordered" case that must see the wrong values: so they can fail.
"""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

import rabbet as rb

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

COUNT = 1 << 20
STALL_CYCLES = 600_000_000  # about a third of a second
fresh_values = itertools.count(3, 7)  # so that stale memory never holds the right answer


class Plain:
    """A producer with the Python protocol alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Unordered(Plain):
    """One that asks for no order of streams."""

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | {"stream": -1})


WAYS = {"direct": lambda array: array, "plain": Plain, "unordered": Unordered}


def stall(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL_CYCLES)


def overtakes(fast, stalled):
    stall(stalled)
    fast.record_event().synchronize()
    overtook = not stalled.query()
    torch.cuda.synchronize()
    return overtook


@pytest.fixture(scope="module")
def own():
    """Rabbet's stream, as torch sees it."""
    return torch.cuda.ExternalStream(rb.Stream.current("cuda").native)


@pytest.fixture(scope="module")
def side(own):
    """Streams may share a hardware queue, which would hide a missing order."""
    for _ in range(16):
        stream = torch.cuda.Stream()
        if overtakes(own, stream) and overtakes(torch.cuda.default_stream(), stream):
            return stream
    pytest.fail("no stream runs beside the others")


@pytest.fixture(scope="module")
def double(side):
    """Loading a kernel or reserving memory may wait for the whole GPU, so all of that is done here."""
    function = rb.compile(lambda x: x * 2, tune="off")
    for stream, way in itertools.product([torch.cuda.default_stream(), side], ["direct", "plain"]):
        with torch.cuda.stream(stream):
            kept = [torch.full([COUNT], 1.0, device="cuda") for _ in range(8)]
            kept += [torch.from_dlpack(function(WAYS[way](x))) for x in kept]
            kept += [kept[-1].clone(), kept[0] * 2, rb.full(COUNT, 1, device="cuda")]
            torch.cuda.synchronize()
    return function


@pytest.fixture(autouse=True)
def idle():
    yield
    torch.cuda.synchronize()
    rb.Device("cuda").synchronize()


def holds(array, value):
    return bool(((array.cpu().numpy() if isinstance(array, torch.Tensor) else array.numpy()) == value).all())


def address(tensor):
    return torch.from_dlpack(Unordered(tensor)).data_ptr()


@pytest.mark.parametrize("way", ["direct", "plain"])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool]
)
def test_memory_is_shared_both_ways(way, dtype):
    x = torch.arange(48, device="cuda").reshape(6, 8).to(dtype)[1:, ::2].T
    taken = rb.from_dlpack(WAYS[way](x))
    assert (taken.device, taken.tolist()) == (rb.Device("cuda"), x.tolist())
    back = torch.from_dlpack(taken)
    assert (back.data_ptr(), back.stride(), back.dtype) == (x.data_ptr(), x.stride(), dtype)

    result = rb.clone(taken)
    torch.from_dlpack(result).zero_()
    torch.cuda.synchronize()
    assert not rb.any(result)


def test_torchs_tensors_come_through_its_table_of_c_functions(double, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack__")
    assert holds(double(torch.ones(COUNT, device="cuda")), 2)


def test_a_network_never_waits_for_the_host():
    weight, x = torch.randn(16, 8, 3, 3), torch.randn(2, 8, 12, 12)
    constant = rb.tensor(weight, device="cuda")
    network = rb.compile(lambda images: rb.mean(rb.relu(rb.conv(images, constant, padding=1)), (2, 3)), tune="off")
    on_gpu = x.cuda().requires_grad_()
    for _ in range(3):
        y = torch.from_dlpack(network(on_gpu))
    stall(torch.cuda.default_stream())
    y = torch.from_dlpack(network(on_gpu))
    assert not torch.cuda.default_stream().query()  # a copy through the host would have had to wait
    expected = torch.nn.functional.conv2d(x, weight, padding=1).relu().mean((2, 3))
    torch.testing.assert_close(y.cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_a_call_follows_work_pending_on_a_side_stream(double, side, way):
    value = next(fresh_values)
    x = torch.zeros(COUNT, device="cuda")
    torch.cuda.synchronize()
    stall(side)
    with torch.cuda.stream(side):
        x.fill_(value)
        y = double(WAYS[way](x))
    assert not side.query()
    assert holds(y, 2 * value) == (way != "unordered")


@pytest.mark.parametrize("way", ["direct", "unordered"])
def test_a_side_stream_follows_a_pending_call(double, side, own, way):
    value = next(fresh_values)
    x = rb.full(COUNT, value, device="cuda")
    torch.cuda.synchronize()
    stall(own)
    y = double(x)
    with torch.cuda.stream(side):
        seen = torch.from_dlpack(WAYS[way](y)).clone()
    assert not own.query()
    torch.cuda.synchronize()
    assert holds(seen, 2 * value) == (way != "unordered")


def test_a_result_moves_from_one_of_torchs_streams_to_another(double, side):
    value = next(fresh_values)
    stall(side)
    with torch.cuda.stream(side):
        y = double(torch.full([COUNT], float(value), device="cuda"))
    seen = torch.from_dlpack(y).clone()
    assert not side.query()
    assert holds(seen, 2 * value)


def test_a_binding_runs_on_torchs_current_stream(double, side):
    value = next(fresh_values)
    x, y = torch.zeros(2, COUNT, device="cuda")
    bound = double.bind([x], [y])
    torch.cuda.synchronize()
    stall(side)
    with torch.cuda.stream(side):
        x.fill_(value)
        bound()
        assert holds(y, 2 * value)


@pytest.mark.parametrize("way", ["direct", "unordered"])
def test_rabbet_does_not_reuse_what_torch_still_reads(double, side, way):
    value = next(fresh_values)
    y = rb.full(COUNT, value, device="cuda")
    torch.cuda.synchronize()
    stall(side)
    with torch.cuda.stream(side):
        seen = torch.from_dlpack(WAYS[way](y)).clone()
    del y
    successors = [rb.full(COUNT, -1, device="cuda") for _ in range(4)]
    assert not side.query()
    torch.cuda.synchronize()
    assert holds(seen, value) == (way != "unordered")
    assert all(holds(successor, -1) for successor in successors)


@pytest.mark.parametrize("way", ["direct", "plain", "unordered"])
def test_torch_does_not_reuse_what_rabbet_still_reads(double, side, own, way):
    value = next(fresh_values)
    rb.Device("cuda").synchronize()
    before = torch.cuda.memory_allocated()
    x = torch.full([COUNT], float(value), device="cuda")
    torch.cuda.synchronize()
    reader = own if way == "plain" else side
    stall(reader)
    with torch.cuda.stream(side):
        y = x * 2 if way == "unordered" else double(WAYS[way](x))  # torch's own product keeps nothing alive
    del x
    successors = [torch.full([COUNT], -1.0, device="cuda") for _ in range(8)]
    assert not reader.query()
    torch.cuda.synchronize()
    assert holds(y, 2 * value) == (way != "unordered")

    del y, successors
    rb.Device("cuda").synchronize()
    assert torch.cuda.memory_allocated() == before


def test_the_interpreter_ends_quietly_with_work_pending():
    script = f"""
import torch, rabbet
x = torch.ones(1024, device="cuda")
y = torch.from_dlpack(rabbet.exp(x))
torch.cuda._sleep({STALL_CYCLES})
kept = rabbet.from_dlpack(x), rabbet.exp(x + 1), torch.from_dlpack(rabbet.exp(y))
"""
    prelude = f"import sys; sys.path[:] = {sys.path!r}"
    done = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_cupy_on_a_stream_that_ends_before_the_arrays(double):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.arange(COUNT, dtype=cupy.float32)
        y = double(x)
        lent = cupy.from_dlpack(y)
        seen = lent.get()
        assert (address(rb.from_dlpack(x)), lent.data.ptr) == (x.data.ptr, address(y))
    del stream, x, y, lent
    np.testing.assert_array_equal(seen, 2 * np.arange(COUNT))
    assert holds(rb.full(COUNT, 5, device="cuda"), 5)


def test_no_context_is_left_current():
    script = """
import ctypes, rabbet
result = rabbet.compile(lambda x: x @ x)(rabbet.ones((64, 64), device="cuda")).tolist()
context = ctypes.c_void_p(1)
print(ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)), context.value, result[0][0])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr) == ("0 None 64.0\n", "")


def test_a_call_joins_torchs_capture():
    weights, x = torch.randn(64, 64, device="cuda"), torch.zeros(32, 64, device="cuda")
    constant, graph = rb.tensor(weights), torch.cuda.CUDAGraph()
    function = rb.compile(lambda a: rb.softmax(rb.relu(a @ constant) @ constant, 1) + a, tune="off")
    function(x)
    with torch.cuda.graph(graph):
        y = torch.from_dlpack(function(x / 8)) * 2
    del function
    rb.Device("cuda").trim_memory()
    for _ in range(2):
        a = x.normal_() / 8
        graph.replay()
        torch.testing.assert_close(y, 2 * (((a @ weights).relu() @ weights).softmax(1) + a), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("warm", [False, True])
def test_a_first_call_under_torchs_capture_is_refused_and_the_capture_survives(warm):
    function, x, side = rb.compile(lambda a: a * 2), torch.ones(COUNT, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        results = [function(x[1:])] if warm else []
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        with pytest.raises(rb.Error, match="being captured"):
            function(x)
        results.clear()  # its memory was used on that stream
        assert rb.sum(rb.ones(40_000_003, "i32", "cuda")).item() == 40_000_003  # on Rabbet's own stream
        y = x + 1
    x.fill_(5)
    graph.replay()
    assert y[-1].item() == 6
    with torch.cuda.stream(side):
        torch.cuda.synchronize()
        assert torch.from_dlpack(function(x))[-1].item() == 10


def test_a_torch_that_has_no_exchange_table():
    script = """
import rabbet, torch
vars(torch.Tensor).get("__dlpack_c_exchange_api__") and delattr(torch.Tensor, "__dlpack_c_exchange_api__")
function, x, graph = rabbet.compile(lambda a: a * 2), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.stream(side := torch.cuda.Stream()):
    torch.cuda.synchronize()
    lent = [torch.from_dlpack(function(x))]
    print(lent[0][0].item())
with torch.cuda.graph(graph, stream=side):
    try:
        function(x[1:])
    except rabbet.Error as error:
        print("being captured" in str(error))
    lent.clear()
    rabbet.ones(1)
    y = x + 2
graph.replay()
print(y[0].item(), hasattr(torch.Tensor, "__dlpack_c_exchange_api__"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr) == ("2.0\nTrue\n3.0 False\n", "")


def test_a_deleted_function_gives_its_activations_back():
    def body(x):
        y = x @ x.T
        for _ in range(3):  # enough steps for a CUDA graph, which keeps its activations
            y = rb.cumsum(rb.cumsum(y, 0), 1)
        return rb.sum(y, axis=0)

    device, small, large = rb.Device("cuda"), rb.compile(body, tune="off"), rb.compile(body, tune="off")
    for _ in range(3):
        small(rb.ones((8, 8), device=device))
        large(rb.ones((6000, 8), device=device))
    held = device.memory().in_use
    del large
    assert small(rb.ones((8, 8), device=device))[0].item() == 8 * math.comb(11, 4)
    assert device.memory().in_use < held - 6000 * 6000 * 4


@pytest.mark.parametrize("shared", ["by torch", "to torch"])
def test_a_captured_tensor_keeps_its_values_when_torch_writes_to_it(shared):
    theirs = torch.ones(COUNT, device="cuda")
    ours = rb.from_dlpack(theirs) if shared == "by torch" else rb.ones(COUNT, device="cuda")
    function = rb.compile(lambda x: x + ours)
    first = function(rb.ones(1, device="cuda"))
    (theirs if shared == "by torch" else torch.from_dlpack(ours)).fill_(9)
    torch.cuda.synchronize()
    assert [first[-1].item(), function(rb.ones(1, device="cuda"))[-1].item(), ours[-1].item()] == [2, 2, 9]
