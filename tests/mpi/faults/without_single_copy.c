/* Runs a command that may not read another process's memory, as under Yama or in a container. */
#include "sandbox.h"

MAIN_WITH_RULES(SKIP_IF(SYS_process_vm_readv, 0, 1), REFUSE(EPERM))
