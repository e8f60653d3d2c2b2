"""Decides whether requests can share a batch without changing each other's results.

A free first axis is not enough: a graph may average over that axis, or scale all rows by their maximum. So
the `Verdict` is reached in two steps when a model loads, and a model that fails either runs unbatched.

1. Graph rules. `verdict.judge` takes `guesses` at which inputs carry rows and on which axes, and `rules`
   follows the row axis through each node. Every output must have one row for each input row, or not depend
   on the rows at all. An operator that has no rule counts as mixing rows.
2. Trials. The rules follow the ONNX specification, which a runtime's kernels may not. So `trials` runs
   made-up rows on the real device, alone and beside extreme neighbours, and compares the results.

Trials can only withdraw what the rules granted. With `batching = "on"` the model is batched despite a doubt
from either step, as long as its outputs can be split by rows. `free_axis` uses the same rules to rewrite a
graph that was exported for a fixed batch size.
"""
