"""Rules for network layers and classical estimators, which are defined to take rows on one axis."""

from collections.abc import Sequence

from inferlane_worker.loading.batch_safety.rules.algebra import MICROSOFT, unchanged
from inferlane_worker.loading.batch_safety.rules.layout import regrouped
from inferlane_worker.loading.batch_safety.rules.sizes import Size, fresh, product, quotient
from inferlane_worker.loading.batch_safety.rules.values import ACROSS, Doubt, Rule, Step, Value, named

ML = "ai.onnx.ml"


def leading(step: Step, positions: Sequence[int] = (0,)) -> Value:
    """Check that these inputs have rows first, and no others any. Returns the first of them."""
    step.rows_only_in(*positions)
    like = step.first_with_rows(positions)
    values = [step.aligned(position, 0, like) for position in positions if step.get(position)]
    # Most of these operators read a lone vector as one row of features.
    if len(values[0].dims) < 2:
        raise Doubt(ACROSS)
    return values[0]


def _same_shape(step: Step, positions: Sequence[int] = (0,)) -> Value:
    source = leading(step, positions)
    return source.reshaped(source.dims)


def _batch_normalization(step: Step) -> Value:
    if step.attribute("training_mode") or any(step.node.output[1:]):
        raise Doubt("is in training mode, where it averages over rows")
    return _same_shape(step)


def _fourier(step: Step) -> Value:
    axes = step.integers(2, "axis") or [-2 if step.opset >= 20 else 1]
    changed = step[0].non_row_axes([*axes, -1])
    return step[0].reshaped(fresh() if axis in changed else size for axis, size in enumerate(step[0].dims))


def _recurrent(step: Step) -> list[Value]:
    if step.attribute("layout"):
        raise Doubt("uses a layout that is not followed")
    like = step.first_with_rows([0, 4, 5, 6])
    source = step.aligned(0, 1, like)
    for position, axis in ((4, 0), (5, 1), (6, 1)):
        if step.get(position):
            step.aligned(position, axis, like)
    directions = 2 if step.attribute("direction") == b"bidirectional" else 1
    state = source.reshaped([directions, source.dims[1], step.attribute("hidden_size") or fresh()])
    return [source.reshaped([source.dims[0], *state.dims]), state, state]


def _optional_rows(step: Step, position: int, rank: int) -> list[int]:
    """A mask or bias carries rows like the other inputs, unless it is shared and broadcast over them."""
    value = step.get(position)
    if value is None or (value.axis is None and (len(value.dims) < rank or value.dims[0] == 1)):
        return []
    if len(value.dims) != rank:
        raise Doubt(ACROSS)
    return [position]


def _attention(step: Step) -> list[Value]:
    query = leading(step, [0, 1, 2, *_optional_rows(step, 3, 4), 4, 5, 6])
    cache = [query.reshaped([query.dims[0], fresh(), fresh(), fresh()]) for _ in range(3)]
    width = step[2].dims[-1]
    if len(query.dims) == 3:
        all_heads = product([width, step.attribute("q_num_heads")])
        width = quotient(all_heads, step.attribute("kv_num_heads")) or fresh()
    return [query.with_size(len(query.dims) - 1, width), *cache]


