//! The choice of an RDMA port and of the path between two, on made-up hardware.

use ferry::card::{Gid, LinkLayer, PortAddress};
use ferry::config::{DeviceFilter, Settings};
use ferry::transport::Placement;
use ferry::transport::verbs::address::{self, Path};
use ferry::transport::verbs::port::{Port, choose, further};

const V1: bool = false;
const V2: bool = true;

fn roce(device: &str, gids: &[(&str, bool)]) -> Port {
    let gid = |(index, &(address, is_roce_v2)): (u8, &(&str, bool))| Gid {
        index,
        address: address.parse().unwrap(),
        is_roce_v2,
    };
    Port {
        device: device.into(),
        number: 1,
        state: "active",
        rate_gbps: 100.0,
        mtu: 4096,
        max_message: 1 << 30,
        gids: (0..).zip(gids).map(gid).collect(),
        pkeys: vec![0xffff],
        ..Port::default()
    }
}

fn infiniband(device: &str) -> Port {
    Port { link_layer: LinkLayer::InfiniBand, lid: 7, manager_lid: 1, ..roce(device, &[("fe80::1", V1)]) }
}

/// The device that each of a node's first four ranks takes, or `-`.
fn taken(ports: &[Port], settings: &Settings, numa_node: Option<u32>) -> String {
    let device = |local_rank| {
        let verdicts = choose(ports, settings, &Placement { local_rank, numa_node }, |_, _| true);
        assert!(verdicts.iter().filter(|verdict| verdict.is_none()).count() <= 1);
        verdicts.iter().position(Option::is_none).map_or("-", |index| &ports[index].device)
    };
    (0..4).map(device).collect()
}

fn assert_passed_over(port: Port, settings: &Settings, reason: &str) {
    let good = Port {
        gids: vec![Gid { index: 3, ..infiniband("").gids[0] }],
        pkeys: vec![0x8001],
        ..infiniband("b")
    };
    let ports = [port, good];
    assert_eq!(taken(&ports, settings, None), "bbbb", "{reason}");
    let verdict = choose(&ports, settings, &Placement::default(), |_, _| true).remove(0).unwrap();
    assert!(verdict.contains(reason), "{verdict}");
}

#[test]
fn a_worse_port_is_passed_over_though_it_comes_first() {
    let (a, usual) = (|| infiniband("a"), &Settings::default());
    assert_passed_over(Port { state: "down", rate_gbps: 400.0, ..a() }, usual, "its state is down");
    assert_passed_over(Port { state: "init", ..a() }, usual, "start a subnet manager");
    assert_passed_over(Port { rate_gbps: 2.5, ..a() }, usual, "b:1 is faster");
    assert_passed_over(Port { defect: Some("it is iWARP".into()), ..a() }, usual, "iWARP");
    assert_passed_over(roce("a", &[]), usual, "it has no GID");
    let unaddressed = roce("a", &[("fe80::1", V2), ("::ffff:169.254.0.1", V2)]);
    assert_passed_over(Port { rate_gbps: 400.0, ..unaddressed }, usual, "no routable address");
    let storage = Port { rate_gbps: 400.0, ..roce("a", &[("::ffff:192.0.2.1", V2)]) };
    assert_passed_over(storage, usual, "b:1 is InfiniBand");
}

#[test]
fn settings_rule_ports_out_and_are_named_for_it() {
    let (fast, usual) = (|| Port { rate_gbps: 400.0, ..infiniband("a") }, Settings::default);
    for list in ["b", "^a", "a:2,b:1"] {
        assert_passed_over(
            fast(),
            &Settings { devices: DeviceFilter::parse(list).unwrap(), ..usual() },
            "DEVICES",
        );
    }
    assert_passed_over(fast(), &Settings { gid_index: Some(3), ..usual() }, "GID_INDEX); it has [0]");
    assert_passed_over(fast(), &Settings { pkey: Some(1), ..usual() }, "partition 0x0001");
}

#[test]
fn no_port_is_taken_when_none_is_up() {
    let ports = ["down", "armed"].map(|state| Port { state, ..infiniband("a") });
    assert_eq!(taken(&ports, &Settings::default(), None), "----");
    assert_eq!(taken(&[], &Settings::default(), None), "----");
}

#[test]
fn ranks_spread_over_the_nearest_equal_ports_of_one_fabric() {
    let usual = &Settings::default();
    let mut ports =
        [("a", 0), ("b", 1), ("c", 1)].map(|(name, node)| Port { numa_node: Some(node), ..infiniband(name) });
    let on_nodes = [None, Some(0), Some(1), Some(2)].map(|node| taken(&ports, usual, node));
    assert_eq!(on_nodes, ["abca", "aaaa", "bcbc", "abca"]);
    ports[1].manager_lid = 2;
    assert_eq!(taken(&ports, usual, None), "acac");
    ports[0].rate_gbps = 200.0;
    assert_eq!(taken(&ports, usual, Some(1)), "aaaa", "speed counts for more than nearness");
}

