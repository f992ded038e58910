//! The ranks confer through their launcher, so that nothing they agree on depends on a path under test.

mod pmi;
mod pmix;

use std::io::{Error, Result};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use ferry::config::Dialect;
use serde::{Serialize, de::DeserializeOwned};

use pmi::Pmi;
use pmix::Pmix;

pub type Rank = usize;

/// What starts each piece of a value.
const MORE: char = 'm';
const LAST: char = 'z';

/// A launcher's store of keys and values.
trait Store {
    fn longest_value(&self) -> usize;
    fn put(&mut self, key: &str, value: &str) -> Result<()>;
    fn get(&mut self, owner: Rank, key: &str) -> Result<String>;
    /// Waits for every rank. With `shares`, all that they have put can be got afterwards.
    fn fence(&mut self, shares: bool) -> Result<()>;
    fn leave(&mut self) -> Result<()>;
}

pub struct Job {
    pub name: String,
    pub rank: Rank,
    pub size: usize,
}

pub struct Launcher {
    pub job: Job,
    store: Box<dyn Store>,
    /// How many times the ranks have shared, which keeps the keys apart.
    topics: u32,
}

/// One value from each rank that had any to share.
pub struct Shared<T> {
    topic: u32,
    value: std::marker::PhantomData<T>,
}

fn variable(name: &str) -> Option<usize> {
    std::env::var(name).ok()?.parse().ok()
}

/// Among the ranks of this node.
pub fn local_rank() -> usize {
    let names = ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];
    names.into_iter().find_map(variable).unwrap_or(0)
}

impl Launcher {
    /// `None` if no launcher that it can talk to has started this process.
    pub fn join() -> Result<Option<Self>> {
        // One launcher's daemons may be another's tasks, and so pass on its variables too.
        let descriptor = variable("PMI_FD").filter(|_| variable("OMPI_COMM_WORLD_SIZE").is_none());
        let (store, job): (Box<dyn Store>, _) = if let Some(descriptor) = descriptor {
            Pmi::join(descriptor).map(|(it, job)| (Box::new(it) as _, job))?
        } else if variable("PMIX_RANK").is_some() {
            // Of ferry's two hosts, only Open MPI runs under PMIx.
            Dialect::OpenMpi.adopt();
            Pmix::join().map(|(it, job)| (Box::new(it) as _, job))?
        } else {
            return Ok(None);
        };
        Ok(Some(Self { job, store, topics: 0 }))
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.store.fence(false)
    }

    /// Every rank must call this, with a value or without.
    pub fn share<T: Serialize>(&mut self, value: Option<&T>) -> Result<Shared<T>> {
        self.topics += 1;
        if let Some(value) = value {
            let text = BASE64.encode(postcard::to_stdvec(value).map_err(Error::other)?);
            let mut rest = text.as_str();
            for index in 0.. {
                let piece;
                (piece, rest) = rest.split_at(rest.len().min(self.store.longest_value() - 1));
                let mark = if rest.is_empty() { LAST } else { MORE };
                self.store.put(&key(self.topics, self.job.rank, index), &format!("{mark}{piece}"))?;
                if rest.is_empty() {
                    break;
                }
            }
        }
        self.store.fence(true)?;
        Ok(Shared { topic: self.topics, value: std::marker::PhantomData })
    }

    pub fn fetch<T: DeserializeOwned>(&mut self, shared: &Shared<T>, owner: Rank) -> Result<T> {
        let mut text = String::new();
        for index in 0.. {
            let piece = self.store.get(owner, &key(shared.topic, owner, index))?;
            text += piece.get(1..).unwrap_or_default();
            if !piece.starts_with(MORE) {
                break;
            }
        }
        let value = BASE64.decode(text).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok());
        value.ok_or_else(|| Error::other(format!("rank {owner} is not understood: use one build everywhere")))
    }

    /// Returns rank 0's value to all. Only it has one.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&mut self, value: Option<&T>) -> Result<T> {
        let shared = self.share(value)?;
        self.fetch(&shared, 0)
    }

    /// No rank leaves before rank 0 has written all, since the first to end may end the job.
    pub fn leave(mut self) -> Result<()> {
        self.barrier()?;
        self.store.leave()
    }
}

fn key(topic: u32, owner: Rank, index: u32) -> String {
    format!("ferry-{topic}-{owner}-{index}")
}
