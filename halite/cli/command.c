/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/command.h"

#include "halite/cli/progress-bar.h"
#include "halite/job/interrupt.h"
#include "halite/text/sizes.h"

enum {
    EXIT_MISUSE = 2,
    MAX_OPTIONS = 32
};

struct common_options common;

static bool wants_help;

static const struct command_option common_options[] = {
    { "json", .help = "print JSON, the stable form for scripts", .flag = &common.json },
    { "connect", "URI", "the libvirt to use (default: LIBVIRT_DEFAULT_URI)", .text = &common.uri,
      .letter = 'c' },
    { "help", .help = "show this help", .flag = &wants_help, .letter = 'h' },
    { 0 },
};

/* What GLib makes of a command line. Texts are taken as file names, so that they stay bytes. */
static struct {
    const struct command_option *option;
    gboolean is_set;
    char **values;
} given[MAX_OPTIONS];
static unsigned given_count;
static char **operands;

int command_misuse(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    g_autofree char *complaint = g_strdup_vprintf(format, args);
    va_end(args);
    progress_note("%s", complaint);
    fprintf(stderr, "Try '%s --help'.\n", g_get_prgname() ?: "halite");
    return EXIT_MISUSE;
}

bool command_print(json_object *result, void (*print)(json_object *result))
{
    g_autoptr(json_object) owned = result;

    if (owned) {
        (common.json ? json_print : print)(owned);
    }
    return owned;
}

static void add_options(GOptionContext *context, const struct command_option *option)
{
    for (; option && option->name; option++, given_count++) {
        g_assert(given_count < MAX_OPTIONS);
        given[given_count].option = option;
        GOptionEntry entries[2] = { {
            .long_name = option->name,
            .short_name = option->letter,
            .arg = option->flag ? G_OPTION_ARG_NONE : G_OPTION_ARG_FILENAME_ARRAY,
            .arg_data = option->flag ? (void *)&given[given_count].is_set
                                     : (void *)&given[given_count].values,
            .description = option->help,
            .arg_description = option->value_name,
        } };

        g_option_context_add_main_entries(context, entries, NULL);
    }
}

static GOptionContext *context_new(const struct command *command)
{
    GOptionContext *context = g_option_context_new(command->operands);
    GOptionEntry rest[2] = { { G_OPTION_REMAINING, .arg = G_OPTION_ARG_FILENAME_ARRAY,
                               .arg_data = (void *)&operands } };
    g_autofree char *examples = g_strconcat("Examples:\n", command->examples, NULL);

    g_option_context_set_help_enabled(context, FALSE);
    g_option_context_set_summary(context, command->description);
    g_option_context_set_description(context, examples);
    add_options(context, command->options);
    add_options(context, common_options);
    g_option_context_add_main_entries(context, rest, NULL);
    return context;
}

static bool take_choice(const struct command_option *option, const char *value,
                        struct halite_error *err)
{
    g_auto(GStrv) choices = g_strsplit(option->choices, ", ", -1);

    for (uint32_t i = 0; choices[i]; i++) {
        if (g_ascii_strcasecmp(value, choices[i]) != 0) {
            continue;
        }
        if (option->number) {
            *option->number = i;
        } else {
            *option->text = g_intern_string(choices[i]);
        }
        return true;
    }
    return halite_fail(err, HALITE_INVALID, "one of %s", option->choices);
}

/* The error says what the option takes. */
static bool take_value(const struct command_option *option, const char *value,
                       struct halite_error *err)
{
    g_autofree char *word = g_strstrip(g_strdup(value));
    guint64 number;

    if (option->choices) {
        return take_choice(option, word, err);
    }
    if (option->size) {
        if (!parse_size(value, option->size)) {
            return halite_fail(err, HALITE_INVALID,
                               "a number of bytes, such as 64k, 1M or 0x1f000");
        }
        return *option->size >= option->least ||
               halite_fail(err, HALITE_INVALID, "a number of bytes, at least %s",
                           format_size(option->least).text);
    }
    if (option->text) {
        *option->text = value;
        return true;
    }
    if (g_strcmp0(option->value_name, "PERCENT") == 0 && g_str_has_suffix(word, "%")) {
        g_strchomp(g_strdelimit(word, "%", ' '));
    }
    if (!g_ascii_string_to_unsigned(word, 10, option->least, option->most, &number, NULL)) {
        return halite_fail(err, HALITE_INVALID, "a whole number from %u to %u", option->least,
                           option->most);
    }
    *option->number = number;
    return true;
}

