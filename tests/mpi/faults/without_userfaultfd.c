/* Runs a command with userfaultfd forbidden, as container runtimes do by default. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP_IF(value, equal, unequal) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, equal, unequal)

int main(int argc, char **argv)
{
    if (argc < 2 || !strcmp(argv[1], "--help")) {
        printf("Usage: %s COMMAND [ARGUMENT...]\n", argv[0]);
        return argc < 2 ? 2 : 0;
    }
    /* There are two ways to get one: the system call, and an ioctl on /dev/userfaultfd. */
    struct sock_filter rules[] = {
        LOAD(nr),
        SKIP_IF(SYS_userfaultfd, 3, 0),
        SKIP_IF(SYS_ioctl, 0, 3),
        LOAD(args[1]),
        SKIP_IF(USERFAULTFD_IOC_NEW, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = { sizeof rules / sizeof *rules, rules };
    if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        execvp(argv[1], argv + 1);
    perror(argv[1]);
    return 1;
}
