/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Images that borrow from their ancestors: saving, restoring, lending and retiring them. */
#include <fcntl.h>
#include <ftw.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "halite/capture/parent.h"
#include "halite/capture/save.h"
#include "halite/convert/lineage.h"
#include "halite/host/populated.h"
#include "halite/read/fd-server.h"
#include "halite/read/load.h"
#include "halite/read/verify.h"
#include "restore-daemon/client/restore.h"
#include "restore-daemon/client/saved-clone.h"
#include "tests/unit/fixture.h"

enum {
    MAX_IMAGES = 100,
    NONE = -1
};

static const uint32_t sizes[] = { 3000, 5, 0 };

static char directory[] = "/var/tmp/halite-test-XXXXXX";
static int hashes_fd, image_count;
static struct {
    char path[64];
    uint64_t digest; /* Of the memory. */
    bool is_retired;
} images[MAX_IMAGES];

static void begin(void)
{
    cr_assert(mkdtemp(directory));
    hashes_fd = new_file();
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

static void end(void)
{
    nftw(directory, remove_entry, 2, FTW_DEPTH);
}

TestSuite(incremental, .init = begin, .fini = end);

static uint64_t digest(const struct guest *guest)
{
    uint64_t sum = 0;

    for (size_t i = 0; i < guest->machine->block_count; i++) {
        sum = XXH3_64bits_withSeed(guest->mappings[i].host,
                                   guest->machine->blocks[i].page_count * HALITE_PAGE_BYTES, sum);
    }
    return sum;
}

static uint64_t size_of(int image)
{
    struct stat status;

    return stat(images[image].path, &status) == 0 ? (uint64_t)status.st_size : 0;
}

static struct halite_reader *try_open(const char *path)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);

    return reader && halite_lineage_attach(reader, path, &err) ? TAKE(reader) : NULL;
}

static struct halite_reader *open_image(int image)
{
    struct halite_reader *reader = try_open(images[image].path);

    cr_assert_ok(reader);
    return reader;
}

/* As the halite command prepares one. */
static int offer(int parent)
{
    AUTO(halite_reader) *reader = open_image(parent);
    HALITE_AUTO_HASHES hashes = { 0 };
    int fd = new_file();

    if (!halite_hashes_read(hashes_fd, halite_reader_info(reader)->id, &hashes)) {
        cr_assert_ok(halite_parent_hash(reader, &hashes, &err) &&
                     halite_hashes_write(hashes_fd, &hashes, &err));
    }
    cr_assert_ok(halite_parent_copy_index(reader, fd, &err));
    lseek(fd, 0, SEEK_SET);
    return fd;
}

static int save_as(struct guest *guest, struct halite_save_request request)
{
    int image = image_count++;

    snprintf(images[image].path, sizeof(images[image].path), "%s/%d", directory, image);
    images[image].digest = digest(guest);
    AUTO_CLOSE int fd = open(images[image].path, O_CREAT | O_WRONLY | O_CLOEXEC, 0600);

    request.ram = guest->ram;
    request.fd = fd;
    AUTO(halite_save) *job = halite_save_start(&request, &err);
    struct halite_trace aged = { 0 };

    cr_assert_ok(job && halite_save_wait(job, &aged, &err));
    halite_trace_clear(&aged);
    cr_assert_eq(halite_save_stats(job).pack.done_pages, halite_save_stats(job).pack.total_pages);
    cr_assert_eq(digest(guest), images[image].digest);
    return image;
}

static int save_against(struct guest *guest, int parent_fd, const struct halite_trace *order,
                        int uffd)
{
    struct halite_increment increment = { hashes_fd, parent_fd };

    return save_as(guest, (struct halite_save_request){
                              .uffd = uffd, .increment = &increment, .known_order = order });
}

static int save(struct guest *guest, int parent, const struct halite_trace *order)
{
    AUTO_CLOSE int parent_fd = parent == NONE ? -1 : offer(parent);

    return save_against(guest, parent_fd, order, -1);
}

static void load(struct guest *guest, int image)
{
    AUTO(halite_reader) *reader = open_image(image);
    AUTO(halite_loader) *loader = halite_loader_from_reader(reader, &err);
    struct halite_installer installer = halite_ram_installer(&guest->ram);
    struct halite_trace trace = { 0 };

    guest_empty(guest);
    cr_assert_ok(halite_verify(reader, NULL, &err) &&
                 halite_loader_run(loader, &installer, &trace, &err));
    halite_trace_clear(&trace);
    cr_assert_eq(digest(guest), images[image].digest, "image %d", image);
}

