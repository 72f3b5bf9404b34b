# SPDX-License-Identifier: LGPL-2.1-or-later
"""halited's command line, and the life of its socket."""

import grp
import os
import re
import socket
import stat
import subprocess

import pytest
from daemon_client import Client

from workloads import host
from workloads.halited import Halited


@pytest.fixture
def path(tmp_path_factory):
    """Short enough for a socket."""
    return tmp_path_factory.mktemp("s") / "sock"


def run(path, *arguments):
    command = [host.HALITED, "--socket", path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=host.TIMEOUT_S)


def assert_serves(path):
    with Client(path) as client:
        client.greet()


def test_help_and_manual_have_the_same_options(path):
    done = run(path, "--help")
    manual = (host.ROOT / "man/halited.8.scd").read_text()
    assert done.returncode == 0
    assert set(re.findall(r"--[a-z-]+", done.stdout)) == set(re.findall(r"--[a-z-]+", manual))
    assert re.fullmatch(r"halited \d\S*\n", run(path, "--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["--bogus"], 2, "--help"),
        (["--group"], 2, "requires an argument"),
        (["extra"], 2, "unexpected argument 'extra'"),
        (["\x1b[2J"], 2, "'?[2J'"),
        *((["--max-workers", n], 2, "from 1 to") for n in ("0", "-1", "", "2x", "9" * 30)),
        (["--group", "no-such-group"], 1, "no group 'no-such-group'"),
        (["--user", "no-such-user"], 1, "--user"),
        (["--user", "root"], 1, "without privileges"),
    ],
)
def test_misuse(path, arguments, status, complaint):
    done = run(path, *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr
    assert not path.exists()


def test_overlong_socket_path(path):
    done = run(path.with_name("s" * 200))
    assert done.returncode == 1
    assert "1 to 107 bytes" in done.stderr


def test_file_in_the_sockets_place_is_kept(path):
    path.write_text("precious")
    assert run(path).returncode == 1
    assert path.read_text() == "precious"


def test_second_instance_leaves_the_first_serving(halited):
    done = run(halited.socket)
    assert done.returncode == 1
    assert "already running" in done.stderr
    assert_serves(halited.socket)


def test_stale_socket_is_replaced(halited):
    halited.kill()
    assert halited.socket.is_socket()
    with Halited(socket=halited.socket):
        assert_serves(halited.socket)


def test_clean_exit_removes_the_socket(halited):
    halited.process.terminate()
    assert halited.wait_exit() == 0
    assert not halited.socket.exists()


@pytest.mark.parametrize("umask", ["000", "077"])
def test_socket_is_for_owner_and_group(path, umask):
    group = grp.getgrnam("daemon") if os.geteuid() == 0 else grp.getgrgid(os.getegid())
    prefix = ["sh", "-c", f'umask {umask} && exec "$@"', "sh"]
    with Halited("--group", group.gr_name, socket=path / "new", prefix=prefix) as halited:
        status = halited.socket.stat()
        assert (stat.S_IMODE(status.st_mode), status.st_gid) == (0o660, group.gr_gid)
        assert stat.S_IMODE(path.stat().st_mode) == 0o755


def test_socket_activation(path):
    unused = path.with_name("unused")
    as_systemd = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(path))
        listener.listen()
        command = ["sh", "-c", as_systemd, "sh", host.HALITED, "--socket", unused]
        with Client(path) as early, subprocess.Popen(command, stdin=listener) as daemon:
            try:
                early.greet()
                assert not unused.exists()
            finally:
                daemon.terminate()
    assert daemon.returncode == 0
    assert path.is_socket()


def test_lines_for_the_journal_have_no_prefix(tmp_path):
    def log(is_journal):
        with open(tmp_path / "log", "w") as file:
            status = os.fstat(file.fileno())
            stream = f"{status.st_dev}:{status.st_ino + (not is_journal)}"
            subprocess.run([host.HALITED, "extra"], stderr=file, env={"JOURNAL_STREAM": stream})
        return (tmp_path / "log").read_text()

    assert log(is_journal=True).startswith("unexpected argument")
    assert log(is_journal=False).startswith("halited[")
