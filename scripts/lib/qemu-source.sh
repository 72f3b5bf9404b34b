# shellcheck shell=bash disable=SC2154
# Provides an unmodified QEMU 10.0 tree in $pristine. Needs common.sh.
#
# HALITE_QEMU_SOURCE names a tree or tarball of your own; without it, the source
# is Debian's, whose point release moves with the suite.

qemu_source=${HALITE_QEMU_SOURCE:+$(realpath "$HALITE_QEMU_SOURCE")}
qemu_home=$cache/qemu-$(sha256sum <<<"$qemu_source" | cut -c1-8)
pristine=$qemu_home/pristine

fetch_debian_qemu() {
    local into=$1 work=$qemu_home/download mirror line
    mirror=$(debian_mirror)
    [ -n "$mirror" ] ||
        die "apt knows no Debian mirror; set HALITE_QEMU_SOURCE to a QEMU 10.0 tree or tarball"
    line="deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main"
    rm -rf "$work"
    mkdir -p "$work"
    (
        cd "$work" || exit
        logged apt.log private_apt "$work/apt" "$line" update
        logged apt.log private_apt "$work/apt" "$line" source --download-only qemu
    )
    tar -xf "$work"/qemu_*.orig.tar.* -C "$into" --strip-components=1
    # Debian strips the firmware blobs, and this is its own way around that.
    tar -xOf "$work"/qemu_*.debian.tar.* debian/patches/skip-unpack-edk2-blobs.patch |
        patch -s -p1 -d "$into"
    rm -rf "$work"
}

fetch_qemu() {
    local fresh=$pristine.part
    [ ! -d "$pristine" ] || return 0
    step "Fetching QEMU's source"
    rm -rf "$fresh"
    mkdir -p "$fresh"
    if [ -d "$qemu_source" ]; then
        rsync -a --exclude=/.git --exclude=/build "$qemu_source/" "$fresh/"
    elif [ -n "$qemu_source" ]; then
        tar -xf "$qemu_source" -C "$fresh" --strip-components=1
    else
        fetch_debian_qemu "$fresh"
    fi
    grep -qs '^10\.0\.' "$fresh/VERSION" ||
        die "that source is not QEMU 10.0.x; set HALITE_QEMU_SOURCE to one that is"
    mv "$fresh" "$pristine"
}
