/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/clone/identity.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>

#include "halite/virt/agent.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/firmware.h"

#define DEVICES "/domain/devices/"
/* Serial ports, consoles, channels and the like. */
#define CHARDEVS DEVICES "*[not(self::disk or self::interface or self::filesystem)]"

/* Paths that libvirt has made up for one run, in a directory that it names by the domain's id. */
#define LIBVIRT_PATH "/(domain-|channel/|run/)[0-9]+-[^/]*/[^/]*$"

/* What libvirt chooses anew if it is left out. */
#define CHOSEN_BY_LIBVIRT                                                                          \
    "/domain/@id | /domain/hwuuid | /domain/seclabel[@type = 'dynamic']/label"                     \
    " | /domain/seclabel[@type = 'dynamic']/imagelabel"                                            \
    " | " DEVICES "interface/target/@dev | " DEVICES "interface/source/@portid"                    \
    " | " DEVICES "interface/virtualport/parameters/@interfaceid"                                  \
    " | " DEVICES "interface/virtualport/parameters/@instanceid"                                   \
    " | " DEVICES "*[@type = 'pty']/source/@path | " DEVICES "console/@tty"                        \
    " | " DEVICES "tpm/backend/source | " DEVICES "tpm/backend/@persistent_state"                  \
    " | " DEVICES "vsock/cid/@address"

#define OWN_PATHS                                                                                  \
    CHARDEVS "[@type = 'file']/source/@path | " CHARDEVS                                           \
             "[@type = 'unix']/source[@mode = 'bind']/@path | " DEVICES "*/log/@file"              \
             " | " DEVICES "graphics/listen/@socket | " DEVICES "interface/backend/@logFile"       \
             " | " DEVICES "audio[@type = 'file']/@path"                                           \
             " | " VARIABLES_FILE

#define OWN_PORTS                                                                                  \
    CHARDEVS "/source[@mode = 'bind']/@service | " DEVICES                                         \
             "interface[@type = 'server']/source/@port | " DEVICES                                 \
             "interface[@type = 'udp']/source/local/@port | " DEVICES                              \
             "interface/portForward/range[not(@end or @exclude = 'yes')]/@start"

enum {
    TAG_DIGITS = 8
};

static const struct {
    const char *xpath, *phrase;
} common[] = {
    { DEVICES "tpm", "the TPM's keys" },
    { WRITABLE_DISKS "[shareable]", "the shareable disks" },
    { DEVICES "filesystem[not(readonly)]", "the host's directories that it can write to" },
    { "/domain/seclabel[@type = 'static'][@model != 'dac']", "its static security label" },
    { DEVICES "shmem", "the shared memory device" },
    { CHARDEVS "[@type = 'dev' or @type = 'pipe' or source/@mode = 'connect']",
      "what its serial ports or channels connect to" },
    { "/domain/qemu:commandline/qemu:arg[3]", "any path or port in <qemu:commandline>" },
};

struct renewal {
    const struct clone_template *t;
    struct identity *identity;
    GHashTable *taken;
};

static void replace_all(xmlDoc *doc, const char *xpath, const char *text)
{
    XML_FOR_EACH (node, doc, xpath) {
        xml_set_text(node, text);
    }
}

static bool take(const struct renewal *r, const char *what)
{
    return g_hash_table_add(r->taken, g_strdup(what));
}

/* What follows a domain's name, and a clone's tag, in the name of a file; or NULL. */
static const char *after_owner(const struct save_file *owner, const char *base)
{
    g_autofree char *uuid = xml_text(owner->doc, "/domain/uuid");
    g_autofree char *tagged = g_strdup_printf("%s.%.*s", owner->name, TAG_DIGITS, uuid ?: "");
    const char *prefix = g_str_has_prefix(base, tagged) ? tagged : owner->name;

    return g_str_has_prefix(base, prefix) && !g_ascii_isalnum(base[strlen(prefix)])
               ? base + strlen(prefix)
               : NULL;
}