static bool retire(int image, uint64_t *freed_bytes, bool dry_run)
{
    struct halite_borrower *users[MAX_IMAGES];
    size_t count = 0;
    bool is_done = true;

    images[image].is_retired |= !dry_run;
    for (int i = 0; is_done && i < image_count; i++) {
        is_done =
            images[i].is_retired || (users[count++] = halite_borrower_read(images[i].path, &err));
    }
    is_done = is_done &&
              halite_lineage_retire(images[image].path, users, count, freed_bytes, dry_run, &err);
    while (count) {
        halite_borrower_free(users[--count]);
    }
    return is_done;
}

static struct guest *filled_guest(unsigned seed)
{
    struct guest *guest = guest_new(seed, sizes);

    guest_fill(guest);
    return guest;
}

/* One bit of a page, or all of it to zeros. */
static void scribble(struct guest *guest, uint32_t count)
{
    while (count--) {
        uint8_t *bytes = halite_ram_address(&guest->ram, guest_random_page(guest));

        if (guest_random(guest, 8)) {
            bytes[guest_random(guest, HALITE_PAGE_BYTES)] ^= 1;
        } else {
            memset(bytes, 0, HALITE_PAGE_BYTES);
        }
    }
}

static void rewrite(struct guest *guest, uint32_t first, uint32_t count)
{
    uint8_t *bytes = halite_ram_address(&guest->ram, first);

    for (size_t i = 0; i < count * HALITE_PAGE_BYTES; i += 16) {
        bytes[i] = (uint8_t)guest_random(guest, 256);
    }
}

static struct halite_trace random_order(struct guest *guest, size_t count)
{
    struct halite_trace order = { 0 };

    while (order.count < count) {
        cr_assert_ok(
            halite_trace_add(&order, (struct halite_touch){ guest_random_page(guest), 0 }, &err));
    }
    return order;
}
#define AUTO_TRACE __attribute__((cleanup(halite_trace_clear))) struct halite_trace

Test(incremental, an_unchanged_guest_stores_no_block_and_a_first_image_is_plain)
{
    AUTO(guest) *guest = filled_guest(1);
    AUTO_TRACE order = random_order(guest, 200);
    int first = save(guest, NONE, &order), third = save(guest, save(guest, first, &order), &order);
    AUTO(halite_reader) *reader = open_image(third);
    AUTO_CLOSE int plain = open(images[first].path, O_RDONLY | O_CLOEXEC);

    cr_assert_eq(halite_reader_info(reader)->own_block_count, 0);
    cr_assert_eq(halite_reader_info(reader)->ancestor_count, 1);
    cr_assert_lt(size_of(third), size_of(first) / 100);
    load(guest, third);
    cr_assert_ok(guest_load(guest, plain, 0));
}

Test(incremental, stale_or_damaged_hashes_borrow_nothing)
{
    AUTO(guest) *guest = filled_guest(2);
    int first = save(guest, NONE, NULL);

    for (int is_stale = 0; is_stale < 2; is_stale++) {
        AUTO_CLOSE int parent_fd =
            is_stale ? open(images[first].path, O_RDONLY | O_CLOEXEC) : offer(first);

        cr_assert(is_stale || pwrite(hashes_fd, "damage", 6, 1000) == 6);
        AUTO(halite_reader) *reader = open_image(save_against(guest, parent_fd, NULL, -1));

        cr_assert_eq(halite_reader_info(reader)->ancestor_count, 0);
    }
}

Test(incremental, ram_may_have_shrunk_and_moved_since_the_parent)
{
    AUTO(guest) *before = filled_guest(3);
    AUTO(guest) *after = guest_new(3, (uint32_t[]){ 1501, 700, 0 });

    memcpy(after->mappings[0].host, before->mappings[0].host, 1501 * HALITE_PAGE_BYTES);
    memcpy(after->mappings[1].host, before->mappings[0].host, 700 * HALITE_PAGE_BYTES);
    int child = save(after, save(before, NONE, NULL), NULL);
    AUTO(halite_reader) *reader = open_image(child);

    cr_assert_gt(halite_reader_info(reader)->borrowed_bytes, 0);
    load(after, child);
}

