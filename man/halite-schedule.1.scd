halite-schedule(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-schedule - checkpoint, push and prune a domain at set times

# SYNOPSIS

*halite schedule* _DOMAIN_ *--every* _TIME_ | *--at* _HH:MM_ [_OPTIONS_]

*halite schedule* [_DOMAIN_]

*halite schedule* _DOMAIN_ *--run* | *--remove*

# DESCRIPTION

Sets a domain's schedule, shows it or all of them, runs it now, or removes it. Setting it checks the
domain, and tries the remote with the key. *halite-serve*(1) then starts the runs. Each one:

. takes a checkpoint called auto-_DATE_, which with *--push* ends in six hexadecimal digits for the host and the domain;
. pushes the checkpoints called auto-\* that the remote lacks, unless its rules would delete them at once, or their memory has stayed in another bucket;
. verifies a share of the domain's checkpoints there;
. prunes those called auto-\* there, if this host pushed them, and then here.

No other checkpoint is pushed or deleted. *Nothing is deleted at either end* unless every push has
worked, and the newest checkpoint at the remote has passed; nor while one is dated in the future, or by a run that could not quiesce the guest. So checkpoints pile up
here while the remote is away, and the first run that reaches it catches up. A remote that has been
pushed to and is now empty, as when it is not mounted, fails the run.

A run that fails makes *halite-status*(1) exit with 1 until a later one has not. So does a time of two periods and
6 hours without a success, as when a run hangs or stays postponed. Under systemd, for root, each
run is the unit *halite-checkpoint@*_UUID_*.service*, which fails with it and has its messages. Otherwise
those are in the service's log, and after a reboot any *halite* command starts the service again, as
from an @reboot line of *crontab*(5).

A push holds up commands that change the domain's checkpoints. To restore meanwhile, end the run: stop its unit, or
send it SIGTERM. After the domain or the host has been renamed, what was pushed before is no longer pruned; use *halite-prune*(1).

# WHEN A RUN IS DUE

The domain is shut off
	It is checkpointed if its disks have changed since the last run.

It is parked
	If its disks have changed, it is woken, checkpointed and parked again, once it is idle.

It has been saved otherwise, as by *virsh managedsave*
	If its disks have changed, the run is _postponed_, which is no failure. It is tried every
	5 minutes until the guest runs again.

With *--disks-only*, the guest cannot be quiesced
	The disks are taken without it, described as "not quiesced", and pushed. The run fails.

The last run is still under way
	That time is skipped. *--run* waits.

The host is down
	One run makes up for all that were missed or cut short, 5 minutes after the boot.

# OPTIONS

*--every* _TIME_
	How often, such as 15m, 6h, 1d or 1w. The default is 1d. Without *--at*, it counts from now.

*--at* _HH:MM_
	A local time of day at which it runs, such as 02:30 or 11pm. Every so many whole days, it
	begins with the next such time and follows daylight saving time.

*--push* _URL_
	The remote, as for *halite-push*(1). The present *AWS\_\** and proxy variables, *HOME* and
	*PATH* are stored for the runs, but no AWS keys: each run reads those from the profile, or
	gets them from its *credential\_process*. See *halite-s3*(7). Nor are a proxy's user and
	password stored. A run takes them from its own environment, if that names the same proxy:
	add an *EnvironmentFile=* with *systemctl edit halite-checkpoint@.service*.

*--key-file* _FILE_
	Encrypt with this key. Only its path is stored, so the file has to stay.

*--verify* _PERCENT_
	Read back so much at each run, as *halite verify --share* does.

*--bwlimit* _SIZE_
	As for *halite-push*(1).

*--keep-last*, *--keep-hourly*, *--keep-daily*, *--keep-weekly*, *--keep-monthly*, *--keep-yearly* _N_
	What to keep on this host, as for *halite-prune*(1). If none is given: 24 hourly, 7 daily and
	4 weekly ones.

*--remote-keep-last*, *--remote-keep-hourly*, *--remote-keep-daily*, *--remote-keep-weekly*, *--remote-keep-monthly*, *--remote-keep-yearly* _N_
	What to keep at _URL_. If none is given, nothing is deleted there.

*--disks-only*, *--no-quiesce*, *--skip-disk* _TARGET_, *--trace-ms* _N_
	As for *halite-checkpoint*(1).

*--force*
	Replace the schedule that the domain has. None of its settings is carried over.

*--run*
	Run it now. A domain that has no schedule is checkpointed, and pruned by the *--keep-* rules
	that are given; for one that has, those are ignored.

*--remove*
	Remove it, also from a domain that has been undefined. The checkpoints stay.

*--json*
	See JSON below.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# THE HOURLY TIMER

```
systemctl enable --now halite-checkpoint@db.timer
```

This starts the same unit, which runs *halite schedule --run*, each hour. Give the UUID of a domain whose name
systemd does not take. For a domain without a schedule, *systemctl edit* changes the timer's
*OnCalendar*, or the rules in *halite-checkpoint@db.service*:

```
[Service]
Environment="KEEP=--keep-last 3 --keep-daily 30"
```

A domain that has a schedule needs no timer, and the schedule's rules cover the timer's checkpoints too.

# JSON

The object has *schedules*, whose elements have the following. Times are in UTC, or null.

*name*, *uuid*
	The domain's.

*every\_s*, *at*, *disks\_only*, *no\_quiesce*, *skip\_disks*, *trace\_ms*, *keep*
	The settings. *keep* has a count for each rule, such as *daily*.

*remote*
	Null, or *url*, *key\_file*, *bwlimit\_bytes*, *verify\_percent* and *keep*.

*next\_run*, *last\_success*, *last\_push*
	Times.

*last\_run*
	Null, or *started*, *ended*, *message* and *outcome*, which is *running*, *succeeded*,
	*postponed*, *failed* or *interrupted*.

*error*
	Null, unless the last run has failed or was interrupted, a run is 15 minutes overdue, none has succeeded for long, or the
	schedule cannot be read.

With *--run*, the object has *domain*, *uuid*, *outcome*, *message*, and *checkpoint*, which is a name or
null. For each step that was taken it has what that command prints: *push*, *verify* (its *results*),
*remote\_prune* and *prune*.

# FILES

_/var/lib/halite/schedules/_
	Each domain's schedule, and the record of its last run.

# SEE ALSO

*halite*(1), *halite-checkpoint*(1), *halite-push*(1), *halite-prune*(1), *halite-status*(1), *halite-verify*(1)
