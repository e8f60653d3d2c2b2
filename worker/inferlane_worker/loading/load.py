"""Loads a model onto a device."""

from itertools import islice

from inferlane_schemas.config import ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.devices import parse_devices
from inferlane_worker.loading.files import model_files, read_model
from inferlane_worker.loading.ports import declared_outputs, input_ports, output_ports
from inferlane_worker.loading.probes import Prober
from inferlane_worker.loading.samples import find_samples
from inferlane_worker.loading.session import choose_device, open_session, plain_run
from inferlane_worker.loading.zipmap import remove_zipmaps
from inferlane_worker.model import Model, Verdict

__all__ = ["load_model", "model_files"]


def load_model(name: str, config: ModelConfig, device: str, threads: int) -> Model:
    """Load, judge and try a model, or raise `SetupError` with the cause and the fix."""
    chosen, providers = choose_device(parse_devices(device), config.provider_options, threads)
    try:
        source, proto = read_model(config.path)
        data = proto.SerializeToString() if remove_zipmaps(proto) else source.data
        inputs, declared = input_ports(proto), declared_outputs(proto)
        session = open_session(data, config.path, providers, threads, False)
        outputs = output_ports(declared, session.get_outputs())
    except SetupError as error:
        raise SetupError(f"model {quoted(name)}: {error}") from None
    run = plain_run(session)
    rows = tuple(port.name for port in inputs if port.shape and not port.optional)
    names = tuple(port.name for port in outputs)
    samples = list(islice(find_samples(run, inputs, rows), 1))
    verdict = Verdict(False, "batching is off, or no trial input could be made up")
    if rows and samples and config.batching != "off":
        first = next(port.shape[0] for port in inputs if port.shape)
        verdict = Verdict(
            True, "rows are independent", rows, names, first if isinstance(first, int) else None
        )
        if fault := Prober(run, verdict, names, 1e-3).fault(samples[0], True):
            verdict = Verdict(False, fault)
    feeds = tuple(sample.feed for sample in samples)
    return Model(
        name, config, source.version, chosen.label, providers[0][0], inputs, outputs, verdict, run, feeds
    )
