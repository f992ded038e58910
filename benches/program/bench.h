/* The benchmark is a driver (driver.c, payload.c) and a world that it is linked with: any MPI
 * (mpi_*.c), or a raw socket pair (socket_world.c). So the floor is timed by the same code. */

#ifndef BENCH_H
#define BENCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Strided messages are blocks with equal gaps between them. */
enum { BLOCK = 256, STRIDE = 2 * BLOCK };
enum { SMALL_WINDOW = 64, LARGE_WINDOW = 8, LARGEST_SMALL_MESSAGE = 8192 };
enum { HALO_FACES = 6 };

/* Which buffers a case needs, and so what the number after its name means. */
enum shape {
    ONE_MESSAGE,    /* bytes */
    WINDOW,         /* bytes in each message of a window */
    STRIDED_WINDOW, /* the same, gaps apart */
    BURST,          /* as for a window; only a small part of the case's time is its result */
    OVERLAP,        /* as for one message; only a small part of the time counts here too */
    QUESTIONS,      /* how many messages of 8 bytes, likewise */
    HALO,           /* bytes in the message for each face */
    QUEUE,          /* how many messages of 8 bytes */
    PEERS,          /* how many peers, each sent 8 bytes */
};

/* The buffers of one case. They live, already touched, through all of its batches. */
struct load {
    size_t size;   /* of a message */
    size_t extent; /* of a message with its gaps */
    int count;     /* of messages in each buffer */
    unsigned char *out, *in;
    uint64_t serial; /* of the buffer's first message; the same on every rank */
};

struct timing {
    double seconds;
    long operations;
};

struct bench_case {
    const char *name, *help;
    enum shape shape;
    /* Every rank calls this. Only rank 0's result counts. */
    struct timing (*run)(struct load *, long iterations);
};

/* From the world. */
extern const struct bench_case CASES[]; /* ends with a null name */
extern int rank, ranks;
void world_start(void);
long world_follow_rank_0(long value);
void world_finish(void);

/* From the driver. */
double now(void);
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* From payload.c. */
extern bool verifying;
void load_map(struct load *);
void load_unmap(struct load *);
void load_fill(const struct load *, int sender);
void load_check(const struct load *, int sender);

static inline unsigned char *outgoing(const struct load *load, int i) { return load->out + i * load->extent; }
static inline unsigned char *incoming(const struct load *load, int i) { return load->in + i * load->extent; }

/* The three steps of an iteration's verification, which cost one branch when it is off. */
static inline void before_sending(const struct load *load)
{
    if (verifying)
        load_fill(load, rank);
}

static inline void after_receiving(const struct load *load, int sender)
{
    if (verifying)
        load_check(load, sender);
}

static inline void next_payload(struct load *load) { load->serial += load->count; }

#endif
