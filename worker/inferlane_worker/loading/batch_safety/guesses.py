"""The ways in which a graph's inputs might carry rows. The rules then prove a guess, or do not."""

from collections.abc import Iterator, Mapping
from itertools import islice, product

# An input's declared shape, by its name. The caller's main input is first.
Shapes = Mapping[str, tuple[int | str, ...]]
# The row axis of each input that has rows. The first entry is the input that counts them.
Guess = dict[str, int]

# Each guess costs a walk through the graph, and a model that cannot be batched pays for them all.
_MOST_GUESSES = 12


def on_first_axes(shapes: Shapes) -> Iterator[Guess]:
    """Likeliest first."""
    free = [name for name, shape in shapes.items() if isinstance(shape[0], str)]
    groups = [free]
    # The first input with rows is taken to be the main one; a vector beside matrices is often a setting.
    for main in (*free[:1], *list(shapes)[:1]):
        alike = [name for name, shape in shapes.items() if shape[0] == shapes[main][0]]
        groups += [alike, [name for name in alike if len(shapes[name]) > 1], [main]]
    return (dict.fromkeys(group, 0) for group in groups if group)


def on_any_axes(shapes: Shapes, stated: Mapping[str, int], recurrent: bool, trusted: bool) -> Iterator[Guess]:
    """The main input has rows on its first axis, or on its second as a sequence does. Others, anywhere.

    Outside a `recurrent` graph, a fixed second axis is nearly always features, and is not tried. Nor is a
    free one if the graph is `trusted`, which means that its owner knows the first axis to hold rows.
    """
    mains = [(name, axis) for name, axis in stated.items() if name in shapes][:1]
    if not mains:
        with_free = [name for name, shape in shapes.items() if any(isinstance(s, str) for s in shape[:2])]
        mains = [
            (name, axis)
            for name in dict.fromkeys([*with_free[:1], *list(shapes)[:1]])
            for axis, size in enumerate(shapes[name][:2])
            if not axis or recurrent or (isinstance(size, str) and not trusted)
        ]
    for main, axis in mains:
        yield from islice(_beside(shapes, stated, main, axis), _MOST_GUESSES)


def _beside(shapes: Shapes, stated: Mapping[str, int], main: str, main_axis: int) -> Iterator[Guess]:
    """Inputs with one rank and the same candidates, such as all layers' states, are guessed alike."""
    rows = shapes[main][main_axis]
    kinds: dict[tuple[int, tuple[int | None, ...]], list[str]] = {}
    for name, shape in shapes.items():
        if name != main:
            options = (stated[name],) if name in stated else (*_candidates(shape, rows), None)
            kinds.setdefault((len(shape), options), []).append(name)
    for choice in product(*(options for _, options in kinds)):
        axes = {name: axis for names, axis in zip(kinds.values(), choice, strict=True) for name in names}
        axes[main] = main_axis
        yield {name: axis for name in shapes if (axis := axes[name]) is not None}


def _candidates(shape: tuple[int | str, ...], rows: int | str) -> list[int]:
    """The axes that are declared as the main input's rows are, or else, for free rows, all free axes."""
    same = [axis for axis, size in enumerate(shape) if size == rows]
    if same or isinstance(rows, int):
        # The state of a recurrent layer is [directions, rows, features], and both of the first may be 1.
        return sorted(same, key=lambda axis: not (len(shape) == 3 and axis == 1))
    return [axis for axis, size in enumerate(shape) if isinstance(size, str)]
