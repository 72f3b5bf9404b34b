# SPDX-License-Identifier: LGPL-2.1-or-later
"""Incremental images without libvirt: what the halite command does around a save and a restore."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from workloads.qmp import Json
from workloads.vm import VM

_ID = slice(24, 40)
_ID_BYTES = 16


def image_id(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_ID.stop)[_ID]


def begin_save(vm: VM, image: Path, parent: Path | None, trace_ms: int | None = 0) -> None:
    """halite-save against the image that was last saved in that directory, if it is named."""
    arguments: Json = {} if trace_ms is None else {"trace_ms": trace_ms}
    (hashes := image.with_name("hashes")).touch(0o600)
    for name, path, mode in (("hashes", hashes, "r+b"), ("parent", parent, "rb")):
        if path:
            with open(path, mode) as file:
                vm.qmp.send_fd(name, file.fileno())
            arguments[name] = name
    vm.qmp("halite-save", uri=f"file:{image}", **arguments)


def save(vm: VM, image: Path, parent: Path | None, trace_ms: int | None = 0) -> Json:
    begin_save(vm, image, parent, trace_ms)
    return vm.wait_save()


@contextlib.contextmanager
def fd_server(
    name: bytes, choose: Callable[[bytes], list[Path]], once: bool = False
) -> Iterator[None]:
    """Meanwhile answers each request to the socket of this name with the files chosen for it."""

    def serve() -> None:
        with contextlib.suppress(OSError):  # The listener has been shut down.
            while True:
                with listener.accept()[0] as client, contextlib.ExitStack() as stack:
                    paths = choose(client.recv(1024))
                    fds = [stack.enter_context(path.open("rb")).fileno() for path in paths]
                    socket.send_fds(client, [bytes([len(fds)])], fds)
                if once:
                    return

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0halite/ancestors/{name.hex()}")
        listener.listen()
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def serving(image: Path, files: dict[bytes, Path] | None = None) -> AbstractContextManager[None]:
    """Offers the ancestors of a bare image, from its directory, to whoever asks for them."""
    known = files or {image_id(path): path for path in image.parent.iterdir() if path.is_file()}

    def choose(ids: bytes) -> list[Path]:
        wanted = [ids[at : at + _ID_BYTES] for at in range(0, len(ids), _ID_BYTES)]
        return [known[key] for key in wanted if key in known]

    return fd_server(next(key for key, path in known.items() if path == image), choose)
