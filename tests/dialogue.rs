//! The two sides of a handshake, talking to each other over made-up hardware.

use std::collections::VecDeque;
use std::time::Duration;

use ferry::config::Settings;
use ferry::transport::handshake::{Action, Dialogue};
use ferry::transport::verbs::port::Port;
use ferry::transport::verbs::{Address, Setback, SetbackKind};

const CALLER: usize = 0;
const CALLEE: usize = 1;

#[derive(Clone, Copy, PartialEq)]
enum Task {
    Offer,
    Accept,
    Probe,
    ProbeBack,
}

#[derive(Default)]
struct Outcome {
    ends: [Option<Action>; 2],
    paused: Duration,
    mtu: u32,
}

/// `fate` decides each task, given the MTU and for how long the caller has paused.
fn shake(requires_verbs: bool, fate: impl Fn(Task, u32, Duration) -> Option<SetbackKind>) -> Outcome {
    let address = Address::of(&Port::default(), &Settings::default());
    let attempt = |task, so_far: &Outcome| -> Result<Address, Setback> {
        fate(task, so_far.mtu, so_far.paused).map_or(Ok(address.clone()), |kind| Err(kind.because("staged")))
    };
    let caller = Dialogue::call(requires_verbs);
    let mut outcome = Outcome { mtu: caller.mtu(), ..Outcome::default() };
    let welcome = attempt(Task::Offer, &outcome).and_then(|_| attempt(Task::Accept, &outcome));
    let (callee, first) = Dialogue::answer(welcome.map(|it| (it, 0)), requires_verbs);
    let mut sides = [caller, callee];
    let mut actions = VecDeque::from_iter(first.into_iter().map(|action| (CALLEE, action)));
    for _ in 0..1000 {
        let Some((side, action)) = actions.pop_front() else { return outcome };
        let (side, next) = match action {
            Action::Send(bytes) => {
                let heard = bytes.iter().flat_map(|&byte| {
                    sides[1 - side].receive(&[byte]).unwrap_or_else(|why| vec![Action::Fail(why.to_string())])
                });
                (1 - side, heard.collect())
            }
            Action::Offer(pause) => {
                (outcome.paused, outcome.mtu) = (outcome.paused + pause, sides[side].mtu());
                (side, sides[side].offered(attempt(Task::Offer, &outcome)))
            }
            Action::Accept(_) => {
                (side, sides[side].accepted(attempt(Task::Accept, &outcome).map(|it| (it, 0))))
            }
            Action::Connect { .. } => (side, sides[side].probed(attempt(Task::Probe, &outcome).map(drop))),
            Action::Probe => (side, sides[side].probed(attempt(Task::ProbeBack, &outcome).map(drop))),
            end @ (Action::Open(_) | Action::Fail(_)) => {
                assert_eq!(outcome.ends[side].replace(end), None);
                continue;
            }
        };
        actions.extend(next.into_iter().map(|action| (side, action)));
    }
    panic!("the handshake does not end");
}

const TASKS: [Task; 4] = [Task::Offer, Task::Accept, Task::Probe, Task::ProbeBack];
const OVER_VERBS: [Option<Action>; 2] = [Some(Action::Open(Ok(()))), Some(Action::Open(Ok(())))];

#[test]
fn a_setback_of_some_seconds_is_waited_out_wherever_it_comes() {
    for (task, kind) in
        TASKS.into_iter().flat_map(|it| [(it, SetbackKind::Outage), (it, SetbackKind::Unresolved)])
    {
        let outcome = shake(true, |it, _, paused| (it == task && paused.as_secs() < 8).then_some(kind));
        assert_eq!(outcome.ends, OVER_VERBS);
    }
}

#[test]
fn either_end_can_narrow_the_path_without_a_pause() {
    for task in [Task::Accept, Task::Probe, Task::ProbeBack] {
        let outcome =
            shake(true, |it, mtu, _| (it == task && mtu > 512).then_some(SetbackKind::Narrow(mtu / 2)));
        assert_eq!((outcome.ends, outcome.mtu, outcome.paused), (OVER_VERBS, 512, Duration::ZERO));
    }
}

#[test]
fn a_setback_that_never_passes_puts_both_ends_on_tcp_or_opens_neither() {
    use SetbackKind::*;
    for task in TASKS {
        for kind in [Lasting, Outage, Unresolved, Unreachable, Narrow(1024), Narrow(0), Narrow(u32::MAX)] {
            let fate = |it, _, _| (it == task).then_some(kind);
            let over_tcp = Some(Action::Open(Err(kind.because("staged"))));
            assert_eq!(shake(false, fate).ends, [over_tcp.clone(), over_tcp]);
            let ends = shake(true, fate).ends;
            assert!(
                matches!(&ends[CALLER], Some(Action::Fail(why)) if why.ends_with("is verbs, but staged"))
            );
            assert!(!matches!(ends[CALLEE], Some(Action::Open(_))));
        }
    }
}
