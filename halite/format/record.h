/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The framing of an image: a preamble, then records. Each record's checksum binds it to its image
 * and to its place there. docs/internals/format.md is the specification.
 */
#ifndef HALITE_RECORD_H
#define HALITE_RECORD_H

#include "halite/base/bytes.h"
#include "halite/guest/machine.h"

#define HALITE_MAGIC "\x89HALITE\n"
#define HALITE_MAGIC_BYTES 8
#define HALITE_IMAGE_ID_BYTES 16
#define HALITE_ID_TEXT_BYTES (2 * HALITE_IMAGE_ID_BYTES + 1)
#define HALITE_FORMAT_VERSION 1u
#define HALITE_PREAMBLE_BYTES 48u
#define HALITE_RECORD_HEADER_BYTES 24u
#define HALITE_TRAILER_BYTES (HALITE_RECORD_HEADER_BYTES + 8u)

#define HALITE_DAMAGE_REMEDY "use an undamaged copy of the image"

enum halite_record_type {
    HALITE_RECORD_HEAD,
    HALITE_RECORD_BLOCK,
    HALITE_RECORD_TRACE,
    HALITE_RECORD_MAP,
    HALITE_RECORD_DIRECTORY,
    HALITE_RECORD_TRAILER,
    HALITE_RECORD_KEPT,
};

/* Required features. A file has one of the first two at most, and a partial image is never
 * index-only. */
enum {
    HALITE_FEATURE_ANCESTORS = 1 << 0, /* The image borrows blocks from others. */
    HALITE_FEATURE_PARTIAL_IMAGE =
        1 << 1, /* It is only the blocks that others borrow from an image. */
    HALITE_FEATURE_INDEX_ONLY = 1 << 2, /* It has everything but its blocks. */
};

/* Optional features. */
enum {
    HALITE_OPTIONAL_TEMPLATE_KEY = 1 << 0, /* One follows the block references. */
};

struct halite_id {
    uint8_t bytes[HALITE_IMAGE_ID_BYTES];
};

/* In lower-case hexadecimal. */
void halite_id_format(const uint8_t id[static HALITE_IMAGE_ID_BYTES],
                      char text[static HALITE_ID_TEXT_BYTES]);

struct halite_preamble {
    uint32_t version;
    uint32_t required_features; /* Without the next. */
    bool is_index_only;
    uint32_t optional_features;
    uint8_t id[HALITE_IMAGE_ID_BYTES];
};

struct halite_record {
    enum halite_record_type type;
    uint64_t offset; /* Of its header. */
    uint32_t length; /* Of its payload; within the limit for its type. */
    uint64_t checksum;
};

void halite_preamble_encode(const struct halite_preamble *preamble,
                            uint8_t raw[static HALITE_PREAMBLE_BYTES]);
/* `length` may be short, so that a tiny foreign file is not called a cut image. */
bool halite_preamble_decode(const uint8_t *raw, size_t length, struct halite_preamble *preamble,
                            struct halite_error *err);
/* Fails for a partial image. */
bool halite_preamble_require_image(const struct halite_preamble *preamble,
                                   struct halite_error *err);

/*
 * A record is written in three steps: begin, which returns its position in `out`; end, once the
 * payload is there; and seal, once its offset in the image is known. Seal returns its whole size.
 */
size_t halite_record_begin(struct halite_encoder *out);
void halite_record_end(struct halite_encoder *out, size_t position, enum halite_record_type type);
size_t halite_record_seal(uint8_t *header, const struct halite_preamble *preamble, uint64_t offset);

bool halite_record_decode(const uint8_t header[static HALITE_RECORD_HEADER_BYTES],
                          const struct halite_preamble *preamble, uint64_t offset,
                          struct halite_record *record, struct halite_error *err);
bool halite_record_check(const struct halite_record *record, const uint8_t *payload,
                         struct halite_error *err);

/* Decodes and checks a whole record, which must be of that type and size. */
bool halite_record_open(const uint8_t *raw, size_t bytes, enum halite_record_type type,
                        const struct halite_preamble *preamble, uint64_t offset,
                        struct halite_decoder *payload, struct halite_error *err);

/* The most that a whole record of that type may take. */
uint32_t halite_record_max_bytes(enum halite_record_type type);

/* Decodes the size of a record that starts at *offset, and moves that past it. */
uint32_t halite_get_record_bytes(struct halite_decoder *in, enum halite_record_type type,
                                 uint64_t *offset);

#define halite_fail_index_only(err)                                                                \
    halite_fail(err, HALITE_INVALID,                                                               \
                "its memory has stayed in the bucket that it was restored from; name its URL, or " \
                "bring it here with 'halite pull'")

/* Fails with "the WHAT is malformed". */
#define halite_fail_malformed(err, what)                                                           \
    halite_fail(err, HALITE_CORRUPT, "the image's " what " is malformed; " HALITE_DAMAGE_REMEDY)

#endif
