/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/record.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "halite/base/util.h"

enum {
    PREAMBLE_AT_VERSION = 8,
    PREAMBLE_AT_REQUIRED = 12,
    PREAMBLE_AT_OPTIONAL = 16,
    PREAMBLE_AT_ID = 24,
    PREAMBLE_AT_CHECKSUM = 40,

    TAG_BYTES = 4,
    HEADER_AT_LENGTH = 4,
    HEADER_AT_CHECKSUM = 8,
    HEADER_AT_SEAL = 16,
};

static const struct {
    char tag[TAG_BYTES + 1];
    const char *name;
    uint32_t max_length;
} types[] = {
    [HALITE_RECORD_HEAD] = { "HEAD", "head", 2 * HALITE_MAX_STATE_BYTES + 4 * MIB },
    [HALITE_RECORD_BLOCK] = { "BLCK", "block", 4 * MIB + 256 * KIB },
    [HALITE_RECORD_TRACE] = { "TRCE", "trace", 512 * MIB },
    [HALITE_RECORD_MAP] = { "PMAP", "page map", MIB },
    [HALITE_RECORD_DIRECTORY] = { "DIRY", "directory", GIB },
    [HALITE_RECORD_TRAILER] = { "TAIL", "trailer", 8 },
    [HALITE_RECORD_KEPT] = { "KEPT", "list of kept blocks", GIB },
};

void halite_id_format(const uint8_t id[static HALITE_IMAGE_ID_BYTES],
                      char text[static HALITE_ID_TEXT_BYTES])
{
    for (size_t i = 0; i < HALITE_IMAGE_ID_BYTES; i++) {
        snprintf(text + 2 * i, 3, "%02x", id[i]);
    }
}

void halite_preamble_encode(const struct halite_preamble *preamble,
                            uint8_t raw[static HALITE_PREAMBLE_BYTES])
{
    memset(raw, 0, HALITE_PREAMBLE_BYTES);
    store_le64(raw, load_le64((const uint8_t *)HALITE_MAGIC));
    store_le32(raw + PREAMBLE_AT_VERSION, preamble->version);
    store_le32(raw + PREAMBLE_AT_REQUIRED,
               preamble->required_features |
                   (preamble->is_index_only ? HALITE_FEATURE_INDEX_ONLY : 0));
    store_le32(raw + PREAMBLE_AT_OPTIONAL, preamble->optional_features);
    memcpy(raw + PREAMBLE_AT_ID, preamble->id, HALITE_IMAGE_ID_BYTES);
    store_le64(raw + PREAMBLE_AT_CHECKSUM, XXH3_64bits(raw, PREAMBLE_AT_CHECKSUM));
}

bool halite_preamble_decode(const uint8_t *raw, size_t length, struct halite_preamble *preamble,
                            struct halite_error *err)
{
    if (!length || memcmp(raw, HALITE_MAGIC, MIN(length, HALITE_MAGIC_BYTES)) != 0) {
        return halite_fail(err, HALITE_FOREIGN,
                           "not a Halite image; 'halite convert' makes one from a stock save");
    }
    if (length < HALITE_PREAMBLE_BYTES) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the image is cut short in its preamble; " HALITE_DAMAGE_REMEDY);
    }
    if (load_le64(raw + PREAMBLE_AT_CHECKSUM) != XXH3_64bits(raw, PREAMBLE_AT_CHECKSUM)) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the preamble fails its checksum; " HALITE_DAMAGE_REMEDY);
    }
    uint32_t required = load_le32(raw + PREAMBLE_AT_REQUIRED);

    preamble->version = load_le32(raw + PREAMBLE_AT_VERSION);
    if (preamble->version != HALITE_FORMAT_VERSION ||
        (required & ~(HALITE_FEATURE_ANCESTORS | HALITE_FEATURE_INDEX_ONLY) &&
         required != HALITE_FEATURE_PARTIAL_IMAGE)) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "the image has format version %u with required features 0x%x, and this "
                           "release reads version %u with 0x1, 0x2, 0x4 or 0x5; upgrade Halite",
                           preamble->version, required, HALITE_FORMAT_VERSION);
    }
    preamble->required_features = required & ~HALITE_FEATURE_INDEX_ONLY;
    preamble->is_index_only = required & HALITE_FEATURE_INDEX_ONLY;
    preamble->optional_features = load_le32(raw + PREAMBLE_AT_OPTIONAL);
    memcpy(preamble->id, raw + PREAMBLE_AT_ID, HALITE_IMAGE_ID_BYTES);
    return true;
}

bool halite_preamble_require_image(const struct halite_preamble *preamble, struct halite_error *err)
{
    return preamble->required_features != HALITE_FEATURE_PARTIAL_IMAGE ||
           halite_fail(err, HALITE_INVALID,
                       "this is what remains of a deleted checkpoint: only memory that others "
                       "share; use one of those");
}

