/* Refuses rank 0 a new thread, as a limit on processes does. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument)
{
    typeof(pthread_create) *real = dlsym(RTLD_NEXT, "pthread_create");
    const char *rank = getenv("PMI_RANK");
    return rank && atoi(rank) == 0 ? EAGAIN : real(thread, attributes, run, argument);
}
