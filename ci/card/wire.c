/* From the send queue to Soft-RoCE: retries of what the fabric would drop, and rule 10, writes that land out
 * of order. */
#include "card.h"

enum { BATCH = 16 * PIECES };

struct batch {
    struct ibv_send_wr requests[BATCH];
    struct ibv_sge pieces[BATCH];
    unsigned count;
};

static void post_batch(struct qp *qp, struct batch *batch)
{
    if (!batch->count)
        return;
    struct ibv_send_wr *unused;
    batch->requests[batch->count - 1].next = NULL;
    int error = ibv_post_send(qp->real, batch->requests, &unused);
    if (error)
        give_up("rxe0 refused a send: %s", strerror(error));
    batch->count = 0;
}

static struct ibv_send_wr *add(struct batch *batch, const struct send *send, uint64_t number)
{
    struct ibv_send_wr *real = &batch->requests[batch->count++];
    *real = send->request;
    real->wr_id = number;
    real->next = real + 1;
    return real;
}

/* Immediate data reports the length of its request, so such a write stays whole. */
static bool is_to_be_split(const struct send *send)
{
    return send->request.opcode == IBV_WR_RDMA_WRITE && send->request.num_sge == 1 &&
        send->length >= PIECES && settings.split && draw(PLACEMENT) % settings.split == 0;
}

static void add_in_pieces(struct batch *batch, const struct send *send, uint64_t number)
{
    static const unsigned char orders[][PIECES] = {
        { 0, 2, 1 }, { 1, 0, 2 }, { 1, 2, 0 }, { 2, 0, 1 }, { 2, 1, 0 },
    };
    const unsigned char *order = orders[draw(PLACEMENT) % COUNT_OF(orders)];
    uint32_t cuts[PIECES + 1] = { 0, 1 + draw(PLACEMENT) % (send->length - 2), 0, send->length };
    cuts[2] = cuts[1] + 1 + draw(PLACEMENT) % (send->length - cuts[1] - 1);
    const struct ibv_sge *whole = send->request.sg_list;
    for (unsigned turn = 0; turn < PIECES; turn++) {
        uint32_t start = cuts[order[turn]], end = cuts[order[turn] + 1];
        struct ibv_sge *piece = &batch->pieces[batch->count];
        *piece = (struct ibv_sge) { whole->addr + start, end - start, whole->lkey };
        struct ibv_send_wr *real = add(batch, send, number);
        real->sg_list = piece;
        real->wr.rdma.remote_addr += start;
        if (turn < PIECES - 1)
            real->send_flags &= ~IBV_SEND_SIGNALED;
    }
    summary.split_writes++;
}

/* A timeout of 0 means no retry, ever. */
static void wait_for_retry(struct qp *qp)
{
    qp->retry_at = qp->attributes.timeout ? now() + (UINT64_C(4096) << qp->attributes.timeout) : NEVER;
    wake_clock();
}

/* None waits for the fabric. Those behind one that fails wait for the flush. */
static void forward_datagrams(struct qp *qp)
{
    struct batch batch;
    batch.count = 0;
    for (; qp->forwarded < qp->posted && !qp->is_stalled; qp->forwarded++) {
        struct send *send = send_numbered(qp, qp->forwarded);
        if (batch.count == BATCH)
            post_batch(qp, &batch);
        route_datagram(qp, send, add(&batch, send, qp->forwarded));
        qp->is_stalled = send->is_too_long;
    }
    post_batch(qp, &batch);
}

static void forward_reliably(struct qp *qp)
{
    struct batch batch;
    batch.count = 0;
    int64_t widest = widest_packet(qp), mtu = 128 << qp->attributes.path_mtu;
    for (; qp->forwarded < qp->posted; qp->forwarded++, qp->retries = 0) {
        const struct send *send = send_numbered(qp, qp->forwarded);
        if (MIN((int64_t) send->length, mtu) > widest)
            break;
        if (batch.count + PIECES > BATCH)
            post_batch(qp, &batch);
        if (is_to_be_split(send))
            add_in_pieces(&batch, send, qp->forwarded);
        else
            add(&batch, send, qp->forwarded);
    }
    post_batch(qp, &batch);
    qp->is_stalled = qp->forwarded < qp->posted;
    if (qp->is_stalled)
        wait_for_retry(qp);
}

void forward(struct qp *qp) { (is_reliable(qp) ? forward_reliably : forward_datagrams)(qp); }

/* The error goes to the request that was dropped, unless an earlier one still owes a completion. */
static void exceed_retries(struct qp *qp)
{
    stop(qp);
    collect_completions(qp->send_cq);
    uint64_t number = qp->completed;
    while (number < qp->forwarded && !(send_numbered(qp, number)->request.send_flags & IBV_SEND_SIGNALED))
        number++;
    send_completed(qp, number, (struct ibv_wc) { .status = IBV_WC_RETRY_EXC_ERR });
    notify(qp->send_cq);
}

void retry(struct qp *qp)
{
    qp->retry_at = NEVER;
    if (qp->retries++ < qp->attributes.retry_cnt)
        forward(qp);
    else
        exceed_retries(qp);
}
