//! Verdicts on made-up fabrics, larger than any that the tests in `tests/mpi` can start.

use std::rc::Rc;

use clap::Parser;
use ferry::card::Card;

use crate::options::Options;
use crate::show::Form;
use crate::survey::{End, Fault, Figures, Node, Pair, Path, Route, Sheet, Survey, Transport};
use crate::verdict::{Level, Trouble, Verdict};

const RAILS: [&str; 2] = ["mlx5_0:1", "mlx5_1:1"];

fn route(transport: Transport, ports: &[&str]) -> Rc<Route> {
    Rc::new(Route { transport, ports: ports.iter().map(|&it| it.into()).collect() })
}

/// Its bandwidths scatter by a fifth, and its latencies twofold.
fn fabric(nodes: usize) -> Survey {
    let (both_rails, mut random) = (route(Transport::Verbs, &RAILS), fastrand::Rng::with_seed(1));
    let node = |rank| Node {
        host: format!("n{rank}"),
        host_id: rank as u64,
        machine_id: rank as u64,
        card: Ok(Card::default()),
        rdma_ports: Ok(both_rails.ports.clone()),
    };
    let mut end = || {
        let (latency, bandwidth) = (1e-6 + random.f32() * 1e-6, 20e9 + random.f32() * 4e9);
        End { route: both_rails.clone(), figures: Figures { latency, bandwidth, size: 1 << 20 } }
    };
    let pairs = (0..nodes).flat_map(|low| (low + 1..nodes).map(move |high| [low, high]));
    let paths = pairs.map(|pair| (pair, Path::Works([end(), end()]))).collect();
    Survey { nodes: (0..nodes).map(node).collect(), paths }
}

fn kill(survey: &mut Survey, is_hit: impl Fn(Pair) -> bool) {
    let hit = survey.paths.iter_mut().filter(|(pair, _)| is_hit(**pair));
    hit.for_each(|(pair, path)| *path = Path::Fails(Fault::Unanswered, pair[0]));
}

fn alter(survey: &mut Survey, is_hit: impl Fn(Pair) -> bool, change: impl Fn(&mut End)) {
    for (_, path) in survey.paths.iter_mut().filter(|(pair, _)| is_hit(**pair)) {
        if let Path::Works(ends) = path {
            ends.iter_mut().for_each(&change);
        }
    }
}

fn summaries(survey: &Survey) -> Vec<String> {
    Verdict::new(survey, 1.5).findings.into_iter().map(|it| it.summary).collect()
}

fn shown(form: Form, survey: &Survey) -> String {
    let mut text = Vec::new();
    form.write(&mut text, &Verdict::new(survey, 1.5), &Options::parse_from(["ferry-fabric"])).unwrap();
    String::from_utf8(text).unwrap()
}

#[test]
fn what_was_not_tried_does_not_pass() {
    let mut survey = fabric(3);
    assert!(!shown(Form::Table, &survey).contains("left out"));
    survey.paths.retain(|pair, _| !pair.contains(&0));
    let table = shown(Form::Table, &survey);
    assert!(table.contains("every path that was tried"), "{table}");
    assert!(table.ends_with("left out 2 of the 3 paths, and all those of n0\n"), "{table}");
}

#[test]
fn scatter_is_no_finding() {
    assert_eq!(Verdict::new(&fabric(100), 1.5).level(), Level::Ok);
}

