halite-inspect(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-inspect - show what an image holds and how it is laid out

# SYNOPSIS

*halite inspect* [_OPTIONS_] _IMAGE_|[_URL_/]_DOMAIN_@_NAME_

# DESCRIPTION

Prints the machine, its RAM blocks, how much memory is zero or duplicated, the
traced working set, and the rest by codec, by source of order and by address space. It reads the index,
not the guest's memory, so it is quick and does not notice damaged blocks.

For a checkpoint, it starts with the domain, date, parent and disks.

_IMAGE_ is a Halite image, a libvirt save file that holds one, or *-* for
standard input.

A memory file in the catalogue, or in a copy of the catalogue, stands for its checkpoint,
with the disks that are on record.

# OPTIONS

*--json*
	Print JSON, the stable form for scripts. See JSON below.

*--blocks*
	List the locality blocks, which are the parts of the image that are read as one. With *--json*, also list each block's pages in
	stored order, which takes reading the whole image.

*--address* _ADDRESS_
	Show the block that holds a guest-physical address, such as 0x1f000 or 16M.

*--trace* _FILE_
	Show the blocks and bytes that a restore would read for this trace without
	read-ahead, and the share of their memory that it would use. This measures the layout
	and not the restore, which also reads ahead. May be repeated. *halite-convert*(1)
	shows how to record such a file; *halite-trace*(1) writes none.

*--map* _FILE_
	Draw guest memory as SVG; *-* is standard output. Memory is drawn twice, from left to
	right and then down. On the left, the colour says why a part is where it is in the
	image: it was traced, or follows user virtual, kernel virtual or physical order. On the
	right, it says where that is, from the start of the image to its end. A cell covers
	several pages and shows what most of the stored ones are, so a thinly scattered
	working set shows better in the bar underneath, which is the image itself.

*-f*, *--force*
	Replace the map if it exists.

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*-c*, *--connect* _URI_
	The libvirt that knows _DOMAIN_. Without one, the catalogue's names are used.

*-h*, *--help*
	Show a summary of the options.

# JSON

Later releases may add members, and will not remove or change these. Sizes, offsets and
addresses are whole numbers of bytes. In names, bytes that are not UTF-8 become U+FFFD.

## Groups of members

Three groups of members appear in several objects. The _totals_ of some locality blocks are:

*block\_count*
	How many blocks.

*memory\_bytes*
	The guest memory in them, duplicates included.

*duplicate\_bytes*
	The part of that which is stored as a reference to an equal page.

*stored\_bytes*
	What they take in the image.

An _origin_ says what gave blocks their order. It is *origin*, one of *access*, *user*,
*kernel*, *physical* and *random*. With *access* comes *vcpu*, a number or null. With *user*
and *kernel* comes *root*, the guest-physical address of the top page table.

A _location_ is *ram\_block*, a name, and *offset*, that of a page in this RAM block.

## The top level

It has the totals of all blocks, and:

*domain*, *uuid*
	The domain's name and UUID; null for a bare image.

*checkpoint*
	Null, or a checkpoint. One of a shut-off domain has no image, so only these three
	members appear.

*format\_version*, *id*
	The version of the format; the image's identity, in hexadecimal.

*image\_bytes*
	The size of the image, without libvirt's header.

*ancestors*, *borrowed\_bytes*
	The ids of the images that an incremental one refers to, and the size of the blocks that it takes from them.

*memory\_block\_bytes*, *locality\_block\_bytes*
	The sizes that it was packed with.

*compressor*
	The program that compressed the image as a whole, or null.

*libvirt*
	Null, or libvirt's *format*, *was\_running*, *payload\_offset* and *xml*.

*machine*, *vcpu\_count*, *device\_state\_bytes*
	The machine type, its vCPUs, and the size of QEMU's own state.

*ram\_bytes*, *zero\_bytes*
	All RAM blocks, and the part that is zero and not stored.

*ram\_blocks*
	For each, *name*, *bytes* and *zero\_bytes*.

*ranges*
	The guest-physical map: for each, *address*, *bytes* and a location.

*codecs*
	The totals for each of *none*, *lz4*, *zlib* and *zstd*.

*origins*
	The totals for each kind of origin; that of *access* is the traced working set.

*trace*
	*touches*, the length of the image's trace, and *vcpus*: for each, an origin and the totals.

*address\_spaces*
	For each that gave blocks their order, an origin and the totals.

## A checkpoint

*name*, *description*, *parent*
	Null for a file.

*created*
	RFC 3339; null for a file that does not record it.

*state*
	*running*, *paused* or *shut off*; or *disks*, if it holds only the disks.

*disks*
	For each, *target*, *capacity\_bytes*, *digest* or null, and *layers* from the top,
	each with *path* and *format*.

*left\_out*
	The targets of the disks that it does not cover.

## With --address

This adds *address*, an object with *address*, a location, and *block*. That is null for a
zero page, or else a _block_, which has an origin and:

*number*, *codec*
	Blocks count from 0, in the order of the file.

*offset*, *stored\_bytes*
	Where it is, from the start of the image. Blocks of ancestors are counted as if they
	followed its end.

*page\_count*, *duplicate\_count*
	The pages that it stores, and the further pages that equal them.

## With --blocks

This adds *blocks*. Each element is a block, with:

*unit\_count*
	How many parts are compressed separately.

*pages*
	In stored order: for each, a location and its guest-physical *address* or null; or
	null for a hidden page.

*duplicates*
	Likewise, with *of*, the index of the equal page in *pages*.

## With --trace

This adds *trace\_costs*, with an element for each file. It has the totals of the blocks that
hold any page of a touched memory block, and:

*file*
	The name as given.

*touches*, *zero\_touches*
	The memory blocks that it touches, and those of them that are all zero.

*runs*
	The groups of adjacent blocks among those read.

*used\_bytes*, *used\_share*
	The touched memory that is not zero; that over *memory\_bytes*, from 0 to 1.

# ENVIRONMENT

*TMPDIR*
	Where a pipe or a compressed file is copied. The default is _/var/tmp_.

# EXAMPLES

```
halite inspect --map web.svg web.save
halite inspect --json web.save | jq .origins.access.memory_bytes
```

# SEE ALSO

*halite*(1), *halite-convert*(1), *halite-verify*(1)
