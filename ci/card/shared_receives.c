/* Shared receive queues, and the completion queues that their buffers can end in. */
#include "card.h"

struct feed {
    const struct srq *srq;
    struct cq *cq;
    int queue_pairs;
    LIST_ENTRY(feed) link;
};

static LIST_HEAD(, feed) feeds;

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *shape)
{
    LOCKED;
    struct ibv_srq_attr wanted = shape->attr;
    if (!settings.card->has_srq)
        return refuse(EOPNOTSUPP);
    if (!wanted.max_wr || wanted.max_wr > (unsigned) limits.max_srq_wr ||
        wanted.max_sge > (unsigned) limits.max_srq_sge)
        return refuse(EINVAL);
    size_t pinned = pinned_by_queue(wanted.max_wr + 1, (wanted.max_sge + 1) * sizeof(struct ibv_sge));
    if (!pin(pinned))
        return refuse(ENOMEM);
    struct srq *srq = allocate(1, sizeof *srq);
    srq->real = REAL(ibv_create_srq)(((struct pd *) pd)->real, &(struct ibv_srq_init_attr) { srq, wanted });
    if (!srq->real) {
        unpin(pinned);
        free(srq);
        return NULL;
    }
    srq->verbs = (struct ibv_srq) { .context = pd->context, .srq_context = shape->srq_context, .pd = pd };
    srq->pinned = pinned;
    open_receive_queue(&srq->queue, wanted.max_wr, wanted.max_sge);
    return &srq->verbs;
}

int ibv_destroy_srq(struct ibv_srq *verbs)
{
    LOCKED;
    struct srq *srq = (struct srq *) verbs;
    int error = REAL(ibv_destroy_srq)(srq->real);
    if (error)
        return error;
    unpin(srq->pinned);
    free(srq->queue.slots);
    free(srq);
    return 0;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attributes, int mask)
{
    if (mask & IBV_SRQ_MAX_WR)
        return errno = EINVAL;
    return REAL(ibv_modify_srq)(((struct srq *) srq)->real, attributes, mask);
}

int ibv_query_srq(struct ibv_srq *verbs, struct ibv_srq_attr *attributes)
{
    const struct srq *srq = (struct srq *) verbs;
    int error = REAL(ibv_query_srq)(srq->real, attributes);
    attributes->max_wr = srq->queue.depth;
    attributes->max_sge = srq->queue.max_sge;
    return error;
}

void count_feed(struct qp *qp, int change)
{
    struct feed *feed = LIST_FIRST(&feeds);
    while (feed && (feed->srq != qp->srq || feed->cq != qp->receive_cq))
        feed = LIST_NEXT(feed, link);
    if (!feed) {
        feed = allocate(1, sizeof *feed);
        *feed = (struct feed) { .srq = qp->srq, .cq = qp->receive_cq };
        LIST_INSERT_HEAD(&feeds, feed, link);
        check_room(feed->cq);
    }
    if (!(feed->queue_pairs += change)) {
        LIST_REMOVE(feed, link);
        free(feed);
    }
}

unsigned shared_receives_of(const struct cq *cq)
{
    unsigned count = 0;
    const struct feed *feed;
    LIST_FOREACH(feed, &feeds, link)
        count += feed->cq == cq ? feed->srq->queue.unpolled : 0;
    return count;
}

void check_room_behind(const struct srq *srq)
{
    const struct feed *feed;
    LIST_FOREACH(feed, &feeds, link)
        if (feed->srq == srq)
            check_room(feed->cq);
}

/* No call takes a buffer back, so a hidden queue pair sends itself an empty message. */
bool take_shared_receive(struct srq *srq, uint64_t *real_id)
{
    struct ibv_cq *cq = REAL(ibv_create_cq)(srq->real->context, 2, NULL, NULL, 0);
    struct ibv_qp_init_attr shape = {
        .send_cq = cq, .recv_cq = cq, .srq = srq->real, .cap = { 1, 0, 1, 0, 0 }, .qp_type = IBV_QPT_RC,
    };
    struct ibv_qp *qp = cq ? REAL(ibv_create_qp)(srq->real->pd, &shape) : NULL;
    if (!qp)
        give_up("cannot make a hidden queue pair: %m");
    struct ibv_qp_attr path = {
        .path_mtu = IBV_MTU_256, .dest_qp_num = qp->qp_num, .ah_attr = carrier.path, .port_num = 1,
        .timeout = 20,
    };
    int error = 0;
    for (path.qp_state = IBV_QPS_INIT; !error && path.qp_state <= IBV_QPS_RTS; path.qp_state++)
        error = REAL(ibv_modify_qp)(qp, &path, attributes_required_for(path.qp_state));
    struct ibv_send_wr request = { .opcode = IBV_WR_SEND }, *unused;
    if (error || (error = ibv_post_send(qp, &request, &unused)))
        give_up("cannot use a hidden queue pair: %s", strerror(error));
    /* The receive completes, or else the send fails for want of one. */
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc))
        sched_yield();
    REAL(ibv_destroy_qp)(qp);
    REAL(ibv_destroy_cq)(cq);
    *real_id = wc.wr_id;
    return wc.wr_id & RECEIVE_BIT;
}
