/* Keeps MPICH's virtual connections in step with ferry's peers. */

#include "ferry_shim.h"

/* How many rounds of progress may go to reading a dead peer's last messages. */
#define LAST_WORD_ROUNDS 64

int ferry_connections_opened;

/* The VCs that have been asked to close without ever having been contacted. */
static MPIDI_VC_t *closing;

static bool is_temporary(const MPIDI_VC_t * vc)
{
    return vc->pg == NULL;
}

int ferry_vc_init(MPIDI_VC_t * vc)
{
    *ferry_vc(vc) = (ferry_vc_t) {.peer = FERRY_NO_PEER };
    ferry_install_packet_hooks(vc);
    /* A temporary communicator's context id is not unique, so its messages stay CH3's. */
    vc->comm_ops = is_temporary(vc) ? NULL : &ferry_comm_ops;
    return MPI_SUCCESS;
}

static void forget(MPIDI_VC_t * vc)
{
    if (ferry_vc(vc)->peer != FERRY_NO_PEER)
        ferry_forget(ferry_vc(vc)->peer);
    ferry_vc(vc)->peer = FERRY_NO_PEER;
}

int ferry_vc_destroy(MPIDI_VC_t * vc)
{
    if (!vc->ch.is_local) {
        forget(vc);
        MPL_free(ferry_vc(vc)->loss);
        ferry_vc(vc)->loss = NULL;
    }
    return MPI_SUCCESS;
}

int ferry_peer_error(MPIDI_VC_t * vc, const char *operation)
{
    const char *cause = ferry_vc(vc)->loss ? ferry_vc(vc)->loss : "the connection was closed first";
    if (is_temporary(vc))
        return ferry_mpi_error(MPI_ERR_PORT, "the connection to the other job failed: %s", cause);
    return ferry_mpi_error(MPIX_ERR_PROC_FAILED, "%s rank %d%s failed: %s", operation, vc->pg_rank,
                           vc->pg == MPIDI_Process.my_pg ? "" : " of another job", cause);
}

/* An active VC takes part in CH3's closing protocol, as any that has a connection must. */
void ferry_bind(void *endpoint, uint32_t peer)
{
    MPIDI_VC_t *vc = endpoint;
    ferry_vc(vc)->peer = peer;
    ferry_set_has_peers(true);
    if (vc->state == MPIDI_VC_STATE_INACTIVE)
        MPIDI_CHANGE_VC_STATE(vc, ACTIVE);
}

static int dial(MPIDI_VC_t * vc, const char *card, int port_tag)
{
    uint32_t peer = ferry_connect(vc, card, port_tag);
    if (peer == FERRY_NO_PEER)
        return ferry_mpi_error(is_temporary(vc) ? MPI_ERR_PORT : MPI_ERR_OTHER, "%s", ferry_error());
    ferry_bind(vc, peer);
    return MPI_SUCCESS;
}

/* Gives a VC a peer, connecting on first use. */
int ferry_contact(MPIDI_VC_t * vc, const char *operation)
{
    char card[MPI_MAX_PORT_NAME];
    if (ferry_vc(vc)->peer != FERRY_NO_PEER)
        return MPI_SUCCESS;
    if (ferry_vc(vc)->loss || is_temporary(vc))
        return ferry_peer_error(vc, operation);
    int error = ferry_look_up_card(vc->pg, vc->pg_rank, card);
    return error ? error : dial(vc, card, -1);
}

int ferry_connect_to_root(const char *port_name, MPIDI_VC_t * vc)
{
    char card[MPI_MAX_PORT_NAME];
    int tag = 0, error = ferry_card_of(port_name, card);
    if (!error)
        error = MPIDI_GetTagFromPort(port_name, &tag);
    if (!error && tag < 0)
        error = ferry_mpi_error(MPI_ERR_PORT, "the port name has a negative tag");
    ferry_vc(vc)->is_awaited = true;
    return error ? error : dial(vc, card, tag);
}

FerryIdentity ferry_identify(const char *group_id, uint32_t number, void **endpoint, uint32_t * peer)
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
        if (!vc->comm_ops || ferry_vc(vc)->loss || (group->finalize && ferry_vc(vc)->peer == FERRY_NO_PEER))
            return FERRY_IDENTITY_FINISHED;
    } else {
        vc = MPL_malloc(sizeof *vc, MPL_MEM_ADDRESS);
        if (!vc)
            return FERRY_IDENTITY_FINISHED;
        MPIDI_VC_Init(vc, NULL, 0);
        vc->port_name_tag = (int) number;
        ferry_vc(vc)->is_unannounced = true;
    }
    *endpoint = vc;
    *peer = ferry_vc(vc)->peer;
    return FERRY_IDENTITY_KNOWN;
}

