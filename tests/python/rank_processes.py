"""Runs a function of a test module in a process for each rank, and holds the network that the tests train."""

import importlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import rabbet as rb

RATE = 0.1
ROWS = 12


def run_ranks(job, size, folder, *, device="cpu", timeout=60, victim=None, **environment):
    """What `job(ranks)` returns on each rank but the victim, which is not waited for."""
    paths = os.pathsep.join(str(path) for path in (Path(rb.__file__).parents[1], Path(__file__).parent))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, __file__, job.__module__, job.__name__, str(size), folder, device, str(timeout)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, str(rank)], env=environment, **pipes) for rank in range(size)]
    try:
        survivors = [rank for rank in range(size) if rank != victim]
        for rank in survivors:
            output, _ = processes[rank].communicate(timeout=120)
            assert processes[rank].returncode == 0, output
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in survivors]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def error_of(work):
    try:
        work()
    except rb.Error as error:
        return str(error)
    return "no error"


def weights(seed):
    random = np.random.default_rng(seed)
    shapes = {"w1": (6, 16), "b1": (16,), "w2": (16, 3)}
    return {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


def batch(step, rank=0, size=1):
    random = np.random.default_rng(1000 + step)
    return [random.normal(size=(ROWS, width)).astype(np.float32)[rank::size] for width in (6, 3)]


def loss_of(params, x, y):
    return rb.mean(rb.square(rb.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] - y))


def trained_by_numpy(steps, momentum=0.0):
    """One rank with the whole batch, in f64."""
    params = {name: value.astype(np.float64) for name, value in weights(0).items()}
    velocity = dict.fromkeys(params, 0)
    losses = []
    for step in range(steps):
        x, y = batch(step)
        hidden = np.tanh(x @ params["w1"] + params["b1"])
        miss = hidden @ params["w2"] - y
        losses.append(np.mean(miss**2))
        outer = 2 * miss / miss.size
        inner = outer @ params["w2"].T * (1 - hidden**2)
        for name, gradient in {"w1": x.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ outer}.items():
            velocity[name] = momentum * velocity[name] + gradient
            params[name] -= RATE * velocity[name]
    return params, losses


def train(ranks):
    """40 steps. Each rank starts from weights of its own, and takes its share of each batch."""
    params = ranks.broadcast(rb.map_arrays(lambda x: rb.tensor(x, device=ranks.device), weights(ranks.rank)))

    @rb.compile(device=ranks.device, tune="off", precision="f32")
    def step(params, x, y):
        loss, grads = ranks.all_reduce(rb.value_and_grad(loss_of)(params, x, y), "mean")
        for name in params:
            params[name] -= RATE * grads[name]
        return rb.sqrt(loss)  # a collective that writes a result itself stays outside the CUDA graph

    batches = ([rb.tensor(part, device=ranks.device) for part in batch(i, ranks.rank, ranks.size)] for i in range(40))
    roots = [step(params, x, y) for x, y in batches]
    return rb.map_arrays(lambda x: x.numpy(), params), [root.item() ** 2 for root in roots]


def check_training(results):
    expected, losses = trained_by_numpy(40)
    for params, found in results:
        np.testing.assert_allclose(found, losses, rtol=1e-5)
        for name, value in params.items():
            np.testing.assert_allclose(value, expected[name], atol=1e-5)
            np.testing.assert_array_equal(value, results[0][0][name])


def chain_of_sums(ranks):
    """Long enough for a CUDA graph."""
    total = ranks.all_reduce
    return rb.compile(lambda x: total(total(x + 1) * 3) * 2, device=ranks.device, tune="off")


def errors_after(ranks, blow):
    """The last rank gets a signal after 5 compiled steps. The others' next error, and the one after it."""
    step = chain_of_sums(ranks)
    x = rb.ones((300_000,), device=ranks.device)
    for _ in range(5):
        step(x).numpy()
    if ranks.rank == ranks.size - 1:
        os.kill(os.getpid(), blow)
    return [error_of(lambda: [step(x).numpy() for _ in range(5)]), error_of(lambda: step(x).numpy())]


def lose_a_rank(ranks):
    return errors_after(ranks, signal.SIGKILL)


def stall_a_rank(ranks):
    return errors_after(ranks, signal.SIGSTOP)


def differ_in_shape(ranks):
    """Rank 0 replays its plan, while rank 1 has made another."""
    step = rb.compile(lambda x: ranks.all_reduce(x), device=ranks.device, tune="off")
    step(rb.ones((2, 3), device=ranks.device)).numpy()
    return error_of(lambda: step(rb.ones((3, 2) if ranks.rank else (2, 3), device=ranks.device)).numpy())


if __name__ == "__main__":
    module, name, size, folder, device, timeout, rank = sys.argv[1:]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in a C++ program
    job = getattr(importlib.import_module(module), name)
    result = job(rb.Communicator(int(rank), int(size), folder, device, timeout=float(timeout)))
    Path(folder, f"result-{rank}").write_bytes(pickle.dumps(result))
