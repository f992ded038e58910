/* Receives, probes, and the communicators whose queues they use. */

#pragma once

#include "ferry_names.h"
#include "ferry_request.h"
#include "ferry_peer.h"

/* Point-to-point messages use a communicator's context id, and collectives the next one. */
#define CONTEXTS_PER_COMM 2

static void for_each_context(const MPIR_Comm * comm, void (*act)(uint16_t))
{
    if (!MPIR_CONTEXT_READ_FIELD(DYNAMIC_PROC, comm->recvcontext_id))
        for (int offset = 0; offset < CONTEXTS_PER_COMM; offset++)
            act(comm->recvcontext_id + offset);
}

static int comm_created(MPIR_Comm * comm, void *unused ATTRIBUTE((unused)))
{
    if (!MPIR_CONTEXT_READ_FIELD(DYNAMIC_PROC, comm->recvcontext_id))
        remember_communicator(comm);
    for_each_context(comm, ferry_attach);
    return MPI_SUCCESS;
}

static int comm_destroyed(MPIR_Comm * comm, void *unused ATTRIBUTE((unused)))
{
    forget_communicator(comm);
    for_each_context(comm, ferry_detach);
    membership_changes++;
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
    if (comm->node_comm)
        MPID_nem_ferry_revoke(comm->node_comm);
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

static uint32_t receive_source(void *subject)
{
    MPIR_Request *request = subject;
    int source = request->dev.match.parts.rank;
    return source == MPI_ANY_SOURCE ? FERRY_NO_PEER : our_vc(vc_of(request->comm, source))->peer;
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
    bool is_named = source >= 0 && source < comm->remote_size;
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

static bool withdraw(MPIR_Request * request)
{
    return ferry_cancel_receive(request->dev.match.parts.context_id, request);
}

static int finish_posting(MPIR_Request * request, FerryFound found, const FerryStatus * status)
{
    if (found == FERRY_FOUND_YES)
        return receive_ended(request, *status);
    int source = request->dev.match.parts.rank;
    if (found == FERRY_FOUND_STOPPED)
        return complete_request(request, stop_error());
    return lost_source(request->comm, source) && withdraw(request) ? receive_failed(request, source) : MPI_SUCCESS;
}

static __attribute__((noinline)) int post(MPIR_Request * request)
{
    FerryStatus status;
    return finish_posting(request, ferry_receive(pattern_of(request), lend(request), request, &status), &status);
}

FERRY_INLINE MPIR_Request *new_receive(void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag,
                                       MPIR_Comm * comm, int context_offset)
{
    MPIR_Request *request;
    MPIDI_Request_create_rreq(request, unused, unused);
    MPIR_Comm_add_ref(comm);
    request->comm = comm;
    request->dev.match.parts.rank = rank;
    request->dev.match.parts.tag = tag;
    request->dev.match.parts.context_id = comm->recvcontext_id + context_offset;
    request->dev.user_buf = buf;
    request->dev.user_count = count;
    request->dev.datatype = datatype;
    return request;
}

/* Does nothing to one that has been matched. */
static int cancel_receive(MPIR_Request * request)
{
    if (!withdraw(request))
        return MPI_SUCCESS;
    MPIR_STATUS_SET_CANCEL_BIT(request->status, TRUE);
    MPIR_STATUS_SET_COUNT(request->status, 0);
    return complete_request(request, MPI_SUCCESS);
}

static int probe_error(const MPIR_Comm * comm, int source, int context_offset)
{
    if (comm->revoked && context_offset == 0)
        return mpi_error(MPIX_ERR_REVOKED, "the communicator was revoked");
    MPIDI_VC_t *lost = lost_source(comm, source);
    return lost ? peer_error(lost, "probing") : MPI_SUCCESS;
}

/* With a message to fill in, it is a matched probe. */
static int probe(int source, int tag, MPIR_Comm * comm, int context_offset, int *flag, MPIR_Request ** message,
                 MPI_Status * status)
{
    FerryStatus found;
    size_t handle;
    FerryEnvelope pattern = make_pattern(source, tag, comm->recvcontext_id + context_offset);
    FerryFound outcome = ferry_probe(pattern, message ? &handle : NULL, &found);
    *flag = outcome == FERRY_FOUND_YES;
    if (!*flag)
        return outcome == FERRY_FOUND_NO ? probe_error(comm, source, context_offset) : stop_error();
    if (found.source >= comm->remote_size)
        return mpi_error(MPI_ERR_OTHER, "a message claims to be from rank %d, which is no peer", found.source);
    if (status != MPI_STATUS_IGNORE) {
        fill_status(status, found);
        MPIR_STATUS_SET_CANCEL_BIT(*status, FALSE);
    }
    if (message) {
        *message = new_receive(NULL, 0, MPI_BYTE, found.source, found.tag, comm, context_offset);
        (*message)->kind = MPIR_REQUEST_KIND__MPROBE;
        fill_status(&(*message)->status, found);
        our_request(*message)->probed = handle;
    }
    return MPI_SUCCESS;
}

static int imrecv(MPIDI_VC_t * vc ATTRIBUTE((unused)), MPIR_Request * request)
{
    FerryStatus status;
    hold_datatype(request);
    FerryFound found = ferry_receive_probed(our_request(request)->probed, lend(request), request, &status);
    return finish_posting(request, found, &status);
}
