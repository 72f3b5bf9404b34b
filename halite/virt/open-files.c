/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/open-files.h"

#include <errno.h>
#include <fcntl.h>

#include "halite/base/io.h"
#include "halite/disk/layer-file.h"
#include "halite/virt/disks.h"
#include "halite/virt/preflight.h"
#include "halite/virt/restore-socket.h"

#define DELETED " (deleted)"

struct search {
    virDomain *domain;
    /*
     * The handles of what QEMU has open, by identity and by the name that /proc gives. A name that
     * two files have had has none. NULL if we may not look.
     */
    GHashTable *open;
    GPtrArray *lost;
};

static void add_handle(GHashTable *open, const char *handle)
{
    char *name = g_file_read_link(handle, NULL), *identity = halite_layer_identity(handle);
    const char *other = name ? g_hash_table_lookup(open, name) : NULL;

    if (identity) {
        g_hash_table_insert(open, identity, g_strdup(handle));
    }
    if (name) {
        bool is_clear = !g_hash_table_contains(open, name) || halite_layer_is_same(other, handle);

        g_hash_table_insert(open, name, is_clear ? g_strdup(handle) : NULL);
    }
}

/* A libvirt in a container counts its processes differently. */
static bool is_qemu_of(pid_t pid, xmlDoc *live)
{
    g_autofree char *path = g_strdup_printf("/proc/%d/cmdline", pid), *line = NULL;
    g_autofree char *uuid = xml_text(live, "/domain/uuid");
    gsize length;

    return uuid && g_file_get_contents(path, &line, &length, NULL) &&
           memmem(line, length, uuid, strlen(uuid));
}

static GHashTable *list_open(virDomain *domain, xmlDoc *live)
{
    pid_t pid = virt_qemu_pid(domain, IGNORE_ERROR);
    g_autofree char *path = g_strdup_printf("/proc/%d/fd", pid);
    g_autofree char *first = g_build_filename(path, "0", NULL);
    g_autoptr(GDir) directory =
        is_qemu_of(pid, live) && access(first, F_OK) == 0 ? g_dir_open(path, 0, NULL) : NULL;
    GHashTable *open =
        directory ? g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free) : NULL;

    for (const char *name; directory && (name = g_dir_read_name(directory));) {
        g_autofree char *handle = g_build_filename(path, name, NULL);

        add_handle(open, handle);
    }
    return open;
}

/* In doubt, the name is taken to be good. */
static bool is_lost(const struct search *s, const char *path)
{
    g_autofree char *identity = halite_layer_identity(path);
    AUTO_FREE char *real = realpath(path, NULL);

    if (!real) {
        return errno == ENOENT || errno == ENOTDIR;
    }
    return s->open && identity && !g_file_test(real, G_FILE_TEST_IS_DIR) &&
           !g_hash_table_contains(s->open, identity) && !g_hash_table_contains(s->open, real);
}

/* /proc gives the name without links. */
static const char *find_handle(const struct search *s, const char *path)
{
    g_autofree char *name = g_strconcat(path, DELETED, NULL);
    g_autofree char *parent = g_path_get_dirname(path), *base = g_path_get_basename(name);
    AUTO_FREE char *directory = realpath(parent, NULL);
    g_autofree char *real = g_build_filename(directory ?: parent, base, NULL);

    return s->open ? g_hash_table_lookup(s->open, real) : NULL;
}

