# shellcheck shell=bash disable=SC2034
# Sets $qemu_options, the arguments for QEMU's configure. Needs common.sh.
#
# The features are those of Debian's qemu-system-x86. Each is named, so that a missing library is
# an error and one that happens to be installed changes nothing. HALITE_QEMU_OPTIONS adds
# arguments, which override these.

qemu_options=(
    # QEMU relocates what is under its prefix, wherever the binary is put. Only the modules are:
    # firmware, keymaps and helpers are the distribution's.
    --prefix=/usr/local --enable-relocatable --libdir=lib/halite
    --datadir=/usr/share --libexecdir=/usr/lib/qemu --sysconfdir=/etc --localstatedir=/var
    --firmwarepath=/usr/share/qemu:/usr/share/seabios:/usr/lib/ipxe/qemu --smbd=/usr/sbin/smbd

    --target-list=x86_64-softmmu --without-default-features -Dhalite=enabled
    --disable-{download,containers,docs,install-blobs,debug-info,werror}
    --enable-{modules,module-upgrades,stack-protector,seccomp,cap-ng,malloc-trim,avx2,avx512bw}

    # Processors, memory and devices
    --enable-{kvm,tcg,plugins,capstone,fdt,numa,libpmem,hv-balloon,multiprocess,tpm}
    --enable-{libusb,usb-redir,smartcard,brlapi,libudev,virtfs,attr}
    --enable-vhost-{kernel,net,user,crypto,vdpa,user-blk-server}
    # Disks
    --enable-{bochs,cloop,dmg,bzip2,parallels,qcow1,qed,vdi,vhdx,vmdk,vpc,vvfat,zstd}
    --enable-{curl,glusterfs,libiscsi,libnfs,libssh,rbd,linux-aio,linux-io-uring}
    --enable-{fuse,fuse-lseek,libvduse,vduse-blk-export,replication}
    # Networks and cryptography
    --enable-{slirp,slirp-smbd,vde,l2tpv3,bpf,rdma,colo-proxy,gnutls,nettle,keyring}
    # Displays
    --enable-{pixman,png,vnc,vnc-jpeg,vnc-sasl,spice,spice-protocol,curses,iconv}
    --enable-{opengl,virglrenderer,gio,dbus-display,gtk,vte,sdl}
    # Sound
    --enable-{alsa,jack,oss,pa,pipewire} "--audio-drv-list=pipewire,pa,alsa,jack,oss,sdl"
)
# libblkio is new in Debian 13.
[ "$(os_release VERSION_CODENAME)" != trixie ] || qemu_options+=(--enable-blkio)

read -ra own_options <<<"${HALITE_QEMU_OPTIONS:-}"
qemu_options+=("${own_options[@]}")
