/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite park and halite wake */
#include "halite/cli/command.h"
#include "halite/ops/park/request.h"
#include "halite/text/times.h"

static struct park_settings settings;
static const char *const *ports, *const *addresses;

static const char *join(const char *const *values)
{
    g_autofree char *list = values ? g_strjoinv(",", (char **)values) : NULL;

    return g_intern_string(list);
}

static const char *find_misuse(G_GNUC_UNUSED char **operands)
{
    static struct halite_error err;

    settings.ports = join(ports);
    settings.addresses = join(addresses);
    return park_policy_apply(&(struct park_policy){ 0 }, &settings, &err) ? NULL : err.message;
}

static void print_parking(json_object *result)
{
    json_object *parking = json_object_object_get(result, "parking");
    const char *name = json_text(result, "domain"), *only = json_text(parking, "ports");
    g_autofree char *after = format_duration(json_count(parking, "after_seconds"));

    if (json_count(parking, "after_seconds") && settings.after) {
        say("'%s' will be parked whenever it has been idle for %s.", name, after);
    } else if (settings.after) {
        say("'%s' will not be parked when it is idle.%s", name,
            json_flag(parking, "parked") ? " It is parked now, and traffic still wakes it." : "");
    } else if (json_flag(parking, "parked")) {
        say("Parked '%s': %.1f MiB. Traffic%s%s wakes it.", name, json_mib(parking, "image_bytes"),
            *only ? " to port " : "", only);
    } else {
        say("Parked '%s', and traffic has woken it again.", name);
    }
    if (*json_text(parking, "warning")) {
        progress_note("%s", json_text(parking, "warning"));
    }
}

static bool park(char **operands, struct halite_error *err)
{
    return command_print(domain_park(common.uri, operands[0], &settings, err), print_parking);
}

static const struct command_option options[] = {
    { "after", "TIME", "not now, but whenever it has been idle this long; or never",
      .text = &settings.after },
    { "port", "PORTS", "wake only for these TCP and UDP ports; or any (default)", .texts = &ports },
    { "address", "IP", "an address of the guest that Halite cannot find; or auto",
      .texts = &addresses },
    { 0 },
};

const struct command park_command = {
    .summary = "save and stop a domain until traffic comes for it",
    .operands = "DOMAIN",
    .description =
        "Makes a managed save of the domain. 'halite serve' answers ARP and neighbour discovery\n"
        "for it, and starts it again at its first packet. The options are kept in the domain's\n"
        "metadata.",
    .examples = "  halite park web\n"
                "  halite park --after 10m --port 22,443 web\n"
                "  halite park --after never web",
    .options = options,
    .find_misuse = find_misuse,
    .run = park,
};

static void print_wake(json_object *result)
{
    say("'%s' is awake.", json_text(result, "domain"));
}

static bool wake(char **operands, struct halite_error *err)
{
    return command_print(domain_wake(common.uri, operands[0], err), print_wake);
}

const struct command wake_command = {
    .summary = "start a parked domain now",
    .operands = "DOMAIN",
    .description =
        "Resumes the guest from its managed save, and sets its clock. Unlike virsh start,\n"
        "it never boots a domain afresh.",
    .examples = "  halite wake web",
    .run = wake,
};
