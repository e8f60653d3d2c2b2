"""A text model's recipe, from its tokenizer and the files of transformers and sentence-transformers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import msgspec

from inferlane_schemas.config.tables import ModelConfig, TextConfig
from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_schemas.extras import extra
from inferlane_schemas.wire.model_info import Port, TextInfo
from inferlane_schemas.wire.text import EMBEDDING, SCORE
from inferlane_worker.loading.makers.labels import Shape
from inferlane_worker.models.files import side_files as names
from inferlane_worker.models.files.side_files import SideFile
from inferlane_worker.models.text_recipe import IDS, MASK, POSITIONS, TYPES, TextRecipe

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

T = TypeVar("T")
Files = Mapping[str, SideFile]
# An export through sentence-transformers has this output, after all of its modules.
_FINISHED = "sentence_embedding"
_POOLINGS = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "lasttoken": "last"}
_POOLINGS |= {"max": "max", "max_tokens": "max"}
# These number their positions from after the padding token's, and so have two fewer.
_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet")
# transformers writes a vast number where it knows no limit.
_NO_LIMIT = 1 << 20
_SET_POOLING = 'set text.pooling or --pooling to "mean", "cls", "max" or "last", as its model card says'


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Config(msgspec.Struct):
    model_type: str = ""
    max_position_embeddings: int | None = None
    vocab_size: int | None = None
    pad_token_id: int | None = None


class _TokenizerConfig(msgspec.Struct):
    """transformers lets these override tokenizer.json."""

    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    bos_token: str | dict[str, Any] | None = None
    eos_token: str | dict[str, Any] | None = None


class _SentenceBert(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _Prompts(msgspec.Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None


def find_text(
    config: ModelConfig,
    files: Files,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    shapes: Sequence[Shape],
) -> TextRecipe | str | None:
    """The recipe, or why a model that takes tokens has none. With a `text` table, that raises SetupError."""
    if not (config.text or any(port.name == IDS for port in inputs)):
        return None
    try:
        if config.state or config.context:
            raise ValueError("it has state")
        return _recipe(config.text or TextConfig(), files, inputs, outputs, shapes)
    except (ValueError, SetupError) as error:
        if config.text:
            raise SetupError(f"it cannot take text: {printable(str(error))}") from None
        return printable(str(error))


def _read(files: Files, name: str, kind: type[T], missing: bytes = b"{}") -> T:
    file = files.get(name, SideFile(name, data=missing))
    try:
        if file.fault:
            raise ValueError(file.fault)
        return msgspec.json.decode(file.data.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"{file.name}: {str(error)[:300]}") from None


def _recipe(
    table: TextConfig, files: Files, inputs: Sequence[Port], outputs: Sequence[Port], shapes: Sequence[Shape]
) -> TextRecipe:
    fixed_length = _fixed_length(inputs)
    if names.TOKENIZER not in files:
        raise ValueError(f"there is no {names.TOKENIZER} beside its file")
    config, modules = _read(files, names.CONFIG, _Config), _read(files, names.MODULES, list[_Module], b"[]")
    sentence, pooling = (
        _read(files, names.SENTENCE_BERT, _SentenceBert),
        _read(files, names.POOLING, dict[str, Any]),
    )
    position, info = _head(table, modules, pooling, outputs, shapes)
    settings = _read(files, names.TOKENIZER_CONFIG, _TokenizerConfig)
    limit = _max_tokens(table, settings, config, sentence, fixed_length)
    prompts = _read(files, names.SENTENCE_CONFIG, _Prompts)
    default = prompts.default_prompt_name or ""
    usable = prompts.prompts
    if info.output == SCORE or (pooling.get("include_prompt") is False and info.pooling != "cls"):
        usable = {name: text for name, text in usable.items() if not text}
    if default and default not in usable:
        raise ValueError(f"Inferlane cannot apply its default prompt, {quoted(default)}, as its makers do")
    tokenizer = _tokenizer(files[names.TOKENIZER], settings)
    _check_ends(tokenizer, settings)
    return TextRecipe(
        msgspec.structs.replace(info, max_tokens=limit, prompts=tuple(usable)[:256]),
        tokenizer,
        position,
        vocabulary=config.vocab_size or tokenizer.get_vocab_size(),
        pad_id=config.pad_token_id or 0,
        fixed_length=fixed_length,
        first_position=2 * (config.model_type in _FROM_TWO),
        cut_side=settings.truncation_side,
        strips=bool(modules),
        lower_case=sentence.do_lower_case,
        prompts=usable,
        default_prompt=default,
        truncate=table.truncate,
    )


def _fixed_length(inputs: Sequence[Port]) -> int | None:
    ports = {port.name: port for port in inputs}
    if IDS not in ports:
        raise ValueError(f"it has no input {quoted(IDS)}")
    for name, port in ports.items():
        is_known = name in (IDS, MASK, TYPES, POSITIONS)
        if not (port.shape is None or len(port.shape) == 2) if is_known else not port.optional:
            raise ValueError(f"a tokenizer does not give its input {quoted(name)}")
    length = (ports[IDS].shape or ("", ""))[1]
    if isinstance(length, int) and MASK not in ports:
        raise ValueError(f"it takes exactly {length} tokens, and has no {quoted(MASK)} to hide padding")
    return length if isinstance(length, int) else None


def _tokenizer(file: SideFile, settings: _TokenizerConfig) -> "CompiledTokenizer":
    with extra("text", "text"):
        import tokenizers
    # The worker's threads are for its models.
    tokenizers.set_max_threads(1)
    try:
        if file.fault:
            raise ValueError(file.fault)
        tokenizer = tokenizers.Tokenizer.from_str(file.data.decode("utf-8-sig"))
        if isinstance(normalizer := tokenizer.normalizer, tokenizers.normalizers.BertNormalizer):
            if settings.do_lower_case is not None:
                normalizer.lowercase = settings.do_lower_case
            if settings.strip_accents is not None:
                normalizer.strip_accents = settings.strip_accents
        return tokenizer.compile()
    except Exception as error:
        raise ValueError(f"{file.name} cannot be read: {str(error)[:300]}") from None


def _check_ends(tokenizer: "CompiledTokenizer", settings: _TokenizerConfig) -> None:
    tokens = tokenizer.tokenize("a", padding=None, truncation=None)
    ends = {
        "add_bos_token": (settings.bos_token, tokens[:1]),
        "add_eos_token": (settings.eos_token, tokens[-1:]),
    }
    for key, (token, found) in ends.items():
        if getattr(settings, key) and found != [token.get("content") if isinstance(token, dict) else token]:
            raise ValueError(
                f"{names.TOKENIZER_CONFIG} sets {key}, but {names.TOKENIZER} adds no such token; "
                "save the tokenizer again with transformers"
            )


def _head(
    table: TextConfig,
    modules: list[_Module],
    pooling: dict[str, Any],
    outputs: Sequence[Port],
    shapes: Sequence[Shape],
) -> tuple[int, TextInfo]:
    """The position of the output to use, and what is made of it."""
    known = [(port.name, shape or ()) for port, shape in zip(outputs, shapes, strict=True)]
    if known[0][1][1:] == (1,):
        return 0, TextInfo(SCORE)
    kinds = [module.type.rpartition(".")[2] for module in modules]
    finished = next((index for index, (name, _) in enumerate(known) if name == _FINISHED), None)
    how: str = table.pooling or ("none" if finished is not None else _pooling(modules, pooling))
    if how == "none":
        flat = (index for index, (_, shape) in enumerate(known) if len(shape) == 2)
        position = next(flat, None) if finished is None else finished
    else:
        position = next((index for index, (_, shape) in enumerate(known) if len(shape) == 3), None)
    if position is None or not isinstance(size := known[position][1][-1], int):
        raise ValueError(
            f'none of its outputs is {"[N,D]" if how == "none" else "[N,tokens,D]"}, as pooling "{how}" needs'
        )
    if position != finished and (others := {*kinds} - {"Transformer", "Pooling", "Normalize"}):
        raise ValueError(f"its module {quoted(min(others))} is not in the graph; export it with {_FINISHED}")
    normalize = "Normalize" in kinds if table.normalize is None else table.normalize
    return position, TextInfo(EMBEDDING, size, pooling=how, normalize=normalize)


def _pooling(modules: list[_Module], settings: dict[str, Any]) -> str:
    paths = [module.path for module in modules if module.type.endswith(".Pooling")]
    if not settings or paths not in ([], ["1_Pooling"]):
        raise ValueError(f"its folder does not say how to pool; {_SET_POOLING}")
    named = settings.get("pooling_mode") or []
    modes = [*(named if isinstance(named, list) else [named])]
    modes += (key[13:] for key, value in settings.items() if key.startswith("pooling_mode_") and value)
    found = {_POOLINGS.get(str(mode)) for mode in modes}
    if len(found) != 1 or not (how := found.pop()):
        raise ValueError(
            f"Inferlane cannot pool as {names.POOLING} asks, by {' and '.join(map(str, modes)) or 'nothing'}"
        )
    return how


def _max_tokens(
    table: TextConfig,
    settings: _TokenizerConfig,
    config: _Config,
    sentence: _SentenceBert,
    fixed_length: int | None,
) -> int:
    positions = config.max_position_embeddings
    positions = positions and positions - 2 * (config.model_type in _FROM_TWO)
    most = fixed_length or positions
    if table.max_tokens and most and table.max_tokens > most:
        raise ValueError(f"text.max_tokens is {table.max_tokens}, but the model takes {most}")
    wanted = table.max_tokens or sentence.max_seq_length
    wanted = wanted or int(settings.model_max_length or 0)
    if not (limits := [each for each in (wanted, most) if each and 4 <= each <= _NO_LIMIT]):
        raise ValueError("its folder does not say how many tokens it takes; set text.max_tokens")
    return min(limits)
