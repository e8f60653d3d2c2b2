"""LitServe, with raw bytes in and out."""

import json
import os
from typing import Annotated

import litserve
from fastapi import Body, Response

SPEC = json.loads(os.environ["PEER_SPEC"])
BYTES = "application/octet-stream"


class Inference(litserve.LitAPI):
    def setup(self, device: str) -> None:
        # Imported here, so that only the workers pay for numpy and onnxruntime.
        from peer_model import Model

        self._run = Model(SPEC).run

    def decode_request(self, request: Annotated[bytes, Body(media_type=BYTES)]) -> bytes:
        return request

    def predict(self, data: bytes | list[bytes]) -> bytes | list[bytes]:
        if isinstance(data, list):
            return [row.tobytes() for row in self._run(data)]
        return self._run([data])[0].tobytes()

    def encode_response(self, output: bytes) -> Response:
        return Response(output, media_type=BYTES)


if __name__ == "__main__":
    server = litserve.LitServer(
        Inference(max_batch_size=SPEC["batch"], batch_timeout=SPEC["wait_ms"] / 1000),
        accelerator="cpu",
        workers_per_device=SPEC["workers"],
        timeout=SPEC["timeout_ms"] / 1000 or False,
        fast_queue=SPEC["fast_queue"],
    )
    server.run(
        host="127.0.0.1",
        port=SPEC["port"],
        num_api_servers=SPEC["front"],
        log_level="critical",
        generate_client_file=False,
        access_log=False,
        timeout_keep_alive=120,
    )
