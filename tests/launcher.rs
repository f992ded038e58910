//! The warning about a launcher that MPICH cannot talk to, on the variables of Slurm 22.05 and Open MPI 4.1.

use ferry::launcher::{World, warning};

const ALONE: World = World { rank: 0, size: 1, is_spawned: false };

fn said(world: World, variables: &str) -> Option<String> {
    warning(world, |name| {
        variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    })
}

/// What four tasks say, each with its number in place of `#`.
fn said_by_four(world: World, variables: &str) -> Vec<String> {
    (0..4).filter_map(|task| said(world, &variables.replace('#', &task.to_string()))).collect()
}

#[test]
fn one_of_the_separate_jobs_warns() {
    for (variables, start) in [
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=#", "srun started 4 tasks"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=# PMIX_RANK=#", "srun started 4 tasks"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=# ENVIRONMENT=BATCH", "srun started 4 tasks"),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=# PMIX_RANK=#", "Open MPI's mpirun started 4 tasks"),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=# SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", "Open MPI"),
        ("PMIX_RANK=#", "a PMIx launcher started 2 or more tasks"),
    ] {
        let warnings = said_by_four(ALONE, variables);
        assert_eq!(warnings.len(), 1, "{variables}: {warnings:?}");
        assert!(warnings[0].starts_with(start) && warnings[0].contains("--mpi=pmi2"), "{warnings:?}");
    }
}

#[test]
fn an_mpiexec_in_every_task_warns_once() {
    let pair = |rank| said_by_four(World { rank, size: 2, ..ALONE }, "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=#");
    assert_eq!((pair(0).len(), pair(1).len()), (1, 0));
}

#[test]
fn a_world_that_holds_every_task_is_quiet() {
    for size in [4, 16] {
        let variables = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=# PMIX_RANK=#";
        assert_eq!(said_by_four(World { size, ..ALONE }, variables), [""; 0]);
    }
}

#[test]
fn a_spawned_world_is_quiet() {
    let child = World { is_spawned: true, ..ALONE };
    assert_eq!(said_by_four(child, "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=# PMIX_RANK=#"), [""; 0]);
}

#[test]
fn a_shell_in_a_larger_allocation_is_quiet() {
    for variables in [
        "",
        "SLURM_NTASKS=4",
        "SLURM_NTASKS=4 SLURM_PROCID=0 ENVIRONMENT=BATCH",
        "SLURM_NTASKS=4 SLURM_PROCID=0 ENVIRONMENT=BATCH SLURM_STEP_NUM_TASKS=4",
        "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=37347 SLURM_STEP_NUM_TASKS=4 PMIX_RANK=0",
    ] {
        assert_eq!(said(ALONE, variables), None, "{variables}");
    }
}

#[test]
fn garbage_is_quiet() {
    for garbage in ["", "banana", "-4", "4x", "4(x2)", "99999999999999999999"] {
        for variables in [
            "SLURM_STEP_NUM_TASKS=? SLURM_PROCID=0",
            "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=?",
            "OMPI_COMM_WORLD_SIZE=? OMPI_COMM_WORLD_RANK=0",
            "PMIX_RANK=?",
        ] {
            assert_eq!(said(ALONE, &variables.replace('?', garbage)), None, "{variables}: {garbage}");
        }
    }
    assert_eq!(said(ALONE, "PMIX_RANK=4294967295"), None);
}
