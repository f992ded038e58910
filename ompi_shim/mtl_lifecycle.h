/* Ferry's start and end, within MPI_Init and MPI_Finalize. */

#pragma once

#include "mtl_progress.h"
#include "mtl_variables.h"

/* A process of another job may be computing, and have no room for a goodbye. */
#define GOODBYE_SECONDS 2

static bool is_running;

/* A failure shows in add_procs, which ends MPI_Init. Here it would only make Open MPI fall back to another layer. */
static void start(void)
{
    char job[16];
    snprintf(job, sizeof job, "%u", OMPI_PROC_MY_NAME->jobid);
    FerryOptions options = {
        .host = {.pack = pack,.unpack = unpack,.depends_on = receive_depends_on,.source_of = receive_source,
                 .identify = identify_caller,.bind = bind_peer,
                 .name_context = name_context,.world_rank = world_rank,.collective_step = collective_step},
        .group = job,
        .rank = OMPI_PROC_MY_NAME->vpid,
        .world_size = ompi_process_info.num_procs,
        .local_rank = ompi_process_info.my_local_rank,
        .node_ranks = ompi_process_info.num_local_peers + 1,
    };
    is_finalizing = has_met_own_job = false;
    collect_settings();
    const char *card = ferry_init(&options, &flags);
    is_running = card && publish_card(card) == OMPI_SUCCESS && opal_progress_register(progress) == OMPI_SUCCESS;
    if (!is_running)
        ferry_report_error(card ? "Open MPI could not publish this rank's card" : ferry_error());
    if (card && !is_running)
        ferry_finalize();
}

static void announce_notices(void)
{
    char *card = ferry_needs_first_card()? look_up_card(own_job_process(0)) : NULL;
    ferry_announce(card);
    free(card);
}

static int connect_to_everyone(void)
{
    int size = ompi_process_info.num_procs;
    /* Each rank starts with its neighbour, so that they do not all call rank 0 at once. */
    lock();
    for (int step = 1; step < size && !peers_lost; step++)
        contact(peer_of(own_job_process((OMPI_PROC_MY_NAME->vpid + step) % size)));
    unlock();
    while (own_job_connections < size - 1 && !peers_lost)
        opal_progress();
    return peers_lost ? OMPI_ERR_UNREACH : OMPI_SUCCESS;
}

/* Peers are looked up on first use. The first call is merely the sign that cards can be read. */
static int add_procs(mca_mtl_base_module_t * module, size_t count, ompi_proc_t ** processes)
{
    if (!is_running)
        return OMPI_ERR_NOT_AVAILABLE;
    if (has_met_own_job)
        return OMPI_SUCCESS;
    has_met_own_job = true;
    announce_notices();
    keep_one_sided_order();
    if (flags.wants_sleep)
        wrap_blocking_calls();
    return flags.bulk_connect ? connect_to_everyone() : OMPI_SUCCESS;
}

/* Called once, when the whole job has reached MPI_Finalize. Open MPI tells other jobs nothing, so without a goodbye
 * they would take the end of a connection for a death. */
static int del_procs(mca_mtl_base_module_t * module, size_t count, ompi_proc_t ** processes)
{
    static char goodbye;
    /* For the callers that only ferry's thread has met. */
    ferry_pause_background(true);
    progress();
    unwrap_blocking_calls();
    lock();
    is_finalizing = true;
    for (peer_t * peer = peers; peer; peer = peer->next)
        if (peer->id != FERRY_NO_PEER && peer->id != FERRY_SELF)
            require(ferry_send_packet(peer->id, (FerryBuffer) { &goodbye, sizeof goodbye }, peer) &&
                    ferry_close(peer->id, flags.bulk_disconnect));
    unlock();
    double deadline = PMPI_Wtime() + GOODBYE_SECONDS;
    while (peers_in_use > 0 && PMPI_Wtime() < deadline)
        progress();
    return OMPI_SUCCESS;
}

static int finalize(mca_mtl_base_module_t * module)
{
    if (!is_running)
        return OMPI_SUCCESS;
    is_running = false;
    opal_progress_unregister(progress);
    bool has_stopped = ferry_finalize();
    free_peers();
    return has_stopped ? OMPI_SUCCESS : OMPI_ERROR;
}
