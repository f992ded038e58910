//! What the engine does with an open link: write its stream, read it, and reach the peer's memory.

use std::ops::Range;

use super::bundle::Phase;
use super::chunk::{BUFFER_LEN, CELL_LEN, HEADER_LEN};
use super::jobs::{self, Job, Write};
use super::links::{Links, find};
use super::packet;
use super::wire::Wire;
use crate::memory::{ReceiveBuffer, Slot, copy_small};
use crate::transport::traits::{
    HEADER_LEN as FRAME_HEADER_LEN, MAX_APPEND, Near, PeerId, Reach, Short, Signal, Signals,
};

impl<W: Wire> Links<W> {
    #[inline(always)]
    pub fn send_short(&mut self, peer: PeerId, header: &[u8; FRAME_HEADER_LEN], body: &[u8]) -> Short {
        let Some(link) = self.links[peer].as_deref_mut().filter(|it| it.failure.is_none()) else {
            return Short::Refused;
        };
        let Some(bundle) = link.bundle.as_mut().filter(|it| it.phase == Phase::Open) else {
            return self.send_short_packet(peer, header, body);
        };
        match bundle.post_short((&mut link.sender, &mut link.credit), &mut self.shared, header, body) {
            Some(Ok(())) => Short::Sent,
            Some(Err(cause)) => {
                self.break_bundle(peer, cause);
                Short::Appended
            }
            None => Short::Refused,
        }
    }

    /// A small chunk would leave its send buffer as soon as it had been sent, so it takes none.
    #[inline(never)]
    fn send_short_packet(&mut self, peer: PeerId, header: &[u8; FRAME_HEADER_LEN], body: &[u8]) -> Short {
        const BODY: usize = HEADER_LEN + FRAME_HEADER_LEN;
        let (link, len) = (find(&mut self.links, peer), BODY + body.len());
        let is_next = link.sender.may_add() && link.sender.output().is_empty() && link.notes.is_empty();
        if len > CELL_LEN || !is_next || link.call.is_some() {
            return Short::Refused;
        }
        let mut cell = self.shared.take_spare(CELL_LEN);
        cell[HEADER_LEN..BODY].copy_from_slice(header);
        copy_small(&mut cell[BODY..len], body);
        link.sender.add(cell, len, false);
        self.post_packets(peer);
        if find(&mut self.links, peer).sender.output().is_empty() { Short::Sent } else { Short::Appended }
    }

