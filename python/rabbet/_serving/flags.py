"""The flags of `rabbet serve`."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

from .._core import Error, Port
from .tensors import declared_shape, fits

OPTIONS = ("precision", "keep_f32", "tune", "providers", "libraries", "workspace_limit")
LIMITS = ("max_tensor_bytes", "max_nodes", "max_nesting", "max_rank", "max_loop_trips")

Shape = tuple[int, ...]


class UsageError(Exception):
    pass


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.removeprefix('argument ')}; see `rabbet serve --help`")


def matched(pattern: str, text: str, expected: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text, re.ASCII)):
        raise argparse.ArgumentTypeError(f"expected {expected}, but got '{text}'")
    return match


def amount(least: int, most: int = 2**62) -> Callable[[str], int]:
    def parse(text: str) -> int:
        match = matched(r"(?i)(\d{1,19})(?:([KMGT])i?)?B?", text, "a whole number, such as 64 or 64M")
        value = int(match[1]) << 10 * " KMGT".index((match[2] or " ").upper())
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most}")
        return value

    return parse


def seconds(text: str) -> float:
    return float(matched(r"(?=.*[1-9])\d{0,9}\.?\d+", text, "a positive number of seconds")[0])


def device(text: str) -> str:
    return matched(r"auto|all|cpu|cuda(:\d+)?", text, "auto, cpu, cuda, cuda:N or all")[0]


def address(text: str) -> str:
    return matched(r"auto|[^/]+:\d{1,5}", text, "HOST:PORT or auto")[0]


def name(text: str) -> str:
    return matched(r"[^/]+", text, "a name with no slash")[0]


def names(text: str) -> list[str]:
    return text.split(",")


def shape(text: str) -> tuple[str | None, Shape]:
    match = matched(r"(?:(.+)=)?(\d{1,18}(?:x\d{1,18})*)", text, "sizes such as 1x3x224x224")
    return match[1], tuple(map(int, match[2].split("x")))


def parse(argv: Sequence[str]) -> argparse.Namespace:
    about = "Serve a model over HTTP, by the Open Inference Protocol"
    parser = Parser("rabbet serve", "%(prog)s [OPTIONS] MODEL", about, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="An ONNX file or an engine file")
    add("--host", default="127.0.0.1", help="Where to listen; 127.0.0.1 by default")
    add("--port", type=amount(0, 65535), default=8000, metavar="N", help="8000 by default; 0 takes a free one")
    add("--name", type=name, help="The model's name in routes; by default the file's, without its ending")
    add(
        "--address",
        type=address,
        metavar="HOST:PORT",
        help="A Ray cluster to run on, or auto; else a private Ray starts",
    )
    add("--replicas", type=amount(1, 4096), metavar="N", help="By default one for each GPU, or one on the CPU")
    add("--shape", type=shape, action="append", default=[], metavar="[NAME=]1x3x224x224", help="To warm up with")

    add = parser.add_argument_group("Limits on requests").add_argument
    add("--max-batch", type=amount(1, 4096), default=32, metavar="N", help="Rows in a shared call; 32")
    add("--max-queue", type=amount(1), default=1024, metavar="N", help="Requests that wait or run; 1024")
    add("--max-generations", type=amount(1), default=8, metavar="N", help="At once on each replica; 8")
    add("--max-body-bytes", type=amount(1024), default=64 << 20, metavar="N", help="Of a request or its outputs; 64M")
    add("--memory-limit", type=amount(1), metavar="N", help="Bytes for each replica; its share of the device")
    add("--timeout", type=seconds, default=120, metavar="S", help="For a body, a result or the next token; 120")

    add = parser.add_argument_group("Engine (an engine file has defaults of its own)").add_argument
    add(
        "--device",
        type=device,
        default="auto",
        metavar="auto|cpu|cuda|cuda:N|all",
        help="auto is every GPU, else the CPU",
    )
    add("--precision", choices=("f32", "tf32", "f16", "bf16"), help="How the f32 parts of the model run")
    add("--keep-f32", type=names, action="extend", metavar="NODE[,NODE]", help="Nodes that stay f32 under f16 and bf16")
    add("--tune", choices=("off", "quick", "full"), help="How hard to look for the fastest kernels")
    add("--providers", type=names, action="extend", metavar="NAME[,NAME]", help="Steps that these can run use no other")
    add("--no-libraries", dest="libraries", action="store_const", const=False, help="Use only Rabbet's own kernels")
    add("--workspace-limit", type=amount(0), metavar="N", help="Bytes of scratch memory for a step, such as 64M")

    add = parser.add_argument_group("Limits on the model").add_argument
    add("--max-tensor-bytes", type=amount(0), default=4 << 30, metavar="N", help="Of one weight or computed value; 4G")
    for limit in LIMITS[1:]:
        add(f"--{limit.replace('_', '-')}", type=amount(0, 2**31 - 1), metavar="N", help="As in `rabbet run`")

    flags = parser.parse_args(argv)
    if flags.address and flags.device.startswith("cuda:"):
        parser.error("on a cluster Ray picks the GPUs: use --device cuda")
    return flags


def shapes_for(ports: Sequence[Port], given: Sequence[tuple[str | None, Shape]], most: int) -> dict[str, Shape] | None:
    """The shapes to warm up with, as `rabbet bench` picks them. None if there is no flag and no way to tell."""
    known = [port.name for port in ports]
    shapes: dict[str, Shape] = {}
    for owner, sizes in sorted(given, key=lambda flag: flag[0] is None):
        free = [each for each in known if each not in shapes]
        if not free or (owner and owner not in free):
            fault = f"'{owner}' is no input, or is given twice" if owner else "too many shapes"
            raise Error(f"--shape: {fault}: the model takes {', '.join(known)}")
        shapes[owner or free[0]] = sizes
    symbols: dict[int | str | None, int] = {}
    for port in ports:
        if port.name in shapes:
            if not fits(shapes[port.name], port):
                raise Error(
                    f"--shape: input '{port.name}' expects {declared_shape(port)}, but got {list(shapes[port.name])}"
                )
            symbols |= {
                k: size for k, size in zip(port.shape or (), shapes[port.name], strict=False) if isinstance(k, str)
            }
    for port in ports:
        if port.name not in shapes:
            found = [
                k if isinstance(k, int) else symbols.get(k, -1 if i else 1) for i, k in enumerate(port.shape or ())
            ]
            if port.shape is None or -1 in found:
                if not given:
                    return None
                raise Error(
                    f"input '{port.name}' is {declared_shape(port)}: give its sizes with --shape {port.name}=AxBx..."
                )
            shapes[port.name] = tuple(found)
        if math.prod(shapes[port.name]) * port.dtype.dtype.itemsize > most:
            raise Error(
                f"input '{port.name}' of shape {list(shapes[port.name])} is past --max-body-bytes, which is {most}"
            )
    return shapes
