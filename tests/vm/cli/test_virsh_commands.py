# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite enable, disable, status and doctor, and what the domain commands say to bad requests."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from virsh_steps import damage, examine

from workloads import host
from workloads.domains import Domain, disk_xml
from workloads.synthetic import Workload

COMMANDS = {
    "enable": ["x"],
    "disable": ["x"],
    "trace": ["x"],
    "save": ["x", "file"],
    "checkpoint": ["x", "file"],
    "status": ["x"],
    "doctor": ["x"],
}
OWN_EXTRAS = (
    "<metadata><app:note xmlns:app='urn:example'>a &amp; b</app:note></metadata>"
    "<commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>"
    "<arg value='-object'/><arg value='iothread,id=mine'/><env name='A' value='b'/></commandline>"
)


@pytest.mark.parametrize("extra", ["", OWN_EXTRAS], ids=["plain", "with-extras"])
def test_disable_puts_back_exactly_what_was_there(virt, new_domain, extra):
    domain = new_domain().define("tcg", extra=extra)
    before = domain.definition()
    domain.halite("enable", "--codec", "lz4", "--restore=eager")
    virt.halite("enable", "--codec", "zstd", domain.virsh("domuuid"))
    enabled = domain.definition()
    assert re.findall(r"'halite,.*'", enabled) == ["'halite,id=halite,restore=eager,codec=zstd'"]
    assert re.search(r"machine='.*?'", before)[0] in enabled
    domain.start()
    assert "shut down and started again" in virt.halite("disable", domain.virsh("domid"))
    assert domain.definition() == before
    assert "not enabled" in domain.halite("disable")


def test_unsuitable_domains_are_left_alone(virt, new_domain, refused, stock_qemu):
    domain = new_domain().define("tcg")
    hidden = domain.directory / "hidden"
    hidden.mkdir(0o700)
    ours = shutil.copy(virt.bin / "qemu-system-x86_64-halite", hidden)
    before = domain.definition()
    refused("enable", domain.name, "--emulator", stock_qemu, says="no halite object")
    refused("enable", domain.name, "--emulator", "absent", says="check --emulator")
    refused("enable", domain.name, "--emulator", ours, says="QEMU's user")
    assert domain.definition() == before


@pytest.fixture
def without_module(virt):
    """without_module(name) takes one of QEMU's modules away, as if its package were missing."""
    with contextlib.ExitStack() as stack:

        def remove(name):
            (path,) = (virt.directory / "lib").rglob(f"{name}.so")
            stack.callback(path.rename(path.with_suffix(".away")).rename, path)

        yield remove


def overlay_on(domain, backing, form):
    path = domain.directory / "overlay.qcow2"
    host.run("qemu-img", "create", "-u", "-f", "qcow2", "-b", backing, "-F", form, path, "16M")
    return disk_xml(path)


@pytest.mark.parametrize(
    ("module", "devices", "words"),
    [
        # Nothing opens these addresses: the domains never start.
        (
            "block-curl",
            lambda domain: overlay_on(domain, "http://127.0.0.1/base", "raw"),
            "http, which a backing image of disk vda needs; install halite-block-extra",
        ),
        (
            "block-iscsi",
            lambda _: "<disk type='network'><source protocol='iscsi' name='iqn.2000-01.test:a/1'>"
            "<host name='127.0.0.1'/></source><target dev='vda' bus='virtio'/></disk>",
            "iscsi, which disk vda needs",
        ),
        ("audio-pa", lambda _: "<audio id='1' type='pulseaudio'/>", "install halite-gui"),
        ("hw-display-qxl", lambda _: "<video><model type='qxl'/></video>", "qxl"),
    ],
    ids=["backing", "disk", "audio", "device"],
)
def test_enable_and_doctor_ask_qemu_what_it_has(
    new_domain, refused, without_module, module, devices, words
):
    domain = new_domain()
    before = domain.define("tcg", devices=devices(domain)).definition()
    assert words not in examine(domain.enable())["problems"]
    without_module(module)
    assert words in examine(domain)["problems"]
    domain.halite("disable")
    refused("enable", domain.name, says=words)
    assert domain.definition() == before


def test_disk_backed_by_a_vmdk_runs_and_is_known_not_to_save(virt, new_domain, refused):
    domain = new_domain()
    base = domain.new_disk("a,b.vmdk", "vmdk")
    domain.define("tcg", devices=overlay_on(domain, base, "vmdk"))
    check_saves_fail(domain, refused, f"{base} open; use 'qemu-img convert")


def test_domain_with_virtiofs_is_known_not_to_save(new_domain, refused):
    if (
        not (old_virtiofsd := Path("/usr/lib/qemu/virtiofsd")).exists()
        or old_virtiofsd.is_symlink()
    ):
        pytest.skip("needs the virtiofsd of QEMU 7.2, which cannot migrate")
    domain = new_domain()
    domain.define(
        "tcg",
        extra="<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>",
        devices=f"<filesystem><driver type='virtiofs'/><binary path='{old_virtiofsd}'/>"
        f"<source dir='{domain.directory}'/><target dir='files'/></filesystem>",
    )
    check_saves_fail(domain, refused, "cannot save a virtiofs")


