/* What happens when a peer is lost, or has gone before the first call to it. */

#pragma once

#include "ferry_window.h"

/* How long a blocked rank leaves sends to an absent peer for the program to cancel. One that only tests its requests
 * leaves them for the link time-out. */
#define CANCEL_SECONDS 2

/* A peer that may merely have finalized. That is an error only for a send that is not cancelled. */
typedef struct absence {
    struct absence *next;
    MPIDI_VC_t *vc;
    double since;
    char cause[];
} absence_t;

static absence_t *absences;

static int peer_lost(MPIDI_VC_t * vc, const char *cause)
{
    ferry_vc_t *own = our_vc(vc);
    bool is_over = vc->state == MPIDI_VC_STATE_MORIBUND || vc->state == MPIDI_VC_STATE_INACTIVE_CLOSED;
    membership_changes++;
    if (!own->loss)
        own->loss = MPL_strdup(cause);
    if (!is_over && !own->is_unannounced) {
        char name[2 * MPI_MAX_PROCESSOR_NAME];
        name_process(vc, name, sizeof name);
        ferry_report_loss(name, own->loss);
    }
    fail_one_sided(vc);
    forget(vc);
    if (own->is_unannounced) {
        MPIDI_CH3_VC_Destroy(vc);
        MPL_free(vc);
        return MPI_SUCCESS;
    }
    if (is_over)
        return MPI_SUCCESS;
    if (!is_temporary(vc))
        return report_terminated(vc);
    /* CH3 can only free a temporary VC that has closed, so this one is never marked as failed. */
    if (vc->state != MPIDI_VC_STATE_ACTIVE && vc->state != MPIDI_VC_STATE_REMOTE_CLOSE)
        return peer_closed(vc);
    MPIDI_CH3_Progress_signal_completion();
    return MPIDI_CH3U_Complete_posted_with_error(vc);
}

/* Why MPI_Comm_connect or MPI_Comm_accept would wait in vain for this VC, which may be null. */
FERRY_HOOK int MPID_nem_ferry_port_error(MPIDI_VC_t * vc)
{
    bool is_ferry = vc && MPID_nem_netmod_func == &MPIDI_nem_ferry_funcs;
    return is_ferry && our_vc(vc)->loss ? peer_error(vc, "connecting to") : MPI_SUCCESS;
}

static int note_absence(MPIDI_VC_t * vc, const char *cause)
{
    absence_t *absence = is_temporary(vc) ? NULL : MPL_malloc(sizeof *absence + strlen(cause) + 1, MPL_MEM_OTHER);
    if (!absence)
        return ferry_fail(vc, our_vc(vc)->peer, cause) ? MPI_SUCCESS : stop_error();
    *absence = (absence_t) {.next = absences,.vc = vc,.since = seconds_now() };
    strcpy(absence->cause, cause);
    absences = absence;
    return MPI_SUCCESS;
}

/* Fails an absent peer that is needed, and forgets one for which nothing is left. False if it is neither yet. */
static bool settle_absence(const absence_t * absence, bool is_blocking)
{
    MPIDI_VC_t *vc = absence->vc;
    ferry_vc_t *own = our_vc(vc);
    bool is_closing = vc->state == MPIDI_VC_STATE_LOCAL_CLOSE;
    bool is_overdue = seconds_now() - absence->since > (is_blocking ? CANCEL_SECONDS : flags.link_timeout);
    if (own->peer == FERRY_NO_PEER || own->is_open)
        return true;
    if (own->is_needed || (own->early_sends > 0 && (is_closing || is_overdue))) {
        own->was_absent = true;
        ferry_fail(vc, own->peer, absence->cause);
    } else if (own->early_sends > 0) {
        return false;
    } else {
        forget(vc);
        if (is_closing)
            close_uncontacted(vc);
    }
    return true;
}

/* Says whether any was settled, which may have caused events. */
static bool settle_absences(bool is_blocking)
{
    bool has_settled = false;
    for (absence_t ** link = &absences, *absence; (absence = *link);) {
        if (settle_absence(absence, is_blocking)) {
            *link = absence->next;
            MPL_free(absence);
            has_settled = true;
        } else {
            link = &absence->next;
        }
    }
    return has_settled;
}

static void forget_absences(void)
{
    for (absence_t * absence; (absence = absences); MPL_free(absence))
        absences = absence->next;
}
