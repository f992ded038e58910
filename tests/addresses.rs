//! Which addresses a made-up host offers, and in which order another tries them. Only loopback is ever bound.

use std::net::IpAddr;

use ferry::card::{Card, Secret};
use ferry::transport::tcp::address::{Interface, ListenError, Plan, Wishes, candidates};

fn ips(list: &str) -> Vec<IpAddr> {
    list.split_whitespace().map(|address| address.parse().unwrap()).collect()
}

fn host() -> Vec<Interface> {
    let interfaces = [
        ("lo", "127.0.0.1", 8),
        ("docker0", "203.0.113.1", 24),
        ("eth0", "2001:db8::1", 64),
        ("eth0", "192.0.2.1", 25),
        ("ib0", "198.51.100.1", 24),
    ];
    interfaces
        .map(|(name, ip, prefix_len)| Interface { name: name.into(), address: ips(ip)[0], prefix_len })
        .into()
}

fn resolve(name: &str) -> Vec<IpAddr> {
    ips(match name {
        "node" => "127.0.1.1 2001:db8::1 192.0.2.1",
        "debian" => "127.0.1.1",
        "another" => "192.0.2.99",
        _ => "",
    })
}

fn plan(interface: Option<&str>, host_name: Option<&str>) -> Result<Plan, ListenError> {
    let wishes =
        Wishes { interface: interface.map(Into::into), host_name: host_name.map(Into::into), ports: (0, 0) };
    Plan::new(&wishes, &host(), resolve)
}

fn only(address: &str) -> Plan {
    Plan { bind: Some(ips(address)[0]), addresses: ips(address) }
}

#[test]
fn without_a_useful_name_every_real_address_is_offered_with_bridges_last() {
    let everything = Plan { bind: None, addresses: ips("192.0.2.1 198.51.100.1 2001:db8::1 203.0.113.1") };
    for name in [None, Some("debian"), Some("another"), Some("unknown")] {
        assert_eq!(plan(None, name).unwrap(), everything, "{name:?}");
    }
}

#[test]
fn a_host_with_no_network_offers_loopback() {
    for interfaces in [&host()[..1], &[]] {
        assert_eq!(Plan::new(&Wishes::default(), interfaces, resolve).unwrap(), only("127.0.0.1"));
    }
}

#[test]
fn a_host_name_picks_one_address() {
    for (name, address) in [("node", "192.0.2.1"), ("localhost", "127.0.0.1"), ("2001:db8::1", "2001:db8::1")]
    {
        assert_eq!(plan(None, Some(name)).unwrap(), only(address));
    }
    let translated = Plan { bind: None, addresses: ips("192.0.2.200") };
    assert_eq!(plan(None, Some("192.0.2.200")).unwrap(), translated);
}

#[test]
fn an_interface_outranks_the_host_name_and_must_exist() {
    assert_eq!(plan(Some("ib0"), Some("node")).unwrap(), only("198.51.100.1"));
    assert_eq!(plan(Some("eth0"), None).unwrap(), only("192.0.2.1"));
    let text = plan(Some("eth9"), Some("node")).unwrap_err().to_string();
    assert!(text.contains("NETWORK_IFACE names eth9") && text.ends_with("docker0, eth0, ib0, lo"), "{text}");
}

#[test]
fn a_port_range_must_be_one_and_have_room() {
    let plan = only("127.0.0.1");
    for ports in [(2, 1), (-1, 5), (1, 65536)] {
        assert!(matches!(plan.listen(ports), Err(ListenError::BadRange(..))), "{ports:?}");
    }
    let (_listener, taken) = plan.listen((0, 0)).unwrap();
    assert!(matches!(plan.listen((taken.into(), taken.into())), Err(ListenError::RangeFull(..))));
    assert!(plan.listen((taken.into(), 65535)).unwrap().1 > taken);
}

#[test]
fn a_caller_tries_its_neighbours_first_and_its_own_addresses_last() {
    let addresses = ips("203.0.113.1 192.0.2.200 203.0.113.7 198.51.100.2 2001:db8::2");
    let secret = Secret([0; 16]);
    let card =
        Card { secret, host: 1, port: 1, addresses, listens_everywhere: true, has_verbs: false, notices: 0 };
    let order = ips("198.51.100.2 2001:db8::2 192.0.2.200 203.0.113.7 203.0.113.1");
    assert_eq!(candidates(&card, 2, &host()), order);
    assert_eq!(candidates(&card, 1, &host()), ips("127.0.0.1"), "on the same host");
    let bound = Card { addresses: ips("192.0.2.1"), listens_everywhere: false, ..card };
    assert_eq!(candidates(&bound, 1, &host()), bound.addresses);
}
