"""The second half of `rabbet quantize`. The C++ program has parsed the flags, and calls `main`."""

import dataclasses
import json
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from .._core import Error, Graph, ReadLimits
from . import quantize
from .request import Item

ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class Stopped(BaseException):
    """Unwinds the stack, so that the scratch folder goes."""


def stop(number: int, frame: FrameType | None) -> NoReturn:
    for other in ENDING_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    raise Stopped(number)


def printable(text: str) -> str:
    """Names come from files, so their control characters are spelled out and cannot act on the terminal."""
    plain = os.fsencode(text).decode(errors="backslashreplace")
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", lambda found: f"\\x{ord(found[0]):02x}", plain)


def complain(message: object) -> None:
    print(f"rabbet: {printable(str(message))}", file=sys.stderr)


def data_of(words: Sequence[str], inputs: Sequence[str], optional: Sequence[str]) -> list[Item]:
    """As in `rabbet run`, named files go to their inputs, and the others fill the rest in order."""
    named: dict[str, str] = {}
    unnamed: list[str] = []
    for word in words:
        name = next((name for name in (*inputs, *optional) if word.startswith(f"{name}=")), None)
        if name is None:
            wrong, _, path = word.partition("=")
            if path and not Path(word).exists() and Path(path).exists():
                raise Error(f"there is no input '{wrong}': the model takes {', '.join(inputs)}")
            unnamed.append(word)
        elif len(inputs) == 1 and name in inputs:
            unnamed.append(word.removeprefix(f"{name}="))
        elif name in named:
            raise Error(f"input '{name}' is given twice: put its files in a folder")
        else:
            named[name] = word.removeprefix(f"{name}=")
    if len(inputs) == 1 and unnamed:
        return [named | {inputs[0]: word} if named else word for word in unnamed]
    if not named and all(word.lower().endswith(".npz") or holds_archives(Path(word)) for word in unnamed):
        return list(unnamed)
    free = [name for name in inputs if name not in named]
    if len(unnamed) > len(free):
        raise Error(f"too many files: the model takes {', '.join(inputs)}")
    return [named | dict(zip(free, unnamed, strict=False))]


def holds_archives(folder: Path) -> bool:
    return any(folder.rglob("*.npz"))


def with_nulls(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: with_nulls(entry) for key, entry in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def main(keywords: str, style: str, model: str, out: str, *words: str) -> int:
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
    options = json.loads(keywords)
    try:
        options["limits"] = ReadLimits(**options["limits"])
        data = data_of(words, *input_names(model, options["limits"]))
        report = quantize(model, data, out=out, progress=True, **options)
        print(json.dumps(with_nulls(dataclasses.asdict(report))) if style == "json" else printable(str(report)))
    except (Error, ModuleNotFoundError, OSError, TypeError, ValueError) as error:
        complain(error)
        return 1
    except MemoryError:
        complain("out of host memory")
        return 1
    except Stopped as stopped:
        signal.signal(stopped.args[0], signal.SIG_DFL)
        signal.raise_signal(stopped.args[0])
    return 0


def input_names(model: str, limits: ReadLimits) -> tuple[list[str], list[str]]:
    graph = Graph.load(model, limits)
    return [port.name for port in graph.inputs], [port.name for port in graph.optional_inputs]
