/* Keeps account of the heap, mappings and verbs objects that ferry acquires, and makes its set-up
 * calls fail on request. Calls from MPICH, the driver and the program pass through untouched. */
#include "callers.h"
#include "ledger.h"

#include <dlfcn.h>
#include <errno.h>
#include <ifaddrs.h>
#include <infiniband/verbs.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

/* The accounts. */

struct entry {
    struct entry *next;
    char *address;
    size_t amount;
    enum resource resource;
};

enum { BUCKETS = 65521 };
static struct entry *by_address[BUCKETS], *mappings;
static _Atomic long long totals[RESOURCES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct entry **bucket(const void *address) { return &by_address[(uintptr_t) address % BUCKETS]; }

static void enter(enum resource resource, void *address, size_t amount)
{
    struct entry *entry = __libc_malloc(sizeof *entry);
    struct entry **list = resource == MAPPED ? &mappings : bucket(address);
    *entry = (struct entry) { *list, address, amount, resource };
    *list = entry;
    totals[resource] += amount;
}

static void strike(struct entry **link)
{
    struct entry *entry = *link;
    *link = entry->next;
    totals[entry->resource] -= entry->amount;
    __libc_free(entry);
}

static void *acquired(enum resource resource, void *address, size_t amount)
{
    pthread_mutex_lock(&lock);
    if (address && address != MAP_FAILED)
        enter(resource, address, amount);
    pthread_mutex_unlock(&lock);
    return address;
}

/* Returns whether the address was ferry's. */
static bool released(enum resource resource, const void *address)
{
    pthread_mutex_lock(&lock);
    struct entry **link = bucket(address);
    while (*link && ((*link)->address != address || (*link)->resource != resource))
        link = &(*link)->next;
    bool found = *link;
    if (found)
        strike(link);
    pthread_mutex_unlock(&lock);
    return found;
}

static size_t whole_pages(size_t bytes) { return (bytes + getpagesize() - 1) & -(size_t) getpagesize(); }

/* A mapping may go in parts. */
static void unmapped(char *start, char *end)
{
    pthread_mutex_lock(&lock);
    for (struct entry **link = &mappings; *link;) {
        char *from = (*link)->address, *to = from + (*link)->amount;
        if (to <= start || end <= from) {
            link = &(*link)->next;
            continue;
        }
        strike(link);
        if (from < start)
            enter(MAPPED, from, start - from);
        if (end < to)
            enter(MAPPED, end, to - end);
    }
    pthread_mutex_unlock(&lock);
}

/* The failures. */

static _Atomic int steps_left;
static const char *_Atomic doomed_function, *_Atomic failed_function;

__attribute__((constructor)) static void read_environment(void) { doomed_function = getenv("LEDGER_FAIL"); }

static bool must_fail(const char *function)
{
    const char *doomed = doomed_function;
    if (!(steps_left > 0 && --steps_left == 0) && !(doomed && !strcmp(doomed, function)))
        return false;
    failed_function = function;
    /* Not ENOMEM, after which ferry tries again with less. */
    errno = EIO;
    return true;
}

static long long held(enum resource resource) { return totals[resource]; }
static void fail_step(int n) { steps_left = n; }
static void fail_every(const char *function) { doomed_function = function; }
static const char *last_failure(void) { return failed_function; }

const struct ledger test_ledger = { held, fail_step, fail_every, last_failure };

/* The heap. A block costs what malloc set aside for it, header included. */

static void *allocated(void *block, bool by_ferry)
{
    return by_ferry ? acquired(HEAP, block, malloc_usable_size(block) + sizeof(size_t)) : block;
}

void *malloc(size_t bytes) { return allocated(__libc_malloc(bytes), CALLED_BY_FERRY); }
void *calloc(size_t count, size_t bytes) { return allocated(__libc_calloc(count, bytes), CALLED_BY_FERRY); }

void *realloc(void *block, size_t bytes)
{
    bool by_ferry = released(HEAP, block) || CALLED_BY_FERRY;
    return allocated(__libc_realloc(block, bytes), by_ferry);
}

int posix_memalign(void **block, size_t alignment, size_t bytes)
{
    *block = allocated(__libc_memalign(alignment, bytes), CALLED_BY_FERRY);
    return *block ? 0 : ENOMEM;
}

void free(void *block)
{
    released(HEAP, block);
    __libc_free(block);
}

/* Mappings. */

static void *map(bool by_ferry, void *address, size_t bytes, int rights, int flags, int file, off_t offset)
{
    if (by_ferry && must_fail("mmap"))
        return MAP_FAILED;
    void *pages =
        (void *) syscall(SYS_mmap, address, bytes, (long) rights, (long) flags, (long) file, offset);
    return by_ferry ? acquired(MAPPED, pages, whole_pages(bytes)) : pages;
}

void *mmap(void *address, size_t bytes, int rights, int flags, int file, off_t offset)
{
    return map(CALLED_BY_FERRY, address, bytes, rights, flags, file, offset);
}
void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

int munmap(void *address, size_t bytes)
{
    unmapped(address, (char *) address + whole_pages(bytes));
    return syscall(SYS_munmap, address, bytes);
}

/* Everything else. */

/* libibverbs also exports an older version of most functions, which dlsym may prefer. */
static void *next_definition(const char *name)
{
    void *function = dlvsym(RTLD_NEXT, name, "IBVERBS_1.1");
    return function ? function : dlsym(RTLD_NEXT, name);
}
#define REAL(function) ((typeof(&function)) next_definition(#function))

#define MAY_FAIL(failure, function, parameters, arguments)                                        \
    int (function) parameters                                                                     \
    {                                                                                             \
        return CALLED_BY_FERRY && must_fail(#function) ? failure : REAL(function) arguments;      \
    }

#define CREATES(type, function, parameters, arguments)                                            \
    type *(function) parameters                                                                   \
    {                                                                                             \
        if (!CALLED_BY_FERRY)                                                                     \
            return REAL(function) arguments;                                                      \
        return must_fail(#function) ? NULL : acquired(VERBS_OBJECTS, REAL(function) arguments, 1); \
    }

/* A call that is refused, as for an object still in use, releases nothing. */
#define DESTROYS(type, function)                                                                  \
    int function(type *object)                                                                    \
    {                                                                                             \
        int error = REAL(function)(object);                                                       \
        if (!error)                                                                               \
            released(VERBS_OBJECTS, object);                                                      \
        return error;                                                                             \
    }

MAY_FAIL(-1, socket, (int domain, int type, int protocol), (domain, type, protocol))
MAY_FAIL(-1, bind, (int fd, __CONST_SOCKADDR_ARG address, socklen_t length), (fd, address, length))
MAY_FAIL(-1, listen, (int fd, int backlog), (fd, backlog))
MAY_FAIL(-1, getifaddrs, (struct ifaddrs **list), (list))
MAY_FAIL(-1, epoll_create1, (int flags), (flags))
MAY_FAIL(-1, epoll_ctl, (int set, int change, int fd, struct epoll_event *event), (set, change, fd, event))
MAY_FAIL(-1, eventfd, (unsigned count, int flags), (count, flags))
MAY_FAIL(-1, timerfd_create, (int clock, int flags), (clock, flags))
MAY_FAIL(EAGAIN, pthread_create,
         (pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *), void *argument),
         (thread, options, run, argument))
MAY_FAIL(EIO, ibv_query_device, (struct ibv_context *device, struct ibv_device_attr *out), (device, out))
MAY_FAIL(EIO, ibv_modify_qp, (struct ibv_qp *qp, struct ibv_qp_attr *state, int mask), (qp, state, mask))

CREATES(struct ibv_device *, ibv_get_device_list, (int *count), (count))
CREATES(struct ibv_context, ibv_open_device, (struct ibv_device *device), (device))
CREATES(struct ibv_pd, ibv_alloc_pd, (struct ibv_context *device), (device))
CREATES(struct ibv_comp_channel, ibv_create_comp_channel, (struct ibv_context *device), (device))
CREATES(struct ibv_cq, ibv_create_cq,
        (struct ibv_context *device, int depth, void *user, struct ibv_comp_channel *channel, int vector),
        (device, depth, user, channel, vector))
CREATES(struct ibv_srq, ibv_create_srq, (struct ibv_pd *pd, struct ibv_srq_init_attr *shape), (pd, shape))
CREATES(struct ibv_qp, ibv_create_qp, (struct ibv_pd *pd, struct ibv_qp_init_attr *shape), (pd, shape))
CREATES(struct ibv_mr, ibv_reg_mr, (struct ibv_pd *pd, void *start, size_t bytes, int rights),
        (pd, start, bytes, rights))
CREATES(struct ibv_mr, ibv_reg_mr_iova2,
        (struct ibv_pd *pd, void *start, size_t bytes, uint64_t iova, unsigned rights),
        (pd, start, bytes, iova, rights))

DESTROYS(struct ibv_context, ibv_close_device)
DESTROYS(struct ibv_pd, ibv_dealloc_pd)
DESTROYS(struct ibv_comp_channel, ibv_destroy_comp_channel)
DESTROYS(struct ibv_cq, ibv_destroy_cq)
DESTROYS(struct ibv_srq, ibv_destroy_srq)
DESTROYS(struct ibv_qp, ibv_destroy_qp)
DESTROYS(struct ibv_mr, ibv_dereg_mr)

void ibv_free_device_list(struct ibv_device **list)
{
    released(VERBS_OBJECTS, list);
    REAL(ibv_free_device_list)(list);
}
