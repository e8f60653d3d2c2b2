"""What the commands take as their configuration."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inferlane_schemas.config import Config, ModelConfig, load_config
from inferlane_schemas.errors import SetupError, quoted


@dataclass
class Reading:
    """What the sources said when they were read."""

    config: Config
    # It came from one configuration file, so a change to it is taken or refused whole.
    is_one_file: bool = False
    # The files and folders whose change could alter this reading, apart from the models' own files.
    watched: list[Path] = field(default_factory=list)
    # For each model from a Triton repository, the number of its version.
    versions: dict[str, int] = field(default_factory=dict)
    # The models in a folder that cannot be served, each with the reason.
    refused: dict[str, str] = field(default_factory=dict)
    # Lines for the log, such as which settings were ignored.
    notes: list[str] = field(default_factory=list)


def load_sources(sources: Sequence[Path]) -> Config:
    return read_sources(sources).config


def read_sources(sources: Sequence[Path]) -> Reading:
    """Read what the commands take: model files, each named by its stem, or one configuration file."""
    if any(source.suffix.lower() == ".toml" for source in sources):
        if len(sources) > 1:
            raise SetupError("give either model files or one configuration file; list the models in the file")
        return Reading(load_config(sources[0]), is_one_file=True, watched=[sources[0].absolute()])
    models: dict[str, ModelConfig] = {}
    for source in sources:
        if source.stem in models:
            raise SetupError(
                f"{models[source.stem].path} and {source} would both be called {quoted(source.stem)}; "
                "rename one, or name them in a configuration file"
            )
        models[source.stem] = ModelConfig(path=source.absolute())
    return Reading(Config(models=models))
