/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What halite doctor looks at, and what it has found. */
#ifndef HALITE_OPS_DOMAIN_FINDINGS_H
#define HALITE_OPS_DOMAIN_FINDINGS_H

#include "halite/virt/xml.h"

enum harm {
    FINE = 0,
    WARNING = 1,
    /* What a finding keeps from being lazy. */
    RESTORES = 2,
    SAVES = 4,
    BOTH = RESTORES | SAVES,
    /* What it keeps from working at all. */
    CHECKPOINTS_FAIL = 8,
    SAVES_FAIL = 16,
    RESTORES_FAIL = 32, /* Some, for want of a file. */
    NO_CHECKPOINTS = CHECKPOINTS_FAIL | SAVES,
    NO_SAVES = SAVES_FAIL | NO_CHECKPOINTS | RESTORES
};

struct doctor {
    json_object *checks;
    unsigned harm;
    virConnect *connection;
    virDomain *domain;
    xmlDoc *doc;        /* The domain as it runs, or else as it will next start. */
    json_object *probe; /* What its QEMU says, which outranks what we can infer. */
};

void add_finding(struct doctor *d, const char *check, enum harm harm, const char *format, ...)
    HALITE_PRINTF(4);

#endif
