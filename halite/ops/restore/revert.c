/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The guest that runs now is given up last, so that every step before can be taken back.
 *
 * 1. Make the overlays, and check the host, the machine and the image.
 * 2. Try the new definition, which libvirt may refuse, and start a copy of the machine.
 * 3. Stop the guest with a managed save, which 'virsh start' resumes even if we are killed.
 * 4. Change the definition, copy the UEFI variables and TPM state, and have libvirt start the
 * guest.
 * 5. Remove the managed save.
 */
#include "halite/ops/restore/revert.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "halite/catalogue/integrity.h"
#include "halite/catalogue/suspects.h"
#include "halite/job/interrupt.h"
#include "halite/job/progress.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/history/overlay-record.h"
#include "halite/read/fd-server.h"
#include "halite/read/verify.h"
#include "halite/virt/definition.h"
#include "halite/virt/firmware.h"
#include "halite/virt/hardware.h"
#include "halite/virt/libvirt-save.h"
#include "halite/virt/monitor.h"
#include "halite/virt/preflight.h"
#include "halite/virt/restore-socket.h"
#include "halite/virt/test-start.h"

struct attempt {
    const struct revert_request *request;
    virConnect *connection;
    struct save_file *file;
    virDomain *domain; /* NULL if libvirt knows none of this UUID. */
    bool replaces;     /* Whether it was running. */
    GPtrArray *disks;
    struct image_file *image; /* NULL if the memory is in QEMU's own format. */
    struct halite_fd_server *fd_server;
    xmlDoc *definition; /* The new one. */
    GPtrArray *news;

    /* What a failure has to undo. */
    xmlDoc *old_definition;
    bool was_transient, was_unknown, is_stopped, is_saved;
    struct firmware_copy *firmware;
};

static void attempt_clear(struct attempt *a)
{
    firmware_copy_free(a->firmware);
    xmlFreeDoc(a->old_definition);
    xmlFreeDoc(a->definition);
    g_clear_pointer(&a->news, g_ptr_array_unref);
    halite_fd_server_free(a->fd_server);
    image_file_free(a->image);
    g_clear_pointer(&a->disks, g_ptr_array_unref);
    g_clear_pointer(&a->domain, virDomainFree);
}

static bool start(const struct attempt *a, const char *xml, struct halite_error *err)
{
    if (a->request->has_reached_qemu) {
        *a->request->has_reached_qemu = true;
    }
    return virDomainRestoreFlags(a->connection, a->file->path, xml, a->request->state) == 0 ||
           virt_fail(err, "cannot restore '%s'", a->file->name);
}

static bool restore_save(const struct attempt *a, struct halite_error *err)
{
    if (a->replaces) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' is running, and this file is a save, not a checkpoint: the disks "
                           "have moved on without it. To restore it anyway, 'virsh destroy' first",
                           virDomainGetName(a->domain));
    }
    return start(a, NULL, err);
}

bool revert_fail_running(virDomain *domain, struct halite_error *err)
{
    return halite_fail(err, HALITE_INVALID,
                       "'%s' is running; --force discards that guest and returns to the checkpoint",
                       virDomainGetName(domain));
}

static bool check_may_replace(const struct attempt *a, struct halite_error *err)
{
    if (a->domain && virDomainHasManagedSaveImage(a->domain, 0) == 1) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' has a managed save, which its next start would go back to; "
                           "%suse 'virsh managedsave-remove'",
                           virDomainGetName(a->domain), a->replaces ? "" : "start it, or ");
    }
    return !a->replaces || a->request->may_replace || revert_fail_running(a->domain, err);
}

static xmlNode *source_of(const struct attempt *a, const struct halite_disk *disk)
{
    return xml_find(disk_element(a->file->doc, disk->target), "source[@file]");
}

static bool make_overlays(const struct attempt *a, struct halite_error *err)
{
    const struct overlay_journal *journal = a->request->journal;
    const char *chosen = a->request->overlay_dir;

    for (guint i = 0; i < a->disks->len; i++) {
        struct halite_disk *disk = a->disks->pdata[i];
        g_autofree char *named = xml_text(source_of(a, disk), "@file");
        g_autofree char *directory =
            chosen ? g_canonicalize_filename(chosen, NULL) : g_path_get_dirname(named);

        disk->live_overlay = disk_overlay_name(halite_disk_top(disk)->path, directory);
        if (!a->request->disks &&
            !overlay_record(a->connection, disk->live_overlay, halite_disk_top(disk)->path, err)) {
            return false;
        }
    }
    if ((journal && !journal->announce(journal->opaque, a->disks, err)) ||
        !disks_make_overlays(a->disks, err)) {
        return false;
    }
    for (guint i = 0; i < a->disks->len; i++) {
        const struct halite_disk *disk = a->disks->pdata[i];

        xml_set(source_of(a, disk), "file", disk->live_overlay);
        disk_element_forget_partial_chain(a->connection, source_of(a, disk)->parent);
    }
    return true;
}

