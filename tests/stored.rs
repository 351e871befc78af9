//! Directories that were really measured, and stored in format version 1. They must open in every release.

use crate::record::unpack;
use crate::support::{Sandbox, assert_near};

#[test]
fn diffusers_on_an_h100_with_flash_attention_and_with_flashinfer() {
    let sandbox = Sandbox::new();
    for (name, tflops) in [("flash-attention", 400.512767), ("flashinfer", 582.042945)] {
        unpack(&sandbox, &format!("h100-{name}"), name);
        assert_eq!(sandbox.read_json(&format!("{name}/contract.json"))["format_version"], 1);
        let result =
            sandbox.json(0, &format!("evaluate {name} --policy valid --min-tflops 80 --max-cv 0.05"));
        assert_near(&result["performance"]["rank_median_tflops"][0], tflops, 1e-6);
        assert_near(&result["summary"]["mfu"], tflops / 989.0, 1e-6);
        assert!(result["summary"]["recount"] == "exact" && result["summary"]["model"]["weights"] == "seeded");
        assert!(
            result["findings"] == serde_json::json!([])
                && result["summary"]["usage"][2]["energy_joules"].is_f64()
        );
        sandbox.json(0, &format!("audit {name}"));
    }
    let gain = sandbox.json(0, "compare flash-attention flashinfer --min-latency-reduction 0.3");
    assert_near(&gain["latency_reduction"], 0.3113, 1e-4);
    sandbox.json(1, "compare flashinfer flash-attention --max-regression 0.03");
}
