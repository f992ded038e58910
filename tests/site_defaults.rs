//! ferry.conf, as people write it. It is a stored format: whatever reads here must read in every later release.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferry::config::{Config, Origin, PREFIX, TransportChoice};

const CLEAN: &str = "TRANSPORT = tcp\nLINK_TIMEOUT = 120\nDEVICES = mlx5_0:1,mlx5_1\nPIN_LIMIT = 1TiB\n";

fn read(bytes: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Config {
    static FILES: AtomicUsize = AtomicUsize::new(0);
    let path = format!(
        "{}/{}-{}.conf",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id(),
        FILES.fetch_add(1, Relaxed)
    );
    std::fs::write(&path, bytes).unwrap();
    let config = named(&path, variables);
    std::fs::remove_file(path).unwrap();
    config
}

fn named(path: &str, variables: &[(&str, &str)]) -> Config {
    let all = variables.iter().copied().chain([("CONFIG", path)]);
    let mut config = Config::read(all.map(|(name, value)| (format!("{PREFIX}{name}"), value.into())));
    config.read_file(None);
    config
}

fn only(mut texts: impl Iterator<Item = impl ToString>) -> String {
    let text = texts.next().expect("there is one").to_string();
    assert!(texts.next().is_none(), "there is more than {text}");
    text
}

#[test]
fn every_way_to_write_it_reads_alike() {
    let each_line = |change: fn(&str) -> String| String::from_iter(CLEAN.lines().map(|it| change(it) + "\n"));
    let texts = [
        CLEAN.into(),
        CLEAN.trim_end().into(),
        CLEAN.to_lowercase(),
        CLEAN.to_uppercase(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n \t\n# RAILS = 9\n; é\n"),
        CLEAN.replace(" = ", "="),
        CLEAN.replace(' ', "\u{a0}\t"),
        CLEAN.replace("K_T", "K-T").replace("120", "2 min").replace("1TiB", "Unlimited"),
        format!("\u{feff}{CLEAN}"),
        each_line(|it| format!("  {it}  # as = agreed")),
        each_line(|it| format!("{}\";", it.replace("= ", "= \""))),
        each_line(|it| format!("export {PREFIX}{}", it.replace(' ', ""))),
        each_line(|it| format!("mtl_ferry_{}", it.to_lowercase())),
        format!("{CLEAN}RAILS =\nTRANSPORT = TCP\n"),
    ];
    let utf16 = Vec::from_iter(format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes));
    let latin1 = [b"# caf\xe9\n", CLEAN.as_bytes()].concat();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
        let (config, shown) = (read(&bytes, &[]), String::from_utf8_lossy(&bytes));
        assert_eq!(config.all_warnings().next(), None, "{shown:?}");
        let it = config.settings().unwrap_or_else(|error| panic!("{error} in {shown:?}"));
        assert_eq!(
            (it.transport, it.link_timeout, it.pin_limit, it.rails),
            (TransportChoice::Tcp, 120, 1 << 40, 2)
        );
        assert!(it.devices.allows("mlx5_1", 2) && !it.devices.allows("mlx5_0", 2), "{shown:?}");
    }
}

#[test]
fn a_bad_line_is_named_with_its_number() {
    for (line, cause) in [
        ("RAILS 1", r#""RAILS 1" is not valid: expected NAME = value"#),
        ("RAILS: 1", "expected NAME = value"),
        ("[ferry]", "expected NAME = value"),
        ("= 1", "expected NAME = value"),
        ("\u{1b}[2J", r#""\u{1b}[2J" is not valid"#),
        ("rails = many", r#"RAILS="many" is not valid: expected a number from 1 to 4"#),
        ("LINK_TIMEOUT = 1,5s", "as in 30, 30s or 2min"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let config = read(["# ours", "", line, "CREDITS = 4", ""].join(end), &[]);
            let error = only(config.errors());
            assert!(error.contains(".conf, line 3: ") && error.contains(cause), "{error}");
            assert_eq!(config.valid_settings().credits, 4);
        }
    }
}

#[test]
fn a_line_without_effect_gets_a_warning() {
    for (text, warning, rails) in [
        ("RAIL = 1", "line 1: RAIL is not a setting. Did you mean RAILS?", 2),
        ("MPIR_CVAR_NEMESIS_FERRY_RAIL=1", "Did you mean RAILS?", 2),
        ("export MXM_RDMA_PORTS=mlx5_0:1", "only in the environment: here, set DEVICES", 2),
        ("mxm_tls = ud", "here, set TRANSPORT or QUEUE_PAIRS", 2),
        ("MPICH_NEMESIS_MXM_BULK_CONNECT = 1", "here, set BULK_CONNECT", 2),
        ("MXM_ZCOPY_THRESH = 1k", "ferry has nothing like it", 2),
        ("MPIR_CVAR_CH3_PORT_RANGE = 5000:5100", "not one of ferry's settings: set it in the environment", 2),
        ("RAILS = 1\nRAILS = 3", "line 2: RAILS is set again, so line 1 does not count", 3),
        ("RAILS = 9\nRAILS = 3", r#"line 1: RAILS="9" is not valid"#, 3),
        ("CREDITS = lots", r#"line 1: CREDITS="lots" is not valid"#, 2),
        ("CONFIG = /other", "line 1: CONFIG is ignored", 2),
    ] {
        let config = read(text, &[("CREDITS", "9")]);
        assert!(only(config.all_warnings()).contains(warning), "{config:?}");
        assert_eq!(config.settings().map(|it| (it.rails, it.credits)), Ok((rails, 9)));
    }
}

#[test]
fn the_environment_outranks_it_and_each_value_has_its_origin() {
    let config = read("RAILS = 1\nCREDITS = 4\nRINGS = 3", &[("CREDITS", "9"), ("RINGS", "")]);
    let origin = |name| &config.entries.iter().find(|it| it.spec.ending() == name).unwrap().origin;
    assert_eq!(config.settings().map(|it| (it.rails, it.credits, it.rings)), Ok((1, 9, 3)));
    assert!(matches!(origin("RINGS"), Origin::File(place) if place.line == 3));
    assert_eq!(*origin("CREDITS"), Origin::Variable(format!("{PREFIX}CREDITS")));
}

#[test]
fn a_file_that_is_named_must_be_readable() {
    for (path, cause) in
        [("/absent/ferry.conf", "No such file"), ("/", "directory"), ("/dev/zero", "mebibyte")]
    {
        let error = only(named(path, &[]).errors());
        assert!(error.contains(path) && error.contains(cause), "{error}");
    }
    assert!(named("/dev/null", &[]).settings().is_ok());
    for prefix in ["/absent", "/dev/null"] {
        let mut config = Config::read([]);
        config.read_file(Some(prefix.as_ref()));
        assert!(config.settings().is_ok() && !config.file.was_read);
    }
}
