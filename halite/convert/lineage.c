/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/convert/lineage.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/stat.h>

#include "halite/base/glib.h"
#include "halite/base/output.h"
#include "halite/convert/libvirt-file.h"
#include "halite/read/ancestors.h"
#include "halite/read/fd-server.h"

/* Trimming a partial image copies it. */
#define LEAST_GAIN_DIVISOR 16u

G_DEFINE_AUTOPTR_CLEANUP_FUNC(DIR, closedir)

/* An open image or partial image. */
struct member {
    struct stat status;
    struct halite_source *source;
    struct halite_extent_map *extent_map;
    struct halite_reader *reader;
};

static void member_clear(struct member *member)
{
    halite_reader_free(member->reader);
    halite_source_free(member->source);
    halite_extent_map_free(member->extent_map);
}
#define AUTO_MEMBER __attribute__((cleanup(member_clear))) struct member

static bool read_member(struct member *member, int fd, struct halite_error *err)
{
    struct halite_input input = halite_input_from_fd(&fd);
    AUTO(halite_libvirt_header) *header = NULL;
    uint8_t magic[HALITE_LIBVIRT_MAGIC_BYTES];

    if (fd < 0 || fstat(fd, &member->status) < 0) {
        return halite_fail_errno(err, errno, "cannot open it");
    }
    if (!halite_read_at(fd, magic, sizeof(magic), 0, err) ||
        (halite_libvirt_has_magic(magic, sizeof(magic)) &&
         !(header = halite_libvirt_header_read(&input, err)))) {
        return false;
    }
    member->source =
        halite_source_from_file(fd, header ? halite_libvirt_payload_offset(header) : 0, 0, err);
    return member->source && (member->extent_map = halite_extent_map_read(member->source, err));
}

static bool member_open(struct member *member, const char *path, struct halite_error *err)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NOCTTY | O_CLOEXEC);

    return read_member(member, fd, err) || halite_fail_prefix(err, "%s", path);
}

static bool is_partial(const struct member *member)
{
    return member->extent_map->preamble.required_features == HALITE_FEATURE_PARTIAL_IMAGE;
}

/* Leaves it without a reader if the file borrows nothing. */
static bool member_open_borrower(struct member *member, const char *path, struct halite_error *err)
{
    return member_open(member, path, err) &&
           (member->extent_map->preamble.required_features != HALITE_FEATURE_ANCESTORS ||
            (member->reader = halite_reader_open(member->source, err)) ||
            halite_fail_prefix(err, "%s", path));
}

bool halite_lineage_read(const char *path, struct halite_kinship *kinship, struct halite_error *err)
{
    AUTO_MEMBER member = { 0 };

    if (!member_open_borrower(&member, path, err)) {
        return false;
    }
    *kinship = (struct halite_kinship){ .is_partial = is_partial(&member) };
    memcpy(&kinship->id, member.extent_map->preamble.id, sizeof(kinship->id));
    if (member.reader) {
        const struct halite_block_refs *refs = halite_reader_info(member.reader)->refs;

        kinship->ancestor_count = refs->ancestor_count;
        memcpy(kinship->ancestors, refs->ancestors, sizeof(kinship->ancestors));
    }
    return true;
}

/* Returns the path, and the source through *found. */
static char *search(const char *directory, const struct halite_block_refs *refs, uint32_t ancestor,
                    struct halite_source **found, struct halite_error *err)
{
    g_autoptr(DIR) listing = opendir(directory);
    struct halite_error cause = { 0 }, ignored; /* Most files are something else. */
    char id[HALITE_ID_TEXT_BYTES];

