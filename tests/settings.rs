//! Settings, as people type them.

#[path = "../fuzz/src/settings.rs"]
mod any_input;

use std::time::Duration;

use ferry::config::{
    BadValue, Config, DeviceFilter, Kind, Origin, PREFIX, SPECS, Settings, TransportChoice, Value,
};

/// A name that starts with `_` stands for one of ferry's own.
fn config(variables: &[(&str, &str)]) -> Config {
    let full = |name: &str| name.strip_prefix('_').map_or(name.into(), |ending| format!("{PREFIX}{ending}"));
    Config::read(variables.iter().map(|&(name, value)| (full(name), value.into())))
}

fn settings(variables: &[(&str, &str)]) -> Settings {
    let config = config(variables);
    assert_eq!(config.warnings, [""; 0]);
    config.settings().unwrap()
}

/// What job scripts, editors and launchers do to a value.
fn as_typed(text: &str) -> [String; 8] {
    let capitalized = text[..1].to_uppercase() + &text[1..];
    let [padded, dos, marked] = [format!(" \t{text} "), format!("{text}\r"), format!("\u{feff}{text}\r\n")];
    [
        text.into(),
        text.to_uppercase(),
        capitalized,
        padded,
        dos,
        marked,
        format!("\"{text}\"\r"),
        format!("' {text}'"),
    ]
}

#[test]
fn flags_are_read_in_every_spelling() {
    for (words, expected) in
        [("1 on true yes y enable enabled", true), ("0 off false no n disable disabled", false)]
    {
        for text in words.split(' ').flat_map(as_typed) {
            let read = settings(&[("_HUGEPAGE", &text), ("_MERGE", &text), ("_SINGLE_COPY", &text)]);
            assert_eq!((read.hugepage, read.merge), (expected, expected), "{text:?}");
            assert_eq!(read.single_copy, Some(expected), "{text:?}");
        }
    }
    for text in as_typed("auto") {
        assert_eq!(settings(&[("_SINGLE_COPY", &text)]).single_copy, None, "{text:?}");
        assert!(config(&[("_MERGE", &text)]).settings().is_err(), "{text:?}");
    }
}

#[test]
fn times_are_read_in_every_spelling() {
    let spellings = ["500us", "500 us", "500µs", "500μs", "500usec", "0.5ms", "500000ns"];
    for text in spellings.into_iter().flat_map(as_typed) {
        assert_eq!(settings(&[("_SPIN", &text)]).spin, Some(Duration::from_micros(500)), "{text:?}");
    }
    assert_eq!(settings(&[("_SPIN", "0")]).spin, Some(Duration::ZERO));
    assert_eq!(settings(&[("_SPIN", "Auto")]).spin, None);
    for text in ["50", "-5us", "us", "1,5ms", "on"] {
        let error = config(&[("_SPIN", text)]).settings().unwrap_err();
        assert!(error.to_string().contains("a time with its unit, as in 50us"), "{error}");
    }
}

#[test]
fn sizes_are_read_in_every_spelling() {
    let spellings =
        ["65536", "+65536", "065536", "65536b", "0x10000", "64k", "64kb", "64KiB", "64 KiB", "0.0625m"];
    for text in spellings.into_iter().flat_map(as_typed) {
        assert_eq!(settings(&[("_PIN_LIMIT", &text)]).pin_limit, 65536, "{text:?}");
    }
    for (text, size) in [("0", 0), (".5k", 512), ("1.5GiB", 3 << 29), ("1t", 1 << 40)] {
        assert_eq!(settings(&[("_PIN_LIMIT", text)]).pin_limit, size, "{text:?}");
    }
}

#[test]
fn numbers_choices_and_filters_are_read_in_every_spelling() {
    for index in 0..8 {
        let [requests, pkey, gid, transport, log] =
            ["1k", "0x8001", "auto", "verbs", "warning, ferry::engine=debug"]
                .map(|it| as_typed(it)[index].clone());
        let read = settings(&[
            ("_REQUESTS", &requests),
            ("_PKEY", &pkey),
            ("_GID_INDEX", &gid),
            ("_TRANSPORT", &transport),
            ("_LOG", &log),
        ]);
        assert_eq!((read.requests, read.pkey, read.gid_index), (1024, Some(0x8001), None));
        assert_eq!((read.transport, read.log.as_str()), (TransportChoice::Verbs, "warn,ferry::engine=debug"));
    }
}

