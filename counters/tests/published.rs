//! The plan against the totals published for 1Cat-vLLM's H3 runtime, and the schedules.

use flopgate_counters::Positions::Uniform;
use flopgate_counters::h3::{AUDIO_SHIFT, Architecture, Canvas, Job, Plan, Reference, Rows, Workflow};
use flopgate_counters::{Schedule, Work};

const DENSE: Architecture = Architecture::RELEASED;
const PRUNED: Architecture = Architecture::PRUNED;

fn rows(width: u64, height: u64, frames: u64, keyframes: u64) -> Rows {
    Canvas::new(width, height, frames).unwrap().rows(97, keyframes)
}

fn plan(architecture: Architecture, rows: Rows, workflow: &str, ranks: u64) -> Plan {
    let (workflow, positions) = match workflow.parse() {
        Ok(points) => (Workflow::base(), Uniform(points)),
        Err(_) => Workflow::named(workflow).map(|workflow| (workflow, workflow.positions)).unwrap(),
    };
    let schedule = Schedule::new(positions, workflow.video_shift, AUDIO_SHIFT).unwrap();
    Plan::new(Job {
        architecture,
        rows,
        schedule,
        lora: workflow.lora,
        ranks,
        text_once: false,
        sparse: None,
    })
    .unwrap()
}

#[test]
fn every_published_total() {
    let hd = rows(1280, 736, 120, 0);
    let mixed = ["image:3552x2048", "video:1344x768x56+100", "audio:79"]
        .map(|text| text.parse::<Reference>().unwrap().rows())
        .into_iter()
        .fold(hd, Rows::plus);
    assert_eq!((mixed.text, mixed.used()), (10_273, 69_325));
    let short = rows(1344, 768, 39, 0);
    #[rustfmt::skip]
    let cases = [
        (PRUNED, hd, "lightx2v-4", 3103284010387456, 3103282865342464),
        (DENSE, hd, "lightx2v-4", 3103329550827520, 3103328405782528),
        (PRUNED, hd, "lightx2v-8", 6206568040171520, 6206565750081536),
        (DENSE, hd, "flashgen", 3070833629380608, 3070833272930304),
        (DENSE, hd, "fasth3", 3043097710542848, 3043097710542848),
        (PRUNED, rows(1280, 736, 120, 1), "lightx2v-4", 3367292821530624, 3367291676485632),
        (PRUNED, rows(1280, 736, 120, 2), "lightx2v-4", 3641192108746752, 3641190963701760),
        (PRUNED, rows(1344, 768, 243, 0), "lightx2v-4", 10701175982163968, 10701174837118976),
        (PRUNED, rows(1344, 768, 360, 0), "lightx2v-4", 21479468035966976, 21479466890921984),
        (PRUNED, mixed, "ref2v_turbo_8step_v1.0_768p", 19410770423941120, 19410768133851136),
        (PRUNED, mixed, "ref2v_turbo_4step_v0.1", 9705385202272256, 9705384057227264),
        (PRUNED, short, "21", 3463753579661312, 3463753579661312),
        (PRUNED, short, "3", 346375340509184, 346375340509184),
        (DENSE, short, "21", 3464007304970240, 3464007304970240),
        (DENSE, hd, "base", 37277940428976128, 37277940428976128),
        (PRUNED, rows(1344, 768, 243, 0), "base", 129520096838035456, 129520096838035456),
        (DENSE, rows(1344, 768, 243, 0), "base", 129520727898419200, 129520727898419200),
    ];
    for (architecture, rows, workflow, first, last) in cases {
        let plan = plan(architecture, rows, workflow, 4);
        assert_eq!([0, 3].map(|rank| plan.count(rank).total().useful), [first, last], "{workflow} {rows:?}");
    }
}

#[test]
fn replicas_are_split_unevenly_and_vanish_on_one_rank() {
    let total = |ranks, rank| plan(PRUNED, rows(1280, 736, 120, 0), "lightx2v-4", ranks).count(rank).total();
    let work = |useful, redundant| Work { useful, redundant, padding: 0 };
    assert_eq!(total(1, 0), work(12_356_067_175_309_312, 0));
    assert_eq!(total(2, 0), work(6_187_545_432_363_008, 19_021_971_849_216));
    assert_eq!(total(2, 1), work(6_187_544_287_318_016, 19_023_116_894_208));
    assert_eq!(total(4, 0), work(3_103_284_010_387_456, 28_533_508_276_224));
    assert_eq!(total(4, 1), work(3_103_283_966_347_264, 28_533_552_316_416));
}

#[test]
fn rows_of_the_published_shapes() {
    let sizes =
        [rows(1280, 736, 120, 0), rows(1344, 768, 39, 0), rows(1344, 768, 243, 0), rows(1344, 768, 360, 0)];
    assert_eq!(sizes.map(Rows::used), [34_551, 12_323, 73_483, 109_159]);
    assert_eq!(sizes.map(Rows::padded), [34_560, 12_352, 73_536, 109_184]);
}

#[test]
fn uniform_sigmas_are_float32() {
    assert_eq!(
        Uniform(5).sigmas(6.0),
        [1.0, 0.9473684430122375, 0.8571428656578064, 0.6666666865348816, 0.0]
    );
    assert_eq!(Uniform(5).sigmas(3.0), [1.0, 0.8999999761581421, 0.75, 0.5, 0.0]);
}

#[test]
fn adapter_files_name_their_workflow() {
    let name = |path| Workflow::of_adapter_file(path).map(|workflow| workflow.name);
    assert_eq!(name("/m/minimax_h3_fl2v_turbo_8step_v1.0_768p_bf16.safetensors"), Some("lightx2v-8"));
    assert_eq!(name("minimax_h3_fl2v_turbo_8step_v1.0_bf16.safetensors"), Some("fl2v_turbo_8step_v1.0"));
    assert_eq!(name("/flashgen/database.safetensors"), None);
}
