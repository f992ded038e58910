/* Usage: settings show|send_around_64k [NAME=VALUE...]
 * Writes each of ferry's settings through MPI_T before MPI_Init. Rank 0 prints all of them, as read
 * before those writes and after MPI_Init. */
#include "payloads.h"

#define PREFIX "MPIR_CVAR_NEMESIS_FERRY_"

struct variable {
    char name[128];
    MPI_Datatype type;
    MPI_T_cvar_handle handle;
};

/* Room for any type that MPI_T allows. */
union value {
    int narrow;
    long long wide;
    char text[4096];
};

static bool is_narrow(MPI_Datatype type)
{
    return type == MPI_INT || type == MPI_UNSIGNED;
}

static bool open_variable(int index, struct variable *it)
{
    char help[1024];
    int verbosity, binding, scope, count;
    MPI_T_enum choices;
    CHECK_EQ(MPI_T_cvar_get_info(index, it->name, &(int) { sizeof it->name }, &verbosity, &it->type, &choices, help,
                                 &(int) { sizeof help }, &binding, &scope), MPI_SUCCESS);
    if (strncmp(it->name, PREFIX, strlen(PREFIX)))
        return false;
    CHECK_THAT(*help, "%s has no description", it->name);
    CHECK_EQ(MPI_T_cvar_handle_alloc(index, NULL, &it->handle, &count), MPI_SUCCESS);
    CHECK_IS(count, <=, it->type == MPI_CHAR ? sizeof(union value) : 1);
    return true;
}

static void list_settings(FILE *out, const char *when)
{
    int count;
    MPI_T_cvar_get_num(&count);
    for (int index = 0; index < count; index++) {
        struct variable it;
        union value value = { 0 };
        if (!open_variable(index, &it))
            continue;
        CHECK_EQ(MPI_T_cvar_read(it.handle, &value), MPI_SUCCESS);
        fprintf(out, "%s %s ", when, it.name + strlen(PREFIX));
        if (it.type == MPI_CHAR)
            fprintf(out, "string %s\n", value.text);
        else
            fprintf(out, "%s %lld\n", it.type == MPI_INT ? "int" : "number",
                    is_narrow(it.type) ? value.narrow : value.wide);
        MPI_T_cvar_handle_free(&it.handle);
    }
}

static void write_setting(char *assignment)
{
    char name[128];
    int index;
    struct variable it;
    union value value;
    snprintf(name, sizeof name, PREFIX "%s", strsep(&assignment, "="));
    CHECK_THAT(assignment, "expected NAME=VALUE");
    CHECK_THAT(MPI_T_cvar_get_index(name, &index) == MPI_SUCCESS, "there is no control variable %s", name);
    open_variable(index, &it);
    if (it.type == MPI_CHAR)
        snprintf(value.text, sizeof value.text, "%s", assignment);
    else if (is_narrow(it.type))
        value.narrow = atoi(assignment);
    else
        value.wide = atoll(assignment);
    CHECK_EQ(MPI_T_cvar_write(it.handle, &value), MPI_SUCCESS);
    MPI_T_cvar_handle_free(&it.handle);
}

static char *before_init;

static void show(void)
{
    if (rank == 0) {
        fputs(before_init, stdout);
        list_settings(stdout, "after");
    }
}

/* Exactly one of these is a rendezvous only if the eager limit is 64 KiB to the byte. */
static void send_around_64k(void)
{
    show();
    for (int bytes = 64 * KiB; rank < 2 && bytes <= (int) (64 * KiB + 1); bytes++)
        (rank == 0 ? send_payload : receive_payload)(bytes, 1 - rank, 0, WORLD);
}

int main(int argc, char **argv)
{
    CHECK_EQ(MPI_T_init_thread(MPI_THREAD_SINGLE, &(int) { 0 }), MPI_SUCCESS);
    FILE *listing = open_memstream(&before_init, &(size_t) { 0 });
    list_settings(listing, "before");
    fclose(listing);
    for (int i = 2; i < argc; i++)
        write_setting(argv[i]);
    int status = RUN_SCENARIOS(argc, argv, SCENARIO(show), SCENARIO(send_around_64k));
    CHECK_EQ(MPI_T_finalize(), MPI_SUCCESS);
    return status;
}
