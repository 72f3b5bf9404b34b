/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Opens the image and makes RAM ready. From there on, the restore is in the hands of life.c. */
#include "restore-daemon/client/restore.h"

#include <errno.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "halite/capture/aside.h"
#include "halite/host/memfile.h"
#include "restore-daemon/client/life.h"
#include "restore-daemon/engine/stage.h"
#include "restore-daemon/engine/suspension.h"

/* Gets what the host has to give. */
static bool equip(struct halite_restore *restore, int fd, struct halite_error *err)
{
    struct halite_restore_status *draft = &restore->shared_status.draft;
    struct halite_daemon daemon = restore->options.daemon;

    restore->client = halite_client_connect(&daemon, fd, &draft->daemon_error);
    /* One that has not answered is not asked twice. */
    daemon.socket_path = NULL;
    if ((restore->wake_fd = halite_event_new(err)) < 0 ||
        (restore->ram.uffd = halite_client_new_uffd(&daemon, restore->client, err)) < 0 ||
        !(restore->image_lock = halite_image_lock_new(fd, restore->client, err))) {
        return false;
    }
    draft->leased = restore->image_lock->leased;
    draft->guarded = restore->image_lock->guarded;
    if (!restore->options.require_safety) {
        return true;
    }
    if (!halite_image_lock_is_firm(restore->image_lock, err)) {
        return false;
    }
    if (restore->options.engine.fill &&
        !halite_image_lock_is_lasting(restore->image_lock, &draft->held)) {
        halite_error_prefix(&draft->held, "the guest starts only once all its memory is in");
    }
    return true;
}

struct halite_restore *halite_restore_new(int fd, uint64_t base,
                                          const struct halite_restore_options *options,
                                          bool *try_eager, struct halite_error *err)
{
    AUTO(halite_restore) *restore = halite_alloc(1, sizeof(*restore), err);

    *try_eager = true;
    if (!restore) {
        return NULL;
    }
    pthread_mutex_init(&restore->shared_status.lock, NULL);
    pthread_mutex_init(&restore->discard_lock, NULL);
    restore->shared_status.started_us = halite_now_us();
    restore->options = *options;
    restore->ram.uffd = restore->control_fd = restore->old_worker_pidfd = restore->uffd_holder_fd =
        -1;
    if (!equip(restore, fd, err)) {
        return NULL;
    }
    *try_eager = false;
    restore->source =
        halite_source_from_file(restore->image_lock->fd, base, options->engine.retry_ms, err);
    if (!restore->source) {
        return NULL;
    }
    halite_source_expect_random(restore->source);
    restore->reader = halite_reader_open(restore->source, err);
    halite_shared_status_publish(&restore->shared_status);
    return restore->reader && halite_life_open(restore, fd, err) ? TAKE(restore) : NULL;
}

struct halite_reader *halite_restore_reader(const struct halite_restore *restore)
{
    return restore->reader;
}

/* Registering comes first, so that no access can put zeros in what was just emptied. */
static bool register_ram(struct halite_restore *restore, struct halite_error *err)
{
    const struct halite_uffd_ram *ram = &restore->ram;

    for (size_t i = 0; i < ram->machine->block_count; i++) {
        const struct halite_mapping *mapping = &restore->claimed.mappings[i];
        size_t bytes = ram->machine->blocks[i].page_count * HALITE_PAGE_BYTES;

        if (mapping->shared_fd >= 0) {
            if (!halite_memfile_empty(mapping, bytes, ram->uffd, err)) {
                return false;
            }
        } else if (!halite_uffd_register(ram->uffd, ram->addresses[i], bytes, err)) {
            return false;
        } else if (madvise(mapping->host, bytes, MADV_DONTNEED) < 0) {
            return halite_fail_errno(err, errno, "cannot empty guest RAM");
        }
    }
    return true;
}

static bool claim_ram(struct halite_restore *restore, const struct halite_ram *ram,
                      struct halite_error *err)
{
    if (!halite_memfile_claim(ram, err)) {
        return false;
    }
    restore->claimed = *ram;
    restore->ram.machine = ram->machine;
    restore->ram.addresses = halite_ram_addresses(ram, err);
    return restore->ram.addresses && (restore->backend->register_ram ?: register_ram)(restore, err);
}

