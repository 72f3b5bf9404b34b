/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Plain saves, which libvirt makes, and the traces that give them their order. */
#ifndef HALITE_OPS_DOMAIN_SAVE_H
#define HALITE_OPS_DOMAIN_SAVE_H

#include "halite/text/json.h"

/* Returns the domain with "traced_bytes". With `waits`, once it has its huge pages back. */
json_object *domain_trace(const char *uri, const char *name, uint32_t trace_ms, bool waits,
                          struct halite_error *err);

/* Traces, saves and stops it. Returns the domain with "file" and "size_bytes". */
json_object *domain_save(const char *uri, const char *name, const char *path, uint32_t trace_ms,
                         bool may_replace, struct halite_error *err);

#endif
