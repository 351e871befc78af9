use std::process::Command;

use serde_json::Value;

use crate::record::Record;
use crate::support::{Outcome, Sandbox};

const MATRIX: &str = "text_tokens = 9\n[matrix]\nworkflow = ['fasth3', 'flashgen']\ntp = [1, 2]\nshape = '64x64x22'\n[[exclude]]\nworkflow = 'flashgen'\ntp = 2";

fn statuses(result: &Value) -> Vec<&str> {
    result["coverage"].as_array().unwrap().iter().map(|cell| cell["status"].as_str().unwrap()).collect()
}

#[test]
fn a_campaign_runs_resumes_and_never_passes_a_missing_cell() {
    let sandbox = Sandbox::new();
    sandbox.write("c.toml", MATRIX);
    assert_eq!(statuses(&sandbox.json(0, "campaign c.toml --output out")), ["passed"; 3]);
    assert_eq!(sandbox.text("out/campaign.csv").lines().count(), 4);
    assert!(
        sandbox.read("out/campaign.parquet").starts_with(b"PAR1")
            && sandbox.text("out/campaign.html").contains("<svg")
    );

    let (kept, cut) = ("out/fasth3_tp1_64x64x22", "out/fasth3_tp2_64x64x22");
    let finished = sandbox.read(&format!("{kept}/run-1/run.json"));
    sandbox.write(
        &format!("{cut}/contract.json"),
        sandbox.text(&format!("{cut}/contract.json")).replace("completed", "running"),
    );
    assert_eq!(statuses(&sandbox.json(3, "campaign c.toml out")), ["passed", "rejected", "passed"]);
    sandbox.json(0, "campaign c.toml --output out");
    assert_eq!(sandbox.read(&format!("{kept}/run-1/run.json")), finished);
    assert!(sandbox.path("out/.replaced/fasth3_tp2_64x64x22-1/run-3/run.json").exists());

    // Cells are recognised by what ran, never by a folder's name alone.
    std::fs::rename(sandbox.path(cut), sandbox.path("elsewhere")).unwrap();
    std::fs::rename(sandbox.path(kept), sandbox.path(cut)).unwrap();
    assert_eq!(statuses(&sandbox.json(4, "campaign c.toml out")), ["passed", "missing", "passed"]);
    assert_eq!(statuses(&sandbox.json(1, "campaign c.toml out elsewhere --min-tflops 80")), ["failed"; 3]);
    sandbox.write("empty/.keep", "");
    sandbox.json(4, "campaign empty");
    sandbox.write("typo.toml", MATRIX.replace("tp = [", "ranks = [").replace("tp = 2", ""));
    sandbox.run("campaign typo.toml --output other").expect(2, "unknown key `ranks`");
}

