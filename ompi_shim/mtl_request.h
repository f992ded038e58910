/* The start and the end of any request. */

#pragma once

#include "mtl_datatype.h"
#include "mtl_handover.h"

/* Since the last poll. */
static bool has_completed;

FERRY_INLINE ompi_status_public_t *status_of(request_t * request)
{
    return &request->base.ompi_req->req_status;
}

/* Open MPI leaves the shim's part of a request as it was. */
FERRY_INLINE request_t *begin_request(mca_mtl_request_t * base, ompi_communicator_t * comm, FerryEnvelope envelope,
                                      opal_convertor_t * convertor)
{
    request_t *request = (request_t *) base;
    request->comm = comm;
    request->envelope = envelope;
    request->convertor = convertor;
    request->cursor = NULL;
    request->stage = STAGE_BEYOND_RECALL;
    status_of(request)->MPI_ERROR = MPI_SUCCESS;
    return request;
}

/* Lets go of the lock meanwhile. The request may be freed or reused before this returns. */
FERRY_INLINE void complete(request_t * request)
{
    if (request->cursor)
        free_cursor(request->cursor);
    request->stage = STAGE_BEYOND_RECALL;
    unlock();
    hand_over(&request->base);
    lock();
    has_completed = true;
    if (flags.wants_sleep && opal_using_threads())
        ferry_rouse();
}

__attribute__((cold))
static void fail(request_t * request)
{
    status_of(request)->MPI_ERROR = PEER_ERROR;
    complete(request);
}
