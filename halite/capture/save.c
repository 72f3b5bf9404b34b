/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/capture/save.h"

#include <errno.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/base/window.h"
#include "halite/capture/parent.h"
#include "halite/guest/trace-aging.h"
#include "halite/host/memfile.h"
#include "halite/host/populated.h"

/* How often touches are collected, and how long a step of the walk yields after faults. */
#define TICK_US 4000

struct halite_save {
    /* Constant once started. */
    struct halite_save_request request;
    struct halite_freeze *freeze;
    struct halite_window window;

    /* The owner's. */
    pthread_t thread;
    bool has_thread;

    /* The save's thread's, and the owner's after joining it. */
    struct halite_trace fresh, traced, order;
    struct halite_hashes hashes;
    struct halite_error failure;
    bool has_hidden_holes; /* In RAM that is read in place. */

    /* Flags that publish nothing. */
    atomic_bool hurried, cancelled, over;

    /* Only the save's thread changes these; it does so under the lock. */
    pthread_mutex_t lock;
    struct halite_packer *packer;
    struct halite_pack_stats pack_stats; /* While there is no packer. */
};

static bool check_cancelled(struct halite_save *save, struct halite_error *err)
{
    return !save->cancelled || halite_fail(err, HALITE_CANCELLED, "cancelled");
}

/* Passes on what the guest has touched since the last call, and leaves it in save->fresh. */
static bool collect(struct halite_save *save, struct halite_error *err)
{
    struct halite_trace *fresh = &save->fresh;
    const struct halite_machine *machine = save->request.ram.machine;

    if (save->freeze && !save->request.guest_stopped) {
        halite_freeze_take_touches(save->freeze, fresh);
        halite_trace_name_cpus(fresh, save->request.cpu_threads);
    }
    return check_cancelled(save, err) &&
           halite_trace_append(&save->traced, machine, fresh, machine, err) &&
           (!save->packer || halite_packer_touch(save->packer, fresh->touches, fresh->count, err));
}

/* A guest that was not seen to run has not shown that it can do without any of its order. */
static bool settle_order(struct halite_save *save, struct halite_error *err)
{
    const struct halite_save_request *request = &save->request;
    const struct halite_machine *machine = request->ram.machine;
    struct halite_news news = { &save->traced, HALITE_SAW_ALL,
                                request->pack.layout.memory_block_bytes / HALITE_PAGE_BYTES };
    bool watched = request->trace_ms && save->window.started;

    return (!request->known_order ||
            halite_trace_append(&save->order, machine, request->known_order, machine, err)) &&
           (!watched || halite_trace_age(&save->order, machine, news, err));
}

static bool follow_window(struct halite_save *save, struct halite_error *err)
{
    while (collect(save, err)) {
        if (!halite_window_is_open(&save->window)) {
            return settle_order(save, err);
        }
        usleep(TICK_US);
    }
    return false;
}

static bool walk(struct halite_save *save, struct halite_error *err)
{
    for (bool done = false; !done;) {
        if (!collect(save, err) || !halite_packer_step(save->packer, &done, err)) {
            return false;
        }
        if (save->fresh.count && save->request.throttle && !save->hurried) {
            usleep(TICK_US);
        }
    }
    return true;
}

static void set_packer(struct halite_save *save, struct halite_packer *packer)
{
    struct halite_packer *old = save->packer;

    pthread_mutex_lock(&save->lock);
    if (old) {
        save->pack_stats = halite_packer_stats(old);
    }
    save->packer = packer;
    pthread_mutex_unlock(&save->lock);
    halite_packer_free(old);
}

/* Also chooses the key of the new hashes. */
static bool read_parent(struct halite_save *save, struct halite_parent *parent,
                        struct halite_error *err)
{
    const struct halite_increment *files = save->request.increment;

    if (files->parent_fd >= 0) {
        AUTO(halite_reader) *reader =
            halite_reader_open_file(files->parent_fd, lseek(files->parent_fd, 0, SEEK_CUR), err);

        if (!reader || !halite_parent_read(parent, reader, files->hashes_fd, err)) {
            return halite_fail_prefix(err, "the parent");
        }
    }
    save->hashes.key = parent->hashes.key;
    return parent->hashes.items || halite_hash_key_new(&save->hashes.key, err);
}

