"""Peers that are alive must not be taken for dead."""

from inferlane_schemas.wire.client import Open, Refused
from inferlane_schemas.wire.codec import TAG, encode
from inferlane_schemas.wire.common import Heartbeat
from inferlane_schemas.wire.worker import Register
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker


def test_an_announced_large_message_is_not_taken_for_silence():
    rig = BrokerRig(worker_timeout_s=2, client_timeout_s=2)
    for peer in (FakeClient(rig), FakeWorker(rig)):
        peer.say(Heartbeat(next_bytes=10_000_000))
        peer.vanish()
    rig.advance_to(11)
    assert (rig.status().clients, len(rig.status().workers)) == (1, 1)
    rig.advance_to(13)
    assert (rig.status().clients, len(rig.status().workers)) == (0, 0)


def test_claims_on_a_name_do_not_flood_its_owner():
    rig = BrokerRig()
    owner, other = FakeClient(rig, name="door"), FakeClient(rig, model=None)
    sends = []
    for number in range(300):
        rig.broker.on_client(other.peer, encode(Open(number, "m", "door", "epoch")), rig.now)
        sends += rig.broker.step(rig.now)
    assert sum(send.peer == owner.peer for send in sends) == 1
    rig.advance_to(1)
    assert [refusal.error.code for refusal in other.heard(Refused)] == ["unauthorized"] * 300
    assert not owner.heard(Refused)


def test_a_worker_of_another_release_can_read_its_welcome():
    rig = BrokerRig()
    rig.broker.on_worker(b"old", encode(Register("old", 1, "cpu", 1, [], dialect=1)), rig.now)
    assert [send.parts[0] for send in rig.broker.step(rig.now)] == [TAG]