static bool check_image(struct attempt *a, struct halite_error *err)
{
    struct halite_verify_observer observer = { .progress = show_verifying };
    bool is_at_stake = a->replaces || a->request->discards_disks;
    bool verifies = is_at_stake && !a->request->skips_verify;

    if (!(a->image = image_file_open(a->file->path, err))) {
        return err->code == HALITE_FOREIGN && !is_at_stake;
    }
    bool is_intact = !verifies || halite_verify(a->image->reader, &observer, err);

    if (!is_intact && err->code != HALITE_CANCELLED) {
        halite_suspects_add_image(a->file->path);
    }
    return interrupt_check(err) && (is_intact || halite_fail_prefix(err, "%s", a->file->path)) &&
           (a->fd_server = halite_fd_server_start(a->image->file->fd, a->image->reader, err));
}

static bool prepare(struct attempt *a, struct halite_error *err)
{
    struct save_file *file = a->file;

    a->disks = a->request->disks
                   ? g_ptr_array_ref(a->request->disks)
                   : cookie_disks(file->cookie, file->doc, a->request->trusts_disks, err);
    /* This first copy of the firmware shows that the one that counts can be taken. */
    return a->disks && check_may_replace(a, err) && make_overlays(a, err) &&
           preflight_check_file(a->connection, file, err) &&
           (!a->replaces || !file->header || preflight_check_replacement(a->domain, file, err)) &&
           (a->firmware = firmware_copy_take(a->connection, file->doc, err)) &&
           (!file->header || a->request->image || check_image(a, err)) && interrupt_check(err);
}

static void describe_disks(const struct attempt *a)
{
    struct halite_error ignored;
    /* The catalogue says itself what becomes of the old layers. */
    g_autoptr(xmlDoc) before =
        a->domain && !a->request->disks ? xml_of_domain(a->domain, 0, &ignored) : NULL;

    for (guint i = 0; i < a->disks->len; i++) {
        const struct halite_disk *disk = a->disks->pdata[i];
        xmlNode *element = before ? disk_element(before, disk->target) : NULL;
        g_autofree char *old = element ? disk_element_path(a->connection, element) : NULL;

        g_ptr_array_add(a->news,
                        g_strdup_printf("%s: the guest now writes to %s%s%s.", disk->target,
                                        disk->live_overlay,
                                        old ? "; what it had before is kept in " : "", old ?: ""));
    }
}

static bool define_anew(struct attempt *a, struct halite_error *err)
{
    a->definition = xmlCopyDoc(a->request->definition, 1);
    hardware_follow(a->definition, a->file->doc, a->disks, a->news);
    if (!xml_define(a->connection, a->definition, err)) {
        return false;
    }
    a->was_unknown = true;
    a->domain = save_file_domain(a->file, a->connection);
    g_ptr_array_add(a->news, g_strdup("The domain has been defined, as it was at the checkpoint."));
    return true;
}

/* A transient domain is defined as it is for a moment, or libvirt would forget it when it stops. */
static bool change_definition(struct attempt *a, struct halite_error *err)
{
    if (!a->domain && a->request->definition) {
        return define_anew(a, err);
    }
    if (!a->domain) {
        g_ptr_array_add(a->news, g_strdup("The domain is transient: libvirt forgets it when it "
                                          "stops, unless you 'virsh define' its XML."));
        return true;
    }
    g_autoptr(xmlDoc) old = xml_of_domain(a->domain, VIR_DOMAIN_XML_INACTIVE, err);
    g_autoptr(xmlDoc) next = old ? xmlCopyDoc(old, 1) : NULL;

    if (!next) {
        return false;
    }
    a->was_transient = virDomainIsPersistent(a->domain) == 0;
    if (a->was_transient && !a->file->header) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' is transient, and the checkpoint is of a shut-off domain; use "
                           "'virsh destroy' first",
                           a->file->name);
    }
    if (!a->was_transient) {
        hardware_follow(next, a->file->doc, a->disks, a->news);
    }
    if (!xml_define(a->connection, next, err)) {
        return halite_fail_advise(err, "make the definition fit the checkpoint with 'virsh edit'");
    }
    a->old_definition = g_steal_pointer(&old);
    a->definition = g_steal_pointer(&next);
    return true;
}

