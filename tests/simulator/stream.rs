//! One direction of a connection: its chunks on their way, and a tap that knows where each frame lies.

use std::collections::VecDeque;

use ferry::engine::frame::{Frame, HEADER_LEN, WindowFrame};

/// A point in the stream at which matching can happen.
#[derive(Clone, Copy, Debug)]
pub enum Mark {
    /// A message's header has passed.
    Begun(Frame),
    /// All of that message that comes unasked has passed.
    Whole,
    Cancel {
        id: u32,
    },
}

#[derive(Default)]
pub struct Stream {
    /// Appended, and waiting for a flush. The last chunk can take `room` more bytes.
    pub staged: VecDeque<Vec<u8>>,
    pub room: usize,
    pub flying: VecDeque<Vec<u8>>,
    pub arrived: VecDeque<Vec<u8>>,
    /// Chunks that have been read, and whose credit is still on its way back.
    pub credits_owed: usize,
    pub bytes_read: usize,
    /// The rare ones, for the tally.
    pub control_frames: Vec<&'static str>,

    bytes_written: usize,
    /// Where the next header starts, and what has been seen of it.
    next_header: usize,
    header: Vec<u8>,
    marks: VecDeque<(usize, Mark)>,
}

impl Stream {
    pub fn buffers_held(&self) -> usize {
        self.staged.len() + self.flying.len()
    }

    pub fn unsent(&self) -> std::ops::Range<usize> {
        self.bytes_written - self.staged.iter().map(Vec::len).sum::<usize>()..self.bytes_written
    }

    pub fn credits_used(&self) -> usize {
        self.buffers_held() + self.arrived.len() + self.credits_owed
    }

    /// Follows the frames in the next bytes. Returns how many messages they begin.
    pub fn tap(&mut self, bytes: &[u8]) -> usize {
        let (start, mut messages) = (self.bytes_written, 0);
        self.bytes_written += bytes.len();
        while let Some(&byte) = bytes.get(self.next_header + self.header.len() - start) {
            self.header.push(byte);
            if let Some(header) = self.header.first_chunk() {
                let frame = Frame::decode(header).expect("the engine wrote a bad header");
                messages += usize::from(self.mark(frame));
                self.header.clear();
            }
        }
        messages
    }

    fn mark(&mut self, frame: Frame) -> bool {
        let header_end = self.next_header + HEADER_LEN;
        self.next_header = match frame {
            Frame::Eager { size, .. }
            | Frame::Data { size, .. }
            | Frame::Packet { size }
            | Frame::Window(WindowFrame { size, .. })
            | Frame::Recalled { size, .. } => header_end + size,
            _ => header_end,
        };
        self.control_frames.extend(match frame {
            Frame::Throttle(false) => Some("lifted throttle"),
            Frame::CheckpointAnswer => Some("answered checkpoint"),
            Frame::Recalled { .. } => Some("recalled payload"),
            Frame::Pushed { .. } => Some("pushed piece"),
            _ => None,
        });
        let is_message = matches!(frame, Frame::Eager { .. } | Frame::Offer { .. });
        if is_message {
            self.marks.extend([(header_end, Mark::Begun(frame)), (self.next_header, Mark::Whole)]);
        } else if let Frame::Cancel { id, .. } = frame {
            self.marks.push_back((header_end, Mark::Cancel { id }));
        }
        is_message
    }

    /// Where an eager message ends, unless the receiver has parsed its header.
    pub fn end_of(&self, message: u32) -> Option<usize> {
        self.marks.iter().find_map(|&(position, mark)| match mark {
            Mark::Begun(Frame::Eager { id, size, .. }) if id == message => Some(position + size),
            _ => None,
        })
    }

    /// Takes the next mark, if it lies within the stream's first `len` bytes.
    pub fn mark_within(&mut self, len: usize) -> Option<Mark> {
        self.marks.front().filter(|&&(position, _)| position <= len)?;
        self.marks.pop_front().map(|(_, mark)| mark)
    }

    /// Takes up to `most` bytes of what has arrived.
    pub fn read(&mut self, most: usize, into: &mut Vec<u8>) {
        while let Some(chunk) = self.arrived.front_mut().filter(|_| into.len() < most) {
            into.extend(chunk.drain(..chunk.len().min(most - into.len())));
            if chunk.is_empty() {
                self.arrived.pop_front();
                self.credits_owed += 1;
            }
        }
        self.bytes_read += into.len();
    }
}
