"""A tiny text encoder in a folder as sentence-transformers publishes one, and what it should answer."""

import json
import string

import numpy as np

from tests.support.graphs import bare, normal, parse, save

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase, *"дж家:"]
MAX_TOKENS = 64
_INPUTS = "int64[N,S] input_ids, int64[N,S] attention_mask, int64[N,S] token_type_ids"
# Each token's vector gets the sum of its row's real tokens, so that padding which leaks in is seen.
_BODY = """words = Gather(table, input_ids) kinds = Gather(types, token_type_ids) own = Add(words, kinds)
    real = Cast<to=1>(attention_mask) column = Unsqueeze(real, two) seen = Mul(own, {mask})
    total = ReduceSum(seen, one) mixed = Mul(total, tenth) sum = Add(own, mixed) hidden = Tanh(sum)"""


def encoder(scores=False, leaks=False, length="S"):
    head = "first = Gather<axis=1>(hidden, zero) logits = MatMul(first, weight)" if scores else ""
    outputs = "float[N,1] logits" if scores else "float[N,S,8] hidden"
    text = f"({_INPUTS}) => ({outputs}) {{ {_BODY.format(mask='tenth' if leaks else 'column')} {head} }}"
    weights = {"table": normal(len(WORDS), 8), "types": normal(2, 8, seed=1), "weight": normal(8, 1, seed=2)}
    return parse(text.replace(",S", f",{length}"), one=[1], two=[2], zero=0, tenth=0.1, **weights)


def _tokenizer():
    def template(*items):
        kinds = {"A": "Sequence", "B": "Sequence"}
        return [
            {kinds.get(item, "SpecialToken"): {"id": item, "type_id": int(n > 2)}}
            for n, item in enumerate(items)
        ]

    special = {
        word: {"id": word, "ids": [WORDS.index(word)], "tokens": [word]} for word in ("[CLS]", "[SEP]")
    }
    return {
        "version": "1.0",
        "model": {
            "type": "WordLevel",
            "vocab": {word: n for n, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
        "pre_tokenizer": {"type": "Whitespace"},
        # As in published files, whose own cutting must not apply.
        "truncation": {"direction": "Right", "max_length": 6, "strategy": "LongestFirst", "stride": 0},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template("[CLS]", "A", "[SEP]"),
            "pair": template("[CLS]", "A", "[SEP]", "B", "[SEP]"),
            "special_tokens": special,
        },
    }


def text_folder(folder, model=None, pooling="mean_tokens", modules=("Pooling", "Normalize"), **files):
    """`files` replace or add JSON files by their stems. Without `pooling`, it is a plain export."""
    (folder / "onnx").mkdir(parents=True)
    save(model or encoder(), folder / "onnx")
    contents = {
        "tokenizer": _tokenizer(),
        "config": {"max_position_embeddings": 512},
        "tokenizer_config": {"model_max_length": MAX_TOKENS},
    }
    if pooling:
        (folder / "1_Pooling").mkdir()
        kinds = enumerate(("Transformer", *modules))
        contents["modules"] = [
            {"path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"} for n, kind in kinds
        ]
        contents["1_Pooling/config"] = {
            f"pooling_mode_{pooling}": True,
            "pooling_mode_weightedmean_tokens": False,
        }
    for stem, content in (contents | files).items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def tokens_of(text):
    """For a text whose words have spaces between them."""
    return [2, *(WORDS.index(word) if word in WORDS else 1 for word in text.split()), 3]


def raw_output(ids, types=None, model=None):
    feed = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": types or [0] * len(ids)}
    [output] = bare(model or encoder())({name: np.array([row]) for name, row in feed.items()}).values()
    return output[0]


def embedding_of(text, model=None):
    """`text` may be a list of tokens. With mean pooling, normalised."""
    mean = raw_output(tokens_of(text) if isinstance(text, str) else text, model=model).mean(axis=0)
    return mean / np.linalg.norm(mean)


def score_of(query, text):
    first, second = tokens_of(query), tokens_of(text)[1:]
    return raw_output(first + second, [0] * len(first) + [1] * len(second), encoder(scores=True))[0]
