/* Lends a request's buffer to ferry, and completes the request. */

#pragma once

#include "ferry_datatype.h"

/* Where a buffer's bytes are. The start is null if they are scattered. */
FERRY_INLINE FerryBuffer locate_buffer(const void *buffer, MPI_Aint count, MPI_Datatype datatype)
{
    int is_contiguous;
    intptr_t size;
    MPI_Aint lower_bound;
    MPIR_Datatype *type;
    MPIDI_Datatype_get_info(count, datatype, is_contiguous, size, type, lower_bound);
    return (FerryBuffer) { is_contiguous ? (void *) ((uintptr_t) buffer + lower_bound) : NULL, size };
}

/* Makes a request's buffer ready for ferry, which return_buffer undoes. */
FERRY_INLINE FerryBuffer lend_buffer(MPIR_Request * request)
{
    FerryBuffer buffer = locate_buffer(request->dev.user_buf, request->dev.user_count, request->dev.datatype);
    our_request(request)->is_scattered = false;
    return buffer.start || !buffer.len ? buffer : scatter(request, 0, buffer.len);
}

FERRY_INLINE void return_buffer(MPIR_Request * request)
{
    if (our_request(request)->is_scattered)
        free_cursor(&our_request(request)->cursor);
}

/* The user may free a datatype while a request still needs it. */
FERRY_INLINE void hold_datatype(MPIR_Request * request)
{
    if (!HANDLE_IS_BUILTIN(request->dev.datatype)) {
        MPIR_Datatype_get_ptr(request->dev.datatype, request->dev.datatype_ptr);
        MPIR_Datatype_ptr_add_ref(request->dev.datatype_ptr);
    }
}

/* Completes a request that ferry has finished with. */
FERRY_INLINE int complete_request(MPIR_Request * request, int error)
{
    return_buffer(request);
    if (error)
        request->status.MPI_ERROR = error;
    return MPID_Request_complete(request);
}

/* A message that has yet to leave keeps its request open until the next poll, so that waiting for it does. */
FERRY_INLINE void hold_request(MPIR_Request ** list, MPIR_Request * request)
{
    our_request(request)->next = *list;
    *list = request;
}

static MPIR_Request *take_held(MPIR_Request ** list)
{
    MPIR_Request *request = *list;
    *list = our_request(request)->next;
    return request;
}
