/*
 * What the files of the Halite plugin share
 *
 * The plugin holds only what needs QEMU's internals; libhalite and the
 * restore engine do the rest, on threads that never take the BQL.  Every
 * function here needs the BQL unless it says otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_PLUGIN_H
#define QEMU_MIGRATION_HALITE_PLUGIN_H

#include "qapi/qapi-types-halite.h"
#include "qom/object.h"

#include <halite/base/io.h>
#include <halite/base/output.h>
#include <halite/capture/save.h>
#include <halite/host/collapse.h>
#include <halite/host/populated.h>
#include <restore-daemon/client/restore.h>

/* object.c */

#define TYPE_HALITE "halite"
OBJECT_DECLARE_SIMPLE_TYPE(Halite, HALITE)

/* The properties, which are constant once the object is complete. */
struct Halite {
    Object parent;

    HaliteCodec codec;
    uint32_t level;
    uint64_t memory_block_size;
    uint64_t locality_block_size;
    char *daemon;
    uint32_t daemon_timeout_ms;
    HaliteRestoreMode restore;
    bool verify;
    uint32_t retry_ms;
    uint32_t record_ms;
    char *trace_file;
    bool fill;
    bool readahead;
    bool throttle;
    bool io_uring;
};

Halite *halite_get(Error **errp);
struct halite_layout halite_get_layout(const Halite *h);
struct halite_daemon halite_get_daemon(const Halite *h);

/* Pass on an error of libhalite.  Returns false. */
bool halite_propagate(Error **errp, const struct halite_error *err);

/* guest.c */

/* Guest RAM as libhalite sees it.  It holds references to all of it. */
typedef struct HaliteGuest {
    struct halite_machine *machine;
    GArray *mappings;           /* struct halite_mapping, by RAM block */
    GPtrArray *regions;         /* MemoryRegion, likewise */
    GArray *cpu_threads;        /* uint32_t, by vCPU */
} HaliteGuest;

/* All the RAM that a migration would send. */
HaliteGuest *halite_guest_new(Error **errp);
/* The RAM that @image names, in its order and resized to fit it. */
HaliteGuest *halite_guest_new_for_image(const struct halite_machine *image,
                                        Error **errp);
void halite_guest_free(HaliteGuest *guest);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(HaliteGuest, halite_guest_free)

struct halite_ram halite_guest_ram(const HaliteGuest *guest);
struct halite_cpu_threads halite_guest_cpu_threads(const HaliteGuest *guest);

/* Add the guest-physical map and the vCPUs, which must be stopped. */
bool halite_guest_describe(HaliteGuest *guest, Error **errp);

/* With dirty logging on: whether QEMU wrote to RAM since the last call. */
bool halite_guest_take_dirty(const HaliteGuest *guest);

/* Whether RAM allows a lazy save or restore now. */
bool halite_ram_can_be_lazy(Error **errp);

/* cpu.c */

struct halite_cpu halite_cpu_get_paging(CPUState *cs);
/* Whether KVM holds guest pages for a nested guest.  Synchronise first. */
bool halite_cpu_is_nested(CPUState *cs);
/* Make the guest touch its code again, as it will after a restore. */
void halite_cpu_forget_code(void);

/* devices.c */

bool halite_devices_can_save(Error **errp);
bool halite_devices_save(struct halite_machine *machine, Error **errp);
bool coroutine_fn halite_devices_load(const struct halite_machine *machine,
                                      Error **errp);

/* collapse.c */

/* Regain huge pages in the background.  Takes both arguments. */
void halite_collapse_start(HaliteGuest *guest, uint64_t *spared);
void halite_collapse_stop(void);
bool halite_collapse_is_active(void);

/* save.c */

typedef struct HaliteSaveArgs {
    HaliteSaveKind kind;
    int fd;                         /* Borrowed; -1 for a trace */
    struct halite_output *output;   /* Borrowed; optional */
    int uffd;                       /* Borrowed; -1 to save in place */
    uint32_t trace_ms;
    int64_t stopped_at_us;
    const char *reason;             /* Why a halite-save is not lazy */
    /* Called from another thread when halite_save_end() is due */
    void (*done)(void *opaque);
    void *opaque;
} HaliteSaveArgs;

/* Returns a userfaultfd if RAM can be set aside, or -1. */
int halite_save_open_uffd(Halite *h, Error **errp);

/*
 * Capture the stopped guest.  Returns whether the save is under way, and
 * sets *lazy to whether the guest may run meanwhile.
 */
bool halite_save_begin(const HaliteSaveArgs *args, bool *lazy, Error **errp);
/* Note that the guest's pause, as far as Halite is to blame, is over. */
void halite_save_end_pause(void);
bool halite_save_end(Error **errp);
/* The save under way, or NULL. */
struct halite_save *halite_save_current(void);
void halite_save_get_info(HaliteSaveInfo *info);

/* Keep the order that a restore learnt, for later saves.  Takes @order. */
void halite_save_carry_order(struct halite_trace *order,
                             const struct halite_machine *machine);

/* incoming.c */

/* The record of the one restore that a QEMU can have. */
HaliteRestoreInfo *halite_restore_info(void);
void halite_restore_set_status(HaliteStatus status, const char *cause);
void halite_restore_get_info(HaliteRestoreInfo *info);

/* eager.c; @fd is the regular file behind @f, or -1 */

bool coroutine_fn halite_eager_load(Halite *h, QEMUFile *f, int fd,
                                    Error **errp);
void halite_eager_update_info(HaliteRestoreInfo *info);

/* lazy.c */

/* On failure, *try_eager says whether an eager load could still work. */
bool coroutine_fn halite_lazy_load(Halite *h, int fd, bool *try_eager,
                                   Error **errp);
bool halite_lazy_is_active(void);
void halite_lazy_update_info(HaliteRestoreInfo *info);

/*
 * Hurry any lazy restore.  Returns 1 once RAM is whole, 0 until then, and
 * -1 if part of it is lost.
 */
int halite_lazy_finish(Error **errp);

/* Whether a worker that was given up on could still write to RAM. */
bool halite_lazy_has_stray_worker(void);

#endif
