/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Text in and out: reports go to the debug console, commands and replies use COM1. */
#include "guest.h"

enum {
    DEBUG_CONSOLE = 0xe9,
    SERIAL_DATA = 0x3f8,
    SERIAL_FIFO = 0x3fa,
    SERIAL_STATUS = 0x3fd,
    FIFO_OF_14 = 0xc1,
    STATUS_RECEIVED = 0x01,
    STATUS_CAN_SEND = 0x20,
};

static void put(uint16_t port, char c)
{
    while (port == SERIAL_DATA && !(port_read(SERIAL_STATUS) & STATUS_CAN_SEND)) {
        __builtin_ia32_pause();
    }
    port_write(port, c);
}

static void put_number(uint16_t port, uint64_t value)
{
    uint64_t unit = 1;

    while (value / unit >= 10) {
        unit *= 10;
    }
    for (; unit; unit /= 10) {
        put(port, '0' + value / unit % 10);
    }
}

static void print(uint16_t port, const char *format, const uint64_t *values)
{
    for (; *format; format++) {
        if (*format == '%') {
            put_number(port, *values++);
        } else {
            put(port, *format);
        }
    }
}

void console_print(const char *format, const uint64_t *values)
{
    static bool busy;

    while (__atomic_test_and_set(&busy, __ATOMIC_ACQUIRE)) {
        __builtin_ia32_pause();
    }
    print(DEBUG_CONSOLE, format, values);
    __atomic_clear(&busy, __ATOMIC_RELEASE);
}

void console_die(const char *format, const uint64_t *values)
{
    console_print(format, values);
    for (;;) {
        cpu_nap();
    }
}

void serial_init(void)
{
    port_write(SERIAL_FIFO, FIFO_OF_14);
}

void serial_print(const char *format, const uint64_t *values)
{
    print(SERIAL_DATA, format, values);
}

/* Returns a line once all of it has arrived, and NULL until then. */
const char *serial_poll_line(void)
{
    static char line[80];
    static size_t length;

    while (port_read(SERIAL_STATUS) & STATUS_RECEIVED) {
        char c = port_read(SERIAL_DATA);

        if (c == '\n') {
            line[length] = '\0';
            length = 0;
            return line;
        }
        if (length < sizeof(line) - 1) {
            line[length++] = c;
        }
    }
    return NULL;
}

/* Moves past `prefix` if the text starts with it. */
bool text_skip(const char **text, const char *prefix)
{
    const char *at = *text;

    while (*prefix) {
        if (*at++ != *prefix++) {
            return false;
        }
    }
    *text = at;
    return true;
}

/* Reads a decimal number and the space after it. */
uint64_t text_number(const char **text)
{
    uint64_t value = 0;

    for (; **text >= '0' && **text <= '9'; (*text)++) {
        value = value * 10 + (**text - '0');
    }
    text_skip(text, " ");
    return value;
}
