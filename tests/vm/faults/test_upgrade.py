# SPDX-License-Identifier: LGPL-2.1-or-later
"""After an upgrade, a QEMU whose protocol halited does not speak does without halited."""

import socket
import socketserver
import threading

import daemon_client as protocol
import pytest
from specimen import assert_runs_on

from workloads import host


@pytest.fixture
def other_release(halited):
    """A socket that passes requests on to halited with another version, and its refusals back."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            data, fds, _, _ = socket.recv_fds(self.request, host.MIB, 16)
            version = (protocol.VERSION + 1).to_bytes(4, "little")
            with protocol.Client(halited.socket) as client:
                client.send(data[:8] + version + data[12:], *map(client.keep, fds))
                self.request.send(client.socket.recv(host.MIB))

    class Server(socketserver.UnixStreamServer):
        socket_type = socket.SOCK_SEQPACKET

    with Server(str(halited.directory / "relay.sock"), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_address
        server.shutdown()


def test_a_refused_qemu_restores_and_saves(other_release, new_vm, image, assert_holds, tmp_path):
    vm = new_vm(daemon=other_release).restore(image)
    info = vm.wait_restore()
    assert info["engine"] == "qemu"
    assert f"speaks protocol {protocol.VERSION + 1}" in info["reason"]
    assert_runs_on(vm)
    vm.stop()
    vm.save(tmp_path / "saved")
    assert_holds(tmp_path / "saved", vm)
