/* Open MPI's collectives send with negative tags on the user's communicator, which MPI_ANY_TAG must not match. So each
 * communicator gets two of ferry's contexts, and those tags travel inverted on the odd one. */

#pragma once

#include "mtl_names.h"

#define MAX_COMMUNICATOR_ID (UINT16_MAX / 2)

_Static_assert(MPI_ANY_SOURCE == FERRY_ANY && MPI_ANY_TAG == FERRY_ANY, "wildcards need no translation");

FERRY_INLINE uint32_t user_context(ompi_communicator_t * comm)
{
    return 2 * COMMUNICATOR_ID(comm);
}

FERRY_INLINE FerryEnvelope make_envelope(ompi_communicator_t * comm, int source, int tag)
{
    bool is_internal = tag < MPI_ANY_TAG;
    FerryEnvelope envelope = {.context = user_context(comm) + is_internal };
    /* Both travel in one register. Set singly, they would meet on the stack, and stall the load. */
    int32_t source_and_tag __attribute__((vector_size(8))) = { source, is_internal ? ~tag : tag };
    memcpy(&envelope, &source_and_tag, sizeof source_and_tag);
    return envelope;
}

FERRY_INLINE void fill_status(ompi_status_public_t * status, FerryEnvelope pattern, FerryStatus found)
{
    status->MPI_SOURCE = found.source;
    status->MPI_TAG = pattern.context % 2 ? ~found.tag : found.tag;
    status->_ucount = found.size;
    status->_cancelled = false;
}

static int add_comm(mca_mtl_base_module_t * module, ompi_communicator_t * comm)
{
    lock();
    communicators[COMMUNICATOR_ID(comm)] = comm;
    ferry_attach(user_context(comm));
    ferry_attach(user_context(comm) + 1);
    unlock();
    return OMPI_SUCCESS;
}

static int del_comm(mca_mtl_base_module_t * module, ompi_communicator_t * comm)
{
    lock();
    communicators[COMMUNICATOR_ID(comm)] = NULL;
    ferry_detach(user_context(comm));
    ferry_detach(user_context(comm) + 1);
    unlock();
    return OMPI_SUCCESS;
}
