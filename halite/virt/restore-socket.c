/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/restore-socket.h"

#include <errno.h>

#include "halite/catalogue/image-file.h"
#include "halite/host/control.h"
#include "halite/read/source-peer.h"
#include "halite/read/verify.h"
#include "halite/virt/domain.h"
#include "halite/virt/paths.h"

enum {
    /* Longer than a fetching process takes to be started again. */
    FETCHER_WAIT_MS = 5000,
    PROBE_MS = 250
};

pid_t virt_qemu_pid(virDomain *domain, struct halite_error *err)
{
    virConnect *connection = virDomainGetConnect(domain);
    g_autofree char *path = path_of_pid(connection, virDomainGetName(domain));
    g_autoptr(GError) error = NULL;
    g_autofree char *text = NULL;
    guint64 pid = 0;

    if (!virt_is_active(domain)) {
        halite_error_set(err, HALITE_INVALID, "'%s' is not running; restore it from the copy",
                         virDomainGetName(domain));
    } else if (virt_require_local(connection, err) &&
               (!g_file_get_contents(path, &text, NULL, &error) ||
                !g_ascii_string_to_unsigned(g_strstrip(text), 10, 1, INT_MAX, &pid, &error))) {
        halite_error_set(err, HALITE_IO, "cannot find the domain's QEMU: %s; use sudo",
                         error->message);
    }
    return (pid_t)pid;
}

static bool ask(pid_t pid, struct halite_control_report *report, struct halite_error *err)
{
    AUTO_CLOSE int socket = halite_control_call(pid, HALITE_CONTROL_ASK, report, err);

    return socket >= 0;
}

/* None can have begun, since a save waits for the restore. */
static void describe_save(json_object *save)
{
    static const char *const counters[] = {
        "pause-us",     "elapsed-ms",   "total-bytes", "remaining-bytes", "image-bytes",
        "traced-bytes", "reused-bytes", "faults",      "fault-mean-us",   "fault-max-us",
    };

    json_add_text(save, "status", "none");
    json_add_flag(save, "tracing", false);
    for (size_t i = 0; i < G_N_ELEMENTS(counters); i++) {
        json_add_number(save, counters[i], 0);
    }
}

static void describe_restore(json_object *restore, const struct halite_control_report *report)
{
    json_add_text(restore, "status", *report->cause ? "failed" : "active");
    if (*report->cause) {
        json_add_text(restore, "cause", report->cause);
    }
    json_add_text(restore, "mode", "lazy");
    if (*report->waiting) {
        json_add_text(restore, "waiting", report->waiting);
    }
    json_add_text(restore, "engine", report->in_daemon ? "daemon" : "qemu");
    if (report->worker_pid) {
        json_add_number(restore, "worker-pid", report->worker_pid);
    }
    json_add_flag(restore, "leased", report->leased);
    json_add_flag(restore, "guarded", report->guarded);
    json_add_flag(restore, "recording", report->recording);
    json_add_number(restore, "start-us", report->start_us);
    json_add_number(restore, "elapsed-ms", report->elapsed_ms);
    json_add_number(restore, "total-bytes", report->total_bytes);
    json_add_number(restore, "read-bytes", report->read_bytes);
    json_add_number(restore, "reads", report->reads);
    json_add_number(restore, "blocks", report->blocks);
    json_add_number(restore, "installed-blocks", report->installed_blocks);
    json_add_number(restore, "demand-blocks", report->demand_blocks);
    json_add_number(restore, "lost-blocks", report->lost_blocks);
    json_add_number(restore, "installed-pages", report->installed_pages);
    json_add_number(restore, "packed-bytes", report->packed_bytes);
    json_add_number(restore, "faults", report->faults);
    json_add_number(restore, "zero-faults", report->zero_faults);
    json_add_number(restore, "fault-mean-us", report->fault_mean_us);
    json_add_number(restore, "fault-max-us", report->fault_max_us);
}

