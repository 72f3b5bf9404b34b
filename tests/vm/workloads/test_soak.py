# SPDX-License-Identifier: LGPL-2.1-or-later
"""The soak runs outside CI; a few cycles here keep it working."""

from workloads import soak


def test_a_short_soak(best_accel, capsys):
    soak.main(["--cycles", "8", "--accel", best_accel])
    assert "8 cycles: no wrong byte" in capsys.readouterr().out
