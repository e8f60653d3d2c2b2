"""Finds an installed font that has every letter of a name."""

from contextlib import suppress
from functools import cache, lru_cache

from PIL import ImageFont
from PIL.ImageFont import FreeTypeFont

# Pillow looks for these in the system's font folders: Linux's first, then those of macOS and Windows.
_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("DroidSansFallbackFull.ttf", "NotoSansArabic-Regular.ttf", "NotoSansDevanagari-Regular.ttf"),
    *("NotoSansThai-Regular.ttf", "FreeSerif.ttf", "unifont.otf"),
    *("Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf"),
)
_TRIAL_SIZE = 24
# No font has this code point, so it gives a font's sign for a missing letter.
_NO_LETTER = "\U0010ffff"


@lru_cache(maxsize=4096)
def font_for(text: str, size: int) -> FreeTypeFont | None:
    """None if no font has all of `text`. Pillow's own font is the last choice, and has all of ASCII."""
    for file in (*_FILES, None):
        if _font(file, _TRIAL_SIZE) and all(_has(file, letter) for letter in text.replace(" ", "")):
            return _font(file, size)
    return None


@cache
def _font(file: str | None, size: int) -> FreeTypeFont | None:
    with suppress(OSError):
        font = ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
        return font if isinstance(font, FreeTypeFont) else None
    return None


@cache
def _has(file: str | None, letter: str) -> bool:
    font = _font(file, _TRIAL_SIZE)
    assert font
    return bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))
