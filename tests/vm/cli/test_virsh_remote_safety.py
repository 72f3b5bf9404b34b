# SPDX-License-Identifier: LGPL-2.1-or-later
"""In a remote, only what is ours and unneeded goes, and what is pushed can be pulled."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from transfer_steps import Gate, catalogue_of, files_in, flat, kill, push, take, two_checkpoints

from workloads import host, s3
from workloads.domains import Domain, disk_xml
from workloads.synthetic import Workload

MIB = host.MIB
GOLDEN = host.ROOT / "tests/golden"
GOLDEN_LABEL = "golden@v1-checkpoint"


class Directory:
    """With the methods of a Bucket."""

    def __init__(self, path):
        self.path = path

    def sizes(self):
        return {
            str(file.relative_to(self.path)): file.stat().st_size for file in files_in(self.path)
        }

    def get(self, key):
        return (self.path / key).read_bytes()

    def put(self, key, data):
        (self.path / key).parent.mkdir(parents=True, exist_ok=True)
        (self.path / key).write_bytes(data)

    def remove(self, key):
        (self.path / key).unlink()


@pytest.fixture
def proxy(virt, bucket, connect):
    return connect(virt, bucket)


@pytest.fixture
def s3_url(bucket, proxy):
    return f"s3://{bucket.name}"


@pytest.fixture(params=["directory", "bucket"])
def remote(request, virt, tmp_path, bucket, s3_url):
    """Its files, and its URL."""
    return (bucket, s3_url) if request.param == "bucket" else (Directory(tmp_path), tmp_path)


@pytest.fixture
def keyed(virt):
    """The golden copies' key."""
    (virt.directory / "key").write_text(bytes(range(32)).hex())
    return "--key-file=key"


def named_by_content(data, folder="objects"):
    name = hashlib.sha256(data).hexdigest()
    return f"{folder}/{name[:2]}/{name}"


def keys_in(store, folder):
    return sorted(key for key in store.sizes() if f"{folder}/" in key)


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def decay(path):
    """It keeps its size and time."""
    times = path.stat()
    path.write_bytes(flip(path.read_bytes()))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def test_other_programs_files_are_never_removed(virt, remote, shut_off, refused):
    store, url = remote
    foreign = {
        named_by_content(b"theirs"): b"theirs",
        named_by_content(b"{}"): b"{}",
        named_by_content(b"piece", "chunks"): b"piece",
        f"objects/00/{0:064}": b"theirs",
        "checkpoints/notes.txt": b"theirs",
        "keys/id_rsa": b"theirs",
        "locks/push-notifications": b"theirs",
    }
    for key, data in (foreign | {"checkpoints/model@7.json": b"{}"}).items():
        store.put(key, data)
    before = store.sizes()
    virt.halite("prune", url)
    refused("delete", f"{url}/model@7", says="has no 'model@7'")
    assert store.sizes() == before
    store.remove("checkpoints/model@7.json")

    first, second = two_checkpoints(shut_off)
    for label in (first, second):
        virt.halite("push", label, url)
    # As an interrupted push leaves, so that the sweep looks into what nothing names.
    store.put("halite-journals/00000000-0000-4000-8000-000000000000", b"\n")
    assert "4 files" in virt.run("halite", "prune", "--keep-last=1", url).stderr
    virt.halite("delete", f"{url}/{second}")
    assert {key: store.get(key) for key in store.sizes()} == foreign


@pytest.mark.parametrize("name", ["v1-pushed", "v1-pushed-encrypted", "v1-pushed-indexed"])
def test_golden_copies_are_pruned_and_deleted(virt, tmp_path, keyed, refused, name):
    copy = shutil.copytree(GOLDEN / name, tmp_path / "copy")
    options = [keyed] if "encrypted" in name else []
    (references,) = copy.rglob("checkpoints")
    (reference,) = references.iterdir()
    reference.rename(tmp_path / "aside")
    before = files_in(copy)
    refused("prune", *options, "--keep-last=5", copy, says="lacks 1 of the 1 checkpoints")
    assert files_in(copy) == before
    (tmp_path / "aside").rename(reference)
    virt.halite("prune", *options, "--keep-last=1", copy)
    virt.halite("verify", *options, copy)
    virt.halite("delete", *options, copy / GOLDEN_LABEL)
    assert not files_in(copy)


