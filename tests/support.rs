use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// A scratch folder that commands run in.
pub struct Sandbox(pub TempDir);

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    /// `line` is split as a shell would, and `@/` stands for the repository.
    pub fn command(&self, line: &str) -> Command {
        let words = shlex::split(line)
            .unwrap()
            .into_iter()
            .map(|word| word.replace("@/", repository("").to_str().unwrap()));
        let mut command = Command::new(env!("CARGO_BIN_EXE_flopgate"));
        command.args(words).current_dir(self.0.path());
        command
    }

    /// As [`Self::run`], after the shell's `ulimit` has been given `limits`.
    pub fn run_within(&self, limits: &str, line: &str) -> Outcome {
        let (plain, mut shell) = (self.command(line), Command::new("bash"));
        shell.args(["-c", &format!("trap '' XFSZ; ulimit {limits}; exec \"$0\" \"$@\"")]);
        shell.env("RAYON_NUM_THREADS", "2");
        Outcome::of(shell.arg(plain.get_program()).args(plain.get_args()).current_dir(self.0.path()))
    }

    pub fn run(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.command(line))
    }

    /// The JSON of a command that must exit with `code`.
    #[track_caller]
    pub fn json(&self, code: i32, line: &str) -> Value {
        let outcome = self.run(&format!("--format json {line}"));
        outcome.expect(code, "");
        serde_json::from_str(&outcome.stdout).unwrap()
    }

    #[track_caller]
    pub fn ffmpeg(&self, line: &str) -> String {
        let mut command = Command::new("ffmpeg");
        let outcome = Outcome::of(
            command
                .args(["-nostdin", "-hide_banner"])
                .args(shlex::split(line).unwrap())
                .current_dir(self.0.path()),
        );
        outcome.expect(0, "");
        outcome.stderr
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output =
            command.output().unwrap_or_else(|error| panic!("{:?} is needed: {error}", command.get_program()));
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    #[track_caller]
    pub fn expect(&self, code: i32, text: &str) {
        let all: String = format!("{}{}", self.stderr, self.stdout);
        let shown: String = all.chars().take(2500).collect();
        assert!(
            self.code == code && all.contains(text),
            "expected exit {code} and `{text}`, got {}:\n{shown}",
            self.code
        );
    }
}

#[track_caller]
pub fn assert_near(found: &Value, expected: f64, tolerance: f64) {
    assert!(
        found.as_f64().is_some_and(|found| (found - expected).abs() <= tolerance),
        "found {found}, expected {expected}"
    );
}

pub fn has_finding(result: &Value, rule: &str, severity: &str) -> bool {
    result["findings"]
        .as_array()
        .unwrap()
        .iter()
        .any(|finding| finding["rule"] == rule && finding["severity"] == severity)
}

pub fn items(list: &mut Value) -> impl Iterator<Item = &mut Value> {
    list.as_array_mut().unwrap().iter_mut()
}

/// A `.npy` file.
pub fn npy(dtype: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let shape: String = shape.iter().map(|length| format!("{length},")).collect();
    let header =
        format!("{:<117}\n", format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape}), }}"));
    [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), data].concat()
}

pub fn float_bytes(values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    values.into_iter().flat_map(f32::to_le_bytes).collect()
}
