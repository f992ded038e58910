/* Shows ferry's settings and counters through MPI_T. */

#pragma once

#include "ferry_types.h"

#include <strings.h>

#define CATEGORY "FERRY"
#define MAX_VARIABLES 64

/* What MPI_T reads and writes, by row. It keeps strings in storage of its own. */
static struct {
    int number;
    unsigned long long size;
} values[MAX_VARIABLES];

/* A counter's address in here tells the read callback which one it is. */
static char counters[MAX_VARIABLES];

static void register_setting(const FerrySetting * setting)
{
    MPIR_T_cvar_value_t initial = {.d = (int) setting->number };
    MPI_Datatype type = MPI_INT;
    void *address = &values[setting->row].number;
    int count = 1;
    values[setting->row].number = (int) setting->number;
    values[setting->row].size = setting->number;
    if (setting->kind == FERRY_TYPE_SIZE) {
        type = MPI_UNSIGNED_LONG_LONG;
        address = &values[setting->row].size;
    } else if (setting->kind == FERRY_TYPE_TEXT) {
        type = MPI_CHAR;
        initial.str = setting->text;
        count = MPL_MAX(MPIR_CVAR_MAX_STRLEN, (int) strlen(setting->text) + 1);
    }
    MPIR_T_CVAR_REGISTER_impl(type, setting->name, address, count, MPI_T_ENUM_NULL, MPI_T_VERBOSITY_USER_BASIC,
                              MPI_T_BIND_NO_OBJECT, MPI_T_SCOPE_LOCAL, NULL, NULL, initial, CATEGORY, setting->help);
}

static void read_counter(void *address, void *object ATTRIBUTE((unused)), int count ATTRIBUTE((unused)), void *value)
{
    *(unsigned long long *) value = ferry_read_counter((char *) address - counters);
}

FERRY_HOOK void MPID_nem_ferry_register_variables(void)
{
    FerrySetting setting;
    FerryCounter counter;
    ferry_set_prefix(FERRY_PREFIX);
    for (size_t index = 0; index < MAX_VARIABLES && ferry_setting(index, &setting); index++)
        register_setting(&setting);
    for (size_t index = 0; index < MAX_VARIABLES && ferry_counter(index, &counter); index++)
        MPIR_T_PVAR_REGISTER_impl(counter.is_level ? MPI_T_PVAR_CLASS_LEVEL : MPI_T_PVAR_CLASS_COUNTER,
                                  MPI_UNSIGNED_LONG_LONG, counter.name, &counters[index], 1, MPI_T_ENUM_NULL,
                                  MPI_T_VERBOSITY_USER_BASIC, MPI_T_BIND_NO_OBJECT,
                                  MPIR_T_PVAR_FLAG_READONLY | MPIR_T_PVAR_FLAG_CONTINUOUS, read_counter, NULL,
                                  CATEGORY, counter.help);
    MPIR_T_cat_add_desc(CATEGORY, "Settings and counters of the ferry netmod");

    /* Job scripts written for the MXM netmod get its successor. */
    if (MPIR_CVAR_NEMESIS_NETMOD && strcasecmp(MPIR_CVAR_NEMESIS_NETMOD, "mxm") == 0) {
        MPL_free((char *) MPIR_CVAR_NEMESIS_NETMOD);
        MPIR_CVAR_NEMESIS_NETMOD = MPL_strdup("ferry");
    }
}

static const char *stored_text(const char *name)
{
    name2index_hash_t *entry;
    HASH_FIND_STR(cvar_hash, name, entry);
    return entry ? ((cvar_table_entry_t *) utarray_eltptr(cvar_table, entry->idx))->addr : NULL;
}

/* Hands ferry each value that has been changed through MPI_T. */
static void collect_settings(void)
{
    FerrySetting setting;
    for (size_t index = 0; index < MAX_VARIABLES && ferry_setting(index, &setting); index++) {
        char number[32];
        const char *text = number;
        if (setting.kind == FERRY_TYPE_TEXT) {
            text = stored_text(setting.name);
            if (!text || strcmp(text, setting.text) == 0)
                continue;
        } else {
            long long value = setting.kind == FERRY_TYPE_INT ? values[setting.row].number : (long long) values[setting.row].size;
            /* Programs that rely on nemesis to buffer this much must go on working. */
            if (strcmp(setting.name, "MPIR_CVAR_NEMESIS_FERRY_SHM_EAGER_LIMIT") == 0)
                value = MPL_MAX(value, MPL_MIN(MPIR_CVAR_NEMESIS_SHM_EAGER_MAX_SZ, 16 << 20));
            if (value == setting.number)
                continue;
            snprintf(number, sizeof number, "%lld", value);
        }
        ferry_overwrite_setting(setting.row, text);
    }
}
