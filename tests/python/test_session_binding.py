"""IOBinding and OrtValue beside onnxruntime's on the CPU, and the same scripts on a GPU, real or simulated."""

import gc
import threading
import time

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import rabbet
from onnx_models import identity, model, node, port, random
from rabbet._session import streams

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
needs_gpu = pytest.mark.skipif(rabbet.Device("auto").kind != "cuda", reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def two_outputs():
    """`turned` could be a mere view of the input, and `w` is an initializer that a feed may override."""
    nodes = [node("Add", "x w", "sum"), node("Transpose", "x", "turned")]
    outputs = [port("sum", ["rows", 3]), port("turned", [3, "rows"])]
    return model(nodes, [port("x", ["rows", 3]), port("w", [3])], outputs, {"w": random(3)})


def session_on(device, proto=None, ort=rabbet, **options):
    providers = [CPU] if device == "cpu" else [(CUDA, options)]
    return ort.InferenceSession((proto or two_outputs()).SerializeToString(), providers=providers)


def address(value):
    """What bind_input and bind_output take after the name."""
    return value.device_name(), 0, value.element_type(), value.shape(), value.data_ptr()


def arrays_and_new_outputs(ort, device):
    session = session_on(device, ort=ort)
    binding = session.io_binding()
    binding.bind_cpu_input("x", random(3, 4).T)
    binding.bind_output("turned", device)
    binding.bind_output("sum")
    session.run_with_iobinding(binding, ort.RunOptions())
    turned, total = binding.get_outputs()
    assert (turned.device_name(), total.device_name()) == (device, "cpu")
    seen = binding.copy_outputs_to_cpu()
    assert all(array.flags.c_contiguous for array in seen)

    binding.clear_binding_outputs()
    binding.bind_output("sum", device)
    binding.bind_input("x", device, 0, np.float32, [4, 3], turned.data_ptr())  # the same memory, in its order
    binding.bind_ortvalue_input("w", ort.OrtValue.ortvalue_from_numpy(np.ones(3, np.float32)))
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return [*seen, total.numpy(), *binding.copy_outputs_to_cpu()]


def buffers_in_a_loop(ort, device):
    session, seen = session_on(device, ort=ort), []
    binding = ort.IOBinding(session)
    for rows in 2, 2, 5, 2:
        x, total, turned = (
            ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, device)
            for shape in ([rows, 3], [rows, 3], [3, rows])
        )
        binding.bind_input("x", *address(x))
        binding.bind_output("sum", *address(total))
        binding.bind_ortvalue_output("turned", turned)
        for _ in range(3):
            x.update_inplace(random(rows, 3, seed=len(seen)))
            session.run_with_iobinding(binding)
            seen += [total.numpy().copy(), turned.numpy().copy(), *binding.copy_outputs_to_cpu()]
        assert [value.data_ptr() for value in binding.get_outputs()] == [total.data_ptr(), turned.data_ptr()]
    return seen


def buffers_on_the_host(ort, device):
    session, x, total, turned = session_on(device, ort=ort), random(2, 3), random(2, 3, seed=1), random(3, 2)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    for name, array in ("sum", total), ("turned", turned):
        binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    seen = []
    for _ in range(3):
        total[:] = turned[:] = 0
        session.run_with_iobinding(binding)
        seen += [total.copy(), turned.copy()]
    return seen


