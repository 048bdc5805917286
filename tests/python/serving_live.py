"""Tests of real servers, which test_serving_ray.py runs in the network that it sets up."""

import contextlib
import http.client
import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families

import decoder_models
from onnx_models import TOLERANCES, model, node, port, random, reference, relative_error, residual_classifier
from test_ray_cluster import BOOTSTRAP_CONFIG, QUIET, ROOT

ENVIRONMENT = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT / "build/python"), "OMP_NUM_THREADS": "1"}
REPLICA = "ray::.*Replica"
ENVIRONMENT["RABBET_PYTHON"] = sys.executable
CLASSIFIER = residual_classifier()

assert not Path("/proc/net/route").read_text().splitlines()[1:], "this network leads out: run test_serving_ray.py"


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.1)


def processes(title=""):
    """All in this namespace whose command line starts with this pattern."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if (line := path.read_text()) and re.match(title, line):
                found.add(int(path.parent.name))
    return found


def ticks(pid):
    """The CPU time that it has used."""
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


class Server(subprocess.Popen):
    def __init__(self, folder, proto, *words, **environment):
        onnx.save(proto, folder / "model.onnx")
        self.scratch = tempfile.TemporaryDirectory()  # short, for Unix sockets
        self.earlier = processes()
        environment = ENVIRONMENT | {"HOME": str(folder), "TMPDIR": self.scratch.name} | environment
        line = [ROOT / "build/rabbet", "serve", "model.onnx", "--port", "0", *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        super().__init__(line, cwd=folder, env=environment, start_new_session=True, **pipes)

    def __exit__(self, *details):
        self.terminate()
        super().__exit__(*details)
        self.scratch.cleanup()

    def wait_until_ready(self):
        self.announcement = self.stdout.readline()
        assert self.announcement, self.stderr.read()
        self.address = re.search(r"http://(127.0.0.1:\d+)", self.announcement)[1]

    def request(self, path, body=None):
        connection = http.client.HTTPConnection(self.address, timeout=120)
        path = path if path.startswith("/") else f"/v2/models/model/{path}"
        connection.request(
            "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body
        )
        return connection.getresponse()

    def metric(self, name):
        families = text_string_to_metric_families(self.request("/metrics").read().decode())
        return sum(each.value for family in families for each in family.samples if each.name == f"rabbet_{name}")

    def classify(self, seed, binary=True, **options):
        x = random(1 + seed % 3, 3, 16, 16, seed=seed)
        inputs = [triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x, binary_data=binary)]
        outputs = [triton.InferRequestedOutput("y", binary_data=binary)]
        with triton.InferenceServerClient(self.address, network_timeout=120) as client:
            result = client.infer("model", inputs, outputs=outputs, request_id=str(seed), **options)
        assert result.get_response()["id"] == str(seed)
        assert relative_error(result.as_numpy("y"), reference(CLASSIFIER, x)[0]) < TOLERANCES["f32"]

    def ends_cleanly(self, status):
        """Its standard error."""
        assert self.wait(60) == status
        assert processes() == self.earlier and not list(Path(self.scratch.name).iterdir())
        return self.stderr.read()


class TestTwoReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        words = ["--replicas", "2", "--device", "cpu", "--max-body-bytes", "1M"]
        with Server(tmp_path_factory.mktemp("two"), CLASSIFIER, *words) as server:
            server.wait_until_ready()
            yield server

    def test_tritonclient(self, server):
        assert server.announcement.endswith("with 2 replicas on the CPU\n")
        with triton.InferenceServerClient(server.address) as client:
            assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("model", "1")
            assert not client.is_model_ready("other")
            assert client.get_server_metadata()["name"] == "rabbet"
            assert client.get_model_metadata("model")["outputs"] == [
                {"name": "y", "datatype": "FP32", "shape": [-1, 10]}
            ]
            wrong = triton.InferInput("x", [2], "FP32").set_data_from_numpy(random(2))
            with pytest.raises(triton.InferenceServerException, match=r"\[400\] input 'x' expects shape"):
                client.infer("model", [wrong])
        for binary in (True, False):
            for packing in (None, "gzip", "deflate"):
                server.classify(
                    1, binary, request_compression_algorithm=packing, response_compression_algorithm=packing
                )

    def test_every_port_is_on_loopback(self, server):
        table = subprocess.check_output(["ss", "--listening", "--tcp", "--udp", "-Hnp"], text=True)
        assert server.address in table and all(f"pid={pid}," in table for pid in processes(REPLICA))
        for line in table.splitlines():
            host = line.split()[4].rpartition(":")[0].strip("[]").removeprefix("::ffff:")
            assert host != "*" and ipaddress.ip_address(host).is_loopback, line

    def test_a_client_that_sends_too_much_reads_why(self, server):
        for body in (bytes(8 << 20), iter([bytes(1 << 20)] * 8)):
            response = server.request("infer", body)
            assert response.status == 413 and "past the limit" in json.load(response)["error"]
        server.classify(0)

    def test_no_request_is_lost_with_a_replica(self, server):
        before, replicas = server.metric("requests_total"), processes(REPLICA)
        os.kill(victim := min(replicas), signal.SIGSTOP)  # so that requests are on their way to it
        with ThreadPoolExecutor(16) as clients:
            answers = clients.map(server.classify, range(200))
            time.sleep(2)
            os.kill(victim, signal.SIGKILL)
            list(answers)
        assert server.metric("requests_total") - before == 200
        until(lambda: len(processes(REPLICA) - replicas) == 1 and server.metric("replicas") == 2)

    def test_ctrl_c_leaves_nothing(self, server):
        os.killpg(server.pid, signal.SIGINT)
        said = server.ends_cleanly(-signal.SIGINT)
        assert all(line.startswith("rabbet: warning: a replica failed") for line in said.splitlines()), said


def test_a_request_outlives_the_replica_that_computes_it(tmp_path):
    nodes = [node("Expand", "one x", "a"), node("MatMul", "a a", "b"), node("ReduceMax", "b", keepdims=0)]
    proto = model(nodes, [port("x", [2], "int64")], weights={"one": np.float32([[1]])})
    body = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [2], "data": [3000, 3000]}]}
    with Server(tmp_path, proto, "--tune", "off", "--device", "cpu") as server, ThreadPoolExecutor() as client:
        server.wait_until_ready()
        (replica,) = processes(REPLICA)
        before, answer = ticks(replica), client.submit(server.request, "infer", body)
        until(lambda: ticks(replica) > before + 15)
        os.kill(replica, signal.SIGKILL)
        until(lambda: server.request("/v2/health/ready").status == 503)
        assert json.load(answer.result())["outputs"][0]["data"] == [3000]
        assert server.metric("retries_total") == 1
        until(lambda: server.request("/v2/health/ready").status == 200)


def test_a_replica_that_cannot_start_again_is_reported(tmp_path):
    with Server(tmp_path, CLASSIFIER, "--tune", "off", "--device", "cpu") as server:
        server.wait_until_ready()
        onnx.save(model([node("Relu", "x")], [port("x", ["n"])]), tmp_path / "model.onnx")
        server.classify(0)
        os.kill(*processes(REPLICA), signal.SIGKILL)
        assert re.match("rabbet: warning: a new replica cannot start: .*not the file", server.stderr.readline())
        for _ in range(20):  # while Serve tries again
            assert server.request("/v2/health/live").status == 503
            assert "no replica can start" in json.load(server.request("infer", {}))["error"]
            time.sleep(0.5)
        onnx.save(CLASSIFIER, tmp_path / "model.onnx")
        until(lambda: server.request("/v2/health/ready").status == 200)
        assert server.request("/v2/health/live").status == 200
        server.classify(0)
        server.terminate()
        assert server.ends_cleanly(-signal.SIGTERM) == ""


def test_tokens_stream_until_the_client_leaves(tmp_path):
    def busy(pid):
        before = ticks(pid)
        time.sleep(1)
        return ticks(pid) - before

    with Server(tmp_path, decoder_models.optimum(100_000), "--tune", "off", "--device", "cpu") as server:
        server.wait_until_ready()
        ids = decoder_models.prompt(5)
        expected = decoder_models.onnxruntimes_loop(tmp_path / "model.onnx").greedy(ids, 8)
        body = {"input_ids": ids[0].tolist(), "parameters": {"max_new_tokens": 8}}
        assert json.load(server.request("generate", body))["output_ids"] == expected
        assert server.request("generate_stream", {"input_ids": [9999]}).status == 400

        (replica,) = processes(REPLICA)
        endless = body | {"parameters": {"max_new_tokens": 99_000}}
        with server.request("generate_stream", endless) as stream:
            lines = [stream.readline() for _ in range(16)][::2]
            assert [json.loads(line.removeprefix(b"data: "))["output_ids"][0] for line in lines] == expected
            working = busy(replica)
        until(lambda: server.metric("pending_requests") == 0 and busy(replica) < working / 4, 20)

        with server.request("generate_stream", endless) as stream:
            stream.readline()
            os.kill(replica, signal.SIGKILL)
            assert "replica" in json.loads(stream.read().split(b"data: ")[-1])["error"]
        assert json.load(server.request("generate", body))["output_ids"] == expected
        os.killpg(server.pid, signal.SIGTERM)  # as systemd does, which ends Ray first
        server.ends_cleanly(-signal.SIGTERM)


@pytest.mark.parametrize("title", ["", "ray::ServeController"], ids=["ray", "serve"])
def test_sigterm_during_the_start_leaves_nothing(tmp_path, title):
    with Server(tmp_path, CLASSIFIER) as server:
        until(lambda: len(processes(title) - server.earlier - {server.pid}) >= (1 if title else 2))
        server.terminate()
        assert server.ends_cleanly(-signal.SIGTERM) == ""


def test_a_model_that_fails_in_its_replica_gets_one_line(tmp_path):
    proto = model([node("MatMul", "x w")], [port("x", ["n", "k"])], weights={"w": random(4, 4)})
    with Server(tmp_path, proto, "--shape", "1x5") as server:
        said = server.ends_cleanly(1)
    assert said.startswith("rabbet: ") and said.count("\n") == 1 and "MatMul" in said


NODES = """import sys
from ray.cluster_utils import Cluster
cluster, node = Cluster(), {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}
cluster.add_node(**node, include_dashboard=False, no_monitor=True)
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()"""


def test_replicas_spread_over_a_cluster_and_leave_it(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text(BOOTSTRAP_CONFIG)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        settings = QUIET | {"RAY_TMPDIR": logs, "RAY_AUTH_MODE": "token"}
        options = {"env": ENVIRONMENT | settings | {"HOME": str(tmp_path)}, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", NODES], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
        ) as nodes:
            words = ["--address", nodes.stdout.readline().strip(), "--tune", "off", "--port", "8123", "--replicas"]
            with Server(tmp_path, CLASSIFIER, *words, "3", **settings) as server:
                assert server.wait(120) == 1 and "has 2 free for 3" in server.stderr.read()
            for ending in (signal.SIGKILL, signal.SIGTERM):  # the second server clears away what the first leaves
                with Server(tmp_path, CLASSIFIER, *words, "2", **settings) as server:
                    server.wait_until_ready()
                    assert len(processes(REPLICA)) == 2
                    for seed in range(8):
                        server.classify(seed)
                    server.send_signal(ending)
                    assert server.wait(60) == -ending and server.stderr.read() == ""
            until(lambda: not processes(REPLICA), 30)
