halite-convert(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-convert - turn a stock save into an image, repack one, or turn it back

# SYNOPSIS

*halite convert* [_OPTIONS_] _IN_ _OUT_

# DESCRIPTION

_IN_ is a Halite image, a QEMU migration stream, or a libvirt save file that
holds either. It may be compressed with gzip, bzip2, xz, lzop or zstd, and that
program must then be installed. The kind is recognised by content. libvirt's
header and XML are kept, and its format becomes raw, except that an image
made from a sparse file stays sparse.

_IN_ may be _DOMAIN_@_NAME_, for the memory of a checkpoint in the catalogue; its disks
stay there. Any
other incremental image needs its ancestors in the same directory. _OUT_ is always
self-contained.

_OUT_ appears whole or not at all, with mode 0600, and is never the same file as
_IN_. Either may be *-*, for standard input or output.

A Halite image is checked as it is read. Its trace is kept, and its layout options are
not. Stock streams have no checksums, so a flipped bit in a page converts unnoticed.

libvirt restores a file with the emulator that the file's XML names, and stock QEMU cannot
read a Halite image. Without *--update-xml*, the command leaves the XML alone, and prints a
note if it does not suit the output.

# STOCK STREAMS

The command reads the stream of an x86 guest from QEMU 7.2 or 10.0, whether it was made
stopped, live, as a background snapshot, or with mapped-ram, with or without multifd. A
libvirt save file may have any *save\_image\_format*.

It refuses, and names, XBZRLE, *compress*, multifd without mapped-ram, postcopy, COLO, RDMA,
*x-ignore-shared*, the state of VFIO and virtio-mem, block and dirty-bitmap migration,
machine types before 2.4, and files that are unfinished or cut short.

Device state is copied as it is, and a stream is written for the QEMU that saved the guest.
QEMU does not promise that an older release loads what a newer one saved.

Virtual order and *--to raw* need to know where RAM is mapped in the guest. An image that
Halite saved records this. For a stock stream, the command takes the page-table roots from the
vCPUs' state, and works out the map from the CMOS and the machine type. The outcome does not
affect what a restore gets:

One main RAM block, or NUMA nodes named by libvirt
	All memory is mapped, also above 4 GiB.

DIMMs, or more than about 940 GiB
	The DIMMs, or the memory above 4 GiB, go in physical order. *--to raw* leaves them out,
	with a warning.

Several memory backends with other names
	All memory goes in physical order, and *--to raw* is refused.

*suppress-vmdesc=on*
	Memory is mapped, but goes in physical order.

# LIMITS

A guest may have 8 TiB of RAM, 4096 RAM blocks, 4096 vCPUs and 256 MiB of device state.
libvirt's XML, cookie and padding may take 16 MiB.

The memory and time that the command needs follow the pages that a file holds, not the RAM
that it declares. The exceptions are formats that spell out every page: *--to qemu* writes 9
bytes for each zero page, and *--to raw* into a pipe passes all of its zeros, as does
mapped-ram out of a pipe or a compressor.

# OPTIONS

*--to* _FORMAT_
	*halite*, the default; *qemu*, a stream for stock QEMU; or *raw*, a sparse
	file whose offsets are guest-physical addresses. A raw file ends where the guest's
	memory does, and has zeros where there is no RAM.

*--update-xml*
	Make the XML of a libvirt save file name the QEMU that suits _FORMAT_, as
	*halite-enable*(1) and *halite-disable*(1) do for a domain.

*-f*, *--force*
	Replace _OUT_ if it exists.

*--json*
	Print *input*, *output*, *format*, *ram_bytes* and *size_bytes* as JSON.
	_OUT_ must then not be *-*.

*-c*, *--connect* _URI_
	The libvirt that knows _DOMAIN_.

*-h*, *--help*
	Show a summary of the options.

# OPTIONS FOR IMAGES

A _SIZE_ is written as 65536, 64k, 64KiB or 1M. Every unit is a power of 1024.

*--codec* _CODEC_
	*auto*, the default, *lz4*, *zlib*, *zstd* or *none*.

*--level* _N_
	From 1, the default, to 12 for lz4, 9 for zlib, or 22 for zstd and auto.

*--memory-block-size* _SIZE_
	Aligned memory that always stays together: a power of two from 4k to 2M.
	The default is 8k.

*--locality-block-size* _SIZE_
	About how much of the image one fault reads: from 4k to 4M. The default is
	64k.

*--order* _ORDER_
	*access*, the default, puts traced memory first and the rest in virtual
	order. *virtual* follows the guest's page tables, and then physical order.
	*physical* and *random* are for comparisons. Only *access* keeps a trace.

*--trace* _FILE_
	Use this trace in place of the image's own. If it is given several times,
	what most of the traces touch comes first; among equals, the order is that of the
	first trace to touch it. EXAMPLES shows how to record such a file.

*--keep-duplicates*
	Store equal pages separately, and do not bring similar ones together.

# ENVIRONMENT

*TMPDIR*
	Where the guest's memory is unpacked, unless _IN_ is an uncompressed stream
	in a regular file. It needs room for the guest's non-zero memory, in a file with no
	name. The default is _/var/tmp_.

# EXAMPLES

Convert a stock save, convert it back, and extract the guest's memory:

```
halite convert --update-xml stock.save web.save
halite convert --to qemu --update-xml web.save stock.save
halite convert --to raw web.save web.mem
```

The defaults, with a trace, give quick restores. *--codec lz4* makes each fault cheaper to
decompress. This makes an archive, which is small but slow to restore lazily:

```
halite convert --codec zstd --level 19 --locality-block-size 4M web.save small.save
```

An image that is restored many times should be laid out by what its restores touch. Have some
restores write traces, with *-object halite,id=halite,trace-file=1.trace,record-ms=5000*. Then
repack the image, and compare what another run would cost before and after:

```
halite convert --trace 1.trace --trace 2.trace web.save template.save
halite inspect --trace 3.trace web.save
halite inspect --trace 3.trace template.save
```

# SEE ALSO

*halite*(1), *halite-inspect*(1), *halite-verify*(1)
