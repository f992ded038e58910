/* The cards. Their figures come from reading drivers, and are typical ones where firmware decides. */
#include "card.h"

#define MLX5                                                                                      \
    .device = "mlx5_0", .vendor = 0x2c9, .max_inline = 828, .max_sge = 30, .max_wr = 32768,       \
    .max_rd_atomic = 16, .max_qp = 131072, .has_rc = true, .has_srq = true, .has_atomics = true,  \
    .has_roce_v1 = true, .pins_queues = true

static const struct profile profiles[] = {
    { .name = "mlx5-ib", .link = INFINIBAND, MLX5 },
    { .name = "mlx5-roce", .link = ETHERNET, MLX5 },
    { .name = "hfi1", .device = "hfi1_0", .vendor = 0x1175, .link = INFINIBAND,
      .max_inline = 0, .max_sge = 96, .max_wr = 16383, .max_rd_atomic = 16, .max_qp = 32768,
      .has_rc = true, .has_srq = true, .has_atomics = true, .on_excess_inline = GRANTS_LESS },
    { .name = "bnxt", .device = "bnxt_re0", .vendor = 0x14e4, .link = ETHERNET,
      .max_inline = 96, .max_sge = 6, .max_wr = 4351, .max_rd_atomic = 126, .max_qp = 65536,
      .has_rc = true, .has_srq = true, .has_roce_v1 = true, .pins_queues = true,
      .on_excess_inline = LEAVES_ERRNO, .drops_flushed_shared_receives = true },
    { .name = "e810", .device = "irdma0", .vendor = 0x8086, .link = ETHERNET,
      .max_inline = 101, .max_sge = 13, .max_wr = 4063, .max_rd_atomic = 127, .max_qp = 4096,
      .has_rc = true, .pins_queues = true, .reset_is_final = true, .has_one_receive_opcode = true },
    { .name = "efa", .device = "efa_0", .vendor = 0x1d0f, .link = PROPRIETARY,
      .max_inline = 32, .max_sge = 2, .max_wr = 4096, .max_qp = 256 },
};

const struct profile *profile_named(const char *name)
{
    FOR_EACH(profile, profiles, COUNT_OF(profiles))
        if (!strcmp(profile->name, name))
            return profile;
    give_up("FERRY_CARD must be mlx5-ib, mlx5-roce, hfi1, bnxt, e810 or efa, not \"%s\"", name);
}
