/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The halite program: picks a command. */
#include <errno.h>
#include <libxml/parser.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "halite/cli/commands.h"
#include "halite/service/service.h"

static const struct command *const image_commands[] = {
    &inspect_command,
    &verify_command,
    &convert_command,
    NULL,
};

static const struct command *const domain_commands[] = {
    &enable_command,  &disable_command, &trace_command, &save_command,    &checkpoint_command,
    &restore_command, &clone_command,   &list_command,  &delete_command,  &prune_command,
    &adopt_command,   &push_command,    &pull_command,  &recover_command, &status_command,
    &doctor_command,  &serve_command,   NULL,
};

static void list_commands(const char *title, const struct command *const *commands)
{
    printf("\n%s:\n", title);
    for (; *commands; commands++) {
        printf("  %-12s%s\n", (*commands)->name, (*commands)->summary);
    }
}

static const struct command *find_command(const struct command *const *commands, const char *name)
{
    while (*commands && strcmp((*commands)->name, name) != 0) {
        commands++;
    }
    return *commands;
}

static int run(int argc, char **argv)
{
    int taken = take_connection(argc, argv);

    if (taken < 0) {
        return EXIT_MISUSE;
    }
    argc -= taken;
    argv += taken;
    if (argc < 2) {
        return report_misuse(NULL, "no command given");
    }
    const char *name = argv[1];

    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        puts("Usage: halite [-c URI] COMMAND [OPTIONS] ...\n\n"
             "Checkpoint QEMU/KVM guests so that they come back fast.");
        list_commands("Images", image_commands);
        list_commands("libvirt domains", domain_commands);
        puts("\n'halite COMMAND --help' gives a command's options, with examples.");
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--version") == 0) {
        puts("halite " HALITE_VERSION);
        return EXIT_SUCCESS;
    }
    const struct command *command = find_command(image_commands, name);

    if (!command && !(command = find_command(domain_commands, name))) {
        return report_misuse(NULL, "unknown command '%s'", name);
    }
    if (command != &serve_command) {
        service_resume();
    }
    return command->old_run ? command->old_run(command, argc - 1, argv + 1)
                            : command_main(command, argv + 1);
}

int main(int argc, char **argv)
{
    setlocale(LC_CTYPE, "");
    progress_observe(&terminal_observer);
    xmlInitParser(); /* Before there are threads. */
    int status = run(argc, argv);

    if (fflush(stdout) != 0 || ferror(stdout)) {
        struct halite_error err;

        halite_error_set_errno(&err, errno, "cannot write to standard output");
        return report_failure(&err);
    }
    return status;
}
