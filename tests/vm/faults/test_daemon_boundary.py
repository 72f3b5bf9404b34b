# SPDX-License-Identifier: LGPL-2.1-or-later
"""halited trusts no client, and one that lies, stalls or floods harms no other guest."""

import contextlib
import grp
import json
import os
import pwd
import re
import socket
import struct
import time
from pathlib import Path

import daemon_client as protocol
import pytest
from daemon_client import HURRY, START_FILL, Client, hello, message
from specimen import HELD_OPEN, assert_dies_of, assert_runs_on, restore_info, status_of

from workloads import host, usage
from workloads.halited import Halited

GROUP = grp.getgrnam("daemon")
STRANGER, OTHER_STRANGER = 54321, 54322


@contextlib.contextmanager
def unharmed_guest(new_vm, specimen, halited):
    """A restore that the daemon serves from before the block until after it."""
    vm = new_vm(daemon=halited.socket, **HELD_OPEN).restore(specimen.path)
    vm.guest.touch(10)
    worker = restore_info(vm)["worker-pid"]
    host.wait_for(lambda: halited.workers() == [worker], "the userfaultfd holder's worker to go")
    yield vm
    assert_runs_on(vm)
    assert restore_info(vm)["engine"] == "daemon"
    assert halited.alive
    assert "worker died" not in halited.stderr
    host.wait_for(lambda: set(halited.workers()) <= {worker}, "the other workers to go")


@pytest.fixture
def bystander(new_vm, specimen, halited):
    with unharmed_guest(new_vm, specimen, halited) as vm:
        yield vm


@pytest.fixture
def start(halite, specimen):
    """start(**changes) is a message that starts a restore of the specimen into nowhere."""
    count = len(json.loads(halite("inspect", "--json", specimen.path).stdout)["ram_blocks"])
    good = {
        "image_id": protocol.image_id(specimen.path),
        "addresses": [(i + 1) << 32 for i in range(count)],
    }
    return lambda **changes: protocol.start(**{**good, **changes})


def open_fds(pid):
    return sorted(os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir() if int(fd.name) > 2)


@contextlib.contextmanager
def lone_client(halited):
    """Waits for its worker to go, so that a series stays within the limit for one process."""
    others = set(halited.workers())
    with Client(halited.socket) as client:
        yield client
    host.wait_for(lambda: set(halited.workers()) <= others, "the worker to go")


@contextlib.contextmanager
def group_daemon(*arguments):
    with Halited("--group", GROUP.gr_name, *arguments) as halited:
        halited.directory.chmod(0o755)
        yield halited


def test_only_the_group_is_served(root, new_vm, specimen):
    with group_daemon() as halited, unharmed_guest(new_vm, specimen, halited):
        for identity in [(STRANGER, GROUP.gr_gid), (STRANGER, STRANGER, GROUP.gr_gid)]:
            with Client(halited.socket, identity) as client:
                client.greet()
        with pytest.raises(PermissionError):
            Client(halited.socket, (STRANGER, STRANGER))

        # The daemon does not rely on the socket's mode.
        halited.socket.chmod(0o666)
        with Client(halited.socket, (STRANGER, STRANGER, OTHER_STRANGER)) as client:
            client.send(hello())
            assert f"user {STRANGER} is not allowed" in client.refusal()


def test_bad_greetings(halited, bystander, image, start):
    for data, fd_count, complaint in [
        (b"\1", 0, "malformed"),
        (hello()[:-1], 0, "malformed"),
        (hello() + str(image).encode(), 0, "malformed"),
        (hello() + bytes(100_000), 1, "malformed"),
        (message(0), 0, "malformed"),
        (message(99), 0, "malformed"),
        (hello(version=2), 0, "speaks protocol 2"),
        (hello(), 2, "greeting"),
        (hello(), 200, "greeting"),
        (message(HURRY), 0, "greeting"),
        (start(), 1, "greeting"),
        (protocol.hold_uffd(), 0, "greeting"),
        (protocol.hold_uffd(), 1, "not a userfaultfd"),
        (protocol.hold_uffd(count=1 << 28), 1, "malformed"),
        (message(protocol.FAILURE, body=b"\xff" * 256), 0, "greeting|malformed"),
    ]:
        with lone_client(halited) as client:
            client.send(data, *[client.open(image)] * fd_count)
            assert re.search(complaint, client.refusal()), data[:16]


