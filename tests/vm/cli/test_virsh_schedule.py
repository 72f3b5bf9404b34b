# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite schedule, and what its runs are made of: push DOMAIN, verify --share and --bwlimit."""

import base64
import json
import os
import re
import shutil
import time
from contextlib import ExitStack

import pytest
from transfer_steps import Gate, catalogue_of, files_in, guest_of, kill, push, take
from virsh_steps import damage, read_disk, write_disk

from workloads import host, network, s3
from workloads.domains import Domain, SyntheticDomain, disk_xml

MIB = host.MIB
SLOW = pytest.mark.slow
NEVER = ("--every=52w", "--trace-ms=0")


@pytest.fixture(autouse=True)
def no_schedule_is_left(virt):
    yield
    for entry in json.loads(virt.halite("schedule", "--json"))["schedules"]:
        virt.halite("schedule", "--remove", entry["uuid"])
    host.wait_for(
        lambda: not virt.processes("halite-serve") | virt.processes("halite-schedule"),
        "the service to end",
    )


@pytest.fixture
def off(shut_off):
    return shut_off.enable()


def names(virt, place, *options):
    found = json.loads(virt.halite("list", "--json", *options, place))["domains"]
    return [checkpoint["name"] for domain in found for checkpoint in domain["checkpoints"]]


def shown(domain):
    (entry,) = json.loads(domain.halite("schedule", "--json"))["schedules"]
    return entry


def run(domain, outcome="succeeded"):
    done = domain.libvirtd.run("halite", "schedule", "--run", "--json", domain.name, check=False)
    result = json.loads(done.stdout)
    assert (result["outcome"], done.returncode) == (outcome, outcome == "failed"), done.stderr
    return result


def change(domain, byte):
    host.run("qemu-io", "-c", f"write -P {byte} 0 64k", domain.disk())


def change_and_run(domain, byte, outcome="succeeded"):
    # The first disk is raw, which qemu-io will not write at its start unless it is told so.
    if domain.disk().name != "disk":
        change(domain, byte)
    return run(domain, outcome)["checkpoint"]


def use_profile(virt):
    """Moves the credentials from the variables to a credential_process."""
    virt.env = {name: value for name, value in virt.env.items() if "_KEY" not in name}
    keys = {"Version": 1, "AccessKeyId": s3.KEY_ID, "SecretAccessKey": s3.SECRET}
    (virt.directory / "keys").write_text(json.dumps(keys))
    (virt.directory / "config").write_text(
        f"[default]\ncredential_process = cat {virt.directory}/keys\n"
    )
    (virt.directory / "config").chmod(0o644)
    virt.env["AWS_CONFIG_FILE"] = "config"


@pytest.fixture(params=["plain", pytest.param("encrypted", marks=SLOW)])
def key(request, virt):
    (virt.directory / "key").write_text(os.urandom(32).hex())
    return [f"--key-file={virt.directory}/key"] * (request.param == "encrypted")


def run_thrice_and_restore(virt, far, domain, url, key):
    take(domain, "mine")
    write_disk(domain, 7)
    accesses = domain.guest.touch(100)
    rules = ("--keep-last=1", "--remote-keep-last=2", "--verify=50%")
    domain.halite("schedule", "--every=1s", "--trace-ms=0", "--push", url, *key, *rules)
    successes = set()

    def has_run_thrice():
        entry = shown(domain)
        assert not entry["error"]
        successes.add(entry["last_success"])
        return len(successes - {None}) >= 3

    host.wait_for(has_run_thrice, "three runs", interval=0.3)
    assert "next run" in domain.halite("status")
    # This waits for a run that is under way, and leaves the rules applied.
    domain.halite("schedule", "--force", *NEVER, "--push", url, *key, *rules)
    last = run(domain)["checkpoint"]
    assert names(virt, domain.name) == ["mine", last]
    older, newer = names(virt, url, *key)
    assert older.startswith("auto-") and newer == last
    stored = b"".join(path.read_bytes() for path in files_in(catalogue_of(virt) / "schedules"))
    logs = b"".join(path.read_bytes() for path in virt.inside("/run/halite-serve").glob("*/log"))
    for secret in (s3.SECRET, (virt.directory / "key").read_text()):
        assert secret.encode() not in stored + logs + domain.definition().encode()

    far.halite("restore", "--wait", *key, f"{url}/{domain.name}@{last}")
    assert (guest_of(far).check(), read_disk(Domain(far, domain.name))) == (accesses, 7)


