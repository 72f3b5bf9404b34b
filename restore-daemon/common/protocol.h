/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What QEMU and a worker of halited say to each other, over a SOCK_SEQPACKET Unix socket. Both are
 * on one host, so fields are in its byte order. docs/internals/daemon.md describes the exchange.
 *
 * Neither side adapts to another release. halited refuses a QEMU of another protocol version, and a
 * QEMU that is refused does as it would without halited.
 */
#ifndef HALITE_PROTOCOL_H
#define HALITE_PROTOCOL_H

#include <stdatomic.h>

#include "halite/base/fds.h"
#include "halite/format/record.h"
#include "halite/guest/trace.h"
#include "halite/host/daemon.h"
#include "restore-daemon/common/stats.h"

#define HALITE_PROTOCOL_VERSION 1u
#define HALITE_MESSAGE_TOUCHES 4096u

enum halite_message_type {
    HALITE_MESSAGE_HELLO = 1,      /* To the worker; with the image's fd, if it is to restore. */
    HALITE_MESSAGE_WELCOME,        /* With its pidfd, then the fds that the flags announce. */
    HALITE_MESSAGE_START,          /* To the worker, with the userfaultfd, then any ancestors. */
    HALITE_MESSAGE_STATUS,         /* Also its heartbeat. */
    HALITE_MESSAGE_STOP_RECORDING, /* To the worker. */
    HALITE_MESSAGE_HURRY,          /* To the worker. */
    HALITE_MESSAGE_FAILURE,        /* The last from halited. */

    HALITE_MESSAGE_JOIN,     /* In place of HELLO; with the fds of an image and its ancestors. */
    HALITE_MESSAGE_JOINED,   /* With a connection to their template, which carries the rest. */
    HALITE_MESSAGE_TEMPLATE, /* With its memfd. */
    HALITE_MESSAGE_WANT,     /* To the template, as HURRY may be. */
    HALITE_MESSAGE_FILLED,   /* A page that was wanted has come. */

    HALITE_MESSAGE_HOLD_UFFD, /* In place of HELLO; with a userfaultfd. It is not answered. */

    HALITE_MESSAGE_PIPE, /* In place of HELLO; with the pipe through which libvirt sends a file. */
    HALITE_MESSAGE_FILE, /* With that file. */

    HALITE_MESSAGE_KEY,   /* In place of HELLO: a template's key. */
    HALITE_MESSAGE_FILES, /* With the template's image, then its ancestors. */
};

enum {
    HALITE_WELCOME_LEASE = 1 << 0,  /* A description of the image, with a read lease on it. */
    HALITE_WELCOME_DEVICE = 1 << 1, /* An open /dev/userfaultfd. */
    HALITE_WELCOME_GUARD = 1 << 2,  /* The socket of a guard (guard.h). */

    HALITE_START_FILL = 1 << 0,
    HALITE_START_READAHEAD = 1 << 1,
    HALITE_START_THROTTLE = 1 << 2,
    HALITE_START_RECORD = 1 << 3,
    HALITE_START_IO_URING = 1 << 4,
    HALITE_START_HEAD_START = 1 << 5,
    HALITE_START_HAND_OVER = 1 << 6, /* The client would rather fill untraced memory itself. */
    HALITE_JOIN_INDEX_ONLY = 1 << 7, /* Fetchers bring the blocks (source-fetchers.h). */

    HALITE_STATUS_RECORDING = 1 << 0, /* More recorded touches may follow. */
    HALITE_STATUS_DONE = 1 << 1,      /* All is in place, and it has closed the userfaultfd. */
    HALITE_STATUS_WAITING = 1 << 2,   /* A fault has waited for storage for a second or more. */
    /* If asked for: as DONE, but only the traced blocks are in. With the file of share.h. */
    HALITE_STATUS_LEFT = 1 << 3,
};

/* On the wire, a message ends with the last element in use of its last field. */
struct halite_message {
    uint32_t type;
    uint32_t flags;
    union {
        struct {
            uint32_t version;
        } hello;
        struct {
            uint32_t version;
            uint32_t pid;
            uint32_t lease_errno; /* Why there is no lease. */
        } welcome;
        struct {
            uint64_t base;
            uint8_t image_id[HALITE_IMAGE_ID_BYTES];
            uint64_t block_count;
            uint64_t addresses[HALITE_MAX_RAM_BLOCKS];
        } start;
        struct {
            struct halite_engine_stats stats;
            uint64_t touch_count;
            struct halite_touch touches[HALITE_MESSAGE_TOUCHES]; /* With thread ids for vCPUs. */
        } status;
        struct {
            char text[sizeof(((struct halite_error *)0)->message)];
        } failure;
        struct {
            uint32_t version;
            uint32_t page_count;
            uint8_t image_id[HALITE_IMAGE_ID_BYTES];
            uint64_t bases[HALITE_MAX_FDS]; /* Where the image starts in each file. */
        } join;                             /* Its flags are START's, as far as they set a pace. */
        struct {
            uint32_t page;
        } want;
        struct {
            uint32_t version;
            uint32_t range_count;
            struct {
                uint64_t address, bytes;
            } ranges[HALITE_MAX_RAM_BLOCKS];
        } hold;
        struct {
            uint32_t version;
            struct halite_id key;
        } key;
        struct {
            uint32_t count;
        } files;
    };
};

/* How long a restore from a bucket, or its template, waits for its first fetcher. */
#define HALITE_FIRST_FETCHER_MS 20000u

/* What a template's process reports to its clones, in the template itself. */
struct halite_template_progress {
    _Atomic uint64_t pulse; /* Its heartbeat, until it is whole. */
    _Atomic uint64_t read_bytes, reads, installed_blocks, installed_pages;
    /* These publish the bits of the traced pages, and of all. */
    atomic_bool has_hot, is_whole;
};

/* As for packets. */
bool halite_message_send(int socket, const struct halite_message *message,
                         const struct halite_fds *fds, int timeout_ms, struct halite_error *err);
bool halite_message_receive(int socket, struct halite_message *message, struct halite_fds *fds,
                            int timeout_ms, struct halite_error *err);

#endif
