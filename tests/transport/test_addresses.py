import pytest

from inferlane_schemas.errors import SetupError
from inferlane_transport.addresses import Address, check_endpoint


@pytest.mark.parametrize(
    ("text", "host", "port", "is_loopback"),
    [
        ("127.0.0.1:80", "127.0.0.1", "80", True),
        ("[::1]:80", "::1", "80", True),
        ("lo:*", "lo", "*", True),
        ("0.0.0.0:80", "0.0.0.0", "80", False),
        ("[::]:80", "::", "80", False),
        ("*:80", "*", "80", False),
        ("brokers.example:80", "brokers.example", "80", False),
    ],
)
def test_an_address_splits_and_joins_again(text, host, port, is_loopback):
    address = Address.of_endpoint(f"tcp://{text}")
    assert (address.host, address.port, address.is_loopback) == (host, port, is_loopback)
    assert str(address) == text


@pytest.mark.parametrize(
    "endpoint", ["host:1", "tcp://:1", "tcp://h", "tcp://h:65536", "tcp://h:٣", "ipc://"]
)
def test_what_is_no_endpoint_is_refused(endpoint):
    with pytest.raises(SetupError, match="write tcp://HOST:PORT or ipc://PATH"):
        check_endpoint(endpoint)
