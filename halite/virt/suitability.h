/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a domain's XML says about how its saves will go. */
#ifndef HALITE_VIRT_SUITABILITY_H
#define HALITE_VIRT_SUITABILITY_H

#include "halite/virt/xml.h"

/* Fails if the domain has something that keeps it from being saved, or restored afterwards. */
bool check_savable(virConnect *connection, xmlDoc *doc, struct halite_error *err);

/* Fails if the domain has something that keeps saves and restores from being lazy. */
bool check_lazy(xmlDoc *doc, struct halite_error *err);

/* Fails if it has something that keeps only live saves from that. */
bool check_lazy_saves(xmlDoc *doc, struct halite_error *err);

#endif
