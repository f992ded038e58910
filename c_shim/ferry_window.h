/* What a lost peer does to the windows that are left to CH3, which would wait for its packets for ever.
 *
 * Only calls on a window that holds the peer can fail, and only when healthy targets have done with their buffers. */

#pragma once

#include "ferry_request.h"
#include "ferry_peer.h"

#include "mpidrma.h"

/* CH3 does not record who holds a lock, or which origins an exposure waits for. Such a wait fails when nothing has
 * happened for this long on a window that has lost a member. */
#define DOUBT_SECONDS 5

/* Added to a target's count of unfinished packets, so that no synchronisation takes its operations for done. */
#define ABANDONED (1 << 30)

#define FOR_EACH_TARGET(window, target) \
    for (int slot = 0; slot < (window)->num_slots; slot++) \
        for (MPIDI_RMA_Target_t *target = (window)->slots[slot].target_list_head; target; target = target->next)

static int window_error(MPIDI_VC_t * lost)
{
    return peer_error(lost, "one-sided communication with");
}

/* Fails a packet's request, and that of the MPI_Rput or the like which it serves. */
static int fail_packet(MPIR_Request * request, int error)
{
    if (request->dev.request_completed_cb == MPIDI_CH3_Req_handler_rma_op_complete &&
        request->dev.request_handle != MPI_REQUEST_NULL) {
        MPIR_Request *operation;
        MPIR_Request_get_ptr(request->dev.request_handle, operation);
        operation->status.MPI_ERROR = error;
    }
    request->status.MPI_ERROR = error;
    return MPID_Request_complete(request);
}

/* CH3 keeps no list of the operations that wait for an answer. Answers come in order, so this one stays short. */
static void note_fetch(MPIDI_VC_t * vc, const MPIDI_CH3_Pkt_t * packet)
{
    ferry_vc_t *own = our_vc(vc);
    MPI_Request handle = MPI_REQUEST_NULL;
    MPIR_Request *fetch;
    int error ATTRIBUTE((unused));
    MPIDI_CH3_PKT_RMA_GET_REQUEST_HANDLE(*packet, handle, error);
    MPIR_Request_get_ptr(handle, fetch);
    while (own->first_fetch && MPIR_Object_get_ref(own->first_fetch) == 1)
        MPIR_Request_free(take_fetch(own));
    MPIR_Request_add_ref(fetch);
    our_request(fetch)->next = NULL;
    *(own->first_fetch ? &our_request(own->last_fetch)->next : &own->first_fetch) = fetch;
    own->last_fetch = fetch;
  fn_fail:
    return;
}

static void drop_queued(MPIR_Win * window, MPIDI_RMA_Op_t ** list, MPIDI_VC_t * lost)
{
    while (*list) {
        if ((*list)->ureq) {
            (*list)->ureq->status.MPI_ERROR = window_error(lost);
            MPID_Request_complete((*list)->ureq);
        }
        MPIDI_CH3I_RMA_Ops_free_elem(window, list, *list);
    }
}

static void drop_unissued(MPIR_Win * window, MPIDI_RMA_Target_t * target, MPIDI_VC_t * lost)
{
    if (target->pending_net_ops_list_head && --window->num_targets_with_pending_net_ops == 0)
        MPIDI_CH3I_Win_set_inactive(window);
    drop_queued(window, &target->pending_net_ops_list_head, lost);
    drop_queued(window, &target->pending_user_ops_list_head, lost);
    target->next_op_to_issue = NULL;
}

static bool is_abandoned(const MPIDI_RMA_Target_t * target)
{
    return target->num_pkts_wait_for_local_completion >= ABANDONED;
}

static void abandon(MPIR_Win * window, MPIDI_RMA_Target_t * target, MPIDI_VC_t * lost)
{
    drop_unissued(window, target, lost);
    target->num_pkts_wait_for_local_completion |= ABANDONED;
}

static bool is_finished(MPIR_Win * window, MPIDI_RMA_Target_t * target)
{
    int is_locally_complete ATTRIBUTE((unused)), is_remotely_complete;
    MPIDI_CH3I_RMA_ops_completion(window, target, is_locally_complete, is_remotely_complete);
    return is_remotely_complete;
}

/* Once granted, they would never be given back. */
static void drop_lock_requests(MPIR_Win * window, MPIDI_VC_t * lost)
{
    MPIDI_RMA_Target_lock_entry_t *entry, *next;
    DL_FOREACH_SAFE((MPIDI_RMA_Target_lock_entry_t *) window->target_lock_queue_head, entry, next)
        if (entry->vc == lost) {
            DL_DELETE(window->target_lock_queue_head, entry);
            MPIDI_CH3I_Win_target_lock_entry_free(window, entry);
        }
}

