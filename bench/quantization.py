"""Compares the accuracy of `rabbet.quantize` with that of onnxruntime's quantiser, on published models.

The pictures are crops of scikit-image's photos, and the text is Python's own documentation. No photo or topic serves
both to calibrate and to judge. There are no labels, so a file is judged by how far it agrees with the float model.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import skimage.data
import timm
import torch
import transformers
from onnxruntime import quantization as peer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import Tensor, nn

import models
import rabbet as rb

Feed = dict[str, Any]
Quantiser = Callable[[Path, list[Feed], Path], object]

PHOTOS = (
    [
        "astronaut.png",
        "coffee.png",
        "brick.png",
        "hubble_deep_field.jpg",
        "camera.png",
        "ihc.png",
        "motorcycle_left.png",
    ],
    ["chelsea.png", "rocket.jpg", "grass.png", "retina.jpg", "coins.png", "clock_motion.png", "gravel.png"],
)
TOKENS = 64


def pictures(held_out: bool, count: int, **preprocessing: Any) -> list[Feed]:
    random = np.random.default_rng(held_out)
    photos = [np.asarray(rb.load_image(Path(skimage.data.__file__).parent / name)) for name in PHOTOS[held_out]]
    feeds = []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(min(photo.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(size - side + 1) for size in photo.shape[:2])
        crop = photo[top : top + side, left : left + side][:, :: random.choice([1, -1])]
        feeds.append({"images": np.asarray(rb.preprocess_image(crop.copy(), **preprocessing))[None]})
    return feeds


def passages(name: str, held_out: bool, count: int) -> list[Feed]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [" ".join(text.split()) for _, text in sorted(topics.items())[held_out::2]]
    pieces = [text[start : start + 600] for text in texts for start in range(0, len(text) - 600, 600)]
    chosen = np.random.default_rng(0).choice(pieces, count, replace=False)
    options = {"max_length": TOKENS, "truncation": True, "return_tensors": "np", "return_token_type_ids": False}
    return [dict(tokenizer(str(piece), **options)) for piece in chosen]


class FirstOutput(nn.Module):
    def __init__(self, kind: Any, name: str, **config: Any) -> None:
        super().__init__()
        self.model = kind.from_pretrained(name, dtype=torch.float32, **config)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def static(method: str, only_products: bool = False) -> Quantiser:
    def run(model: Path, data: list[Feed], out: Path) -> None:
        feeds = iter(data)
        peer.quant_pre_process(model, out, skip_symbolic_shape=True)
        peer.quantize_static(
            out,
            out,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            calibrate_method=peer.CalibrationMethod[method],
            op_types_to_quantize=["MatMul", "Gemm"] if only_products else None,
            extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]}
            if only_products
            else {},
        )

    return run


def dynamic(model: Path, data: list[Feed], out: Path) -> None:
    peer.quantize_dynamic(model, out, per_channel=True, op_types_to_quantize=["MatMul"])


def four_bits(symmetric: bool, operators: tuple[str, ...]) -> Quantiser:
    def run(model: Path, data: list[Feed], out: Path) -> None:
        newer = onnx.version_converter.convert_version(onnx.load(model), 21)  # it would only change the number
        quantiser = MatMulNBitsQuantizer(newer, block_size=32, is_symmetric=symmetric, op_types_to_quantize=operators)
        quantiser.process()
        quantiser.model.save_model_to_file(str(out))

    return run


def ours(to: str, with_data: bool = True, symmetric: bool = False) -> Quantiser:
    def run(model: Path, data: list[Feed], out: Path) -> None:
        rb.quantize(model, data if with_data else None, to=to, out=out, measure=False, symmetric=symmetric)

    return run


@dataclass(frozen=True)
class Subject:
    create: Callable[[], nn.Module]
    data: Callable[[bool, int], list[Feed]]
    quantisers: dict[str, Quantiser]
    gives_classes: bool = True


def resnet(name: str) -> Subject:
    quantisers = {
        "rabbet int8": ours("int8"),
        "onnxruntime int8, min-max": static("MinMax"),
        "onnxruntime int8, percentile": static("Percentile"),
        "rabbet fp8": ours("fp8"),
    }
    create = partial(timm.create_model, f"{name}.a1_in1k", pretrained=True)
    return Subject(create, partial(pictures, crop=0.95, mode="cubic"), quantisers)


MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SUBJECTS = {
    "resnet18": resnet("resnet18"),
    "resnet50": resnet("resnet50"),
    "minilm": Subject(
        partial(FirstOutput, transformers.AutoModel, MINILM),
        partial(passages, MINILM),
        {
            "rabbet int8": ours("int8"),
            "onnxruntime int8, min-max, inputs of products": static("MinMax", only_products=True),
            "onnxruntime int8, percentile, inputs of products": static("Percentile", only_products=True),
            "onnxruntime int8, dynamic": dynamic,
            "rabbet fp8": ours("fp8"),
        },
        gives_classes=False,
    ),
    "smollm2": Subject(
        partial(FirstOutput, transformers.AutoModelForCausalLM, SMOLLM, use_cache=False),
        partial(passages, SMOLLM),
        {
            "rabbet int4": ours("int4"),
            "rabbet int4, no data": ours("int4", with_data=False),
            "rabbet int4, no data, symmetric": ours("int4", with_data=False, symmetric=True),
            "onnxruntime int4, symmetric": four_bits(True, ("MatMul", "Gather")),
            "onnxruntime int4, zero points": four_bits(False, ("MatMul", "Gather")),
        },
    ),
}


def results(path: Path, data: list[Feed]) -> Iterator[Any]:
    """By onnxruntime, node by node as the file says: its fused int8 kernels saturate on CPUs without VNNI."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return (torch.from_numpy(session.run(None, feed)[0]) for feed in data)


