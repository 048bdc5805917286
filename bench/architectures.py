"""The survey's networks, each with its batch size."""

from collections.abc import Callable
from functools import partial

import timm
import torch
import transformers as hf
from torch import nn
from torchvision import models as vision

import networks
from models import RECIPES, Inputs, Recipe, random_images, with_positive_biases


def noise(**shapes: tuple[int, ...]) -> Callable[[int], Inputs]:
    return lambda batch: {name: torch.randn(batch, *shape) for name, shape in shapes.items()}


def tokens(count: int) -> Callable[[int], Inputs]:
    return lambda batch: {"input_ids": torch.randint(1000, (batch, count))}


def classifier(create: Callable[..., nn.Module], *arguments: object, **options: object) -> Recipe:
    return Recipe(partial(create, *arguments, **options), random_images)


def first_of(create: Callable[[], nn.Module], inputs: Callable[[int], Inputs]) -> Recipe:
    return Recipe(lambda: networks.First(create()), inputs)


def llama() -> nn.Module:
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 12, "num_key_value_heads": 4}
    return hf.LlamaModel(hf.LlamaConfig(vocab_size=1000, num_hidden_layers=6, use_cache=False, **sizes))


def gpt2() -> nn.Module:
    return hf.GPT2Model(hf.GPT2Config(n_layer=6, use_cache=False))


def conformer() -> nn.Module:
    return hf.Wav2Vec2BertModel(hf.Wav2Vec2BertConfig(num_hidden_layers=4))


def with_shifts(name: str) -> nn.Module:
    return with_positive_biases(timm.create_model(name))


def whisper() -> nn.Module:
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    return hf.WhisperModel(hf.WhisperConfig(decoder_layers=1, decoder_attention_heads=8, **sizes)).encoder


def wav2vec2() -> nn.Module:
    model = hf.Wav2Vec2Model(hf.Wav2Vec2Config())
    normed = model.encoder.pos_conv_embed.conv  # its weight norm is for training, and cannot be saved
    plain = model.encoder.pos_conv_embed.conv = nn.Conv1d(768, 768, 128, padding=64, groups=16)
    plain.load_state_dict({"weight": normed.weight, "bias": normed.bias})
    return model


def deeplab() -> nn.Module:
    model = vision.segmentation.deeplabv3_resnet50(weights_backbone=None)
    for block in model.backbone.modules():
        if isinstance(block, vision.resnet.Bottleneck):
            nn.init.zeros_(block.bn3.weight)  # see imitate_training
    model.classifier[0].convs[-1][2] = (
        nn.Identity()
    )  # noise pools to almost one value, whose rounding this norm magnifies
    return model


def mixer() -> nn.Module:
    model = timm.create_model("mixer_s16_224")
    model.head.reset_parameters()  # a new one is all zeros, which would hide any error
    return model


def hifigan() -> nn.Module:
    return hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(initializer_range=0.03))


VIDEO = noise(video=(3, 16, 112, 112))
LARGE_IMAGES = noise(images=(3, 512, 512))

SURVEY: dict[str, tuple[Recipe, int]] = {
    "resnext50": (classifier(vision.resnext50_32x4d, zero_init_residual=True), 32),
    "diffusion_unet": (Recipe(networks.DiffusionUnet, noise(latents=(4, 64, 64), time=(1, 128))), 8),
    "r3d18": (Recipe(vision.video.r3d_18, VIDEO), 8),
    "rrdb": (Recipe(networks.Rrdb, noise(images=(3, 256, 256))), 1),
    "densenet121": (classifier(vision.densenet121), 32),
    "resnet50": (RECIPES["resnet50"], 256),
    "bert_base": (RECIPES["bert_base"], 32),
    "vit_b16": (RECIPES["vit_b16"], 32),
    **{
        name: (RECIPES[name], 32)
        for name in ("resnet18", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "googlenet")
    },
    "vgg11": (classifier(vision.vgg11), 32),
    "regnet_y": (classifier(timm.create_model, "regnety_016"), 32),
    "shufflenet_v2": (classifier(lambda: with_positive_biases(vision.shufflenet_v2_x1_0())), 32),
    "squeezenet": (classifier(vision.squeezenet1_1), 32),
    "cspdarknet53": (classifier(timm.create_model, "cspdarknet53"), 32),
    "swin_tiny": (classifier(timm.create_model, "swin_tiny_patch4_window7_224"), 32),
    "mixer_s16": (classifier(mixer), 32),
    "r2plus1d18": (Recipe(vision.video.r2plus1d_18, VIDEO), 8),
    "deeplab_v3": (first_of(deeplab, LARGE_IMAGES), 4),
    "retinanet": (Recipe(networks.RetinaNet, LARGE_IMAGES), 4),
    "wav2vec2": (first_of(wav2vec2, noise(samples=(80000,))), 8),
    "whisper_encoder": (first_of(whisper, noise(features=(80, 3000))), 8),
    "hifigan": (first_of(hifigan, noise(spectrogram=(256, 80))), 4),
    "t5_encoder": (first_of(lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=1000)), tokens(256)), 16),
    "llama_prefill": (first_of(llama, tokens(2048)), 1),
    "gpt2_prefill": (first_of(gpt2, tokens(1024)), 4),
    "conformer": (first_of(conformer, noise(features=(500, 160))), 8),
    "segformer": (first_of(lambda: hf.SegformerForSemanticSegmentation(hf.SegformerConfig()), LARGE_IMAGES), 4),
    "mobilevit": (Recipe(partial(with_shifts, "mobilevit_s"), noise(images=(3, 256, 256))), 32),
    "hrnet": (classifier(with_shifts, "hrnet_w18_small"), 32),
}
