/* Receives and probes. */

#pragma once

#include "mtl_envelope.h"
#include "mtl_peer.h"
#include "mtl_request.h"

#include "ompi/message/message.h"

FERRY_INLINE void receive_ended(request_t * request, FerryStatus found)
{
    if (OPAL_UNLIKELY(found.size > request->convertor->local_size)) {
        found.size = request->convertor->local_size;
        status_of(request)->MPI_ERROR = MPI_ERR_TRUNCATE;
    }
    fill_status(status_of(request), request->envelope, found);
    complete(request);
}

static void receive_failed(request_t * request, int source)
{
    fill_status(status_of(request), request->envelope, (FerryStatus) { source, request->envelope.tag, 0 });
    fail(request);
}

static void cancel_receive(request_t * request)
{
    if (ferry_cancel_receive(request->envelope.context, request)) {
        status_of(request)->_cancelled = true;
        complete(request);
    }
}

static bool receive_depends_on(void *subject, void *endpoint)
{
    request_t *request = subject;
    peer_t *peer = endpoint;
    return !is_finalizing && peer->state != PEER_FINALIZED &&
        may_come_from(request->comm, request->envelope.source, peer);
}

static uint32_t receive_source(void *subject)
{
    request_t *request = subject;
    int source = request->envelope.source;
    ompi_proc_t *process = source == MPI_ANY_SOURCE ? NULL : ompi_group_peer_lookup_existing(request->comm->c_remote_group, source);
    peer_t *peer = process ? process->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_MTL] : NULL;
    return peer ? peer->id : FERRY_NO_PEER;
}

/* Like receive_depends_on, for a probe. What a lost peer has sent can still be received. */
FERRY_INLINE bool would_wait_in_vain(ompi_communicator_t * comm, int source)
{
    return OPAL_UNLIKELY(peers_lost) && may_come_from_the_lost(comm, source);
}

/* MPI_Recv takes its request from the stack, where the shim's part comes first. */
FERRY_INLINE bool is_blocking(const request_t * request)
{
    return (uintptr_t) request < (uintptr_t) request->base.ompi_req;
}

FERRY_INLINE bool receive_at_once(request_t * request, FerryBuffer data, FerryStatus * found)
{
    int source = request->envelope.source;
    return is_blocking(request) && source != MPI_ANY_SOURCE && !opal_using_threads() &&
        ferry_receive_next(peer_of(ompi_comm_peer_lookup(request->comm, source))->id, request->envelope, data, found);
}

FERRY_INLINE bool was_found(FerryFound outcome)
{
    require(outcome != FERRY_FOUND_STOPPED);
    return outcome == FERRY_FOUND_YES;
}

FERRY_INLINE void start_receive(ompi_communicator_t * comm, int source, int tag, opal_convertor_t * convertor,
                                mca_mtl_request_t * base)
{
    FerryEnvelope pattern = make_envelope(comm, source, tag);
    request_t *request = begin_request(base, comm, pattern, convertor);
    FerryBuffer data = locate_buffer(convertor);
    FerryStatus found;
    request->stage = STAGE_RECEIVING;
    lock();
    if (!is_blocking(request))
        guard_request(base->ompi_req, false);
    if (receive_at_once(request, data, &found) ||
        (!ferry_try_receive(pattern, data, request) && was_found(ferry_receive(pattern, data, request, &found))))
        receive_ended(request, found);
    else if (would_wait_in_vain(comm, source) && ferry_cancel_receive(pattern.context, request))
        receive_failed(request, source);
    unlock();
}

/* With a handle to fill in, it sets the message aside. */
static int probe(ompi_communicator_t * comm, FerryEnvelope pattern, size_t *handle, int *is_found, FerryStatus * found,
                 ompi_status_public_t * status)
{
    lock();
    *is_found = was_found(ferry_probe(pattern, handle, found));
    bool is_in_vain = !*is_found && would_wait_in_vain(comm, pattern.source);
    unlock();
    /* Open MPI makes no progress of its own in MPI_Iprobe. */
    if (!*is_found)
        opal_progress();
    else if (status != MPI_STATUS_IGNORE)
        fill_status(status, pattern, *found);
    return is_in_vain ? PEER_ERROR : OMPI_SUCCESS;
}

static int iprobe(mca_mtl_base_module_t * module, ompi_communicator_t * comm, int source, int tag, int *is_found,
                  ompi_status_public_t * status)
{
    return probe(comm, make_envelope(comm, source, tag), NULL, is_found, &(FerryStatus) { 0 }, status);
}

static int improbe(mca_mtl_base_module_t * module, ompi_communicator_t * comm, int source, int tag, int *is_found,
                   ompi_message_t ** message, ompi_status_public_t * status)
{
    size_t handle;
    FerryStatus found;
    int error = probe(comm, make_envelope(comm, source, tag), &handle, is_found, &found, status);
    *message = *is_found ? ompi_message_alloc() : MPI_MESSAGE_NULL;
    if (!*message)
        end_job("out of memory");
    if (*is_found) {
        /* The program may free the communicator before it receives the message. */
        OBJ_RETAIN(comm);
        (*message)->comm = comm;
        (*message)->peer = found.source;
        (*message)->count = found.size;
        (*message)->req_ptr = (void *) handle;
    }
    return error;
}

static void start_probed_receive(opal_convertor_t * convertor, ompi_message_t ** message, mca_mtl_request_t * base)
{
    ompi_communicator_t *comm = (*message)->comm;
    request_t *request = begin_request(base, comm, make_envelope(comm, (*message)->peer, MPI_ANY_TAG), convertor);
    size_t handle = (size_t) (*message)->req_ptr;
    FerryStatus found;
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    OBJ_RELEASE(comm);
    lock();
    guard_request(base->ompi_req, false);
    if (was_found(ferry_receive_probed(handle, locate_buffer(convertor), request, &found)))
        receive_ended(request, found);
    unlock();
}
