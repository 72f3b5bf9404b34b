/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A checkpoint that clones are made from, opened and checked. */
#ifndef HALITE_OPS_CLONE_TEMPLATE_H
#define HALITE_OPS_CLONE_TEMPLATE_H

#include "halite/catalogue/image-file.h"
#include "halite/ops/history/history.h"
#include "halite/ops/transfer/remote-template.h"
#include "halite/virt/save-file.h"

/* What a user can ask of new clones. */
struct clone_options {
    const char *uri;
    const char *overlay_dir; /* Or NULL. */
    struct pull_options pull;
    bool live;         /* The operand is a running domain. */
    bool pulls_memory; /* Of a URL, before any clone starts. Not for the user to set. */
    bool ephemeral, is_private, paused, keep_clock, trust_disks, wait;
    bool may_boot;          /* Takes a checkpoint without memory too. */
    bool allows_duplicates; /* Of what a guest's identity is made of. */
};

/* Constant once opened, and then for any thread but for its XML trees. */
struct clone_template {
    virConnect *connection;
    struct history *history; /* NULL for a file. Its lock is held until the release. */
    bool is_fork;            /* Its checkpoint is only for these clones. */
    uint64_t pause_us;       /* Of the parent of a fork. */
    char *label;             /* What to call it. */
    char *domain;            /* What its domain is called. */
    struct save_file *file; /* Each frozen disk in its XML is an overlay that is yet to be named. */
    GPtrArray *disks;       /* Of struct halite_disk. */
    struct overlay_maker *overlays;
    struct remote_template *remote; /* NULL unless the image is index-only. */
    struct image_file *image;
    struct halite_fd_server *fd_server; /* Of its ancestors. */
    char *firmware; /* In place of those two, if it has no memory; from firmware_export(). */
    bool has_key;   /* Once it is pinned, so that its clones' managed saves may refer to it. */
    struct halite_id key;
};

/* `operand` is DOMAIN@NAME, a URL or a file; or with `live`, a domain, which is only checked. */
struct clone_template *template_open(const char *operand, const struct clone_options *options,
                                     struct halite_error *err);

/* With `live`, this takes the checkpoint. Until then, there is no file, image or disk. */
bool template_fork(struct clone_template *t, struct halite_error *err);

/* Fails if the machine has a device that clones can neither share nor get one each of. */
bool template_check_devices(xmlDoc *machine, const char *label, struct halite_error *err);

/* Keeps it from being deleted while libvirt knows any of these UUIDs. */
bool template_pin(struct clone_template *t, const GPtrArray *uuids, struct halite_error *err);

/* If its memory is in a bucket: has that fetched for the clones of these names. */
bool template_start_fetcher(const struct clone_template *t, const GPtrArray *names, bool is_private,
                            struct halite_error *err);

/* Once libvirt has every clone that it is going to get: lets other commands at the checkpoint. */
void template_release(struct clone_template *t);

void clone_template_free(struct clone_template *t);
DEFINE_AUTO(clone_template)

#endif