def test_a_schedule_runs_by_itself_and_another_host_restores_it(virt, far, with_disk, key):
    domain = with_disk()
    run_thrice_and_restore(virt, far, domain, f"{domain.directory}/remote", key)


@SLOW
def test_domains_of_one_name_on_two_hosts_share_a_remote(virt, far, off):
    other, url = Domain(far, off.name), f"{off.directory}/remote"
    disk = disk_xml(SyntheticDomain(far, off.name).new_disk("disk"))
    SyntheticDomain(far, off.name).define("tcg", devices=disk).enable()
    for domain in (off, other):
        domain.halite("schedule", *NEVER, "--push", url, "--remote-keep-last=1")
    taken = [run(domain)["checkpoint"] for domain in (off, other)]
    assert sorted(names(virt, url)) == sorted(taken)
    assert len({re.sub(r"\d{4}-.*?Z", "DATE", name) for name in taken}) == 2


@SLOW
def test_the_same_with_a_bucket(virt, far, with_disk, key, bucket, connect, refused):
    connect(virt, bucket), connect(far, bucket)
    domain, url = with_disk(name="d[b]* é"), f"s3://{bucket.name}/a b"
    refused("schedule", domain.name, *NEVER, "--push", url, says="does not store AWS_ACCESS_KEY_ID")
    use_profile(virt)
    run_thrice_and_restore(virt, far, domain, url, key)


def test_nothing_is_deleted_while_pushes_fail(virt, off, refused):
    remote, away = off.directory / "remote", off.directory / "away"
    off.halite("schedule", *NEVER, "--push", remote, "--keep-last=1", "--remote-keep-last=2")
    first = change_and_run(off, 1)
    assert run(off)["checkpoint"] is None, "it is shut off, and has not changed"

    # As a mount point is while nothing is mounted there.
    remote.rename(away)
    remote.mkdir()
    unpushed = [change_and_run(off, byte, "failed") for byte in (2, 3, 4)]
    assert names(virt, off.name) == [first, *unpushed] and not files_in(remote)
    refused("status", says="mount it")
    refused("status", off.name, says=f"the schedule of '{off.name}' has failed")

    remote.rmdir()
    away.rename(remote)
    sent = run(off)["push"]["checkpoints"]
    assert [each["name"] for each in sent] == names(virt, remote) == unpushed[1:]
    assert names(virt, off.name) == unpushed[2:] and "succeeded" in off.halite("status")
    record = json.loads((catalogue_of(virt) / off.virsh("domuuid") / "last-push.json").read_text())
    assert (record["url"], record["name"]) == (str(remote), unpushed[2])


@SLOW
def test_rules_cover_only_this_hosts_scheduled_checkpoints(virt, off):
    remote = off.directory / "remote"
    push(virt, take(off, "mine"), remote)
    other = ("env", f"HALITE_CATALOGUE={off.directory}/other", "halite")
    push(virt, take(off, "auto-theirs"), off.directory / "between")
    virt.halite("delete", f"{off.name}@auto-theirs")
    virt.run(*other, "pull", off.directory / "between")
    virt.run(*other, "push", off.name, remote)
    take(off, "unpushed")

    off.halite("schedule", *NEVER, "--push", remote, "--keep-last=3", "--remote-keep-last=1")
    taken = [change_and_run(off, byte) for byte in (1, 2, 3)]
    assert names(virt, remote) == ["mine", "auto-theirs", taken[2]]
    assert names(virt, off.name) == ["mine", "unpushed", *taken]
    assert not run(off)["push"]["checkpoints"], "what has expired there is not sent again"


