# SPDX-License-Identifier: LGPL-2.1-or-later
"""A guest that runs on a second host while its memory arrives from a bucket."""

import collections
import contextlib
import copy
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest
from transfer_steps import Gate, catalogue_of, files_in, guest_of, pull, spoil, take
from virsh_steps import read_disk, write_disk

from workloads import host, s3
from workloads.domains import Domain, SyntheticDomain, disk_xml, with_properties
from workloads.s3_proxy import Proxy
from workloads.synthetic import Control, Workload

MIB = host.MIB
KEY = bytes(range(100, 132))


@dataclass
class Pushed:
    bucket: s3.Bucket
    name: str  # the domain's
    accesses: dict  # by checkpoint; its disk has the byte of its name

    def url(self, name, folder="plain"):
        return f"s3://{self.bucket.name}/{folder}/{self.name}@{name}"

    def is_cold(self, request):
        """The middle of the first image, which neither starting nor the index needs."""
        return request.path.endswith(self.image) and 6 * MIB <= request.offset < 10 * MIB

    def leases(self):
        return {key for key in self.bucket.sizes() if "/locks/lease-" in key}

    def __post_init__(self):
        sizes = self.bucket.sizes()
        self.image = max((key for key in sizes if key.startswith("plain/")), key=sizes.get)


@pytest.fixture(scope="module")
def pushed(virt, s3_server, best_accel):
    """The checkpoint a; b, which borrows from it; and b again, encrypted."""
    bucket, domain, accesses = s3.Bucket(s3_server), SyntheticDomain(virt), {}
    workload = Workload(fill_mib=32, working_mib=1, idle=True)
    disk = disk_xml(domain.new_disk("disk"))
    domain.define(best_accel, workload, memory_mib=64, devices=disk).enable().start()
    (virt.directory / "key").write_text(KEY.hex())
    with Proxy(bucket.port, virt.pid) as proxy:
        settings = [f"{name}={value}" for name, value in bucket.environment(proxy.port).items()]
        for name in "ab":
            write_disk(domain, ord(name))
            accesses[name] = domain.guest.touch(100)
            label = take(domain, name)
            virt.run("env", *settings, "halite", "push", label, f"s3://{bucket.name}/plain")
        virt.run(
            "env",
            *settings,
            "halite",
            "push",
            "--key-file=key",
            label,
            f"s3://{bucket.name}/sealed",
        )
    domain.remove()
    return Pushed(bucket, domain.name, accesses)


@pytest.fixture
def proxy(far, pushed, connect):
    return connect(far, pushed.bucket)


@pytest.fixture
def there(far, pushed, proxy):
    return Domain(far, pushed.name)


def jobs(far):
    return list(far.inside("/run/halite-serve").glob("*/*.fetch"))


def await_end(there):
    host.wait_for(
        lambda: there.status()["restore"]["status"] == "completed", "the restore", interval=0.1
    )
    far = there.libvirtd
    host.wait_for(
        lambda: not far.processes("halite-serve") | far.processes("halite-fetch"),
        "the service to end",
    )
    assert not jobs(far)


def check(there, pushed, name):
    assert (guest_of(there.libvirtd).check(), read_disk(there)) == (
        pushed.accesses[name],
        ord(name),
    )


def assert_each_byte_came_once(proxy):
    """Manifests are read by every command, and are not cached."""
    ranges = collections.defaultdict(list)
    for r in proxy.requests:
        if r.received_bytes and ("/objects/" in r.path or "/chunks/" in r.path):
            ranges[r.path].append((r.offset, r.offset + r.received_bytes))
    repeated = []
    for found in map(sorted, ranges.values()):
        if any(end > start for (_, end), (start, _) in zip(found, found[1:], strict=False)):
            repeated.append(found)
    assert len(repeated) <= 1 and all(end < 8192 for found in repeated for _, end in found)


