# SPDX-License-Identifier: LGPL-2.1-or-later
"""The golden pushed directory, which is never remade, and what pull makes of altered copies."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from workloads import host

GOLDEN = host.ROOT / "tests/golden/v1-pushed"
LABEL = "golden@v1-checkpoint"
OWN_ARGUMENTS = ('<qemu:arg value="-global"/>', '<qemu:arg value="apic-common.vapic=off"/>')


class Copy:
    """Reads and writes the layout as docs/internals/remotes.md has it."""

    def __init__(self, path):
        self.path = shutil.copytree(GOLDEN, path / "copy")
        self.reference = self.path / f"checkpoints/{LABEL}.json"
        self.manifest = json.loads(self.get(json.loads(self.reference.read_text())))

    def place(self, name):
        return self.path / "objects" / name[:2] / name

    def get(self, entry):
        return self.place(entry["sha256"]).read_bytes()

    def put(self, data):
        name = hashlib.sha256(data).hexdigest()
        self.place(name).parent.mkdir(exist_ok=True)
        self.place(name).write_bytes(data)
        return {"sha256": name, "size_bytes": len(data)}

    def part(self, name):
        return next(part for part in self.manifest["parts"] if name in (part["name"], part["kind"]))

    def edit(self, name, old, new):
        text = self.get(self.part(name)).decode()
        assert old in text
        self.part(name).update(self.put(text.replace(old, new, 1).encode()))

    def commit(self, version=1):
        entry = self.put(json.dumps(self.manifest).encode())
        self.reference.write_text(json.dumps({"version": version, **entry}))
        return self.path


@pytest.fixture
def copy(virt, tmp_path):
    """Without the golden domain's own argument for QEMU, so that nothing needs trusting."""
    altered = Copy(tmp_path)
    for name in ("machine.xml", "domain.xml"):
        for argument in OWN_ARGUMENTS:
            altered.edit(name, argument, "")
    yield altered
    shutil.rmtree(virt.env["HALITE_CATALOGUE"], ignore_errors=True)


def test_golden_copy_restores_with_its_memory_and_disk(make_libvirtd):
    with make_libvirtd() as virt:
        done = virt.run("halite", "pull", GOLDEN, check=False)
        assert done.returncode == 1 and "vapic=off" in done.stderr
        virt.halite("pull", "--trust-definition", GOLDEN)
        virt.halite("restore", LABEL)
        assert virt.virsh("list", "--persistent", "--name") == "golden"
        low = "/var/lib/libvirt/qemu/low"
        virt.qmp("golden", "pmemsave", {"val": 0, "size": 8192, "filename": low})
        assert virt.inside(low).read_bytes() == bytes(4096) + b"HA".ljust(4096, b"\0")
        virt.run("qemu-img", "convert", "-U", virt.virsh("domblklist", "golden").split()[1], "flat")
        assert (virt.directory / "flat").read_bytes() == b"golden\n".ljust(65536, b"\0")


DEVICES = [
    "<disk type='file'><source file='/srv/other.img'/><target dev='vdb'/></disk>",
    "<disk type='file'><source file='/srv/other.img'/><target dev='vda'/></disk>",
    "<disk type='volume'><source pool='p' volume='v'/><target dev='vdb'/><readonly/></disk>",
    "<disk type='network'><source protocol='nbd' name='x'/><target dev='vdb'/></disk>",
    "<filesystem><source dir='share'/><target dir='tag'/></filesystem>",
    "<hostdev mode='subsystem' type='usb'><source><vendor id='1'/></source></hostdev>",
    "<serial type='dev'><source path='/dev/ttyS9'/></serial>",
    "<serial type='unix'><source mode='connect' path='/srv/other.sock'/></serial>",
    "<serial type='tcp'><source mode='bind' host='localhost' service='1'/></serial>",
    "<interface type='ethernet'/>",
    "<interface type='bridge'><source bridge='br0'/><script path='up'/></interface>",
    "<rng model='virtio'><backend model='random'>/srv/other</backend></rng>",
    "<memory model='nvdimm'><source><path>other</path></source></memory>",
    "<tpm><backend type='passthrough'/></tpm>",
    "<video><x:y xmlns:x='urn:x'/></video>",
]
TIES = [("</devices>", f"{device}</devices>") for device in DEVICES] + [
    ("</os>", "<kernel>/srv/other</kernel></os>"),
    ("</os>", "<nvram template='/usr/share/../../srv/other'/></os>"),
    ("</os>", "<nvram format='qcow2'/></os>"),
    ("</domain>", "<seclabel type='static' model='dac'><label>+0:+0</label></seclabel></domain>"),
    ("</qemu:commandline>", "<qemu:env name='A' value='b'/></qemu:commandline>"),
    ("halite,id=halite", "halite,id=halite,daemon=/srv/other.sock"),
]


