//! Any table with one request a row and named columns, from CSV or JSON.

use flopgate_schemas::json::{UniqueMap, abridged};
use serde_json::{Map, Value};

use crate::side::mean;
use crate::{Selection, Side};

const NAME_COLUMNS: [&str; 8] =
    ["engine", "backend", "variant", "system", "name", "label", "command", "config"];
/// Each may end in a unit.
const TIME_COLUMNS: [&str; 9] =
    ["seconds", "latency", "end_to_end", "e2e", "time", "elapsed", "wall_time", "total_time", "duration"];
const UNITS: [(&str, f64); 8] = [
    ("_seconds", 1.0),
    ("_sec", 1.0),
    ("_s", 1.0),
    ("_milliseconds", 1e-3),
    ("_ms", 1e-3),
    ("_us", 1e-6),
    ("_ns", 1e-9),
    ("_min", 60.0),
];
/// What must match, and the columns that may hold it.
const WORKLOAD: [(&str, &[&str]); 10] = [
    ("case", &["case", "task"]),
    ("prompt", &["prompt"]),
    ("seed", &["seed"]),
    ("width", &["width"]),
    ("height", &["height"]),
    ("frames", &["actual_frames", "frames", "num_frames"]),
    ("fps", &["fps"]),
    ("steps", &["actual_denoiser_evaluations", "denoiser_evaluations", "steps", "num_inference_steps"]),
    ("precision", &["dtype", "precision"]),
    ("hardware", &["gpu", "gpu_name", "hardware"]),
];

pub struct Row {
    /// Where it is, for errors.
    pub place: String,
    pub cells: Map<String, Value>,
}

/// `Latency (ms)` and `latency_ms` are one column.
pub fn column_key(name: &str) -> String {
    name.to_lowercase()
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("_")
}

/// A column's name without its unit, and the seconds in that unit.
fn split_unit(key: &str) -> (&str, f64) {
    UNITS.iter().find_map(|(unit, scale)| Some((key.strip_suffix(unit)?, *scale))).unwrap_or((key, 1.0))
}

fn time_column<'a>(keys: &'a [String], selection: &Selection) -> Option<&'a String> {
    match &selection.time_column {
        Some(asked) => keys.iter().find(|key| **key == column_key(asked)),
        None => TIME_COLUMNS.iter().find_map(|name| keys.iter().find(|key| split_unit(key).0 == *name)),
    }
}

/// The columns of a table that has one for each engine and one pair of requests a row.
fn engine_columns<'a>(keys: &'a [String], selection: &Selection) -> Option<Vec<&'a String>> {
    let named = |name: &Option<String>| {
        keys.iter().find(|key| Some(*key) == name.as_deref().map(column_key).as_ref())
    };
    let beside_pair =
        || keys.contains(&"pair".into()).then(|| keys.iter().filter(|key| *key != "pair").collect());
    selection
        .names
        .iter()
        .map(named)
        .collect::<Option<_>>()
        .or_else(|| beside_pair().filter(|_| time_column(keys, selection).is_none()))
}

pub fn is_header(keys: &[String], selection: &Selection) -> bool {
    time_column(keys, selection).is_some() || engine_columns(keys, selection).is_some()
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Row {
    pub fn from_json(records: &[Value]) -> Vec<Self> {
        let cells = |record: &Value| {
            record
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, value)| (column_key(key), value.clone()))
                .collect()
        };
        records
            .iter()
            .enumerate()
            .map(|(index, record)| Self { place: format!("record {index}"), cells: cells(record) })
            .collect()
    }

    fn first(&self, columns: &[&str]) -> Option<&Value> {
        columns.iter().find_map(|column| self.cells.get(*column)).filter(|value| !value.is_null())
    }

    fn flag(&self, columns: &[&str]) -> Result<Option<bool>, String> {
        let read = |value: &Value| match text(value).to_lowercase().as_str() {
            "true" | "yes" | "y" | "1" | "x" | "wahr" | "vrai" | "verdadero" => Ok(true),
            "false" | "no" | "n" | "0" | "falsch" | "faux" | "falso" => Ok(false),
            _ => Err(format!(
                "{}: `{}` is {}, neither true nor false",
                self.place,
                columns[0],
                abridged(value)
            )),
        };
        self.first(columns).map(read).transpose()
    }

    /// The two markers have opposite senses. `None` if the row has neither, nor a kind.
    fn is_measured(&self) -> Result<Option<bool>, String> {
        let kind = self.first(&["kind", "phase", "run"]).map(|kind| column_key(&text(kind)).replace('_', ""));
        let is_cold = kind
            .filter(|kind| kind.starts_with("warmup") || kind == "sessionfirst" || kind == "cold")
            .map(|_| false);
        let signs = [
            self.flag(&["measured"])?,
            self.flag(&["warmup", "warm_up", "is_warmup"])?.map(|warmup| !warmup),
            is_cold,
        ];
        Ok(signs.into_iter().flatten().reduce(|a, b| a && b))
    }

    fn has_failed(&self) -> Result<bool, String> {
        let status = self.first(&["status"]).is_some_and(|status| {
            ["fail", "error", "timeout", "oom", "crash"]
                .iter()
                .any(|word| text(status).to_lowercase().contains(word))
        });
        Ok(status
            || self.flag(&["success", "ok", "structural_av_pass"])? == Some(false)
            || self.first(&["exit_code", "returncode"]).is_some_and(|code| *code != 0))
    }
}

