use serde_json::{Value, json};

use crate::support::{Sandbox, assert_near};

const REAL: &str = "@/fixtures/traces/h3-h100-flash.json.gz @/fixtures/traces/h3-h100-cudnn.json.gz";

fn event(category: &str, name: &str, [start, length]: [u64; 2], device: u8) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "pid": 9, "ts": 1_695_835_573_000_000 + start, "dur": length, "args": {"device": device, "shapes": [{}, {"ph": "X"}]}})
}

fn microseconds(times: &Value) -> Vec<(&str, u64)> {
    times
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, time)| (key.as_str(), (time.as_f64().unwrap() * 1e6).round() as u64))
        .filter(|&(_, time)| time > 0)
        .collect()
}

#[test]
fn the_real_pair_differs_in_attention() {
    let result =
        Sandbox::new().json(0, &format!("profile {REAL} --range denoise --expect flash --expect sdpa-cudnn"));
    for (devices, attention, window, kernels) in
        [("devices", 0.390216, 0.611923, 342), ("second_devices", 0.236163, 0.473078, 374)]
    {
        let device = &result[devices][0];
        assert_near(&device["service_seconds"]["attention"], attention, 1e-6);
        assert_near(&device["window_seconds"], window, 1e-6);
        assert_near(
            &device["window_seconds"],
            device["exclusive_seconds"].as_object().unwrap().values().filter_map(Value::as_f64).sum(),
            1e-12,
        );
        assert_eq!(device["kernels"], kernels);
    }
    assert_near(&result["difference"][0]["change_seconds"], -0.154053, 1e-5);
    Sandbox::new().run(&format!("profile {REAL} --expect flash")).expect(1, "device 0: cudnn");
    Sandbox::new().run(&format!("profile {REAL} --range decode")).expect(2, "denoise");
}

#[test]
fn overlap_idle_ranges_and_rules() {
    let events = [
        event("kernel", "ampere_sgemm", [0, 10], 0),
        event("kernel", "ampere_sgemm", [2, 4], 0),
        event("kernel", "reduce_rows", [8, 6], 0),
        event("gpu_memcpy", "Memcpy HtoD", [20, 2], 0),
        event("kernel", "mystery", [22, 8], 0),
        event("kernel", "flash_fwd_kernel<cutlass::gemm>", [5, 1], 1),
        event("gpu_user_annotation", "step", [0, 100], 0),
        event("user_annotation", "part", [4, 5], 0),
        event("user_annotation", "part", [19, 2], 0),
        json!({"ph": "i", "name": "[memory]", "args": {"Device Id": 0, "Total Allocated": 77, "Total Reserved": 99}}),
    ];
    let sandbox = Sandbox::new();
    sandbox.write("t.json", json!({"env": {"TOKEN": "secret"}, "traceEvents": events}).to_string());
    let result = sandbox.json(0, "profile t.json");
    let device = &result["devices"][0];
    assert_eq!(
        microseconds(&device["exclusive_seconds"]),
        [("gemm", 8), ("communication", 4), ("copy", 2), ("other", 8), ("overlap", 2), ("idle", 6)]
    );
    assert_eq!(
        microseconds(&device["service_seconds"]),
        [("gemm", 14), ("communication", 6), ("copy", 2), ("other", 8)]
    );
    assert_eq!(
        (&device["peak_allocated_bytes"], &device["class_seconds"]["unclassified"]),
        (&json!(77), &json!(8e-6))
    );
    assert_eq!(microseconds(&result["devices"][1]["service_seconds"]), [("attention", 1)]);
    assert!(!result.to_string().contains("secret"));
    let part = sandbox.json(0, "profile t.json --range part");
    assert_eq!(
        microseconds(&part["devices"][0]["exclusive_seconds"]),
        [("gemm", 4), ("copy", 1), ("overlap", 1), ("idle", 1)]
    );
    sandbox.write("ours.toml", "[[rule]]\ncategory = 'attention'\nbackend = 'ours'\ncontains = ['MYSTERY']");
    assert_eq!(
        sandbox.json(0, "profile t.json --rules ours.toml")["devices"][0]["attention_backends"],
        json!({"ours": 8e-6})
    );
}

#[test]
fn a_long_trace_loses_no_event_at_any_cut_and_a_cut_one_is_rejected() {
    let events: Vec<_> = (0..60_000)
        .map(|index| event("kernel", &format!("gemm}}, {{\"{}", index % 7), [3 * index, 2], 0))
        .collect();
    let (sandbox, text) = (
        Sandbox::new(),
        json!({"traceEvents": events, "deviceProperties": [{"id": 0, "name": "card"}]}).to_string(),
    );
    sandbox.write("t.json", &text);
    let device = &sandbox.json(0, "profile t.json")["devices"][0];
    assert_eq!(
        (&device["kernels"], &device["name"], &device["service_seconds"]["gemm"]),
        (&json!(60_000), &json!("card"), &json!(0.12))
    );
    sandbox.write("cut.json", &text[..text.len() / 2]);
    sandbox.run("profile cut.json").expect(3, "cut.json: is cut off");
    sandbox.write("deep.json", format!("{{\"traceEvents\": [{{\"args\": {{\"x\": {}", "[".repeat(1 << 20)));
    sandbox.run("profile deep.json").expect(3, "deep.json");
}

#[test]
fn an_nsight_export_gives_each_device_its_own_process_range() {
    let sandbox = Sandbox::new();
    let script = "CREATE TABLE StringIds (id, value); INSERT INTO StringIds VALUES (1, 'ncclDevKernel_AllReduce'), (2, 'denoise');
        CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, globalPid, shortName);
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (1000, 3000, 0, 1 << 24, 1), (2000, 5000, 1, 2 << 24, 1);
        CREATE TABLE NVTX_EVENTS (start, end, globalTid, text, textId);
        INSERT INTO NVTX_EVENTS VALUES (0, 4000, (1 << 24) + 5, 'denoise', NULL), (0, 9000, (2 << 24) + 6, NULL, 2), (7, NULL, 0, 'mark', NULL);
        CREATE TABLE META_DATA_CAPTURE (name, value); INSERT INTO META_DATA_CAPTURE VALUES ('ENV', 'TOKEN=secret');";
    rusqlite::Connection::open(sandbox.path("t.sqlite")).unwrap().execute_batch(script).unwrap();
    let result = sandbox.json(0, "profile t.sqlite --range denoise --html page.html");
    assert_eq!(microseconds(&result["devices"][0]["exclusive_seconds"]), [("communication", 2), ("idle", 2)]);
    assert_eq!(microseconds(&result["devices"][1]["exclusive_seconds"]), [("communication", 3), ("idle", 6)]);
    assert!(!sandbox.text("page.html").contains("secret"));
}

#[test]
fn a_measurement_gives_rates_by_category() {
    let sandbox = Sandbox::new();
    crate::record::unpack(&sandbox, "fa", "m");
    sandbox.write(
        "t.json",
        json!([
            event("kernel", "flash_fwd", [0, 31_439_000], 0),
            event("kernel", "gemm", [40_000_000, 16_041_000], 0)
        ])
        .to_string(),
    );
    assert_near(
        &sandbox.json(0, "profile t.json --measurement m")["devices"][0]["tflops"]["attention"],
        1_711.391_506 / 31.439,
        1e-4,
    );
}
