/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Every path is this host's choice, and is made before the XML is checked and any data is
 * fetched. The checkpoint appears with the last commit of the catalogue.
 */
#include "halite/ops/transfer/import.h"

#include <errno.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "halite/base/output.h"
#include "halite/catalogue/suspects.h"
#include "halite/disk/check.h"
#include "halite/disk/qemu-img.h"
#include "halite/disk/stamp.h"
#include "halite/disk/stub.h"
#include "halite/job/interrupt.h"
#include "halite/job/parallel-for.h"
#include "halite/job/progress.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/transfer/disk-job.h"
#include "halite/ops/transfer/images.h"
#include "halite/ops/transfer/pulled-media.h"
#include "halite/ops/transfer/relocation.h"
#include "halite/virt/definition.h"
#include "halite/virt/host-resources.h"
#include "halite/virt/save-file.h"

enum {
    /* With the overlays of a restore and a checkpoint, still few enough for any libvirt. */
    MAX_LAYERS = 20,
    /* A few rounds of requests, which take no longer than starting a worker does. */
    MAX_EAGER_CHUNKS = 16,
    MAX_STEM_CHARACTERS = 40,
    MAX_XML_BYTES = 1 << 20
};

struct pull {
    const struct import_request *request;
    struct halite_transfer *transfer;
    struct history *history;
    const struct halite_manifest *manifest;
    struct halite_checkpoint *checkpoint; /* Ours, until the catalogue has it. */
    xmlDoc *machine, *cpu, *definition;   /* Any may be NULL. */
    char *relocated_xml;
};

static void pull_clear(struct pull *p)
{
    xmlFreeDoc(p->machine);
    xmlFreeDoc(p->cpu);
    xmlFreeDoc(p->definition);
    g_free(p->relocated_xml);
    halite_checkpoint_free(p->checkpoint);
}

struct document {
    const struct pull *pull;
    const char *name;
    bool is_required;
    xmlDoc **doc;
};

static bool fetch_document(void *opaque, uint64_t index, struct halite_error *err)
{
    const struct document *d = (const struct document *)opaque + index;
    const struct pull *p = d->pull;
    const struct halite_part *part = halite_manifest_find(p->manifest, HALITE_PART_TEXT, d->name);

    if (!part) {
        return !d->is_required || fail_missing_part(d->name, err);
    }
    g_autofree char *text = halite_object_fetch(p->transfer, &part->object, MAX_XML_BYTES, err);

    return (text && (*d->doc = xml_parse(text, err))) || halite_fail_prefix(err, "%s", d->name);
}

static bool fetch_documents(struct pull *p, struct halite_error *err)
{
    bool has_memory = halite_manifest_find(p->manifest, HALITE_PART_MEMORY, NULL);
    struct document documents[] = { { p, HALITE_DEFINITION_FILE, !has_memory, &p->definition },
                                    { p, MACHINE_TEXT, true, &p->machine },
                                    { p, CPU_TEXT, false, &p->cpu } };
    unsigned count = has_memory ? ARRAY_COUNT(documents) : 1;

    return halite_parallel_for(count, count, fetch_document, documents, err);
}

/*
 * The disk that the new one is likely to differ least from: its parent's, or else the newest. Any
 * that seems intact goes before those that do not.
 */