/* Ends all one-sided operations on a peer that has just been lost. */
static void fail_one_sided(MPIDI_VC_t * lost)
{
    MPIR_Win *window, *next;
    /* A window may move from the second list to the first. */
    MPIR_Win *lists[] = { MPIDI_RMA_Win_inactive_list_head, MPIDI_RMA_Win_active_list_head };
    for (int list = 0; list < 2; list++)
        DL_FOREACH_SAFE(lists[list], window, next) {
            drop_lock_requests(window, lost);
            FOR_EACH_TARGET(window, target)
                if (vc_of(window->comm_ptr, target->target_rank) == lost && !is_finished(window, target))
                    abandon(window, target, lost);
        }
    while (our_vc(lost)->first_fetch) {
        MPIR_Request *fetch = take_fetch(our_vc(lost));
        if (!MPIR_Request_is_complete(fetch) && MPIR_Object_get_ref(fetch) > 1)
            fail_packet(fetch, window_error(lost));
        MPIR_Request_free(fetch);
    }
}

/* Runs in every call that names a target. */
FERRY_HOOK int MPID_nem_ferry_check_target(MPIR_Win * window, int rank)
{
    MPIDI_VC_t *vc = vc_of(window->comm_ptr, rank);
    if (!is_lost(vc))
        return MPI_SUCCESS;
    /* The call fails, so it must leave nothing for a later one to wait for. */
    MPIDI_RMA_Target_t *target;
    MPIDI_CH3I_Win_find_target(window, rank, &target);
    if (target) {
        drop_unissued(window, target, vc);
        target->access_state = MPIDI_RMA_LOCK_GRANTED;
        target->sync.sync_flag = MPIDI_RMA_SYNC_NONE;
    }
    return window_error(vc);
}

static bool is_blocked(MPIR_Win * window, const MPIDI_RMA_Target_t * target)
{
    enum MPIDI_RMA_states state = window->states.access_state;
    return target->access_state == MPIDI_RMA_LOCK_ISSUED || state == MPIDI_RMA_LOCK_ALL_ISSUED ||
        state == MPIDI_RMA_FENCE_ISSUED || state == MPIDI_RMA_PSCW_ISSUED;
}

/* False if no request has completed, and no packet has been handled, in that time. */
static bool progress_within(double seconds, int *error)
{
    int before = MPL_atomic_relaxed_load_int(&MPIDI_CH3I_progress_completion_count);
    for (double end = seconds_now() + seconds; seconds_now() < end;) {
        *error = MPID_Progress_poke();
        MPID_THREAD_CS_YIELD(GLOBAL, MPIR_THREAD_GLOBAL_ALLFUNC_MUTEX);
        if (*error || MPL_atomic_relaxed_load_int(&MPIDI_CH3I_progress_completion_count) != before)
            return true;
    }
    return false;
}

/* Takes the place of CH3's wait in a call about one target, or about all with MPI_ANY_SOURCE. */
FERRY_HOOK int MPID_nem_ferry_wait_in_window(MPIR_Win * window, int rank)
{
    MPIDI_VC_t *lost = lost_member(window->comm_ptr);
    if (!lost)
        return wait_progress_engine();
    if (rank != MPI_ANY_SOURCE && is_lost(vc_of(window->comm_ptr, rank)))
        return MPID_nem_ferry_check_target(window, rank);

    bool is_doomed = false, is_in_doubt = false;
    FOR_EACH_TARGET(window, target) {
        MPIDI_VC_t *vc = vc_of(window->comm_ptr, target->target_rank);
        if ((rank != MPI_ANY_SOURCE && rank != target->target_rank) || is_finished(window, target))
            continue;
        if (is_lost(vc))
            lost = vc;
        if (is_lost(vc) || is_abandoned(target))
            is_doomed = true;
        else if (is_blocked(window, target))
            is_in_doubt = true;
        else if (target->num_pkts_wait_for_local_completion > 0 || target->sync.outstanding_acks > 0)
            return wait_progress_engine();
    }
    int error;
    if ((is_in_doubt || !is_doomed) && progress_within(DOUBT_SECONDS, &error))
        return error;
    FOR_EACH_TARGET(window, target)
        if ((rank == MPI_ANY_SOURCE || rank == target->target_rank) && is_blocked(window, target))
            abandon(window, target, lost);
    return window_error(lost);
}