pub fn read(rows: &[Row], selection: &Selection) -> Result<Vec<Side>, String> {
    let keys: UniqueMap<()> = rows.iter().flat_map(|row| row.cells.keys()).map(|key| (key, ())).collect();
    let keys: Vec<String> = keys.keys().cloned().collect();
    let all: Vec<_> = rows.iter().collect();
    if let Some(columns) = engine_columns(&keys, selection) {
        let name = |column: &String| {
            selection
                .names
                .iter()
                .flatten()
                .find(|name| column_key(name) == *column)
                .unwrap_or(column)
                .clone()
        };
        let of_column = |column| {
            Ok(Side {
                paired: keys.contains(&"pair".into()),
                boundary: "a paired column".into(),
                ..side(name(column), &all, column)?
            })
        };
        return columns.into_iter().map(of_column).collect();
    }
    let time = time_column(&keys, selection)
        .ok_or("has no rows with a column of times; name one with --time-column")?;
    let name_column = match &selection.name_column {
        Some(asked) => Some(
            keys.iter()
                .find(|key| **key == column_key(asked))
                .ok_or_else(|| format!("has no column `{asked}`"))?
                .as_str(),
        ),
        None => NAME_COLUMNS.into_iter().find(|name| keys.iter().any(|key| key == name)),
    };
    let mut groups = UniqueMap::<(String, Vec<&Row>)>::default();
    for row in rows {
        let name = name_column.map(|column| {
            row.first(&[column]).map(text).ok_or_else(|| format!("{}: `{column}` is empty", row.place))
        });
        let name = name.transpose()?.unwrap_or_default();
        groups.entry(name.to_lowercase()).or_insert((name, Vec::new())).1.push(row);
    }
    groups.values().map(|(name, rows)| side(name.clone(), rows, time)).collect()
}

fn side(name: String, rows: &[&Row], time: &str) -> Result<Side, String> {
    let mut side = Side {
        name,
        source: "a table of requests",
        boundary: format!("the column {}", split_unit(time).0),
        ..Side::default()
    };
    let (mut measured, mut has_warmup) = (Vec::new(), false);
    for row in rows {
        if row.is_measured()? == Some(false) {
            has_warmup = true;
            continue;
        }
        match row.cells.get(time).unwrap_or(&Value::Null) {
            _ if row.has_failed()? => side.fault = Some(format!("{} is a failed request", row.place)),
            Value::Number(number) => {
                side.seconds.extend(number.as_f64().map(|value| value * split_unit(time).1))
            }
            other => {
                side.fault = Some(format!(
                    "{}: `{time}` is {}, which is no number or can be read as two",
                    row.place,
                    abridged(other)
                ))
            }
        }
        measured.push(*row);
    }
    if !has_warmup {
        side.unchecked.push(("the warmup", "no row is marked as one"));
    }
    for (field, columns) in WORKLOAD {
        // The mix matters as well as the values: three short clips and a long one are not two of each.
        let mut values: Vec<_> = measured
            .iter()
            .filter_map(|row| row.first(columns))
            .map(|value| text(value).to_lowercase())
            .collect();
        values.sort();
        let share = |same: &[String]| {
            if same.len() == values.len() {
                same[0].clone()
            } else {
                format!("{} ({}%)", same[0], 100 * same.len() / values.len())
            }
        };
        if !values.is_empty() {
            side.fields.insert(
                field.into(),
                values.chunk_by(|a, b| a == b).map(share).collect::<Vec<_>>().join(", ").into(),
            );
        }
    }
    let numbers = |columns: &[&str]| {
        measured
            .iter()
            .map(|row| row.first(columns)?.as_f64())
            .collect::<Option<Vec<_>>>()
            .filter(|found| !found.is_empty())
    };
    side.video_seconds =
        numbers(WORKLOAD[5].1).zip(numbers(&["fps"])).map(|(frames, fps)| mean(&frames) / mean(&fps));
    side.energy_joules = numbers(&["sampled_gpu_energy_joules", "energy_joules"]).map(|joules| mean(&joules));
    // The first request of every start must fit too, so the warmup counts here.
    side.peak_bytes = rows
        .iter()
        .filter_map(|row| {
            row.first(&["sampled_driver_peak_bytes", "peak_bytes", "peak_memory_bytes"])?.as_u64()
        })
        .max();
    side.output_sha256 = measured
        .iter()
        .filter_map(|row| row.first(&["mp4_sha256", "video_sha256", "sha256"]))
        .map(text)
        .collect();
    let mut stages = UniqueMap::<Vec<f64>>::default();
    for row in &measured {
        let components = row.cells.get("components").and_then(Value::as_object).into_iter().flatten();
        let columns = row
            .cells
            .iter()
            .filter(|(key, _)| *key != time && key.ends_with("_seconds") && *key != "video_seconds");
        for (stage, value) in components.chain(columns) {
            stages.entry(split_unit(stage).0.into()).or_default().extend(value.as_f64());
        }
    }
    side.stage_seconds = stages
        .iter()
        .filter(|(_, times)| !times.is_empty())
        .map(|(stage, times)| (stage, mean(times)))
        .collect();
    Ok(side)
}