def a_state_in_place(ort, device):
    session = session_on(device, model([node("Add", "x x")], [port("x", [3])]), ort)
    state = ort.OrtValue.ortvalue_from_numpy(random(3), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(4):
        session.run_with_iobinding(binding)
    return [state.numpy()]


def an_empty_input(ort, device):
    session = session_on(device, ort=ort)
    binding, anywhere = session.io_binding(), random(1)
    binding.bind_input("x", device, 0, np.float32, [0, 3], anywhere.ctypes.data)  # as optimum binds an empty cache
    binding.bind_output("sum", device)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def values_in_a_feed(ort, device):
    session, feed = session_on(device, ort=ort), {"x": ort.OrtValue.ortvalue_from_numpy(random(2, 3), device)}
    values = session.run_with_ort_values(None, feed) + session.run_with_ort_values(["turned"], feed)
    assert [value.device_name() for value in values] == ["cpu"] * 3
    return [value.numpy() for value in values] + session.run(None, feed)


@on_each_device
@pytest.mark.parametrize(
    "script",
    [
        arrays_and_new_outputs,
        buffers_in_a_loop,
        buffers_on_the_host,
        a_state_in_place,
        an_empty_input,
        values_in_a_feed,
    ],
)
def test_a_script_sees_what_onnxruntime_gives(script, device):
    for got, expected in zip(script(rabbet, device), script(onnxruntime, "cpu"), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@on_each_device
@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_a_value_describes_itself_as_onnxruntimes_does(dtype, device):
    facts = "shape data_type element_type tensor_size_in_bytes is_tensor has_value is_sparse_tensor is_tensor_sequence"
    for array in np.arange(6).reshape(2, 3).astype(dtype).T, np.ones((), dtype):
        value = rabbet.OrtValue.ortvalue_from_numpy(array, device)
        theirs = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        for fact in facts.split():
            assert getattr(value, fact)() == getattr(theirs, fact)(), fact
        np.testing.assert_array_equal(value.numpy(), array, strict=True)


@pytest.mark.parametrize("ort", [rabbet, onnxruntime])
def test_a_value_on_the_cpu_shares_its_array(ort):
    array = random(2, 3)
    for value in ort.OrtValue.ortvalue_from_numpy(array), ort.OrtValue.from_dlpack(array):
        assert value.data_ptr() == array.ctypes.data
        value.update_inplace(new := array + 1)
        np.testing.assert_array_equal(array, new)


@pytest.mark.parametrize(("dtype", "number"), [(ml_dtypes.bfloat16, 16), (ml_dtypes.float8_e4m3fn, 17)])
def test_bits_are_read_as_a_type_that_numpy_lacks(dtype, number):
    bits = np.array([1.5, -2, 3], dtype).view(f"u{np.dtype(dtype).itemsize}").copy()
    value, theirs = (ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, number) for ort in (rabbet, onnxruntime))
    assert (value.data_type(), value.data_ptr()) == (theirs.data_type(), theirs.data_ptr())
    del bits, theirs
    gc.collect()
    assert value.numpy().tolist() == [1.5, -2, 3]


@on_each_device
def test_new_outputs_share_memory_with_nothing(device):
    nodes = [node("Identity", "x", "same"), node("Identity", "x", "again"), node("Identity", "w", "weight")]
    proto = model(nodes, [port("x", [3])], [port(name) for name in ("same", "again", "weight")], {"w": random(3)})
    session, x = session_on(device, proto), rabbet.OrtValue.ortvalue_from_numpy(random(3, seed=1), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    for output in session.get_outputs():
        binding.bind_output(output.name, device)
    for _ in range(2):
        session.run_with_iobinding(binding)
        for value, expected in zip(binding.get_outputs(), [random(3, seed=1)] * 2 + [random(3)], strict=True):
            np.testing.assert_array_equal(value.numpy(), expected)
            value.update_inplace(np.zeros(3, np.float32))


@on_each_device
def test_a_loop_over_fixed_buffers_makes_no_tensor(device):
    session = session_on(device, model([node("Relu", "x")], [port("x", [4096])]))
    x, y = (rabbet.OrtValue.ortvalue_from_numpy(random(4096, seed=seed), device) for seed in range(2))
    binding, place, peaks = session.io_binding(), rabbet.Device(device), []
    for _ in range(3):
        binding.bind_input("x", *address(x))
        binding.bind_output("y", *address(y))
        place.reset_peak_memory()
        session.run_with_iobinding(binding)
        peaks.append(place.memory().peak - place.memory().in_use)
    assert peaks[0] >= 4 * 4096 and peaks[2] == 0
    np.testing.assert_array_equal(y.numpy(), np.maximum(random(4096), 0))


@on_each_device
def test_a_model_in_segments_is_bound_too(device):
    session = session_on(device, model([node("NonZero", "x")], [port("x", [3])], [port("y", None, np.int64)]))
    x, y = (rabbet.OrtValue.ortvalue_from_numpy(array, device) for array in (random(3), np.zeros((1, 2), np.int64)))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    for values, expected in ([1, 1, 0], [0, 1]), ([1, 0, 1], [0, 2]), ([0, 1, 1], [1, 2]):
        x.update_inplace(np.array(values, np.float32))
        session.run_with_iobinding(binding)
        assert y.numpy().tolist() == [expected]


@on_each_device
@pytest.mark.parametrize(("shape", "dtype"), [([2, 3], np.float32), ([1, 3, 2], np.float32), ([3, 2], np.float64)])
def test_a_buffer_that_does_not_fit_is_refused_before_any_is_written(shape, dtype, device):
    session = session_on(device)
    binding, total = session.io_binding(), rabbet.OrtValue.ortvalue_from_numpy(np.zeros((2, 3), np.float32), device)
    binding.bind_cpu_input("x", random(2, 3))
    binding.bind_ortvalue_output("sum", total)
    binding.bind_ortvalue_output("turned", rabbet.OrtValue.ortvalue_from_shape_and_type(shape, dtype, device))
    for _ in range(3):
        with pytest.raises(rabbet.Error, match=r"output 'turned' is f32\[3, 2\], but its buffer is"):
            session.run_with_iobinding(binding)
    assert not total.numpy().any()


def test_a_bad_binding_names_its_cause():
    session, value = session_on("cpu"), rabbet.OrtValue.ortvalue_from_numpy(random(2, 3))
    binding = session.io_binding()
    for call, message in [
        (lambda: binding.bind_cpu_input("z", random(3)), "no input 'z'"),
        (lambda: binding.bind_output("z"), "no output 'z'"),
        (lambda: binding.bind_output("sum", "npu"), "'cpu' or 'cuda'"),
        (lambda: binding.bind_output("sum", buffer_ptr=value.data_ptr()), "needs an element_type and a shape"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [2, 3], 0), "null"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [1, 3], value.data_ptr() + 1), "not aligned"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [-1, 3], value.data_ptr()), "-1"),
        (lambda: binding.bind_input("x", "cpu", 0, 8, [2, 3], value.data_ptr()), "element type 8"),
        (lambda: value.update_inplace(random(1, 3)), r"is f32\[2, 3\], but the data is f32\[1, 3\]"),
        (lambda: rabbet.OrtValue.from_dlpack(random(2, 3).T), "row-major"),
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: (binding.bind_output("sum"), binding.get_outputs()), "'sum' has no value yet"),
        (lambda: session.run_with_iobinding(binding), "lacks the inputs .*'x'"),
        (lambda: session_on("cpu").run_with_iobinding(binding), "another session"),
    ]:
        with pytest.raises(rabbet.Error, match=message):
            call()
    with pytest.raises(TypeError, match="OrtValue of Rabbet's"):
        binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(random(2, 3)))


