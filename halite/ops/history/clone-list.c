/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/clone-list.h"

#include <errno.h>
#include <string.h>

#include "halite/base/output.h"
#include "halite/catalogue/catalogue.h"
#include "halite/catalogue/overlays.h"
#include "halite/disk/layer-file.h"
#include "halite/job/lock.h"
#include "halite/job/service-socket.h"
#include "halite/ops/history/saved.h"
#include "halite/virt/domain-log.h"
#include "halite/virt/domain.h"

#define CLONES "clones"

enum {
    CLONE_LIST_VERSION = 1
};

char *clone_list_directory(const char *root)
{
    return g_build_filename(root, CLONES, NULL);
}

char *clone_list_path(virConnect *connection, const char *uuid, const char *suffix)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));

    return g_strconcat(root, "/" CLONES "/", uuid, suffix, NULL);
}

bool clone_list_write_item(virConnect *connection, const char *directory, const char *uuid,
                           json_object *item, struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    g_autofree char *path = g_strconcat(root, "/", directory, "/", uuid, CLONE_LIST_SUFFIX, NULL);
    g_autofree char *uri = virConnectGetURI(connection), *service = service_directory(root);
    g_autofree char *host = halite_host_hash(CLONES);

    json_add_number(item, "version", CLONE_LIST_VERSION);
    json_add_text(item, "uri", uri);
    json_add_text(item, "service", service);
    json_add_text(item, "host", host);
    const char *text = json_format(item, true);

    return halite_root_make_directory(root, directory, err) &&
           halite_output_store(path, text, strlen(text), err);
}

bool clone_list_write(virConnect *connection, const char *uuid, const char *name,
                      const GPtrArray *files, const char *template, struct halite_error *err)
{
    g_autoptr(json_object) entry = json_object_new_object();

    json_add_text(entry, "name", name);
    if (template) {
        json_add_text(entry, "template", template);
    }
    json_object *list = json_add_array(entry, "files");

    /* As they are, even if they are not UTF-8. */
    for (guint i = 0; i < files->len; i++) {
        json_object_array_add(list, json_object_new_string(files->pdata[i]));
    }
    return clone_list_write_item(connection, CLONES, uuid, entry, err);
}

bool clone_list_watch(virConnect *connection, bool waits, struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));

    return service_call(root, waits, err);
}

/* To this host's libvirt, a clone that runs on another host looks gone. */
static bool is_of_this_host(json_object *entry)
{
    g_autofree char *host = halite_host_hash(CLONES);

    return !*json_text(entry, "host") || json_is(entry, "host", host);
}

/* Under another runtime directory, qemu:///session is another libvirt, which lacks the domain. */
char *clone_list_find_uri(const char *path)
{
    g_autofree char *directory = g_path_get_dirname(path), *root = g_path_get_dirname(directory);
    g_autofree char *service = service_directory(root);
    g_autoptr(json_object) entry = json_object_from_file(path);

    return json_is(entry, "service", service) && is_of_this_host(entry)
               ? g_strdup(json_text(entry, "uri"))
               : NULL;
}

static void remove_entry(virConnect *connection, const char *uuid)
{
    g_autofree char *path = clone_list_path(connection, uuid, CLONE_LIST_SUFFIX);
    g_autofree char *directory = g_path_get_dirname(path);

    /* An entry that came back after a crash would take the files with it. */
    if (unlink(path) == 0) {
        halite_layer_sync(directory, IGNORE_ERROR);
    }
}

/* NULL if there is none, or it is not one that this version wrote. */
static json_object *read_entry(virConnect *connection, const char *uuid)
{
    g_autofree char *path = clone_list_path(connection, uuid, CLONE_LIST_SUFFIX);
    g_autoptr(json_object) entry = json_object_from_file(path);

    return json_object_is_type(entry, json_type_object) &&
                   json_count(entry, "version") == CLONE_LIST_VERSION &&
                   json_object_is_type(json_object_object_get(entry, "files"), json_type_array)
               ? g_steal_pointer(&entry)
               : NULL;
}

