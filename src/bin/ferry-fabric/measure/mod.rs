//! What every rank does: it opens ferry's network, and tries its partners in turn.

mod messenger;
mod pattern;
mod progress;
mod start;
mod tour;
mod tournament;
mod trial;

pub use progress::Progress;
pub use tour::Tour;
pub use trial::ORDER_LEN;
