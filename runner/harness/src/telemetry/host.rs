//! Memory and disk reads of a process and its descendants, from `/proc`.

use std::collections::BTreeMap;
use std::fs;

use flopgate_schemas::telemetry::HostUsage;

/// `root` and everything below it.
pub fn family(root: u32) -> Vec<u32> {
    let mut members = vec![root];
    let mut next = 0;
    while let Some(pid) = members.get(next) {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let lists: Vec<_> =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
        members.extend(
            lists
                .iter()
                .flat_map(|list| list.split_whitespace())
                .filter_map(|child| child.parse::<u32>().ok()),
        );
        next += 1;
    }
    members
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

pub struct HostWatch {
    root: u32,
    peaks: HostUsage,
    /// Each process's counter when it was first and last seen.
    reads: BTreeMap<u32, [u64; 2]>,
}

impl HostWatch {
    pub fn new(root: u32) -> Self {
        Self { root, peaks: HostUsage::default(), reads: BTreeMap::new() }
    }

    pub fn sample(&mut self) {
        for pid in family(self.root) {
            let [status, io] = ["status", "io"]
                .map(|name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default());
            let bytes = |name| field(&status, name).map(|kibibytes| kibibytes << 10);
            self.peaks.peak_rss_bytes = self.peaks.peak_rss_bytes.max(bytes("VmRSS:"));
            self.peaks.peak_swap_bytes = self.peaks.peak_swap_bytes.max(bytes("VmSwap:"));
            if let Some(count) = field(&io, "read_bytes:") {
                self.reads.entry(pid).or_insert([count; 2])[1] = count;
            }
        }
    }

    pub fn finish(self) -> HostUsage {
        let disk_read_bytes =
            self.reads.values().map(|[first, last]| last.saturating_sub(*first)).reduce(|a, b| a + b);
        HostUsage { disk_read_bytes, ..self.peaks }
    }
}