@SLOW
def test_a_clock_that_was_ahead_stops_deletions_but_not_pushes(virt, off, refused):
    remote, uuid = off.directory / "remote", off.virsh("domuuid")
    path = catalogue_of(virt) / uuid / "catalogue.json"
    take(off, "auto-ahead")
    record = json.loads(path.read_text())
    record["checkpoints"][0]["created_us"] += 365 * 86400 * 10**6
    path.write_text(json.dumps(record))
    push(virt, off.name, remote)
    off.halite("schedule", *NEVER, "--push", remote, "--keep-last=1", "--remote-keep-last=1")
    second = change_and_run(off, 1, "failed")
    assert names(virt, remote) == names(virt, off.name) == ["auto-ahead", second]

    # Now only the remote has such checkpoints.
    virt.halite("delete", f"{off.name}@auto-ahead", f"{off.name}@{second}")
    time.sleep(1)  # Names have whole seconds.
    third = run(off, "failed")["checkpoint"]
    assert set(names(virt, remote)) == {"auto-ahead", second, third}
    refused("status", says="dated after its newest")


@SLOW
def test_a_disk_that_is_no_longer_skipped_is_backed_up(virt, off):
    off.halite("schedule", *NEVER, "--skip-disk=vda")
    assert run(off)["checkpoint"] and not run(off)["checkpoint"]
    off.halite("schedule", "--force", *NEVER)
    assert run(off)["checkpoint"]


@SLOW
def test_a_damaged_remote_fails_runs_and_spares_what_is_here(virt, off):
    remote = off.directory / "remote"
    off.halite("schedule", *NEVER, "--push", remote, "--keep-last=1", "--verify=100")
    change_and_run(off, 1)
    damage(files_in(remote / "chunks")[0])
    result = run(off, "failed")
    assert "damaged" in result["message"] and "prune" not in result
    virt.halite("push", "--force", off.name, remote)
    run(off)


@SLOW
def test_a_saved_guest_is_left_alone_until_it_runs(virt, with_disk):
    domain = with_disk()
    domain.halite("schedule", *NEVER)
    write_disk(domain, 1)
    domain.virsh("managedsave")
    assert run(domain, "postponed")["checkpoint"] is None
    assert "postponed" in domain.halite("status")
    assert shown(domain)["next_run"] < time.strftime("%FT%T", time.gmtime(time.time() + 600))
    domain.virsh("start")
    assert names(virt, domain.name) == [] and run(domain)["checkpoint"]
    domain.guest.check()


@SLOW
def test_a_parked_guest_is_woken_for_its_checkpoint(virt, with_disk, new_domain):
    if problem := network.missing():
        pytest.skip(f"needs {problem}")
    network.start(virt, stp=False)
    domain = with_disk(devices=lambda _: network.interface_xml())
    domain.halite("schedule", *NEVER)
    write_disk(domain, 1)
    accesses = domain.guest.touch(100)
    domain.halite("park", "--address=192.168.122.77")
    name = run(domain)["checkpoint"]
    assert name and "parked since" in domain.halite("status")
    assert run(domain)["checkpoint"] is None, "its disks have not changed"

    copy = new_domain(Domain)
    virt.halite("restore", "--as", copy.name, f"{domain.name}@{name}")
    assert read_disk(copy) == 1 and "192.168.122.77" not in copy.virsh("dumpxml")
    domain.halite("wake")
    assert domain.guest.check() == accesses


