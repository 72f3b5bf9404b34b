# SPDX-License-Identifier: LGPL-2.1-or-later
"""A guest that runs on a second host while its disks arrive from a bucket."""

import hashlib
import json
import os
import random
import re
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest
from accelerators import debian_accel
from transfer_steps import Gate, catalogue_of, flat, guest_of, kill, take, until_it_survives
from virsh_steps import write_disk

from workloads import debian, host, s3
from workloads.domains import DebianDomain, Domain, SyntheticDomain, disk_xml
from workloads.s3_proxy import Proxy
from workloads.synthetic import Control, Workload

MIB = host.MIB
CHUNK = 4 * MIB
KEY = bytes(range(100, 132))


@dataclass
class Pushed:
    bucket: s3.Bucket
    name: str
    data: bytes

    def key(self, number):
        """Of a chunk, unless it is encrypted."""
        chunk = self.data[number * CHUNK :][:CHUNK].ljust(CHUNK, b"\0")
        return hashlib.sha256(chunk).hexdigest()


class Rig:
    """The second host, with `folder` or a copy of the remote. Chunks in `withheld` do not come."""

    def __init__(self, far, pushed, proxy, folder=None):
        self.far, self.pushed, self.proxy, self.withheld = far, pushed, proxy, set()
        self.bucket, self.folder = pushed.bucket, folder or f"copy-{os.urandom(4).hex()}"
        for key in self.bucket.sizes():
            if key.startswith("plain/") and not folder:
                source = {"Bucket": self.bucket.name, "Key": key}
                self.bucket.client.copy_object(
                    Bucket=self.bucket.name,
                    Key=self.folder + key[len("plain") :],
                    CopySource=source,
                )
        self.remote, self.label = f"s3://{self.bucket.name}/{self.folder}", f"{pushed.name}@a"
        self.url, self.domain = f"{self.remote}/{self.label}", Domain(far, pushed.name)
        far.env["AWS_MAX_ATTEMPTS"] = "2"
        proxy.fault = self.fault

    def fault(self, request):
        return "503" if request.path.rpartition("/")[2] in self.withheld else None

    def keys(self, part=""):
        sizes = self.bucket.sizes()
        return {key: sizes[key] for key in sizes if key.startswith(self.folder) and part in key}

    def disks(self):
        said = self.far.run("halite", "status", "--json", check=False).stdout
        return json.loads(said).get("disks", [])

    def await_cause(self, words):
        host.wait_for(lambda: words in str(self.disks()), f"'{words}'", 120, interval=0.2)

    def await_end(self):
        self.withheld.clear()
        jobs = catalogue_of(self.far) / "fetches"
        host.wait_for(lambda: not any(jobs.iterdir()), "the disks", 200, interval=0.1)
        host.wait_for(lambda: not self.far.processes("nbdkit"), "nbdkit to end")
        assert not self.keys("halite-holds")

    def begin_copy(self, domain=None):
        """Has QEMU read the whole disk, since the bare-metal guest has no driver for it."""
        (domain or self.domain).virsh(
            "blockcopy", "vda", self.domain.directory / "copy", "--transient-job", "--format=raw"
        )

    def end_copy(self, domain=None):
        domain, copy = domain or self.domain, self.domain.directory / "copy"
        host.wait_for(lambda: "ready='yes'" in domain.virsh("dumpxml"), "the copy", interval=0.1)
        domain.virsh("blockjob", "vda", "--abort")
        data = copy.read_bytes()
        copy.unlink()
        return data

    def prune_from_elsewhere(self, *key):
        other = ("env", f"HALITE_CATALOGUE={self.far.directory}/other", "halite")
        said = self.far.run(*other, "delete", *key, self.url).stderr
        return said + self.far.run(*other, "prune", *key, self.remote).stderr


def push_plain_and_sealed(virt, bucket, label):
    (virt.directory / "key").write_text(KEY.hex())
    with Proxy(bucket.port, virt.pid) as proxy:
        settings = [f"{name}={value}" for name, value in bucket.environment(proxy.port).items()]
        for folder, key in (("plain", []), ("sealed", ["--key-file=key"])):
            virt.run(
                "env", *settings, "halite", "push", *key, label, f"s3://{bucket.name}/{folder}"
            )


