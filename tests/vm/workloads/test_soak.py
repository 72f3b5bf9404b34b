# SPDX-License-Identifier: LGPL-2.1-or-later
"""The soak runs outside CI; a few cycles here keep it working."""

import contextlib
import glob
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from workloads import host, soak


def test_a_short_soak(best_accel, capsys):
    soak.main(["--cycles", "8", "--accel", best_accel])
    assert "8 cycles: no wrong byte" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("backing", ["memfd", "tmpfs", "hugetlb", "hugetlb-shared"], indirect=True)
def test_a_soak_on_each_kind_of_memory(accel, backing, capsys):
    soak.main(["--cycles", "30", "--accel", accel, "--backing", backing])
    assert "30 cycles: no wrong byte" in capsys.readouterr().out


def processes_in(session):
    found = []
    for pid in host.pids():
        with contextlib.suppress(OSError):
            stat = Path(f"/proc/{pid}/stat").read_text()
            state, _, _, its_session = stat.rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                found.append(pid)
    return found


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGHUP), (os.killpg, signal.SIGINT)],
    ids=["kill", "hang-up", "ctrl-c"],
)
def test_a_signalled_soak_leaves_nothing_behind(best_accel, send, number):
    # The tests may run in the background, or under nohup, with some signals ignored.
    command = ["env", "--default-signal", sys.executable, "-m", "workloads.soak"]
    command += ["--accel", best_accel]
    # Not tmp_path, which is too long to hold sockets.
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "TMPDIR": scratch}
        child = subprocess.Popen(command, cwd=host.ROOT, env=environment, start_new_session=True)
        try:
            host.wait_for(lambda: glob.glob(f"{scratch}/halite-soak-*/image"), "the first save")
            send(child.pid, number)
            assert child.wait(host.TIMEOUT_S) == 128 + number
            assert os.listdir(scratch) == []
            host.wait_for(lambda: not processes_in(child.pid), "its processes to end")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
