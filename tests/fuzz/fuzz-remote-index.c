/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The input is a remote's index, the name of a reference, and that reference, with NULs between
 * them. Every checkpoint that is listed is in the index, and an index that was opened can be saved
 * and read back with the same checkpoints.
 */
#include "halite/remote/index.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/golden-remote.h"

static void put_text(struct halite_transfer *transfer, const char *key, const char *text)
{
    struct halite_error err;

    require(halite_remote_put_bytes(transfer->remote, key, text, strlen(text), &err));
}

static void use_index(struct halite_transfer *transfer)
{
    struct halite_error err;
    AUTO(halite_index) *index = halite_index_open(transfer, true, &err);
    g_autoptr(GPtrArray) names = halite_references_list(transfer, NULL, &err);

    if (!index) {
        require(err.code == HALITE_UNSUPPORTED);
        return;
    }
    halite_index_check_complete(index, &err);
    for (guint i = 0; i < names->len; i++) {
        require(g_hash_table_contains(index->entries, names->pdata[i]));
        halite_manifest_free(halite_reference_read(transfer, names->pdata[i], &err));
    }
    require(halite_index_save(index, &err));
    AUTO(halite_index) *saved = halite_index_open(transfer, false, &err);

    require(saved && saved->is_stored && saved->deleted->len == index->deleted->len);
    require(g_hash_table_size(saved->entries) == g_hash_table_size(index->entries));
    for (guint i = 0; i < names->len; i++) {
        halite_index_mark_deleted(index, names->pdata[i]);
    }
    require(g_hash_table_size(index->referenced) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct halite_transfer *transfer = golden_remote_reset();
    g_autofree char *text = memcpy(g_malloc0(size + 3), data, size);
    const char *name = text + strlen(text) + 1;
    g_autofree char *key = g_strconcat(HALITE_REFERENCES "/", name, NULL);

    put_text(transfer, HALITE_INDEX, text);
    if (!strstr(key, "/../")) {
        put_text(transfer, key, name + strlen(name) + 1);
    }
    use_index(transfer);
    return 0;
}