def test_an_unfinished_copy_loses_nothing(virt, shut_off, refused, tmp_path):
    labels = [*two_checkpoints(shut_off), take(shut_off, "c")]
    whole, copy = tmp_path / "whole", tmp_path / "copy"
    for label in labels:
        virt.halite("push", label, whole)
    last = f"checkpoints/{labels[-1]}.json"
    name = json.loads((whole / last).read_text())["sha256"]
    manifest = f"objects/{name[:2]}/{name}"
    references = keys_in(Directory(whole), "checkpoints")
    for absent in (references, [last], [last, manifest], [last, manifest, "halite-index.json"]):
        shutil.copytree(whole, copy, dirs_exist_ok=True)
        for key in absent:
            (copy / key).unlink()
        if absent is references:
            (copy / "checkpoints").rmdir()
        before = files_in(copy)
        for rule in ([], ["--keep-last=1"]):
            refused("prune", *rule, copy, says="is still being copied")
        assert files_in(copy) == before

    # What is lost for good can be given up.
    virt.halite("push", labels[1], copy)
    (copy / references[0]).unlink()
    virt.halite("delete", copy / labels[0])
    virt.halite("verify", copy)
    virt.halite("delete", copy / labels[1])
    assert not keys_in(Directory(copy), "chunks")


def test_litter_is_passed_over_but_a_damaged_reference_is_not(virt, remote, shut_off, refused):
    store, url = remote
    first, second = two_checkpoints(shut_off)
    for label in (first, second):
        virt.halite("push", label, url)
    reference = store.get(key := f"checkpoints/{second}.json")
    litter = {
        f"checkpoints/._{first}.json": b"\0\5\26\7",
        f"checkpoints/.{first}.json.Xy12Ab": b'{"vers',
        f"checkpoints/~syncthing~{first}.json.tmp": b"{",
        f"checkpoints/{second}.sync-conflict-20250102-030405-ABCDEFG.json": reference,
        f"checkpoints/{second} (conflicted copy 2025-01-02).json": reference,
        f"checkpoints/@eaDir/{first}.json": b"x",
        "checkpoints_$folder$": b"x",
        **{
            f"{folder}/{name}": b"x"
            for folder in ("checkpoints", "objects", "keys", "locks")
            for name in (".DS_Store", "Thumbs.db")
        },
    }
    for name, data in litter.items():
        store.put(name, data)
    assert len(virt.halite("list", url).splitlines()) == 3
    assert virt.halite("verify", url).count(": OK") == 2
    store.put(key, b"\0\5\26\7")
    before = keys_in(store, "chunks")
    refused("delete", f"{url}/{first}", says=f"cannot tell what {second} needs")
    assert keys_in(store, "chunks") == before
    virt.halite("push", second, url)
    assert json.loads(virt.halite("prune", "--json", url))["freed_bytes"] > 4 * MIB
    virt.halite("delete", f"{url}/{second}")
    assert set(store.sizes()) == set(litter)
    assert "no checkpoints" in virt.halite("list", url)


@pytest.fixture
def twins(virt, far, shut_off):
    """One domain on two hosts, each with a checkpoint 'a' of its own."""
    disk = far.directory / "disk"
    disk.write_bytes(os.urandom(8 * MIB))
    far.define(shut_off.definition().replace(str(shut_off.disk()), str(disk)))
    domains = shut_off, Domain(far, shut_off.name)
    for domain in domains:
        take(domain, "a")
    return domains


