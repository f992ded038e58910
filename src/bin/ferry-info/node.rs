//! What a rank would find on this node, and what it would choose.

use ferry::config::{Config, Entry, Origin, PREFIX, Settings, SiteFile, TransportChoice};
use ferry::transport::Placement;
use ferry::transport::verbs::port::{self, Port};
use ferry::transport::verbs::reaches;
use serde::Serialize;

use crate::sockets::Tcp;

pub struct Node {
    /// With the default in place of any value that is not valid.
    pub settings: Settings,
    pub place: Placement,
    pub rdma: Rdma,
    pub tcp: Tcp,
}

impl Node {
    pub fn survey(config: &Config, local_rank: usize) -> Self {
        let settings = config.valid_settings();
        let place = Placement::here(local_rank);
        Self { rdma: Rdma::survey(&settings, &place), tcp: Tcp::survey(&settings), settings, place }
    }
}

#[derive(Serialize)]
pub struct Rdma {
    /// As `DEVICE:PORT`.
    pub chosen: Option<String>,
    pub ports: Vec<Candidate>,
}

#[derive(Serialize)]
pub struct Candidate {
    #[serde(flatten)]
    pub port: Port,
    /// Why, unless it is the chosen one.
    pub passed_over: Option<String>,
    /// It is used beside the chosen one all the same.
    pub is_further_rail: bool,
}

impl Rdma {
    fn survey(settings: &Settings, place: &Placement) -> Self {
        let ports = port::survey();
        let verdicts = match settings.transport {
            TransportChoice::Tcp => vec![Some(format!("{PREFIX}TRANSPORT is tcp")); ports.len()],
            _ => port::choose(&ports, settings, place, |from, to| reaches(from, to, settings)),
        };
        let chosen = verdicts.iter().position(Option::is_none);
        let further =
            Vec::from_iter(chosen.into_iter().flat_map(|it| port::further(&ports, it, settings, place)));
        let ports: Vec<_> = (0..)
            .zip(ports.into_iter().zip(verdicts))
            .map(|(index, (port, passed_over))| Candidate {
                port,
                passed_over,
                is_further_rail: further.contains(&index),
            })
            .collect();
        Self { chosen: ports.iter().find(|it| it.passed_over.is_none()).map(|it| it.port.name()), ports }
    }
}

#[derive(Serialize)]
pub struct SiteDefaults {
    pub path: String,
    pub was_read: bool,
}

impl SiteDefaults {
    pub fn new(file: &SiteFile) -> Option<Self> {
        file.path.as_ref().map(|path| Self { path: path.to_string_lossy().into(), was_read: file.was_read })
    }
}

#[derive(Serialize)]
pub struct Setting {
    pub name: &'static str,
    /// As it was typed, if it is not valid.
    pub value: String,
    pub is_valid: bool,
    pub default: &'static str,
    /// `default`, the variable that set it, or the file and the line.
    pub origin: String,
    pub allowed: String,
    pub aliases: Vec<&'static str>,
    pub help: &'static str,
}

impl From<&Entry> for Setting {
    fn from(Entry { spec, origin, value, error }: &Entry) -> Self {
        Self {
            name: spec.name,
            value: error.as_ref().map_or_else(|| spec.kind.show(value), |error| error.value.clone()),
            is_valid: error.is_none(),
            default: spec.default,
            origin: match origin {
                Origin::Default => "default".into(),
                Origin::File(place) => place.to_string(),
                Origin::Variable(name) => name.clone(),
                Origin::Host => "MPI_T".into(),
            },
            allowed: spec.kind.to_string(),
            aliases: spec.aliases.iter().map(|alias| alias.name()).collect(),
            help: spec.help,
        }
    }
}
