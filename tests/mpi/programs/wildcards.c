/* Rank 0 receives from every rank, itself included. On three ranks in two cliques, rank 1 reaches it
 * over the network and rank 2 through shared memory. */
#include "payloads.h"
#include "signals.h"

enum { MESSAGES = 60, TAGS = 3, NONE = -1 };

/* The tokens stay on WORLD, out of the wildcards' reach. */
static MPI_Comm comm;

/* The same sequence on every rank. */
static int draw(int choices)
{
    static size_t drawn;
    return payload_word(0, drawn++) % choices;
}

static int size_of(int message)
{
    return message % 20 == 7 ? LARGE : message;
}

struct plan {
    int sent_tag[MESSAGES];
    int wanted_tag[MESSAGES], wanted_source[MESSAGES];
    int message_of[MESSAGES];   /* for each receive, by MPI's rules */
};

static bool matches(const struct plan *plan, int receive, int message)
{
    return plan->wanted_tag[receive] == MPI_ANY_TAG || plan->wanted_tag[receive] == plan->sent_tag[message];
}

/* Each receive takes the oldest message that fits. With one sender, this pairing is the same whether
 * the messages or the receives come first. */
static struct plan make_plan(int source)
{
    struct plan plan;
    bool taken[MESSAGES] = { false };
    for (int message = 0; message < MESSAGES; message++)
        plan.sent_tag[message] = draw(TAGS);
    for (int receive = 0; receive < MESSAGES; receive++) {
        int message;
        do
            message = draw(MESSAGES);
        while (taken[message]);
        plan.wanted_tag[receive] = draw(3) ? plan.sent_tag[message] : MPI_ANY_TAG;
        plan.wanted_source[receive] = draw(2) ? source : MPI_ANY_SOURCE;
        for (message = 0; taken[message] || !matches(&plan, receive, message); message++);
        taken[message] = true;
        plan.message_of[receive] = message;
    }
    return plan;
}

/* The first `early` receives are posted before any message is sent, the others after all have come. */
static void follow_plan(int source, int early)
{
    struct plan plan = make_plan(source);
    static char inbox[MESSAGES][LARGE];
    MPI_Request receives[MESSAGES];
    struct outgoing sends[MESSAGES];
#define POST(i) MPI_Irecv(inbox[i], LARGE, MPI_BYTE, plan.wanted_source[i], plan.wanted_tag[i], comm, &receives[i])

    for (int i = 0; rank == 0 && i < early; i++)
        POST(i);
    MPI_Barrier(WORLD);
    for (int i = 0; rank == source && i < MESSAGES; i++) {
        sends[i].buffer = payload(size_of(i), i);
        MPI_Isend(sends[i].buffer, size_of(i), MPI_BYTE, 0, plan.sent_tag[i], comm, &sends[i].request);
    }
    if (rank == source && source != 0)
        tell(0);
    if (rank == 0) {
        if (source != 0)
            hear(source);
        for (int i = early; i < MESSAGES; i++)
            POST(i);
        for (int i = 0; i < MESSAGES; i++) {
            MPI_Status status;
            int message = plan.message_of[i];
            MPI_Wait(&receives[i], &status);
            CHECK_STATUS(status, source, plan.sent_tag[message], size_of(message));
            VERIFY(inbox[i], size_of(message), message);
        }
    }
    for (int i = 0; rank == source && i < MESSAGES; i++)
        finish(&sends[i]);
}

static void order_against_exact_receives(void)
{
    for (int source = 0; source < ranks; source++)
        for (int early = 0; early <= MESSAGES; early += MESSAGES / 2)
            follow_plan(source, early);
}

