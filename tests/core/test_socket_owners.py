import os
import socket
import subprocess
import sys

import psutil
import pytest

from cukiln_core import socket_owners
from cukiln_core.socket_owners import client_owner, is_this_machine, listener_owner, server_owner
from tests.support.users import listener_of, new_socket, sockets_of

CLIENT, SERVER = 4001, 4002


@pytest.fixture(params=["sock_diag", "tables"])
def _each_source(request, monkeypatch):
    if request.param == "tables":  # the kernel then refuses the protocol, as gVisor does
        monkeypatch.setattr(socket_owners, "_NETLINK_SOCK_DIAG", 99)


@pytest.mark.parametrize(
    ("bound", "dialled"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("0.0.0.0", "127.0.0.2"),
        ("::1", "::1"),
        ("::", "127.0.0.1"),
    ],
)
@pytest.mark.usefixtures("_each_source")
def test_each_end_has_its_owner_until_it_is_closed(bound, dialled):
    with listener_of(SERVER, bound) as listener, new_socket(CLIENT, dialled) as client:
        client.connect((dialled, listener.getsockname()[1]))
        ends = client.getsockname(), client.getpeername()
        assert server_owner(*ends) == listener_owner(ends[1]) == SERVER
        with sockets_of(SERVER):
            accepted, peer = listener.accept()
        with accepted:
            assert server_owner(*ends) == SERVER
            assert client_owner(peer, accepted.getsockname()) == CLIENT
            client.close()
            assert client_owner(peer, accepted.getsockname()) is None  # and not root


@pytest.mark.usefixtures("_each_source")
def test_an_accepted_connection_is_not_the_next_listeners():
    with listener_of(SERVER) as listener, socket.socket() as client, socket.socket() as second:
        second.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        client.connect(address := listener.getsockname())
        with sockets_of(SERVER), listener.accept()[0]:
            listener.close()
            second.bind(address)
            second.listen()
            assert listener_owner(address) == os.geteuid()
            assert server_owner(client.getsockname(), address) == SERVER


@pytest.mark.usefixtures("_each_source")
def test_a_listener_is_not_taken_for_a_client():
    with listener_of(SERVER) as listener:
        assert client_owner(address := listener.getsockname(), ("127.0.0.1", 1)) is None
    assert listener_owner(address) is None


def test_this_machine_is_all_of_its_addresses_and_no_other():
    own = [
        socket.getaddrinfo(each.address, 1)[0][4]
        for addresses in psutil.net_if_addrs().values()
        for each in addresses
        if each.family == socket.AF_INET
    ]
    assert all(map(is_this_machine, [*own, ("127.9.9.9", 1), ("::ffff:127.0.0.2", 1, 0, 0)]))
    assert not any(map(is_this_machine, [("203.0.113.77", 1), ("2001:db8::77", 1, 0, 0)]))


def test_users_that_a_namespace_does_not_map_are_not_all_one():
    with listener_of(SERVER) as listener:
        code = f"""if True:
            import os
            from cukiln_core.socket_owners import listener_owner
            print(os.geteuid(), listener_owner({listener.getsockname()}))
        """
        said = subprocess.check_output(["unshare", "--user", sys.executable, "-c", code])
    assert said == b"65534 None\n"