    #[inline(always)]
    pub fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        let (slot, range) = match self.wake(peer).sender.extend(least, most) {
            Some(room) => room,
            None => self.next_chunk(peer, least, most)?,
        };
        Some(&mut self.shared.wire.send_buffers().bytes_mut(slot)[range])
    }

    #[inline(never)]
    fn next_chunk(&mut self, peer: PeerId, least: usize, most: usize) -> Option<(Slot, Range<usize>)> {
        let link = find(&mut self.links, peer);
        link.sender.seal();
        // The device should start on these while more is being filled. Notes must not wait behind a busy stream.
        if link.sender.output().count() >= 2 || !link.notes.is_empty() {
            self.post(peer);
        }
        let room = match self.has_bundle(peer) {
            true => MAX_APPEND,
            // So that a full chunk does not end in a nearly empty packet.
            false => self
                .path(peer)
                .map_or(MAX_APPEND, |path| MAX_APPEND - MAX_APPEND % (path.mtu - packet::HEADER_LEN)),
        };
        let link = Some(find(&mut self.links, peer)).filter(|link| link.failure.is_none())?;
        link.sender.begin_chunk(&mut self.shared, room.max(least)).then(|| link.sender.extend(least, most))?
    }

    /// True if all has left.
    #[inline]
    pub fn flush(&mut self, peer: PeerId) -> bool {
        let Some(link) = &mut self.links[peer] else { return true };
        link.sender.seal();
        if link.has_work() {
            self.post(peer);
        }
        let link = find(&mut self.links, peer);
        link.failure.is_none() && link.sender.output().is_empty()
    }

    /// Nothing more leaves a link that has failed.
    pub fn output(&self, peer: PeerId) -> Range<u64> {
        match (&self.links[peer], &self.contacts[peer]) {
            (Some(link), _) if link.failure.is_none() => link.sender.output(),
            (None, Some(contact)) => contact.sent..contact.sent,
            _ => 0..u64::MAX,
        }
    }

    pub fn drain(&mut self, peer: PeerId) -> bool {
        // The peer may be draining too, and this process about to stop polling.
        let Some(link) = &mut self.links[peer] else { return true };
        link.credit.owe_any();
        if !self.flush(peer) {
            return false;
        }
        let link = find(&mut self.links, peer);
        let is_quiet = !link.has_work() && link.closing.as_ref().is_none_or(|jobs| jobs.is_empty());
        let Some(bundle) = link.bundle.as_mut().filter(|it| it.phase == Phase::Open) else {
            return is_quiet
                && link.sender.is_empty()
                && link.bundle.as_ref().is_none_or(|it| !it.has_jobs());
        };
        match bundle.first.drain(&mut self.shared) {
            Ok(is_done) => is_quiet && !bundle.has_jobs() && (is_done || link.sender.is_empty()),
            Err(cause) => {
                self.break_bundle(peer, cause);
                false
            }
        }
    }

    pub fn write_remote(&mut self, peer: PeerId, write: Write, signals: &mut Signals) {
        let (least_stripe, link) = (self.shared.tuning.stripe, self.wake(peer));
        link.weight += (write.len / BUFFER_LEN) as u64;
        match link.open_bundle().filter(|it| it.opens(Some(write.from), write.to)) {
            Some(bundle) => bundle.add_job(Job::write(write), least_stripe),
            None => signals.push_back(Signal::Unwritten { peer, id: write.id }),
        }
        self.flush(peer);
    }

    /// `None` if there is no bundle, or it needs a buffer and none will do.
    pub fn reach(&mut self, peer: PeerId, reach: Reach, near: Near<'_>) -> Option<()> {
        let (link, shared) =
            (self.links[peer].as_deref_mut().filter(|it| it.failure.is_none())?, &mut self.shared);
        let pinned = if let Near::Pinned(region) = near { Some(region.start) } else { None };
        let bundle =
            link.bundle.as_mut().filter(|it| it.phase == Phase::Open && it.opens(pinned, reach.remote))?;
        let mut stage =
            || (reach.len <= BUFFER_LEN.min(bundle.max_message)).then(|| link.sender.take_buffer(shared))?;
        let near = match near {
            Near::Pinned(region) => jobs::Near::Pinned(region.start),
            Near::Into(buffer) => jobs::Near::Staged(stage()?, buffer.split_off_front(reach.len)),
            Near::From(bytes) => {
                let slot = stage()?;
                shared.wire.send_buffers().bytes_mut(slot)[..reach.len].copy_from_slice(bytes);
                jobs::Near::Staged(slot, ReceiveBuffer::scattered(0))
            }
        };
        link.weight += reach.len.div_ceil(BUFFER_LEN) as u64;
        bundle.add_job(Job::reach(reach, near), shared.tuning.stripe);
        Some(())
    }

    /// Whether a read can find bytes that no poll has signalled.
    #[inline(always)]
    pub fn reads_ring(&self, peer: PeerId) -> bool {
        self.links[peer].as_ref().is_some_and(|link| link.receiver.is_ring_used())
    }

    /// Puts the stream's next bytes in the inbox, if they are here.
    #[inline]
    pub fn read(&mut self, peer: PeerId, signals: &mut Signals) {
        let Some(link) = &mut self.links[peer] else { return };
        link.is_signalled = false;
        if link.is_open {
            self.take_piece(peer, signals);
        }
    }

    #[inline(always)]
    pub(super) fn take_piece(&mut self, peer: PeerId, signals: &mut Signals) {
        if let Err(what) = self.load_piece(peer, signals) {
            self.clear_inbox();
            self.reject(peer, what, signals);
        }
    }

    #[inline(always)]
    fn load_piece(&mut self, peer: PeerId, signals: &mut Signals) -> Result<(), &'static str> {
        let link = find(&mut self.links, peer);
        let Some((piece, credit)) = link.receiver.take(&mut self.cell)? else {
            if link.failure.is_some() {
                self.report_failure(peer, signals);
            }
            return Ok(());
        };
        // A buffer's credit was taken when it arrived, and may be too old by now to be told from a wrong one.
        if let Some(credit) = credit {
            link.sender.replenish(credit, &mut self.shared)?;
        }
        link.credit.earn(link.receiver.consumed() as u32, self.shared.tuning.credits);
        self.ring_quota = self.ring_quota.saturating_sub(1);
        let has_more =
            link.receiver.has_buffered() || (self.ring_quota > 0 && link.receiver.has_next_in_ring());
        if has_more || link.failure.is_some() {
            link.signal(peer, signals);
        }
        let bytes = usize::from(piece.from)..usize::from(piece.from + piece.len);
        if let Some(parcel) = piece.parcel.filter(|_| piece.is_note) {
            let note = postcard::from_bytes(&self.shared.wire.received(parcel)[bytes]);
            self.shared.wire.recycle(parcel);
            link.scored += u64::from(piece.ends_chunk);
            return self.heed(peer, note.map_err(|_| "a malformed note")?, signals);
        }
        let is_busy = HEADER_LEN + bytes.len() <= CELL_LEN
            && link.receiver.deserves_ring(self.shared.tuning.busy_chunks);
        (self.inbox, self.inbox_parcel) = (bytes, piece.parcel);
        if is_busy || link.has_work() || link.bundle.is_none() {
            self.answer_piece(peer, is_busy);
        }
        Ok(())
    }

    #[inline(never)]
    fn answer_piece(&mut self, peer: PeerId, is_busy: bool) {
        if is_busy {
            self.favour(peer);
        }
        if find(&mut self.links, peer).has_work() {
            self.post(peer)
        } else {
            self.schedule(peer, self.shared.now)
        }
    }

    #[inline(always)]
    pub fn inbox(&self) -> &[u8] {
        let buffer = match self.inbox_parcel {
            Some(parcel) => self.shared.wire.received(parcel),
            None => self.cell.as_flattened(),
        };
        &buffer[self.inbox.clone()]
    }

    #[inline]
    pub fn clear_inbox(&mut self) {
        self.inbox = 0..0;
        if let Some(parcel) = self.inbox_parcel.take() {
            self.shared.wire.recycle(parcel);
        }
    }
}
