halite-s3(7)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-s3 - settings and permissions for checkpoints in an S3 bucket

# DESCRIPTION

Every *halite*(1) command that takes a _URL_ also takes s3://_BUCKET_/_PATH_. The bucket must
exist, and the server's listings must show an object as soon as it has been put.

# SETTINGS

As for the AWS CLI, a variable wins over the profile. Values may be in quotes, and in the
files they may be followed by a comment. *sudo*(8) drops variables unless it is given *-E*.

*AWS\_ACCESS\_KEY\_ID*, *AWS\_SECRET\_ACCESS\_KEY*, *AWS\_SESSION\_TOKEN*
	The credentials. In the profile they have the same names in lower case.

*AWS\_REGION*, *AWS\_DEFAULT\_REGION*
	In the profile, *region*. The default is us-east-1.

*AWS\_ENDPOINT\_URL\_S3*, *AWS\_ENDPOINT\_URL*
	In the profile, *endpoint\_url*, also under *s3* in its *services*. The default is Amazon's.

*addressing\_style*
	Only in the profile, under *s3*: *path* or *virtual*. The default is *virtual* for Amazon if
	the bucket's name allows it, and otherwise *path*.

*AWS\_CA\_BUNDLE*
	In the profile, *ca\_bundle*. The default is the system's.

*AWS\_MAX\_ATTEMPTS*
	In the profile, *max\_attempts*. The default is 10.

*AWS\_PROFILE*, *AWS\_DEFAULT\_PROFILE*
	The profile to use. The default is *default*.

*AWS\_CONFIG\_FILE*, *AWS\_SHARED\_CREDENTIALS\_FILE*
	The defaults are _~/.aws/config_ and _~/.aws/credentials_.

*credential\_process*
	Only in the profile: a command that prints the credentials. It is used if no keys are set.

Halite asks no metadata service for credentials, and follows no redirect. For a role or SSO, let the
AWS CLI get them from another profile:

```
[default]
credential_process = aws configure export-credentials --profile my-role
```

The command prints JSON with *Version* 1, *AccessKeyId*, *SecretAccessKey*, and optionally
*SessionToken* and *Expiration*. It is run again 5 minutes before that time, or halfway to it if that
is later, and whenever the server refuses the credentials. While it fails, the old ones are used for as
long as they last. It gets 60 s, no input and no shell, and its errors are shown only on a terminal.

It runs as the user of the *halite* command, even for a worker that has given up root. So it is refused
if it is named in a file that a user other than that one and root can write.

During a lazy restore, a worker of *halite-serve*(1) reads the profile files, so it must be able to
see them. With a *HALITE\_CATALOGUE* of your own, that service is started by the command, and ends with
the command's systemd unit; use *--wait* there.

# PERMISSIONS

All commands
	s3:GetObject and s3:ListBucket.

*push*, *delete* and *prune*
	Also s3:PutObject, s3:DeleteObject, s3:ListBucketMultipartUploads,
	s3:ListMultipartUploadParts and s3:AbortMultipartUpload.

*push*, if a lifecycle rule archives objects
	Also s3:GetLifecycleConfiguration.

*verify* and *restore*, optionally
	s3:PutObject on _halite-damaged/_ and _locks/_, and s3:DeleteObject on _locks/_. With these,
	they note damage for the next push to repair, and keep a checkpoint's data from being deleted
	while a guest is restored from it.

*restore* and *clone*, to start a guest before its disks have arrived
	s3:PutObject and s3:DeleteObject on _halite-holds/_, and optionally s3:PutObject on
	_read-orders/_.

# LIFECYCLE RULES

A checkpoint lasts as long as the bucket's rules let a new object last, however old the objects
that it reuses are.

A push sends an object again if it has expired, or is in GLACIER, DEEP\_ARCHIVE or an archive tier.

If an object has an expiry date, or the bucket has a rule that archives, and the object was not
written today (UTC), the push has the server copy it onto itself, which makes it new. Failing that,
it sends the object again.

Only the bucket's configuration tells of a rule that archives. Without the permission to read
that, an object is sent again only once it has been archived.

# OBJECT LOCK

Every upload has a Content-MD5 header, so a bucket may have Object Lock. There, as with any
versioning, *halite-delete*(1) only hides objects, and the bucket's own rules free the space.

# THE CACHE

Memory that is restored from a bucket goes through a cache, which all guests and commands on the
host share. Each piece is fetched once between them.

*HALITE\_CACHE\_DIR*
	Where the cache is. The default is _/var/cache/halite_. It holds guest memory, encrypted if
	the remote is, and is not used if others can write to it. _fetch.log_ in it says why
	fetching fails.

*HALITE\_CACHE\_SIZE*
	The most that its images may take when they are complete. The default is 10G.

To make room, the images that were opened longest ago are removed, but none that is in use. An
image that does not fit is read without the cache. You can delete its files at any time, and a
damaged piece is fetched again. *halite-delete*(1) and *halite-prune*(1) also take what they free
out of their own host's cache.

# SEE ALSO

*halite*(1), *halite-push*(1), *halite-restore*(1), *halite-recover*(1), *halite-serve*(1)
