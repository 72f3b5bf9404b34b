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
#include "qemu/lockable.h"
#include "qemu/madvise.h"
#include "system/hostmem.h"
#include "backing.h"
#include "clone.h"

typedef struct HaliteSharedBlock {
    uint8_t *host;
    size_t bytes;
    uint32_t first_page;            /* In the template */
} HaliteSharedBlock;

/* Set once, while discarding is disabled.  The blocks are under the lock. */
static struct halite_template_client *template_client;
static QemuMutex blocks_lock;
static GArray *blocks;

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

        if (halite_template_suits(source)) {
            advise_again(&block);
            g_array_append_val(blocks, block);
        }
    }
    ram_block_notifier_add(&notifier);
    template_client = client;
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
