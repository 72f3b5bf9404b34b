# SPDX-License-Identifier: LGPL-2.1-or-later
"""What gets installed, and both ways of installing it. Nothing is installed on the host."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from workloads import host, libvirtd
from workloads.domains import SyntheticDomain

FIRST_USE = [
    "sudo halite enable web",
    "sudo virsh start web",
    "sudo virsh save web web.sav",
    "sudo virsh restore web.sav",
    "sudo halite status",
]
WAYS = {
    "package": (
        ["scripts/build-deb", "sudo apt install ./build/halite*.deb"],
        "apt-get purge -y halite",
        "/usr",
    ),
    "source": (["scripts/install"], "scripts/install --remove", "/usr/local"),
}
SYSTEM = ("/usr", "/etc", "/var/lib", "/var/cache", "/var/log")
LOCAL_RULES = "/etc/apparmor.d/local/abstractions/libvirt-qemu"


def need(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")


def commands(halite):
    return re.findall(r"^  ([a-z][a-z-]*) ", halite("--help").stdout, re.MULTILINE)


def options(text):
    return set(re.findall(r"--[a-z][a-z-]+", "".join(re.findall(r"^ +-.*?  |^\*-.*", text, re.M))))


def test_every_option_is_in_its_man_page(halite):
    index = (host.ROOT / "man/halite.1.scd").read_text()
    assert len(commands(halite)) >= 11
    for command in commands(halite):
        page = (host.ROOT / f"man/halite-{command}.1.scd").read_text()
        assert options(halite(command, "--help").stdout) <= options(page), command
        assert f"halite-{command}" in index


def test_readme_gives_the_commands_that_are_tested_here():
    readme = (host.ROOT / "README.md").read_text()
    for line in FIRST_USE + [line for lines, _, _ in WAYS.values() for line in lines]:
        assert line in readme


def test_completion(virt, new_domain):
    new_domain(name="web $(x)").define("tcg")

    def complete(line):
        words = line.split(" ")
        script = (
            f"{(host.ROOT / 'packaging/completion.bash').read_text()}\n"
            f"COMP_LINE={shlex.quote(line)} COMP_POINT={len(line)} COMP_CWORD={len(words) - 1}\n"
            f"COMP_WORDS=({shlex.join(words)}); _halite halite {shlex.quote(words[-1])}\n"
            'printf "%s\\n" "${COMPREPLY[@]}"'
        )
        return virt.run("bash", stdin=script).stdout.strip().splitlines()

    assert sorted(complete("halite d")) == ["delete", "disable", "doctor"]
    assert complete("halite checkpoint --t") == ["--trace-ms"]
    assert complete("halite inspect --j") == ["--json"]
    assert complete("halite convert --to ") == ["halite", "qemu", "raw"]
    assert complete("halite convert --order v") == ["virtual"]
    assert complete("halite enable --codec z") == ["zlib", "zstd"]
    assert complete("halite enable --codec lz4 -c qemu:///system w") == [r"web\ \$\(x\)"]
    assert complete("halite save w") == []


@pytest.fixture
def system(make_libvirtd):
    """A namespace with no Halite in it, whose system directories are throwaway."""
    with libvirtd.Libvirtd(scratch=SYSTEM) as virt:
        # AppArmor's policy is the host's. Without securityfs, halite-setup cannot replace it.
        virt.run("umount", "--lazy", "/sys/kernel/security", check=False)
        virt.inside(LOCAL_RULES).parent.mkdir(parents=True, exist_ok=True)
        yield virt


def meson_install(system):
    meson = Path(sys.executable).with_name("meson")
    system.run(meson, "install", "-C", host.BUILD, "--no-rebuild", "--tags", "runtime,man")


def loads_module(domain, driver):
    """Has the domain's QEMU load a block driver that it has not used. Returns the file it took."""

    def mapped():
        pid = virt.inside(f"/run/libvirt/qemu/{domain.name}.pid").read_text()
        maps = virt.run("cat", f"/proc/{pid}/maps").stdout
        return re.findall(rf"\S+/block-{driver}\.so", maps)

    virt = domain.libvirtd
    assert not mapped()
    # With no address, it gets no further.
    said = domain.virsh("qemu-monitor-command", "--hmp", f"drive_add 0 if=none,driver={driver}")
    assert mapped(), said
    return mapped()[0]


def test_a_running_qemu_loads_its_own_modules_after_an_upgrade(system, best_accel):
    system.run("mount", "-o", "remount,noexec", "/run")
    meson_install(system)
    domain = SyntheticDomain(system).define(best_accel).enable().start()
    home = "/usr/local/lib/halite"
    assert loads_module(domain, "rbd").startswith(f"{home}/qemu/")

    def upgrade_to(name):
        build = system.directory / name
        for file in ("bin/qemu-system-x86_64-halite", f"lib/halite/qemu/{name}/block-nfs.so"):
            (build / file).parent.mkdir(parents=True)
            (build / file).touch(0o755)
        (build / "qemu.stamp").write_text(name)
        system.run(host.ROOT / "packaging/install-qemu", build, "/usr/local/bin", home)
        assert os.listdir(system.inside(f"{home}/qemu")) == [name]

    upgrade_to("second")
    upgrade_to("third")
    assert loads_module(domain, "nfs").startswith(f"{home}/kept/")
    domain.guest.check()

    # What a reboot does. Then nobody needs the older ones.
    system.run("rm", "-r", "/run/qemu")
    upgrade_to("fourth")
    assert os.listdir(system.inside(f"{home}/kept")) == ["third"]