def agreement(found: Iterator[Tensor], expected: list[Tensor], gives_classes: bool) -> dict[str, float]:
    wrong = whole = 0.0
    rows: dict[str, list[Tensor]] = {}
    for result, truth in zip(found, expected, strict=True):
        wrong += float((result - truth).square().sum())
        whole += float(truth.square().sum())
        if gives_classes:
            divergence = torch.kl_div(result.log_softmax(-1), truth.log_softmax(-1), 0, log_target=True).sum(-1)
            scores = {"same_top_1": (result.argmax(-1) == truth.argmax(-1)).float(), "kl_divergence": divergence}
        else:
            scores = {"cosine_of_embeddings": torch.cosine_similarity(result.mean(1), truth.mean(1))}
        for key, score in scores.items():
            rows.setdefault(key, []).append(score.flatten())
    return {"relative_error": (wrong / whole) ** 0.5} | {key: float(torch.cat(row).mean()) for key, row in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=SUBJECTS)
    parser.add_argument("--folder", type=Path, default=Path("build/quantization"), help="keeps the exported models")
    parser.add_argument("--only", default="", help="the quantisers whose names hold this")
    parser.add_argument("--calibration", type=int, default=35, help="the number of samples")
    parser.add_argument("--held-out", type=int, default=140)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    flags.folder.mkdir(parents=True, exist_ok=True)
    for name in flags.models:
        subject, path, out = SUBJECTS[name], flags.folder / f"{name}.onnx", flags.folder / f"{name}-quantized.onnx"
        calibration, held_out = subject.data(False, flags.calibration), subject.data(True, flags.held_out)
        if not path.exists():
            example = {key: torch.from_numpy(values) for key, values in calibration[0].items()}
            models.export(subject.create().eval().requires_grad_(False), example, path)
        expected = list(results(path, held_out))
        for title, quantiser in subject.quantisers.items():
            if flags.only in title:
                start = time.perf_counter()
                quantiser(path, calibration, out)
                cost = {"seconds": time.perf_counter() - start, "megabytes": out.stat().st_size / 1e6}
                figures = agreement(results(out, held_out), expected, subject.gives_classes) | cost
                row = {"model": name, "quantiser": title} | {key: round(value, 5) for key, value in figures.items()}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