def test_bad_starts(halited, bystander, image, start):
    many = [1 << 32] * protocol.MAX_RAM_BLOCKS
    for data, fds, complaint in [
        (start(), [], "userfaultfd"),
        (start(), ["pipe"], "userfaultfd"),
        (start(), ["userfaultfd", "userfaultfd"], "an ancestor"),
        (hello(), ["userfaultfd"], "userfaultfd"),
        (message(HURRY), [], "userfaultfd"),
        (start(count=0), ["userfaultfd"], "malformed"),
        (start(count=1 << 61, addresses=[]), ["userfaultfd"], "malformed"),
        (start(addresses=[*many, 0]), ["userfaultfd"], "malformed"),
        (start(addresses=many), ["userfaultfd"], "does not hold the image"),
        (start(addresses=[]), ["userfaultfd"], "does not hold the image"),
        (start(image_id=bytes(16)), ["userfaultfd"], "does not hold the image"),
        (start(base=1), ["userfaultfd"], "not a Halite image"),
        (start(base=(1 << 64) - 1), ["userfaultfd"], "not a Halite image"),
        (start(flags=START_FILL), ["userfaultfd"], "cannot place pages"),
    ]:
        with lone_client(halited) as client:
            client.greet(client.open(image))
            client.send(data, *(getattr(client, kind)() for kind in fds))
            assert complaint in client.refusal(), (data[:48], fds)


def test_commands_out_of_turn(halited, bystander, image, start):
    for commands in [[hello()], [start()], [message(protocol.STOP_RECORDING)] * 1000]:
        with Client(halited.socket) as client:
            client.greet(client.open(image))
            client.send(start(), client.userfaultfd())
            assert client.receive().kind == protocol.STATUS
            for command in commands:
                client.send(command)
            assert "unexpected message" in client.refusal()


def test_fd_gains_no_access_from_the_daemon(halited, bystander, image, start):
    """It reopens the image to lease it, which must not let a client read what it could not."""
    for opener in [
        lambda client: client.open(image, os.O_WRONLY),
        lambda client: client.open(image, os.O_PATH),
        lambda client: client.open(image, os.O_ACCMODE),
        lambda client: client.open(image.parent),
        lambda client: client.open("/proc/self/status"),
        lambda client: client.pipe(),
    ]:
        with lone_client(halited) as client:
            welcome = client.greet(opener(client))
            assert not welcome.flags & protocol.WELCOME_LEASE
            assert len(welcome.fds) == 1 + bool(welcome.flags & protocol.WELCOME_DEVICE)
            client.send(start(), client.userfaultfd())
            assert re.search("cannot read|not a regular|not a Halite", client.refusal())


def test_only_images_are_leased(halited, image, tmp_path):
    """A lease holds up those who want to write the file."""
    (tmp_path / "other").write_text("no image, but readable\n")
    for path, leased in [(image, True), (tmp_path / "other", False)]:
        with Client(halited.socket) as client:
            assert bool(client.greet(client.open(path)).flags & protocol.WELCOME_LEASE) == leased


def test_fd_that_is_slow_to_close_holds_up_nobody(root, halited, target):
    """The last to close a lingering socket sleeps, and that is whoever discards the message."""
    halited.directory.chmod(0o755)
    halited.socket.chmod(0o666)
    supervisor = target(halited.pid)
    supervisor.freeze()
    with (
        socket.create_server(("127.0.0.1", 0)) as deaf,
        Client(halited.socket, (STRANGER, STRANGER)) as client,
    ):
        with socket.create_connection(deaf.getsockname()) as lingering:
            lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
            with contextlib.suppress(BlockingIOError):
                while lingering.send(bytes(host.MIB), socket.MSG_DONTWAIT):
                    pass
            client.send(hello(), lingering.fileno())
        supervisor.thaw()
        with Client(halited.socket) as newcomer:
            newcomer.greet()
        assert "not allowed" in client.refusal()


def test_silent_client_is_dropped(halited, bystander):
    with Client(halited.socket) as client:
        bystander.guest.touch(100)
        assert "timed out" in client.refusal()


@pytest.mark.slow
def test_client_that_never_starts_is_dropped(halited, bystander, image):
    with Client(halited.socket) as client:
        client.greet(client.open(image))
        assert "timed out" in client.refusal()


def test_client_that_never_reads_holds_up_nobody(halited, bystander, new_vm, specimen, start):
    with Client(halited.socket) as client:
        client.greet(client.open(specimen.path))
        client.send(start(), client.userfaultfd())
        with new_vm(daemon=halited.socket).restore(specimen.path) as newcomer:
            assert newcomer.wait_restore()["engine"] == "daemon"
        assert client.worker_pid in halited.workers()


def test_flood_from_one_process(halited, bystander, new_vm, specimen, start):
    fds_before = len(usage.open_files(halited.pid))
    with contextlib.ExitStack() as held:
        for _ in range(4):
            client = held.enter_context(Client(halited.socket))
            client.greet(client.open(specimen.path))
            client.send(start(), client.userfaultfd())
        for _ in range(300):
            with Client(halited.socket) as client:
                client.send(hello(), client.pipe())
                assert "too many connections" in client.refusal()
        with new_vm(daemon=halited.socket).restore(specimen.path) as newcomer:
            assert newcomer.wait_restore()["engine"] == "daemon"
    for _ in range(300):
        Client(halited.socket).close()
    host.wait_for(
        lambda: len(usage.open_files(halited.pid)) <= fds_before, "the daemon to close its fds"
    )


