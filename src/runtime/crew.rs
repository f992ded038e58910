//! What a runtime keeps of its background thread and its sleepers.

use std::io;
use std::thread::JoinHandle;

use super::bell::EventBell;
use super::handover::{Bell, Handover};
use crate::config::Settings;

pub struct Crew {
    pub thread: Option<JoinHandle<()>>,
    pub thread_bell: EventBell,
    pub sleepers_bell: EventBell,
    pub wants_thread: bool,
    pub wants_merging: bool,
    pub wants_desk: bool,
    /// How many reasons the host has to keep the thread out.
    pub pauses: usize,
}

impl Crew {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let (thread_bell, sleepers_bell) = (EventBell::new()?, EventBell::new()?);
        let (wants_thread, wants_merging, wants_desk) =
            (settings.background, settings.merge, settings.inspection);
        Ok(Self {
            thread: None,
            thread_bell,
            sleepers_bell,
            wants_thread,
            wants_merging,
            wants_desk,
            pauses: 0,
        })
    }

    pub fn handover(&self) -> Handover<EventBell> {
        Handover::new(self.thread_bell.clone(), self.sleepers_bell.clone())
    }

    /// Call it once the thread's next visit will find ferry stopped.
    pub fn join(&mut self) {
        self.thread_bell.ring();
        self.thread.take().map(JoinHandle::join);
    }
}
