# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite park and halite wake with the bare-metal guest, which has a NIC but sends nothing."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from workloads import host, network, parking
from workloads.parking import save_file
from workloads.synthetic import Workload

ADDRESS, ADDRESS6 = "192.168.122.77", "fd00:122::77"
DISCARD_PORT = 9
EVERY_PROTOCOL = socket.htons(3)


@pytest.fixture
def new_guest(virt, new_domain, best_accel):
    if problem := network.missing():
        pytest.skip(f"needs {problem}")
    network.start(virt, stp=False)

    def make(interface=None, **options):
        devices = interface or network.interface_xml()
        return new_domain().define(best_accel, devices=devices, **options).enable().start()

    yield make
    print(parking.service_log(virt))


@pytest.fixture
def parked(virt, new_guest):
    guest = new_guest()
    guest.halite("park", f"--address={ADDRESS}", f"--address={ADDRESS6}", "--port=7,9-10")
    assert guest.state() == "shut off"
    parking.forget_neighbours(virt)
    return guest


def send(virt, text, address=ADDRESS, port=DISCARD_PORT):
    with parking.connect(virt, address, port, socket.SOCK_DGRAM) as client:
        client.send(text)


def await_status(guest, key):
    return host.wait_for(lambda: parking.status(guest).get(key), f"{key} in status", interval=0.1)


def await_gone(virt):
    host.wait_for(lambda: not parking.stand_in_ports(virt), "the stand-in to go", interval=0.1)


def test_only_traffic_wakes_and_only_a_whole_image(virt, parked, refused):
    # Neighbour discovery is answered, and a port that is not listed wakes nothing.
    for address in (ADDRESS, ADDRESS6):
        send(virt, b"unwanted", address, port=8)
        host.wait_for(
            lambda a=address: parking.mac_of(parked) in virt.run("ip", "neigh", "show", a).stdout,
            f"an answer for {address}",
        )
    (reader,) = virt.processes("halite-park")
    state = virt.inside(f"/proc/{reader}/status").read_text()
    assert "Uid:\t65534\t65534" in state and "Seccomp:\t2" in state
    metrics = virt.halite("status", "--prometheus").splitlines()
    assert 'halite_domains{state="parked"} 1' in metrics
    assert f'halite_wake_seconds_count{{domain="{parked.name}"}} 0' in metrics

    whole = save_file(parked).read_bytes()
    middle = len(whole) // 2
    # libvirt would boot the domain afresh for the first, and lose the guest for the second.
    for damaged in (
        b"LibvirtQemudPart" + whole[16:],
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
    ):
        save_file(parked).write_bytes(damaged)
        refused("wake", parked.name, says="it stays parked")
        refused("status", says="cannot wake it")
        assert parked.state() == "shut off"
        assert save_file(parked).read_bytes() == damaged
    save_file(parked).write_bytes(whole)

    with parking.new_socket(virt, socket.AF_PACKET, socket.SOCK_RAW, EVERY_PROTOCOL) as wire:
        send(virt, b"first", ADDRESS6)
        send(virt, b"second", ADDRESS6)
        delivered = []
        while b"second" not in delivered:
            frame, (device, *_) = wire.recvfrom(2000)
            if device.startswith("vnet"):
                delivered += [text for text in (b"unwanted", b"first", b"second") if text in frame]
    assert delivered == [b"first", b"second"]
    assert await_status(parked, "last_wake")["cause"] == f"UDP from {network.GATEWAY6} to port 9"
    parked.guest.check()
    assert parked.status()["restore"]["mode"] == "lazy"
    await_gone(virt)
    host.wait_for(lambda: not virt.processes("halite-serve"), "the service to end")
    assert not list(save_file(parked).parent.iterdir())


def test_refusals_and_the_policy(virt, new_guest, refused):
    guest = new_guest("<interface type='user'><model type='virtio'/></interface>")
    refused("park", guest.name, says="is of the type 'user'")
    for option in ("--after=10", "--port=0", "--port=9-8", "--address=10.0.0.1/24"):
        refused("park", option, guest.name, says=option.split("=")[0] + " takes", status=2)
    assert guest.state() == "running"
    guest.virsh("destroy")
    refused("wake", guest.name, says="not parked")
    assert guest.state() == "shut off"

    guest.virsh("detach-interface", "user", "--config")
    guest.virsh("attach-interface", "network", network.NAME, "--config")
    guest.halite("park", "--after", " 90 Min", "--port", "443, 22")
    assert 'after="1h30m" ports="443,22"' in guest.definition()
    guest.halite("park", "--after=Never", "--port=any")
    assert "urn:halite:park" not in guest.definition()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["start", "managedsave-remove", "undefine --managed-save"])
