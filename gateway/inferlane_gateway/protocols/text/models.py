"""Decides from a model's description which of the text routes it can serve."""

from inferlane_gateway.protocols.oip.tensors import invalid
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.text import EMBEDDING, QUERY, SCORE, TEXT

_ROUTES = {EMBEDDING: "/v1/embeddings", SCORE: "/v1/rerank"}
_INPUTS = {EMBEDDING: {TEXT}, SCORE: {QUERY, TEXT}}


def output_for_text(info: ModelInfo) -> str | None:
    """`embedding`, `score`, or None if the model takes no text. A pipeline is judged by its ports' names."""
    if info.text:
        return None if info.text.refusal else info.text.output
    inputs = {port.name for port in info.inputs if not port.optional}
    return next((port.name for port in info.outputs if _INPUTS.get(port.name) == inputs), None)


def why_no_text(info: ModelInfo) -> str:
    reason = (info.text and info.text.refusal) or (
        'serve a folder that has tokenizer.json, or a pipeline from "text" to "embedding"'
    )
    return f"model {quoted(info.name)} takes no text: {reason}"


def check_gives(info: ModelInfo, wanted: str) -> None:
    if not (output := output_for_text(info)):
        raise invalid(why_no_text(info))
    if output != wanted:
        raise invalid(f"model {quoted(info.name)} gives {output}s, not {wanted}s; POST to {_ROUTES[output]}")


def described(name: str) -> dict[str, object]:
    """OpenAI's model object. It must have a time of creation, which no model's description holds."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "inferlane"}
