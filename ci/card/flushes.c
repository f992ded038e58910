/* Rule 9: a stopped queue pair's requests complete late, and never if it is destroyed first. */
#include "card.h"

enum { LONGEST_DELAY_MS = 200 };

void stop(struct qp *qp)
{
    /* One that has been reset or destroyed may leave errors behind. */
    if (has_stopped(qp) || !qp->real || qp->real->state == IBV_QPS_RESET)
        return;
    bool was_connected = is_reliable(qp) && qp->verbs.state >= IBV_QPS_RTR;
    qp->verbs.state = IBV_QPS_ERR;
    publish(qp);
    REAL(ibv_modify_qp)(qp->real, &(struct ibv_qp_attr) { .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
    uint64_t real_id;
    for (unsigned held = 0; qp->srq && was_connected && held < settings.flush_receives; held++)
        if (take_shared_receive(qp->srq, &real_id))
            hold_receive(qp, real_id);
    uint64_t delay = settings.flush_ms == UNSET ? draw(FLUSHES) % (LONGEST_DELAY_MS + 1) : settings.flush_ms;
    qp->flush_at = now() + delay * MILLISECOND;
    qp->retry_at = NEVER;
    wake_clock();
}

void flush_sends(struct qp *qp)
{
    while (qp->completed < qp->posted) {
        uint64_t number = qp->completed++;
        struct ibv_wc wc = { send_numbered(qp, number)->request.wr_id, .status = IBV_WC_WR_FLUSH_ERR };
        add_completion(qp->send_cq, (struct completion) { wc, qp, .send = number });
    }
    qp->has_failed_send = true;
    notify(qp->send_cq);
}

void flush(struct qp *qp)
{
    collect_completions(qp->send_cq);
    collect_completions(qp->receive_cq);
    qp->flush_at = NEVER;
    flush_receives(qp);
    flush_sends(qp);
    notify(qp->receive_cq);
    if (qp->srq)
        add_news(&((struct context *) qp->verbs.context)->events,
                 (struct ibv_async_event) { .element.qp = &qp->verbs, IBV_EVENT_QP_LAST_WQE_REACHED });
}

void empty_queues(struct qp *qp)
{
    collect_completions(qp->send_cq);
    collect_completions(qp->receive_cq);
    flush_receives(qp);
    discard_completions(qp->receive_cq, qp);
    discard_completions(qp->send_cq, qp);
    qp->send_cq->owed -= qp->posted - qp->retired;
    qp->retired = qp->completed = qp->forwarded = qp->posted;
    qp->has_failed_send = qp->is_stalled = false;
    qp->retries = 0;
    qp->retry_at = qp->flush_at = NEVER;
}
