# SPDX-License-Identifier: LGPL-2.1-or-later
"""Our QEMU has what the distribution's has, and finds the modules that hold much of it."""

import functools
import http.server
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from steps import SMALL, restores_to, runs_on, save_while_rewriting

from workloads import host, s3
from workloads.vm import Config

# The option that lists a kind of feature, and what picks the names out of its answer.
LISTS = {
    "-accel help": r"^(\S+)$",
    "-audiodev help": r"^(\S+)$",
    "-chardev help": r"^  (\S+)$",
    "-cpu help": r"^(?:x86| ) (\S+-v\d+) ",
    "-device help": r'^name "(.*?)"',
    "-display help": r"^(\S+)$",
    "-drive format=help": r" ([a-z][\w-]*)(?= |$)",
    "-machine help": r"^(\S+)  ",
    "-netdev help": r"^(\S+)$",
    "-object help": r"^  (\S+)$",
    "-tpmdev help": r"^ +(\S+)  ",
}
# What Debian 12's QEMU 7.2 has and ours lacks, and why. Debian 13's has nothing of the kind.
ONLY_IN_7_2 = {
    r"(audio-)?sndio": "Debian 13 dropped it, and libvirt cannot ask for it",
    r"pc-i440fx-(1\.\d|2\.[0-3])": "QEMU has since removed these machine types",
    r"pvrdma": "QEMU has since removed it",
    r"sga": "SeaBIOS does its work now",
    r"accel-tcg-.*": "TCG is no longer a module",
}
TGT = host.CACHE / "tgt/usr/sbin"
STOCK_MODULES = Path("/usr/lib/x86_64-linux-gnu/qemu")
# mov $42, %al; out %al, $0xf4. QEMU then exits with 2 * 42 + 1.
BOOT_SECTOR = bytes.fromhex("b02ae6f4").ljust(510, b"\0") + b"\x55\xaa"
BOOTED = 85


def run(qemu, *arguments):
    command = [*Config(qemu=qemu, firmware=None).command(), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=host.TIMEOUT_S)


def modules():
    return sorted((host.BUILD / "lib/halite/qemu").glob("*/*.so"))


def unexplained(missing, stock_qemu):
    if "version 7.2." in host.run(stock_qemu, "--version"):
        return {name for name in missing if not any(re.fullmatch(p, name) for p in ONLY_IN_7_2)}
    return missing


@pytest.mark.parametrize("option", LISTS)
def test_we_have_every_feature_of_the_distributions_qemu(halite_qemu, stock_qemu, option):
    def features(qemu):
        done = subprocess.run([qemu, *option.split()], capture_output=True, text=True)
        return set(re.findall(LISTS[option], done.stdout or done.stderr, re.MULTILINE))

    theirs = features(stock_qemu)
    assert len(theirs) >= 2
    assert not unexplained(theirs - features(halite_qemu), stock_qemu)


def test_we_have_every_module_of_the_distributions_qemu(halite_qemu, stock_qemu):
    theirs = {path.stem for path in STOCK_MODULES.glob("*.so")}
    if not theirs:
        pytest.skip("needs Debian's modules")
    missing = theirs - {path.stem for path in modules()} - {"hw-s390x-virtio-gpu-ccw"}
    assert not unexplained(missing, stock_qemu)


@pytest.mark.parametrize("driver", ["gluster", "http", "iscsi", "nfs", "rbd", "ssh"])
def test_a_network_driver_loads_or_its_package_is_named(halite_qemu, tmp_path, driver):
    """Its name is listed even when it cannot load. With no address, it connects to nothing."""
    drive = ("-trace", "module_load_module", "-drive", f"if=none,driver={driver}")
    assert f"{modules()[0].parent.name}/block-" in run(halite_qemu, *drive).stderr

    # Nor does a QEMU without its own modules try the distribution's.
    alone = run(shutil.copy(halite_qemu, tmp_path), *drive).stderr
    assert "install halite-block-extra" in alone
    assert ".so" not in alone


@pytest.fixture
def boot_disk(tmp_path):
    (tmp_path / "raw").write_bytes(BOOT_SECTOR.ljust(host.MIB, b"\0"))
    return tmp_path / "raw"


def boots_from(qemu, drive):
    done = run(qemu, "-device", "isa-debug-exit,iobase=0xf4", "-drive", f"if=virtio,{drive}")
    assert done.returncode == BOOTED, done.stderr


@pytest.mark.parametrize("form", ["parallels", "qcow", "qed", "vdi", "vhdx", "vmdk", "vpc"])
def test_a_guest_boots_from_each_disk_format(halite_qemu, boot_disk, form):
    disk = boot_disk.with_name(form)
    host.run("qemu-img", "convert", "-f", "raw", "-O", form, boot_disk, disk)
    boots_from(halite_qemu, f"file={disk},format={form}")


