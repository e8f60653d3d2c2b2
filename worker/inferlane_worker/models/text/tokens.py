"""Checks a request's text and options, and gives the tokens of each of its rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError, choices, quoted
from inferlane_schemas.wire import text as ports
from inferlane_schemas.wire.sizes import describe
from inferlane_worker.models.text_recipe import TextRecipe

# The worker does not know who is calling, so this names each caller's way.
_CUT = (
    "to cut it, set text.truncate in the model's table, or, if you call the model and not a pipeline, "
    'pass "truncate": true (for send, --truncate)'
)


class Row(NamedTuple):
    ids: list[int]
    # Which text of a pair each token is from; empty for all from the first.
    types: list[int]


def _invalid(message: str) -> InferenceError:
    return InferenceError(INVALID_INPUT, message)


def _mistyped(name: str, expected: str, value: Array) -> InferenceError:
    return _invalid(
        f"input {quoted(name)}: expected {expected}, got {describe(dtype_name(value), value.shape)}"
    )


def read_flag(feed: Mapping[str, Array], name: str, default: bool) -> bool:
    if (value := feed.get(name)) is None:
        return default
    if value.size != 1 or value.dtype != bool:
        raise _mistyped(name, "True or False", value)
    return bool(value.item())


def _strings(feed: Mapping[str, Array], name: str) -> list[str]:
    if (value := feed.get(name)) is None:
        raise _invalid(f"is missing input {quoted(name)}")
    # Triton's clients send [N,1].
    if value.size and (value.dtype != object or value.shape[1:] not in ((), (1,))):
        raise _mistyped(name, "a string or a list of strings", value)
    strings: list[str] = value.ravel().tolist()
    return strings


def rows_of(recipe: TextRecipe, feed: Mapping[str, Array]) -> list[Row]:
    """Raises InferenceError, whose message follows the model's name."""
    is_pair = recipe.info.output == ports.SCORE
    known = [ports.QUERY, ports.TEXT] if is_pair else [ports.TEXT, ports.PROMPT]
    if ports.TOKEN_IDS in feed and not is_pair:
        known = [ports.TOKEN_IDS, ports.LENGTHS]
    known += (ports.TRUNCATE, ports.COUNT_TOKENS)
    for name in feed.keys() - known:
        raise _invalid(f"takes no input {quoted(name)} beside {quoted(known[0])}; {choices(name, known)}")
    limit, truncate = recipe.info.max_tokens, read_flag(feed, ports.TRUNCATE, recipe.truncate)
    if ports.TOKEN_IDS in feed:
        given = _given_tokens(recipe, feed)
        # The last token closes the text, and a tokenizer's cut would keep it too.
        rows = [Row(ids[:-1][: limit - 1] + ids[-1:] if truncate else ids, []) for ids in given]
    else:
        rows = _encoded(recipe, _pairs(feed) if is_pair else _texts(recipe, feed), truncate)
    for index, row in enumerate(rows):
        which = f"text {index}" if len(rows) > 1 else "the text"
        if len(row.ids) > limit:
            message = f"takes {limit} tokens, and {which} has {len(row.ids)}; {_CUT}"
            raise InferenceError(TOO_LARGE, message)
        if not row.ids:
            raise _invalid(f"has no tokens for {which}, and so nothing to run")
    return rows


def _texts(recipe: TextRecipe, feed: Mapping[str, Array]) -> list[str]:
    names = _strings(feed, ports.PROMPT) if ports.PROMPT in feed else [recipe.default_prompt]
    if len(names) != 1:
        raise _mistyped(ports.PROMPT, "one name", feed[ports.PROMPT])
    if names[0] and names[0] not in recipe.prompts:
        advice = (
            choices(names[0], recipe.prompts) if recipe.prompts else "its folder gives none that can be used"
        )
        raise _invalid(f"has no prompt {quoted(names[0])}; {advice}")
    texts = [recipe.prompts.get(names[0], "") + text for text in _strings(feed, ports.TEXT)]
    texts = [text.strip() for text in texts] if recipe.strips else texts
    return [text.lower() for text in texts] if recipe.lower_case else texts


def _pairs(feed: Mapping[str, Array]) -> list[tuple[str, str]]:
    queries, texts = _strings(feed, ports.QUERY), _strings(feed, ports.TEXT)
    if len(queries) not in (1, len(texts)):
        raise _invalid(f"got {len(queries)} queries for {len(texts)} texts; send one, or one for each")
    return list(zip(queries * len(texts) if len(queries) == 1 else queries, texts, strict=True))


def _encoded(recipe: TextRecipe, inputs: list[str] | list[tuple[str, str]], truncate: bool) -> list[Row]:
    from tokenizers import Truncation

    # A query counts once for each text, since it is tokenised with each.
    size = sum(len(each) if isinstance(each, str) else sum(map(len, each)) for each in inputs)
    if size > ports.MAX_TEXT_BYTES:
        message = (
            f"takes {ports.MAX_TEXT_BYTES} characters in a request, and got {size}; send fewer at a time"
        )
        raise InferenceError(TOO_LARGE, message)
    cut = Truncation(recipe.info.max_tokens, direction=recipe.cut_side) if truncate else None
    try:
        encodings = recipe.tokenizer.encode_batch(inputs, padding=None, truncation=cut)
    except Exception as error:
        raise _invalid(f"cannot tokenise this text: {str(error)[:300]}") from None
    return [Row(each.ids, each.type_ids) for each in encodings]


def _given_tokens(recipe: TextRecipe, feed: Mapping[str, Array]) -> list[list[int]]:
    ids = feed[ports.TOKEN_IDS]
    lengths = feed.get(ports.LENGTHS, np.array([ids.size]))
    for name, value in ((ports.TOKEN_IDS, ids), (ports.LENGTHS, lengths)):
        if value.ndim != 1 or (value.size and value.dtype.kind not in "iu"):
            raise _mistyped(name, "a list of whole numbers", value)
    counts = lengths.tolist()
    if min(counts, default=0) < 0 or sum(counts) != ids.size:
        raise _invalid(f"got {ids.size} token_ids, and lengths that do not add up to that")
    if len(strays := ids[(ids < 0) | (ids >= recipe.vocabulary)]):
        raise _invalid(f"has tokens 0 to {recipe.vocabulary - 1}, and got {strays[0]}; use its own tokenizer")
    return [row.tolist() for row in np.split(ids, np.cumsum(counts[:-1], dtype=int))][: len(counts)]
