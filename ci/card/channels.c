/* Completion channels, which must also wake a program for the completions that the stand-in makes. */
#include "card.h"

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *real = REAL(ibv_create_comp_channel)(((struct context *) context)->real);
    if (!real)
        return NULL;
    struct channel *channel = allocate(1, sizeof *channel);
    channel->real = real;
    open_news(&channel->events, real->fd);
    channel->verbs = (struct ibv_comp_channel) { .context = context, .fd = channel->events.descriptor };
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *verbs)
{
    LOCKED;
    struct channel *channel = (struct channel *) verbs;
    int error = REAL(ibv_destroy_comp_channel)(channel->real);
    if (error)
        return error;
    close_news(&channel->events);
    free(channel);
    return 0;
}

int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
    LOCKED;
    struct cq *cq = (struct cq *) verbs;
    cq->is_armed = verbs->channel;
    return ibv_req_notify_cq(cq->real, solicited_only);
}

void notify(struct cq *cq)
{
    if (!cq->is_armed || !cq->count)
        return;
    cq->is_armed = false;
    add_news(&((struct channel *) cq->verbs.channel)->events,
             (struct ibv_async_event) { .element.cq = &cq->verbs });
}

int ibv_get_cq_event(struct ibv_comp_channel *verbs, struct ibv_cq **which, void **user)
{
    struct channel *channel = (struct channel *) verbs;
    struct ibv_async_event event;
    enum source source = next_news(&channel->events, &event);
    if (source == NO_NEWS)
        return -1;
    LOCKED;
    struct cq *cq;
    if (source == OWN_NEWS) {
        cq = (struct cq *) event.element.cq;
    } else {
        struct ibv_cq *real;
        void *owner;
        if (REAL(ibv_get_cq_event)(channel->real, &real, &owner))
            return -1;
        REAL(ibv_ack_cq_events)(real, 1);
        cq = owner;
    }
    cq->unacknowledged++;
    *which = &cq->verbs;
    *user = cq->verbs.cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    LOCKED;
    ((struct cq *) cq)->unacknowledged -= count;
}
