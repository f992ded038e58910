/* Polls ferry and handles its events. Ferry is not running while they are handled, so any may call it. */

#pragma once

#include "ferry_loss.h"
#include "ferry_packet.h"
#include "ferry_recv.h"
#include "ferry_rma_operation.h"
#include "ferry_send.h"

/* How many rounds of progress may go to reading a dead peer's last messages. */
#define LAST_WORD_ROUNDS 64

/* Without threads, nemesis polls twice before it looks whether an event has ended its wait. */
static bool skips_next_poll;

/* What the caller of the next poll allows, if MPICH calls it a non-blocking one. Most cannot bear to lose its lock. */
static FerryWait allowed = FERRY_WAIT_MUST_RETURN;

/* A packet's bytes are in ferry's inbox, which a nested poll would overwrite. */
static bool is_in_packet_handler;

static int handle_packet(MPIDI_VC_t * vc, const void *bytes, size_t len)
{
    is_in_packet_handler = true;
    int error = MPID_nem_handle_pkt(vc, (char *) bytes, len);
    is_in_packet_handler = false;
    return error;
}

static int cancel_answered(MPIR_Request * request, bool is_cancelled)
{
    MPIR_STATUS_SET_CANCEL_BIT(request->status, is_cancelled);
    return MPID_Request_complete(request);
}

static inline int handle(FerryEventKind kind, const FerryEvent * event)
{
    switch (kind) {
        case FERRY_EVENT_KIND_RECEIVED:
            return receive_ended(event->subject, event->status);
        case FERRY_EVENT_KIND_SENT:
            return send_ended(event->subject, event->flag);
        case FERRY_EVENT_KIND_PACKET:
            return handle_packet(event->subject, event->data, event->status.size);
        case FERRY_EVENT_KIND_PACKET_SENT:
            return packet_ended(event->subject, event->flag);
        case FERRY_EVENT_KIND_OPERATED:
            return operation_ended(event->subject, event->status.tag);
        case FERRY_EVENT_KIND_WINDOW_NEWS:
            MPIDI_CH3_Progress_signal_completion();
            return MPI_SUCCESS;
        case FERRY_EVENT_KIND_RECEIVE_FAILED:
            return receive_failed(event->subject, event->status.source);
        case FERRY_EVENT_KIND_REVOKED:
            return complete_request(event->subject, mpi_error(MPIX_ERR_REVOKED, "the communicator was revoked"));
        case FERRY_EVENT_KIND_CANCEL_ANSWERED:
            return cancel_answered(event->subject, event->flag);
        case FERRY_EVENT_KIND_OPENED:
            return peer_opened(event->subject);
        case FERRY_EVENT_KIND_CLOSED:
            return peer_closed(event->subject);
        case FERRY_EVENT_KIND_LOST:
            return peer_lost(event->subject, event->data);
        case FERRY_EVENT_KIND_ABSENT:
            return note_absence(event->subject, event->data);
        case FERRY_EVENT_KIND_STOPPED:
        case FERRY_EVENT_KIND_REST:
        case FERRY_EVENT_KIND_NONE:
            break;
    }
    return stop_error();
}

static int complete_held(void)
{
    int error = MPI_SUCCESS;
    bool have_left = held_sends && !MPIDI_Failed_vc_count && !ferry_has_backlog();
    while (held_sends && !error)
        error = have_left ? MPID_Request_complete(take_held(&held_sends)) : await_departure(take_held(&held_sends));
    while (held_packets && !error)
        error = packet_ended(take_held(&held_packets), true);
    return error;
}

static int last_completions;

/* Since the last poll. */
static bool has_progressed(void)
{
    return MPL_atomic_relaxed_load_int(&MPIDI_CH3I_progress_completion_count) != last_completions;
}

static int handle_all(FerryEventKind kind, FerryEvent * event)
{
    int error = MPI_SUCCESS;
    while (kind != FERRY_EVENT_KIND_NONE && !(error = handle(kind, event)) && !event->is_last)
        kind = ferry_next_event(event);
    return error;
}

