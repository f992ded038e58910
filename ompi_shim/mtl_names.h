/* What the program calls its communicators and their members, for ferry's reports. Any thread may ask. */

#pragma once

#include "mtl_types.h"

#include "ompi/mca/coll/base/coll_tags.h"

/* By id. An entry is cleared before ferry_detach, which waits for whoever reads the communicator. */
static ompi_communicator_t *_Atomic communicators[UINT16_MAX / 2 + 1];

static bool name_context(uint16_t context, char *name, size_t room)
{
    ompi_communicator_t *comm = communicators[context / 2];
    if (comm && comm->c_flags & OMPI_COMM_NAMEISSET)
        snprintf(name, room, "%.*s", MPI_MAX_OBJECT_NAME, comm->c_name);
    else if (comm)
        snprintf(name, room, "communicator %d (%d ranks)", context / 2, comm->c_remote_group->grp_proc_count);
    return comm;
}

static int32_t world_rank(uint16_t context, int32_t rank)
{
    ompi_communicator_t *comm = communicators[context / 2];
    if (!comm || rank < 0 || rank >= comm->c_remote_group->grp_proc_count)
        return -1;
    opal_process_name_t process = ompi_group_get_proc_name(comm->c_remote_group, rank);
    return process.jobid == OMPI_PROC_MY_NAME->jobid ? (int32_t) process.vpid : -1;
}

/* The tag is as it travels: inverted. */
static const char *collective_step(int32_t tag)
{
#define STEP(name) [~MCA_COLL_BASE_TAG_##name]
    static const char *const steps[] = {
        STEP(BARRIER) = "barrier", STEP(BCAST) = "broadcast",
        STEP(GATHER) = "gather", STEP(GATHERV) = "gatherv",
        STEP(SCATTER) = "scatter", STEP(SCATTERV) = "scatterv",
        STEP(ALLGATHER) = "allgather", STEP(ALLGATHERV) = "allgatherv",
        STEP(ALLTOALL) = "alltoall", STEP(ALLTOALLV) = "alltoallv", STEP(ALLTOALLW) = "alltoallw",
        STEP(REDUCE) = "reduce", STEP(ALLREDUCE) = "allreduce", STEP(REDUCE_SCATTER) = "reduce-scatter",
        STEP(SCAN) = "scan", STEP(EXSCAN) = "exscan",
    };
#undef STEP
    return (size_t) tag < sizeof steps / sizeof *steps ? steps[tag] : NULL;
}