/* Only a restore that lacks a fetcher takes the call. Before it has read anything, one is due. */
static bool has_no_fetcher(pid_t pid, struct halite_control_report *report)
{
    for (int left_ms = FETCHER_WAIT_MS; report->reads; left_ms -= PROBE_MS) {
        int socket = halite_control_call(pid, HALITE_CONTROL_FETCHER, report, IGNORE_ERROR);

        if (socket < 0) {
            return false;
        }
        close(socket);
        if (left_ms <= 0) {
            return true;
        }
        g_usleep(PROBE_MS * 1000UL);
    }
    return false;
}

json_object *restore_socket_query(virDomain *domain)
{
    struct halite_control_report report;
    pid_t pid = virt_qemu_pid(domain, IGNORE_ERROR);

    if (!pid || !ask(pid, &report, IGNORE_ERROR)) {
        return NULL;
    }
    json_object *restore = json_object_new_object();

    describe_restore(restore, &report);
    return restore;
}

json_object *restore_socket_query_if_waiting(virDomain *domain)
{
    struct halite_control_report report;
    struct halite_error ignored; /* Then the monitor is all there is. */
    pid_t pid = virt_qemu_pid(domain, &ignored);

    if (!pid || !ask(pid, &report, &ignored)) {
        return NULL;
    }
    if (has_no_fetcher(pid, &report)) {
        g_snprintf(report.cause, sizeof(report.cause),
                   "nothing is fetching its memory from the bucket; 'halite recover %s URL', with "
                   "the URL that it was restored from, lets it go on",
                   virDomainGetName(domain));
    } else if (!*report.waiting) {
        return NULL;
    }
    json_object *result = json_object_new_object();

    describe_save(json_add_object(result, "save"));
    describe_restore(json_add_object(result, "restore"), &report);
    json_add_flag(result, "collapsing", false);
    return result;
}

static bool check_copy(struct halite_reader *copy, const char *path, bool verifies,
                       const struct halite_control_report *report, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(copy);

    if (memcmp(info->id, report->image_id, sizeof(report->image_id)) != 0 ||
        info->image_bytes != report->image_bytes) {
        return halite_fail(
            err, HALITE_INVALID,
            "%s is not a copy of the image that the guest was restored from; another "
            "save, or a converted one, will not do",
            input_name(path));
    }
    /* The restore would otherwise ask for a damaged block for ever. */
    return !verifies || halite_verify(copy, NULL, err) ||
           halite_fail_prefix(err, "%s", input_name(path));
}

static bool check_may_offer(pid_t pid, struct halite_control_report *report,
                            struct halite_error *err)
{
    if (geteuid() != 0) {
        return halite_fail(
            err, HALITE_INVALID,
            "only root may give a guest memory; run 'sudo halite recover --pid %d FILE'", pid);
    }
    if (!ask(pid, report, err)) {
        return err->os_errno == ECONNREFUSED &&
               halite_fail(err, HALITE_INVALID,
                           "that guest has no lazy restore under way, so there is nothing to "
                           "recover; see 'halite status'");
    }
    return true;
}

bool restore_socket_offer(pid_t pid, struct halite_reader *copy, const char *path, bool verifies,
                          struct halite_error *err)
{
    struct halite_control_report report;

    if (!check_may_offer(pid, &report, err) || !check_copy(copy, path, verifies, &report, err)) {
        return false;
    }
    AUTO_CLOSE int socket = halite_control_call(pid, HALITE_CONTROL_OFFER, &report, err);

    if (socket >= 0 && !halite_source_serve(halite_reader_source(copy), socket, err)) {
        return halite_fail_prefix(err, "%s", input_name(path));
    }
    return socket >= 0;
}

bool restore_socket_recover(pid_t pid, const char *path, struct halite_error *err)
{
    AUTO(image_file) *copy = check_may_offer(pid, &(struct halite_control_report){ 0 }, err)
                                 ? image_file_open(path, err)
                                 : NULL;

    return copy && restore_socket_offer(pid, copy->reader, path, true, err);
}