/*
 * Beside the template's file, with the clone's name in place of the template's or in front. Names
 * are used again, and the file may be removed much later, so part of the UUID keeps it apart.
 */
static char *own_path(const struct renewal *r, const char *old)
{
    g_autofree char *directory = g_path_get_dirname(old), *base = g_path_get_basename(old);
    const char *rest = after_owner(r->t->file, base);

    return g_strdup_printf("%s/%s.%.*s%s%s", directory, r->identity->name, TAG_DIGITS,
                           r->identity->uuid, rest ? "" : "-", rest ?: base);
}

static void renew_paths(const struct renewal *r)
{
    xmlDoc *doc = r->identity->machine;

    /* These repeat what another element says. */
    xml_remove(doc, DEVICES "graphics[listen/@socket]/@socket | " DEVICES
                            "console[target/@type = 'serial'][../serial]");

    XML_FOR_EACH (node, doc, OWN_PATHS) {
        g_autofree char *old = xml_text(node, ".");

        if (g_regex_match_simple(LIBVIRT_PATH, old, 0, 0)) {
            xml_remove(node, ".");
        } else if (!g_str_has_prefix(old, "/dev/")) {
            g_ptr_array_add(r->identity->files, own_path(r, old));
            xml_set_text(node, r->identity->files->pdata[r->identity->files->len - 1]);
        }
    }
    xml_remove(doc, DEVICES "channel[@type = 'unix']/source[not(@path)]");
}

static char *free_port(const struct renewal *r, struct halite_error *err)
{
    for (;;) {
        AUTO_CLOSE int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        struct sockaddr_in address = { .sin_family = AF_INET };

        if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0 ||
            getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof(address) }) < 0) {
            return halite_fail_errno_null(err, errno, "cannot find a free port");
        }
        g_autofree char *port = g_strdup_printf("%u", ntohs(address.sin_port));

        if (take(r, port)) {
            return g_steal_pointer(&port);
        }
    }
}

static bool renew_ports(const struct renewal *r, struct halite_error *err)
{
    xmlDoc *doc = r->identity->machine;

    if (xml_find(doc, DEVICES "interface/portForward[not(range) or range/@end]")) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "%s has a range of the host's ports forwarded to it, which clones "
                           "cannot share; forward single ports",
                           r->t->label);
    }
    XML_FOR_EACH (node, doc, OWN_PORTS) {
        g_autofree char *old = xml_text(node, "."), *port = free_port(r, err);

        if (!port) {
            return false;
        }
        if (xml_find(node->parent, "self::range[not(@to)]")) {
            xml_set(node->parent, "to", old);
        }
        xml_set_text(node, port);
    }
    xml_set_all(doc, DEVICES "graphics[@port or @tlsPort]", "autoport", "yes");
    xml_set_all(doc, DEVICES "graphics[@websocket]", "websocket", "-1");
    xml_remove(doc, DEVICES "graphics/@port | " DEVICES "graphics/@tlsPort");
    xml_set_all(doc, DEVICES "vsock/cid", "auto", "yes");
    return true;
}

static char *new_mac(const struct renewal *r)
{
    for (;;) {
        guint32 bits = g_random_int();
        /* Locally administered, as libvirt's 52:54:00 is, but with 256 times the room. */
        g_autofree char *mac = g_strdup_printf("52:54:%02x:%02x:%02x:%02x", bits >> 24,
                                               bits >> 16 & 0xff, bits >> 8 & 0xff, bits & 0xff);

        if (take(r, mac)) {
            return g_steal_pointer(&mac);
        }
    }
}

static void renew_macs(const struct renewal *r)
{
    XML_FOR_EACH (node, r->identity->machine, DEVICES "interface/mac") {
        g_autofree char *mac = new_mac(r);

        xml_set(node, "address", mac);
    }
}

/*
 * The guest uses the template's MACs until its drivers read them again. That is no matter on a
 * network of its own, and without an agent to configure a new NIC it is better left so.
 */
