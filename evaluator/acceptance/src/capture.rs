//! Whether a capture shows the output of the configuration that was timed.

use std::path::Path;

use flopgate_schemas::directory::{Directory, RUN};
use flopgate_schemas::json::differences;
use flopgate_schemas::record::{Declaration, Run};
use flopgate_schemas::{Checks, Error, GateStatus, Result, Rule, fingerprint};
use serde_json::{Value, json};

use crate::Evidence;

pub const BINDING: Rule = Rule {
    name: "capture-binding",
    explanation: "The quality gates speak for a measurement only if one capture has its configuration and request, \
        and still holds the files that it wrote. A dense capture cannot certify a cached run.",
    help: "Measure with --with-capture, or capture with exactly the flags that were timed.",
};

/// The record of the capture in `folder`, after checking its files against their digests.
///
/// `None` means that the media has no record, as with a plain clip.
pub fn verify_capture(folder: &Path) -> Result<Option<Run>> {
    if !folder.is_dir() {
        return Ok(None);
    }
    let directory = Directory::open(folder)?;
    let Some(run) = directory.json::<Run>(RUN)? else { return Ok(None) };
    let refuse = |name: &str, message| Err(BINDING.error(folder.join(name).display(), "", message).into());
    for (name, expected) in run.captured_sha256.iter() {
        let Some(path) = directory.file(name)? else { return refuse(name, "is missing") };
        if fingerprint::of_file(&path).map_err(|error| Error::at(&path, error))? != *expected {
            return refuse(name, "is not the file that the capture wrote");
        }
    }
    Ok(Some(run))
}

/// Everything that decides the output.
fn recipe(run: &Run) -> Value {
    let declaration = run.declaration.clone().map(|declared| Declaration {
        measured_runs: 0,
        earlier_requests: 0,
        ..declared
    });
    json!({"config": run.config, "request": run.request, "declaration": declaration})
}

/// Gates on one of `captures` being of the timed configuration.
pub fn bind_captures(evidence: &Evidence, captures: &[&Path], checks: &mut Checks) -> Result<()> {
    let timed = recipe(evidence.first());
    let records: Vec<_> = captures.iter().map(|folder| verify_capture(folder)).collect::<Result<_>>()?;
    let nearest =
        records.iter().flatten().map(|run| differences("", &timed, &recipe(run))).min_by_key(Vec::len);
    let budget = "a capture of the timed configuration";
    match nearest.as_deref() {
        Some([]) => checks.gate(BINDING.gate(GateStatus::Passed, "bound", budget)),
        Some([first, ..]) if records.iter().all(Option::is_some) => {
            checks.gate(BINDING.gate(
                GateStatus::Inconclusive,
                format!("neither is: {}: {first}", first.path),
                budget,
            ));
        }
        _ => checks
            .skip("capture binding", "media without a run.json cannot be tied to the timed configuration"),
    }
    Ok(())
}