    if (!listing) {
        return halite_fail_errno_null(err, errno, "cannot look for its ancestors in %s", directory);
    }
    halite_id_format(refs->ancestors[ancestor].bytes, id);
    for (int by_name = 1; by_name >= 0; by_name--, rewinddir(listing)) {
        for (const struct dirent *entry; (entry = readdir(listing));) {
            g_autofree char *path = g_strconcat(directory, "/", entry->d_name, NULL);
            AUTO_MEMBER member = { 0 };

            if ((strstr(entry->d_name, id) != NULL) != by_name ||
                !g_file_test(path, G_FILE_TEST_IS_REGULAR) ||
                !member_open(&member, path, by_name ? &cause : &ignored)) {
                continue;
            }
            if (halite_extent_map_serves(member.extent_map, refs, ancestor)) {
                *found = TAKE(member.source);
                return TAKE(path);
            }
            if (halite_extent_map_is(member.extent_map, &refs->ancestors[ancestor])) {
                halite_error_set(&cause, HALITE_CORRUPT, "%s lacks blocks of it", path);
            }
        }
    }
    halite_error_set(err, HALITE_CORRUPT,
                     "it is incremental, and its ancestor %s is not in %s%s%s; put a complete copy "
                     "of that file there",
                     id, directory, cause.code ? ": " : "", cause.message);
    err->os_errno = ENOENT;
    return NULL;
}

char *halite_lineage_find(const char *directory, const struct halite_reader *user,
                          uint32_t ancestor, struct halite_error *err)
{
    struct halite_source *source = NULL;
    char *path = search(directory, halite_reader_info(user)->refs, ancestor, &source, err);

    halite_source_free(source);
    return path;
}

bool halite_lineage_attach(struct halite_reader *reader, const char *path, struct halite_error *err)
{
    const struct halite_block_refs *refs = halite_reader_info(reader)->refs;
    AUTO_FREE char *resolved = refs->count ? realpath(path, NULL) : NULL;
    HALITE_AUTO_SOURCES sources = { 0 };

    if (!resolved) {
        return !refs->count || halite_fail_errno(err, errno, "cannot look for its ancestors");
    }
    for (const char *directory = dirname(resolved); sources.count < refs->ancestor_count;
         sources.count++) {
        AUTO_FREE char *found =
            search(directory, refs, (uint32_t)sources.count, &sources.items[sources.count], err);

        if (!found) {
            return false;
        }
    }
    return halite_ancestors_attach(reader, sources.items, sources.count, err);
}

struct halite_borrower {
    struct stat status;
    struct halite_block_refs refs; /* Without their hidden pages. */
};

struct halite_borrower *halite_borrower_read(const char *path, struct halite_error *err)
{
    AUTO_MEMBER member = { 0 };

    if (!member_open_borrower(&member, path, err)) {
        return NULL;
    }
    struct halite_borrower *borrower = g_new0(struct halite_borrower, 1);

    borrower->status = member.status;
    if (member.reader) {
        struct halite_block_refs *refs = &borrower->refs;

        *refs = *halite_reader_info(member.reader)->refs;
        refs->items = g_memdup2(refs->items, refs->count * sizeof(*refs->items));
        refs->hidden = NULL;
    }
    return borrower;
}

void halite_borrower_free(struct halite_borrower *borrower)
{
    if (borrower) {
        halite_block_refs_clear(&borrower->refs);
        free(borrower);
    }
}

static int by_offset(const void *a, const void *b)
{
    const struct halite_stored_range *left = a, *right = b;

    return (left->offset > right->offset) - (left->offset < right->offset);
}

static void merge_runs(struct halite_extent_map *kept)
{
    size_t count = kept->run_count;

    if (count) {
        qsort(kept->runs, count, sizeof(*kept->runs), by_offset);
        kept->run_count = 1;
    }
    for (size_t i = 1; i < count; i++) {
        struct halite_stored_range run = kept->runs[i], *last = &kept->runs[kept->run_count - 1];

        if (run.offset <= last->offset + last->bytes) {
            last->bytes = MAX(last->bytes, run.offset + run.bytes - last->offset);
        } else {
            kept->runs[kept->run_count++] = run;
        }
    }
}

static bool keep_block_refs(struct halite_extent_map *kept, size_t *capacity,
                            const struct member *ancestor, const struct halite_block_refs *refs,
                            struct halite_error *err)
{
    if (!halite_grow(&kept->runs, capacity, kept->run_count + refs->count, sizeof(*kept->runs),
                     err)) {
        return false;
    }
    for (uint32_t i = 0; i < refs->count; i++) {
        const struct halite_block_ref *ref = &refs->items[i];
        struct halite_stored_range run = { ref->record.offset, ref->record.bytes, 0 };

        /* What it lacks may be in another file of the same id. */
        if (halite_extent_map_is(ancestor->extent_map, &refs->ancestors[ref->ancestor]) &&
            halite_extent_map_find(ancestor->extent_map, &ref->record, &run.position)) {
            kept->runs[kept->run_count++] = run;
        }
    }
    merge_runs(kept);
    return true;
}

