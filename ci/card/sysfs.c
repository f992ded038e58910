/* The folder that a made-up device's `ibdev_path` names. Each process has its own. */
#include "card.h"

#include <ftw.h>
#include <stdarg.h>
#include <sys/stat.h>

static char root[] = "/dev/shm/ferry-card-sysfs-XXXXXX";
static pid_t owner;

static PRINTS(3) void write_file(const struct port *port, const char *name, const char *format, ...)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", port->device->verbs.ibdev_path, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0755);
    }
    FILE *file = fopen(path, "we");
    if (!file)
        give_up("cannot write %s: %m", path);
    va_list values;
    va_start(values, format);
    vfprintf(file, format, values);
    va_end(values);
    fclose(file);
}

void write_sysfs(const struct port *port)
{
    struct ibv_device *device = &port->device->verbs;
    if (!settings.hide_sysfs && !owner) {
        if (!mkdtemp(root))
            give_up("cannot make %s: %m", root);
        owner = getpid();
    }
    snprintf(device->ibdev_path, sizeof device->ibdev_path, "%s/%s", root, strdupa(device->name));
    if (settings.hide_sysfs)
        return;

    char name[64];
    write_file(port, "device/numa_node", "%d\n", port->device->ports[0]->numa_node);
    sprintf(name, "ports/%u/rate", port->number);
    write_file(port, name, "%u Gb/sec (%uX %s)\n", port->rate->gbps, port->rate->lanes, port->rate->name);
    struct ibv_gid_entry entry;
    for (unsigned index = 0; gid_at(&port->place, index, &entry); index++) {
        sprintf(name, "ports/%u/gid_attrs/types/%u", port->number, index);
        write_file(port, name, "%s\n", entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
    }
    sprintf(name, "tc/%u/traffic_class", port->number);
    if (port->traffic_class >= 0)
        write_file(port, name, "Global tclass=%d\n", port->traffic_class);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position)
{
    (void) status, (void) kind, (void) position;
    return remove(path);
}

void remove_sysfs(void)
{
    if (owner == getpid())
        nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
