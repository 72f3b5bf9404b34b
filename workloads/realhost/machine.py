# SPDX-License-Identifier: LGPL-2.1-or-later
"""The test host: booting it, and running commands in it over SSH.

TCG emulates AMD's SVM, so the host has KVM whatever this machine has. All its state is in one
directory, so that a later run can go on with a host that an earlier one kept.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from workloads import debian, host
from workloads.channel import Channel
from workloads.qmp import Qmp
from workloads.realhost import images, kernel_log
from workloads.vm import option_list

TIMEOUT_S = 900.0
# Under TCG, other processors write to the first one's flags without a lock, and guests that run on
# it triple-fault.
GUEST_CPUS = "1,2"
# A second disk, whose reads limit_reads() can slow down.
SLOW_DIRECTORY = "/srv/slow"
# All that the host can reach outside itself; see relay().
RELAY = "10.0.2.100:9000"
# What Debian's kernels have: no debug_pagealloc, and KFENCE only from Debian 13 on.
MEMORY_DEBUGGING = "slub_debug=FZP page_poison=1 kfence.sample_interval=10"
# Each is /dev/disk/by-id/virtio-NAME in the host. The last holds the guest's root.
_DISKS = {"root": "qcow2", "slow": "raw", "spare": "raw", "guest": "qcow2"}
# The watchdogs stay on, with the patience that emulation on a busy machine needs.
_COMMAND_LINE = (
    "root=/dev/vda rw mitigations=off no_timer_check tsc=reliable cryptomgr.notests"
    " watchdog_thresh=60 rcupdate.rcu_cpu_stall_timeout=300 systemd.show_status=no"
    " modules_load=kvm_amd"  # udev can be so slow that libvirtd starts first
)
# TCG flushes its TLB at each timer tick of a nested guest, and a few such guests then do little
# else. With its clocks at a quarter of their speed, the host seems to be four times as fast.
_SLOW_CLOCK = ("env", "LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1", "FAKETIME=+0 x0.25")


class CommandError(Exception):
    """A command in the test host failed."""


class Machine:
    def __init__(self, release: str, directory: Path) -> None:
        self.release = release
        self.directory = directory
        self.console = directory / "console"
        self.files = images.host_files(release)

    def qmp(self, command: str, **arguments: Any) -> Any:
        with contextlib.closing(Channel.connect(self.directory / "qmp")) as channel:
            return Qmp(channel).execute(command, arguments)

    @property
    def alive(self) -> bool:
        with contextlib.suppress(FileNotFoundError, ConnectionError):
            return bool(self.qmp("query-status"))
        return False

    def _qemu_arguments(self, kernel_options: str) -> list[str | Path]:
        here = self.directory
        command_line = f"{_COMMAND_LINE} {kernel_log.COMMAND_LINE} {kernel_options}"
        relay = shlex.join(["sh", str(here / "relay")])
        forwards = {"hostfwd": "tcp:127.0.0.1:0-:22", "guestfwd": f"tcp:{RELAY}-cmd:{relay}"}
        arguments: list[str | Path] = [
            *("-nodefaults", "-no-user-config", "-display", "none", "-daemonize"),
            *("-accel", "tcg", "-cpu", "max,la57=off", "-M", "q35", "-smp", "3", "-m", "3072"),
            *("-kernel", self.files / "kernel", "-initrd", self.files / "initrd"),
            *("-append", command_line, "-serial", f"file:{self.console}"),
            *("-chardev", option_list("socket,server=on,wait=off,id=qmp", {"path": here / "qmp"})),
            *("-mon", "qmp,mode=control", "-device", "virtio-rng-pci"),
            *("-netdev", option_list("user,id=net,restrict=on,ipv6=off", forwards)),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        for name, form in _DISKS.items():
            drive = {"id": name, "file": here / f"{name}.disk", "format": form}
            arguments += ["-drive", option_list("if=none,cache=unsafe", drive)]
            arguments += ["-device", f"virtio-blk-pci,drive={name},serial={name}"]
        return arguments

    def _make_disks(self) -> None:
        root, slow, spare, guest = (self.directory / f"{name}.disk" for name in _DISKS)
        for disk, files in ((root, self.files), (guest, images.guest_files())):
            debian.overlay(disk, files / "root.img")
        host.run("/sbin/mke2fs", "-t", "ext4", "-E", "lazy_itable_init=0", slow, "2G")
        host.run("qemu-img", "create", "-f", "raw", spare, "2G")

    def boot(self, kernel_options: str = "", slow_clock: bool = False) -> None:
        """Start a new host, in place of any that was kept."""
        self.close()
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(mode=0o700, parents=True)
        self._make_disks()
        prefix = _SLOW_CLOCK if slow_clock else ()
        host.run(*prefix, host.HALITE_QEMU, *self._qemu_arguments(kernel_options))
        self._configure_ssh()
        self._wait_booted()
        disk = "/dev/disk/by-id/virtio-slow"
        self.run(
            f"echo '{disk} {SLOW_DIRECTORY} ext4 noatime' >>/etc/fstab\n"
            f"mount --mkdir {SLOW_DIRECTORY}"
        )

    def _configure_ssh(self) -> None:
        forwards = self.qmp("human-monitor-command", **{"command-line": "info usernet"})
        (port,) = re.findall(r"HOST_FORWARD\]\s+\d+\s+\S+\s+(\d+)", forwards)
        (self.directory / "ssh").write_text(
            f"HostName 127.0.0.1\nPort {port}\nUser root\nBatchMode yes\nLogLevel ERROR\n"
            f'IdentityFile "{self.files}/key"\nIdentitiesOnly yes\nIdentityAgent none\n'
            f'UserKnownHostsFile "{self.directory}/known_hosts"\nStrictHostKeyChecking accept-new\n'
            f'ControlMaster auto\nControlPath "{self.directory}/ssh-%r"\nControlPersist yes\n'
            "StreamLocalBindUnlink yes\nKexAlgorithms curve25519-sha256\n"
            "Ciphers aes128-gcm@openssh.com\n"
        )

    def _ssh(self, user: str, *options: str) -> list[str]:
        return ["ssh", "-F", str(self.directory / "ssh"), "-l", user, *options, "test-host"]

    def _wait_booted(self, not_boot_id: str = "") -> None:
        def answers() -> bool:
            probe = [*self._ssh("root", "-oControlPath=none", "-oConnectTimeout=30")]
            probe.append("cat /proc/sys/kernel/random/boot_id")
            self._require_no_panic()
            if not self.alive:
                raise CommandError(f"the test host's QEMU has ended: see {self.console}")
            if b"task swapper/0:1 blocked" in self.console.read_bytes():
                raise CommandError("the test host's kernel hung before it ran init; try again")
            done = subprocess.run(probe, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            return done.returncode == 0 and done.stdout.strip() != not_boot_id

        host.wait_for(answers, "the test host to boot", TIMEOUT_S, interval=5)
        self.run("systemctl is-system-running --wait || { systemctl --failed; exit 1; }")

    def _require_no_panic(self) -> None:
        if b"Kernel panic" in self.console.read_bytes():
            raise CommandError(f"the test host's kernel panicked: see {self.console}")

    def reboot(self) -> None:
        boot_id = self.run("cat /proc/sys/kernel/random/boot_id").strip()
        self.run("systemd-run --quiet --on-active=1 --timer-property=AccuracySec=1 reboot")
        self.log_out("root")
        self._wait_booted(boot_id)

    def log_out(self, user: str) -> None:
        """Close the connection that this user's commands share."""
        subprocess.run(self._ssh(user, "-O", "exit"), capture_output=True, check=False)

    def attempt(
        self, script: str, user: str = "root", stdin: bytes = b"", timeout: float = TIMEOUT_S
    ) -> "subprocess.CompletedProcess[str]":
        """Run a shell script, which stops at its first failure."""
        command = [*self._ssh(user), f"set -e\n{script}"]
        deadline = time.monotonic() + timeout
        # A file, because communicate() does not go on sending after a timeout.
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            pipe = subprocess.PIPE
            child = subprocess.Popen(
                command, stdin=source, stdout=pipe, stderr=pipe, text=True, errors="replace"
            )
        with child, contextlib.ExitStack() as cleanup:
            cleanup.callback(child.kill)
            while time.monotonic() < deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, errors = child.communicate(timeout=5)
                    return subprocess.CompletedProcess(script, child.returncode, output, errors)
                self._require_no_panic()
        raise TimeoutError(f"waited {timeout:g} s for {script!r}")

    def run(
        self, script: str, user: str = "root", stdin: bytes = b"", timeout: float = TIMEOUT_S
    ) -> str:
        """The output of attempt(). Raises CommandError if the script fails."""
        done = self.attempt(script, user, stdin, timeout)
        if done.returncode:
            said = done.stdout + done.stderr
            raise CommandError(f"{script!r} exited with {done.returncode}:\n{said}")
        return done.stdout

    def succeeds(self, script: str, user: str = "root") -> bool:
        done = self.attempt(script, user)
        if done.returncode == 255:
            raise CommandError(f"cannot reach the test host: {done.stderr}")
        return done.returncode == 0

    def upload(self, source: Path, directory: str, *names: str) -> None:
        """Copy files or directories from within `source`, for all to read."""
        tar = ["tar", "-cS", "--owner=0", "--group=0", "--mode=a+rX", "--exclude=__pycache__"]
        archive = subprocess.check_output([*tar, "-C", source, *names])
        target = shlex.quote(directory)
        self.run(f"mkdir -p {target}; tar -x -C {target}", stdin=archive)

    def forward(self, path: str) -> Path:
        """A Unix socket here that leads to one in the host, until the host reboots."""
        local = self.directory / Path(path).name
        host.run(*self._ssh("root", "-O", "forward", "-L", f"{local}:{path}"))
        return local

    def relay(self, port: int | None) -> None:
        """Lead new connections to RELAY on to this port of our loopback; or with None, end them."""
        script = f"exec socat - TCP:127.0.0.1:{port},nodelay 2>/dev/null" if port else ""
        (self.directory / "relay").write_text(script)

    def limit_reads(self, bytes_per_s: int) -> None:
        """Of the disk at SLOW_DIRECTORY; 0 for no limit."""
        limits = dict.fromkeys(("bps", "bps_wr", "iops", "iops_rd", "iops_wr"), 0)
        self.qmp("block_set_io_throttle", device="slow", bps_rd=bytes_per_s, **limits)

    def close(self) -> None:
        """Pull the plug. The console's log stays."""
        with contextlib.suppress(FileNotFoundError, ConnectionError):
            self.qmp("quit")
        host.wait_for(lambda: not self.alive, "the test host to go")
        for disk in self.directory.glob("*.disk"):
            disk.unlink()
