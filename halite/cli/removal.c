/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* OLD: goes into delete.c. */
#include "halite/cli/removal.h"

#include "halite/cli/print.h"
#include "halite/ops/transfer/delete.h"
#include "halite/text/sizes.h"

static void print(const struct domain_request *request, const struct remote_delete_result *result)
{
    if (result && request->json) {
        g_autoptr(json_object) root = json_object_new_object();

        json_add_text(root, "url", result->url);
        json_add_flag(root, "dry_run", request->dry_run);
        json_add_texts(root, "deleted", result->deleted);
        if (!request->dry_run) {
            json_add_number(root, "freed_bytes", result->freed_bytes);
        }
        json_print(root);
    } else if (result) {
        for (guint i = 0; i < result->deleted->len; i++) {
            say("%s %s/%s.", request->dry_run ? "Would delete" : "Deleted", result->url,
                (const char *)result->deleted->pdata[i]);
        }
        if (!result->deleted->len) {
            say("No checkpoint is to be deleted.");
        }
        if (result->freed_bytes) {
            say("Freed %s.", format_size(result->freed_bytes).text);
        }
    }
}

bool removal_delete(const struct domain_request *request, struct halite_error *err)
{
    AUTO(remote_delete_result) *result = NULL;
    bool is_done =
        remote_delete(&(struct remote_delete_request){ request->key_file, request->dry_run },
                      request->operands, &result, err);

    print(request, result);
    return is_done;
}

bool removal_prune(const struct domain_request *request, struct halite_error *err)
{
    AUTO(remote_delete_result) *result = NULL;
    bool is_done =
        remote_prune(&(struct remote_delete_request){ request->key_file, request->dry_run },
                     request->operands[0], request->keep, &result, err);

    print(request, result);
    return is_done;
}