def test_each_host_keeps_its_own_and_one_of_two_pushes_wins(
    virt, far, twins, bucket, s3_url, connect, tmp_path
):
    connect(far, bucket)
    for daemon in (virt, far):
        (daemon.directory / "own").write_text(os.urandom(32).hex())
    label = f"{twins[0].name}@a"

    def race(url, *options):
        commands = [daemon.spawn("halite", "push", *options, label, url) for daemon in (virt, far)]
        said = [command.communicate()[0] for command in commands]
        statuses = [command.returncode for command in commands]
        assert sorted(statuses) == [0, 1], said
        assert ("another key" if options else "another checkpoint") in said[statuses.index(1)]
        winner = (virt, far)[statuses.index(0)]
        winner.halite("verify", *options, url)
        assert push(winner, *options, label, url) == 0

    for number, place in enumerate([tmp_path] * 4 + [s3_url] * 2):
        race(f"{place}/{number}", *["--key-file=own"][: number % 2])

    for domain, names in zip(twins, ("bc", "de"), strict=True):
        for name in names:
            domain.libvirtd.halite("push", take(domain, name), tmp_path / "both")
    pruned = json.loads(virt.halite("prune", "--json", "--keep-last=1", tmp_path / "both"))
    assert [label[-1] for label in pruned["deleted"]] == ["b", "d"]


def test_a_name_that_is_taken_at_the_last_moment_stays_taken(
    virt, far, twins, bucket, s3_url, proxy, connect
):
    connect(far, bucket)
    label = f"{twins[0].name}@a"
    gate = proxy.fault = Gate(lambda r: r.method == "PUT" and "/checkpoints/" in r.path)
    first = virt.spawn("halite", "push", label, s3_url)
    gate.wait()
    second = far.spawn("halite", "push", label, s3_url)
    said = second.stdout.readline()
    gate.opened.set()
    assert (first.wait(), second.wait()) == (0, 1), said


@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "encrypted"])
def test_a_push_heals_what_it_builds_on(virt, shut_off, tmp_path, keyed, is_keyed):
    options = [keyed][:is_keyed]
    first, second = two_checkpoints(shut_off)
    virt.halite("push", *options, first, tmp_path)
    # With both index and reference damaged, nothing would show whose the name is.
    for label, spared in ((first, "halite-index.json"), (second, None)):
        for path in files_in(tmp_path):
            if path.name != spared:
                decay(path)
        virt.halite("push", *options, label, tmp_path)
        virt.halite("verify", *options, tmp_path / label)


