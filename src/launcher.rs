//! Noticing a launcher that MPICH cannot talk to, whose tasks therefore each become a job of their own.

/// `MPI_COMM_WORLD`, as one of its processes sees it.
#[derive(Clone, Copy, Debug)]
pub struct World {
    pub rank: u32,
    pub size: u32,
    pub is_spawned: bool,
}

const REMEDY: &str = "Use srun --mpi=pmi2, or this MPICH's mpiexec";

/// What this process should say if the launcher started more tasks than the world has. The tasks cannot confer, so
/// their numbers pick the one that speaks.
pub fn warning(world: World, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    // A spawned world has its parent's variables.
    if world.is_spawned || world.rank != 0 {
        return None;
    }
    let number = |name| variable(name)?.parse::<u32>().ok();
    let surplus = |name| number(name).filter(|&tasks| tasks > world.size);

    // Open MPI comes first, since its daemons may be the tasks of a Slurm step.
    let (started, speaks) = if let Some(tasks) = surplus("OMPI_COMM_WORLD_SIZE") {
        (format!("Open MPI's mpirun started {tasks} tasks"), number("OMPI_COMM_WORLD_RANK")? == 0)
    } else if let Some(tasks) = surplus("SLURM_STEP_NUM_TASKS") {
        // The shell of srun --pty is task 0, and so is a batch script, which keeps the count of a step that
        // submitted it. Only a task 1 shows that the program was started more than once.
        let may_be_a_shell =
            variable("SLURM_PTY_PORT").is_some() || variable("ENVIRONMENT").is_some_and(|it| it == "BATCH");
        (format!("srun started {tasks} tasks"), number("SLURM_PROCID")? == u32::from(may_be_a_shell))
    } else {
        // PMIx gives no count, but a task may find its own number beyond the world.
        let task = number("PMIX_RANK")?;
        (format!("a PMIx launcher started {} or more tasks", task.checked_add(1)?), task == world.size)
    };
    let size = world.size;
    speaks.then(|| {
        format!("{started}, but MPI_COMM_WORLD has size {size}: they run as separate jobs. {REMEDY}")
    })
}
