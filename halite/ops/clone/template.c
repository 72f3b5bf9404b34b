/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/clone/template.h"

#include "halite/catalogue/template-keys.h"
#include "halite/ops/checkpoint/checkpoint.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/history/dependents.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/recorded.h"
#include "halite/ops/merge/deferred.h"
#include "halite/ops/restore/source.h"
#include "halite/ops/transfer/location.h"
#include "halite/read/fd-server.h"
#include "halite/virt/definition.h"
#include "halite/virt/inventory.h"

/* What two guests cannot have at once, and a clone cannot be given another of. */
static const struct {
    const char *xpath, *what;
} exclusive[] = {
    { "/domain/devices/hostdev | /domain/devices/interface[@type = 'hostdev' or @type = 'vdpa']",
      "a device of the host's" },
    { "/domain/devices/interface[@type = 'vhostuser'][source/@path] | "
      "/domain/devices/disk[@type = 'vhostuser'] | /domain/devices/filesystem[source/@socket]",
      "a vhost-user socket" },
    { "/domain/devices/interface[target/@managed = 'no']", "a tap device of its own" },
    { "/domain/devices/memory[@model = 'nvdimm' or @model = 'virtio-pmem']", "persistent memory" },
    { "/domain/devices/tpm[backend/@type != 'emulator']", "a TPM that libvirt does not emulate" },
    { "/domain/os/nvram[source[not(@file)]]", "UEFI variables that are not in a file" },
};

static bool open_file(struct clone_template *t, const char *path,
                      const struct clone_options *options, struct halite_error *err)
{
    if (!(t->file = save_file_open(path, err))) {
        return !strchr(path, '/') && !g_file_test(path, G_FILE_TEST_IS_REGULAR) &&
               halite_fail_advise(err, "to clone a running domain, use --live");
    }
    if (!(t->connection = virt_connect_local(options->uri, err))) {
        return false;
    }
    t->label = g_strdup(t->file->path);
    t->domain = g_strdup(t->file->name);
    AUTO(halite_checkpoint) *checkpoint = halite_checkpoint_new(NULL);

    t->disks = g_ptr_array_ref(checkpoint->disks);
    return cookie_import(t->file, options->trust_disks, checkpoint, err);
}

/* A boot can do without the disks that were left out, which are the original's. */
static bool open_for_boot(struct clone_template *t, enum disk_check how, struct halite_error *err)
{
    __attribute__((cleanup(restore_source_clear))) struct restore_source source = { 0 };

    if (!restore_source_from_catalogue(&source, t->history, how, err)) {
        return false;
    }
    t->file = TAKE(source.file);
    t->disks = TAKE(source.disks);
    t->firmware = TAKE(source.firmware);
    FOR_EACH (const char, target, t->history->checkpoint->left_out) {
        xmlNode *element = disk_element(t->file->doc, target);

        if (element) {
            progress_note("disk %s is left off, since it is not part of %s", target, t->label);
            xml_remove(element, ".");
        }
    }
    return true;
}

/* Takes `h` over, and fails if that is NULL. */
static bool take_history(struct clone_template *t, struct history *h)
{
    if ((t->history = h)) {
        virConnectRef(t->connection = h->connection);
        t->domain = g_strdup(h->catalogue->domain);
    }
    return h;
}

static bool read_checkpoint(struct clone_template *t, enum disk_check how, bool may_boot,
                            struct halite_error *err)
{
    const struct history *h = t->history;

    g_free(t->label);
    t->label = g_strdup_printf("%s@%s", t->domain, h->checkpoint->name);
    if (!h->checkpoint->memory && may_boot) {
        return open_for_boot(t, how, err);
    }
    if (!h->checkpoint->memory) {
        return halite_fail(err, HALITE_INVALID,
                           "%s has only disks, and no memory to clone; boot it with 'halite "
                           "restore --as', or take a checkpoint while the domain runs",
                           t->label);
    }
    g_autofree char *path = halite_memory_path(h->catalogue, h->checkpoint->memory);

    t->disks = halite_disks_new();
    return (t->file = save_file_open(path, err)) &&
           restore_source_add_disks(h, t->file, t->disks, how, err);
}

static bool open_checkpoint(struct clone_template *t, const char *reference,
                            const struct clone_options *options, struct halite_error *err)
{
    return take_history(t, location_is_named(reference)
                               ? remote_template_pull(options->uri, reference, &options->pull,
                                                      options->pulls_memory, &t->remote, err)
                               : history_open(options->uri, reference, HALITE_CHANGE, err)) &&
           read_checkpoint(t, options->trust_disks ? CHECK_PRESENT : CHECK_QUICK, options->may_boot,
                           err);
}

bool template_check_devices(xmlDoc *machine, const char *label, struct halite_error *err)
{
    for (size_t i = 0; i < G_N_ELEMENTS(exclusive); i++) {
        if (xml_find(machine, exclusive[i].xpath)) {
            return halite_fail(err, HALITE_UNSUPPORTED,
                               "%s has %s, which clones cannot share; detach that from the domain",
                               label, exclusive[i].what);
        }
    }
    return true;
}

static bool check_machine(const struct clone_template *t, struct halite_error *err)
{
    if (!t->firmware && !definition_has_halite(t->file->doc)) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "%s was saved without Halite; use 'halite enable', and take another",
                           t->label);
    }
    XML_FOR_EACH (element, t->file->doc, WRITABLE_DISKS "[not(shareable)]") {
        g_autofree char *target = xml_text(element, "target/@dev");

        if (!disks_find(t->disks, target)) {
            return halite_fail(err, HALITE_INVALID,
                               "disk %s is not frozen in %s, so all clones would write to it; use "
                               "'halite checkpoint', without --skip-disk",
                               target, t->label);
        }
    }
    return template_check_devices(t->file->doc, t->label, err) &&
           chain_check_all_depths(t->connection, t->file->doc, err);
}