static bool make_transient(const struct attempt *a, struct halite_error *err)
{
    unsigned flags = VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | VIR_DOMAIN_UNDEFINE_KEEP_TPM;

    return virDomainUndefineFlags(a->domain, flags) == 0 ||
           virt_fail(err, "'%s' is no longer transient", a->file->name);
}

static bool will_be_paused(const struct attempt *a)
{
    return a->request->state ? a->request->state == VIR_DOMAIN_SAVE_PAUSED
                             : !a->file->header->was_running;
}

/* Such a guest cannot be saved, and may not even answer. */
static bool lacks_memory(const struct attempt *a)
{
    struct halite_error ignored;
    g_autoptr(xmlDoc) live = xml_of_domain(a->domain, 0, &ignored);
    g_autoptr(json_object) waiting = restore_socket_query_if_waiting(a->domain);
    g_autoptr(json_object) info = !waiting && live && definition_has_halite(live)
                                      ? monitor_call(a->domain, "query-halite", NULL, -1, &ignored)
                                      : NULL;

    return waiting || json_count(json_object_object_get(info, "restore"), "lost-blocks");
}

static bool stop_guest(struct attempt *a, struct halite_error *err)
{
    bool can_go_on = virt_state(a->domain) != VIR_DOMAIN_CRASHED && !lacks_memory(a);

    a->is_saved = can_go_on && libvirt_save(a->domain, NULL, err);
    if (can_go_on && !a->is_saved && virDomainIsActive(a->domain) != 0) {
        if (interrupt_check(err)) {
            halite_error_prefix(err, "'%s' keeps running, as a failed restore could not resume it",
                                a->file->name);
            halite_error_advise(err, "to give that guest up, use 'virsh destroy' first");
        }
        return false;
    }
    if (!a->is_saved && virDomainDestroy(a->domain) < 0 && virDomainIsActive(a->domain) != 0) {
        return virt_fail(err, "cannot power the domain off");
    }
    a->is_stopped = true;
    return true;
}

/* An image that is older than the log's last save passes for a disk of the saved guest. */
static void touch_overlays(const GPtrArray *disks)
{
    for (guint i = 0; i < disks->len; i++) {
        utimensat(AT_FDCWD, ((struct halite_disk *)disks->pdata[i])->live_overlay, NULL, 0);
    }
}

static bool tell(const struct attempt *a, revert_step_fn *step, struct halite_error *err)
{
    return !step || step(a->request->journal->opaque, err);
}

static bool replace_guest(struct attempt *a, struct halite_error *err)
{
    /* A checkpoint without memory is booted from the definition, if at all. */
    xmlDoc *machine = a->file->header ? a->file->doc : a->request->state ? a->definition : NULL;

    g_clear_pointer(&a->firmware, firmware_copy_free);
    /* A save takes long, and after a kill in it the guest must not boot from the new overlays. */
    if (!xml_define(a->connection, a->old_definition, err) ||
        (machine && !test_start(a->connection, machine, a->disks, err)) || !interrupt_check(err) ||
        !tell(a, a->request->stopping, err) || !stop_guest(a, err)) {
        return false;
    }
    touch_overlays(a->disks);
    return (a->firmware = firmware_copy_take(a->connection, a->file->doc, err)) &&
           xml_define(a->connection, a->definition, err);
}

/* virDomainCreate() would resume the managed save, or with a flag remove it beforehand. */
static bool boot(const struct attempt *a, struct halite_error *err)
{
    g_autofree char *xml = xml_format(a->definition);
    unsigned flags = a->request->state == VIR_DOMAIN_SAVE_PAUSED ? VIR_DOMAIN_START_PAUSED : 0;
    g_autoptr(virDomain) domain = virDomainCreateXML(a->connection, xml, flags);

    return domain || virt_fail(err, "cannot boot '%s' from the checkpoint", a->file->name);
}

static bool commit(struct attempt *a, struct halite_error *err)
{
    g_autofree char *xml = xml_format(a->file->doc);
    const char *firmware = a->request->firmware;

    if ((a->replaces && !replace_guest(a, err)) || !tell(a, a->request->stopped, err)) {
        return false;
    }
    if (!a->file->header) {
        return (!firmware || firmware_import(a->connection, a->definition, firmware, err)) &&
               (!a->request->state || boot(a, err));
    }
    const struct image_file *image = a->request->image ?: a->image;
    bool writes_variables = image && (will_be_paused(a) || firmware_lacks_variables(a->file->doc));

    return (!writes_variables || firmware_write_variables(a->file, image, err)) &&
           start(a, xml, err);
}