static bool write_image(struct halite_save *save, const struct halite_memory *memory,
                        struct halite_error *err)
{
    const struct halite_save_request *request = &save->request;
    __attribute__((cleanup(halite_parent_clear))) struct halite_parent parent = { 0 };
    struct halite_pack_options options = request->pack;

    if (request->increment) {
        if (!read_parent(save, &parent, err)) {
            return false;
        }
        options.parent = &parent;
    }
    options.hashes = options.parent ? &save->hashes : NULL;
    set_packer(save, halite_packer_new(request->fd, request->ram.machine, memory, &options, err));
    bool good = save->packer && halite_packer_survey(save->packer, err) &&
                follow_window(save, err) &&
                halite_packer_touch(save->packer, save->order.touches, save->order.count, err) &&
                walk(save, err) && halite_packer_finish(save->packer, err);

    set_packer(save, NULL);
    return good;
}

static const uint8_t *get_page(void *opaque, uint32_t page, uint8_t *scratch,
                               struct halite_error *err)
{
    const struct halite_save *save = opaque;
    const uint8_t *address = halite_ram_address(&save->request.ram, page);
    const struct halite_mapping *mapping =
        save->has_hidden_holes ? halite_ram_mapping(&save->request.ram, page) : NULL;

    if (!mapping || !mapping->hugetlb) {
        return address;
    }
    return halite_memfile_read(mapping, (uint64_t)(address - mapping->host), scratch,
                               HALITE_PAGE_BYTES, err)
               ? scratch
               : NULL;
}

static bool confirm(void *opaque, struct halite_error *err)
{
    const struct halite_save *save = opaque;

    return !save->request.confirm || save->request.confirm(save->request.opaque, err);
}

static bool write_in_place(struct halite_save *save, struct halite_error *err)
{
    const struct halite_ram *ram = &save->request.ram;
    AUTO_FREE uint64_t *populated = halite_bitmap_new(ram->machine->page_count, err);
    struct halite_memory memory = {
        .page = get_page,
        .populated = populated,
        .opaque = save,
        .confirm = confirm,
    };

    if (!populated) {
        return false;
    }
    save->has_hidden_holes = halite_memfile_hides_holes(ram);
    halite_ram_find_populated(ram, populated);
    return write_image(save, &memory, err);
}

static void give_ram_back(struct halite_save *save)
{
    const struct halite_suspended_restore *restore = TAKE(save->request.restore);

    if (save->freeze) {
        halite_freeze_thaw(save->freeze);
    }
    if (restore) {
        restore->resume(restore->opaque);
    }
}

static bool run_frozen(struct halite_save *save, struct halite_error *err)
{
    bool good;

    if (save->request.fd >= 0) {
        struct halite_memory memory = halite_freeze_memory(save->freeze);

        if (save->request.guest_stopped) {
            memory.release = NULL;
        }
        save->request.pack.packed = halite_freeze_packed(save->freeze);
        good = write_image(save, &memory, err);
    } else {
        halite_freeze_trace_only(save->freeze);
        good = follow_window(save, err);
        pthread_mutex_lock(&save->lock);
        save->pack_stats.traced_pages =
            save->traced.count * save->request.pack.layout.memory_block_bytes / HALITE_PAGE_BYTES;
        pthread_mutex_unlock(&save->lock);
    }
    give_ram_back(save);
    return good;
}

/* Readers look for the trailer at the end of the file, and one that is reused may be longer. */
static bool cut_tail(int fd, struct halite_error *err)
{
    off_t end = lseek(fd, 0, SEEK_CUR);
    struct stat status;

    return fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) || status.st_size <= end ||
           ftruncate(fd, end) == 0 ||
           halite_fail_errno(err, errno,
                             "cannot truncate the file "
                             "after the end of the image");
}

static bool commit(struct halite_save *save, struct halite_error *err)
{
    const struct halite_save_request *request = &save->request;

    /* Syncing can be slow, and until the rename a cancel still keeps the earlier file. */
    return request->fd < 0 || (cut_tail(request->fd, err) && halite_sync(request->fd, err) &&
                               check_cancelled(save, err) &&
                               (!request->output || halite_output_commit(request->output, err)));
}

