/* Runs a command as in a sandbox that forbids netlink sockets. */
#include "sandbox.h"

#include <sys/socket.h>

MAIN_WITH_RULES(SKIP_IF(SYS_socket, 0, 3), LOAD(args[0]), SKIP_IF(AF_NETLINK, 0, 1), REFUSE(EAFNOSUPPORT))