@pytest.fixture(scope="module")
def pushed(virt, s3_server, best_accel):
    """Its disk has a little in each of 20 chunks, a chunk of zeros, and an odd end."""
    bucket, domain = s3.Bucket(s3_server), SyntheticDomain(virt)
    chunks = [os.urandom(100_000).ljust(CHUNK - 9, b"\0") + b"the end.." for _ in range(19)]
    data = b"".join([*chunks[:3], bytes(CHUNK), *chunks[3:], os.urandom(1536)])
    (domain.directory / "disk").write_bytes(data)
    disk = disk_xml(domain.directory / "disk", form="raw")
    domain.define(best_accel, Workload(fill_mib=16, idle=True), memory_mib=32, devices=disk)
    push_plain_and_sealed(virt, bucket, take(domain.enable().start(), "a"))
    domain.remove()
    return Pushed(bucket, domain.name, data)


@pytest.fixture
def rig(far, pushed, connect):
    rig = Rig(far, pushed, connect(far, pushed.bucket))
    rig.withheld |= {pushed.key(7), pushed.key(12)}
    yield rig
    for log in far.inside("/run/halite-serve").glob("*/log"):
        print(log.read_text())
    print(far.log(pushed.name)[-1500:])


def written(data, byte, offset):
    return data[:offset] + bytes([byte]) * 65536 + data[offset + 65536 :]


def test_guest_runs_before_its_disk_is_there_and_ends_on_ordinary_files(far, pushed, rig):
    there = rig.domain
    far.halite("restore", rig.url)
    guest_of(far).check()
    write_disk(there, 9, 7 * CHUNK)
    expected = written(pushed.data, 9, 7 * CHUNK)
    (server,) = far.processes("nbdkit")
    assert "Uid:\t65534\t65534" in far.inside(f"/proc/{server}/status").read_text()

    # Nothing takes the half for the whole.
    done = far.run("qemu-img", "convert", "-U", there.disk(), "flat", check=False)
    assert done.returncode and "still being fetched" in done.stderr
    done = far.run("virsh", "blockcommit", there.name, "vda", "--active", check=False)
    assert done.returncode and "still being fetched" in done.stderr

    rig.begin_copy()
    rig.await_cause("503")
    # Each of the other chunks clears the cause as it arrives.
    host.wait_for(
        lambda: far.run("halite", "status", there.name, check=False).returncode == 1, "status 1"
    )
    far.kill("halite-serve", "halite-disk")
    assert "still being restored" in rig.prune_from_elsewhere()
    assert "ready='yes'" not in there.virsh("dumpxml") and there.state() == "running"
    far.halite("list")
    rig.await_end()
    assert rig.end_copy() == expected == flat(far, there.disk())
    rig.begin_copy()
    assert rig.end_copy() == expected and "network" not in there.virsh("dumpxml")

    # As after a pull, the record has the stamps that the files have.
    (record,) = catalogue_of(far).glob("*/catalogue.json")
    for layer in json.loads(record.read_text())["checkpoints"][0]["disks"][0]["layers"]:
        status = os.stat(layer["path"])
        assert layer["stamp"].split(":")[0] == str(status.st_size)
        assert layer["stamp"].split(":")[1].replace(".", "") == str(status.st_mtime_ns)
    far.halite("prune", rig.remote)
    assert not rig.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["clone URL one", "clone --private URL one two", "restore --as one URL"]
)
def test_a_clone_starts_before_its_memory_and_its_disk(far, pushed, rig, command):
    gate = Gate(lambda r: "/objects/" in r.path and 3 * MIB <= r.offset < 5 * MIB, "reset")
    rig.proxy.fault = lambda r: gate(r) or rig.fault(r)
    command = command.replace("clone", "clone --allow-duplicate-identity")
    far.halite(*command.replace("URL", rig.url).split())
    gate.wait()
    one = Domain(far, "one")
    assert one.status()["restore"]["status"] == "active" and len(rig.disks()) == 1
    gate.opened.set()
    rig.await_end()
    serial = ElementTree.fromstring(one.virsh("dumpxml")).find("devices/serial/source")
    Control(Path(serial.get("path"))).check()
    assert flat(far, one.disk()) == pushed.data
    far.halite("verify", take(one, "b"))
    (later,) = json.loads(far.halite("clone", "--json", "--paused", rig.url, "later"))["clones"]
    assert later["shared"] and len(far.processes("halite-template")) == 1


