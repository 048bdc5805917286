"""ONNX models of any number of nodes, in the structures that could make a step of planning grow too fast."""

import numpy as np
from onnx import TensorProto, helper

from onnx_models import model, port


class Builder:
    def __init__(self, size):
        self.size = size
        self.nodes, self.inputs, self.weights = [], [], {}
        self.random = np.random.default_rng(0)

    def has_room(self):
        return len(self.nodes) < self.size

    def input(self, *shape):
        self.inputs.append(port(f"x{len(self.inputs)}", shape))
        return self.inputs[-1].name

    def constant(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(value)
        return name

    def weight(self, *shape):
        """No two are equal, so no work on them can be shared."""
        return self.constant(self.random.uniform(-0.1, 0.1, shape).astype(np.float32))

    def __call__(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name


def elementwise_chain(g):
    x = g.input(4, 8)
    while g.has_room():
        x = g("Tanh", g("Add", g("Sin", g("Neg", x)), g.weight(8)))
    return [x]


def view_chain(g):
    """No two neighbours merge."""
    x = g.input(4, 6)
    backward = [g.constant([number]) for number in (-1, -100, 0, -1)]
    while g.has_room():
        x = g("Transpose", g("Slice", x, *backward))
    return [x]


def read_view_chain(g):
    """Each view in a chain has a reader of its own."""
    x = total = g.input(4, 4)
    backward = [g.constant([number]) for number in (-1, -100, 0, -1)]
    while g.has_room():
        x = g("Transpose", g("Slice", x, *backward))
        total = g("Add", total, x)
    return [total]


def reshaped_arithmetic(g):
    """Every operation could move above all the views before it."""
    x = g("Relu", g.input(4, 6))
    shape = g.constant([4, 6])
    while g.has_room():
        x = g("Sin", g("Reshape", g("Transpose", x), shape))
    return [x]


def residual_convolutions(g):
    x = g.input(1, 8, 4, 4)
    variance = g.constant(np.ones(8, np.float32))
    while g.has_room():
        y = g("Relu", g("Conv", x, g.weight(8, 8, 1, 1), g.weight(8)))
        y = g("Conv", y, g.weight(8, 8, 3, 3), pads=[1] * 4)
        y = g("BatchNormalization", y, g.weight(8), g.weight(8), g.weight(8), variance)
        x = g("Relu", g("Add", x, y))
    return [x]


def perceptron(g):
    x = g.input(2, 16)
    while g.has_room():
        x = g("Relu", g("Add", g("MatMul", x, g.weight(16, 16)), g.weight(16)))
    return [x]


def transformer(g):
    x, mask = g.input(1, 4, 32), g.input(1, 1, 1, 4)
    split, joined, scale = g.constant([1, 4, 2, 16]), g.constant([1, 4, 32]), g.constant(np.float32(0.25))
    shared = g.weight(32, 32)

    def linear(value):
        return g("Add", g("MatMul", value, g("Mul", shared, g.weight(32))), g.weight(32))

    def heads(value, order):
        return g("Transpose", g("Reshape", linear(value), split), perm=order)

    while g.has_room():
        scores = g("MatMul", heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
        y = g("MatMul", g("Softmax", g("Add", g("Mul", scores, scale), mask)), heads(x, [0, 2, 1, 3]))
        y = linear(g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), joined))
        x = g("LayerNormalization", g("Add", x, y), g.weight(32), g.weight(32))
        x = g("Add", x, linear(g("Relu", linear(x))))
    return [x]


def many_readers(g):
    total = shared = g("Relu", g.input(4, 8))
    while g.has_room():
        total = g("Add", total, g("Mul", shared, g.weight(8)))
    return [total]


def sibling_products(g):
    total = x = g.input(2, 8)
    while g.has_room():
        total = g("Add", total, g("Add", g("MatMul", x, g.weight(8, 8)), g.weight(8)))
    return [total]


def branches(g):
    x = g.input(2, 8)
    return [g("Sin", g("Add", x, g.weight(8))) for _ in range(g.size // 2)]


def concatenated_branches(g):
    return [g("Concat", *branches(g), axis=1)]


def copied_branches(g):
    """With two readers, they cannot be written straight into the result."""
    parts = branches(g)
    return [g("Concat", *parts, axis=1), g("Concat", *parts, axis=0)]


def summed_branches(g):
    return [g("Sum", *branches(g))]


def many_ports(g):
    return [g("Add", g.input(8), g.weight(8)) for _ in range(g.size)]


def constant_chain(g):
    value = g.weight(8)
    while g.has_room():
        value = g("Sin", g("Add", value, g.weight(8)))
    return [g("Add", g.input(4, 8), value)]


def read_constant_chain(g):
    """Each constant is derived from the one before, and each is needed."""
    x, value = g.input(4, 8), g.weight(8)
    while g.has_room():
        value = g("Sin", value)
        x = g("Add", x, value)
    return [x]


def shape_arithmetic(g):
    x, one = g.input(4, 8), g.constant([1, 1])
    shape = g("Shape", x)
    while g.has_room():
        shape = g("Sub", g("Add", shape, one), one)
        x = g("Sin", g("Reshape", x, shape))
    return [x]


def gathered_positions(g):
    """A pass looks into the formula of a gather's indices."""
    x, one = g.input(4, 8), g.constant(1)
    positions = g("Range", g.constant(0), g.constant(4), one)
    while g.has_room():
        positions = g("Sub", g("Add", positions, one), one)
    return [g("Gather", x, positions)]


def scale_chain(g):
    """All of it folds into one product's weights and bias."""
    x = g("MatMul", g.input(2, 8), g.weight(8, 8))
    while g.has_room():
        x = g("Add", g("Mul", x, g.weight(8)), g.weight(8))
    return [x]


def reversed_nodes(g):
    results = elementwise_chain(g)
    g.nodes.reverse()
    return results


def segments(g):
    """Data decides a shape in every tenth node."""
    x = g.input(8)
    while g.has_room():
        for _ in range(3):
            x = g("Sin", g("Add", x, g.weight(8)))
        count = g("Cast", g("Size", g("NonZero", x)), to=TensorProto.FLOAT)
        x = g("Div", x, count)
    return [x]


def build(structure, size):
    g = Builder(size)
    results = structure(g)
    return model(g.nodes, g.inputs, [port(name) for name in results], g.weights)


STRUCTURES = [
    elementwise_chain,
    view_chain,
    read_view_chain,
    reshaped_arithmetic,
    residual_convolutions,
    perceptron,
    transformer,
    many_readers,
    sibling_products,
    concatenated_branches,
    copied_branches,
    summed_branches,
    many_ports,
    constant_chain,
    read_constant_chain,
    shape_arithmetic,
    gathered_positions,
    scale_chain,
    reversed_nodes,
    segments,
]
