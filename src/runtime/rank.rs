//! One rank's ferry, from start to stop.

use std::error::Error;

use super::background::{Background, Visit};
use super::counters;
use super::lock::{Halt, Lock};
use super::waiting::{Round, Wait, Waiting};
use crate::card::Card;
use crate::config::{Config, Dialect, Settings};
use crate::engine::{Endpoint, Engine, Envelope, Host, Miss, Status};
use crate::launcher::{self, World};
use crate::process::descriptor::sparing_standard_streams;
use crate::report::{self, Notices};
use crate::transport::tcp::address::Wishes;
use crate::transport::{Caller, Network, PeerId, Placement};

/// What the host knows of this process when it starts.
pub struct Launch {
    pub group: String,
    pub world: World,
    /// Among the ranks of this node.
    pub local_rank: usize,
    /// How many of those may share memory, this one included.
    pub node_ranks: usize,
    pub wishes: Wishes,
    /// The bits of a tag that matching overlooks.
    pub ignored_tag_bits: i32,
}

pub struct Runtime<H: 'static> {
    engine: Engine<Network, H>,
    background: Background,
    waiting: Waiting,
    /// The lock that this lives in.
    home: &'static Lock<Self>,
    group: String,
    rank: u32,
    prints_stats: bool,
}

impl<H: Host> Halt for Runtime<H> {
    fn halt(&mut self) {
        self.engine.transport().halt();
    }
}

impl<H: Host + Send> Runtime<H> {
    /// Returns this process's card, and the settings in force. A failure leaves nothing behind.
    pub fn start(
        home: &'static Lock<Self>,
        host: H,
        config: Config,
        launch: Launch,
    ) -> Result<(Card, Settings), Box<dyn Error>> {
        let Launch { group, world, local_rank, node_ranks, wishes, ignored_tag_bits } = launch;
        let settings = config.settings()?;
        report::start_logging(&settings.log, world.rank);
        let is_mpich = Dialect::current() == Dialect::Mpich;
        if is_mpich {
            launcher::warning(world, |name| std::env::var(name).ok()).inspect(|text| log::warn!("{text}"));
        }
        let mut notices = Notices::new(&group);
        config.warnings.into_iter().for_each(|warning| notices.add_early(warning));
        let opened = sparing_standard_streams(|| {
            Network::open(&settings, &wishes, &Placement::here(local_rank), node_ranks, notices)
        });
        // MPICH cuts a long error short, so the log gets it whole.
        let network = opened.inspect_err(|error| {
            if is_mpich {
                log::error!("{error}")
            }
        })?;
        log::info!("{}", network.describe());
        let card = network.card().clone();
        let is_installed = home.install(Self {
            engine: Engine::new(network, host, &settings, ignored_tag_bits),
            background: Background::default(),
            waiting: Waiting::new(settings.yield_core),
            home,
            group,
            rank: world.rank,
            prints_stats: settings.stats,
        });
        if is_installed {
            Ok((card, settings))
        } else {
            Err("ferry was not stopped after an earlier MPI_Init".into())
        }
    }

    /// For a runtime that has been taken out of its lock. It frees everything in reverse order of creation.
    pub fn stop(mut self) {
        self.background.join();
        self.publish_counters();
        if self.prints_stats {
            report::print("stats", self.engine.stats());
        }
    }

    #[inline(always)]
    pub fn engine(&mut self) -> &mut Engine<Network, H> {
        &mut self.engine
    }

    pub fn notices(&mut self) -> &mut Notices {
        self.engine.transport().notices()
    }

    /// Prints the notices of start-up, unless another rank does.
    pub fn announce(&mut self, first_card: Option<Card>) {
        let is_first = self.rank == 0;
        self.notices().announce(is_first, first_card.map(|card| card.notices));
    }

    /// Starts to connect, as this rank or to the port with this tag.
    pub fn connect(
        &mut self,
        endpoint: Endpoint,
        mut card: Card,
        port_tag: Option<u32>,
        is_neighbour: bool,
    ) -> PeerId {
        card.local_socket.take_if(|_| !is_neighbour);
        let as_rank = || Caller::Rank { group: self.group.clone(), rank: self.rank };
        let caller = port_tag.map_or_else(as_rank, |tag| Caller::Port { tag });
        self.engine.connect(endpoint, card, caller)
    }

    /// Starts a round of progress, and rests if it has long found nothing.
    #[inline(always)]
    pub fn poll(&mut self, wait: Wait) -> Round {
        let look = self.waiting.look(self.engine.transport().socket_traffic());
        self.engine.poll(look);
        let round = if self.has_event() { Round::HasEvent } else { Round::Empty };
        if self.waiting.should_rest(self.engine.was_busy(), wait) { self.rest(wait) } else { round }
    }

    /// The fast path of a blocking receive: see [`Engine::receive_next`].
    #[inline(always)]
    pub fn receive_next(&mut self, from: PeerId, pattern: Envelope, into: &mut [u8]) -> Option<Status> {
        let looks = self.waiting.looks_at_sender()?;
        let outcome = self.engine.receive_next(from, pattern, into, looks);
        if outcome == Err(Miss::Late) {
            self.waiting.sender_was_late(looks);
        }
        outcome.ok()
    }

    /// Carries the round on. False when it is over.
    #[inline(always)]
    pub fn has_event(&mut self) -> bool {
        let has_event = self.engine.has_event();
        if !has_event {
            self.mind_backlog();
        }
        has_event
    }

    #[inline(never)]
    fn rest(&mut self, wait: Wait) -> Round {
        // A rank that waits is hardly ever outside ferry.
        if counters::are_wanted() {
            self.publish_counters();
        }
        self.waiting.rest(wait, |length| self.engine.transport().nap(length))
    }

    pub fn publish_counters(&self) {
        counters::publish(&self.engine.stats());
    }

    /// For a message that is being held: it leaves within a few milliseconds.
    #[inline]
    pub fn hurry_background(&mut self) {
        if !self.background.is_hurrying() {
            self.wake_background();
        }
    }

    /// Call it before returning to a program that may not come back for a while.
    #[inline]
    pub fn mind_backlog(&mut self) {
        if self.engine.has_backlog() && self.background.is_asleep() {
            self.wake_background();
        }
    }

    #[cold]
    fn wake_background(&mut self) {
        let home = self.home;
        let visit = move || {
            home.visit(Self::background_round)
                .map_or(Visit::Stopped, |next| next.map_or(Visit::Busy, Visit::Done))
        };
        if let Err(error) = self.background.hurry(visit) {
            log::warn!(
                "cannot start a thread to send for ranks that compute, so no sends are merged: {error}"
            );
            self.engine.stop_merging();
        }
    }

    /// Returns when to come again.
    fn background_round(&mut self, may_block: &dyn Fn()) -> Option<std::time::Duration> {
        if self.background.is_unattended(self.engine.polls()) && self.engine.has_backlog() {
            // Readers take the counters as they are now, instead of waiting.
            self.publish_counters();
            may_block();
            self.engine.send_in_background();
        }
        self.background.next_period(self.engine.has_backlog())
    }
}
