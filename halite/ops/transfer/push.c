/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Objects are sent only if missing, but finding their names takes reading them. The manifests of
 * the domain's earlier pushes save that, for whole images and for the lower layers of disks.
 */
#include "halite/ops/transfer/push.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "halite/catalogue/integrity.h"
#include "halite/catalogue/last-push.h"
#include "halite/catalogue/suspects.h"
#include "halite/convert/lineage.h"
#include "halite/disk/stub.h"
#include "halite/job/parallel-for.h"
#include "halite/ops/transfer/operand.h"
#include "halite/ops/transfer/relocation.h"
#include "halite/read/verify.h"
#include "halite/remote/cached-object.h"
#include "halite/remote/push.h"

struct push {
    struct halite_transfer *transfer;
    virConnect *connection;
    const struct operand *operand;
    struct halite_manifest *manifest;
    GHashTable *earlier; /* Parts at the remote, without names: by image id, or by digest. */
    xmlDoc *machine;     /* Only while the files that it names are sent. */
};

static void remember_parts(const struct push *p, const struct halite_manifest *earlier)
{
    FOR_EACH (const struct halite_part, part, earlier->parts) {
        struct halite_part nameless = { part->kind, NULL, part->object, part->digest,
                                        part->pieces };

        if (part->kind == HALITE_PART_DISK) {
            g_hash_table_insert(p->earlier, halite_digest_format(&part->digest),
                                g_memdup2(&nameless, sizeof(nameless)));
        } else if (part->kind == HALITE_PART_MEMORY || part->kind == HALITE_PART_ANCESTOR) {
            g_hash_table_insert(p->earlier, g_strdup(part->name),
                                g_memdup2(&nameless, sizeof(nameless)));
        }
    }
}

static bool keep_verifying(void *opaque, G_GNUC_UNUSED uint64_t done_bytes,
                           G_GNUC_UNUSED uint64_t total_bytes)
{
    return halite_transfer_step(opaque, NULL, 0, 0, IGNORE_ERROR);
}

struct image_job {
    struct halite_transfer *transfer;
    struct halite_part *part;
    int fd;
    uint64_t offset;
};

static bool send_image_or_pieces(void *opaque, uint64_t index, struct halite_error *err)
{
    const struct image_job *job = opaque;

    return index ? halite_pieces_send(job->transfer, job->fd, job->offset, &job->part->pieces, err)
                 : halite_object_send_file(job->transfer, job->fd, job->offset, &job->part->object,
                                           err);
}

/* Without libvirt's header, which is the host's own and changes when the domain is renamed. */
static bool send_image(const struct push *p, enum halite_part_kind kind, const uint8_t *id, int fd,
                       uint64_t offset, struct halite_error *err)
{
    char name[HALITE_ID_TEXT_BYTES];

    halite_id_format(id, name);
    const struct halite_part *whole = g_hash_table_lookup(p->earlier, name);
    struct image_job job = { p->transfer, halite_manifest_add(p->manifest, kind, name), fd,
                             offset };

    if (whole && halite_object_is_there(p->transfer, &whole->pieces) &&
        halite_object_is_there(p->transfer, &whole->object)) {
        job.part->kind = kind == HALITE_PART_PARTIAL ? HALITE_PART_ANCESTOR : kind;
        job.part->object = whole->object;
        job.part->pieces = whole->pieces;
        return true;
    }
    return halite_parallel_for(2, 2, send_image_or_pieces, &job, err);
}

static uint64_t payload_offset(int fd)
{
    struct halite_input input = halite_input_from_fd(&fd);
    struct halite_libvirt_header *header = halite_libvirt_header_read(&input, IGNORE_ERROR);
    uint64_t offset = header ? halite_libvirt_payload_offset(header) : 0;

    halite_libvirt_header_free(header);
    return offset;
}

