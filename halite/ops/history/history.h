/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a command on checkpoints works on: a catalogue, and its domain as libvirt has it. */
#ifndef HALITE_OPS_HISTORY_HISTORY_H
#define HALITE_OPS_HISTORY_HISTORY_H

#include "halite/catalogue/catalogue.h"
#include "halite/disk/layer-file.h"
#include "halite/virt/disks.h"

struct history {
    virConnect *connection; /* NULL if libvirt is not there, and nothing is to be changed. */
    char *root;
    struct halite_catalogue *catalogue;
    struct halite_checkpoint *checkpoint; /* The one that was named, or NULL. */
    struct halite_checkpoint *kept;       /* What a restore has made of the old state, or NULL. */
    struct domain_lock *lock;
    GArray *layer_locks; /* File descriptors, while a job runs. */
    bool is_temporary;   /* The catalogue only stands in for one that cannot be written. */

    /* As of history_refresh(). */
    virDomain *domain; /* NULL if libvirt knows none of this UUID. */
    xmlDoc *live;      /* NULL unless it is running or paused. */
    xmlDoc *defined;   /* NULL unless it is persistent. */
};

bool history_refresh(struct history *h, struct halite_error *err);

/* The domain as it runs, or else as it is defined; or NULL. */
xmlDoc *history_machine(const struct history *h);

/* Gives a description from earlier the name that the domain has now. */
void history_give_name(const struct history *h, xmlDoc *doc);

/* The top layer of a disk in `doc`; NULL if it has none, or if `doc` is. */
char *history_top(const struct history *h, xmlDoc *doc, const char *target);

/*
 * Appends the local layers of a <disk>, without stamps. A layer that has been merged into the one
 * above it is left out, though the XML may still list it. Returns how many were. `disk` may be
 * NULL.
 */
guint history_read_chain(const struct history *h, xmlNode *element, struct halite_disk *disk);
/* That for each <disk> that matches, as struct halite_disk. `doc` may be NULL. */
GPtrArray *history_read_disks(const struct history *h, xmlDoc *doc, const char *xpath);

/* A checkpoint that is not yet in the catalogue. Without a name, it gets one from the time. */
struct halite_checkpoint *history_new_checkpoint(const struct history *h, const char *name,
                                                 const char *description, uint64_t created_us,
                                                 struct halite_error *err);
/* Whether a checkpoint that is not deleted has this name, which may be NULL. */
bool history_can_replace(const struct history *h, const char *name);
/* halite_catalogue_check_name(), for a command whose `option` would replace such a checkpoint. */
bool history_check_name(const struct history *h, const char *name, const char *option,
                        struct halite_error *err);
/* `stem`, with a number if a checkpoint has that name. */
char *history_unused_name(const struct history *h, const char *stem);
/* That for the time, between `prefix` and `suffix`. */
char *history_name_from_time(const struct history *h, const char *prefix, uint64_t time_us,
                             const char *suffix);
/* Puts the domain's definition, if it has one, in the checkpoint's directory. */
bool history_store_definition(const struct history *h, const struct halite_checkpoint *checkpoint,
                              struct halite_error *err);
/* Notes the size and time that each of its local layers has now. */
void history_stamp_layers(const struct halite_checkpoint *checkpoint);

/*
 * Puts an overlay that no catalogue claims on the host's record; see catalogue/overlays.h. A user
 * who has no access to that goes without.
 */
bool overlay_record(virConnect *connection, const char *path, const char *backing,
                    struct halite_error *err);

/* Gives the definition's disk the chain of `model`, from `top` down, and refreshes. */
bool history_define_disk(struct history *h, const char *target, xmlNode *model, const char *top,
                         struct halite_error *err);

#endif
