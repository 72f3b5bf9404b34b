# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite clone, under libvirt."""

import json
import os
import re
import shutil
import signal
import uuid
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from types import SimpleNamespace

import pytest
import virsh_steps
from accelerators import debian_accel
from transfer_steps import until_it_survives

from workloads import clones, debian, host, synthetic
from workloads.domains import DebianDomain, disk_xml
from workloads.libvirtd import child_of

AGENT = "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"
LAN = "<interface type='bridge'><source bridge='lan'/><model type='virtio'/></interface>"
GOLDEN = host.ROOT / "tests/golden"


@pytest.fixture
def clone(virt):
    """clone(*arguments) gives the command's JSON. The test's end removes the clones.

    The bare-metal guest has no agent, so it is cloned as it is, unless the test `renews` it.
    """
    virt.run("ip", "link", "add", "lan", "up", "type", "bridge", check=False)

    def run(*arguments, status=0, renews=False):
        arguments += () if renews else ("--allow-duplicate-identity",)
        done = virt.run("halite", "clone", "--json", *arguments, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout)

    yield run
    for name in names(virt):
        if "urn:halite:clone" in virt.run("virsh", "dumpxml", name, check=False).stdout:
            print(f"{name} said: {virt.log(name)[-600:]}")
            virt.run("virsh", "destroy", name, check=False)
            virt.run("virsh", "undefine", "--nvram", "--managed-save", name, check=False)


def names(virt):
    return [name for name in virt.virsh("list", "--all", "--name").splitlines() if name]


def warm(domain):
    domain.halite("checkpoint", "--name=warm", "--trace-ms=0")
    return f"{domain.name}@warm"


def xml(virt, name, *options):
    return ElementTree.fromstring(virt.virsh("dumpxml", name, *options))


def serial(virt, name):
    return Path(xml(virt, name).find("devices/serial[@type='unix']/source").get("path"))


def guest(virt, name):
    return synthetic.Control(serial(virt, name))


def status(virt, name):
    return json.loads(virt.halite("status", "--json", "--wait", name))["domains"][0]


def write_disk(virt, name, byte):
    virsh_steps.write_disk(
        SimpleNamespace(virsh=lambda verb, *argv: virt.virsh(verb, name, *argv)), byte
    )


def first_byte(virt, path):
    dump = virt.run("qemu-io", "-r", "-U", "-c", "read -v 0 1", path).stdout
    return int(dump.split()[1], 16)


def ledger(virt):
    return sorted(Path(virt.env["HALITE_CATALOGUE"]).glob("clones/*"))


def test_each_clone_is_a_domain_of_its_own(virt, with_disk, clone, refused):
    def devices(domain):
        return (
            f"<serial type='file'><source path='{domain.directory}/{domain.name}.log'/></serial>"
            "<serial type='tcp'><source mode='bind' host='127.0.0.1' service='4555'/></serial>"
            "<graphics type='vnc' port='5911' listen='127.0.0.1'/>"
            f"<video><model type='none'/></video>{AGENT}{LAN}"
        )

    domain = with_disk(devices=devices)
    write_disk(virt, domain.name, 1)
    template = warm(domain)
    odd = "b <&'é\" -x"
    report = clone("--paused", template, "a", odd)
    assert [(c["name"], c["state"], c["notes"], c["shared"]) for c in report["clones"]] == [
        ("a", "paused", [], True),
        (odd, "paused", [], True),
    ]
    assert ledger(virt) == []
    trees = [xml(virt, name) for name in (domain.name, "a", odd)]
    for path, attribute in (
        ("uuid", None),
        ("devices/disk/source", "file"),
        ("devices/interface/mac", "address"),
        ("devices/interface/target", "dev"),
        ("devices/serial[@type='unix']/source", "path"),
        ("devices/serial[@type='file']/source", "path"),
        ("devices/serial[@type='tcp']/source", "service"),
        ("devices/channel/source", "path"),
        ("devices/graphics", "port"),
    ):
        nodes = [tree.find(path) for tree in trees]
        assert len({node.get(attribute) if attribute else node.text for node in nodes}) == 3, path
    assert trees[1].find("devices/interface/link").get("state") == "down"
    assert xml(virt, "a", "--inactive").find("devices/interface/link") is None

    for name in ("a", odd):
        virt.virsh("resume", name)
        guest(virt, name).check()
    write_disk(virt, "a", 2)
    disks = [tree.find("devices/disk/source").get("file") for tree in trees]
    assert [first_byte(virt, disk) for disk in disks] == [1, 2, 1]

    entry = status(virt, odd)
    assert entry["template"] == template
    assert entry["memory"]["shared-bytes"] >= 32 * host.MIB
    assert re.search(r"clone of .*@warm: [\d.]+ MiB shared", virt.halite("status", "a"))

    refused("delete", template, says="has the clone")
    virt.virsh("destroy", "a")
    virt.virsh("start", "a")
    assert first_byte(virt, disks[1]) == 2
    for name in ("a", odd):
        virt.virsh("destroy", name)
        virt.virsh("undefine", name)
    virt.run("rm", *disks[1:])
    assert "stay" not in virt.halite("delete", template)


