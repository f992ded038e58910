// Every setting, once. `Settings`, the MPI_T control variables, `ferry-info` and docs/settings.md are all
// made from this table. A row reads: field: type = NAME, default, what is allowed, other names.

settings! {
    /// Which transport carries messages. `auto` takes verbs where both ends have a usable port, else TCP.
    transport: TransportChoice = "TRANSPORT", "auto", Choice(&["auto", "verbs", "tcp"]), [Mxm("MXM_TLS", mxm::transport)];
    /// Open every connection during `MPI_Init`, instead of on first use.
    bulk_connect: bool = "BULK_CONNECT", "off", Flag, [Cvar("MPIR_CVAR_NEMESIS_MXM_BULK_CONNECT")];
    /// Keep finished connections until the end of `MPI_Finalize`, and close them together.
    bulk_disconnect: bool = "BULK_DISCONNECT", "off", Flag, [Cvar("MPIR_CVAR_NEMESIS_MXM_BULK_DISCONNECT")];
    /// Put the buffer pools on huge pages. Without free ones, ferry says so and uses ordinary pages.
    hugepage: bool = "HUGEPAGE", "off", Flag, [Cvar("MPIR_CVAR_NEMESIS_MXM_HUGEPAGE"), Mxm("MXM_MEM_ALLOC", mxm::hugepage)];
    /// The RDMA ports that may be used, as in `mlx5_0:1,mlx5_1`; `^name` excludes one. Empty allows all.
    devices: DeviceFilter = "DEVICES", "", Devices, [Mxm("MXM_RDMA_PORTS", mxm::unchanged)];
    /// The interfaces or subnets that peers may call over TCP, the best first, as in `ib*,10.1.0.0/16`; `^name` excludes one. Empty allows all, the fastest first.
    interfaces: InterfaceFilter = "INTERFACES", "", Interfaces, [];
    /// What goes to standard error, as an env_logger filter: `off`, `error`, `warn`, `info`, `debug` or `trace`.
    log: String = "LOG", "warn", LogFilter, [Mxm("MXM_LOG_LEVEL", mxm::log_level)];
    /// In `MPI_Finalize`, print each rank's performance variables, and a summary of the job.
    stats: bool = "STATS", "off", Flag, [];
    /// How long a rank may wait with nothing completing before it says, once, what it waits for.
    stall_report: u32 = "STALL_REPORT", "off", SecondsOrOff, [];
    /// Answer `ferry-info --job`, on a thread that sleeps until then.
    inspection: bool = "INSPECTION", "on", Flag, [];

    /// The largest message that goes over TCP without waiting for its receive.
    tcp_eager_limit: usize = "TCP_EAGER_LIMIT", "256KiB", Size(0..=16 << 20), [];
    /// The largest message that goes over verbs without waiting for its receive.
    verbs_eager_limit: usize = "VERBS_EAGER_LIMIT", "16KiB", Size(0..=16 << 20), [];
    /// The largest message that goes through shared memory without waiting for its receive.
    shm_eager_limit: usize = "SHM_EAGER_LIMIT", "64KiB", Size(0..=16 << 20), [];
    /// Reach the ranks of this node through shared memory, and not over the network.
    shared_memory: bool = "SHARED_MEMORY", "on", Flag, [];
    /// Copy large messages, puts and gets straight between neighbours' buffers, where the kernel allows that. `auto` also times two copies through shared memory, and takes the faster way.
    single_copy: Option<bool> = "SINGLE_COPY", "auto", FlagOrAuto, [];
    /// The most memory for messages that come before their receives. Above it, senders are held back; it is raised, with a notice, if the program cannot go on otherwise.
    unexpected_limit: usize = "UNEXPECTED_LIMIT", "64MiB", Size(0..=1 << 40), [];
    /// Let a thread move messages while the program computes. Without it nothing moves outside MPI calls, and no sends are merged.
    background: bool = "BACKGROUND", "on", Flag, [];
    /// How long a blocked rank polls before it sleeps until there is news. `auto` polls for as long as its core is free.
    spin: Option<std::time::Duration> = "SPIN", "auto", TimeOrAuto, [];
    /// Take over MPICH's one-sided windows, so that a target need not call MPI. Off leaves them to CH3.
    windows: bool = "WINDOWS", "on", Flag, [];
    /// Let a burst of small sends share packets. A lone send always leaves at once.
    merge: bool = "MERGE", "on", Flag, [];
    /// Let a waiting rank give up its core when another process wants it.
    yield_core: bool = "YIELD", "on", Flag, [];
    /// The size of the request pool: how many large messages a rank receives at once. Others wait their turn.
    requests: usize = "REQUESTS", "64", Limit(1..=65535), [];
    /// Buffers for outgoing data, shared by all peers: 8 KiB each for verbs; TCP takes at most 15, of 124 KiB.
    send_buffers: usize = "SEND_BUFFERS", "128", Number(1..=16384), [];
    /// Buffers of 8 KiB in the shared receive queue of verbs.
    receive_buffers: usize = "RECEIVE_BUFFERS", "256", Number(1..=16384), [];
    /// Use the device's shared receive queue, if it has one and is not Broadcom's. Without it, each peer gets a queue of its own.
    shared_receives: bool = "SHARED_RECEIVES", "on", Flag, [];
    /// Without a shared receive queue: buffers of 8 KiB for each peer, pinned as it connects. Two thirds are its credits, up to `CREDITS`.
    peer_buffers: usize = "PEER_BUFFERS", "12", Number(1..=384), [];
    /// Without a shared receive queue: the most peers that have reliable queue pairs at once, within `QUEUE_PAIRS`.
    peer_queues: usize = "PEER_QUEUES", "256", Limit(1..=16384), [];
    /// How many buffers one peer may have on their way to this rank over verbs.
    credits: usize = "CREDITS", "32", Number(1..=256), [];
    /// The most reliable queue pairs on a port. The busiest peers have them, and the others get datagrams; 0 means datagrams alone.
    queue_pairs: usize = "QUEUE_PAIRS", "64", Limit(0..=65536), [Mxm("MXM_TLS", mxm::queue_pairs)];
    /// The most RDMA ports that a rank uses. Large transfers are striped over them, and each stands in for the others.
    rails: usize = "RAILS", "2", Limit(1..=4), [];
    /// How many busy peers get a polled ring for their small messages over verbs.
    rings: usize = "RINGS", "16", Limit(0..=256), [];
    /// The most user memory that is registered with the device at once, the cache included.
    pin_limit: usize = "PIN_LIMIT", "1GiB", Size(0..=1 << 40), [];
    /// How many registrations are kept for reuse. 0 turns the cache off.
    cache_entries: usize = "CACHE_ENTRIES", "1024", Limit(0..=65536), [];
    /// Over verbs, a message smaller than this is copied if the cache cannot keep its buffer, instead of being registered each time.
    copy_limit: usize = "COPY_LIMIT", "256KiB", Size(0..=1 << 40), [];
    /// Let the device reorder its writes to buffers over PCIe, which is faster on some processors. Rings stay in order.
    relaxed_ordering: bool = "RELAXED_ORDERING", "on", Flag, [];
    /// How long a host may answer nothing, or no port may work under `TRANSPORT=verbs`, before a peer counts as lost. A rank that only computes is not silent.
    link_timeout: u32 = "LINK_TIMEOUT", "60", Seconds(2..=86400), [];

    /// The GID to send from. `auto` takes a RoCE v2 address in the peer's network, and 0 on InfiniBand.
    gid_index: Option<u8> = "GID_INDEX", "auto", NumberOrAuto(0..=255), [Mxm("MXM_IB_GID_INDEX", mxm::unchanged)];
    /// The most payload in a packet, rounded down to a power of two. `auto` takes the most that both ports and the path allow.
    mtu: Option<u32> = "MTU", "auto", NumberOrAuto(256..=4096), [];
    /// The service level of queue pairs. On RoCE it is the VLAN priority.
    service_level: u8 = "SERVICE_LEVEL", "0", Number(0..=15), [];
    /// The traffic class of routed packets: for RoCE v2, the DSCP value times 4. `auto` takes the port's global class there, else 106; and 0 elsewhere.
    traffic_class: Option<u8> = "TRAFFIC_CLASS", "auto", NumberOrAuto(0..=255), [];
    /// The partition key, as in `0x8001`; its top bit is ignored. `auto` takes the first of which the port is a full member.
    pkey: Option<u16> = "PKEY", "auto", NumberOrAuto(1..=0xffff), [];
    /// How often the device sends an unacknowledged packet again before the peer goes on with datagrams. Soft-RoCE never stops at 7.
    retry_count: u8 = "RETRY_COUNT", "6", Number(0..=7), [];
    /// The device waits 4.096 µs times 2 to this power for an acknowledgement: 18 is about a second.
    ack_timeout: u8 = "ACK_TIMEOUT", "18", Number(1..=31), [];
    /// How long a sender pauses when no receive buffer is free, in InfiniBand's code: 12 is 0.64 ms.
    rnr_timer: u8 = "RNR_TIMER", "12", Number(0..=31), [];

    // Last, since a host hands over its values in this order, and this one changes the others.
    /// The file of site defaults. Empty means `etc/ferry.conf` under the installation's prefix, if there is one.
    config: String = "CONFIG", "", File, [];
}
