/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/common/protocol.h"

#include <string.h>

#include "halite/base/util.h"

#define END_OF(field)                                                                              \
    (offsetof(struct halite_message, field) + sizeof(((struct halite_message *)0)->field))

/* What the message takes on the wire, or 0 if it is not one. */
static size_t message_length(const struct halite_message *message)
{
    switch (message->type) {
    case HALITE_MESSAGE_HELLO:
    case HALITE_MESSAGE_PIPE:
        return END_OF(hello);
    case HALITE_MESSAGE_WELCOME:
    case HALITE_MESSAGE_TEMPLATE:
        return END_OF(welcome);
    case HALITE_MESSAGE_START:
        return message->start.block_count > HALITE_MAX_RAM_BLOCKS
                   ? 0
                   : END_OF(start.block_count) + message->start.block_count * sizeof(uint64_t);
    case HALITE_MESSAGE_STATUS:
        return message->status.touch_count > HALITE_MESSAGE_TOUCHES
                   ? 0
                   : END_OF(status.touch_count) +
                         message->status.touch_count * sizeof(struct halite_touch);
    case HALITE_MESSAGE_STOP_RECORDING:
    case HALITE_MESSAGE_HURRY:
    case HALITE_MESSAGE_JOINED:
    case HALITE_MESSAGE_FILLED:
    case HALITE_MESSAGE_FILE:
        return END_OF(flags);
    case HALITE_MESSAGE_FAILURE:
        return END_OF(failure);
    case HALITE_MESSAGE_JOIN:
        return END_OF(join);
    case HALITE_MESSAGE_WANT:
        return END_OF(want);
    case HALITE_MESSAGE_KEY:
        return END_OF(key);
    case HALITE_MESSAGE_FILES:
        return END_OF(files);
    case HALITE_MESSAGE_HOLD_UFFD:
        return message->hold.range_count > HALITE_MAX_RAM_BLOCKS
                   ? 0
                   : END_OF(hold.range_count) +
                         message->hold.range_count * sizeof(*message->hold.ranges);
    default:
        return 0;
    }
}

/* Checks a message of which `length` bytes arrived, and ends its text. */
static bool check_message(struct halite_message *message, size_t length, struct halite_error *err)
{
    /* So that the counts of a short message are not left over from another. */
    if (length < END_OF(status.touch_count)) {
        memset((char *)message + length, 0, END_OF(status.touch_count) - length);
    }
    if (!length || length != message_length(message)) {
        return halite_fail(err, HALITE_CORRUPT, "a message is malformed");
    }
    if (message->type == HALITE_MESSAGE_FAILURE) {
        message->failure.text[sizeof(message->failure.text) - 1] = 0;
    }
    return true;
}

bool halite_message_send(int socket, const struct halite_message *message,
                         const struct halite_fds *fds, int timeout_ms, struct halite_error *err)
{
    return halite_packet_send(socket, message, message_length(message), fds, timeout_ms, err);
}

bool halite_message_receive(int socket, struct halite_message *message, struct halite_fds *fds,
                            int timeout_ms, struct halite_error *err)
{
    size_t length = sizeof(*message);

    return halite_packet_receive(socket, message, &length, fds, timeout_ms, err) &&
           check_message(message, length, err);
}
