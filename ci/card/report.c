/* What the stand-in prints. Each line is one write, so that ranks do not mix theirs. */
#include "card.h"

#include <inttypes.h>
#include <stdarg.h>

struct summary summary;

static const char *const rule_names[] = {
    [STATES] = "states",     [SEND_SLOTS] = "send slots", [COMPLETION_QUEUE] = "completion queue",
    [REQUESTS] = "requests", [BUFFERS] = "buffers",       [TEARDOWN] = "teardown",
};

static void say(const char *heading, const char *format, va_list values)
{
    char text[512];
    vsnprintf(text, sizeof text, format, values);
    dprintf(STDERR_FILENO, "card[%u] %s: %s\n", settings.rank, heading, text);
    remove_sysfs();
}

void broke(enum rule rule, const char *format, ...)
{
    char heading[64];
    snprintf(heading, sizeof heading, "rule %d (%s) is broken", rule, rule_names[rule]);
    va_list values;
    va_start(values, format);
    say(heading, format, values);
    va_end(values);
    abort();
}

void give_up(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    say("error", format, values);
    va_end(values);
    _exit(2);
}

void print_summary(void)
{
    char *text;
    size_t length;
    FILE *line = open_memstream(&text, &length);
    if (!line)
        give_up("no memory for the summary");
#define SHOW(field) fprintf(line, " " #field "=%" PRIu64, (uint64_t) summary.field)
    SHOW(opens), SHOW(registrations), SHOW(relaxed_registrations), SHOW(most_pinned);
    SHOW(queue_pairs), SHOW(refused_queue_pairs), SHOW(rtr_timeouts), SHOW(sends), SHOW(split_writes);
    SHOW(retries_exceeded), SHOW(lost_receives), SHOW(changes);
    SHOW(datagrams), SHOW(lost_datagrams), SHOW(address_handles);
    if (summary.port) {
        fprintf(line, " port=%s:%u", summary.port->device->verbs.name, summary.port->number);
        SHOW(path_mtu), SHOW(traffic_class), SHOW(service_level), SHOW(pkey), SHOW(gid_index);
    }
    fclose(line);
    dprintf(STDERR_FILENO, "card[%u] summary: card=%s%s\n", settings.rank, settings.card->name, text);
    free(text);
}
