//! One rank's ferry, from start to stop.

use std::error::Error;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::bell::EventBell;
use super::counters;
use super::crew::Crew;
use super::handover::Handover;
use super::lock::{Halt, Lock};
use super::waiting::{Round, Wait, Waiting};
use crate::card::Card;
use crate::config::{Config, Dialect, Settings, named};
use crate::engine::{Endpoint, Engine, Envelope, Host, Miss, Status};
use crate::launcher::{self, World};
use crate::process::descriptor::sparing_standard_streams;
use crate::report::{self, Notices};
use crate::stats::Stats;
use crate::transport::tcp::address::Wishes;
use crate::transport::{Caller, Network, PeerId, Placement, clock};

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

/// A longer gap between two looks at held senders was not spent waiting.
pub(super) const BUDGET_INTERVAL: Duration = Duration::from_millis(100);

pub struct Runtime<H: 'static> {
    pub(super) engine: Engine<Network, H>,
    pub(super) handover: Handover<EventBell>,
    pub(super) waiting: Waiting,
    pub(super) crew: Crew,
    /// The lock that this lives in.
    pub(super) home: &'static Lock<Self>,
    pub(super) sleeps: u64,
    budget_minded_at: Duration,
    packet: Box<[u8]>,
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
        let crew = Crew::new(&settings).map_err(|error| format!("cannot create an eventfd: {error}"))?;
        let is_installed = home.install(Self {
            engine: Engine::new(network, host, &settings, &group, ignored_tag_bits),
            handover: crew.handover(),
            waiting: Waiting::new(&settings),
            crew,
            home,
            sleeps: 0,
            budget_minded_at: Duration::ZERO,
            packet: Box::default(),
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
        self.crew.join();
        self.publish_counters();
        if self.prints_stats {
            report::print("stats", self.stats());
        }
    }

    #[inline(always)]
    pub fn engine(&mut self) -> &mut Engine<Network, H> {
        &mut self.engine
    }

    pub fn notices(&mut self) -> &mut Notices {
        self.engine.transport().notices()
    }

    /// Prints the notices of start-up, unless another rank does. The host is ready for callers from here on.
    pub fn announce(&mut self, first_card: Option<Card>) {
        let is_first = self.rank == 0;
        self.notices().announce(is_first, first_card.map(|card| card.notices));
        self.start_background();
    }

    /// Starts to connect, as this rank or to the port with this tag. Only a callee of this job has a `rank`.
    pub fn connect(
        &mut self,
        endpoint: Endpoint,
        rank: Option<u32>,
        mut card: Card,
        port_tag: Option<u32>,
        is_neighbour: bool,
    ) -> PeerId {
        card.local_socket.take_if(|_| !is_neighbour);
        let as_rank = || Caller::Rank { group: self.group.clone(), rank: self.rank };
        let caller = port_tag.map_or_else(as_rank, |tag| Caller::Port { tag });
        let peer = self.engine.connect(endpoint, rank, card, caller);
        self.note_call();
        peer
    }

    /// Starts a round of progress.
    #[inline(always)]
    pub fn poll(&mut self, wait: Wait) -> Round {
        let look = self.waiting.look(self.engine.transport().socket_traffic());
        self.engine.poll(look);
        if self.engine.budget_needs_minding() {
            self.mind_budget(false);
        }
        let round = if self.engine.has_event() { Round::HasEvent } else { Round::Empty };
        if self.handover.is_watched() {
            self.take_over(self.engine.was_busy() || wait == Wait::Busy);
        }
        if self.waiting.should_rest(self.engine.was_busy(), wait) { Round::Rest } else { round }
    }

    /// The fast path of a blocking receive: see [`Engine::receive_next`].
    #[inline(always)]
    pub fn receive_next(&mut self, from: PeerId, pattern: Envelope, into: &mut [u8]) -> Option<Status> {
        let looks = self.waiting.looks_at_sender().filter(|_| !self.handover.is_watched())?;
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
        if self.handover.is_watched() {
            self.take_over(true);
        }
        has_event
    }

    /// Keeps a packet's bytes until the next.
    pub fn keep_packet(&mut self, bytes: Box<[u8]>) -> &[u8] {
        self.packet = bytes;
        &self.packet
    }

    /// Counts the time for which senders have been held back.
    #[cold]
    pub(super) fn mind_budget(&mut self, is_away: bool) {
        // Otherwise the rank and the thread could each keep a whole budget.
        if self.engine.has_budget_turned_over() {
            crate::process::heap::trim();
        }
        let now = clock::coarse();
        let time = (now - std::mem::replace(&mut self.budget_minded_at, now)).min(BUDGET_INTERVAL);
        if let Some(limit) = self.engine.count_holding(time, is_away) {
            self.notices().once("budget", || {
                let (name, mebibytes) = (named("UNEXPECTED_LIMIT"), limit >> 20);
                format!(
                    "senders are waiting for this rank to buffer messages that it does not receive, so it buffers up to \
                     {mebibytes} MiB, and more if need be: post receives sooner, or raise {name}"
                )
            });
        }
    }

    pub fn publish_counters(&self) {
        counters::publish(&self.stats());
    }

    fn stats(&self) -> Stats {
        let stats = self.engine.stats();
        let window_operations = stats.window_operations + counters::MAPPED_OPERATIONS.load(Relaxed);
        Stats { sleeps: self.sleeps, window_operations, ..stats }
    }
}
