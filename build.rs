//! Writes `ferry.h`, the C shim's view of `src/ffi`, beside the library.

use std::{env, path::PathBuf};

fn main() {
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