static bool open_image(struct clone_template *t, struct halite_error *err)
{
    if (t->file->header->format != HALITE_LIBVIRT_RAW &&
        t->file->header->format != HALITE_LIBVIRT_SPARSE) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "libvirt has compressed %s; use 'halite convert' on it first", t->label);
    }
    if (t->remote) {
        return (t->image = image_file_open_index(t->file->path, err));
    }
    return (t->image = image_file_open(t->file->path, err)) &&
           (t->fd_server = halite_fd_server_start(t->image->file->fd, t->image->reader, err));
}

static bool open_domain(struct clone_template *t, const char *name,
                        const struct clone_options *options, struct halite_error *err)
{
    if (!take_history(t, history_open_domain(options->uri, name, HALITE_CHANGE, err))) {
        return false;
    }
    t->label = g_strdup_printf("'%s'", t->domain);
    if (!t->history->live) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is not running; start it, or leave out --live and name a checkpoint",
                           t->label);
    }
    return template_check_devices(t->history->live, t->label, err);
}

struct clone_template *template_open(const char *operand, const struct clone_options *options,
                                     struct halite_error *err)
{
    AUTO(clone_template) *t = g_new0(struct clone_template, 1);

    t->overlays = overlay_maker_new();
    if (options->live) {
        return open_domain(t, operand, options, err) ? TAKE(t) : NULL;
    }
    g_autofree char *name = recorded_resolve(operand);

    return (history_is_reference(name) || location_is_named(name) ? open_checkpoint : open_file)(
               t, name, options, err) &&
                   check_machine(t, err) && (t->firmware || open_image(t, err))
               ? TAKE(t)
               : NULL;
}

/* The guest was running on these disks a moment ago, so they need no check. */
bool template_fork(struct clone_template *t, struct halite_error *err)
{
    t->is_fork = true;
    return checkpoint_take_for_clones(t->history, &t->pause_us, err) &&
           read_checkpoint(t, CHECK_PRESENT, false, err) && check_machine(t, err) &&
           open_image(t, err);
}

/* Forgets the clones that have gone, so that the list does not grow with every CI job. */
static bool prune_pins(virConnect *connection, GPtrArray *pins, struct halite_error *err)
{
    g_autoptr(GHashTable) known = string_set_new(), names = string_set_new();
    g_autoptr(GPtrArray) domains = virt_list_domains(connection, err);

    FOR_EACH (virDomain, domain, domains) {
        g_hash_table_add(known, g_strdup(virt_uuid(domain).text));
        g_hash_table_add(names, g_strdup(virDomainGetName(domain)));
    }
    g_autoptr(GPtrArray) saves = domains ? dependents_list_managed_saves(names, err) : NULL;

    FOR_EACH (const struct save_file, file, saves) {
        g_hash_table_add(known, g_strdup(file->uuid));
    }
    for (guint i = pins->len; saves && i > 0; i--) {
        if (!g_hash_table_contains(known, pins->pdata[i - 1])) {
            g_ptr_array_remove_index(pins, i - 1);
        }
    }
    return saves;
}

bool template_pin(struct clone_template *t, const GPtrArray *uuids, struct halite_error *err)
{
    if (!t->history) {
        return true;
    }
    GPtrArray *pins = t->history->checkpoint->clones;

    if (pins->len && !dependents_have_saved_clone(t->history, t->history->checkpoint) &&
        !prune_pins(t->connection, pins, err)) {
        return false;
    }
    FOR_EACH (char, uuid, uuids) {
        g_ptr_array_add(pins, g_strdup(uuid));
    }
    t->has_key = t->history->checkpoint->memory && !t->remote;
    return halite_catalogue_commit(t->history->catalogue, err) &&
           (!t->has_key ||
            template_key_issue(t->history->catalogue, t->history->checkpoint, &t->key, err));
}

bool template_start_fetcher(const struct clone_template *t, const GPtrArray *names, bool is_private,
                            struct halite_error *err)
{
    return !t->remote || remote_memory_start_fetcher(t->remote->memory, t->connection, names,
                                                     is_private ? -1 : t->image->file->fd, err);
}

void template_release(struct clone_template *t)
{
    struct history *h = TAKE(t->history);

    if (t->remote) {
        close_fd(&t->remote->memory->fetch_job);
    }
    halite_fd_server_free(TAKE(t->fd_server));
    /* Merging what earlier forks have left would keep the clones waiting. */
    if (h && t->is_fork && h->checkpoint && deferred_is_needed(h, h->checkpoint)) {
        deferred_hand_over(h, false);
    } else if (h && t->is_fork) {
        deferred_collect(h);
    }
    history_free(h);
}

void clone_template_free(struct clone_template *t)
{
    if (!t) {
        return;
    }
    template_release(t);
    overlay_maker_free(t->overlays);
    image_file_free(t->image);
    remote_template_free(t->remote);
    g_clear_pointer(&t->disks, g_ptr_array_unref);
    save_file_free(t->file);
    g_clear_pointer(&t->connection, virConnectClose);
    g_free(t->firmware);
    g_free(t->label);
    g_free(t->domain);
    g_free(t);
}
