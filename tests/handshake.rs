//! The business card and the handshake, as text and bytes.

#[path = "../fuzz/src/handshake.rs"]
mod any_input;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use ferry::card::{Card, CardError, Gid, LinkLayer, ListenAddress, MAX_LEN, PortAddress, Secret, VERSION};
use ferry::transport::Caller;
use ferry::transport::handshake::{Hello, PREAMBLE_LEN, Reply, check_preamble, decode, encode, preamble};
use ferry::transport::link::Greeting;
use ferry::transport::link::packet::Name;

fn any_card(rng: &mut Rng) -> Card {
    let count = rng.usize(1..=4);
    let address = |rng: &mut Rng| -> IpAddr {
        if rng.bool() { Ipv4Addr::from(rng.u32(..)).into() } else { Ipv6Addr::from(rng.u128(..)).into() }
    };
    let mut card = Card {
        secret: Secret(rng.u128(..).to_le_bytes()),
        host: rng.u64(..),
        port: rng.u16(1..),
        addresses: (0..count).map(|_| address(rng).into()).collect(),
        listens_everywhere: rng.bool(),
        rails: (0..rng.usize(..=4)).map(|_| any_address(rng)).collect(),
        local_socket: rng.bool().then(|| rng.u32(..1 << 20)),
        notices: rng.u32(..),
    };
    card.shorten();
    card
}

fn cards() -> impl Iterator<Item = Card> {
    (0..300).map(|seed| any_card(&mut Rng::with_seed(seed)))
}

fn any_address(rng: &mut Rng) -> PortAddress {
    let gid = |index| Gid { index, address: rng.u128(..).into(), is_roce_v2: rng.bool() };
    PortAddress {
        gids: (0..3).map(gid).collect(),
        queue_pair: rng.u32(..),
        link_layer: if rng.bool() { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
        lid: rng.u16(..),
        pkey: rng.u16(..),
        needs_global_header: rng.bool(),
        mtu: 128 << rng.u32(..7),
    }
}

fn any_greeting(rng: &mut Rng) -> Box<Greeting> {
    let name = Name { token: rng.u64(..), index: rng.u32(..) };
    Greeting {
        name,
        card: any_card(rng),
        credits: rng.u16(..300),
        allows_socket: rng.bool(),
        has_room: rng.bool(),
    }
    .into()
}

fn any_hello(rng: &mut Rng) -> Hello {
    let caller = Caller::Rank { group: "kvs_1_0".into(), rank: rng.u32(..) };
    Hello::Call { caller, verbs: Ok(any_greeting(rng)), requires_verbs: rng.bool() }
}

#[test]
fn a_card_survives_as_text_that_mpich_need_not_escape() {
    for card in cards() {
        let text = card.to_string();
        assert!(text.len() <= MAX_LEN && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)));
        assert_eq!(text.parse(), Ok(card));
    }
}

#[test]
fn a_card_that_is_cut_or_padded_says_so() {
    for text in cards().map(|card| card.to_string()).filter(|text| text.len() < MAX_LEN) {
        let body = text.splitn(3, '-').last().unwrap();
        let (start, expected) = (text.len() - body.len(), body.len());
        assert!((0..start).all(|end| text[..end].parse::<Card>().is_err()));
        for found in 0..expected {
            assert_eq!(text[..start + found].parse::<Card>(), Err(CardError::Cut { found, expected }));
        }
        assert_eq!(
            format!("{text}A").parse::<Card>(),
            Err(CardError::TooLong { found: expected + 1, expected })
        );
        let long = format!("{text:A<1000}");
        assert_eq!(long.parse::<Card>(), Err(CardError::TooLong { found: 1000, expected: MAX_LEN }));
    }
}

#[test]
fn a_card_of_another_netmod_or_version_says_so() {
    for text in ["", "description#node-1$port#4711$ifname#192.0.2.1$", "port#4711$", "é-4-AAAA"] {
        assert_eq!(text.parse::<Card>(), Err(CardError::Foreign), "{text}");
    }
    let newer = format!("{}-laid out in some new way", VERSION + 1);
    assert_eq!(newer.parse::<Card>(), Err(CardError::Version(VERSION + 1)));
}