static void cut_links(xmlDoc *doc)
{
    XML_FOR_EACH (nic, doc, DEVICES "interface[not(link/@state = 'down')]") {
        g_autofree char *mac = xml_text(nic, "mac/@address");

        if (mac && (agent_has_channel(doc) || !xml_find(nic, "self::*[@type = 'user']"))) {
            xml_remove(nic, "link");
            xml_add(nic, "link", "state", "down", NULL);
            mark_add_link(doc, mac);
        }
    }
}

/* The template may be a clone that was never finished. */
static void mend_links(xmlDoc *doc)
{
    g_autoptr(GPtrArray) nics = mark_find_links(doc);

    FOR_EACH (xmlNode, nic, nics) {
        xml_remove(nic, "link");
    }
}

static void renew_disks(const struct renewal *r, const char *overlay_dir)
{
    FOR_EACH (const struct halite_disk, frozen, r->t->disks) {
        struct halite_disk *disk = halite_disks_add_copy(r->identity->disks, frozen);
        xmlNode *element = disk_element(r->identity->machine, disk->target);
        g_autofree char *named = xml_text(element, "source/@file");
        g_autofree char *directory =
            overlay_dir ? g_canonicalize_filename(overlay_dir, NULL) : g_path_get_dirname(named);
        g_autofree char *stem = g_strdup_printf("%s-%s.qcow2", r->identity->name, disk->target);

        disk->live_overlay = disk_overlay_name(stem, directory);
        g_ptr_array_add(r->identity->files, g_strdup(disk->live_overlay));
        xml_set(xml_find(element, "source"), "file", disk->live_overlay);
        disk_element_forget_partial_chain(r->t->connection, element);
    }
}

static void renew_names(const struct renewal *r)
{
    const struct history *h = r->t->history;
    xmlDoc *doc = r->identity->machine;
    g_autofree char *generation = g_uuid_string_random();

    replace_all(doc, "/domain/name", r->identity->name);
    replace_all(doc, "/domain/uuid | /domain/sysinfo/system/entry[@name = 'uuid']",
                r->identity->uuid);
    replace_all(doc, "/domain/genid", generation);
    mark_set(doc, r->t->label, h ? h->catalogue->uuid : NULL, h ? h->checkpoint->id : NULL);
}

struct identity *identity_new(const struct clone_template *t, const char *name,
                              const char *overlay_dir, GHashTable *taken, struct halite_error *err)
{
    AUTO(identity) *identity = g_new0(struct identity, 1);
    struct renewal r = { t, identity, taken };

    identity->name = g_strdup(name);
    identity->uuid = g_uuid_string_random();
    identity->machine = xmlCopyDoc(t->file->doc, 1);
    identity->disks = halite_disks_new();
    identity->files = g_ptr_array_new_with_free_func(g_free);
    xml_remove(identity->machine, CHOSEN_BY_LIBVIRT);
    xml_remove(identity->machine, "/domain/metadata/park:policy/@addresses");
    mend_links(identity->machine);
    renew_names(&r);
    renew_macs(&r);
    renew_paths(&r);
    renew_disks(&r, overlay_dir);
    if (!renew_ports(&r, err)) {
        return NULL;
    }
    identity->definition = xmlCopyDoc(identity->machine, 1);
    cut_links(identity->machine);
    xml_set_all(identity->machine, CLONE_MARK, "agent",
                agent_kind_name(agent_kind_of(t->file->doc)));
    return TAKE(identity);
}

void identity_free(struct identity *identity)
{
    if (identity) {
        g_free(identity->name);
        g_free(identity->uuid);
        xmlFreeDoc(identity->machine);
        xmlFreeDoc(identity->definition);
        g_ptr_array_unref(identity->disks);
        g_ptr_array_unref(identity->files);
        g_free(identity);
    }
}

void identity_list_common(xmlDoc *machine, GPtrArray *phrases)
{
    for (size_t i = 0; i < G_N_ELEMENTS(common); i++) {
        if (xml_find(machine, common[i].xpath)) {
            g_ptr_array_add(phrases, g_strdup(common[i].phrase));
        }
    }
}
