/* Messages of seeded bytes, sent and received with their checks. */
#ifndef PAYLOADS_H
#define PAYLOADS_H

#include "check.h"

/* Below and above the default eager limits of both transports. */
enum { SMALL = 100, LARGE = 300 * 1024 + 1 };

/* What a buffer holds wherever MPI may not write. */
enum { UNTOUCHED = 0xa5 };

static inline void *payload(size_t bytes, uint64_t seed)
{
    void *buffer = allocate(bytes);
    fill(buffer, bytes, seed);
    return buffer;
}

static inline void *blank(size_t bytes)
{
    return memset(allocate(bytes), UNTOUCHED, bytes);
}

static inline bool is_blank(const void *buffer, size_t bytes)
{
    const unsigned char *first = buffer;
    return bytes == 0 || (*first == UNTOUCHED && !memcmp(first, first + 1, bytes - 1));
}

#define CHECK_STATUS(status, source, tag, bytes)                                                  \
    do {                                                                                          \
        int received;                                                                             \
        MPI_Get_count(&(status), MPI_BYTE, &received);                                            \
        CHECK_EQ((status).MPI_SOURCE, source);                                                    \
        CHECK_EQ((status).MPI_TAG, tag);                                                          \
        CHECK_EQ(received, bytes);                                                                \
    } while (0)

/* In these the tag is the seed. */
static inline void send_payload(int bytes, int peer, int tag, MPI_Comm comm)
{
    void *buffer = payload(bytes, tag);
    MPI_Send(buffer, bytes, MPI_BYTE, peer, tag, comm);
    free(buffer);
}

static inline void receive_payload(int bytes, int peer, int tag, MPI_Comm comm)
{
    void *buffer = blank(bytes);
    MPI_Status status;
    MPI_Recv(buffer, bytes, MPI_BYTE, peer, tag, comm, &status);
    CHECK_STATUS(status, peer, tag, bytes);
    VERIFY(buffer, bytes, tag);
    free(buffer);
}

/* A send under way, which owns its buffer. */
struct outgoing {
    MPI_Request request;
    void *buffer;
};

typedef int immediate_send(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static inline struct outgoing start_payload(immediate_send *send, int bytes, int peer, int tag, MPI_Comm comm)
{
    struct outgoing it = { .buffer = payload(bytes, tag) };
    send(it.buffer, bytes, MPI_BYTE, peer, tag, comm, &it.request);
    return it;
}

static inline MPI_Status finish(struct outgoing *it)
{
    MPI_Status status;
    MPI_Wait(&it->request, &status);
    free(it->buffer);
    return status;
}

static inline bool is_complete(MPI_Request request)
{
    int complete;
    MPI_Request_get_status(request, &complete, MPI_STATUS_IGNORE);
    return complete;
}

static inline bool has_arrived(int source, int tag, MPI_Comm comm)
{
    int found;
    MPI_Iprobe(source, tag, comm, &found, MPI_STATUS_IGNORE);
    return found;
}

/* Every rank sends to every rank of the other group (or of its own), and checks who sent what. */
static inline void exchange_with_all(MPI_Comm comm, int bytes)
{
    int is_inter, me, peers;
    MPI_Comm_test_inter(comm, &is_inter);
    MPI_Comm_rank(comm, &me);
    (is_inter ? MPI_Comm_remote_size : MPI_Comm_size)(comm, &peers);
    struct outgoing sends[peers];
    for (int peer = 0; peer < peers; peer++)
        sends[peer] = start_payload(MPI_Isend, bytes, peer, 1000 * me + peer, comm);
    for (int peer = 0; peer < peers; peer++)
        receive_payload(bytes, peer, 1000 * peer + me, comm);
    for (int peer = 0; peer < peers; peer++)
        finish(&sends[peer]);
}

#endif
