/* What preload_ledger.so offers a test program, as the symbol `test_ledger`. */
#ifndef LEDGER_H
#define LEDGER_H

enum resource { HEAP, MAPPED, VERBS_OBJECTS, RESOURCES };

struct ledger {
    /* What ferry has acquired and not released: bytes, or a count of verbs objects. */
    long long (*held)(enum resource);
    /* Makes the n-th of ferry's set-up calls from now on fail. */
    void (*fail_step)(int n);
    /* Makes every call by ferry of one function fail; NULL ends that. So does LEDGER_FAIL, from the start. */
    void (*fail_every)(const char *function);
    /* The function that was last made to fail, or NULL. */
    const char *(*last_failure)(void);
};

#endif
