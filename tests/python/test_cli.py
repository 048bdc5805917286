"""Usage, exit statuses, and the commands other than `run`."""

import json
from pathlib import Path

import numpy as np
import pytest

from onnx_models import identity, model, node, port, random, reference, residual_classifier, write_case


@pytest.fixture
def classifier(save):
    return save("classifier.onnx", residual_classifier())


@pytest.fixture
def masked(save):
    inputs = [port("x", ["batch", "length"]), port("mask", ["batch", "length"], bool)]
    return save("masked.onnx", model([node("Where", "mask x zero")], inputs, weights={"zero": np.float32(0)}))


def test_help_lists_the_commands_and_their_flags(rabbet):
    overview = rabbet.succeeds("--help")
    for command, flag in {"run": "--labels", "bench": "--shape", "explain": "--target", "check": "--rtol"}.items():
        assert command in overview
        assert flag in rabbet.succeeds(command, "--help")
    assert (rabbet().returncode, rabbet().stderr) == (2, overview)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("walk", "walk"),
        ("run", "MODEL is required"),
        ("run m.onnx --fast", "--fast"),
        ("run m.onnx --top 0", "--top: must be at least 1"),
        ("run m.onnx --device gpu", "'gpu' is not auto, cpu, cuda, cuda:N or all"),
        ("run m.onnx --precision fp16", "'fp16' is not one of f32|tf32|f16|bf16"),
        ("bench m.onnx --shape 1x3x", "'1x3x' is not a list of sizes"),
        ("bench m.onnx --shape x=-1x3", "'-1x3' is not a list of sizes"),
        ("bench m.onnx --workspace-limit -5", "must not be negative"),
        ("check", "DIR is required"),
    ],
)
def test_bad_usage_has_status_2(rabbet, line, message):
    assert message in rabbet.refuses(*line.split(), status=2)


@pytest.mark.parametrize("command", ["run", "bench", "explain"])
def test_a_missing_model(rabbet, command):
    assert rabbet.refuses(command, "absent.onnx") == "rabbet: absent.onnx: cannot open: No such file or directory\n"


@pytest.mark.parametrize("command", ["run", "bench", "explain", "check"])
def test_cuda_without_a_gpu(rabbet, classifier, command):
    assert "cuda" in rabbet.refuses(command, classifier, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}).lower()


def test_output_that_cannot_be_written_is_a_failure(rabbet):
    with Path("/dev/full").open("w") as full:
        assert rabbet("devices", stdout=full).returncode == 1


def test_devices(rabbet):
    first_words = [line.split()[0] for line in rabbet.succeeds("devices").splitlines() if line]
    assert {"cpu", "reference"} <= set(first_words)
    assert any(word.startswith(rabbet.device) for word in first_words)


def test_bench_reports_what_it_measured(rabbet, classifier):
    result = json.loads(rabbet.succeeds("bench", "--shape", "4x3x16x16", classifier, "--json"))
    assert result["device"].startswith(rabbet.device)
    assert result["inputs"] == {"x": {"dtype": "f32", "shape": [4, 3, 16, 16]}}
    assert 0 < result["min_ms"] <= result["median_ms"] <= result["max_ms"]
    assert result["latency_ms"] > 0 and result["build_s"] > 0
    assert result["peak_device_bytes"] > result["activation_bytes"] > 0


def test_bench_takes_free_sizes_from_a_file(rabbet, masked, save):
    printed = rabbet.succeeds("bench", masked, save("x.npy", random(2, 5)))
    assert "x f32[2,5]" in printed and "mask bool[2,5]" in printed and "median" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "input 'x' is f32[batch,length]: give its sizes with --shape x="),
        ("--shape 2x3x4", "input 'x' expects f32[batch,length], but got [2,3,4]"),
        ("--shape ids=2x3", "there is no input 'ids'"),
        ("--shape 2x3 --shape 2x3 --shape 2x3", "too many shapes"),
        ("--shape 2x3 --shape mask=2x4", "node 'y' (Where)"),
    ],
)
def test_shapes_that_do_not_fit(rabbet, masked, flags, message):
    assert message in rabbet.refuses("explain", masked, *flags.split())


