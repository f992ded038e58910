//! The words that sends and writes carry.

use ferry::transport::link::immediate::{Immediate, MAX_STRIPES, Notice};

#[test]
fn marks_and_notices_keep_their_kind() {
    let marks = [(0, 1), (u16::MAX, MAX_STRIPES as u16)]
        .map(|(transfer, stripes)| Immediate::Mark { transfer, stripes });
    let notices = [Notice::Pause, Notice::Paused, Notice::Resume].map(Immediate::Notice);
    for immediate in marks.into_iter().chain(notices) {
        assert_eq!(Immediate::decode(immediate.encode(), 7), Some(immediate));
    }
    assert_eq!(Immediate::decode(Immediate::Notice(Notice::Resume).encode() + 1, 7), None);
}

#[test]
fn credit_survives_every_wrap_whether_new_or_stale() {
    for credited in [0, 1 << 30, 2 << 30, 3 << 30].into_iter().flat_map(|at: u32| [at.wrapping_sub(1), at]) {
        for gain in [-100_000, -1, 0, 1, 256] {
            let credit = Immediate::Credit(credited.wrapping_add_signed(gain));
            assert_eq!(Immediate::decode(credit.encode(), credited), Some(credit));
        }
    }
}