@SLOW
def test_runs_take_turns_and_a_killed_or_missed_one_shows(virt, off, bucket, connect, refused):
    proxy = connect(virt, bucket)
    use_profile(virt)
    off.halite("schedule", *NEVER, "--push", f"s3://{bucket.name}")
    proxy.fault = gate = Gate(lambda request: "/chunks/" in request.path)
    first = virt.spawn("halite", "schedule", "--run", off.name)
    gate.wait()
    with virt.spawn("halite", "schedule", "--run", off.name) as second:
        assert "waiting for the run" in second.stdout.readline()
        kill(second)
    assert shown(off)["last_run"]["outcome"] == "running"
    kill(first)
    gate.opened.set()
    refused("status", says="it was killed")

    # As if the service had been down when the next was due.
    virt.kill("halite-serve")
    path = catalogue_of(virt) / "schedules" / f"{off.virsh('domuuid')}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"every_s": 1}))
    host.wait_for(lambda: shown(off)["last_success"], "a run", interval=0.3)
    assert len(names(virt, f"s3://{bucket.name}")) == 1


@SLOW
def test_a_proxys_password_comes_from_the_run_and_is_not_stored(virt, off, bucket, connect):
    proxy = connect(virt, bucket)
    use_profile(virt)
    address = f"127.0.0.1:{proxy.port}"
    given = ("env", f"http_proxy=http://me:p%40ss@{address}", "halite", "schedule", off.name)
    assert "does not store" in virt.run(*given, *NEVER, "--push", f"s3://{bucket.name}").stderr
    (path,) = (catalogue_of(virt) / "schedules").glob("*.json")
    assert f"http_proxy=http://{address}" in json.loads(path.read_text())["variables"]
    assert "p%40ss" not in path.read_text()

    def passwords(*command):
        proxy.requests.clear()
        virt.run(*command, "--run", check=False)
        return {request.headers.get("proxy-authorization") for request in proxy.requests}

    assert passwords(*given) == {f"Basic {base64.b64encode(b'me:p@ss').decode()}"}
    assert passwords("env", f"http_proxy=http://you:x@localhost:{proxy.port}", *given[2:]) == {None}


@SLOW
def test_a_run_that_hangs_shows_in_status(virt, off, bucket, connect, refused):
    proxy = connect(virt, bucket)
    use_profile(virt)
    off.halite("schedule", *NEVER, "--push", f"s3://{bucket.name}")
    proxy.fault = gate = Gate(lambda request: "/chunks/" in request.path)
    with virt.spawn("halite", "schedule", "--run", off.name) as command, ExitStack() as undo:
        undo.callback(gate.opened.set)
        undo.callback(kill, command)
        gate.wait()
        off.halite("status")
        for suffix in ("json", "run"):
            path = catalogue_of(virt) / "schedules" / f"{off.virsh('domuuid')}.{suffix}"
            record = json.loads(path.read_text())
            path.write_text(json.dumps(record | {"set_us": record["set_us"] - 800 * 86400 * 10**6}))
        refused("status", says="it may hang")


@SLOW
def test_a_run_makes_room_on_a_full_disk(far):
    root = catalogue_of(far)
    far.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=8M,mode=755", "tmpfs", root)
    domain = SyntheticDomain(far)
    domain.define("tcg", devices=disk_xml(domain.new_disk("disk.qcow2"))).enable()
    for byte in (1, 2, 3):
        take(domain, f"auto-{byte}")
        change(domain, byte)
    domain.halite("schedule", *NEVER, "--keep-last=1")
    assert "No space" in far.run("cp", "/dev/zero", root / "filler", check=False).stderr
    assert "No space" in run(domain, "failed")["message"]
    assert names(far, domain.name) == ["auto-3"]
    run(domain)


