//! Links the binary at a fixed address on Linux.
//!
//! polars brings about 190,000 pointers that a position-independent binary must patch at every start,
//! which takes as long as a whole `evaluate`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = std::env::var("TARGET").unwrap_or_default();
    if target.ends_with("-linux-gnu") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
