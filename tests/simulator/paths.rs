//! Links alone, with no engine: how they open, and how long they take to notice what. Time runs in steps of 4 ms.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use ferry::stats::Stats;
use ferry::transport::link::News;
use ferry::transport::{Caller, PeerId, Repose, Signal, Signals};

use crate::cables::State;
use crate::device::{Devices, MAX_DELAY};
use crate::plan::Plan;
use crate::station::Station;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Counts {
    sent: usize,
    received: usize,
    opens: usize,
    loss: Option<Box<str>>,
}

/// Each peer's id is its rank. Every stream counts upwards.
struct Member {
    station: Station,
    signals: Signals,
    counts: BTreeMap<usize, Counts>,
    is_stopped: bool,
}

struct Cluster {
    devices: Rc<RefCell<Devices>>,
    members: Vec<Member>,
}

impl Cluster {
    fn new(seed: u64, change: impl FnOnce(&mut Plan)) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut plan = Plan {
            ranks: 2,
            rails: 1,
            mtu: 1024,
            path_mtu: 1024,
            mishaps: 0,
            upsets: 0,
            retries: 2000,
            tick: Duration::from_millis(4),
            buffers: 16,
            credits: 32,
            queue_depth: 32,
            budget: 256,
            receive_buffers: 64,
            max_inline: 256,
            busy_chunks: 16,
            allows_sockets: true,
            timeout: 10 * SECOND,
            ..Plan::draw(&mut rng)
        };
        change(&mut plan);
        let devices = Rc::new(RefCell::new(Devices::new(plan.clone(), rng)));
        let member = |rank| Member {
            station: Station::new(rank, &devices, &plan),
            signals: Signals::new(),
            counts: BTreeMap::new(),
            is_stopped: false,
        };
        Self { members: (0..plan.ranks).map(member).collect(), devices }
    }

    fn dial(&mut self, from: usize, to: usize) {
        let (card, caller) =
            (self.devices.borrow().cables.card(to), Caller::Rank { group: String::new(), rank: from as u32 });
        self.members[from].station.links.dial(PeerId(to as u32), &card, caller).unwrap();
    }

    fn connect(&mut self, from: usize, to: usize) {
        self.dial(from, to);
        self.await_open(from, to);
    }

    fn await_open(&mut self, from: usize, to: usize) {
        self.run_until(20 * SECOND, |it| it.counts(from, to).opens > 0 && it.counts(to, from).opens > 0)
            .expect("it never opened");
        let [ours, theirs] = [(from, to), (to, from)]
            .map(|(rank, peer)| self.members[rank].station.links.greeting(PeerId(peer as u32)).name);
        self.members[from].station.tap(PeerId(to as u32), theirs);
        self.members[to].station.tap(PeerId(from as u32), ours);
    }

    fn counts(&mut self, rank: usize, peer: usize) -> &mut Counts {
        self.members[rank].counts.entry(peer).or_default()
    }

    fn send(&mut self, from: usize, to: usize) {
        let Member { station, counts, .. } = &mut self.members[from];
        let (peer, sent) = (PeerId(to as u32), &mut counts.entry(to).or_default().sent);
        if let Some(room) = station.links.append(peer, 1, 40) {
            room.iter_mut().for_each(|byte| (*byte, *sent) = ((*sent % 251) as u8, *sent + 1));
        }
        station.links.flush(peer);
    }

    /// How long until what is sent now has arrived.
    fn deliver(&mut self, from: usize, to: usize, limit: Duration) -> Option<Duration> {
        self.send(from, to);
        self.run_until(limit, |it| it.counts(to, from).received == it.counts(from, to).sent)
    }

    fn run(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    fn run_until(&mut self, limit: Duration, mut is_over: impl FnMut(&mut Self) -> bool) -> Option<Duration> {
        let start = self.devices.borrow().clock;
        loop {
            let time = self.devices.borrow().clock - start;
            if is_over(self) || time > limit {
                return Some(time).filter(|_| time <= limit);
            }
            self.devices.borrow_mut().is_settled.fill(false);
            self.devices.borrow_mut().advance(MAX_DELAY);
            self.members.iter_mut().filter(|it| !it.is_stopped).for_each(Member::poll);
        }
    }

    /// In how many steps a rank could have slept only lightly.
    fn naps(&mut self, rank: usize, time: Duration) -> usize {
        let mut naps = 0;
        self.run_until(time, |it| {
            let Member { station, signals, .. } = &mut it.members[rank];
            naps += usize::from(station.links.prepare_to_sleep(signals) == Repose::Light);
            false
        });
        naps
    }

    fn stats(&self, rank: usize) -> Stats {
        let mut stats = Stats::default();
        self.members[rank].station.links.add_stats(&mut stats);
        stats
    }

    fn has_sockets(&self) -> bool {
        !self.devices.borrow().sockets.open.is_empty()
    }

    /// The routes that a rank has said it lost, and got back.
    fn changes(&self, rank: usize) -> [usize; 2] {
        let count = |is_it: fn(&News) -> bool| {
            self.members[rank].station.notices.iter().filter(|it| is_it(it)).count()
        };
        [count(|it| matches!(it, News::RouteLost(..))), count(|it| matches!(it, News::RouteBack(_)))]
    }
}

