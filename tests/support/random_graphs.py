"""Seeded random graphs, in which operators that mix rows are as likely as those that do not.

Sizes are small and often equal to each other and to the row count, so that a wrong axis still runs.
"""

import random
from math import prod

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class RandomGraph:
    """Built for an `x` of `rows` rows. A `fixed` one is declared for that many, and writes most sizes out.

    `only` names the moves to choose from, if not all.
    """

    def __init__(self, seed, rows, fixed, only=()):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.fixed = fixed
        self.nodes, self.weights = [], []
        self.shape = (rows, *self.random.choices([1, 2, 3, 4], k=self.random.randint(1, 3)))
        self.tensors = [("x", self.shape)]
        moves = [getattr(self, name) for name in only or dir(self) if name.startswith("move_")]
        for _ in range(self.random.randint(1, 5)):
            made = self.random.choice(moves)(*self.tensors[-1])
            if made and made[1] and 0 < prod(made[1]) <= 4096 and len(made[1]) <= 5:
                self.tensors.append((made[0], tuple(made[1])))

    def model(self):
        declared = [self.shape[0] if self.fixed else "N", *self.shape[1:]]
        graph = helper.make_graph(
            [*self.nodes, helper.make_node("Identity", [self.tensors[-1][0]], ["y"])],
            "random",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, declared)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            self.weights,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)

    def node(self, operator, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def floats(self, shape):
        numbers = self.numbers.standard_normal(shape) if self.random.random() < 0.7 else np.ones(shape)
        return self.constant(numbers.astype(np.float32))

    def axis(self, shape):
        return self.random.randrange(-len(shape), len(shape))

    def size(self, value):
        """A size, written out or read from any axis that happens to have it."""
        places = [(name, i) for name, shape in self.tensors for i, size in enumerate(shape) if size == value]
        if not places or self.random.random() < (0.8 if self.fixed else 0.3):
            return self.constant([value])
        name, axis = self.random.choice(places)
        return self.node("Gather", self.node("Shape", name), self.constant([axis]))

    def sizes(self, shape):
        return self.node("Concat", *map(self.size, shape), axis=0)

    def move_pointwise(self, x, shape):
        return self.node(self.random.choice(["Tanh", "Relu", "Neg"]), x), shape

    def move_along_axis(self, x, shape):
        operator = self.random.choice(["Softmax", "LogSoftmax", "LpNormalization"])
        return self.node(operator, x, axis=self.axis(shape)), shape

    def move_cumulate(self, x, shape):
        return self.node("CumSum", x, self.constant(self.axis(shape))), shape

    def move_normalize(self, x, shape):
        axis = self.axis(shape)
        return self.node("LayerNormalization", x, self.floats(shape[-1:]), axis=axis, epsilon=1.0), shape

    def move_reduce(self, x, shape):
        axis, keep = self.axis(shape), self.random.random() < 0.5
        operator = self.random.choice(["ReduceSum", "ReduceMax"])
        made = self.node(operator, x, self.constant([axis]), keepdims=int(keep))
        return made, np.empty(shape, bool).any(axis, keepdims=keep).shape

    def move_combine(self, x, shape):
        other, other_shape = self.random.choice(self.tensors)
        try:
            shape = np.broadcast_shapes(shape, other_shape)
        except ValueError:
            return None
        return self.node(self.random.choice(["Add", "Mul", "Max"]), x, other), shape

    def move_bias(self, x, shape):
        tail = [self.random.choice([1, size]) for size in shape[self.axis(shape) :]]
        return self.node("Add", x, self.floats(tail)), shape

    def move_divide_by_size(self, x, shape):
        size = self.node("Cast", self.size(self.random.choice(shape)), to=TensorProto.FLOAT)
        return self.node("Div", x, size), shape

    def move_matmul(self, x, shape):
        if len(shape) < 2:
            return None
        match self.random.randrange(3):
            case 0:
                return self.node("MatMul", x, self.floats([shape[-1], 3])), (*shape[:-1], 3)
            case 1:
                return self.node("MatMul", self.floats([shape[-2]] * 2), x), shape
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        return self.node("MatMul", x, self.node("Transpose", x, perm=order)), (*shape[:-1], shape[-2])

    def move_einsum(self, x, shape):
        letters = "abcde"[: len(shape)]
        kept = self.random.sample(letters, self.random.randint(1, len(shape)))
        made = self.node("Einsum", x, x, equation=f"{letters},{letters}->{''.join(kept)}")
        return made, [shape[letters.index(letter)] for letter in kept]

    def move_transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        return self.node("Transpose", x, perm=order), [shape[axis] for axis in order]

    def move_reshape(self, x, shape):
        target, left = [], prod(shape)
        for _ in range(self.random.randint(0, 3)):
            target.append(self.random.choice([size for size in (*self.shape, 1, 2, 3) if left % size == 0]))
            left //= target[-1]
        target.insert(self.random.randint(0, len(target)), left)
        written = list(target)
        if self.random.random() < 0.7:
            written[self.axis(target)] = -1
        return self.node("Reshape", x, self.sizes(written)), target

    def move_reshape_back(self, x, shape):
        other, target = self.random.choice([t for t in self.tensors if prod(t[1]) == prod(shape)])
        return self.node(
            "Reshape", x, self.sizes(target) if self.fixed else self.node("Shape", other)
        ), target

    def move_merge_work_and_split(self, x, shape):
        if len(shape) < 3:
            return None
        merged = self.node("Reshape", x, self.constant([-1, *shape[2:]]))
        worked = self.node("Softmax", merged, axis=self.axis(shape[1:]))
        target = self.random.choice([shape, (shape[1], shape[0], *shape[2:])])
        return self.node("Reshape", worked, self.sizes(target)), target

    def move_flatten(self, x, shape):
        axis = self.random.randint(0, len(shape))
        return self.node("Flatten", x, axis=axis), (prod(shape[:axis]), prod(shape[axis:]))

    def move_unsqueeze(self, x, shape):
        axis = self.random.randint(0, len(shape))
        return self.node("Unsqueeze", x, self.constant([axis])), (*shape[:axis], 1, *shape[axis:])

    def move_squeeze(self, x, shape):
        return self.node("Squeeze", x), [size for size in shape if size != 1]

    def move_reverse(self, x, shape):
        parts = ([-1], [-100], [self.axis(shape)], [-1])
        return self.node("Slice", x, *map(self.constant, parts)), shape

    def move_slice(self, x, shape):
        axis, changed = self.axis(shape), list(shape)
        changed[axis] = self.random.randint(1, shape[axis])
        return self.node(
            "Slice", x, self.constant([0]), self.size(changed[axis]), self.constant([axis])
        ), changed

    def move_gather(self, x, shape):
        axis = self.axis(shape)
        return self.node("Gather", x, self.constant(self.numbers.permutation(shape[axis])), axis=axis), shape

    def count(self, size, shape):
        """The numbers below `size`, reshaped. They are row numbers if the size is read from the row axis."""
        limit = self.node("Squeeze", self.size(size))
        numbers = self.node("Range", self.constant(0), limit, self.constant(1))
        if self.random.random() < 0.2:
            numbers = self.node(self.random.choice(["Add", "Mul"]), numbers, self.constant(-1))
        return self.node("Reshape", numbers, self.constant(shape))

    def move_gather_by_count(self, x, shape):
        axis = self.axis(shape)
        return self.node("Gather", x, self.count(shape[axis], [-1]), axis=axis), shape

    def move_add_count(self, x, shape):
        axis = self.random.randrange(len(shape))
        numbers = self.count(shape[axis], [-1, *[1] * len(shape[axis + 1 :])])
        return self.node("Add", x, self.node("Cast", numbers, to=TensorProto.FLOAT)), shape

    def move_gather_by_pairs(self, x, shape):
        if len(shape) < 2:
            return None
        counts = [self.count(shape[0], [-1, 1, 1]), self.count(shape[1], [1, -1, 1])]
        full = self.node("Shape", self.node("Max", *counts))
        parts = [self.node("Expand", count, full) for count in counts]
        if shape[0] == shape[1]:
            parts = self.random.choices(parts, k=2)
        return self.node("GatherND", x, self.node("Concat", *parts, axis=-1)), shape

    def move_gather_from_merged(self, x, shape):
        if len(shape) < 2:
            return None
        stride = self.size(self.random.choice([shape[1], self.random.randint(1, shape[1])]))
        starts = self.node("Mul", self.count(shape[0], [-1, 1]), stride)
        indices = self.node("Add", starts, self.count(shape[1], [1, -1]))
        return self.node("Gather", self.node("Reshape", x, self.constant([-1, *shape[2:]])), indices), shape

    def move_shift(self, x, shape):
        return self.node("Pad", x, self.constant([1, -1]), "", self.constant([self.axis(shape)])), shape

    def move_concat(self, x, shape):
        axis, changed = self.axis(shape), list(shape)
        changed[axis] *= 2
        other = self.random.choice([x, self.floats(shape), self.node("ConstantOfShape", self.sizes(shape))])
        return self.node("Concat", other, x, axis=axis), changed

    def move_tile(self, x, shape):
        repeats = [1] * len(shape)
        repeats[self.axis(shape)] = self.random.choice(self.shape)
        return self.node("Tile", x, self.sizes(repeats)), np.multiply(shape, repeats).tolist()

    def move_expand(self, x, shape):
        target = [self.random.choice(self.shape) if size == 1 else size for size in shape]
        return self.node("Expand", x, self.sizes(target)), target