@pytest.fixture
def served_disk(boot_disk):
    """The options of a drive that only the curl module can read."""
    data = boot_disk.read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def begin(self, status, length):
            self.send_response(status)
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("Content-Length", length)
            self.end_headers()

        def do_HEAD(self):
            self.begin(200, len(data))

        def do_GET(self):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.begin(206, last + 1 - first)
            self.wfile.write(data[first : last + 1])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"file=http://127.0.0.1:{server.server_port}/disk,format=raw,readonly=on"
        server.shutdown()


def test_a_guest_boots_over_http(halite_qemu, served_disk):
    boots_from(halite_qemu, served_disk)


def saves_and_restores_lazily(make_vm, image, **machine):
    new = functools.partial(make_vm, **SMALL, **machine)
    with new().boot() as source:
        digest = save_while_rewriting(source, image)
    assert restores_to(new(), image, digest)["mode"] == "lazy"


def test_a_guest_with_modular_devices_saves_and_restores(make_vm, served_disk, tmp_path):
    args = ["-drive", f"if=virtio,{served_disk}", "-device", "virtio-gpu-pci"]
    args += ["-audiodev", "none,id=sound", "-device", "AC97,audiodev=sound"]
    args += ["-virtfs", f"local,path={tmp_path},mount_tag=share,security_model=none"]
    saves_and_restores_lazily(make_vm, tmp_path / "image", args=args)


@pytest.fixture
def rbd_disk(boot_disk):
    if problem := s3.Ceph.missing():
        pytest.skip(f"needs {problem}")
    with s3.Ceph() as ceph:
        url = f"rbd:.rgw.root/disk:conf={ceph.directory}/ceph.conf"  # A pool that is there anyway.
        host.run("qemu-img", "convert", "-f", "raw", "-O", "raw", boot_disk, url)
        yield url


@pytest.fixture
def iscsi_disk(root, boot_disk):
    if not TGT.exists():
        pytest.skip("needs tgt, which scripts/test unpacks")
    portal = f"127.0.0.1:{host.free_port()}"
    name = "iqn.2000-01.invalid.halite:disk"
    environment = {**os.environ, "TGT_IPC_SOCKET": str(boot_disk.with_name("tgtd"))}

    def tell(words, *more):
        command = [TGT / "tgtadm", "--lld", "iscsi", "--tid", "1", *words.split(), *more]
        return subprocess.run(command, env=environment).returncode == 0

    server = [TGT / "tgtd", "-f", "--iscsi", f"portal={portal}"]
    with subprocess.Popen(server, env=environment) as tgtd:
        try:
            host.wait_for(lambda: tell("--mode target --op new --targetname", name), "tgtd")
            assert tell("--mode logicalunit --op new --lun 1 --backing-store", boot_disk)
            assert tell("--mode target --op bind --initiator-address 127.0.0.1")
            yield f"iscsi://{portal}/{name}/1"
        finally:
            tgtd.kill()


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["rbd", "iscsi"])
def test_a_guest_on_a_network_disk_boots_saves_and_restores(
    request, halite_qemu, make_vm, tmp_path, protocol
):
    drive = f"format=raw,file={request.getfixturevalue(f'{protocol}_disk')}"
    boots_from(halite_qemu, drive)
    saves_and_restores_lazily(make_vm, tmp_path / "image", args=["-drive", f"if=virtio,{drive}"])


def test_a_microvm_saves_and_restores(make_vm, accel, tmp_path):
    saves_and_restores_lazily(make_vm, tmp_path / "image", accel=accel, machine="microvm")


def test_a_guest_runs_on_a_vmdk_and_is_told_why_it_cannot_be_saved(make_vm, stock_qemu, tmp_path):
    """The distribution's QEMU cannot save or migrate it either."""
    host.run("qemu-img", "create", "-f", "vmdk", tmp_path / "disk", "16M")
    args = ["-drive", f"if=virtio,format=vmdk,file={tmp_path}/disk"]
    with make_vm(qemu=stock_qemu, args=args).start("-S") as stock:
        assert "vmdk" in stock.qmp("query-migrate")["blocked-reasons"][0]
    vm = make_vm(**SMALL, args=args).boot()
    probe = vm.qmp("halite-probe")
    assert not probe["can-save"] and "vmdk" in probe["reason"]
    runs_on(vm)


def test_libvirt_starts_saves_and_restores_a_domain_that_needs_modules(new_domain, best_accel):
    domain = new_domain()
    devices = (
        "<graphics type='spice'><listen type='none'/></graphics><sound model='ich9'/>"
        "<video><model type='qxl'/></video>"
    )
    domain.define(best_accel, devices=devices).enable().start()
    domain.virsh("managedsave")
    domain.virsh("start")
    assert domain.status()["restore"]["mode"] == "lazy"
    domain.guest.check()