#[test]
fn only_the_very_configuration_covers_a_cell() {
    let sandbox = Sandbox::new();
    let campaign = |keys: &str, matrix: &str, code, line: &str| {
        sandbox.write("c.toml", format!("width = 32\nheight = 32\n{keys}\n[matrix]\n{matrix}"));
        sandbox.json(code, &format!("campaign c.toml {line}"))
    };
    sandbox.json(
        0,
        "run --width 32 --height 32 --workflow lightx2v-4 --merge-adapter --text-once --output all/merged",
    );
    sandbox.json(0, "run --width 32 --height 32 --steps 2 --output all/short");
    let switches = "merge_adapter = [false, true]\ntext_once = [false, true]";
    let result = campaign("workflow = 'lightx2v-4'", switches, 4, "all ./all");
    assert_eq!(statuses(&result), ["missing", "missing", "missing", "passed"]);
    assert_eq!(result["rows"].as_array().unwrap().len(), 2);
    campaign("", "workflow = ['base']", 4, "all");
    campaign("steps = 2", "workflow = ['base']", 0, "all");
    for other in ["audio_shift = 5", "runs = 4", "ref = ['image:64x64']", "cache = 'first-block'"] {
        campaign(&format!("steps = 2\n{other}"), "workflow = ['base']", 4, "all");
        // An edit replaces the measurement, and the old one is kept.
        campaign(&format!("steps = 2\n{other}"), "workflow = ['base']", 0, "--output out");
    }
    assert!(sandbox.path("out/.replaced/base-3/contract.json").exists());
    // So does a key that is taken out.
    campaign("steps = 2\nseed = 7", "workflow = ['base']", 0, "--output seeds");
    campaign("steps = 2", "workflow = ['base']", 0, "--output seeds");
    assert_eq!(sandbox.read_json("seeds/base/contract.json")["request"]["sampling"]["seed"], 42);
    Record::fixture("fa").write(&sandbox, "upstream/fa");
    sandbox.write("u.toml", "device = 'cuda'\nkeyframes = 0\n[matrix]\ntext_tokens = [97, 98]");
    assert_eq!(statuses(&sandbox.json(4, "campaign u.toml upstream")), ["passed", "missing"]);
    let every_kind =
        "workflow = ['lightx2v-4', 'fasth3']\nmerge_adapter = [false, true]\nbackend = ['auto', 'split-kv']";
    campaign("", every_kind, 0, "--output kinds");
    campaign("workflow = 'lightx2v-4'\nsteps = 5", "lora_scale = [0.0, 1.0]", 0, "--output scales");
    campaign("steps = 2\nmax_memory_gib = 1e-9", "workflow = ['base']", 1, "all --policy valid");

    // A measurement is not overlooked for a stray record, or for being a link.
    std::os::unix::fs::symlink(sandbox.path("out/base"), sandbox.path("all/linked")).unwrap();
    sandbox.write("all/short/run.json", "{}");
    assert_eq!(sandbox.json(0, "campaign all")["rows"].as_array().unwrap().len(), 3);
}

const HOSTILE: &str = "=1+1 <img src=x onerror=\"document.title='run'\"> [a](http://b) @you | \u{1b}[2J";

fn hostile() -> Sandbox {
    let (sandbox, mut record) = (Sandbox::new(), Record::passing());
    record.set("*/config/model", HOSTILE.into());
    record.set("*/provenance/git_status", vec![HOSTILE].into());
    record.each_rank(|rank| rank["stage_seconds"][HOSTILE] = 1.into());
    record.write(&sandbox, "all/<b>&");
    sandbox
}

#[test]
fn users_text_stays_text_in_every_format() {
    let sandbox = hostile();
    for (format, forbidden) in [
        ("table", "\u{1b}"),
        ("markdown", " <img"),
        ("markdown", "[a](http://b)"),
        ("markdown", "@you"),
        ("junit", "<img"),
    ] {
        let outcome = sandbox.run(&format!("evaluate 'all/<b>&' --format {format}"));
        outcome.expect(0, "onerror");
        assert!(!outcome.stdout.contains(forbidden), "{forbidden} in {format}");
    }
    sandbox.json(0, "campaign all --csv t.csv");
    assert!(sandbox.text("t.csv").contains(",\"'=1+1 <img"));
}

#[test]
fn the_page_renders_in_chromium_with_its_charts_and_runs_nothing() {
    let sandbox = hostile();
    sandbox.json(0, "compare 'all/<b>&' 'all/<b>&' --html page.html");
    let browser = ["chromium", "chromium-browser", "google-chrome"]
        .into_iter()
        .find(|name| Command::new(name).arg("--version").output().is_ok());
    let mut browser = Command::new(browser.expect("Chromium is needed"));
    browser.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--dump-dom",
    ]);
    // Chromium's sandbox refuses root, as in a container.
    if std::os::unix::fs::MetadataExt::uid(&sandbox.path("").metadata().unwrap()) == 0 {
        browser.arg("--no-sandbox");
    }
    let page = Outcome::of(
        browser
            .arg(format!("--user-data-dir={}", sandbox.path("profile").display()))
            .arg(sandbox.path("page.html")),
    );
    page.expect(0, "<title>passed: all/&lt;b&gt;&amp; against");
    assert!(
        page.stdout.matches("<svg").count() == 2
            && page.stdout.contains("&lt;img")
            && !page.stdout.contains("<img")
            && !page.stdout.contains("<b>")
    );
}
