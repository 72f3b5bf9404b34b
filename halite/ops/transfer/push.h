/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sends one checkpoint to a remote. */
#ifndef HALITE_OPS_TRANSFER_PUSH_H
#define HALITE_OPS_TRANSFER_PUSH_H

#include "halite/base/glib.h"

struct push_request {
    const char *checkpoint; /* DOMAIN@NAME, or a file. */
    const char *url;
    const char *uri, *key_file, *name; /* Or NULL. The name is for a file. */
    bool force; /* Replace another checkpoint of that name, and send everything again. */
};

struct push_result {
    char *domain, *uuid, *name, *url;
    uint64_t sent_bytes;
};

/* Nothing appears in the remote unless it is whole, and as it was taken. */
struct push_result *push_checkpoint(const struct push_request *request, struct halite_error *err);
void push_result_free(struct push_result *result);
DEFINE_AUTO(push_result)

#endif
