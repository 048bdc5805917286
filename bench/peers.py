"""The engines that Rabbet is measured against, each set up as its own expert would."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import torch
import torch._inductor.config
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch._inductor.compile_fx import compile_fx
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models import ResNet

from case import Case, Measurement
from models import Bert
from timing import cuda_clock, host_clock, median_ms, take_gpu

DTYPES = {"f32": torch.float32, "tf32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


class FusedConv(nn.Module):
    """relu(norm(conv(x)) + residual) as one cuDNN call."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv = fuse_conv_bn_eval(conv, norm)
        self.geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return torch.cudnn_convolution_relu(x, self.conv.weight, self.conv.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(x, self.conv.weight, residual, 1.0, self.conv.bias, *self.geometry)


class FusedBlock(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        depth = 3 if hasattr(block, "conv3") else 2
        convs = [FusedConv(getattr(block, f"conv{i + 1}"), getattr(block, f"bn{i + 1}")) for i in range(depth)]
        self.first, self.last = nn.Sequential(*convs[:-1]), convs[-1]
        self.shortcut = nn.Identity()
        if block.downsample is not None:
            # PyTorch would add the shortcut's bias in a kernel of its own; in the last convolution it is free.
            self.shortcut = fuse_conv_bn_eval(*block.downsample)
            self.last.conv.bias.add_(self.shortcut.bias)
            self.shortcut.bias = None

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.first(x), self.shortcut(x))


class FusedEncoderLayer(nn.Module):
    """A BERT layer with one product for Q, K and V, and PyTorch's fused attention."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        parts = [getattr(layer.attention.self, name) for name in ("query", "key", "value")]
        self.qkv = nn.Linear(parts[0].in_features, 3 * parts[0].out_features)
        self.qkv.load_state_dict({key: torch.cat([getattr(part, key) for part in parts]) for key in ("weight", "bias")})
        self.heads = layer.attention.self.num_attention_heads
        self.mix, self.up, self.down = layer.attention.output, layer.intermediate.dense, layer.output

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = self.mix(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), x)
        return self.down(functional.gelu(self.up(x)), x)


class FusedBert(nn.Module):
    def __init__(self, bert: Bert) -> None:
        super().__init__()
        self.embeddings = bert.model.embeddings
        self.layers = nn.ModuleList(map(FusedEncoderLayer, bert.model.encoder.layer))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.embeddings(input_ids=input_ids)
        mask = torch.where(attention_mask.bool(), 0, -torch.inf).to(x.dtype)[:, None, None, :]
        for layer in self.layers:
            x = layer(x, mask)
        return x


def fused_by_hand(model: nn.Module) -> nn.Module:
    if isinstance(model, Bert):
        return FusedBert(model).eval()
    if not isinstance(model, ResNet):
        raise TypeError("this peer is written for ResNets and BERT only")
    blocks = [FusedBlock(block) for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4)]
    return nn.Sequential(
        FusedConv(model.conv1, model.bn1), model.maxpool, *blocks, model.avgpool, nn.Flatten(), model.fc
    )


def compiled_with_freezing(model: nn.Module) -> nn.Module:
    torch.compiler.reset()
    torch._inductor.config.freezing = True

    def backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        compiled = compile_fx(graph, inputs)
        take_gpu()  # its kernels tune in their first run
        return compiled

    return torch.compile(model, backend=backend, dynamic=False, fullgraph=True)


def compiled_if_transformer(model: nn.Module) -> nn.Module:
    return compiled_with_freezing(model) if isinstance(model, FusedBert) else model


def unchanged(model: nn.Module) -> nn.Module:
    return model


def capture(call: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """The call as a CUDA graph, and the tensor that its replays write."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # compiling and tuning must be over before the capture
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = call()
    return graph, output


def place(tensor: Tensor, case: Case) -> Tensor:
    """A peer's input is ready in its own type and layout, while Rabbet's time includes converting it."""
    tensor = tensor.to(case.device, DTYPES[case.precision] if tensor.is_floating_point() else tensor.dtype)
    return tensor.contiguous(memory_format=CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format))


@torch.no_grad()
def measure_torch(
    case: Case,
    before_cast: Callable[[nn.Module], nn.Module] = unchanged,
    after_cast: Callable[[nn.Module], nn.Module] = unchanged,
) -> Measurement:
    torch.set_num_threads(case.threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = case.precision != "f32"
    model = before_cast(torch.load(case.torch_model, weights_only=False))
    if any(hasattr(module, "can_record_outputs") for module in model.modules()):
        # transformers adds hooks in a model's first call, under a lock that torch.compile cannot trace.
        model(*(torch.from_numpy(np.load(path)[:1]) for path in case.inputs.values()))
    layout = CHANNELS_LAST[5 if any(weight.dim() == 5 for weight in model.parameters()) else 4]
    model = after_cast(model.to(case.device, DTYPES[case.precision], memory_format=layout))
    if not isinstance(model, OptimizedModule):
        take_gpu()
    call = partial(model, *(place(torch.from_numpy(np.load(path)), case) for path in case.inputs.values()))
    if case.device == "cuda":
        graph, output = capture(call)
        time = median_ms(graph.replay, cuda_clock)
    else:
        output = call()
        time = median_ms(call, host_clock)
    return Measurement(time, case.error_of(output.float().cpu().numpy()))


def measure_onnxruntime(case: Case) -> Measurement:
    if (case.device, case.precision) != ("cpu", "f32"):
        raise ValueError("this peer runs only on the CPU, in f32")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    session = onnxruntime.InferenceSession(case.onnx_model, options, providers=["CPUExecutionProvider"])
    call = partial(session.run, None, {name: np.load(path) for name, path in case.inputs.items()})
    error = case.error_of(call()[0])
    return Measurement(median_ms(call, host_clock), error)


PEERS: dict[str, Callable[[Case], Measurement]] = {
    "torch-eager": measure_torch,
    "torch-compile": partial(measure_torch, after_cast=compiled_with_freezing),
    "torch-fused": partial(measure_torch, before_cast=fused_by_hand, after_cast=compiled_if_transformer),
    "onnxruntime": measure_onnxruntime,
}
