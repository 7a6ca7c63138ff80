//! Many destination addresses and ports, to exercise a device's route and flow tables.

mod list;
mod range;
mod sequence;

use std::sync::Arc;

pub use list::List;
pub use range::Range;
pub use sequence::{Destination, Sequence};

#[derive(Clone, Copy, Debug)]
pub enum Order {
    Sequential,
    Random { seed: u64 },
}

#[derive(Clone, Debug)]
pub struct Destinations {
    pub addresses: Arc<List>,
    pub ports: Arc<List>,
    pub order: Order,
}

impl Destinations {
    /// What a report must say for the run to be repeated.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let describe = |list: &List| match list.len() {
            1 => list.origin.clone(),
            entries => format!("{} ({entries} entries)", list.origin),
        };
        let mut settings =
            vec![("dst_ip", describe(&self.addresses)), ("dst_port", describe(&self.ports))];
        match self.order {
            Order::Sequential => settings.push(("order", "sequential".to_owned())),
            Order::Random { seed } => {
                settings.extend([("order", "random".to_owned()), ("seed", seed.to_string())]);
            }
        }
        settings
    }
}
