"""Training on a real Ray loses a worker and resumes. It runs under strace, in a network that has only loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rabbet as rb
from rabbet.ray import train
from rank_processes import trained_by_numpy
from ray_training import STEPS
from test_ray_cluster import BOOTSTRAP_CONFIG, QUIET, STRACE, isolated

LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}  # as /proc prints them


def results_of(kind, folder, settings):
    pytest.importorskip("ray")
    if missing := [tool for tool in ("unshare", "ip", "strace") if not shutil.which(tool)]:
        pytest.skip(f"needs {missing}")
    if (trial := subprocess.run(isolated("true"), capture_output=True, text=True)).returncode:
        pytest.skip(f"no network namespace: {trial.stderr}")
    paths = f"{Path(rb.__file__).parents[1]}:{Path(__file__).parent}"
    environment = settings | {"HOME": str(folder), "PATH": os.environ["PATH"], "PYTHONPATH": paths}
    script = [sys.executable, Path(__file__).with_name("ray_training.py"), kind, folder]
    with (folder / "log").open("w") as log:
        command = isolated(*STRACE.split(), folder / "trace", *script)
        done = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, timeout=900)
    assert done.returncode == 0, (folder / "log").read_text()[-6000:]
    return json.loads((folder / "results.json").read_text())


def check_resumed(result, folder):
    assert result["start"] == 10
    for name, expected in trained_by_numpy(STEPS, momentum=0.5)[0].items():
        np.testing.assert_allclose(result["params"][name], expected, atol=1e-5)
    assert [path.name for path in (folder / "run").iterdir()] == ["checkpoint.safetensors"]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    return results_of("private", folder, {}), folder


@pytest.mark.slow
def test_after_a_worker_is_killed_all_resume_from_the_checkpoint(private):
    results, folder = private
    check_resumed(results["resumed"], folder)
    assert results["resumed"]["cwd"] == str(folder)
    assert "Failed to query" not in (folder / "log").read_text()


@pytest.mark.slow
def test_a_loop_that_fails_gives_its_error(private):
    assert "ValueError: a fault of the user's" in private[0]["error"]


@pytest.mark.slow
def test_the_private_ray_stays_on_loopback_and_ends(private):
    results, folder = private
    assert results["resumed"]["listeners"] and set(results["resumed"]["listeners"]) <= LOOPBACK
    assert results["listeners"] == []
    trace = (folder / "trace").read_text()
    peers = re.findall(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    assert len(peers) == trace.count("sa_family=AF_INET") > 10
    assert {host.removeprefix("::ffff:") for _, host in peers} <= {"127.0.0.1", "::1"}
    assert "53" not in {port for port, _ in peers}, "a name was looked up"


@pytest.mark.slow
def test_on_two_nodes_all_resume_after_a_worker_stalls(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text(BOOTSTRAP_CONFIG)
    check_resumed(results_of("cluster", tmp_path, QUIET)["resumed"], tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers must be an integer of at least 1"),
        ({"restarts": -1}, "restarts must be an integer of at least 0"),
        ({"device": "cuda:1"}, "device must be"),
        ({"timeout": 0}, "timeout must be above 0"),
    ],
)
def test_bad_options_are_refused_before_ray_starts(tmp_path, options, message):
    with pytest.raises((ValueError, rb.Error), match=message):
        train(print, tmp_path, **options)
