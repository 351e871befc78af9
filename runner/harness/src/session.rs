//! One started engine, and the record of each request that it serves.

use std::time::{Instant, SystemTime};

use flopgate_schemas::Result;
use flopgate_schemas::json::UniqueMap;
use flopgate_schemas::record::{Declaration, FORMAT_VERSION, Purpose, Run, Startup};

use crate::{Engine, Identity, Order, Output};

/// An engine with the identity and the request counter that tie its runs together.
pub struct Session {
    engine: Box<dyn Engine>,
    id: String,
    startup_seconds: f64,
    served: u32,
}

pub(crate) fn unix_seconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Session {
    /// Times `start`, which returns when the engine can serve.
    pub fn start(start: impl FnOnce() -> Result<Box<dyn Engine>>) -> Result<Self> {
        let clock = Instant::now();
        let engine = start()?;
        Ok(Self {
            id: uuid::Uuid::new_v4().to_string(),
            startup_seconds: clock.elapsed().as_secs_f64(),
            served: engine.identity().earlier_requests,
            engine,
        })
    }

    /// What the engine is.
    pub fn identity(&self) -> &Identity {
        self.engine.identity()
    }

    /// The declaration of a measurement that starts with the next request.
    pub(crate) fn declaration(&self, measured_runs: u32) -> Declaration {
        Declaration { measured_runs, earlier_requests: self.served, ..self.identity().declaration.clone() }
    }

    /// Serves one request between two readings of the clock.
    pub(crate) fn serve(&mut self, order: &Order<'_>, declaration: &Declaration) -> Result<(Run, Output)> {
        let (started, clock) = (unix_seconds(), Instant::now());
        let served = self.engine.serve(order);
        let elapsed = clock.elapsed().as_secs_f64();
        let served = served?;

        let identity = self.engine.identity();
        let startup = (0..identity.config.tensor_parallel_size).map(|rank| Startup {
            ready: true,
            rank,
            startup_seconds: self.startup_seconds,
        });
        let run = Run {
            format_version: Some(FORMAT_VERSION),
            engine_session_id: self.id.clone(),
            request_index: self.served,
            config: identity.config.clone().into(),
            request: order.request.clone().into(),
            declaration: Some(declaration.clone()),
            gpus: identity.gpus.clone(),
            devices: identity.devices.clone(),
            ranks: served.ranks,
            opaque: served.opaque,
            startup: startup.collect(),
            started: Some(started),
            end_to_end_seconds: served.seconds.unwrap_or(elapsed),
            measurement: Purpose { profiled: served.profiled, ..order.purpose },
            host: None,
            provenance: Some(identity.provenance.clone().into()),
            captured_sha256: UniqueMap::default(),
            timing_valid: None,
            timing_exclusion_reason: None,
            mode: None,
            audit: None,
        };
        self.served += 1;
        Ok((run, served.output))
    }
}
