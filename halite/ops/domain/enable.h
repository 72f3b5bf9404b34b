/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Puts Halite into a domain's persistent definition, and takes it out again. */
#ifndef HALITE_OPS_DOMAIN_ENABLE_H
#define HALITE_OPS_DOMAIN_ENABLE_H

#include "halite/text/json.h"

/* Any member may be NULL, which leaves that as it is. */
struct enable_request {
    const char *emulator;
    const char *codec, *restore, *unpack; /* Properties of the halite object. */
};

struct enable_result {
    json_object *domain; /* With "enabled" and "emulator". The caller releases it. */
    bool has_changed;
    bool is_running, has_managed_save; /* Either of which goes on as it was. */
};

bool domain_enable(const char *uri, const char *name, const struct enable_request *request,
                   struct enable_result *result, struct halite_error *err);
bool domain_disable(const char *uri, const char *name, struct enable_result *result,
                    struct halite_error *err);

#endif
