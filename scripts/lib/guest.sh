# shellcheck shell=bash disable=SC2154
# Builds the disks of the test guests. Needs common.sh, and $out, the directory for the results.

tree=$out/tree

# install_debian SUITE DIRECTORY MMDEBSTRAP-OPTION...: fills $tree. DIRECTORY is copied to /guest in
# it, and its configure script run there.
install_debian() {
    local suite=$1 directory=$2 mirror
    shift 2
    mirror=$(debian_mirror)
    [ -n "$mirror" ] || die "apt's sources name no Debian mirror; run apt-get update"
    # INITRD=No leaves the initrd to configure, which makes a small one.
    # shellcheck disable=SC2016 # mmdebstrap passes the tree as $1.
    logged "$out/build.log" as_root env INITRD=No mmdebstrap --mode=root \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/locale/*' \
        --customize-hook='mkdir "$1/guest"' --customize-hook="sync-in '$directory' /guest" "$@" \
        --customize-hook='chroot "$1" sh /guest/configure' "$suite" "$tree" "$mirror"
}

# hand_over FILE...: makes them the user's, and read-only.
hand_over() {
    as_root chown "$(id -u)" "$@"
    chmod 444 "$@"
}

# Moves the kernel, and the /initrd that configure has made, out of $tree.
take_boot_files() {
    as_root mv "$tree"/boot/vmlinuz-* "$out/kernel"
    as_root mv "$tree/initrd" "$out/initrd"
    hand_over "$out"/{kernel,initrd}
}

# make_disk TREE IMAGE SIZE
make_disk() {
    logged "$out/disk.log" as_root /sbin/mke2fs -t ext4 -E lazy_itable_init=0 -d "$@"
    hand_over "$2"
}
