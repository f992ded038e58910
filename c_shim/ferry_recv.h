/* Receives, probes, and the communicators whose queues they use.
 *
 * A receive that names a ferry peer is in ferry's queues alone. One from any source is in CH3's list as well,
 * and whichever side matches it takes it out of the other at once. */

#pragma once

#include "ferry_request.h"
#include "ferry_peer.h"

/* Point-to-point messages use a communicator's context id, and collectives the next one. */
#define CONTEXTS_PER_COMM 2

/* What a communicator's netmod_priv points to, once it is known. */
static char has_ferry_peers, has_none;

static bool uses_ferry(MPIR_Comm * comm)
{
    if (!comm->dev.ch.netmod_priv) {
        comm->dev.ch.netmod_priv = &has_none;
        for (int rank = 0; rank < comm->remote_size; rank++)
            if (vc_of(comm, rank)->comm_ops)
                comm->dev.ch.netmod_priv = &has_ferry_peers;
    }
    return comm->dev.ch.netmod_priv == &has_ferry_peers;
}

static void for_each_context(const MPIR_Comm * comm, void (*act)(uint16_t))
{
    if (!MPIR_CONTEXT_READ_FIELD(DYNAMIC_PROC, comm->recvcontext_id))
        for (int offset = 0; offset < CONTEXTS_PER_COMM; offset++)
            act(comm->recvcontext_id + offset);
}

static int comm_created(MPIR_Comm * comm, void *unused ATTRIBUTE((unused)))
{
    comm->dev.ch.netmod_priv = NULL;
    for_each_context(comm, ferry_attach);
    return MPI_SUCCESS;
}

static int comm_destroyed(MPIR_Comm * comm, void *unused ATTRIBUTE((unused)))
{
    for_each_context(comm, ferry_detach);
    return MPI_SUCCESS;
}

/* Agreement and shrinking must still work on a revoked communicator. */
FERRY_HOOK void MPID_nem_ferry_revoke(MPIR_Comm * comm)
{
    int32_t spared[] = { MPIR_AGREE_TAG, MPIR_AGREE_TAG | MPIR_TAG_COLL_BIT,
        MPIR_SHRINK_TAG, MPIR_SHRINK_TAG | MPIR_TAG_COLL_BIT
    };
    ferry_revoke(comm->recvcontext_id, spared, 0);
    ferry_revoke(comm->recvcontext_id + 1, spared, sizeof spared / sizeof *spared);
    if (comm->node_roots_comm)
        MPID_nem_ferry_revoke(comm->node_roots_comm);
}

FERRY_INLINE FerryEnvelope pattern_of(const MPIR_Request * request)
{
    return make_pattern(request->dev.match.parts.rank, request->dev.match.parts.tag,
                          request->dev.match.parts.context_id);
}

static void fill_status(MPI_Status * status, FerryStatus found)
{
    status->MPI_SOURCE = found.source;
    status->MPI_TAG = found.tag;
    MPIR_STATUS_SET_COUNT(*status, found.size);
}

static int receive_ended(MPIR_Request * request, FerryStatus status)
{
    ferry_request_t *own = our_request(request);
    int error = MPI_SUCCESS;
    if (status.size > own->capacity) {
        error = mpi_error(MPI_ERR_TRUNCATE, "a message of %zu bytes from rank %d with tag %d was truncated "
                                "to fit a buffer of %zu", status.size, status.source, status.tag, own->capacity);
        status.size = own->capacity;
    } else if (own->is_scattered && (size_t) own->cursor.offset != status.size) {
        error = mpi_error(MPI_ERR_TYPE, "a message of %zu bytes from rank %d ends inside an element of "
                                "the receive's datatype", status.size, status.source);
        status.size = own->cursor.offset;
    }
    fill_status(&request->status, status);
    return complete_request(request, error);
}

static bool has_member(const MPIR_Comm * comm, const MPIDI_VC_t * vc)
{
    for (int rank = 0; rank < comm->remote_size; rank++)
        if (vc_of(comm, rank) == vc)
            return true;
    return false;
}

/* With fault tolerance on, MPICH has its own rules for wildcards. Without, one could wait for ever. */
static bool depends_on(const MPIR_Comm * comm, int source, const MPIDI_VC_t * vc)
{
    return source == MPI_ANY_SOURCE ? !MPIR_CVAR_ENABLE_FT && has_member(comm, vc) : vc_of(comm, source) == vc;
}

static bool receive_depends_on(void *subject, void *endpoint)
{
    MPIR_Request *request = subject;
    return depends_on(request->comm, request->dev.match.parts.rank, endpoint);
}

/* The failed process that a receive or probe would wait for in vain, if there is one. */
static MPIDI_VC_t *lost_source(const MPIR_Comm * comm, int source)
{
    if (source != MPI_ANY_SOURCE)
        return is_lost(vc_of(comm, source)) ? vc_of(comm, source) : NULL;
    return MPIR_CVAR_ENABLE_FT ? NULL : lost_member(comm);
}

static int receive_failed(MPIR_Request * request, int source)
{
    MPIR_Comm *comm = request->comm;
    bool is_named = source >= 0 && source < comm->remote_size && vc_of(comm, source)->comm_ops;
    MPIDI_VC_t *vc = is_named ? vc_of(comm, source) : lost_source(comm, MPI_ANY_SOURCE);
    fill_status(&request->status, (FerryStatus) { is_named ? source : MPI_ANY_SOURCE, request->dev.match.parts.tag, 0 });
    return complete_request(request, vc ? peer_error(vc, "receiving from") :
                          mpi_error(MPIX_ERR_PROC_FAILED, "a receive failed, as its sender has"));
}

