/* Runs a command with userfaultfd forbidden, as container runtimes do by default. */
#include "sandbox.h"

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>

/* There are two ways to get one: the system call, and an ioctl on /dev/userfaultfd. */
MAIN_WITH_RULES(SKIP_IF(SYS_userfaultfd, 3, 0), SKIP_IF(SYS_ioctl, 0, 3), LOAD(args[1]),
                SKIP_IF(USERFAULTFD_IOC_NEW, 0, 1), REFUSE(EPERM))