@SLOW
def test_under_systemd_each_run_is_a_unit(virt, off):
    systemctl, calls = virt.bin / "systemctl", off.directory / "calls"
    systemctl.write_text(
        '#!/bin/sh\nuuid=${2#*@}; halite schedule --run "${uuid%.service}"\n'
        f'echo "$@" >{calls}\n'
    )
    systemctl.chmod(0o755)
    off.halite("schedule", "--every=2s")
    virt.kill("halite-serve")
    with virt.spawn("env", "HALITE_SCHEDULE_UNIT=unit", "halite", "serve") as service:
        said = host.wait_for(lambda: calls.exists() and calls.read_text(), "a run")
        off.halite("schedule", "--remove")
        service.communicate()
    systemctl.unlink()
    assert said == f"start unit@{off.virsh('domuuid')}.service\n"
    assert len(names(virt, off.name)) == 1


def test_the_timers_run_needs_no_schedule(virt, off):
    take(off, "mine")
    for byte in (1, 2):
        change(off, byte)
        off.halite("schedule", "--run", "--keep-last=1")
    mine, periodic = names(virt, off.name)
    assert mine == "mine" and periodic.startswith("auto-2")
    assert json.loads(virt.halite("status", "--json")) == {"domains": []}


def test_what_could_not_work_is_refused_when_it_is_set(virt, shut_off, refused):
    name, remote = shut_off.name, shut_off.directory / "remote"
    for words in ("--every=5", "--at=25:00", "--keep-last=1", "--at=1:00 --verify=5", "--force"):
        refused("schedule", name, *words.split(), says="--help", status=2)
    refused("schedule", name, says="has no schedule")
    refused("schedule", name, *NEVER, says="halite enable")
    shut_off.enable()
    refused("schedule", name, *NEVER, "--disks-only", says="--no-quiesce")
    refused("schedule", name, *NEVER, "--skip-disk=vdz", says="no disk 'vdz'")
    refused("schedule", name, *NEVER, "--push", remote / "a/b", says="mount its parent")
    refused("schedule", name, *NEVER, "--push", remote, "--key-file=/dev/null", says="not a file")

    said = shut_off.halite(
        "schedule", "--at", " 2:30 PM", "--push", remote.relative_to(virt.directory)
    )
    assert f"every 1d at 14:30, pushed to {remote}\n" in said and "14:30:00" in said
    assert "here: 24 hourly, 7 daily, 4 weekly" in said and "there: all" in said
    refused("schedule", name, *NEVER, says="--force")
    uuid = shut_off.virsh("domuuid")
    shut_off.virsh("undefine")
    refused("schedule", "--run", uuid, says="--remove")
    assert "Removed" in shut_off.halite("schedule", "--remove")
    assert not files_in(catalogue_of(virt) / "schedules")


def test_a_domain_is_pushed_whole_past_a_damaged_checkpoint(virt, off, refused):
    remote = off.directory / "remote"
    refused("push", off.name, remote, says="no checkpoints to push")
    push(virt, take(off, "a"), remote)
    for name in "bc":
        change(off, ord(name))
        take(off, name)
    directory = catalogue_of(virt) / off.virsh("domuuid")
    second = json.loads((directory / "catalogue.json").read_text())["checkpoints"][1]
    lost = directory / "files" / second["id"] / "domain.xml"
    text = lost.read_text()
    lost.unlink()
    refused("push", off.name, remote, says=f"cannot push {off.name}@b")
    assert names(virt, remote) == ["a", "c"]
    lost.write_text(text)
    sent = json.loads(virt.halite("push", "--json", off.name, remote))["checkpoints"]
    assert [each["name"] for each in sent] == ["b"] and push(virt, off.name, remote) == 0


