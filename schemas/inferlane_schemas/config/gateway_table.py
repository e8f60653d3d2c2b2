"""The `[gateway]` table. docs/gateway.md describes each key."""

from pathlib import Path
from typing import Literal

from msgspec import field

from inferlane_schemas.config.section import Positive, Section

DetectorType = Literal["yolo-generic", "yolox", "yolonas", "dfine", "rfdetr", "detr", "ssd"]


class GatewayConfig(Section):
    http: str | None = None
    grpc: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token_file: Path | None = None
    max_request_mb: Positive = 64
    max_pending_mb: Positive = 512

    frigate: str | None = None
    frigate_model: str | None = None
    frigate_types: dict[str, DetectorType] = field(default_factory=dict)
    frigate_uploads: Path | None = None
    frigate_max_upload_mb: Positive = 256

    imagezmq: str | None = None
    imagezmq_publishers: list[str] = field(default_factory=list)
    imagezmq_model: str | None = None
    imagezmq_color: Literal["bgr", "rgb"] = "bgr"

    @property
    def wanted(self) -> bool:
        return any((self.http, self.grpc, self.frigate, self.imagezmq, self.imagezmq_publishers))
