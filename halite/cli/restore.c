/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite restore */
#include "halite/ops/transfer/restore.h"
#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/recorded.h"
#include "halite/ops/history/recovery.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/merge/external-users.h"
#include "halite/ops/restore/last-state.h"
#include "halite/ops/restore/return.h"
#include "halite/ops/transfer/location.h"
#include "halite/virt/clock.h"
#include "halite/virt/idle.h"

struct outcome {
    virDomain *domain; /* NULL if it has gone again. */
    GPtrArray *news;
    json_object *result;
    char *source;
};

static void outcome_clear(struct outcome *o)
{
    g_clear_pointer(&o->domain, virDomainFree);
    g_clear_pointer(&o->news, g_ptr_array_unref);
    json_object_put(o->result);
    g_free(o->source);
}

static struct revert_request wishes_of(const struct domain_request *request, virConnect *connection)
{
    return (struct revert_request){
        .connection = connection,
        .overlay_dir = request->overlay_dir,
        .state = (request->paused ? VIR_DOMAIN_SAVE_PAUSED : 0) |
                 (request->running ? VIR_DOMAIN_SAVE_RUNNING : 0),
        .may_replace = request->force,
        .skips_verify = request->no_verify,
        .trusts_disks = request->trust_disks,
    };
}

static void warn_of_snapshots(const struct save_file *file, virConnect *connection)
{
    g_autoptr(virDomain) domain = save_file_domain(file, connection);
    struct halite_error err;

    if (domain && !check_no_internal_snapshot(domain, &err)) {
        progress_note("the domain's internal snapshots stay in the disks that it had before");
    }
}

static void add_kept(json_object *result, const struct history *h)
{
    json_add_text(result, "kept", h->kept ? h->kept->name : NULL);
}

/*
 * Where a running guest or firmware is at stake, the steps go on the catalogue's record, so that
 * the next command can finish or undo them. Files are also for users without access to that.
 */
static GPtrArray *revert_to_file(struct history **h, struct revert_request wanted,
                                 struct halite_error *err)
{
    const struct save_file *file = wanted.file;
    g_autoptr(virDomain) domain = save_file_domain(file, wanted.connection);
    bool is_active = domain && virDomainIsActive(domain) == 1;
    bool has_firmware = last_state_has_firmware(*h, file->doc);

    if (!cookie_is_checkpoint(file->cookie) || (is_active && !wanted.may_replace) ||
        !(has_firmware || is_active)) {
        return revert(&wanted, err);
    }
    g_clear_pointer(h, history_free);
    *h = history_open_uuid(wanted.connection, file->uuid, file->name, HALITE_CHANGE, err);
    if (*h) {
        return history_return_to_file(*h, wanted, err);
    }
    if (err->os_errno == EACCES && !has_firmware) {
        *h = history_exclude(wanted.connection, file->uuid, err);
    }
    return *h ? revert(&wanted, err) : NULL;
}

static bool from_file(const struct domain_request *request, struct outcome *o,
                      struct halite_error *err)
{
    AUTO(save_file) *file = save_file_open(request->operands[0], err);
    g_autoptr(virConnect) connection = file ? virt_connect(request->uri, err) : NULL;
    AUTO(history) *h = connection && virt_require_local(connection, err)
                           ? history_exclude(connection, file->uuid, err)
                           : NULL;
    struct revert_request wanted = wishes_of(request, connection);

    wanted.file = file;
    if (!h || !(o->news = revert_to_file(&h, wanted, err))) {
        return false;
    }
    if (cookie_is_checkpoint(file->cookie)) {
        warn_of_snapshots(file, connection);
        if (h->catalogue && h->catalogue->domain) {
            g_clear_pointer(&h->catalogue->current, g_free);
            history_observe(h);
        }
    }
    o->domain = save_file_domain(file, connection);
    o->source = g_strdup(file->path);
    o->result = json_object_new_object();
    json_add_text(o->result, "domain", file->name);
    json_add_text(o->result, "uuid", file->uuid);
    json_add_text(o->result, "file", file->path);
    add_kept(o->result, h);
    return true;
}

static bool from_catalogue(const struct domain_request *request, const char *reference,
                           struct outcome *o, struct halite_error *err)
{
    AUTO(history) *h = NULL;

    if (location_is_named(reference)) {
        o->news = restore_from_remote(request->uri, reference,
                                      &(struct pull_options){ request->key_file, request->disk_dir,
                                                              request->trust_definition },
                                      wishes_of(request, NULL), &h, err);
    } else if ((h = history_open(request->uri, reference, HALITE_CHANGE, err))) {
        o->news = history_return(h, wishes_of(request, h->connection), err);
    }
    if (!h) {
        return false;
    }
    o->source = g_strdup_printf("%s@%s", h->catalogue->domain, h->checkpoint->name);
    o->result = report_start(h);
    json_add_text(o->result, "name", h->checkpoint->name);
    add_kept(o->result, h);
    cleanup_after_job(h, o->news);
    o->domain = virDomainLookupByUUIDString(h->connection, h->catalogue->uuid);
    return o->news;
}