Test(incremental, the_ancestors_and_the_bytes_to_read_are_bounded_at_any_depth)
{
    AUTO(guest) *guest = filled_guest(4);
    int image = save(guest, NONE, NULL);
    uint32_t most = 0;

    for (uint32_t i = 0; i < 40; i++) {
        rewrite(guest, i * 60, 60);
        image = save(guest, image, NULL);
        AUTO(halite_reader) *reader = open_image(image);

        most = MAX(most, halite_reader_info(reader)->ancestor_count);
    }
    AUTO(halite_reader) *reader = open_image(image);

    cr_assert_eq(most, HALITE_MAX_ANCESTORS);
    cr_assert_lt(halite_reader_info(reader)->block_bytes, 2 * size_of(save(guest, NONE, NULL)));
    load(guest, image);
}

Test(incremental, the_order_stays_in_traced_blocks_and_its_head_in_the_image)
{
    AUTO(guest) *guest = filled_guest(5);
    AUTO_TRACE order = random_order(guest, 400);
    int image = save(guest, NONE, &order);

    for (int i = 0; i < 5; i++) {
        order.touches[300 + i].page = guest_random_page(guest);
        scribble(guest, 40);
        image = save(guest, image, &order);
    }
    AUTO(halite_reader) *reader = open_image(image);
    const struct halite_image_info *info = halite_reader_info(reader);
    size_t borrowed = 0;

    for (size_t i = 0; i < order.count; i++) {
        uint32_t block;

        cr_assert_ok(halite_reader_find(reader, order.touches[i].page, &block, &err));
        if (block != HALITE_NO_BLOCK) {
            cr_assert_eq(info->blocks[block].origin.kind, HALITE_ORIGIN_ACCESS);
            cr_assert(i >= 10 || block < info->own_block_count);
            borrowed += block >= info->own_block_count;
        }
    }
    cr_assert_gt(borrowed, 0);
}

Test(incremental, any_image_can_be_retired_and_the_last_leaves_no_file)
{
    AUTO(guest) *guest = filled_guest(6);
    AUTO_TRACE order = random_order(guest, 100);
    int current = save(guest, NONE, &order);

    for (int step = 0; step < 90; step++) {
        int chosen = (int)guest_random(guest, (uint32_t)image_count);
        uint32_t action = guest_random(guest, 5);

        if (action == 0 && !images[chosen].is_retired) {
            load(guest, current = chosen);
        } else if (action < 3 && chosen != current) {
            uint64_t before = size_of(chosen), promised = 0;

            cr_assert_ok(!before ||
                         (retire(chosen, &promised, true) && retire(chosen, NULL, false)));
            cr_assert_eq(before - size_of(chosen), promised);
        } else {
            scribble(guest, guest_random(guest, 300));
            rewrite(guest, guest_random(guest, 2500), 1 + guest_random(guest, 500));
            current = save(guest, current, &order);
        }
    }
    for (int i = 0; i < image_count; i++) {
        if (!images[i].is_retired) {
            load(guest, i);
        }
        cr_assert_ok(!size_of(i) || retire(i, NULL, false));
    }
    for (int i = 0; i < image_count; i++) {
        cr_assert_ok(!size_of(i) || retire(i, NULL, false));
    }
    cr_assert_eq(rmdir(directory), 0);
}

Test(incremental, an_ancestor_that_is_missing_cut_or_damaged_is_named)
{
    AUTO(guest) *guest = filled_guest(7);
    int first = save(guest, NONE, NULL), child = save(guest, first, NULL);
    AUTO(halite_reader) *reader = open_image(child);
    AUTO_CLOSE int fd = open(images[first].path, O_WRONLY | O_CLOEXEC);
    char id[HALITE_ID_TEXT_BYTES];

    halite_id_format(halite_reader_info(reader)->ancestors[0].bytes, id);
    cr_assert_eq(pwrite(fd, "damage", 6, 100000), 6);
    cr_assert(!halite_verify(reader, NULL, &err) && strstr(err.message, id), "%s", err.message);
    cr_assert_eq(ftruncate(fd, 200000), 0);
    cr_assert(!try_open(images[child].path) && strstr(err.message, "lacks blocks"));
    unlink(images[first].path);
    cr_assert(!try_open(images[child].path) && strstr(err.message, id), "%s", err.message);
}

