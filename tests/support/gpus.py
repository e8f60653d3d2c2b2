"""Stand-ins for onnxruntime's CUDA and TensorRT providers, which compute on the CPU.

They follow the providers' source. CUDA keeps a convolution's plan for the last input shape alone.
TensorRT builds an engine as the session opens if it has a profile or every shape is fixed, and then fails
outside that profile. Otherwise it builds inside each execution whose shapes leave the range seen so far.
Its cache knows an engine only by its prefix.
"""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnxruntime

from inferlane_worker.devices import executing, nvidia_libraries
from inferlane_worker.devices.binding import BoundExecute
from inferlane_worker.devices.names import CPU, CUDA, TENSORRT
from inferlane_worker.devices.resident import resident_execute
from tests.support.nvidia_driver import H100, DriverLibrary, use_driver


def _shapes(text):
    pairs = (entry.rsplit(":", 1) for entry in text.split(",") if entry)
    return {name: tuple(map(int, sizes.split("x"))) for name, sizes in pairs}


class Gpus:
    """`spoil` may change a GPU's graph. `events` has "build", "late build", "outside" and "plan".

    `placed` has the provider of each part of the graph, and `inner` names tensors in it with a free axis.
    """

    def __init__(self, monkeypatch, gpu=H100, spoil=bytes):
        self.placed, self.inner = None, set()
        self.events, self.options, self.graphs, self.executed = [], [], [], []
        self._spoil, self._real = spoil, onnxruntime.InferenceSession
        use_driver(monkeypatch, DriverLibrary(13000, gpu))
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
        monkeypatch.setattr(onnxruntime, "InferenceSession", self._open)
        monkeypatch.setattr(nvidia_libraries, "preload", lambda device: None)
        monkeypatch.setattr(
            executing, "BoundExecute", lambda s, _, n, steady: BoundExecute(s, "cpu", n, steady)
        )
        monkeypatch.setattr(executing, "resident_execute", lambda s, _, n: resident_execute(s, "cpu", n))

    def _open(self, data, options=None, providers=(CPU,), **keys):
        provider, settings = providers[0] if isinstance(providers[0], tuple) else (providers[0], {})
        if provider == CPU:
            return self._real(data, options, providers=[CPU], **keys)
        is_trial = b"trial" in data and len(data) < 200
        real = self._real(data if is_trial else self._spoil(data), options, providers=[CPU], **keys)
        before = partial(self._replan, []) if provider == CUDA else self._engine(real, settings, is_trial)
        if not is_trial:
            self.options.append(settings)
            self.graphs.append(data)
        placed = self.placed or [provider]
        return _Session(real, provider, placed, lambda shapes: (before(shapes), self.executed.append(shapes)))

    def _replan(self, last, shapes):
        if last != [shapes]:
            self.events.append("plan")
        last[:] = [shapes]

    def _engine(self, session, settings, is_trial):
        least, usual, most = (
            _shapes(settings.get(f"trt_profile_{n}_shapes", "")) for n in ("min", "opt", "max")
        )
        inputs = {each.name: each.shape for each in session.get_inputs()}
        free = {name for name, shape in inputs.items() if not all(isinstance(size, int) for size in shape)}
        inner = set() if is_trial else self.inner
        if not least.keys() == usual.keys() == most.keys() or (most and (free | inner) - most.keys()):
            raise RuntimeError("User needs to provide all the dynamic shape inputs with associated profiles")
        if any(len(most[name]) != len(inputs[name]) for name in most.keys() & inputs.keys()):
            raise RuntimeError("a profile does not have its input's rank")
        is_explicit = bool(most) or not (free or inner)
        if is_explicit and not is_trial:
            is_cached = settings.get("trt_engine_cache_enable") == "True"
            file = Path(settings.get("trt_engine_cache_path", ""), settings["trt_engine_cache_prefix"])
            if is_cached and file.exists() and file.stat().st_size:
                raise RuntimeError(f"TensorRT EP could not deserialize engine from cache: {file}")
            if not (is_cached and file.exists()):
                self.events.append("build")
            if is_cached:
                file.touch()

        def before(shapes):
            for name in free:
                low, high = least.get(name, shapes[name]), most.get(name, shapes[name])
                if name in most and all(a <= n <= b for a, n, b in zip(low, shapes[name], high, strict=True)):
                    continue
                if is_explicit:
                    self.events.append("outside")
                    raise RuntimeError(f"the engine was given {shapes}, outside its profile")
                least[name], most[name] = (
                    tuple(map(min, low, shapes[name])),
                    tuple(map(max, high, shapes[name])),
                )
                self.events.append("late build")

        return before


class _Session:
    def __init__(self, real, provider, placed, before):
        self._real, self._provider, self._placed, self._before = real, provider, placed, before
        self._sess = SimpleNamespace(run=self._run)

    def __getattr__(self, name):
        return getattr(self._real, name)

    def get_providers(self):
        return [self._provider, CPU]

    def get_provider_graph_assignment_info(self):
        return [SimpleNamespace(ep_name=each) for each in self._placed]

    def _run(self, names, feed, options):
        self._before({name: array.shape for name, array in feed.items()})
        return self._real._sess.run(names, feed, options)

    def io_binding(self):
        return _Binding(self._real.io_binding())

    def run_with_iobinding(self, binding):
        self._before(dict(binding.shapes))
        self._real.run_with_iobinding(binding.real)


class _Binding:
    def __init__(self, real):
        self.real, self.shapes = real, {}

    def __getattr__(self, name):
        return getattr(self.real, name)

    def bind_cpu_input(self, name, array):
        self.shapes[name] = array.shape
        self.real.bind_cpu_input(name, array)

    def bind_ortvalue_input(self, name, value):
        self.shapes[name] = tuple(value.shape())
        self.real.bind_ortvalue_input(name, value)
