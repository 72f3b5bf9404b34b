/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/domain-log.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/host/marks.h"
#include "halite/virt/paths.h"

/* The words with which QEMU exits over an image, and with which libvirt begins each run. */
#define LAST_WORDS "halite: (the guest needs .*)|(Cannot restore the Halite image.*)"
#define NEW_RUN ": starting up libvirt version"
#define LEFT_ALIVE ": shutting down, reason=(saved|migrated)"
#define END_OF_RUN "^(\\S+ \\S+): shutting down, reason=(?!failed)(\\w*)"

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

char *domain_log_cause(virConnect *connection, const char *name)
{
    g_autofree char *path = path_of_log(connection, name);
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

bool domain_log_lives_on(virConnect *connection, const char *name, const char *uuid)
{
    g_autofree char *path = path_of_log(connection, name), *text = read_tail(path);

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

struct last_run {
    const char *uuid_option;
    enum ending ending;
    int64_t ended_us;
};

static bool ends_in_managed_save(const char *run)
{
    const char *managed = g_strrstr(run, HALITE_LOG_MANAGED_SAVE);

    return managed && !strstr(managed, HALITE_LOG_OTHER_SAVE);
}

static void consider_run(struct last_run *last, const GRegex *regex, const char *run)
{
    g_autoptr(GMatchInfo) match = NULL;

    if (!g_regex_match(regex, run, 0, &match)) {
        return;
    }
    g_autofree char *date = g_match_info_fetch(match, 1), *reason = g_match_info_fetch(match, 2);
    g_autoptr(GDateTime) time = g_date_time_new_from_iso8601(date, NULL);
    int64_t ended_us =
        time ? g_date_time_to_unix(time) * G_USEC_PER_SEC + g_date_time_get_microsecond(time) : 0;

    last->ended_us = ended_us;
    last->ending =
        g_str_equal(reason, "saved") && !ends_in_managed_save(run) ? ENDING_SAVED : ENDING_OTHER;
}

/* Within a log the order counts, for the clock may have been set back. */
static void consider_log(struct last_run *last, const char *path, bool has_our_name)
{
    struct last_run here = { last->uuid_option, ENDING_UNKNOWN, 0 };
    struct stat status;

    if (stat(path, &status) < 0 || !S_ISREG(status.st_mode) ||
        status.st_mtim.tv_sec < last->ended_us / G_USEC_PER_SEC) {
        return;
    }
    g_autofree char *text = read_tail(path);

    if (!text || (!has_our_name && !strstr(text, last->uuid_option))) {
        return;
    }
    g_autoptr(GRegex) regex = g_regex_new(END_OF_RUN, G_REGEX_RAW | G_REGEX_MULTILINE, 0, NULL);
    g_auto(GStrv) runs = g_strsplit(text, NEW_RUN, -1);

    for (char **run = runs; *run; run++) {
        if (strstr(*run, last->uuid_option) || (run == runs && has_our_name)) {
            consider_run(&here, regex, *run);
        }
    }
    if (here.ending != ENDING_UNKNOWN && here.ended_us >= last->ended_us) {
        *last = here;
    }
}

enum ending domain_log_ending(virConnect *connection, const char *name, const char *uuid,
                              int64_t *ended_us)
{
    g_autofree char *own = path_of_log(connection, name), *directory = g_path_get_dirname(own);
    g_autofree char *option = g_strconcat("-uuid ", uuid, NULL);
    g_autoptr(GDir) logs = g_dir_open(directory, 0, NULL);
    struct last_run last = { option, ENDING_UNKNOWN, 0 };

    /* First, since no log that is older than its last run need be read. */
    consider_log(&last, own, true);
    for (const char *entry; logs && (entry = g_dir_read_name(logs));) {
        g_autofree char *path = g_build_filename(directory, entry, NULL);

        if (!g_str_equal(path, own)) {
            consider_log(&last, path,
                         g_str_has_prefix(path, own) && !g_str_has_suffix(path, ".log"));
        }
    }
    *ended_us = last.ended_us;
    return last.ending;
}