int ferry_opened(MPIDI_VC_t * vc)
{
    ferry_connections_opened += vc->pg == MPIDI_Process.my_pg;
    if (!ferry_vc(vc)->is_unannounced)
        return MPI_SUCCESS;
    ferry_vc(vc)->is_unannounced = false;
    return MPIDI_CH3I_Acceptq_enqueue(vc, vc->port_name_tag);
}

/* This may free the VC. */
static int report_terminated(MPIDI_VC_t * vc)
{
    MPIDI_CH3_Progress_signal_completion();
    return MPIDI_CH3U_Handle_connection(vc, MPIDI_VC_EVENT_TERMINATED);
}

int ferry_closed(MPIDI_VC_t * vc)
{
    forget(vc);
    MPIDI_CHANGE_VC_STATE(vc, CLOSED);
    return report_terminated(vc);
}

/* CH3 activates a VC for a mere probe or cancel, and then wants to close it. Its process knows nothing of
 * that, and may be long gone; so the close is answered here, at the next poll. */
void ferry_close_uncontacted(MPIDI_VC_t * vc)
{
    ferry_vc(vc)->next_closing = closing;
    closing = vc;
    ferry_set_has_peers(true);
}

int ferry_finish_uncontacted(void)
{
    int error = MPI_SUCCESS;
    while (closing && !error) {
        MPIDI_VC_t *vc = closing;
        closing = ferry_vc(vc)->next_closing;
        if (vc->state != MPIDI_VC_STATE_MORIBUND)
            error = ferry_closed(vc);
    }
    return error;
}

bool ferry_comm_has(const MPIR_Comm * comm, const MPIDI_VC_t * vc)
{
    for (int rank = 0; rank < comm->remote_size; rank++)
        if (ferry_vc_of(comm, rank) == vc)
            return true;
    return false;
}

static bool shares_a_window(const MPIDI_VC_t * vc)
{
    MPIR_Win *lists[] = { MPIDI_RMA_Win_active_list_head, MPIDI_RMA_Win_inactive_list_head };
    for (int list = 0; list < 2; list++)
        for (MPIR_Win * window = lists[list]; window; window = window->next)
            if (ferry_comm_has(window->comm_ptr, vc))
                return true;
    return false;
}

/* CH3 fails no wait for a packet, so where there may be one the error goes to the call that is polling. */
int ferry_lost(MPIDI_VC_t * vc, const char *cause)
{
    ferry_vc_t *own = ferry_vc(vc);
    if (!own->loss)
        own->loss = MPL_strdup(cause);
    forget(vc);
    if (own->is_unannounced) {
        MPIDI_CH3_VC_Destroy(vc);
        MPL_free(vc);
        return MPI_SUCCESS;
    }
    if (vc->state == MPIDI_VC_STATE_MORIBUND || vc->state == MPIDI_VC_STATE_INACTIVE_CLOSED)
        return MPI_SUCCESS;
    if (is_temporary(vc)) {
        /* CH3 can only free a temporary VC that has closed, so this one is never marked as failed. */
        if (vc->state != MPIDI_VC_STATE_ACTIVE && vc->state != MPIDI_VC_STATE_REMOTE_CLOSE)
            return ferry_closed(vc);
        MPIDI_CH3U_Complete_posted_with_error(vc);
        return own->is_awaited ? ferry_peer_error(vc, "connecting to") : MPI_SUCCESS;
    }
    int unheard = shares_a_window(vc) ? ferry_peer_error(vc, "one-sided communication with") : MPI_SUCCESS;
    int error = report_terminated(vc);
    return error ? error : unheard;
}

int ferry_vc_terminate(MPIDI_VC_t * vc)
{
    if (vc->state == MPIDI_VC_STATE_CLOSED) {
        bool keeps_connection = ferry_flags.bulk_disconnect && vc->pg == MPIDI_Process.my_pg;
        return ferry_close(ferry_vc(vc)->peer, keeps_connection) ? MPI_SUCCESS : ferry_stopped();
    }
    /* The process manager's news can overtake what the process sent before it died. */
    int error = MPI_SUCCESS;
    for (int round = 0; round < LAST_WORD_ROUNDS && !error && ferry_vc(vc)->peer != FERRY_NO_PEER; round++)
        error = ferry_progress(false);
    if (!ferry_vc(vc)->loss && !ferry_fail(vc, ferry_vc(vc)->peer, "the process manager reports that it has died"))
        return ferry_stopped();
    return error ? error : ferry_progress(false);
}
