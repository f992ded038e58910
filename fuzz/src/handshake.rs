//! Any bytes, as a business card and as each part of the handshake.

use std::sync::LazyLock;

use ferry::card::{Card, Gid, MAX_LEN, PortAddress, Secret, VERSION};
use ferry::config::Settings;
use ferry::transport::handshake::{Hello, Reply, check_preamble, decode, encode, preamble};
use ferry::transport::tcp::routes::Routes;
use ferry::transport::verbs::address;
use ferry::transport::verbs::port::Port;

static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::default);

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    check_card(&text);
    // A right prefix lets the input reach the body's decoder.
    check_card(&format!("{VERSION}-{}-{text}", text.len()));
    if let Ok(card) = decode::<Card>(input) {
        check_card(&card.to_string());
    }

    if let Some(bytes) = input.first_chunk() {
        let secret = Secret([7; 16]);
        assert_eq!(check_preamble(bytes, &secret).is_ok(), *bytes == *preamble(&secret));
    }
    if let Ok(hello) = decode::<Hello>(input) {
        assert_eq!(decode::<Hello>(&encode(&hello)[2..]).unwrap(), hello);
        if let Hello::Call { verbs: Ok(greeting), .. } = hello {
            greeting.card.rails.iter().for_each(check_address);
        }
    }
    if let Ok(reply) = decode::<Reply>(input) {
        assert_eq!(decode::<Reply>(&encode(&reply)[2..]).unwrap(), reply);
        if let Reply::Welcome(Ok(greeting)) = reply {
            greeting.card.rails.iter().for_each(check_address);
        }
    }
}

fn check_card(text: &str) {
    let Ok(card) = text.parse::<Card>() else { return };
    assert!(text.len() <= MAX_LEN && card.port != 0);
    assert!(!Routes::new(0, vec![], vec![], "").candidates(&card, Default::default()).is_empty());
    assert_eq!(card.to_string().parse(), Ok(card));
}

/// Whatever a peer claims, a path is either refused or fit to hand to the device.
fn check_address(theirs: &PortAddress) {
    let gid = |index, address: &str| Gid { index, address: address.parse().unwrap(), is_roce_v2: index > 0 };
    let ours = PortAddress {
        gids: vec![gid(0, "fe80::1"), gid(1, "::ffff:192.0.2.1"), gid(2, "2001:db8::1")],
        mtu: 4096,
        ..theirs.clone()
    };
    if let Ok(path) = address::path(&ours, theirs, &Port::default(), &SETTINGS) {
        assert!([256, 512, 1024, 2048, 4096].contains(&path.mtu) && path.mtu <= theirs.mtu);
    }
}