#[test]
fn an_empty_value_is_unset() {
    for text in ["", " ", "\r", "\"\"", "' '"] {
        let everything: Vec<_> = SPECS.iter().map(|spec| (spec.name, text)).collect();
        assert_eq!(format!("{:?}", settings(&everything)), format!("{:?}", Settings::default()));
    }
}

#[test]
fn every_range_holds_its_ends_and_no_more() {
    for spec in SPECS {
        let (low, high) = match &spec.kind {
            Kind::Number(range) | Kind::NumberOrAuto(range) => {
                (i64::from(*range.start()), i64::from(*range.end()))
            }
            Kind::Size(range) => (*range.start() as i64, *range.end() as i64),
            _ => continue,
        };
        let takes = |number: i64| config(&[(spec.name, &number.to_string())]).settings().is_ok();
        // MPI_T shows `auto` as -1.
        let is_auto = low == 0 && matches!(spec.kind, Kind::NumberOrAuto(_));
        assert_eq!([low - 1, low, high, high + 1].map(takes), [is_auto, true, true, false], "{}", spec.name);
    }
}

#[test]
fn a_bad_value_is_named_with_what_is_allowed() {
    let cases: [(&str, &[&str], &str); 8] = [
        ("_HUGEPAGE", &["2", "maybe", "on off", "\"on"], "on or off"),
        ("_REQUESTS", &["0", "auto", "6 4", "1.000", "1,000", "4294967297", "٦٤"], "from 1 to 65535"),
        (
            "_PIN_LIMIT",
            &["-1", "k", ".k", "1.2.3k", "64x", "1e6", "0x", "99999999999999999999", "16777216t"],
            "64KiB",
        ),
        ("_TRANSPORT", &["rdma", "verbs,tcp"], "one of auto, verbs, tcp"),
        (
            "_INTERFACES",
            &["10.0.0.0/33", "10.0.0.256", "10.0.0", "10.0.0.0/255.0.255.0", "fd00:::1", "eth0/24", "^"],
            "subnets",
        ),
        ("_DEVICES", &["mlx5_0:0", "mlx5_0:x", ":1", "^", "mlx5_0/1"], "DEVICE:PORT"),
        ("_LOG", &["inf", "verbose", "ferry=loud", "other=info"], "debug"),
        ("MXM_TLS", &["rc,tcp"], "self, shm, rc, dc and ud"),
    ];
    for (name, values, allowed) in cases {
        for value in values {
            let text = config(&[(name, value)]).settings().expect_err(value).to_string();
            assert!(text.contains(&format!("{name}={value:?}")) && text.contains(allowed), "{text}");
        }
    }
}

#[test]
fn the_first_name_that_is_set_wins() {
    let names = [
        "MPIR_CVAR_NEMESIS_FERRY_HUGEPAGE",
        "MPIR_PARAM_NEMESIS_FERRY_HUGEPAGE",
        "MPICH_NEMESIS_FERRY_HUGEPAGE",
        "MPIR_CVAR_NEMESIS_MXM_HUGEPAGE",
        "MPICH_NEMESIS_MXM_HUGEPAGE",
        "MXM_MEM_ALLOC",
    ];
    for (index, winner) in names.into_iter().enumerate() {
        let mut variables = names.map(|name| (name, "off"));
        variables[..index].iter_mut().for_each(|(_, value)| *value = "");
        variables[index].1 = if winner == "MXM_MEM_ALLOC" { "hugetlb,libc" } else { "on" };
        assert!(settings(&variables).hugepage, "{winner}");
        let origin = Origin::Variable(winner.into());
        assert!(config(&variables).entries.iter().any(|entry| entry.origin == origin));
    }
}