size_t halite_record_begin(struct halite_encoder *out)
{
    static const uint8_t blank[HALITE_RECORD_HEADER_BYTES];
    size_t position = out->length;

    halite_put_bytes(out, blank, sizeof(blank));
    return position;
}

void halite_record_end(struct halite_encoder *out, size_t position, enum halite_record_type type)
{
    size_t length = out->length - position - HALITE_RECORD_HEADER_BYTES;

    if (out->failed || length > types[type].max_length) {
        out->failed = true;
        return;
    }
    uint8_t *header = out->bytes + position;

    memcpy(header, types[type].tag, TAG_BYTES);
    store_le32(header + HEADER_AT_LENGTH, (uint32_t)length);
    store_le64(header + HEADER_AT_CHECKSUM,
               XXH3_64bits(header + HALITE_RECORD_HEADER_BYTES, length));
}

static uint64_t compute_seal(const uint8_t *header, const struct halite_preamble *preamble,
                             uint64_t offset)
{
    uint8_t sealed[HEADER_AT_SEAL + HALITE_IMAGE_ID_BYTES + sizeof(offset)];

    memcpy(sealed, header, HEADER_AT_SEAL);
    memcpy(sealed + HEADER_AT_SEAL, preamble->id, HALITE_IMAGE_ID_BYTES);
    store_le64(sealed + HEADER_AT_SEAL + HALITE_IMAGE_ID_BYTES, offset);
    return XXH3_64bits(sealed, sizeof(sealed));
}

size_t halite_record_seal(uint8_t *header, const struct halite_preamble *preamble, uint64_t offset)
{
    store_le64(header + HEADER_AT_SEAL, compute_seal(header, preamble, offset));
    return HALITE_RECORD_HEADER_BYTES + (size_t)load_le32(header + HEADER_AT_LENGTH);
}

bool halite_record_decode(const uint8_t header[static HALITE_RECORD_HEADER_BYTES],
                          const struct halite_preamble *preamble, uint64_t offset,
                          struct halite_record *record, struct halite_error *err)
{
    size_t type = 0;

    if (load_le64(header + HEADER_AT_SEAL) != compute_seal(header, preamble, offset)) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the record header at offset %" PRIu64 " fails its checksum: it is "
                           "damaged, out of place or from another image; " HALITE_DAMAGE_REMEDY,
                           offset);
    }
    while (type < ARRAY_COUNT(types) && memcmp(header, types[type].tag, TAG_BYTES) != 0) {
        type++;
    }
    *record = (struct halite_record){
        .type = (enum halite_record_type)type,
        .offset = offset,
        .length = load_le32(header + HEADER_AT_LENGTH),
        .checksum = load_le64(header + HEADER_AT_CHECKSUM),
    };
    if (type == ARRAY_COUNT(types)) {
        return halite_fail_malformed(err, "sequence of records");
    }
    if (record->length > types[type].max_length) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "the %s record has %u bytes, beyond the limit of %u", types[type].name,
                           record->length, types[type].max_length);
    }
    return true;
}

bool halite_record_check(const struct halite_record *record, const uint8_t *payload,
                         struct halite_error *err)
{
    if (XXH3_64bits(payload, record->length) != record->checksum) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the %s record at offset %" PRIu64
                           " is damaged: it fails its checksum; " HALITE_DAMAGE_REMEDY,
                           types[record->type].name, record->offset);
    }
    return true;
}

bool halite_record_open(const uint8_t *raw, size_t bytes, enum halite_record_type type,
                        const struct halite_preamble *preamble, uint64_t offset,
                        struct halite_decoder *payload, struct halite_error *err)
{
    struct halite_record record;

    if (bytes < HALITE_RECORD_HEADER_BYTES) {
        return halite_fail_malformed(err, "directory");
    }
    if (!halite_record_decode(raw, preamble, offset, &record, err)) {
        return false;
    }
    if (record.type != type || record.length != bytes - HALITE_RECORD_HEADER_BYTES) {
        return halite_fail_malformed(err, "sequence of records");
    }
    *payload =
        (struct halite_decoder){ .at = raw + HALITE_RECORD_HEADER_BYTES, .left = record.length };
    return halite_record_check(&record, payload->at, err);
}

uint32_t halite_record_max_bytes(enum halite_record_type type)
{
    return HALITE_RECORD_HEADER_BYTES + types[type].max_length;
}

uint32_t halite_get_record_bytes(struct halite_decoder *in, enum halite_record_type type,
                                 uint64_t *offset)
{
    uint32_t bytes = (uint32_t)halite_get_varint(in, halite_record_max_bytes(type));

    in->failed |= bytes <= HALITE_RECORD_HEADER_BYTES;
    *offset += bytes;
    return bytes;
}
