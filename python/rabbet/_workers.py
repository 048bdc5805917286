"""Several devices at once."""

import collections
import concurrent.futures
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from . import _core
from ._arrays import ArrayLike, class_of
from ._core import Device
from ._functions import Function, Resolved
from ._trees import is_array

Result = TypeVar("Result")

SIGNAL_INTERVAL = 0.05  # seconds of waiting between two looks for Ctrl-C
BATCHES_PER_WORKER = 3


def resolved(function: Function, arguments: tuple[Any, ...], named: dict[str, Any]) -> Resolved:
    if not isinstance(function, Function):
        raise TypeError(f"a DeviceGroup runs what `load` or `compile` returns, but got a {class_of(function)}")
    return function._resolve(arguments, named)


class Threads:
    """They finish their work when closed, when collected, or before the interpreter ends."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._finalizer = weakref.finalize(self, close)

    def close(self) -> None:
        """Finishes what was submitted."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Worker(Threads):
    """A thread with its own stream on one device. It takes work from any thread, and does it in order."""

    def __init__(self, device: Device | str, cpu_threads: int = 0) -> None:
        self.device = Device(device)
        self._worker = _core.Worker(self.device, cpu_threads)
        super().__init__(self._worker.close)

    def submit(self, work: Callable[[Device], Result]) -> concurrent.futures.Future[Result]:
        """Calls `work(device)`. The future is done when the device has finished too."""
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def task(device: Device) -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                result = work(device)
                device.synchronize()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        self._worker.post(task)
        return future


class Batch:
    """A call that a DeviceGroup is working on."""

    def __init__(self, function: Function, variant: Function, batch: _core.Batch) -> None:
        self._function = function  # keeps a method's instance alive
        self._variant = variant
        self._batch = batch

    def done(self) -> bool:
        return self._batch.wait(0)

    def result(self, timeout: float | None = None) -> Any:
        start = time.monotonic()
        while not self._batch.wait(SIGNAL_INTERVAL if timeout is None else min(timeout, SIGNAL_INTERVAL)):
            if timeout is not None and time.monotonic() - start >= timeout:
                raise TimeoutError(f"the batch took more than {timeout} s")
        return self._variant._packed(self._batch.results())


class DeviceGroup(Threads):
    """One worker for each device, which may repeat. Arguments may be anywhere, and results are on the CPU."""

    def __init__(self, devices: Iterable[Device | str]) -> None:
        if isinstance(devices, str | Device):
            raise TypeError(f"devices must be a list, such as [{devices!r}]")
        self.devices = tuple(Device(device) for device in devices)
        self._group = _core.DeviceGroup(self.devices)
        super().__init__(self._group.close)

    def run(self, function: Function, /, *arguments: Any, **named: Any) -> Any:
        """Splits every array along axis 0 among the workers, if that is proven to leave the results as they are."""
        variant, arrays = resolved(function, arguments, named)
        return variant._packed(self._group.run(variant._compiled, arrays))

    def submit(self, function: Function, /, *arguments: Any, **named: Any) -> Batch:
        """Gives a whole batch to the least busy worker. Do not write to the arguments until it is done."""
        variant, arrays = resolved(function, arguments, named)
        return Batch(function, variant, self._group.submit(variant._compiled, arrays))

    def stream(self, function: Function, batches: Iterable[ArrayLike | tuple[ArrayLike, ...]]) -> Iterator[Any]:
        """The results in the order of the batches, of which it reads a few ahead. A tuple holds several arguments."""
        pending: collections.deque[Batch] = collections.deque()
        for batch in batches:
            # Copies, since a reader may fill the same array again.
            given = batch if isinstance(batch, tuple) else (batch,)
            pending.append(self.submit(function, *[_core.tensor(x) if is_array(x) else x for x in given]))
            while pending and (len(pending) > BATCHES_PER_WORKER * len(self.devices) or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
