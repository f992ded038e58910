//! The build names an rdma-core that is too old, where the compiler would only miss a function.

use std::path::Path;
use std::process::{Command, Output};

/// Runs the build script on a system whose libibverbs has this version.
fn build_with(version: &str) -> Output {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("libibverbs-{version}"));
    std::fs::create_dir_all(&folder).unwrap();
    let description = format!("Name: libibverbs\nDescription: made up\nVersion: {version}\n");
    std::fs::write(folder.join("libibverbs.pc"), description).unwrap();
    let mut script = Command::new(env!("FERRY_BUILD_SCRIPT"));
    script.env("PKG_CONFIG_PATH", &folder).env("OUT_DIR", folder.join("build/ferry/out"));
    script.env("TARGET", "this").env("HOST", "this").output().unwrap()
}

#[test]
fn release_35_is_the_oldest_that_builds() {
    let old = build_with("1.11.34.0");
    let complaint = String::from_utf8_lossy(&old.stderr);
    assert!(!old.status.success() && complaint.contains("needs rdma-core 35"), "{old:?}");
    assert!(complaint.contains("from rdma-core 34"), "{complaint}");
    assert!(build_with("1.13.35.0").status.success());
}
