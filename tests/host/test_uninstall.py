# SPDX-License-Identifier: LGPL-2.1-or-later
"""Going back to the distribution's QEMU, as docs/install.md says."""

from workloads.realhost import package


def test_disable_and_removal(web, machine):
    machine.run("halite doctor web; test -S /run/halite/halited.sock")
    web.halite("disable")
    web.virsh("destroy")
    package.remove(machine)

    places = "/run /etc/systemd /etc/apparmor.d /usr/bin /usr/sbin /usr/lib/systemd /usr/share"
    assert machine.run(f"find {places} -xdev -name '*halite*'") == ""
    assert not machine.succeeds("grep -r halite /etc/apparmor.d/local /etc/apparmor.d/abstractions")
    assert machine.run("systemctl list-units --all --no-legend 'halite*'") == ""
    assert not machine.succeeds("pgrep halited")

    web.start().digest()
    assert web.run(f"readlink /proc/{web.pid()}/exe") == "/usr/bin/qemu-system-x86_64"
    web.remove()


def test_doctor_notices_that_the_apparmor_rules_are_gone(machine):
    try:
        machine.run("halite-setup --remove")
        verdict = machine.attempt("halite doctor")
    finally:
        machine.run("halite-setup")
    assert verdict.returncode == 1 and "halite-setup" in verdict.stdout
    machine.run("halite doctor")
