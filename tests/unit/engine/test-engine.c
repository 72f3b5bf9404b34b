/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The restore engine on a real userfaultfd, with sources that misbehave. */
#include "tests/unit/engine/engine-fixture.h"

static void stay_as_is(void)
{
}

Test(engine, restores_every_byte_under_faults_with_any_options)
{
    for (unsigned seed = 0; seed < 16; seed++) {
        pthread_t threads[4];

        prepare(seed, seed % 3 == 1);
        t.flaky->erratic = seed % 3 == 0;
        start((struct halite_engine_options){
            .fill = seed & 2,
            .readahead = seed & 4,
            .throttle = seed % 5,
            .record = seed & 8,
            .retry_ms = 60000,
            .demote = seed % 7 < 4 ? stay_as_is : NULL,
            .stage = seed & 1 ? new_stage() : NULL,
        });
        start_readers(threads);
        usleep(guest_random(t.guest, 20000));
        halite_engine_stop_recording(t.engine);
        join_readers(threads);
        finish_and_check();
    }
}

Test(engine, finishes_by_itself_and_reads_each_byte_once)
{
    prepare(1, false);
    start((struct halite_engine_options){ .fill = true, .throttle = true, .demote = stay_as_is });
    wait_for(HALITE_ENGINE_DONE);
    cr_assert_eq(t.flaky->read_bytes, halite_reader_info(t.reader)->block_bytes);
    cr_assert_eq(status().stats.read_bytes, t.flaky->read_bytes);
    cr_assert_lt(t.flaky->reads, halite_reader_info(t.reader)->block_count / 4);
    finish_and_check();
}

Test(engine, a_fault_installs_its_whole_block_and_no_other)
{
    prepare(2, true);
    start((struct halite_engine_options){ 0 });
    cr_assert(guest_page_is_right(t.guest, page_in(1)));
    wait_until(status().stats.installed_blocks);
    for (uint32_t page = 0; page < 6000; page++) {
        cr_assert_eq(is_resident(page), block_of(page) == 1, "page %u", page);
    }
    finish_and_check();
}

static uint64_t count_units(void)
{
    uint64_t count = 0;

    for (uint32_t i = 0; i < halite_reader_info(t.reader)->block_count; i++) {
        AUTO_FREE uint8_t *record = halite_reader_read_record(t.reader, i, &err);
        struct halite_block *block = halite_reader_decode(t.reader, i, record, &err);

        count += block->unit_count;
        halite_block_free(block);
    }
    return count;
}

Test(engine, a_faulted_unit_is_decompressed_once)
{
    for (int record = 0; record < 2; record++) {
        prepare(7, true);
        start((struct halite_engine_options){ .record = record });
        /* Traced blocks come first, and have several units. */
        for (uint32_t block = 0; block < 20; block++) {
            cr_assert(guest_page_is_right(t.guest, page_in(block)));
        }
        halite_engine_hurry(t.engine);
        wait_for(HALITE_ENGINE_DONE);
        cr_assert_gt(count_units(), halite_reader_info(t.reader)->block_count);
        cr_assert_eq(status().unpacked_units, count_units());
        finish_and_check();
    }
}

Test(engine, records_each_memory_block_that_is_touched)
{
    struct halite_trace touches = { 0 };
    struct halite_engine_status result;

    prepare(3, true);
    start((struct halite_engine_options){ .fill = true, .record = true });
    for (uint32_t page = 600; page; page -= 2) {
        cr_assert(guest_page_is_right(t.guest, page));
    }
    halite_engine_status(t.engine, &result, &touches);
    cr_assert(result.recording && !result.stats.installed_blocks);
    cr_assert_eq(touches.count, 300);
    cr_assert(touches.touches[1].page == 598 && touches.touches[1].cpu == (uint32_t)gettid());
    halite_trace_clear(&touches);
    finish_and_check();
}

Test(engine, another_takes_over_at_any_moment_and_keeps_what_the_guest_wrote)
{
    pthread_t threads[4];

    prepare(4, true);
    start((struct halite_engine_options){ 0 });
    uint32_t page = page_in(20);

    ++*halite_ram_address(&t.guest->ram, page);
    t.guest->expected[page * HALITE_PAGE_BYTES]++;
    start_readers(threads);
    for (int i = 0; i < 10; i++) {
        usleep(guest_random(t.guest, 2000));
        halite_engine_free(t.engine);
        start((struct halite_engine_options){ .fill = i % 2 });
        halite_uffd_wake(t.uffd, t.addresses[0], t.guest->machine->page_count * HALITE_PAGE_BYTES);
    }
    join_readers(threads);
    finish_and_check();
}