def check_saves_fail(domain, refused, words):
    virt, path = domain.libvirtd, domain.directory / "saved"
    assert words in virt.run("halite", "enable", domain.name).stderr
    for report in (examine(domain), examine(domain.start())):
        assert words in report["problems"] and not report["can-checkpoint"]
    assert virt.run("virsh", "save", domain.name, path, check=False).returncode
    for command in ("save", "checkpoint"):
        refused(command, domain.name, path, says=words)
    assert domain.state() == "running" and not path.exists()


def test_domain_with_9p_is_enabled_and_saved(virt, new_domain):
    domain = new_domain()
    share = f"<filesystem><source dir='{domain.directory}'/><target dir='files'/></filesystem>"
    assert "migrates to needs Halite" in domain.define("tcg", devices=share).halite("enable")
    domain.start().virsh("managedsave")
    domain.start().guest.check()


def test_doctor_looks_at_a_pending_managed_save(virt, save_format, new_domain):
    if save_format == "sparse":
        pytest.skip("needs a distribution's QEMU that has mapped-ram")
    domain = new_domain().define("tcg").start()
    domain.virsh("managedsave")
    report = examine(domain.enable())
    assert "made without Halite" in report["problems"] and not report["lazy-restore"]
    domain.virsh("managedsave-remove")
    domain.start().virsh("managedsave")
    assert not examine(domain)["problems"]

    path = virt.inside(f"/var/lib/libvirt/qemu/save/{domain.name}.save")
    path.write_bytes(path.read_bytes()[:-100])
    assert "managedsave-remove" in examine(domain)["problems"]
    assert "Cannot restore" in virt.run("virsh", "start", domain.name, check=False).stderr
    if virt.version() < (10, 0):  # Later ones keep the message out of the log.
        assert "Cannot restore" in virt.run("halite", "status", domain.name, check=False).stdout


def test_status_tells_of_a_lost_block_and_of_the_crash_that_follows(virt, new_domain, best_accel):
    def status(*arguments):
        done = virt.run("halite", "status", *arguments, check=False)
        assert done.returncode == 1
        return done.stdout

    domain = new_domain().define(best_accel, Workload(fill_mib=32, idle=True)).enable().start()
    domain.virsh("managedsave", "--paused")
    damage(virt.inside(f"/var/lib/libvirt/qemu/save/{domain.name}.save"))
    domain.virsh("start")
    host.wait_for(lambda: domain.status()["restore"]["lost-blocks"], "the damage to be found")
    assert "lost" in status() and "lost" in status(domain.name)

    domain.virsh("resume")
    with pytest.raises((OSError, EOFError)):
        domain.guest.check()
    host.wait_for(lambda: domain.state() == "shut off", "QEMU to exit")
    assert "checksum" in status() and "checksum" in status(domain.name)
    (stopped,) = json.loads(status("--json"))["stopped"]
    assert stopped["name"] == domain.name and "checksum" in stopped["cause"]

    domain.start().virsh("destroy")
    assert json.loads(virt.halite("status", "--json")) == {"domains": []}


def test_machine_type_that_only_the_distribution_has(virt, new_domain, refused, stock_qemu):
    def machines(qemu):
        return set(re.findall(r"^pc-\S+", host.run(qemu, "-machine", "help"), re.MULTILINE))

    if not (theirs := machines(stock_qemu) - machines(host.HALITE_QEMU)):
        pytest.skip("needs a distribution's QEMU with a machine type that ours lacks")
    domain = new_domain()
    virt.define(
        f"<domain type='qemu'><name>{domain.name}</name><memory>65536</memory>"
        f"<os><type arch='x86_64' machine='{max(theirs)}'>hvm</type></os></domain>"
    )
    before = domain.definition()
    refused("enable", domain.name, says="-machine help")
    assert domain.definition() == before


def test_domain_that_is_not_running_with_halite(virt, new_domain, refused):
    domain = new_domain().define("tcg")
    path = domain.directory / "file"

    def all_say(words):
        for arguments in (["trace"], ["status"], ["save", path], ["checkpoint", path]):
            refused(arguments[0], domain.name, *arguments[1:], says=words)
        assert not path.exists()

    all_say("virsh start")
    domain.start()
    all_say("halite enable")
    assert "halite enable" in virt.run("halite", "doctor", domain.name, check=False).stdout
    assert json.loads(virt.halite("status", "--json")) == {"domains": []}
    domain.enable()
    all_say("Halite; shut it down")
    domain.virsh("undefine")
    refused("enable", domain.name, says="virsh define")
    assert domain.state() == "running"