def test_definition_that_names_more_of_the_host_is_shown_and_refused(virt, copy, refused):
    for number, (old, new) in enumerate(TIES):
        name = ("machine.xml", "domain.xml")[number % 2]
        before = dict(copy.part(name))
        copy.edit(name, old, new)
        done = virt.run("halite", "pull", copy.commit(), check=False)
        assert done.returncode == 1 and "--trust-definition" in done.stderr, new
        assert "halite: in <" in done.stderr
        copy.part(name).update(before)
    assert not [path for path in Path(virt.env["HALITE_CATALOGUE"]).rglob("*") if path.is_file()]
    virt.halite("pull", copy.commit())


def test_paths_that_would_be_written_or_run_become_this_hosts(virt, copy):
    for name in ("machine.xml", "domain.xml"):
        console = "<serial type='file'><source path='/srv/a'/><log file='/srv/b'/></serial>"
        copy.edit(name, "</devices>", f"{console}</devices>")
        copy.edit(name, "</os>", "<nvram>/srv/c</nvram></os>")
        copy.edit(name, "<emulator>", "<emulator>/srv/d")
        mark = "<clone xmlns='urn:halite:clone:1' domain='/srv/g' checkpoint='/srv/h'/>"
        copy.edit(name, "</domain>", f"<metadata>{mark}</metadata></domain>")
        copy.edit(name, "/usr/bin/qemu-system-x86_64", "/srv/e")
        copy.edit(name, "<backingStore/>", "<backingStore><source file='/srv/f'/></backingStore>")
    assert "/srv/a will be" in virt.halite("pull", copy.commit())
    (definition,) = Path(virt.env["HALITE_CATALOGUE"]).rglob("domain.xml")
    machine = json.loads(virt.halite("inspect", "--json", LABEL))["libvirt"]["xml"]
    assert "/srv/" not in definition.read_text() + machine


def test_firmware_that_travels_must_be_raw(virt, copy, refused):
    copy.manifest["parts"].append({"kind": "file", "name": "/srv/code", **copy.put(b"firmware")})
    loader = (
        "<loader readonly='yes' type='pflash' stateless='yes' format='qcow2'>/srv/code</loader>"
    )
    copy.edit("domain.xml", "</os>", f"{loader}</os>")
    refused("pull", copy.commit(), says="in <os>: <loader")
    copy.edit("domain.xml", "format='qcow2'", "format='raw'")
    virt.halite("pull", copy.commit())


def test_restore_does_not_replace_a_domain_of_another_name(copy, refused, new_domain):
    domain = new_domain().define("tcg")
    copy.manifest["uuid"] = domain.virsh("domuuid")
    before = domain.definition()
    refused("restore", copy.commit(), says=f"UUID of this host's domain '{domain.name}'")
    assert domain.definition() == before


def test_golden_encrypted_copy_reads(virt, tmp_path):
    (key := tmp_path / "key").write_text(bytes(range(32)).hex())
    said = virt.halite("verify", "--key-file", key, f"{GOLDEN}-encrypted")
    assert said.endswith(f"{LABEL}: OK, disk vda\n")


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        (None, "uuid", "../outside"),
        (None, "id", "../outside"),
        (None, "domain", "../outside"),
        (None, "created_us", -1),
        ("vda", "name", "../outside"),
        ("vda", "digest", f"xxh128:{1 << 50}:{0:032}"),
        ("vda", "kind", "later"),
        ("memory", "name", "../outside"),
        ("memory", "sha256", "../outside"),
    ],
)
def test_wrong_manifest_is_refused(copy, refused, part, key, value):
    (copy.part(part) if part else copy.manifest)[key] = value
    refused("pull", copy.commit(), says=f'"{key}" in the checkpoint')


def test_other_faults_of_a_copy_are_named(virt, copy, refused, new_domain):
    refused("pull", copy.commit(version=2), says="upgrade Halite")
    namesake = new_domain(name="golden").define("tcg")
    refused("pull", copy.commit(), says="another domain called 'golden'")
    namesake.remove()
    memory = copy.place(copy.part("memory")["sha256"])
    memory.symlink_to(memory.rename(copy.path / "elsewhere"))
    refused("pull", copy.path, says="is missing")
    copy.part("vda")["digest"] = f"xxh128:65536:{1:032}"
    refused("pull", copy.commit(), says="a disk's chunks in")
