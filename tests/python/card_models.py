"""ResNet-50, a layer of BERT-base and a decoder at their real sizes, for a simulator that launches and runs nothing."""

import os

import numpy as np
import onnx

import decoder_models
import rabbet as rb

os.environ.pop("RABBET_CUDA_ROOTS", None)


def blank(*shape):
    return rb.empty(shape, "f32", "cuda")


def resnet50(precision, batch):
    weights = {}

    def conv(x, filters, size, stride=1):
        shape = (filters, x.shape[1], size, size)
        weight, bias = weights.setdefault((shape, stride), (constant(*shape), constant(filters, 1, 1)))
        return rb.conv(x, weight, stride=stride, padding=size // 2) + bias

    def network(x):
        x = rb.max_pool(rb.relu(conv(x, 64, 7, 2)), 3, stride=2, padding=1)
        for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
            for block in range(blocks):
                stride = 2 if block == 0 and width > 64 else 1
                inner = rb.relu(conv(rb.relu(conv(x, width, 1)), width, 3, stride))
                x = rb.relu(conv(inner, 4 * width, 1) + (x if block else conv(x, 4 * width, 1, stride)))
        return rb.mean(x, [2, 3]) @ constant(2048, 1000) + constant(1000)

    rb.compile(network, precision=precision, tune="off")(blank(batch, 3, 224, 224))


def constant(*shape):
    return rb.tensor(np.full(shape, 0.01, np.float32)).to("cuda")


def bert_layer(precision):
    def linear(x, width):
        return x @ constant(x.shape[-1], width) + constant(width)

    def norm(x):
        return rb.layer_norm(x, scale=constant(768), bias=constant(768))

    def layer(x, mask):
        x = norm(x)
        q, k, v = (rb.permute(rb.reshape(linear(x, 768), [32, 128, 12, 64]), [0, 2, 1, 3]) for _ in range(3))
        heads = rb.softmax(q @ rb.transpose(k) / 8 + mask) @ v
        x = norm(x + linear(rb.reshape(rb.permute(heads, [0, 2, 1, 3]), [32, 128, 768]), 768))
        return norm(x + linear(rb.gelu(linear(x, 3072)), 768))

    rb.compile(layer, precision=precision, tune="off")(blank(32, 128, 768), blank(32, 1, 1, 128))


def decoder():
    vars(decoder_models).update(VOCABULARY=4000, WIDTH=1024, HEADS=16, GROUPS=4, SIZE=64)
    onnx.save(decoder_models.genai(), "decoder.onnx")
    model = rb.load("decoder.onnx", device="cuda", precision="f16", tune="off")
    loop = decoder_models.Loop(model, model.inputs)
    for length in (100, 1):
        loop.step(decoder_models.prompt(length))


def run_all():
    resnet50("f16", 1)
    resnet50("f32", 32)
    for precision in ("f16", "tf32"):
        bert_layer(precision)
    decoder()
