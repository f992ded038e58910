/* Receive requests, in a queue pair's own queue or a shared one. */
#include "card.h"

struct receive {
    uint64_t id;
    TAILQ_ENTRY(receive) link;
};

void open_receive_queue(struct receive_queue *queue, unsigned depth, unsigned max_sge)
{
    *queue = (struct receive_queue) { .depth = depth, .max_sge = max_sge };
    queue->slots = allocate(depth, sizeof *queue->slots);
    TAILQ_INIT(&queue->free);
    TAILQ_INIT(&queue->posted);
    FOR_EACH(slot, queue->slots, depth)
        TAILQ_INSERT_TAIL(&queue->free, slot, link);
}

/* Checks a request and gives it a slot. `real` is then what Soft-RoCE should get. */
static int admit(struct receive_queue *queue, const struct ibv_pd *pd, const struct ibv_recv_wr *request,
                 struct ibv_recv_wr *real)
{
    if (request->num_sge < 0 || (unsigned) request->num_sge > queue->max_sge)
        return EINVAL;
    if (queue->unpolled == queue->depth)
        return ENOMEM;
    FOR_EACH(entry, request->sg_list, request->num_sge) {
        if (!entry->length)
            broke(REQUESTS, "a receive has an entry of length 0, which a card may read as 2 GiB");
        registered_bytes(pd, entry, IBV_ACCESS_LOCAL_WRITE);
    }
    struct receive *slot = TAILQ_FIRST(&queue->free);
    TAILQ_REMOVE(&queue->free, slot, link);
    TAILQ_INSERT_TAIL(&queue->posted, slot, link);
    queue->unpolled++;
    slot->id = request->wr_id;
    *real = *request;
    real->wr_id = RECEIVE_BIT | (slot - queue->slots);
    real->next = NULL;
    return 0;
}

int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    LOCKED;
    struct qp *qp = (struct qp *) verbs;
    if (verbs->state == IBV_QPS_RESET)
        broke(STATES, "a receive was posted to queue pair %u before INIT", verbs->qp_num);
    for (struct ibv_recv_wr real, *unused; request; request = request->next) {
        static uint64_t posted;
        int error = qp->srq || (is_reliable(qp) && posted++ >= settings.receives) ? EINVAL
            : admit(qp->receives, verbs->pd, request, &real);
        if (error)
            return *refused = request, error;
        qp->receive_cq->owed++;
        check_room(qp->receive_cq);
        if (is_flushed(qp))
            flush_receives(qp), notify(qp->receive_cq);
        else if (!has_stopped(qp) && (error = ibv_post_recv(qp->real, &real, &unused)))
            give_up("rxe0 refused a receive: %s", strerror(error));
    }
    return 0;
}

int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    LOCKED;
    struct srq *srq = (struct srq *) verbs;
    for (struct ibv_recv_wr real, *unused; request; request = request->next) {
        int error = admit(&srq->queue, verbs->pd, request, &real);
        if (error)
            return *refused = request, error;
        check_room_behind(srq);
        if ((error = ibv_post_srq_recv(srq->real, &real, &unused)))
            give_up("rxe0 refused a shared receive: %s", strerror(error));
    }
    return 0;
}

static void complete(struct qp *qp, struct receive_list *list, struct receive *slot, struct ibv_wc wc)
{
    TAILQ_REMOVE(list, slot, link);
    TAILQ_INSERT_HEAD(&qp->receives->free, slot, link);
    wc.wr_id = slot->id;
    if (qp->srq && wc.status == IBV_WC_WR_FLUSH_ERR && settings.card->drops_flushed_shared_receives) {
        retire_receive(qp);
        qp->receive_cq->dropped_receives++;
    } else {
        add_completion(qp->receive_cq, (struct completion) { wc, qp, .is_receive = true });
    }
}

void hold_receive(struct qp *qp, uint64_t real_id)
{
    struct receive *slot = &qp->receives->slots[real_id & ~RECEIVE_BIT];
    TAILQ_REMOVE(&qp->receives->posted, slot, link);
    TAILQ_INSERT_TAIL(&qp->held_receives, slot, link);
}

void receive_completed(struct qp *qp, struct ibv_wc wc)
{
    /* A queue pair's own receives are all flushed together, when the time comes. */
    if (!qp->srq && (wc.status == IBV_WC_WR_FLUSH_ERR || is_flushed(qp)))
        return;
    if (wc.status == IBV_WC_WR_FLUSH_ERR && !is_flushed(qp))
        hold_receive(qp, wc.wr_id);
    else
        complete(qp, &qp->receives->posted, &qp->receives->slots[wc.wr_id & ~RECEIVE_BIT], wc);
}

void flush_receives(struct qp *qp)
{
    struct receive_list *list = qp->srq ? &qp->held_receives : &qp->receives->posted;
    while (!TAILQ_EMPTY(list))
        complete(qp, list, TAILQ_FIRST(list), (struct ibv_wc) { .status = IBV_WC_WR_FLUSH_ERR });
}

void retire_receive(struct qp *qp)
{
    qp->receives->unpolled--;
    qp->receive_cq->owed -= !qp->srq;
}