@pytest.mark.slow
def test_the_fetch_and_the_writes_outlast_saves_and_a_reboot(far, pushed, rig):
    there = rig.domain
    far.halite("restore", rig.url)
    write_disk(there, 5, CHUNK)
    there.virsh("managedsave")
    there.virsh("start")
    there.virsh("save", "saved")
    far.virsh("restore", "saved")
    host.wait_for(lambda: rig.disks()[0]["fetched-bytes"] == 18 * CHUNK, "the others", interval=0.2)
    there.virsh("destroy")
    far.kill("halite-serve", "halite-disk")
    far.run("rm", "-r", "/run/halite-serve", "/run/halite-disks")
    far.env = {name: value for name, value in far.env.items() if not name.startswith("AWS_")}

    # Autostart may come before the service, and that before the network.
    rig.proxy.fault = lambda _: "reset"
    with far.spawn("virsh", "start", there.name) as start:
        host.wait_for(lambda: "is waiting for" in far.log(there.name), "QEMU to wait")
        far.halite("verify", "--help")  # Any command starts it; one on a domain would wait.
        start.communicate()
    assert start.returncode == 0
    there.virsh("managedsave")
    rig.proxy.requests.clear()
    rig.proxy.fault = rig.fault
    rig.await_end()
    asked = {r.path.rpartition("/")[2] for r in rig.proxy.requests if "/chunks/" in r.path}
    assert asked == {pushed.key(7), pushed.key(12)}
    there.virsh("start")
    rig.begin_copy()
    assert rig.end_copy() == written(pushed.data, 5, CHUNK)


@pytest.mark.slow
def test_commands_that_read_the_disk_wait_and_the_others_work(far, pushed, rig):
    there = rig.domain
    far.halite("restore", rig.url)
    write_disk(there, 5)
    there.virsh("destroy")
    kept = json.loads(far.halite("restore", "--json", rig.url))["kept"]
    far.halite("clone", "--allow-duplicate-identity", rig.url, "twin")
    far.halite("prune", there.name)
    commands = [
        ("export-disk", rig.label, "vda", "exported"),
        ("verify", f"{there.name}@{kept}"),
        ("status", "--wait", "twin"),
    ]
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(far.halite, *command) for command in commands]
        assert not wait(waiting, timeout=3).done
        waiting.append(pool.submit(take, there, "b"))
        rig.await_end()
        for command in waiting:
            command.result()
    assert (far.directory / "exported").read_bytes() == pushed.data
    rig.begin_copy(twin := Domain(far, "twin"))
    assert rig.end_copy(twin) == pushed.data
    far.halite("verify", f"{there.name}@b", f"{there.name}@{kept}")
    far.halite("push", f"{there.name}@b", "elsewhere")
    far.halite("restore", "--force", f"{there.name}@{kept}")
    assert flat(far, there.disk()) == written(pushed.data, 5, 0)


@pytest.mark.slow
def test_a_checkpoint_waits_and_a_delete_spares_the_guest(far, pushed, rig):
    there = rig.domain
    far.halite("restore", rig.url)
    far.halite("delete", rig.label)
    with far.spawn("halite", "checkpoint", there.name, "--name=b", "--trace-ms=0") as command:
        assert "waiting until" in command.stdout.readline()
        far.halite("prune", there.name)  # It needs the lock.
        rig.await_end()
        said = command.stdout.read()
    assert command.returncode == 0 and "sizes and times" not in said
    far.halite("verify", f"{there.name}@b")
    assert flat(far, there.disk()) == pushed.data


@pytest.mark.slow
def test_a_checkpoint_stops_waiting_for_a_disk_that_the_domain_has_left(far, rig):
    far.halite("restore", rig.url)
    with far.spawn("halite", "checkpoint", rig.domain.name, "--name=b", "--trace-ms=0") as command:
        assert "waiting until" in command.stdout.readline()
        rig.domain.virsh("destroy")
        rig.domain.virsh("detach-disk", "vda", "--config")
        said = command.communicate(timeout=host.TIMEOUT_S)[0]
    assert command.returncode == 0 and rig.disks(), said


@pytest.mark.slow
def test_deleting_all_that_needs_the_disk_ends_its_fetch(far, rig):
    far.halite("restore", rig.url)
    rig.domain.virsh("destroy")
    overlay = rig.domain.disk()
    rig.domain.virsh("undefine")
    overlay.unlink()
    far.halite("delete", rig.label)
    host.wait_for(lambda: not far.processes("halite-serve"), "the service to end")
    assert not rig.keys("halite-holds") and not list(catalogue_of(far).rglob("*.raw"))