static bool send_ancestor(const struct push *p, uint32_t index, struct halite_error *err)
{
    AUTO_FREE char *real = realpath(p->operand->path, NULL);
    g_autofree char *directory = g_path_get_dirname(real ?: p->operand->path);
    AUTO_FREE char *path = halite_lineage_find(directory, p->operand->image->reader, index, err);
    struct halite_kinship kinship;
    AUTO_CLOSE int fd =
        path && halite_lineage_read(path, &kinship, err) ? input_open(path, err) : -1;

    return fd >= 0 && send_image(p, kinship.is_partial ? HALITE_PART_PARTIAL : HALITE_PART_ANCESTOR,
                                 kinship.id.bytes, fd, payload_offset(fd), err);
}

static bool send_memory(const struct push *p, struct halite_error *err)
{
    const struct image_file *image = p->operand->image;

    if (!image) {
        return true;
    }
    const struct halite_image_info *info = halite_reader_info(image->reader);

    for (uint32_t i = 0; i < info->ancestor_count; i++) {
        if (!send_ancestor(p, i, err)) {
            return false;
        }
    }
    return send_image(p, HALITE_PART_MEMORY, info->id, image->file->fd, image->file->base, err);
}

/* The digest of a chain from one of its layers down, if that is known. */
static char *digest_beneath(const struct push *p, const struct halite_disk *disk, guint depth)
{
    const struct halite_layer *layer = disk->layers->pdata[depth];
    const GPtrArray *all = p->operand->history ? p->operand->history->catalogue->checkpoints : NULL;

    if (depth == 0 && disk->digest) {
        return g_strdup(disk->digest);
    }
    for (guint i = 0; all && i < all->len; i++) {
        const GPtrArray *disks = ((const struct halite_checkpoint *)all->pdata[i])->disks;

        FOR_EACH (const struct halite_disk, other, disks) {
            const struct halite_layer *top = other->layers->pdata[0];

            if (other->digest && g_strcmp0(top->path, layer->path) == 0) {
                return g_strdup(other->digest);
            }
        }
    }
    return disk_data_cached_digest(disk->layers, depth);
}

static bool send_chain(const struct push *p, const struct halite_disk *disk,
                       struct halite_part *part, struct halite_error *err)
{
    const struct halite_part *there = NULL;
    struct halite_sent_disk below, sent;
    guint depth = 0;

    /* Only a digest to hold the result against makes it safe to leave anything unread. */
    for (; disk->digest && !p->transfer->resends && depth < disk->layers->len; depth++) {
        g_autofree char *digest = digest_beneath(p, disk, depth);

        if (digest && (there = g_hash_table_lookup(p->earlier, digest))) {
            below = (struct halite_sent_disk){ there->object, there->digest };
            break;
        }
    }
    if (!halite_disk_send(p->transfer, disk->layers, depth, there ? &below : NULL, &sent, err)) {
        return false;
    }
    g_autofree char *found = halite_digest_format(&sent.digest);

    /* A checkpoint that was taken on a damaged layer differs from what the remote has of that. */
    if (there && !g_str_equal(found, disk->digest) &&
        !halite_disk_send(p->transfer, disk->layers, 0, NULL, &sent, err)) {
        return false;
    }
    part->object = sent.map;
    part->digest = sent.digest;
    return true;
}

static bool send_disk(const struct push *p, const struct halite_disk *disk,
                      struct halite_error *err)
{
    struct halite_part *part = halite_manifest_add(p->manifest, HALITE_PART_DISK, disk->target);

    if (!halite_chain_await(disk->layers, err) ||
        !disk_data_check(disk, disk->digest ? CHECK_PRESENT : CHECK_QUICK, err) ||
        !send_chain(p, disk, part, err)) {
        return halite_fail_prefix(err, "disk %s", disk->target);
    }
    g_autofree char *digest = halite_digest_format(&part->digest);
    const struct history *h = p->operand->history;

    if (!disk->digest || g_str_equal(digest, disk->digest)) {
        return true;
    }
    /* This records the damage. */
    if (h) {
        integrity_record(h->catalogue, h->checkpoint, disk,
                         &(struct disk_check_state){ .is_suspect = true });
    } else {
        disk_data_check(disk, CHECK_ALL, err);
    }
    return halite_fail(err, HALITE_CORRUPT,
                       "disk %s has been written or damaged since the checkpoint; see 'halite "
                       "verify'",
                       disk->target);
}