def test_clients_cannot_flood_the_log(halited):
    def be_refused():
        with Client(halited.socket) as client:
            client.send(b"\1")
            client.refusal()

    started = time.monotonic()
    for _ in range(1000):
        be_refused()
    burst, lines_per_s = 100, 10
    lines = halited.stderr.count("not serving")
    assert burst <= lines <= burst + 1 + lines_per_s * (time.monotonic() - started)
    host.wait_for(lambda: be_refused() or "dropped_lines=" in halited.stderr, "the count")


def test_one_user_cannot_take_every_worker(root, new_vm, specimen, start):
    with (
        group_daemon("--max-workers", "8") as halited,
        unharmed_guest(new_vm, specimen, halited),
        contextlib.ExitStack() as held,
    ):

        def connect(uid):
            return held.enter_context(Client(halited.socket, (uid, GROUP.gr_gid)))

        def occupy(uid):
            client = connect(uid)
            client.greet(client.open(specimen.path))
            client.send(start(), client.userfaultfd())

        for _ in range(6):
            occupy(STRANGER)
        assert "busy" in connect(STRANGER).refusal()
        occupy(OTHER_STRANGER)

        # With every place taken, a new guest does without the daemon.
        latecomer = new_vm(daemon=halited.socket, **HELD_OPEN).restore(specimen.path)
        assert "--max-workers" in restore_info(latecomer)["reason"]
        assert_runs_on(latecomer)


@pytest.mark.parametrize("user", [None, "daemon"])
def test_worker_is_confined(root, user, new_vm, specimen, image):
    account = pwd.getpwnam(user or "nobody")
    with (
        Halited(*(["--user", user] if user else [])) as halited,
        unharmed_guest(new_vm, specimen, halited),
        new_vm(daemon=halited.socket, **HELD_OPEN).restore(image) as vm,
    ):
        vm.guest.touch(10)
        worker = restore_info(vm)["worker-pid"]
        for thread in os.listdir(f"/proc/{worker}/task"):
            with contextlib.suppress(FileNotFoundError):  # io_uring's come and go.
                status = status_of(thread)
                assert status["Uid"] == [str(account.pw_uid)] * 4
                assert status["Gid"] == [str(account.pw_gid)] * 4
                assert status["Groups"] == []
                assert all(int(status[f"Cap{s}"][0], 16) == 0 for s in ("Eff", "Prm", "Inh", "Amb"))
                assert (status["Seccomp"], status["NoNewPrivs"]) == (["2"], ["1"])

        # Its own image and connection, and nothing of the other guest's or the supervisor's.
        kinds = [re.sub(r":\[\d+\]|anon_inode:", "", fd) for fd in open_fds(worker)]
        kinds = [kind for kind in kinds if kind not in ("[eventfd]", "[io_uring]")]
        shared_page = "/memfd:halite-disks (deleted)"
        assert sorted(kinds) == sorted([str(image), "[userfaultfd]", "socket", shared_page])
        # Root owns these files of a process that its own user may not inspect.
        assert Path(f"/proc/{worker}/mem").stat().st_uid == 0
        limits = Path(f"/proc/{worker}/limits").read_text()
        assert re.search(r"Max core file size +0 +0 ", limits)
        assert re.search(r"Max data size +\d+ +\d+ ", limits)
        assert re.search(r"Max open files +64 +64 ", limits)


def test_image_is_parsed_only_in_the_sandbox(root, halited, disk, image_on_disk, start):
    with Client(halited.socket) as client:
        # With privileges it looks at the magic alone, to know whether to lease the file.
        disk.inject("read", "stall", range(len("LibvirtQemud"), 1 << 40))
        client.greet(client.open(image_on_disk))
        client.send(start(), client.userfaultfd())
        disk.wait_hits()
        status = status_of(client.worker_pid)
        disk.heal()
    assert "0" not in status["Uid"]
    assert (int(status["CapPrm"][0], 16), status["Seccomp"]) == (0, ["2"])


def test_logs_hold_no_guest_memory(halited, halite, new_vm, specimen, rng, tmp_path):
    """Not even of a block that fails its checksum, nor when a client sends it as a message."""
    image = tmp_path / "image"
    halite("convert", "--codec", "none", specimen.path, image)
    data = bytearray(image.read_bytes())
    at = data.index(b"HALITEPG", len(data) // 2)
    data[at + 100] ^= 1
    image.write_bytes(data)
    page = bytes(data[at : at + 4096])

    vm = new_vm(daemon=halited.socket, **HELD_OPEN).restore(image)
    assert_dies_of(vm, "checksum", vm.guest.check)
    for sent in (page, message(protocol.FAILURE, body=page[:256])):
        with Client(halited.socket) as client:
            client.send(sent)
            client.refusal()
    host.wait_for(lambda: not halited.workers(), "the workers to go")

    assert "checksum" in halited.stderr
    logs = b"".join((process.directory / "stderr").read_bytes() for process in (halited, vm))
    assert re.fullmatch(rb"[ -~\n]*", logs)
    for word in (page[i : i + 8] for i in range(0, len(page), 8)):
        assert not any(
            form in logs for form in (word, word.hex().encode(), word[::-1].hex().encode())
        )
