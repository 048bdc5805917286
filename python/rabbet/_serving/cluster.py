"""The Ray that the replicas run on: a private one that stays off the network, or the user's cluster."""

import contextlib
import ctypes
import logging
import math
import os
import secrets
import site
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._core import Device, Error

PR_SET_CHILD_SUBREAPER = 36
CONNECT_S = 5
RESOURCE_REPORT_S = 2  # until nodes have said what is free again
LONGEST_FOLDER = 40  # Ray adds 67 characters for its Unix sockets, whose paths may have 107

# Ray reads these when it is imported. docs/ray.md gives the reasons.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # which prints a stack at SIGTERM
}
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through Ray's ports
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_worker_niceness": "0",  # by default a replica gives way to every other program
}


@dataclass
class Layout:
    replicas: int
    gpus: int
    is_private: bool
    environment: dict[str, str] = field(default_factory=dict)  # for the replicas

    @property
    def sharers(self) -> int:
        """The replicas on one GPU, or on the CPU."""
        return math.ceil(self.replicas / max(self.gpus, 1))


def start_ray(address: str, shows_output: bool = False, **options: object) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=shows_output, **options)
    except Exception as error:  # of many kinds, and often many lines
        raise Error(f"Ray: {' '.join(str(error).split())}") from None


@contextlib.contextmanager
def joined(address: str, application: str, device: str, replicas: int | None) -> Iterator[Layout]:
    os.environ.update(QUIET)
    if address != "auto":  # Ray would try a wrong one for minutes
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_S).close()
        except (OSError, UnicodeError) as error:
            raise Error(f"cannot reach a Ray cluster at {address}: {error}") from None
    import ray.serve

    try:
        start_ray(address)
        logging.getLogger("ray.serve").disabled = True
        if application in ray.serve.status().applications:  # of a server that was killed
            ray.serve.delete(application)
            time.sleep(RESOURCE_REPORT_S)
        free = ray.available_resources()
        gpus = 0 if device == "cpu" else int(free.get("GPU", 0))
        if not gpus and (device == "cuda" or (device != "cpu" and "GPU" in ray.cluster_resources())):
            raise Error("the cluster has no free GPU")
        count = replicas or gpus or 1
        if count > (cpus := int(free.get("CPU", 0))):
            raise Error(f"each replica takes a CPU, but the cluster has {cpus} free for {count}")
        yield Layout(count, gpus, is_private=False)
    finally:
        ray.shutdown()


@contextlib.contextmanager
def private(gpus: list[Device], replicas: int | None, store_bytes: int, shows_output: bool = False) -> Iterator[Layout]:
    layout = Layout(replicas or len(gpus) or 1, len(gpus), is_private=True, environment={"HOME": str(Path.home())})
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu.index] if visible else str(gpu.index) for gpu in gpus]
    os.environ.setdefault("OMP_NUM_THREADS", str(max(Device("cpu").properties.processors // layout.replicas, 1)))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # which follows HOME
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) + 16 <= LONGEST_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="rabbet-", dir=parent) as folder:
        # Without this file in its home, Ray asks three clouds' metadata servers where it runs.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(QUIET | PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32), CUDA_VISIBLE_DEVICES=",".join(names))
        os.environ.update(HOME=folder, RAY_TMPDIR=folder, TMPDIR=folder)
        import ray

        with no_process_left():
            try:
                start_ray(
                    "local",
                    shows_output,
                    num_cpus=layout.replicas,
                    num_gpus=layout.gpus,
                    resources={"TPU": 0},  # or Ray may ask a metadata server about one
                    object_store_memory=store_bytes,
                    include_dashboard=False,
                    _temp_dir=folder,
                )
                yield layout
            finally:
                ray.shutdown()


@contextlib.contextmanager
def no_process_left() -> Iterator[None]:
    """Ray's workers outlive its shutdown for a while. This process adopts them, so that it can end them and wait."""
    import psutil  # Ray brings it

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    earlier = set(psutil.Process().children())  # such as a shell's `tee`
    try:
        yield
    finally:
        while children := set(psutil.Process().children()) - earlier:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            psutil.wait_procs(children)
