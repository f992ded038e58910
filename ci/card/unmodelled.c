/* Calls that the real library must never get, since it would take the stand-in's objects for its own.
 * None returns, so their parameters do not matter, and verbs.h is left out. */

_Noreturn void give_up(const char *format, ...);

#define UNMODELLED(function)                                                                      \
    void function(void) { give_up("%s is not modelled", #function); }

UNMODELLED(ibv_attach_mcast)
UNMODELLED(ibv_create_ah_from_wc)
UNMODELLED(ibv_import_mr)
UNMODELLED(ibv_import_pd)
UNMODELLED(ibv_init_ah_from_wc)
UNMODELLED(ibv_qp_to_qp_ex)
UNMODELLED(ibv_query_ece)
UNMODELLED(ibv_reg_dmabuf_mr)
UNMODELLED(ibv_rereg_mr)
UNMODELLED(ibv_resize_cq)
UNMODELLED(ibv_set_ece)
