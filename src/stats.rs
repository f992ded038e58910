//! What ferry counts. Each field is an MPI_T performance variable named `ferry_<field>`.

use std::ffi::CStr;

/// One performance variable.
pub struct Variable {
    pub name: &'static CStr,
    pub help: &'static CStr,
    /// A level rises and falls; a counter only rises.
    pub is_level: bool,
    pub read: fn(&Stats) -> u64,
}

macro_rules! stats {
    ($(#[doc = $help:literal] $field:ident: $class:ident,)*) => {
        #[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
        pub struct Stats {
            $(#[doc = $help] pub $field: u64,)*
        }

        impl Stats {
            pub fn add(&mut self, other: &Self) {
                $(self.$field += other.$field;)*
            }
        }

        pub const VARIABLES: &[Variable] = &[$(Variable {
            name: c_string!("ferry_", stringify!($field)),
            help: c_string!($help),
            is_level: $class,
            read: |stats| stats.$field,
        }),*];
    };
}

const COUNTER: bool = false;
const LEVEL: bool = true;

stats! {
    /// Messages sent without waiting for their receive.
    eager_messages: COUNTER,
    /// Bytes in those messages.
    eager_bytes: COUNTER,
    /// Messages offered to the receiver first, and moved once matched.
    rendezvous_messages: COUNTER,
    /// Bytes of those messages written by RDMA between the user's buffers.
    rdma_bytes: COUNTER,
    /// Bytes of those messages sent through the connection's stream instead.
    streamed_bytes: COUNTER,
    /// CH3 packets sent: connection management, and one-sided operations on CH3's windows.
    packets: COUNTER,
    /// Bytes in those packets.
    packet_bytes: COUNTER,
    /// Small messages held back to share a packet with their neighbours.
    merged_messages: COUNTER,
    /// Writes into a peer's polled ring.
    ring_writes: COUNTER,
    /// Receives that are posted and not yet matched.
    posted_depth: LEVEL,
    /// Messages that have arrived and are not yet matched.
    unexpected_depth: LEVEL,
    /// Times that sending to a peer had to wait for credit, or for room in its socket.
    credit_stalls: COUNTER,
    /// Times that sending to a peer had to wait for a send buffer or for room in a queue.
    buffer_stalls: COUNTER,
    /// Large receives that had to wait for the request pool.
    request_stalls: COUNTER,
    /// User buffers found in the registration cache.
    cache_hits: COUNTER,
    /// User buffers that had to be registered.
    cache_misses: COUNTER,
    /// Open connections that carry messages over TCP.
    tcp_connections: LEVEL,
    /// Open connections that carry messages over verbs.
    verbs_connections: LEVEL,
    /// Memory registered with the device: pools and user buffers.
    pinned_bytes: LEVEL,
    /// Pool memory on huge pages.
    huge_page_bytes: LEVEL,
    /// The most receives that have been posted and unmatched at once.
    posted_peak: LEVEL,
    /// The most messages that have waited for their receives at once.
    unexpected_peak: LEVEL,
    /// Messages that came before their receive.
    unexpected_total: COUNTER,
    /// Connections that have been opened over TCP.
    tcp_connections_total: COUNTER,
    /// Connections that have been opened over verbs.
    verbs_connections_total: COUNTER,
    /// The most memory that has been registered at once.
    pinned_peak: LEVEL,
    /// Messages and packets sent through shared memory.
    shm_messages: COUNTER,
    /// Connections that have been opened through shared memory.
    shm_connections_total: COUNTER,
    /// The size of this rank's shared memory.
    shm_bytes: LEVEL,
    /// Bytes that this rank has received straight out of a neighbour's buffer, with one copy.
    single_copy_bytes: COUNTER,
    /// Messages that this rank has sent to itself.
    own_messages: COUNTER,
    /// Memory that unexpected messages take, as `UNEXPECTED_LIMIT` counts it.
    unexpected_bytes: LEVEL,
    /// The most that they have taken at once.
    unexpected_bytes_peak: LEVEL,
    /// Messages that this rank offered instead of sending, as their receiver had no room.
    held_messages: COUNTER,
    /// Rounds in which the background thread moved something.
    background_rounds: COUNTER,
    /// Times that this rank slept while it waited.
    sleeps: COUNTER,
    /// One-sided operations that this rank has started on ferry's windows.
    window_operations: COUNTER,
    /// Bytes of those that went by RDMA, or with one copy into or out of a neighbour's own memory.
    window_direct_bytes: COUNTER,
    /// Datagrams sent: messages, acknowledgements, and those that open and check connections.
    datagrams: COUNTER,
    /// Packets that were sent again, after a loss or a change of path.
    resent_packets: COUNTER,
    /// Times that a peer has been given reliable queue pairs.
    promotions: COUNTER,
    /// Times that a peer's queue pairs have been closed while its connection went on.
    demotions: COUNTER,
    /// Bytes that this rank's one-sided operations have covered in ferry's windows.
    window_bytes: COUNTER,
}

impl Stats {
    #[inline(always)]
    pub fn count_posted(&mut self) {
        self.posted_depth += 1;
        self.posted_peak = self.posted_peak.max(self.posted_depth);
    }

    pub fn count_unexpected(&mut self) {
        self.unexpected_total += 1;
        self.unexpected_depth += 1;
        self.unexpected_peak = self.unexpected_peak.max(self.unexpected_depth);
    }
}

impl std::fmt::Display for Stats {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pairs = VARIABLES.iter().map(|it| format!("{}={}", it.name.to_string_lossy(), (it.read)(self)));
        out.write_str(&pairs.collect::<Vec<_>>().join(" "))
    }
}
