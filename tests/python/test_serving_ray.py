"""Runs the tests of serving_live.py, which start real servers, and checks every address that any of them contacts.

They run under strace, in namespaces of their own: the network has only loopback, and no process outlives the test.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from test_ray_cluster import STRACE, assert_only_loopback, isolated

pytestmark = pytest.mark.slow


def test_real_servers_work_and_contact_only_loopback(tmp_path):
    for module in ("ray.serve", "tritonclient.http"):
        pytest.importorskip(module)
    if missing := [tool for tool in ("unshare", "ip", "ss", "strace") if not shutil.which(tool)]:
        pytest.skip(f"needs {missing}")
    if (trial := subprocess.run(isolated("true"), capture_output=True, text=True)).returncode:
        pytest.skip(f"no network namespace: {trial.stderr}")

    live = [
        sys.executable,
        "-m",
        "pytest",
        Path(__file__).with_name("serving_live.py"),
        "--basetemp",
        tmp_path / "live",
    ]
    done = subprocess.run(
        isolated(*STRACE.split(), tmp_path / "trace", *live), capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr

    assert_only_loopback((tmp_path / "trace").read_text())