Test(incremental, nothing_is_retired_that_a_user_is_or_may_need)
{
    AUTO(guest) *guest = filled_guest(8);
    int first = save(guest, NONE, NULL), child = save(guest, first, NULL);
    struct halite_borrower *itself = halite_borrower_read(images[first].path, &err);
    uint64_t size = size_of(first);

    cr_assert_not(halite_lineage_retire(images[first].path, &itself, 1, NULL, false, &err));
    halite_borrower_free(itself);
    cr_assert_eq(truncate(images[child].path, (off_t)size_of(child) - 1), 0);
    cr_assert_not(retire(first, NULL, false));
    cr_assert_eq(size_of(first), size);
}

static void note_change(void *opaque)
{
    sem_post(opaque);
}

static void complain(const char *message)
{
    fprintf(stderr, "%s\n", message);
    abort();
}

static struct halite_restore *open_restore(int fd, bool io_uring, sem_t *changed)
{
    struct halite_restore_options options = {
        .engine.readahead = true,
        .io_uring = io_uring,
        .changed = note_change,
        .warn = complain,
        .fatal = complain,
        .opaque = changed,
    };
    bool try_eager;

    close(need_uffd());
    return halite_restore_new(fd, 0, &options, &try_eager, &err);
}

Test(incremental, a_lazy_save_restores_lazily_while_its_ancestors_are_retired)
{
    AUTO(guest) *guest = filled_guest(9);
    AUTO_TRACE order = random_order(guest, 100);

    for (int io_uring = 0; io_uring < 2; io_uring++) {
        int first = save(guest, NONE, &order), image = first;
        sem_t changed;

        for (uint32_t i = 0; i < 4; i++) {
            AUTO_CLOSE int uffd = need_uffd();
            AUTO_CLOSE int parent_fd = offer(image);

            scribble(guest, 100);
            rewrite(guest, i * 700, 200);
            image = save_against(guest, parent_fd, &order, uffd);
        }
        cr_assert_ok(retire(first, NULL, false));
        AUTO(halite_reader) *reader = open_image(image);
        AUTO_CLOSE int fd = open(images[image].path, O_RDONLY | O_CLOEXEC);
        AUTO(halite_fd_server) *fd_server = halite_fd_server_start(fd, reader, &err);

        sem_init(&changed, 0, 0);
        AUTO(halite_restore) *restore = open_restore(fd, io_uring, &changed);

        cr_assert_ok(
            fd_server && restore &&
            halite_restore_start(restore, guest->mappings, (struct halite_cpu_threads){ 0 }, &err));
        for (int i = image; i >= first; i--) {
            cr_assert_ok(retire(i, NULL, false) && !size_of(i));
        }
        for (int i = 0; i < 20; i++) {
            (void)*(volatile uint8_t *)halite_ram_address(&guest->ram, guest_random_page(guest));
        }
        halite_restore_hurry(restore);
        sem_wait(&changed);
        cr_assert_eq(digest(guest), images[image].digest);
    }
}

Test(incremental, ancestors_go_only_to_a_process_that_can_read_the_image)
{
    AUTO(guest) *guest = filled_guest(10);
    int first = save(guest, NONE, NULL), child = save(guest, first, NULL);
    AUTO(halite_reader) *reader = open_image(child);
    AUTO_CLOSE int fd = open(images[child].path, O_RDONLY | O_CLOEXEC);
    AUTO(halite_reader) *asker = halite_reader_open_file(fd, 0, &err);

    cr_assert(!halite_fd_server_get_ancestors(fd, asker, &err) &&
              strstr(err.message, "halite restore"));
    AUTO(halite_fd_server) *fd_server = halite_fd_server_start(fd, reader, &err);
    AUTO_CLOSE int name_only = open(images[child].path, O_PATH | O_CLOEXEC);
    AUTO_CLOSE int write_only = open(images[child].path, O_WRONLY | O_CLOEXEC);

    cr_assert_ok(fd_server);
    cr_assert_not(halite_fd_server_get_ancestors(name_only, asker, &err));
    cr_assert_not(halite_fd_server_get_ancestors(write_only, asker, &err));
    cr_assert_not(halite_fd_server_get_ancestors(hashes_fd, asker, &err));
    cr_assert_not(halite_verify(asker, NULL, &err));
    cr_assert_ok(halite_fd_server_get_ancestors(fd, asker, &err) &&
                 halite_verify(asker, NULL, &err));
}

static const struct halite_id template_key = { "a template's key" };

