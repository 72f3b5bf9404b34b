/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/clone/start.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/random.h>

#include "halite/base/io.h"
#include "halite/catalogue/overlays.h"
#include "halite/host/daemon.h"
#include "halite/job/interrupt.h"
#include "halite/ops/history/clone-list.h"
#include "halite/ops/history/history.h"
#include "halite/read/fd-server.h"
#include "halite/virt/definition.h"
#include "halite/virt/firmware.h"

enum {
    DAEMON_TIMEOUT_MS = 1000
};

/* libvirt's header, with the clone's XML, and a ticket in place of the memory. */
static bool write_ticket(int fd, const struct clone_template *t, const struct identity *identity,
                         struct halite_ticket *ticket, struct halite_error *err)
{
    g_autoptr(xmlDoc) cookie = xml_parse(t->file->header->cookie ?: "<cookie/>", err);
    g_autofree char *xml = xml_format(identity->machine);
    uint8_t raw[HALITE_TICKET_BYTES];

    if (!cookie) {
        return false;
    }
    xml_remove(cookie, "/cookie/halite:*");
    g_autofree char *cookie_text = xml_format(cookie);
    struct halite_libvirt_header header = {
        .was_running = true,
        .format = save_file_best_format(t->connection),
        .xml = xml,
        .cookie = cookie_text,
    };

    if (getrandom(ticket->id, sizeof(ticket->id), 0) != sizeof(ticket->id)) {
        return halite_fail_errno(err, errno, "cannot get random bytes");
    }
    return halite_libvirt_header_write(fd, &header, err) &&
           halite_write_all(fd, raw, halite_ticket_encode(ticket, raw), err);
}

/* Each clone gets a description of its own, since it finds the image by the fd's position. */
static int open_image(const struct clone_template *t, struct halite_error *err)
{
    g_autofree char *path = g_strdup_printf("/proc/self/fd/%d", t->image->file->fd);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0 || lseek(fd, (off_t)t->image->file->base, SEEK_SET) < 0) {
        return halite_fail_errno_fd(err, errno, "cannot open %s", t->file->path);
    }
    return take_fd(&fd);
}

/* Otherwise only QEMU can tell whether it shares memory, and through which process. */
static bool has_usual_memory(xmlDoc *machine)
{
    g_autofree char *property = definition_get_property(machine, "(?:daemon|restore|x-[a-z-]+)");

    return !property && !xml_find(machine, "/domain/memoryBacking/* | /domain/numatune | "
                                           "/domain/cpu/numa/cell[@memAccess]");
}

struct halite_template_client *start_preloading(const struct clone_template *t,
                                                const struct clone_options *options)
{
    static const struct halite_daemon daemon = { .socket_path = HALITE_DEFAULT_SOCKET,
                                                 .timeout_ms = DAEMON_TIMEOUT_MS };
    /* QEMU's defaults. Clients that ask for another pace do not share a template. */
    static const struct halite_engine_options pace = { .fill = true,
                                                       .readahead = true,
                                                       .throttle = true };
    bool is_awaited =
        !options->is_private && !t->remote && halite_reader_info(t->image->reader)->trace_count;
    AUTO_CLOSE int fd =
        is_awaited && has_usual_memory(t->file->doc) ? open_image(t, IGNORE_ERROR) : -1;

    return fd < 0 ? NULL
                  : halite_template_client_join(&daemon, fd, t->image->reader, &pace, true,
                                                IGNORE_ERROR);
}

static bool restore(virConnect *connection, const struct clone_template *t,
                    const struct identity *identity, const struct clone_options *options,
                    const char *path, struct halite_error *err)
{
    bool shares = !options->is_private;
    struct halite_ticket ticket = { .shares = shares,
                                    .has_key = t->has_key && shares,
                                    .key = t->key };
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    if (fd < 0) {
        return halite_fail_errno(err, errno, "cannot make %s", path);
    }
    AUTO_CLOSE int image_fd = write_ticket(fd, t, identity, &ticket, err) ? open_image(t, err) : -1;
    AUTO(halite_fd_server) *fd_server =
        image_fd >= 0 ? halite_fd_server_start_for_ticket(fd, &ticket, image_fd, err) : NULL;
    unsigned state = options->paused ? VIR_DOMAIN_SAVE_PAUSED : VIR_DOMAIN_SAVE_RUNNING;
    bool is_restored = fd_server && (virt_restore(connection, path, NULL, state) ||
                                     virt_fail(err, "libvirt cannot start it"));

    unlink(path);
    return is_restored;
}

/* That record outlasts the clone list's, as when the clone is saved. */
static bool record_overlays(virConnect *connection, const GPtrArray *disks, const char *template,
                            struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));

    FOR_EACH (const struct halite_disk, disk, disks) {
        if (!halite_overlay_record(root, disk->live_overlay, halite_disk_top(disk)->path, template,
                                   err)) {
            return false;
        }
    }
    return true;
}

virDomain *start_clone(virConnect *connection, const struct clone_template *t,
                       const struct identity *identity, const struct clone_options *options,
                       struct halite_error *err)
{
    g_autofree char *ticket = clone_list_path(connection, identity->uuid, ".ticket");
    g_autoptr(GPtrArray) files =
        g_ptr_array_copy(identity->files, (GCopyFunc)(void *)g_strdup, NULL);
    struct save_file machine = { .doc = identity->machine };
    const char *template = t->has_key && !options->is_private ? t->history->checkpoint->id : NULL;

    g_ptr_array_add(files, g_strdup(ticket));
    if (!interrupt_check(err)) {
        return NULL;
    }
    if (virt_name_is_taken(connection, identity->name)) {
        return halite_fail_null(err, HALITE_INVALID,
                                "a domain of that name exists; choose another name");
    }
    if (!clone_list_write(connection, identity->uuid, identity->name, files,
                          options->ephemeral ? template : NULL, err) ||
        !record_overlays(connection, identity->disks, options->ephemeral ? NULL : template, err) ||
        !overlay_maker_run(t->overlays, identity->disks, err) ||
        (!t->firmware &&
         (!firmware_write_variables(&machine, t->remote ? &t->remote->image : t->image, err) ||
          !restore(connection, t, identity, options, ticket, err))) ||
        (!options->ephemeral && !xml_define(connection, identity->definition, err))) {
        return NULL;
    }
    virDomain *domain = virt_find(connection, identity->uuid, NULL);

    if (!domain) {
        virt_error_set(err, "it has stopped");
    }
    return domain;
}

bool start_undo(virConnect *connection, const struct identity *identity, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_find(connection, identity->uuid, NULL);

    /* Either may have nothing to do. What counts is whether it has gone. */
    if (domain) {
        virt_undefine(domain, false);
        virt_power_off(domain);
    }
    bool is_gone;
    G_GNUC_UNUSED g_autoptr(virDomain) left = virt_find(connection, identity->uuid, &is_gone);

    if (!is_gone) {
        return halite_fail(err, HALITE_IO,
                           "libvirt has not removed '%s'; use 'virsh destroy' and 'virsh "
                           "undefine', and the next 'halite clone' removes its files",
                           identity->name);
    }
    clone_list_remove_files(connection, identity->uuid);
    return true;
}
