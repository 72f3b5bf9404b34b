/*
 * The halite object and its properties
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_OBJECT_H
#define QEMU_MIGRATION_HALITE_OBJECT_H

#include "qapi/qapi-types-halite.h"
#include "qom/object.h"

#include <halite/write/pack.h>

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
    HaliteUnpackMode unpack;
    bool verify;
    uint32_t retry_ms;
    HaliteErrorPolicy error_policy;
    bool has_record_ms;
    uint32_t record_ms;
    char *trace_file;
    bool fill;
    bool huge_fill;
    bool readahead;
    bool throttle;
    bool io_uring;
};

Halite *qemu_halite_get(Error **errp);
struct halite_layout qemu_halite_get_layout(const Halite *h);

/* The object cannot be deleted between these. */
void qemu_halite_use_begin(void);
void qemu_halite_use_end(void);

#endif
