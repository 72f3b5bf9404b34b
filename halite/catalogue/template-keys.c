/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/template-keys.h"

#include <errno.h>
#include <nettle/base16.h>
#include <sys/random.h>

#include "halite/base/output.h"
#include "halite/host/template-key.h"

/* By the name in memory/ of the image that each opens. */
static GHashTable *list_keys(const struct halite_catalogue *catalogue, const char *root)
{
    GHashTable *keys = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    g_autofree char *directory = g_build_filename(root, HALITE_TEMPLATE_KEYS, NULL);
    g_autoptr(GDir) listing = g_dir_open(directory, 0, NULL);
    struct halite_template_files files;

    for (const char *key; listing && (key = g_dir_read_name(listing));) {
        if (strlen(key) == HALITE_ID_TEXT_BYTES - 1 &&
            halite_template_key_look_up(root, key, &files, IGNORE_ERROR) &&
            g_str_has_prefix(files.paths[0], catalogue->uuid)) {
            g_hash_table_insert(keys, g_path_get_basename(files.paths[0]), g_strdup(key));
        }
    }
    return keys;
}

static void append_path(GString *record, const struct halite_catalogue *catalogue, const char *name)
{
    g_autofree char *path = halite_memory_path(catalogue, name);

    g_string_append_printf(record, "%s%s", catalogue->uuid, path + strlen(catalogue->directory));
    g_string_append_c(record, 0);
}

static bool choose_key(const char *known, struct halite_id *key, struct halite_error *err)
{
    struct base16_decode_ctx decoder;
    size_t length = sizeof(*key);

    base16_decode_init(&decoder);
    return (known && base16_decode_update(&decoder, &length, key->bytes, strlen(known), known)) ||
           getrandom(key, sizeof(*key), 0) == sizeof(*key) ||
           halite_fail_errno(err, errno, "cannot get random bytes");
}

bool template_key_issue(const struct halite_catalogue *catalogue,
                        const struct halite_checkpoint *checkpoint, struct halite_id *key,
                        struct halite_error *err)
{
    g_autofree char *root = g_path_get_dirname(catalogue->directory);
    g_autoptr(GHashTable) keys = list_keys(catalogue, root);
    g_autoptr(GString) record =
        g_string_new_len(HALITE_TEMPLATE_KEY_VERSION, sizeof(HALITE_TEMPLATE_KEY_VERSION));
    char name[HALITE_ID_TEXT_BYTES];

    if (!choose_key(g_hash_table_lookup(keys, checkpoint->memory), key, err) ||
        !halite_root_make_directory(root, HALITE_TEMPLATE_KEYS, err)) {
        return false;
    }
    append_path(record, catalogue, checkpoint->memory);
    FOR_EACH (char, ancestor, checkpoint->ancestors) {
        append_path(record, catalogue, ancestor);
    }
    halite_id_format(key->bytes, name);
    g_autofree char *path = g_build_filename(root, HALITE_TEMPLATE_KEYS, name, NULL);
    g_autofree char *old = NULL;
    size_t length;

    /* A pull may have put other ancestors in place since. */
    if (g_file_get_contents(path, &old, &length, NULL) && length == record->len &&
        memcmp(old, record->str, length) == 0) {
        return true;
    }
    return halite_output_store(path, record->str, record->len, err);
}

void template_keys_sweep(const struct halite_catalogue *catalogue)
{
    g_autofree char *root = g_path_get_dirname(catalogue->directory);
    g_autoptr(GHashTable) keys = list_keys(catalogue, root);

    FOR_EACH (const struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        g_hash_table_remove(keys, checkpoint->memory ?: "");
    }
    FOR_EACH_KEY (memory, keys) {
        g_autofree char *path =
            g_build_filename(root, HALITE_TEMPLATE_KEYS, g_hash_table_lookup(keys, memory), NULL);

        unlink(path);
    }
}
