//! Where on its node a rank runs, which decides the port that it takes.

#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    pub local_rank: usize,
    /// Known only if the rank is bound to one node's processors.
    pub numa_node: Option<u32>,
}

impl Placement {
    pub fn here(local_rank: usize) -> Self {
        let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::this()).unwrap_or_default();
        let mut cpus = (0..nix::sched::CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let folder = |cpu: usize| format!("/sys/devices/system/cpu/cpu{cpu}");
        let entries =
            cpus.next().and_then(|cpu| std::fs::read_dir(folder(cpu)).ok()).into_iter().flatten().flatten();
        let node =
            entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()).next();
        let has_all = |node: &u32| {
            cpus.all(|cpu| std::fs::exists(format!("{}/node{node}", folder(cpu))).unwrap_or(false))
        };
        Self { local_rank, numa_node: node.filter(has_all) }
    }
}
