/* Makes Hydra's proxy late to notice its ranks' output, though not their PMI commands, as a busy machine can. */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DELAY_MS = 400, STEP_MS = 10 };

int poll(struct pollfd *files, nfds_t count, int timeout)
{
    typeof(poll) *real = dlsym(RTLD_NEXT, "poll");
    if (strcmp(program_invocation_short_name, "hydra_pmi_proxy") || timeout >= 0)
        return real(files, count, timeout);

    for (int waited = 0;; waited += STEP_MS) {
        int ready = real(files, count, timeout);
        if (ready <= 0 || waited >= DELAY_MS)
            return ready;
        for (nfds_t i = 0; i < count; i++) {
            struct stat status;
            if (files[i].revents && fstat(files[i].fd, &status) == 0 && S_ISFIFO(status.st_mode)) {
                files[i].revents = 0;
                ready--;
            }
        }
        if (ready)
            return ready;
        usleep(STEP_MS * 1000);
    }
}
