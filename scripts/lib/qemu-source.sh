# shellcheck shell=bash disable=SC2154
# Provides QEMU 10.0 without our changes in $pristine. Needs common.sh.
#
# HALITE_QEMU_SOURCE names a tree or tarball of your own. Without it, the source is the newest
# that Debian 13 has, security updates included, with Debian's patches applied.

qemu_source=${HALITE_QEMU_SOURCE:+$(realpath "$HALITE_QEMU_SOURCE")}
qemu_home=$cache/qemu-debian
[ -z "$qemu_source" ] || qemu_home=$cache/qemu-$(sha256sum <<<"$qemu_source" | cut -c1-8)
pristine=$qemu_home/pristine

# Debian's version of what is in $pristine, or a fingerprint of your own source. Empty if none.
pristine_version() { cat "$pristine/.source-version" 2>/dev/null || true; }

# replace_pristine TREE VERSION
replace_pristine() {
    grep -qs '^10\.0\.' "$1/VERSION" ||
        die "that source is not QEMU 10.0.x; set HALITE_QEMU_SOURCE to one that is"
    echo "$2" >"$1/.source-version"
    [ ! -e "$pristine" ] || mv "$pristine" "$1.old"
    mv "$1" "$pristine"
}

fetch_own_qemu() {
    local tree=$1/tree version
    [ -e "$qemu_source" ] || die "HALITE_QEMU_SOURCE names $qemu_source, which does not exist"
    version=$(find "$qemu_source" \( -path "$qemu_source/.git" -o -path "$qemu_source/build" \) \
        -prune -o ! -type d -printf '%P %s %T@\n' | sort | sha256sum | cut -c1-16)
    [ "$version" != "$(pristine_version)" ] || return 0
    step "Copying QEMU's source from $qemu_source"
    mkdir "$tree"
    if [ -d "$qemu_source" ]; then
        rsync -a --exclude=/.git --exclude=/build "$qemu_source/" "$tree/"
    else
        tar -xf "$qemu_source" -C "$tree" --strip-components=1
    fi
    replace_pristine "$tree" "$version"
}

# settle_for_cache REASON: goes on with the source that we have, if we have one.
settle_for_cache() {
    [ -n "$(pristine_version)" ] ||
        die "$1. To build without it, set HALITE_QEMU_SOURCE to a QEMU 10.0 tree or tarball"
    warn "$1. Using the cached QEMU $(pristine_version), which may lack security updates"
}

fetch_debian_qemu() {
    local work=$1 log=$qemu_home/apt.log sources apt version current=true
    if ! sources=$(debian_sources deb-src trixie); then
        settle_for_cache "apt knows no Debian mirror to take QEMU's source from"
        return
    fi
    apt=(private_apt "$qemu_home/apt" "$sources" -o Acquire::Retries=1)
    # One suite may be out of reach while another has something newer than the cache.
    "${apt[@]}" update --error-on=any >"$log" 2>&1 || current=false

    # Of all the suites, apt picks the highest version. The file's name has it without the epoch.
    version=$(cd "$work" && "${apt[@]}" source -qq --print-uris --dsc-only qemu 2>>"$log" |
        sed -n 's/^[^ ]* qemu_\([^ ]*\)\.dsc .*/\1/p' | grep .) || current=false
    if dpkg --compare-versions "$version" gt "$(pristine_version)"; then
        step "Fetching Debian's QEMU $version"
        if (cd "$work" && "${apt[@]}" source --download-only qemu >>"$log" 2>&1); then
            # apt has checked the files against the archive's signature.
            logged "$qemu_home/unpack.log" dpkg-source --no-check -x "$work"/*.dsc "$work/tree"
            rm -rf "$work"/tree/{.pc,debian}
            replace_pristine "$work/tree" "$version"
        else
            current=false
        fi
    fi
    $current || settle_for_cache "cannot get the latest source from Debian (see $log)"
}

# Checkouts share the cache. While one holds this lock, no other replaces $pristine.
lock_pristine() {
    mkdir -p "$qemu_home"
    exec 8>"$qemu_home/pristine.lock"
    flock 8
}

unlock_pristine() { exec 8>&-; }

# Brings $pristine up to date.
fetch_qemu() {
    local work=$qemu_home/download
    lock_pristine
    rm -rf "$work"
    mkdir "$work"
    if [ -n "$qemu_source" ]; then fetch_own_qemu "$work"; else fetch_debian_qemu "$work"; fi
    rm -rf "$work"
    unlock_pristine
}
