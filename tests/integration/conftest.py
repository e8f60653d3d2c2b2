from tests.support.fixtures import client, puppet, puppet_rig, rig, run_mlp, service, sockets  # noqa: F401
