"""SmolLM2's published weights as ONNX decoders: one in f32, and one that onnxruntime's tool has made int4."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import rabbet as rb

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
POSITIONS = 2048


def decoder(config: dict[str, Any], weights: dict[str, Any]) -> onnx.ModelProto:
    """In the form that onnxruntime-genai writes."""
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    size = config["hidden_size"] // heads
    turns = np.arange(POSITIONS)[:, None] * config["rope_theta"] ** -(np.arange(0, size, 2) / size)
    table = weights["model.embed_tokens.weight"]
    constants = {"cos": np.cos(turns).astype("f4"), "sin": np.sin(turns).astype("f4"), "table": table}
    constants |= {"one": np.array(1), "second": np.array([1])}
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        name = f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, outputs or [name], name, **attributes))
        return str(nodes[-1].output[0])

    def linear(x: str, name: str, *outputs: str) -> str:
        constants[name] = weights.get(f"{name}.weight", table).T  # the head is tied to the table
        return add("MatMul", x, name, outputs=outputs)

    def norm(x: str, name: str) -> str:
        constants[name] = weights[f"{name}.weight"]
        return add("SimplifiedLayerNormalization", x, name, epsilon=config["rms_norm_eps"])

    lasts = add("Cast", add("Sub", add("ReduceSum", "attention_mask", "second"), "one"), to=TensorProto.INT32)
    total = add("Cast", add("Gather", add("Shape", "attention_mask"), "one"), to=TensorProto.INT32)
    x = add("Gather", "table", "input_ids")
    caches = []
    for n in range(config["num_hidden_layers"]):
        layer, kinds = f"model.layers.{n}", [f"{n}.key", f"{n}.value"]
        caches += kinds
        h = norm(x, f"{layer}.input_layernorm")
        mixed = add(
            "GroupQueryAttention",
            *(linear(h, f"{layer}.self_attn.{name}_proj") for name in "qkv"),
            *(f"past_key_values.{kind}" for kind in kinds),
            *(lasts, total, "cos", "sin"),
            outputs=(f"mixed_{n}", *(f"present.{kind}" for kind in kinds)),
            domain="com.microsoft",
            num_heads=heads,
            kv_num_heads=groups,
            do_rotary=1,
        )
        x = add("Add", x, linear(mixed, f"{layer}.self_attn.o_proj"))
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(h, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x = add("Add", x, linear(add("Mul", add("Mul", gate, add("Sigmoid", gate)), up), f"{layer}.mlp.down_proj"))
    linear(norm(x, "model.norm"), "lm_head", "logits")

    def cache_ports(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        return [port(f"{prefix}.{kind}", TensorProto.FLOAT, ["batch", groups, length, size]) for kind in caches]

    port = helper.make_tensor_value_info
    inputs = [port("input_ids", TensorProto.INT64, ["batch", "new"])]
    inputs += [port("attention_mask", TensorProto.INT64, ["batch", "total"]), *cache_ports("past_key_values", "past")]
    outputs = [port("logits", TensorProto.FLOAT, ["batch", "new", len(table)]), *cache_ports("present", "total")]
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "smollm", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def write(folder: Path) -> tuple[Path, Path]:
    """The float model and the int4 one, unless the folder has them."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # the import has turned it on
    floats, packed = folder / "smollm2.onnx", folder / "smollm2_int4.onnx"
    if not packed.exists():
        folder.mkdir(parents=True, exist_ok=True)
        config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
        stored = rb.load_safetensors(hf_hub_download(REPOSITORY, "model.safetensors"))
        model = decoder(config, {name: np.asarray(rb.cast(value, "f32")) for name, value in stored.items()})
        onnx.save(model, floats)
        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
        quantizer.process()
        onnx.save(quantizer.model.model, packed)
    return floats, packed
