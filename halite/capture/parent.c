/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/capture/parent.h"

#include <errno.h>

#include "halite/base/util.h"
#include "halite/read/load.h"

static bool list_blocks(const struct halite_image_info *info, struct halite_block_refs *blocks,
                        struct halite_error *err)
{
    const struct halite_block_refs *refs = info->refs;

    *blocks = *refs;
    blocks->items = halite_alloc(info->block_count, sizeof(*blocks->items), err);
    blocks->hidden = halite_alloc(refs->hidden_count, sizeof(*blocks->hidden), err);
    if (!blocks->items || !blocks->hidden) {
        return false;
    }
    memcpy(&blocks->ancestors[blocks->ancestor_count++], info->id, sizeof(info->id));
    blocks->count = info->block_count;
    for (uint32_t i = 0; i < info->block_count; i++) {
        blocks->items[i] =
            i < info->own_block_count
                ? (struct halite_block_ref){ refs->ancestor_count, info->blocks[i], 0, 0 }
                : refs->items[i - info->own_block_count];
    }
    for (size_t i = 0; i < refs->hidden_count; i++) {
        blocks->hidden[i] = refs->hidden[i];
    }
    return true;
}

/* What a block reference hides is worked out from the map, so that must give each block all its
 * pages. */
static bool read_map(struct halite_parent *parent, struct halite_reader *reader, uint32_t *total,
                     struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    AUTO_FREE uint32_t *mapped = halite_alloc(info->block_count, sizeof(*mapped), err);
    struct halite_extent extent = { 0 };
    size_t capacity = 0;

    while (mapped &&
           halite_reader_next_extent(reader, extent.first_page + extent.page_count, &extent, err)) {
        if (extent.block == HALITE_NO_BLOCK) {
            for (uint32_t i = 0; i < info->block_count; i++) {
                if (mapped[i] != halite_block_info_pages(&info->blocks[i])) {
                    return halite_fail_malformed(err, "page map");
                }
            }
            return true;
        }
        if (!APPEND(parent->extents, parent->extent_count, capacity, extent, err)) {
            break;
        }
        mapped[extent.block] += extent.page_count;
        *total += extent.page_count;
    }
    return false;
}

bool halite_parent_read(struct halite_parent *parent, struct halite_reader *reader, int hashes_fd,
                        struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    uint32_t page_count = 0;

    if (!list_blocks(info, &parent->blocks, err) || !read_map(parent, reader, &page_count, err)) {
        return false;
    }
    if (!halite_hashes_read(hashes_fd, info->id, &parent->hashes) ||
        parent->hashes.count != page_count) {
        halite_parent_clear(parent);
    }
    return true;
}

bool halite_parent_from_template(struct halite_parent *parent, struct halite_reader *reader,
                                 const struct halite_template *tmpl, const struct halite_id *key,
                                 const struct halite_verify_observer *observer,
                                 struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    AUTO_FREE uint64_t *damaged = halite_bitmap_new(info->block_count, err);
    struct halite_error damage;
    uint32_t page_count = 0;

    if (!damaged || !list_blocks(info, &parent->blocks, err) ||
        !read_map(parent, reader, &page_count, err) ||
        !halite_verify_blocks(reader, observer, damaged, &damage, err)) {
        return false;
    }
    if (damage.code) {
        *err = damage;
        return false;
    }
    parent->tmpl = tmpl;
    parent->blocks.has_template_key = true;
    parent->blocks.template_key = *key;
    return true;
}

bool halite_parent_copy_index(struct halite_reader *reader, int fd, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    struct halite_source *source = halite_reader_source(reader);
    uint64_t head_bytes = info->own_block_count ? info->blocks[0].offset : info->trace_offset;

    return halite_source_copy(source, 0, head_bytes, fd, err) &&
           (lseek(fd, (off_t)info->trace_offset, SEEK_SET) >= 0 ||
            halite_fail_errno(err, errno, "cannot seek")) &&
           halite_source_copy(source, info->trace_offset, info->image_bytes - info->trace_offset,
                              fd, err);
}

bool halite_parent_check(struct halite_reader *reader, struct halite_hashes *hashes,
                         const struct halite_verify_observer *observer, struct halite_error *damage,
                         struct halite_error *err)
{
    __attribute__((cleanup(halite_parent_clear))) struct halite_parent parent = { 0 };
    AUTO_FREE uint64_t *damaged = halite_bitmap_new(halite_reader_info(reader)->block_count, err);
    uint32_t total = 0;

    if (!damaged || !read_map(&parent, reader, &total, err) ||
        !halite_verify_blocks(reader, observer, damaged, damage, err)) {
        return false;
    }
    if (total != hashes->count) {
        return halite_fail_malformed(err, "page map");
    }
    struct halite_hash *hash = hashes->items;

    for (size_t i = 0; i < parent.extent_count; hash += parent.extents[i++].page_count) {
        if (bit_test(damaged, parent.extents[i].block)) {
            memset(hash, 0, parent.extents[i].page_count * sizeof(*hash));
        }
    }
    return true;
}

struct hashing {
    const struct halite_hasher *hasher;
    const struct halite_page_set *pages;
    struct halite_hash *hashes;
};

static bool hash_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                       struct halite_error *err)
{
    const struct hashing *job = opaque;

    for (uint32_t i = 0; i < count; i++) {
        if (!halite_page_set_has(job->pages, first_page + i)) {
            return halite_fail_malformed(err, "page map");
        }
        job->hashes[halite_page_set_rank(job->pages, first_page + i)] =
            halite_hasher_run(job->hasher, bytes + i * HALITE_PAGE_BYTES);
    }
    return true;
}

static struct halite_page_set *mapped_pages(struct halite_reader *reader, struct halite_error *err)
{
    AUTO(halite_page_set) *pages =
        halite_page_set_new(halite_reader_machine(reader)->page_count, err);
    __attribute__((cleanup(halite_parent_clear))) struct halite_parent parent = { 0 };
    uint32_t total = 0;

    if (!pages || !read_map(&parent, reader, &total, err)) {
        return NULL;
    }
    for (size_t i = 0; i < parent.extent_count; i++) {
        for (uint32_t j = 0; j < parent.extents[i].page_count; j++) {
            if (!halite_page_set_add(pages, parent.extents[i].first_page + j, err)) {
                return NULL;
            }
        }
    }
    halite_page_set_seal(pages);
    return TAKE(pages);
}

bool halite_parent_hash(struct halite_reader *reader, struct halite_hashes *hashes,
                        struct halite_error *err)
{
    AUTO(halite_page_set) *pages = mapped_pages(reader, err);

    if (!pages || !halite_hash_key_new(&hashes->key, err)) {
        return false;
    }
    memcpy(&hashes->image, halite_reader_info(reader)->id, sizeof(hashes->image));
    hashes->count = halite_page_set_count(pages);
    hashes->items = halite_alloc(hashes->count, sizeof(*hashes->items), err);

    AUTO_FREE struct halite_hasher *hasher = halite_hasher_new(&hashes->key, err);
    AUTO(halite_loader) *loader = halite_loader_from_reader(reader, err);
    struct hashing job = { hasher, pages, hashes->items };
    __attribute__((cleanup(halite_trace_clear))) struct halite_trace unused = { 0 };

    return hashes->items && hasher && loader &&
           halite_loader_run(loader,
                             &(struct halite_installer){ .put = hash_pages, .opaque = &job },
                             &unused, err);
}
