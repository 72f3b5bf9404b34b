# SPDX-License-Identifier: LGPL-2.1-or-later
"""The benchmark behind scripts/bench. docs/internals/benchmarking.md gives its method."""
