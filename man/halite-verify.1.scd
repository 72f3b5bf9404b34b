halite-verify(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-verify - check every byte of an image

# SYNOPSIS

*halite verify* [_OPTIONS_] _IMAGE_...

# DESCRIPTION

Checks every checksum, decompresses every block and holds it against the index,
on all processors. The first 20 damaged blocks are named on standard error.

_IMAGE_ is a Halite image, a libvirt save file that holds one, or *-* for
standard input. libvirt's own header and XML have no checksum.

# OPTIONS

*-q*, *--quiet*
	Say nothing of intact images.

*-h*, *--help*
	Show a summary of the options.

# ENVIRONMENT

*TMPDIR*
	Where a pipe or a compressed file is copied. The default is _/var/tmp_.

# EXIT STATUS

0 if every image is intact, 1 if one is not or cannot be read, 2 for misuse.

# SEE ALSO

*halite*(1), *halite-inspect*(1)
