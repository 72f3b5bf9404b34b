/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Memory that the engine holds packed. */
#include "tests/unit/engine/engine-fixture.h"

static void start_packed(enum halite_unpack unpack, struct halite_stage *stage)
{
    start((struct halite_engine_options){ .fill = true, .unpack = unpack, .stage = stage });
    wait_until(status().has_all || status().state == HALITE_ENGINE_DONE);
}

static void unpack_and_check(void)
{
    halite_engine_unpack(t.engine);
    wait_for(HALITE_ENGINE_DONE);
    cr_assert_eq(status().packed_bytes, 0);
    finish_and_check();
}

Test(packed, needs_no_image_for_what_it_holds_packed)
{
    pthread_t threads[4];

    prepare(11, false);
    start_packed(HALITE_UNPACK_ON_DEMAND, new_stage());
    uint32_t last = halite_reader_info(t.reader)->block_count - 1, page = page_in(last);
    uint64_t packed_bytes = status().packed_bytes;

    cr_assert_eq(t.flaky->source.other_references, 0);
    cr_assert_eq(t.flaky->read_bytes, halite_reader_info(t.reader)->block_bytes);
    cr_assert_eq(ftruncate(t.image, 0), 0);
    cr_assert_not(is_resident(page));
    cr_assert(guest_page_is_right(t.guest, page));
    start_readers(threads);
    join_readers(threads);
    wait_until(status().packed_bytes < packed_bytes);
    unpack_and_check();
}

/* In random order, so that each extent is a page. Nearly all of a page is zero. */
static void prepare_scattered(void)
{
    struct halite_pack_options options = { .layout.memory_block_bytes = HALITE_PAGE_BYTES,
                                           .order = HALITE_ORDER_RANDOM };

    t.uffd = need_uffd();
    t.guest = guest_new(17, (uint32_t[]){ 6000, 0 });
    for (uint32_t page = 0, mark = 1; page < 6000; page++, mark++) {
        memcpy(halite_ram_address(&t.guest->ram, page), &mark, sizeof(mark));
        memcpy(t.guest->expected + page * HALITE_PAGE_BYTES, &mark, sizeof(mark));
    }
    t.image = guest_save(t.guest, &options, NULL, 92);
    arm();
}

/* Writes to the next page of a block that the guest lacks. Returns how many it lacked before. */
static uint32_t write_to(uint32_t block)
{
    uint32_t lacked = 0, last = 0;

    for (uint32_t page = 0; page < 6000; page++) {
        if (block_of(page) == block && !is_resident(page)) {
            lacked++;
            last = page;
        }
    }
    if (lacked) {
        ++*halite_ram_address(&t.guest->ram, last);
        t.guest->expected[last * HALITE_PAGE_BYTES]++;
    }
    return lacked;
}

Test(packed, on_demand_a_stray_fault_leaves_its_block_packed_but_a_sweep_does_not)
{
    prepare_scattered();
    start_packed(HALITE_UNPACK_ON_DEMAND, new_stage());
    for (uint32_t i = 0; i < 30; i++) {
        write_to(i % 3);
    }
    wait_until(status().stats.faults.count == 30);
    cr_assert_eq(status().stats.installed_blocks, 0);
    cr_assert_gt(write_to(0), 500);

    for (uint32_t i = 0; i < 5; i++) {
        write_to(3);
    }
    wait_until(status().stats.installed_blocks == 1);
    cr_assert_eq(write_to(3), 0);
    unpack_and_check();
}

Test(packed, unpacks_everything_unasked_however_busy_the_host)
{
    pthread_t threads[4];

    prepare(12, true);
    start((struct halite_engine_options){
        .fill = true, .unpack = HALITE_UNPACK_WHEN_IDLE, .stage = new_stage() });
    start_readers(threads);
    join_readers(threads);
    wait_for(HALITE_ENGINE_DONE);
    finish_and_check();
}

static void discard(uint32_t first, uint32_t count)
{
    halite_engine_discard(t.engine, first, count, halite_ram_address(&t.guest->ram, first));
    memset(t.guest->expected + first * HALITE_PAGE_BYTES, 0, count * HALITE_PAGE_BYTES);
}

