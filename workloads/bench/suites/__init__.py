# SPDX-License-Identifier: LGPL-2.1-or-later
"""The suites that follow no plan. Each module has add_options(parser) and run(options)."""

import argparse
import os
import sys
from pathlib import Path

from workloads import host


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_count(parser: argparse.ArgumentParser, flag: str, default: int, text: str) -> None:
    text = f"{text} (default: {default})"
    parser.add_argument(flag, type=positive, default=default, metavar="N", help=text)


def add_store(parser: argparse.ArgumentParser) -> None:
    text = "where saved guests are kept, which is also the native disk (default: in the cache)"
    default = host.CACHE / "bench"
    parser.add_argument("--store", type=_absolute, default=default, metavar="DIR", help=text)


def _absolute(text: str) -> Path:
    return Path(text).resolve()


def require(lack: str | None) -> None:
    if lack:
        sys.exit(f"bench: this suite needs {lack}")


def announce(guest: str, accel: str) -> None:
    print(f"{guest} under {accel}; {len(os.sched_getaffinity(0))} processors\n", flush=True)