#[test]
fn mpi_t_outranks_the_environment_even_a_bad_one() {
    let mut config = config(&[("_REQUESTS", "lots")]);
    let index = config.entries.iter().position(|entry| entry.error.is_some()).unwrap();
    let mut write = |text| {
        config.entries[index].overwrite(text);
        assert_eq!(config.entries[index].origin, Origin::Host);
        config.settings().map(|settings| settings.requests)
    };
    assert_eq!((write("7"), write("")), (Ok(7), Ok(Settings::default().requests)));
    assert!(matches!(write("0"), Err(BadValue { name, .. }) if name.ends_with("_REQUESTS")));
}

#[test]
fn mxm_variables_are_translated() {
    let read = settings(&[
        ("MXM_TLS", "self,shm,RC"),
        ("MXM_RDMA_PORTS", "mlx4_0:2"),
        ("MXM_LOG_LEVEL", "FATAL"),
        ("MXM_IB_GID_INDEX", "3"),
        ("MXM_MEM_ALLOC", "mmap,libc"),
        ("MPIR_CVAR_NEMESIS_MXM_BULK_CONNECT", "1"),
        ("MPIR_CVAR_NEMESIS_MXM_BULK_DISCONNECT", "True"),
    ]);
    assert_eq!(
        (read.transport, read.log.as_str(), read.gid_index),
        (TransportChoice::Verbs, "error", Some(3))
    );
    assert!(read.devices.allows("mlx4_0", 2) && !read.devices.allows("mlx4_0", 1));
    assert!(read.bulk_connect && read.bulk_disconnect && !read.hugepage);
    assert_eq!(settings(&[("MXM_TLS", "self,shm")]).transport, TransportChoice::Auto);
    assert_eq!(settings(&[("MXM_LOG_LEVEL", "poll")]).log, "trace");
}

#[test]
fn a_misspelt_name_gets_one_warning_with_the_nearest() {
    for (name, meant) in [
        ("MPIR_CVAR_NEMESIS_FERRY_HUGEPAGES", "HUGEPAGE"),
        ("MPIR_CVAR_NEMESIS_FERRY_TRASNPORT", "TRANSPORT"),
        ("MPIR_CVAR_NEMESIS_FERRY_BULKCONNECT", "BULK_CONNECT"),
        ("MPIR_CVAR_NEMESIS_FERRY_device", "DEVICES"),
        ("MPIR_CVAR_FERRY_LOG", "LOG"),
    ] {
        let config = config(&[(name, "1")]);
        assert_eq!(config.warnings, [format!("{name} is not a setting. Did you mean {PREFIX}{meant}?")]);
        assert!(config.entries.iter().all(|entry| entry.origin == Origin::Default));
    }
}

#[test]
fn other_mxm_names_share_a_warning_and_strangers_get_none() {
    let names =
        ["MXM_ZCOPY_THRESH", "MXM_UD_MTU", "PATH", "FERRY_CACHE", "MY_FERRY_JOB", "MPIR_CVAR_NOLOCAL"];
    let [warning] = &config(&names.map(|name| (name, "1"))).warnings[..] else { panic!("not one warning") };
    assert!(warning.ends_with(": MXM_UD_MTU, MXM_ZCOPY_THRESH"), "{warning}");
}

#[test]
fn a_device_list_includes_and_excludes() {
    let ports = [("mlx5_0", 1), ("mlx5_0", 2), ("mlx5_1", 1), ("mlx5_10", 1), ("rxe0", 1)];
    for (list, expected) in [
        ("", "+++++"),
        ("mlx5_0:2,mlx5_1", "-++--"),
        ("MLX5_0:*; rxe0", "++--+"),
        ("^mlx5_0,rxe0", "--++-"),
        ("mlx5_*,^mlx5_0:1", "-+++-"),
    ] {
        let filter = DeviceFilter::parse(list).unwrap();
        let allowed = ports.map(|(device, port)| if filter.allows(device, port) { '+' } else { '-' });
        assert_eq!(String::from_iter(allowed), expected, "{list}");
    }
}

#[test]
fn sizes_are_shown_in_the_largest_unit_that_is_exact() {
    let shown =
        [0, 1023, 1024, 1025, 3 << 20, 1 << 50].map(|size| Kind::Size(0..=1).show(&Value::Size(size)));
    assert_eq!(shown, ["0", "1023", "1KiB", "1025", "3MiB", "1024TiB"]);
}