def test_installed_units_and_apparmor_rules_are_accepted(system):
    need("systemd-analyze")
    need("apparmor_parser")
    meson_install(system)
    periodic = ("halite-checkpoint@web-1.timer", "halite-checkpoint@web-1.service")
    units = ("halited.socket", "halited.service", "halite-serve.socket", "halite-serve.service")
    verify = system.run("systemd-analyze", "--man=no", "verify", *units, *periodic)
    assert "halite" not in verify.stderr

    system.inside(LOCAL_RULES).write_text("/srv/mine r,")
    for _ in range(2):
        system.run("halite-setup")
    assert system.inside(LOCAL_RULES).read_text().count("halite-qemu") <= 1
    for profile in ("libvirt/TEMPLATE.qemu", "usr.sbin.libvirtd"):
        parser = ("apparmor_parser", "--skip-kernel-load", "--skip-cache")
        rules = system.run(*parser, "--debug", f"/etc/apparmor.d/{profile}").stdout
        assert "/bin/qemu-system-x86_64-halite" in rules
    system.run("install", "-D", "/dev/null", job := "/var/lib/halite/fetches/job.disk")
    assert "still being fetched" in system.run("halite-setup", "--remove").stderr
    assert system.inside(job).exists()
    assert system.inside(LOCAL_RULES).read_text().splitlines() == ["/srv/mine r,"]


@pytest.mark.parametrize(
    "includes",
    [
        ["#include <local/abstractions/libvirt-qemu>"],
        ["include if exists <abstractions/libvirt-qemu.d>"],
        ["# Please use <abstractions/libvirt-qemu.d>", "include <local/abstractions/libvirt-qemu>"],
    ],
    ids=["local-file", "directory", "directory-only-in-a-comment"],
)
def test_apparmor_rules_apply_wherever_libvirt_looks_for_additions(system, includes):
    need("apparmor_parser")

    def rules():
        parser = ("apparmor_parser", "--skip-kernel-load", "--skip-cache", "--debug")
        return system.run(*parser, "/etc/apparmor.d/libvirt/TEMPLATE.qemu").stdout

    meson_install(system)
    system.inside(LOCAL_RULES).touch()
    lines = ["/dev/kvm rw,", *includes, ""]
    system.inside("/etc/apparmor.d/abstractions/libvirt-qemu").write_text("\n".join(lines))
    system.run("halite-setup")
    assert "/bin/qemu-system-x86_64-halite" in rules() and "max_map_count" in rules()
    system.run("halite-setup", "--remove")
    assert "halite" not in rules()
    assert not system.run("find", "/etc/apparmor.d", "-name", "*halite*").stdout


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_install_from_a_clone_follow_the_readme_upgrade_and_remove(system, best_accel, way):
    need("git")
    if subprocess.run(["git", "-C", host.ROOT, "rev-parse"], capture_output=True).returncode:
        pytest.skip("needs a git checkout")
    install, remove, prefix = WAYS[way]
    system.env["HALITE_CACHE"] = str(host.CACHE)
    if "HALITE_QEMU_SOURCE" in os.environ:
        system.env["HALITE_QEMU_SOURCE"] = os.environ["HALITE_QEMU_SOURCE"]

    def shell(line):
        # We are root already.
        script = f'sudo() {{ "$@"; }}; {line}'
        return system.run("bash", "-c", script, stdin="y\n", timeout_s=1800).stdout

    domain = SyntheticDomain(system, "web").define(best_accel)
    system.run("git", "clone", f"file://{host.ROOT}", "clone")
    for line in install:
        shell(f"cd clone && {line}")
    shell("mv clone away && chmod 700 away")
    system.run("mount", "-t", "tmpfs", "tmpfs", host.CACHE)
    assert shell("command -v halite") == f"{prefix}/bin/halite\n"
    assert not shell(f"find {prefix}/lib -name 'libhalite*'")
    assert shell(f"ls {prefix}/share/man/man1/halite-checkpoint.1*")
    # There is no systemd here to start it.
    system.start_halited()

    for line in FIRST_USE:
        output = shell(line)
        if "virsh start" in line:
            domain.wait_ready()
    assert "lazy" in output and "by halited" in output
    domain.guest.check()
    system.halite("doctor", "web")
    assert loads_module(domain, "rbd").startswith(f"{prefix}/lib/halite/qemu/")

    system.run("umount", host.CACHE)
    shell("mv away clone && echo >>clone/qemu-patches/src/migration/halite/qmp.c")
    for line in install:
        assert "DOWNGRADED" not in shell(f"cd clone && {line}")
    assert loads_module(domain, "nfs").startswith(f"{prefix}/lib/halite/kept/")
    domain.guest.check()

    if way == "package":
        displays = "qemu-system-x86_64-halite -display help"
        assert "gtk" in shell(displays).split()
        shell("apt-get remove -y halite-gui")
        assert "gtk" not in shell(displays).split()

    shell(f"cd clone && {remove}")
    assert not shell(f"find {prefix}/lib /run/qemu -maxdepth 1 -name 'halite*'")
    assert not shell(f"find {prefix}/bin {prefix}/sbin {prefix}/lib/systemd -name '*halite*'")
    assert "halite" not in shell(f"cat {LOCAL_RULES} || true")
