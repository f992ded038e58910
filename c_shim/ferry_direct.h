/* The calls that go straight to ferry: the commonest, and those that would use CH3's queues. */

#pragma once

#include "ferry_progress.h"

/* CH3's own, under the names that the patch gives them. */
__typeof__(MPID_Send) MPIDI_general_send;
__typeof__(MPID_Isend) MPIDI_general_isend;
__typeof__(MPID_Recv) MPIDI_general_recv;
__typeof__(MPID_Irecv) MPIDI_general_irecv;
__typeof__(MPID_Iprobe) MPIDI_general_iprobe;
__typeof__(MPID_Improbe) MPIDI_general_improbe;
__typeof__(MPID_Probe) MPIDI_general_probe;
__typeof__(MPID_Mprobe) MPIDI_general_mprobe;
__typeof__(MPID_Cancel_recv) MPIDI_general_cancel_recv;
__typeof__(MPIDI_Isend_self) MPIDI_general_isend_self;

/* `mode` is a context offset, with flags above it in later releases, and 0 for a program's own standard call. */
#define CONTEXT_OFFSET(mode) ((mode) & 1)

FERRY_INLINE bool is_direct(const MPIR_Comm * comm, int rank, int mode)
{
    return likely((mode | comm->revoked) == 0 && rank >= 0 && vc_of(comm, rank)->comm_ops &&
                  vc_of(comm, rank)->state == MPIDI_VC_STATE_ACTIVE);
}

/* CH3 is left to refuse what a revoked communicator does not allow. */
static bool may_receive(const MPIR_Comm * comm, int rank, int tag)
{
    int plain_tag = MPIR_TAG_MASK_ERROR_BITS(tag & ~MPIR_TAG_COLL_BIT);
    return is_ours(comm, rank) && (!comm->revoked || plain_tag == MPIR_AGREE_TAG || plain_tag == MPIR_SHRINK_TAG);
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

int MPIDI_Isend_self(SEND_PARAMETERS, int type, MPIR_Request ** request)
{
    MPIDI_VC_t *vc = vc_of(comm, rank);
    if (!vc->comm_ops)
        return MPIDI_general_isend_self(SEND_ARGUMENTS, type, request);
    if (vc->state == MPIDI_VC_STATE_INACTIVE)
        MPIDI_CHANGE_VC_STATE(vc, ACTIVE);
    return (type == MPIDI_REQUEST_TYPE_SSEND ? synchronous_send : nonblocking_send) (vc, SEND_ARGUMENTS, request);
}

static __attribute__((noinline))
int receive_any_way(void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm * comm, int mode,
                    MPIR_Request ** result)
{
    if (!may_receive(comm, rank, tag))
        return MPIDI_general_irecv(buf, count, datatype, rank, tag, comm, mode, result);
    MPIR_Request *request = *result = new_receive(buf, count, datatype, rank, tag, comm, CONTEXT_OFFSET(mode));
    hold_datatype(request);
    return post(request);
}

__attribute__((flatten))
int MPID_Irecv(void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm * comm, int mode,
               MPIR_Request ** result)
{
    if (!is_direct(comm, rank, mode) || !HANDLE_IS_BUILTIN(datatype) || !buf)
        return receive_any_way(buf, count, datatype, rank, tag, comm, mode, result);
    MPIR_Request *request = *result = new_receive(buf, count, datatype, rank, tag, comm, 0);
    FerryEnvelope pattern = { rank, tag, comm->recvcontext_id };
    FerryBuffer buffer = locate_buffer(buf, count, datatype);
    our_request(request)->is_scattered = false;
    our_request(request)->capacity = buffer.len;
    if (unlikely(!ferry_try_receive(pattern, buffer, request)))
        post(request);
    return MPI_SUCCESS;
}

/* Other threads would wait for as long as ferry_receive_next does. */
int MPID_Recv(void *buf, MPI_Aint count, MPI_Datatype datatype, int rank, int tag, MPIR_Comm * comm, int mode,
              MPI_Status * status, MPIR_Request ** request)
{
    FerryStatus found;
    FerryEnvelope pattern = { rank, tag, comm->recvcontext_id };
    if (!is_direct(comm, rank, mode) || !HANDLE_IS_BUILTIN(datatype) || MPIR_IS_THREADED ||
        !ferry_receive_next(our_vc(vc_of(comm, rank))->peer, pattern, locate_buffer(buf, count, datatype), &found))
        return MPID_Irecv(buf, count, datatype, rank, tag, comm, mode, request);
    if (status != MPI_STATUS_IGNORE) {
        fill_status(status, found);
        MPIR_STATUS_SET_CANCEL_BIT(*status, FALSE);
    }
    *request = NULL;
    return MPI_SUCCESS;
}

/* A receive from MPI_PROC_NULL has no communicator. */
int MPID_Cancel_recv(MPIR_Request * request)
{
    if (!request->comm)
        return MPI_SUCCESS;
    return is_ours(request->comm, request->dev.match.parts.rank) ? cancel_receive(request) :
        MPIDI_general_cancel_recv(request);
}

/* Without a flag to fill in, it waits. With a message to fill in, it is a matched probe. */
static int probe_and_poll(int source, int tag, MPIR_Comm * comm, int mode, int *flag, MPIR_Request ** message,
                          MPI_Status * status)
{
    int is_found = false, error = MPI_SUCCESS;
    for (bool has_polled = false; !error; has_polled = true) {
        error = probe(source, tag, comm, CONTEXT_OFFSET(mode), &is_found, message, status);
        if (error || is_found || (flag && has_polled))
            break;
        error = flag ? MPID_nem_ferry_test_progress(false) : wait_for_news();
    }
    if (flag)
        *flag = is_found;
    return error;
}

int MPID_Probe(int source, int tag, MPIR_Comm * comm, int mode, MPI_Status * status)
{
    return may_receive(comm, source, tag) ? probe_and_poll(source, tag, comm, mode, NULL, NULL, status) :
        MPIDI_general_probe(source, tag, comm, mode, status);
}

int MPID_Iprobe(int source, int tag, MPIR_Comm * comm, int mode, int *flag, MPI_Status * status)
{
    return may_receive(comm, source, tag) ? probe_and_poll(source, tag, comm, mode, flag, NULL, status) :
        MPIDI_general_iprobe(source, tag, comm, mode, flag, status);
}

int MPID_Mprobe(int source, int tag, MPIR_Comm * comm, int mode, MPIR_Request ** message, MPI_Status * status)
{
    *message = NULL;
    return may_receive(comm, source, tag) ? probe_and_poll(source, tag, comm, mode, NULL, message, status) :
        MPIDI_general_mprobe(source, tag, comm, mode, message, status);
}

int MPID_Improbe(int source, int tag, MPIR_Comm * comm, int mode, int *flag, MPIR_Request ** message,
                 MPI_Status * status)
{
    *message = NULL;
    return may_receive(comm, source, tag) ? probe_and_poll(source, tag, comm, mode, flag, message, status) :
        MPIDI_general_improbe(source, tag, comm, mode, flag, message, status);
}