def _fused_attention(step: Step) -> Value:
    # A vector of lengths has other layouts, in which it holds several numbers for each row.
    source = leading(step, [0, 3, *_optional_rows(step, 5, 4)])
    if step.get(4):
        raise Doubt("keeps a cache in a layout that is not followed")
    widths, packed = step.attribute("qkv_hidden_sizes"), step[1].dims[-1]
    return source.with_size(2, widths[2] if widths else packed // 3 if isinstance(packed, int) else fresh())


def _multi_head_attention(step: Step) -> Value:
    query = leading(step, [0, 1, 2, 4, *_optional_rows(step, 5, 4), 6, 7])
    if step.get(8) or step.get(9):
        raise Doubt("keeps a cache in a layout that is not followed")
    value = step.get(2)
    return query.reshaped([*query.dims[:2], value.dims[2] if value and len(value.dims) == 3 else fresh()])


def _skip_normalization(step: Step) -> list[Value]:
    source = leading(step, [0, *_optional_rows(step, 1, len(step[0].dims))])
    result, statistics = source.reshaped(source.dims), source.with_size(len(source.dims) - 1, 1)
    return [result, statistics, statistics, result]


def _embed_normalization(step: Step) -> list[Value]:
    ids = leading(step, [0, 1, 7, *_optional_rows(step, 8, 2)])
    result = ids.reshaped([*ids.dims, step[2].dims[1]])
    return [result, ids.reshaped(ids.dims[:1]), result]


def _table(step: Step, columns: Size) -> Value:
    source = leading(step)
    return source.reshaped([source.dims[0], columns])


def _classifier(step: Step) -> list[Value]:
    names = ("classlabels_ints", "classlabels_int64s", "classlabels_strings")
    classes = sum(len(step.attribute(name, ())) for name in names)
    # Without probabilities, a support vector machine scores pairs of classes.
    pairs = step.node.op_type == "SVMClassifier" and not step.attribute("prob_a")
    scores = _table(step, fresh() if pairs or classes < 2 else classes)
    return [scores.reshaped(scores.dims[:1]), scores]


def _regressor(step: Step) -> Value:
    return _table(step, step.attribute("targets") or step.attribute("n_targets") or 1)


def _one_hot_encoder(step: Step) -> Value:
    categories = step.attribute("cats_int64s") or step.attribute("cats_strings")
    return step[0].reshaped([*step[0].dims, len(categories)])


def _string_normalizer(step: Step) -> Value:
    if step.attribute("stopwords"):
        raise Doubt("removes stop words, which gives a size that depends on the data")
    return unchanged(step)


def _tokenizer(step: Step) -> Value:
    raise Doubt("pads each row's tokens to the longest row in the batch")


def _feature_extractor(step: Step) -> Value:
    data, indices = step[0], step[1]
    data.non_row_axes([-1])
    picked = regrouped(indices, [product(indices.dims)])
    return (picked if data.axis is None else data).reshaped([*(data.dims[:-1] or [1]), *picked.dims])


def _feature_vectorizer(step: Step) -> Value:
    source = leading(step, step.given())
    return source.reshaped([source.dims[0], sum(step.attribute("inputdimensions"))])


RULES = {
    **named("GroupNormalization InstanceNormalization LRN", Rule(_same_shape)),
    "BatchNormalization": Rule(_batch_normalization),
    "DFT": Rule(_fourier, rows=(0,)),
    **named("GRU LSTM RNN", Rule(_recurrent, rows=(0, 4, 5, 6))),
    "Attention": Rule(_attention),
    "RotaryEmbedding": Rule(lambda step: _same_shape(step, [0, 3] if step.get(3) else [0, 1, 2])),
    "TfIdfVectorizer": Rule(lambda step: _table(step, max(step.attribute("ngram_indexes")) + 1)),
    "StringNormalizer": Rule(_string_normalizer),
    f"{MICROSOFT}.Tokenizer": Rule(_tokenizer),
    f"{MICROSOFT}.Attention": Rule(_fused_attention),
    f"{MICROSOFT}.MultiHeadAttention": Rule(_multi_head_attention),
    f"{MICROSOFT}.EmbedLayerNormalization": Rule(_embed_normalization),
    f"{MICROSOFT}.GroupNorm": Rule(_same_shape),
    **named("SkipLayerNormalization SkipSimplifiedLayerNormalization", Rule(_skip_normalization), MICROSOFT),
    **named("Binarizer CategoryMapper LabelEncoder", Rule(unchanged), ML),
    **named("Imputer Normalizer Scaler", Rule(_same_shape), ML),
    **named("LinearClassifier SVMClassifier TreeEnsembleClassifier", Rule(_classifier), ML),
    **named("LinearRegressor SVMRegressor TreeEnsembleRegressor", Rule(_regressor), ML),
    f"{ML}.TreeEnsemble": Rule(lambda step: _table(step, step.attribute("n_targets") or fresh())),
    f"{ML}.OneHotEncoder": Rule(_one_hot_encoder),
    f"{ML}.ArrayFeatureExtractor": Rule(_feature_extractor),
    f"{ML}.FeatureVectorizer": Rule(_feature_vectorizer),
}
