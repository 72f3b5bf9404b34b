/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Requests can be repeated without harm, so one that a dying service drops is sent again. */
#include "halite/ops/park/request.h"

#include <errno.h>
#include <sys/stat.h>

#include "halite/base/fds.h"
#include "halite/base/output.h"
#include "halite/catalogue/catalogue.h"
#include "halite/job/service-socket.h"
#include "halite/ops/park/record.h"
#include "halite/virt/definition.h"
#include "halite/virt/interfaces.h"

enum {
    CONNECT_ATTEMPTS = 300,
    RETRY_US = 20 * 1000,
    MOST_DROPS = 10
};

/* The item names the libvirt. */
static bool call_service(virDomain *domain, struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(false), *directory = park_directory(root);
    g_autofree char *name = g_path_get_basename(directory);
    g_autofree char *path = park_item_path(virt_uuid(domain).text);
    g_autofree char *uri = virConnectGetURI(virDomainGetConnect(domain));

    if (access(path, F_OK) < 0 && (!halite_root_make_directory(root, name, err) ||
                                   !halite_output_store(path, uri, strlen(uri), err))) {
        return false;
    }
    return service_call(root, true, err);
}

static int connect_to_service(virDomain *domain, struct halite_error *err)
{
    g_autoptr(json_object) record = park_record_open(virt_uuid(domain).text, err);

    if (!record) {
        return -1;
    }
    for (unsigned i = 0; i < CONNECT_ATTEMPTS; i++, g_usleep(RETRY_US)) {
        if (!call_service(domain, err)) {
            return -1;
        }
        int fd = halite_socket_connect(park_socket_address(virt_uuid(domain).text), SOCK_SEQPACKET);

        if (fd >= 0) {
            return fd;
        }
    }
    return halite_fail_fd(err, HALITE_IO,
                          "'halite serve' does not take the request; if Halite has been upgraded "
                          "since that started, restart it");
}

static bool send_request(virDomain *domain, const char *request, struct halite_error *err)
{
    for (unsigned i = 0; i < MOST_DROPS; i++) {
        AUTO_CLOSE int fd = connect_to_service(domain, err);
        char answer[sizeof(err->message) + 1] = "";

        if (fd < 0) {
            return false;
        }
        if (send(fd, request, strlen(request), MSG_NOSIGNAL) > 0 &&
            recv(fd, answer, sizeof(answer) - 1, 0) > 0) {
            return g_str_equal(answer, PARK_DONE) || halite_fail(err, HALITE_IO, "%s", answer);
        }
    }
    return halite_fail(err, HALITE_IO,
                       "'halite serve' keeps ending; see 'journalctl -u halite-serve'");
}

static bool may_park(virConnect *connection)
{
    return geteuid() == 0 && virt_is_local(connection) && !virt_is_session(connection);
}

static virDomain *open_domain(const char *uri, const char *name, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect_local(uri, err);

    if (connection && !may_park(connection)) {
        return halite_fail_null(err, HALITE_UNSUPPORTED,
                                "parking adds a port to the domain's bridge, which takes root and "
                                "qemu:///system; use sudo");
    }
    return connection ? virt_lookup(connection, name, err) : NULL;
}

static bool check_definition(virDomain *domain, struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xml_of_domain(domain, 0, err);

    if (doc && virt_is_persistent(domain) == 0) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "it is transient, and libvirt keeps no managed save for such a domain; "
                           "define it, or clone without --ephemeral");
    }
    if (doc && !virt_is_active(domain) && !definition_has_halite(doc)) {
        return halite_fail(err, HALITE_INVALID,
                           "it does not use Halite; run 'halite enable' first");
    }
    return doc && interfaces_check_bridged(doc, err);
}

static json_object *describe(virDomain *domain)
{
    json_object *result = virt_describe(domain);

    json_object_object_add(result, "parking", park_describe(domain));
    return result;
}

json_object *domain_park(const char *uri, const char *name, const struct park_settings *settings,
                         struct halite_error *err)
{
    g_autoptr(virDomain) domain = open_domain(uri, name, err);
    bool changes = settings->after || settings->ports || settings->addresses;
    struct park_policy old, policy = { 0 };