static void add_disks(json_object *result, virDomain *domain, xmlDoc *doc)
{
    g_autoptr(GPtrArray) disks = doc ? xml_find_all(doc, WRITABLE_DISKS) : NULL;
    json_object *list = json_add_array(result, "disks");

    for (guint i = 0; disks && i < disks->len; i++) {
        g_autofree char *target = xml_text(disks->pdata[i], "target/@dev");
        g_autofree char *path = disk_element_path(virDomainGetConnect(domain), disks->pdata[i]);
        json_object *entry = json_append_object(list);

        json_add_text(entry, "target", target);
        json_add_text(entry, "overlay", path);
    }
}

/* A guest that has only now been booted, or has not, reads the host's clock by itself. */
static bool is_behind(virDomain *domain, xmlDoc *doc)
{
    int state, reason;

    return doc && clock_has_agent(doc) && virDomainGetState(domain, &state, &reason, 0) == 0 &&
           state != VIR_DOMAIN_SHUTOFF &&
           !(state == VIR_DOMAIN_RUNNING && reason == VIR_DOMAIN_RUNNING_BOOTED);
}

static bool set_clock(virDomain *domain)
{
    struct halite_error err;

    fflush(stdout);
    if (!clock_set(domain, &err)) {
        progress_note("the guest's clock is behind: %s; 'virsh domtime --now' sets it",
                      err.message);
        return false;
    }
    return true;
}

static bool restore(const struct domain_request *request, struct halite_error *err)
{
    __attribute__((cleanup(outcome_clear))) struct outcome o = { 0 };
    g_autofree char *operand = recorded_resolve(request->operands[0]);
    struct halite_error ignored;

    if (history_is_reference(operand) || location_is_named(operand)
            ? !from_catalogue(request, operand, &o, err)
            : !from_file(request, &o, err)) {
        return false;
    }
    g_autoptr(xmlDoc) doc = o.domain ? xml_of_domain(o.domain, 0, &ignored) : NULL;

    if (!request->json) {
        say("Restored '%s' from %s.", json_text(o.result, "domain"), o.source);
        for (guint i = 0; i < o.news->len; i++) {
            say("%s", (const char *)o.news->pdata[i]);
        }
    }
    bool is_set = !request->keep_clock && is_behind(o.domain, doc) && set_clock(o.domain);

    if (request->json) {
        add_disks(o.result, o.domain, doc);
        json_add_texts(o.result, "notes", o.news);
        json_add_flag(o.result, "clock_set", is_set);
        json_print(o.result);
    } else if (is_set) {
        say("Its clock has been set.");
    }
    return !request->wait || !doc || !xml_find(doc, "/domain/@id") ||
           monitor_await_idle(o.domain, err);
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_FORCE | OPTION_PAUSED | OPTION_RUNNING |
                                                     OPTION_OVERLAY_DIR | OPTION_TRUST_DISKS |
                                                     OPTION_NO_VERIFY | OPTION_KEEP_CLOCK |
                                                     OPTION_WAIT | OPTIONS_OF_PULL,
                                                 "DOMAIN@NAME, FILE or URL",
                                                 1,
                                                 1,
                                                 .guarded = true,
                                                 .run = restore };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command restore_command = {
    .name = "restore",
    .summary = "bring a domain back from a save or a checkpoint",
    .help =
        "Usage: halite restore [OPTIONS] [URL/]DOMAIN@NAME|FILE\n\n"
        "Returns to a checkpoint, on new overlays, so that memory and disks are both those of\n"
        "the instant. With DOMAIN@NAME, what the guest has written since its last checkpoint\n"
        "is kept as the checkpoint before-restore-DATE, unless you give --force.\n"
        "A FILE that is a plain save is restored as virsh restore does.\n"
        "A guest that has an agent has its clock set. From s3://BUCKET/PATH, the disks\n"
        "are fetched first, and the guest runs while its memory arrives.\n\n"
        "  --force                discard the running guest, and what it has written, once the\n"
        "                         checkpoint is verified and has started (checkpoints only)\n"
        "  --no-verify            with --force, do not read all of it first, and keep\n"
        "                         the old disks as a checkpoint\n"
        "  --keep-clock           leave the guest's clock as it was saved\n"
        "  --paused, --running    the state to leave it in (default: the one it had)\n"
        "  --overlay-dir DIR      where overlays go (default: where the checkpoint's went)\n"
        "  --trust-disks          accept frozen disks whose size or time has changed\n" HELP_PULL
            HELP_WAIT HELP_JSON HELP_CONNECT "\nExample:\n"
        "  halite restore --force db@before-upgrade\n",
    .old_run = run,
};
