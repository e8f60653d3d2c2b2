"""The sources and sinks of `inferlane gateway`, which follow its configuration file."""

import os
import signal
import threading
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from inferlane_cli.reloading.reloader import Reloader, ReloadHooks
from inferlane_cli.reloading.rollout import Versions
from inferlane_cli.services.connectors import Connectors, check_connectors
from inferlane_cli.services.sink_files import SinkFiles
from inferlane_cli.supervisor.messages import Dialing
from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_cli.supervisor.supervisor import CHILD_COMMAND, Supervisor, SupervisorHooks
from inferlane_schemas.config.load import Reading
from inferlane_schemas.config.tables import Config
from inferlane_schemas.config.toml import load_config
from inferlane_schemas.errors import SetupError


class GatewayConnectors(ReloadHooks, SupervisorHooks, AbstractContextManager["GatewayConnectors"]):
    def __init__(self, file: Path, config: Config, dialing: Dialing) -> None:
        """Raises SetupError."""
        check_connectors(config)
        self._file = file
        self._config = config
        self._failure: BaseException | None = None
        self._cleanup = ExitStack()
        self._folder: PrivateFolder | None = None
        self._temporary: list[Path] = []
        self._supervisor = Supervisor(self, CHILD_COMMAND, self._temporary)
        self._connectors = Connectors(self._supervisor, dialing, SinkFiles(file, self._folder_for_sinks))
        self._reloader = Reloader(self, None, None)

    def _folder_for_sinks(self) -> Path:
        """Made when first needed, since a gateway without sinks may have nowhere to write."""
        if not self._folder:
            try:
                self._folder = self._cleanup.enter_context(PrivateFolder.for_copies())
            except OSError:
                raise SetupError(
                    "sinks need a folder to note their positions in; set XDG_STATE_HOME"
                ) from None
            self._temporary.append(self._folder.path)
        return self._folder.path

    def start(self) -> None:
        """Call it on the main thread. Raises SetupError."""
        signal.signal(signal.SIGHUP, lambda *_: self._reloader.request(forced=True))
        self._connectors.follow(self._config)
        self._reloader.start(Reading(self._config))
        threading.Thread(target=self._reloader.run, name="reloader", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._reloader.stop()
        with self._cleanup:
            try:
                self._connectors.stop(give_up=lambda: self._failure is not None)
            finally:
                self._supervisor.stop(0, give_up=lambda: True)
        if self._failure:
            raise self._failure

    def read(self) -> Reading:
        check_connectors(config := load_config(self._file))
        return Reading(config, is_one_file=True, watched=[self._file.absolute()])

    def needs_restart(self, config: Config) -> str | None:
        is_same = config.gateway == self._config.gateway
        return None if is_same else "the change to [gateway] needs a restart; the rest is in effect"

    def apply(self, config: Config, versions: Versions) -> None:
        self._connectors.follow(config)

    def repair(self, names: list[str]) -> None:
        if self._folder:
            self._folder.ensure()

    def on_fatal(self, error: BaseException) -> None:
        self._failure = error
        os.kill(os.getpid(), signal.SIGTERM)
