halite-push(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-push - copy a checkpoint, with its disks, to a directory or to S3

# SYNOPSIS

*halite push* [_OPTIONS_] _DOMAIN_[@_NAME_]|_FILE_ _URL_

# DESCRIPTION

Copies a checkpoint's memory, disks, UEFI variables, TPM state and definition, and
the read-only media and kernel that its domain uses. *halite-pull*(1) brings it
to any host. The guest may run meanwhile; other changes to its catalogue wait.

With _DOMAIN_ alone, it pushes each of that domain's checkpoints that _URL_ lacks, oldest first.
One that cannot be pushed does not stop the others, and makes the exit status 1. If a file has
the domain's name, that file is meant; give the domain's UUID then.

One _URL_ holds any number of checkpoints, of any domains, and stores what they
share once. Only what it lacks is sent, in 4 MiB chunks for disks, so a push that was
interrupted continues where it was. The checkpoint appears whole or not at all, and not if its memory
or a disk is found to be damaged, or a medium that it needs is missing.

Of two pushes of different checkpoints under one name, one succeeds and the other fails,
even if they run at the same moment.

On this host, a push reads the memory, to verify it, and all read-only media. Of each disk
it reads the images above the highest one that _URL_ has, or all of it if there is none.

What _URL_ has already is sent again if it is known or found to be damaged. Each push
reads some of it back, and 32 pushes of a domain read all that they keep using. What
a bucket's lifecycle rules have archived, or would take early, is renewed.

_URL_ is a directory, a file:// URL, or s3://_BUCKET_/_PATH_. A directory is made
if its parent exists, and what is in it is for its owner alone. A bucket must exist.
Its credentials, region and endpoint come from the *AWS\_\** variables and profile
files, as for the AWS CLI; *halite-s3*(7) lists them.

# OPTIONS

*--name* _NAME_
	What to call a _FILE_. The default is its own name, without the extension.

*--force*
	Replace another checkpoint of that name, and send everything again. That also
	repairs at once all that has been damaged in _URL_. A medium that is missing is
	left out.

*--key-file* _FILE_
	Encrypt and authenticate everything but the checkpoint's name. _FILE_ has 64
	hexadecimal digits, as from *openssl rand -hex 32*, or 32 random bytes; a
	password will not do. All checkpoints at one _URL_ have the same key, or none. A
	file of 32 bytes that reads as text counts as a password: it cannot start a new
	remote, but opens one that has that key.

*--bwlimit* _SIZE_
	Move at most so many bytes per second to and from _URL_, over all connections together. The
	least is 64k. Each unit is a power of 1024, so 10M is about 84 Mbit/s.

*--json*
	Print an object with *domain*, *uuid*, *name*, *url* and *sent\_bytes*. For a
	_DOMAIN_, *checkpoints* takes the place of *name*, and has such an object for each one sent.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-pull*(1), *halite-restore*(1), *halite-s3*(7)
