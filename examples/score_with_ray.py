"""Scores a folder of images or .npy files into Parquet, with one actor on each GPU of a Ray cluster.

    python examples/score_with_ray.py examples/classifier/model.onnx examples/classifier/images scores

Each file is one row. It uses the cluster at RAY_ADDRESS, or starts one here. Every node must see both folders.
"""

import argparse
import io
from pathlib import Path
from typing import Any

import numpy as np
import ray

import rabbet
from rabbet.ray import Predictor


def decode(file: dict[str, Any], size: int) -> dict[str, Any]:
    """An image gets ImageNet's preprocessing."""
    if file["path"].endswith(".npy"):
        row = np.load(io.BytesIO(file["bytes"]))
    else:
        row = np.asarray(rabbet.preprocess_image(rabbet.decode_image(file["bytes"]), height=size, width=size))
    return {"path": file["path"], "input": row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an ONNX file with one input and no external data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the Parquet files")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--precision", default="f32")
    flags = parser.parse_args()
    if flags.out.exists():
        parser.error(f"{flags.out} exists already")

    (port,) = rabbet.load(flags.model, device="cpu").inputs
    size = port.shape[-1] if port.shape and isinstance(port.shape[-1], int) else 224

    ray.init()
    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    # With no GPU, half of the cores score, which leaves the others to read and write.
    actors = gpus or max(1, int(resources["CPU"]) // 2)

    files = ray.data.read_binary_files(
        str(flags.folder.resolve()), include_paths=True, file_extensions=["jpg", "jpeg", "png", "npy"]
    )
    scores = files.map(decode, fn_kwargs={"size": size}).map_batches(
        Predictor,
        fn_constructor_args=[flags.model.read_bytes()],
        fn_constructor_kwargs={
            "inputs": {port.name: "input"},
            "batch_size": flags.batch_size,
            "precision": flags.precision,
        },
        batch_size=flags.batch_size,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_gpus=1 if gpus else 0,
        num_cpus=0 if gpus else min(1, resources["CPU"] - 1),
    )
    scores.drop_columns(["input"]).write_parquet(str(flags.out.resolve()))


if __name__ == "__main__":
    main()
