/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/images.h"

#include "halite/base/output.h"
#include "halite/catalogue/image-file.h"
#include "halite/catalogue/memory.h"
#include "halite/catalogue/suspects.h"
#include "halite/convert/guest.h"
#include "halite/convert/lineage.h"
#include "halite/ops/transfer/location.h"

/* Not the name of a whole image, so that one commit of the catalogue exchanges the two. */
#define INDEX_ONLY_SUFFIX ".hollow"

/* What a restore has left in the cache is not fetched again. */
static bool write_object(const struct images *images, const struct halite_part *part, int fd,
                         struct halite_error *err)
{
    struct halite_cache cache;

    if (!part->pieces.bytes || !images->transfer->remote->is_on_network) {
        return halite_object_fetch_file(images->transfer, &part->object, fd, err);
    }
    AUTO(halite_source) *cached =
        location_find_cache(&cache, false, err)
            ? halite_cached_object_open(images->transfer, part, &cache, err)
            : NULL;

    return cached && halite_cached_object_load(cached, err) &&
           halite_cached_object_copy(cached, 0, cached->bytes, fd, lseek(fd, 0, SEEK_CUR), err);
}

/* Its name has the id in it, for readers to find it by, and is never that of a file in use. */
static char *fetch_image(const struct images *images, const struct halite_part *part,
                         const struct halite_libvirt_header *header, struct halite_error *err)
{
    g_autofree char *name = g_strdup_printf("%s-%08x.sav", part->name, g_random_int());
    g_autofree char *path = halite_memory_path(images->catalogue, name);
    AUTO(halite_output) *output = halite_output_open(path, err);
    struct halite_kinship kinship;
    char id[HALITE_ID_TEXT_BYTES];

    if (!output ||
        (header && !halite_libvirt_header_write(halite_output_fd(output), header, err)) ||
        !write_object(images, part, halite_output_fd(output), err) ||
        !halite_output_commit(output, err)) {
        return halite_fail_prefix_null(err, "its memory");
    }
    if (!halite_lineage_read(path, &kinship, err)) {
        return NULL;
    }
    halite_id_format(kinship.id.bytes, id);
    return g_str_equal(id, part->name) ||
                   fail_missing_part("the image that its manifest names", err)
               ? g_steal_pointer(&path)
               : NULL;
}

static bool provide_ancestor(const struct images *images, const struct halite_reader *reader,
                             uint32_t index, struct halite_error *err)
{
    g_autofree char *directory = halite_memory_path(images->catalogue, NULL);
    AUTO_FREE char *path = halite_lineage_find(directory, reader, index, err);
    char id[HALITE_ID_TEXT_BYTES];

    if (path) {
        return true;
    }
    halite_id_format(halite_reader_info(reader)->ancestors[index].bytes, id);
    const struct halite_part *part =
        halite_manifest_find(images->manifest, HALITE_PART_ANCESTOR, id)
            ?: halite_manifest_find(images->manifest, HALITE_PART_PARTIAL, id);
    g_autofree char *fetched = part ? fetch_image(images, part, NULL, err) : NULL;

    return part ? fetched != NULL
                : fail_missing_part("an earlier image that its memory builds on", err);
}

static bool names_an_image_of(const struct halite_manifest *manifest, const char *file)
{
    FOR_EACH (const struct halite_part, part, manifest->parts) {
        if (halite_part_is_image(part) && strstr(file, part->name)) {
            return true;
        }
    }
    return false;
}

/* The marks do not say in which of a checkpoint's files the damage is. */
static bool shares_suspect_image(const struct images *images)
{
    FOR_EACH (const struct halite_checkpoint, other, images->catalogue->checkpoints) {
        bool shares = other->memory && names_an_image_of(images->manifest, other->memory);

        FOR_EACH (const char, ancestor, other->ancestors) {
            shares = shares || names_an_image_of(images->manifest, ancestor);
        }
        if (shares && halite_suspects_have(images->catalogue, other, NULL)) {
            return true;
        }
    }
    return false;
}

static struct halite_reader *open_prefetched(const struct images *images,
                                             struct halite_cache *cache, struct halite_error *err)
{
    const struct halite_remote *remote = images->transfer->remote;
    AUTO(halite_reader) *reader =
        location_find_cache(cache, remote->is_on_network, err)
            ? halite_remote_image_open(images->transfer, images->manifest, cache, NULL, err)
            : NULL;