static void need_merging(void)
{
    halite_mover_free(need_mover(t.uffd, true));
}

Test(engine, hands_over_to_one_that_stages_and_keeps_what_the_guest_wrote)
{
    pthread_t threads[4];

    prepare(5, false);
    need_merging();
    start((struct halite_engine_options){ .fill = true, .hand_over = true });
    wait_for(HALITE_ENGINE_LEFT);
    halite_engine_free(t.engine);
    uint32_t page = page_in(0);

    cr_assert(is_resident(page));
    ++*halite_ram_address(&t.guest->ram, page);
    t.guest->expected[page * HALITE_PAGE_BYTES]++;
    start((struct halite_engine_options){ .fill = true, .took_over = true, .stage = new_stage() });
    start_readers(threads);
    join_readers(threads);
    wait_for(HALITE_ENGINE_DONE);
    finish_and_check();
}

Test(engine, an_idle_guest_ends_with_huge_pages_and_nothing_is_unpacked_twice)
{
    prepare(6, false);
    need_merging();
    start((struct halite_engine_options){ .fill = true, .stage = new_stage() });
    wait_for(HALITE_ENGINE_DONE);
    cr_assert_eq(status().unpacked_units, count_units());
    for (uint32_t page = 0; page + HALITE_HUGE_PAGES <= 6000; page += HALITE_HUGE_PAGES) {
        cr_assert(frame_is_huge(halite_ram_address(&t.guest->ram, page)), "page %u", page);
    }
    finish_and_check();
}

Test(engine, a_lost_block_holds_up_only_its_own_frames_whose_other_pages_are_served)
{
    prepare(7, false);
    need_merging();
    const struct halite_image_info *info = halite_reader_info(t.reader);
    uint32_t lost = info->block_count / 2, first = page_in(lost) & ~(HALITE_HUGE_PAGES - 1);

    t.flaky->dead_offset = info->blocks[lost].offset;
    start((struct halite_engine_options){ .fill = true, .stage = new_stage() });
    wait_until(status().stats.installed_blocks == info->block_count - 1);
    uint64_t faults = status().stats.faults.count;

    cr_assert(halite_stage_holds(t.stage, first / HALITE_HUGE_PAGES));
    for (uint32_t page = first; page < first + HALITE_HUGE_PAGES; page++) {
        cr_assert(block_of(page) == lost || guest_page_is_right(t.guest, page));
    }
    wait_until(status().stats.faults.count > faults);
    for (uint32_t frame = 0; frame < 6000 / HALITE_HUGE_PAGES; frame++) {
        bool waits = false;

        for (uint32_t i = 0; i < HALITE_HUGE_PAGES; i++) {
            waits |= block_of(frame * HALITE_HUGE_PAGES + i) == lost;
        }
        wait_until(waits || !halite_stage_holds(t.stage, frame));
    }
    t.flaky->dead_offset = 0;
    finish_and_check();
}

static void lose_block(uint32_t block, enum halite_patience patience)
{
    t.flaky->dead_offset = halite_reader_info(t.reader)->blocks[block].offset + 100;
    start((struct halite_engine_options){ .fill = true, .retry_ms = 20, .patience = patience });
    wait_for(HALITE_ENGINE_DAMAGED);
    wait_until(status().stats.installed_blocks == halite_reader_info(t.reader)->block_count - 1);
    cr_assert_eq(status().stats.lost_blocks, 1);
}

Test(engine, a_bad_sector_loses_one_block_which_comes_back_unasked)
{
    prepare(5, false);
    lose_block(30, HALITE_WAIT_FOR_NOTHING);
    cr_assert(strstr(status().error.message, "block 30"), "%s", status().error.message);
    t.flaky->dead_offset = 0;
    wait_for(HALITE_ENGINE_DONE);
    cr_assert_eq(status().stats.lost_blocks, 0);
    finish_and_check();
}

