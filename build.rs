//! Checks rdma-core's age, and writes `ferry.h`, the C shim's view of `src/ffi`, beside the library.

use std::{env, path::PathBuf};

/// The first release with `ibv_is_fork_initialized`. The third number of libibverbs's version is the release.
const OLDEST_RDMA_CORE: u32 = 35;

fn check_rdma_core() {
    // rdma-sys links the library, and complains if there is none.
    let Ok(library) = pkg_config::Config::new().cargo_metadata(false).probe("libibverbs") else { return };
    let release = library.version.split('.').nth(2).and_then(|it| it.parse::<u32>().ok());
    if let Some(release) = release.filter(|&it| it < OLDEST_RDMA_CORE) {
        eprintln!(
            "ferry needs rdma-core {OLDEST_RDMA_CORE} or newer, and this libibverbs is from rdma-core {release}"
        );
        std::process::exit(1);
    }
}

fn main() {
    check_rdma_core();
    // For tests/rdma_core.rs.
    println!("cargo::rustc-env=FERRY_BUILD_SCRIPT={}", env::current_exe().expect("it has a path").display());
    println!("cargo::rerun-if-changed=src/ffi");
    println!("cargo::rerun-if-changed=cbindgen.toml");

    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // OUT_DIR is <profile>/build/<package>/out, a name that no script could predict.
    let profile_dir = out_dir.ancestors().nth(3).expect("OUT_DIR is inside the profile's folder");
    let config = cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml is valid");
    cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/ffi/mod.rs")
        .generate()
        .expect("src/ffi can be expressed in C")
        .write_to_file(profile_dir.join("ferry.h"));
}