def test_shares_cover_a_remote_between_them(virt, new_domain, key, refused):
    domain = new_domain()
    with open(domain.directory / "disk", "wb") as disk:
        for _ in range(24):
            disk.write(os.urandom(512))
            disk.truncate(disk.seek(4 * MIB - 512, os.SEEK_CUR))
    domain.define("tcg", devices=disk_xml(domain.directory / "disk", form="raw"))
    remote = domain.directory / "remote"
    push(virt, *key, take(domain, "a"), remote)
    chunks = [path for path in files_in(remote) if "chunks" in path.parts]
    for path in chunks:
        path.write_bytes(b"spoilt")

    found = []
    for _ in range(3):
        virt.run("halite", "verify", *key, "--share=34", remote, check=False)
        found.append(sum("halite-damaged" in path.parts for path in files_in(remote)))
    assert found[0] < found[2] == len(chunks) == 24
    refused("verify", *key, "--share=1", remote, says="damaged")
    push(virt, *key, f"{domain.name}@a", remote)
    assert "a share of 1%" in virt.halite("verify", *key, "--share=1", remote)
    refused("verify", "--share=1", f"{domain.name}@a", says="only for a directory", status=2)


def assert_limited(virt, domain, url, mib_per_s):
    """Its disk has 8 MiB that do not compress."""
    for command in (("push", take(domain, "a"), url), ("verify", url)):
        began = time.monotonic()
        virt.halite(*command, f"--bwlimit={mib_per_s}M")
        print(f"{command[0]} took {time.monotonic() - began:.2f} s")
        assert time.monotonic() - began > 8 / mib_per_s - 0.15


def test_bandwidth_to_a_directory_is_limited(virt, shut_off, refused):
    assert_limited(virt, shut_off, shut_off.directory / "remote", 8)
    refused("push", "a@b", "c", "--bwlimit=100", says="at least 64 KiB", status=2)


@SLOW
def test_bandwidth_to_a_bucket_is_limited(virt, shut_off, bucket, connect):
    connect(virt, bucket)
    assert_limited(virt, shut_off, f"s3://{bucket.name}", 2)


@SLOW
def test_credentials_that_are_refused_are_replaced(virt, shut_off, bucket, connect):
    proxy = connect(virt, bucket)
    use_profile(virt)
    keys, good = virt.directory / "keys", (virt.directory / "keys").read_text()
    keys.write_text(good.replace(s3.SECRET, "revoked"))

    def rotate(_):
        if keys.read_text() != good:
            keys.write_text(good)
            time.sleep(1.1)

    proxy.fault = rotate
    push(virt, take(shut_off, "a"), f"s3://{bucket.name}")
    assert proxy.requests[0].status == 403


@SLOW
def test_the_manual_leads_from_nothing_to_a_restore_drill(virt, far, with_disk, bucket, connect):
    page = (host.ROOT / "docs/backup.md").read_text()
    enable, profile, key, schedule, drill, tidy = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    domain = with_disk(name="db")
    write_disk(domain, 5)
    words = {
        "YOUR-KEY-ID": s3.KEY_ID,
        "YOUR-SECRET": s3.SECRET,
        "s3://fleet": f"s3://{bucket.name}",
        "virsh shutdown": "virsh destroy",  # This guest has no power button.
    }

    def follow(machine, script):
        for old, new in words.items():
            script = script.replace(old, new)
        said = machine.run("bash", "-ec", f"exec 2>&1\n{script}").stdout
        print(said)
        return said

    for machine in (virt, far):
        words["https://s3.example.org"] = f"http://127.0.0.1:{connect(machine, bucket).port}"
        machine.env = {name: value for name, value in machine.env.items() if "AWS_" not in name}
        assert "There are no checkpoints" in follow(machine, profile)
    follow(virt, enable)
    domain.wait_ready()
    words["auto-DATE"] = re.search(r"Pushed db@(\S+)", follow(virt, key + schedule))[1]
    shutil.copy(virt.directory / "fleet.key", far.directory)
    for machine in (far, virt):
        follow(machine, drill)
        assert read_disk(Domain(machine, "db-drill")) == 5
        follow(machine, tidy)
    follow(far, "halite delete db@auto-DATE")
    follow(virt, "halite status db; rm -r ~/.aws")
    domain.guest.check()
