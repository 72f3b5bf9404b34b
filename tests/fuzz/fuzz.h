/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What the fuzz targets share. Each is linked with libFuzzer, or with replay.c. */
#ifndef HALITE_FUZZ_H
#define HALITE_FUZZ_H

#include <stdio.h>

#include "halite/base/util.h"
#include "tests/memory-file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Unlike assert(), this survives NDEBUG. */
#define require(condition)                                                                         \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

#endif