@pytest.mark.slow
def test_a_pull_gives_a_fetch_that_is_stuck_another_way(far, pushed, rig, connect):
    far.halite("restore", rig.url)
    rig.prune_from_elsewhere()
    rig.proxy.fault = lambda _: "reset"
    rig.await_cause("cannot")
    connect(far, pushed.bucket)
    assert "is now fetched from" in far.run("halite", "pull", rig.remote, check=False).stderr
    rig.await_end()
    assert flat(far, rig.domain.disk()) == pushed.data


def holds(far, remote):
    return json.loads(far.halite("list", "--json", remote))["holds"]


@pytest.mark.slow
def test_a_pull_spares_a_hold_that_it_cannot_read(far, rig):
    """Nothing else keeps the disk of the deleted checkpoint."""
    far.halite("restore", rig.url)
    rig.prune_from_elsewhere()
    rig.await_cause("503")
    rig.proxy.fault = lambda request: (
        "503"
        if request.method == "GET" and "/halite-holds/" in request.path
        else rig.fault(request)
    )
    assert "is now fetched from" in far.run("halite", "pull", rig.remote, check=False).stderr
    assert rig.keys("halite-holds")
    rig.await_end()


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["map", "manifest"])
def test_a_sweep_spares_a_held_disk_that_it_can_no_longer_list(far, pushed, rig, lost):
    far.halite("restore", rig.url)
    host.wait_for(lambda: rig.disks()[0]["fetched-bytes"] == 18 * CHUNK, "the others", interval=0.2)
    host.wait_for(lambda: not rig.keys("/lease-"), "the memory", interval=0.2)
    objects = {key.rpartition("/")[2]: key for key in rig.keys("/objects/")}
    named = json.loads(rig.bucket.get(f"{rig.folder}/checkpoints/{rig.label}.json"))
    if lost == "map":
        parts = json.loads(rig.bucket.get(objects[named["sha256"]]))["parts"]
        (named,) = (part for part in parts if part["kind"] == "disk")
    rig.bucket.remove(objects[named["sha256"]])
    chunks = rig.keys("/chunks/")
    with Proxy(rig.bucket.port, far.pid) as other:
        endpoint = f"AWS_ENDPOINT_URL=http://127.0.0.1:{other.port}"
        done = far.run("env", endpoint, "halite", "delete", rig.url, check=False)
    assert rig.keys("/chunks/") == chunks and "a guest may need" in done.stderr
    rig.await_end()
    assert flat(far, rig.domain.disk()) == pushed.data
    far.halite("prune", rig.remote)
    assert not rig.keys("/chunks/")


@pytest.mark.slow
def test_a_disk_is_not_lazy_in_the_space_that_another_fetch_will_take(far, pushed, rig):
    small = far.directory / "small"
    small.mkdir()
    far.run("mount", "-t", "tmpfs", "-o", "size=120M", "tmpfs", small)
    rig.withheld |= {pushed.key(number) for number in range(1, 21)}
    far.halite("restore", "--disk-dir", small, rig.url)
    rig.domain.virsh("destroy")
    # A damaged copy is not used, so the same disk comes again.
    next(catalogue_of(far).rglob("*.hollow")).unlink()
    with far.spawn("halite", "restore", "--disk-dir", small, rig.url) as command:
        assert any("may not fit" in line for line in command.stdout)
        kill(command)


@pytest.mark.slow
def test_a_schedule_to_another_remote_leaves_out_memory_that_is_in_the_bucket(far, rig):
    rig.withheld.clear()
    far.halite("restore", "--wait", rig.url)
    far.halite("rename", rig.label, "auto-1")
    far.env = {name: value for name, value in far.env.items() if not name.startswith("AWS_")}
    rig.domain.halite("schedule", "--every=52w", "--trace-ms=0", "--push=./new", "--keep-last=1")
    rig.domain.halite("schedule", "--run")
    assert "auto-1" not in rig.domain.halite("list")


@pytest.mark.slow
def test_a_hold_that_is_needed_is_not_released_by_another_path_to_its_directory(far, pushed, rig):
    other = ("env", f"HALITE_CATALOGUE={far.directory}/other", "halite")
    rig.withheld.clear()
    far.run(*other, "pull", rig.url)
    far.run(*other, "push", rig.label, "./share")
    next((far.directory / "share").rglob(pushed.key(7))).unlink()
    (far.directory / "link").symlink_to("share")
    far.halite("restore", "--disks=lazy", f"./share/{rig.label}")
    (hold,) = holds(far, "./share")
    done = far.run("halite", "prune", "./link", "--release-hold", hold["name"], check=False)
    assert "still fetching disk vda" in done.stderr and holds(far, "./share")


