/* Making and destroying queue pairs, and rule 1: the card's limits on them. */
#include "card.h"

struct queue_pairs queue_pairs;
static struct queue_pairs by_number[256];
static uint64_t alive, reliable_alive;

static struct queue_pairs *bucket_of(uint32_t number) { return &by_number[number % COUNT_OF(by_number)]; }

struct qp *qp_numbered(uint32_t number)
{
    struct qp *qp = LIST_FIRST(bucket_of(number));
    while (qp && qp->verbs.qp_num != number)
        qp = LIST_NEXT(qp, same_bucket);
    return qp;
}

/* Leaves in `shape` what the card grants. If that is nothing, errno is as the card's driver leaves it. */
static bool grant(const struct ibv_device *device, struct ibv_qp_init_attr *shape)
{
    const struct profile *card = settings.card;
    struct ibv_qp_cap *cap = &shape->cap;
    bool is_rc = shape->qp_type == IBV_QPT_RC;
    if (is_rc ? !card->has_rc : shape->qp_type != IBV_QPT_UD || device->transport_type == IBV_TRANSPORT_IWARP)
        return refuse(EOPNOTSUPP);
    if (shape->srq)
        cap->max_recv_wr = cap->max_recv_sge = 0;
    if (!shape->send_cq || !shape->recv_cq || MAX(cap->max_send_wr, cap->max_recv_wr) > card->max_wr ||
        MAX(cap->max_send_sge, cap->max_recv_sge) > (unsigned) limits.max_sge)
        return refuse(EINVAL);
    if (cap->max_inline_data > card->max_inline && card->on_excess_inline != GRANTS_LESS)
        return refuse(card->on_excess_inline == SETS_EINVAL ? EINVAL : errno);
    cap->max_inline_data = MIN(cap->max_inline_data, card->max_inline);
    return (alive < card->max_qp && (!is_rc || reliable_alive < settings.queue_pairs)) || refuse(ENOMEM);
}

static size_t pinned_by(const struct ibv_qp_cap *cap)
{
    enum { BLOCK = 64, ENTRY = sizeof(struct ibv_sge) };
    size_t request = BLOCK + roundup(MAX(cap->max_inline_data, cap->max_send_sge * ENTRY), BLOCK);
    return pinned_by_queue(cap->max_send_wr, request) +
        pinned_by_queue(cap->max_recv_wr, cap->max_recv_sge * ENTRY);
}

static struct ibv_qp *create_real(struct qp *qp, struct ibv_pd *pd)
{
    struct ibv_qp_cap cap = qp->shape.cap;
    struct ibv_qp_init_attr shape = {
        .qp_context = qp,
        .send_cq = qp->send_cq->real,
        .recv_cq = qp->receive_cq->real,
        .srq = qp->srq ? qp->srq->real : NULL,
        .cap = { PIECES * cap.max_send_wr + 1, cap.max_recv_wr + 1, MAX(cap.max_send_sge, 1),
                 MAX(cap.max_recv_sge, 1), MIN(cap.max_inline_data, REAL_MAX_INLINE) },
        .qp_type = qp->shape.qp_type,
    };
    return REAL(ibv_create_qp)(pd, &shape);
}

static void open_queues(struct qp *qp)
{
    const struct ibv_qp_cap *cap = &qp->shape.cap;
    size_t inline_bytes = (size_t) cap->max_send_wr * cap->max_inline_data;
    qp->sends = allocate(cap->max_send_wr, sizeof *qp->sends);
    qp->entries = allocate(cap->max_send_wr, MAX(cap->max_send_sge, 1) * sizeof *qp->entries);
    qp->inline_bytes = allocate(inline_bytes, 1);
    if (inline_bytes && cap->max_inline_data > REAL_MAX_INLINE) {
        char *start = qp->inline_bytes;
        qp->inline_mr = REAL(ibv_reg_mr_iova2)(qp->real->pd, start, inline_bytes, (uintptr_t) start, 0);
        if (!qp->inline_mr)
            give_up("cannot register room for inline data: %m");
    }
    open_receive_queue(&qp->own_receives, cap->max_recv_wr, cap->max_recv_sge);
    qp->receives = qp->srq ? &qp->srq->queue : &qp->own_receives;
    TAILQ_INIT(&qp->held_receives);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    LOCKED;
    struct ibv_qp_init_attr shape = *wanted;
    if (!grant(pd->context->device, &shape) || !(pin(pinned_by(&shape.cap)) || refuse(ENOMEM))) {
        summary.refused_queue_pairs += shape.qp_type != IBV_QPT_UD;
        return NULL;
    }
    struct qp *qp = allocate(1, sizeof *qp);
    *qp = (struct qp) {
        .shape = shape, .send_cq = (struct cq *) shape.send_cq, .receive_cq = (struct cq *) shape.recv_cq,
        .srq = (struct srq *) shape.srq, .retry_at = NEVER, .flush_at = NEVER,
        .pinned = pinned_by(&shape.cap),
    };
    if (!(qp->real = create_real(qp, ((struct pd *) pd)->real))) {
        unpin(qp->pinned);
        free(qp);
        return NULL;
    }
    qp->verbs = (struct ibv_qp) {
        pd->context, shape.qp_context, pd, shape.send_cq, shape.recv_cq, shape.srq,
        .qp_num = qp->real->qp_num, .state = IBV_QPS_RESET, .qp_type = shape.qp_type,
    };
    open_queues(qp);
    LIST_INSERT_HEAD(&queue_pairs, qp, link);
    LIST_INSERT_HEAD(bucket_of(qp->verbs.qp_num), qp, same_bucket);
    if (qp->srq)
        count_feed(qp, 1);
    publish(qp);
    alive++;
    reliable_alive += is_reliable(qp);
    summary.queue_pairs += is_reliable(qp);
    wanted->cap = shape.cap;
    return &qp->verbs;
}

int ibv_destroy_qp(struct ibv_qp *verbs)
{
    LOCKED;
    struct qp *qp = (struct qp *) verbs;
    if (qp->unacknowledged)
        broke(TEARDOWN, "destroying queue pair %u would wait for ever for an event to be acknowledged",
              verbs->qp_num);
    /* First, since another process may be given the number at once. */
    unpublish(qp);
    int error = REAL(ibv_destroy_qp)(qp->real);
    if (error)
        give_up("rxe0 would not destroy a queue pair: %s", strerror(error));
    qp->real = NULL;
    empty_queues(qp);
    withdraw_news(&((struct context *) verbs->context)->events, qp);
    if (qp->srq)
        count_feed(qp, -1);
    if (qp->inline_mr)
        REAL(ibv_dereg_mr)(qp->inline_mr);
    LIST_REMOVE(qp, link);
    LIST_REMOVE(qp, same_bucket);
    unpin(qp->pinned);
    alive--;
    reliable_alive -= is_reliable(qp);
    free(qp->own_receives.slots);
    free(qp->inline_bytes);
    free(qp->entries);
    free(qp->sends);
    free(qp);
    return 0;
}