def test_guest_runs_before_its_memory_is_there_which_comes_once(far, pushed, proxy, there):
    gate = proxy.fault = Gate(pushed.is_cold)
    far.halite("restore", pushed.url("b"))
    assert guest_of(far).ping() == pushed.accesses["b"]
    gate.wait()
    restore = there.status()["restore"]
    assert (restore["mode"], restore["status"]) == ("lazy", "active")
    # Gated requests may be given up and made again, which is no fault of the cache.
    proxy.fault, gate.then = (lambda _: None), "reset"
    gate.opened.set()
    check(there, pushed, "b")
    await_end(there)
    assert "order is lost" not in far.log(pushed.name)

    label = f"{pushed.name}@b"
    for command in (["verify"], ["restore", "--force"], ["push", "elsewhere"]):
        done = far.run("halite", command[0], label, *command[1:], check=False)
        assert done.returncode == 1 and "stayed in the bucket" in done.stderr
    there.virsh("destroy")
    far.halite("restore", "--wait", pushed.url("b"))
    check(there, pushed, "b")
    # Only an image that has been read whole replaces a running guest.
    far.halite("restore", "--force", pushed.url("b"))
    check(there, pushed, "b")
    far.halite("verify", label)
    assert not list(catalogue_of(far).rglob("*.hollow"))
    assert_each_byte_came_once(proxy)


