/* Asynchronous events: Soft-RoCE's and the stand-in's own, behind one descriptor. */
#include "card.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

struct item {
    struct ibv_async_event event;
    TAILQ_ENTRY(item) link;
};

void open_news(struct news *news, int real)
{
    struct epoll_event readable = { .events = EPOLLIN };
    news->real = real;
    news->count = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    news->descriptor = epoll_create1(EPOLL_CLOEXEC);
    TAILQ_INIT(&news->items);
    if (fcntl(real, F_SETFL, O_NONBLOCK) || epoll_ctl(news->descriptor, EPOLL_CTL_ADD, real, &readable) ||
        epoll_ctl(news->descriptor, EPOLL_CTL_ADD, news->count, &readable))
        give_up("cannot make a descriptor for events: %m");
}

void add_news(struct news *news, struct ibv_async_event event)
{
    struct item *item = allocate(1, sizeof *item);
    item->event = event;
    TAILQ_INSERT_TAIL(&news->items, item, link);
    eventfd_write(news->count, 1);
}

static void remove_item(struct news *news, struct item *item)
{
    eventfd_read(news->count, &(eventfd_t) { 0 });
    TAILQ_REMOVE(&news->items, item, link);
    free(item);
}

void withdraw_news(struct news *news, const void *object)
{
    for (struct item *next, *item = TAILQ_FIRST(&news->items); item; item = next) {
        next = TAILQ_NEXT(item, link);
        if (item->event.element.qp == object)
            remove_item(news, item);
    }
}

void close_news(struct news *news)
{
    while (!TAILQ_EMPTY(&news->items))
        remove_item(news, TAILQ_FIRST(&news->items));
    close(news->descriptor);
    close(news->count);
}

static bool take_own_news(struct news *news, struct ibv_async_event *event)
{
    LOCKED;
    struct item *item = TAILQ_FIRST(&news->items);
    if (!item)
        return false;
    *event = item->event;
    remove_item(news, item);
    return true;
}

enum source next_news(struct news *news, struct ibv_async_event *event)
{
    do {
        if (take_own_news(news, event))
            return OWN_NEWS;
        if (poll(&(struct pollfd) { news->real, POLLIN, 0 }, 1, 0) > 0)
            return REAL_NEWS;
        errno = EAGAIN;
    } while (!(fcntl(news->descriptor, F_GETFL) & O_NONBLOCK) &&
             poll(&(struct pollfd) { news->descriptor, POLLIN, 0 }, 1, -1) > 0);
    return NO_NEWS;
}

void raise_port_event(const struct port *port, enum ibv_event_type type)
{
    struct ibv_async_event event = { .event_type = type };
    event.element.port_num = port->number;
    struct context *context;
    LIST_FOREACH(context, &contexts, link)
        if (context->verbs.device == &port->device->verbs)
            add_news(&context->events, event);
}

static bool is_about_queue_pair(enum ibv_event_type type)
{
    return (type >= IBV_EVENT_QP_FATAL && type <= IBV_EVENT_PATH_MIG_ERR) ||
        type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

/* False if there is none, or only one that the stand-in raises itself. */
static bool take_real_event(struct context *context, struct ibv_async_event *event)
{
    LOCKED;
    errno = 0;
    if (REAL(ibv_get_async_event)(context->real, event))
        return false;
    REAL(ibv_ack_async_event)(event);
    enum ibv_event_type type = event->event_type;
    if (is_about_queue_pair(type)) {
        event->element.qp = event->element.qp->qp_context;
        if (type != IBV_EVENT_COMM_EST)
            stop((struct qp *) event->element.qp);
        return type != IBV_EVENT_QP_LAST_WQE_REACHED;
    }
    if (type == IBV_EVENT_CQ_ERR)
        event->element.cq = event->element.cq->cq_context;
    else if (type == IBV_EVENT_SRQ_ERR || type == IBV_EVENT_SRQ_LIMIT_REACHED)
        event->element.srq = event->element.srq->srq_context;
    else
        return type == IBV_EVENT_DEVICE_FATAL;
    return true;
}

static void count_unacknowledged(const struct ibv_async_event *event, int change)
{
    LOCKED;
    if (is_about_queue_pair(event->event_type))
        ((struct qp *) event->element.qp)->unacknowledged += change;
}

int ibv_get_async_event(struct ibv_context *verbs, struct ibv_async_event *event)
{
    struct context *context = (struct context *) verbs;
    {
        /* As in port_of. */
        LOCKED;
        make_changes();
    }
    for (enum source source; (source = next_news(&context->events, event));) {
        if (source == OWN_NEWS || take_real_event(context, event)) {
            count_unacknowledged(event, 1);
            return 0;
        }
        /* A device that has been removed stays readable. */
        if (errno == EIO)
            break;
    }
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) { count_unacknowledged(event, -1); }
