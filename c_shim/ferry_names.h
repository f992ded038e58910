/* What the program calls its communicators, its windows and their members, for ferry's reports. Any thread may ask. */

#pragma once

#include "ferry_types.h"

/* By pair of contexts. An entry is cleared before ferry_detach, which waits for whoever reads the communicator. */
static const MPIR_Comm *_Atomic communicators[UINT16_MAX / 2 + 1];
/* The same, for the communicator that each window has to itself. */
static const MPIR_Win *_Atomic owners[UINT16_MAX / 2 + 1];

static void remember_communicator(const MPIR_Comm * comm)
{
    communicators[(uint16_t) comm->recvcontext_id / 2] = comm;
}

static void remember_window(const MPIR_Win * win)
{
    owners[(uint16_t) win->comm_ptr->recvcontext_id / 2] = win;
}

static void forget_communicator(const MPIR_Comm * comm)
{
    unsigned pair = (uint16_t) comm->recvcontext_id / 2;
    if (communicators[pair] == comm) {
        communicators[pair] = NULL;
        owners[pair] = NULL;
    }
}

/* Collectives run on parts of a communicator, which the program does not know of. */
static bool name_context(uint16_t context, char *name, size_t room)
{
    unsigned pair = (context & ~(MPIR_CONTEXT_SUBCOMM_MASK | MPIR_CONTEXT_IS_LOCALCOMM_MASK)) / 2;
    const MPIR_Comm *comm = communicators[pair];
    const MPIR_Win *win = owners[pair];
    if (comm && win && win->name[0])
        snprintf(name, room, "window %.*s", MPI_MAX_OBJECT_NAME, win->name);
    else if (comm && win)
        snprintf(name, room, "window %u (%d ranks)", 2 * pair, comm->remote_size);
    else if (comm && comm->name[0])
        snprintf(name, room, "%.*s", MPI_MAX_OBJECT_NAME, comm->name);
    else if (comm)
        snprintf(name, room, "communicator %d (%d ranks)", MPIR_CONTEXT_READ_FIELD(PREFIX, context), comm->remote_size);
    return comm;
}

static int32_t world_rank(uint16_t context, int32_t rank)
{
    const MPIR_Comm *comm = communicators[context / 2];
    const MPIDI_VC_t *vc = comm && rank >= 0 && rank < comm->remote_size ? vc_of(comm, rank) : NULL;
    return vc && vc->pg == MPIDI_Process.my_pg ? vc->pg_rank : -1;
}

static const char *collective_step(int32_t tag)
{
    static const char *const steps[] = {
        [MPIR_BARRIER_TAG] = "barrier",[MPIR_BCAST_TAG] = "broadcast",
        [MPIR_GATHER_TAG] = "gather",[MPIR_GATHERV_TAG] = "gatherv",
        [MPIR_SCATTER_TAG] = "scatter",[MPIR_SCATTERV_TAG] = "scatterv",
        [MPIR_ALLGATHER_TAG] = "allgather",[MPIR_ALLGATHERV_TAG] = "allgatherv",
        [MPIR_ALLTOALL_TAG] = "alltoall",[MPIR_ALLTOALLV_TAG] = "alltoallv",[MPIR_ALLTOALLW_TAG] = "alltoallw",
        [MPIR_REDUCE_TAG] = "reduce",[MPIR_ALLREDUCE_TAG] = "allreduce",[MPIR_REDUCE_SCATTER_TAG] = "reduce-scatter",
        [MPIR_SCAN_TAG] = "scan",[MPIR_EXSCAN_TAG] = "exscan",
    };
    return (size_t) tag < sizeof steps / sizeof *steps ? steps[tag] : NULL;
}
