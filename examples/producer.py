"""Sends each row of a .npy file to the digit model, as the stream "scanner".

python examples/producer.py ROWS.npy [ENDPOINT]
"""

import sys

import numpy as np

from inferlane import Client

rows = np.load(sys.argv[1])

with Client(*sys.argv[2:]) as client:
    client.wait_ready("digits")
    stream = client.stream("digits", name="scanner")
    for number, row in enumerate(rows):
        stream.send({"x": row[np.newaxis]}, meta={"page": number})
    stream.end()
    for result in stream.results():
        print(result.seq, result.error or result.outputs["probabilities"].argmax())