@pytest.mark.slow
@pytest.mark.parametrize("may_write", [True, False])
def test_a_pull_moves_only_a_failing_fetch_and_takes_a_hold_along(far, pushed, rig, may_write):
    copy = Rig(far, pushed, rig.proxy)
    gate = Gate(lambda r: r.path.endswith(pushed.key(7)), "503")

    def fault(request):
        if f"/{copy.folder}/" not in request.path:
            return gate(request) or rig.fault(request)
        return "503" if request.method == "PUT" and not may_write else copy.fault(request)

    rig.proxy.fault, rig.withheld, copy.withheld = fault, set(), {pushed.key(7)}
    far.halite("restore", rig.url)
    with far.spawn("halite", "pull", copy.url) as command:
        assert "waiting until" in command.stdout.readline()
        kill(command)
    assert rig.disks()[0]["url"] == rig.remote and not holds(far, copy.remote)

    host.wait_for(lambda: rig.disks()[0]["fetched-bytes"] == 19 * CHUNK, "the others", interval=0.2)
    rig.withheld.add(pushed.key(7))
    gate.opened.set()
    rig.await_cause("503")
    said = far.run("halite", "pull", copy.remote, "another-domain", check=False).stderr
    assert ("only if its checkpoint is pulled" in said) != may_write
    assert rig.disks()[0]["url"] == (copy.remote if may_write else rig.remote)
    assert len(holds(far, copy.remote)) == may_write
    copy.withheld.clear()
    assert ("is lost" in far.run("halite", "pull", copy.url).stderr) != may_write
    copy.await_end()
    assert flat(far, rig.domain.disk()) == pushed.data

    (left,) = holds(far, rig.remote)
    far.halite("prune", rig.remote, "--release-hold", left["name"])
    assert not holds(far, rig.remote)


@pytest.mark.slow
def test_the_hold_of_a_host_that_is_gone_is_shown_and_released(far, pushed, rig):
    far.halite("restore", rig.url)
    assert "halite list URL" in rig.prune_from_elsewhere()
    (hold,) = holds(far, rig.remote)
    assert f"{hold['name']}: the host '{os.uname().nodename}'" in far.halite("list", rig.remote)
    for place, name, words in (
        (rig.remote, hold["name"], "still fetching disk vda"),
        (rig.remote, "../halite-index.json", "has no hold"),
        (pushed.name, hold["name"], "only for a directory"),
    ):
        done = far.run("halite", "prune", place, "--release-hold", name, check=False)
        assert done.returncode and words in done.stderr

    far.kill("halite-serve", "halite-disk")
    rig.withheld.clear()
    other = ("env", f"HALITE_CATALOGUE={far.directory}/other", "halite")
    far.run(*other, "prune", "--dry-run", rig.remote, "--release-hold", hold["name"])
    assert rig.keys("halite-holds")
    far.run(*other, "prune", rig.remote, "--release-hold", hold["name"])
    assert not rig.keys()


@pytest.mark.slow
def test_a_hold_is_removed_after_an_outage_at_the_end_of_the_fetch(far, rig):
    far.halite("restore", rig.url)
    rig.proxy.fault = lambda request: "reset" if "/halite-holds/" in request.path else None
    rig.proxy.requests.clear()
    host.wait_for(
        lambda: sum(r.method == "DELETE" and "holds" in r.path for r in rig.proxy.requests) > 4,
        "another try",
    )
    assert not rig.disks() and rig.keys("halite-holds")
    rig.proxy.fault = rig.fault
    rig.await_end()