Test(engine, a_fault_on_a_damaged_block_is_fatal_and_gets_no_page)
{
    prepare(6, true);
    struct halite_block_info info = halite_reader_info(t.reader)->blocks[30];
    uint32_t page = page_in(30);
    pthread_t thread;

    cr_assert_eq(pwrite(t.image, "damage", 6, (off_t)(92 + info.offset + info.bytes / 2)), 6);
    start((struct halite_engine_options){ .fill = true });
    wait_for(HALITE_ENGINE_DAMAGED);
    pthread_create(&thread, NULL, touch, halite_ram_address(&t.guest->ram, page));
    wait_for(HALITE_ENGINE_FATAL);
    cr_assert(strstr(status().error.message, "checksum"), "%s", status().error.message);
    cr_assert_not(is_resident(page));
    detach();
    pthread_join(thread, NULL);
    clean_up();
}

Test(engine, a_fault_waits_out_read_errors_and_says_why)
{
    prepare(8, false);
    lose_block(30, HALITE_WAIT_FOR_STORAGE);
    pthread_t thread = start_touching(page_in(30));

    wait_until(status().waiting);
    cr_assert_eq(status().state, HALITE_ENGINE_DAMAGED);
    cr_assert_eq(status().error.os_errno, EIO);
    t.flaky->dead_offset = 0;
    pthread_join(thread, NULL);
    finish_and_check();
}

Test(engine, without_patience_a_fault_on_an_unreadable_block_is_fatal)
{
    prepare(8, false);
    lose_block(30, HALITE_WAIT_FOR_NOTHING);
    pthread_t thread = start_touching(page_in(30));

    wait_for(HALITE_ENGINE_FATAL);
    cr_assert_eq(status().error.os_errno, EIO);
    detach();
    pthread_join(thread, NULL);
    clean_up();
}

Test(engine, another_copy_ends_a_wait_for_storage_that_never_answers)
{
    prepare(9, false);
    t.flaky->dead_offset = halite_reader_info(t.reader)->blocks[30].offset;
    t.flaky->hangs = true;
    start((struct halite_engine_options){ .fill = true });
    pthread_t thread = start_touching(page_in(30));

    wait_until(t.flaky->dead_reads);
    halite_engine_switch(t.engine, halite_queue_new(t.flaky->real, true, &err));
    pthread_join(thread, NULL);
    finish_and_check();
}

Test(engine, a_read_of_the_page_map_holds_up_no_other_fault)
{
    prepare_large_map();
    t.flaky->dead_offset = halite_reader_info(t.reader)->parts[0].offset;
    t.flaky->hangs = true;
    start((struct halite_engine_options){ .retry_ms = 60000 });
    pthread_t thread = start_touching(0);

    wait_until(status().waiting);
    cr_assert(guest_page_is_right(t.guest, HALITE_MAP_PART_PAGES + 1));
    cr_assert_not(is_resident(0));
    t.flaky->dead_offset = 0;
    t.flaky->hangs = false;
    pthread_join(thread, NULL);
    cr_assert(guest_page_is_right(t.guest, 0));
    detach();
    clean_up();
}

/* Goes twice through a guest of 160 MiB, whose second half it leaves out unless it is to overflow.
 */
static void record_two_passes(bool overflows)
{
    uint32_t pages = 40960, end = overflows ? pages : pages * 45 / 100;

    t.uffd = need_uffd();
    t.guest = guest_new(16, (uint32_t[]){ pages, 0 });
    for (uint32_t page = 0; page < pages; page++) {
        uint32_t mark = page + 1;

        memcpy(halite_ram_address(&t.guest->ram, page), &mark, sizeof(mark));
        memcpy(t.guest->expected + page * HALITE_PAGE_BYTES, &mark, sizeof(mark));
    }
    t.image = guest_save(t.guest, NULL, NULL, 92);
    arm();
    start((struct halite_engine_options){ .record = true });
    for (uint32_t pass = 0; pass < 2; pass++) {
        for (uint32_t page = 2 * pass; page < end; page += 64) {
            cr_assert(guest_page_is_right(t.guest, page));
        }
    }
    halite_engine_hurry(t.engine);
    wait_for(HALITE_ENGINE_DONE);
    cr_assert_eq(status().unpacked_units > count_units(), overflows);
    finish_and_check();
}

Test(engine, recording_unpacks_a_block_once_unless_half_of_memory_is_touched)
{
    record_two_passes(false);
    record_two_passes(true);
}
