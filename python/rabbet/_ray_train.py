"""Runs a Job on Ray Train. Ray is imported late, since a private one needs its settings first."""

import os
import pickle
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from ._collectives import Communicator
from ._core import Device, Error
from ._launcher import Job, Run
from ._serving import cluster
from .ray import assigned_device

STORE_BYTES = 1 << 28  # Ray's object store, which carries the loop and its result
PRIVATE = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # or what a loop writes to a relative path would go with Ray's folder
    "RAY_DEDUP_LOGS_SKIP_REGEX": "Failed to query Ray Train Controller",  # said each second, without a dashboard
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # there is no other node to move to
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # which would show each line twice
}


def interface_to_others() -> str:
    import psutil
    import ray.train

    context = ray.train.get_context()
    if context.get_local_world_size() == context.get_world_size():
        return "lo"
    own = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            return str(name)
    raise Error(f"train: no network interface has this node's address, {own}")


def work(job: Job, scratch: Path) -> bytes | None:
    """One rank's part in one attempt."""
    import ray.train.collective

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    meeting = ray.train.collective.broadcast_from_rank_zero(tempfile.mkdtemp(dir=scratch) if rank == 0 else None)
    ranks = Communicator(rank, size, meeting, assigned_device(), timeout=job.timeout, interface=interface_to_others())
    result = pickle.loads(job.loop)(Run(ranks, job.folder / "checkpoint.safetensors"))
    ranks.device.synchronize()  # a fault that nobody has waited for fails the attempt too
    return ray.cloudpickle.dumps(result) if rank == 0 else None


def sharing_gpus() -> Any:
    """Each worker sees its neighbours' GPUs, so that NCCL can use the links between them."""
    from ray.train.backend import Backend, BackendConfig

    class Sharing(Backend):
        share_cuda_visible_devices = True

    class Config(BackendConfig):
        backend_cls = Sharing

    return Config()


def fit(job: Job, workers: int, uses_gpus: bool, environment: dict[str, str]) -> bytes:
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    scratch = job.folder / f".ray-{secrets.token_hex(8)}"  # Ray Train's own records, and the meetings
    scratch.mkdir()
    try:
        trainer = DataParallelTrainer(
            lambda: work(job, scratch),
            backend_config=sharing_gpus(),
            scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=uses_gpus),
            run_config=ray.train.RunConfig(
                name=scratch.name,
                storage_path=str(job.folder),
                failure_config=ray.train.FailureConfig(max_failures=job.restarts),
                worker_runtime_env={"env_vars": environment},
            ),
        )
        return bytes(trainer.fit().return_value)
    except ray.train.TrainingFailedError as error:
        raise Error(f"train: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def fit_on_cluster(job: Job) -> bytes:
    """With `workers` given, it waits for resources that the cluster may yet gain."""
    import ray

    gpus = 0 if job.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    if job.device == "cuda" and not gpus and not job.workers:
        raise Error("train: the cluster has no GPU")
    return fit(job, job.workers or gpus or 1, job.device == "cuda" or gpus > 0, {})


def fit_privately(job: Job) -> bytes:
    gpus = [] if job.device == "cpu" else [device for device in Device.all() if device.kind == "cuda"]
    if (gpus or job.device == "cuda") and (wanted := job.workers or 1) > len(gpus):
        raise Error(f"train: each worker takes a GPU, but this machine has {len(gpus)} for {wanted}")
    os.environ.update(PRIVATE)
    with cluster.private(gpus, job.workers, STORE_BYTES, shows_output=True) as layout:
        return fit(job, layout.replicas, bool(gpus), layout.environment)


def main() -> None:
    """The child of `fit_in_a_child`. It puts the result, or an error's text, in the place of the job."""

    def stop_with_parent() -> None:
        os.read(0, 1)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))  # Ray has handlers of its own for SIGINT and SIGTERM
    threading.Thread(target=stop_with_parent, daemon=True).start()
    file = Path(sys.argv[1])
    outcome: bytes | str
    try:
        outcome = fit_privately(pickle.loads(file.read_bytes()))
    except Error as error:
        outcome = str(error)
    file.write_bytes(pickle.dumps(outcome))
