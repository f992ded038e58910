//! What the two ends of a link tell each other through its stream, and so exactly once and in order.

use serde::{Deserialize, Serialize};

use super::wire::{ChannelAddress, RailId, Spot};
use crate::card::MAX_RAILS;

/// How many writes with an immediate each port of the writer's has made or delivered.
pub type Marks = [u64; MAX_RAILS];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    /// The ports of the inviter and of the invited.
    pub from: RailId,
    pub to: RailId,
    pub mtu: u32,
    pub channel: ChannelAddress,
}

/// Each fits the smallest packet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// Of two that cross, only the one from the smaller token is answered.
    Invite(Vec<Proposal>),
    /// The other end of each channel that is taken up, already connected.
    Accept(Vec<Option<ChannelAddress>>),
    Decline,
    /// From the leader of a new link, in place of an invitation.
    Pass,
    /// The inviter's ends are connected too.
    Ready,
    /// The sender has stopped its channels, after these writes had landed. It is answered with the same.
    Closed(Marks),
    Ring(Spot),
    /// The ring is wanted for another peer.
    LeaveRing,
    RingLeft,
}
