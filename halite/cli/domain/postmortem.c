/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/domain/postmortem.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "halite/cli/domain/places.h"

/* The words with which QEMU exits over an image, and with which libvirt begins each run. */
#define LAST_WORDS "halite: (the guest needs .*)|(Cannot restore the Halite image.*)"
#define NEW_RUN ": starting up libvirt version"
#define LEFT_ALIVE ": shutting down, reason=(saved|migrated)"

enum {
    TAIL_BYTES = 64 * 1024
};

static char *read_tail(const char *path)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    off_t size = fd < 0 ? -1 : lseek(fd, 0, SEEK_END);
    g_autofree char *text = g_malloc0(TAIL_BYTES + 1);

    return size >= 0 && pread(fd, text, TAIL_BYTES, MAX(size - TAIL_BYTES, 0)) >= 0
               ? g_steal_pointer(&text)
               : NULL;
}

char *postmortem_cause(virConnect *connection, const char *name)
{
    g_autofree char *path = place_of_log(connection, name);
    g_autoptr(GRegex) regex = g_regex_new("(?|" LAST_WORDS ")", G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;
    bool has_log = virt_is_local(connection) && !strchr(name, '/');
    g_autofree char *text = has_log ? read_tail(path) : NULL;

    if (has_log && !text) {
        return NULL;
    }
    bool found = text && g_regex_match(regex, g_strrstr(text, NEW_RUN) ?: text, 0, &match);

    errno = 0;
    return found ? g_match_info_fetch(match, 1) : NULL;
}

bool postmortem_lives_on(virConnect *connection, const char *name, const char *uuid)
{
    g_autofree char *path = place_of_log(connection, name), *text = read_tail(path);

    if (!text) {
        return errno != ENOENT;
    }
    g_auto(GStrv) runs = g_strsplit(text, NEW_RUN, -1);

    /* Other domains have had the name. The first run may have lost its command line. */
    for (char **run = runs; *run; run++) {
        if ((run == runs || strstr(*run, uuid)) &&
            g_regex_match_simple(LEFT_ALIVE, *run, G_REGEX_RAW, 0)) {
            return true;
        }
    }
    return false;
}