/* All that comes before the kept runs in a partial image. */
static uint8_t *encode_start(const struct halite_extent_map *kept, size_t *length,
                             struct halite_error *err)
{
    struct halite_encoder out = { 0 };
    uint8_t preamble[HALITE_PREAMBLE_BYTES];

    halite_preamble_encode(&kept->preamble, preamble);
    halite_put_bytes(&out, preamble, sizeof(preamble));
    halite_record_begin(&out);
    halite_extent_map_encode(kept, &out);
    halite_record_end(&out, sizeof(preamble), HALITE_RECORD_KEPT);
    if (out.failed) {
        free(out.bytes);
        return halite_fail_errno_null(err, ENOMEM, "cannot encode a partial image");
    }
    halite_record_seal(out.bytes + sizeof(preamble), &kept->preamble, sizeof(preamble));
    *length = out.length;
    return out.bytes;
}

static bool shrink(const char *path, const struct member *ancestor,
                   const struct halite_extent_map *kept, const uint8_t *start, size_t start_bytes,
                   struct halite_error *err)
{
    if (!kept->run_count) {
        return unlink(path) == 0 || halite_fail_errno(err, errno, "cannot remove %s", path);
    }
    AUTO(halite_output) *output = halite_output_open(path, err);

    if (!output) {
        return false;
    }
    int fd = halite_output_fd(output);
    bool good = halite_write_all(fd, start, start_bytes, err);

    for (size_t i = 0; good && i < kept->run_count; i++) {
        good = halite_source_copy(ancestor->source, kept->runs[i].position, kept->runs[i].bytes, fd,
                                  err);
    }
    return good ? halite_output_commit(output, err)
                : halite_fail_prefix(err, "cannot shrink %s", path);
}

bool halite_lineage_retire(const char *path, struct halite_borrower *const *users,
                           size_t user_count, uint64_t *freed_bytes, bool dry_run,
                           struct halite_error *err)
{
    AUTO_MEMBER ancestor = { 0 };
    /* The runs that users borrow, with their positions in the ancestor's file. */
    AUTO(halite_extent_map) *kept = g_new0(struct halite_extent_map, 1);
    AUTO_FREE uint8_t *start = NULL;
    size_t capacity = 0, start_bytes = 0;
    bool is_user = false;

    if (!member_open(&ancestor, path, err)) {
        return false;
    }
    kept->preamble = ancestor.extent_map->preamble;
    kept->preamble.required_features = HALITE_FEATURE_PARTIAL_IMAGE;
    kept->preamble.optional_features = 0;
    for (size_t i = 0; i < user_count; i++) {
        if (!keep_block_refs(kept, &capacity, &ancestor, &users[i]->refs, err)) {
            return false;
        }
        is_user |= users[i]->status.st_dev == ancestor.status.st_dev &&
                   users[i]->status.st_ino == ancestor.status.st_ino;
    }
    if (kept->run_count && !(start = encode_start(kept, &start_bytes, err))) {
        return false;
    }
    uint64_t size = kept->preamble.is_index_only ? ancestor.status.st_blocks * S_BLKSIZE
                                                 : ancestor.status.st_size;
    uint64_t left = start_bytes;

    for (size_t i = 0; i < kept->run_count; i++) {
        left += kept->runs[i].bytes;
    }
    if (is_user && !dry_run) {
        return halite_fail(err, HALITE_INVALID, "%s is still in use", path);
    }
    uint64_t gain = size - MIN(left, size);
    bool is_worth_it = !is_partial(&ancestor) || gain >= size / LEAST_GAIN_DIVISOR;

    if (freed_bytes) {
        *freed_bytes = is_worth_it ? gain : 0;
    }
    return dry_run || !is_worth_it || shrink(path, &ancestor, kept, start, start_bytes, err);
}
