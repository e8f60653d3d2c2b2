"""The ports of a model that takes text, beside those of its graph, which take tokens."""

from msgspec.structs import replace

from inferlane_schemas.wire.model_info import ModelInfo, Port

TEXT, QUERY, EMBEDDING, SCORE = "text", "query", "embedding", "score"
# Optional inputs: a flag to cut what is too long, a prompt's name, and a flag to get the output `tokens`.
TRUNCATE, PROMPT, COUNT_TOKENS, TOKENS = "truncate", "prompt", "count_tokens", "tokens"
# In place of text: the tokens of all rows in turn, and how many each row has.
TOKEN_IDS, LENGTHS = "token_ids", "lengths"
# The limits for one request. Its text is tokenised at once, which holds up the worker.
MAX_TEXTS = 4096
MAX_TEXT_BYTES = 4 << 20


def as_text_model(info: ModelInfo) -> ModelInfo:
    """The model as callers who send text see it. It must have `text`."""
    assert info.text
    options = (Port(TRUNCATE, "bool", None, True), Port(PROMPT, "string", None, True))
    inputs = (Port(TEXT, "string", None), *options)
    if info.text.output == SCORE:
        inputs, output = (Port(QUERY, "string", None), *inputs[:2]), Port(SCORE, "float32", ("N",))
    else:
        output = Port(EMBEDDING, "float32", ("N", info.text.dimensions))
    return replace(info, inputs=inputs, outputs=(output,))