static const struct halite_disk *find_base(const struct pull *p, const struct halite_part *part)
{
    const struct halite_catalogue *catalogue = p->history->catalogue;
    const char *parent = p->checkpoint->parent;
    g_autofree char *copy = parent ? second_copy_id(parent) : NULL;
    g_autoptr(GPtrArray) choices = g_ptr_array_new();
    const struct halite_disk *doubtful = NULL;

    g_ptr_array_add(choices, halite_catalogue_find(catalogue, copy));
    g_ptr_array_add(choices, halite_catalogue_find(catalogue, parent));
    for (guint i = catalogue->checkpoints->len; i > 0; i--) {
        g_ptr_array_add(choices, catalogue->checkpoints->pdata[i - 1]);
    }
    FOR_EACH (const struct halite_checkpoint, other, choices) {
        const struct halite_disk *disk = other ? disks_find(other->disks, part->name) : NULL;

        if (!disk || halite_suspects_have(catalogue, other, disk)) {
            continue;
        }
        if (disk_data_seems_intact(disk)) {
            return disk;
        }
        doubtful = doubtful ?: disk;
    }
    return doubtful && disk_data_check(doubtful, CHECK_QUICK, IGNORE_ERROR) ? doubtful : NULL;
}

static bool can_build_on(const struct halite_disk *base, guint first)
{
    /* Its lowest layer would open alone, with zeros for all that has yet to arrive. */
    if (halite_chain_find_stub(base->layers)) {
        return false;
    }
    AUTO(halite_nbd) *view = halite_nbd_open(base->layers, first, false, IGNORE_ERROR);
    const struct halite_layer *bottom = base->layers->pdata[base->layers->len - 1];
    AUTO(halite_layer_file) *header = g_str_equal(bottom->format, "raw")
                                          ? NULL
                                          : halite_layer_file_read(bottom->path, IGNORE_ERROR);

    return view && !(header && header->backing);
}

static void plan_disk(const struct pull *p, const struct halite_part *part)
{
    const struct halite_disk *base = find_base(p, part);
    struct halite_disk *disk =
        halite_checkpoint_add_disk(p->checkpoint, part->name, part->digest.disk_bytes);
    g_autofree char *own_directory = halite_disk_path(p->history->catalogue, NULL);
    g_autofree char *stem = g_strdup_printf("%.*s-%s.qcow2", MAX_STEM_CHARACTERS,
                                            p->history->catalogue->domain, part->name);
    g_autofree char *path =
        disk_overlay_name(g_strcanon(stem, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "-.", '_'),
                          p->request->disk_dir ?: own_directory);
    /* Where the chain would be too long, its lowest layer still has most of the data. */
    guint first = base && base->layers->len >= MAX_LAYERS ? base->layers->len - 1 : 0;

    disk->digest = halite_digest_format(&part->digest);
    halite_disk_add_layer(disk, path, "qcow2", NULL);
    if (!base || !can_build_on(base, first)) {
        return;
    }
    for (guint i = first; i < base->layers->len; i++) {
        const struct halite_layer *layer = base->layers->pdata[i];

        halite_disk_add_layer(disk, layer->path, layer->format, NULL);
    }
}

static bool plan_disks(const struct pull *p, struct halite_error *err)
{
    FOR_EACH (const struct halite_part, part, p->manifest->parts) {
        if (part->kind != HALITE_PART_DISK) {
            continue;
        }
        xmlNode *element = disk_element(p->machine ?: p->definition, part->name);

        if (!element || xml_find(element, "readonly")) {
            return halite_fail(err, HALITE_CORRUPT,
                               "the checkpoint has data for the disk %s, but its domain XML has no "
                               "such writable disk; push it again with --force",
                               part->name);
        }
        plan_disk(p, part);
    }
    return true;
}

static bool relocate_documents(const struct pull *p, struct halite_error *err)
{
    struct relocation relocation = { p->history, p->manifest, p->checkpoint->disks,
                                     p->request->trusts_definition, p->request->notes };
    xmlDoc *docs[] = { p->definition, p->machine };
    g_autoptr(GPtrArray) host_resources = g_ptr_array_new_with_free_func(g_free);

    for (size_t i = 0; i < G_N_ELEMENTS(docs); i++) {
        if (docs[i] && !relocate(&relocation, docs[i], err)) {
            return false;
        }
        if (docs[i] && !relocation.is_trusted) {
            host_resources_list(docs[i], host_resources);
        }
    }
    FOR_EACH (const char, line, host_resources) {
        progress_note("%s", line);
    }
    return !host_resources->len ||
           halite_fail(err, HALITE_INVALID,
                       "the domain XML asks for the files, devices or settings of this host that "
                       "are listed above; if you trust whoever can write to the remote, add "
                       "--trust-definition");
}