/* The array does not own the paths. `entry` may be NULL. */
static GPtrArray *files_of(json_object *entry)
{
    GPtrArray *paths = g_ptr_array_new();
    json_object *files = json_object_object_get(entry, "files");

    for (size_t i = 0; i < json_length(files); i++) {
        if (json_item(files, i)) {
            g_ptr_array_add(paths, (char *)json_object_get_string(json_item(files, i)));
        }
    }
    return paths;
}

void clone_list_forget(virConnect *connection, const char *uuid)
{
    g_autoptr(json_object) entry = read_entry(connection, uuid);
    g_autoptr(GPtrArray) files = files_of(entry);
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    const char *template = json_text(entry, "template");

    /* From now on it may be defined, and then have a managed save. */
    FOR_EACH (const char, path, *template ? files : NULL) {
        AUTO(halite_layer_file) *file = halite_overlay_is_recorded(root, path)
                                            ? halite_layer_file_read(path, IGNORE_ERROR)
                                            : NULL;

        if (file) {
            halite_overlay_record(root, path, file->backing ?: "", template, IGNORE_ERROR);
        }
    }
    remove_entry(connection, uuid);
}

/* Leaves those that the optional catalogue claims to that. */
static void remove_files(virConnect *connection, const char *uuid,
                         const struct halite_catalogue *catalogue)
{
    g_autoptr(json_object) entry = read_entry(connection, uuid);
    g_autoptr(GPtrArray) files = files_of(entry);
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    bool are_gone = entry;

    FOR_EACH (const char, path, files) {
        if (catalogue && halite_catalogue_claim_of(catalogue, path)) {
            continue;
        }
        if (unlink(path) == 0 || errno == ENOENT) {
            halite_overlay_forget(root, path);
        } else {
            are_gone = false;
        }
    }
    if (are_gone) {
        remove_entry(connection, uuid);
    }
}

void clone_list_remove_files(virConnect *connection, const char *uuid)
{
    remove_files(connection, uuid, NULL);
}

/* The mark outlasts the domain's log. After a fork, it is on an overlay that the catalogue has. */
static bool has_saved_disk(json_object *entry, const struct halite_catalogue *catalogue)
{
    g_autoptr(GPtrArray) files = files_of(entry);

    FOR_EACH (struct halite_claim, claim, catalogue->claims) {
        g_ptr_array_add(files, claim->path);
    }
    FOR_EACH (const char, path, files) {
        if (history_layer_is_saved(path)) {
            return true;
        }
    }
    return false;
}

static bool has_own_checkpoint(const struct halite_catalogue *catalogue)
{
    FOR_EACH (const struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        if (!checkpoint->is_deleted) {
            return true;
        }
    }
    return false;
}

/* For a clone that libvirt no longer knows: whether a guest could still go on with its files. */
static bool lives_on(virConnect *connection, json_object *entry,
                     const struct halite_catalogue *catalogue)
{
    return has_own_checkpoint(catalogue) || has_saved_disk(entry, catalogue) ||
           domain_log_lives_on(connection, json_text(entry, "name"), catalogue->uuid);
}

enum clone_state {
    UNDECIDED, /* It runs as a transient domain, or libvirt does not answer. */
    DEFINED,
    GONE,
};

static enum clone_state state_of(virConnect *connection, const char *uuid)
{
    bool is_gone;
    g_autoptr(virDomain) domain = virt_find(connection, uuid, &is_gone);

    if (domain) {
        return virt_is_persistent(domain) == 1 ? DEFINED : UNDECIDED;
    }
    return is_gone ? GONE : UNDECIDED;
}

enum clone_entry clone_list_settle(virConnect *connection, const char *uuid)
{
    struct halite_error ignored; /* Another command is at work on it. */
    /* The lock of a running clone is left alone, since its checkpoint would fail for want of it. */
    AUTO(domain_lock) *lock =
        state_of(connection, uuid) == UNDECIDED ? NULL : domain_lock_take(uuid, &ignored);
    g_autoptr(json_object) entry = read_entry(connection, uuid);
    enum clone_state state =
        entry && lock && is_of_this_host(entry) ? state_of(connection, uuid) : UNDECIDED;

