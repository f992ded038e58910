/* Polls ferry and handles its events. Ferry is not running while they are handled, so any may call it. */

#include "ferry_shim.h"

#include <sched.h>

/* Until a rank has a peer it only listens, and shared memory should not pay for that at every spin. */
#define SKIPS_WHILE_BUSY 1024
#define SKIPS_WHILE_WAITING 32

static bool has_peers;

/* How many of the next blocking polls do nothing. */
static int skips;

MPIR_Request *ferry_held_sends, *ferry_held_packets;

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
            return ferry_received(event->subject, event->status);
        case FERRY_EVENT_KIND_SENT:
            return ferry_sent(event->subject, event->flag);
        case FERRY_EVENT_KIND_PACKET:
            return handle_packet(event->subject, event->data, event->status.size);
        case FERRY_EVENT_KIND_PACKET_SENT:
            return ferry_packet_sent(event->subject, event->flag);
        case FERRY_EVENT_KIND_RECEIVE_FAILED:
            return ferry_receive_failed(event->subject, event->status.source);
        case FERRY_EVENT_KIND_REVOKED:
            return ferry_complete(event->subject, ferry_mpi_error(MPIX_ERR_REVOKED, "the communicator was revoked"));
        case FERRY_EVENT_KIND_CANCEL_ANSWERED:
            return cancel_answered(event->subject, event->flag);
        case FERRY_EVENT_KIND_OPENED:
            return ferry_opened(event->subject);
        case FERRY_EVENT_KIND_CLOSED:
            return ferry_closed(event->subject);
        case FERRY_EVENT_KIND_LOST:
            return ferry_lost(event->subject, event->data);
        case FERRY_EVENT_KIND_FAULT:
            return ferry_mpi_error(MPI_ERR_OTHER, "%s", (const char *) event->data);
        case FERRY_EVENT_KIND_STOPPED:
        case FERRY_EVENT_KIND_YIELD:
        case FERRY_EVENT_KIND_NONE:
            break;
    }
    return ferry_stopped();
}

static MPIR_Request *take_held(MPIR_Request ** list)
{
    MPIR_Request *request = *list;
    *list = ferry_request(request)->next_held;
    return request;
}

static int complete_held(void)
{
    int error = MPI_SUCCESS;
    while (ferry_held_sends && !error)
        error = MPID_Request_complete(take_held(&ferry_held_sends));
    while (ferry_held_packets && !error)
        error = ferry_packet_sent(take_held(&ferry_held_packets), true);
    return error;
}

/* Nemesis looks into only one idle fastbox between two polls. */
bool ferry_has_mail(void)
{
    for (int local = 0; local < MPID_nem_mem_region.num_local; local++) {
        MPID_nem_fastbox_t *box = MPID_nem_mem_region.mailboxes.in[local];
        if (box && MPL_atomic_relaxed_load_int(&box->flag))
            return true;
    }
    return false;
}

static FerryWait wait_state(int is_blocking)
{
    static int last_completions;
    int completions = MPL_atomic_relaxed_load_int(&MPIDI_CH3I_progress_completion_count);
    bool has_progressed = completions != last_completions;
    last_completions = completions;
    if (has_progressed || !MPID_nem_queue_empty(MPID_nem_mem_region.my_recvQ))
        return FERRY_WAIT_BUSY;
    if (is_blocking && MPIR_IS_THREADED)
        return FERRY_WAIT_HOST_YIELDS;
    /* A nap would hold up shared-memory transfers that need both sides to poll. */
    bool has_work = MPID_nem_local_lmt_pending || MPIDI_CH3I_shm_active_send || MPIDI_CH3I_shm_sendq.head;
    return is_blocking && !has_work ? FERRY_WAIT_MAY_NAP : FERRY_WAIT_MAY_YIELD;
}

void ferry_set_has_peers(bool has_any)
{
    has_peers = has_any;
    skips = 0;
}

static int skips_after(FerryWait wait, FerryEventKind first)
{
    if (!has_peers)
        return wait == FERRY_WAIT_BUSY ? SKIPS_WHILE_BUSY : SKIPS_WHILE_WAITING;
    /* Without threads, nemesis polls twice before it looks whether an event has ended its wait. */
    return first != FERRY_EVENT_KIND_NONE && !MPIR_IS_THREADED;
}

static int end_round(void)
{
    int error = complete_held();
    return error ? error : ferry_finish_uncontacted();
}

/* With MPICH's lock held, a yield would only let this rank's other threads find it taken. A blocking call lets go
 * of that lock between any two polls, so its callers are ready for this. Those of a non-blocking one are not. */
static int end_round_and_yield(void)
{
    int error = end_round();
    MPID_THREAD_CS_EXIT(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
    sched_yield();
    MPID_THREAD_CS_ENTER(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
    return error;
}

static __attribute__((noinline)) int run_round(int is_blocking)
{
    FerryEvent event;
    FerryWait wait = wait_state(is_blocking);
    FerryEventKind kind = ferry_poll(wait, &event);
    skips = skips_after(wait, kind);
    if (kind == FERRY_EVENT_KIND_YIELD)
        return end_round_and_yield();

    for (; kind != FERRY_EVENT_KIND_NONE; kind = ferry_next_event(&event)) {
        int error = handle(kind, &event);
        if (error)
            return error;
    }
    return end_round();
}

int ferry_progress(int is_blocking)
{
    if (is_blocking && skips > 0) {
        skips--;
        return MPI_SUCCESS;
    }
    return is_in_packet_handler ? MPI_SUCCESS : run_round(is_blocking);
}
