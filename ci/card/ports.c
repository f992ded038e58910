/* The made-up devices and their ports, as FERRY_CARD_PORTS describes them. */
#include "card.h"

struct device devices[MAX_PORTS];
struct port ports[MAX_PORTS];
unsigned device_count, port_count;

/* The speed is each lane's, as ibv_query_port encodes it. */
static const struct rate rates[] = {
    { 100, 4, 32, "EDR" }, { 10, 1, 4, "QDR" },  { 25, 1, 32, "EDR" },  { 40, 4, 4, "QDR" },
    { 50, 1, 64, "HDR" },  { 56, 4, 16, "FDR" }, { 200, 4, 64, "HDR" }, { 400, 4, 128, "NDR" },
};

static const struct rate *parse_rate(const char *text)
{
    FOR_EACH(rate, rates, COUNT_OF(rates))
        if (rate->gbps == parse_number("rate", text, 10, 400))
            return rate;
    give_up("rate must be 10, 25, 40, 50, 56, 100, 200 or 400, not %s", text);
}

static unsigned parse_mtu(const char *text)
{
    unsigned mtu = parse_number("mtu", text, 256, 4096);
    if (!powerof2(mtu))
        give_up("mtu must be a power of two, not %u", mtu);
    return mtu;
}

static unsigned parse_choice(const char *key, const char *text, const char *const names[3])
{
    for (unsigned index = 0; index < 3; index++)
        if (!strcmp(names[index], text))
            return index;
    give_up("%s must be %s, %s or %s, not \"%s\"", key, names[0], names[1], names[2], text);
}

static void parse_pkeys(uint16_t *table, char *list)
{
    for (unsigned index = 0; index < PKEY_TABLE_LENGTH; index++)
        table[index] = list ? parse_number("pkeys", strsep(&list, ","), 0, 0xffff) : 0;
    if (list)
        give_up("pkeys has room for %d keys", PKEY_TABLE_LENGTH);
}

void describe_port(struct port *port, const char *word)
{
    static const char *const links[] = { [INFINIBAND] = "ib", [ETHERNET] = "ethernet", [IWARP] = "iwarp" };
    static const char *const state_names[] = { "down", "init", "active" };
    static const enum ibv_port_state states[] = { IBV_PORT_DOWN, IBV_PORT_INIT, IBV_PORT_ACTIVE };
    struct place *place = &port->place;
    char *value = strdupa(word), *key = strsep(&value, "=");
    if (!value)
        give_up("a port is described by KEY=VALUE, not \"%s\"", word);
    else if (!strcmp(key, "link"))
        place->link = parse_choice(key, value, links);
    else if (!strcmp(key, "state"))
        place->state = states[parse_choice(key, value, state_names)];
    else if (!strcmp(key, "fabric"))
        place->fabric = parse_number(key, value, 0, UINT32_MAX);
    else if (!strcmp(key, "lid"))
        place->lid = parse_number(key, value, 1, 0xbfff);
    else if (!strcmp(key, "address"))
        place->address = parse_number(key, value, 1, 0xffff);
    else if (!strcmp(key, "subnet"))
        place->subnet = parse_number(key, value, 0, 255);
    else if (!strcmp(key, "prefix"))
        place->prefix = parse_number(key, value, 0, UINT64_MAX);
    else if (!strcmp(key, "grh"))
        place->needs_global_header = parse_number(key, value, 0, 1);
    else if (!strcmp(key, "manager"))
        port->manager_lid = parse_number(key, value, 1, 0xbfff);
    else if (!strcmp(key, "pkeys"))
        parse_pkeys(port->pkeys, value);
    else if (!strcmp(key, "mtu"))
        port->mtu = parse_mtu(value);
    else if (!strcmp(key, "rate"))
        port->rate = parse_rate(value);
    else if (!strcmp(key, "class"))
        port->traffic_class = parse_number(key, value, 0, 255);
    else if (!strcmp(key, "numa"))
        port->numa_node = parse_number(key, value, 0, 1023);
    else
        give_up("a port has no key \"%s\"", key);
}

struct port *port_named(const char *name)
{
    FOR_EACH(port, ports, port_count) {
        char own[IBV_SYSFS_NAME_MAX + 16];
        snprintf(own, sizeof own, "%s:%u", port->device->verbs.name, port->number);
        if (!strcmp(own, name))
            return port;
    }
    return NULL;
}

static struct port *add_port(const char *name)
{
    char *number = strdupa(name), *device_name = strsep(&number, ":");
    if (port_count == MAX_PORTS)
        give_up("FERRY_CARD_PORTS has room for %d ports", MAX_PORTS);
    if (!*device_name || strlen(device_name) >= IBV_SYSFS_NAME_MAX || strpbrk(device_name, "/."))
        give_up("\"%s\" is no name for a device", device_name);
    struct device *device = devices;
    while (device < devices + device_count && strcmp(device->verbs.name, device_name))
        device++;
    if (device == devices + device_count)
        strcpy(devices[device_count++].verbs.name, device_name);
    if (number && parse_number("a port's number", number, 1, MAX_PORTS) != device->port_count + 1)
        give_up("list the ports of %s in order, from 1", device_name);

    /* No two ranks share an address, so that one that takes its own for its peer's is found out. */
    unsigned address = 2 + settings.rank % 4096 * MAX_PORTS + port_count;
    struct port *port = device->ports[device->port_count++] = &ports[port_count++];
    *port = (struct port) {
        .device = device, .number = device->port_count, .manager_lid = 1, .mtu = 4096, .rate = rates,
        .traffic_class = -1, .numa_node = -1, .pkeys = { 0xffff },
        .place = { .link = settings.card->link, .state = IBV_PORT_ACTIVE, .lid = address, .address = address,
                   .prefix = UINT64_C(0xfe80) << 48, .has_roce_v1 = settings.card->has_roce_v1 },
    };
    return port;
}

static void set_kind(struct ibv_device *device, enum link link)
{
    device->node_type = link == IWARP ? IBV_NODE_RNIC
        : link == PROPRIETARY         ? IBV_NODE_UNSPECIFIED
                                      : IBV_NODE_CA;
    device->transport_type = link == IWARP ? IBV_TRANSPORT_IWARP
        : link == PROPRIETARY              ? IBV_TRANSPORT_UNSPECIFIED
                                           : IBV_TRANSPORT_IB;
}

void make_ports(void)
{
    for (char *list = strdupa(settings.ports); list;) {
        char *rest, *word = strtok_r(strsep(&list, ";"), " ", &rest);
        bool is_named = word && !strchr(word, '=');
        struct port *port = add_port(is_named ? word : settings.card->device);
        for (word = is_named ? strtok_r(NULL, " ", &rest) : word; word; word = strtok_r(NULL, " ", &rest))
            describe_port(port, word);
        set_kind(&port->device->verbs, port->place.link);
        write_sysfs(port);
    }
}