    if (!domain || !park_policy_apply(&policy, settings, err)) {
        return NULL;
    }
    /* Ending the policy always works, and a new one replaces one that is wrong. */
    bool ends = settings->after && !policy.after_s;

    if ((!ends && !check_definition(domain, err)) ||
        (!park_policy_read(domain, &old, err) && !(changes && err->code == HALITE_INVALID))) {
        return halite_fail_prefix_null(err, "cannot park '%s'", virDomainGetName(domain));
    }
    policy = old;
    park_policy_apply(&policy, settings, err);
    if (changes && !park_policy_write(domain, &policy, err)) {
        return NULL;
    }
    if (!send_request(domain, settings->after ? PARK_LOOK : PARK_NOW, err)) {
        if (changes) {
            park_policy_write(domain, &old, IGNORE_ERROR);
        }
        return halite_fail_prefix_null(err, "cannot park '%s'", virDomainGetName(domain));
    }
    return describe(domain);
}

json_object *domain_wake(const char *uri, const char *name, struct halite_error *err)
{
    g_autoptr(virDomain) domain = open_domain(uri, name, err);

    if (domain && !send_request(domain, PARK_WAKE, err)) {
        return halite_fail_prefix_null(err, "cannot wake '%s'", virDomainGetName(domain));
    }
    return domain ? describe(domain) : NULL;
}

bool park_again(virDomain *domain, struct halite_error *err)
{
    struct park_policy policy;

    return park_policy_read(domain, &policy, err) &&
           (policy.after_s || send_request(domain, PARK_IF_IDLE, err));
}

void park_adopt(virDomain *domain)
{
    g_autofree char *path = park_item_path(virt_uuid(domain).text);
    struct park_policy policy;
    struct halite_error err;

    if (may_park(virDomainGetConnect(domain)) && access(path, F_OK) < 0 &&
        park_policy_read(domain, &policy, &err) && policy.after_s && !call_service(domain, &err)) {
        progress_note("'%s' will not be parked when it is idle: %s", virDomainGetName(domain),
                      err.message);
    }
}

static void copy_member(json_object *to, json_object *from, const char *key)
{
    json_object *value = json_object_object_get(from, key);

    if (value) {
        json_object_object_add(to, key, json_object_get(value));
    }
}

static void describe_parked(json_object *parking, json_object *record)
{
    json_object *addresses = json_add_array(parking, "addresses");
    struct stat status;

    copy_member(parking, record, "since");
    if (stat(json_text(record, "path"), &status) == 0) {
        json_add_number(parking, "image_bytes", status.st_size);
    }
    JSON_FOR_EACH (nic, record, "nics") {
        JSON_FOR_EACH (address, nic, "addresses") {
            json_object_array_add(addresses, json_object_get(address));
        }
    }
}

json_object *park_describe(virDomain *domain)
{
    static const char *const copied[] = { "last_wake", "error", "waiting", "warning" };
    static const char *const counted[] = { "wakes", "wake_ms", "failed_wakes" };
    g_autoptr(json_object) record = may_park(virDomainGetConnect(domain))
                                        ? park_record_open(virt_uuid(domain).text, IGNORE_ERROR)
                                        : NULL;
    struct park_policy policy;

    park_policy_read(domain, &policy, IGNORE_ERROR);
    if (!*json_text(record, "state") && !*json_text(record, "error") && !policy.after_s) {
        return NULL;
    }
    /* The service takes a moment to notice what virsh has done. */
    bool is_parked = park_record_is_parked(record) && virt_has_stopped(domain) &&
                     virt_has_managed_save(domain) == 1;
    json_object *parking = json_pair("parked", json_object_new_boolean(is_parked));

    if (policy.after_s) {
        json_add_number(parking, "after_seconds", policy.after_s);
    }
    if (*policy.ports) {
        json_add_text(parking, "ports", policy.ports);
    }
    if (is_parked) {
        describe_parked(parking, record);
    }
    if (access(json_text(record, "lost_image"), F_OK) == 0) {
        copy_member(parking, record, "lost");
    }
    for (size_t i = 0; i < G_N_ELEMENTS(counted); i++) {
        json_add_number(parking, counted[i], json_count(record, counted[i]));
    }
    for (size_t i = 0; i < G_N_ELEMENTS(copied); i++) {
        copy_member(parking, record, copied[i]);
    }
    return parking;
}
