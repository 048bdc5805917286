"""Trains a small CNN on scikit-learn's 1,797 handwritten digits, and plots its loss.

    pip install -r requirements/examples.txt
    python examples/train_cnn.py

It runs on the GPU if there is one. A quarter of the images are held out, and give the accuracy.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import trange

import rabbet as rb

Params = dict[str, rb.Tensor]

BATCH = 64
SHAPES = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "head": (10, 32 * 4 * 4)}


def first_params(device: rb.Device) -> Params:
    params = {}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        params[name] = rb.normal(shape, seed, device=device) * math.sqrt(2 / math.prod(shape[1:]))
        params[f"{name}_bias"] = rb.zeros(shape[0], device=device)
    return params


def logits_of(params: Params, x: rb.Tensor) -> rb.Tensor:
    for name in "conv1", "conv2":
        x = rb.relu(rb.conv(x, params[name], padding=1) + params[f"{name}_bias"][:, None, None])
    return rb.reshape(rb.max_pool(x, 2), (len(x), -1)) @ params["head"].T + params["head_bias"]


@rb.compile
def step(params: Params, optimizer: rb.optim.Optimizer, x: rb.Tensor, labels: rb.Tensor) -> Any:
    loss, grads = rb.value_and_grad(lambda p: rb.cross_entropy(logits_of(p, x), labels))(params)
    optimizer.update(params, rb.optim.clip_by_norm(grads, 1.0))
    return loss


def plot(losses: list[float], path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    figure.add_subplot(xlabel="step", ylabel="training loss", yscale="log").plot(losses, linewidth=1)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"), help="where the plot goes")
    flags = parser.parse_args()
    if flags.epochs < 1:
        parser.error("--epochs must be at least 1")
    if not flags.plot.parent.is_dir():
        parser.error(f"{flags.plot.parent} is not a folder")
    device = rb.Device(flags.device)

    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    random = np.random.default_rng(0)
    held_out, seen = np.split(random.permutation(len(images)), [len(images) // 4])
    batches = len(seen) // BATCH

    params = first_params(device)
    schedule = rb.optim.WarmUp(batches, rb.optim.Cosine(5e-3, flags.epochs * batches))
    optimizer = rb.optim.AdamW(params, schedule)
    losses: list[float] = []
    for _ in (progress := trange(flags.epochs, unit="epoch")):
        epoch = [
            step(params, optimizer, rb.tensor(images[rows], device=device), rb.tensor(labels[rows], device=device))
            for rows in random.permutation(seen)[: batches * BATCH].reshape(batches, BATCH)
        ]
        losses += rb.stack(epoch).tolist()  # waits for the device once an epoch
        progress.set_postfix(loss=np.mean(losses[-batches:]))

    plot(losses, flags.plot)
    guesses = rb.argmax(logits_of(params, rb.tensor(images[held_out], device=device)), 1).numpy()
    print(f"Accuracy on {len(held_out)} held-out digits: {np.mean(guesses == labels[held_out]):.1%}")
    print(f"The loss is plotted in {flags.plot}")


if __name__ == "__main__":
    main()
