/* The environment's variables. NAME_3 outweighs NAME in rank 3. */
#include "card.h"

#include <ctype.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define PREFIX "FERRY_CARD"

struct settings settings;
static const char *card_name = "";
static uint64_t drawn[SERIES];

static const struct variable {
    const char *name, **text;
    uint64_t *number, usual, least, most;
} variables[] = {
    { PREFIX, .text = &card_name },
    { PREFIX "_PORTS", .text = &settings.ports },
    { PREFIX "_CHANGES", .text = &settings.changes },
    { PREFIX "_FAULTS", .text = &settings.faults },
    { PREFIX "_SEED", NULL, &settings.seed, 0, 0, UINT64_MAX },
    { PREFIX "_PATH_MTU", NULL, &settings.path_mtu, 4096, 0, 4096 },
    { PREFIX "_INBOUND_MTU", NULL, &settings.inbound_mtu, 4096, 0, 4096 },
    { PREFIX "_RTR_TIMEOUTS", NULL, &settings.rtr_timeouts, 0, 0, UINT32_MAX },
    { PREFIX "_QUEUE_PAIRS", NULL, &settings.queue_pairs, UNSET, 0, UINT32_MAX },
    { PREFIX "_RECEIVES", NULL, &settings.receives, UNSET, 0, UINT32_MAX },
    { PREFIX "_ADDRESS_HANDLES", NULL, &settings.address_handles, UNSET, 0, UINT32_MAX },
    { PREFIX "_ARP_MS", NULL, &settings.arp_ms, 0, 0, 60000 },
    { PREFIX "_VLAN", NULL, &settings.vlan, 0, 0, 4094 },
    { PREFIX "_PIN_LIMIT", NULL, &settings.pin_limit, UNSET, 0, UINT64_MAX },
    { PREFIX "_PAGE", NULL, &settings.page, 4096, 4096, 65536 },
    { PREFIX "_FLUSH_MS", NULL, &settings.flush_ms, UNSET, 0, UINT32_MAX },
    { PREFIX "_FLUSH_RECEIVES", NULL, &settings.flush_receives, 0, 0, 1024 },
    { PREFIX "_SPLIT", NULL, &settings.split, 8, 0, UINT32_MAX },
    { PREFIX "_HIDE_SYSFS", NULL, &settings.hide_sysfs, 0, 0, 1 },
    { PREFIX "_SUMMARY", NULL, &settings.summary, 0, 0, 1 },
};

uint64_t parse_number(const char *name, const char *text, uint64_t least, uint64_t most)
{
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, strncmp(text, "0x", 2) ? 10 : 16);
    if (!isdigit(*text) || *end || errno || number < least || number > most)
        give_up("%s needs a number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", name, least, most, text);
    return number;
}

/* A misspelt fault would otherwise leave a test passing without it. */
static void check_known(const char *assignment)
{
    FOR_EACH(variable, variables, COUNT_OF(variables)) {
        if (strncmp(assignment, variable->name, strlen(variable->name)))
            continue;
        const char *rest = assignment + strlen(variable->name);
        if (rest[0] == '_' && isdigit(rest[1]))
            rest += 1 + strspn(rest + 1, "0123456789");
        if (*rest == '=')
            return;
    }
    give_up("there is no variable %.*s", (int) strcspn(assignment, "="), assignment);
}

static uint64_t locked_memory_limit(void)
{
    struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
    struct __user_cap_data_struct rights[2];
    struct rlimit limit;
    bool is_exempt = !syscall(SYS_capget, &header, rights) && rights[0].effective & 1 << CAP_IPC_LOCK;
    return is_exempt || getrlimit(RLIMIT_MEMLOCK, &limit) ? UNSET : limit.rlim_cur;
}

void read_settings(void)
{
    const char *rank = getenv("PMI_RANK") ?: getenv("OMPI_COMM_WORLD_RANK") ?: "0";
    settings.rank = parse_number("the rank", rank, 0, UINT32_MAX);
    for (char **assignment = environ; *assignment; assignment++)
        if (!strncmp(*assignment, PREFIX, strlen(PREFIX)))
            check_known(*assignment);
    FOR_EACH(variable, variables, COUNT_OF(variables)) {
        char own[64];
        snprintf(own, sizeof own, "%s_%u", variable->name, settings.rank);
        const char *text = getenv(own) ?: getenv(variable->name) ?: "";
        if (variable->text)
            *variable->text = text;
        else if (*text)
            *variable->number = parse_number(variable->name, text, variable->least, variable->most);
        else
            *variable->number = variable->usual;
    }
    settings.card = profile_named(card_name);
    if (settings.pin_limit == UNSET)
        settings.pin_limit = locked_memory_limit();
}

uint32_t draw(enum series series)
{
    uint64_t mixed = settings.seed + ((uint64_t) (settings.rank * SERIES + series) << 32);
    mixed += ++drawn[series] * 0x9e3779b97f4a7c15;
    for (int round = 0; round < 2; round++)
        mixed = (mixed ^ mixed >> 32) * 0xd1342543de82ef95;
    return mixed >> 32;
}
