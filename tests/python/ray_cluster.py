"""Starts two Ray nodes, and runs the jobs of test_ray_cluster.py on them, in the network that it sets up."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
from ray.cluster_utils import Cluster

from rabbet.ray import Predictor

ROOT = Path(__file__).parents[2]


class Witness(Predictor):
    """Notes who scored each row. The first actor to reach its third batch is killed with that batch in its hands."""

    def __init__(self, folder):
        super().__init__(folder / "model.onnx", inputs={"x": "pixels"}, outputs={"y": "logits"}, batch_size=16)
        self.folder = folder
        self.batches = 0
        self.node = ray.get_runtime_context().get_node_id()
        # Otherwise the first to start could do all the work.
        (folder / f"ready-{self.node}").touch()
        while len(list(folder.glob("ready-*"))) < 2:
            time.sleep(0.1)

    def __call__(self, batch):
        scored = super().__call__(batch)
        self.batches += 1
        if self.batches == 3:
            self.die_if_first(batch["id"].tolist())
        time.sleep(0.05)
        notes = {
            "node": self.node,
            "pid": os.getpid(),
            "device": str(self.device),
            "threads": self.device.properties.processors,
        }
        return scored | {name: np.full(len(batch["id"]), value) for name, value in notes.items()}

    def die_if_first(self, rows):
        try:
            with (self.folder / "victim.json").open("x") as file:
                json.dump({"pid": os.getpid(), "rows": rows}, file)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)


def score(folder):
    pixels = np.load(folder / "pixels.npy")
    rows = ray.data.range(len(pixels), override_num_blocks=12)
    rows = rows.map_batches(lambda batch: batch | {"pixels": pixels[batch["id"]]}, batch_size=None)
    rows.map_batches(
        Witness,
        fn_constructor_args=[folder],
        batch_size=16,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
        resources={"seat": 1},
    ).write_parquet(str(folder / "scores"))


def run_example(folder, address):
    example = [sys.executable, ROOT / "examples/score_with_ray.py", ROOT / "examples/classifier/model.onnx"]
    arguments = [folder / "files", folder / "example", "--batch-size", "4"]
    subprocess.run([*example, *arguments], env=os.environ | {"RAY_ADDRESS": address}, check=True)


def main(folder):
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        sys.exit("this network has a route beyond loopback; run test_ray_cluster.py instead")
    # With a count of TPUs given, Ray does not look for them, which can lead it to a metadata server.
    node = {"node_ip_address": "127.0.0.1", "num_cpus": 2, "num_gpus": 0, "resources": {"seat": 1, "TPU": 0}}
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as logs:  # short, for Unix sockets
        os.environ["RAY_TMPDIR"] = logs
        cluster = Cluster()
        try:
            cluster.add_node(**node, include_dashboard=False, no_monitor=True)
            cluster.add_node(**node)
            dashboard = ray.init(address=cluster.address).dashboard_url
            facts = {"nodes": [node["NodeID"] for node in ray.nodes()], "dashboard": dashboard}
            (folder / "cluster.json").write_text(json.dumps(facts))
            score(folder)
            ray.shutdown()
            run_example(folder, cluster.address)
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
