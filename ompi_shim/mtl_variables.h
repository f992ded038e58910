/* Shows ferry's settings as MCA parameters, and its counters as performance variables. */

#pragma once

#include "mtl_types.h"

#include "opal/mca/base/mca_base_pvar.h"

#define MAX_SETTINGS 64

/* All are text to Open MPI, so that ferry reads them as it does under any host. */
static struct {
    int index;
    char *value;
} parameters[MAX_SETTINGS];
static size_t parameter_count;

static int read_counter(const mca_base_pvar_t * variable, void *value, void *object)
{
    *(unsigned long long *) value = ferry_read_counter((size_t) variable->ctx);
    return OMPI_SUCCESS;
}

static void register_variables(const mca_base_component_t * component)
{
    FerryParameter setting;
    FerryCounter counter;
    ferry_speak_open_mpi();
    ferry_set_prefix(FERRY_PREFIX);
    for (size_t row = 0; row < MAX_SETTINGS && ferry_parameter(row, &setting); parameter_count = ++row) {
        parameters[row].value = (char *) setting.initial;
        parameters[row].index =
            mca_base_component_var_register(component, setting.name, setting.help, MCA_BASE_VAR_TYPE_STRING, NULL, 0,
                                            MCA_BASE_VAR_FLAG_SETTABLE, OPAL_INFO_LVL_1, MCA_BASE_VAR_SCOPE_LOCAL,
                                            &parameters[row].value);
    }
    for (size_t index = 0; ferry_counter(index, &counter); index++)
        mca_base_component_pvar_register(component, counter.name + strlen("ferry_"), counter.help, OPAL_INFO_LVL_4,
                                         counter.is_level ? MCA_BASE_PVAR_CLASS_LEVEL : MCA_BASE_PVAR_CLASS_COUNTER,
                                         MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG, NULL, MCA_BASE_VAR_BIND_NO_OBJECT,
                                         MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS, read_counter,
                                         NULL, NULL, (void *) index);
}

/* Hands ferry each value that has been given to Open MPI, in any of its ways. */
static void collect_settings(void)
{
    for (size_t row = 0; row < parameter_count; row++) {
        mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
        mca_base_var_get_value(parameters[row].index, NULL, &source, NULL);
        if (source != MCA_BASE_VAR_SOURCE_DEFAULT)
            ferry_overwrite_setting(row, parameters[row].value);
    }
}

/* While osc/pt2pt waits for one of its sends, it starts on its next receive, and so applies accumulates out of order.
 * With only one receive it cannot. That number has no setter, and is left alone if the user has chosen it. */
static void keep_one_sided_order(void)
{
    unsigned *receives = NULL;
    mca_base_var_source_t source;
    mca_base_var_get_value(mca_base_var_find("ompi", "osc", "pt2pt", "receive_count"), &receives, &source, NULL);
    if (receives && source == MCA_BASE_VAR_SOURCE_DEFAULT)
        *receives = 1;
}