#[test]
fn a_rank_whose_port_does_not_reach_the_first_takes_the_first() {
    let ports =
        [("a", 0), ("b", 1), ("c", 1)].map(|(name, node)| Port { numa_node: Some(node), ..infiniband(name) });
    let verdicts = |local_rank| {
        let place = Placement { local_rank, numa_node: Some(1) };
        choose(&ports, &Settings::default(), &place, |from, to| (&*from.device, &*to.device) == ("c", "a"))
    };
    assert_eq!(verdicts(0), [None, Some("it does not reach a:1".into()), Some("a:1 comes first".into())]);
    assert_eq!(verdicts(1).iter().position(Option::is_none), Some(2));
}

#[test]
fn a_partition_is_found_as_a_full_member_if_possible() {
    let port = Port { pkeys: vec![0xffff, 0x0001, 0x8001, 0x0002, 0], ..infiniband("a") };
    let index = |pkey| port.partition(&Settings { pkey, ..Settings::default() }).map(|(index, _)| index);
    assert_eq!([None, Some(1), Some(0x8001), Some(0x8002)].map(index), [0, 2, 2, 3].map(Some));
    assert_eq!([Some(3), Some(0x8000)].map(index), [None, None]);
}

#[test]
fn the_default_partition_is_the_first_full_membership() {
    let usual = &Settings::default();
    let partition = |pkeys: &[u16]| Port { pkeys: pkeys.into(), ..infiniband("a") }.partition(usual);
    assert_eq!(partition(&[0x7fff, 0, 0x8000, 0x8002, 0x8001]), Some((3, 0x8002)));
    assert_eq!(partition(&[0, 0x7fff, 0x0001]), Some((1, 0x7fff)));
    assert_passed_over(Port { pkeys: vec![0, 0x8000], ..infiniband("a") }, usual, "in no partition");
}

#[test]
fn partitions_that_cannot_talk_are_named() {
    let member = |key| Port { pkeys: vec![key], ..infiniband("a") };
    let refusal = |ours, theirs| connect(&member(ours), &member(theirs), &Settings::default()).err();
    assert_eq!(refusal(0x8001, 0x0001), None);
    assert!(refusal(0x8001, 0x8002).unwrap().contains("partition 0x8001 and the other 0x8002"));
    assert_eq!(refusal(0x8002, 0x8001), refusal(0x8001, 0x8002));
    assert!(refusal(0x7fff, 0x7fff).unwrap().contains("limited members of partition 0x7fff"));
}

#[test]
fn only_roce_v2_takes_the_lossless_class_unasked() {
    let class = |port: &Port, traffic_class| {
        connect(port, port, &Settings { traffic_class, ..Settings::default() }).unwrap()[0].traffic_class
    };
    let [v1, v2] = [V1, V2].map(|kind| roce("a", &[("::ffff:192.0.2.1", kind)]));
    let tuned = Port { traffic_class: Some(160), ..v2.clone() };
    assert_eq!([&v2, &tuned, &v1, &infiniband("a")].map(|port| class(port, None)), [106, 160, 0, 0]);
    assert_eq!([0, 96].map(|asked| class(&tuned, Some(asked))), [0, 96]);
}

#[test]
fn the_mtu_setting_only_lowers_and_rounds_down() {
    let port = Port { mtu: 2048, ..infiniband("a") };
    let mtu = |mtu| connect(&port, &port, &Settings { mtu, ..Settings::default() }).unwrap()[0].mtu;
    assert_eq!([None, Some(4096), Some(1500), Some(256)].map(mtu), [2048, 2048, 1024, 256]);
}

/// The paths of a callee and of its caller.
fn connect(callee: &Port, caller: &Port, settings: &Settings) -> Result<[Path; 2], String> {
    let (ours, theirs) = (address::of(callee, settings), address::of(caller, settings));
    Ok([address::path(&ours, &theirs, callee, settings)?, address::path(&theirs, &ours, caller, settings)?])
}

/// The GID that each end sends from, having checked that the other end sends to it.
fn paired(ports: [&Port; 2], settings: &Settings) -> [(String, bool); 2] {
    let paths = connect(ports[0], ports[1], settings).unwrap();
    [0, 1].map(|end| {
        let gid = ports[end].gids[usize::from(paths[end].global.unwrap().0)];
        assert_eq!(paths[1 - end].global.unwrap().1, gid.address.octets());
        (gid.address.to_string(), gid.is_roce_v2)
    })
}

