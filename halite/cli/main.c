/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The halite program: picks a command. */
#include <errno.h>
#include <libxml/parser.h>
#include <locale.h>

#include "halite/cli/command.h"
#include "halite/service/service.h"

/* Each is the NAME_command of a file in this folder. This is the order of --help. */
/* clang-format off */
#define COMMANDS(X) \
    X(enable) X(disable) X(trace) X(save) X(checkpoint) X(restore) X(clone) X(park) X(wake) \
    X(list) X(delete) X(prune) X(rename) X(adopt) X(push) X(pull) X(schedule) X(recover) \
    X(status) X(doctor) X(inspect) X(verify) X(convert) X(export_disk) X(serve)
/* clang-format on */

#define DECLARE(name) extern const struct command name##_command;
#define ENTRY(name) { #name, &name##_command },

COMMANDS(DECLARE)
static const struct {
    const char *name;
    const struct command *command;
} commands[] = { COMMANDS(ENTRY) };

/* As it is typed. */
static const char *name_of(size_t index)
{
    g_autofree char *name = g_strdelimit(g_strdup(commands[index].name), "_", '-');

    return g_intern_string(name);
}

static void print_help(void)
{
    puts("Usage: halite [-c URI] COMMAND [OPTIONS] ...\n\n"
         "Checkpoint QEMU/KVM guests so that they come back fast.\n\nCommands:");
    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++) {
        printf("  %-13s%s\n", name_of(i), commands[i].command->summary);
    }
    puts("\n'halite COMMAND --help' gives a command's options, with examples.");
}

static int run(char **words)
{
    /* As with virsh, the connection may come before the command. */
    for (; *words && (g_str_has_prefix(*words, "-c") || g_str_has_prefix(*words, "--connect"));
         words++) {
        const char *joined = *words + ((*words)[1] == 'c' ? strlen("-c") : strlen("--connect"));

        if (!*joined && !words[1]) {
            return command_misuse("%s needs a value", *words);
        }
        common.uri = *joined ? joined + (*joined == '=') : *++words;
    }
    if (!*words) {
        return command_misuse("no command given");
    }
    if (g_strv_contains((const char *[]){ "--help", "-h", "help", NULL }, *words)) {
        print_help();
        return EXIT_SUCCESS;
    }
    if (g_str_equal(*words, "--version")) {
        puts("halite " HALITE_VERSION);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++) {
        if (g_str_equal(name_of(i), *words)) {
            if (commands[i].command != &serve_command) {
                service_resume();
            }
            return command_main(commands[i].command, words);
        }
    }
    return command_misuse("unknown command '%s'", *words);
}

int main(int argc, char **argv)
{
    setlocale(LC_CTYPE, "");
    progress_observe(&terminal_observer);
    xmlInitParser(); /* Before there are threads. */
    int status = run(argv + (argc > 0));

    if (fflush(stdout) != 0 || ferror(stdout)) {
        progress_note("cannot write to standard output: %s", g_strerror(errno));
        return EXIT_FAILURE;
    }
    return status;
}
