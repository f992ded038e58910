//! Flow control, in chunks. Each side tells the other how many it has consumed in all, wrapping.

#[derive(Default)]
pub struct Credit {
    /// How many chunks the peer lets us have on their way.
    window: u32,
    /// Our chunks: begun, and known to be consumed.
    begun: u32,
    consumed: u32,
    /// The peer's chunks: consumed here, and how many of those it has been told of.
    earned: u32,
    announced: u32,
    /// Tell it even with no chunk to carry the news.
    is_owed: bool,
}

impl Credit {
    pub fn new(window: u32) -> Self {
        Self { window, ..Self::default() }
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    #[inline]
    pub fn is_available(&self) -> bool {
        self.begun.wrapping_sub(self.consumed) < self.window
    }

    #[inline]
    pub fn spend(&mut self) {
        self.begun = self.begun.wrapping_add(1);
    }

    /// Takes the peer's count. It comes by two ways, so it may be out of date.
    #[inline]
    pub fn replenish(&mut self, consumed: u32, posted: u32) -> Result<(), &'static str> {
        let gain = consumed.wrapping_sub(self.consumed);
        if gain <= posted.wrapping_sub(self.consumed) {
            self.consumed = consumed;
        } else if gain as i32 > 0 {
            return Err("credit for chunks that were never sent");
        }
        Ok(())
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
