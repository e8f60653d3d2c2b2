"""A set of keys, and a configuration that admits some of them."""

from tests.support.graphs import mlp
from tests.support.models import configure
from tests.support.service import output


class Keys:
    def __init__(self, folder):
        self.folder = folder
        output("keygen", "broker", "clients/door", "workers/gpu", "stranger", "--output", folder)
        self.security = {
            "key": folder / "broker.key_secret",
            "clients": [folder / "clients"],
            "workers": [folder / "workers" / "gpu.key"],
        }
        self.config = configure(folder, {"mlp": mlp()}, security=self.security)

    def keywords(self, own, broker="broker"):
        if own is None:
            return {}
        return {"secret_key": self.folder / f"{own}.key_secret", "broker_key": self.folder / f"{broker}.key"}

    def flags(self, *names):
        return [f"--{key.replace('_', '-')}={path}" for key, path in self.keywords(*names).items()]
