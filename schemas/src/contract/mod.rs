//! What to measure, as flags or as a file.

mod adapter;
mod engine;
mod model;
mod upstream;
mod workload;

use std::path::{Path, PathBuf};

pub use adapter::AdapterFile;
pub use engine::{DeviceKind, EngineOptions, Precision, QkvLayout};
pub use model::ModelSource;
pub(crate) use model::model_beside;
use schemars::JsonSchema;
pub use upstream::fill_upstream_defaults;
pub use workload::{Setup, Workload};

use crate::policy::Budgets;
use crate::settings::{Settings, overlay};
use crate::{Error, Result};

/// A contract file. Its keys are the flags of `run`.
#[derive(Debug, Clone, Default, JsonSchema)]
pub struct Contract {
    /// The model and the request.
    #[schemars(flatten)]
    pub workload: Workload,
    /// How to run it.
    #[schemars(flatten)]
    pub engine: EngineOptions,
    /// What to require of it.
    #[schemars(flatten)]
    pub budgets: Budgets,
}

impl Contract {
    /// Reads TOML, or upstream's JSON if the name ends in `.json`. Paths are relative to the file.
    pub fn read(path: &Path) -> Result<Self> {
        if crate::json::is_named(path) {
            return upstream::read(path).map_err(Error::usage);
        }
        let mut settings = Settings::read(path)?;
        let contract = Self::take(&mut settings)?;
        settings.finish()?;
        Ok(contract)
    }

    /// Takes a contract's keys out of a larger file.
    pub fn take(settings: &mut Settings<'_>) -> Result<Self> {
        let mut contract =
            Self { workload: settings.part()?, engine: settings.part()?, budgets: settings.part()? };
        let file = settings.path();
        contract.workload.model = contract.workload.model.map(|model| model_beside(file, &model));
        for path in [&mut contract.workload.adapter, &mut contract.engine.inputs].into_iter().flatten() {
            *path = beside(file, path);
        }
        Ok(contract)
    }

    /// This contract with whatever `over` sets.
    pub fn with(&self, over: &Self) -> Self {
        Self {
            workload: overlay(&self.workload, &over.workload),
            engine: overlay(&self.engine, &over.engine),
            budgets: overlay(&self.budgets, &over.budgets),
        }
    }
}

/// `path` as seen from the folder that holds `file`.
pub fn beside(file: &Path, path: &Path) -> PathBuf {
    file.parent().unwrap_or(file).join(path)
}
