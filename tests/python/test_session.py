"""rabbet.InferenceSession beside onnxruntime's: the same script must see the same things."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import rabbet
from onnx_models import TOLERANCES, identity, model, node, port, random, reference, relative_error, residual_classifier

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
HAS_GPU = rabbet.Device("auto").kind == "cuda"
FEED = {"in/ids": np.array([2, 0, 1, 2]), "x": random(4, 3)}


def lookup():
    """Two inputs and three outputs, with a name that no Python keyword could have."""
    nodes = [
        node("Gather", "table in/ids", "rows"),
        node("Add", "rows x", "sum"),
        node("ArgMax", "sum", "best", axis=1, keepdims=0),
        node("ReduceMax", "sum", "top", keepdims=0),
    ]
    inputs = [port("in/ids", ["batch"], np.int64), port("x", [None, 3])]
    outputs = [port("sum", ["batch", 3]), port("best", ["batch"], np.int64), port("top", [])]
    return model(nodes, inputs, outputs, {"table": random(3, 3)}).SerializeToString()


def script(ort, source):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    assert CPU in ort.get_available_providers()
    session = ort.InferenceSession(source, sess_options=options, providers=[CPU])
    ports = [(port.name, port.shape, port.type) for port in session.get_inputs() + session.get_outputs()]
    results = [
        session.run(None, FEED),
        session.run([], FEED),
        session.run(["top", "sum"], FEED),
        session.run(output_names=["best"], input_feed={"x": [[1, 2, 3]], "in/ids": [1]}),
        session.run(["sum"], {"x": random(3, 4).T, "in/ids": FEED["in/ids"][::-1]}),
    ]
    return (ports, session.get_providers()), results


@pytest.mark.parametrize("form", ["str", "path", "bytes"])
def test_a_script_switches_by_its_import(save, form):
    path = save("model.onnx", lookup())
    source = {"str": str(path), "path": path, "bytes": lookup()}[form]
    (facts, results), (expected_facts, expected_results) = script(rabbet, source), script(onnxruntime, source)
    assert facts == expected_facts
    for got, expected in zip(results, expected_results, strict=True):
        assert type(got) is list
        for array, expected_array in zip(got, expected, strict=True):
            assert type(array) is np.ndarray
            np.testing.assert_array_equal(array, expected_array, strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_types_and_unknown_ranks_are_spelled_as_onnxruntime_does(dtype):
    source = identity(None, dtype).SerializeToString()
    (got,), (expected,) = (ort.InferenceSession(source, providers=[CPU]).get_inputs() for ort in (rabbet, onnxruntime))
    assert (got.type, got.shape) == (expected.type, expected.shape)


def test_results_are_the_callers_own():
    nodes = [node("Identity", "x", "same"), node("Identity", "w", "weight")]
    proto = model(nodes, [port("x", [3])], [port("same", [3]), port("weight", [3])], {"w": random(3)})
    session, x = rabbet.InferenceSession(proto.SerializeToString()), random(3, seed=1)
    for _ in range(2):
        results = session.run(["same", "weight", "weight"], {"x": x})
        for result, expected in zip(results, [random(3, seed=1), random(3), random(3)], strict=True):
            np.testing.assert_array_equal(result, expected)
            assert result.flags.owndata and result.flags.c_contiguous
            result[:] = 0


def test_precision_and_tune_reach_the_engine():
    proto, x = residual_classifier(), random(2, 3, 16, 16)
    (got,) = rabbet.InferenceSession(proto.SerializeToString(), precision="f16", tune="off").run(None, {"x": x})
    assert 1e-5 < relative_error(got, reference(proto, x)[0]) < TOLERANCES["f16"]
    with pytest.raises(rabbet.Error, match="eagerly"):
        rabbet.InferenceSession(lookup(), tune="eagerly")


@pytest.mark.parametrize(
    ("providers", "options", "reason"),
    [
        ([(CUDA, {"device_id": 99}), CPU], None, f"{CUDA} is not available"),
        ([CUDA], [{"device_id": "99"}], f"{CUDA} is not available"),
        (["TensorrtExecutionProvider", CPU, CUDA], None, "has no TensorrtExecutionProvider"),
    ],
)
def test_a_fall_back_is_never_silent(providers, options, reason):
    with pytest.warns(RuntimeWarning, match=f"(?s){reason}.*runs on cpu") as caught:
        session = rabbet.InferenceSession(lookup(), None, providers, options)
    assert session.get_providers() == [CPU]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_the_first_provider_that_works_is_used_without_a_word():
    available = rabbet.get_available_providers()
    assert available == ([CUDA, CPU] if HAS_GPU else [CPU])
    for providers, expected in ((None, available), (available, available), ([CPU, CUDA], [CPU])):
        assert rabbet.InferenceSession(lookup(), providers=providers).get_providers() == expected


def test_an_option_that_would_do_nothing_says_so():
    options = rabbet.SessionOptions()
    with pytest.raises(AttributeError, match="optimized_model_filepath"):
        options.optimized_model_filepath = "optimized.onnx"
    options.intra_op_num_threads = 999
    with pytest.warns(RuntimeWarning, match="OMP_NUM_THREADS"):
        rabbet.InferenceSession(lookup(), options, [CPU])


@pytest.mark.parametrize(
    ("outputs", "feed", "error", "message"),
    [
        (None, {"x": FEED["x"]}, ValueError, "lacks the inputs .*in/ids"),
        (None, FEED | {"z": FEED["x"]}, ValueError, "no input 'z'"),
        (["rows"], FEED, ValueError, "no output 'rows'; its outputs are .*'sum'"),
        (None, FEED | {"in/ids": np.full(4, 0.5)}, rabbet.Error, "in/ids.*f64"),
        (None, FEED | {"x": random(4, 5)}, rabbet.Error, r"\[4,5\]"),
    ],
)
def test_a_bad_call_names_its_cause(outputs, feed, error, message):
    with pytest.raises(error, match=message):
        rabbet.InferenceSession(lookup()).run(outputs, feed)


def test_bad_bytes_are_an_error():
    with pytest.raises(rabbet.Error):
        rabbet.InferenceSession(lookup()[:40])


def test_arguments_of_the_wrong_kind_are_named():
    with pytest.raises(TypeError, match="write providers="):
        rabbet.InferenceSession(lookup(), [CPU])
    session = rabbet.InferenceSession(lookup(), providers=[CPU])
    with pytest.raises(TypeError, match="output_names must be a list"):
        session.run("sum", FEED)
    with pytest.raises(TypeError, match="the feed must be a dict"):
        session.run(None, list(FEED.values()))


def test_common_lines_of_a_script():
    assert rabbet.get_device() == ("GPU" if HAS_GPU else "CPU")
    rabbet.set_default_logger_severity(3)
    options, theirs = rabbet.SessionOptions(), onnxruntime.SessionOptions()
    for name in "enable_mem_pattern", "enable_mem_reuse", "enable_cpu_mem_arena":
        assert getattr(options, name) == getattr(theirs, name)
        setattr(options, name, False)
    options.execution_mode = rabbet.ExecutionMode.ORT_PARALLEL
    assert options.execution_mode == int(onnxruntime.ExecutionMode.ORT_PARALLEL)
    assert isinstance(rabbet.InferenceSession(lookup(), options, [CPU]).get_inputs()[0], rabbet.NodeArg)


def test_bad_bytes_name_no_file():
    with pytest.raises(rabbet.Error, match="the model's bytes") as raised:
        rabbet.InferenceSession(b"junk")
    assert "rabbet-" not in str(raised.value)


@pytest.mark.parametrize("is_filled", [True, False])
def test_metadata_is_onnxruntimes(is_filled):
    proto = identity()
    if is_filled:
        proto.producer_name, proto.domain, proto.doc_string, proto.model_version = "maker", "org.example", "a copy", 7
        proto.graph.doc_string = "one node"
        onnx.helper.set_model_props(proto, {"character": "a\n字\n", "empty": ""})
    got, expected = (ort.InferenceSession(proto.SerializeToString()).get_modelmeta() for ort in (rabbet, onnxruntime))
    assert vars(got) == {name: getattr(expected, name) for name in dir(expected) if not name.startswith("_")}


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_every_option_reads_as_onnxruntimes_default(kind):
    ours, theirs = getattr(rabbet, kind)(), getattr(onnxruntime, kind)()
    for name in dir(theirs):
        if not name.startswith("_") and not callable(value := getattr(theirs, name)):
            assert getattr(ours, name) == getattr(value, "value", value), name
            setattr(ours, name, getattr(ours, name))


def test_a_config_entry_is_honoured_or_refused():
    options = rabbet.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="no config entry"):
        options.get_session_config_entry("session.disable_prepacking")
    for key in "session.set_denormal_as_zero", "session.unheard_of":
        with pytest.raises(ValueError, match=f"cannot honour .*{key}"):
            options.add_session_config_entry(key, "1")
    with pytest.raises(ValueError, match="cannot honour"):
        rabbet.RunOptions().add_run_config_entry("qnn.htp_perf_mode", "burst")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(rabbet.Error, match="disable_cpu_ep_fallback"):
        rabbet.InferenceSession(lookup(), options, [CPU])
    with pytest.raises(TypeError, match="Rabbet's SessionOptions"):
        rabbet.InferenceSession(lookup(), onnxruntime.SessionOptions())


def test_deterministic_compute_times_no_kernel():
    options, x = rabbet.SessionOptions(), random(2, 3, 16, 16)
    options.use_deterministic_compute = True
    source = residual_classifier().SerializeToString()
    steps = rabbet.InferenceSession(source, options)._model.explain(x).steps
    assert [step.decision for step in steps] == [
        step.decision for step in rabbet.InferenceSession(source, tune="off")._model.explain(x).steps
    ]
    with pytest.raises(ValueError, match="contradicts use_deterministic_compute"):
        rabbet.InferenceSession(source, options, tune="full")


@pytest.mark.parametrize("ort", [rabbet, onnxruntime])
def test_a_free_size_can_be_fixed(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 4)
    session = ort.InferenceSession(lookup(), options, [CPU])
    assert [port.shape for port in session.get_inputs() + session.get_outputs()] == [[4], [None, 3], [4, 3], [4], []]
    assert session.run(["best"], FEED)[0].shape == (4,)
    with pytest.raises(Exception, match="in/ids"):
        session.run(None, {name: value[:2] for name, value in FEED.items()})


@pytest.mark.parametrize("ort", [rabbet, onnxruntime])
def test_terminate_refuses_a_run(ort):
    session, options = ort.InferenceSession(lookup(), providers=[CPU]), ort.RunOptions()
    options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        session.run(None, FEED, options)
    options.terminate = False
    assert len(session.run(None, FEED, options)) == 3


def test_a_run_can_give_its_memory_back():
    session = rabbet.InferenceSession(identity().SerializeToString(), providers=[CPU])
    options, feed, cpu = rabbet.RunOptions(), {"x": np.ones(1 << 22, np.float32)}, rabbet.Device("cpu")
    session.run(None, feed, options)
    held = cpu.memory().reserved
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session.run(None, feed, options)
    assert cpu.memory().reserved <= held - feed["x"].nbytes


def test_run_async_calls_back_with_results_or_an_error():
    session, answers = rabbet.InferenceSession(lookup()), queue.Queue()

    def answer_to(feed):
        session.run_async(["sum"], feed, lambda *answer: answers.put(answer), "mine")
        return answers.get(timeout=60)

    (results, data, error), failure = answer_to(FEED), answer_to(FEED | {"x": random(4, 5)})
    assert (data, error) == ("mine", "")
    np.testing.assert_array_equal(results, onnxruntime.InferenceSession(lookup()).run(["sum"], FEED))
    assert failure[:2] == ([], "mine") and "[4,5]" in failure[2]


def test_providers_can_be_read_and_set(save):
    path = save("model.onnx", lookup())
    ours, theirs = (ort.InferenceSession(path, providers=[CPU]) for ort in (rabbet, onnxruntime))
    for session in ours, theirs:
        session.set_providers([CPU], [{}])
    assert (ours.get_provider_options(), ours._model_path) == (theirs.get_provider_options(), theirs._model_path)
    path.unlink()
    with pytest.raises(rabbet.Error, match=r"model\.onnx"):
        ours.set_providers([CPU])
    np.testing.assert_array_equal(ours.run(["sum"], FEED), theirs.run(["sum"], FEED))


def test_an_engine_file_keeps_its_precision(save, tmp_path):
    proto, x, engine = residual_classifier(), random(2, 3, 16, 16), tmp_path / "model.rabbet"
    rabbet.build(save("model.onnx", proto), x, out=engine, precision="f16", tune="off")
    stored, given = (
        relative_error(rabbet.InferenceSession(engine, **options).run(None, {"x": x})[0], reference(proto, x)[0])
        for options in ({}, {"precision": "f32"})
    )
    assert given < 1e-5 < stored < TOLERANCES["f16"]


@pytest.mark.parametrize("time", [np.float32([2]), np.array(2, np.float32), [2.0]], ids=["axis", "scalar", "list"])
def test_a_scalar_may_come_with_an_axis(time):
    source = model([node("Mul", "x t")], [port("x", ["n"]), port("t", [])]).SerializeToString()
    ours, theirs = (ort.InferenceSession(source, read_config_from_model=0) for ort in (rabbet, onnxruntime))
    feed = {"x": random(3), "t": time}
    (expected,) = theirs.run(None, feed)
    np.testing.assert_array_equal(ours.run(None, feed)[0], expected)
    values = {name: rabbet.OrtValue.ortvalue_from_numpy(np.asarray(x, np.float32)) for name, x in feed.items()}
    np.testing.assert_array_equal(ours.run_with_ort_values(None, values)[0].numpy(), expected)
    with pytest.raises(rabbet.Error, match=r"'t' expects f32\[\], but got f32\[3\]"):
        ours.run(None, feed | {"t": random(3)})
