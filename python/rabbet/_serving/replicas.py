"""The Ray Serve deployment, from inside and from outside."""

import contextlib
import logging
import math
import re
import warnings
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import ray
from ray import serve

from .._core import Device, Error
from ..ray import assigned_device
from .cluster import Layout
from .engine import Engine, Recipe
from .messages import Feed, Outcome, Prompt, ReplicaLost, Tokens

LOGGING = {"log_level": "WARNING", "enable_access_log": False}
UNBOUNDED = 1 << 20  # the queue before the replicas has the bounds
FAILURES = (ray.exceptions.RayError, serve.exceptions.RayServeException)

log = logging.getLogger(__name__)


def keep_to_loopback() -> None:
    """Each Serve replica opens a gRPC port on every interface, and Ray has no setting for that."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


class Replica(Engine):
    def __init__(self, recipe: Recipe, layout: Layout, memory_limit: int | None) -> None:
        if layout.is_private:
            keep_to_loopback()
        with warnings.catch_warnings(record=True) as caught:
            self._device = assigned_device()
            # A request for more then gets an error, where the system would end the replica.
            cpu = Device("cpu")
            cpu.set_memory_limit(cpu.properties.memory_bytes // 2 // (layout.replicas if layout.is_private else 1))
            if memory_limit or layout.gpus:
                self._device.set_memory_limit(memory_limit or self._device.properties.memory_bytes // layout.sharers)
            super().__init__(recipe, self._device)
        self.warnings += [str(warning.message) for warning in caught]

    async def check_health(self) -> None:
        self._device.synchronize()  # raises once a fault has ended CUDA for this process

    async def describe(self) -> list[str]:
        return list(dict.fromkeys(self.warnings))


class Replicas:
    """The backend that reaches the replicas, once they are deployed."""

    def __init__(self, application: str) -> None:
        self._application = application
        self._handle: Any = None

    @contextlib.contextmanager
    def deployed(self, recipe: Recipe, layout: Layout, memory_limit: int | None) -> Iterator[list[str]]:
        """Waits until every replica has warmed up, and gives their warnings."""
        logging.getLogger("ray.serve").disabled = True
        share = math.floor(1e4 / layout.sharers) / 1e4 if layout.gpus else 0  # Ray counts to four places
        deployment = serve.deployment(
            Replica,
            num_replicas=layout.replicas,
            ray_actor_options={"num_cpus": 1, "num_gpus": share, "runtime_env": {"env_vars": layout.environment}},
            max_ongoing_requests=UNBOUNDED,
            max_constructor_retry_count=1,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=2,
            logging_config=LOGGING,
        )
        application = deployment.bind(recipe, layout, memory_limit)
        is_first = serve.status() == serve.schema.ServeStatus()
        serve.start(proxy_location="Disabled", logging_config=LOGGING)
        try:
            try:
                self._handle = serve.run(application, name=self._application, route_prefix=None)
            except RuntimeError as error:
                reports = [each.message for each in self._deployments()]
                raise Error(cause_in("\n".join([str(error), *reports]))) from None
            yield self._handle.describe.remote().result()
        finally:
            if not layout.is_private:  # which goes as a whole
                serve.delete(self._application)
                if is_first and not serve.status().applications:
                    serve.shutdown()

    def state(self) -> tuple[int, str | None]:
        """How many run, and why a new one did not start. Serve goes on trying."""
        try:
            deployments = self._deployments()
        except FAILURES:
            return 0, None  # Serve's controller is starting again
        causes = [cause_in(each.message) for each in deployments if "failed to start" in each.message]
        return sum(each.replica_states.get("RUNNING", 0) for each in deployments), next(iter(causes), None)

    def _deployments(self) -> list[Any]:
        application = serve.status().applications.get(self._application)
        if application is None:
            raise Error(f"the application '{self._application}' is gone from Ray Serve")
        return list(application.deployments.values())

    async def infer(self, feeds: list[Feed], wanted: tuple[int, ...]) -> Outcome:
        with noticing_loss():
            outcome: Outcome = await self._handle.infer.remote(feeds, wanted)
        return outcome

    async def generate(self, prompt: Prompt) -> AsyncGenerator[Tokens, None]:
        steps = self._handle.options(method_name="generate", stream=True).remote(prompt)
        try:
            with noticing_loss():
                async for tokens in steps:
                    yield tokens
        finally:
            steps.cancel()


@contextlib.contextmanager
def noticing_loss() -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        log.warning("warning: a replica failed: %s", cause_in(str(error)))
        raise ReplicaLost(503, "the replica that had the request failed") from None


def cause_in(report: str) -> str:
    """The last exception's message in one of Ray's tracebacks, or else the first line."""
    causes = re.findall(r"^[\w.]*(?:Error|OutOfMemory): (.*)", report, re.MULTILINE)
    return causes[-1] if causes else report.strip().partition("\n")[0]
