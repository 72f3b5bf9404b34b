/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* GKeyFile would refuse these files' comments, and lose their nesting. */
#include "halite/remote/storage/s3-profile.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "halite/base/io.h"

#define MAX_FILE_BYTES (4 * MIB)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct parser {
    const char *wanted;
    GHashTable *values;
    bool is_within, is_found, has_command;
    char *parent; /* The last setting, if it had no value. */
    size_t parent_indent;
};

static void take_heading(struct parser *p, const char *line)
{
    g_autofree char *text = g_strndup(line + 1, strcspn(line + 1, "]"));
    g_autoptr(GRegex) spacing = g_regex_new("[\\s\"']+", G_REGEX_RAW, 0, NULL);
    g_autofree char *name = g_regex_replace_literal(spacing, text, -1, 0, " ", 0, NULL);

    p->is_within = g_str_equal(g_strstrip(name), p->wanted);
    p->is_found |= p->is_within;
    g_clear_pointer(&p->parent, g_free);
}

char *halite_profile_unquote(char *value)
{
    size_t length = strlen(value);

    if (length > 1 && strchr("\"'", *value) && value[length - 1] == *value) {
        memmove(value, value + 1, length - 2);
        value[length - 2] = '\0';
    }
    return value;
}

/* A comment follows white space, outside quotes. Its marks may otherwise be part of a secret. */
static char *drop_comment(char *value)
{
    char *start = value + strspn(value, " \t");
    char *closing = *start && strchr("\"'", *start) ? strchr(start + 1, *start) : NULL;

    for (char *at = closing ?: start; *at; at++) {
        if (strchr(" \t", *at) && at[1] && strchr("#;", at[1])) {
            *at = '\0';
            break;
        }
    }
    return g_strstrip(value);
}

static bool take_line(struct parser *p, char *line)
{
    size_t indent = strspn(line, " \t");

    g_strstrip(line);
    if (*line == '[') {
        take_heading(p, line);
        return strchr(line, ']');
    }
    if (!p->is_within || !*line || strchr("#;", *line)) {
        return true;
    }
    char *value = strpbrk(line, "=:");

    if (!value) {
        return false;
    }
    *value++ = '\0';
    g_autofree char *name = g_ascii_strdown(g_strchomp(line), -1);

    if (p->parent && indent <= p->parent_indent) {
        g_clear_pointer(&p->parent, g_free);
    }
    if (g_regex_match_simple("^\\s+[#;]\\s", value, G_REGEX_RAW, 0)) {
        *value = '\0';
    }
    bool is_command = g_str_equal(name, HALITE_CREDENTIAL_PROCESS);

    p->has_command |= is_command;
    if (*(is_command ? g_strstrip(value) : halite_profile_unquote(drop_comment(value)))) {
        g_hash_table_insert(p->values,
                            p->parent ? g_strconcat(p->parent, ".", name, NULL) : g_strdup(name),
                            g_strdup(value));
    } else if (!p->parent) {
        p->parent = g_steal_pointer(&name);
        p->parent_indent = indent;
    }
    return true;
}

static bool is_safe(int fd)
{
    struct stat status;

    return fstat(fd, &status) == 0 && (status.st_uid == 0 || status.st_uid == geteuid()) &&
           !(status.st_mode & (S_IWGRP | S_IWOTH));
}

bool halite_profile_read(const char *path, const char *section, GHashTable *values, bool *is_found,
                         struct halite_error *err)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NOCTTY | O_CLOEXEC);
    struct halite_input input = halite_input_from_fd(&fd);
    size_t length;

    if (fd < 0) {
        return errno == ENOENT || halite_fail_errno(err, errno, "cannot read %s", path);
    }
    g_autofree char *text = g_malloc0(MAX_FILE_BYTES + 1);

    if (!halite_input_read_up_to(&input, text, MAX_FILE_BYTES, &length, err)) {
        return halite_fail_prefix(err, "%s", path);
    }
    if (length == MAX_FILE_BYTES || strlen(text) != length) {
        return halite_fail(err, HALITE_INVALID, "%s is not UTF-8 text of less than 4 MiB", path);
    }
    struct parser p = { .wanted = section, .values = values };
    char *rest = text + (g_str_has_prefix(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0);
    const char *ending = strchr(rest, '\n') ? "\n" : "\r";
    unsigned number = 0;
    bool is_good = true;

    for (; rest && is_good; number++) {
        is_good = take_line(&p, strsep(&rest, ending));
    }
    g_free(p.parent);
    *is_found |= p.is_found;
    if (p.has_command && !is_safe(fd)) {
        g_hash_table_insert(values, g_strdup(HALITE_UNSAFE_FILE), g_strdup(path));
    }
    /* The line may hold a secret, so it is not shown. */
    return is_good ||
           halite_fail(err, HALITE_INVALID, "line %u of %s is neither [PROFILE] nor NAME = VALUE",
                       number, path);
}