#[test]
fn each_fault_among_a_thousand_nodes_is_one_finding_on_a_short_page() {
    let mut survey = fabric(1000);
    let (tcp, one_rail) = (route(Transport::Tcp, &["eth0"]), route(Transport::Verbs, &RAILS[..1]));
    kill(&mut survey, |pair| pair.contains(&7) || pair == [100, 200]);
    alter(&mut survey, |pair| pair.contains(&30), |end| end.route = one_rail.clone());
    alter(&mut survey, |pair| pair.contains(&20), |end| end.route = tcp.clone());
    alter(&mut survey, |pair| pair.contains(&999), |end| end.figures.bandwidth /= 2.0);
    alter(&mut survey, |pair| pair == [1, 2], |end| end.figures.latency *= 10.0);
    let expected = [
        "n7 (mlx5_0:1, mlx5_1:1): 999 of its 999 paths are dead",
        "n100 (mlx5_0:1, mlx5_1:1) - n200 (mlx5_0:1, mlx5_1:1): the path is dead",
        "n20 (mlx5_0:1, mlx5_1:1): 998 of its 998 paths fall back to a lesser transport",
        "n30 (mlx5_1:1): 997 of its 998 paths leave out a port",
        "n999: 998 of its 998 paths are slow",
        "n1 (mlx5_0:1, mlx5_1:1) - n2 (mlx5_0:1, mlx5_1:1): the path has a high latency",
    ];
    assert_eq!(summaries(&survey), expected);
    let table = shown(Form::Table, &survey);
    assert!(table.lines().count() < 64 && expected.iter().all(|it| table.contains(it)), "{table}");
    let picture = shown(Form::HeatMap, &survey);
    assert_eq!(picture.matches("<title>").count(), 2 * 100 * 100);
    assert!(picture.contains("<title>n100 to n200: dead</title>"));
}

#[test]
fn many_findings_are_counted_beyond_the_rows() {
    let mut survey = fabric(100);
    kill(&mut survey, |[low, high]| low + 50 == high);
    assert!(shown(Form::Table, &survey).contains("FAILURE  34 more paths are dead"));
}

#[test]
fn a_switch_that_is_cut_off_is_one_finding() {
    let mut survey = fabric(40);
    kill(&mut survey, |[low, high]| low < 8 && high >= 8);
    assert_eq!(
        summaries(&survey),
        ["n0, n1, n2, n3, n4, n5 and 2 more: these 8 nodes reach only each other"]
    );
}

#[test]
fn no_node_is_blamed_if_all_paths_are_dead() {
    let mut survey = fabric(5);
    kill(&mut survey, |_| true);
    assert_eq!(summaries(&survey), ["all 10 paths are dead"]);
}

#[test]
fn one_port_of_a_node_is_blamed_and_so_is_one_host_of_several_ranks() {
    let mut survey = fabric(12);
    survey.nodes.iter_mut().for_each(|it| it.rdma_ports = Err("no device".into()));
    alter(&mut survey, |_| true, |end| end.route = route(Transport::Tcp, &["eth0"]));
    for rank in [10, 11] {
        (survey.nodes[rank].host, survey.nodes[rank].host_id) = ("twin".into(), 10);
    }
    kill(&mut survey, |[low, high]| low < 10 && high >= 10);
    kill(&mut survey, |pair| pair == [10, 11]);
    let slow_port =
        |end: &mut End| (end.route, end.figures.bandwidth) = (route(Transport::Tcp, &["eth1"]), 1e9);
    alter(&mut survey, |[low, high]| low == 0 && high < 4, slow_port);
    let summaries = summaries(&survey);
    assert_eq!(summaries[0], "twin: 20 of its 20 paths are dead");
    assert_eq!(summaries.last().unwrap(), "n0 (eth1): 3 of its 3 paths are slow");
}

#[test]
fn measuring_again_clears_a_bad_moment_but_hides_no_fault() {
    let mut survey = fabric(4);
    let Path::Works([sound, _]) = survey.paths[&[0, 1]].clone() else { unreachable!() };
    alter(&mut survey, |[low, _]| low == 0, |end| end.figures.bandwidth /= 5.0);
    assert_eq!(Verdict::new(&survey, 1.5).doubtful(), [[0, 1], [0, 2], [0, 3]]);

    let sheet = |partners: &[usize]| Sheet {
        measured: [((*sound.route).clone(), partners.iter().map(|&it| (it, sound.figures)).collect())].into(),
        ..Sheet::default()
    };
    let damaged = Sheet { faults: [(0, Fault::Damaged("a bit".into()))].into(), ..Sheet::default() };
    survey.enter(vec![sheet(&[1, 2, 3]), sheet(&[0]), sheet(&[0]), damaged]);
    let findings = Verdict::new(&survey, 1.5).findings;
    assert!(matches!(&findings[..], [it] if it.trouble == Trouble::Damaged && it.nodes == ["n0", "n3"]));
}
