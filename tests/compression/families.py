"""Popular architectures with small random weights. Run it to print the table of the docs."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb.nn import main_output
from fastsb.training import Likelihood

WORDS, CLASSES = 50, 5


@functools.cache
def vision():
    """Import torchvision's models from the folder that `make test-full` installs them in.

    Its wheels describe two operators that they cannot load beside a CPU build of torch.
    """
    import transformers.modeling_utils  # noqa: F401

    with mock.patch.object(sys, "path", [*sys.path, str(Path(sys.prefix) / "vision")]):
        try:
            return pytest.importorskip("torchvision").models
        except RuntimeError:
            schema = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", schema)
            return pytest.importorskip("torchvision").models


def hugging_face(name, config, **sizes):
    import transformers

    return getattr(transformers, name)(getattr(transformers, config)(**sizes))


def images(side):
    return lambda rows, longer=0: torch.randn(rows, 3, side, side)


def tokens(rows, longer=0):
    """The rows have several lengths, and are padded at the end."""
    ids = torch.randint(3, WORDS, (rows, length := 9 + longer))
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 3
    return {"input_ids": ids, "attention_mask": mask.long()}


def with_decoder(inputs):
    def both(rows, longer=0):
        return inputs(rows, longer) | {
            "decoder_input_ids": torch.randint(3, WORDS, (rows, 5 + longer))
        }

    return both


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def twice(inputs, outputs):
            first = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
            return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU(True))

        self.down = nn.ModuleList([twice(3, 8), twice(8, 16), twice(16, 24)])
        self.up = nn.ModuleList(nn.ConvTranspose2d(i, o, 2, 2) for i, o in ((24, 16), (16, 8)))
        self.merge, self.out = (
            nn.ModuleList([twice(32, 16), twice(16, 8)]),
            nn.Conv2d(8, CLASSES, 1),
        )

    def forward(self, x):
        skips = [self.down[0](x)]
        for layer in self.down[1:]:
            skips.append(layer(F.max_pool2d(skips[-1], 2)))
        h = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            h = merge(torch.cat([skips.pop(), up(h)], 1))
        return self.out(h)


def efficient_net():
    block = vision().efficientnet.MBConvConfig
    stages = [block(1, 3, 1, 16, 16, 1), block(4, 3, 2, 16, 24, 2), block(4, 5, 2, 24, 32, 2)]
    return vision().EfficientNet(stages, 0.2, num_classes=CLASSES)


def reg_net():
    sizes = {"depth": 5, "w_0": 16, "w_a": 12.0, "w_m": 2.0, "group_width": 8, "se_ratio": 0.25}
    return vision().RegNet(vision().regnet.BlockParams.from_init_params(**sizes), CLASSES)


def conv_next():
    block = vision().convnext.CNBlockConfig
    return vision().ConvNeXt([block(16, 32, 2), block(32, None, 2)], num_classes=CLASSES)


def mobile_net():
    stages = [[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 2]]
    return vision().MobileNetV2(CLASSES, inverted_residual_setting=stages)


def deep_lab():
    backbone = vision().ResNet(vision().resnet.BasicBlock, [1, 2, 1, 1])
    features = vision()._utils.IntermediateLayerGetter(backbone, {"layer1": "aux", "layer2": "out"})
    heads = vision().segmentation.deeplabv3.DeepLabHead(128, CLASSES, (2, 3))
    return vision().segmentation.DeepLabV3(
        features, heads, vision().segmentation.fcn.FCNHead(64, CLASSES)
    )


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 3)


def padded_states(rows, longer=0):
    return {
        "src": torch.randn(rows, 9 + longer, 16),
        "src_key_padding_mask": tokens(rows, longer)["attention_mask"] == 0,
    }


LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
SPECIAL = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT, PATCHES = LAYERS | SPECIAL, LAYERS | {"image_size": 16, "patch_size": 4}


def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    both |= {
        "d_model": 32,
        "num_mel_bins": 8,
        "max_source_positions": 10,
        "decoder_start_token_id": 1,
    }
    both |= {"max_target_positions": 32, "begin_suppress_tokens": None}
    return hugging_face("WhisperForConditionalGeneration", "WhisperConfig", **both, **SPECIAL)


class Family(NamedTuple):
    """`inputs` takes a number of rows, and a number of further tokens."""

    build: Callable
    inputs: Callable
    generates: bool = False


def language_model(name, **sizes):
    return Family(
        lambda: hugging_face(f"{name}ForCausalLM", f"{name}Config", **TEXT, **sizes), tokens, True
    )


def text_classifier(name, **sizes):
    return Family(
        lambda: hugging_face(f"{name}ForSequenceClassification", f"{name}Config", **sizes), tokens
    )


FAMILIES = {
    "ResNet": Family(
        lambda: vision().ResNet(vision().resnet.BasicBlock, [2, 2, 1, 1], CLASSES), images(32)
    ),
    "MobileNet": Family(mobile_net, images(32)),
    "EfficientNet": Family(efficient_net, images(32)),
    "RegNet": Family(reg_net, images(32)),
    "ConvNeXt": Family(conv_next, images(32)),
    "DenseNet": Family(lambda: vision().DenseNet(8, (2, 3), 16, num_classes=CLASSES), images(32)),
    "ShuffleNet": Family(
        lambda: vision().ShuffleNetV2([2, 2, 2], [24, 32, 48, 64, 96], CLASSES), images(32)
    ),
    "DeiT": Family(
        lambda: hugging_face("DeiTForImageClassification", "DeiTConfig", **PATCHES), images(16)
    ),
    "torchvision's ViT": Family(
        lambda: vision().VisionTransformer(16, 4, 3, 4, 32, 48, num_classes=CLASSES), images(16)
    ),
    "Swin": Family(
        lambda: vision().SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=CLASSES),
        images(32),
    ),
    "U-Net": Family(UNet, images(16)),
    "DeepLab": Family(deep_lab, images(32)),
    "nn.TransformerEncoder": Family(encoder, padded_states),
    "BERT": text_classifier("Bert", **TEXT),
    "DistilBERT": text_classifier(
        "DistilBert", dim=32, hidden_dim=48, n_layers=3, n_heads=4, **SPECIAL
    ),
    "ModernBERT": text_classifier("ModernBert", cls_token_id=1, sep_token_id=2, **TEXT),
    "GPT-2": Family(
        lambda: hugging_face(
            "GPT2LMHeadModel", "GPT2Config", n_embd=32, n_layer=3, n_head=4, **SPECIAL
        ),
        tokens,
        True,
    ),
    "Llama": language_model("Llama"),
    "Llama with grouped queries": language_model("Llama", num_key_value_heads=2),
    "Qwen": language_model("Qwen3", num_key_value_heads=2, head_dim=8),
    "T5": Family(
        lambda: hugging_face(
            "T5ForConditionalGeneration",
            "T5Config",
            d_model=32,
            d_kv=8,
            d_ff=48,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
            **SPECIAL,
        ),
        with_decoder(tokens),
        True,
    ),
    "Whisper": Family(
        whisper, with_decoder(lambda rows, _: {"input_features": torch.randn(rows, 8, 20)}), True
    ),
    "CLIP": Family(
        lambda: hugging_face(
            "CLIPModel", "CLIPConfig", text_config=TEXT, vision_config=PATCHES, projection_dim=16
        ),
        lambda rows, longer=0: tokens(rows, longer) | {"pixel_values": images(16)(rows)},
    ),
}


class SmallOutputs(Likelihood):
    """This is a loss that suits any of the models."""

    def log_prob(self, outputs, y):
        return -(main_output(outputs) - 1).square().flatten(1).mean(1)


def converted(name):
    torch.manual_seed(0)
    return fastsb.convert(FAMILIES[name].build(), FAMILIES[name].inputs(4), max_flops=0.5)


def table_row(name, report):
    kinds = [
        k for k in ("channels", "heads", "blocks") if any(k in label[:12] for label in report.gated)
    ]
    return f"| {name} | {', '.join(kinds)} | {report.gateable_flops:.0%} |"


if __name__ == "__main__":
    print("\n".join(table_row(name, converted(name).report) for name in FAMILIES))
