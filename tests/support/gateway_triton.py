"""The real tritonclient, with one face for both transports."""

import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

MODULES = {"http": tritonclient.http, "grpc": tritonclient.grpc}


def inputs(module, **feed):
    made = [module.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)) for name, a in feed.items()]
    for tensor, array in zip(made, feed.values(), strict=True):
        tensor.set_data_from_numpy(array)
    return made


class Triton:
    def __init__(self, transport, at):
        self.transport, self.module = transport, MODULES[transport]
        self.client = self.module.InferenceServerClient(at[transport])
        self.as_json = {"as_json": True} if transport == "grpc" else {}

    def infer(self, model, feed, **options):
        return self.client.infer(model, inputs(self.module, **feed), **options)

    def close(self):
        self.client.close()
