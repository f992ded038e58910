/* Has nemesis start and end as if this rank had its node to itself. It then makes no shared memory, and hands every
 * peer to ferry. The rest of MPICH still knows the node's ranks. */

#pragma once

#include "ferry_types.h"

/* What nemesis is not told. */
static struct {
    int size, rank, id;
} node;

static void hide_node(MPIDI_VC_t * own)
{
    node.size = MPIR_Process.local_size;
    node.rank = MPIR_Process.local_rank;
    node.id = own->node_id;
    MPIR_Process.local_size = 1;
    MPIR_Process.local_rank = 0;
    own->node_id = -1;
}

static int show_node(MPIDI_VC_t * own, int error)
{
    MPIR_Process.local_size = node.size;
    MPIR_Process.local_rank = node.rank;
    own->node_id = node.id;
    return error;
}

FERRY_HOOK int MPID_nem_ferry_init_alone(int rank, MPIDI_PG_t * group, int has_parent)
{
    if (MPID_nem_choose_netmod() != MPI_SUCCESS || MPID_nem_netmod_func != &MPIDI_nem_ferry_funcs)
        return MPID_nem_init(rank, group, has_parent);
    hide_node(&group->vct[rank]);
    return show_node(&group->vct[rank], MPID_nem_init(rank, group, has_parent));
}

FERRY_HOOK int MPID_nem_ferry_finalize_alone(void)
{
    if (MPID_nem_netmod_func != &MPIDI_nem_ferry_funcs)
        return MPID_nem_finalize();
    MPIDI_VC_t *own = &MPIDI_Process.my_pg->vct[MPIDI_Process.my_pg_rank];
    hide_node(own);
    return show_node(own, MPID_nem_finalize());
}
