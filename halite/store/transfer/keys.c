/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/store/transfer/keys.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>

#include "halite/base/io.h"
#include "halite/store/transfer/references.h"

#define NOTE "The checkpoints here are encrypted. Halite reads them with --key-file.\n"

enum {
    MAX_FILE_BYTES = 1024
};

static bool parse(const char *text, size_t length, struct halite_key *key)
{
    size_t mark = g_str_has_prefix(text, "\xef\xbb\xbf") ? 3 : 0, count;

    /* A password of just that length would be a weak key. */
    if (length == sizeof(key->bytes) && !g_utf8_validate(text, (gssize)length, NULL)) {
        memcpy(key->bytes, text, length);
        return true;
    }
    return length < MAX_FILE_BYTES && strlen(text) == length &&
           sodium_hex2bin(key->bytes, sizeof(key->bytes), text + mark, length - mark, " \t\r\n",
                          &count, NULL) == 0 &&
           count == sizeof(key->bytes);
}

bool halite_key_read(const char *path, struct halite_key *key, struct halite_error *err)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NOCTTY | O_CLOEXEC);
    struct halite_input input = halite_input_from_fd(&fd);
    char text[MAX_FILE_BYTES + 1] = "";
    size_t length;

    if (fd < 0) {
        return halite_fail_errno(err, errno, "cannot open the key file %s", path);
    }
    bool is_read =
        (halite_input_read_up_to(&input, text, MAX_FILE_BYTES, &length, err) ||
         halite_fail_prefix(err, "%s", path)) &&
        (parse(text, length, key) ||
         halite_fail(err, HALITE_INVALID,
                     "%s is not a key, which is 64 hexadecimal digits or 32 random bytes; "
                     "'openssl rand -hex 32' makes one",
                     path));

    sodium_memzero(text, sizeof(text));
    return is_read;
}

bool halite_key_check(struct halite_remote *remote, const struct halite_key *key,
                      struct halite_error *err)
{
    g_autoptr(GPtrArray) notes = remote->list(remote, HALITE_KEYS_FOLDER, err);
    g_autofree char *id = key ? halite_key_id(key) : NULL;

    for (guint i = 0; notes && i < notes->len; i++) {
        if (g_strcmp0(((struct halite_listed *)notes->pdata[i])->name, id) == 0) {
            return true;
        }
    }
    if (!notes || (!notes->len && !key)) {
        return notes;
    }
    g_autoptr(GPtrArray) plain =
        halite_references_list(&(struct halite_transfer){ .remote = remote }, NULL, err);

    /* Two first pushes at once may have left both kinds. */
    if (!plain || (key ? !notes->len && !plain->len : plain->len)) {
        return plain;
    }
    return halite_fail(err, HALITE_INVALID, "%s %s", remote->url,
                       !key         ? "is encrypted; give its key with --key-file"
                       : notes->len ? "is encrypted with another key; give that with --key-file"
                                    : "is not encrypted; leave out --key-file, or name another "
                                      "place");
}

bool halite_key_note(struct halite_remote *remote, const struct halite_key *key, bool is_in_use,
                     struct halite_error *err)
{
    if (!key) {
        return true;
    }
    g_autofree char *id = halite_key_id(key);
    g_autofree char *name = g_strconcat(HALITE_KEYS_FOLDER "/", id, NULL);

    return is_in_use ? halite_remote_put_bytes(remote, name, NOTE, strlen(NOTE), err)
                     : remote->remove(remote, name, err);
}
