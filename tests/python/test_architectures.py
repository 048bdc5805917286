"""Small models of many kinds, as both of PyTorch's exporters write them, against onnxruntime."""

import warnings

import onnx
import pytest

from onnx_models import TOLERANCES, reference, relative_error

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
nn = torch.nn
functional = nn.functional

pytestmark = pytest.mark.slow


class Lambda(nn.Module):
    """A model whose forward pass is `function(parts, *inputs)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.SiLU())


def detector():
    """A feature pyramid, boxes decoded in place on a grid, and a second stage over the best of them."""

    def forward(parts, image):
        fine = parts.fine(functional.pixel_unshuffle(image, 2))
        coarse = parts.coarse(fine)
        coarse = torch.cat([coarse, functional.max_pool2d(coarse, 5, 1, 2)], 1)
        merged = torch.cat([fine, functional.interpolate(coarse, scale_factor=2)], 1)
        cells = parts.head(merged).sigmoid().permute(0, 2, 3, 1).clone()
        rows, columns = torch.meshgrid(torch.arange(cells.shape[1]), torch.arange(cells.shape[2]), indexing="ij")
        cells[..., :2] = (cells[..., :2] + torch.stack([columns, rows], -1)) * 4
        cells[..., 2:4] = cells[..., :2] + (cells[..., 2:4] * 6) ** 2
        found = cells.flatten(0, 2)
        boxes = found[found[:, 4].topk(6).indices, :4]
        regions = torch.cat([torch.zeros(6, 1), boxes], 1)
        return found, torchvision.ops.roi_align(merged, regions, 3, 0.25, 2, aligned=True)

    parts = {"fine": block(12, 8, 2), "coarse": block(8, 8, 2), "head": nn.Conv2d(24, 5, 1)}
    return Lambda(forward, **parts), [torch.randn(1, 3, 32, 48)]


def mask_rcnn():
    """Data decides its shapes throughout: thresholds, suppression, and a loop that pastes each mask."""
    detection = torchvision.models.detection
    backbone = nn.Sequential(block(3, 8, 2), block(8, 8, 2))
    backbone.out_channels = 8
    model = detection.MaskRCNN(
        backbone,
        num_classes=3,
        min_size=48,
        max_size=64,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator([(8, 16)], [(0.5, 1.0)]),
        rpn_pre_nms_top_n_test=40,
        rpn_post_nms_top_n_test=12,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_detections_per_img=5,
        mask_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 4, 2),
    )
    for weight in model.rpn.parameters():
        nn.init.normal_(weight, std=0.3)  # Keeps the proposals' scores well apart.
    return Lambda(lambda parts, image: tuple(parts.model([image])[0].values()), model=model), [torch.rand(3, 40, 52)]


def segmenter():
    """DeepLab's atrous pyramid, a transposed convolution, and a warp by a predicted affine map."""

    def forward(parts, image):
        features = parts.stem(image)
        scores = parts.up(parts.pyramid(features))
        scores = functional.interpolate(scores, image.shape[2:], mode="bilinear")
        theta = torch.eye(2, 3) + parts.locate(features.mean((2, 3))).view(-1, 2, 3) / 4
        grid = functional.affine_grid(theta, scores.shape, align_corners=False)
        warped = functional.grid_sample(scores, grid, align_corners=False)
        return warped, functional.interpolate(scores, (9, 11), mode="bicubic", align_corners=True)

    stem = nn.Sequential(block(3, 8, 2), nn.MaxPool2d(3, 2, ceil_mode=True), nn.InstanceNorm2d(8, affine=True))
    pyramid = torchvision.models.segmentation.deeplabv3.ASPP(8, [2, 3], 16)
    parts = {"stem": stem, "pyramid": pyramid, "up": nn.ConvTranspose2d(16, 5, 4, 2, 1), "locate": nn.Linear(8, 6)}
    return Lambda(forward, **parts), [torch.randn(2, 3, 37, 45)]


def diffusion_unet():
    """Group norms, a sinusoidal time step, attention by einsum, and attention to a prompt."""

    def forward(parts, latent, step, prompt):
        angles = step[:, None] * torch.exp(-torch.arange(8) * 1.1)
        skip = parts.first(latent)
        x = parts.down(skip + parts.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None])
        q, k, v = parts.qkv(x).flatten(2).unflatten(1, (2, -1)).chunk(3, 2)
        weights = (torch.einsum("bhci,bhcj->bhij", q, k) / 8**0.5).softmax(-1)
        tokens = torch.einsum("bhij,bhcj->bihc", weights, v).flatten(2)
        tokens = tokens + parts.cross(tokens, prompt, prompt, need_weights=False)[0]
        x = functional.interpolate(x + tokens.transpose(1, 2).reshape(x.shape), scale_factor=2)
        return parts.last(torch.cat([x, skip], 1))

    def unit(inputs, outputs, **options):
        return nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1, **options))

    parts = {"first": unit(4, 16), "time": nn.Linear(16, 16), "down": unit(16, 16, stride=2), "last": unit(32, 4)}
    parts |= {"qkv": unit(16, 48), "cross": nn.MultiheadAttention(16, 2, kdim=12, vdim=12, batch_first=True)}
    return Lambda(forward, **parts), [torch.randn(2, 4, 8, 8), torch.tensor([7, 31]), torch.randn(2, 5, 12)]