def test_the_stand_in_gives_way_to_virsh(virt, parked, command):
    parked.virsh(*command.split())
    await_gone(virt)
    host.wait_for(lambda: not virt.processes("halite-serve"), "the service to end")
    assert (parked.name in virt.virsh("list", "--name")) == (command == "start")


@pytest.mark.slow
def test_wakes_after_everything_has_been_restarted(virt, parked):
    def ports():
        return virt.run("ip", "-o", "link", "show", "master", network.BRIDGE).stdout.split(":")[:2]

    # The port outlasts either process.
    before = ports()
    virt.kill("halite-park")
    host.wait_for(lambda: virt.processes("halite-park"), "a new reader")
    old = virt.processes("halite-park")
    virt.kill("halite-serve")
    virt.halite("status")
    host.wait_for(lambda: not old & virt.processes("halite-park"), "the old reader to end")
    assert ports() == before

    virt.kill("halite-serve", "halite-park")
    virt.virsh("net-destroy", network.NAME)
    virt.run("halite", "status", check=False)
    assert "is missing" in await_status(parked, "error")
    virt.virsh("net-start", network.NAME)
    host.wait_for(lambda: "error" not in parking.status(parked), "a new port", interval=0.1)

    virt.stop("libvirtd")
    send(virt, b"while libvirtd is away")
    host.wait_for(lambda: "cannot connect" in parking.service_log(virt), "an attempt")
    virt.start_libvirtd()
    assert await_status(parked, "last_wake")["cause"].endswith("to port 9")
    parked.guest.check()


@contextlib.contextmanager
def free_memory(virt, mib):
    meminfo = virt.directory / "meminfo"
    meminfo.write_text(
        f"MemAvailable: {mib * 1024} kB\n" + virt.inside("/proc/meminfo").read_text()
    )
    virt.run("mount", "--bind", meminfo, "/proc/meminfo")
    try:
        yield
    finally:
        virt.run("umount", "--lazy", "/proc/meminfo")


@pytest.mark.slow
def test_wakings_wait_for_memory(virt, parked, new_guest):
    other = new_guest()
    other.halite("park", "--address=192.168.122.78")
    with free_memory(virt, 100):
        for guest, address in ((parked, ADDRESS), (other, "192.168.122.78")):
            send(virt, b"wanted", address)
            assert "of memory free" in await_status(guest, "waiting")
        assert (parked.state(), other.state()) == ("shut off", "shut off")
    for guest in (parked, other):
        await_status(guest, "last_wake")
        guest.guest.check()


@pytest.mark.slow
def test_a_waking_waits_for_room_in_its_cgroup(virt, parked):
    """The namespace has no cgroups mounted, so the limit is in files of the test's own."""
    record = virt.directory / f"catalogue/parking/{parked.virsh('domuuid')}.json"
    is_v1 = ":memory:" in json.loads(record.read_text())["cgroups"]
    limit = "memory/memory.limit_in_bytes" if is_v1 else "memory.max"
    virt.run("mount", "-t", "tmpfs", "tmpfs", "/sys/fs/cgroup")
    try:
        virt.inside("/sys/fs/cgroup/memory").mkdir()
        virt.inside(f"/sys/fs/cgroup/{limit}").write_text(str(100 * host.MIB))
        send(virt, b"wanted")
        assert "of memory free" in await_status(parked, "waiting")
    finally:
        virt.run("umount", "--lazy", "/sys/fs/cgroup")
    await_status(parked, "last_wake")


@pytest.mark.slow
def test_a_clone_needs_room_for_its_template_unless_another_has_that(virt, new_guest, new_domain):
    template = new_guest(workload=Workload(fill_mib=96, idle=True))
    first, second = new_domain(name="first"), new_domain(name="second")
    template.halite("checkpoint", "--name=warm", "--trace-ms=0")
    virt.halite("clone", "--paused", f"{template.name}@warm", first.name, second.name)
    for clone in (first, second):
        clone.virsh("managedsave")
    # Enough for the host's reserve, a QEMU and half of the template.
    with free_memory(virt, 128 + 64 + 48), virt.spawn("halite", "wake", first.name) as waking:
        host.wait_for(lambda: "first: waiting" in parking.service_log(virt), "it to queue")
        second.virsh("start")
        assert waking.wait() == 0


@pytest.mark.slow
def test_a_reader_that_hangs_is_replaced(virt, parked):
    (reader,) = virt.processes("halite-park")
    virt.run("sh", "-c", f"kill -STOP {reader}")
    parked.halite("park")
    assert reader not in virt.processes("halite-park")
    send(virt, b"wanted")
    assert await_status(parked, "last_wake")["cause"].endswith("to port 9")