/* Others wait for shared RAM to be whole, and preallocated RAM is to have its memory back soon. */
static bool can_stay_packed(const struct halite_restore *restore, const struct halite_ram *ram)
{
    const struct halite_restore_options *options = &restore->options;
    bool suits = options->engine.fill && (options->engine.unpack == HALITE_UNPACK_ON_DEMAND ||
                                          (options->engine.throttle && options->huge_fill));

    for (size_t i = 0; suits && i < ram->machine->block_count; i++) {
        suits = ram->mappings[i].anonymous && !ram->mappings[i].preallocated;
    }
    return suits;
}

static void plan(struct halite_restore *restore)
{
    const struct halite_image_info *info = halite_reader_info(restore->reader);
    struct halite_restore_status *draft = &restore->shared_status.draft;
    struct halite_restore_options *options = &restore->options;

    if (draft->held.code != HALITE_OK) {
        draft->waiting = draft->held;
        restore->hurried = true;
        restore->wanted_whole = options->engine.unpack != HALITE_UNPACK_ON_DEMAND;
        options->warn(draft->held.message);
    }
    options->engine.record = draft->recording = options->record_ms && !restore->hurried &&

                                                (!info->trace_count || options->trace_path);
    options->engine.head_start = info->trace_count;
    halite_window_init(&restore->window, draft->recording ? options->record_ms : 0);
    draft->block_count = info->block_count;
    draft->block_bytes = info->block_bytes;
    draft->stored_pages = halite_image_stored_pages(info);
}

bool halite_restore_start(struct halite_restore *restore, const struct halite_mapping *mappings,
                          struct halite_cpu_threads cpu_threads, struct halite_error *err)
{
    const struct halite_machine *machine = halite_reader_machine(restore->reader);
    struct halite_engine_options *engine = &restore->options.engine;
    struct halite_ram ram = { machine, mappings };
    struct halite_error ignored; /* Without a stage, pages are copied in and collapsed. */

    restore->learning.machine = machine;
    restore->learning.cpu_threads = cpu_threads;
    halite_idle_time_init(&engine->idle, cpu_threads, 0);
    plan(restore);
    if (!can_stay_packed(restore, &ram)) {
        engine->unpack = HALITE_UNPACK_AT_ONCE;
    }
    if (engine->unpack != HALITE_UNPACK_AT_ONCE &&
        !(restore->discarded_frames =
              halite_bitmap_new(DIV_UP(machine->page_count, HALITE_HUGE_PAGES), err))) {
        return false;
    }
    if (!claim_ram(restore, &ram, err)) {
        return false;
    }
    restore->uffd_holder_fd =
        halite_client_hold_uffd(&restore->options.daemon, restore->ram.uffd, &restore->claimed);
    if (halite_ram_is_hugetlb(&restore->claimed)) {
        if (!(engine->stage = halite_stage_new(restore->claimed, restore->ram, err))) {
            return false;
        }
    } else if (restore->options.huge_fill && engine->fill) {
        engine->stage = halite_stage_new(ram, restore->ram, &ignored);
        engine->hand_over = engine->stage;
    }
    engine->hand_over |= engine->unpack != HALITE_UNPACK_AT_ONCE;
    return halite_life_begin(restore, err);
}

struct halite_template_client *halite_restore_take_template_client(struct halite_restore *restore)
{
    return TAKE(restore->template_client);
}

bool halite_restore_order(struct halite_restore *restore, struct halite_trace *order,
                          struct halite_error *err)
{
    const struct halite_machine *machine = restore->learning.machine;

    return !restore->has_order ||
           halite_trace_append(order, machine, &restore->learning.order, machine, err);
}

int halite_restore_take_old_worker(struct halite_restore *restore)
{
    halite_life_join(restore);
    return take_fd(&restore->old_worker_pidfd);
}

void halite_restore_free(struct halite_restore *restore)
{
    if (!restore) {
        return;
    }
    halite_life_end(restore);
    halite_template_client_free(restore->template_client);
    halite_reader_free(restore->reader);
    halite_trace_clear(&restore->touches);
    halite_learning_clear(&restore->learning);
    close_fd(&restore->old_worker_pidfd);
    close_fd(&restore->wake_fd);
    pthread_mutex_destroy(&restore->shared_status.lock);
    pthread_mutex_destroy(&restore->discard_lock);
    free(restore->discarded_frames);
    free((void *)restore->ram.addresses);
    free(restore);
}

void halite_restore_guest_can_run(struct halite_restore *restore)
{
    restore->shared_status.start_us = halite_now_us() - restore->shared_status.started_us;
}