@pytest.mark.slow
def test_a_pull_does_not_build_on_a_base_that_is_still_filling(far, pushed, rig):
    """The second checkpoint has zeros where the first has yet to arrive."""
    other = ("env", f"HALITE_CATALOGUE={far.directory}/other", "halite")
    withheld, rig.withheld = rig.withheld, set()
    far.run(*other, "restore", "--disks=pull", "--wait", rig.url)
    rig.domain.virsh("destroy")
    far.run("qemu-io", "-c", f"write -z {7 * CHUNK} {CHUNK}", rig.domain.disk())
    far.run(*other, "checkpoint", pushed.name, "--name=b")
    far.run(*other, "push", f"{pushed.name}@b", "second")
    rig.domain.virsh("undefine")

    rig.withheld = withheld
    far.halite("restore", rig.url)
    # Of a chain this long, a pull would take only the lowest layer, which opens without its stub.
    (path,) = catalogue_of(far).glob("*/catalogue.json")
    record = json.loads(path.read_text())
    layers = record["checkpoints"][0]["disks"][0]["layers"]
    for number in range(18):
        top, backing = far.directory / f"layer-{number}", ("-Fqcow2", "-b", layers[0]["path"])
        host.run("qemu-img", "create", "-ufqcow2", *backing, top, str(len(pushed.data)))
        layers.insert(0, layers[0] | {"path": str(top)})
    path.write_text(json.dumps(record))
    far.halite("pull", "second")
    assert len(rig.disks()) == 1
    rig.await_end()
    far.halite("export-disk", f"{pushed.name}@b", "vda", "exported")
    expected = pushed.data[: 7 * CHUNK] + bytes(CHUNK) + pushed.data[8 * CHUNK :]
    assert (far.directory / "exported").read_bytes() == expected


@pytest.mark.slow
def test_qemu_calls_no_socket_that_a_stub_names_outside_of_halites_directory(far, rig):
    there = rig.domain
    far.halite("restore", rig.url)
    there.virsh("destroy")
    far.kill("halite-serve", "halite-disk")
    (base,) = catalogue_of(far).rglob("*.raw")
    stub = base.with_suffix(".qcow2")
    header = stub.read_bytes()
    (own,) = re.findall(rb"/run/halite-disks/[0-9a-f]{32}", header)
    foreign = own.replace(b"disks", b"other")
    stub.write_bytes(header.replace(own, foreign))
    path = far.inside(foreign.decode())
    path.parent.mkdir(0o755)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o666)
        listener.listen()
        with far.spawn("virsh", "start", there.name):
            host.wait_for(lambda: "is waiting for" in far.log(there.name), "QEMU to wait")
            was_called = select.select([listener], [], [], 0)[0]
            far.kill("qemu-system-x86")
    assert not was_called


@pytest.mark.slow
def test_a_pull_completes_a_disk_whose_job_was_lost(far, pushed, rig):
    far.halite("restore", rig.url)
    far.kill("halite-serve", "halite-disk")
    (job,) = catalogue_of(far).glob("fetches/*")
    assert job.stat().st_mode & 0o777 == 0o600
    job.write_bytes(b"damaged")
    far.halite("list")
    host.wait_for(lambda: not job.exists(), "the job to go")
    rig.withheld.clear()
    far.halite("pull", rig.url)
    assert flat(far, rig.domain.disk()) == pushed.data
    rig.await_end()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["auto", "lazy", "pull"])
def test_a_host_that_may_only_read_pulls_first_unless_told(far, pushed, rig, how):
    if how != "lazy":
        rig.withheld.clear()
    if how != "pull":
        rig.proxy.fault = lambda r: "503" if r.method == "PUT" else rig.fault(r)
    said = far.run("halite", "restore", f"--disks={how}", rig.url).stderr
    assert ("before the guest starts" in said, "is lost" in said) == (how == "auto", how == "lazy")
    assert len(rig.disks()) == len(list(catalogue_of(far).rglob("*.raw"))) == (how == "lazy")
    if how == "lazy":
        rig.await_end()
    assert flat(far, rig.domain.disk()) == pushed.data


@pytest.mark.slow
def test_what_the_guest_read_first_comes_first_next_time(make_libvirtd, far, pushed, rig, connect):
    far.halite("restore", rig.url)
    for number in (18, 15):
        write_disk(rig.domain, 1, number * CHUNK + 512)
    rig.await_end()
    (key,) = rig.keys("read-orders")
    assert rig.bucket.get(key) == b"halord01" + struct.pack("<3Q", 0, 18, 15)
    with make_libvirtd() as third:
        proxy = connect(third, pushed.bucket)
        proxy.latency_s = 0.05
        third.halite("restore", "--wait", rig.url)
    asked = [r.path.rpartition("/")[2] for r in proxy.requests if "/chunks/" in r.path]
    assert len(asked) == 20 and {pushed.key(18), pushed.key(15)} <= set(asked[:8])