@pytest.mark.slow
def test_a_guest_whose_save_fails_runs_on(virt, new_guest, refused):
    guest = new_guest()
    virt.run("mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", "/var/lib/libvirt/qemu/save")
    try:
        refused("park", guest.name, says="cannot save the domain")
    finally:
        virt.run("umount", "--lazy", "/var/lib/libvirt/qemu/save")
    assert guest.state() == "running"
    guest.guest.check()
    await_gone(virt)


@pytest.mark.slow
def test_the_port_is_like_the_guests_own(virt, new_guest):
    definition = virt.directory / "other.xml"
    definition.write_text(
        "<network><name>other</name><bridge name='other0' stp='off'/><mtu size='9000'/>"
        "<port isolated='yes'/><ip address='192.168.123.1' prefix='24'/></network>"
    )
    virt.virsh("net-create", definition)
    guest = new_guest("<interface type='network'><source network='other'/></interface>")
    guest.halite("park", "--address=192.168.123.5")
    said = virt.run("ip", "--json", "--details", "link", "show", "master", "other0").stdout
    (port,) = json.loads(said)
    assert (port["mtu"], port["linkinfo"]["info_slave_data"]["isolated"]) == (9000, True)
    send(virt, bytes(8000), "192.168.123.5")
    await_status(guest, "last_wake")


@pytest.mark.slow
def test_a_clone_inherits_the_policy_but_not_the_address(virt, new_guest, new_domain):
    template, twin = new_guest(), new_domain(name="twin")
    template.halite("park", "--after=1h", "--port=22", f"--address={ADDRESS}")
    template.halite("checkpoint", "--name=warm", "--trace-ms=0")
    virt.halite("clone", "--paused", f"{template.name}@warm", twin.name)
    assert 'after="1h" ports="22"/>' in twin.definition()
    assert (virt.directory / f"catalogue/parking/{twin.virsh('domuuid')}.watch").exists()
    for guest in (template, twin):
        guest.halite("park", "--after=never")


@pytest.mark.slow
def test_a_boot_over_a_damaged_image_is_not_silent(virt, parked):
    damaged = b"LibvirtQemudPart" + save_file(parked).read_bytes()[16:]
    save_file(parked).write_bytes(damaged)
    parked.start()
    assert "booted it afresh" in await_status(parked, "lost")
    parked.halite("park")
    parked.halite("wake")
    (image,) = save_file(parked).parent.glob("*.lost-*")
    assert image.read_bytes() == damaged and "lost" in parking.status(parked)
    image.unlink()
    assert "lost" not in parking.status(parked)


def rot_one_block(guest):
    """Returns a good copy."""
    copy = guest.directory / "copy"
    copy.write_bytes(save_file(guest).read_bytes())
    parking.rot(save_file(guest), [copy.stat().st_size // 2])
    return copy


@pytest.mark.slow
def test_a_guest_outlasts_damage_that_shows_only_in_mid_restore(virt, parked, refused):
    copy = rot_one_block(parked)
    send(virt, b"wanted")
    assert "halite recover" in await_status(parked, "error")
    assert "checksum" in parking.service_log(virt).rpartition(f"{parked.name}: error:")[2]
    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(parked.guest.check)
        host.wait_for(lambda: parked.status()["restore"].get("waiting"), "the guest to wait")
        refused("status", says="checksum")
        refused("park", parked.name, says="part of its memory cannot be read")
        parked.halite("recover", copy)
        checking.result()
    host.wait_for(lambda: not list(save_file(parked).parent.iterdir()), "the image to go")
    assert not parking.status(parked).keys() & {"error", "lost"}


@pytest.mark.slow
@pytest.mark.parametrize("is_watched", [True, False], ids=["watched", "while-no-service-runs"])
def test_the_end_of_such_a_guest_is_not_silent(virt, parked, refused, is_watched):
    rot_one_block(parked)
    damaged = save_file(parked).read_bytes()
    parked.halite("wake")
    await_status(parked, "error")
    if not is_watched:
        virt.kill("halite-serve")
    parked.virsh("destroy")
    if is_watched:
        host.wait_for(lambda: not virt.processes("halite-serve"), "the service to end")
        refused("status", says="its memory is lost")
    parked.start()
    assert "checksum" in await_status(parked, "lost")
    (image,) = save_file(parked).parent.iterdir()
    assert image.read_bytes() == damaged
    image.unlink()


@pytest.mark.slow
def test_a_guest_under_backup_is_refused(virt, with_disk, new_guest, refused):
    guest = with_disk(devices=lambda _: network.interface_xml())
    (job := guest.directory / "backup.xml").write_text(
        f"<domainbackup mode='pull'><server transport='unix' socket='{guest.directory}/nbd'/>"
        "</domainbackup>"
    )
    guest.virsh("backup-begin", job)
    refused("park", guest.name, says="is running a job")
    assert not parking.stand_in_ports(virt)
