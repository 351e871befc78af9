//! Fingerprints of the software that ran.

use std::fs;
use std::path::{Path, PathBuf};

use flopgate_schemas::json::UniqueMap;
use flopgate_schemas::record::Provenance;
use flopgate_schemas::{Error, Result, fingerprint};

/// The provenance that every engine starts from.
pub fn of_flopgate() -> Provenance {
    let versions = [("flopgate", env!("CARGO_PKG_VERSION").to_owned())].into_iter().collect();
    Provenance { versions, ..Provenance::default() }
}

/// Digests by file name. Folders are left out, so a record does not give away where people work.
pub fn digests<P: AsRef<Path>>(files: impl IntoIterator<Item = P>) -> Result<UniqueMap<String>> {
    let digest = |file: P| {
        let file = file.as_ref();
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok((name, fingerprint::of_file(file).map_err(|error| Error::at(file, error))?))
    };
    files.into_iter().map(digest).collect()
}

/// The executable or shared library that holds this code.
pub fn own_binary() -> Result<PathBuf> {
    let address = own_binary as fn() -> _ as usize;
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let holding = maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| line.find('/').map(|at| PathBuf::from(&line[at..])))?
    });
    holding.map_or_else(|| std::env::current_exe().map_err(Error::usage), Ok)
}
