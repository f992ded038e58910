//! What one end has told the other of the chunks that it has consumed.

#[derive(Default)]
pub struct Credit {
    /// How many in all, wrapping, and how many of those it has been told of.
    earned: u32,
    announced: u32,
    /// Tell it even with no chunk to carry the news.
    is_owed: bool,
}

impl Credit {
    pub fn new(consumed: u64) -> Self {
        Self { earned: consumed as u32, announced: consumed as u32, is_owed: false }
    }

    /// Credit is owed at half of our own window, so that the peer never runs dry while the news is on its way.
    #[inline]
    pub fn earn(&mut self, consumed: u32, own_window: u32) {
        self.earned = consumed;
        self.is_owed |= consumed.wrapping_sub(self.announced) >= own_window.div_ceil(2);
    }

    pub fn owe(&mut self) {
        self.is_owed = true;
    }

    pub fn owe_any(&mut self) {
        self.is_owed |= self.earned != self.announced;
    }

    #[inline]
    pub fn is_owed(&self) -> bool {
        self.is_owed
    }

    /// The count to send now.
    #[inline]
    pub fn announce(&mut self) -> u32 {
        (self.announced, self.is_owed) = (self.earned, false);
        self.earned
    }
}
