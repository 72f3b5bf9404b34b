/*
 * What is behind a RAM block, and who else can reach it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ram_addr.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "system/hostmem.h"
#include "backing.h"
#include "hooks.h"
#include "object.h"

#include <halite/host/memfile.h>

#define TYPE_BACKEND_FILE "memory-backend-file"
#define TYPE_BACKEND_MEMFD "memory-backend-memfd"

/* NULL unless @owner is a backend with a path.  The caller frees it. */
static char *backend_path(Object *owner)
{
    return object_dynamic_cast(owner, TYPE_BACKEND_FILE)
           ? object_property_get_str(owner, "mem-path", NULL) : NULL;
}

/*
 * A private hugetlb page cannot be taken out of its mapping and put back, so
 * the guest's touches could not be seen.  But a file that QEMU makes for
 * itself, with no name, is just as private when its mapping is shared.
 */
bool qemu_halite_backend_is_better_shared(Object *backend)
{
    g_autofree char *path = backend_path(backend);
    bool better;
    int dir;

    if (!qemu_halite_get(NULL)) {
        return false;
    }
    if (object_dynamic_cast(backend, TYPE_BACKEND_MEMFD)) {
        return object_property_get_bool(backend, "hugetlb", NULL);
    }
    /* Given a directory, QEMU makes such a file there */
    dir = path ? open(path, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    if (dir < 0) {
        return false;
    }
    better = halite_memfile_is_hugetlb(dir);
    close(dir);
    return better;
}

static bool block_is_anonymous(RAMBlock *rb)
{
    /* RAM_PREALLOC could be anything, but this one is whole heap pages */
    bool foreign = (rb->flags & RAM_PREALLOC) &&
                   !g_str_equal(memory_region_name(rb->mr), "tpm-ppi");

    return rb->fd < 0 && !foreign &&
           !(rb->flags & (RAM_SHARED | RAM_GUEST_MEMFD));
}

struct halite_mapping qemu_halite_backing_describe(RAMBlock *rb)
{
    Object *owner = memory_region_owner(rb->mr);
    Object *backend = object_dynamic_cast(owner, TYPE_MEMORY_BACKEND);
    g_autofree char *path = backend_path(owner);
    int shared_fd = qemu_ram_is_shared(rb) ? rb->fd : -1;

    return (struct halite_mapping) {
        .host = rb->host,
        .anonymous = block_is_anonymous(rb),
        .preallocated = backend && MEMORY_BACKEND(backend)->prealloc,
        .shared_fd = shared_fd,
        .shared_offset = rb->fd_offset,
        .hugetlb = shared_fd >= 0 && rb->page_size == HALITE_HUGE_BYTES,
        .named = shared_fd >= 0 && path &&
                 !g_file_test(path, G_FILE_TEST_IS_DIR),
    };
}

bool qemu_halite_backing_can_be_lazy(RAMBlock *rb, Error **errp)
{
    struct halite_mapping mapping = qemu_halite_backing_describe(rb);
    struct halite_error why;

    if (mapping.anonymous) {
        return true;
    }
    if (rb->fd < 0 || (rb->flags & (RAM_GUEST_MEMFD | RAM_READONLY))) {
        error_setg(errp, "RAM block \"%s\" is neither private anonymous "
                   "memory nor a writable file in memory", rb->idstr);
    } else if (rb->page_size > HALITE_HUGE_BYTES) {
        error_setg(errp, "RAM block \"%s\" has hugetlb pages of %zu MiB; use "
                   "pages of 2 MiB", rb->idstr, (size_t)(rb->page_size / MiB));
    } else if (mapping.shared_fd < 0) {
        error_setg(errp, "RAM block \"%s\" is backed by a file and not shared; "
                   "use anonymous memory, or a memfd", rb->idstr);
    } else if (!halite_memfile_suits(&mapping, rb->used_length, &why)) {
        error_setg(errp, "RAM block \"%s\": %s", rb->idstr, why.message);
    } else {
        return true;
    }
    return false;
}
