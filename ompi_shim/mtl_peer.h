/* Keeps Open MPI's processes in step with ferry's peers. A process is named by its job id and its rank. */

#pragma once

#include "mtl_types.h"

#define CARD_KEY "mtl.ferry"

/* Every process that has been contacted, or has called. */
static peer_t *lost_peers, *peers;
static int peers_in_use, peers_lost, own_job_connections;

/* Before that, Open MPI has yet to make its processes, and would make a second for any that called. */
static bool has_met_own_job;

static bool is_of_own_job(const ompi_proc_t * process)
{
    return process->super.proc_name.jobid == OMPI_PROC_MY_NAME->jobid;
}

static ompi_proc_t *own_job_process(uint32_t rank)
{
    return (ompi_proc_t *) ompi_proc_for_name((opal_process_name_t) { OMPI_PROC_MY_NAME->jobid, rank });
}

static __attribute__((noinline)) peer_t *add_peer(ompi_proc_t * process)
{
    peer_t *peer = allocate(sizeof *peer);
    OBJ_RETAIN(process);
    *peer = (peer_t) {.next = peers,.process = process,.id = process == ompi_proc_local()? FERRY_SELF : FERRY_NO_PEER };
    return process->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_MTL] = peers = peer;
}

FERRY_INLINE peer_t *peer_of(ompi_proc_t * process)
{
    peer_t *peer = process->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_MTL];
    return OPAL_LIKELY(peer) ? peer : add_peer(process);
}

static void free_peers(void)
{
    peers_in_use = peers_lost = own_job_connections = 0;
    lost_peers = NULL;
    for (peer_t * peer; (peer = peers); free(peer)) {
        peers = peer->next;
        peer->process->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_MTL] = NULL;
        OBJ_RELEASE(peer->process);
    }
}

static int publish_card(const char *card)
{
    int error;
    OPAL_MODEX_SEND_STRING(error, CARD_SCOPE, CARD_KEY, (void *) card, strlen(card) + 1);
    return error;
}

/* Null if the process has published none. The caller frees it. */
static char *look_up_card(ompi_proc_t * process)
{
    int error;
    uint8_t *card = NULL;
    size_t size = 0;
    OPAL_MODEX_RECV_STRING(error, CARD_KEY, &process->super.proc_name, &card, &size);
    if (error || !size)
        return NULL;
    card[size - 1] = '\0';
    return (char *) card;
}

static void bind_peer(void *endpoint, uint32_t id)
{
    ((peer_t *) endpoint)->id = id;
    peers_in_use++;
}

static void forget(peer_t * peer)
{
    if (peer->id != FERRY_NO_PEER) {
        ferry_forget(peer->id);
        peers_in_use--;
    }
    peer->id = FERRY_NO_PEER;
}

static void peer_lost(peer_t * peer, const char *cause)
{
    if (peer->state == PEER_LIVE && !is_finalizing) {
        char name[2 * MPI_MAX_PROCESSOR_NAME];
        snprintf(name, sizeof name, "rank %u%s on %s", peer->process->super.proc_name.vpid,
                 is_of_own_job(peer->process) ? "" : " of another job", opal_get_proc_hostname(&peer->process->super));
        ferry_report_loss(name, cause);
        peer->state = PEER_LOST;
        peer->next_lost = lost_peers;
        lost_peers = peer;
        peers_lost++;
    }
    forget(peer);
}

/* Connects on first use. False if the process cannot be sent to. */
static bool contact(peer_t * peer)
{
    if (peer->id != FERRY_NO_PEER || peer->state != PEER_LIVE)
        return peer->id != FERRY_NO_PEER;
    char *card = look_up_card(peer->process);
    bool is_neighbour = is_of_own_job(peer->process) && OPAL_PROC_ON_LOCAL_NODE(peer->process->super.proc_flags);
    int rank = is_of_own_job(peer->process) ? (int) peer->process->super.proc_name.vpid : -1;
    uint32_t id = card ? ferry_connect(peer, rank, card, -1, is_neighbour) : FERRY_NO_PEER;
    if (id != FERRY_NO_PEER) {
        bind_peer(peer, id);
    } else {
        const char *cause = card ? ferry_error() : "it has published no card: every process needs --mca mtl ferry";
        require(ferry_fail(peer, FERRY_NO_PEER, cause));
        peer_lost(peer, cause);
    }
    free(card);
    return id != FERRY_NO_PEER;
}

static FerryIdentity identify_caller(const char *job, uint32_t rank, void **endpoint, uint32_t * id)
{
    if (!job || is_finalizing)
        return FERRY_IDENTITY_FINISHED;
    if (!has_met_own_job)
        return FERRY_IDENTITY_UNKNOWN;
    opal_process_name_t name = { strtoul(job, NULL, 10), rank };
    bool is_own_job = name.jobid == OMPI_PROC_MY_NAME->jobid;
    if (is_own_job && rank >= ompi_process_info.num_procs)
        return FERRY_IDENTITY_FINISHED;
    ompi_proc_t *process = is_own_job ? own_job_process(rank) : (ompi_proc_t *) ompi_proc_lookup(name);
    if (!process)
        return FERRY_IDENTITY_UNKNOWN;
    peer_t *peer = *endpoint = peer_of(process);
    *id = peer->id;
    return peer->state == PEER_LIVE && peer->id != FERRY_SELF ? FERRY_IDENTITY_KNOWN : FERRY_IDENTITY_FINISHED;
}

/* Whether a receive or a probe with this source could be waiting for this peer. */
static bool may_come_from(ompi_communicator_t * comm, int source, const peer_t * peer)
{
    int end = source == MPI_ANY_SOURCE ? comm->c_remote_group->grp_proc_count : source + 1;
    for (int rank = source == MPI_ANY_SOURCE ? 0 : source; rank < end; rank++) {
        opal_process_name_t name = ompi_group_get_proc_name(comm->c_remote_group, rank);
        if (opal_compare_proc(name, peer->process->super.proc_name) == 0)
            return true;
    }
    return false;
}

static __attribute__((cold)) bool may_come_from_the_lost(ompi_communicator_t * comm, int source)
{
    for (peer_t * peer = lost_peers; peer; peer = peer->next_lost)
        if (may_come_from(comm, source, peer))
            return true;
    return false;
}
