from tests.support.fixtures import rig, sockets  # noqa: F401
