//! Which addresses a made-up host offers, and in which order another tries them. Only loopback is ever bound.

use std::net::IpAddr;
use std::time::Duration;

use ferry::card::{Card, ListenAddress, Secret, Standing};
use ferry::config::{InterfaceFilter, Subnet};
use ferry::transport::tcp::address::{HostList, ListenError, Plan, Wish, Wishes};
use ferry::transport::tcp::interfaces::Interface;
use ferry::transport::tcp::routes::{Route, Routes, Trust};

const START: Duration = Duration::ZERO;
const EVERYTHING: &str = "198.51.100.1 192.0.2.1 2001:db8::1 203.0.113.1";

fn ips(list: &str) -> Vec<IpAddr> {
    list.split_whitespace().map(|address| address.parse().unwrap()).collect()
}

fn interface(name: &str, ip: &str, prefix_len: u32, speed_mbps: u32) -> Interface {
    let is_virtual = name.starts_with("docker") || name.starts_with("bridge");
    Interface { name: name.into(), address: ips(ip)[0], prefix_len, speed_mbps, is_virtual }
}

fn host() -> Vec<Interface> {
    vec![
        interface("lo", "127.0.0.1", 8, 0),
        interface("docker0", "203.0.113.1", 24, 10_000),
        interface("eth0", "2001:db8::1", 64, 1000),
        interface("eth0", "192.0.2.1", 25, 1000),
        interface("ib0", "198.51.100.1", 24, 100_000),
    ]
}

fn resolve(name: &str) -> Vec<IpAddr> {
    ips(match name {
        "node" => "127.0.1.1 203.0.113.1 2001:db8::1 192.0.2.1",
        "debian" => "127.0.1.1",
        "outside" => "192.0.2.200",
        _ => "",
    })
}

fn named(host_name: &str, host_list: HostList) -> Wishes {
    Wishes { host_name: Some(host_name.into()), host_list, ..Wishes::default() }
}

fn plan(wishes: &Wishes, list: &str) -> Result<Plan, ListenError> {
    Plan::new(wishes, &InterfaceFilter::parse(list).unwrap(), &host(), resolve)
}

fn offered(wishes: &Wishes, list: &str) -> Vec<IpAddr> {
    plan(wishes, list).unwrap().addresses.iter().map(|it| it.ip).collect()
}

fn only(address: &str) -> Plan {
    Plan::only(ips(address)[0])
}

fn card(addresses: Vec<ListenAddress>) -> Card {
    let secret = Secret([0; 16]);
    Card {
        secret,
        host: 1,
        port: 1,
        addresses,
        listens_everywhere: true,
        rails: Vec::new(),
        local_socket: None,
        notices: 0,
    }
}

fn plain_card(list: &str) -> Card {
    card(ips(list).into_iter().map(ListenAddress::from).collect())
}

fn order(routes: &Routes, card: &Card, now: Duration) -> Vec<IpAddr> {
    routes.candidates(card, now).iter().map(|it| it.ip).collect()
}

#[test]
fn a_name_from_the_host_list_leaves_the_fastest_first_and_bridges_last() {
    for name in ["node", "debian", "unknown", "localhost", "127.0.0.1", "::1"] {
        assert_eq!(offered(&named(name, HostList::ManyHosts), ""), ips(EVERYTHING), "{name}");
    }
    assert_eq!(offered(&Wishes::default(), ""), ips(EVERYTHING));
}

#[test]
fn a_host_with_no_network_offers_loopback() {
    for interfaces in [&host()[..1], &[]] {
        let plan = Plan::new(&Wishes::default(), &InterfaceFilter::default(), interfaces, resolve);
        assert_eq!(plan.unwrap(), only("127.0.0.1"));
    }
}

#[test]
fn an_explicit_choice_is_the_only_address() {
    for (name, host_list, address) in [
        ("node", HostList::Absent, "192.0.2.1"),
        ("localhost", HostList::OneHost, "127.0.0.1"),
        ("127.0.0.9", HostList::OneHost, "127.0.0.9"),
        ("2001:db8::1", HostList::ManyHosts, "2001:db8::1"),
    ] {
        assert_eq!(plan(&named(name, host_list), "").unwrap(), only(address));
    }
}

#[test]
fn an_outside_address_is_offered_but_not_bound() {
    let outside = ListenAddress { ip: ips("192.0.2.200")[0], standing: Standing::Outside };
    let literal = plan(&named("192.0.2.200", HostList::ManyHosts), "").unwrap();
    assert_eq!(literal, Plan { bind: None, addresses: vec![outside] });
    let by_name = plan(&named("outside", HostList::ManyHosts), "").unwrap();
    assert_eq!((by_name.bind, by_name.addresses[0], by_name.addresses.len()), (None, outside, 5));
}

#[test]
fn an_interface_outranks_the_host_name_and_must_exist() {
    let wishes = |name: &str| Wishes {
        interface: Wish { name: "IFACE".into(), value: Some(name.into()) },
        ..named("node", HostList::ManyHosts)
    };
    assert_eq!(plan(&wishes("ib0"), "").unwrap(), only("198.51.100.1"));
    assert_eq!(plan(&wishes("eth0"), "^docker0").unwrap(), only("192.0.2.1"));
    assert_eq!(plan(&wishes("eth0"), "ib0").unwrap(), only("198.51.100.1"));
    let text = plan(&wishes("eth9"), "").unwrap_err().to_string();
    assert!(text.starts_with("IFACE names eth9") && text.ends_with("docker0, eth0, ib0, lo"), "{text}");
}

