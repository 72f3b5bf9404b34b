# SPDX-License-Identifier: LGPL-2.1-or-later
"""A frozen disk is judged by what the guest would read from it, not by its files."""

import os

from virsh_steps import checkpoint, forget_digests, read_disk, write_disk

from workloads import host


def through_tar(directory):
    """Which keeps no fraction of a second, and no extended attribute."""
    names = [path.name for path in directory.iterdir() if path.is_file()]
    host.run("tar", "-C", directory, "--remove-files", "-cf", directory / "tar", *names)
    host.run("tar", "-C", directory, "-xf", directory / "tar")


def two_checkpoints(domain):
    """Returns the second one's file and its two layers. The domain is left off."""
    path, layers = domain.directory / "checkpoint", []
    for byte in (1, 2):
        write_disk(domain, byte)
        layers.insert(0, domain.disk())
        checkpoint(domain, path, "--force")
    write_disk(domain, 3)
    domain.virsh("destroy")
    return path, *layers


def test_checkpoint_file_survives_tar_and_rewriting_but_not_a_write(virt, with_disk, refused):
    def restores():
        virt.halite("restore", path)
        assert read_disk(domain) == 2
        domain.virsh("destroy")

    domain = with_disk()
    path, top, base = two_checkpoints(domain)
    through_tar(domain.directory)
    restores()

    # Other bytes in every file. What changes in the base is hidden by the layer on it.
    host.run("qemu-img", "convert", "-c", "-O", "qcow2", base, domain.directory / "packed")
    (domain.directory / "packed").replace(base)
    host.run("qemu-img", "commit", "-d", top)
    restores()

    host.run("qemu-io", "-c", "write -P 9 1M 512", base)
    refused("restore", path, says="the guest would read other data")
    host.run("qemu-io", "-c", "write -z 1M 512", base)
    restores()


def test_file_without_digests_survives_tar_but_not_a_new_time(virt, with_disk, refused):
    domain = with_disk()
    path, top, _ = two_checkpoints(domain)
    forget_digests(path)
    through_tar(domain.directory)
    virt.halite("restore", path)
    os.utime(top, (0, 0))
    refused("restore", "--force", path, says="--trust-disks")
