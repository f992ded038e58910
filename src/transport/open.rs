//! Sets the network up, and writes this process's card.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use super::Network;
use super::door::Door;
use super::network::Pace;
use super::poller::{Poller, Source};
use super::tcp::Streams;
use super::tcp::address::{self, ListenError, Plan, Wishes};
use super::tcp::health::{Health, kernel_retries};
use super::tcp::interfaces::interfaces;
use super::tcp::routes::{Routes, routing_table};
use super::verbs::{Unavailable, Verbs};
use crate::card::{Card, Secret};
use crate::config::{PREFIX, Settings, TransportChoice};
use crate::report::Notices;

/// Where on its node a rank runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub local_rank: usize,
    /// Known only if the rank is bound to one node's processors.
    pub numa_node: Option<u32>,
}

impl Place {
    pub fn here(local_rank: usize) -> Self {
        let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::this()).unwrap_or_default();
        let mut cpus = (0..nix::sched::CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let folder = |cpu: usize| format!("/sys/devices/system/cpu/cpu{cpu}");
        let entries =
            cpus.next().and_then(|cpu| std::fs::read_dir(folder(cpu)).ok()).into_iter().flatten().flatten();
        let node =
            entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()).next();
        let has_all = |node: &u32| {
            cpus.all(|cpu| std::fs::exists(format!("{}/node{node}", folder(cpu))).unwrap_or(false))
        };
        Self { local_rank, numa_node: node.filter(has_all) }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{PREFIX}TRANSPORT is verbs, but {0}")]
    Verbs(#[from] Unavailable),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

fn failed(action: &'static str) -> impl FnOnce(io::Error) -> OpenError {
    move |error| OpenError::System(action, error)
}

impl Network {
    pub fn open(
        settings: &Settings,
        wishes: &Wishes,
        place: &Place,
        mut notices: Notices,
    ) -> Result<Self, OpenError> {
        let poller = Poller::new().map_err(failed("create an epoll set"))?;
        let verbs = open_verbs(settings, place, &mut notices)?;
        if let Ok(verbs) = &verbs {
            verbs
                .alarms()
                .and_then(|alarms| poller.add(alarms, Source::Device))
                .map_err(failed("watch the device"))?;
        }
        let streams = Streams::new(settings).map_err(failed("map the TCP buffers"))?;
        let is_huge = verbs.as_ref().map_or(streams.huge_bytes() > 0, |verbs| verbs.is_on_huge_pages());
        if settings.hugepage && !is_huge {
            notices.add_early(
                "no free huge pages, so the pools use ordinary ones: raise vm.nr_hugepages".into(),
            );
        }

        let interfaces = interfaces().map_err(failed("list the network interfaces"))?;
        let plan = Plan::new(wishes, &settings.interfaces, &interfaces, address::resolve)?;
        let (listener, port) = plan.listen(&wishes.ports)?;
        let mut secret = Secret([0; 16]);
        getrandom::fill(&mut secret.0)
            .map_err(|error| OpenError::System("draw a secret", io::Error::other(error.to_string())))?;
        let door = Door::new(listener, secret, &poller).map_err(failed("watch the listener"))?;
        let mut card = Card {
            secret,
            host: address::host_id(),
            port,
            addresses: plan.addresses,
            listens_everywhere: plan.bind.is_none(),
            has_verbs: verbs.is_ok(),
            notices: notices.seal(),
        };
        card.shorten();
        Ok(Self {
            links: Vec::new(),
            door,
            poller,
            streams,
            verbs,
            signals: VecDeque::new(),
            settings: settings.clone(),
            routes: Routes::new(card.host, interfaces, routing_table(), &wishes.interface.name),
            health: Health::new(Duration::from_secs(settings.link_timeout.into()), kernel_retries()),
            card,
            notices,
            setups: Vec::new(),
            pace: Pace::default(),
        })
    }

    pub fn card(&self) -> &Card {
        &self.card
    }

    /// The transport that this rank offers, for its log line.
    pub fn describe(&self) -> String {
        let listener = std::net::SocketAddr::new(self.card.addresses[0].ip, self.card.port);
        match &self.verbs {
            Ok(verbs) => format!("transport=verbs port={} listener={listener}", verbs.port.name()),
            Err(why) => format!("transport=tcp listener={listener} ({why})"),
        }
    }
}

/// Fails only if verbs is required. The inner error is why TCP is used instead.
fn open_verbs(
    settings: &Settings,
    place: &Place,
    notices: &mut Notices,
) -> Result<Result<Box<Verbs>, String>, Unavailable> {
    if settings.transport == TransportChoice::Tcp {
        return Ok(Err(format!("{PREFIX}TRANSPORT is tcp")));
    }
    match Verbs::open(settings, place, notices) {
        Ok(verbs) => Ok(Ok(Box::new(verbs))),
        Err(why) if settings.transport == TransportChoice::Verbs => Err(why),
        Err(why) => {
            if !matches!(why, Unavailable::NoDevice) || settings.devices.names_devices() {
                notices.add_early(format!("using TCP instead of verbs: {why}"));
            }
            Ok(Err(why.to_string()))
        }
    }
}