static bool take_options(struct halite_error *err)
{
    for (unsigned i = 0; i < given_count; i++) {
        const struct command_option *option = given[i].option;
        struct halite_error wanted;

        if (given[i].is_set) {
            *option->flag = true;
        } else if (given[i].values && option->texts) {
            *option->texts = (const char *const *)given[i].values;
            continue;
        }
        for (char **value = given[i].values; value && *value; value++) {
            if (!take_value(option, *value, &wanted)) {
                return halite_fail(err, HALITE_INVALID, "--%s takes %s, not '%s'", option->name,
                                   wanted.message, *value);
            }
        }
    }
    return true;
}

static bool check_operands(const struct command *command, struct halite_error *err)
{
    g_auto(GStrv) names = g_strsplit(command->operands, " ", -1);
    unsigned count = g_strv_length(operands), most = g_strv_length(names);

    if (count < most && !(*names[count] == '[' && g_str_has_suffix(names[count], "]"))) {
        return halite_fail(err, HALITE_INVALID, "%s needs %s", g_get_prgname(), command->operands);
    }
    if (count > most && !strstr(command->operands, "...")) {
        return halite_fail(err, HALITE_INVALID, "unexpected argument '%s'", operands[most]);
    }
    if (g_strv_contains((const char *const *)operands, "")) {
        return halite_fail(err, HALITE_INVALID, "an argument is empty");
    }
    const char *misuse = command->find_misuse ? command->find_misuse(operands) : NULL;

    return !misuse || halite_fail(err, HALITE_INVALID, "%s", misuse);
}

/* The option that a word names, as --NAME, --NAME=VALUE or -L; or NULL. */
static const struct command_option *option_of(const char *word)
{
    for (unsigned i = 0; i < given_count; i++) {
        const struct command_option *option = given[i].option;
        g_autofree char *name = g_strconcat("--", option->name, NULL);

        if (g_str_has_prefix(word, name)
                ? strchr("=", word[strlen(name)]) != NULL
                : option->letter && word[0] == '-' && word[1] == option->letter) {
            return option;
        }
    }
    return NULL;
}

/* GLib would take --force=no for --force, and would not take -cURI as virsh does. */
static bool prepare_words(char **words, struct halite_error *err)
{
    for (; *words && !g_str_equal(*words, "--"); words++) {
        const struct command_option *option = option_of(*words);
        bool is_long = g_str_has_prefix(*words, "--");

        if (!option) {
            continue;
        }
        bool has_value = is_long ? strchr(*words, '=') != NULL : !option->flag && (*words)[2];

        if (option->flag && has_value) {
            return halite_fail(err, HALITE_INVALID, "--%s takes no value", option->name);
        }
        if (has_value && !is_long) {
            g_autofree char *joined = *words;

            *words = g_strconcat("--", option->name, "=", joined + 2, NULL);
        }
        words += !option->flag && !has_value && words[1];
    }
    return true;
}

int command_main(const struct command *command, char **argv)
{
    static char *none[] = { NULL };
    g_autoptr(GOptionContext) context = context_new(command);
    g_auto(GStrv) words = g_strdupv(argv);
    g_autoptr(GError) error = NULL;
    g_autofree char *name = g_strconcat("halite ", *argv, NULL);
    struct halite_error err = { 0 };

    g_set_prgname(name);
    if (!prepare_words(words, &err)) {
        return command_misuse("%s", err.message);
    }
    if (!g_option_context_parse_strv(context, &words, &error)) {
        return command_misuse("%c%s", g_ascii_tolower(*error->message), error->message + 1);
    }
    operands = operands ?: none;
    if (!take_options(&err) || (!wants_help && !check_operands(command, &err))) {
        return command_misuse("%s", err.message);
    }
    if (wants_help) {
        g_autofree char *help = g_option_context_get_help(context, TRUE, NULL);

        fputs(help, stdout);
        return EXIT_SUCCESS;
    }
    bool has_worked = (!command->is_job || interrupt_guard(&err)) && command->run(operands, &err);

    progress_bar_clear();
    if (!has_worked && err.code != HALITE_OK) {
        progress_note("%s", err.message);
    }
    return has_worked ? EXIT_SUCCESS : EXIT_FAILURE;
}