static bool fill_template(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                          struct halite_error *error)
{
    (void)error;
    halite_template_fill(opaque, first_page, count, bytes);
    return true;
}

static struct halite_template *memory_of(struct halite_reader *reader)
{
    struct halite_template *memory =
        halite_template_create(halite_reader_machine(reader)->page_count, &err);
    AUTO(halite_loader) *loader = halite_loader_from_reader(reader, &err);
    AUTO_TRACE trace = { 0 };

    cr_assert_ok(memory &&
                 halite_loader_run(loader, &(struct halite_installer){ fill_template, memory },
                                   &trace, &err));
    return memory;
}

static int save_clone(struct guest *guest, struct halite_reader *tmpl,
                      const struct halite_template *memory)
{
    __attribute__((cleanup(halite_parent_clear))) struct halite_parent parent = { 0 };
    AUTO_TRACE order = random_order(guest, 200);

    cr_assert_ok(halite_parent_from_template(&parent, tmpl, memory, &template_key, NULL, &err));
    return save_as(guest, (struct halite_save_request){
                              .uffd = -1, .pack.parent = &parent, .known_order = &order });
}

/* Into a new guest. Returns how many blocks that took. */
static uint64_t load_clone(int image, const uint32_t *layout, struct halite_reader *tmpl,
                           const struct halite_template *memory)
{
    AUTO(guest) *guest = guest_new(0, layout);
    AUTO(halite_reader) *reader = open_image(image);
    AUTO(halite_loader) *loader = halite_loader_from_reader(reader, &err);
    AUTO_CLOSE int uffd = need_uffd();
    struct halite_saved_clone clone = { tmpl, NULL, uffd, memory, reader, loader, guest->ram };
    AUTO_TRACE order = { 0 };

    cr_assert_ok(halite_saved_clone_load(&clone, &order, &err));
    cr_assert_eq(digest(guest), images[image].digest);
    return halite_loader_stats(loader).block_count;
}

static uint32_t count_differing(const struct guest *guest, const struct halite_template *memory)
{
    uint32_t count = 0;

    for (uint32_t page = 0; page < guest->machine->page_count; page++) {
        count += halite_machine_block_of(guest->machine, page) &&
                 !halite_page_is_zero(halite_ram_address(&guest->ram, page)) &&
                 !halite_template_equals(memory, page, halite_ram_address(&guest->ram, page));
    }
    return count;
}

Test(incremental, a_saved_clone_holds_what_differs_whatever_its_ram_blocks_have_become)
{
    static const uint32_t layouts[][MAX_TEST_BLOCKS] = {
        { 3000, 5 }, { 3000, 700, 5 }, { 1024, 2048 }, { 4000 }
    };
    AUTO(guest) *origin = filled_guest(31);
    int first = save(origin, NONE, NULL);

    rewrite(origin, 100, 600);
    AUTO(halite_reader) *tmpl = open_image(save(origin, first, NULL));
    AUTO(halite_reader) *other = open_image(first);
    struct halite_template *memory = memory_of(tmpl), *other_memory = memory_of(other);

    for (unsigned round = 0; round < 2 * ARRAY_COUNT(layouts); round++) {
        const uint32_t *layout = layouts[round / 2];
        AUTO(guest) *guest = guest_new(round, layout);

        for (uint32_t page = 0; page < sizes[0]; page++) {
            memcpy(halite_ram_address(&guest->ram, page), halite_ram_address(&origin->ram, page),
                   HALITE_PAGE_BYTES);
        }
        scribble(guest, round % 2 ? 3000 : 30);
        int image = save_clone(guest, tmpl, memory);
        AUTO(halite_reader) *reader = open_image(image);
        const struct halite_image_info *info = halite_reader_info(reader);
        uint32_t stored = 0;

        for (uint32_t i = 0; i < info->own_block_count; i++) {
            stored += halite_block_info_pages(&info->blocks[i]);
        }
        cr_assert_eq(stored, count_differing(guest, memory));
        cr_assert_eq(memcmp(&info->refs->template_key, &template_key, sizeof(template_key)), 0);
        load(guest, image);
        /* A block that reaches past the template's end cannot map it. */
        cr_assert_eq(load_clone(image, layout, tmpl, memory),
                     layout[0] > 3077 ? info->block_count : info->own_block_count);
        load_clone(image, layout, other, other_memory);
    }
    halite_template_free(memory);
    halite_template_free(other_memory);
}
