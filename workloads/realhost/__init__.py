# SPDX-License-Identifier: LGPL-2.1-or-later
"""A virtual machine that is a complete KVM host, for scripts/test-host."""
