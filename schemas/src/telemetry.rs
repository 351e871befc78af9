//! Samples of the cards and the host. Whatever could not be read is null.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One line of `nvml.jsonl`: one card at one moment.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuSample {
    /// Unix seconds.
    pub timestamp: f64,
    /// The card's index, as in a run's `gpus`.
    pub gpu: u32,
    /// The driver's figure. It includes the allocator's, so the two are never added.
    pub memory_used_bytes: Option<u64>,
    /// Share of the last period in which a kernel ran.
    pub gpu_util_percent: Option<u32>,
    /// Share of the last period in which memory was accessed.
    pub memory_util_percent: Option<u32>,
    /// Board power.
    pub power_watts: Option<f64>,
    /// Core clock.
    pub sm_clock_mhz: Option<u32>,
    /// Memory clock.
    pub memory_clock_mhz: Option<u32>,
    /// Core temperature.
    pub temperature_c: Option<f64>,
    /// NVML's mask of reasons for a lowered clock.
    pub throttle_reasons: Option<u64>,
    /// Who is computing on the card.
    pub compute_processes: Option<Vec<GpuProcess>>,
}

/// A process with a context on a card.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuProcess {
    /// As the driver's host numbers it.
    pub pid: u32,
    /// Its memory on this card.
    pub memory_used_bytes: Option<u64>,
}

/// What one request cost the engine's processes on this host. Peaks are sampled lower bounds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostUsage {
    /// The largest resident set of any one process; sets overlap, so they are not added.
    pub peak_rss_bytes: Option<u64>,
    /// The most swapped-out memory of any one process.
    pub peak_swap_bytes: Option<u64>,
    /// Bytes fetched from storage by all of them.
    pub disk_read_bytes: Option<u64>,
}
