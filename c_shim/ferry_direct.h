/* MPICH's four commonest calls, which go straight to ferry where the peer is its own. */

#pragma once

#include "ferry_recv.h"
#include "ferry_send.h"

/* CH3's own, under the names that the patch gives them. */
__typeof__(MPID_Send) MPIDI_general_send;
__typeof__(MPID_Isend) MPIDI_general_isend;
__typeof__(MPID_Recv) MPIDI_general_recv;
__typeof__(MPID_Irecv) MPIDI_general_irecv;

/* `mode` is a context offset, with flags in later releases, and 0 for a program's own standard call. */
FERRY_INLINE bool is_direct(const MPIR_Comm * comm, int rank, int mode)
{
    return likely((mode | comm->revoked) == 0 && rank >= 0 && vc_of(comm, rank)->comm_ops &&
                  vc_of(comm, rank)->state == MPIDI_VC_STATE_ACTIVE);
}

__attribute__((flatten))
int MPID_Send(const void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm * comm, int mode,
              MPIR_Request ** request)
{
    if (!is_direct(comm, rank, mode))
        return MPIDI_general_send(buf, count, datatype, rank, tag, comm, mode, request);
    return blocking_send(vc_of(comm, rank), buf, count, datatype, rank, tag, comm, 0, request);
}

__attribute__((flatten))
int MPID_Isend(const void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm * comm, int mode,
               MPIR_Request ** request)
{
    if (!is_direct(comm, rank, mode))
        return MPIDI_general_isend(buf, count, datatype, rank, tag, comm, mode, request);
    return nonblocking_send(vc_of(comm, rank), buf, count, datatype, rank, tag, comm, 0, request);
}

/* Other threads, and transfers through shared memory, would wait for as long as ferry_receive_next does. */
int MPID_Recv(void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm * comm, int mode,
              MPI_Status * status, MPIR_Request ** request)
{
    FerryStatus found;
    FerryEnvelope pattern = { rank, tag, comm->recvcontext_id };
    if (!is_direct(comm, rank, mode) || !HANDLE_IS_BUILTIN(datatype) || MPIR_IS_THREADED || has_local_work() ||
        !ferry_receive_next(our_vc(vc_of(comm, rank))->peer, pattern, locate_buffer(buf, count, datatype), &found))
        return MPIDI_general_recv(buf, count, datatype, rank, tag, comm, mode, status, request);
    if (status != MPI_STATUS_IGNORE) {
        fill_status(status, found);
        MPIR_STATUS_SET_CANCEL_BIT(*status, FALSE);
    }
    *request = NULL;
    return MPI_SUCCESS;
}

__attribute__((flatten))
int MPID_Irecv(void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm * comm, int mode,
               MPIR_Request ** result)
{
    if (!is_direct(comm, rank, mode) || !HANDLE_IS_BUILTIN(datatype) || !buf)
        return MPIDI_general_irecv(buf, count, datatype, rank, tag, comm, mode, result);
    MPIR_Request *request;
    MPIDI_Request_create_rreq(request, unused, unused);
    *result = request;
    MPIR_Comm_add_ref(comm);
    request->comm = comm;
    request->dev.match.parts.rank = rank;
    request->dev.match.parts.tag = tag;
    request->dev.match.parts.context_id = comm->recvcontext_id;
    request->dev.user_buf = buf;
    request->dev.user_count = count;
    request->dev.datatype = datatype;
    FerryEnvelope pattern = { rank, tag, comm->recvcontext_id };
    FerryBuffer buffer = locate_buffer(buf, count, datatype);
    our_request(request)->is_scattered = false;
    our_request(request)->capacity = buffer.len;
    if (unlikely(!ferry_try_receive(pattern, buffer, request)))
        post(request);
    return MPI_SUCCESS;
}