/* The file has no name until it is whole, so QEMU's tools reach it through /proc. */
static bool fetch_layer(const struct pull *p, const struct halite_part *part,
                        const GPtrArray *layers, struct halite_error *err)
{
    struct halite_layer *top = layers->pdata[0];
    const struct halite_layer *backing = layers->len > 1 ? layers->pdata[1] : NULL;
    AUTO(halite_output) *output = halite_output_open(top->path, err);

    if (!output) {
        return false;
    }
    g_autofree char *handle = g_strdup_printf("/proc/%d/fd/%d", getpid(), halite_output_fd(output));
    struct halite_layer unnamed = { .path = handle, .format = top->format };
    g_autoptr(GPtrArray) chain = g_ptr_array_new();
    struct halite_sent_disk sent = { part->object, part->digest };

    for (guint i = 0; i < layers->len; i++) {
        g_ptr_array_add(chain, i ? layers->pdata[i] : &unnamed);
    }
    return (qemu_img_create(handle, part->digest.disk_bytes, backing, "", err) &&
            halite_disk_fetch(p->transfer, &sent, chain, err) &&
            halite_output_commit(output, err)) ||
           halite_fail_prefix(err, "%s", top->path);
}

/* At most this much goes into the directory of the new disks, but for those that have a base. */
static uint64_t count_data_bytes(const struct pull *p)
{
    uint64_t bytes = 0;

    FOR_EACH (const struct halite_disk, disk, p->checkpoint->disks) {
        const struct halite_part *part =
            halite_manifest_find(p->manifest, HALITE_PART_DISK, disk->target);

        if (disk->layers->len == 1 || p->request->disks == DISKS_LAZY) {
            bytes += halite_map_entry_count(&part->object) * HALITE_CHUNK_BYTES;
        }
    }
    return bytes;
}

/* NULL if a guest can run on the disk while it is fetched. */
static const char *why_not_lazy(const struct pull *p, const char *stub)
{
    g_autofree char *directory = g_path_get_dirname(stub);
    uint64_t data_bytes =
        disk_jobs_missing_bytes(p->history->root, directory) + count_data_bytes(p);
    xmlDoc *docs[] = { p->machine, p->definition, p->history->defined };
    struct statvfs status;

    for (size_t i = 0; i < ARRAY_COUNT(docs); i++) {
        if (docs[i] && !definition_has_halite(docs[i])) {
            return "the domain does not use Halite's QEMU; see 'halite enable'";
        }
    }
    if (geteuid() != 0) {
        return "only root can do that while the guest runs";
    }
    return statvfs(directory, &status) == 0 && status.f_blocks &&
                   (uint64_t)status.f_bavail * status.f_frsize < data_bytes
               ? "it may not fit in its file system"
               : NULL;
}

/* A disk that builds on one of this host's needs only the difference, and takes no more space. */
static bool wants_lazy(const struct pull *p, const struct halite_disk *disk, size_t chunk_count)
{
    /* Pulling says what is wrong with such a map. */
    if (chunk_count > DIV_UP(disk->capacity_bytes, HALITE_CHUNK_BYTES)) {
        return false;
    }
    return p->request->disks == DISKS_AUTO
               ? p->transfer->remote->is_on_network && disk->layers->len == 1 &&
                     chunk_count > MAX_EAGER_CHUNKS
               : p->request->disks == DISKS_LAZY && chunk_count;
}

static bool fetch_file(const struct pull *p, const struct halite_part *part, const char *path,
                       struct halite_error *err)
{
    AUTO(halite_output) *output = halite_output_open(path, err);

