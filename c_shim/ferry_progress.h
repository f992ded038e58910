/* Polls ferry and handles its events. Ferry is not running while they are handled, so any may call it. */

#pragma once

#include "ferry_loss.h"
#include "ferry_packet.h"
#include "ferry_recv.h"
#include "ferry_send.h"

#include <sched.h>

/* How many rounds of progress may go to reading a dead peer's last messages. */
#define LAST_WORD_ROUNDS 64

/* Without threads, nemesis polls twice before it looks whether an event has ended its wait. */
static bool skips_next_poll;

/* The next poll is a blocking probe's. */
static bool probe_waits;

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
        case FERRY_EVENT_KIND_YIELD:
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

static FerryWait wait_state(int is_blocking)
{
    static int last_completions;
    int completions = MPL_atomic_relaxed_load_int(&MPIDI_CH3I_progress_completion_count);
    bool has_progressed = completions != last_completions;
    last_completions = completions;
    if (has_progressed)
        return FERRY_WAIT_BUSY;
    if (is_blocking && MPIR_IS_THREADED)
        return FERRY_WAIT_HOST_YIELDS;
    return is_blocking ? FERRY_WAIT_MAY_NAP : FERRY_WAIT_MAY_YIELD;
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

/* With MPICH's lock held, a yield would only let this rank's other threads find it taken. A blocking call lets go
 * of that lock between any two polls, so its callers are ready for this. Those of a non-blocking one are not. */
static int end_round_and_yield(void)
{
    int error = end_round(true);
    MPID_THREAD_CS_EXIT(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
    sched_yield();
    MPID_THREAD_CS_ENTER(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
    return error;
}

static __attribute__((noinline)) int run_round(int is_blocking)
{
    FerryEvent event;
    FerryEventKind kind = ferry_poll(wait_state(is_blocking), &event);
    skips_next_poll = kind != FERRY_EVENT_KIND_NONE && !MPIR_IS_THREADED;
    if (kind == FERRY_EVENT_KIND_YIELD)
        return end_round_and_yield();
    int error = handle_all(kind, &event);
    return error ? error : end_round(is_blocking);
}

static int poll_ferry(int is_blocking)
{
    if (is_blocking && skips_next_poll) {
        skips_next_poll = false;
        return MPI_SUCCESS;
    }
    is_blocking |= probe_waits;
    probe_waits = false;
    return is_in_packet_handler ? MPI_SUCCESS : run_round(is_blocking);
}

/* For a blocking probe. A message that finds no receive completes nothing, and so ends no wait of MPICH's. */
static int wait_for_news(void)
{
    probe_waits = true;
    int error = MPID_Progress_poke();
    probe_waits = false;
    MPID_THREAD_CS_YIELD(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
    return error;
}

static int vc_terminate(MPIDI_VC_t * vc)
{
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
