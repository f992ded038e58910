//! What has passed in one direction between this process and a peer.

/// What a message takes at its receiver besides its payload.
pub const ENTRY_COST: usize = 96;

/// Messages, packets and the frames of one-sided operations, with the bytes that they carry or offer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

impl Traffic {
    #[inline(always)]
    pub fn count(&mut self, size: usize) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes.wrapping_add(size as u64));
    }
}
