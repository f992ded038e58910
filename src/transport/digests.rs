//! Brings each rank's last words to the first, past the engine: they change no counter, and nobody waits long for them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::clock;
use super::handshake::{Hello, encode, preamble};
use super::network::Network;
use super::tcp::socket::send_all;
use crate::card::Card;
use crate::process::descriptor::Private;

/// The kernel repeats a lost packet after a second.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1250);
const MAX_ADDRESSES: usize = 3;

impl Network {
    pub fn expect_digests(&mut self, count: usize) {
        self.connector.listener().expect_digests(count);
    }

    /// Ends every connection first. It waits until all have come, or none has for `patience`.
    pub fn collect_digests(&mut self, patience: Duration) -> Vec<Vec<u8>> {
        self.end_connections();
        let (listener, mut last_news) = (self.connector.listener(), (usize::MAX, Instant::now()));
        loop {
            match listener.linger(clock::coarse()) {
                0 => break,
                missing if missing < last_news.0 => last_news = (missing, Instant::now()),
                _ if last_news.1.elapsed() > patience => break,
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        listener.take_digests()
    }

    /// Ends every connection first. False if no address answers.
    pub fn send_digest(&mut self, to: &Card, digest: Vec<u8>) -> bool {
        self.halt();
        let words = [preamble(&to.secret), encode(&Hello::Digest(digest))].concat();
        let send = |address: SocketAddr| {
            let socket = Private::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
            socket.connect_timeout(&address.into(), CONNECT_TIMEOUT)?;
            send_all(&socket, &words)
        };
        let candidates = self.connector.routes().candidates(to, clock::coarse());
        candidates.iter().take(MAX_ADDRESSES).any(|it| send(SocketAddr::new(it.ip, to.port)).is_ok())
    }
}