    return output &&
           ((halite_object_fetch_file(p->transfer, &part->object, halite_output_fd(output), err) &&
             halite_output_commit(output, err)) ||
            halite_fail_prefix(err, "%s", path));
}

static char *format_documents(const struct pull *p)
{
    g_autofree char *machine = p->machine ? xml_format(p->machine) : g_strdup("");
    g_autofree char *definition = p->definition ? xml_format(p->definition) : NULL;

    return g_strconcat(machine, definition, NULL);
}

static bool is_named(const struct pull *p, const char *path)
{
    return strstr(p->relocated_xml, strrchr(path, '/'));
}

/* A lazy disk or a file to boot from. Each takes a few rounds of requests, so all go at once. */
struct early_part {
    const struct pull *pull;
    const struct halite_part *part;
    char *path;
    struct halite_disk *disk; /* NULL for a file. */
    const char *obstacle;     /* To starting the disk, which is then to be pulled. */
    struct halite_error err;
};

static void early_part_free(void *opaque)
{
    g_free(((struct early_part *)opaque)->path);
    g_free(opaque);
}

static int has_path(const void *early, const void *path)
{
    return g_str_equal(((const struct early_part *)early)->path, path);
}

static struct early_part *find_early_part(GPtrArray *all, const char *path)
{
    guint index;

    return g_ptr_array_find_with_equal_func(all, path, has_path, &index) ? all->pdata[index] : NULL;
}

static void claim_disks(const struct pull *p, GPtrArray *all)
{
    FOR_EACH (struct halite_disk, disk, p->checkpoint->disks) {
        const struct halite_part *part =
            halite_manifest_find(p->manifest, HALITE_PART_DISK, disk->target);
        const char *top = halite_disk_top(disk)->path;
        size_t chunk_count = halite_map_entry_count(&part->object);

        halite_catalogue_claim(p->history->catalogue, top);
        if (wants_lazy(p, disk, chunk_count)) {
            g_autofree char *base = halite_stub_base(top);
            struct early_part early = { p, part, g_strdup(top), disk,
                                        .obstacle = why_not_lazy(p, top) };

            halite_catalogue_claim(p->history->catalogue, base);
            g_ptr_array_add(all, g_memdup2(&early, sizeof(early)));
        }
    }
}

static void list_files(const struct pull *p, GPtrArray *all)
{
    FOR_EACH (const struct halite_part, part, p->manifest->parts) {
        g_autofree char *path =
            part->kind == HALITE_PART_FILE ? pulled_media_path(p->history, part) : NULL;

        if (path && is_named(p, path) && !find_early_part(all, path)) {
            struct early_part early = { p, part, .path = g_steal_pointer(&path) };

            g_ptr_array_add(all, g_memdup2(&early, sizeof(early)));
        }
    }
}

/* It touches neither the catalogue nor the XML. */
static bool fetch_early(void *opaque, uint64_t index, struct halite_error *err)
{
    struct early_part *early = ((GPtrArray *)opaque)->pdata[index];
    const struct pull *p = early->pull;

    if (!early->disk) {
        return pulled_media_have(p->history, early->part) ||
               fetch_file(p, early->part, early->path, err);
    }
    if (!early->obstacle &&
        !disk_job_start(p->history->root, p->request->location, p->manifest, early->part,
                        early->path, p->request->disks != DISKS_LAZY, &early->err)) {
        early->obstacle = early->err.message;
    }
    return interrupt_check(err);
}

static void use_stub(const struct pull *p, struct halite_disk *disk)
{
    g_autofree char *base = halite_stub_base(halite_disk_top(disk)->path);
    xmlDoc *docs[] = { p->machine, p->definition };

    g_ptr_array_set_size(disk->layers, 1);
    halite_disk_add_layer(disk, base, "raw", NULL);
    for (size_t i = 0; i < ARRAY_COUNT(docs); i++) {
        xmlNode *element = docs[i] ? disk_element(docs[i], disk->target) : NULL;

        if (element && !xml_find(element, "readonly")) {
            disk_element_set_chain(element, disk->layers);
        }
    }
    lines_add(p->request->notes, "%s: fetched while the guest runs; 'halite status' shows how far.",
              disk->target);
}