static bool have_same_bytes(const char *a, const char *b)
{
    AUTO_CLOSE int first = open(a, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    AUTO_CLOSE int second = open(b, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    off_t size = lseek(first, 0, SEEK_END);
    g_autofree uint8_t *buffer = g_malloc(2 * MIB);
    bool is_same = size >= 0 && lseek(second, 0, SEEK_END) == size;

    for (uint64_t at = 0; is_same && at < (uint64_t)size; at += MIB) {
        size_t length = MIN(size - at, MIB);

        is_same = halite_read_at(first, buffer, length, at, IGNORE_ERROR) &&
                  halite_read_at(second, buffer + MIB, length, at, IGNORE_ERROR) &&
                  memcmp(buffer, buffer + MIB, length) == 0;
    }
    return is_same;
}

/* Whether a merge has given its name to a file that reads the same, and skips the next layer. */
static bool is_merged(const GPtrArray *chain, guint at)
{
    return disk_has_overlay_name(halite_chain_path(chain, at)) &&
           halite_chain_find_backing(chain, at) > at + 1;
}

static bool fail_lost(xmlNode *element, const char *path, struct halite_error *err)
{
    g_autofree char *target = xml_text(element, "target/@dev");
    /* QEMU opens the old name once more as it pivots. */
    bool is_gone = access(path, F_OK) < 0;
    g_autofree char *remedy =
        xml_find(element, "self::*[@device = 'cdrom' or @device = 'floppy']")
            ? g_strdup_printf("eject it with 'virsh change-media DOMAIN %s --eject --live'", target)
        : xml_find(element, "readonly")
            ? g_strdup_printf("detach it with 'virsh detach-disk DOMAIN %s --live'", target)
            : g_strdup_printf("while the guest runs, %ssave the disk with 'virsh blockcopy DOMAIN "
                              "%s NEW-FILE --transient-job --pivot'",
                              is_gone ? "put an empty file in its place and " : "", target);

    return halite_fail(err, HALITE_INVALID,
                       "disk %s could not be restored, because %s has been deleted, moved or "
                       "replaced since the guest opened it; move it back, or %s",
                       target, path, remedy);
}

static void lost_image_free(void *opaque)
{
    struct lost_image *image = opaque;

    g_free(image->path);
    g_free(image->handle);
    g_free(image);
}

static bool search_layer(const struct search *s, xmlNode *element, const GPtrArray *chain, guint at,
                         struct halite_error *err)
{
    const struct halite_layer *layer = chain->pdata[at];
    g_autofree char *data_file = halite_layer_data_file(layer->path, layer->format);
    bool is_read_only = xml_find(element, "readonly");

    if (!is_lost(s, layer->path)) {
        return !data_file || !is_lost(s, data_file) || fail_lost(element, data_file, err);
    }
    const char *handle = find_handle(s, layer->path);

    if ((at || is_read_only) &&
        (is_merged(chain, at) || (handle && have_same_bytes(handle, layer->path)))) {
        return true;
    }
    if (!handle || !is_read_only || !s->lost || xml_find(element, "backingStore//source/*")) {
        return fail_lost(element, layer->path, err);
    }
    struct lost_image image = { g_strdup(layer->path), g_strdup(handle) };

    g_ptr_array_add(s->lost, g_memdup2(&image, sizeof(image)));
    return true;
}

static bool search_disk(const struct search *s, xmlNode *element, struct halite_error *err)
{
    g_autoptr(GPtrArray) chain = disk_element_chain(virDomainGetConnect(s->domain), element);
    g_autofree char *volume = xml_text(element, "source/@volume");

    for (guint i = 0; i < chain->len; i++) {
        const struct halite_layer *layer = chain->pdata[i];

        if (i == 0 && volume && !layer->path) {
            return fail_lost(element, volume, err);
        }
        if (layer->path && *layer->path == '/' && !search_layer(s, element, chain, i, err)) {
            return false;
        }
    }
    return true;
}

/* With a NULL `lost`, nothing may be. */
static bool search(virDomain *domain, xmlDoc *live, GPtrArray *lost, struct halite_error *err)
{
    g_autoptr(GHashTable) open = list_open(domain, live);
    /* The name of an image that was passed as an open file is only a label. */
    struct search s = { domain, open, lost };

    XML_FOR_EACH (element, live, DISKS_WITH_SOURCE "[not(.//@fdgroup)]") {
        if (!search_disk(&s, element, err)) {
            return false;
        }
    }
    return preflight_check_boot_files(live, "a restore", err) ||
           halite_fail_advise(err, "if it was only for this boot, shut the domain down and start "
                                   "it without");
}

GPtrArray *open_files_find_lost(virDomain *domain, xmlDoc *live, struct halite_error *err)
{
    g_autoptr(GPtrArray) lost = g_ptr_array_new_with_free_func(lost_image_free);

    return search(domain, live, lost, err) ? g_steal_pointer(&lost) : NULL;
}

bool open_files_check(virDomain *domain, struct halite_error *err)
{
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);

    return live && search(domain, live, NULL, err);
}
