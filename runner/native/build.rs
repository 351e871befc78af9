//! Fingerprints this crate's sources, so that a record says which denoiser made it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

fn files(path: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    if path.is_file() {
        found.push(path.into());
        return Ok(());
    }
    fs::read_dir(path)?.try_for_each(|entry| files(&entry?.path(), found))
}

fn main() -> io::Result<()> {
    let mut sources = Vec::new();
    files(Path::new("src"), &mut sources)?;
    sources.sort();
    let mut digest = Sha256::new();
    for path in sources {
        digest.update(path.as_os_str().as_encoded_bytes());
        digest.update(Sha256::digest(fs::read(path)?));
    }
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=FLOPGATE_SOURCES_SHA256={}", hex::encode(digest.finalize()));
    Ok(())
}
