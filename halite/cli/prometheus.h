/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The result of status_query() in Prometheus's text format. halite-status(1) lists the metrics. */
#ifndef HALITE_CLI_PROMETHEUS_H
#define HALITE_CLI_PROMETHEUS_H

#include "halite/text/json.h"

void prometheus_print(json_object *status);

#endif
