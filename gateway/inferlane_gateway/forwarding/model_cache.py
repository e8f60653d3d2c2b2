"""Caches the broker's list of models, so that a request need not ask for it."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from inferlane import AsyncClient, InferenceError
from inferlane_gateway.memory.budget import STOPPING
from inferlane_schemas.errors import UNAVAILABLE, UNKNOWN_MODEL, choices, quoted
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.status import ModelStatus

_STATUS_TIMEOUT_S = 3.0
# A restarted broker may list no model until its workers are back. So a model that leaves the list stays known
# for this long, and the broker decides whether its requests wait or end as `unknown_model`.
_GRACE_S = 15.0
# How many of a model's files are remembered. During a reload, results come from both the old and the new.
_KEPT_FILES = 8
_NO_MODELS = "no worker has offered a model yet; start one"


@dataclass(slots=True)
class _KnownModel:
    status: ModelStatus
    # When the broker's list first lacked the model.
    missing_since: float = math.inf
    # The repository version of each recent file, by the file's hash.
    numbers: dict[str, int | None] = field(default_factory=dict)


class ModelCache:
    """Protocols check a model's name here first, since the client opens a stream for any name it gets."""

    def __init__(self, client: AsyncClient) -> None:
        self.ready = False
        # The broker's last list.
        self.listed: dict[str, ModelStatus] = {}
        # Each known model's last description. It stays the same object until it changes.
        self.infos: dict[str, ModelInfo] = {}
        self._known: dict[str, _KnownModel] = {}
        self._reachable = False
        self._client = client
        self._refreshing: asyncio.Task[InferenceError | None] | None = None

    def knows(self, name: str) -> bool:
        return name in self._known

    def is_served(self, name: str) -> bool:
        return self._reachable and name in self.listed and self.listed[name].ready

    def has_state(self, name: str) -> bool:
        return name in self.infos and self.infos[name].stateful

    def may_have_state(self, name: str) -> bool:
        """Also true until a worker has described the model."""
        return name not in self.infos or self.infos[name].stateful

    async def describe(self, name: str) -> None:
        """Fetch the description of a model that has just given a result, unless it is known."""
        # The first refresh may join one that began before the model was loaded.
        for _ in range(2):
            if name not in self.infos:
                with suppress(InferenceError):
                    await self.refresh()

    async def repository_version(self, name: str, file_hash: str | None = None) -> int | None:
        """The Triton repository version of the model file with this hash, or else of the latest file."""
        if not (info := self.infos.get(name)):
            return None
        numbers = self._known[name].numbers
        if file_hash and file_hash not in numbers and info.repository_version is not None:
            with suppress(InferenceError):
                await self.refresh()
        return numbers.get(file_hash or "", info.repository_version)

    async def refresh(self) -> None:
        """Concurrent calls share one status request to the broker."""
        if not self._refreshing or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._fetch())
        if error := await asyncio.shield(self._refreshing):
            raise InferenceError(error.code, error.message)

    async def _fetch(self) -> InferenceError | None:
        try:
            status = await self._client.status(_STATUS_TIMEOUT_S)
        except (InferenceError, RuntimeError) as error:
            self._reachable = False
            return error if isinstance(error, InferenceError) else InferenceError(UNAVAILABLE, STOPPING)
        self.ready = status["ready"]
        self._update(msgspec.convert(status["models"], list[ModelStatus]), time.monotonic())
        return None

    def _update(self, statuses: list[ModelStatus], now: float) -> None:
        self.listed, self._reachable = {model.name: model for model in statuses}, True
        for name, model in self.listed.items():
            known = self._known.setdefault(name, _KnownModel(model))
            known.status, known.missing_since = model, math.inf
            if model.info and model.info != self.infos.get(name):
                self.infos[name] = model.info
                known.numbers.pop(model.info.version, None)
                known.numbers[model.info.version] = model.info.repository_version
                if len(known.numbers) > _KEPT_FILES:
                    del known.numbers[next(iter(known.numbers))]
        for name in self._known.keys() - self.listed.keys():
            known = self._known[name]
            known.missing_since = min(known.missing_since, now)
            if now - known.missing_since >= _GRACE_S:
                del self._known[name]
                self.infos.pop(name, None)

    async def find(self, name: str, fresh: bool = False) -> ModelStatus:
        if not fresh and (known := self._known.get(name)):
            return known.status
        await self.refresh()
        if model := self.listed.get(name):
            return model
        if not self.listed:
            raise InferenceError(UNAVAILABLE, _NO_MODELS)
        advice = choices(name[:256], self.listed)
        raise InferenceError(UNKNOWN_MODEL, f"no model is called {quoted(name)}; {advice}")

    async def only_model(self, key: str) -> str:
        """The model for callers that name none. `key` is the setting that chooses among several."""
        if not self.listed and len(self._known) == 1:
            return next(iter(self._known))
        if len(self.listed) != 1:
            await self.refresh()
        if not self.listed:
            raise InferenceError(UNAVAILABLE, _NO_MODELS)
        if len(self.listed) > 1:
            raise InferenceError(
                UNKNOWN_MODEL, f"{len(self.listed)} models are served; name one with {key} under [gateway]"
            )
        return next(iter(self.listed))