def test_explain_names_the_nodes_of_each_step(rabbet, classifier):
    plan = json.loads(rabbet.succeeds("explain", classifier, "--json"))
    assert not plan["predicted"] and plan["device"].startswith(rabbet.device)
    assert {"stem", "pool", "block", "head"} <= {label for step in plan["steps"] for label in step["labels"]}
    text = rabbet.succeeds("explain", classifier)
    assert all(step["winner"]["provider"] in text for step in plan["steps"])


def test_explain_predicts_for_a_gpu_that_is_absent(rabbet, classifier):
    if "no CUDA back end" in rabbet.succeeds("devices"):
        pytest.skip("built without CUDA")
    line = ["explain", classifier, "--target", "sm_90", "--shape", "32x3x16x16", "--precision", "f16", "--json"]
    plan = json.loads(rabbet.succeeds(*line, env={"CUDA_VISIBLE_DEVICES": ""}))
    assert plan["predicted"] and plan["device"] == "sm_90"
    assert plan["steps"][-1]["outputs"] == [{"dtype": "f32", "shape": [32, 10]}]


def test_providers_can_be_chosen(rabbet, classifier):
    plan = json.loads(rabbet.succeeds("explain", "--providers", "reference", classifier, "--device", "cpu", "--json"))
    assert {step["winner"]["provider"] for step in plan["steps"]} == {"reference"}


def test_progress_shows_on_a_terminal_and_is_erased(rabbet, classifier, tmp_path):
    cache = {"RABBET_CACHE_DIR": str(tmp_path)}
    plan, shown = rabbet.on_a_terminal("explain", classifier, "--tune", "quick", "--json", env=cache)
    if all(step["decision"] != "tuned" for step in json.loads(plan)["steps"]):
        pytest.skip("this build has nothing to choose between")
    assert b"tuning [" in shown and shown.endswith(b"\r\033[K")


def test_check_reports_every_folder(rabbet, tmp_path):
    proto, x, other = residual_classifier(), random(2, 3, 16, 16), random(1, 3, 16, 16)
    good = write_case(tmp_path / "good", proto, [x], reference(proto, x))
    write_case(good, proto, [other], reference(proto, other), data_set=1)
    bad = write_case(tmp_path / "bad", proto, [x], reference(proto, x))
    write_case(bad, proto, [other], [reference(proto, other)[0] + np.eye(10, dtype=np.float32)[7]], data_set=1)

    assert rabbet.succeeds("check", good).startswith(f"PASS {good}")
    done = rabbet("check", bad, tmp_path / "absent", good)
    assert done.returncode == 1
    lines = done.stdout.splitlines()
    assert lines[0].startswith(f"FAIL {bad}: test_data_set_1: output 'y': 1 of 10 values differ; value 7 is")
    assert "cannot open the folder" in lines[1] and lines[2].startswith("PASS") and lines[3].startswith("1 of 3 passed")
    rabbet.succeeds("check", bad, "--atol", 1.1)
    assert "add --against" in rabbet("check", good / "model.onnx").stdout


def test_check_sees_every_kind_of_difference(rabbet, tmp_path):
    special = np.float32([np.nan, np.inf, -np.inf, 1])
    pairs = {
        "same": (special, special),
        "nan": (np.float32([np.nan]), np.float32([1])),
        "lost_nan": (np.float32([1]), np.float32([np.nan])),
        "infinity": (np.float32([1e38]), np.float32([np.inf])),
        "integer": (np.array([1 << 60]), np.array([(1 << 60) + 1])),
        "shape": (special, special[None]),
        "type": (special, special.astype(np.float64)),
    }
    folders = [write_case(tmp_path / name, identity(None, x.dtype), [x], [y]) for name, (x, y) in pairs.items()]
    assert [name for name, verdict in rabbet.verdicts(folders).items() if verdict.startswith("PASS")] == ["same"]


@pytest.mark.parametrize(
    ("typed", "advice"),
    [("bnech", "bench"), ("benchmark", "bench"), ("Run", "run"), ("device", "devices"), ("model.onnx", "--help")],
)
def test_a_mistyped_command_gets_the_nearest(rabbet, typed, advice):
    message = rabbet.refuses(typed, "model.onnx", status=2)
    assert f"there is no command '{typed}'" in message and f"`rabbet {advice}`" in message
