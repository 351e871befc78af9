//! amdgpu, through sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use flopgate_schemas::record::DeviceInfo;
use flopgate_schemas::telemetry::GpuSample;

const AMD_VENDOR: &str = "0x1002";

fn text(folder: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(name)).ok()?.trim().into())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The AMD cards under `drm`, with their folders.
pub fn cards(drm: &Path) -> Vec<(DeviceInfo, PathBuf)> {
    let mut folders: Vec<_> =
        entries(drm).filter_map(|node| node.join("device").canonicalize().ok()).collect();
    folders.retain(|folder| text(folder, "vendor").as_deref() == Some(AMD_VENDOR));
    folders.sort();
    folders.dedup();
    let describe = |folder: PathBuf| {
        let name = text(&folder, "product_name")
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| "AMD Radeon Graphics".into());
        let memory_bytes = text(&folder, "mem_info_vram_total").and_then(|total| total.parse().ok());
        (DeviceInfo { name, uuid: text(&folder, "unique_id"), memory_bytes }, folder)
    };
    folders.into_iter().map(describe).collect()
}

pub fn sample(folder: &Path, blank: GpuSample) -> GpuSample {
    let number = |folder: &Path, name: &str| text(folder, name)?.parse::<u64>().ok();
    let sensors = entries(&folder.join("hwmon")).next();
    let sensor = |names: &[&str]| names.iter().find_map(|name| number(sensors.as_ref()?, name));
    GpuSample {
        memory_used_bytes: number(folder, "mem_info_vram_used"),
        gpu_util_percent: number(folder, "gpu_busy_percent").map(|percent| percent as u32),
        memory_util_percent: number(folder, "mem_busy_percent").map(|percent| percent as u32),
        power_watts: sensor(&["power1_average", "power1_input"]).map(|microwatts| microwatts as f64 / 1e6),
        sm_clock_mhz: sensor(&["freq1_input"]).map(|hertz| (hertz / 1_000_000) as u32),
        memory_clock_mhz: sensor(&["freq2_input"]).map(|hertz| (hertz / 1_000_000) as u32),
        temperature_c: sensor(&["temp1_input", "temp2_input"]).map(|millidegrees| millidegrees as f64 / 1e3),
        ..blank
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_synthetic_sysfs_and_leaves_the_rest_unknown() {
        let drm = tempfile::tempdir().unwrap();
        let files = [
            ("card0/device/vendor", "0x10de"),
            ("card1/device/vendor", "0x1002\n"),
            ("card1/device/mem_info_vram_used", "19501498880\n"),
            ("card1/device/gpu_busy_percent", "[N/A]"),
            ("card1/device/hwmon/hwmon3/power1_input", "251500000\n"),
        ];
        for (name, content) in files {
            fs::create_dir_all(drm.path().join(name).parent().unwrap()).unwrap();
            fs::write(drm.path().join(name), content).unwrap();
        }
        let [(info, folder)] = &cards(drm.path())[..] else { panic!("expected one card") };
        assert_eq!((info.name.as_str(), info.memory_bytes), ("AMD Radeon Graphics", None));
        let expected = GpuSample {
            memory_used_bytes: Some(19_501_498_880),
            power_watts: Some(251.5),
            ..GpuSample::default()
        };
        assert_eq!(sample(folder, GpuSample::default()), expected);
    }
}