static int end_round(bool is_blocking)
{
    FerryEvent event;
    int error = complete_held();
    if (!error && absences && settle_absences(is_blocking))
        error = handle_all(ferry_next_event(&event), &event);
    return error ? error : finish_uncontacted();
}

static void hold_global_lock(bool is_held)
{
    if (is_held)
        MPID_THREAD_CS_ENTER(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
    else
        MPID_THREAD_CS_EXIT(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
}

static int end_round_and_rest(bool is_blocking)
{
    /* Another thread may have ended this one's wait, which MPICH looks at only after the poll. */
    static _Thread_local int completions_at_last_rest;
    bool is_sure = completions_at_last_rest == last_completions || !MPIR_IS_THREADED;
    completions_at_last_rest = last_completions;
    int error = end_round(is_blocking);
    if (!error && !has_progressed())
        ferry_rest(is_blocking && is_sure, hold_global_lock);
    return error;
}

static __attribute__((noinline)) int run_round(FerryWait wait)
{
    FerryEvent event;
    bool is_busy = has_progressed();
    last_completions = MPL_atomic_relaxed_load_int(&MPIDI_CH3I_progress_completion_count);
    FerryEventKind kind = ferry_poll(is_busy ? FERRY_WAIT_BUSY : wait, &event);
    if (kind == FERRY_EVENT_KIND_REST)
        return end_round_and_rest(wait == FERRY_WAIT_MAY_SLEEP);
    skips_next_poll = kind != FERRY_EVENT_KIND_NONE && !MPIR_IS_THREADED;
    int error = handle_all(kind, &event);
    return error ? error : end_round(wait == FERRY_WAIT_MAY_SLEEP);
}

static int poll_ferry(int is_blocking)
{
    if (is_blocking && skips_next_poll) {
        skips_next_poll = false;
        return MPI_SUCCESS;
    }
    FerryWait wait = is_blocking ? FERRY_WAIT_MAY_SLEEP : allowed;
    allowed = FERRY_WAIT_MUST_RETURN;
    if (wait == FERRY_WAIT_MUST_RETURN && !MPIR_IS_THREADED)
        wait = FERRY_WAIT_MAY_YIELD;
    return is_in_packet_handler ? MPI_SUCCESS : run_round(wait);
}

/* One round of MPICH's progress, for a caller that can bear to lose the lock. One that is blocked will call again, and
 * has just found its wait unfinished. */
FERRY_HOOK int MPID_nem_ferry_test_progress(bool is_blocked)
{
    allowed = is_blocked ? FERRY_WAIT_MAY_SLEEP : FERRY_WAIT_MAY_YIELD;
    int error = MPID_Progress_poke();
    allowed = FERRY_WAIT_MUST_RETURN;
    return error;
}

/* For a blocking probe. A message that finds no receive completes nothing, and so ends no wait of MPICH's. */
static int wait_for_news(void)
{
    int error = MPID_nem_ferry_test_progress(true);
    MPID_THREAD_CS_YIELD(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
    return error;
}

static int vc_terminate(MPIDI_VC_t * vc)
{
    allowed = FERRY_WAIT_MUST_RETURN;
    if (vc->state == MPIDI_VC_STATE_CLOSED) {
        bool keeps_connection = flags.bulk_disconnect && vc->pg == MPIDI_Process.my_pg;
        return ferry_close(our_vc(vc)->peer, keeps_connection) ? MPI_SUCCESS : stop_error();
    }
    /* The process manager's news can overtake what the process sent before it died. */
    int error = MPI_SUCCESS;
    for (int round = 0; round < LAST_WORD_ROUNDS && !error && our_vc(vc)->peer != FERRY_NO_PEER; round++)
        error = poll_ferry(false);
    if (!our_vc(vc)->loss && !ferry_fail(vc, our_vc(vc)->peer, "the process manager reports that it has died"))
        return stop_error();
    return error ? error : poll_ferry(false);
}
