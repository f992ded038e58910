//! Lines on standard error, few enough for a job's log: launchers give a rank no terminal to redraw.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    is_shown: bool,
    began: Instant,
    shown_at: Instant,
}

impl Progress {
    pub fn new(is_shown: bool) -> Self {
        Self { is_shown, began: Instant::now(), shown_at: Instant::now() }
    }

    pub fn begin(&mut self, task: &str) {
        self.began = Instant::now();
        self.show(task);
    }

    pub fn advance(&mut self, unit: &str, done: usize, all: usize) {
        if done < all && self.shown_at.elapsed() >= INTERVAL {
            let left = self.began.elapsed().mul_f64((all - done) as f64 / done as f64);
            let left = humantime::format_duration(Duration::from_secs(left.as_secs() + 1));
            self.show(&format!("{unit} {done} of {all} done, about {left} left"));
        }
    }

    fn show(&mut self, text: &str) {
        self.shown_at = Instant::now();
        if self.is_shown {
            crate::say(text);
        }
    }
}
