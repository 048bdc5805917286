"""Small decoders in the exporters' conventions, and the loop that users write around one."""

import numpy as np
from onnx import TensorProto, helper

from onnx_models import model, node, port, random

VOCABULARY, WIDTH, HEADS, GROUPS, SIZE, LAYERS = 61, 32, 4, 2, 8, 2
KINDS = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]


def microsoft(op, inputs, outputs="y", **attributes):
    return node(op, inputs, outputs, domain="com.microsoft", **attributes)


def with_microsoft(proto):
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto


def angles(positions, pairs):
    turns = np.arange(positions)[:, None] * 100.0 ** -np.linspace(0, 1, pairs)
    return {"cos": np.cos(turns).astype(np.float32), "sin": np.sin(turns).astype(np.float32)}


def weights_of(positions):
    shapes = {"q": WIDTH, "k": GROUPS * SIZE, "v": GROUPS * SIZE, "o": WIDTH}
    weights = {
        f"{name}{layer}": random(WIDTH, columns, seed=10 * layer + seed) / 3
        for layer in range(LAYERS)
        for seed, (name, columns) in enumerate(shapes.items())
    }
    weights |= {"table": random(VOCABULARY, WIDTH), "head": random(WIDTH, VOCABULARY), "gain": random(WIDTH) / 9 + 1}
    weights |= {"places": random(positions, WIDTH), "by_head": [0, 0, -1, SIZE], "joined": [0, 0, WIDTH]}
    weights |= {"sharing": [1, 1, HEADS // GROUPS, 1, 1], "shared": [0, HEADS, -1, SIZE]}
    weights |= {"zero": 0, "one": 1, "two": 2, "second": [1], "third": [2], "middle": [1, 2]}
    return weights | {"open": np.float32(0), "shut": np.finfo(np.float32).min, "scale": np.float32(SIZE**-0.5)}


def cache_ports(prefix, length, kinds=KINDS):
    return [port(f"{prefix}.{kind}", ["batch", GROUPS, length, SIZE]) for kind in kinds]


def projected(source, name, n):
    return [
        node("MatMul", f"{source} {name}{n[-1]}", f"{name}_flat{n}"),
        node("Reshape", f"{name}_flat{n} by_head", f"{name}_split{n}"),
        node("Transpose", f"{name}_split{n}", f"{name}_heads{n}", perm=[0, 2, 1, 3]),
    ]


def attended(n, keys, values, bias):
    """From q_heads to mixed, as transformers spells it."""
    nodes = []
    for name, source in (("k", keys), ("v", values)):
        nodes += [
            node("Unsqueeze", f"{source} third", f"{name}_apart{n}"),
            node("Expand", f"{name}_apart{n} sharing", f"{name}_copies{n}"),
            node("Reshape", f"{name}_copies{n} shared", f"{name}_all{n}"),
        ]
    return [
        *nodes,
        node("Transpose", f"k_all{n}", f"turned{n}", perm=[0, 1, 3, 2]),
        node("MatMul", f"q_heads{n} turned{n}", f"products{n}"),
        node("Mul", f"products{n} scale", f"scores{n}"),
        node("Add", f"scores{n} {bias}", f"biased{n}"),
        node("Softmax", f"biased{n}", f"shares{n}"),
        node("MatMul", f"shares{n} v_all{n}", f"heads{n}"),
        node("Transpose", f"heads{n}", f"rows{n}", perm=[0, 2, 1, 3]),
        node("Reshape", f"rows{n} joined", f"mixed{n}"),
    ]


def causal(ids, past):
    """`is_behind` from the lengths, and `counted`, the new tokens' places."""
    return [
        node("Shape", past, "past_shape"),
        node("Gather", "past_shape two", "held"),
        node("Shape", ids, "ids_shape"),
        node("Gather", "ids_shape one", "new"),
        node("Add", "held new", "total"),
        node("Range", "held total one", "counted"),
        node("Range", "zero total one", "keys"),
        node("Unsqueeze", "counted second", "queries"),
        node("LessOrEqual", "keys queries", "is_behind"),
    ]


def residual(n, last):
    return [node("MatMul", f"mixed{n} o{n}", f"change{n}"), node("Add", f"{last} change{n}", f"x{n + 1}")]


def tokens(*names):
    return [port(name, ["batch", "total" if "mask" in name else "new"], np.int64) for name in names]


def optimum(positions=700):
    nodes = [
        *causal("input_ids", "past_key_values.0.key"),
        node("Cast", "attention_mask", "flags", to=TensorProto.BOOL),
        node("Unsqueeze", "flags middle", "is_token"),
        node("And", "is_behind is_token", "is_seen"),
        node("Where", "is_seen open shut", "bias"),
        node("Gather", "table input_ids", "words"),
        node("Gather", "places position_ids", "where"),
        node("Add", "words where", "x0"),
    ]
    for n in range(LAYERS):
        nodes.append(node("LayerNormalization", f"x{n} gain", f"h{n}"))
        nodes += [each for name in "qkv" for each in projected(f"h{n}", name, str(n))]
        for name in ("key", "value"):
            sources = f"past_key_values.{n}.{name} {name[0]}_heads{n}"
            nodes.append(node("Concat", sources, f"present.{n}.{name}", axis=2))
        nodes += attended(n, f"present.{n}.key", f"present.{n}.value", "bias") + residual(n, f"x{n}")
    nodes.append(node("MatMul", f"x{LAYERS} head", "logits"))
    inputs = tokens("input_ids", "attention_mask", "position_ids") + cache_ports("past_key_values", "past")
    return model(nodes, inputs, [port("logits"), *cache_ports("present", "total")], weights_of(positions))


def genai(positions=700):
    nodes = [
        node("ReduceSum", "attention_mask second", "counts"),
        node("Sub", "counts one", "lasts"),
        node("Cast", "lasts", "seqlens", to=TensorProto.INT32),
        node("Shape", "attention_mask", "mask_shape"),
        node("Gather", "mask_shape one", "length"),
        node("Cast", "length", "total", to=TensorProto.INT32),
        node("Gather", "table input_ids", "x0"),
    ]
    for n in range(LAYERS):
        caches = [f"{prefix}.{n}.key {prefix}.{n}.value" for prefix in ("past_key_values", "present")]
        nodes += [
            node("SimplifiedLayerNormalization", f"x{n} gain", f"h{n}"),
            *(node("MatMul", f"h{n} {name}{n}", f"{name}_flat{n}") for name in "qkv"),
            microsoft(
                "GroupQueryAttention",
                f"q_flat{n} k_flat{n} v_flat{n} {caches[0]} seqlens total cos sin",
                f"mixed{n} {caches[1]}",
                num_heads=HEADS // 2,
                kv_num_heads=GROUPS // 2,
                do_rotary=1,
            ),
            *residual(n, f"x{n}"),
        ]
    nodes.append(node("MatMul", f"x{LAYERS} head", "logits"))

    def wide(prefix, length):  # onnxruntime turns only heads of 16 and more
        return [port(f"{prefix}.{kind}", ["batch", GROUPS // 2, length, 2 * SIZE]) for kind in KINDS]

    inputs = tokens("input_ids", "attention_mask") + wide("past_key_values", "past")
    weights = weights_of(positions) | angles(positions, SIZE)
    return with_microsoft(model(nodes, inputs, [port("logits"), *wide("present", "total")], weights))


def merged():
    """One layer of an encoder-decoder's decoder. Its first call computes the cross-attention cache."""
    kinds = [f"0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]

    def branch(name, nodes):
        return helper.make_graph(nodes, name, [], [port(each.output[0]) for each in nodes[-2:]])

    computed = projected("encoder_hidden_states", "k", "_1") + projected("encoder_hidden_states", "v", "_1")
    computed += [node("Identity", f"{name}_heads_1", f"computed_{name}") for name in "kv"]
    kept = [node("Identity", f"past_key_values.{kind}", f"kept_{kind}") for kind in kinds[2:]]
    cross = " ".join(f"present.{kind}" for kind in kinds[2:])
    nodes = [
        *causal("input_ids", "past_key_values.0.decoder.key"),
        node("Where", "is_behind open shut", "bias"),
        node("Gather", "table input_ids", "words"),
        node("Gather", "places counted", "where"),
        node("Add", "words where", "x0"),
        *(each for name in "qkv" for each in projected("x0", name, "0")),
        node("Concat", "past_key_values.0.decoder.key k_heads0", "present.0.decoder.key", axis=2),
        node("Concat", "past_key_values.0.decoder.value v_heads0", "present.0.decoder.value", axis=2),
        *attended(0, "present.0.decoder.key", "present.0.decoder.value", "bias"),
        *residual(0, "x0"),
        node("If", "use_cache_branch", cross, then_branch=branch("kept", kept), else_branch=branch("first", computed)),
        *projected("x1", "q", "1"),
        *attended(1, *cross.split(), "open"),
        *residual(1, "x1"),
        node("MatMul", "x2 head", "logits"),
    ]
    inputs = [*tokens("input_ids"), port("encoder_hidden_states", ["batch", "frames", WIDTH])]
    inputs += cache_ports("past_key_values", "past", kinds[:2]) + cache_ports("past_key_values", "frames", kinds[2:])
    inputs.append(port("use_cache_branch", [1], np.bool_))
    return model(nodes, inputs, [port("logits"), *(port(f"present.{kind}") for kind in kinds)], weights_of(700))


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(1, VOCABULARY, (1, length))


class Loop:
    """One row's plain loop, around anything that takes a model's inputs in order."""

    def __init__(self, run, ports, **others):
        self.run, self.ports, self.others = run, ports, others
        caches = [each for each in ports if "past" in each.name]
        self.past = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in caches]

    def arguments(self, ids):
        held, past = self.past[0].shape[2], iter(self.past)
        total = held + ids.shape[1]
        given = self.others | {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
        given |= {"position_ids": np.arange(held, total)[None], "use_cache_branch": np.array([held > 0])}
        return [given[each.name] if each.name in given else next(past) for each in self.ports]

    def step(self, ids):
        """The last token's logits."""
        logits, *present = self.run(*self.arguments(ids))
        # A merged decoder's later calls need not give the cross-attention cache back.
        self.past = [new if np.prod(new.shape) else old for new, old in zip(present, self.past, strict=False)]
        return np.asarray(logits.to("cpu") if hasattr(logits, "to") else logits)[0, -1]

    def greedy(self, ids, count):
        chosen = []
        for _ in range(count):
            chosen.append(int(self.step(ids).argmax()))
            ids = np.array([chosen[-1:]])
        return chosen


def onnxruntimes_loop(path, **others):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ports = session.get_inputs()
    return Loop(
        lambda *given: session.run(None, {p.name: x for p, x in zip(ports, given, strict=True)}), ports, **others
    )
