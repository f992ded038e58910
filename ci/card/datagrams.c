/* Address handles, and rule 13: what becomes of a datagram. */
#include "card.h"

#include <inttypes.h>

/* Beyond Soft-RoCE's queue pairs, and short of the number that means multicast. */
enum { NOBODY = 0xfffffe };

struct ah {
    struct ibv_ah verbs, *real;
    struct ibv_ah_attr path;
    LIST_ENTRY(ah) same_bucket;
};

/* By address, so that a handle which has been destroyed is found out without being read. */
static LIST_HEAD(bucket, ah) handles[1021];
static uint64_t alive;

static struct bucket *bucket_of(const struct ibv_ah *verbs)
{
    return &handles[(uintptr_t) verbs % COUNT_OF(handles)];
}

static struct ah *living(const struct ibv_ah *verbs)
{
    struct ah *ah = LIST_FIRST(bucket_of(verbs));
    while (ah && &ah->verbs != verbs)
        ah = LIST_NEXT(ah, same_bucket);
    if (!ah)
        broke(REQUESTS, "the address handle %p was never made, or has been destroyed", (void *) verbs);
    return ah;
}

static bool is_unanswered(struct ibv_context *context, const struct ibv_ah_attr *path)
{
    /* Of ::ffff:10.N.0.0. */
    enum { NETWORK = 12, SUBNET };
    LOCKED;
    const struct port *port = port_of(context, path->port_num);
    const uint8_t *to = path->grh.dgid.raw;
    return settings.arp_ms && port && to[NETWORK] == 10 && to[SUBNET] != port->place.subnet;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *path)
{
    if (is_unanswered(pd->context, path)) {
        usleep(settings.arp_ms * 1000);
        return refuse(ETIMEDOUT);
    }
    LOCKED;
    const struct port *port = port_of(pd->context, path->port_num);
    if (!port || !is_valid_address(path, port))
        return refuse(EINVAL);
    if (alive >= settings.address_handles)
        return refuse(ENOMEM);
    struct ibv_ah *real = REAL(ibv_create_ah)(((struct pd *) pd)->real, &carrier.path);
    if (!real)
        return NULL;
    struct ah *ah = allocate(1, sizeof *ah);
    *ah = (struct ah) { { pd->context, pd, real->handle }, real, .path = *path };
    LIST_INSERT_HEAD(bucket_of(&ah->verbs), ah, same_bucket);
    alive++;
    summary.address_handles++;
    return &ah->verbs;
}

/* Some cards copy the address into the request, but others look it up only as they send. */
static void check_not_in_use(const struct ibv_ah *verbs)
{
    const struct qp *qp;
    LIST_FOREACH(qp, &queue_pairs, link) {
        if (is_reliable(qp) || has_stopped(qp))
            continue;
        for (uint64_t number = qp->retired; number < qp->posted; number++) {
            const struct ibv_send_wr *request = &send_numbered(qp, number)->request;
            if (request->wr.ud.ah == verbs)
                broke(BUFFERS, "the address handle of request %#" PRIx64 " was destroyed before its "
                      "completion was polled", request->wr_id);
        }
    }
}

int ibv_destroy_ah(struct ibv_ah *verbs)
{
    LOCKED;
    struct ah *ah = living(verbs);
    check_not_in_use(verbs);
    int error = REAL(ibv_destroy_ah)(ah->real);
    if (error)
        return error;
    LIST_REMOVE(ah, same_bucket);
    alive--;
    free(ah);
    return 0;
}

void check_handle(const struct qp *qp, const struct ibv_ah *verbs)
{
    const struct ah *ah = living(verbs);
    if (verbs->pd != qp->verbs.pd || ah->path.port_num != qp->port->number)
        broke(REQUESTS, "an address handle is of another domain or port than queue pair %u",
              qp->verbs.qp_num);
}

/* Soft-RoCE gets even those that go nowhere, so that every completion comes in its turn. */
void route_datagram(const struct qp *qp, struct send *send, struct ibv_send_wr *real)
{
    const struct ah *ah = (struct ah *) send->request.wr.ud.ah;
    typeof(real->wr.ud) *to = &real->wr.ud;
    to->ah = ah->real;
    if (to->remote_qkey & CONTROLLED_QKEY)
        to->remote_qkey = qp->attributes.qkey;
    if (send->length > qp->port->mtu) {
        /* Soft-RoCE would call it sent, but fails a byte that has no key. */
        static struct ibv_sge keyless = { .length = 1 };
        send->is_too_long = true;
        real->sg_list = &keyless;
        real->num_sge = 1;
        real->send_flags = IBV_SEND_SIGNALED;
        to->remote_qpn = NOBODY;
    } else if ((int) send->length > widest_datagram(qp, &ah->path, to->remote_qpn, to->remote_qkey)) {
        summary.lost_datagrams++;
        to->remote_qpn = NOBODY;
    }
}
