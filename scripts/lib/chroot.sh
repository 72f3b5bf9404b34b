# shellcheck shell=bash disable=SC2154
# Builds the packages for another release of Debian, in a chroot. Needs common.sh.
#
# The chroot stays in the cache, with a copy of the checkout and a cache of its own, so that only
# the first build is slow.

# make_chroot DIRECTORY CODENAME
make_chroot() {
    local sources
    "$root/scripts/install-deps" chroot
    sources=$(debian_sources deb "$2") || die "apt knows no Debian mirror; run apt-get update"
    step "Installing Debian $2 in $1"
    as_root rm -rf --one-file-system "$1.part"
    # mmdebstrap mounts things, and would leave them mounted if it were killed.
    logged "$1.log" as_root unshare --mount mmdebstrap --mode=root --variant=apt \
        --include=ca-certificates --dpkgopt=force-unsafe-io "$2" "$1.part" - <<<"$sources"
    as_root mv "$1.part" "$1"
}

# Lets apt and pip in the chroot reach what they reach outside.
share_network_settings() {
    as_root cp -L --remove-destination /etc/{resolv.conf,hosts} "$1/etc/"
    as_root install -D -m 644 {,"$1"}/etc/ssl/certs/ca-certificates.crt
    apt-config dump --no-empty Acquire | sed -En '/^Acquire::(https?::|Check-)/Ip' |
        as_root tee "$1/etc/apt/apt.conf.d/90outside" >/dev/null
}

# in_chroot DIRECTORY COMMAND...: its mounts and processes end with the command.
in_chroot() {
    local name settings=(PATH=/usr/sbin:/usr/bin HOME=/root LC_ALL=C.UTF-8
        PIP_CERT=/etc/ssl/certs/ca-certificates.crt)
    for name in DEBFULLNAME DEBEMAIL HALITE_QEMU_OPTIONS PIP_INDEX_URL {http,https,no}_proxy; do
        [ -z "${!name:-}" ] || settings+=("$name=${!name}")
    done
    as_root unshare --mount --pid --fork --kill-child --root="$1" --mount-proc \
        env -i "${settings[@]}" "${@:2}"
}

# build_in_chroot CODENAME DIRECTORY: leaves the packages in DIRECTORY.
build_in_chroot() {
    local chroot=$cache/chroot-$1 source command=(/halite/scripts/build-deb)
    mkdir -p "$cache"
    exec 7>"$chroot.lock"
    flock 7
    [ -d "$chroot" ] || make_chroot "$chroot" "$1"
    share_network_settings "$chroot"

    # By contents, not times: whichever checkout built last, just what differs is compiled again.
    as_root rsync -rlpc --delete --exclude={/.git,/build,__pycache__,'.*_cache'} \
        "$root/" "$chroot/halite/"
    if [ -n "${HALITE_QEMU_SOURCE:-}" ]; then
        source=$(realpath -e "$HALITE_QEMU_SOURCE")
        as_root rsync -rlpt --delete --exclude='/*/'{.git,build} "$source" "$chroot/qemu/"
        command=("HALITE_QEMU_SOURCE=/qemu/${source##*/}" "${command[@]}")
    fi
    step "Building in $chroot"
    in_chroot "$chroot" "${command[@]}"
    cp "$chroot"/halite/build/*.deb "$2/"
}