static bool fetch_disks_and_files(const struct pull *p, struct halite_error *err)
{
    g_autoptr(GPtrArray) all = g_ptr_array_new_with_free_func(early_part_free);

    claim_disks(p, all);
    list_files(p, all);
    if ((p->checkpoint->disks->len && !halite_catalogue_commit(p->history->catalogue, err)) ||
        !halite_parallel_for(p->transfer->remote->width, all->len, fetch_early, all, err)) {
        return false;
    }
    FOR_EACH (struct halite_disk, disk, p->checkpoint->disks) {
        const struct early_part *early = find_early_part(all, halite_disk_top(disk)->path);

        if (early && early->obstacle) {
            progress_note("all of disk %s is fetched before the guest starts: %s", disk->target,
                          early->obstacle);
        }
        if (early && !early->obstacle) {
            use_stub(p, disk);
        } else if (!fetch_layer(p,
                                halite_manifest_find(p->manifest, HALITE_PART_DISK, disk->target),
                                disk->layers, err)) {
            return false;
        }
        /* All that shows of the lower layers has just been read, and found right. */
        halite_chain_stamp(disk->layers);
    }
    return true;
}

/* libvirt gives QEMU's user a kernel or a disk, but takes firmware to be readable by all. */
static bool publish_firmware(xmlDoc *doc, const char *path, struct halite_error *err)
{
    g_autofree char *loader = doc ? xml_text(doc, "/domain/os/loader") : NULL;

    return g_strcmp0(loader, path) != 0 || chmod(path, 0644) == 0 ||
           halite_fail_errno(err, errno, "cannot let QEMU read %s", path);
}

static bool fetch_media(const struct pull *p, struct halite_error *err)
{
    FOR_EACH (const struct halite_part, part, p->manifest->parts) {
        if (part->kind != HALITE_PART_FILE && part->kind != HALITE_PART_MEDIUM) {
            continue;
        }
        g_autofree char *path = pulled_media_path(p->history, part);
        g_autoptr(GPtrArray) layers = halite_chain_new();

        halite_chain_add(layers, path, "qcow2");
        if (part->kind == HALITE_PART_MEDIUM && is_named(p, path) &&
            !pulled_media_have(p->history, part) && !fetch_layer(p, part, layers, err)) {
            return false;
        }
        if (!publish_firmware(p->machine, path, err) ||
            !publish_firmware(p->definition, path, err)) {
            return false;
        }
    }
    return true;
}

/*
 * As a checkpoint of this host would have it. Each disk gets an overlay that does not exist, so
 * that nothing which is handed the file can write to a frozen layer.
 */
static void write_header(const struct pull *p, struct halite_libvirt_header *header)
{
    g_autoptr(xmlDoc) live = xmlCopyDoc(p->machine, 1), saved = xmlCopyDoc(p->machine, 1);
    xmlNode *cpu = p->cpu ? xml_find(p->cpu, "/cpu") : NULL;

    xml_remove(live, "/domain/cpu");
    if (cpu) {
        xmlAddChild(xmlDocGetRootElement(live), xmlDocCopyNode(cpu, live, 1));
    }
    FOR_EACH (const struct halite_disk, pulled, p->checkpoint->disks) {
        const struct halite_layer *top = pulled->layers->pdata[0];
        g_autofree char *directory = g_path_get_dirname(top->path);
        g_autofree char *absent = disk_overlay_name(top->path, directory);

        disk_element_cover(disk_element(saved, pulled->target), pulled, absent);
    }
    header->was_running = p->checkpoint->was_running;
    header->format = save_file_best_format(p->history->connection);
    header->xml = xml_format(saved);
    header->cookie = cookie_format(p->checkpoint, live);
}

