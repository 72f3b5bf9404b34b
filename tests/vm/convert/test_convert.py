# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite convert, on what real QEMU and libvirt write and read."""

import contextlib
import re
import shutil
import socket
import threading

import pytest
from steps import inspect

from workloads import host, synthetic
from workloads.domains import SyntheticDomain
from workloads.qmp import QmpError
from workloads.vm import numa_args

MIB = host.MIB
SMALL = {"memory_mib": 32, "fill_mib": 8}
MAPPED = {"mapped-ram": ["mapped-ram"], "mapped-ram-multifd": ["mapped-ram", "multifd"]}


@pytest.fixture
def stock(request, make_vm):
    """stock(version) makes a small guest on a QEMU that behaves as stock."""

    def make(version, **fields):
        qemu = request.getfixturevalue("stock_qemu" if version == "debian" else "halite_qemu")
        return make_vm(qemu=qemu, halite=None, **{**SMALL, **fields})

    return make


def enable(vm, *capabilities):
    try:
        vm.set_capabilities(*capabilities)
    except QmpError as error:
        pytest.skip(f"needs {capabilities}: {error}")


def migrate_live(vm, path):
    """Keeps the guest running until some of its pages have been sent again."""
    vm.qmp("migrate-set-parameters", max_bandwidth=32 * MIB, downtime_limit=1)
    with open(path, "wb") as file:
        vm.qmp("migrate", uri=vm.qmp.send_fd("image", file.fileno()))

    def has_gone_round():
        info = vm.qmp("query-migrate")
        return info["status"] == "completed" or info.get("ram", {}).get("dirty-sync-count", 0) > 3

    host.wait_for(has_gone_round, "pages to be sent again")
    vm.qmp("migrate-set-parameters", max_bandwidth=1 << 40, downtime_limit=10_000)
    vm.wait_migration()


def save(vm, mode, path):
    if mode == "live":
        migrate_live(vm, path)
        assert path.stat().st_size > 1.2 * SMALL["fill_mib"] * MIB, "no pages were sent again"
    elif mode == "background-snapshot":
        enable(vm, mode)
        vm.migrate(path)
    else:
        enable(vm, *MAPPED.get(mode, []))
        vm.stop()
        vm.migrate(path, "file" if mode in MAPPED else "fd")


def run_checked(vm, digest):
    assert vm.digest() == digest
    vm.cont()
    vm.guest.check()
    vm.kill()


@pytest.mark.parametrize(
    ("version", "mode"),
    [(v, m) for v in ("debian", "10.0") for m in ("stopped", "live", "background-snapshot")]
    + [("10.0", mode) for mode in MAPPED],
)
def test_a_stream_converts_restores_lazily_and_goes_back(
    stock, make_vm, halite, tmp_path, version, mode
):
    original, image, back = tmp_path / "original", tmp_path / "image", tmp_path / "back"
    machine = "pc-i440fx-7.2" if version == "debian" else "pc-q35-10.0"
    source = stock(version, machine=machine).boot()
    save(source, mode, original)
    source.kill()
    reference = stock(version, machine=machine).start("-S", "-incoming", "defer")
    reference.set_capabilities(*MAPPED.get(mode, []))
    reference.load(original, "file" if mode in MAPPED else "fd")
    digest = reference.digest()

    halite("convert", original, image)
    halite("convert", "--to", "qemu", image, back)
    lazy = make_vm(machine=machine, halite={"restore": "lazy"}, **SMALL)
    for vm, path in ((stock(version, machine=machine), back), (lazy, image)):
        vm.restore(path, run=False)
        if (version, mode, vm.config.accel) == ("debian", "live", "tcg"):
            # QEMU 7.2 misses TCG's writes to pages that it has sent, so the guest would find
            # fault with the original too.
            assert vm.digest() == digest
        else:
            run_checked(vm, digest)


def test_an_image_that_qemu_wrote_goes_back_to_stock(stock, make_vm, halite, tmp_path):
    source = make_vm(**SMALL).boot()
    source.stop()
    source.save(tmp_path / "image")
    halite("convert", "--to", "qemu", tmp_path / "image", tmp_path / "stream")
    run_checked(stock("10.0").restore(tmp_path / "stream", run=False), source.digest())

    halite("convert", "--to", "raw", tmp_path / "image", tmp_path / "raw")
    assert (tmp_path / "raw").read_bytes()[MIB:] == source.read_memory(MIB, 31 * MIB)


