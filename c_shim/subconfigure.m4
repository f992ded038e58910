[#] start of __file__
dnl MPICH_SUBCFG_AFTER=src/mpid/ch3/channels/nemesis

AC_DEFUN([PAC_SUBCFG_PREREQ_]PAC_SUBCFG_AUTO_SUFFIX,[
    AM_COND_IF([BUILD_CH3_NEMESIS],[
        AS_CASE([" $nemesis_networks "],[*" ferry "*],[build_nemesis_netmod_ferry=yes])
    ])
    AM_CONDITIONAL([BUILD_NEMESIS_NETMOD_FERRY],[test "$build_nemesis_netmod_ferry" = yes])
])dnl

AC_DEFUN([PAC_SUBCFG_BODY_]PAC_SUBCFG_AUTO_SUFFIX,[
AM_COND_IF([BUILD_NEMESIS_NETMOD_FERRY],[
    AC_MSG_NOTICE([RUNNING CONFIGURE FOR ch3:nemesis:ferry])
    AC_CHECK_LIB([ibverbs],[ibv_get_device_list],[:],
                 [AC_MSG_ERROR([ferry needs libibverbs and its development files])])
    dnl libibverbs, and what Rust's standard library calls.
    PAC_LIBS_ADD([-libverbs -lpthread -ldl -lm])
    AC_DEFINE([HAVE_NEMESIS_FERRY],[1],[Define if the ferry netmod is built])
    AS_IF([test "$prefix" = NONE],[ferry_prefix=$ac_default_prefix],[ferry_prefix=$prefix])
    AC_DEFINE_UNQUOTED([FERRY_PREFIX],["$ferry_prefix"],[Where ferry finds etc/ferry.conf])
    AC_DEFINE([ENABLE_COMM_OVERRIDES],[1],[Define if a netmod may take over tag matching])
])
])dnl

[#] end of __file__
