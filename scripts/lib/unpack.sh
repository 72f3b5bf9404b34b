# shellcheck shell=bash disable=SC2154
# SPDX-License-Identifier: LGPL-2.1-or-later
# Servers that the tests run for themselves. Installing one would start its service on the host.

# unpack_packages NAME PACKAGE...: into $cache/NAME, once, with the libraries that the host lacks.
unpack_packages() (
    tree=$cache/$1
    [ ! -d "$tree" ] || exit 0
    step "Unpacking $1"
    mkdir -p "$cache"
    work=$(mktemp -d "$tree.XXXXXX")
    trap 'rm -rf "$work"' EXIT

    logged "$cache/apt.log" as_root apt-get update
    mapfile -t libraries < <(apt-get install -s --no-install-recommends "${@:2}" |
        awk '$1 == "Inst" && $2 ~ /^lib/ { print $2 }')
    cd "$work" || exit
    logged "$cache/apt.log" apt-get download "${@:2}" "${libraries[@]}"
    for package in *.deb; do
        dpkg-deb -x "$package" tree
    done
    mv -T tree "$tree"
)
