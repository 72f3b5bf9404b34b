/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* GLib, for the management code. What QEMU and halited link does without it. */
#ifndef HALITE_BASE_GLIB_H
#define HALITE_BASE_GLIB_H

/* First, so that GLib replaces its MIN and MAX quietly. */
#include "halite/base/util.h"

#include <glib.h>

/* Declares `item` for each element of a GPtrArray, which may be NULL. */
#define FOR_EACH(type, item, array)                                                                \
    for (const GPtrArray *item##_all = (array); item##_all; item##_all = NULL)                     \
        for (guint item##_index = 0, item##_once = 1; item##_once; item##_once = 0)                \
            for (__typeof__(type) *item;                                                           \
                 item##_index < item##_all->len && (item = item##_all->pdata[item##_index], true); \
                 item##_index++)

/* A hash table that owns its keys, which are strings. */
static inline GHashTable *string_set_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
}

/* Appends a formatted string to an array that owns its strings. */
#define lines_add(lines, ...) g_ptr_array_add(lines, g_strdup_printf(__VA_ARGS__))

/* Of the first 32 digits. */
static inline char *uuid_of_hex(const char *hex)
{
    return g_strdup_printf("%.8s-%.4s-%.4s-%.4s-%.12s", hex, hex + 8, hex + 12, hex + 16, hex + 20);
}

static inline char *uuid_of_text(const char *text)
{
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, text, -1);

    return uuid_of_hex(hash);
}

/* For g_ptr_array_sort(). */
static inline int compare_strings(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static inline const char **keys_of_table(GHashTable *table)
{
    return table ? (const char **)g_hash_table_get_keys_as_array(table, NULL) : NULL;
}

/* Declares `key` for each string that a hash table, which may be NULL, has at the start. */
#define FOR_EACH_KEY(key, table)                                                                   \
    for (g_autofree const char **key##_all = keys_of_table(table); key##_all;                      \
         g_free(TAKE(key##_all)))                                                                  \
        for (const char **key##_at = key##_all, *key; (key = *key##_at); key##_at++)

#endif
