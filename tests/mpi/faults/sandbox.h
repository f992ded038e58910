/* Runs a command with some system calls forbidden. */
#pragma once

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP_IF(value, equal, unequal) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, equal, unequal)
#define REFUSE(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))

/* What the rules do not refuse is allowed. */
#define MAIN_WITH_RULES(...)                                                                                  \
    int main(int argc, char **argv)                                                                           \
    {                                                                                                         \
        struct sock_filter rules[] = { LOAD(nr), __VA_ARGS__, BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW) }; \
        return run_with((struct sock_fprog) { sizeof rules / sizeof *rules, rules }, argc, argv);             \
    }

static inline int run_with(struct sock_fprog filter, int argc, char **argv)
{
    if (argc < 2) {
        printf("Usage: %s COMMAND [ARGUMENT...]\n", argv[0]);
        return 2;
    }
    if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        execvp(argv[1], argv + 1);
    perror(argv[1]);
    return 1;
}