    if (state == DEFINED) {
        clone_list_forget(connection, uuid);
        return ENTRY_SETTLED;
    }
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    AUTO(halite_catalogue) *catalogue =
        state == GONE ? halite_catalogue_open(root, uuid, HALITE_PEEK, &ignored) : NULL;

    if (!catalogue) {
        return entry ? ENTRY_WAITS : ENTRY_SETTLED;
    }
    if (lives_on(connection, entry, catalogue)) {
        remove_entry(connection, uuid);
    } else if (catalogue->checkpoints->len) {
        return ENTRY_WAITS;
    } else if (catalogue->claims->len || catalogue->intent.kind) {
        return ENTRY_NEEDS_CATALOGUE;
    } else {
        remove_files(connection, uuid, NULL);
    }
    return ENTRY_SETTLED;
}

/* A disk that was attached to the clone later is its user's, and so is what lies on that. */
static bool lies_on_any(const char *path, GPtrArray *files)
{
    g_autoptr(GPtrArray) chain = halite_chain_probe(path);

    FOR_EACH (const struct halite_layer, layer, chain) {
        FOR_EACH (const char, file, files) {
            if (halite_layer_is_same(layer->path, file)) {
                return true;
            }
        }
    }
    return false;
}

bool clone_list_add_overlays(const struct history *h, const GPtrArray *disks,
                             struct halite_error *err)
{
    g_autoptr(json_object) entry = read_entry(h->connection, h->catalogue->uuid);
    g_autoptr(GPtrArray) files = files_of(entry);

    if (!entry) {
        return true;
    }
    FOR_EACH (const struct halite_disk, disk, disks) {
        if (lies_on_any(halite_disk_top(disk)->path, files)) {
            json_object_array_add(json_object_object_get(entry, "files"),
                                  json_object_new_string(disk->live_overlay));
        }
    }
    return clone_list_write_item(h->connection, CLONES, h->catalogue->uuid, entry, err);
}

bool clone_list_release_disks(const struct history *h)
{
    const struct halite_catalogue *catalogue = h->catalogue;
    g_autoptr(json_object) entry = read_entry(h->connection, catalogue->uuid);
    g_autoptr(GPtrArray) files = files_of(entry);

    if (!entry || !is_of_this_host(entry) || catalogue->checkpoints->len ||
        state_of(h->connection, catalogue->uuid) != GONE ||
        lives_on(h->connection, entry, catalogue)) {
        return false;
    }
    FOR_EACH (struct halite_claim, claim, catalogue->claims) {
        claim->is_original &=
            !g_ptr_array_find_with_equal_func(files, claim->path, g_str_equal, NULL);
        if (!claim->is_original && lies_on_any(claim->path, files)) {
            g_clear_pointer(&claim->target, g_free);
            claim->is_detached = false;
        }
    }
    return true;
}

void clone_list_remove_rest(const struct history *h)
{
    remove_files(h->connection, h->catalogue->uuid, h->catalogue);
}

void clone_list_settle_all(virConnect *connection)
{
    g_autofree char *directory = clone_list_path(connection, "", "");
    g_autoptr(GDir) entries = g_dir_open(directory, 0, NULL);
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    /* Listing them forgets those of the clones that their users have removed. */
    G_GNUC_UNUSED g_autoptr(GPtrArray) overlays = halite_overlays_list(root, IGNORE_ERROR);

    for (const char *name; entries && (name = g_dir_read_name(entries));) {
        g_autofree char *uuid = g_strndup(name, strcspn(name, "."));

        if (g_str_has_suffix(name, CLONE_LIST_SUFFIX) && g_uuid_string_is_valid(uuid)) {
            clone_list_settle(connection, uuid);
        }
    }
}
