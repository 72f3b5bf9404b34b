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

_IN_ may be _DOMAIN_@_NAME_, for the memory of a checkpoint in the catalogue. Any
other incremental image needs its ancestors in the same directory. _OUT_ is always
self-contained.

_OUT_ appears whole or not at all, with mode 0600, and is never the same file as
_IN_. Either may be *-*, for standard input or output.

Streams that use XBZRLE, multifd without mapped-ram, postcopy, VFIO or
virtio-mem are refused, as are unfinished files.

# OPTIONS

*--to* _FORMAT_
	*halite*, the default; *qemu*, a stream for stock QEMU; or *raw*, a sparse
	file whose offsets are guest-physical addresses.

*--update-xml*
	Make the XML of a libvirt save file name the QEMU that suits _FORMAT_, as
	*halite-enable*(1) and *halite-disable*(1) do for a domain.

*-f*, *--force*
	Replace _OUT_ if it exists.

*--json*
	Print *input*, *output*, *format*, *ram_bytes* and *size_bytes* as JSON.
	_OUT_ must then not be *-*.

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
	what most of the traces touch comes first.

*--keep-duplicates*
	Store equal pages separately, and do not bring similar ones together.

# ENVIRONMENT

*TMPDIR*
	Where the guest's memory is unpacked, unless _IN_ is an uncompressed stream
	in a regular file. The default is _/var/tmp_.

# EXAMPLES

```
halite convert --update-xml stock.save web.save
halite convert --trace 1.trace --trace 2.trace web.save template.save
halite convert --to qemu --update-xml web.save stock.save
halite convert --to raw web.save web.mem
```

# SEE ALSO

*halite*(1), *halite-inspect*(1), *halite-verify*(1)