#[test]
fn roce_pairs_the_closest_routable_v2_gids_in_any_order() {
    let both = |addresses: [&'static str; 3]| addresses.map(|it| [(it, V1), (it, V2)]).concat();
    let mut ours = both(["fe80::1", "::ffff:198.51.100.1", "::ffff:192.0.2.1"]);
    let mut theirs = both(["fe80::3", "::ffff:203.0.113.2", "::ffff:192.0.2.200"]);
    let (mut rng, usual) = (fastrand::Rng::with_seed(1), Settings::default());
    for _ in 0..200 {
        let gids = paired([&roce("a", &ours), &roce("b", &theirs)], &usual);
        assert_eq!(gids, [("::ffff:192.0.2.1".into(), V2), ("::ffff:192.0.2.200".into(), V2)]);
        rng.shuffle(&mut ours);
        rng.shuffle(&mut theirs);
    }
}

#[test]
fn roce_falls_back_to_what_both_ends_have() {
    let usual = Settings::default();
    let full =
        roce("a", &[("fe80::1", V1), ("fe80::1", V2), ("::ffff:192.0.2.1", V1), ("::ffff:192.0.2.1", V2)]);
    let old = roce("b", &[("fe80::2", V1), ("::ffff:192.0.2.2", V1)]);
    assert_eq!(paired([&full, &old], &usual)[0], ("::ffff:192.0.2.1".into(), V1));
    let unaddressed = roce("b", &[("fe80::2", V1), ("fe80::2", V2)]);
    assert_eq!(paired([&full, &unaddressed], &usual)[0], ("fe80::1".into(), V2));
    let forced = Settings { gid_index: Some(0), ..usual };
    assert_eq!(paired([&full, &full], &forced)[0], ("fe80::1".into(), V1));
}

#[test]
fn ports_with_nothing_in_common_say_so() {
    let (usual, v2) = (&Settings::default(), roce("a", &[("::ffff:192.0.2.1", V2)]));
    for gid in [("::ffff:192.0.2.2", V1), ("2001:db8::2", V2)] {
        assert!(connect(&v2, &roce("b", &[gid]), usual).unwrap_err().contains("no GIDs of the same kind"));
    }
    assert!(connect(&v2, &infiniband("b"), usual).unwrap_err().contains("Ethernet and the other InfiniBand"));
}

#[test]
fn infiniband_goes_by_lid_at_the_smaller_mtu() {
    let (callee, caller) = (infiniband("a"), Port { lid: 9, mtu: 1024, ..infiniband("b") });
    let [there, back] = connect(&callee, &caller, &Settings::default()).unwrap();
    assert_eq!([&there, &back].map(|it| (it.lid, it.global, it.mtu)), [(9, None, 1024), (7, None, 1024)]);
}

#[test]
fn infiniband_takes_a_global_header_at_both_ends_if_either_needs_one() {
    let other = Port { needs_global_header: true, ..infiniband("b") };
    assert_eq!(paired([&infiniband("a"), &other], &Settings::default())[0].0, "fe80::1");
}

#[test]
fn another_infiniband_subnet_is_refused() {
    let elsewhere = Port { gids: roce("", &[("fec0:0:0:1::2", V1)]).gids, ..infiniband("b") };
    let refusal = connect(&infiniband("a"), &elsewhere, &Settings::default()).unwrap_err();
    assert!(refusal.contains("subnets, 0xfe80000000000000 and 0xfec0000000000001"), "{refusal}");
}

#[test]
fn a_malformed_address_makes_no_path() {
    let (port, usual) = (&infiniband("a"), &Settings::default());
    let ours = address::of(port, usual);
    let flaws: [fn(&mut PortAddress); 5] = [
        |it| it.mtu = 0,
        |it| it.mtu = 8192,
        |it| it.mtu = 1500,
        |it| it.gids.clear(),
        |it| it.link_layer = LinkLayer::Ethernet,
    ];
    for flaw in flaws {
        let mut theirs = ours.clone();
        flaw(&mut theirs);
        assert!(address::path(&ours, &theirs, port, usual).is_err(), "{theirs:?}");
    }
    assert!(address::path(&ours, &ours, port, usual).is_ok());
}

#[test]
fn further_ports_are_the_nearest_then_the_fastest_of_the_same_kind() {
    let ports = [
        Port { rate_gbps: 200.0, ..infiniband("a") },
        Port { rate_gbps: 25.0, numa_node: Some(1), ..infiniband("b") },
        Port { rate_gbps: 100.0, ..infiniband("c") },
        Port { state: "down", ..infiniband("d") },
        roce("e", &[("::ffff:192.0.2.1", V2)]),
    ];
    let taken = |rails, numa_node| {
        further(
            &ports,
            2,
            &Settings { rails, ..Settings::default() },
            &Placement { local_rank: 0, numa_node },
        )
    };
    assert_eq!(
        [taken(1, None), taken(2, None), taken(2, Some(1)), taken(4, None)],
        [vec![], vec![0], vec![1], vec![0, 1]]
    );
}

#[test]
fn both_ends_pick_the_same_gids_among_equals() {
    let one = roce("a", &[("::ffff:192.0.2.1", V2), ("::ffff:198.51.100.1", V2)]);
    let other = roce("b", &[("::ffff:198.51.100.2", V2), ("::ffff:192.0.2.2", V2)]);
    assert_eq!(paired([&one, &other], &Settings::default())[0].0, "::ffff:192.0.2.1");
}