/* A definition can be edited to do without it, but memory cannot. */
static bool skip_missing(const struct push *p, xmlNode *node, const char *name,
                         struct halite_error *err)
{
    if (node->doc == p->machine && !p->transfer->resends &&
        !xml_find(node, "source/@startupPolicy[. != 'mandatory']")) {
        return halite_fail(err, HALITE_INVALID,
                           "the checkpoint cannot be restored without %s, which is missing; put "
                           "that back, or push all the rest with --force",
                           name);
    }
    progress_note("%s is not pushed, because it is missing on this host", name);
    return true;
}

/* A drive of the host, or a place on the network, stays in the XML, for the other host to accept.
 */
static bool send_medium(const struct push *p, xmlNode *element, struct halite_error *err)
{
    g_autofree char *name = medium_name(element);

    if (!name || xml_find(element, ".//encryption | .//slices") ||
        halite_manifest_find(p->manifest, HALITE_PART_MEDIUM, name)) {
        return true;
    }
    g_autoptr(GPtrArray) chain = disk_element_chain(p->connection, element);
    AUTO(halite_checkpoint) *owner = halite_checkpoint_new(NULL);
    struct halite_disk *disk = halite_checkpoint_add_disk(owner, NULL, 0);

    FOR_EACH (const struct halite_layer, layer, chain) {
        if (layer->path && access(layer->path, F_OK) < 0 && errno == ENOENT) {
            return skip_missing(p, element, layer->path, err);
        }
        if (!layer->path) {
            progress_note("%s is not pushed, because part of its backing chain is on the network",
                          name);
            return true;
        }
        halite_disk_add_layer(disk, layer->path, layer->format, NULL);
    }
    return send_chain(p, disk, halite_manifest_add(p->manifest, HALITE_PART_MEDIUM, name), err);
}

static bool send_boot_file(const struct push *p, xmlNode *node, struct halite_error *err)
{
    g_autofree char *path = xml_text(node, ".");

    if (halite_manifest_find(p->manifest, HALITE_PART_FILE, path)) {
        return true;
    }
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);

    if (fd < 0 && errno == ENOENT) {
        return skip_missing(p, node, path, err);
    }
    if (fd < 0) {
        return halite_fail_errno(err, errno, "cannot read %s", path);
    }
    struct halite_part *part = halite_manifest_add(p->manifest, HALITE_PART_FILE, path);

    return halite_object_send_file(p->transfer, fd, 0, &part->object, err) ||
           halite_fail_prefix(err, "%s", path);
}

static bool send_text(const struct push *p, const char *name, const char *text,
                      struct halite_error *err)
{
    struct halite_part *part = halite_manifest_add(p->manifest, HALITE_PART_TEXT, name);

    if (strlen(text) > HALITE_MAX_TEXT_BYTES) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "the checkpoint cannot be pushed, because its %s is larger than 16 MiB",
                           name);
    }
    return halite_object_send(p->transfer, text, strlen(text), &part->object, err);
}

/* With the files that it names. */
static bool send_xml(const struct push *p, const char *name, const char *text,
                     struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xml_parse(text, err);

    if (!doc) {
        return halite_fail_prefix(err, "%s", name);
    }
    g_autoptr(GPtrArray) media = xml_find_all(doc, MEDIA), files = find_boot_files(doc);
    struct push within = *p;

    within.machine = g_str_equal(name, MACHINE_TEXT) ? doc : NULL;
    for (guint i = 0; i < media->len + files->len; i++) {
        if (i < media->len ? !send_medium(&within, media->pdata[i], err)
                           : !send_boot_file(&within, files->pdata[i - media->len], err)) {
            return false;
        }
    }
    return send_text(p, name, text, err);
}