def test_no_secret_reaches_qemu_and_the_fetcher_may_die(far, pushed, proxy, there):
    (far.directory / "key").write_bytes(KEY)
    gate = proxy.fault = Gate(lambda r: 6 * MIB <= r.offset < 10 * MIB, "reset")
    far.halite("restore", "--key-file=key", pushed.url("b", "sealed"))
    gate.wait()
    (qemu,) = far.processes("qemu-system-x86")
    seen = [far.inside(f"/proc/{qemu}/environ"), *far.inside("/proc").glob("[0-9]*/cmdline")]
    seen += [*files_in(catalogue_of(far)), *far.directory.rglob("*.log")]
    (service,), (worker,) = far.processes("halite-serve"), far.processes("halite-fetch")
    seen += [far.inside(f"/proc/{pid}/environ") for pid in (service, worker)]
    (job,) = jobs(far)
    seen += [job.with_name("log")]
    assert (job.stat().st_mode & 0o777, job.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    for status in far.inside(f"/proc/{worker}/task").glob("*/status"):
        with contextlib.suppress(OSError):  # a thread that has ended
            text = status.read_text()
            assert "Uid:\t65534\t65534\t65534" in text and "CapPrm:\t0000000000000000" in text
    limits = far.inside(f"/proc/{worker}/limits").read_text()
    assert re.search(r"core file size +0 +0 ", limits)
    texts = [path.read_bytes() for path in seen if path.exists()]
    texts += [there.virsh("dumpxml").encode(), far.log(pushed.name).encode()]
    for secret in (KEY, KEY.hex().encode(), s3.SECRET.encode(), s3.KEY_ID.encode()):
        assert not any(secret in text for text in texts)

    with ThreadPoolExecutor() as pool:
        checked = pool.submit(check, there, pushed, "b")
        host.wait_for(lambda: there.status()["restore"].get("waiting"), "a wait", interval=0.2)
        assert far.run("halite", "status", check=False).returncode == 1
        far.kill("halite-fetch")
        (worker,) = host.wait_for(lambda: far.processes("halite-fetch"), "another worker")
        # The next service takes that worker over, and replaces it in its turn.
        far.kill("halite-serve")
        far.halite("list")
        host.wait_for(lambda: far.processes("halite-serve"), "another service")
        assert far.processes("halite-fetch") == {worker}
        far.kill("halite-fetch")
        host.wait_for(lambda: far.processes("halite-fetch"), "a third worker")
        assert not checked.done()
        gate.opened.set()
        checked.result()
    await_end(there)


def test_any_command_resumes_a_fetch_whose_processes_were_all_killed(far, pushed, proxy, there):
    leases = pushed.leases()
    gate = proxy.fault = Gate(pushed.is_cold, "reset")
    far.halite("restore", pushed.url("a"))
    far.kill("halite-serve", "halite-fetch")
    gate.opened.set()
    with ThreadPoolExecutor() as pool:
        checked = pool.submit(check, there, pushed, "a")
        assert not wait([checked], timeout=1).done
        far.env = {name: value for name, value in far.env.items() if not name.startswith("AWS_")}
        far.halite("list")
        checked.result()
    await_end(there)
    assert pushed.leases() == leases


def test_recover_takes_the_place_of_a_fetcher_that_is_gone_for_good(far, pushed, proxy, there):
    gate = proxy.fault = Gate(pushed.is_cold, "reset")
    far.halite("restore", pushed.url("a"))
    far.kill("halite-serve", "halite-fetch")
    jobs(far)[0].unlink()
    gate.opened.set()
    # The guest is idle, and has not yet missed anything.
    done = far.run("halite", "status", pushed.name, check=False)
    assert done.returncode == 1 and "restore: failed" in done.stdout
    assert f"'halite recover {pushed.name} URL'" in done.stderr
    with ThreadPoolExecutor() as pool:
        checked = pool.submit(check, there, pushed, "a")
        host.wait_for(
            lambda: "halite recover" in there.status()["restore"].get("waiting", ""),
            "a wait",
            interval=0.2,
        )
        wrong = far.run("halite", "recover", pushed.name, pushed.url("b"), check=False)
        assert "not a copy" in wrong.stderr
        far.halite("recover", pushed.name, pushed.url("a"))
        checked.result()
    far.halite("status", pushed.name)


def test_a_delete_spares_a_guest_in_mid_restore_and_no_secret_stays(far, pushed, proxy, there):
    bucket, cache = pushed.bucket, far.directory / "cache"
    for key in bucket.sizes():
        if key.startswith("sealed/") and "/locks/" not in key:
            bucket.put(key.replace("sealed", "doomed", 1), bucket.get(key))
    image = bucket.get(pushed.image)
    (far.directory / "key").write_bytes(KEY)
    cache.mkdir(mode=0o700, exist_ok=True)
    (cache / f"{'0' * 64}-{len(image)}").write_bytes(image)  # as the first release left them
    gate = proxy.fault = Gate(lambda r: 6 * MIB <= r.offset < 10 * MIB, "reset")
    far.halite("restore", "--key-file=key", url := pushed.url("b", "doomed"))
    gate.wait()
    # The lease holds while no process does. A command for another catalogue starts none.
    far.kill("halite-serve", "halite-fetch")
    other = f"HALITE_CATALOGUE={far.directory}/other"
    done = far.run("env", other, "halite", "delete", "--key-file=key", url)
    far.halite("list")
    gate.opened.set()
    check(there, pushed, "b")
    await_end(there)
    assert "still being restored" in done.stderr

    cached = b"".join(path.read_bytes() for path in cache.iterdir())
    assert len(cached) > len(image)
    assert not any(image[at : at + 64] in cached for at in range(MIB, 12 * MIB, MIB))
    far.halite("prune", "--key-file=key", url.rpartition("/")[0])
    assert not [key for key in bucket.sizes() if key.startswith("doomed/")]
    assert [path.name for path in cache.iterdir()] == ["fetch.log"]


@pytest.mark.slow
def test_guest_waits_out_two_minutes_without_its_bucket(far, pushed, proxy, there):
    gate = proxy.fault = Gate(pushed.is_cold, "reset")
    far.halite("restore", pushed.url("a"))
    proxy.fault = lambda _: "reset"
    gate.opened.set()
    with ThreadPoolExecutor() as pool:
        checked = pool.submit(guest_of(far).command, "check", 300)
        time.sleep(120)
        assert not checked.done() and there.status()["restore"]["waiting"]
        proxy.fault = lambda _: None
        assert checked.result() == pushed.accesses["a"]
    await_end(there)
    assert "cannot read s3://" in (far.directory / "cache/fetch.log").read_text()


@pytest.mark.slow
def test_memory_is_exact_through_a_bad_network_and_a_damaged_cache(far, pushed, proxy, there):
    bad, flipping = spoil(("503", "reset", "short", "cut", "stall"), 3), spoil(("flip",), 4)
    proxy.fault = lambda r: (flipping if pushed.is_cold(r) else bad)(r)
    for _ in range(2):
        far.halite("restore", "--wait", pushed.url("b"))
        check(there, pushed, "b")
        there.virsh("destroy")
        for path in (far.directory / "cache").glob("*-*"):
            with open(path, "r+b") as file:
                for offset in range(0, path.stat().st_size - 8, 999_999):
                    os.pwrite(file.fileno(), b"spoiled!", offset)


@pytest.mark.slow
def test_memory_that_does_not_fit_in_the_cache_comes_all_the_same(far, pushed, proxy, there):
    far.env["HALITE_CACHE_SIZE"] = "4M"
    done = far.run("halite", "restore", "--wait", pushed.url("a"))
    assert "does not fit in the cache" in done.stderr
    check(there, pushed, "a")
    assert not list((far.directory / "cache").glob("*-*"))

    # Its next checkpoint has nothing to borrow from, and stands by itself.
    far.halite("verify", take(there, "later"))
    assert [entry["is_new"] for entry in pull(far, pushed.url("a"))] == [True]
    far.halite("verify", f"{pushed.name}@a")


@pytest.mark.slow
def test_a_restore_that_cannot_be_lazy_fetches_everything(
    virt, far, pushed, connect, proxy, new_domain, best_accel
):
    domain = new_domain().define(best_accel, Workload(fill_mib=4, idle=True), memory_mib=32)
    virt.define(with_properties(domain.enable().definition(), "restore=eager"))
    accesses = domain.start().guest.touch(10)
    connect(virt, pushed.bucket)
    virt.halite("push", take(domain, "a"), url := f"s3://{pushed.bucket.name}/eager")
    assert "fetched first" in far.run("halite", "restore", url).stderr
    assert guest_of(far).check() == accesses
    for number, words in enumerate(
        (["clone", "--paused", url, "one"], ["restore", "--as=two", url])
    ):
        empty = f"HALITE_CATALOGUE={far.directory}/empty-{number}"
        assert "fetched first" in far.run("env", empty, "halite", *words).stderr


def test_the_worker_trusts_a_ca_bundle_that_only_root_may_read(far, pushed, connect):
    if isinstance(pushed.bucket.server, s3.MinIO):
        pytest.skip("needs a server that has one bucket over both HTTP and HTTPS")
    bucket = copy.copy(pushed.bucket)
    bucket.tls, bucket.port = True, bucket.server.tls_port
    connect(far, bucket)
    far.run("install", "-m", "600", far.env["AWS_CA_BUNDLE"], "private.pem")
    # Without a cache, only the worker's own requests bring the memory.
    far.env |= {"AWS_CA_BUNDLE": "private.pem", "HALITE_CACHE_SIZE": "4M"}
    assert "fetched first" not in far.run("halite", "restore", pushed.url("a")).stderr
    check(Domain(far, pushed.name), pushed, "a")


def test_inspect_reads_only_the_index(far, pushed, proxy):
    report = json.loads(far.halite("inspect", "--json", pushed.url("b")))
    assert report["checkpoint"]["parent"] == "a" and report["borrowed_bytes"] > 10 * MIB
    assert sum(request.received_bytes for request in proxy.requests) < 2 * MIB


def guest_of_clone(clone):
    serial = ElementTree.fromstring(clone.virsh("dumpxml")).find("devices/serial/source")
    return Control(Path(serial.get("path")))


def start_clones(far, url, *names):
    """They run, share their memory, and lack some of it."""
    options = ["--json", "--allow-duplicate-identity", *["--key-file=key"] * ("/sealed/" in url)]
    made = json.loads(far.halite("clone", *options, url, *names))["clones"]
    assert [clone["shared"] for clone in made] == [True] * len(names)
    clones = [Domain(far, name) for name in names]
    assert {clone.status()["restore"]["status"] for clone in clones} == {"active"}
    return clones


def await_wait(clone):
    host.wait_for(lambda: clone.status()["restore"].get("waiting"), "a wait", interval=0.2)


def engines(clones):
    return [clone.status()["restore"]["engine"] for clone in clones]


def test_clones_share_memory_that_has_yet_to_arrive(far, pushed, proxy):
    gate = proxy.fault = Gate(pushed.is_cold, "reset")
    clones = start_clones(far, pushed.url("b"), "one", "two")
    assert [guest_of_clone(clone).ping() for clone in clones] == [pushed.accesses["b"]] * 2
    gate.wait()
    assert len(far.processes("halite-template")) == len(far.processes("halite-fetch")) == 1
    far.kill("halite-fetch")
    gate.opened.set()
    for clone in clones:
        assert (guest_of_clone(clone).check(), read_disk(clone)) == (pushed.accesses["b"], ord("b"))
    await_end(clones[0])
    assert engines(clones) == ["daemon"] * 2 and "template filled" in far.log("halited")


@pytest.mark.slow
def test_clones_wait_out_an_outage_and_the_end_of_any_fetcher(far, pushed, proxy):
    (far.directory / "key").write_bytes(KEY)
    leases, url = pushed.leases(), pushed.url("b", "sealed")
    gate = proxy.fault = Gate(lambda r: 6 * MIB <= r.offset < 10 * MIB, "reset")
    (first,) = start_clones(far, url, "first")
    clones = start_clones(far, url, "one", "two")
    (template,) = far.processes("halite-template")
    seen = far.inside(f"/proc/{template}/environ").read_bytes()
    sockets = far.run("ss", "--tcp", "--all", "--processes").stdout
    assert s3.SECRET.encode() not in seen
    assert "halite-fetch" in sockets and f"pid={template}," not in sockets

    # The fetcher that was filling the template ends with its only clone.
    first.virsh("destroy")
    host.wait_for(lambda: len(jobs(far)) == 1, "the first job to end")
    proxy.fault = lambda _: "reset"
    gate.opened.set()
    with ThreadPoolExecutor() as pool:
        checked = [pool.submit(guest_of_clone(clone).check) for clone in clones]
        await_wait(clones[0])
        far.kill("halite-serve", "halite-fetch")
        assert not wait(checked, timeout=3).done
        far.halite("list")
        proxy.fault = lambda _: None
        assert [each.result() for each in checked] == [pushed.accesses["b"]] * 2
    await_end(clones[0])
    assert engines(clones) == ["daemon"] * 2 and far.processes("halite-template") == {template}
    assert pushed.leases() == leases
    clones[0].virsh("managedsave")
    clones[0].virsh("start")
    assert guest_of_clone(clones[0]).check() == pushed.accesses["b"]


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["1G", "4M"])
def test_a_later_command_fills_the_template_that_the_first_cannot(far, pushed, connect, cache):
    far.env["HALITE_CACHE_SIZE"] = cache
    connect(far, pushed.bucket).fault = lambda request: "reset" if pushed.is_cold(request) else None
    clones = start_clones(far, pushed.url("a"), "first")
    gate = connect(far, pushed.bucket).fault = Gate(pushed.is_cold)
    clones += start_clones(far, pushed.url("a"), "second")
    gate.opened.set()
    assert [guest_of_clone(clone).check() for clone in clones] == [pushed.accesses["a"]] * 2


