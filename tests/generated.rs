//! The files that `make generate` writes are current.

use std::fs;

use crate::support::{Sandbox, repository};

#[track_caller]
fn assert_current(file: &str, line: &str) {
    let stored = fs::read_to_string(repository(file)).unwrap_or_default();
    assert!(stored == Sandbox::new().run(line).stdout, "{file} is out of date; run `make generate`");
}

#[test]
fn json_schemas() {
    let names = Sandbox::new().run("schema").stdout;
    for name in names.lines() {
        assert_current(&format!("schemas/json/{name}.json"), &format!("schema {name}"));
    }
    assert_eq!(repository("schemas/json").read_dir().unwrap().count(), names.lines().count());
}

#[test]
fn the_rules_page() {
    assert_current("docs/rules.md", "explain --format markdown");
}

#[test]
fn every_command_has_examples_and_completions() {
    let sandbox = Sandbox::new();
    let commands = "run evaluate count audit quality inspect compare profile campaign explain schema";
    for command in commands.split(' ') {
        sandbox.run(&format!("{command} --help")).expect(0, &format!("Examples:\n  flopgate {command} "));
    }
    for shell in ["bash", "zsh", "fish"] {
        sandbox.run(&format!("completions {shell}")).expect(0, "min-tflops");
    }
}