#[test]
fn any_text_is_a_value_or_a_clear_error() {
    let words: Vec<_> =
        "0|1|64|99999999999|0x|.|-|+|k|MiB|t|auto|on|info|ferry|=|,|:|^|*| |\r|\"|'|é|\u{feff}"
            .split('|')
            .collect();
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut input = vec![rng.u8(..)];
        (0..rng.usize(..5)).for_each(|_| input.extend(rng.choice(&words).unwrap().bytes()));
        assert!(std::panic::catch_unwind(|| any_input::check(&input)).is_ok(), "seed {seed}");
    }
}

#[test]
fn an_interface_list_takes_names_and_subnets() {
    let all =
        [("eth0", "10.1.2.3"), ("eth0:1", "10.2.0.1"), ("eth0.7", "fd00::1"), ("enP1s0f1", "192.0.2.1")];
    for (list, expected) in [
        ("*", "++++"),
        ("eth0", "++--"),
        ("eth0:1; enp*f1", "-+-+"),
        ("eth0.7@eth0", "--+-"),
        ("^ eth*", "---+"),
        ("^eth0.7,10.2.0.1", "+--+"),
        ("10.0.0.0/8, ^10.2.*.*", "+---"),
        ("10.1.9.9/255.255.0.0 fd00::/8", "+-+-"),
        ("10.2/16,[fd00::1]", "-++-"),
        ("0.0.0.0/0", "++-+"),
    ] {
        for text in as_typed(list) {
            let filter = settings(&[("_INTERFACES", &text)]).interfaces;
            let allowed =
                all.map(|(name, ip)| filter.position(name, ip.parse().unwrap()).map_or('-', |_| '+'));
            assert_eq!(String::from_iter(allowed), expected, "{text:?}");
        }
    }
}

#[test]
fn seconds_take_a_unit() {
    for text in ["120", "120s", "120 sec", "2min", "2 minutes", "2m", "1min 60s", "119.5s"]
        .into_iter()
        .flat_map(as_typed)
    {
        let read = settings(&[("_LINK_TIMEOUT", &text), ("_STALL_REPORT", &text)]);
        assert_eq!((read.link_timeout, read.stall_report), (120, 120), "{text:?}");
    }
    for text in ["off", "0", "no", "unlimited"].into_iter().flat_map(as_typed) {
        assert_eq!(settings(&[("_STALL_REPORT", &text)]).stall_report, 0, "{text:?}");
    }
    for text in ["1", "2days", "-5s", "soon", "1,5min"] {
        assert!(config(&[("_LINK_TIMEOUT", text)]).settings().is_err(), "{text}");
    }
}

#[test]
fn unlimited_is_the_most_that_a_limit_allows() {
    for text in ["unlimited", "inf"].into_iter().flat_map(as_typed) {
        let names = ["_PIN_LIMIT", "_UNEXPECTED_LIMIT", "_QUEUE_PAIRS", "_RAILS", "_LINK_TIMEOUT", "_SPIN"];
        let it = settings(&names.map(|name| (name, text.as_str())));
        assert_eq!((it.pin_limit, it.unexpected_limit), (1 << 40, 1 << 40));
        assert_eq!((it.queue_pairs, it.rails, it.link_timeout, it.spin), (65536, 4, 86400, None));
        assert!(config(&[("_SERVICE_LEVEL", &text)]).settings().is_err());
    }
}

#[test]
fn a_name_without_its_prefix_gets_a_hint() {
    for name in ["FERRY_TRANSPORT", "ferry_transport", "FERRY_TRANSPROT", "NEMESIS_FERRY_TRANSPORT"] {
        let config = config(&[(name, "tcp")]);
        assert_eq!(config.warnings, [format!("{name} is not a setting. Did you mean {PREFIX}TRANSPORT?")]);
        assert_eq!(config.settings().unwrap().transport, TransportChoice::Auto);
    }
    settings(&["FERRY_JOBS", "FERRY_MPICH", "FERRY_CARD_MTU", "FERRY_SEEDS"].map(|name| (name, "1")));
}