@pytest.mark.slow
def test_a_restore_may_be_killed_at_any_step(far, pushed, rig):
    rig.withheld.clear()
    for _ in until_it_survives(far, "restore", "--force", "--no-verify", rig.url):
        pass
    rig.await_end()
    assert flat(far, rig.domain.disk()) == pushed.data


@pytest.fixture(scope="module")
def pushed_debian(virt, s3_server):
    """Its second disk is noise, of which it knows the sums."""
    bucket, domain, data = s3.Bucket(s3_server), DebianDomain(virt), os.urandom(20 * CHUNK)
    (domain.directory / "noise").write_bytes(data)
    noise = disk_xml(domain.directory / "noise", "vdb", "raw")
    domain.define(debian_accel(), devices=noise).enable().start()
    push_plain_and_sealed(virt, bucket, take(domain, "a"))
    domain.remove()
    return Pushed(bucket, domain.name, data)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["plain", "sealed"])
def test_a_guest_reads_every_byte_right_through_all_faults(far, pushed_debian, connect, folder):
    rig = Rig(far, pushed_debian, connect(far, pushed_debian.bucket), folder)
    key = ["--key-file=key"] * (folder == "sealed")
    (far.directory / "key").write_bytes(KEY)
    noise = [name for name, size in rig.keys("/chunks/").items() if size > CHUNK]
    with Proxy(rig.bucket.port, far.pid) as spy:  # Which is the first shows only by reading it.
        endpoint = f"AWS_ENDPOINT_URL=http://127.0.0.1:{spy.port}"
        path = far.directory / "spy"
        with far.spawn(
            "env", endpoint, "halite", "export-disk", *key, rig.url, "vdb", "--socket", path
        ) as export:
            export.stdout.readline()
            far.run("qemu-io", "-rfraw", "-c", "read 0 1", f"nbd+unix:///?socket={path}")
            far.kill("nbdkit")
    late = [name for name in noise if not any(r.path.endswith(name) for r in spy.requests)][:6]
    names = [name.rpartition("/")[2] for name in late]
    rig.withheld |= set(names)

    far.halite("restore", "--trust-definition", *key, rig.url)
    assert "vdb" in {disk["target"] for disk in rig.disks()}
    serial = ElementTree.fromstring(rig.domain.virsh("dumpxml")).findall("devices/serial/source")[1]
    guest, model = debian.Shell(Path(serial.get("path"))), bytearray(pushed_debian.data)
    order, sums = random.sample(range(20), 20), []
    for number in order:
        model[number * CHUNK + 4096 : number * CHUNK + 8192] = b"y\n" * 2048
        sums.append(hashlib.md5(model[number * CHUNK :][:CHUNK]).hexdigest())
    script = f"""set -e; for n in {" ".join(map(str, order))}; do
        yes | dd of=/dev/vdb bs=4k seek=$((n * 1024 + 1)) count=1 iflag=fullblock oflag=direct \\
            conv=fsync status=none
        dd if=/dev/vdb bs=4M skip=$n count=1 iflag=direct status=none | md5sum | cut -c-32
    done"""
    with ThreadPoolExecutor() as pool:
        checked = pool.submit(guest.run, script, 600)
        host.wait_for(lambda: "is waiting for" in far.log(rig.domain.name), "the guest to wait")

        rig.proxy.fault = lambda _: "reset"
        rig.withheld -= set(names[:3])
        rig.await_cause("cannot")
        far.kill("nbdkit")
        host.wait_for(lambda: far.processes("nbdkit"), "another server")
        far.kill("halite-serve", "halite-disk")
        assert not wait([checked], timeout=2).done
        far.halite("list")

        whole = rig.bucket.get(late[3])
        rig.bucket.put(late[3], whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:])
        rig.withheld.clear()
        rig.proxy.fault = rig.fault
        rig.await_cause("damaged")
        assert "still being restored" in rig.prune_from_elsewhere(*key)
        assert not checked.done() and rig.domain.state() == "running"
        rig.bucket.put(late[3], whole)
        assert checked.result().split() == sums
    rig.await_end()
    expected = hashlib.md5(model).hexdigest()
    assert guest.run("md5sum </dev/vdb").split()[0] == expected
    assert not [line for line in guest.run("dmesg").splitlines() if "I/O error" in line]
    assert hashlib.md5(flat(far, rig.domain.disk("vdb"))).hexdigest() == expected
    far.halite("verify", take(rig.domain, "b"))
