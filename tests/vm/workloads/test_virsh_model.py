# SPDX-License-Identifier: LGPL-2.1-or-later
"""Random commands lose no state that they were not asked to discard. scripts/soak takes more."""

import itertools

import pytest

from workloads.model import sequence
from workloads.model.steps import Steps

SEED, STEPS = 5, 70


def test_random_steps_lose_nothing(make_libvirtd, best_accel):
    with make_libvirtd() as virt:
        print(sequence.run(virt, best_accel, SEED, STEPS))


@pytest.mark.slow
def test_a_killed_restore_gives_an_undefined_domain_no_outdated_disks(make_libvirtd, best_accel):
    """libvirt goes on showing the definition that a running domain had when it was undefined."""
    with make_libvirtd() as virt:
        steps = Steps(virt, best_accel, seed=1)
        steps.start(steps.main)
        steps.checkpoint(0)
        (name,) = steps.main.checkpoints
        steps.main.domain.virsh("undefine")
        steps.main.is_defined = False
        steps.restore(name, "--force")
        for kill in itertools.count(1):
            steps.write(steps.main, "vda")
            steps.restore(name, "--force", kill=kill)
            if steps.main.is_defined:
                break
            assert kill < 40, "no kill has left the definition behind"
