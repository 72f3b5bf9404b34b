# SPDX-License-Identifier: LGPL-2.1-or-later
"""Checkpoints in a bucket: push, pull, list, inspect, verify and delete; keys; bad networks."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from transfer_steps import (
    Gate,
    catalogue_of,
    files_in,
    flat,
    kill,
    pull,
    push,
    spoil,
    take,
    two_checkpoints,
)

from workloads import host, s3
from workloads.domains import Domain, disk_xml

MIB = host.MIB
SLOW = pytest.mark.slow
FOLDER = "a b/é+&%20<世>"


@pytest.fixture
def url(bucket):
    return f"s3://{bucket.name}/{FOLDER}"


@pytest.fixture
def proxy(virt, bucket, connect):
    return connect(virt, bucket)


def booting_from(domain, kernel):
    """A domain that has never run, whose kernel travels as one object."""
    domain._define("tcg", 16, f"<kernel>{kernel}</kernel>", "", "")
    return domain


@pytest.fixture
def large(new_domain):
    """The label of a checkpoint with an object of three parts."""
    domain = new_domain(Domain)
    (domain.directory / "kernel").write_bytes(os.urandom(20 * MIB))
    return take(booting_from(domain, domain.directory / "kernel"), "a")


@pytest.mark.parametrize("tls", [pytest.param(False, marks=SLOW), True], ids=["http", "https"])
def test_a_checkpoints_life_in_a_bucket(virt, far, s3_server, connect, new_domain, refused, tls):
    bucket = s3.Bucket(s3_server, tls)
    url = f"s3://{bucket.name}/{FOLDER}"
    connect(virt, bucket), connect(far, bucket)
    domain = new_domain(name="db é&<1>%")
    (domain.directory / "disk").write_bytes(os.urandom(8 * MIB))
    devices = disk_xml(domain.directory / "disk", form="raw")
    first, second = two_checkpoints(
        domain.define("tcg", devices=devices + disk_xml(domain.new_disk("empty"), "vdb"))
    )
    assert "no checkpoints" in virt.halite("list", url)
    assert push(virt, first, url) > 8 * MIB
    assert 3 * MIB < push(virt, second, f"{url}/") < 5 * MIB
    assert push(virt, second, url) == 0
    assert all(key.startswith(f"{FOLDER}/") for key in bucket.sizes())

    assert [line.split("  ")[0] for line in far.halite("list", url).splitlines()[1:]] == [
        first,
        second,
    ]
    about = json.loads(far.halite("inspect", "--json", f"{url}/{second}"))["checkpoint"]
    assert (about["parent"], about["disks"][0]["capacity_bytes"]) == ("a", 8 * MIB)
    assert far.halite("verify", url).count(": OK, disk vda, disk vdb\n") == 2
    refused("delete", f"{url}/{first}", f"{url}/x@y", says="has no 'x@y'")
    refused("inspect", f"{url}/x@y", says=f"its checkpoints are {first}, {second}")
    freed = json.loads(virt.halite("delete", "--json", f"{url}/{first}"))["freed_bytes"]
    assert 4 * MIB < freed < 5 * MIB

    assert [entry["name"] for entry in pull(far, url)] == ["b"]
    far.halite("restore", second)
    assert flat(far, Domain(far, domain.name).disk()) == flat(virt, domain.disk())
    refused("delete", url, says="DOMAIN@NAME")
    virt.halite("delete", f"{url}/{second}")
    assert not bucket.sizes()
    if tls:
        del virt.env["AWS_CA_BUNDLE"]
        refused("list", url, says="set AWS_CA_BUNDLE")


def test_settings_come_from_profiles_and_their_faults_are_named(virt, url, proxy, refused):
    def said(**changes):
        settings = (f"{name}={value}" for name, value in changes.items())
        done = virt.run("env", *settings, "halite", "list", url, check=False)
        assert done.returncode == 1 and s3.SECRET not in done.stderr
        return done.stderr

    assert "check AWS_SECRET_ACCESS_KEY" in said(AWS_SECRET_ACCESS_KEY=f"{s3.SECRET}x")
    assert "check AWS_ACCESS_KEY_ID" in said(AWS_ACCESS_KEY_ID="nobody")
    assert "no credentials" in said(AWS_ACCESS_KEY_ID="")
    assert "no AWS profile 'absent'" in said(AWS_PROFILE="absent")
    refused("list", "s3://absent-bucket/path", says="make the bucket first")
    refused("list", f"{url}/../other", says="no empty, '.' or '..' part")

    (virt.directory / "credentials").write_text(
        f"\ufeff; ours\r\n[fleet]\r\nAWS_Access_Key_Id={s3.KEY_ID}\r\n\r\n"
        f"aws_secret_access_key = {s3.SECRET} \r\n"
    )
    virt.env |= {"AWS_PROFILE": "fleet", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
    del virt.env["AWS_ACCESS_KEY_ID"], virt.env["AWS_SECRET_ACCESS_KEY"]
    virt.halite("list", url)
    proxy.fault = lambda _: "503"
    proxy.requests.clear()
    assert "503 SlowDown" in said(AWS_MAX_ATTEMPTS=3) and len(proxy.requests) == 3


def test_everything_is_encrypted_and_a_change_shows(
    virt, far, bucket, url, proxy, connect, shut_off, refused
):
    connect(far, bucket)
    key, other = (virt.directory / name for name in ("key", "other"))
    key.write_bytes(os.urandom(31) + b"\xff")
    (far.directory / "key").write_text(f"\ufeff{key.read_bytes().hex().upper()}\r\n\r\n")
    other.write_text(os.urandom(32).hex())
    label, keyed = take(shut_off, "a", "--description=a secret"), "--key-file=key"
    virt.halite("push", keyed, label, url)
    assert push(virt, keyed, label, url) == 0
    assert sum(r.method == "PUT" and "/checkpoints/" in r.path for r in proxy.requests) == 1
    virt.halite("push", label, plain := f"s3://{bucket.name}/plain")

    stored = {name: bucket.get(name) for name in bucket.sizes() if name.startswith(FOLDER)}
    hashes = {
        Path(name).name for name in bucket.sizes() if "/objects/" in name and name not in stored
    }
    assert hashes and not hashes & {Path(name).name for name in stored}
    for known in (flat(virt, shut_off.disk())[MIB : MIB + 16], b"<domain", b"a secret", b"sha256"):
        assert not any(known in data for data in stored.values())
    for command in (["list"], ["pull"], ["inspect"], ["verify"], ["prune"], ["push", label]):
        refused(*command, url, says="give its key")
        refused(*command, "--key-file=other", url, says="another key")
        refused(*command, keyed, plain, says="is not encrypted")
    other.write_text("a password of 32 bytes, with LF\n")
    refused("list", "--key-file=other", url, says="is not a key")

    sealed = [name for name in stored if "/keys/" not in name]
    for name, neighbour in zip(sealed, sealed[1:] + sealed[:1], strict=True):
        data = stored[name]
        for changed in (data[:-1] + bytes([data[-1] ^ 1]), stored[neighbour]):
            bucket.put(name, changed)
            refused("verify", keyed, url, says="has been changed")
        bucket.put(name, data)
    far.halite("restore", keyed, url)
    assert flat(far, Domain(far, shut_off.name).disk()) == flat(virt, shut_off.disk())
    virt.halite("delete", keyed, f"{url}/{label}")
    assert not any(name.startswith(FOLDER) for name in bucket.sizes())


@pytest.mark.parametrize(
    "options", [pytest.param((), marks=SLOW), ("--key-file=key",)], ids=["plain", "encrypted"]
)
def test_a_killed_push_resumes_within_an_object(virt, url, proxy, large, refused, options):
    (virt.directory / "key").write_text(os.urandom(32).hex())
    gate = proxy.fault = Gate(lambda request: "partNumber=3" in request.query, "reset")
    command = virt.spawn("halite", "push", *options, large, url)
    gate.wait()
    host.wait_for(
        lambda: sum("partNumber" in r.query and r.status == 200 for r in proxy.requests) == 2,
        "the other parts",
    )
    kill(command)
    gate.opened.set()
    refused("pull", *options, url, says="has no checkpoints")
    assert 3 * MIB < push(virt, *options, large, url) < 5 * MIB
    virt.halite("verify", *options, url)


def test_a_part_that_fails_stops_the_others(bucket, url, proxy, new_domain, refused):
    domain, chunks = new_domain(Domain), 100
    kernel, disk = domain.directory / "kernel", domain.directory / "disk"
    kernel.write_bytes(b"kernel")
    with open(disk, "wb") as file:
        for number in range(chunks):
            file.seek(number * 4 * MIB)
            file.write(os.urandom(4096))
    domain._define("tcg", 16, f"<kernel>{kernel}</kernel>", disk_xml(disk, form="raw"), "")
    label = take(domain, "a")
    kernel.unlink()
    kernel.symlink_to(kernel)
    proxy.latency_s = 0.1
    refused("push", label, url, says=f"cannot read {kernel}")
    assert sum("/chunks/" in key for key in bucket.sizes()) < chunks / 2


def test_a_delete_waits_for_another_hosts_push(virt, far, bucket, url, proxy, connect, shut_off):
    first, second = two_checkpoints(shut_off)
    virt.halite("push", first, url)
    connect(far, bucket)
    # By then it has found the shared chunk there, and no checkpoint of its own protects that.
    gate = proxy.fault = Gate(lambda r: r.method == "PUT" and "/checkpoints/" in r.path)
    pushing = virt.spawn("halite", "push", second, url)
    gate.wait()
    before = {name for name in bucket.sizes() if "/chunks/" in name}
    deleting = far.spawn("halite", "delete", f"{url}/{first}")
    assert any("waiting for pushes" in line for line in deleting.stdout)
    assert before < set(bucket.sizes())
    gate.opened.set()
    assert (pushing.wait(), deleting.wait()) == (0, 0)
    assert len(before - set(bucket.sizes())) == 1
    assert far.halite("verify", url).startswith(f"{url}/{second}: OK")


def test_a_push_waits_for_another_hosts_delete(virt, far, bucket, url, proxy, connect, shut_off):
    first, second = two_checkpoints(shut_off)
    virt.halite("push", first, url)
    gate = connect(far, bucket).fault = Gate(
        lambda r: r.method == "DELETE" and "/chunks/" in r.path
    )
    deleting = far.spawn("halite", "delete", f"{url}/{first}")
    gate.wait()
    pushing = virt.spawn("halite", "push", second, url)
    assert "waiting for a delete" in pushing.stdout.readline()
    gate.opened.set()
    assert (pushing.wait(), deleting.wait()) == (0, 0)
    virt.halite("verify", url)


def test_what_failed_commands_leave_is_cleared_up(virt, bucket, url, proxy, shut_off, refused):
    first, second = two_checkpoints(shut_off)
    virt.halite("push", first, url)
    before = bucket.sizes()

    def remove_its_lock(request):
        if request.method == "PUT" and "/chunks/" in request.path:
            bucket.remove(next(name for name in bucket.sizes() if "/locks/" in name))

    proxy.fault = remove_its_lock
    refused("push", second, url, says="lock in")
    gate = proxy.fault = Gate(lambda r: r.method == "DELETE" and "/chunks/" in r.path, "reset")
    command = virt.spawn("halite", "prune", url)
    gate.wait()
    kill(command)
    gate.opened.set()

    # Nothing goes while a checkpoint cannot be read, but that one can.
    bucket.put(f"{FOLDER}/checkpoints/x@y.json", b'{"version": 2}')
    refused("prune", url, says="cannot tell what x@y needs")
    refused("list", url, says="upgrade Halite")
    virt.halite("delete", f"{url}/x@y")
    assert bucket.sizes() == before


@pytest.mark.parametrize("more", [(), pytest.param(("stall",), marks=SLOW)], ids=["", "stalls"])
def test_no_wrong_byte_arrives_through_a_bad_network(
    virt, far, bucket, url, proxy, connect, shut_off, large, more
):
    faults, label = ("503", "reset", "lost", "short", "cut", *more), take(shut_off, "a")
    far_proxy = connect(far, bucket)
    proxy.fault = spoil(faults, 1)
    for pushed in (label, large):
        virt.halite("push", pushed, url)
    far_proxy.fault = lambda request: "flip" if "/chunks/" in request.path else None
    done = far.run("halite", "pull", f"{url}/{label}", check=False)
    assert done.returncode == 1 and "is damaged" in done.stderr
    far_proxy.fault = spoil(faults, 2)
    far.halite("pull", url)
    far.halite("restore", label)
    assert flat(far, Domain(far, shut_off.name).disk()) == flat(virt, shut_off.disk())
    kernel = virt.directory / large.split("@")[0] / "kernel"
    assert kernel.read_bytes() in map(Path.read_bytes, files_in(catalogue_of(far) / "media"))
    far.halite("delete", f"{url}/{label}", f"{url}/{large}")
    # A removal that got no answer leaves a lock behind.
    assert not [key for key in bucket.sizes() if not (more and "/locks/sweep-" in key)]
    assert not bucket.client.list_multipart_uploads(Bucket=bucket.name).get("Uploads")


@pytest.mark.slow
def test_more_than_a_thousand_objects_are_listed(virt, bucket, url, proxy, shut_off):
    virt.halite("push", take(shut_off, "a"), url)
    before = bucket.sizes()
    strays = [
        f"{FOLDER}/chunks/{name[:2]}/{name}" for name in (os.urandom(32).hex() for _ in range(1100))
    ]
    bucket.put(
        f"{FOLDER}/halite-journals/{uuid.uuid4()}",
        "\n".join(strays).replace(f"{FOLDER}/", "").encode(),
    )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: bucket.put(name, b"x"), strays))
    assert json.loads(virt.halite("prune", "--json", url))["freed_bytes"] == len(strays)
    assert any("continuation-token" in request.query for request in proxy.requests)
    assert bucket.sizes() == before


@pytest.mark.slow
def test_an_object_over_five_gib(virt, bucket, url, proxy, new_domain):
    domain, size = new_domain(Domain), (5 << 30) + 12345
    with open(domain.directory / "kernel", "wb") as kernel:
        for offset in (*range(0, size - 16, 7 * MIB), size - 16):
            kernel.seek(offset)
            kernel.write(os.urandom(16))
    label = take(booting_from(domain, kernel.name), "a")
    virt.run("halite", "push", label, url, timeout_s=1800)
    assert size in bucket.sizes().values()
    virt.run("halite", "verify", url, timeout_s=1800)
    virt.halite("delete", f"{url}/{label}")
