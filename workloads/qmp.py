# SPDX-License-Identifier: LGPL-2.1-or-later
"""A synchronous QMP client, with events and descriptor passing. For one thread at a time."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from workloads.channel import Channel
from workloads.host import TIMEOUT_S

Json = dict[str, Any]


class QmpError(Exception):
    """QEMU refused a command; the text is its own."""


class Qmp:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._serial = 0
        self.events: list[Json] = []  # received, and not yet taken by wait_event()
        self.execute("qmp_capabilities")

    def _receive(self, deadline: float) -> Json:
        message: Json = json.loads(self._channel.receive(deadline))
        if "event" in message:
            self.events.append(message)
        return message

    def execute(
        self,
        command: str,
        arguments: Mapping[str, Any] | None = None,
        fds: Sequence[int] = (),
        timeout: float = TIMEOUT_S,
    ) -> Any:
        self._serial += 1
        request = {"execute": command, "arguments": arguments or {}, "id": self._serial}
        self._channel.send(json.dumps(request), fds)
        deadline = time.monotonic() + timeout
        while (reply := self._receive(deadline)).get("id") != self._serial:
            pass
        if "error" in reply:
            raise QmpError(reply["error"]["desc"])
        return reply["return"]

    def __call__(self, command: str, /, **arguments: Any) -> Any:
        """execute(), with underscores in argument names standing for hyphens."""
        return self.execute(command, {k.replace("_", "-"): v for k, v in arguments.items()})

    def send_fd(self, name: str, fd: int) -> str:
        """Give QEMU a duplicate of `fd`, and return its URI."""
        self.execute("getfd", {"fdname": name}, [fd])
        return f"fd:{name}"

    def human(self, command_line: str) -> str:
        return str(self("human-monitor-command", command_line=command_line))

    def wait_event(self, name: str, timeout: float = TIMEOUT_S, **data: Any) -> Json:
        """Take the oldest event of this name whose data includes `data`."""
        deadline = time.monotonic() + timeout
        while True:
            for event in self.events:
                if event["event"] == name and data.items() <= event.get("data", {}).items():
                    self.events.remove(event)
                    return event
            self._receive(deadline)

    def close(self) -> None:
        self._channel.close()
