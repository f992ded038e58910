/* Rule 12: the changes that FERRY_CARD_CHANGES schedules, and the faults that a seed picks. */
#include "card.h"

enum { MAX_CHANGES = 16, MAX_WORDS = 16 };
#define FILE_CHECK_INTERVAL (10 * MILLISECOND)

static struct change {
    struct port *port;
    char *words[MAX_WORDS];
    unsigned word_count;
    uint64_t down_for;
    bool stops_datagrams;
    /* It is due when all of these hold. */
    uint64_t after_sends, not_before;
    const char *file;
    bool is_done;
} changes[MAX_CHANGES];
static unsigned change_count;

uint64_t next_change_at_send = NEVER;

static void parse_change(const char *text)
{
    if (change_count == MAX_CHANGES)
        give_up("FERRY_CARD_CHANGES has room for %d changes", MAX_CHANGES);
    struct change *change = &changes[change_count++];
    change->port = ports;
    char *rest, *copy = strcpy(allocate(strlen(text) + 1, 1), text);
    for (char *word = strtok_r(copy, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        struct port trial = *change->port;
        if (!strchr(word, '=')) {
            if (!(change->port = port_named(word)))
                give_up("FERRY_CARD_CHANGES names %s, which is no DEVICE:PORT here", word);
        } else if (!strncmp(word, "after=", 6)) {
            change->after_sends = parse_number("after", word + 6, 1, UINT32_MAX);
        } else if (!strncmp(word, "when=", 5)) {
            change->file = word + 5;
        } else if (!strncmp(word, "down_ms=", 8)) {
            change->down_for = parse_number("down_ms", word + 8, 1, UINT32_MAX) * MILLISECOND;
        } else if (!strcmp(word, "datagrams=stop")) {
            change->stops_datagrams = true;
        } else if (change->word_count < MAX_WORDS) {
            describe_port(&trial, word);
            change->words[change->word_count++] = word;
        } else {
            give_up("a change has room for %d keys", MAX_WORDS);
        }
    }
    if (!change->after_sends && !change->file)
        give_up("the change \"%s\" needs after=SENDS or when=FILE", text);
}

static void pick_fault(const char *name)
{
    static const char *const names[] = { "rtr", "mtu", "flap", "lid", "gid", "queue-pairs" };
    if (!strcmp(name, "any"))
        name = names[draw(FAULTS) % COUNT_OF(names)];
    char change[64] = "";
    unsigned after = 1 + draw(FAULTS) % 64, address = 0xa000 + settings.rank % 4096;
    if (!strcmp(name, "rtr"))
        settings.rtr_timeouts = 1 + draw(FAULTS) % 3;
    else if (!strcmp(name, "mtu"))
        settings.path_mtu = 1024 << draw(FAULTS) % 2;
    else if (!strcmp(name, "queue-pairs"))
        settings.queue_pairs = draw(FAULTS) % 4;
    else if (!strcmp(name, "flap"))
        sprintf(change, "down_ms=2000 after=%u", after);
    else if (!strcmp(name, "lid"))
        sprintf(change, "lid=%u after=%u", address, after);
    else if (!strcmp(name, "gid"))
        sprintf(change, "address=%u after=%u", address, after);
    else
        give_up("FERRY_CARD_FAULTS takes rtr, mtu, flap, lid, gid, queue-pairs or any, not \"%s\"", name);
    if (*change)
        parse_change(change);
    dprintf(STDERR_FILENO, "card[%u] fault: %s %s\n", settings.rank, name, change);
}

void plan_faults(void)
{
    for (char *list = *settings.changes ? strdupa(settings.changes) : NULL; list;)
        parse_change(strsep(&list, ";"));
    for (char *list = *settings.faults ? strdupa(settings.faults) : NULL; list;)
        pick_fault(strsep(&list, ","));
    if (make_changes() != NEVER)
        wake_clock();
}

static void announce(const struct port *old, const struct port *port)
{
    const struct place *was = &old->place, *is = &port->place;
    struct qp *qp;
    LIST_FOREACH(qp, &queue_pairs, link)
        if (qp->port == port)
            publish(qp);
    write_sysfs(port);
    if ((was->state == IBV_PORT_ACTIVE) != (is->state == IBV_PORT_ACTIVE))
        raise_port_event(port, is->state == IBV_PORT_ACTIVE ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
    if (was->lid != is->lid && is->link == INFINIBAND)
        raise_port_event(port, IBV_EVENT_LID_CHANGE);
    if (old->manager_lid != port->manager_lid && is->link == INFINIBAND)
        raise_port_event(port, IBV_EVENT_SM_CHANGE);
    if (was->address != is->address || was->prefix != is->prefix || was->subnet != is->subnet)
        raise_port_event(port, IBV_EVENT_GID_CHANGE);
    if (memcmp(old->pkeys, port->pkeys, sizeof port->pkeys))
        raise_port_event(port, IBV_EVENT_PKEY_CHANGE);
}

static void make(struct change *change)
{
    struct port *port = change->port, old = *port;
    FOR_EACH(word, change->words, change->word_count)
        describe_port(port, *word);
    change->is_done = true;
    struct qp *qp;
    LIST_FOREACH(qp, &queue_pairs, link)
        if (change->stops_datagrams && qp->port == port && !is_reliable(qp))
            stop(qp);
    if (change->down_for) {
        port->place.state = IBV_PORT_DOWN;
        *change = (struct change) { port, { "state=active" }, 1, .not_before = now() + change->down_for };
    }
    summary.changes++;
    announce(&old, port);
    wake_clock();
}

uint64_t make_changes(void)
{
    uint64_t next = next_change_at_send = NEVER;
    FOR_EACH(change, changes, change_count) {
        if (!change->is_done && summary.sends >= change->after_sends && now() >= change->not_before &&
            (!change->file || !access(change->file, F_OK)))
            make(change);
        if (change->is_done)
            continue;
        if (summary.sends < change->after_sends)
            next_change_at_send = MIN(next_change_at_send, change->after_sends);
        if (change->file)
            next = MIN(next, now() + FILE_CHECK_INTERVAL);
        if (change->not_before)
            next = MIN(next, change->not_before);
    }
    return next;
}
