//! An iterator that runs ahead of its reader, on a thread of its own.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

pub struct ReadAhead<T>(Option<(Receiver<T>, JoinHandle<()>)>);

impl<T: Send + 'static> ReadAhead<T> {
    pub fn new(mut items: impl Iterator<Item = T> + Send + 'static, depth: usize) -> Self {
        let (sender, receiver) = sync_channel(depth);
        let worker = thread::spawn(move || _ = items.try_for_each(|item| sender.send(item)));
        Self(Some((receiver, worker)))
    }
}

impl<T> Iterator for ReadAhead<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let item = self.0.as_ref()?.0.recv().ok();
        // A panic must not look like the end of a clip.
        if let Some(Err(panic)) = self.0.take_if(|_| item.is_none()).map(|(_, worker)| worker.join()) {
            std::panic::resume_unwind(panic);
        }
        item
    }
}

impl<T> Drop for ReadAhead<T> {
    /// Waits until the source has been dropped, so that it can clean up before the process ends.
    fn drop(&mut self) {
        if let Some((receiver, worker)) = self.0.take() {
            drop(receiver);
            let _ = worker.join();
        }
    }
}
