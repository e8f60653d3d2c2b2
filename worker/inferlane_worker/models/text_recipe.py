"""What a model's folder and its `text` table say about turning strings into its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from inferlane_schemas.wire.model_info import TextInfo

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"


@dataclass(frozen=True, eq=False)
class TextRecipe:
    info: TextInfo
    tokenizer: "CompiledTokenizer"
    # The position of the graph's output that is pooled.
    output: int
    vocabulary: int
    pad_id: int
    # The one length that the graph takes, if it is not free.
    fixed_length: int | None
    first_position: int = 0
    # The end of a long text that is cut off.
    cut_side: Literal["left", "right"] = "right"
    # As sentence-transformers does before it tokenises.
    strips: bool = False
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    truncate: bool = False
