/* Completion queues: rule 4, their size, and rule 7, the fields that mean nothing. */
#include "card.h"

enum { BATCH = 32, ENTRY_BYTES = 64 };

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user,
                             struct ibv_comp_channel *channel, int vector)
{
    LOCKED;
    if (size < 1 || size > limits.max_cqe)
        return refuse(EINVAL);
    size_t pinned = pinned_by_queue(size + 1, ENTRY_BYTES);
    if (!pin(pinned))
        return refuse(ENOMEM);
    struct cq *cq = allocate(1, sizeof *cq);
    cq->real = REAL(ibv_create_cq)(((struct context *) context)->real, MIN(PIECES * size, limits.max_cqe), cq,
                                   channel ? ((struct channel *) channel)->real : NULL, vector);
    if (!cq->real) {
        unpin(pinned);
        free(cq);
        return NULL;
    }
    cq->verbs = (struct ibv_cq) { .context = context, .channel = channel, .cq_context = user, .cqe = size };
    cq->ring = allocate(size, sizeof *cq->ring);
    cq->pinned = pinned;
    return &cq->verbs;
}

int ibv_destroy_cq(struct ibv_cq *verbs)
{
    LOCKED;
    struct cq *cq = (struct cq *) verbs;
    if (cq->unacknowledged)
        broke(TEARDOWN, "destroying a completion queue would wait for ever for an event to be acknowledged");
    int error = REAL(ibv_destroy_cq)(cq->real);
    if (error)
        return error;
    if (verbs->channel)
        withdraw_news(&((struct channel *) verbs->channel)->events, cq);
    unpin(cq->pinned);
    free(cq->ring);
    free(cq);
    return 0;
}

/* When a queue pair fails, every request completes, signalled or not. */
void check_room(struct cq *cq)
{
    unsigned owed = cq->owed + shared_receives_of(cq);
    if (owed > (unsigned) cq->verbs.cqe)
        broke(COMPLETION_QUEUE, "%u requests could complete in a queue of %d", owed, cq->verbs.cqe);
}

static struct completion *at(struct cq *cq, unsigned position)
{
    return &cq->ring[(cq->first + position) % cq->verbs.cqe];
}

void add_completion(struct cq *cq, struct completion completion)
{
    completion.wc.qp_num = completion.qp->verbs.qp_num;
    *at(cq, cq->count++) = completion;
}

void collect_completions(struct cq *cq)
{
    struct ibv_wc batch[BATCH];
    for (int count = BATCH; count == BATCH;) {
        if ((count = ibv_poll_cq(cq->real, BATCH, batch)) < 0)
            give_up("cannot poll rxe0");
        FOR_EACH(wc, batch, count) {
            struct qp *qp = qp_numbered(wc->qp_num);
            if (!qp)
                continue;
            if (wc->status != IBV_WC_SUCCESS)
                stop(qp);
            if (wc->wr_id & RECEIVE_BIT)
                receive_completed(qp, *wc);
            else if (wc->status != IBV_WC_WR_FLUSH_ERR)
                send_completed(qp, wc->wr_id, *wc);
        }
    }
}

void discard_completions(struct cq *cq, struct qp *qp)
{
    unsigned kept = 0;
    for (unsigned position = 0; position < cq->count; position++) {
        struct completion *completion = at(cq, position);
        if (completion->qp != qp) {
            *at(cq, kept++) = *completion;
        } else if (completion->is_receive) {
            retire_receive(qp);
            cq->dropped_receives += !!qp->srq;
        }
    }
    cq->count = kept;
}

static void spoil_undefined_fields(struct ibv_wc *wc, const struct qp *qp, bool is_receive)
{
    uint32_t junk = draw(JUNK) | 0x01010101;
    if (wc->status != IBV_WC_SUCCESS)
        wc->opcode = wc->wc_flags = draw(JUNK);
    if (wc->status != IBV_WC_SUCCESS || !(wc->wc_flags & IBV_WC_WITH_IMM))
        wc->imm_data = junk;
    if (wc->status != IBV_WC_SUCCESS || (!is_receive && wc->opcode <= IBV_WC_RDMA_WRITE))
        wc->byte_len = junk;
    if (wc->status != IBV_WC_SUCCESS || !is_receive || is_reliable(qp))
        wc->src_qp = junk;
    /* A card fills these in for a datagram on InfiniBand, but Soft-RoCE does not carry them. */
    wc->pkey_index = wc->slid = wc->sl = wc->dlid_path_bits = junk;
}

/* What the providers of rdma-core 44 get wrong. */
static void misreport_receive(struct ibv_wc *wc, const struct qp *qp)
{
    if (settings.card->has_one_receive_opcode)
        wc->opcode = IBV_WC_RECV;
    if (!is_reliable(qp))
        wc->byte_len |= settings.vlan << 16;
}

int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *into)
{
    LOCKED;
    struct cq *cq = (struct cq *) verbs;
    /* A buffer is not missed by a program that never polls again. */
    summary.lost_receives += cq->dropped_receives;
    cq->dropped_receives = 0;
    collect_completions(cq);
    int count = MIN(most, (int) cq->count);
    FOR_EACH(wc, into, count) {
        const struct completion *completion = at(cq, 0);
        cq->first = (cq->first + 1) % verbs->cqe;
        cq->count--;
        if (completion->is_receive)
            retire_receive(completion->qp);
        else
            retire_sends(completion->qp, completion->send);
        *wc = completion->wc;
        if (completion->is_receive)
            misreport_receive(wc, completion->qp);
        spoil_undefined_fields(wc, completion->qp, completion->is_receive);
    }
    return count;
}
