"""IOBinding: a session's inputs and outputs, in memory that the caller chooses."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .. import _core
from .._arrays import NumPyArray
from .._core import Device, Error, Tensor
from .._functions import Binding, Model
from .options import RunOptions
from .streams import ordered, synchronize
from .values import ElementType, InvalidArgument, OrtValue, checked, describe, device_of, dtype_of

if TYPE_CHECKING:
    from .session import InferenceSession


class IOBinding:
    """For one thread at a time. Memory that is bound by its address must last until the run is done."""

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | Device] = {}  # a buffer, or where to make one
        self._results: dict[str, OrtValue] = {}
        self._recorder = Recorder()

    def bind_cpu_input(self, name: str, arr_on_cpu: NumPyArray) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_ortvalue_input(name, _at(buffer_ptr, shape, element_type, device_of(device_type, device_id)))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """As in onnxruntime, a value on the session's device is read by each run, and any other is copied now."""
        self._session._check_inputs([name])
        tensor, device = checked(ortvalue)._tensor, self._session._model.device
        if tensor.device != device:
            with ordered([tensor.device, device], self._session._user_stream):
                ortvalue = OrtValue(tensor.to(device))
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no address, each run makes a new value on that device."""
        device = device_of(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, device)
        elif element_type is None or shape is None:
            raise InvalidArgument(f"the buffer of output {name!r} needs an element_type and a shape")
        else:
            self._bind_output(name, _at(buffer_ptr, shape, element_type, device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, checked(ortvalue))

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._recorder.forget()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()
        self._recorder.forget()

    def synchronize_inputs(self) -> None:
        """Waits for all work on the session's device."""
        synchronize(self._session._model.device)

    def synchronize_outputs(self) -> None:
        """The same."""
        synchronize(self._session._model.device)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if missing := [name for name in self._outputs if name not in self._results]:
            raise Error(f"output {missing[0]!r} has no value yet: call run_with_iobinding")
        return [self._results[name] for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[NumPyArray]:
        return [np.array(value) for value in self.get_outputs()]

    def _bind_output(self, name: str, place: OrtValue | Device) -> None:
        self._session._positions([name])
        self._outputs[name] = place
        if isinstance(place, OrtValue):
            self._results[name] = place
        else:
            self._results.pop(name, None)

    def _run(self, options: RunOptions | None) -> None:
        if not self._outputs:
            raise InvalidArgument("no output is bound")
        session = self._session
        feed = {name: value._tensor for name, value in self._inputs.items()}
        buffers = {name: place for name, place in self._outputs.items() if isinstance(place, OrtValue)}
        devices = [place._tensor.device if isinstance(place, OrtValue) else place for place in self._outputs.values()]
        with session._running(feed, options, devices):
            if recorded := self._recorder.binding_for(session._model, self._inputs, buffers):
                recorded()
                return
            results = dict(zip(self._outputs, session._compute(feed, list(self._outputs)), strict=True))
            for name, buffer in buffers.items():
                _check_fits(name, results[name], buffer._tensor)
            for name, place in self._outputs.items():
                if isinstance(place, OrtValue):
                    place._tensor[...] = results[name]
                else:
                    self._results[name] = OrtValue(_core.contiguous(results[name]).to(place))


class Recorder:
    """A plan that writes straight to the caller's buffers is built for their exact shapes, and tuned.

    That pays only in a loop. So it is made once two runs in a row have the same buffers, and never after the shapes
    have changed.
    """

    def __init__(self) -> None:
        self._shapes: list[tuple[int, ...]] | None = None
        self._varies = False
        self.forget()

    def forget(self) -> None:
        self._buffers: Hashable = None
        self._repeats = 0
        self._binding: Binding | None = None

    def binding_for(self, model: Model, inputs: dict[str, OrtValue], outputs: dict[str, OrtValue]) -> Binding | None:
        if self._varies or (len(inputs), len(outputs)) != (len(model.inputs), len(model.outputs)):
            self.forget()
            return None
        values = [inputs[port.name] for port in model.inputs] + [outputs[port.name] for port in model.outputs]
        tensors = [value._tensor for value in values]
        shapes = [tensor.shape for tensor in tensors]
        self._varies, self._shapes = self._shapes not in (None, shapes), shapes
        buffers = (model, *((value._address, value._tensor.dtype, value._tensor.device) for value in values))
        if self._varies or buffers != self._buffers:
            self.forget()
            self._buffers = buffers
            return None
        self._repeats += 1
        if self._repeats == 1:
            # It is refused for buffers that overlap or lie elsewhere, and for a model that runs in segments.
            with contextlib.suppress(Error):
                self._binding = model.bind(tensors[: len(inputs)], tensors[len(inputs) :])
        return self._binding


def _at(address: int, shape: Sequence[int], element_type: ElementType, device: Device) -> OrtValue:
    return OrtValue(_core.wrap_address(address, shape, dtype_of(element_type), device))


def _check_fits(name: str, result: Tensor, buffer: Tensor) -> None:
    if (result.dtype, result.shape) != (buffer.dtype, buffer.shape):
        raise InvalidArgument(f"output {name!r} is {describe(result)}, but its buffer is {describe(buffer)}")
