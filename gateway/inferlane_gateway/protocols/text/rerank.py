"""Translates Cohere's request to rerank into a cross-encoder's inputs, and the scores into its response."""

from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from inferlane_gateway.protocols.oip.responses import Body
from inferlane_gateway.protocols.oip.tensors import invalid
from inferlane_gateway.protocols.text.bodies import JsonBody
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
from inferlane_schemas.wire.text import QUERY, SCORE, TEXT


class _Document(Struct):
    text: str


class _Keys(CommonKeys, kw_only=True):
    query: str
    documents: list[str | _Document]
    top_n: Positive | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Positive | None = None
    max_chunks_per_doc: Positive | None = None
    rank_fields: list[str] | None = None


_DECODER = msgspec.json.Decoder(_Keys)


class RerankCall:
    def __init__(self, body: bytearray) -> None:
        keys = self.keys = decode(_DECODER, body, "a request to rerank")
        check_count(keys.documents, "documents")
        if keys.rank_fields not in (None, [TEXT]):
            raise invalid('rank_fields can only be ["text"]; put all that is to be ranked in that field')
        if keys.max_chunks_per_doc not in (None, 1):
            raise invalid("max_chunks_per_doc can only be 1; send each chunk as a document")
        texts = [each if isinstance(each, str) else each.text for each in keys.documents]
        self._feed = {QUERY: np.array([keys.query], object), TEXT: np.array(texts, object)}
        self._rows = len(texts)
        self._to_return = texts if keys.return_documents else []
        keys.query, keys.documents = "", []

    def take_feed(self, info: ModelInfo) -> Feed:
        check_gives(info, SCORE)
        keys, truncate = self.keys, self.keys.truncate
        if keys.max_tokens_per_doc and not (info.text and info.text.max_tokens <= keys.max_tokens_per_doc):
            limit = f" of {info.text.max_tokens} tokens" if info.text else ""
            raise invalid(
                f"model {quoted(info.name)} can cut only at its own limit{limit}, and max_tokens_per_doc is "
                f"{keys.max_tokens_per_doc}; leave that key out"
            )
        if truncate is None and (keys.max_tokens_per_doc or keys.max_chunks_per_doc):
            truncate = True
        feed, self._feed = self._feed, {}
        return feed | options(info, truncate)

    def response(self, outputs: dict[str, Any]) -> Body:
        logits = checked_output(self.keys.model, outputs, SCORE, self._rows, rank=1).astype(np.float64)
        # The logistic function, in a form that cannot overflow. It rounds to 1, so the logits give the order.
        scores = np.exp(-np.logaddexp(0, -logits)).tolist()
        texts, self._to_return = self._to_return, []
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if texts else {})
            for index in np.argsort(-logits, kind="stable")[: self.keys.top_n].tolist()
        ]
        meta = {"tokens": {"input_tokens": token_count(outputs)}}
        return JsonBody(msgspec.json.encode({"results": results, "meta": meta}))
