# SPDX-License-Identifier: LGPL-2.1-or-later
"""The Debian cloud images of cloud-root/: cloud-init, SSH, the guest agent and a web server."""

import functools
import json
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

from workloads import debian, host

# What configures the network. netplan leaves the work to systemd-networkd.
VARIANTS = ("netplan", "network-manager", "ifupdown")
COMMAND_LINE = f"root=/dev/vda rw {debian.COMMAND_LINE} mitigations=off"
MEMORY_MIB = 384
BOOT_TIMEOUT_S = 900.0
AGENT_CHANNEL = (
    "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"
)
AWAIT_BOOT = "systemctl is-system-running --wait; test -e /run/cloud-init/result.json"
# The default key exchange takes an emulated guest most of a second.
SSH_OPTIONS = (
    *("-F", "none", "-o", "BatchMode=yes", "-o", "LogLevel=ERROR"),
    *("-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null"),
    *("-o", "KexAlgorithms=curve25519-sha256"),
)


@dataclass(frozen=True)
class Files:
    kernel: Path
    initrd: Path
    root: Path  # raw and read-only; it has been through its first boot
    seed: Path  # that of the first boot
    mac: str  # which the seed names


@functools.cache
def _images() -> Path:
    source = Path(__file__).with_name("cloud-root")
    return host.cached(
        "cloud",
        sorted(source.iterdir()),
        lambda out: subprocess.check_call([source / "build", out]),
    )


def key() -> Path:
    """The one that root logs in with."""
    return _images() / "key"


def make_seed(path: Path, host_name: str, mac: str, **user_data: object) -> Path:
    """Write the NoCloud seed of a new instance, whose network configuration names its MAC."""
    keys = [key().with_suffix(".pub").read_text().strip()]
    nic = {"match": {"macaddress": mac}, "set-name": "eth0", "dhcp4": True, "dhcp6": True}
    user_data |= {"disable_root": False, "ssh_authorized_keys": keys, "manage_etc_hosts": True}
    contents = {
        "meta-data": json.dumps({"instance-id": str(uuid.uuid4()), "local-hostname": host_name}),
        "user-data": "#cloud-config\n" + json.dumps(user_data),
        "network-config": json.dumps({"version": 2, "ethernets": {"eth0": nic}}),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, text in contents.items():
            Path(directory, name).write_text(text)
        host.run("xorrisofs", "-quiet", "-V", "cidata", "-J", "-r", "-o", path, directory)
    path.chmod(0o644)
    return path


def _first_boot(variant: str, mac: str, out: Path) -> None:
    images, root = _images(), out / "root.img"
    seed = make_seed(out / "seed.iso", variant, mac, power_state={"mode": "poweroff"})
    host.run("cp", "--sparse=always", "--no-preserve=mode", images / f"{variant}.img", root)
    command: list[str | Path] = [
        *(host.STOCK_QEMU, "-nodefaults", "-display", "none", "-machine", "q35"),
        *("-accel", debian.best_accel(), "-m", str(MEMORY_MIB), "-serial", f"file:{out}/console"),
        *("-kernel", images / "kernel", "-initrd", images / "initrd", "-append", COMMAND_LINE),
        *("-drive", f"file={root},format=raw,if=virtio,cache=unsafe"),
        *("-drive", f"file={seed},format=raw,if=virtio,readonly=on"),
        *("-netdev", "user,id=net,restrict=on", "-device", f"virtio-net-pci,netdev=net,mac={mac}"),
    ]
    subprocess.run(command, check=True, timeout=BOOT_TIMEOUT_S)
    root.chmod(0o444)


@functools.cache
def files(variant: str = "netplan") -> Files:
    """The guest, built and booted once on first use, which needs root or sudo."""
    images, mac = _images(), f"52:54:00:c1:0d:{VARIANTS.index(variant) + 10:02x}"
    out = host.cached(f"cloud-{variant}", [images.name], lambda out: _first_boot(variant, mac, out))
    return Files(images / "kernel", images / "initrd", out / "root.img", out / "seed.iso", mac)


def download() -> Path:
    """A qcow2 image that boots from its own disk and never has, like one that a user downloads."""
    source, image = Path(__file__).with_name("cloud-download"), _images() / "netplan.img"
    out = host.cached(
        "cloud-download",
        [*sorted(source.iterdir()), image.parent.name, COMMAND_LINE],
        lambda out: subprocess.check_call([source / "build", image, COMMAND_LINE, out]),
    )
    return out / "image.qcow2"
