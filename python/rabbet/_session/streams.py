"""The order between a session's work and the caller's, whose bare addresses say nothing of their streams."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator

from .. import _core
from .._arrays import stream_of_torch
from .._core import Device, Stream


@functools.cache  # torch's streams last, and dropping a wrapped one would wait for it
def _wrapped(handle: int, device: Device) -> Stream:
    return Stream.wrap(handle, device)


@contextlib.contextmanager
def ordered(devices: Iterable[Device], user: Stream | None = None, *, wait: bool = True) -> Iterator[None]:
    """The work inside follows what is queued on `user` and on torch's current streams.

    At the end the host waits for it, or else those streams do. It never runs on them: the arena would then remember a
    stream that the caller may destroy.
    """
    own = {device: Stream.current(device) for device in devices if device.kind != "cpu"}
    theirs = [] if user is None else [user]
    theirs += [_wrapped(handle, device) for device in own if (handle := stream_of_torch(device.index)) is not None]
    for stream in theirs:
        own[stream.device].wait(stream.record())
    try:
        yield
    finally:  # after an error too, the caller may free what queued work still reads
        if wait:
            for stream in own.values():
                stream.synchronize()
        else:
            for stream in theirs:
                stream.wait(own[stream.device].record())


class Gate:
    """Keeps a wait for a whole GPU apart from runs: it would break the capture of a CUDA graph on another thread."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._changed = threading.Condition()
        self._runs = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._entrance, self._changed:
            self._runs += 1
        try:
            yield
        finally:
            with self._changed:
                self._runs -= 1
                self._changed.notify()

    def wait_for_all_streams(self, device: Device) -> None:
        with self._entrance, self._changed:
            self._changed.wait_for(lambda: self._runs == 0)
            _core.wait_for_all_streams(device.index)


_gates: dict[int, Gate] = {}


def running_on(device: Device) -> contextlib.AbstractContextManager[None]:
    """Encloses what may build a plan."""
    return contextlib.nullcontext() if device.kind == "cpu" else _gate(device).running()


def synchronize(device: Device) -> None:
    """Waits for the work of every library, as onnxruntime does."""
    if device.kind != "cpu":
        _gate(device).wait_for_all_streams(device)
        device.synchronize()  # for the errors of kernels


def _gate(device: Device) -> Gate:
    return _gates.get(device.index) or _gates.setdefault(device.index, Gate())
