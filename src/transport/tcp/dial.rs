//! Works through a card's addresses until one of them answers.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::card::Card;
use crate::process::descriptor::Private;
use crate::transport::{Caller, clock};

/// A listener that is crowded with strangers may hang up on a real peer, though hardly this often.
const MAX_HANG_UPS: u32 = 8;

pub struct Dial {
    pub card: Card,
    pub caller: Caller,
    /// The one being tried comes first.
    addresses: Vec<IpAddr>,
    first_error: Option<String>,
    hang_ups: u32,
    attempts: u32,
    attempt_began: Duration,
    /// What is left of the time-out. Only time spent on unanswered attempts counts.
    patience: Duration,
}

impl Dial {
    pub fn new(card: Card, caller: Caller, addresses: Vec<IpAddr>, patience: Duration) -> Self {
        let attempt_began = Duration::ZERO;
        Self { card, caller, addresses, first_error: None, hang_ups: 0, attempts: 0, attempt_began, patience }
    }

    /// Starts the next attempt, or says why there is none left.
    pub fn attempt(&mut self) -> Result<Private<Socket>, String> {
        while let Some(&ip) = self.addresses.first() {
            self.attempts += 1;
            self.attempt_began = clock::coarse();
            match connect(SocketAddr::new(ip, self.card.port)) {
                Ok(socket) => return Ok(socket),
                Err(error) => self.failed(&error),
            }
        }
        Err(self.first_error.take().unwrap_or_default())
    }

    /// With several addresses, each gets a second at first, and twice as long on each later lap.
    fn allowance(&self) -> Duration {
        let laps = (self.attempts - 1) / self.addresses.len() as u32;
        if self.addresses.len() == 1 {
            self.patience
        } else {
            self.patience.min(Duration::from_secs(1 << laps.min(16)))
        }
    }

    pub fn is_overdue(&self, now: Duration) -> bool {
        now > self.attempt_began + self.allowance()
    }

    pub fn failed(&mut self, error: &io::Error) {
        use io::ErrorKind::{
            BrokenPipe, ConnectionRefused, ConnectionReset, QuotaExceeded, TimedOut, UnexpectedEof,
        };
        let address = SocketAddr::new(self.addresses[0], self.card.port);
        log::debug!("calling {address}: {error}");
        let remedy = match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe if self.hang_ups < MAX_HANG_UPS => {
                return self.hang_ups += 1;
            }
            TimedOut if self.allowance() < self.patience => {
                self.patience -= self.allowance();
                return self.addresses.rotate_left(1);
            }
            ConnectionRefused => "; it has died or finalized",
            QuotaExceeded | io::ErrorKind::Other => "",
            TimedOut => "; check the firewall, MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE and net.core.somaxconn",
            _ => "; check the firewall, or set MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE",
        };
        self.first_error.get_or_insert(format!("cannot connect to {address}: {error}{remedy}"));
        self.addresses.remove(0);
    }
}

fn connect(address: SocketAddr) -> io::Result<Private<Socket>> {
    let socket =
        Private::open(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}