static void *run(void *opaque)
{
    struct halite_save *save = opaque;
    struct halite_error err;

    if (!(save->freeze ? run_frozen(save, &err) : write_in_place(save, &err)) ||
        !commit(save, &err)) {
        save->failure = err;
    } else if (save->hashes.items) {
        /* The image is whole without them, and a reader can tell that they are not. */
        halite_hashes_write(save->request.increment->hashes_fd, &save->hashes, &err);
    }
    halite_hashes_clear(&save->hashes);
    halite_window_close(&save->window);
    save->over = true;
    if (save->request.done) {
        save->request.done(save->request.opaque);
    }
    return NULL;
}

struct halite_save *halite_save_start(const struct halite_save_request *request,
                                      struct halite_error *err)
{
    AUTO(halite_save) *save = halite_alloc(1, sizeof(*save), err);

    if (!save) {
        if (request->restore) {
            request->restore->resume(request->restore->opaque);
        }
        return NULL;
    }
    struct halite_layout *layout = &save->request.pack.layout;

    pthread_mutex_init(&save->lock, NULL);
    save->request = *request;
    save->pack_stats.total_pages = halite_machine_ram_pages(request->ram.machine);
    if (halite_ram_is_hugetlb(&request->ram)) {
        /* A fault wants a whole huge page, and should find all of it in one block. */
        layout->memory_block_bytes = HALITE_HUGE_BYTES;
        save->request.pack.keep_duplicates = true;
    }
    if (!halite_layout_settle(layout, err)) {
        return NULL;
    }
    int uffd = request->restore ? request->restore->uffd : request->uffd;

    if (uffd >= 0) {
        save->freeze = halite_freeze_new(&save->request.ram, uffd, request->restore,
                                         layout->memory_block_bytes / HALITE_PAGE_BYTES, err);
        if (!save->freeze || !halite_freeze_capture(save->freeze, err)) {
            return NULL;
        }
    }
    halite_window_init(&save->window, save->freeze ? request->trace_ms : 0);
    save->has_thread = halite_thread_start(&save->thread, "halite-save", run, save, err);
    return save->has_thread ? TAKE(save) : NULL;
}

static void join(struct halite_save *save)
{
    if (save->has_thread) {
        pthread_join(save->thread, NULL);
        save->has_thread = false;
    }
}

bool halite_save_wait(struct halite_save *save, struct halite_trace *order,
                      struct halite_error *err)
{
    join(save);
    if (save->failure.code != HALITE_OK) {
        *err = save->failure;
        return false;
    }
    *order = save->order;
    save->order = (struct halite_trace){ 0 };
    return true;
}

uint64_t *halite_save_sparse_chunks(const struct halite_save *save)
{
    uint32_t count = DIV_UP(save->request.ram.machine->page_count, HALITE_HUGE_PAGES);
    uint64_t *sparse = save->freeze ? halite_bitmap_new(count, IGNORE_ERROR) : NULL;

    for (uint32_t chunk = 0; sparse && chunk < count; chunk++) {
        if (halite_freeze_was_sparse(save->freeze, chunk * HALITE_HUGE_PAGES)) {
            bit_set(sparse, chunk);
        }
    }
    return sparse;
}

void halite_save_free(struct halite_save *save)
{
    if (!save) {
        return;
    }
    halite_save_cancel(save);
    join(save);
    give_ram_back(save);
    halite_freeze_free(save->freeze);
    halite_trace_clear(&save->fresh);
    halite_trace_clear(&save->traced);
    halite_trace_clear(&save->order);
    pthread_mutex_destroy(&save->lock);
    free(save);
}

void halite_save_guest_runs(struct halite_save *save)
{
    halite_window_guest_runs(&save->window);
}

void halite_save_hurry(struct halite_save *save)
{
    save->hurried = true;
    halite_window_close(&save->window);
}

void halite_save_cancel(struct halite_save *save)
{
    save->cancelled = true;
    LOCK_GUARD(&save->lock);
    if (save->packer) {
        halite_packer_cancel(save->packer);
    }
}

bool halite_save_is_over(struct halite_save *save)
{
    return save->over;
}

struct halite_save_stats halite_save_stats(struct halite_save *save)
{
    struct halite_save_stats stats = { .tracing = halite_window_is_open(&save->window) };

    pthread_mutex_lock(&save->lock);
    stats.pack = save->packer ? halite_packer_stats(save->packer) : save->pack_stats;
    pthread_mutex_unlock(&save->lock);
    if (save->freeze) {
        stats.faults = halite_freeze_stats(save->freeze);
    }
    return stats;
}
