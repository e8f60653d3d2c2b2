"""The image processors of transformers that can be followed, and the defaults of each."""

from dataclasses import dataclass
from typing import Any, Literal

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_BICUBIC = {"resample": 3}
_CROP = {"do_center_crop": True, "crop_size": 224}
_EDGES = {"size": {"shortest_edge": 800, "longest_edge": 1333}, "do_pad": True}


@dataclass(frozen=True)
class Processor:
    """A processor reads only the keys in its `defaults`, and those that every processor reads."""

    # What a `size` of one number means: both edges, the shorter edge, ConvNeXt's crop, or DETR's limits.
    sizing: Literal["square", "shorter", "convnext", "detr"]
    defaults: dict[str, Any]
    # The values of `model_type` in config.json that choose it, where its own file names no class.
    model_types: tuple[str, ...] = ()
    # It rounds both edges down to a multiple of this.
    step: int = 1


# By the name of the class, less "ImageProcessor". Each was compared with transformers 4.57.
PROCESSORS = {
    "ViT": Processor("square", _HALVES | {"size": 224}, ("vit", "vit_mae", "vit_msn", "swin", "swinv2")),
    "Siglip": Processor("square", _HALVES | _BICUBIC | {"size": 224}, ("siglip",)),
    "Blip": Processor("square", _OPENAI | _BICUBIC | {"size": 384}, ("blip",)),
    "Segformer": Processor("square", _IMAGENET | {"size": 512}, ("segformer",)),
    "DeiT": Processor("square", _HALVES | _BICUBIC | _CROP | {"size": 256}, ("deit",)),
    "Beit": Processor("square", _HALVES | _BICUBIC | _CROP | {"size": 256}, ("beit",)),
    "CLIP": Processor(
        "shorter", _OPENAI | _BICUBIC | _CROP | {"size": 224, "use_square_size": False}, ("clip",)
    ),
    "Bit": Processor("shorter", _OPENAI | _BICUBIC | _CROP | {"size": 224}, ("bit", "dinov2")),
    "MobileNetV1": Processor("shorter", _HALVES | _CROP | {"size": 256}, ("mobilenet_v1",)),
    "MobileNetV2": Processor("shorter", _HALVES | _CROP | {"size": 256}, ("mobilenet_v2",)),
    "MobileViT": Processor(
        "shorter",
        _CROP | {"size": 224, "crop_size": 256, "do_flip_channel_order": True},
        ("mobilevit", "mobilevitv2"),
    ),
    "ConvNext": Processor(
        "convnext",
        _HALVES | {"size": 384, "crop_pct": 0.875},
        ("convnext", "convnextv2", "resnet", "regnet", "cvt"),
    ),
    "Detr": Processor("detr", _IMAGENET | _EDGES, ("detr", "table-transformer")),
    "ConditionalDetr": Processor("detr", _IMAGENET | _EDGES, ("conditional_detr",)),
    "DeformableDetr": Processor("detr", _IMAGENET | _EDGES, ("deformable_detr",)),
    "Yolos": Processor("detr", _IMAGENET | _EDGES, ("yolos",), step=16),
    "RTDetr": Processor(
        "detr",
        _IMAGENET | {"size": {"height": 640, "width": 640}, "do_normalize": False, "do_pad": False},
        ("rt_detr",),
    ),
}