@pytest.mark.slow
def test_clones_outlive_their_template_and_one_can_be_recovered(far, pushed, proxy):
    gate = proxy.fault = Gate(pushed.is_cold, "reset")
    one, two = start_clones(far, pushed.url("a"), "one", "two")
    with far.spawn("halite", "recover", "two", pushed.url("a")) as recover:
        host.wait_for(lambda: engines([one, two]) == ["daemon", "qemu"], "the offer", interval=0.2)
        far.kill("halite-template")
        host.wait_for(lambda: engines([one]) == ["qemu"], "QEMU to take over", interval=0.2)
        gate.opened.set()
        for clone in (one, two):
            assert guest_of_clone(clone).check() == pushed.accesses["a"]
        said = recover.communicate()[0]
    assert recover.returncode == 0, said
    assert "it died" in one.status()["restore"]["reason"]
    await_end(one)


@pytest.mark.slow
def test_only_root_supplies_a_template_and_a_clone_can_do_without_one(far, pushed, proxy):
    gate = proxy.fault = Gate(pushed.is_cold, "reset")
    (one,) = start_clones(far, pushed.url("a"), "one")
    far.kill("halite-serve", "halite-fetch")
    (name,) = set(re.findall(r"@(halite/fetchers/\S+)", far.run("cat", "/proc/net/unix").stdout))
    script = (
        "import socket; s = socket.socket(socket.AF_UNIX); s.settimeout(60);"
        f"s.connect('\\0{name}'); print(len(s.recv(16)))"
    )
    heard = [far.run("python3", "-c", script, user=user).stdout for user in (far.qemu_user, "root")]
    assert heard == ["0\n", "16\n"]

    # Another user takes the name, and the fetcher hangs up on it.
    far.kill("halite-template")
    squat = (
        "import socket, time; s = socket.socket(socket.AF_UNIX);"
        f"s.bind('\\0{name}'); s.listen(); print(flush=True); c = s.accept()[0]"
        "; print(c.recv(1), flush=True); time.sleep(300)"
    )
    with far.spawn("setpriv", "--reuid=nobody", "python3", "-c", squat) as squatter:
        squatter.stdout.readline()
        command = ("clone", "--json", "--allow-duplicate-identity", pushed.url("a"), "two")
        done = far.run("halite", *command, check=False)
        said = squatter.stdout.readline()
        far.kill("python3")
    assert said == "b''\n" and not json.loads(done.stdout)["clones"][0]["shared"]
    gate.opened.set()
    for clone in (one, Domain(far, "two")):
        assert guest_of_clone(clone).check() == pushed.accesses["a"]
    await_end(one)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 10])
