"""Runs a model on exactly the device that was asked for. Importing this folder loads no runtime.

Any provider in the installed onnxruntime already works by its name. Fuller support for a device touches:

- `names.py`: its spelling, whether it computes on the host's CPUs, and which runtime it needs;
- `builds.py`: the onnxruntime build that `inferlane install-runtime` fetches for it;
- `providers.py`: its default options, whether it keeps float32, and the hint shown when it is missing;
- a module of its own for any special way to execute, as `binding.py` and `openvino.py` are. Such a module
  makes or wraps an `Execute`, and `executing.py` chooses it by provider.
"""
