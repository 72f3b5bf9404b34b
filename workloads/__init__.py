# SPDX-License-Identifier: LGPL-2.1-or-later
"""Guests, and the harness that tests, the demo and the benchmark drive them with."""
