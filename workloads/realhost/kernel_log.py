# SPDX-License-Identifier: LGPL-2.1-or-later
"""A kernel's complaints, read from its serial console, which outlives a panic or a reboot."""

import re
from pathlib import Path

# Each message then starts with its priority, and notices, such as AppArmor's, reach the console.
# Not even the burst of profiles loaded at boot is cut short.
COMMAND_LINE = "console=ttyS0 console_msg_format=syslog loglevel=6 sysctl.kernel.printk_ratelimit=0"
_COMPLAINT = re.compile(
    # Emergency, alert or critical, but for what every reboot says.
    r"^<[0-2]>(?!.*(reboot: Restarting system|watchdog did not stop))"
    r'|apparmor="DENIED"'
    r"|WARNING: |\bBUG\b|Oops|Call Trace:|Kernel panic|general protection|UBSAN"
    r"|blocked for more than|detected stall|Out of memory|pagealloc: |corruption"
    r"|audit: .*(lost|limit exceeded)|callbacks suppressed"  # A denial may have gone unlogged.
)


class KernelLog:
    def __init__(self, console: Path, skip_old: bool = False) -> None:
        self._console = console
        self._offset = console.stat().st_size if skip_old else 0

    def take(self) -> list[str]:
        """The whole lines that have come since the last call."""
        data = self._console.read_bytes()[self._offset :]
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.decode(errors="replace").splitlines()

    def complaints(self) -> list[str]:
        """The warnings, oopses and denials among take()."""
        return [line for line in self.take() if _COMPLAINT.search(line)]
