/* Registrations, and rule 8: the one limit that they share with the queues. */
#include "card.h"

#include <inttypes.h>

struct mr {
    struct ibv_mr verbs, *real;
    uint64_t iova;
    unsigned rights;
    size_t pinned;
    LIST_ENTRY(mr) same_bucket;
};

static LIST_HEAD(bucket, mr) by_key[1021];
static uint64_t pinned;

static struct bucket *bucket_of(uint32_t key) { return &by_key[key % COUNT_OF(by_key)]; }

bool pin(size_t bytes)
{
    if (bytes > settings.pin_limit - pinned)
        return false;
    pinned += bytes;
    summary.most_pinned = MAX(summary.most_pinned, pinned);
    return true;
}

void unpin(size_t bytes) { pinned -= bytes; }

size_t pinned_by_queue(size_t entries, size_t entry_bytes)
{
    if (!settings.card->pins_queues || !entries)
        return 0;
    size_t bytes = settings.page;
    while (bytes < entries * entry_bytes)
        bytes *= 2;
    return bytes;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, unsigned rights)
{
    LOCKED;
    size_t pages = roundup((uintptr_t) start % settings.page + length, settings.page);
    if (!length)
        return refuse(EINVAL);
    if (!pin(pages))
        return refuse(ENOMEM);
    struct ibv_mr *real = REAL(ibv_reg_mr_iova2)(((struct pd *) pd)->real, start, length, iova, rights);
    if (!real) {
        unpin(pages);
        return NULL;
    }
    struct mr *mr = allocate(1, sizeof *mr);
    *mr = (struct mr) { *real, real, .iova = iova, .rights = rights, .pinned = pages };
    mr->verbs.context = pd->context;
    mr->verbs.pd = pd;
    LIST_INSERT_HEAD(bucket_of(real->lkey), mr, same_bucket);
    summary.registrations++;
    summary.relaxed_registrations += !!(rights & IBV_ACCESS_RELAXED_ORDERING);
    return &mr->verbs;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, int rights)
{
    return ibv_reg_mr_iova2(pd, start, length, iova, rights);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int rights)
{
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t) start, rights);
}

int ibv_dereg_mr(struct ibv_mr *verbs)
{
    LOCKED;
    struct mr *mr = (struct mr *) verbs;
    check_not_lent(verbs->lkey);
    int error = REAL(ibv_dereg_mr)(mr->real);
    if (error)
        return error;
    unpin(mr->pinned);
    LIST_REMOVE(mr, same_bucket);
    free(mr);
    return 0;
}

void *registered_bytes(const struct ibv_pd *pd, const struct ibv_sge *entry, unsigned rights)
{
    struct mr *mr = LIST_FIRST(bucket_of(entry->lkey));
    while (mr && mr->verbs.lkey != entry->lkey)
        mr = LIST_NEXT(mr, same_bucket);
    if (!mr || mr->verbs.pd != pd)
        broke(REQUESTS, "the key %#x is not of a registration in this domain", entry->lkey);
    uint64_t offset = entry->addr - mr->iova;
    if (offset > mr->verbs.length || entry->length > mr->verbs.length - offset)
        broke(REQUESTS, "%u bytes at %#" PRIx64 " are outside their key, which has %zu at %#" PRIx64,
              entry->length, entry->addr, mr->verbs.length, mr->iova);
    if (rights & ~mr->rights)
        broke(REQUESTS, "the key %#x does not let the card write", entry->lkey);
    return (char *) mr->verbs.addr + offset;
}