static bool fetch_memory(const struct pull *p, struct halite_error *err)
{
    struct images images = { p->transfer, p->manifest, p->history->catalogue, p->checkpoint };
    struct halite_libvirt_header header = { 0 };

    write_header(p, &header);
    G_GNUC_UNUSED g_autofree char *xml = header.xml, *cookie = header.cookie;

    /* As late as this, a fetcher has most likely brought the index into the cache. */
    return p->request->memory
               ? remote_memory_load(p->request->memory, err) &&
                     images_make_index_only(&images, &header, p->request->memory->reader, err)
               : images_fetch(&images, &header, err);
}

static bool fetch_firmware(const struct pull *p, struct halite_error *err)
{
    const struct halite_part *part =
        halite_manifest_find(p->manifest, HALITE_PART_TEXT, HALITE_FIRMWARE_FILE);

    if (!part) {
        return fail_missing_part(HALITE_FIRMWARE_FILE, err);
    }
    g_autofree char *text =
        halite_object_fetch(p->transfer, &part->object, HALITE_MAX_TEXT_BYTES, err);

    return text && halite_checkpoint_write(p->history->catalogue, p->checkpoint,
                                           HALITE_FIRMWARE_FILE, text, err);
}

static bool record(struct pull *p, struct halite_error *err)
{
    struct halite_catalogue *catalogue = p->history->catalogue;
    g_autofree char *xml = p->definition ? xml_format(p->definition) : NULL;

    if (xml &&
        !halite_checkpoint_write(catalogue, p->checkpoint, HALITE_DEFINITION_FILE, xml, err)) {
        return false;
    }
    const struct halite_checkpoint *parent =
        halite_catalogue_find(catalogue, p->checkpoint->parent);

    if (!parent || parent->is_deleted) {
        g_clear_pointer(&p->checkpoint->parent, g_free);
    }
    halite_catalogue_add(catalogue, TAKE(p->checkpoint));
    return halite_catalogue_commit(catalogue, err);
}

/* DOMAIN@NAME would mean the other domain, and libvirt would refuse to define this one. */
static bool check_name_is_free(const struct history *h, struct halite_error *err)
{
    return h->domain || !virt_name_is_taken(h->connection, h->catalogue->domain) ||
           halite_fail(err, HALITE_INVALID,
                       "this host has another domain called '%s'; use 'virsh "
                       "domrename' on that first",
                       h->catalogue->domain);
}

static struct halite_checkpoint *new_checkpoint(const struct import_request *request)
{
    const struct halite_manifest *manifest = request->manifest;
    AUTO(halite_manifest) *copy = halite_manifest_new(NULL, manifest->uuid, manifest->checkpoint);

    g_free(copy->checkpoint->id);
    g_free(copy->checkpoint->name);
    copy->checkpoint->id = g_strdup(request->id);
    copy->checkpoint->name = g_strdup(request->name);
    return TAKE(copy->checkpoint);
}

bool import_checkpoint(const struct import_request *request, struct halite_error *err)
{
    struct history *h = request->history;
    __attribute__((cleanup(pull_clear))) struct pull p = {
        request,           &request->location->transfer,          h,
        request->manifest, .checkpoint = new_checkpoint(request),
    };

    if (!check_name_is_free(h, err) ||
        !halite_catalogue_check_name(h->catalogue, p.checkpoint->name, err) ||
        !fetch_documents(&p, err) || !plan_disks(&p, err) || !relocate_documents(&p, err)) {
        return false;
    }
    G_GNUC_UNUSED AUTO_CLOSE int media = pulled_media_hold(h);

    p.relocated_xml = format_documents(&p);
    return fetch_disks_and_files(&p, err) && fetch_media(&p, err) &&
           (p.machine ? fetch_memory : fetch_firmware)(&p, err) && record(&p, err);
}