    return reader && halite_remote_image_prefetch(reader, true, remote->width, err) &&
                   halite_remote_image_prefetch(reader, false, remote->width, err)
               ? TAKE(reader)
               : NULL;
}

/*
 * Readers take any file that has an ancestor's id, so a good copy must not lie beside a damaged
 * one. This image borrows nothing, and has an id of its own.
 */
static bool fetch_repacked(const struct images *images, const struct halite_libvirt_header *header,
                           struct halite_error *err)
{
    g_autofree char *name = g_strdup_printf("%08x.sav", g_random_int());
    g_autofree char *path = halite_memory_path(images->catalogue, name);
    struct halite_cache cache;
    AUTO(halite_reader) *reader = open_prefetched(images, &cache, err);
    AUTO(halite_loader) *loader = reader ? halite_loader_from_reader(reader, err) : NULL;
    AUTO(halite_guest) *guest =
        loader ? halite_guest_read_image(loader, halite_reader_info(reader)->block_bytes, err)
               : NULL;
    AUTO(halite_output) *output = guest ? halite_output_open(path, err) : NULL;

    if (!output || !halite_libvirt_header_write(halite_output_fd(output), header, err) ||
        !halite_guest_write_image(guest, halite_output_fd(output),
                                  &(struct halite_pack_options){ 0 }, err) ||
        !halite_output_commit(output, err)) {
        return halite_fail_prefix(err, "its memory");
    }
    return memory_enter(images->catalogue, images->checkpoint, path, err);
}

bool images_fetch(const struct images *images, const struct halite_libvirt_header *header,
                  struct halite_error *err)
{
    if (halite_remote_image_has_pieces(images->manifest) && shares_suspect_image(images)) {
        return fetch_repacked(images, header, err);
    }
    const struct halite_part *part =
        halite_manifest_find(images->manifest, HALITE_PART_MEMORY, NULL);
    g_autofree char *path = fetch_image(images, part, header, err);
    AUTO(image_file) *image = path ? image_file_open_index(path, err) : NULL;

    if (!image) {
        return false;
    }
    if (halite_reader_info(image->reader)->is_index_only) {
        return fail_missing_part("its memory", err);
    }
    for (uint32_t i = 0; i < halite_reader_info(image->reader)->ancestor_count; i++) {
        if (!provide_ancestor(images, image->reader, i, err)) {
            return false;
        }
    }
    return memory_enter(images->catalogue, images->checkpoint, path, err);
}

bool images_make_index_only(const struct images *images, const struct halite_libvirt_header *header,
                            const struct halite_reader *remote, struct halite_error *err)
{
    struct halite_checkpoint *checkpoint = images->checkpoint;

    checkpoint->memory = g_strconcat(checkpoint->id, INDEX_ONLY_SUFFIX, NULL);
    g_autofree char *path = halite_memory_path(images->catalogue, checkpoint->memory);
    AUTO(halite_output) *output = halite_output_open(path, err);

    return output &&
           ((halite_libvirt_header_write(halite_output_fd(output), header, err) &&
             halite_remote_image_write_index_only(remote, halite_output_fd(output), err) &&
             halite_output_commit(output, err)) ||
            halite_fail_prefix(err, "its memory"));
}

bool images_are_index_only(const struct halite_checkpoint *checkpoint)
{
    return checkpoint->memory && g_str_has_suffix(checkpoint->memory, INDEX_ONLY_SUFFIX);
}

bool images_fill(const struct images *images, struct halite_error *err)
{
    const struct halite_part *part =
        halite_manifest_find(images->manifest, HALITE_PART_MEMORY, NULL);
    g_autofree char *path = halite_memory_path(images->catalogue, images->checkpoint->memory);
    AUTO(image_file) *index_only = image_file_open_index(path, err);
    char id[HALITE_ID_TEXT_BYTES];

    if (!index_only) {
        return false;
    }
    halite_id_format(halite_reader_info(index_only->reader)->id, id);
    if (!part || !g_str_equal(part->name, id) || !index_only->file->libvirt) {
        return halite_fail(err, HALITE_INVALID,
                           "this host has a checkpoint with the same id and other memory; remove "
                           "that with 'halite delete' first");
    }
    return images_fetch(images, index_only->file->libvirt, err);
}
