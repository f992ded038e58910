/* Polls ferry and handles its events. */

#pragma once

#include "mtl_blocking.h"
#include "mtl_recv.h"
#include "mtl_send.h"

#include <sched.h>

static void handle_peer_event(FerryEventKind kind, const FerryEvent * event)
{
    peer_t *peer = event->subject;
    switch (kind) {
        case FERRY_EVENT_KIND_OPENED:
            own_job_connections += is_of_own_job(peer->process);
            break;
        case FERRY_EVENT_KIND_PACKET:
            /* The only packet is a goodbye. */
            peer->state = PEER_FINALIZED;
            break;
        case FERRY_EVENT_KIND_CLOSED:
            forget(peer);
            break;
        case FERRY_EVENT_KIND_LOST:
            peer_lost(peer, event->data);
            break;
        case FERRY_EVENT_KIND_ABSENT:
            /* Only a send makes a first call, and no process of this job finalizes before the others. */
            require(ferry_fail(peer, peer->id, event->data));
            break;
        default:
            require(kind != FERRY_EVENT_KIND_STOPPED);
    }
}

FERRY_INLINE void handle(FerryEventKind kind, const FerryEvent * event)
{
    if (OPAL_UNLIKELY(is_finalizing))
        handle_peer_event(kind, event);
    else if (kind == FERRY_EVENT_KIND_RECEIVED)
        receive_ended(event->subject, event->status);
    else if (kind == FERRY_EVENT_KIND_SENT)
        send_ended(event->subject, event->flag);
    else if (kind == FERRY_EVENT_KIND_RECEIVE_FAILED)
        receive_failed(event->subject, event->status.source);
    else if (kind == FERRY_EVENT_KIND_CANCEL_ANSWERED)
        cancel_answered(event->subject, event->flag);
    else
        handle_peer_event(kind, event);
}

FERRY_INLINE FerryWait wait_state(void)
{
    FerryWait wait = has_completed ? FERRY_WAIT_BUSY : is_blocked()? FERRY_WAIT_MAY_SLEEP : FERRY_WAIT_MAY_YIELD;
    has_completed = false;
    return wait;
}

static void hold_lock(bool is_held)
{
    if (is_held)
        lock();
    else
        unlock();
}

/* Returns how many things have happened. */
static int progress(void)
{
    if (OPAL_THREAD_TRYLOCK(&mutex)) {
        /* The holder may be waiting for this core. */
        sched_yield();
        return 0;
    }
    int count = 0;
    FerryEvent event;
    FerryEventKind kind = ferry_poll(wait_state(), &event);
    while (kind != FERRY_EVENT_KIND_NONE && kind != FERRY_EVENT_KIND_REST) {
        handle(kind, &event);
        count++;
        kind = event.is_last ? FERRY_EVENT_KIND_NONE : ferry_next_event(&event);
    }
    if (held_sends && !is_finalizing)
        count += settle_held_sends();
    if (kind == FERRY_EVENT_KIND_REST && !has_completed)
        ferry_rest(is_blocked(), hold_lock);
    unlock();
    return count;
}
