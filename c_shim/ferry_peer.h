/* Keeps MPICH's virtual connections in step with ferry's peers. */

#pragma once

#include "ferry_card.h"

static int connections_opened;

/* The VCs that have been asked to close without ever having been contacted. */
static MPIDI_VC_t *closing;

/* Takes the oldest fetch off a peer's list, with the list's reference to it. */
static MPIR_Request *take_fetch(ferry_vc_t * own)
{
    MPIR_Request *fetch = own->first_fetch;
    own->first_fetch = our_request(fetch)->next;
    return fetch;
}

static void forget(MPIDI_VC_t * vc)
{
    ferry_vc_t *own = our_vc(vc);
    if (own->peer != FERRY_NO_PEER)
        ferry_forget(own->peer);
    own->peer = FERRY_NO_PEER;
    own->is_open = own->is_needed = false;
    own->early_sends = 0;
    while (own->first_fetch)
        MPIR_Request_free(take_fetch(own));
}

static int vc_destroy(MPIDI_VC_t * vc)
{
    if (our_vc(vc)->peer != FERRY_SELF)
        forget(vc);
    MPL_free(our_vc(vc)->loss);
    our_vc(vc)->loss = NULL;
    return MPI_SUCCESS;
}

/* An active VC takes part in CH3's closing protocol, as any that has a connection must. */
static void bind_peer(void *endpoint, uint32_t peer)
{
    MPIDI_VC_t *vc = endpoint;
    our_vc(vc)->peer = peer;
    if (vc->state == MPIDI_VC_STATE_INACTIVE)
        MPIDI_CHANGE_VC_STATE(vc, ACTIVE);
}

static int dial(MPIDI_VC_t * vc, const char *card, int port_tag)
{
    MPIDI_PG_t *world = MPIDI_Process.my_pg;
    bool is_neighbour = vc->pg == world && vc->node_id == world->vct[MPIDI_Process.my_pg_rank].node_id;
    uint32_t peer = ferry_connect(vc, vc->pg == world ? vc->pg_rank : -1, card, port_tag, is_neighbour);
    if (peer == FERRY_NO_PEER)
        return mpi_error(is_temporary(vc) ? MPI_ERR_PORT : MPI_ERR_OTHER, "%s", ferry_error());
    bind_peer(vc, peer);
    return MPI_SUCCESS;
}

/* Gives a VC a peer, connecting on first use, for something that may come to nothing. */
static int try_contact(MPIDI_VC_t * vc, const char *operation)
{
    char card[MPI_MAX_PORT_NAME];
    if (our_vc(vc)->peer != FERRY_NO_PEER)
        return MPI_SUCCESS;
    if (our_vc(vc)->loss || is_temporary(vc))
        return peer_error(vc, operation);
    int error = look_up_card(vc->pg, vc->pg_rank, card);
    return error ? error : dial(vc, card, -1);
}

static int contact(MPIDI_VC_t * vc, const char *operation)
{
    our_vc(vc)->is_needed = true;
    return try_contact(vc, operation);
}

static int connect_to_root(const char *port_name, MPIDI_VC_t * vc)
{
    char card[MPI_MAX_PORT_NAME];
    int tag = 0, error = card_of(port_name, card);
    if (!error)
        error = MPIDI_GetTagFromPort(port_name, &tag);
    if (!error && tag < 0)
        error = mpi_error(MPI_ERR_PORT, "the port name has a negative tag");
    our_vc(vc)->is_needed = true;
    return error ? error : dial(vc, card, tag);
}

static FerryIdentity identify_caller(const char *group_id, uint32_t number, void **endpoint, uint32_t * peer)
{
    MPIDI_VC_t *vc;
    if (group_id) {
        MPIDI_PG_t *group;
        MPIDI_PG_Find((void *) group_id, &group);
        if (!group)
            return FERRY_IDENTITY_UNKNOWN;
        if (number >= (uint32_t) group->size)
            return FERRY_IDENTITY_FINISHED;
        vc = &group->vct[number];
        if (our_vc(vc)->peer == FERRY_SELF || our_vc(vc)->loss || (group->finalize && our_vc(vc)->peer == FERRY_NO_PEER))
            return FERRY_IDENTITY_FINISHED;
    } else {
        vc = MPL_malloc(sizeof *vc, MPL_MEM_ADDRESS);
        if (!vc)
            return FERRY_IDENTITY_FINISHED;
        MPIDI_VC_Init(vc, NULL, 0);
        vc->port_name_tag = (int) number;
        our_vc(vc)->is_unannounced = true;
    }
    *endpoint = vc;
    *peer = our_vc(vc)->peer;
    return FERRY_IDENTITY_KNOWN;
}

static int peer_opened(MPIDI_VC_t * vc)
{
    our_vc(vc)->is_open = true;
    connections_opened += vc->pg == MPIDI_Process.my_pg;
    if (!our_vc(vc)->is_unannounced)
        return MPI_SUCCESS;
    our_vc(vc)->is_unannounced = false;
    return MPIDI_CH3I_Acceptq_enqueue(vc, vc->port_name_tag);
}

/* This may free the VC. */
static int report_terminated(MPIDI_VC_t * vc)
{
    MPIDI_CH3_Progress_signal_completion();
    return MPIDI_CH3U_Handle_connection(vc, MPIDI_VC_EVENT_TERMINATED);
}

static int peer_closed(MPIDI_VC_t * vc)
{
    forget(vc);
    MPIDI_CHANGE_VC_STATE(vc, CLOSED);
    return report_terminated(vc);
}

/* CH3 activates a VC for a mere probe or cancel, and then wants to close it. Its process knows nothing of
 * that, and may be long gone; so the close is answered here, at the next poll. */
static void close_uncontacted(MPIDI_VC_t * vc)
{
    our_vc(vc)->next = closing;
    closing = vc;
}

static int finish_uncontacted(void)
{
    int error = MPI_SUCCESS;
    while (closing && !error) {
        MPIDI_VC_t *vc = closing;
        closing = our_vc(vc)->next;
        if (vc->state != MPIDI_VC_STATE_MORIBUND)
            error = peer_closed(vc);
    }
    return error;
}
