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

    json_add_number(item, "version", CLONE_LIST_VERSION);
    json_add_text(item, "uri", uri);
    json_add_text(item, "service", service);
    const char *text = json_format(item, true);

    return halite_root_make_directory(root, directory, err) &&
           halite_output_store(path, text, strlen(text), err);
}

bool clone_list_write(virConnect *connection, const char *uuid, const char *name,
                      const GPtrArray *files, struct halite_error *err)
{
    g_autoptr(json_object) entry = json_object_new_object();

    json_add_text(entry, "name", name);
    json_object *list = json_add_array(entry, "files");

    /* As they are, even if they are not UTF-8. */
    for (guint i = 0; i < files->len; i++) {
        json_object_array_add(list, json_object_new_string(files->pdata[i]));
    }
    return clone_list_write_item(connection, CLONES, uuid, entry, err);
}

bool clone_list_watch(virConnect *connection, struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));

    return service_call(root, true, err);
}

/* Under another runtime directory, qemu:///session is another libvirt, which lacks the domain. */
char *clone_list_find_uri(const char *path)
{
    g_autofree char *directory = g_path_get_dirname(path), *root = g_path_get_dirname(directory);
    g_autofree char *service = service_directory(root);
    g_autoptr(json_object) entry = json_object_from_file(path);

    return json_is(entry, "service", service) ? g_strdup(json_text(entry, "uri")) : NULL;
}

void clone_list_forget(virConnect *connection, const char *uuid)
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

void clone_list_remove_files(virConnect *connection, const char *uuid)
{
    g_autoptr(json_object) entry = read_entry(connection, uuid);
    json_object *files = entry ? json_object_object_get(entry, "files") : NULL;
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    bool are_gone = files;

    for (size_t i = 0; files && i < json_object_array_length(files); i++) {
        const char *path = json_object_get_string(json_object_array_get_idx(files, i));

        if (path && (unlink(path) == 0 || errno == ENOENT)) {
            halite_overlay_forget(root, path);
        } else {
            are_gone &= !path;
        }
    }
    if (are_gone) {
        clone_list_forget(connection, uuid);
    }
}

/* The mark outlasts the domain's log. */
static bool has_saved_disk(json_object *entry)
{
    json_object *files = json_object_object_get(entry, "files");

    for (size_t i = 0; i < json_object_array_length(files); i++) {
        if (history_layer_is_saved(json_object_get_string(json_item(files, i)))) {
            return true;
        }
    }
    return false;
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

bool clone_list_settle(virConnect *connection, const char *uuid)
{
    struct halite_error ignored; /* Another command is at work on it. */
    /* The lock of a running clone is left alone, since its checkpoint would fail for want of it. */
    AUTO(domain_lock) *lock =
        state_of(connection, uuid) == UNDECIDED ? NULL : domain_lock_take(uuid, &ignored);
    g_autoptr(json_object) entry = read_entry(connection, uuid);
    enum clone_state state = entry && lock ? state_of(connection, uuid) : UNDECIDED;

    if (state == UNDECIDED) {
        return entry;
    }
    if (state == DEFINED || has_saved_disk(entry) ||
        domain_log_lives_on(connection, json_text(entry, "name"), uuid)) {
        clone_list_forget(connection, uuid);
    } else {
        clone_list_remove_files(connection, uuid);
    }
    return false;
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