def test_a_wait_for_a_whole_gpu_stays_out_of_runs(monkeypatch):
    gate, events = streams.Gate(), []
    monkeypatch.setattr(rabbet._core, "wait_for_all_streams", lambda index: events.append("wait"))
    waiter = threading.Thread(target=gate.wait_for_all_streams, args=[rabbet.Device("cpu")])
    with gate.running():
        waiter.start()
        time.sleep(0.05)
        events.append("run")
    waiter.join()
    assert events == ["run", "wait"]


@needs_gpu
def test_an_input_from_the_host_is_copied_when_it_is_bound():
    session, x = session_on("cuda", identity([3])), random(3)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    x[:] = 0
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], random(3))


@needs_gpu
def test_a_session_moves_between_providers_with_its_binding():
    session = session_on("cpu", identity([3]))
    binding, y = session.io_binding(), rabbet.OrtValue.ortvalue_from_shape_and_type([3], np.float32, "cuda")
    binding.bind_ortvalue_output("y", y)
    for seed, providers in enumerate([[CPU], [CUDA, CPU], [CPU]]):
        session.set_providers(providers)
        assert session.get_providers() == providers
        binding.bind_ortvalue_input("x", rabbet.OrtValue.ortvalue_from_numpy(random(3, seed=seed), "cuda"))
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y.numpy(), random(3, seed=seed))


@needs_gpu
@pytest.mark.filterwarnings("error")
def test_a_run_keeps_its_place_in_the_callers_stream():
    stream = rabbet.Stream("cuda")
    session = session_on("cuda", identity([3]), user_compute_stream=str(stream.native), arena_extend_strategy="0")
    reported = session.get_provider_options()
    assert reported[CUDA]["user_compute_stream"] == str(stream.native) and reported[CUDA]["device_id"] == "0"
    session.set_providers(list(reported), list(reported.values()))
    assert session.get_provider_options() == reported

    x, y = (rabbet.zeros(3, device="cuda") for _ in range(2))
    rabbet.Device("cuda").synchronize()
    binding, options = session.io_binding(), rabbet.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    binding.bind_input("x", *address(rabbet.OrtValue.from_dlpack(x)))
    binding.bind_output("y", *address(rabbet.OrtValue.from_dlpack(y)))
    for value in 1, 2, 3:
        with stream:
            x[...] = value
        session.run_with_iobinding(binding, options)
        with stream:
            assert y.tolist() == [value] * 3


@needs_gpu
@pytest.mark.parametrize("handle", ["0", "side.native"])
def test_a_run_follows_the_stream_that_torch_names(python, save, handle):
    """With a stream in place of torch's, and in a process of its own, which must end quietly."""
    save("copy.onnx", identity([3]))
    script = f"""
import numpy as np, rabbet
side = rabbet.Stream("cuda")
rabbet._session.streams.stream_of_torch = lambda index: {handle}
session = rabbet.InferenceSession("copy.onnx")
x = rabbet.zeros(3, device="cuda")
rabbet.Device("cuda").synchronize()
binding = session.io_binding()
binding.bind_input("x", "cuda", 0, np.float32, [3], rabbet.OrtValue.from_dlpack(x).data_ptr())
binding.bind_output("y")
with rabbet._session.streams._wrapped({handle}, x.device):
    x[...] = 7
session.run_with_iobinding(binding)
print(binding.copy_outputs_to_cpu()[0].tolist())
"""
    assert python(script) == "[7.0, 7.0, 7.0]\n"
