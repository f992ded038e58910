//! The address handles of one port. Each stands for a remote port, whatever the number of processes behind it.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::address::Path;
use super::queue_pair::AddressHandle;
use super::sys::{self, Domain};
use crate::card::{LinkLayer, PortAddress};
use crate::process::thread;
use crate::transport::clock;

/// Making one on RoCE waits for ARP, so threads do it. This is long enough for an address that is known.
const USUAL_TIME: Duration = Duration::from_millis(2);
/// Not counting those that wait for farther addresses, such as another rail's, which may never answer.
const MAX_THREADS: usize = 8;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

enum State {
    /// Until then none is made.
    Missing(Duration),
    Coming,
    /// With the number of the last send that used it.
    Ready(AddressHandle, u64),
}

struct Maker {
    /// Unless the port has changed since.
    route: Option<usize>,
    closeness: u32,
    result: mpsc::Receiver<sys::Result<AddressHandle>>,
    thread: JoinHandle<()>,
}

pub enum Lookup<'a> {
    Found(&'a AddressHandle),
    Later,
    Failed,
}

pub struct Handles {
    routes: Vec<(PortAddress, State)>,
    makers: Vec<Maker>,
    /// Those that are wanted no more, but may still be in use.
    retired: Vec<(AddressHandle, u64)>,
    renewed: FxHashMap<usize, Duration>,
    /// Then every send should be signalled, so that its handle is soon known to be idle.
    pub are_scarce: bool,
    domain: Arc<Domain>,
}

impl Handles {
    pub fn new(domain: &Arc<Domain>) -> Self {
        let (routes, makers, retired, renewed, are_scarce) = Default::default();
        Self { routes, makers, retired, renewed, are_scarce, domain: Arc::clone(domain) }
    }

    pub fn add(&mut self, to: PortAddress) -> usize {
        self.routes.push((to, State::Missing(Duration::ZERO)));
        self.routes.len() - 1
    }

    pub fn address(&self, route: usize) -> &PortAddress {
        &self.routes[route].0
    }

    /// For the send with the number `sends.end`. Those before `sends.start` are done.
    #[inline]
    pub fn find(
        &mut self,
        route: usize,
        sends: std::ops::Range<u64>,
        path: impl FnOnce(&PortAddress) -> Option<Path>,
    ) -> Lookup<'_> {
        if !matches!(self.routes[route].1, State::Ready(..)) {
            self.make(route, sends.start, path);
        }
        match &mut self.routes[route].1 {
            State::Ready(handle, last_use) => {
                *last_use = sends.end;
                Lookup::Found(handle)
            }
            State::Missing(until) if clock::coarse() < *until => Lookup::Failed,
            _ => Lookup::Later,
        }
    }

    #[cold]
    fn make(&mut self, route: usize, done: u64, path: impl FnOnce(&PortAddress) -> Option<Path>) {
        self.collect(done);
        let (address, state) = &mut self.routes[route];
        if !matches!(*state, State::Missing(until) if clock::coarse() >= until) {
            return;
        }
        let Some(path) = path(address) else {
            return *state = State::Missing(clock::coarse() + RETRY_INTERVAL);
        };
        if !self.has_thread_for(&path) {
            return;
        }
        let Some(maker) = self.start_maker(route, path) else {
            return self.store(route, AddressHandle::new(&self.domain, &path), done);
        };
        self.routes[route].1 = State::Coming;
        if let Ok(made) = maker.result.recv_timeout(USUAL_TIME) {
            _ = maker.thread.join();
            return self.store(route, made, done);
        }
        self.makers.push(maker);
    }

    fn has_thread_for(&self, path: &Path) -> bool {
        self.makers.iter().filter(|maker| maker.closeness >= path.closeness).count() < MAX_THREADS
    }

    /// `None` on InfiniBand, or if no thread can be had.
    fn start_maker(&self, route: usize, path: Path) -> Option<Maker> {
        let ((sender, result), domain) = (mpsc::channel(), Arc::clone(&self.domain));
        let start =
            || thread::spawn("ferry-arp", move || _ = sender.send(AddressHandle::new(&domain, &path))).ok();
        let thread = (self.address(route).link_layer == LinkLayer::Ethernet).then(start)??;
        Some(Maker { route: Some(route), closeness: path.closeness, result, thread })
    }

    /// A handle holds the Ethernet address that ARP gave when it was made. The old one serves until there is a new one.
    pub fn renew(&mut self, route: usize, path: Path) {
        let (now, is_ready) = (clock::coarse(), matches!(self.routes[route].1, State::Ready(..)));
        if is_ready
            && self.has_thread_for(&path)
            && self.renewed.get(&route).is_none_or(|&last| now >= last + RENEWAL_INTERVAL)
        {
            self.renewed.insert(route, now);
            self.makers.extend(self.start_maker(route, path));
        }
    }

    fn store(&mut self, route: usize, made: sys::Result<AddressHandle>, done: u64) {
        let is_idle = |state: &State| matches!(*state, State::Ready(_, last_use) if last_use < done);
        let state = match made {
            Ok(handle) => State::Ready(handle, 0),
            Err(_) if matches!(self.routes[route].1, State::Ready(..)) => return,
            // Some cards allow only a few thousand.
            Err(error) if error.is_out_of_memory() && self.routes.iter().any(|(_, state)| is_idle(state)) => {
                let idle = self.routes.iter_mut().filter(|(_, state)| is_idle(state));
                idle.for_each(|(_, state)| *state = State::Missing(Duration::ZERO));
                State::Missing(Duration::ZERO)
            }
            Err(error) => {
                log::debug!("no address handle for a port: {error}");
                self.are_scarce |= error.is_out_of_memory();
                State::Missing(clock::coarse() + RETRY_INTERVAL)
            }
        };
        if let State::Ready(old, last_use) = std::mem::replace(&mut self.routes[route].1, state) {
            self.retired.push((old, last_use));
        }
    }

    /// Takes what the threads have made, and destroys what no send uses any more.
    pub fn collect(&mut self, done: u64) {
        self.retired.retain(|&(_, last_use)| last_use >= done);
        while let Some(index) = self.makers.iter().position(|it| it.thread.is_finished()) {
            let Maker { route, result, thread, .. } = self.makers.swap_remove(index);
            _ = thread.join();
            if let Some((route, made)) = route.zip(result.try_recv().ok()) {
                self.store(route, made, done);
            }
        }
    }

    /// For a port whose own address has changed.
    pub fn forget_all(&mut self) {
        self.makers.iter_mut().for_each(|maker| maker.route = None);
        for (_, state) in &mut self.routes {
            if let State::Ready(handle, last_use) = std::mem::replace(state, State::Missing(Duration::ZERO)) {
                self.retired.push((handle, last_use));
            }
        }
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.makers.drain(..).for_each(|maker| _ = maker.thread.join());
    }
}
