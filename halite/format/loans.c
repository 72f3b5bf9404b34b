/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/loans.h"

#include "halite/base/util.h"

#define LOAN_FIELDS 9u

struct halite_hidden halite_loan_hidden(const struct halite_loans *loans,
                                        const struct halite_loan *loan)
{
    return (struct halite_hidden){ loan->hidden_count ? loans->hidden + loan->first_hidden : NULL,
                                   loan->hidden_count };
}

void halite_loans_encode(const struct halite_loans *loans, struct halite_encoder *out)
{
    halite_put_varint(out, loans->ancestor_count);
    halite_put_bytes(out, loans->ancestors, loans->ancestor_count * sizeof(*loans->ancestors));
    halite_put_varint(out, loans->count);
    for (uint32_t i = 0; i < loans->count; i++) {
        const struct halite_loan *loan = &loans->items[i];
        struct halite_hidden hidden = halite_loan_hidden(loans, loan);

        halite_put_varint(out, loan->ancestor);
        halite_put_varint(out, loan->record.offset);
        halite_block_info_encode(&loan->record, out);
        halite_put_varint(out, hidden.count);
        for (uint32_t j = 0; j < hidden.count; j++) {
            halite_put_varint(out, hidden.pages[j] - (j ? hidden.pages[j - 1] + 1 : 0));
        }
    }
}

static void get_ancestors(struct halite_decoder *in, struct halite_loans *loans)
{
    size_t count = halite_get_count(in, HALITE_MAX_ANCESTORS);
    const uint8_t *ids = halite_get_bytes(in, count * sizeof(*loans->ancestors));

    if (ids) {
        memcpy(loans->ancestors, ids, count * sizeof(*loans->ancestors));
        loans->ancestor_count = (uint32_t)count;
    }
    in->failed |= !count;
    for (uint32_t i = 0; i < loans->ancestor_count; i++) {
        for (uint32_t j = 0; j < i; j++) {
            in->failed |=
                !memcmp(&loans->ancestors[i], &loans->ancestors[j], HALITE_IMAGE_ID_BYTES);
        }
    }
}

bool halite_loans_decode(struct halite_decoder *in, struct halite_loans *loans,
                         struct halite_error *err)
{
    size_t capacity = 0;

    get_ancestors(in, loans);
    loans->count = (uint32_t)halite_get_count(in, in->left / LOAN_FIELDS);
    in->failed |= !loans->count;
    if (!(loans->items = halite_alloc(loans->count, sizeof(*loans->items), err))) {
        return false;
    }
    for (uint32_t i = 0; i < loans->count && !in->failed; i++) {
        struct halite_loan *loan = &loans->items[i];

        loan->ancestor = (uint32_t)halite_get_varint(in, loans->ancestor_count - 1);
        uint64_t offset = halite_get_varint(in, INT64_MAX);

        loan->record = halite_block_info_decode(in, &offset);
        in->failed |= !loan->record.page_count;
        loan->first_hidden = loans->hidden_count;
        loan->hidden_count = (uint32_t)halite_get_count(in, halite_loan_live_pages(loan) - 1);
        if (!halite_grow(&loans->hidden, &capacity, loans->hidden_count + loan->hidden_count,
                         sizeof(*loans->hidden), err)) {
            return false;
        }
        for (uint64_t j = 0, page = 0; j < loan->hidden_count; j++, page++) {
            page += halite_get_varint(in, HALITE_MAX_PAGES);
            in->failed |= page >= HALITE_MAX_PAGES;
            loans->hidden[loans->hidden_count++] = (uint32_t)page;
        }
    }
    return true;
}

void halite_loans_clear(struct halite_loans *loans)
{
    free(loans->items);
    free(loans->hidden);
    *loans = (struct halite_loans){ 0 };
}