/* Whether a guest that we did not power off may be on the new overlays. */
static bool may_have_started(const struct attempt *a)
{
    if (virConnectIsAlive(a->connection) != 1) {
        return true;
    }
    g_autoptr(virDomain) domain = save_file_domain(a->file, a->connection);

    return (!a->replaces || a->is_stopped) && domain && virDomainIsActive(domain) != 0;
}

static bool put_back_definition(const struct attempt *a, struct halite_error *err)
{
    if (a->was_transient || a->was_unknown) {
        return a->is_stopped || make_transient(a, err);
    }
    return !a->old_definition || xml_define(a->connection, a->old_definition, err);
}

static void resume_old_guest(const struct attempt *a)
{
    struct halite_error err;

    if (virDomainCreate(a->domain) < 0) {
        virt_error_set(&err,
                       "'%s' is saved with its memory and disks, and 'virsh start' resumes it",
                       a->file->name);
        progress_note("%s", err.message);
        return;
    }
    progress_note("'%s' goes on as it was, with its memory and disks", a->file->name);
    if (a->was_transient && !make_transient(a, &err)) {
        progress_note("%s", err.message);
    }
}

static void roll_back(const struct attempt *a)
{
    struct halite_error err;
    bool is_whole = true;

    if (may_have_started(a)) {
        halite_disks_keep_overlays(a->disks);
        progress_note(
            "cannot tell what became of '%s'; see 'virsh domstate' and 'virsh domblklist'",
            a->file->name);
        if (a->is_saved) {
            progress_note(
                "the guest that was running is in a managed save, which 'virsh start' resumes "
                "and 'virsh managedsave-remove' discards");
        }
        for (guint i = 0; i < a->news->len; i++) {
            progress_note("if it was restored: %s", (const char *)a->news->pdata[i]);
        }
        if (a->old_definition && !a->was_transient) {
            progress_note(
                "its definition has those changes either way; if it was not restored, undo "
                "them with 'virsh edit'");
        }
        return;
    }
    if (a->firmware && !firmware_copy_put_back(a->firmware, &err)) {
        progress_note("cannot put back the UEFI variables or the TPM state: %s", err.message);
        is_whole = false;
    }
    if (!put_back_definition(a, &err)) {
        halite_disks_keep_overlays(a->disks);
        progress_note("cannot put back the definition: %s", err.message);
        for (guint i = 0; i < a->news->len; i++) {
            progress_note("undo this with 'virsh edit': %s", (const char *)a->news->pdata[i]);
        }
    } else if (is_whole && a->is_stopped && !a->is_saved) {
        progress_note("'%s' is powered off, %s the disks that it had; 'virsh start' boots it",
                      a->file->name,
                      a->was_transient ? "and now has a definition, with" : "and keeps");
    }
    if (a->is_saved) {
        resume_old_guest(a);
    }
}

static bool restore_checkpoint(struct attempt *a, struct halite_error *err)
{
    if (!prepare(a, err)) {
        return false;
    }
    describe_disks(a);
    if (!change_definition(a, err)) {
        return false;
    }
    if (!commit(a, err)) {
        roll_back(a);
        return false;
    }
    halite_disks_keep_overlays(a->disks);
    if (a->replaces) {
        g_ptr_array_add(a->news, g_strdup("Discarded the memory of the guest that was running."));
    }
    if (a->is_saved && virDomainManagedSaveRemove(a->domain, 0) < 0) {
        virt_error_set(err,
                       "the next 'virsh start' would resume the guest that was replaced, until "
                       "you run 'virsh managedsave-remove'");
        progress_note("%s", err->message);
    }
    if (a->was_transient && !make_transient(a, err)) {
        progress_note("%s", err->message);
    }
    return true;
}

GPtrArray *revert(const struct revert_request *request, struct halite_error *err)
{
    __attribute__((cleanup(attempt_clear))) struct attempt a = {
        .request = request,
        .connection = request->connection,
        .file = request->file,
        .domain = save_file_domain(request->file, request->connection),
        .news = g_ptr_array_new_with_free_func(g_free),
    };

    a.replaces = a.domain && virDomainIsActive(a.domain) == 1;
    bool is_checkpoint = request->disks || cookie_is_checkpoint(a.file->cookie);

    if (!(is_checkpoint ? restore_checkpoint(&a, err) : restore_save(&a, err))) {
        return NULL;
    }
    return g_steal_pointer(&a.news);
}