def test_clones_start_from_the_bucket_and_each_object_comes_once(far, pushed, proxy, count):
    names = [f"clone{number}" for number in range(count)]
    commands = [
        far.spawn("halite", "clone", "--allow-duplicate-identity", pushed.url("b"), *half)
        for half in (names[::2], names[1::2])
    ]
    said = [command.communicate()[0] for command in commands]
    assert [command.returncode for command in commands] == [0, 0], said
    for clone in (Domain(far, name) for name in names):
        assert guest_of_clone(clone).check() == pushed.accesses["b"]
        assert read_disk(clone) == ord("b")
    await_end(clone)
    assert not [name for name in names if "order is lost" in far.log(name)]
    assert_each_byte_came_once(proxy)


@pytest.mark.slow
def test_a_worker_without_root_has_its_credentials_renewed(far, pushed, proxy, there):
    process, runs = far.directory / "credentials", far.directory / "runs"
    keys = {
        "Version": 1,
        "AccessKeyId": s3.KEY_ID,
        "SecretAccessKey": s3.SECRET,
        "Expiration": "%s",
    }
    process.write_text(
        f"#!/bin/sh\nid -u >>{runs}\nprintf '{json.dumps(keys)}' \"$(date -Is -d '4 seconds')\"\n"
    )
    process.chmod(0o700)
    (far.directory / "config").write_text(f"[default]\ncredential_process = {process}\n")
    (far.directory / "config").chmod(0o600)
    far.env = {name: value for name, value in far.env.items() if "_KEY" not in name}
    far.env["AWS_CONFIG_FILE"] = str(far.directory / "config")
    proxy.fault = lambda request: "503" if pushed.is_cold(request) else None
    far.halite("restore", pushed.url("a"))
    (worker,) = far.processes("halite-fetch")
    assert "Uid:\t65534" in far.inside(f"/proc/{worker}/status").read_text()
    count = len(runs.read_text().split())
    host.wait_for(lambda: len(runs.read_text().split()) > count + 1, "two renewals", interval=0.2)
    assert far.processes("halite-fetch") == {worker} and set(runs.read_text().split()) == {"0"}
    proxy.fault = lambda _: None
    await_end(there)
    check(there, pushed, "a")
