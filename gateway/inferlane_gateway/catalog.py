"""What the broker serves, as last heard."""

import asyncio

import msgspec

from inferlane import AsyncClient, InferenceError
from inferlane_schemas.errors import UNAVAILABLE, UNKNOWN_MODEL, choices, quoted
from inferlane_schemas.model_info import ModelInfo
from inferlane_schemas.status import ModelStatus

_ANSWER_S = 3.0
_WATCH_S = 2.0


class Catalog:
    """Callers' model names are checked here first, as each name that reaches the client opens a stream."""

    def __init__(self, client: AsyncClient) -> None:
        self.ready = False
        self.models: dict[str, ModelStatus] = {}
        # Each model's last known shapes, and the models that have a worker. `watch` keeps both fresh.
        self.infos: dict[str, ModelInfo] = {}
        self.served: set[str] = set()
        self._client = client
        self._asking: asyncio.Task[InferenceError | None] | None = None

    async def refresh(self) -> None:
        """Callers that come together share one question to the broker."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        if error := await asyncio.shield(self._asking):
            raise InferenceError(error.code, error.message)

    async def watch(self) -> None:
        """Runs until cancelled. A model's outputs may change size whenever its file is replaced."""
        while True:
            await asyncio.sleep(_WATCH_S)
            try:
                self._note((await self._client.status(_ANSWER_S))["models"])
            except (InferenceError, RuntimeError):
                self.served = set()

    def _note(self, described: object) -> dict[str, ModelStatus]:
        models = {model.name: model for model in msgspec.convert(described, list[ModelStatus])}
        self.served = {name for name, model in models.items() if model.ready}
        for name, model in models.items():
            if model.info and model.info != self.infos.get(name):
                self.infos[name] = model.info
        return models

    async def _ask(self) -> InferenceError | None:
        try:
            status = await self._client.status(_ANSWER_S)
        except InferenceError as error:
            return error
        except RuntimeError:
            return InferenceError(UNAVAILABLE, "the gateway is stopping")
        self.ready = status["ready"]
        self.models = self._note(status["models"])
        return None

    async def find(self, name: str, fresh: bool = False) -> ModelStatus:
        if fresh or name not in self.models:
            await self.refresh()
        if model := self.models.get(name):
            return model
        if not self.models:
            raise InferenceError(UNAVAILABLE, "no worker has offered a model yet; start one")
        advice = choices(name[:256], self.models)
        raise InferenceError(UNKNOWN_MODEL, f"no model is called {quoted(name)}; {advice}")

    async def only_model(self, key: str) -> str:
        """The model for callers that name none. `key` is the setting that chooses among several."""
        if len(self.models) != 1:
            await self.refresh()
        if not self.models:
            raise InferenceError(UNAVAILABLE, "no worker has offered a model yet; start one")
        if len(self.models) > 1:
            raise InferenceError(
                UNKNOWN_MODEL, f"{len(self.models)} models are served; name one with {key} under [gateway]"
            )
        return next(iter(self.models))