FERRY_INLINE FerryBuffer lend(MPIR_Request * request)
{
    FerryBuffer buffer = lend_buffer(request);
    our_request(request)->capacity = buffer.len;
    return buffer;
}

static void claim_wildcard(void *request)
{
    our_request(request)->is_claimed = true;
    MPIDI_CH3U_Recvq_DP(request);
}

static int finish_posting(MPIR_Request * request, FerryFound found, const FerryStatus * status)
{
    if (found == FERRY_FOUND_YES)
        return receive_ended(request, *status);
    int source = request->dev.match.parts.rank;
    bool is_stopped = found == FERRY_FOUND_STOPPED;
    if (!is_stopped && !(lost_source(request->comm, source) && ferry_cancel_receive(pattern_of(request), request)))
        return MPI_SUCCESS;
    if (source == MPI_ANY_SOURCE)
        claim_wildcard(request);
    return is_stopped ? complete_request(request, stop_error()) : receive_failed(request, source);
}

static __attribute__((noinline)) int post(MPIR_Request * request)
{
    FerryStatus status;
    return finish_posting(request, ferry_receive(pattern_of(request), lend(request), request, &status), &status);
}

static int recv_posted(MPIDI_VC_t * vc, MPIR_Request * request)
{
    FerryEnvelope pattern = { request->dev.match.parts.rank, request->dev.match.parts.tag, request->dev.match.parts.context_id };
    bool is_plain = HANDLE_IS_BUILTIN(request->dev.datatype) && request->dev.user_buf && !our_vc(vc)->loss;
    return is_plain && ferry_try_receive(pattern, lend(request), request) ? MPI_SUCCESS : post(request);
}

static void wildcard_posted(MPIR_Request * request)
{
    our_request(request)->is_claimed = false;
    if (uses_ferry(request->comm))
        post(request);
}

/* Surrenders the receive: one that ferry has matched is no longer in CH3's list. After a panic it may have failed, and
 * nothing must match it. */
static int wildcard_dequeued(MPIR_Request * request)
{
    if (uses_ferry(request->comm) && !our_request(request)->is_claimed) {
        ferry_cancel_receive(pattern_of(request), request);
        return_buffer(request);
    }
    return has_stopped;
}

/* The receive is not in CH3's list, so it is completed here, and CH3 is always told that it is too late. */
static int cancel_recv(MPIDI_VC_t * vc ATTRIBUTE((unused)), MPIR_Request * request)
{
    if (ferry_cancel_receive(pattern_of(request), request)) {
        MPIR_STATUS_SET_CANCEL_BIT(request->status, TRUE);
        MPIR_STATUS_SET_COUNT(request->status, 0);
        complete_request(request, MPI_SUCCESS);
    }
    return 1;
}

static int probe(int source, int tag, MPIR_Comm * comm, int context_offset, size_t *handle, int *flag,
                 FerryStatus * status)
{
    FerryEnvelope pattern = make_pattern(source, tag, comm->recvcontext_id + context_offset);
    FerryFound found = uses_ferry(comm) ? ferry_probe(pattern, handle, status) : FERRY_FOUND_NO;
    /* CH3 makes progress itself only for a wildcard. */
    if (found == FERRY_FOUND_NO && source != MPI_ANY_SOURCE) {
        int error = MPID_Progress_poke();
        if (error)
            return error;
        found = ferry_probe(pattern, handle, status);
    }
    *flag = found == FERRY_FOUND_YES;
    if (found != FERRY_FOUND_NO)
        return *flag ? MPI_SUCCESS : stop_error();
    if (comm->revoked && context_offset == 0)
        return mpi_error(MPIX_ERR_REVOKED, "the communicator was revoked");
    MPIDI_VC_t *lost = lost_source(comm, source);
    return lost ? peer_error(lost, "probing") : MPI_SUCCESS;
}

static int iprobe(MPIDI_VC_t * vc ATTRIBUTE((unused)), int source, int tag, MPIR_Comm * comm, int context_offset,
                 int *flag, MPI_Status * status)
{
    FerryStatus found;
    int error = probe(source, tag, comm, context_offset, NULL, flag, &found);
    if (!error && *flag && status != MPI_STATUS_IGNORE) {
        fill_status(status, found);
        MPIR_STATUS_SET_CANCEL_BIT(*status, FALSE);
    }
    return error;
}

/* CH3 sets the request's kind, and copies its status out. */
static int improbe(MPIDI_VC_t * vc ATTRIBUTE((unused)), int source, int tag, MPIR_Comm * comm, int context_offset,
                  int *flag, MPIR_Request ** message, MPI_Status * status ATTRIBUTE((unused)))
{
    FerryStatus found;
    size_t handle;
    int error = probe(source, tag, comm, context_offset, &handle, flag, &found);
    if (error || !*flag)
        return error;
    if (found.source >= comm->remote_size || !vc_of(comm, found.source)->comm_ops)
        return mpi_error(MPI_ERR_OTHER, "a message claims to be from rank %d, which is no peer", found.source);

    MPIR_Request *request;
    MPIDI_Request_create_rreq(request, unused, unused);
    request->comm = comm;
    MPIR_Comm_add_ref(comm);
    request->dev.match.parts.rank = found.source;
    request->dev.match.parts.tag = found.tag;
    request->dev.match.parts.context_id = comm->recvcontext_id + context_offset;
    fill_status(&request->status, found);
    our_request(request)->probed = handle;
    *message = request;
    return MPI_SUCCESS;
}

static int imrecv(MPIDI_VC_t * vc ATTRIBUTE((unused)), MPIR_Request * request)
{
    FerryStatus status;
    hold_datatype(request);
    FerryFound found = ferry_receive_probed(our_request(request)->probed, lend(request), request, &status);
    return finish_posting(request, found, &status);
}
