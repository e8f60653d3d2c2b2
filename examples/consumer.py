"""Prints the results of the stream "scanner" until it ends. Start it before the producer.

python examples/consumer.py [ENDPOINT]
"""

import sys

from inferlane import Client

with Client(*sys.argv[1:]) as client:
    results = client.subscribe("scanner")
    print("subscribed", file=sys.stderr)
    for result in results:
        print(result.seq, result.meta, result.error or result.outputs["probabilities"].argmax())
