"""Data-parallel training, with a process for each rank. Only `_ray_train` imports Ray Train."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _core, optim
from ._arrays import PathLike, class_of
from ._collectives import Communicator
from ._core import Error


@dataclass(frozen=True)
class Run:
    """What each worker's loop gets. Every rank must call `restore` and `save` at the same places."""

    ranks: Communicator
    checkpoint: Path

    def restore(self, tree: Any) -> bool:
        """Loads the last checkpoint into the tree, in place. False if there is none."""
        # The first rank decides, or one that sees the folder late would quietly start from nothing.
        exists = self.ranks.broadcast(_core.tensor(self.checkpoint.exists(), device=self.ranks.device)).item()
        if exists:
            optim.load(self.checkpoint, tree)
        return bool(exists)

    def save(self, tree: Any) -> None:
        """Replaces the checkpoint with the first rank's tree."""
        self.ranks.barrier()  # which fails if a step did, on any rank
        if self.ranks.rank == 0:
            optim.save(self.checkpoint, tree)
        self.ranks.barrier()


@dataclass(frozen=True)
class Job:
    loop: bytes  # pickled, as its result is, so that only the workers and the caller need its modules and devices
    folder: Path
    workers: int | None
    device: str
    restarts: int
    timeout: float


def train(
    loop: Callable[[Run], Any],
    folder: PathLike,
    *,
    workers: int | None = None,
    device: str = "auto",
    restarts: int = 3,
    timeout: float = 300,
) -> Any:
    """Runs `loop` in a process for each GPU, or in `workers` of them, and returns the first rank's result.

    If a worker fails or is lost, all start again, up to `restarts` times. `folder` holds the checkpoint. After
    `ray.init`, the workers run on that cluster, whose machines must share the folder. Otherwise they run on a
    private Ray that listens on loopback only.
    """
    if not callable(loop):
        raise TypeError(f"train needs a function, but got a {class_of(loop)}")
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"train: device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    for name, count, least in ("workers", 1 if workers is None else workers, 1), ("restarts", restarts, 0):
        if not isinstance(count, int) or count < least:
            raise ValueError(f"train: {name} must be an integer of at least {least}, not {count!r}")
    Communicator(device="cpu", timeout=timeout)  # refuses a bad timeout now, and not in each attempt
    import ray

    job = Job(ray.cloudpickle.dumps(loop), Path(os.fspath(folder)).absolute(), workers, device, restarts, timeout)
    job.folder.mkdir(parents=True, exist_ok=True)
    if ray.is_initialized():
        from ._ray_train import fit_on_cluster

        return pickle.loads(fit_on_cluster(job))
    return pickle.loads(fit_in_a_child(job))


def fit_in_a_child(job: Job) -> bytes:
    """Ray reads the settings that keep it private when it is imported, and they would change this whole process."""
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    with tempfile.TemporaryDirectory(prefix="rabbet-") as folder:
        file = Path(folder, "job")
        file.write_bytes(pickle.dumps(job))
        command = [sys.executable, "-P", "-c", "from rabbet._ray_train import main; main()", str(file)]
        # The child stops when its input closes, however this process ends. So it needs no Ctrl-C of its own.
        environment = os.environ | {"PYTHONPATH": paths}
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True) as child:
            child.wait()
        if child.returncode != 0:
            raise Error(f"train: the process that runs Ray ended with status {child.returncode}")
        outcome: bytes | str = pickle.loads(file.read_bytes())
    if isinstance(outcome, str):
        raise Error(outcome)
    return outcome
