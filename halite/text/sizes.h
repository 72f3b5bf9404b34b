/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Sizes and numbers as people write and read them. */
#ifndef HALITE_TEXT_SIZES_H
#define HALITE_TEXT_SIZES_H

#include <stdbool.h>
#include <stdint.h>

/* Takes 65536, 0x10000, 64k, 64KB, "64 KiB" or 0.5M. Every unit is a power of 1024. */
bool parse_size(const char *text, uint64_t *bytes);

/* Returned by value, so that format_size(n).text can be an argument of printf(). */
struct size_text {
    char text[24];
};
struct size_text format_size(uint64_t bytes);

/* 0 if the whole is. */
double share_of(uint64_t part, uint64_t whole);

#endif
