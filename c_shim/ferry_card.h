/* Ferry's fields in a business card. */

#pragma once

#include "ferry_error.h"

#define CARD_KEY "ferry"
#define HOST_KEY "host"
#define MAX_BUSINESS_CARD 1024

/* Finds ferry's card among the fields of a business card or a port name. */
static int card_of(const char *business_card, char card[MPI_MAX_PORT_NAME])
{
    int result = MPL_str_get_string_arg(business_card, CARD_KEY, card, MPI_MAX_PORT_NAME);
    if (result == MPL_SUCCESS)
        return MPI_SUCCESS;
    return mpi_error(MPI_ERR_PORT, "\"%.40s\" %s", business_card, result == MPL_ERR_STR_TRUNCATED ?
                           "is too long for a business card" :
                           "is not a port name or business card of ferry's: every process must use one netmod");
}

static int look_up_card(MPIDI_PG_t * group, int rank, char card[MPI_MAX_PORT_NAME])
{
    char business_card[MAX_BUSINESS_CARD];
    int error = group->getConnInfo(rank, business_card, sizeof business_card, group);
    return error ? error : card_of(business_card, card);
}

/* Says who a process is, as in "rank 3 on node7". */
static void name_process(MPIDI_VC_t * vc, char *name, size_t room)
{
    char business_card[MAX_BUSINESS_CARD], host[MPI_MAX_PROCESSOR_NAME];
    if (is_temporary(vc)) {
        snprintf(name, room, "the connection to another job");
        return;
    }
    bool has_host = vc->pg->getConnInfo(vc->pg_rank, business_card, sizeof business_card, vc->pg) == MPI_SUCCESS &&
        MPL_str_get_string_arg(business_card, HOST_KEY, host, sizeof host) == MPL_SUCCESS;
    snprintf(name, room, "rank %d%s on %s", vc->pg_rank, vc->pg == MPIDI_Process.my_pg ? "" : " of another job",
             has_host ? host : "an unknown host");
}
