"""mosec, with raw bytes in and out."""

import json
import os

from mosec import Server, Worker

SPEC = json.loads(os.environ["PEER_SPEC"])


class Inference(Worker):
    resp_mime_type = "application/octet-stream"

    def __init__(self) -> None:
        super().__init__()
        # Imported here, so that the supervising process pays for neither numpy nor onnxruntime.
        from peer_model import Model

        self._run = Model(SPEC).run

    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes | list[bytes]) -> bytes | list[bytes]:
        if isinstance(data, list):
            return [row.tobytes() for row in self._run(data)]
        return self._run([data])[0].tobytes()


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        Inference,
        num=SPEC["workers"],
        max_batch_size=SPEC["batch"],
        max_wait_time=SPEC["wait_ms"],
        timeout=60,
    )
    server.run()
