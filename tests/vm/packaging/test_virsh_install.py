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
        ["scripts/build-deb", "sudo apt install ./build/halite_*.deb"],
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
    return re.findall(r"^  ([a-z]+) ", halite("--help").stdout, re.MULTILINE)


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

    assert complete("halite d") == ["disable", "doctor"]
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
        yield virt


def test_installed_units_and_apparmor_rules_are_accepted(system):
    need("systemd-analyze")
    need("apparmor_parser")
    meson = Path(sys.executable).with_name("meson")
    system.run(meson, "install", "-C", host.BUILD, "--no-rebuild", "--tags", "runtime,man")
    verify = system.run("systemd-analyze", "verify", "halited.socket", "halited.service")
    assert "halite" not in verify.stderr

    system.inside(LOCAL_RULES).write_text("/srv/mine r,")
    for _ in range(2):
        system.run("halite-setup")
    assert system.inside(LOCAL_RULES).read_text().count("halite-qemu") == 1
    for profile in ("libvirt/TEMPLATE.qemu", "usr.sbin.libvirtd"):
        parser = ("apparmor_parser", "--skip-kernel-load", "--skip-cache")
        rules = system.run(*parser, "--debug", f"/etc/apparmor.d/{profile}").stdout
        assert "/bin/qemu-system-x86_64-halite" in rules
    system.run("halite-setup", "--remove")
    assert system.inside(LOCAL_RULES).read_text() == "/srv/mine r,\n"


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_install_from_a_clone_and_follow_the_readme(system, best_accel, way):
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

    system.run("umount", host.CACHE)
    shell(f"mv away clone && cd clone && {remove}")
    assert not shell(f"find {prefix}/bin {prefix}/sbin {prefix}/lib/systemd -name '*halite*'")
    assert "halite" not in shell(f"cat {LOCAL_RULES} || true")
