# SPDX-License-Identifier: LGPL-2.1-or-later
"""A libvirtd of our own, in private mount, network and PID namespaces.

QEMU runs as it does in production: as libvirt-qemu, under seccomp, with a private /dev, and with
halited on its default socket. The host's libvirt and its settings are never touched. Process 1
of the namespace only waits for its standard input to close, so everything inside ends with this
process, however that ends.
"""

import json
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from workloads import host

Argument = str | int | Path

HALITE_QEMU = "qemu-system-x86_64-halite"
PROGRAMS = ("halite", "halited", HALITE_QEMU)
QEMU_USER = "libvirt-qemu"

_UNSHARE = ("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
_PRIVATE_DIRECTORIES = (
    "/run",
    "/etc/libvirt",
    "/var/lib/libvirt",
    "/var/log/libvirt",
    "/var/cache/libvirt",
)
# There is no virtlogd, AppArmor or systemd in the namespace.
_QEMU_CONF: dict[str, object] = {
    "stdio_handler": "file",
    "security_driver": "none",
    "cgroup_controllers": [],
    "remember_owner": 0,
    "seccomp_sandbox": 1,
    "user": QEMU_USER,
    "group": QEMU_USER,
}
_LIBVIRTD_CONF: dict[str, object] = {
    "auth_unix_rw": "none",
    "auth_unix_ro": "none",
    "unix_sock_rw_perms": "0700",
}


class CommandFailed(Exception):
    """A command in the namespace failed. The message holds its output."""


def missing() -> str | None:
    """What this host lacks for a private libvirtd, if anything."""
    if os.geteuid() != 0:
        return "root, to make namespaces for libvirtd"
    for program in ("libvirtd", "virsh", "unshare", "nsenter", "ip"):
        if not shutil.which(program):
            return program
    if QEMU_USER not in (user.pw_name for user in pwd.getpwall()):
        return f"the user {QEMU_USER}"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode != 0:
        return "permission to make namespaces"
    return None


def child_of(process: subprocess.Popen[str]) -> int:
    """The id of what unshare or nsenter forked. They do not pass signals on to it."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return int(host.wait_for(children.read_text, "a child process"))


class Libvirtd:
    """Use it as a context manager.

    `directory` is the place for disks and save files: it has the same path inside and outside,
    and QEMU can reach it. Those of Halite's programs that exist in `programs` are copied to
    directory/bin, which leads the PATH inside, and QEMU's modules to directory/lib. `scratch` names
    system directories that get a throwaway overlay, so that a test can install things. Every
    process is started under `prefix`, such as a slow disk's. If HALITE_LIBVIRT_ROOT is set, it
    holds another version of libvirt, unpacked with any libraries that it needs, whose usr/ is laid
    over the host's.
    """

    def __init__(
        self,
        programs: Path | None = None,
        *,
        qemu_conf: Mapping[str, object] | None = None,
        scratch: Iterable[str] = (),
        prefix: Sequence[str] = (),
    ) -> None:
        self._prefix = prefix
        self._session_user: str | None = None
        self._cleanup = ExitStack()
        self._daemons: dict[str, subprocess.Popen[str]] = {}
        self._shared: dict[Path, Path] = {}
        try:
            self._make_directory(programs)
            self._make_namespaces()
            self._mount(set(scratch))
            self.start_libvirtd(qemu_conf)
            if (self.bin / "halited").exists():
                self.start_halited()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def _make_directory(self, programs: Path | None) -> None:
        # Not /tmp, which may be a tmpfs and so lack O_DIRECT.
        temporary = tempfile.TemporaryDirectory(prefix="halite-libvirt-", dir="/var/tmp")
        self.directory = Path(self._cleanup.enter_context(temporary))
        self.bin = self.directory / "bin"
        self.bin.mkdir()
        for name in PROGRAMS:
            if programs and (programs / name).exists():
                shutil.copy(programs / name, self.bin)
        if programs and (programs / HALITE_QEMU).exists():
            shutil.copytree(programs.parent / "lib", self.directory / "lib")
        for path in (self.directory, *self.directory.rglob("*")):
            path.chmod(0o755)
        self.env = {
            "PATH": f"{self.bin}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(self.directory),
            "LC_ALL": "C.UTF-8",
            "HALITE_CATALOGUE": str(self.directory / "catalogue"),
            "HALITE_CACHE_DIR": str(self.directory / "cache"),
            "LIBVIRT_DEFAULT_URI": "qemu:///system",
        }

    def _make_namespaces(self) -> None:
        # bash reaps the QEMU processes that it inherits.
        unshare = subprocess.Popen(
            [*_UNSHARE, "bash", "-c", "echo; read -r"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._cleanup.callback(self._reap_daemons)
        self._cleanup.callback(unshare.communicate)
        assert unshare.stdout
        if not unshare.stdout.readline():
            raise CommandFailed("unshare could not make the namespaces")
        self.pid = child_of(unshare)

    def _reap_daemons(self) -> None:
        for daemon in self._daemons.values():
            daemon.wait()

    def _mount(self, scratch: set[str]) -> None:
        other_libvirt = os.environ.get("HALITE_LIBVIRT_ROOT")
        for target in sorted(scratch | ({"/usr"} if other_libvirt else set())):
            lower = f"{other_libvirt}/usr:/usr" if other_libvirt and target == "/usr" else target
            layer = Path(tempfile.mkdtemp(prefix="overlay-", dir=self.directory))
            (layer / "upper").mkdir(0o755)
            (layer / "work").mkdir()
            options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work"
            self.run("mount", "-t", "overlay", "-o", options, "overlay", target)
        for target in _PRIVATE_DIRECTORIES:
            self.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", target)
        self.run("umount", "--lazy", "/sys/fs/cgroup", check=False)
        self.run("ip", "link", "set", "lo", "up")
        if os.access("/dev/kvm", os.R_OK | os.W_OK):
            # The node as udev would make it; a host without udev leaves it to root.
            self.run("cp", "-a", "/dev/kvm", "/run/kvm")
            self.run("chgrp", "kvm", "/run/kvm")
            # If QEMU can open a mere stand-in, libvirt probes it again for every request.
            is_masked = os.stat("/dev/kvm").st_rdev == os.stat(os.devnull).st_rdev
            self.run("chmod", "600" if is_masked else "660", "/run/kvm")
            self.run("mount", "--bind", "/run/kvm", "/dev/kvm")

    @property
    def qemu_user(self) -> str:
        return self._session_user or QEMU_USER

    def use_session(self, user: str) -> None:
        """From now on commands run as `user`, in the group kvm, against qemu:///session."""
        home = self.directory / "home"
        self.run("install", "-d", "-o", user, home, home / ".config", home / ".config/libvirt")
        (home / ".config/libvirt/qemu.conf").write_text('stdio_handler = "file"\nmax_core = 0\n')
        self.env |= {"HOME": str(home), "LIBVIRT_DEFAULT_URI": "qemu:///session"}
        self._session_user = user

    def inside(self, path: str | Path) -> Path:
        """How this process can reach a path of the namespace."""
        return Path(f"/proc/{self.pid}/root{path}")

    def command(self, *argv: Argument, user: str | None = None) -> list[str]:
        """The command line that runs `argv` inside, in `directory`."""
        enter = ["nsenter", "-m", "-n", "-p", f"--target={self.pid}", f"--wdns={self.directory}"]
        if who := user or self._session_user:
            groups = "--init-groups" if user else "--groups=kvm"
            enter += ["setpriv", f"--reuid={who}", f"--regid={pwd.getpwnam(who).pw_gid}", groups]
        return [*self._prefix, *enter, *map(str, argv)]

    def run(
        self,
        *argv: Argument,
        check: bool = True,
        user: str | None = None,
        stdin: str = "",
        timeout_s: float = 300,
    ) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            self.command(*argv, user=user),
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
        if check and result.returncode != 0:
            words = " ".join(map(str, argv))
            raise CommandFailed(f"{words}: {result.returncode}\n{result.stdout}{result.stderr}")
        return result

    def spawn(self, *argv: Argument) -> subprocess.Popen[str]:
        """Starts a command, with both its outputs on one pipe. Signal it through child_of()."""
        return subprocess.Popen(
            self.command(*argv),
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _start(self, argv: Sequence[Argument], ready: Callable[[], object]) -> None:
        name = str(argv[0])
        self.stop(name)
        with open(self.directory / f"{name}.log", "w") as log:
            daemon = self._daemons[name] = subprocess.Popen(
                self.command(*argv),
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                text=True,
            )
        host.wait_for(lambda: daemon.poll() is not None or ready(), name)
        if daemon.poll() is not None:
            raise CommandFailed(f"{name} exited:\n{self.log(name)}")

    def stop(self, name: str) -> None:
        """Stops "libvirtd" or "halited". Domains run on."""
        daemon = self._daemons.pop(name, None)
        if daemon and daemon.poll() is None:
            os.kill(child_of(daemon), signal.SIGTERM)
            daemon.wait()

    def start_libvirtd(self, qemu_conf: Mapping[str, object] | None = None) -> None:
        """Starts or restarts libvirtd, with these settings added to qemu.conf."""
        files = {"qemu.conf": {**_QEMU_CONF, **(qemu_conf or {})}, "libvirtd.conf": _LIBVIRTD_CONF}
        for name, settings in files.items():
            lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
            self.inside(f"/etc/libvirt/{name}").write_text("".join(lines))
        self._start(["libvirtd"], lambda: self.run("virsh", "uri", check=False).returncode == 0)

    def start_halited(self) -> None:
        self.inside("/run/halite").mkdir(0o755, exist_ok=True)
        self._start(
            ["halited", "--socket", "/run/halite/halited.sock"],
            lambda: "listening" in self.log("halited"),
        )

    def log(self, name: str) -> str:
        """The output of "libvirtd", "halited", or the QEMU of the domain with this name."""
        path = self.directory / f"{name}.log"
        if name not in ("libvirtd", "halited"):
            path = self.inside(f"/var/log/libvirt/qemu/{name}.log")
        return path.read_text(errors="replace") if path.exists() else ""

    def processes(self, name: str) -> set[str]:
        """The ids, inside, of the live processes that have this name."""
        found = set()
        for path in self.inside("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if f"({name}) " in (stat := path.read_text()) and ") Z" not in stat:
                    found.add(path.parent.name)
        return found

    def kill(self, *names: str) -> None:
        """Sends SIGKILL to those processes, in this order, and waits for their end."""
        for name in names:
            pids = self.processes(name)
            self.run("sh", "-c", 'kill -KILL "$@"', "-", *pids)
            host.wait_for(partial(self._have_ended, name, pids), f"the end of {name}")

    def _have_ended(self, name: str, pids: set[str]) -> bool:
        return not pids & self.processes(name)

    def share(self, path: Path) -> Path:
        """Where QEMU, inside, can read a world-readable file whose own directory it cannot enter.

        The mount is read-only, which also keeps libvirt from changing the file's owner.
        """
        if path not in self._shared:
            target = self.directory / f"shared-{len(self._shared)}-{path.name}"
            target.touch()
            self.run("mount", "--bind", "-o", "ro", path.resolve(), target, user="root")
            self._shared[path] = target
        return self._shared[path]

    def virsh(self, *argv: Argument) -> str:
        return self.run("virsh", "--quiet", *argv).stdout.strip()

    def halite(self, *argv: Argument) -> str:
        return self.run("halite", *argv).stdout

    def define(self, xml: str) -> None:
        # Not through a pipe, which the user of a session could not open by name.
        with tempfile.NamedTemporaryFile("w", dir=self.directory) as file:
            os.fchmod(file.fileno(), 0o644)
            print(xml, file=file, flush=True)
            self.run("virsh", "define", file.name)

    def qmp(self, domain: str, command: str, arguments: Mapping[str, object] | None = None) -> Any:
        request = json.dumps({"execute": command, "arguments": arguments or {}})
        reply = json.loads(self.virsh("qemu-monitor-command", domain, request))
        if "error" in reply:
            raise CommandFailed(f"{command}: {reply['error']['desc']}")
        return reply["return"]

    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.virsh("--version").split("."))
