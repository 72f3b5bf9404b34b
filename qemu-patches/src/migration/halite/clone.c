/*
 * A guest whose RAM is a private mapping of a template
 *
 * The rest of QEMU still takes that RAM for anonymous memory, from which it
 * differs in one way: what is discarded does not come back as zeros.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramlist.h"
#include "hw/boards.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/lockable.h"
#include "qemu/madvise.h"
#include "qemu/main-loop.h"
#include "system/hostmem.h"
#include "backing.h"
#include "clone.h"
#include "daemon.h"
#include "libvirt.h"

/* libvirt makes the file just before it migrates.  An older one is stale */
#define HALITE_MANAGED_SAVE_AGE_US (30 * G_USEC_PER_SEC)

typedef struct HaliteSharedBlock {
    uint8_t *host;
    size_t bytes;
    uint32_t first_page;            /* In the template */
} HaliteSharedBlock;

/* Set once, while discarding is disabled.  The blocks are under the lock. */
static struct halite_template_client *template_client;
static QemuMutex blocks_lock;
static GArray *blocks;

/* Set once, before any save.  Never logged, since it opens the template. */
static struct halite_id *template_key;
static int64_t restored_us;

static HostMemoryBackend *backend_at(void *host)
{
    ram_addr_t offset;
    Object *owner = memory_region_owner(memory_region_from_host(host, &offset));

    return (HostMemoryBackend *)object_dynamic_cast(owner, TYPE_MEMORY_BACKEND);
}

static int check_block(RAMBlock *rb, void *errp)
{
    struct halite_mapping mapping = qemu_halite_backing_describe(rb);
    HostMemoryBackend *backend = backend_at(mapping.host);

    if (!qemu_ram_is_migratable(rb)) {
        return 0;
    }
    if (!mapping.anonymous) {
        error_setg(errp, "guest RAM is shared or hugetlb memory");
    } else if (mapping.preallocated) {
        error_setg(errp, "guest RAM is to be preallocated");
    } else if (backend && backend->policy != HOST_MEM_POLICY_DEFAULT) {
        error_setg(errp, "guest RAM is bound to host nodes");
    } else {
        return 0;
    }
    return -1;
}

bool qemu_halite_clone_can_share(Error **errp)
{
    return !qemu_ram_foreach_block(check_block, errp);
}

/* What QEMU asked of the mapping that has been replaced */
static void advise_again(const HaliteSharedBlock *block)
{
    HostMemoryBackend *backend = backend_at(block->host);

    qemu_madvise(block->host, block->bytes, QEMU_MADV_DONTFORK);
    if (!machine_dump_guest_core(current_machine) ||
        (backend && !backend->dump)) {
        qemu_madvise(block->host, block->bytes, QEMU_MADV_DONTDUMP);
    }
    if (backend ? backend->merge : machine_mem_merge(current_machine)) {
        qemu_madvise(block->host, block->bytes, QEMU_MADV_MERGEABLE);
    }
}

/* The index of the block that holds @host, or -1. */
static int find_block_locked(const uint8_t *host)
{
    for (unsigned i = 0; i < blocks->len; i++) {
        HaliteSharedBlock *block = &g_array_index(blocks, HaliteSharedBlock, i);

        if (host >= block->host && host < block->host + block->bytes) {
            return i;
        }
    }
    return -1;
}

static void block_removed(RAMBlockNotifier *n, void *host, size_t size,
                          size_t max_size)
{
    int index;

    QEMU_LOCK_GUARD(&blocks_lock);
    index = find_block_locked(host);
    if (index >= 0) {
        g_array_remove_index_fast(blocks, index);
    }
}

void qemu_halite_clone_begin(struct halite_template_client *client,
                             struct halite_ram ram)
{
    static RAMBlockNotifier notifier = { .ram_block_removed = block_removed };

    qemu_mutex_init(&blocks_lock);
    blocks = g_array_new(false, false, sizeof(HaliteSharedBlock));
    for (size_t i = 0; i < ram.machine->block_count; i++) {
        const struct halite_ram_block *source = &ram.machine->blocks[i];
        HaliteSharedBlock block = {
            .host = ram.mappings[i].host,
            .bytes = source->page_count * HALITE_PAGE_BYTES,
            .first_page = source->first_page,
        };

        if (halite_template_covers(halite_template_client_template(client),
                                   source)) {
            advise_again(&block);
            g_array_append_val(blocks, block);
        }
    }
    ram_block_notifier_add(&notifier);
    template_client = client;
}

void qemu_halite_clone_set_key(const struct halite_id *key)
{
    if (template_client) {
        template_key = g_memdup2(key, sizeof(*key));
        restored_us = g_get_real_time();
    }
}

/* The object cannot be deleted under a migration, so @daemon stays valid. */
static bool may_refer_to_template(struct halite_daemon *daemon)
{
    Halite *h;

    BQL_LOCK_GUARD();
    h = qemu_halite_get(NULL);
    if (!template_key || !h || h->restore != HALITE_RESTORE_MODE_AUTO ||
        !qemu_halite_libvirt_is_parent()) {
        return false;
    }
    *daemon = qemu_halite_daemon_get(h);
    return qemu_halite_libvirt_has_managed_save(
        MAX(restored_us, g_get_real_time() - HALITE_MANAGED_SAVE_AGE_US));
}

bool qemu_halite_clone_get_parent(const struct halite_verify_observer *observer,
                                  struct halite_parent *parent)
{
    struct halite_daemon daemon;
    struct halite_error err;

    if (!may_refer_to_template(&daemon)) {
        return false;
    }
    if (!halite_saved_clone_get_parent(template_client, &daemon, template_key,
                                       observer, parent, &err)) {
        warn_report("halite: all of the clone's memory is saved, because its "
                    "template cannot be used: %s", err.message);
        return false;
    }
    return true;
}

bool qemu_halite_clone_is_managed_save(int fd)
{
    uint8_t raw[HALITE_PREAMBLE_BYTES];
    ssize_t length = pread(fd, raw, sizeof(raw), lseek(fd, 0, SEEK_CUR));
    struct halite_preamble preamble;
    struct halite_error ignored;    /* Whoever reads the image will meet it */

    return length > 0 &&
           halite_preamble_decode(raw, length, &preamble, &ignored) &&
           preamble.required_features == HALITE_FEATURE_ANCESTORS &&
           preamble.optional_features & HALITE_OPTIONAL_TEMPLATE_KEY &&
           qemu_halite_libvirt_is_parent() &&
           qemu_halite_libvirt_has_managed_save(0);
}

void qemu_halite_clone_describe(struct halite_mapping *mapping)
{
    int index;

    if (!template_client) {
        return;
    }
    QEMU_LOCK_GUARD(&blocks_lock);
    index = find_block_locked(mapping->host);
    if (index >= 0) {
        mapping->anonymous = false;
        mapping->tmpl = halite_template_client_template(template_client);
        mapping->tmpl_page =
            g_array_index(blocks, HaliteSharedBlock, index).first_page;
    }
}

bool qemu_halite_clone_discard(uint8_t *host, size_t length)
{
    if (!template_client) {
        return false;
    }
    /* Held throughout, since one discard would unregister another's range */
    QEMU_LOCK_GUARD(&blocks_lock);
    if (find_block_locked(host) < 0) {
        return false;
    }
    halite_template_client_discard(template_client, host, length);
    return true;
}