static bool send_machine(const struct push *p, struct halite_error *err)
{
    const struct operand *operand = p->operand;
    const char *xml = operand->image->file->libvirt->xml;
    xmlNode *cpu = xml_find(operand->cookie, "/cookie/cpu");

    if (cpu) {
        g_autoptr(xmlDoc) doc = xml_copy_element(cpu);
        g_autofree char *text = xml_format(doc);

        if (!send_text(p, CPU_TEXT, text, err)) {
            return false;
        }
    }
    /* A file has no definition but its machine. */
    return send_xml(p, MACHINE_TEXT, xml, err) &&
           (operand->history || send_text(p, HALITE_DEFINITION_FILE, xml, err));
}

static bool send_record(const struct push *p, const char *name,
                        bool (*send)(const struct push *p, const char *name, const char *text,
                                     struct halite_error *err),
                        struct halite_error *err)
{
    const struct history *h = p->operand->history;
    g_autofree char *text = halite_checkpoint_read(h->catalogue, h->checkpoint, name, err);

    /* With memory, the firmware's state is in that, and the domain may have been transient. */
    return text ? send(p, name, text, err) : err->os_errno == ENOENT && h->checkpoint->memory;
}

static bool verify_memory(const struct push *p, struct halite_error *err)
{
    struct halite_verify_observer observer = { .progress = keep_verifying, .opaque = p->transfer };

    if (!p->operand->image || halite_verify(p->operand->image->reader, &observer, err)) {
        return true;
    }
    if (err->code != HALITE_CANCELLED) {
        halite_suspects_add_image(p->operand->path);
    }
    return halite_fail_prefix(err, "%s", input_name(p->operand->path));
}

static bool send_definitions(const struct push *p, struct halite_error *err)
{
    return (!p->operand->image || send_machine(p, err)) &&
           (!p->operand->history || (send_record(p, HALITE_DEFINITION_FILE, send_xml, err) &&
                                     send_record(p, HALITE_FIRMWARE_FILE, send_text, err)));
}

static bool send_disks(const struct push *p, struct halite_error *err)
{
    const GPtrArray *disks = p->operand->checkpoint->disks;

    FOR_EACH (struct halite_disk, disk, disks) {
        if (!send_disk(p, disk, err)) {
            return false;
        }
    }
    return true;
}

/* These run side by side: some mostly take the processors, and others the network. */
static bool (*const tasks[])(const struct push *p, struct halite_error *err) = {
    send_memory,
    verify_memory,
    send_definitions,
    send_disks,
};

/* The first to fail stops the others, and only it counts as failed, since it knows the cause. */
static bool run_task(void *opaque, uint64_t index, struct halite_error *err)
{
    const struct push *p = (const struct push *)opaque + index;

    return tasks[index](p, err) || atomic_exchange(&p->transfer->is_abandoned, true);
}

/* Each task lists its parts by itself, so that the manifest is the same at every push. */
static bool send_parts(const struct push *p, struct halite_error *err)
{
    const struct operand *operand = p->operand;
    struct push each[ARRAY_COUNT(tasks)];

    for (size_t i = 0; i < ARRAY_COUNT(each); i++) {
        each[i] = *p;
        each[i].manifest = halite_manifest_new(operand->domain, operand->uuid, operand->checkpoint);
    }
    bool is_sent = halite_parallel_for(ARRAY_COUNT(each), ARRAY_COUNT(each), run_task, each, err);

    for (size_t i = 0; i < ARRAY_COUNT(each); i++) {
        g_ptr_array_extend_and_steal(p->manifest->parts, g_ptr_array_ref(each[i].manifest->parts));
        halite_manifest_free(each[i].manifest);
    }
    return is_sent;
}

/* Hosts that were cloned may share a machine id or a name, and one may have several catalogues. */
char *push_identify_host(virConnect *connection)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    g_autofree char *name = g_uri_escape_string(g_get_host_name(), NULL, false);
    g_autofree char *hash = halite_host_hash(root);

    return g_strconcat(name, "-", hash, NULL);
}

