//! How a dial ends, on loopback and with a made-up clock.

use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, TcpListener};
use std::time::Duration;

use ferry::card::{Card, Secret};
use ferry::transport::Caller;
use ferry::transport::handshake::{Hello, WRONG_SECRET};
use ferry::transport::tcp::routes::Routes;
use ferry::transport::tcp::{Dial, DialFailure, Task};

const TIMEOUT: Duration = Duration::from_secs(60);
const STEP: Duration = Duration::from_millis(100);
const OWN_HOST: u64 = 1;
/// Its loopback addresses lead here, so they prove nothing about it.
const OTHER_HOST: u64 = 2;

fn start(host: u64, addresses: usize) -> (Dial, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let card = Card {
        secret: Secret([0; 16]),
        host,
        port: listener.local_addr().unwrap().port(),
        addresses: vec![IpAddr::from([127, 0, 0, 1]).into(); addresses],
        listens_everywhere: false,
        rails: Vec::new(),
        local_socket: None,
        notices: 0,
    };
    let (caller, routes) =
        (Caller::Rank { group: "job".into(), rank: 0 }, Routes::new(OWN_HOST, vec![], vec![], "IFACE"));
    let hello = Hello::Call { caller, verbs: Err("none".into()), requires_verbs: false };
    (Dial::new(card, hello, &routes, TIMEOUT, Duration::ZERO), listener)
}

/// Fails the attempts with these errors, and then with the last. Also returns when the last attempt began.
fn fail(host: u64, addresses: usize, errors: &[fn() -> io::Error]) -> (DialFailure, Duration) {
    let (mut dial, listener) = start(host, addresses);
    listener.set_nonblocking(true).unwrap();
    let mut errors = errors.iter().chain(errors.last().into_iter().cycle());
    let mut now = Duration::ZERO;
    while now < TIMEOUT * 2 {
        match dial.attempt(now) {
            Ok((_, Task::Rest)) => now += STEP,
            Ok(_) => dial.failed(&errors.next().unwrap()(), now),
            Err(failure) => return (failure, now),
        }
        drop(listener.accept());
    }
    panic!("the dial never ended")
}

fn refused() -> io::Error {
    ErrorKind::ConnectionRefused.into()
}

fn no_route() -> io::Error {
    ErrorKind::NetworkUnreachable.into()
}

#[test]
fn only_a_refusal_from_the_peers_own_host_says_that_it_has_gone() {
    for error in [refused, || io::Error::other(WRONG_SECRET)] {
        assert!(matches!(fail(OWN_HOST, 1, &[error]), (DialFailure::Gone(_), Duration::ZERO)));
        let (failure, _) = fail(OTHER_HOST, 2, &[error]);
        assert!(matches!(failure, DialFailure::Unreachable(_)) && !failure.to_string().contains("died"));
    }
}

#[test]
fn an_answer_from_the_peers_host_ends_the_wait_for_its_other_addresses() {
    let (failure, time) = fail(OWN_HOST, 2, &[no_route, refused]);
    let text = failure.to_string();
    assert!(text.contains("network unreachable; nor to 127.0.0.1:") && text.contains("refused"), "{text}");
    assert!(matches!((failure, time), (DialFailure::Gone(_), Duration::ZERO)));
    let declined = fail(OTHER_HOST, 2, &[no_route, || io::Error::other("it has finalized")]);
    assert!(matches!(declined, (DialFailure::Declined(_), Duration::ZERO)));
}

#[test]
fn a_route_that_has_gone_is_tried_for_the_whole_time_out() {
    let (failure, time) = fail(OTHER_HOST, 2, &[refused, no_route]);
    assert!(time > TIMEOUT && time < TIMEOUT + Duration::from_secs(2), "{time:?}");
    assert!(matches!(failure, DialFailure::Unreachable(text) if text.ends_with("INTERFACES or IFACE")));
}

#[test]
fn a_silent_listener_is_kept_while_the_next_address_is_tried() {
    let (mut dial, listener) = start(OTHER_HOST, 2);
    let (first, _) = dial.attempt(Duration::ZERO).unwrap();
    let (mut first_callee, first_address) = listener.accept().unwrap();
    dial.greet(Duration::ZERO);
    assert!(!dial.is_overdue(STEP) && dial.is_overdue(TIMEOUT));
    dial.set_aside(first, TIMEOUT);

    let (second, task) = dial.attempt(TIMEOUT).unwrap();
    let _second_callee = listener.accept().unwrap();
    dial.greet(TIMEOUT);
    assert!(task == Task::Greet && !dial.is_overdue(TIMEOUT * 100), "a peer may compute for ever");

    first_callee.write_all(b"reply").unwrap();
    assert!((0..600).any(|_| dial.is_overdue(TIMEOUT) || {
        std::thread::sleep(STEP);
        false
    }));
    dial.set_aside(second, TIMEOUT);
    let (socket, task) = dial.attempt(TIMEOUT).unwrap();
    assert_eq!((socket.local_addr().unwrap().as_socket(), task), (Some(first_address), Task::AwaitReply));
}