#[test]
fn a_card_that_leads_nowhere_is_damaged() {
    let card = cards().next().unwrap();
    let useless = [Card { port: 0, ..card.clone() }, Card { addresses: Vec::new(), ..card }];
    for text in useless.map(|card| card.to_string()).into_iter().chain([format!("{VERSION}-4-!!!!")]) {
        assert_eq!(text.parse::<Card>(), Err(CardError::Damaged), "{text}");
    }
}

#[test]
fn a_card_with_many_addresses_keeps_the_best_that_fit() {
    let all: Vec<ListenAddress> =
        (1..=100).map(|host| IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, host]).into()).collect();
    for mut card in cards().take(10) {
        card.addresses.clone_from(&all);
        card.shorten();
        assert!(
            card.addresses.len() >= if card.rails.is_empty() { 4 } else { 2 }
                && all.starts_with(&card.addresses)
        );
        assert_eq!(card.to_string().parse().as_ref(), Ok(&card));
        card.addresses.push(all[0]);
        assert!(card.to_string().len() > MAX_LEN, "it dropped more than it had to");
    }
}

#[test]
fn debugging_output_leaves_the_secret_out() {
    let card = Card { secret: Secret([171; 16]), ..cards().next().unwrap() };
    assert!(!format!("{card:?}").contains("171, 171"));
}

#[test]
fn every_bit_of_the_preamble_counts() {
    let secret = Secret(*b"sixteen bytes...");
    let right: [u8; PREAMBLE_LEN] = preamble(&secret).try_into().unwrap();
    assert_eq!(check_preamble(&right, &secret), Ok(()));
    for (byte, bit) in (0..PREAMBLE_LEN).flat_map(|byte| (0..8).map(move |bit| (byte, bit))) {
        let mut wrong = right;
        wrong[byte] ^= 1 << bit;
        let answer = check_preamble(&wrong, &secret).unwrap_err();
        match byte {
            0..6 => assert_eq!(answer, None, "another protocol gets no answer"),
            6..8 => assert!(answer.unwrap().contains("use one build everywhere")),
            _ => assert_eq!(answer.unwrap(), "another process listens there"),
        }
    }
}

#[test]
fn a_message_decodes_only_when_it_is_exactly_whole() {
    fn check<T: serde::Serialize + serde::de::DeserializeOwned + PartialEq + std::fmt::Debug>(message: T) {
        let bytes = encode(&message);
        let (&len, body) = bytes.split_first_chunk().unwrap();
        assert_eq!(usize::from(u16::from_le_bytes(len)), body.len());
        assert_eq!(decode::<T>(body).unwrap(), message);
        assert!((0..body.len()).all(|end| decode::<T>(&body[..end]).is_err()));
        assert!(decode::<T>(&[body, &[0]].concat()).is_err());
    }
    let rng = &mut Rng::with_seed(1);
    check(any_hello(rng));
    check(Hello::Call {
        caller: Caller::Port { tag: 7 },
        verbs: Err("no port".into()),
        requires_verbs: true,
    });
    check(Reply::Welcome(Ok(any_greeting(rng))));
    check(Reply::Welcome(Err("no port".into())));
    check(Hello::Rejoin(any_greeting(rng).name));
    check(Reply::Rejoined);
}

#[test]
fn a_refusal_reads_the_same_in_every_version() {
    assert_eq!(encode(&Reply::Refused("no".into())), b"\x04\0\0\x02no");
}

#[test]
fn damage_is_refused_or_harmless() {
    for seed in 0..10_000 {
        let rng = &mut Rng::with_seed(seed);
        let mut input = match seed % 4 {
            0 => any_card(rng).to_string().into_bytes(),
            1 => encode(&any_card(rng)).split_off(2),
            2 => encode(&any_hello(rng)).split_off(2),
            _ => encode(&Reply::Welcome(Ok(any_greeting(rng)))).split_off(2),
        };
        for _ in 0..rng.usize(..4) {
            let at = rng.usize(..input.len());
            input[at] = rng.u8(..);
        }
        assert!(std::panic::catch_unwind(|| any_input::check(&input)).is_ok(), "seed {seed}");
    }
}
