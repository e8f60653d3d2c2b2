"""Two models with a 4 MB tensor between them: as a chain, and as nodes that run one by one.

The second model of the second pipeline scatters by key, which no chain allows. There is one worker.
"""

import numpy as np

from benchmarks.common import compare, rate, serving
from tests.support.graphs import assert_same, bare, normal, parse
from tests.support.pipeline_rig import pipeline

# From [N,256] to float32 [N,256,4096], and back.
WIDEN = parse(
    "(float[N,256] x) => (float[N,256,4096] y) { column = Unsqueeze(x, last) y = Mul(column, w) }",
    last=[2],
    w=normal(4096),
)
NARROW = parse("(float[N,256,4096] x) => (float[N,256] y) { y = MatMul(x, w) }", w=normal(4096, seed=1))
REQUESTS = list(normal(200, 1, 256))


def main():
    def in_turn(**keys):
        return pipeline({"a": {"model": "widen"}, "b": {"model": "narrow", "inputs": ["a"], **keys}})

    pipelines = {"chained": in_turn(), "apart": in_turn(scatter="key")}
    expected = bare(NARROW)({"x": bare(WIDEN)({"x": np.concatenate(REQUESTS[:4])})["y"]})["y"]
    with (
        serving({"widen": WIDEN, "narrow": NARROW}, workers=1, pipelines=pipelines) as service,
        service.client() as client,
    ):

        def flood(name):
            outputs = [result.outputs["y"] for result in client.map(name, REQUESTS)]
            assert_same(np.concatenate(outputs[:4]), expected, 1e-3)
            return len(outputs)

        def lone(name):
            return len([client.infer(name, x) for x in REQUESTS[:20]])

        for title, send in {"one request at a time": lone, "client.map": flood}.items():
            send("chained"), send("apart")
            compare(
                f"a chain against its nodes one by one, {title}",
                "requests/s",
                lambda send=send: rate(lambda: send("chained"), 1),
                lambda send=send: rate(lambda: send("apart"), 1),
            )
        assert service.model("chained")["chains"] and not service.model("apart")["chains"]


if __name__ == "__main__":
    main()