@pytest.mark.parametrize("late", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ephemeral_clones_vanish_unless_they_were_saved(virt, with_disk, clone, late):
    domain = with_disk()
    template = warm(domain)
    before = set(domain.directory.iterdir())
    report = clone("--ephemeral", "--private", "--count=2", template, "ci")
    assert [(c["name"], c["shared"]) for c in report["clones"]] == [
        ("ci-1", False),
        ("ci-2", False),
    ]
    assert "the same random numbers" in report["clones"][0]["notes"][0]
    gone, kept = ({Path(path) for path in entry["files"]} for entry in report["clones"])
    assert set(domain.directory.iterdir()) == before | gone | kept
    assert status(virt, "ci-1")["memory"]["shared-bytes"] == 0
    entries = {path: path.read_bytes() for path in ledger(virt)}

    virt.virsh("destroy", "ci-1")
    virt.virsh("save", "ci-2", saved := virt.directory / "ci-2.sav")
    host.wait_for(lambda: not ledger(virt), "the clones to be cleared up")
    assert not any(path.exists() for path in gone)
    assert names(virt) == [domain.name]

    if late:
        # As if they were cleared up only after a restore has failed, and a name is in use again.
        (cut := virt.directory / "cut.sav").write_bytes(saved.read_bytes()[:-4096])
        assert virt.run("virsh", "restore", cut, check=False).returncode
        (again,) = clone("--count=1", template, "ci")["clones"]
        assert again["name"] == "ci-1"
        # And after the saved one's log has been cleared away.
        virt.inside("/var/log/libvirt/qemu/ci-2.log").unlink()
        for path, text in entries.items():
            path.write_bytes(text)
        clone(template, "ci-1", status=1)
        assert ledger(virt) == []
        guest(virt, "ci-1").check()
    virt.virsh("restore", saved)
    guest(virt, "ci-2").check()


def test_failed_clone_leaves_nothing_and_the_others_stay(virt, with_disk, clone):
    domain = with_disk()
    template = warm(domain)
    before = set(domain.directory.iterdir())
    # This name is too long for its socket, which libvirt finds out only while starting it.
    long = "x" * 150
    report = clone(template, domain.name, long, "good", status=1)
    assert [entry["name"] for entry in report["failed"]] == [domain.name, long]
    assert "exists" in report["failed"][0]["error"]
    assert sorted(names(virt)) == sorted(["good", domain.name])
    (good,) = report["clones"]
    assert set(domain.directory.iterdir()) == before | {Path(path) for path in good["files"]}
    assert ledger(virt) == []
    guest(virt, "good").check()
    domain.guest.check()


def test_next_command_removes_what_a_killed_one_left(virt, with_disk, clone):
    domain = with_disk()
    write_disk(virt, domain.name, 4)
    files = json.loads((GOLDEN / "v1-clone-ledger.json").read_text())["files"]
    virt.run("mkdir", "-p", "/run/golden")
    virt.run("touch", *files, "/run/golden/other")
    (directory := Path(virt.env["HALITE_CATALOGUE"], "clones")).mkdir(parents=True, exist_ok=True)
    shutil.copy(GOLDEN / "v1-clone-ledger.json", directory / f"{uuid.uuid4()}.json")
    domain.halite("checkpoint", "--trace-ms=0", file := domain.directory / "saved")
    clone(file, "from-file")
    guest(virt, "from-file").check()
    assert first_byte(virt, xml(virt, "from-file").find("devices/disk/source").get("file")) == 4
    assert virt.run("ls", "/run/golden").stdout == "other\n"
    assert ledger(virt) == []

    (listed,) = json.loads(virt.halite("list", "--json"))["files"]
    assert (listed["name"], [c["name"] for c in listed["clones"]]) == (str(file), ["from-file"])
    virt.virsh("destroy", "from-file")
    assert f"from-file  shut off  persistent  {file}" in virt.halite("list")


def test_clone_is_checkpointed_against_its_template_and_cloned(virt, with_disk, clone):
    domain = with_disk(devices=lambda _: LAN)
    clone("--paused", warm(domain), "child")
    virt.virsh("resume", "child")
    guest(virt, "child").touch(64)
    write_disk(virt, "child", 3)
    save = json.loads(virt.halite("checkpoint", "--json", "--name=c", "--trace-ms=0", "child"))[
        "save"
    ]
    assert save["mode"] == "lazy" and save["borrowed-bytes"] > 24 * host.MIB
    guest(virt, "child").check()
    assert status(virt, "child")["memory"]["shared"]

    (grandchild,) = clone("--paused", "--count=1", "child@c")["clones"]
    assert (grandchild["name"], grandchild["shared"]) == ("child-1", True)
    assert serial(virt, "child-1").name == f"child-1.{grandchild['uuid'][:8]}-serial"
    # Its template was never finished, and so had its link down.
    assert xml(virt, "child-1", "--inactive").find("devices/interface/link") is None
    virt.virsh("resume", "child-1")
    guest(virt, "child-1").check()
    assert first_byte(virt, xml(virt, "child-1").find("devices/disk/source").get("file")) == 3
    virt.halite("restore", "--force", "child@c")
    guest(virt, "child").check()


def test_what_cannot_be_cloned_is_refused_before_anything_is_made(virt, with_disk, refused):
    domain = with_disk()
    domain.halite("checkpoint", "--name=partial", "--trace-ms=0", "--skip-disk=vda")
    template = f"{domain.name}@partial"
    refused("clone", template, "a", says="disk vda is not frozen")
    refused("clone", f"{domain.name}@absent", "a", says="no checkpoint 'absent'")
    refused("clone", template, "a", "a", says="named twice")
    for name in ("../a", "a\r"):
        refused("clone", template, name, says="cannot name a domain")
    refused("clone", "--finish", domain.name, says="not a clone")
    refused("clone", template, says="needs a NAME", status=2)
    refused("clone", "--count=0", template, says="from 1 to 1000", status=2)
    refused("clone", "--count=2", template, "a", "b", says="at most one name", status=2)
    domain.virsh("destroy")
    domain.halite("checkpoint", "--name=off")
    refused("clone", f"{domain.name}@off", "a", says="no memory to clone")
    assert names(virt) == [domain.name]


@pytest.mark.slow
def test_clone_has_its_own_uefi_variables_tpm_and_generation_id(virt, new_domain, clone):
    code = Path("/usr/share/OVMF/OVMF_CODE_4M.fd")
    if not code.exists() or not shutil.which("swtpm"):
        pytest.skip("needs OVMF and swtpm")
    domain = new_domain()
    virt.define(
        f"<domain type='qemu'><name>{domain.name}</name><memory unit='MiB'>128</memory><genid/>"
        "<os><type arch='x86_64' machine='q35'>hvm</type>"
        f"<loader readonly='yes' type='pflash'>{code}</loader>"
        f"<nvram template='{code.with_name('OVMF_VARS_4M.fd')}'/></os><features><acpi/></features>"
        f"<devices>{disk_xml(domain.new_disk('disk'))}"
        f"<serial type='file'><source path='{domain.directory}/console'/></serial>"
        "<tpm model='tpm-crb'><backend type='emulator' version='2.0'/></tpm></devices></domain>"
    )
    domain.enable().virsh("start")
    host.wait_for(lambda: b"BdsDxe" in (domain.directory / "console").read_bytes(), "the firmware")
    domain.virsh("suspend")
    template = warm(domain)
    (kept,) = clone("--paused", template, "kept")["clones"]
    (brief,) = clone("--ephemeral", template, "brief")["clones"]
    assert any("generation id" in note for note in brief["notes"])

    every = (domain.name, "kept", "brief")
    assert len({virt.qmp(name, "query-vm-generation-id")["guid"] for name in every}) == 3
    variables = [virt.inside(xml(virt, name).find("os/nvram").text) for name in every]
    assert len(set(variables)) == 3
    assert variables[1].read_bytes() == variables[0].read_bytes()
    states = [virt.inside(f"/var/lib/libvirt/swtpm/{entry['uuid']}") for entry in (kept, brief)]
    assert all(any(state.rglob("*.permall")) for state in states)
    virt.virsh("destroy", "brief")
    host.wait_for(lambda: not ledger(virt), "the clone to be cleared up")
    assert not variables[2].exists() and not states[1].exists()


@pytest.mark.slow
def test_debian_clones_on_one_bridge(virt, new_domain, clone):
    domain = new_domain(DebianDomain).define(debian_accel(), devices=AGENT + LAN)
    domain.enable().start().guest.run(f"modprobe virtio_console\n{clones.DHCP_CLIENT}")
    host.wait_for(lambda: "state='connected'" in domain.virsh("dumpxml"), "the agent", interval=0.2)
    # A clone that had a link for a moment would be heard.
    noise = "busybox ping -i 0.05 -I eth0 192.0.2.255 >/dev/null 2>&1 & echo $!"
    pid = int(domain.guest.run(noise))
    template = warm(domain)
    domain.guest.run(f"kill {pid}\n{clones.DHCP_SERVER}")
    virt.run("ip", "address", "replace", "192.0.2.2/24", "dev", "lan")
    nic = xml(virt, domain.name).find("devices/interface")
    mac, tap = nic.find("mac").get("address"), nic.find("target").get("dev")
    # The bridge reports each port on which it learns an address.
    monitor = virt.spawn("bridge", "monitor", "fdb")

    made = clone("--count=2", template, "web", renews=True)["clones"]
    assert [entry["notes"] for entry in made] == [[], []]
    clone("--paused", "--ephemeral", template, "later")
    made += clone("--finish", "later", renews=True)["clones"]
    steps = ["entropy", "hostname", "machine-id", "ssh-keys", "mac", "clock", "lease", "hook"]
    assert [(entry["renewed"], entry["notes"]) for entry in made] == [(steps, [])] * 3
    facts = []
    for entry in made:
        name, (address,) = entry["name"], entry["addresses"]
        facts.append(debian.Shell(serial(virt, name)).run(clones.IDENTITY).splitlines())
        own_mac = xml(virt, name).find("devices/interface/mac").get("address")
        machine_id, hooked = entry["uuid"].replace("-", ""), f"{name} {entry['uuid']} {template}"
        assert facts[-1][1:] == [machine_id, own_mac, name, hooked]
        fetch = f"exec 3<>/dev/tcp/{address}/80; printf 'HEAD / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
        assert " 200 OK" in virt.run("bash", "-c", fetch).stdout
    assert len({lines[0] for lines in facts}) == len({e["addresses"][0] for e in made}) == 3

    os.kill(child_of(monitor), signal.SIGTERM)
    learnt = re.findall(r"^(\S+) dev (\S+)", monitor.communicate()[0], re.MULTILINE)
    assert {lines[2] for lines in facts} <= {address for address, _ in learnt}
    assert {port for address, port in learnt if address == mac} <= {tap}

    virt.halite("checkpoint", "--name=own", "--trace-ms=0", "web-1")
    virt.halite("restore", "--force", "web-1@own")
    assert debian.Shell(serial(virt, "web-1")).run(clones.IDENTITY).splitlines()[1:] == facts[0][1:]

    domain.guest.run("printf '#!/bin/sh\\necho no licence; exit 3' >/etc/halite/clone-hook")
    domain.halite("checkpoint", "--name=bad", "--trace-ms=0")
    (failed,) = clone(f"{domain.name}@bad", "doomed", status=1)["failed"]
    assert "exited with 3: no licence" in failed["error"]
    assert "doomed" not in names(virt)


def test_a_killed_checkpoint_of_an_ephemeral_clone_keeps_its_disk(virt, with_disk, clone):
    clone("--ephemeral", warm(with_disk()), "brief")
    for _ in until_it_survives(virt, "checkpoint", "brief", "--name=k", "--trace-ms=0"):
        if '"k"' in virt.halite("list", "--json", "brief"):
            break
    else:
        pytest.fail("no kill came after the checkpoint was recorded")
    virt.virsh("destroy", "brief")
    host.wait_for(lambda: not ledger(virt), "the clone to be cleared up")
    virt.halite("restore", "--force", "brief@k")
    assert virt.virsh("domstate", "brief") == "running"
