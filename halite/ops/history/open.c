/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/open.h"

#include <errno.h>
#include <string.h>

#include "halite/job/interrupt.h"
#include "halite/job/lock.h"
#include "halite/ops/history/recovery.h"

enum {
    /* flock() cannot wait and be interrupted too. */
    RETRY_MS = 50
};

bool history_is_reference(const char *operand)
{
    const char *at = strrchr(operand, '@');

    return at && at != operand && !strchr(operand, '/') && access(operand, F_OK) < 0;
}

/* Without a connection, `uri` tells whose catalogues are meant. */
static struct history *history_new(virConnect *connection, const char *uri)
{
    struct history *h = g_new0(struct history, 1);

    uri = uri ?: g_getenv("LIBVIRT_DEFAULT_URI");
    h->connection = connection && virConnectRef(connection) == 0 ? connection : NULL;
    h->root = halite_catalogue_root(connection ? virt_is_session(connection)
                                    : uri      ? strstr(uri, "/session") != NULL
                                               : geteuid() != 0);
    return h;
}

/* Keeps the catalogue while it waits for the domain, so that of two commands one gets both. */
static bool try_locks(struct history *h, const char *uuid, enum halite_access access,
                      struct halite_error *err)
{
    return (h->catalogue || (h->catalogue = halite_catalogue_open(h->root, uuid, access, err))) &&
           (access != HALITE_CHANGE || (h->lock = domain_lock_take(uuid, err)));
}

static bool await_locks(struct history *h, const char *uuid, enum halite_access access,
                        struct halite_error *err)
{
    for (bool has_told = false; !try_locks(h, uuid, access, err); has_told = true) {
        if (err->os_errno != EWOULDBLOCK) {
            return false;
        }
        if (!has_told) {
            progress_note("waiting for another command on this domain's checkpoints");
        }
        if (!interrupt_wait(-1, RETRY_MS, err)) {
            return false;
        }
    }
    return true;
}

/* For when it has its locks. */
static bool load(struct history *h, const char *name, struct halite_error *err)
{
    if (!history_refresh(h, err)) {
        return false;
    }
    if (!h->catalogue->domain && !(h->catalogue->domain = g_strdup(name))) {
        return halite_fail(err, HALITE_INVALID,
                           "there is no domain or catalogue %s; see 'halite list'",
                           h->catalogue->uuid);
    }
    if (!h->lock) {
        return true;
    }
    halite_catalogue_sweep(h->catalogue);
    return history_recover(h, err) && halite_catalogue_commit(h->catalogue, err);
}

struct history *history_open_uuid(virConnect *connection, const char *uuid, const char *name,
                                  enum halite_access access, struct halite_error *err)
{
    AUTO(history) *h = history_new(connection, NULL);

    return await_locks(h, uuid, access, err) && load(h, name, err) ? TAKE(h) : NULL;
}

static bool open_at_once(struct history *h, const char *uuid, const char *name,
                         struct halite_error *err)
{
    h->catalogue = halite_catalogue_open(h->root, uuid, HALITE_CHANGE, err);
    if (!h->catalogue && err->os_errno == EWOULDBLOCK) {
        halite_error_set(err, HALITE_INVALID,
                         "another command on this domain's checkpoints is under way; wait for it");
    }
    return h->catalogue && load(h, name, err);
}

struct history *history_open_for_file(virConnect *connection, const char *uuid, const char *name,
                                      struct halite_error *err)
{
    AUTO(history) *h = history_new(connection, NULL);
    g_autofree char *canonical = g_ascii_strdown(uuid, -1);
    g_autofree char *directory = g_build_filename(h->root, canonical, NULL);

    if (!(h->lock = domain_lock_take(uuid, err))) {
        return NULL;
    }
    /* One that exists has to learn which of its layers the file needs. */
    bool exists = g_file_test(directory, G_FILE_TEST_EXISTS);