def tagger():
    def forward(parts, words):
        return parts.tags(parts.gru(parts.lstm(parts.words(words))[0])[0]).log_softmax(-1)

    lstm = nn.LSTM(12, 16, 2, batch_first=True, bidirectional=True)
    parts = {"words": nn.Embedding(50, 12), "lstm": lstm, "gru": nn.GRU(32, 8, batch_first=True)}
    return Lambda(forward, tags=nn.Linear(8, 5), **parts), [torch.randint(50, (3, 9))]


def whisper():
    def forward(parts, mels, tokens):
        return parts.model(mels, decoder_input_ids=tokens, decoder_attention_mask=tokens >= 0, use_cache=False).logits

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=60,
        num_mel_bins=10,
        d_model=16,
        max_source_positions=12,
        init_std=0.2,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    )
    model = transformers.WhisperForConditionalGeneration(config)
    return Lambda(forward, model=model), [torch.randn(2, 10, 24), torch.randint(60, (2, 5))]


def llama():
    def forward(parts, tokens, mask):
        return parts.model(input_ids=tokens, attention_mask=mask, use_cache=False).logits

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=60, num_hidden_layers=2, initializer_range=0.2, **sizes)
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    return Lambda(forward, model=transformers.LlamaForCausalLM(config)), [torch.randint(60, (2, 7)), mask]


def video_resnet():
    video = torchvision.models.video.resnet
    stem = nn.Sequential(nn.Conv3d(3, 8, (3, 5, 5), (1, 2, 2), (1, 2, 2)), nn.MaxPool3d((1, 3, 3), (1, 2, 2)))
    blocks = [video.BasicBlock(8, 8, video.Conv3DSimple), video.BasicBlock(8, 8, video.Conv2Plus1D)]
    model = nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 10))
    return model, [torch.randn(2, 3, 4, 24, 24)]


def swin():
    model = torchvision.models.SwinTransformer([2, 2], 16, [2, 1], [2, 2], [4, 4], num_classes=10)
    return model, [torch.randn(1, 3, 20, 20)]


def optical_flow():
    """A wide image, warped by a small predicted shift. Its coordinates do not fit f16."""

    def forward(parts, image):
        grid = functional.affine_grid(torch.eye(2, 3)[None], image.shape, align_corners=False)
        return functional.grid_sample(image, grid + parts.flow(image).permute(0, 2, 3, 1) / 100, align_corners=False)

    return Lambda(forward, flow=nn.Conv2d(3, 2, 3, padding=1)), [torch.randn(1, 3, 4, 640)]


BUILDERS = [detector, segmenter, diffusion_unet, tagger, whisper, llama, video_resnet, swin, optical_flow]
# Rounding may change which boxes are the best.
F32_ONLY = [detector, mask_rcnn]
# From opset 23 on, the dynamo exporter writes Attention and RMSNormalization as single nodes.
EXPORTS = [(build, exporter, 20) for build in BUILDERS for exporter in ("torchscript", "dynamo")]
EXPORTS += [(llama, "dynamo", 23), (mask_rcnn, "torchscript", 17)]


def export_options(exporter, inputs):
    if exporter == "dynamo":
        return {"dynamo": True, "verbose": False}
    # With every size free, the model keeps its shape arithmetic.
    free = {f"input_{index}": list(range(tensor.dim())) for index, tensor in enumerate(inputs)}
    return {"dynamo": False, "input_names": list(free), "dynamic_axes": free}


@pytest.mark.parametrize(("build", "exporter", "opset"), EXPORTS)
def test_export_matches_onnxruntime(build, exporter, opset, save, outputs_of, tmp_path):
    torch.manual_seed(0)
    model, inputs = build()
    path = tmp_path / "model.onnx"
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        original = model.eval()(*inputs)
        torch.onnx.export(model, tuple(inputs), path, opset_version=opset, **export_options(exporter, inputs))
    arrays = [tensor.numpy() for tensor in inputs]
    expected = reference(onnx.load(path), *arrays)
    for wanted, from_torch in zip(expected, original if isinstance(original, tuple) else [original], strict=True):
        assert relative_error(wanted, from_torch.numpy()) < 1e-4, "the export is at fault"

    files = [save(f"input_{index}.npy", array) for index, array in enumerate(arrays)]
    for precision in ["f32"] if build in F32_ONLY else ["f32", "f16"]:
        for got, wanted in zip(outputs_of(path, *files, "--precision", precision), expected, strict=True):
            assert relative_error(got, wanted) < TOLERANCES[precision], precision
