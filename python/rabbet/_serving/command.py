"""`rabbet serve`. The C++ program hands all its arguments to `main`."""

import argparse
import contextlib
import logging
import signal
import socket
import time
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import NoReturn

from .._core import Device, Error
from .._quantization.command import ENDING_SIGNALS, complain, printable
from . import cluster
from .app import LARGEST_BODIES_HELD, App, Capacity
from .engine import Recipe
from .flags import LIMITS, OPTIONS, UsageError, parse, shapes_for
from .protocol import Protocol

NEEDED = ("ray", "uvicorn", "fastapi", "grpc", "ml_dtypes")
SMALLEST_STORE = 128 << 20


class Signals:
    """The first one unwinds the stack, and later ones cannot cut the cleaning short."""

    def __init__(self) -> None:
        self.received: int = signal.SIGTERM  # while Ray starts, its own handler takes that one
        self._numbers = [n for n in ENDING_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]  # as under nohup

    def catch(self) -> None:
        for number in self._numbers:
            signal.signal(number, self._stop)

    def _stop(self, number: int, frame: FrameType | None) -> NoReturn:
        for other in self._numbers:
            signal.signal(other, signal.SIG_IGN)
        self.received = number
        raise KeyboardInterrupt  # Ray's waits pass on no other exception


def main(argv: list[str]) -> int:
    try:
        flags = parse(argv)
    except UsageError as error:
        complain(error)
        return 2
    warnings.simplefilter("ignore", FutureWarning)  # Ray's, which are for programmers
    warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
    logging.basicConfig(format="rabbet: %(message)s")
    signals = Signals()
    try:
        signals.catch()
        with listening(flags.host, flags.port) as listener:
            serve(flags, listener, signals)
    except (Error, OSError) as error:
        complain(error)
        return 1
    except (KeyboardInterrupt, SystemExit):
        signal.signal(signals.received, signal.SIG_DFL)
        signal.raise_signal(signals.received)
        return 128 + signals.received  # as process 1 of a container, which the signal does not end


def listening(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.socket(family, kind, protocol, socket.create_server(address[:2], family=family).detach())
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Error(f"cannot listen on {host}, port {port}: {cause}") from None


def prepare(flags: argparse.Namespace) -> tuple[Recipe, Protocol, list[Device]]:
    """Reads the model once here, so that a bad one is refused before Ray starts."""
    options, limits = ({k: v for k in names if (v := getattr(flags, k)) is not None} for names in (OPTIONS, LIMITS))
    path = Path(flags.model).absolute()
    recipe = Recipe(
        str(path), flags.max_batch, flags.max_body_bytes, options, limits, shapes_are_guessed=not flags.shape
    )
    model = recipe.load(None)
    recipe.note_files(model)
    recipe.shapes = shapes_for(model.inputs, flags.shape, flags.max_body_bytes)
    if not flags.shape and (built := model._graph.engine) and built.shapes:
        recipe.shapes = dict(zip((port.name for port in model.inputs), built.shapes[0], strict=False))
    gpus = [] if flags.address else local_gpus(flags.device)  # while an engine file is open, its GPU needs no compiler
    return recipe, Protocol(flags.name or path.stem, model, flags.max_body_bytes), gpus


def local_gpus(device: str) -> list[Device]:
    if device == "cpu":
        return []
    first = Device("auto" if device == "all" else device)  # which says why a GPU is not usable
    return [first] if ":" in device else [each for each in Device.all() if each.kind == "cuda"]


def serve(flags: argparse.Namespace, listener: socket.socket, signals: Signals) -> NoReturn:
    recipe, protocol, gpus = prepare(flags)
    host, port = listener.getsockname()[:2]
    application = f"rabbet-{socket.gethostname()}-{host}-{port}"  # which no other live server has
    if flags.address:
        ray = cluster.joined(flags.address, application, flags.device, flags.replicas)
    else:
        store_bytes = max(2 * LARGEST_BODIES_HELD * flags.max_body_bytes, SMALLEST_STORE)
        ray = cluster.private(gpus, flags.replicas, store_bytes)
    if missing := [module for module in NEEDED if not find_spec(module)]:
        raise Error(f"serve needs the module {missing[0]}: install the extra rabbet[serve]")
    with ray as layout, contextlib.ExitStack() as stack:
        signals.catch()
        from .connections import answering
        from .replicas import Replicas  # only now, since Ray reads its settings when it is imported

        replicas = Replicas(application)
        capacity = Capacity(layout.replicas, flags.max_batch, flags.max_queue, flags.max_generations, flags.timeout)
        app = App(protocol, replicas, capacity)
        finish = stack.enter_context(contextlib.ExitStack())
        finish.enter_context(answering(app, listener))
        for warning in stack.enter_context(replicas.deployed(recipe, layout, flags.memory_limit)):
            complain(f"warning: {warning}")
        stack.callback(finish.close)  # requests end before their replicas do
        app.metrics.replicas, app.has_started = layout.replicas, True
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        place = f"{counted(layout.replicas, 'replica')} on {counted(layout.gpus, 'GPU') if layout.gpus else 'the CPU'}"
        print(printable(f"Serving '{protocol.name}' at {url}, with {place}"), flush=True)
        said = None
        while True:
            time.sleep(1)
            app.metrics.replicas, cause = replicas.state()
            app.is_down = cause is not None and app.metrics.replicas == 0
            if cause not in (None, said):
                complain(f"warning: a new replica cannot start: {cause}")
            said = cause


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count > 1 else ''}"
