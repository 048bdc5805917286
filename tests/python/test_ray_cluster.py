"""A real Ray cluster of two nodes scores a data set, and loses an actor on the way.

It runs once, under strace, in namespaces of its own: the network has only loopback, and no process outlives the test.
"""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_models import TOLERANCES, random, reference, relative_error, residual_classifier

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/classifier"
PIXELS = random(500, 3, 16, 16)
ARRAY = random(3, 56, 56)

# What keeps Ray from calling out. docs/ray.md gives the reason for each.
QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
BOOTSTRAP_CONFIG = "provider: {type: local}\n"

UNSHARE = "unshare --map-root-user --net --uts --mount --pid --fork --kill-child --mount-proc"
# With no name server listed and no daemon's socket in /run, a look-up goes to port 53 of loopback, where it is seen.
SET_UP = """ip link set lo up && hostname localhost &&
mount --bind /dev/null /etc/resolv.conf && mount -t tmpfs none /run && exec "$@"
"""
STRACE = "strace -f --seccomp-bpf -q -e trace=connect,sendto,sendmsg,sendmmsg -e signal=SIGKILL -o"


def isolated(*command):
    return [*UNSHARE.split(), "sh", "-c", SET_UP, "sh", *command]


def assert_only_loopback(trace):
    """Of what STRACE wrote."""
    peers = re.findall(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    assert len(peers) == trace.count("sa_family=AF_INET") > 10
    addresses = {ipaddress.ip_address(host.removeprefix("::ffff:")) for _, host in peers}
    assert [address for address in addresses if not address.is_loopback] == []
    assert "53" not in {port for port, _ in peers}, "a name was looked up"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("ray")
    if missing := [tool for tool in ("unshare", "ip", "strace") if not shutil.which(tool)]:
        pytest.skip(f"needs {missing}")
    if (trial := subprocess.run(isolated("true"), capture_output=True, text=True)).returncode:
        pytest.skip(f"no network namespace: {trial.stderr}")

    folder = tmp_path_factory.mktemp("cluster")
    onnx.save(residual_classifier(), folder / "model.onnx")
    np.save(folder / "pixels.npy", PIXELS)
    shutil.copytree(EXAMPLE / "images", folder / "files")
    np.save(folder / "files/array.npy", ARRAY)
    (folder / "ray_bootstrap_config.yaml").write_text(BOOTSTRAP_CONFIG)

    environment = QUIET | {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(ROOT / "build/python"),
    }
    script = [sys.executable, Path(__file__).with_name("ray_cluster.py"), folder]
    with (folder / "log").open("w") as log:
        command = isolated(*STRACE.split(), folder / "trace", *script)
        done = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=900)
    assert done.returncode == 0, (folder / "log").read_text()[-6000:]
    return folder


def read_columns(path):
    import pyarrow.parquet
    import ray.data  # noqa: F401  It registers the type of tensor columns.

    return {name: np.array(values) for name, values in pyarrow.parquet.read_table(path).to_pydict().items()}


@pytest.fixture(scope="module")
def scores(folder):
    return read_columns(folder / "scores")


def test_every_row_comes_once_and_right(scores):
    assert sorted(scores["id"]) == list(range(len(PIXELS)))
    np.testing.assert_array_equal(scores["pixels"], PIXELS[scores["id"]])
    (expected,) = reference(residual_classifier(), PIXELS[scores["id"]])
    assert max(map(relative_error, scores["logits"], expected)) < TOLERANCES["f32"]


def test_both_nodes_score_on_their_share_of_the_cpu(folder, scores):
    nodes = json.loads((folder / "cluster.json").read_text())["nodes"]
    assert len(nodes) == 2 and set(scores["node"]) == set(nodes)
    assert set(zip(scores["device"], scores["threads"], strict=True)) == {("cpu", 1)}


def test_an_actor_was_killed_and_another_process_scored_its_rows(folder, scores):
    victim = json.loads((folder / "victim.json").read_text())
    assert re.search(rf"^{victim['pid']} +\+\+\+ killed by SIGKILL", (folder / "trace").read_text(), re.MULTILINE)
    heirs = scores["pid"][np.isin(scores["id"], victim["rows"])]
    assert len(heirs) == len(victim["rows"]) > 0 and victim["pid"] not in heirs


def test_ray_contacts_only_loopback(folder):
    assert not json.loads((folder / "cluster.json").read_text())["dashboard"]
    assert_only_loopback((folder / "trace").read_text())


def test_the_example_scores_images_and_arrays(folder):
    columns = read_columns(folder / "example")
    assert list(columns) == ["path", "logits"]
    labels = (EXAMPLE / "labels.txt").read_text().split()
    assert len(columns["path"]) == len(labels) + 1
    logits = {Path(path).stem: row for path, row in zip(columns["path"], columns["logits"], strict=True)}
    assert [labels[logits[label].argmax()] for label in labels] == labels
    (expected,) = reference(onnx.load(EXAMPLE / "model.onnx"), ARRAY[None])
    assert relative_error(logits["array"], expected[0]) < TOLERANCES["f32"]
