/* The command line, and the choice of how many iterations fill the time allowed. */

#include <getopt.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "bench.h"

enum { LARGEST_NUMBER = 1 << 28, MOST_GROWTH = 8 };

struct request {
    const char *text;
    const struct bench_case *kind;
    long number;
};

int rank, ranks;

static double batch_seconds = 0.1;
static long limit_seconds = 60, fixed_iterations;
static char last_words[128];

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void fail(const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "bench: %s\n", text);
    exit(EXIT_FAILURE);
}

static void print_help(const char *program)
{
    printf("Usage: %s [OPTION...] CASE:NUMBER...\n\n"
           "Prints `result CASE:NUMBER SECONDS OPERATIONS BYTES` for each case.\n\n"
           "  --seconds S     time a batch of about S seconds (%g)\n"
           "  --iterations N  time exactly N iterations instead, with no warm-up\n"
           "  --limit S       after S seconds in one case, print `unfinished CASE:NUMBER` and exit (%ld)\n"
           "  --verify        check every byte of every payload; the times then mean little\n\n",
           program, batch_seconds, limit_seconds);
    for (const struct bench_case *kind = CASES; kind->name; kind++)
        printf("  %-16s%s\n", kind->name, kind->help);
}

static long parse_number(const char *text, const char *what)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > LARGEST_NUMBER)
        fail("%s needs a whole number from 1 to %d, not \"%s\"", what, LARGEST_NUMBER, text);
    return number;
}

static double parse_seconds(const char *text)
{
    char *end;
    double seconds = strtod(text, &end);
    if (*end || !(seconds > 0 && seconds <= 3600))
        fail("--seconds needs a number above 0 and up to 3600, not \"%s\"", text);
    return seconds;
}

static void parse_options(int argc, char **argv)
{
    static const struct option options[] = {
        {"seconds", required_argument, NULL, 's'}, {"iterations", required_argument, NULL, 'i'},
        {"limit", required_argument, NULL, 'l'},   {"verify", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},          {NULL, 0, NULL, 0},
    };
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;)
        switch (option) {
        case 's': batch_seconds = parse_seconds(optarg); break;
        case 'i': fixed_iterations = parse_number(optarg, "--iterations"); break;
        case 'l': limit_seconds = parse_number(optarg, "--limit"); break;
        case 'v': verifying = true; break;
        case 'h': print_help(argv[0]); exit(EXIT_SUCCESS);
        default: fail("see --help");
        }
    if (optind == argc)
        fail("name at least one case (see --help)");
}

static struct request parse_request(const char *text)
{
    for (const struct bench_case *kind = CASES; kind->name; kind++) {
        size_t length = strlen(kind->name);
        if (strncmp(text, kind->name, length) != 0 || text[length] != ':')
            continue;
        long number = parse_number(text + length + 1, kind->name);
        if (kind->shape == STRIDED_WINDOW && number % BLOCK)
            fail("%s needs a multiple of %d bytes", kind->name, BLOCK);
        return (struct request) {text, kind, number};
    }
    fail("\"%s\" is not CASE:NUMBER for any case (see --help)", text);
}

static struct load plan_load(enum shape shape, long number)
{
    int window = number <= LARGEST_SMALL_MESSAGE ? SMALL_WINDOW : LARGE_WINDOW;
    switch (shape) {
    case OVERLAP:
    case ONE_MESSAGE: return (struct load) {.size = number, .extent = number, .count = 1};
    case HALO: return (struct load) {.size = number, .extent = number, .count = HALO_FACES};
    case BURST:
    case WINDOW: return (struct load) {.size = number, .extent = number, .count = window};
    case STRIDED_WINDOW: return (struct load) {.size = number, .extent = number / BLOCK * STRIDE, .count = window};
    default: return (struct load) {.size = 8, .extent = 8, .count = number};
    }
}

/* How long the next batch should be, or 0 if the one just timed is the result. */
static long next_iterations(long iterations, double seconds, bool was_first)
{
    /* The first batch is only a warm-up, unless it was so slow that warmth cannot matter. */
    if (seconds >= (was_first ? limit_seconds / 8.0 : batch_seconds))
        return 0;
    double growth = 1.2 * batch_seconds / seconds;
    return 1 + (long) (iterations * (growth < MOST_GROWTH ? growth : MOST_GROWTH));
}

static struct timing time_batches(const struct bench_case *kind, struct load *load)
{
    struct timing timing;
    long iterations = world_follow_rank_0(fixed_iterations ? fixed_iterations : 1);
    for (bool first = true; iterations; first = false) {
        double start = now();
        timing = kind->run(load, iterations);
        bool counts_part = kind->shape == BURST || kind->shape == OVERLAP || kind->shape == QUESTIONS;
        double spent = counts_part ? now() - start : timing.seconds;
        /* The peers of an idle poll must be told its length beforehand, so it has a single batch. */
        if (fixed_iterations || kind->shape == PEERS)
            break;
        iterations = world_follow_rank_0(next_iterations(iterations, spent, first));
    }
    return timing;
}

/* The launcher ends the other ranks. */
static void give_up(int signal_number)
{
    ssize_t written = write(STDOUT_FILENO, last_words, strlen(last_words));
    _exit(written < 0 ? EXIT_FAILURE : 128 + signal_number);
}

static void measure(struct request request)
{
    struct load load = plan_load(request.kind->shape, request.number);
    load_map(&load);
    if (rank == 0) {
        snprintf(last_words, sizeof last_words, "unfinished %s\n", request.text);
        signal(SIGALRM, give_up);
        alarm(limit_seconds);
    }
    struct timing timing = time_batches(request.kind, &load);
    if (rank == 0) {
        alarm(0);
        size_t bytes = load.size * (request.kind->shape == PEERS ? load.count : timing.operations);
        printf("result %s %.9f %ld %zu\n", request.text, timing.seconds, timing.operations, bytes);
        fflush(stdout);
    }
    load_unmap(&load);
}

int main(int argc, char **argv)
{
    parse_options(argc, argv);
    int count = argc - optind;
    struct request requests[count];
    for (int i = 0; i < count; i++)
        requests[i] = parse_request(argv[optind + i]);

    world_start();
    for (int i = 0; i < count; i++)
        measure(requests[i]);
    world_finish();
    return EXIT_SUCCESS;
}