/* All ranks race for one run of wildcards: each takes one message, and each sender's stay in order. */
static void all_sources_at_once(void)
{
    enum { EACH = 200 };
    int total = EACH * ranks, sent[EACH], received[total], next[ranks];
    MPI_Request sends[EACH], receives[total];
    for (int i = 0; rank == 0 && i < total / 2; i++)
        MPI_Irecv(&received[i], 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &receives[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < EACH; i++) {
        sent[i] = rank * EACH + i;
        (i % 5 ? MPI_Isend : MPI_Issend)(&sent[i], 1, MPI_INT, 0, i, comm, &sends[i]);
        has_arrived(MPI_ANY_SOURCE, 0, comm);
    }
    for (int i = total / 2; rank == 0 && i < total; i++)
        MPI_Irecv(&received[i], 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &receives[i]);
    memset(next, 0, sizeof next);
    for (int i = 0; rank == 0 && i < total; i++) {
        MPI_Status status;
        MPI_Wait(&receives[i], &status);
        CHECK_EQ(status.MPI_TAG, next[status.MPI_SOURCE]++);
        CHECK_EQ(received[i], status.MPI_SOURCE * EACH + status.MPI_TAG);
    }
    for (int i = 0; i < EACH; i++)
        MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
}

enum probe { PROBE, IPROBE, MPROBE, IMPROBE, PROBES };

/* The immediate probes spin with no other call, so they must make progress themselves. */
static MPI_Message probe(enum probe kind, int source, int tag, MPI_Status *status)
{
    MPI_Message message = MPI_MESSAGE_NULL;
    int found = 0;
    if (kind == PROBE)
        MPI_Probe(source, tag, comm, status);
    if (kind == MPROBE)
        MPI_Mprobe(source, tag, comm, &message, status);
    while (kind == IPROBE && !found)
        MPI_Iprobe(source, tag, comm, &found, status);
    while (kind == IMPROBE && !found)
        MPI_Improbe(source, tag, comm, &found, &message, status);
    return message;
}

static void probe_and_receive(enum probe kind, int source, int asked_source, int bytes, bool with_status)
{
    static int tag;
    tag++;
    struct outgoing send;
    MPI_Barrier(WORLD);
    if (rank == source)
        send = start_payload(MPI_Isend, bytes, 0, tag, comm);
    if (rank == 0) {
        MPI_Status status = { .MPI_SOURCE = NONE }, *wanted = with_status ? &status : MPI_STATUS_IGNORE;
        MPI_Message message = probe(kind, asked_source, tag % 3 ? tag : MPI_ANY_TAG, wanted);
        if (with_status)
            CHECK_STATUS(status, source, tag, bytes);
        /* Only a matched probe takes the message out of sight. */
        CHECK_EQ(has_arrived(MPI_ANY_SOURCE, tag, comm), kind < MPROBE);

        void *buffer = blank(bytes);
        status.MPI_SOURCE = NONE;
        if (kind < MPROBE)
            MPI_Recv(buffer, bytes, MPI_BYTE, asked_source, tag, comm, wanted);
        else
            MPI_Mrecv(buffer, bytes, MPI_BYTE, &message, wanted);
        if (with_status)
            CHECK_STATUS(status, source, tag, bytes);
        VERIFY(buffer, bytes, tag);
        free(buffer);
    }
    if (rank == source)
        finish(&send);
}

static void probes(void)
{
    for (int source = 0; source < ranks; source++)
        for (enum probe kind = 0; kind < PROBES; kind++) {
            probe_and_receive(kind, source, MPI_ANY_SOURCE, SMALL, true);
            probe_and_receive(kind, source, MPI_ANY_SOURCE, LARGE, true);
            probe_and_receive(kind, source, MPI_ANY_SOURCE, 0, false);
            probe_and_receive(kind, source, source, LARGE, true);
            probe_and_receive(kind, source, source, SMALL, false);
        }
}

static void matched_probe_leaves_the_sender_waiting(void)
{
    if (rank == 1) {
        struct outgoing small = start_payload(MPI_Issend, SMALL, 0, 1, comm);
        struct outgoing large = start_payload(MPI_Isend, LARGE, 0, 2, comm);
        hear(0);
        CHECK(!is_complete(small.request));
        CHECK(!is_complete(large.request));
        tell(0);
        finish(&large);
        finish(&small);
    } else if (rank == 0) {
        MPI_Message small = probe(MPROBE, 1, 1, MPI_STATUS_IGNORE);
        MPI_Message large = probe(IMPROBE, MPI_ANY_SOURCE, 2, MPI_STATUS_IGNORE);
        tell(1);
        hear(1);
        void *buffer = blank(LARGE);
        MPI_Mrecv(buffer, LARGE, MPI_BYTE, &large, MPI_STATUS_IGNORE);
        VERIFY(buffer, LARGE, 2);
        MPI_Mrecv(buffer, LARGE, MPI_BYTE, &small, MPI_STATUS_IGNORE);
        VERIFY(buffer, SMALL, 1);
        free(buffer);
    }
}

/* ferry hears of wildcards even on communicators that have no remote member. */
static void local_communicators(void)
{
    MPI_Comm locals[2] = { MPI_COMM_SELF };
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &locals[1]);
    for (int i = 0; i < 2; i++) {
        int me, size, received = NONE;
        MPI_Comm_rank(locals[i], &me);
        MPI_Comm_size(locals[i], &size);
        MPI_Sendrecv(&me, 1, MPI_INT, (me + 1) % size, 0, &received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG,
                     locals[i], MPI_STATUS_IGNORE);
        CHECK_EQ(received, (me + size - 1) % size);
        if (rank == 0 && i == 1)
            printf("rank 0's node holds %d\n", size);
    }
    MPI_Comm_free(&locals[1]);
}

static void collectives_pass_a_wildcard_by(void)
{
    int received = NONE, sum, *largest_tag, known;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &request);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK_EQ(sum, ranks * (ranks - 1) / 2);
    CHECK(!is_complete(request));
    MPI_Barrier(comm);

    /* The bits just above this tag are the collectives' error flags. */
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest_tag, &known);
    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % ranks, *largest_tag, comm);
    MPI_Wait(&request, &status);
    CHECK_STATUS(status, (rank + ranks - 1) % ranks, *largest_tag, sizeof(int));
    CHECK_EQ(received, status.MPI_SOURCE);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_dup(WORLD, &comm);
    return RUN_SCENARIOS(argc, argv, SCENARIO(order_against_exact_receives), SCENARIO(all_sources_at_once),
                         SCENARIO(probes), SCENARIO(matched_probe_leaves_the_sender_waiting),
                         SCENARIO(local_communicators), SCENARIO(collectives_pass_a_wildcard_by));
}