void halite_restore_guest_runs(struct halite_restore *restore, bool is_busy)
{
    halite_window_guest_runs(&restore->window);
    if (is_busy && restore->options.limits_recording) {
        halite_window_close(&restore->window);
    }
}

void halite_restore_hurry(struct halite_restore *restore)
{
    restore->hurried = true;
    if (!atomic_exchange(&restore->wanted_whole, true)) {
        halite_event_signal(restore->wake_fd);
    }
}

static int set_save_is_near(struct halite_restore *restore, bool is_near, struct halite_error *err)
{
    int result = 0;

    if (atomic_exchange(&restore->save_is_near, is_near) != is_near) {
        halite_event_signal(restore->wake_fd);
    }
    LOCK_GUARD(&restore->discard_lock);
    if (restore->packed_engine) {
        halite_suspension_expect(halite_engine_suspension(restore->packed_engine), is_near);
        result =
            halite_suspension_is_prepared(halite_engine_suspension(restore->packed_engine), err);
    }
    return result;
}

int halite_restore_expect_save(struct halite_restore *restore, struct halite_error *err)
{
    restore->hurried = true;
    int result = set_save_is_near(restore, true, err);

    return result > 0 ? restore->has_order : result;
}

void halite_restore_forget_save(struct halite_restore *restore)
{
    set_save_is_near(restore, false, &(struct halite_error){ 0 });
}

bool halite_restore_suits_save(const struct halite_restore *restore, const struct halite_ram *ram,
                               enum halite_codec codec)
{
    const struct halite_image_info *info = halite_reader_info(restore->reader);
    const struct halite_machine *own = restore->ram.machine;
    enum halite_codec used = HALITE_COMPRESS_NONE;
    bool same = ram->machine->block_count == own->block_count;

    for (size_t i = 0; same && i < own->block_count; i++) {
        same = (uintptr_t)ram->mappings[i].host == restore->ram.addresses[i] &&
               ram->machine->blocks[i].page_count == own->blocks[i].page_count;
    }
    for (uint32_t i = 0; i < info->block_count && used == HALITE_COMPRESS_NONE; i++) {
        used = info->blocks[i].codec;
    }
    return same && used == (codec == HALITE_COMPRESS_AUTO ? HALITE_COMPRESS_ZSTD : codec);
}

const struct halite_suspended_restore *halite_restore_suspend(struct halite_restore *restore)
{
    const struct halite_machine *machine = restore->ram.machine;

    /* A save copies small RAM blocks before it answers faults. */
    for (size_t i = 0; i < machine->block_count; i++) {
        const struct halite_ram_block *block = &machine->blocks[i];

        for (uint32_t page = 0; halite_aside_is_small(block) && page < block->page_count; page++) {
            (void)*(volatile const uint8_t *)(restore->claimed.mappings[i].host +
                                              page * HALITE_PAGE_BYTES);
        }
    }
    LOCK_GUARD(&restore->discard_lock);
    return restore->packed_engine
               ? halite_suspension_begin(halite_engine_suspension(restore->packed_engine))
               : NULL;
}

bool halite_restore_is_being_saved(struct halite_restore *restore)
{
    LOCK_GUARD(&restore->discard_lock);
    return restore->packed_engine &&
           halite_suspension_is_wanted(halite_engine_suspension(restore->packed_engine));
}

bool halite_restore_discard(struct halite_restore *restore, uint8_t *host, size_t bytes)
{
    uint32_t first = HALITE_NO_PAGE;

    LOCK_GUARD(&restore->discard_lock);
    if (restore->packed_engine && bytes) {
        first = halite_machine_page_mapped(restore->ram.machine, restore->ram.addresses,
                                           (uintptr_t)host);
    }
    if (first != HALITE_NO_PAGE) {
        const struct halite_ram_block *block = halite_machine_block_of(restore->ram.machine, first);
        uint32_t count =
            (uint32_t)MIN(bytes / HALITE_PAGE_BYTES, block->first_page + block->page_count - first);

        halite_engine_discard(restore->packed_engine, first, count, host);
        for (uint32_t page = first; page < first + count; page++) {
            bit_set(restore->discarded_frames, page / HALITE_HUGE_PAGES);
        }
    }
    return first != HALITE_NO_PAGE;
}

const uint64_t *halite_restore_discarded_frames(const struct halite_restore *restore)
{
    return restore->discarded_frames;
}

void halite_restore_status(struct halite_restore *restore, struct halite_restore_status *status)
{
    halite_shared_status_get(&restore->shared_status, status);
}
