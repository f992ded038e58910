//! Times the long puts and gets on one neighbour's window, to choose between a single copy and frames.

use crate::engine::copy_choice::{CopyChoice, Way};

#[derive(Default)]
pub struct Copies {
    choice: CopyChoice,
    stretch: Option<Stretch>,
}

/// Streamed operations overlap, so they are timed together: from the first, until nothing is unanswered.
struct Stretch {
    began: u64,
    first_size: usize,
    bytes: usize,
}

impl Copies {
    /// Says whether an operation of this size is to be streamed, and times it if so.
    pub fn streams(&mut self, size: usize, now: u64) -> bool {
        let streams = self.choice.choose(size) == Way::Stream;
        if streams {
            self.stretch.get_or_insert(Stretch { began: now, first_size: size, bytes: 0 }).bytes += size;
        }
        streams
    }

    /// Its time is not held against the frames that waited meanwhile.
    pub fn note_direct(&mut self, size: usize, ticks: u64) {
        self.choice.learn(Way::Direct, size, size, ticks);
        self.stretch.iter_mut().for_each(|it| it.began += ticks);
    }

    pub fn note_all_answered(&mut self, now: impl FnOnce() -> u64) {
        if let Some(Stretch { began, first_size, bytes }) = self.stretch.take() {
            self.choice.learn(Way::Stream, first_size, bytes, now().saturating_sub(began));
        }
    }
}
