/* A little of everything, for tests about what surrounds a job: its settings, its log, its link line. */
#include "payloads.h"

static void exchange(void)
{
    exchange_with_all(WORLD, SMALL);
    exchange_with_all(WORLD, LARGE);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(exchange));
}
