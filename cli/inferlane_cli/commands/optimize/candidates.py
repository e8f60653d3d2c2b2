"""The ways in which a model might be made faster."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import onnx
from onnx import ModelProto
from onnxruntime.quantization import QuantType, quantize_dynamic

from inferlane_cli.commands.optimize.blocks import in_blocks
from inferlane_cli.commands.optimize.graphs import for_quantizing, layers_of, optimized
from inferlane_cli.commands.optimize.quantizing import Quantizer
from inferlane_cli.commands.optimize.stem import fold_stems
from inferlane_schemas.arrays.tensors import Feed
from inferlane_worker.devices.saturation import mark_full_range, sums_saturate

# Builds one candidate, or gives None if the method does not apply. The runtime's tools may raise anything.
Maker = Callable[[], ModelProto | None]


def candidates(proto: ModelProto, feeds: Sequence[Feed], folder: Path) -> dict[str, Maker]:
    @cache
    def folded() -> ModelProto:
        fold_stems(prepared := for_quantizing(proto, folder))
        return onnx.shape_inference.infer_shapes(prepared)

    @cache
    def quantizer() -> Quantizer:
        return Quantizer(folded(), feeds)

    def mostly_products() -> bool:
        layers = layers_of(folded())
        sizes = [(layer.node.op_type != "Conv", layer.weight.ByteSize()) for layer in layers]
        return 2 * sum(size for product, size in sizes if product) > sum(size for _, size in sizes)

    def static(clipped: bool) -> ModelProto | None:
        if not layers_of(folded()):
            return None
        calibration = quantizer().calibration
        return quantizer().throughout(calibration.clipped if clipped else calibration.full)

    def dynamic() -> ModelProto | None:
        if not (mostly_products() or any(node.op_type == "LSTM" for node in proto.graph.node)):
            return None
        onnx.save(folded(), folder / "folded.onnx")
        quantize_dynamic(
            folder / "folded.onnx",
            folder / "dynamic.onnx",
            op_types_to_quantize=["MatMul", "LSTM"],
            per_channel=True,
            reduce_range=sums_saturate(),
            weight_type=QuantType.QInt8,
        )
        quantized = onnx.load(folder / "dynamic.onnx")
        if not sums_saturate():
            mark_full_range(quantized)
        return quantized

    return {
        "graph": lambda: optimized(proto, "EXTENDED", folder),
        "int8": lambda: static(clipped=False),
        "int8-clipped": lambda: static(clipped=True),
        "int8-products": lambda: quantizer().products_only() if mostly_products() else None,
        "int8-blocks": lambda: in_blocks(folded()) if mostly_products() else None,
        "int8-dynamic": dynamic,
    }


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the runtime's tools, whose advice is meant for programmers who call them."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
