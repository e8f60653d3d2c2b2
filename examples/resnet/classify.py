"""Prints the five likeliest classes of each photo.

python examples/resnet/classify.py PHOTOS [ENDPOINT]
"""

import sys
from pathlib import Path

from inferlane import Client
from inferlane.files import read_inputs, read_labels

labels = read_labels(Path(__file__).with_name("labels.json"))

with Client(*sys.argv[2:]) as client:
    client.wait_ready("resnet", timeout_s=120)
    with client.stream("resnet", top=5) as stream:
        for item in read_inputs(sys.argv[1]):
            if item.error:
                stream.skip(meta=item.source, error=item.error)
            else:
                stream.send(item.feed, meta=item.source)
    for result in stream.results():
        if result.error:
            print(f"{result.meta}: {result.error}", file=sys.stderr)
            continue
        print(result.meta)
        for index, score in zip(result.outputs["index"][0], result.outputs["score"][0], strict=True):
            print(f"  {score:6.2f}  {labels[index]}")
