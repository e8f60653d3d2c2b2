"""What the commands take as their configuration."""

from collections.abc import Sequence
from pathlib import Path

from inferlane_schemas.config import Config, ModelConfig, load_config
from inferlane_schemas.errors import SetupError, quoted


def load_sources(sources: Sequence[Path]) -> Config:
    """Read what the commands take: model files, each named by its stem, or one configuration file."""
    if any(source.suffix.lower() == ".toml" for source in sources):
        if len(sources) > 1:
            raise SetupError("give either model files or one configuration file; list the models in the file")
        return load_config(sources[0])
    models: dict[str, ModelConfig] = {}
    for source in sources:
        if source.stem in models:
            raise SetupError(
                f"{models[source.stem].path} and {source} would both be called {quoted(source.stem)}; "
                "rename one, or name them in a configuration file"
            )
        models[source.stem] = ModelConfig(path=source.absolute())
    return Config(models=models)
