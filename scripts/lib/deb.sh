# shellcheck shell=bash disable=SC2154
# Makes the Debian packages from what scripts/build has built. Needs common.sh.

deb_work=$build/deb
deb_files=$root/packaging/debian

# The optional packages and their modules, as in Debian's qemu-block-extra and qemu-system-gui.
# SPICE and OpenGL, optional in Debian 13, stay in halite: no upgrade may take them from a domain.
declare -A optional_modules=(
    [halite-block-extra]='block-.*'
    [halite-gui]='ui-(gtk|sdl)|audio-(jack|pa|pipewire|sdl)'
)

# stage_scripts PACKAGE KIND: gives a package the maintainer scripts of its kind.
stage_scripts() {
    local script
    for script in postinst prerm; do
        sed "s/@build_id@/$(<"$build/qemu.stamp")/" "$deb_files/$2.$script" |
            install -D -m 755 /dev/stdin "$deb_work/debian/$1/DEBIAN/$script"
    done
}

# Fills a tree for each package, in $deb_work/debian/.
stage_packages() {
    local tree=$deb_work/debian/halite package
    # A build of its own, because the prefix is written into the units and the AppArmor rules.
    [ -f "$deb_work/build/build.ninja" ] ||
        logged "$build/deb.log" meson setup --prefix=/usr "$deb_work/build" "$root"
    mkdir -p "$deb_work/build/bin"
    ln -sf "$build/bin/qemu-system-x86_64-halite" "$deb_work/build/bin/"
    ln -sf "$build"/{lib,qemu.stamp} "$deb_work/build/"
    rm -rf "$deb_work/debian"
    logged "$build/deb.log" \
        meson install -C "$deb_work/build" --destdir "$tree" --tags runtime,man

    strip --strip-unneeded "$tree"/usr/bin/* "$tree"/usr/lib/halite/{.,qemu/*}/*.so
    gzip -9n "$tree"/usr/share/man/man*/*
    install -D -m 644 -t "$tree/usr/share/doc/halite" "$root"/docs/*.md
    install -D -m 644 -t "$tree/usr/share/doc/halite/internals" "$root"/docs/internals/*.md
    stage_scripts halite halite

    for package in "${!optional_modules[@]}"; do
        stage_scripts "$package" optional
        (cd "$tree" && find usr/lib/halite/qemu -regextype egrep \
            -regex ".*/(${optional_modules[$package]})\.so" \
            -exec install -D -m 644 {} "../$package/{}" \; -delete)
    done
    # dpkg-shlibdeps insists on a source package's control file.
    echo 'Source: halite' >"$deb_work/debian/control"
}

# write_control PACKAGE VERSION
write_control() {
    local tree=$deb_work/debian/$1 binaries depends own
    mapfile -t binaries < <(find "$tree/usr" -type f \( -path "$tree/usr/bin/*" -o -name '*.so' \))
    depends=$(cd "$deb_work" && dpkg-shlibdeps -O "${binaries[@]}" 2>"$build/deb.log") ||
        die "dpkg-shlibdeps failed; see $build/deb.log"
    own=$(<"$deb_files/$1.control")
    own=${own//@version@/"$2"}
    cat >"$tree/DEBIAN/control" <<END
Package: $1
Version: $2
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-Local build} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$tree/usr" | cut -f1)
Section: admin
Priority: optional
${own/@depends@/"${depends#shlibs:Depends=}"}
END
}

# make_packages DIRECTORY
make_packages() {
    local package tree version
    stage_packages
    # With the time in it, apt takes any rebuild for an upgrade, whatever changed.
    version=$("$build/bin/halite" --version | cut -d' ' -f2)+$(date -u +%Y%m%d%H%M%S)
    version+=+deb$(os_release VERSION_ID)
    for package in halite "${!optional_modules[@]}"; do
        tree=$deb_work/debian/$package
        # A QEMU that was configured without a package's modules has no need of it.
        [ -d "$tree/usr" ] || continue
        install -D -m 644 -t "$tree/usr/share/doc/$package" "$deb_files/copyright"
        (cd "$tree" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
        write_control "$package" "$version"
        logged "$build/deb.log" dpkg-deb --root-owner-group -Zzstd -z10 --build "$tree" "$1"
    done
}