def libvirt_numa(*node_mib):
    return [
        arg.replace("id=node", "id=ram-node").replace("memdev=node", "memdev=ram-node")
        for arg in numa_args(*node_mib)
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"machine": "pc-q35-7.2,max-ram-below-4g=20M"},
        {"machine": "pc-i440fx-7.2,max-ram-below-4g=24M", "args": libvirt_numa(12, 20)},
        {
            "machine": "pc-q35-7.2,memory-backend=m",
            "args": ["-object", "memory-backend-ram,id=m,size=32M"],
        },
        {"machine": "pc-i440fx-7.2,suppress-vmdesc=on"},
    ],
    ids=["plain", "above-4g", "numa", "backend", "no-description"],
)
def test_raw_memory_is_what_qemu_sees(stock, halite, tmp_path, fields):
    vm = stock("debian", idle=True, **fields).boot()
    save(vm, "stopped", tmp_path / "stream")
    halite("convert", tmp_path / "stream", tmp_path / "image")
    assert not halite("convert", "--to", "raw", tmp_path / "image", tmp_path / "raw").stderr

    ranges = vm.ram_ranges()
    assert (tmp_path / "raw").stat().st_size == sum(ranges[-1])
    assert (tmp_path / "raw").stat().st_blocks * 512 < 16 * MIB, "not sparse"
    with open(tmp_path / "raw", "rb") as raw:
        for address, size in ranges:
            raw.seek(address)
            assert raw.read(size) == vm.read_memory(address, size), hex(address)


def test_numa_nodes_of_unknown_order_get_no_addresses(stock, halite, tmp_path):
    save(stock("debian", idle=True, args=numa_args(12, 20)).boot(), "stopped", tmp_path / "stream")
    halite("convert", tmp_path / "stream", tmp_path / "image")
    done = halite("convert", "--to", "raw", tmp_path / "image", tmp_path / "raw", check=False)
    assert done.returncode == 1 and "where the guest's RAM blocks are mapped" in done.stderr


@pytest.mark.parametrize("version", ["debian", "10.0"])
def test_the_image_is_in_the_guests_virtual_order(stock, halite, tmp_path, version):
    vm = stock(version, idle=True, machine="pc-q35-7.2,max-ram-below-4g=20M").boot()
    layout = vm.guest.layout()
    save(vm, "stopped", tmp_path / "stream")
    halite("convert", "--memory-block-size=4k", tmp_path / "stream", tmp_path / "image")

    blocks = inspect(halite, tmp_path / "image", "--blocks")["blocks"]
    stored = [page["address"] for block in blocks for page in block["pages"]]
    assert [layout[address] for address in stored if address in layout] == sorted(layout.values())


def test_repacking_by_one_restore_cuts_what_another_reads(stock, make_vm, halite, tmp_path):
    workload = {**SMALL, "idle": True, "step": 37}
    save(stock("debian", **workload).boot(), "stopped", tmp_path / "stream")
    image, repacked = tmp_path / "image", tmp_path / "repacked"
    halite("convert", tmp_path / "stream", image)
    for name, pages in (("first", 100), ("second", 80)):
        options = {"trace_file": tmp_path / name, "record_ms": 600_000}
        vm = make_vm(halite=options, **workload).restore(image)
        vm.guest.touch(pages)
        vm.save(tmp_path / "unused")  # Ends the recording.
        host.wait_for((tmp_path / name).exists, "the trace")
    halite("convert", "--trace", tmp_path / "first", image, repacked)

    def blocks_read(path):
        report = inspect(halite, path, "--trace", tmp_path / "second")
        return report["trace_costs"][0]["block_count"]

    assert blocks_read(repacked) <= 0.6 * blocks_read(image)
    make_vm(**workload).restore(repacked).guest.check()


def refusal(halite, path):
    done = halite("convert", path, path.with_name("out"), check=False)
    assert done.returncode == 1 and not path.with_name("out").exists()
    return done.stderr.replace(str(path), "")


@pytest.mark.parametrize(
    ("capability", "words"),
    [("xbzrle", "XBZRLE"), ("compress", "compress"), ("x-ignore-shared", "x-ignore-shared")],
)
def test_other_encodings_are_refused_by_name(stock, halite, tmp_path, capability, words):
    vm = stock("debian").boot()
    enable(vm, capability)
    if capability == "xbzrle":
        migrate_live(vm, tmp_path / "stream")
    else:
        save(vm, "stopped", tmp_path / "stream")
    assert words in refusal(halite, tmp_path / "stream")


