# SPDX-License-Identifier: LGPL-2.1-or-later
"""scripts/check-layout notices each way of breaking the layout."""

import subprocess

import pytest

from workloads import host

CLEAN = {
    "halite/base/a.h": "void a(void);",
    "halite/base/a.c": "void a(void)\n{\n}",
    "halite/base/b.c": '#include "halite/base/a.h"\nvoid b(void)\n{\n    a();\n}',
    "halite/ops/clone/g.h": "",
    "halite/ops/clone/g.c": "    /* Not printf(). */\n    g_strdup_printf(virDomainGetName(d));",
    "halite/virt/h.c": "    virDomainResume(d);",
    "halite/cli/i.c": "    puts(text);",
    "restore-daemon/engine/c.h": "",
    "qemu-patches/src/migration/halite/d.h": "#include <restore-daemon/engine/c.h>",
    "qemu-patches/src/migration/halite/e.h": '#include "d.h"',
}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({}, None),
        ({"halite/base/a.h": '#include "restore-daemon/engine/c.h"'}, "below its own"),
        ({"halite/base/a.c": "void a(void)\n{\n    b();\n}"}, "circle"),
        ({"qemu-patches/src/migration/halite/d.h": '#include "e.h"'}, "circle"),
        ({"halite/ops/history/f.h": '#include "halite/ops/clone/g.h"'}, "below its own"),
        ({"halite/base/unlisted/f.c": "int x;"}, "in no folder"),
        ({"halite/loose.c": "int x;"}, "in no folder"),
        ({"halite/ops/clone/g.c": "    virDomainResume(d);"}, "may call libvirt"),
        ({"halite/virt/h.c": "    puts(text);"}, "may print"),
        ({"halite/base/f.c": "    fputs(text, stderr);"}, "may print"),
    ],
)
def test_layout(change, complaint, tmp_path):
    for name, text in {**CLEAN, **change}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    command = [host.ROOT / "scripts/check-layout", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == bool(complaint)
    assert complaint in done.stderr if complaint else not done.stderr
