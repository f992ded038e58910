//! One rank's ferry, from start to stop.

use std::error::Error;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::bell::EventBell;
use super::counters;
use super::crew::Crew;
use super::desk::Desk;
use super::handover::Handover;
use super::lock::{Halt, Lock};
use super::vigil::{Stance, Vigil};
use super::waiting::{Round, Wait, Waiting};
use crate::card::Card;
use crate::config::{Config, Dialect, Settings, named};
use crate::diagnosis::{Names, WaitingTimes};
use crate::engine::window::{Completion, Progress};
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
    pub(super) world: World,
    pub(super) vigil: Vigil,
    pub(super) desk: Option<Desk>,
    pub(super) stall_limit: Option<Duration>,
    pub(super) started_at: Duration,
    /// Only with `STATS` on.
    pub(super) waiting_times: Option<WaitingTimes>,
    pub(super) first_card: Option<Card>,
}

impl<H: Host> Halt for Runtime<H> {
    fn halt(&mut self) {
        self.engine.transport().halt();
    }
}

impl<H: Host + Names + Send> Runtime<H> {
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
        config.all_warnings().for_each(|warning| notices.add_misspelling(warning.clone()));
        let opened = sparing_standard_streams(|| {
            Network::open(&settings, &wishes, &Placement::here(local_rank), node_ranks, notices)
        });
        // MPICH cuts a long error short, so the log gets it whole.
        let mut network = opened.inspect_err(|error| {
            if is_mpich {
                log::error!("{error}")
            }
        })?;
        log::info!("{} version={}", network.describe(), crate::VERSION);
        if settings.stats && world.rank == 0 {
            network.expect_digests(world.size.saturating_sub(1) as usize);
        }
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
            world,
            vigil: Vigil::new(clock::coarse()),
            desk: None,
            stall_limit: (settings.stall_report > 0)
                .then(|| Duration::from_secs(settings.stall_report.into())),
            started_at: clock::coarse(),
            waiting_times: settings.stats.then(WaitingTimes::default),
            first_card: None,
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
        self.desk.take().into_iter().for_each(Desk::close);
        self.publish_counters();
        if self.waiting_times.is_some() {
            report::print("stats", self.stats());
        }
        self.sum_up();
    }

    #[inline(always)]
    pub fn engine(&mut self) -> &mut Engine<Network, H> {
        &mut self.engine
    }

    pub fn notices(&mut self) -> &mut Notices {
        self.engine.transport().notices()
    }

    /// Whether [`Self::announce`] needs the card of rank 0.
    pub fn needs_first_card(&mut self) -> bool {
        self.world.rank != 0 && (self.notices().speaks_for_node() || self.waiting_times.is_some())
    }

    /// Prints the notices of start-up, unless another rank does. The host is ready for callers from here on.
    pub fn announce(&mut self, first_card: Option<Card>) {
        let is_first = self.world.rank == 0;
        self.notices().announce(is_first, first_card.as_ref().map(|card| card.notices));
        self.first_card = first_card;
        self.start_background();
        self.open_desk();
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
        let as_rank = || Caller::Rank { group: self.group.clone(), rank: self.world.rank };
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
        if round == Round::HasEvent || wait == Wait::Busy {
            self.vigil.end_wait(self.engine.polls());
        }
        if self.engine.transport().clock_ticks() != self.vigil.ticks_seen {
            self.packet = Box::default();
            self.keep_vigil(if wait == Wait::MaySleep { Stance::Blocked } else { Stance::Polling });
        }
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
        self.vigil.end_wait(self.engine.polls());
        outcome.ok()
    }

    /// The fast path of a wait on a window: it runs rounds by itself, until one has an event for the host. If it is
    /// pending, news of the windows follows.
    pub fn await_window(&mut self, window: u16, peer: Option<PeerId>, wanted: Completion) -> Progress {
        let check_quietly = |it: &mut Self| {
            let (windows, mut tools) = it.engine.windows();
            windows.check_quietly(&mut tools, window, peer, wanted)
        };
        let progress = check_quietly(self);
        if progress.is_ready() {
            return progress;
        }
        let rounds = self.waiting.looks_at_sender().filter(|_| !self.handover.is_watched()).unwrap_or(0);
        for _ in 0..rounds {
            if self.poll(Wait::MustReturn) == Round::HasEvent {
                self.engine.announce_windows();
                return Progress::Pending;
            } else if self.engine.was_busy()
                && let progress @ Progress::Ready(_) = check_quietly(self)
            {
                self.vigil.end_wait(self.engine.polls());
                return progress;
            }
        }
        self.waiting.sender_was_late(rounds);
        let (windows, mut tools) = self.engine.windows();
        windows.check(&mut tools, window, peer, wanted)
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

    /// Keeps a packet's bytes until the next, or a later poll.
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

    pub(super) fn stats(&self) -> Stats {
        let stats = self.engine.stats();
        let window_operations = stats.window_operations + counters::MAPPED_OPERATIONS.load(Relaxed);
        let window_bytes = stats.window_bytes + counters::MAPPED_BYTES.load(Relaxed);
        Stats { sleeps: self.sleeps, window_operations, window_bytes, ..stats }
    }
}