@pytest.mark.parametrize("is_verified", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_damage_in_a_large_disk_is_healed_when_it_is_known_or_in_its_turn(
    virt, new_domain, bucket, s3_url, proxy, refused, is_verified
):
    domain = new_domain()
    with open(domain.directory / "disk", "wb") as file:
        for number in range(40):
            os.pwrite(file.fileno(), os.urandom(512), number * 4 * MIB)
    label = take(domain.define("tcg", devices=disk_xml(file.name, form="raw")), "a")
    virt.halite("push", label, s3_url)
    chunks = keys_in(bucket, "chunks")

    def hide_the_change(request):
        request.added["Last-Modified"] = "Wed, 01 Jan 2025 00:00:00 GMT"

    for key in chunks:
        bucket.put(key, flip(bucket.get(key)))
    proxy.fault = hide_the_change
    if is_verified:
        refused("verify", s3_url, says="is damaged")
    for _ in range(1 if is_verified else 32):
        virt.halite("push", label, s3_url)
    virt.halite("verify", s3_url)
    assert not keys_in(bucket, "halite-damaged")
    proxy.requests.clear()
    assert push(virt, label, s3_url) == 0
    assert sum(r.method == "GET" and "/chunks/" in r.path for r in proxy.requests) < 30


def test_what_a_lifecycle_rule_would_take_is_renewed(virt, shut_off, bucket, s3_url, proxy):
    def written():
        """The copied and the sent, of what was there before."""
        proxy.requests.clear()
        virt.halite("push", label, s3_url)
        puts = [r for r in proxy.requests if r.method == "PUT" and r.status == 200]
        keys = [(r.path.split("/", 2)[2], r.sent_bytes) for r in puts]
        return [{key for key, n in keys if key in data and bool(n) == sent} for sent in (0, 1)]

    def pretend(name, value):
        def fault(request):
            if request.method == "HEAD" and request.path.split("/", 2)[2] in data:
                request.added[name] = value

        proxy.fault = fault

    virt.halite("push", label := take(shut_off, "a"), s3_url)
    data = {*keys_in(bucket, "objects"), *keys_in(bucket, "chunks")}
    pretend("x-amz-storage-class", "DEEP_ARCHIVE")
    assert written() == [set(), data]
    pretend("x-amz-expiration", 'expiry-date="Fri, 01 Jan 2100 00:00:00 GMT", rule-id="old"')
    assert written() == [data, set()]

    # Under a real rule, what is of today lasts as long as what is put now.
    rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": ""}, "Expiration": {"Days": 30}}
    bucket.client.put_bucket_lifecycle_configuration(
        Bucket=bucket.name, LifecycleConfiguration={"Rules": [rule]}
    )
    pretend("Last-Modified", "Wed, 01 Jan 2025 00:00:00 GMT")
    assert written() == [data, set()]
    pretend("Last-Modified", "Fri, 01 Jan 2100 00:00:00 GMT")
    assert written()[1] == set()
    virt.halite("verify", s3_url)

    # A reference that has expired is no sign of an unfinished copy.
    index = json.loads(bucket.get("halite-index.json"))
    assert index["checkpoints"][label]["expires_s"]
    index["checkpoints"][label]["expires_s"] = 1
    bucket.put("halite-index.json", json.dumps(index).encode())
    bucket.remove(f"checkpoints/{label}.json")
    virt.halite("prune", s3_url)
    assert not bucket.sizes()


def test_a_bucket_with_object_lock_takes_pushes(virt, s3_server, connect, new_domain):
    bucket = s3.Bucket(s3_server, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    bucket.client.put_object_lock_configuration(
        Bucket=bucket.name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    proxy, url, domain = connect(virt, bucket), f"s3://{bucket.name}", new_domain(Domain)
    (domain.directory / "kernel").write_bytes(os.urandom(9 * MIB))
    domain._define("tcg", 16, f"<kernel>{domain.directory}/kernel</kernel>", "", "")
    virt.halite("push", label := take(domain, "a"), url)
    virt.halite("verify", url)
    virt.halite("delete", f"{url}/{label}")
    puts = [request for request in proxy.requests if request.method == "PUT"]
    # Amazon insists on it. These servers only check it.
    assert all("content-md5" in request.headers for request in puts)
    assert any("partNumber" in request.query for request in puts) and not bucket.sizes()


def test_only_our_own_unfinished_uploads_are_ended(virt, bucket, s3_url, proxy, new_domain):
    domain, theirs = new_domain(Domain), named_by_content(b"theirs")
    (domain.directory / "kernel").write_bytes(os.urandom(9 * MIB))
    domain._define("tcg", 16, f"<kernel>{domain.directory}/kernel</kernel>", "", "")
    bucket.client.create_multipart_upload(Bucket=bucket.name, Key=theirs)
    gate = proxy.fault = Gate(lambda request: "partNumber" in request.query, "reset")
    command = virt.spawn("halite", "push", take(domain, "a"), s3_url)
    gate.wait()
    kill(command)
    gate.opened.set()
    virt.halite("prune", s3_url)
    assert not bucket.sizes()
    # MinIO lists uploads only by their whole key.
    listing = bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix=theirs)
    assert len(listing["Uploads"]) == 1


@pytest.mark.slow
def test_no_push_builds_on_what_a_late_removal_could_take(virt, shut_off, bucket, s3_url, proxy):
    virt.halite("push", label := take(shut_off, "a"), s3_url)
    chunk = keys_in(bucket, "chunks")[0]
    gate = proxy.fault = Gate(
        lambda r: r.method == "DELETE" and r.path.endswith(chunk) and not gate.reached.is_set()
    )
    virt.halite("delete", f"{s3_url}/{label}")
    pushing = virt.spawn("halite", "push", label, s3_url)
    assert "waiting for a delete" in pushing.stdout.readline()
    gate.opened.set()
    host.wait_for(lambda: all(r.status for r in proxy.requests if chunk in r.path), "the removal")
    bucket.remove(next(key for key in bucket.sizes() if key.startswith("locks/sweep-")))
    assert pushing.wait() == 0
    virt.halite("verify", s3_url)


def test_a_full_directory_can_be_pruned(virt, shut_off):
    small = shut_off.directory / "small"
    virt.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=13M", "tmpfs", small)
    try:
        for label in two_checkpoints(shut_off):
            virt.halite("push", label, small)
        assert virt.run("cp", "/dev/zero", small / "other", check=False).returncode
        assert "Freed 4" in virt.halite("prune", "--keep-last=1", small)
    finally:
        virt.run("umount", small)


def test_a_password_starts_no_remote_but_opens_one(virt, shut_off, refused, tmp_path):
    first, second = two_checkpoints(shut_off)
    file, new = Path(virt.directory / "password"), tmp_path / "new"
    for password in (
        b"correct horse battery staple 123",
        "sixteen letters!".encode("utf-16-le"),
        "правильная лошадь батарея скрепк".encode("cp1251"),
        "mot de passe très très secret §1".encode("latin-1"),
    ):
        file.write_bytes(password)
        for place in (new, tmp_path):
            refused("push", "--key-file", file, first, place, says="holds a password")
        assert not list(tmp_path.iterdir())
    (virt.directory / "hex").write_text(password.hex())
    virt.halite("push", "--key-file=hex", first, new)
    virt.halite("push", "--key-file", file, second, new)
    assert virt.halite("verify", "--key-file", file, new).count(": OK") == 2


@pytest.fixture
def with_medium(new_domain, best_accel):
    """The label of a running guest's checkpoint, and the file of its read-only disk."""
    domain = new_domain()
    (medium := domain.directory / "seed.iso").write_bytes(os.urandom(MIB))
    devices = disk_xml(medium, "vdc", "raw", "<readonly/>")
    domain.define(best_accel, Workload(fill_mib=4, idle=True), memory_mib=32, devices=devices)
    return take(domain.enable().start(), "a"), medium, domain


def test_media_must_be_there_to_push_and_whole_to_reuse(virt, far, with_medium, refused, tmp_path):
    label, medium, domain = with_medium
    data = medium.read_bytes()
    for pushed in (label, second := take(domain, "b")):
        virt.halite("push", pushed, tmp_path)
    far.halite("pull", tmp_path / label)
    (copy,) = catalogue_of(far).glob("media/*.qcow2")
    host.run("qemu-io", "-c", "write 0 1", copy)
    far.halite("pull", tmp_path / second)
    assert flat(far, copy) == data

    # It goes when nothing is left that could need it.
    far.define(
        "<domain type='qemu'><name>other</name><memory unit='MiB'>16</memory>"
        f"<os><type>hvm</type><kernel>{copy}</kernel></os></domain>"
    )
    far.halite("delete", label, second)
    assert copy.exists()
    far.virsh("undefine", "other")
    far.halite("pull", tmp_path)
    far.halite("delete", label)
    assert copy.exists()
    far.halite("delete", second)
    assert not copy.exists()

    medium.unlink()
    refused("push", label, tmp_path / "other", says=f"without {medium}")
    virt.halite("push", "--force", label, tmp_path / "other")
