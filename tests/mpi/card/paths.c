/* The stand-in's fabric: what its ports say, which paths work, and how they change. */
#include "ends.h"

#include <arpa/inet.h>

/* One try, of a few milliseconds. */
static void be_impatient(void) { a.path.timeout = 10, a.path.retry_cnt = 0; }

/* The arguments say what to do to the right path, and then what lengths to write. Prints their fates. */
static void write_over(void)
{
    prepare_ends(0);
    const char *how = *arguments++;
    if (!strcmp(how, "own_lid"))
        a.path.ah_attr.dlid = b.path.ah_attr.dlid;
    if (!strcmp(how, "wrong_way_back"))
        b.path.ah_attr.dlid++;
    if (!strcmp(how, "global"))
        a.path.ah_attr.is_global = true;
    if (!strcmp(how, "roce_v1"))
        a.path.ah_attr.grh.sgid_index--, b.path.ah_attr.grh.sgid_index--;
    if (!strcmp(how, "second_pkey"))
        a.path.pkey_index = 1;
    if (!strcmp(how, "mtu_1024"))
        a.path.path_mtu = b.path.path_mtu = IBV_MTU_1024;
    be_impatient();
    connect_end(&a), connect_end(&b);
    for (; *arguments; arguments++) {
        CHECK_EQ(post_write(number_argument(0), SIGNALLED), 0);
        enum ibv_wc_status status = next_completion(&a).status;
        CHECK(status == IBV_WC_SUCCESS || status == IBV_WC_RETRY_EXC_ERR);
        printf("%s ", status ? "lost" : "arrived");
    }
}

static void print_file(const struct end *end, const char *name)
{
    char path[512], text[64] = "none\n";
    sprintf(path, "%s/%s", end->context->device->ibdev_path, name);
    FILE *file = fopen(path, "r");
    CHECK(!file || fgets(text, sizeof text, file));
    printf("%s", text);
}

static void print_port(const struct end *end)
{
    struct ibv_port_attr port;
    struct ibv_gid_entry gid = best_gid(end), beyond;
    union ibv_gid plain;
    __be16 pkey;
    CHECK(!ibv_query_port(end->context, end->port, &port));
    CHECK(!ibv_query_pkey(end->context, end->port, 0, &pkey));
    CHECK(!ibv_query_gid(end->context, end->port, gid.gid_index, &plain) && !memcmp(&plain, &gid.gid, 16));
    CHECK_EQ(ibv_query_gid_ex(end->context, end->port, gid.gid_index + 1, &beyond, 0), ENODATA);
    printf("%s:%d link=%d lid=%d manager=%d pkey=%#x gid=%s type=%d\n", end->context->device->name, end->port,
           port.link_layer, port.lid, port.sm_lid, ntohs(pkey),
           inet_ntop(AF_INET6, &plain, (char[64]) { 0 }, 64), gid.gid_type);
}

static void describe(void)
{
    open_end(&a), open_end(&b);
    print_port(&a), print_port(&b);
    print_file(&b, "ports/1/rate"), print_file(&b, "ports/1/gid_attrs/types/3");
    print_file(&b, "tc/1/traffic_class");
}

/* The port goes down at the first send, for as many milliseconds as the argument says. */
static void flap(void)
{
    prepare_ends(8);
    a.path.timeout = 17;
    connect_end(&a), connect_end(&b);
    double start = now();
    strcpy(a.buffer, "stalled");
    CHECK_EQ(post_write(8, INLINE | SIGNALLED), 0);
    strcpy(a.buffer, "changed");
    CHECK_EQ(expect_event(&a, IBV_EVENT_PORT_ERR).element.port_num, 1);
    expect(&a, 8, IBV_WC_SUCCESS);
    CHECK(now() - start >= number_argument(0) / 1000. && !strcmp(b.buffer, "stalled"));
    expect_event(&a, IBV_EVENT_PORT_ACTIVE);
    CHECK_EQ(fcntl(a.context->async_fd, F_SETFL, O_NONBLOCK), 0);
    CHECK(ibv_get_async_event(a.context, &(struct ibv_async_event) { 0 }) && errno == EAGAIN);
}

/* b's LID, GID and partitions change once the file "now" exists. The old path dies, and a new one works. */
static void readdress(void)
{
    prepare_ends(0);
    be_impatient();
    connect_end(&a), connect_end(&b);
    print_port(&b);
    close(creat("now", 0600));
    expect_event(&b, IBV_EVENT_LID_CHANGE);
    expect_event(&b, IBV_EVENT_GID_CHANGE);
    expect_event(&b, IBV_EVENT_PKEY_CHANGE);
    print_port(&b);
    CHECK_EQ(post_write(8, 0), 0);
    expect(&a, 8, IBV_WC_RETRY_EXC_ERR);
    create_queue_pair(&a, 0), create_queue_pair(&b, 0);
    find_path(&a, &b), find_path(&b, &a);
    connect_end(&a), connect_end(&b);
    CHECK_EQ(post_write(8, SIGNALLED), 0);
    expect(&a, 8, IBV_WC_SUCCESS);
}

static void slow_neighbour(void)
{
    prepare_ends(0);
    a.path.ah_attr.grh.traffic_class = 106;
    a.path.path_mtu = IBV_MTU_2048;
    CHECK_EQ(move(&a, IBV_QPS_INIT, TO_INIT), 0);
    int error;
    for (int tries = 0; (error = move(&a, IBV_QPS_RTR, TO_RTR)) == ETIMEDOUT; tries++)
        CHECK_IS(tries, <, 10);
    CHECK_EQ(error, 0);
}

int main(int argc, char **argv)
{
    return RUN_ONE(argc, argv, SCENARIO(write_over), SCENARIO(describe), SCENARIO(flap), SCENARIO(readdress),
                   SCENARIO(slow_neighbour));
}
