"""Translates OpenAI's request for embeddings into a model's inputs, and the outputs into its response."""

from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from inferlane_gateway.protocols.oip.responses import Body
from inferlane_gateway.protocols.oip.tensors import invalid
from inferlane_gateway.protocols.text.bodies import embeddings_body
from inferlane_gateway.protocols.text.calls import (
    CommonKeys,
    Positive,
    check_count,
    checked_output,
    decode,
    options,
    token_count,
)
from inferlane_gateway.protocols.text.models import check_gives
from inferlane_schemas.arrays.tensors import Feed
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.text import EMBEDDING, LENGTHS, PROMPT, TEXT, TOKEN_IDS

_Token = Annotated[int, Meta(ge=0, lt=2**31)]


class _Keys(CommonKeys, kw_only=True):
    input: str | list[str | _Token | list[_Token]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    prompt: str | None = None
    # OpenAI's name for the caller's own user. It has no bearing on the answer.
    user: str | None = None


_DECODER = msgspec.json.Decoder(_Keys)


class EmbeddingsCall:
    def __init__(self, body: bytearray) -> None:
        keys = self.keys = decode(_DECODER, body, "a request for embeddings")
        self._feed = _feed_of([keys.input] if isinstance(keys.input, str) else keys.input)
        self._rows = len(self._feed[TEXT if TEXT in self._feed else LENGTHS])
        if keys.prompt is not None:
            self._feed[PROMPT] = np.array([keys.prompt], object)
        keys.input, keys.prompt, keys.user = "", None, None

    def take_feed(self, info: ModelInfo) -> Feed:
        check_gives(info, EMBEDDING)
        feed, self._feed = self._feed, {}
        if info.text:
            self._check_dimensions(info.text.dimensions)
        elif TOKEN_IDS in feed:
            raise invalid(f"model {quoted(info.name)} takes strings, and input has tokens")
        return feed | options(info, self.keys.truncate)

    def response(self, outputs: dict[str, Any]) -> Body:
        keys, tokens = self.keys, token_count(outputs)
        vectors = checked_output(keys.model, outputs, EMBEDDING, self._rows, rank=2)
        # A pipeline need not declare its width, so only its result shows that.
        self._check_dimensions(vectors.shape[1])
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        head: dict[str, object] = {"object": "list", "model": keys.model, "usage": usage}
        return embeddings_body(head, vectors, keys.encoding_format == "base64")

    def _check_dimensions(self, width: int) -> None:
        """A shortened vector is right only for a model trained for that, which its files do not tell."""
        if self.keys.dimensions not in (None, width):
            raise invalid(
                f"model {quoted(self.keys.model)} gives {width} dimensions, not {self.keys.dimensions}; "
                "leave dimensions out, and if the model was trained for shorter vectors, cut them yourself"
            )


def _feed_of(items: list[Any]) -> Feed:
    kinds = set(map(type, items))
    if not kinds:
        raise invalid("input is an empty list; send at least one text")
    if len(kinds) > 1:
        raise invalid("input mixes strings, tokens or lists of tokens; send one kind")
    rows = [items] if int in kinds else items
    check_count(rows, "input")
    if str in kinds:
        return {TEXT: np.array(rows, object)}
    return {
        TOKEN_IDS: np.fromiter(chain.from_iterable(rows), np.int32),
        LENGTHS: np.fromiter(map(len, rows), np.int32),
    }
