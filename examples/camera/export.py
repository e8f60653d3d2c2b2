"""Exports facebook/detr-resnet-50 (Apache-2.0) to the given folder. `fetch.py` installs what this needs."""

import re
import shutil
import sys
import warnings
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

REPOSITORY = "facebook/detr-resnet-50"
# The checkpoint's backbone is timm's ResNet-50, and timm needs torchvision. transformers has the same
# network under other names, so renaming the weights saves installing both.
_RENAMES = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"layer(\d)\.": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def _renamed(name):
    for old, new in _RENAMES.items():
        name = re.sub(old, new, name)
    return name


def load():
    config = DetrConfig.from_pretrained(REPOSITORY)
    config.use_timm_backbone = config.use_pretrained_backbone = False
    config.backbone = config.backbone_kwargs = None
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    model = DetrForObjectDetection(config)
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    model.load_state_dict({_renamed(name): tensor for name, tensor in weights.items()})
    return model.eval()


class _Heads(torch.nn.Module):
    """Only the two outputs that detection needs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        outputs = self.model(pixel_values)
        return outputs.logits, outputs.pred_boxes


def export(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / name)
    axes = {"pixel_values": {0: "N", 2: "H", 3: "W"}, "logits": {0: "N"}, "pred_boxes": {0: "N"}}
    # The tracer warns of each check of a shape in transformers.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Heads(load()).eval(),
            (torch.zeros(1, 3, 64, 96),),
            folder / "model.onnx",
            input_names=["pixel_values"],
            output_names=["logits", "pred_boxes"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    export(Path(sys.argv[1]))
