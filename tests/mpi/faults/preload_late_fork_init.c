/* An old kernel, in a process where another library has registered memory first. */
#include <errno.h>
#include <infiniband/verbs.h>

enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_DISABLED; }
int ibv_fork_init(void) { return EINVAL; }
