# SPDX-License-Identifier: LGPL-2.1-or-later
"""What scripts rely on: --json, --wait, and -c before the command."""

import json

import pytest
from virsh_steps import damage

from workloads.domains import with_properties
from workloads.synthetic import Workload


@pytest.mark.parametrize("words", ["-c {}", "-c{}", "--connect {}", "--connect={}"])
def test_connection_may_come_before_the_command(virt, refused, words):
    refused(*words.format("test:///default").split(), "status", says="QEMU driver")
    virt.halite(*words.format("test:///default").split(), "status", "-c", "qemu:///system")


@pytest.mark.parametrize("value", ["--force=1", "-c see http://host"])
def test_a_value_that_looks_like_an_option_stays_as_typed(refused, value):
    refused("trace", "guest", "--trace-ms", value, status=2, says=f"not '{value}'")


def test_connection_alone_is_misuse(refused):
    refused("-c", status=2, says="-c needs a value")
    refused("-c", "qemu:///system", status=2, says="no command")


def test_commands_print_only_json(new_domain, best_accel):
    def ask(*words):
        result = json.loads(domain.halite(*words, "--json"))
        assert (result["domain"], result["uuid"]) == (domain.name, domain.virsh("domuuid"))
        return result

    domain = new_domain(name='a "b" é').define(best_accel)
    steps = [ask(command) for command in ("disable", "enable", "enable", "disable", "enable")]
    assert [step["enabled"] for step in steps] == [False, True, True, False, True]
    assert steps[-1]["emulator"] in domain.definition()
    domain.start()
    assert "traced_bytes" in ask("trace", "--trace-ms=0", "--wait")
    assert not domain.status()["collapsing"]
    path = domain.directory / "saved"
    saved = ask("save", path, "--trace-ms=0")
    assert (saved["file"], saved["size_bytes"]) == (str(path), path.stat().st_size)


def test_wait_ends_with_the_lazy_work_or_with_its_failure(virt, new_domain, best_accel, refused):
    domain = new_domain().define(best_accel, Workload(fill_mib=32, idle=True)).enable().start()
    path, xml = domain.directory / "saved", domain.directory / "xml"
    domain.virsh("save", path)
    # Recording holds the fill back, so there is something to wait for.
    xml.write_text(with_properties(virt.virsh("save-image-dumpxml", path), "record-ms=2000"))
    virt.virsh("restore", path, "--xml", xml)
    (status,) = json.loads(domain.halite("status", "--wait", "--json"))["domains"]
    assert (status["restore"]["status"], status["collapsing"]) == ("completed", False)

    domain.virsh("save", path, "--paused")
    damage(path)
    virt.virsh("restore", path)
    refused("status", "--wait", domain.name, says="has failed")