@contextlib.contextmanager
def recorded_channels(directory, count):
    """Listens on a socket, and copies each of `count` connections to a file."""
    paths = [directory / f"channel{number}" for number in range(count)]

    def record(path):
        with listener.accept()[0] as peer, peer.makefile("rb") as source, open(path, "wb") as file:
            shutil.copyfileobj(source, file)

    with socket.create_server(str(directory / "socket"), family=socket.AF_UNIX) as listener:
        threads = [threading.Thread(target=record, args=[path], daemon=True) for path in paths]
        for thread in threads:
            thread.start()
        yield paths
        for thread in threads:
            thread.join(host.TIMEOUT_S)


@pytest.mark.parametrize("version", ["debian", "10.0"])
@pytest.mark.parametrize(("feature", "channels"), [("multifd", 3), ("postcopy-ram", 1)])
def test_migrations_over_sockets_are_refused_by_name(
    stock, halite, tmp_path, version, feature, channels
):
    vm = stock(version, idle=True).boot()
    enable(vm, feature)
    with recorded_channels(vm.directory, channels) as paths:
        vm.qmp("migrate", uri=f"unix:{vm.directory / 'socket'}")
        if feature == "multifd":
            vm.wait_migration()
        else:  # Postcopy would wait for an answer.
            host.wait_for(lambda: paths[0].exists() and paths[0].stat().st_size > MIB, "pages")
        vm.kill()
    for path in paths:
        assert feature.removesuffix("-ram") in refusal(halite, shutil.move(path, tmp_path / "in"))


@pytest.fixture(scope="module")
def domain(make_libvirtd, stock_qemu):
    """A domain on the distribution's QEMU, under a libvirtd of its own."""
    with make_libvirtd() as daemon:
        workload = synthetic.Workload(fill_mib=4, idle=True)
        emulator = f"<emulator>{stock_qemu}</emulator>"
        yield SyntheticDomain(daemon).define("tcg", workload, memory_mib=32, devices=emulator)


def domain_memory(domain):
    """All but the first megabyte, where ROMs and video memory hide RAM."""
    dump = domain.directory / "memory"
    domain.libvirtd.qmp(
        domain.name, "pmemsave", {"val": MIB, "size": 31 * MIB, "filename": str(dump)}
    )
    return host.fingerprint([dump])


def restore_domain(domain, path, memory):
    domain.libvirtd.virsh("restore", "--paused", path)
    assert domain_memory(domain) == memory
    domain.virsh("resume")
    domain.guest.check()


@pytest.mark.parametrize(
    "save_format",
    ["raw", "gzip"]
    + [pytest.param(f, marks=pytest.mark.slow) for f in ("bzip2", "xz", "lzop", "zstd", "sparse")],
)
def test_a_libvirt_file_converts_restores_lazily_and_goes_back(domain, halite_qemu, save_format):
    libvirt = domain.libvirtd
    needed = {"zstd": (10, 4), "sparse": (11, 2)}.get(save_format, ())
    if libvirt.version() < needed:
        pytest.skip(f"needs libvirt {needed[0]}.{needed[1]}; scripts/test-libvirt has it")
    original, image, kept, back = (domain.directory / f"{save_format}.{n}" for n in range(4))
    libvirt.run("virsh", "destroy", domain.name, check=False)
    libvirt.start_libvirtd({"save_image_format": save_format})
    if save_format == "sparse":
        # The distribution's QEMU has no mapped-ram. Without its object, ours saves as stock.
        emulator = f"<emulator>{libvirt.bin / halite_qemu.name}<"
        libvirt.define(re.sub("<emulator>[^<]*<", emulator, domain.definition()))
    domain.start().guest.touch(100)
    domain.virsh("suspend")
    memory = domain_memory(domain)
    domain.virsh("save", original)
    xml = libvirt.virsh("save-image-dumpxml", original)

    assert "--update-xml" in libvirt.run("halite", "convert", original, kept).stderr
    assert libvirt.virsh("save-image-dumpxml", kept) == xml
    libvirt.halite("convert", "--update-xml", original, image)
    restore_domain(domain, image, memory)
    assert libvirt.qmp(domain.name, "query-halite")["restore"]["mode"] == "lazy"
    domain.virsh("destroy")

    libvirt.halite("convert", "--to", "qemu", "--update-xml", image, back)
    assert libvirt.virsh("save-image-dumpxml", back) == xml
    restore_domain(domain, back, memory)
    domain.virsh("destroy")