impl Member {
    fn poll(&mut self) {
        self.station.poll(&mut self.signals);
        let links = &mut self.station.links;
        while let Some(signal) = self.signals.pop_front() {
            let counts = self.counts.entry(signal.peer().map_or(usize::MAX, PeerId::index)).or_default();
            match signal {
                Signal::Call(call, caller) => {
                    let Caller::Rank { rank, .. } = *caller else { unreachable!() };
                    links.answer(call, Some(PeerId(rank)));
                }
                Signal::Opened(_) => counts.opens += 1,
                Signal::Lost(_, cause) => counts.loss = Some(cause),
                Signal::Readable(peer) => {
                    links.read(peer, &mut self.signals);
                    for &byte in links.inbox() {
                        assert_eq!(usize::from(byte), counts.received % 251, "a wrong byte");
                        counts.received += 1;
                    }
                    links.clear_inbox();
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn calls_open_once_over_any_cable_even_if_they_cross() {
    for seed in 0..300 {
        let mut cluster = Cluster::new(seed, |plan| (plan.mishaps, plan.rails) = (20, 1 + seed as u8 % 2));
        cluster.dial(0, 1);
        cluster.run(Duration::from_millis(4 * (seed % 5)));
        if seed % 3 > 0 && !cluster.members[1].station.links.knows(PeerId(0)) {
            cluster.dial(1, 0);
        }
        cluster.await_open(0, 1);
        for (from, to) in [(0, 1), (1, 0)] {
            assert!(cluster.deliver(from, to, 20 * SECOND).is_some(), "seed {seed}");
        }
        // Repeated packets of the call are still on their way.
        (0..2).for_each(|rank| cluster.members[rank].station.release(PeerId(1 - rank as u32)));
        cluster.members.iter_mut().for_each(|it| it.signals.clear());
        cluster.run(SECOND);
        for (rank, peer) in [(0, 1), (1, 0)] {
            assert!(
                !cluster.members[rank].station.links.knows(PeerId(peer as u32)),
                "a stale call was admitted: seed {seed}"
            );
            assert_eq!(cluster.counts(rank, peer).opens, 1, "seed {seed}");
        }
    }
}

#[test]
fn strangers_packets_do_no_harm() {
    let mut cluster = Cluster::new(0, |plan| (plan.ranks, plan.bundles) = (3, 0));
    cluster.connect(0, 1);
    let (mut rng, mut forged) = (Rng::with_seed(1), cluster.devices.borrow().cables.card(1));
    forged.secret.0[15] ^= 1;
    cluster.members[2]
        .station
        .links
        .dial(PeerId(1), &forged, Caller::Rank { group: String::new(), rank: 2 })
        .unwrap();
    for _ in 0..2000 {
        let mut junk = Vec::from_iter((0..rng.usize(..200)).map(|_| rng.u8(..)));
        // The right index and a real kind, with a wrong token.
        junk.iter_mut().skip(8).zip([0, 0, 0, 0, rng.u8(..7)]).for_each(|(byte, likely)| *byte = likely);
        cluster.devices.borrow_mut().send_datagram((2, 0), (1, 0), &junk);
        assert!(cluster.deliver(0, 1, SECOND).is_some());
    }
    assert!(!cluster.members[1].station.links.knows(PeerId(2)) && cluster.counts(1, 0).loss.is_none());
}

#[test]
fn a_killed_peer_is_noticed_within_three_seconds_and_a_stopped_one_never() {
    for seed in 0..40 {
        let mut cluster = Cluster::new(seed, |plan| plan.bundles = seed as usize % 2);
        cluster.connect(0, 1);
        cluster.run(Duration::from_millis(37 * seed));
        cluster.members[1].is_stopped = true;
        if seed % 4 < 2 {
            (0..seed).for_each(|_| cluster.send(0, 1));
            cluster.run(40 * SECOND);
            assert_eq!(
                (&cluster.counts(0, 1).loss.clone(), cluster.changes(0)),
                (&None, [0, 0]),
                "seed {seed}"
            );
        }
        if seed % 8 < 2 {
            cluster.members[1].is_stopped = false;
            assert!(cluster.deliver(0, 1, 2 * SECOND).is_some(), "seed {seed}");
            cluster.run(SECOND);
            assert!(!cluster.has_sockets() && cluster.changes(0) == [0, 0], "seed {seed}");
            cluster.members[1].is_stopped = true;
        }
        cluster.devices.borrow_mut().bury(1);
        assert!(cluster.run_until(3 * SECOND, |it| it.counts(0, 1).loss.is_some()).is_some(), "seed {seed}");
    }
}

#[test]
fn traffic_leaves_a_failed_port_and_comes_back() {
    for seed in 0..48 {
        let (state, limit) = [(State::Down, SECOND), (State::Silent, 3 * SECOND)][seed as usize % 2];
        let (rails, failing) = (1 + seed as u8 / 2 % 2, seed as usize / 4 % 2);
        let mut cluster = Cluster::new(seed, |plan| {
            (plan.rails, plan.bundles, plan.has_separate_fabrics) = (rails, seed as usize / 8 % 2, true)
        });
        cluster.connect(0, 1);
        for rail in 0..rails {
            cluster.deliver(0, 1, SECOND).unwrap();
            cluster.devices.borrow_mut().set_port((failing, rail), state);
            let outage = cluster.deliver(0, 1, 10 * SECOND);
            assert!(outage.is_some_and(|it| it <= limit), "seed {seed}: {outage:?}");
            cluster.run(3 * SECOND);
            assert_eq!(cluster.has_sockets(), rails == 1, "seed {seed}");
            let changes = cluster.changes(0);
            cluster.devices.borrow_mut().mend();
            cluster.run(8 * SECOND);
            assert!(!cluster.has_sockets() && cluster.changes(0) == [changes[0]; 2], "seed {seed}");
        }
        assert!((1..=rails.into()).contains(&cluster.changes(0)[0]), "seed {seed}");
    }
}

#[test]
fn without_sockets_a_link_waits_for_its_time_out() {
    for (seed, seconds) in [(0, 8), (1, 8), (2, 14), (3, 14)] {
        let mut cluster =
            Cluster::new(seed, |plan| (plan.allows_sockets, plan.bundles) = (false, seed as usize % 2));
        cluster.connect(0, 1);
        cluster.devices.borrow_mut().set_port((1, 0), State::Silent);
        assert_eq!(cluster.deliver(0, 1, seconds * SECOND), None);
        assert_eq!(
            cluster.counts(0, 1).loss.as_ref().is_some_and(|it| it.contains("LINK_TIMEOUT")),
            seconds > 10
        );
        cluster.devices.borrow_mut().mend();
        assert_eq!(cluster.deliver(0, 1, SECOND).is_some(), seconds < 10);
    }
}

#[test]
fn a_link_that_no_datagram_reaches_is_never_counted_as_verbs() {
    for (seed, lag) in (0..).zip([0, 50, 300, 600, 900]) {
        let mut cluster = Cluster::new(seed, |_| {});
        cluster.devices.borrow_mut().set_port((1, 0), State::Silent);
        cluster.dial(0, 1);
        for (rank, peer) in [(1, 0), (0, 1)] {
            let theirs = cluster.members[peer].station.links.greeting(PeerId(rank as u32));
            cluster.members[rank].station.admit(PeerId(peer as u32), &theirs);
        }
        // One end gives up on datagrams first, and its bytes open the other.
        cluster.members[1].is_stopped = true;
        cluster.run(Duration::from_millis(lag));
        cluster.members[1].is_stopped = false;
        cluster.run_until(10 * SECOND, |it| it.counts(0, 1).opens + it.counts(1, 0).opens > 0).unwrap();
        let first = usize::from(cluster.counts(0, 1).opens == 0);
        cluster.deliver(first, 1 - first, 10 * SECOND).unwrap();
        cluster.deliver(1 - first, first, 10 * SECOND).unwrap();
        for stats in [cluster.stats(0), cluster.stats(1)] {
            assert_eq!((stats.tcp_connections_total, stats.verbs_connections_total), (1, 0), "seed {seed}");
        }
    }
}

#[test]
fn an_idle_link_lets_its_rank_sleep_on_any_path() {
    for seed in 0..30 {
        let mut cluster = Cluster::new(seed, |plan| plan.bundles = seed as usize % 3 % 2);
        cluster.connect(0, 1);
        if seed % 3 == 2 {
            cluster.devices.borrow_mut().set_port((1, 0), State::Silent);
        }
        cluster.deliver(0, 1, 10 * SECOND).unwrap();
        cluster.run(SECOND + Duration::from_millis(37 * seed));
        for rank in [0, 1, 0, 1] {
            let naps = cluster.naps(rank, SECOND);
            assert!(naps <= 10, "seed {seed}: {naps}");
        }
    }
}

#[test]
fn a_rank_that_awaits_an_answer_sleeps_lightly_on_any_path() {
    for seed in 0..30 {
        let mut cluster = Cluster::new(seed, |plan| plan.bundles = seed as usize % 2);
        cluster.connect(0, 1);
        cluster.run(SECOND + Duration::from_millis(37 * seed));
        cluster.members[1].is_stopped = true;
        (0..2).for_each(|_| cluster.members[0].station.links.check_on(PeerId(1)));
        assert!(cluster.naps(0, SECOND / 10) >= 25, "seed {seed}: a ping would be repeated late");
        cluster.run(SECOND / 5);
        assert!(cluster.naps(0, SECOND / 5) >= 50, "seed {seed}: an inquiry would go on late");
    }
}

#[test]
fn the_busiest_peer_gets_the_bundle_and_the_ring() {
    for bundles in [1, 2] {
        let mut cluster = Cluster::new(0, |plan| (plan.ranks, plan.bundles, plan.rings) = (3, bundles, 1));
        (1..3).for_each(|rank| cluster.connect(rank, 0));
        for busy in [1, 2, 1] {
            let before = cluster.stats(busy).ring_writes;
            cluster.run_until(5 * SECOND, |it| {
                it.send(busy, 0);
                false
            });
            assert!(cluster.members[0].station.links.has_bundle(PeerId(busy as u32)));
            assert!(cluster.stats(busy).ring_writes > before + 500, "{bundles} bundles, rank {busy}");
        }
        assert_eq!(cluster.stats(0).demotions, if bundles == 1 { 2 } else { 0 });
    }
}
