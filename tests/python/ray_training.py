"""The runs of test_ray_train.py, in the network that it sets up."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import rabbet as rb
from rabbet.ray import train
from rank_processes import RATE, batch, error_of, loss_of, weights

STEPS = 20


def listeners():
    """The address of every socket that listens in this network."""
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return sorted({row[1].partition(":")[0] for row in rows if row[3] == "0A"})


def loop(run, blow=None):
    """The last rank gets the signal once, three steps after a checkpoint."""
    ranks = run.ranks
    params = ranks.broadcast(rb.map_arrays(lambda x: rb.tensor(x, device="cpu"), weights(ranks.rank)))
    state = {"params": params, "optimizer": rb.optim.SGD(params, rate=RATE, momentum=0.5), "step": 0}
    run.restore(state)
    start = state["step"]

    @rb.compile(device="cpu", tune="off")
    def step(params, optimizer, x, y):
        optimizer.update(params, ranks.all_reduce(rb.grad(loss_of)(params, x, y), "mean"))

    while state["step"] < STEPS:
        if blow and (start, state["step"], ranks.rank) == (0, 13, ranks.size - 1):
            os.kill(os.getpid(), blow)
        step(params, state["optimizer"], *batch(state["step"], ranks.rank, ranks.size))
        state["step"] += 1
        if state["step"] % 5 == 0:
            run.save(state)
    values = {name: x.numpy().tolist() for name, x in params.items()}
    return {"params": values, "start": start, "listeners": listeners(), "cwd": str(Path.cwd())}


def broken(run):
    if run.ranks.rank == 1:
        raise ValueError("a fault of the user's")
    run.ranks.barrier()


def on_two_nodes(folder):
    import ray
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}
    cluster = Cluster()
    try:
        cluster.add_node(**node, include_dashboard=False, no_monitor=True)
        cluster.add_node(**node)
        ray.init(address=cluster.address)
        return train(lambda run: loop(run, signal.SIGSTOP), folder, workers=2, timeout=10)
    finally:
        ray.shutdown()
        cluster.shutdown()


def main(kind, folder):
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        sys.exit("this network has a route beyond loopback; run test_ray_train.py instead")
    if kind == "private":
        results = {
            "resumed": train(lambda run: loop(run, signal.SIGKILL), folder / "run", workers=2, device="cpu"),
            "error": error_of(lambda: train(broken, folder / "broken", workers=2, device="cpu", restarts=0)),
            "listeners": listeners(),
        }
    else:
        with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as logs:  # short, for Unix sockets
            os.environ["RAY_TMPDIR"] = logs
            results = {"resumed": on_two_nodes(folder / "run")}
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