Test(packed, a_discarded_page_is_zero_wherever_it_had_got_to)
{
    for (unsigned seed = 0; seed < 8; seed++) {
        prepare(seed, true);
        start_packed(HALITE_UNPACK_ON_DEMAND, seed % 4 ? new_stage() : NULL);
        for (int i = 0; i < 400; i++) {
            uint32_t first = guest_random(t.guest, 5300);
            uint32_t page = first + guest_random(t.guest, 8);

            if (i == (int)seed) {
                halite_engine_unpack(t.engine);
            }
            discard(first, 1 + guest_random(t.guest, i % 100 == 99 ? 700 : 4));
            cr_assert(i % 2 || guest_page_is_right(t.guest, page), "page %u", page);
            if (i % 4 == 0) {
                *halite_ram_address(&t.guest->ram, first) = 1;
                t.guest->expected[first * HALITE_PAGE_BYTES] = 1;
            }
        }
        unpack_and_check();
    }
}

Test(packed, blocks_that_are_all_discarded_are_freed_without_being_unpacked)
{
    prepare(13, true);
    start_packed(HALITE_UNPACK_ON_DEMAND, new_stage());
    wait_until(status().has_hot);
    uint64_t units = status().unpacked_units;

    for (size_t i = 0; i < t.guest->machine->block_count; i++) {
        discard(t.guest->machine->blocks[i].first_page, t.guest->machine->blocks[i].page_count);
    }
    wait_for(HALITE_ENGINE_DONE);
    cr_assert_eq(status().unpacked_units, units);
    unpack_and_check();
}

Test(packed, keeps_the_image_while_a_block_that_it_would_hold_is_damaged)
{
    prepare(14, true);
    const struct halite_image_info *info = halite_reader_info(t.reader);
    off_t at = (off_t)(92 + info->blocks[info->block_count - 2].offset + 100);
    uint8_t byte;

    cr_assert_eq(pread(t.image, &byte, 1, at), 1);
    cr_assert_eq(pwrite(t.image, &(uint8_t){ byte ^ 1 }, 1, at), 1);
    start((struct halite_engine_options){ .fill = true, .unpack = HALITE_UNPACK_ON_DEMAND });
    wait_for(HALITE_ENGINE_DAMAGED);
    wait_until(status().stats.read_bytes == info->block_bytes);
    cr_assert_not(status().has_all);
    cr_assert_eq(pwrite(t.image, &byte, 1, at), 1);
    wait_until(status().has_all);
    unpack_and_check();
}

Test(packed, a_held_block_that_will_not_unpack_is_lost_as_any_other)
{
    prepare(15, true);
    const struct halite_image_info *info = halite_reader_info(t.reader);
    uint32_t number = info->block_count / 2;

    while (info->blocks[number].codec == HALITE_COMPRESS_NONE) {
        number++;
    }
    AUTO_FREE uint8_t *record = halite_reader_read_record(t.reader, number, &err);
    struct halite_block *block = halite_reader_decode(t.reader, number, record, &err);
    struct halite_preamble preamble = { .version = info->version };
    uint32_t page = block->pages[0];

    record[block->units[0].stored - record] ^= 0xff;
    halite_block_free(block);
    halite_record_end(
        &(struct halite_encoder){ .bytes = record, .length = info->blocks[number].bytes }, 0,
        HALITE_RECORD_BLOCK);
    memcpy(preamble.id, info->id, sizeof(preamble.id));
    size_t bytes = halite_record_seal(record, &preamble, info->blocks[number].offset);

    cr_assert_eq(pwrite(t.image, record, bytes, (off_t)(92 + info->blocks[number].offset)),
                 (ssize_t)bytes);
    start_packed(HALITE_UNPACK_ON_DEMAND, NULL);
    halite_engine_unpack(t.engine);
    wait_for(HALITE_ENGINE_DAMAGED);
    pthread_t thread = start_touching(page);

    wait_for(HALITE_ENGINE_FATAL);
    cr_assert_not(is_resident(page));
    detach();
    pthread_join(thread, NULL);
    clean_up();
}

Test(packed, unpacks_everything_if_the_page_map_is_damaged)
{
    prepare_large_map();
    off_t at = (off_t)(92 + halite_reader_info(t.reader)->parts[0].offset + 100);

    cr_assert_eq(pwrite(t.image, "damage", 6, at), 6);
    start_packed(HALITE_UNPACK_ON_DEMAND, NULL);
    cr_assert_not(status().has_all);
    finish_and_check();
}