@pytest.mark.parametrize("command", COMMANDS)
def test_missing_domain_libvirtd_or_permission(virt, refused, command):
    words = [command, *COMMANDS[command]]
    refused(*words, says="virsh list --all")
    absent = f"qemu+unix:///system?socket={virt.directory}/absent"
    for options, user, remedy in (
        (["--connect", absent], None, "systemctl start libvirtd"),
        ([], "nobody", "join the libvirt group"),
    ):
        done = virt.run("halite", *words, *options, user=user, check=False)
        assert done.returncode == 1 and remedy in done.stdout + done.stderr


def test_default_uri_is_honoured(virt):
    done = virt.run("env", "LIBVIRT_DEFAULT_URI=test:///default", "halite", "status", check=False)
    assert done.returncode == 1 and "QEMU driver" in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["enable"],
        ["enable", ""],
        ["enable", "a", "b"],
        ["enable", "a", "--codec", "gzip"],
        ["enable", "a", "--force"],
        ["trace", "a", "--trace-ms"],
        ["trace", "a", "--trace-ms", "2s"],
        ["trace", "a", "--trace-ms", "-1"],
        ["trace", "a", "--trace-ms", "1,000"],
        ["checkpoint"],
        ["delete"],
        ["prune", "a", "--keep-last", "-1"],
        ["restore", "a", "--paused", "--running"],
    ],
    ids=" ".join,
)
def test_misuse(refused, arguments):
    refused(*arguments, status=2, says="--help")


def test_names_cannot_drive_the_terminal(refused):
    refused("status", "a\x1b[2Jb", says="a\\x1b[2Jb")


def test_doctor_with_and_without_the_daemon(virt, domain):
    def ask(*name):
        done = virt.run("halite", "doctor", "--json", *name, check=False)
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["lazy-save"] and report["lazy-restore"] else 1)
        return report["lazy-restore"], {check["check"]: check for check in report["checks"]}

    # The domain has no guest agent.
    for name, warnings in (([], set()), ([domain.name], {"clock", "template"})):
        lazy, checks = ask(*name)
        assert lazy and {key for key in checks if checks[key]["result"] != "ok"} == warnings
    assert "virsh domtime" in checks["clock"]["detail"]

    path = domain.directory / "saved"
    virt.stop("halited")
    try:
        domain.halite("save", path, "--trace-ms=100")
        virt.virsh("restore", path)
        lazy, checks = ask(domain.name)
        assert "halited.socket" in checks["daemon"]["detail"]
        restore = domain.status()["restore"]
        assert restore["engine"] == "qemu" and restore["reason"]
        assert lazy == (restore["mode"] == "lazy")
        domain.guest.check()
    finally:
        virt.start_halited()


@pytest.mark.parametrize(
    ("graphics", "firmware_says"),
    [("spice", b""), pytest.param("vnc", b"BdsDxe", marks=pytest.mark.slow)],
)
def test_domain_as_virt_install_writes_it(virt, new_domain, graphics, firmware_says):
    if not shutil.which("virt-install"):
        pytest.skip("needs virt-install")
    domain = new_domain(Domain)
    xml = virt.run(
        *("virt-install", "--print-xml", "--import", "--name", domain.name, "--memory", 256),
        *("--osinfo", "debian11", "--boot", "uefi", "--virt-type", "qemu", "--graphics", graphics),
        *("--disk", domain.new_disk("disk.qcow2"), "--tpm", "none"),
        *("--network", "bridge=br0", "--check", "all=off"),
        *("--serial", f"file,path={domain.directory}/console"),
    ).stdout
    for expected in ("q35", "guest_agent", "memballoon", "hpet", graphics):
        assert expected in xml
    virt.run("ip", "link", "add", "br0", "type", "bridge", check=False)
    # SPICE will not listen even on loopback unless the host has some other address.
    virt.run("ip", "address", "replace", "192.0.2.1/24", "dev", "br0")
    virt.define(xml)
    domain.enable().start()
    console = domain.directory / "console"
    host.wait_for(lambda: firmware_says in console.read_bytes(), "the firmware")

    path = domain.directory / "saved"
    domain.virsh("save", path)
    virt.virsh("restore", path)
    assert domain.status()["restore"]["mode"] == "lazy"

    # The variable store is part of the machine's state, so a restore puts it back in its file.
    domain.virsh("suspend")
    variables = virt.inside(re.search(r"<nvram.*?>(.*)</nvram>", domain.virsh("dumpxml"))[1])
    before = variables.read_bytes()
    domain.halite("checkpoint", path, "--force")
    domain.virsh("destroy")
    variables.write_bytes(bytes(len(before)))
    virt.halite("restore", "--running", path)
    assert domain.state() == "running"
    assert variables.read_bytes()[:4096] == before[:4096]
    domain.virsh("screenshot", domain.directory / "screen")