    if (open_at_once(h, uuid, name, err)) {
        return TAKE(h);
    }
    if (exists || !err->os_errno) {
        return NULL;
    }
    if (h->catalogue) {
        halite_catalogue_finish(h->catalogue);
        halite_catalogue_free(TAKE(h->catalogue));
    }
    g_free(h->root);
    h->root = g_build_filename(geteuid() ? g_get_user_runtime_dir() : "/run", "halite-jobs", NULL);
    h->is_temporary = true;
    return open_at_once(h, uuid, name, err) ? TAKE(h) : NULL;
}

static bool is_orphan_named(const struct history *h, const char *uuid, const char *name)
{
    AUTO(halite_catalogue) *catalogue =
        halite_catalogue_open(h->root, uuid, HALITE_PEEK, IGNORE_ERROR);
    g_autoptr(virDomain) domain = virt_find(h->connection, uuid, NULL);

    return g_ascii_strcasecmp(uuid, name) == 0 ||
           (!domain && catalogue && g_strcmp0(catalogue->domain, name) == 0);
}

/* Where there is none, `err` stays as it is. */
static char *find_orphan(const struct history *h, const char *name, struct halite_error *err)
{
    g_autoptr(GPtrArray) uuids = halite_catalogue_list(h->root, IGNORE_ERROR);
    const char *found = NULL;

    FOR_EACH (char, uuid, uuids) {
        if (!is_orphan_named(h, uuid, name)) {
            continue;
        }
        if (found) {
            return halite_fail_null(
                err, HALITE_INVALID,
                "several domains have been called '%s'; name one by its UUID, which "
                "'halite list' shows",
                name);
        }
        found = uuid;
    }
    return g_strdup(found);
}

static char *find_uuid(const struct history *h, const char *name, struct halite_error *err)
{
    g_autoptr(virDomain) domain = h->connection ? virt_lookup(h->connection, name, err) : NULL;

    if (domain) {
        return g_strdup(virt_uuid(domain).text);
    }
    return !h->connection || err->code == HALITE_INVALID ? find_orphan(h, name, err) : NULL;
}

struct history *history_open_domain(const char *uri, const char *domain, enum halite_access access,
                                    struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(uri, err);

    if (connection ? !virt_require_local(connection, err) : access == HALITE_CHANGE) {
        return NULL;
    }
    AUTO(history) *h = history_new(connection, uri);
    g_autofree char *uuid = find_uuid(h, domain, err);

    return uuid && await_locks(h, uuid, access, err) && load(h, NULL, err) ? TAKE(h) : NULL;
}

struct halite_checkpoint *history_find(const struct history *h, const char *name,
                                       struct halite_error *err)
{
    struct halite_checkpoint *checkpoint = halite_catalogue_named(h->catalogue, name);

    if (!checkpoint) {
        halite_error_set(err, HALITE_INVALID, "'%s' has no checkpoint '%s'; see 'halite list %s'",
                         h->catalogue->domain, name, h->catalogue->domain);
    } else if (checkpoint->is_deleted) {
        return halite_fail_null(
            err, HALITE_INVALID,
            "%s@%s is kept only for its clones, and goes with the last of them; "
            "see 'halite list %s'",
            h->catalogue->domain, name, h->catalogue->domain);
    }
    return checkpoint;
}

struct history *history_open(const char *uri, const char *reference, enum halite_access access,
                             struct halite_error *err)
{
    const char *at = strrchr(reference, '@');
    g_autofree char *domain =
        g_strndup(reference, at ? (size_t)(at - reference) : strlen(reference));
    AUTO(history) *h = history_open_domain(uri, domain, access, err);

    return h && (!at || (h->checkpoint = history_find(h, at + 1, err))) ? TAKE(h) : NULL;
}

void history_free(struct history *h)
{
    if (!h) {
        return;
    }
    if (h->catalogue && h->lock) {
        halite_catalogue_finish(h->catalogue);
    }
    domain_lock_free(h->lock);
    halite_catalogue_free(h->catalogue);
    xmlFreeDoc(h->live);
    xmlFreeDoc(h->defined);
    g_clear_pointer(&h->domain, virDomainFree);
    g_clear_pointer(&h->connection, virConnectClose);
    g_free(h->root);
    g_free(h);
}
