"""Follows the row axis through a graph, to show that no row can affect another.

Every tensor is one of four kinds:

- *shared*: the same whichever rows, and however many, are in the batch;
- *rows*: one axis holds each row's own part, exactly as executing that row alone would give it;
- *counted*: a few integers of shape arithmetic, some of which depend on the number of rows;
- *in doubt*: anything else.

The rows' own numbers are in doubt too, but `row_numbers` follows them to a gather of each row by its number.

An operator gives rows only if a rule says how. Declared shapes are believed for inputs alone, which the
runtime enforces, and two axes are never taken to be equal because they share a name.

To support an operator, add a rule to the `RULES` of the module that fits. A rule takes a `Step`, and returns
the `Value` of each output or raises `Doubt`. `trace` applies the rules in the graph's order.
"""