static bool send_checkpoint(struct location *location, virConnect *connection,
                            const struct operand *operand, struct halite_error *err)
{
    AUTO(halite_manifest) *manifest =
        halite_manifest_new(operand->domain, operand->uuid, operand->checkpoint);
    g_autofree char *host = push_identify_host(connection);
    g_autoptr(GHashTable) earlier = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    struct push p = { &location->transfer, connection, operand, manifest, .earlier = earlier };
    AUTO(halite_push) *push = halite_push_begin(p.transfer, location->key, manifest, host, err);

    for (guint i = 0; push && i < halite_push_earlier(push)->len; i++) {
        const struct halite_manifest *other = halite_push_earlier(push)->pdata[i];

        if (g_str_equal(other->uuid, manifest->uuid)) {
            remember_parts(&p, other);
        }
    }
    return push && send_parts(&p, err) && halite_push_commit(push, err);
}

/* The same at each push, so that the file is known again. */
static char *id_of_image(const struct image_file *image)
{
    char hex[HALITE_ID_TEXT_BYTES];

    halite_id_format(halite_reader_info(image->reader)->id, hex);
    return uuid_of_hex(hex);
}

/* Gives the checkpoint of a file what one in the catalogue has. */
static bool name_file(const struct operand *operand, const char *name, struct halite_error *err)
{
    struct halite_checkpoint *checkpoint = operand->checkpoint;
    g_autoptr(GPtrArray) none = g_ptr_array_new();
    struct halite_catalogue empty = { .checkpoints = none };
    struct stat status;

    g_free(checkpoint->id);
    checkpoint->id = id_of_image(operand->image);
    checkpoint->name = name ? g_strdup(name) : g_path_get_basename(operand->path);
    if (!name && strrchr(checkpoint->name, '.') > checkpoint->name) {
        *strrchr(checkpoint->name, '.') = '\0';
    }
    if (!checkpoint->created_us && fstat(operand->image->file->fd, &status) == 0) {
        checkpoint->created_us = MAX(status.st_mtime, 0) * G_USEC_PER_SEC;
    }
    return halite_catalogue_check_name(&empty, checkpoint->name, err) ||
           halite_fail_advise(err, "choose another name with --name");
}

static bool check_operand(const struct operand *operand, const char *name, struct halite_error *err)
{
    if (!operand->checkpoint) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is not a checkpoint, so no disks belong to it; make one with "
                           "'halite checkpoint'",
                           input_name(operand->path));
    }
    if (!operand->history) {
        return name_file(operand, name, err);
    }
    return !name || halite_fail(err, HALITE_INVALID,
                                "a checkpoint in the catalogue keeps its name; leave out --name");
}

/* A copy of a catalogue, which is named by a file in it, is not this host's to write. */
static void record_push(const struct operand *operand, const char *url)
{
    const struct history *h = operand->history;
    struct halite_error err;

    if (h && h->root && !last_push_record(h->catalogue, url, h->checkpoint->name, &err)) {
        progress_note("the push has worked, but 'halite status' will not show it: %s", err.message);
    }
}

json_object *push_checkpoint(const struct push_request *request, struct halite_error *err)
{
    if (location_is_named(request->checkpoint)) {
        return halite_fail_null(
            err, HALITE_INVALID,
            "name the checkpoint first, and then where it goes; one that has been "
            "pushed must be pulled before it can go elsewhere");
    }
    g_autoptr(virConnect) connection = virt_connect(request->uri, err);
    AUTO(operand) *operand = connection && virt_require_local(connection, err)
                                 ? operand_open(request->uri, NULL, request->checkpoint, true, err)
                                 : NULL;
    AUTO(location) *location = operand && check_operand(operand, request->name, err)
                                   ? location_open(request->url, request->key_file, true, err)
                                   : NULL;

    if (!location) {
        return NULL;
    }
    location->transfer.resends = request->force;
    if (!send_checkpoint(location, connection, operand, err)) {
        return NULL;
    }
    json_object *result = json_object_new_object();

    record_push(operand, location->transfer.remote->url);
    json_add_text(result, "domain", operand->domain);
    json_add_text(result, "uuid", operand->uuid);
    json_add_text(result, "name", operand->checkpoint->name);
    json_add_text(result, "url", location->transfer.remote->url);
    json_add_number(result, "sent_bytes", location->transfer.sent_bytes);
    return result;
}
