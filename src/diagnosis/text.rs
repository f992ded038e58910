//! A snapshot, for people.

use std::fmt::{Display, Formatter, Result};
use std::time::Duration;

use super::names::{Party, step};
use super::queue::{Group, Queue};
use super::snapshot::{Activity, Peer, Relation, Snapshot, WindowTie};
use super::words::{counted, printable, size, time};
use crate::engine::{ANY, Traffic};
use crate::transport::PeerPath;

const MAX_CAUSES: usize = 4;
const MAX_PEERS: usize = 8;

impl Display for Snapshot {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let Self { rank, ranks, pid, .. } = self;
        let since = time(Duration::from_secs_f64(self.seconds));
        write!(out, "rank {rank} of {ranks} (process {pid} on {}) ", printable(&self.host))?;
        match self.activity {
            Activity::Waiting => writeln!(out, "has waited for {since}").and_then(|()| self.causes(out))?,
            Activity::Communicating => writeln!(out, "is communicating, and its calls complete")?,
            Activity::Computing => writeln!(out, "computes: it has not waited in MPI for {since}")?,
        }
        self.near_misses.iter().try_for_each(|miss| writeln!(out, "near miss: {}", printable(miss)))?;
        queue(out, "posted receives", "from", &self.posted)?;
        queue(out, "unmatched messages", "from", &self.unmatched)?;
        queue(out, "unfinished sends", "to", &self.sends)?;
        list(out, "locks and epochs", &self.windows, self.windows_count)?;
        list(out, "peers", &self.peers[..self.peers.len().min(MAX_PEERS)], self.peers_count)
    }
}

impl Snapshot {
    /// MPI does not say which of its requests a call waits for, so these are all that it could.
    fn causes(&self, out: &mut Formatter<'_>) -> Result {
        let probe = self.probe.iter().map(|it| format!("probes for {}", it.describe("from")));
        let receives = self.posted.groups.iter().map(|it| format!("waits for {}", it.describe("from")));
        let sends = self.sends.groups.iter().map(|it| format!("waits to send {}", it.describe("to")));
        let ties = self.windows.iter().filter(|it| it.is_awaited()).map(ToString::to_string);
        let peers = self.peers.iter().filter_map(Peer::cause);
        let causes = Vec::from_iter(probe.chain(receives).chain(sends).chain(ties).chain(peers));
        if causes.is_empty() {
            writeln!(out, "  it has nothing posted, as in MPI_Finalize or while it connects to another job")?;
        }
        causes.iter().take(MAX_CAUSES).try_for_each(|cause| writeln!(out, "  {cause}"))?;
        if causes.len() > MAX_CAUSES { writeln!(out, "  or for others of those below") } else { Ok(()) }
    }
}

fn list(out: &mut Formatter<'_>, title: &str, items: &[impl Display], count: usize) -> Result {
    writeln!(out, "{title}: {}", if count == 0 { "none".into() } else { count.to_string() })?;
    items.iter().try_for_each(|item| writeln!(out, "  {item}"))?;
    if count > items.len() { writeln!(out, "  and {} more", count - items.len()) } else { Ok(()) }
}

fn queue(out: &mut Formatter<'_>, title: &str, preposition: &str, queue: &Queue) -> Result {
    if queue.count == 0 {
        return writeln!(out, "{title}: none");
    }
    writeln!(out, "{title}: {}, {}", queue.count, size(queue.bytes))?;
    for group in &queue.groups {
        writeln!(out, "  {} x {}, {}", group.count, group.describe(preposition), size(group.bytes))?;
    }
    if queue.unlisted > 0 { writeln!(out, "  and {} more", queue.unlisted) } else { Ok(()) }
}

impl Group {
    fn describe(&self, preposition: &str) -> String {
        let what = match (self.lowest_tag, self.highest_tag) {
            _ if self.is_collective => step(self.collective_step),
            (ANY, ANY) => "any tag".into(),
            (ANY, highest) => format!("any tag, and tags up to {highest}"),
            (lowest, highest) if lowest == highest => format!("tag {lowest}"),
            (lowest, highest) => format!("tags {lowest} to {highest}"),
        };
        let is_plain = self.party.source.is_some() || self.party.world_rank.is_none();
        let world = if is_plain || self.communicator == "MPI_COMM_WORLD" { "" } else { "world " };
        format!("{what} {preposition} {world}{} on {}", self.party, printable(&self.communicator))
    }
}

impl WindowTie {
    fn is_awaited(&self) -> bool {
        !matches!(self.relation, Relation::HoldsLock | Relation::IsLockedBy | Relation::LockIsWantedBy)
    }
}

impl Display for WindowTie {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let who = Party::in_world(self.world_rank);
        let kind = if self.is_exclusive == Some(true) { "an exclusive" } else { "a shared" };
        match self.relation {
            Relation::WaitsForLock => write!(out, "waits for the lock of {who}"),
            Relation::WaitsForPost => write!(out, "waits for MPI_Win_post from {who}"),
            Relation::WaitsForComplete => write!(out, "waits for MPI_Win_complete from {who}"),
            Relation::WaitsForOperations => write!(out, "waits for operations on {who}"),
            Relation::HoldsLock => write!(out, "holds the lock of {who}"),
            Relation::IsLockedBy => write!(out, "{who} holds {kind} lock here"),
            Relation::LockIsWantedBy => write!(out, "{who} waits for {kind} lock here"),
        }?;
        write!(out, ", in {}", printable(&self.name))
    }
}

impl Peer {
    fn cause(&self) -> Option<String> {
        let who = Party::in_world(self.world_rank);
        match self.path {
            PeerPath::Connecting => Some(format!("waits for a connection to {who}")),
            PeerPath::Down => Some(format!("waits for a port that reaches {who}")),
            _ if self.is_stalled => Some(format!("waits for {who} to read what it has been sent")),
            _ if self.is_sending => Some(format!("waits for the rest of a message from {who}")),
            _ => None,
        }
    }
}

impl Display for Peer {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let ports = self.ports.join(" and ");
        let path = match self.path {
            PeerPath::Connecting => "connecting".into(),
            PeerPath::SharedMemory => "shared memory".into(),
            PeerPath::Tcp => "TCP".into(),
            PeerPath::QueuePairs => format!("queue pairs on {ports}"),
            PeerPath::Datagrams => format!("datagrams on {ports}"),
            PeerPath::Down => "no port reaches it".into(),
        };
        let traffic = |it: Traffic| format!("{} ({})", counted(it.messages, "message"), size(it.bytes));
        let (who, sent, received) =
            (Party::in_world(self.world_rank), traffic(self.sent), traffic(self.received));
        write!(
            out,
            "{who}: {path}; sent {sent}, received {received}; {}",
            counted(self.stalls.into(), "stall")
        )?;
        out.write_str(if self.is_stalled { ", one now" } else { "" })?;
        out.write_str(if self.is_throttled { "; it has no room for unexpected messages" } else { "" })
    }
}
