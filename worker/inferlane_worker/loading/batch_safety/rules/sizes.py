"""Sizes that are not known at load: products of a number and symbols, one of which is the row count."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import TypeGuard


@dataclass(frozen=True)
class Product:
    """Never negative. Every symbol but `N` has the same value for all requests that may share a batch."""

    factor: int
    symbols: tuple[str, ...]


class Unknown(Enum):
    SHARED = "the same for any rows"
    COUNTED = "depends on the number of rows"


Size = int | Product
# One element of a small tensor.
Item = Size | float | Unknown

N = Product(1, ("N",))
_serial = itertools.count()


def fresh() -> Product:
    """A size that is not known to equal any other."""
    return Product(1, (f"s{next(_serial)}",))


def derived(*recipe: object) -> Product:
    """A size that equals every other made by the same recipe."""
    if Unknown.SHARED in recipe:
        return fresh()
    return Product(1, (hashlib.blake2s(repr(recipe).encode(), digest_size=12).hexdigest(),))


def is_size(item: Item) -> TypeGuard[Size]:
    return isinstance(item, Product) or (isinstance(item, int) and item >= 0)


def counts_rows(item: Item) -> bool:
    return item is Unknown.COUNTED or (isinstance(item, Product) and "N" in item.symbols)


def product(sizes: Iterable[Size]) -> Size:
    factor = 1
    symbols: list[str] = []
    for size in sizes:
        if isinstance(size, int):
            factor *= size
        else:
            factor *= size.factor
            symbols += size.symbols
    return Product(factor, tuple(sorted(symbols))) if symbols and factor else factor


def quotient(whole: Size, part: Size) -> Size | None:
    """`whole / part`, if that is a whole number whatever the symbols are."""
    top, bottom = (size if isinstance(size, Product) else Product(size, ()) for size in (whole, part))
    if not bottom.factor or top.factor % bottom.factor:
        return None
    left = list(top.symbols)
    for symbol in bottom.symbols:
        if symbol not in left:
            return None
        left.remove(symbol)
    return product([Product(top.factor // bottom.factor, tuple(left))])


def with_rows(size: Size, rows: int) -> Size:
    """The size in a batch of this many rows."""
    each = quotient(size, N)
    return size if each is None else product([each, rows])


def broadcast(a: Size, b: Size) -> Size:
    """The size that two axes, neither of them the row axis, broadcast to."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    # Named after the set of sizes that met, so that meeting one of them again changes nothing.
    plain = [size if size.factor == 1 == len(size.symbols) else derived(size) for size in (a, b)]
    return Product(1, ("|".join(sorted({part for size in plain for part in size.symbols[0].split("|")})),))