#[test]
fn the_interface_list_picks_and_orders() {
    let wishes = named("node", HostList::ManyHosts);
    for (list, expected) in [
        ("all", EVERYTHING),
        ("eth0,ib*", "192.0.2.1 2001:db8::1 198.51.100.1"),
        ("^ib0,docker*", "192.0.2.1 2001:db8::1"),
        ("eth0,^192.0.2.0/24", "2001:db8::1"),
        ("lo", "127.0.0.1"),
    ] {
        assert_eq!(offered(&wishes, list), ips(expected), "{list}");
    }
    assert_eq!(plan(&named("127.0.0.1", HostList::OneHost), "^docker0").unwrap(), only("127.0.0.1"));
    let text = plan(&wishes, "eth9").unwrap_err().to_string();
    assert!(text.contains("INTERFACES=eth9") && text.contains("ib0 198.51.100.1/24"), "{text}");
}

#[test]
fn a_crowd_leaves_room_for_the_real_link_and_the_named_one() {
    for (crowd, name) in [("bridge{}", "unknown"), ("ib0", "unknown"), ("ib{}", "node")] {
        let member = |n| interface(&crowd.replace("{}", &format!("{n}")), &format!("10.{n}.0.1"), 24, 10_000);
        let interfaces: Vec<_> = (0..40).map(member).chain([interface("eth0", "192.0.2.1", 24, 0)]).collect();
        let plan = Plan::new(&named(name, HostList::ManyHosts), &Default::default(), &interfaces, resolve);
        let mut card = card(plan.unwrap().addresses);
        card.shorten();
        assert!(card.addresses.iter().any(|it| it.ip == ips("192.0.2.1")[0]), "{crowd}: {card:?}");
    }
}

#[test]
fn a_port_range_must_be_one_and_have_room() {
    let listen = |value| only("127.0.0.1").listen(&Wish { name: "PORTS".into(), value });
    for ports in [(2, 1), (-1, 5), (1, 65536)] {
        assert!(matches!(listen(ports), Err(ListenError::BadRange(..))), "{ports:?}");
    }
    let (_listener, taken) = listen((0, 0)).unwrap();
    assert!(matches!(listen((taken.into(), taken.into())), Err(ListenError::RangeFull(..))));
    assert!(listen((taken.into(), 65535)).unwrap().1 > taken);
}

#[test]
fn a_caller_tries_its_neighbours_first_and_its_own_addresses_last() {
    let card = plain_card("203.0.113.1 192.0.2.200 203.0.113.7 198.51.100.2 2001:db8::2");
    let [same, other] = [1, 2].map(|id| Routes::new(id, host(), vec![], ""));
    assert_eq!(
        order(&other, &card, START),
        ips("198.51.100.2 2001:db8::2 192.0.2.200 203.0.113.7 203.0.113.1")
    );
    let is_trusted = other.candidates(&card, START).into_iter().map(|it| it.trust > Trust::Doubtful);
    assert_eq!(Vec::from_iter(is_trusted), [true, true, false, false, false]);
    assert_eq!(order(&same, &card, START), ips("127.0.0.1"));
    let bound = Card { listens_everywhere: false, ..plain_card("192.0.2.1") };
    assert_eq!(order(&same, &bound, START), ips("192.0.2.1"));
}

#[test]
fn a_network_that_failed_for_one_peer_is_tried_last_for_a_while_unless_it_has_worked() {
    let mut routes = Routes::new(2, host(), vec![], "");
    let (first, next) = (ips("198.51.100.2 192.0.2.2"), plain_card("198.51.100.3 192.0.2.3"));
    routes.learn(first[1], [first[0]].into_iter(), START);
    assert_eq!(order(&routes, &next, START), ips("192.0.2.3 198.51.100.3"));
    assert_eq!(order(&routes, &next, Duration::from_secs(61)), ips("198.51.100.3 192.0.2.3"));
    routes.learn(first[0], [].into_iter(), START);
    routes.learn(first[1], [first[0]].into_iter(), START);
    assert_eq!(order(&routes, &next, START), ips("198.51.100.3 192.0.2.3"));
}

#[test]
fn a_route_counts_if_it_was_there_at_the_start_or_has_worked() {
    let route = |ip, len, rejects| Route { to: Subnet::new(ips(ip)[0], len), rejects };
    let table = vec![route("10.0.0.0", 8, false), route("10.9.0.0", 16, true), route("::", 0, true)];
    let mut routes = Routes::new(2, host(), table, "");
    routes.learn(ips("172.16.0.1")[0], [].into_iter(), START);
    let had_route = |ip| routes.candidates(&plain_card(ip), START)[0].had_route;
    assert_eq!(["192.0.2.2", "10.1.0.1", "172.16.0.2"].map(had_route), [true; 3]);
    assert_eq!(["192.0.2.200", "10.9.0.1", "fd00::1"].map(had_route), [false; 3]);
}
