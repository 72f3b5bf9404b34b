/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/keys.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>

#include "halite/base/io.h"
#include "halite/remote/index.h"

#define NOTE "The checkpoints here are encrypted. Halite reads them with --key-file.\n"

enum {
    MAX_FILE_BYTES = 1024,
    MOSTLY_ASCII = 24
};

/*
 * Text in UTF-8, in UTF-16, or in an encoding of one byte, which has its letters from 0xc0. Fewer
 * than one random key in 10,000 looks like that.
 */
static bool is_text(const uint8_t *bytes, size_t length)
{
    size_t ascii = 0, letters = 0, signs = 0;

    for (size_t i = 0; i < length; i++) {
        ascii += !bytes[i] || g_ascii_isprint(bytes[i]) || g_ascii_isspace(bytes[i]);
        letters += bytes[i] >= 0xc0;
        signs += bytes[i] >= 0x80 && bytes[i] < 0xc0;
    }
    return g_utf8_validate((const char *)bytes, (gssize)length, NULL) ||
           ascii + letters == length ||
           (ascii + letters + signs == length && ascii >= MOSTLY_ASCII);
}

static bool parse(const char *text, size_t length, struct halite_key *key)
{
    size_t mark = g_str_has_prefix(text, "\xef\xbb\xbf") ? 3 : 0, count;

    key->is_password = length == sizeof(key->bytes) && is_text((const uint8_t *)text, length);
    if (length == sizeof(key->bytes)) {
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

bool halite_key_fail_password(struct halite_error *err)
{
    return halite_fail(err, HALITE_INVALID,
                       "the key file holds a password, which is not a key, since it can be "
                       "guessed; 'openssl rand -hex 32' makes one");
}

static bool find_plain(struct halite_remote *remote, bool *is_plain, struct halite_error *err)
{
    g_autoptr(GPtrArray) names =
        halite_references_list(&(struct halite_transfer){ .remote = remote }, NULL, err);

    *is_plain = names && (names->len || halite_remote_has(remote, HALITE_INDEX, err));
    return *is_plain || (names && err->os_errno == ENOENT);
}

bool halite_key_check(struct halite_remote *remote, const struct halite_key *key, bool pushes,
                      struct halite_error *err)
{
    g_autoptr(GPtrArray) notes =
        halite_remote_list_matching(remote, HALITE_KEYS_FOLDER, "[0-9a-f]{32}", err);
    g_autofree char *id = key ? halite_key_id(key) : NULL;
    bool is_plain;

    FOR_EACH (const struct halite_listed, note, notes) {
        if (g_strcmp0(note->name, id) == 0) {
            return true;
        }
    }
    if (!notes || (!notes->len && !key)) {
        return notes;
    }
    if (key && key->is_password && (pushes || notes->len)) {
        return halite_key_fail_password(err);
    }
    if (!find_plain(remote, &is_plain, err)) {
        return false;
    }
    /* Two copies into one place may have left both kinds. */
    return (key ? !notes->len && !is_plain : is_plain) ||
           halite_fail(
               err, HALITE_INVALID, "%s %s", remote->url,
               !key ? "is encrypted; give its key with --key-file"
               : notes->len
                   ? "is encrypted with another key; give that with --key-file"
                   : "is not encrypted; leave out --key-file, or use another directory or URL");
}

static char *note_of(const struct halite_key *key)
{
    g_autofree char *id = halite_key_id(key);

    return g_strconcat(HALITE_KEYS_FOLDER "/", id, NULL);
}

bool halite_key_is_recorded(struct halite_remote *remote, const struct halite_key *key)
{
    g_autofree char *name = note_of(key);

    return halite_remote_has(remote, name, IGNORE_ERROR);
}

bool halite_key_record(struct halite_remote *remote, const struct halite_key *key, bool is_in_use,
                       struct halite_error *err)
{
    if (!key) {
        return true;
    }
    g_autofree char *name = note_of(key);

    return is_in_use ? halite_remote_put_bytes(remote, name, NOTE, strlen(NOTE), err)
                     : remote->remove(remote, name, err);
}
